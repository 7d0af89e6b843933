"""What dtx prints is made of: lines, tables and commands, and the text of sizes and lists.

`typesetting.py` fits those elements to the terminal.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")
Json = dict[str, Any]
# A CI runner obeys commands in its log, such as `::error::` and `##[error]`.
_CI_COMMAND = re.compile(r"^ *::|##\[")
_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_FLOP_UNITS = ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP")


class Line(NamedTuple):
    """A line of output: plain text that is never read as markup, and a `rich` style for it."""

    text: str = ""
    style: str = ""


class Table(NamedTuple):
    """Rows of cells under a header. A Line among the rows spans all columns."""

    head: Sequence[str]
    rows: Sequence[Sequence[str] | Line]
    right_aligned: Collection[int] = ()  # the indices of those columns
    row_styles: Sequence[str] = ()  # one for each row, or none


class Command(NamedTuple):
    """A shell command for the user to copy. It stays valid however it is broken into lines."""

    words: Sequence[str]


class Drawing(NamedTuple):
    """Lines that must not be broken, and what says the same where they are too wide."""

    lines: Sequence[Line]
    instead: Sequence[Line | Table]


TextElement: TypeAlias = Line | Table | Command | Drawing


def printable(text: str) -> str:
    """Escape `text` into one line that neither a terminal nor a CI runner acts on.

    The names in a model can hold anything, control characters included.
    """
    if not text.isprintable():
        text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return _CI_COMMAND.sub(_escape_last_character, text)


def _escape_last_character(command: re.Match[str]) -> str:
    text = command[0]
    return f"{text[:-1]}\\x{ord(text[-1]):x}"


def size_text(count: int) -> str:
    """Format a number of bytes, as in "512 B" or "1.5 MiB"."""
    log2 = max(count.bit_length() - 1, 0)
    power = min(log2 // 10, len(_BYTE_UNITS) - 1)
    if power == 0:
        return f"{count} B"
    return f"{count / 1024**power:.1f} {_BYTE_UNITS[power]}"


def guess_mark(is_guessed: bool) -> str:
    """Return the "~" that precedes a figure based on a guess, or "" for any other figure."""
    return "~" if is_guessed else ""


def flops_text(count: int) -> str:
    """Format a number of floating-point operations, as in "2.5 GFLOP"."""
    log10 = len(str(count)) - 1
    power = min(log10 // 3, len(_FLOP_UNITS) - 1)
    if power == 0:
        return f"{count} FLOP"
    return f"{count / 1000**power:.1f} {_FLOP_UNITS[power]}"


def duration_text(seconds: float) -> str:
    """Format a time, as in "1.25 s", "250 ms", "2.5 ms" or "0.025 ms"."""
    if seconds >= 1:
        return f"{seconds:.2f} s"
    if seconds >= 0.1:
        decimals = 0
    elif seconds >= 0.001:
        decimals = 1
    else:
        decimals = 3
    return f"{seconds * 1000:.{decimals}f} ms"


def counted(count: int, noun: str, plural: str = "") -> str:
    """Format a count with its noun, as in "1 device" or "1,024 devices"."""
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def listed(items: Iterable[str], limit: int = 3, separator: str = ", ") -> str:
    """Join the first `limit` items and count the rest, as in "a, b, c and 4 more"."""
    all_items = list(items)
    text = separator.join(all_items[:limit])
    if len(all_items) > limit:
        text += f" and {len(all_items) - limit:,} more"
    return text


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    """Format a shape, as in "[?, 128]". An unknown rank is "[*]"."""
    if shape is None:
        return "[*]"
    sizes = ("?" if dim is None else str(dim) for dim in shape)
    return f"[{', '.join(sizes)}]"


def spans(numbers: Iterable[int], through: str = "-") -> list[str]:
    """Write runs of three or more consecutive numbers as ranges: 0, 1, 2, 5 gives "0-2", "5"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    texts = []
    for run in runs:
        if len(run) > 2:
            texts.append(f"{run[0]}{through}{run[-1]}")
        else:
            texts.extend(map(str, run))
    return texts


def merge_alike(by_name: Mapping[str, T]) -> dict[str, T]:
    """Keep one of each set of equal values, under all their names, as in "serve, predict"."""
    groups: list[tuple[list[str], T]] = []
    for name, value in by_name.items():
        names = next((names for names, other in groups if other == value), None)
        if names is None:
            groups.append(([name], value))
        else:
            names.append(name)
    return {", ".join(names): value for names, value in groups}


def json_text(document: object) -> str:
    """Serialise structs or plain data as JSON in ASCII, which escapes all control characters."""
    # Imported here so that --help need not wait for it.
    from msgspec import to_builtins

    return json.dumps(to_builtins(document), indent=1)
