"""Draws which devices hold which block of a tensor, as text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dtx.report.document import PlannedEntry, Tensor, Variable
from dtx.sharding import DimLayout, Mesh
from dtx.text import Drawing, Line, Table, TextElement, counted, listed, shape_text, spans

_MAX_COLUMNS = 8
_MAX_ROWS = 16
_MAX_LISTED_BLOCKS = 32


class _Band(NamedTuple):
    """A row or a column of the grid."""

    # The index of its block along the dimension, or nothing if no dimension runs that way.
    block_index: tuple[int, ...]
    title: str  # The range of indices that it covers.


def draw_blocks(entry: PlannedEntry, mesh: Mesh, everything: bool = False) -> list[TextElement]:
    """A grid if at most two dimensions are split, and into few blocks; otherwise a list."""
    if entry.splits is None or entry.sample_shape is None:
        reason = "they are not ranges of its dimensions, or its rank is not known"
        return [Line(f"Its blocks cannot be drawn: {reason}.")]
    if isinstance(entry, Variable) and entry.table:
        share = "a share of the keys, by their hash" if entry.layout.axes else "all of it"
        return [
            Line(f"It is a lookup table. Device {_devices_text(entry.holders(mesh))}: {share}.")
        ]
    blocks = _Blocks(entry, entry.sample_shape, mesh)
    lines: list[TextElement]
    if blocks.split_dims:
        grid, listing = blocks.as_grid(), blocks.as_list(everything)
        lines = [Drawing(grid, instead=listing)] if grid else [*listing]
    elif entry.at:
        devices = _devices_text(entry.holders(mesh))
        lines = [Line(f"The full shape is at {entry.place}, on device {devices}.")]
    else:
        lines = [Line(f"Each of the {counted(mesh.devices, 'device')} holds the full shape.")]
    if entry.shape != entry.sample_shape:
        lines.append(Line(f"Drawn at the sample size {shape_text(entry.sample_shape)}.", "dim"))
    if isinstance(entry, Tensor) and entry.pending:
        axes = ", ".join(entry.pending)
        lines.append(Line(f"Devices hold partial results, still to be reduced over {axes}."))
    return lines


class _Blocks:
    """The blocks of a tensor at its sample shape, with the devices that hold each."""

    def __init__(self, entry: PlannedEntry, shape: list[int], mesh: Mesh) -> None:
        self._shape = shape
        self._mesh = mesh
        self._splits: Sequence[DimLayout] = entry.layout.for_shape(shape).dims
        self.split_dims = [
            dim for dim, split in enumerate(self._splits) if mesh.ways(split.axes) > 1
        ]
        # The key is a block's index along each split dimension.
        self._holders: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for device in entry.holders(mesh):
            index = tuple(mesh.index(device, self._splits[dim].axes) for dim in self.split_dims)
            self._holders[index].append(device)

    def as_grid(self) -> list[Line] | None:
        """None if the blocks do not fit in a small two-dimensional grid."""
        if len(self.split_dims) > 2:
            return None
        if len(self.split_dims) == 2:
            directions = {"down": self.split_dims[0], "across": self.split_dims[1]}
        elif self.split_dims == [0] and len(self._shape) > 1:
            directions = {"down": 0}
        else:
            directions = {"across": self.split_dims[0]}
        rows = self._bands(directions.get("down"))
        columns = self._bands(directions.get("across"))
        if len(rows) > _MAX_ROWS or len(columns) > _MAX_COLUMNS:
            return None

        def cell(row: _Band, column: _Band) -> str:
            return _devices_text(self._holders[row.block_index + column.block_index])

        cells = [[cell(row, column) for column in columns] for row in rows]
        grid = _grid([row.title for row in rows], [column.title for column in columns], cells)
        legend = ", ".join(f"dimension {dim} runs {way}" for way, dim in directions.items())
        return [Line(f"The devices of each block; {legend}:"), *map(Line, grid)]

    def _bands(self, dim: int | None) -> list[_Band]:
        """The runs of indices along a dimension, in order. A block has one run in each group."""
        if dim is None:
            return [_Band((), "")]
        split = self._splits[dim]
        mesh = self._mesh
        ranges_by_block = [
            split.ranges(self._shape[dim], mesh, mesh.peer(0, split.axes, block))
            for block in range(mesh.ways(split.axes))
        ]
        return [
            _Band((block,), _range_text(ranges[group]))
            for group in range(split.groups)
            for block, ranges in enumerate(ranges_by_block)
        ]

    def as_list(self, everything: bool) -> list[Line | Table]:
        shown = [self._holders[index] for index in sorted(self._holders)]
        if not everything:
            shown = shown[:_MAX_LISTED_BLOCKS]
        rows = [[_devices_text(devices), self._block_text(devices[0])] for devices in shown]
        lines: list[Line | Table] = [Table(["devices", "block"], rows)]
        if unlisted := len(self._holders) - len(shown):
            lines.append(Line(f"and {counted(unlisted, 'more block')}; --all lists them", "dim"))
        return lines

    def _block_text(self, device: int) -> str:
        """A device's block as slices, as in [0:4, 8:16]."""
        slices = [
            listed(map(_range_text, split.ranges(size, self._mesh, device)))
            for split, size in zip(self._splits, self._shape, strict=True)
        ]
        return shape_text(slices)


def _range_text(indices: range) -> str:
    return f"{indices.start}:{indices.stop}" if indices else "empty"


def _devices_text(devices: Sequence[int]) -> str:
    return listed(spans(devices), 4)


def _grid(row_titles: list[str], column_titles: list[str], cells: list[list[str]]) -> list[str]:
    """Draws cells of equal width with borders, and titles above and to the left of them."""
    margin = max(map(len, row_titles))
    width = max(len(text) for texts in (column_titles, *cells) for text in texts) + 2

    def line(title: str, texts: list[str], border: str) -> str:
        inside = border.join(text.center(width) for text in texts)
        return f"{title:>{margin}} {border}{inside}{border}".rstrip()

    header = line("", column_titles, " ")
    separator = line("", ["-" * width] * len(column_titles), "+")
    lines = [header, separator] if header else [separator]
    for title, texts in zip(row_titles, cells, strict=True):
        lines += [line(title, texts, "|"), separator]
    return lines
