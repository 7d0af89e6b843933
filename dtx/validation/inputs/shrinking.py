"""Finds smaller input sizes for a signature with tiles, whose real ones the original cannot take.

The number of tiles does not depend on the sizes, so a smaller call goes through the same loops.
"""

import math
from collections.abc import Iterator, Mapping

from dtx.analysis.shapes.solving import non_empty_slacks
from dtx.ir import Dim, Function, dims
from dtx.ir.dims import Symbol
from dtx.output.folder import NamedSignature
from dtx.sharding import Mesh

Shapes = Mapping[str, tuple[int, ...]]  # by the inputs' keys

_MAX_TRIED_SIZES = 1024
_FEWEST_PARTS = 4  # A size keeps an index for each of this many blocks or tiles.


def tiles_in_play(signature: NamedSignature, shapes: Shapes, mesh: Mesh) -> int:
    """Into how many tiles the first device divides its block of an input, at the most."""
    counts = signature.tiling.counts if signature.tiling else {}
    totals = [1]
    for key, of_input in counts.items():
        block = signature.inputs[key].layout.local_shape(shapes[key], mesh, 0)
        totals.append(math.prod(map(min, block, of_input)))
    return max(totals)


def sample_of(function: Function, shapes: Shapes) -> dict[Symbol, int]:
    """The numbers that these shapes give to the symbols of a function's inputs."""
    return {
        symbol: shapes[key][dim]
        for key, value in function.inputs.items()
        for dim, size in enumerate(value.dims)
        if (symbol := dims.as_symbol(size))
    }


def shrunk(
    function: Function, signature: NamedSignature, shapes: Shapes, mesh: Mesh, largest: int
) -> Shapes:
    """Shapes at which no tensor of the original has more than `largest` bytes, if there are such.

    Only dynamic sizes shrink, and only to sizes that the original's ops accept.
    """
    shrinker = _Shrinker(function, signature, shapes, mesh)
    while shrinker.largest_tensor() > largest and shrinker.halve_one_size():
        pass
    smaller = {
        key: tuple(dims.evaluate(size, shrinker.sample) for size in value.dims)
        for key, value in function.inputs.items()
        if value.shape is not None
    }
    return {key: smaller.get(function.aliases.get(key, key), shapes[key]) for key in shapes}


class _Shrinker:
    def __init__(
        self, function: Function, signature: NamedSignature, shapes: Shapes, mesh: Mesh
    ) -> None:
        self.sample = sample_of(function, shapes)
        # Into how many blocks and tiles each size is divided.
        self._parts: dict[Symbol, int] = {}
        counts = signature.tiling.counts if signature.tiling else {}
        for key, value in function.inputs.items():
            layout = signature.inputs[key].layout.for_shape(shapes[key])
            for dim, size in enumerate(value.dims):
                if symbol := dims.as_symbol(size):
                    tiles = counts[key][dim] if key in counts else 1
                    parts = mesh.ways(layout.dims[dim].axes) * tiles
                    self._parts[symbol] = max(self._parts.get(symbol, 1), parts)

        # The sizes that follow from others, as those of a pyramid's coarser level do.
        self._following: dict[Symbol, Dim] = {}
        for symbol, size in function.usual_sizes.items():
            usual = dims.evaluate(size, self.sample)
            if self.sample.setdefault(symbol, usual) == usual:
                self._following[symbol] = size

        # The parts of a sparse or ragged input agree with each other, and with the others' batch.
        fixed = {*dims.symbols([size for part in function.composite_inputs for size in part.dims])}
        if function.composite_inputs:
            fixed.update(symbol for symbol in self.sample if symbol.index == 0)
        fixed.update(self._following)
        self._free = [symbol for symbol in self.sample if symbol not in fixed]

        values = (value for node in function.graph.walk() for value in node.outputs)
        self._tensor_bytes = {
            dims.product(value.dims) * value.dtype.size
            for value in (*function.graph.args, *values)
            if not self.sample.keys().isdisjoint(dims.symbols(value.dims))
        }
        self._slacks = [requirement.slack for requirement in function.requirements]
        self._slacks += non_empty_slacks(function.graph, lambda symbol: symbol.kind == "input")

    def largest_tensor(self) -> int:
        return max((dims.evaluate(size, self.sample) for size in self._tensor_bytes), default=0)

    def halve_one_size(self) -> bool:
        """Halves the batch while it has rows to spare, and then the size with the longest tiles."""

        def spare(symbol: Symbol) -> tuple[bool, float]:
            per_tile = self.sample[symbol] / self._parts[symbol]
            return symbol.index == 0 and per_tile >= 2, per_tile

        for symbol in sorted(self._free, key=spare, reverse=True):
            # Inputs that agree on a size, such as tokens and their mask, must go on agreeing.
            size = self.sample[symbol]
            alike = [
                other
                for other in self._free
                if (other.index, self.sample[other]) == (symbol.index, size)
            ]
            least = min(max(self._parts[other] for other in alike), _FEWEST_PARTS)
            for smaller in _sizes_near_half(size, least):
                sample = self.sample | dict.fromkeys(alike, smaller)
                sample |= {each: dims.evaluate(of, sample) for each, of in self._following.items()}
                if all(dims.evaluate(slack, sample) >= 0 for slack in self._slacks):
                    self.sample = sample
                    return True
        return False


def _sizes_near_half(size: int, least: int) -> Iterator[int]:
    """From half a size down. A model may take only multiples of a stride."""
    stop = max(least, size // 2 - _MAX_TRIED_SIZES)
    return iter(range(size // 2, stop - 1, -1))
