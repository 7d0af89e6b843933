"""The indices that one loop's tiles cover along one axis, as formulas in the current tile's index.

The loop's results are divided evenly, into each tile's *core*. Every other run follows from the
cores, op by op, and has margins around its share of the tensor.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from dtx.ir import Dim, DType, Value, dims
from dtx.ir.dims import Symbol
from dtx.ir.tile_sizes import TileIndex, TileSize, tile_sizes_in
from dtx.ir.traversal import in_order
from dtx.sharding import Axes, CostModel, IndexRun, block_run
from dtx.spmd import TileCounter


class SymbolSource:
    """Numbers the symbols of one signature's loops."""

    def __init__(self) -> None:
        self.anchor = Value("(tile)", DType.int64)
        self.numbers = itertools.count()


class _Probe(NamedTuple):
    """One tile at which the sizes are evaluated, for costs."""

    block: int
    numbers: dict[Symbol, int]


class Margin(NamedTuple):
    """By how much a run exceeds its tile's share of an extent, at the sample sizes."""

    widest: int  # the most indices on one side of any tile
    overhead: float  # the longest run over the longest share, less 1


class TileRuns:
    """Names the runs of one axis of one loop, and knows their lengths at the sample sizes."""

    def __init__(
        self, tiles: int, size: Dim, mesh_axes: Axes, symbols: SymbolSource, cost_model: CostModel
    ) -> None:
        """`size` is the extent of the loop's first result, which `mesh_axes` split."""
        self.mesh_axes = mesh_axes
        self._symbols = symbols
        self._cost_model = cost_model
        self._ways = cost_model.mesh.ways(mesh_axes)
        self._size = size
        self._index = TileIndex(symbols.anchor, next(symbols.numbers))
        # An empty block has one empty tile, so that its results get their shapes.
        self._counts = [dims.clamp(block.count, 1, tiles) for block in self.blocks(size)]
        self._probes = self._choose_probes()
        self._named: dict[tuple[Dim, ...], Dim] = {}
        self._cores: dict[Dim, IndexRun] = {}
        # For each block, what each symbol would be if the block were a single tile.
        self._as_one_tile: list[dict[Symbol, Dim]] = [{} for _ in range(self._ways)]

    def _choose_probes(self) -> list[_Probe]:
        """The tiles at the ends, one in the middle, and the first block's last and longest."""
        size = self._cost_model.size
        counts = [
            size(count)
            for count, block in zip(self._counts, self.blocks(self._size), strict=True)
            if size(block.count) > 0
        ] or [1]
        middle = (len(counts) - 1) // 2
        chosen = [
            (0, 0),
            (0, counts[0] - 1),
            (middle, (counts[middle] - 1) // 2),
            (len(counts) - 1, counts[-1] - 1),
        ]
        return [_Probe(block, {self._index: tile}) for block, tile in dict.fromkeys(chosen)]

    def blocks(self, size: Dim) -> list[IndexRun]:
        return [block_run(size, self._ways, block) for block in range(self._ways)]

    def counter(self) -> TileCounter:
        size = self._cost_model.size
        longest = size(self.core(self._size).count)
        usual = size(self.blocks(self._size)[0].count) / longest if longest > 0 else 1
        return TileCounter(self._index, self._counts, self.mesh_axes, usual)

    # Making runs.

    def core(self, size: Dim) -> IndexRun:
        """The current tile's share of an extent. The cores of all tiles partition it."""
        if size not in self._cores:
            blocks = self.blocks(size)
            starts = []
            counts = []
            for block, tiles in zip(blocks, self._counts, strict=True):
                first = block.count * self._index.dim // tiles
                stop = block.count * (self._index.dim + 1) // tiles
                starts.append(block.start + first)
                counts.append(stop - first)
            start = self._define(starts)
            count = self._define(counts)
            for meanings, block in zip(self._as_one_tile, blocks, strict=True):
                meanings[start] = block.start
                meanings[count] = block.count
            self._cores[size] = IndexRun(start.dim, count.dim)
        return self._cores[size]

    def by_block(self, sizes: Sequence[Dim]) -> Dim:
        """A size that has one of these values on each block along the mesh axes."""
        if len(set(sizes)) == 1:
            return self.named(sizes[0])
        if tuple(sizes) not in self._named:
            self._named[tuple(sizes)] = self._define(sizes).dim
        return self._named[tuple(sizes)]

    def named(self, size: Dim) -> Dim:
        """A symbol for a formula that is never negative, unless it is that simple already."""
        if isinstance(size, int) or dims.as_symbol(size):
            return size
        if (size,) not in self._named:
            self._named[size,] = self._define([size]).dim
        return self._named[size,]

    def named_run(self, run: IndexRun, only_if: Dim = 1) -> IndexRun:
        """A run in named sizes, which is empty if the length `only_if` is 0.

        An empty run starts at 0, so that no start lies outside its tensor.
        """
        is_named = dims.as_symbol(run.start) and dims.as_symbol(run.count)
        if is_named and only_if in (1, run.count):
            return run
        count = self.named(run.count * dims.minimum(only_if, 1))
        return IndexRun(self.named(run.start * dims.minimum(count, 1)), count, run.step)

    def hull(self, runs: Sequence[IndexRun], size: Dim) -> IndexRun:
        """The shortest range that holds these named runs of an extent, whose steps must be 1."""
        first, *others = dict.fromkeys(runs or [IndexRun(0, 0)])
        if not others:
            return first
        start: Dim = size
        stop: Dim = 0
        for run in (first, *others):
            is_filled = dims.minimum(run.count, 1)
            start = dims.minimum(start, run.start + (1 - is_filled) * size)
            stop = dims.maximum(stop, run.stop * is_filled)
        start = self.named(start)
        return IndexRun(start, self.named(dims.maximum(stop - start, 0)))

    def enclosing(self, run: IndexRun) -> IndexRun:
        """The shortest range that holds a named run of any step."""
        if run.step == 1:
            return run
        last = run.start + (run.count - 1) * run.step
        lowest = run.start if run.step > 0 else last
        length = (run.count - 1) * abs(run.step) + 1
        return self.named_run(IndexRun(lowest, length), only_if=run.count)

    def over_blocks(self, run: IndexRun) -> list[IndexRun]:
        """For each block, a range that holds the run of each of its tiles: its one wide halo."""
        return [
            IndexRun(self._over_block(run.start, meanings), self._over_block(run.count, meanings))
            for meanings in self._as_one_tile
        ]

    def _over_block(self, size: Dim, meanings: dict[Symbol, Dim]) -> Dim:
        def meaning(symbol: Symbol) -> Dim:
            return meanings.get(symbol, symbol.dim)

        def untranslated(sizes: Sequence[Dim]) -> list[TileSize]:
            return [symbol for symbol in tile_sizes_in(sizes) if symbol not in meanings]

        for symbol in in_order(untranslated([size]), lambda each: untranslated(each.formulas)):
            (formula,) = symbol.formulas
            meanings[symbol] = self.named(dims.substitute(formula, meaning))
        return dims.substitute(size, meaning)

    def _define(self, formulas: Sequence[Dim]) -> TileSize:
        """A new symbol, with one formula for all blocks or one for each."""
        is_shared = len(formulas) == 1
        numbers = [
            self._evaluate(formulas[0 if is_shared else probe.block], probe)
            for probe in self._probes
        ]
        axes = () if is_shared else self.mesh_axes
        source = self._symbols
        symbol = TileSize(source.anchor, next(source.numbers), formulas, axes, max(numbers))
        for probe, number in zip(self._probes, numbers, strict=True):
            probe.numbers[symbol] = number
        return symbol

    # Measuring runs.

    def _evaluate(self, size: Dim, probe: _Probe) -> int:
        def number(symbol: Symbol) -> int:
            if symbol in probe.numbers:
                return probe.numbers[symbol]
            return self._cost_model.size(symbol.dim)

        return dims.evaluate(dims.substitute(size, number), {})

    def margin(self, run: IndexRun, size: Dim) -> Margin:
        """How far a range of an extent reaches beyond the tile's own share of that extent."""
        core = self.core(self._size)
        scale = self._cost_model.size(size) / max(self._cost_model.size(self._size), 1)
        widest = 0.0
        for probe in self._probes:
            if self._evaluate(run.count, probe):
                before = self._evaluate(core.start, probe) * scale - self._evaluate(
                    run.start, probe
                )
                after = self._evaluate(run.stop, probe) - self._evaluate(core.stop, probe) * scale
                widest = max(widest, before, after)
        share = max(self._cost_model.size(core.count) * scale, 1)
        return Margin(math.ceil(round(widest, 6)), self._cost_model.size(run.count) / share - 1)
