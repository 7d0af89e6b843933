"""A picture of which device holds which block of a tensor."""

from collections import defaultdict
from collections.abc import Sequence

from dtx.report.document import Placed, Tensor
from dtx.sharding import DimLayout, Mesh
from dtx.text import Line, counted, listed, shape_text, spans, table

_MOST_COLUMNS, _MOST_ROWS, _MOST_LISTED = 8, 16, 32


def draw_blocks(entry: Placed, mesh: Mesh, everything: bool = False) -> list[Line]:
    """A grid if at most two dimensions are split, and into few blocks; otherwise a list."""
    if entry.splits is None or entry.sample_shape is None:
        return [
            Line(
                "Its blocks cannot be drawn: they are not ranges of its dimensions, or its rank is not known."
            )
        ]
    shape = entry.sample_shape
    splits = entry.layout.for_shape(shape).dims
    split = [dim for dim, each in enumerate(splits) if mesh.ways(each.axes) > 1]
    notes = (
        [Line(f"Drawn at the sample size {shape_text(shape)}.", "dim")]
        if entry.shape != shape
        else []
    )
    if isinstance(entry, Tensor) and entry.pending:
        notes.append(
            Line(
                f"Devices hold partial results, still to be reduced over {', '.join(entry.pending)}."
            )
        )
    if not split and entry.at:
        return [
            Line(
                f"The whole shape is at {entry.place}, on device {_devices(entry.holders(mesh))}."
            ),
            *notes,
        ]
    if not split:
        return [
            Line(f"Each of the {counted(mesh.devices, 'device')} holds the whole shape."),
            *notes,
        ]
    holders: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for device in entry.holders(mesh):
        holders[tuple(mesh.index(device, splits[dim].axes) for dim in split)].append(device)
    down = split[0] if len(split) == 2 or (split == [0] and len(shape) > 1) else None
    across = None if split == [down] else split[-1]
    rows, columns = (
        [(None, "")] if dim is None else _bands(splits[dim], shape[dim], mesh)
        for dim in (down, across)
    )
    if len(split) > 2 or len(rows) > _MOST_ROWS or len(columns) > _MOST_COLUMNS:
        return [*_list(holders, splits, shape, mesh, everything), *notes]
    cells = [
        [
            _devices(holders[tuple(block for block in (row, column) if block is not None)])
            for column, _ in columns
        ]
        for row, _ in rows
    ]
    sides = [
        f"dimension {dim} runs {way}"
        for dim, way in ((down, "down"), (across, "across"))
        if dim is not None
    ]
    grid = _grid([text for _, text in rows], [text for _, text in columns], cells)
    return [
        Line(f"The devices that hold each block; {', '.join(sides)}:"),
        *map(Line, grid),
        *notes,
    ]


def _range(indices: range) -> str:
    return f"{indices.start}:{indices.stop}" if indices else "empty"


def _devices(devices: Sequence[int]) -> str:
    return listed(spans(devices), 4)


def _bands(split: DimLayout, size: int, mesh: Mesh) -> list[tuple[int | None, str]]:
    """Along one dimension, each stretch of indices and the block that it belongs to."""
    ranges = [
        split.ranges(size, mesh, mesh.moved(0, split.axes, block))
        for block in range(mesh.ways(split.axes))
    ]
    return [
        (block, _range(each[group]))
        for group in range(split.groups)
        for block, each in enumerate(ranges)
    ]


def _grid(rows: list[str], columns: list[str], cells: list[list[str]]) -> list[str]:
    margin = max(map(len, rows))
    width = max(len(text) for texts in (columns, *cells) for text in texts) + 2

    def line(side: str, texts: list[str], bar: str) -> str:
        return (
            f"{side:>{margin}} {bar}{bar.join(text.center(width) for text in texts)}{bar}".rstrip()
        )

    rule = line("", ["-" * width] * len(columns), "+")
    body = [
        text
        for side, texts in zip(rows, cells, strict=True)
        for text in (line(side, texts, "|"), rule)
    ]
    return [*filter(None, [line("", columns, " ")]), rule, *body]


def _list(
    holders: dict[tuple[int, ...], list[int]],
    splits: Sequence[DimLayout],
    shape: list[int],
    mesh: Mesh,
    everything: bool,
) -> list[Line]:
    def block(device: int) -> str:
        pairs = zip(splits, shape, strict=True)
        return shape_text(
            [listed(map(_range, split.ranges(size, mesh, device))) for split, size in pairs]
        )

    shown = [holders[key] for key in sorted(holders)][: None if everything else _MOST_LISTED]
    lines = table(
        ["devices", "block"], ([_devices(devices), block(devices[0])] for devices in shown)
    )
    rest = len(holders) - len(shown)
    return (
        [*lines, Line(f"and {counted(rest, 'more block')}; --all lists them", "dim")]
        if rest
        else lines
    )
