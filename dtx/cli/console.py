"""All that dtx prints. Results go to stdout; progress, warnings and errors to stderr."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dtx.text import Line, json_text, printable


def show(lines: Iterable[Line | str] | str) -> None:
    _write(
        [
            Line(line) if isinstance(line, str) else line
            for line in ([lines] if isinstance(lines, str) else lines)
        ]
    )


def show_document(text: str) -> None:
    """For a file in some format, whose writer has escaped the names in it as that format needs."""
    sys.stdout.write(text.removesuffix("\n") + "\n")


def show_json(document: object) -> None:
    show_document(json_text(document))


def warn(*messages: str) -> None:
    _write([Line(f"warning: {message}", "yellow") for message in messages], stderr=True)


def error(message: str, *details: str) -> None:
    _write([Line(f"error: {message}", "bold red"), *map(Line, details)], stderr=True)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that says what is being done: beside a spinner on a terminal, and nowhere in a pipe."""
    from rich.text import Text

    if not (console := _console(stderr=True)).is_terminal:
        yield lambda _: None
        return
    with console.status("") as status:
        yield lambda doing: status.update(Text(printable(doing)))


def _console(stderr: bool) -> Any:
    from rich.console import Console

    return Console(stderr=stderr)


def _write(lines: list[Line], stderr: bool = False) -> None:
    """Lines are left whole, so that paths can be copied and logs searched."""
    from rich.text import Text

    if (console := _console(stderr)).is_terminal and lines:
        console.print(
            Text("\n").join(Text(printable(text), style) for text, style in lines), soft_wrap=True
        )
    else:
        console.file.write("".join(f"{printable(text)}\n" for text, _ in lines))
    console.file.flush()
