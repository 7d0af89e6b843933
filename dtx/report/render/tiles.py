"""Renders a signature's loops over tiles, for the terminal and for the page."""

from collections.abc import Callable
from typing import NamedTuple

from dtx.report import wording
from dtx.report.document import Signature, TileLoop
from dtx.text import Json, Line, Table, TextElement, counted, listed, shape_text

_LOOPS_IN_SUMMARY = 3
_LONG_NAME = 40


class LoopRow(NamedTuple):
    """A loop, with the tile that it reads with the widest margins."""

    tiles: str
    ops: str
    tile: str
    margins: str
    of: str
    gives: str


def loop_row(loop: TileLoop, name_text: Callable[[str], str] = str) -> LoopRow:
    read = ("-", "-", "-")
    if widest := loop.widest_read():
        name, tile = widest
        read = (shape_text(tile.shape), tile.margins_text(), name_text(name))
    return LoopRow(str(loop.tiles), str(loop.ops), *read, listed(map(name_text, loop.results), 2))


def _short_name(name: str) -> str:
    """The end of a long name, which `dtx explain` takes too."""
    components = name.split("/")
    while len(components) > 2 and len("/".join(components)) > _LONG_NAME:
        del components[0]
    return "/".join(components)


def tile_table(signature: Signature, in_detail: bool = False) -> list[TextElement]:
    """`in_detail`, it lists all loops, and not only the first few."""
    if not signature.tiling:
        return []
    loops = signature.tiling.loops
    shown = loops if in_detail else loops[:_LOOPS_IN_SUMMARY]
    elements: list[TextElement] = [Line(wording.tiles_note(signature))]
    if shown:
        rows = [loop_row(loop, _short_name) for loop in shown]
        elements.append(Table(LoopRow._fields, rows, right_aligned=(0, 1)))
    if unlisted := len(loops) - len(shown):
        elements.append(Line(f"dtx inspect costs lists {counted(unlisted, 'more loop')}.", "dim"))
    return elements


def tiles_view(signature: Signature) -> Json | None:
    """The page's data on tiles."""
    tiling = signature.tiling
    if not tiling:
        return None
    return {
        "note": wording.tiles_note(signature),
        "loops": [loop_row(loop)._asdict() for loop in tiling.loops],
        "untiled": tiling.untiled_ops,
        "pictures": [_picture(signature, key) for key in tiling.counts],
    }


def _picture(signature: Signature, key: str) -> Json:
    """An input's two dimensions with the most tiles, and the widest margins that are read of it."""
    assert signature.tiling
    counts = signature.tiling.counts[key]
    sizes = signature.inputs[key].sample_shape or [0] * len(counts)
    reads = [loop.reads[key] for loop in signature.tiling.loops if key in loop.reads]
    by_interest = sorted(range(len(counts)), key=lambda dim: (-counts[dim], -sizes[dim]))
    layout = signature.inputs[key].layout.for_shape(sizes)
    return {
        "input": key,
        "dims": [
            {
                "dim": dim,
                "size": sizes[dim],
                "axes": layout.dims[dim].axes,
                "tiles": counts[dim],
                "margin": max((read.margins[dim] for read in reads), default=0),
            }
            for dim in sorted(by_interest[:2])
        ],
    }
