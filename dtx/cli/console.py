"""All printing that dtx does. Results go to stdout; progress, warnings and errors go to stderr."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from dtx.text import Line, json_text, printable

if TYPE_CHECKING:
    from rich.console import Console

    from dtx.progress import Progress, Status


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
def progress() -> Iterator["Progress"]:
    """Show progress on stderr: as a bar on a terminal, and otherwise as a line for each phase."""
    from rich.live import Live

    from dtx.cli.progress_bar import StatusLine
    from dtx.progress import Progress

    console = _console(stderr=True)
    if console.is_terminal:
        line = StatusLine()
        with Live(line, console=console, transient=True, refresh_per_second=8):
            yield Progress(line.update)
    else:
        yield Progress(_print_new_phases())


def _print_new_phases() -> Callable[["Status"], None]:
    last_phase = ""

    def print_if_new(status: "Status") -> None:
        nonlocal last_phase
        if status.phase != last_phase:
            last_phase = status.phase
            _write([Line(status.phase)], stderr=True)

    return print_if_new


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
