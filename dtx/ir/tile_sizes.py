"""The symbols of a loop over tiles: the current tile's index, and the sizes that follow from it."""

from collections.abc import Iterator, Sequence

from dtx.ir import dims
from dtx.ir.dims import Anchor, Dim, Symbol


class TileIndex(Symbol):
    """Which tile a device is working on, along one dimension."""

    def __init__(self, anchor: Anchor, number: int) -> None:
        super().__init__(anchor, number, "tile")


class TileSize(Symbol):
    """A name for a formula, such as the start or the length of a tile with its margins.

    Each op's tile follows from the next op's. Without names, the formulas would nest as deeply as
    the network. `formulas` has one for each block along the mesh axes `axes`. Costs take the size
    to be `usual`.
    """

    def __init__(
        self,
        anchor: Anchor,
        number: int,
        formulas: Sequence[Dim],
        axes: tuple[str, ...],
        usual: int,
    ) -> None:
        is_from_inputs = not axes and dims.from_inputs(formulas)
        super().__init__(anchor, number, "input" if is_from_inputs else "tile")
        self.formulas = formulas
        self.axes = axes
        self.usual = usual


def tile_sizes_in(sizes: Sequence[Dim]) -> Iterator[TileSize]:
    return (symbol for symbol in dims.symbols(sizes) if isinstance(symbol, TileSize))


def varies_by_tile(size: Dim) -> bool:
    return any(symbol.kind == "tile" for symbol in dims.symbols([size]))
