"""Formats sizes, lists and tables as plain text, and escapes the names that users supply."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

Json = dict[str, Any]
# A CI runner obeys commands in its log, such as `::error::` and `##[error]`.
_CI_COMMAND = re.compile(r"^ *::|##\[")
_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_FLOP_UNITS = ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP")


class Line(NamedTuple):
    """A line of output: plain text that is never read as markup, and a `rich` style for it."""

    text: str = ""
    style: str = ""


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


def table(
    head: Sequence[str], rows: Iterable[Sequence[str] | Line], right_aligned: Collection[int] = ()
) -> list[Line]:
    """Lay out rows in aligned columns, under a bold header.

    `right_aligned` holds the indices of the right-aligned columns. A Line among the rows spans all
    columns. Cells are never truncated, so that names can be copied.
    """
    header = [printable(cell) for cell in head]
    body = [row if isinstance(row, Line) else [printable(cell) for cell in row] for row in rows]
    cell_rows = [row for row in body if not isinstance(row, Line)]
    widths = [max(map(len, column)) for column in zip(header, *cell_rows, strict=True)]

    def aligned(cells: list[str]) -> str:
        padded = (
            cell.rjust(widths[column]) if column in right_aligned else cell.ljust(widths[column])
            for column, cell in enumerate(cells)
        )
        return "  ".join(padded).rstrip()

    lines = [row if isinstance(row, Line) else Line(aligned(row)) for row in body]
    return [Line(aligned(header), "bold"), *lines]


def json_text(document: object) -> str:
    """Serialise structs or plain data as JSON in ASCII, which escapes all control characters."""
    # Imported here so that --help need not wait for it.
    from msgspec import to_builtins

    return json.dumps(to_builtins(document), indent=1)
