"""Chooses a number for each dynamic size of a function's inputs, for costs and for validation."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dtx.analysis.shapes.solving import non_empty_slacks, satisfy_slacks
from dtx.ir import Dim, DType, Function, PartialShape, Value, dims
from dtx.ir.dims import Symbol
from dtx.sharding import Layout, Mesh
from dtx.spec import InputSizes
from dtx.spec.globs import canonical

BATCH = 8
LARGE_BATCH = 256
# For dimensions other than the first. They are tried in order, until the model's ops accept one.
LENGTHS = (32, 64, 48, 96, 60, 128, 256, 16, 8, 224, 384, 4, 2, 1)
# A tiled dimension is first tried with this length for each tile. In shorter tiles, the margins of
# a common network would seem too wide to pay.
TILE_LENGTH = 512


class Samples(NamedTuple):
    """Numbers for the dynamic sizes of one function's inputs."""

    for_costs: dict[Symbol, int]
    # For comparing alternatives. It has a large batch, unless the spec gives one: moving
    # activations instead of weights looks good at a batch of 8, and gets worse with every row.
    for_decisions: dict[Symbol, int]
    # The sizes that the spec gives, or that follow from those. All others are guesses.
    given: set[Symbol]


def real_shapes(function: Function, real: InputSizes) -> dict[Value, tuple[int, ...]]:
    """The shapes that a file gives to a function's inputs, or none if one does not fit."""
    shapes = {}
    for key, value in function.inputs.items():
        for name in map(canonical, function.keys_of(key)):
            if name in real.shapes:
                shapes[value] = real.shapes[name]
    strings = [value for value in function.graph.args if value.dtype is DType.string]
    if real.records and len(strings) == 1:  # The records are one batch of that input.
        (value,) = strings
        rank = 1 if value.shape is None else len(value.dims)
        shapes[value] = (real.records, *[1] * (rank - 1))[:rank]

    def fits(value: Value, shape: tuple[int, ...]) -> bool:
        if 0 in shape:  # Costs on an empty input would say nothing about any layout.
            return False
        return value.shape is None or dims.are_compatible(shape, dims.static(value.dims))

    return shapes if all(fits(value, shape) for value, shape in shapes.items()) else {}


def choose_samples(
    function: Function,
    sample_shapes: Mapping[Value, PartialShape],
    layouts: Mapping[Value, Layout],
    mesh: Mesh,
    tiles: Mapping[Value, Sequence[int]] | None = None,
) -> Samples:
    """Takes the sizes in `sample_shapes`, and fills in the rest so that `layouts` divide them.

    So do `tiles`, the counts of each tiled input.
    """
    sampler = _Sampler(function, sample_shapes, layouts, mesh, tiles or {})
    sample = sampler.choose()
    large_batches = {
        symbol: max(size, LARGE_BATCH) for symbol, size in sample.items() if symbol.index == 0
    }
    return Samples(sample, sampler.complete(sample | large_batches), sampler.given_symbols())


class _Sampler:
    def __init__(
        self,
        function: Function,
        sample_shapes: Mapping[Value, PartialShape],
        layouts: Mapping[Value, Layout],
        mesh: Mesh,
        tiles: Mapping[Value, Sequence[int]],
    ) -> None:
        self._function = function
        self._tiles = tiles
        self._tiled: set[Symbol] = set()
        self._given: dict[Symbol, int] = {}  # by the spec
        self._blocks: dict[Symbol, int] = {}  # into how many each dynamic size is split, at most
        for value in function.graph.args:
            self._add_input(value, sample_shapes.get(value), layouts.get(value), mesh)
        # Sizes that usually follow from others, such as two that meet in a broadcast.
        self._usual = {
            symbol: size for symbol, size in function.usual_sizes.items() if symbol in self._blocks
        }
        for symbol, size in self._usual.items():
            twin = dims.as_symbol(size)
            if twin is not None and twin in self._blocks:
                self._blocks[twin] = max(self._blocks[twin], self._blocks[symbol])
                if symbol in self._tiled:
                    self._tiled.add(twin)
                if symbol in self._given:
                    self._given.setdefault(twin, self._given[symbol])

    def _add_input(
        self, value: Value, sample_shape: PartialShape, layout: Layout | None, mesh: Mesh
    ) -> None:
        for dim, size in enumerate(value.dims):
            symbol = dims.as_symbol(size)
            if symbol is None:
                continue
            blocks = 1 if layout is None else mesh.ways(layout.dims[dim].axes)
            if dim == 0:
                blocks *= mesh.micro_batches
            if value in self._tiles and self._tiles[value][dim] > 1:
                blocks *= self._tiles[value][dim]
                self._tiled.add(symbol)
            self._blocks[symbol] = max(self._blocks.get(symbol, 1), blocks)
            number = sample_shape[dim] if sample_shape else None
            if number is not None:
                self._given[symbol] = number

    def choose(self) -> dict[Symbol, int]:
        """A sample that the model's ops accept, or else one that breaks the fewest requirements."""
        slacks = self._slacks()
        for tile_length, length in itertools.product((TILE_LENGTH, 0), LENGTHS):
            sample = self._with_length(length, tile_length)
            if all(dims.evaluate(slack, sample) >= 0 for slack in slacks):
                return sample

        def violations(sample: dict[Symbol, int]) -> int:
            return sum(1 for slack in slacks if dims.evaluate(slack, sample) < 0)

        solved = satisfy_slacks(self._with_length(LENGTHS[0]), slacks, self._given)
        return min(self._with_length(LENGTHS[0]), self.complete(solved), solved, key=violations)

    def complete(self, sample: dict[Symbol, int]) -> dict[Symbol, int]:
        """Overrides a sample with the given sizes, and those that usually follow from others."""
        sample = sample | self._given
        following = {symbol: dims.evaluate(size, sample) for symbol, size in self._usual.items()}
        return sample | following | self._given

    def given_symbols(self) -> set[Symbol]:
        symbols = set(self._given)
        for symbol, size in self._usual.items():
            if all(operand in self._given for operand in dims.symbols([size])):
                symbols.add(symbol)
        return symbols

    def _with_length(self, length: int, tile_length: int = 0) -> dict[Symbol, int]:
        """The default batch, and `length` for all other sizes, rounded up to divide evenly."""
        sample = {}
        for symbol, blocks in self._blocks.items():
            size = BATCH if symbol.index == 0 else length
            if symbol.index and symbol in self._tiled:
                size = max(size, tile_length * blocks)
            sample[symbol] = math.ceil(size / blocks) * blocks
        return self.complete(sample)

    def _slacks(self) -> Sequence[Dim]:
        """Expressions in the inputs' sizes that the model's ops require to be 0 or more."""
        slacks = [
            requirement.slack
            for requirement in self._function.requirements
            if all(symbol in self._blocks for symbol in dims.symbols([requirement.slack]))
        ]
        slacks += non_empty_slacks(self._function.graph, lambda symbol: symbol.kind == "input")
        return slacks
