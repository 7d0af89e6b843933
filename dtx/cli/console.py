"""All printing that dtx does. Results go to stdout; progress, warnings and errors go to stderr."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from dtx.text import Line, json_text, printable

if TYPE_CHECKING:
    from rich.console import Console


def show(lines: Iterable[Line | str] | str) -> None:
    """Print one line or several, with control characters escaped."""
    if isinstance(lines, str):
        lines = [lines]
    _write([Line(line) if isinstance(line, str) else line for line in lines])


def show_document(text: str) -> None:
    """Print a document, such as YAML, unescaped. Its writer has escaped the names in it."""
    sys.stdout.write(text.removesuffix("\n") + "\n")


def show_json(document: object) -> None:
    show_document(json_text(document))


def warn(*messages: str) -> None:
    _write([Line(f"warning: {message}", "yellow") for message in messages], stderr=True)


def error(message: str, *details: str) -> None:
    _write([Line(f"error: {message}", "bold red"), *map(Line, details)], stderr=True)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows what is being done beside a spinner, if stderr is a terminal."""
    from rich.text import Text

    console = _console(stderr=True)
    if not console.is_terminal:
        yield lambda doing: None
        return
    with console.status("") as status:
        yield lambda doing: status.update(Text(printable(doing)))


def _console(stderr: bool) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr)


def _write(lines: list[Line], stderr: bool = False) -> None:
    """Print lines without wrapping them, so that paths can be copied and logs searched."""
    from rich.text import Text

    console = _console(stderr)
    if console.is_terminal and lines:
        styled = (Text(printable(line.text), line.style) for line in lines)
        console.print(Text("\n").join(styled), soft_wrap=True)
    else:
        console.file.write("".join(f"{printable(line.text)}\n" for line in lines))
    console.file.flush()
