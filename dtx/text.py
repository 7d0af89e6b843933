"""Sizes, lists and tables as text, in which whatever users wrote stays text."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

Json = dict[str, Any]
_RUNNER_COMMAND = re.compile(
    r"^ *::|##\["
)  # A CI runner obeys `::error::` and `##[error]` in its log.


class Line(NamedTuple):
    """Plain text, in which nothing is markup, and a style of rich's for the whole of it."""

    text: str = ""
    style: str = ""


def printable(text: str) -> str:
    """One line that neither a terminal nor a CI runner acts on, whatever a model calls its parts."""
    text = (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )
    return _RUNNER_COMMAND.sub(lambda found: f"{found[0][:-1]}\\x{ord(found[0][-1]):x}", text)


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"


def rough(is_guessed: bool) -> str:
    """What stands before a figure that rests on a guess."""
    return "~" * is_guessed


def flops(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.1f} {' kMGTP'[power]}FLOP" if power else f"{count} FLOP"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 3}f} ms"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def listed(items: Iterable[str], most: int = 3, between: str = ", ") -> str:
    every = list(items)
    return between.join(every[:most]) + (
        f" and {len(every) - most:,} more" if len(every) > most else ""
    )


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    return (
        "[*]"
        if shape is None
        else f"[{', '.join('?' if each is None else str(each) for each in shape)}]"
    )


def spans(numbers: Iterable[int], through: str = "-") -> list[str]:
    """0, 1, 2, 5 as 0-2 and 5."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return [
        part
        for run in runs
        for part in ([f"{run[0]}{through}{run[-1]}"] if len(run) > 2 else map(str, run))
    ]


def table(
    head: Sequence[str], rows: Iterable[Sequence[str] | Line], right: Collection[int] = ()
) -> list[Line]:
    """Aligned columns that are never cut, so that names can be copied. A Line among the rows spans them all."""
    cells = [
        row if isinstance(row, Line) else [printable(cell) for cell in row] for row in (head, *rows)
    ]
    widths = [
        max(map(len, column))
        for column in zip(*(row for row in cells if isinstance(row, list)), strict=True)
    ]

    def aligned(row: list[str], style: str) -> Line:
        padded = (
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at])
            for at, cell in enumerate(row)
        )
        return Line("  ".join(padded).rstrip(), style)

    return [
        row if isinstance(row, Line) else aligned(row, "" if at else "bold")
        for at, row in enumerate(cells)
    ]


def json_text(document: object) -> str:
    """In ASCII, so that no name holds a control character."""
    from msgspec import to_builtins  # --help need not wait for it.

    return json.dumps(to_builtins(document), indent=1)
