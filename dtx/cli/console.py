"""Results go to stdout; progress, warnings and errors to stderr.

The consoles read no markup, so names from a model or a spec stay text. Style with `rich.text.Text`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


def _console(stderr: bool) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def stdout() -> Console:
    return _console(stderr=False)


def stderr() -> Console:
    return _console(stderr=True)


def warn(message: str) -> None:
    _labelled("warning", "bold yellow", message)


def error(message: str) -> None:
    _labelled("error", "bold red", message)


def _labelled(label: str, style: str, message: str) -> None:
    from rich.text import Text

    # Lines are left whole, so that paths can be copied and logs searched.
    stderr().print(Text.assemble((f"{label}: ", style), _printable(message)), soft_wrap=True)


def _printable(message: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in message)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that says what is being done: beside a spinner on a terminal, and nowhere in a pipe."""
    from rich.text import Text

    console = stderr()
    if not console.is_terminal:
        yield lambda _: None
        return
    with console.status("") as status:
        yield lambda doing: status.update(Text(_printable(doing)))
