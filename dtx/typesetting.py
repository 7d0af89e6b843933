"""Turns lines, tables and commands into escaped lines that are no wider than the terminal.

Nothing is ever cut off. Names stay in one piece wherever a line has room, so that they can be
copied.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.cells import cell_len, chop_cells

from dtx.text import Command, Drawing, Line, Table, TextElement, printable

UNLIMITED = 10**9
_LEAST_WIDTH = 24
_GAP = "  "  # between columns, and the step by which a continued line is indented
_COMMENT = "  # "
# A word with the spaces before it. A short shape or layout is one word, and so is "1.5 MiB".
_WORD = re.compile(r" *(?:\[[^\[\]]{0,48}\]|\d (?:[KMGT]i)?B\b|\d [kMGTP]?FLOP|\S)+")
_AFTER_SLASH = re.compile(r"(?<=/)")


def typeset(elements: Iterable[TextElement], width: int = UNLIMITED) -> list[Line]:
    """The lines to print, with control characters escaped."""
    width = max(width, _LEAST_WIDTH)
    lines = (line for element in elements for line in _lines_of(element, width))
    # A break can bring a CI runner's command to the start of a line, so each is escaped again.
    return [Line(printable(line.text), line.style) for line in lines]


def plain_text(elements: Iterable[TextElement]) -> str:
    """The elements as one string, without styles and without a limit on the width."""
    return "\n".join(line.text for line in typeset(elements))


def _lines_of(element: TextElement, width: int) -> Iterator[Line]:
    match element:
        case Line(text, style):
            yield from (Line(piece, style) for piece in _fitted(printable(text), width))
        case Table():
            yield from _table_lines(element, width)
        case Command():
            yield from _command_lines(element, width)
        case Drawing(lines, instead):
            fits = all(cell_len(line.text) <= width for line in lines)
            yield from typeset(lines if fits else instead, width)


# Running text.


def _fitted(text: str, width: int) -> list[str]:
    """Breaks a line. A trailing comment moves above it, so that a line of YAML stays valid."""
    if cell_len(text) <= width:
        return [text]
    content = text.lstrip(" ")
    indent = " " * min(len(text) - len(content), width // 2)
    code, _, comment = content.partition(_COMMENT)
    comment_lines = _wrapped(comment, width, f"{indent}# ", f"{indent}# ") if comment else []
    return [*comment_lines, *_wrapped(code, width, indent, indent + _GAP)]


def _wrapped(text: str, width: int, first_prefix: str, prefix: str) -> list[str]:
    """Breaks at spaces, and within a word only if that is too long for any line."""
    pieces: list[str] = []
    room = width - len(prefix)
    for word in _WORD.findall(text):
        pieces += [word] if cell_len(word.lstrip()) <= room else _pieces(word, room)

    lines = [first_prefix + "".join(pieces[:1])]
    for piece in pieces[1:]:
        if cell_len(lines[-1] + piece) <= width:
            lines[-1] += piece
        else:
            lines.append(prefix + piece.lstrip())
    return lines


def _pieces(word: str, room: int) -> list[str]:
    """Breaks a word after its slashes, or else anywhere, into few pieces that each have room."""
    pieces = [""]
    for component in _AFTER_SLASH.split(word):
        for part in chop_cells(component, room):
            if cell_len(pieces[-1] + part) > room:
                pieces.append("")
            pieces[-1] += part
    return pieces


# Tables.


def _table_lines(table: Table, width: int) -> Iterator[Line]:
    """Aligns the columns, and leaves out those without content."""
    head = [printable(title) for title in table.head]
    rows = [row if isinstance(row, Line) else list(map(printable, row)) for row in table.rows]
    cell_rows = [row for row in rows if not isinstance(row, Line)]
    widths = {
        column: max(map(cell_len, cells))
        for column, cells in enumerate(zip(head, *cell_rows, strict=True))
        if any(cells[1:])
    }
    aligned_widths = _narrowed(widths, table, width)
    moved_below = [column for column in widths if column not in aligned_widths]

    def aligned(cells: Sequence[str]) -> str:
        padded = []
        for column, column_width in aligned_widths.items():
            padding = " " * (column_width - cell_len(cells[column]))
            is_right_aligned = column in table.right_aligned
            padded.append(padding + cells[column] if is_right_aligned else cells[column] + padding)
        return _GAP.join(padded).rstrip()

    def row_texts(cells: list[str]) -> Iterator[str]:
        for column, column_width in aligned_widths.items():
            if cell_len(cells[column]) > column_width:
                yield cells[column]
                cells[column] = ""
        yield aligned(cells)
        for column in moved_below:
            if cells[column]:
                yield f"{_GAP}{head[column]}: {cells[column]}"

    lines = [Line(aligned(head), "bold")] if widths else []
    for row, style in zip(rows, table.row_styles or [""] * len(rows), strict=True):
        lines += [row] if isinstance(row, Line) else [Line(text, style) for text in row_texts(row)]
    for line in lines:
        yield from _lines_of(line, width)


def _narrowed(widths: Mapping[int, int], table: Table, width: int) -> dict[int, int]:
    """The columns that stay aligned, and their widths.

    The first column shrinks, and its longer cells get a line to themselves, as in `df`. If that is
    not enough, columns of text move below their rows: the last one that would do, or the widest.
    """
    if not widths:
        return {}
    first, *others = widths
    while others:
        room = width - sum(len(_GAP) + widths[column] for column in others)
        lacking = cell_len(table.head[first]) - room
        if lacking <= 0:
            return {first: min(widths[first], room)} | {column: widths[column] for column in others}
        movable = [column for column in others if column not in table.right_aligned] or others
        enough = [column for column in movable if len(_GAP) + widths[column] >= lacking]
        others.remove(enough[-1] if enough else max(movable, key=widths.__getitem__))
    return {first: widths[first]}


# Shell commands.


def _command_lines(command: Command, width: int) -> list[Line]:
    """Breaks a command with backslashes."""
    one_line = printable(_GAP + shlex.join(command.words))
    if cell_len(one_line) <= width:
        return [Line(one_line)]

    indent = 2 * _GAP
    last_column = width - len(" \\")
    lines: list[str] = []
    for word in map(printable, command.words):
        quoted = shlex.quote(word)
        if lines and cell_len(f"{lines[-1]} {quoted}") <= last_column:
            lines[-1] += f" {quoted}"
            continue
        if lines:
            lines[-1] += " \\"
        # The shell joins the pieces of a long word, as long as no space comes between them.
        room = last_column - len(indent) - (cell_len(quoted) - cell_len(word))
        pieces = [shlex.quote(piece) for piece in _pieces(word, max(room, 2))]
        pieces[0] = (indent if lines else _GAP) + pieces[0]
        lines += [*(f"{piece}\\" for piece in pieces[:-1]), pieces[-1]]
    return [Line(line) for line in lines]
