"""Expands one op for one tile, by the same hooks that expand it for the devices' blocks.

A rule's `expand` hook asks for the blocks of a label, and fetches what each needs of an operand.
Here it gets a single block, the tile, and its fetches are only noted: they are the op's margins.
So any op that has a halo can be tiled, and no rule says more than it did. A hook that does more
than fetch and compute, such as a scan, raises CannotTile.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dtx.ir import Dim, DType, Effect, Shape, dims
from dtx.planning.tiling.extents import (
    CannotTile,
    Extents,
    LabelExtents,
    TileAxis,
    View,
    extents_on,
)
from dtx.planning.tiling.ops import TileableOp
from dtx.planning.tiling.runs import TileRuns
from dtx.rules.expansion import Expansion, WantedRuns
from dtx.rules.factors import DimFactors
from dtx.sharding import (
    TILES,
    Axes,
    BlockIndices,
    CostModel,
    IndexRun,
    Mesh,
    Reducer,
    Sharding,
    block_indices,
    block_run,
    indices_of_broadcast,
)
from dtx.spmd import ByRule, Compute, Label, ProgramBuilder, Sharded

_NEEDS_OTHER_TILES = "each tile would need the results of other tiles"


@dataclass(eq=False)
class Tile:
    """The part of a tensor that a loop has, or needs, in one iteration."""

    source: Sharded  # the tensor in full
    extents: Extents
    runs: Mapping[TileAxis, tuple[IndexRun, ...]]  # of each extent's global indices
    tensor: Sharded
    # The larger tile to slice it from. With None, it is sliced from `source`.
    holder: Tile | None = None


@dataclass(eq=False)
class TiledOp:
    """One op's step on one tile, and what that step reads."""

    op: TileableOp
    step: Compute
    input_factors: Sequence[Sequence[DimFactors]]  # the labelled dimensions of each of its inputs
    reads: list[Tile]
    whole: list[Sharded]  # the operands that it needs in full
    results: dict[Sharded, Tile]  # by the untiled results
    reducer: Reducer | None  # set if a result may be a partial one


def expand_for_tile(
    op: TileableOp,
    labels: LabelExtents,
    runs: Mapping[TileAxis, IndexRun],
    axes: Mapping[TileAxis, TileRuns],
    cost_model: CostModel,
) -> TiledOp:
    """The step that computes these runs of these labels. Raises CannotTile if there is none."""
    expansion = _TileExpansion(op, labels, runs, axes, cost_model)
    rule = op.factors.rule
    split_labels = {*op.expanded.assignment, *expansion.tiled}
    results = expansion.apply_rule(rule.expand if rule.needs_expand(split_labels) else None)
    return expansion.finish(results)


class _TileExpansion(Expansion):
    def __init__(
        self,
        op: TileableOp,
        labels: LabelExtents,
        runs: Mapping[TileAxis, IndexRun],
        axes: Mapping[TileAxis, TileRuns],
        cost_model: CostModel,
    ) -> None:
        self._op = op
        self._labels = labels
        self._runs = runs
        self._axes = axes
        self._mesh = cost_model.mesh
        self.tiled = {extent.label: runs[axis] for axis, extent in labels.items()}
        self._check_divided_once()
        reducers = {op.factors.rule.reduce[label] for label in self.tiled if not op.is_kept(label)}
        if len(reducers) > 1:
            raise CannotTile(_NEEDS_OTHER_TILES)
        self._reducer = next(iter(reducers), None)
        self._has_margins = False
        self._reads: list[Tile] = []
        self._whole: list[Sharded] = []
        self._fetched: dict[Sharded, int] = {}  # what `fetch` gave, with its operand's position
        self._results: dict[Sharded, Tile] = {}

        # One tensor may be several operands with different labels, so each gets a stand-in.
        stand_ins = {position: replace(operand) for position, operand in op.operands.items()}
        self._positions = {stand_in: position for position, stand_in in stand_ins.items()}
        super().__init__(
            builder=ProgramBuilder(cost_model),
            node=op.step.node,
            assignment=op.expanded.assignment,
            sizes=op.factors.sizes,
            operands=stand_ins,
            result_shardings=[value.sharding for value in op.expanded.results],
            partition=_refuse,
            fails_on_empty=op.factors.rule.fails_on_empty,
            is_view=op.factors.rule.is_view,
            work=op.step.work,
        )

    def _check_divided_once(self) -> None:
        """A hook takes one range of a contiguous label, and so only one axis can divide it."""
        labels = [extent.label for extent in self._labels.values()]
        if any(labels.count(label) > 1 for label in self._op.factors.contiguous):
            raise CannotTile(_NEEDS_OTHER_TILES)

    # What a hook may ask.

    def axes(self, label: Label) -> Axes:
        axes = super().axes(label)
        return (*axes, TILES) if label in self.tiled else axes

    def blocks(self, label: Label, size: Dim | None = None) -> list[IndexRun]:
        if size is None:
            size = self.sizes[label]
        if label not in self.tiled:
            ways = self._mesh.ways(self.axes(label))
            return [block_run(size, ways, index) for index in range(ways)]
        if size != self._op.label_size(label):
            raise CannotTile("its results would need different tiles")
        return [self.tiled[label]]

    def would_send(self, value: Sharded, wanted: WantedRuns) -> bool:
        return False

    def fetch(self, value: Sharded, wanted: WantedRuns, purpose: str = "Exchange") -> Sharded:
        if value not in self._positions:
            raise CannotTile(_NEEDS_OTHER_TILES)
        fetched = {}
        for dim, (label, runs) in wanted.items():
            if label in self.tiled:
                (fetched[dim],) = runs
                continue
            own = block_indices(value.sharding.dims[dim], value.dims[dim], self._mesh)
            if own != BlockIndices(self.axes(label), tuple(map(tuple, runs))):
                raise CannotTile("it moves data between devices")
        read = self._read(self._positions[value], fetched)
        self._fetched[read] = self._positions[value]
        return read

    def result(self, index: int = 0) -> Sharded:
        source = self._op.expanded.results[index]
        extents = extents_on(self._op.factors.results[index], self._labels)
        tile = self._tile(source, extents, {axis: (self._runs[axis],) for axis in extents})
        if self._reducer:
            pending = (*source.sharding.pending, TILES)
            tile.tensor.sharding = Sharding(tile.tensor.sharding.dims, pending, self._reducer)
        self._results[tile.tensor] = tile
        return tile.tensor

    def constant(self, value: Any, dtype: DType) -> Sharded:
        """A tensor that nothing defines. `finish` refuses a step that uses it."""
        return Sharded(self.node.name, dtype)

    # What it may not.

    @property
    def mesh(self) -> Mesh:
        raise CannotTile(_NEEDS_OTHER_TILES)

    def tensor(self, dtype: DType, shape: Shape, *args: Any, **kwargs: Any) -> Sharded:
        raise CannotTile(_NEEDS_OTHER_TILES)

    def apply(self, op: str, *operands: Any, **attrs: Any) -> Sharded:
        raise CannotTile(_NEEDS_OTHER_TILES)

    # The outcome.

    def finish(self, results: Sequence[Sharded]) -> TiledOp:
        steps = self.builder.steps
        if len(steps) != 1 or not isinstance(steps[0], Compute):
            raise CannotTile(_NEEDS_OTHER_TILES)
        step = steps[0]
        known = self._positions | self._fetched
        if not known.keys() >= set(step.inputs):
            raise CannotTile(_NEEDS_OTHER_TILES)
        factors = [self._op.factors.operands[known[value]] or () for value in step.inputs]
        step.inputs = [
            value if value in self._fetched else self._read(known[value], {})
            for value in step.inputs
        ]
        step.effect = Effect.NONE
        assert isinstance(step.kernel, ByRule)
        step.kernel = replace(step.kernel, tiles=self.tiled, has_margins=self._has_margins)
        if step.work:
            step.work = replace(step.work, flops=self._flops_of_tile(step.work.flops))
        tiles = [self._results[value] for value in results if value in step.outputs]
        by_source = {tile.source: tile for tile in tiles}
        return TiledOp(self._op, step, factors, self._reads, self._whole, by_source, self._reducer)

    def _flops_of_tile(self, flops: Dim) -> Dim:
        """The op's FLOPs, scaled from the first device's block to the tile."""
        for axis, extent in self._labels.items():
            block = self._axes[axis].blocks(self._op.extent_size(extent))[0]
            flops = flops * self._runs[axis].count // block.count
        return flops

    def _read(self, position: int, fetched: Mapping[int, Sequence[IndexRun]]) -> Sharded:
        """An operand's tile: the runs `fetched` along those dimensions, and else the op's own."""
        source = self._op.operands[position]
        extents = extents_on(self._op.factors.operands[position] or (), self._labels)
        needs = {**self._broadcast_runs(position, extents), **fetched}
        if extents and source.dtype == DType.resource:
            raise CannotTile("it reads a variable")
        if not needs.keys() <= {extent.dim for extent in extents.values()}:
            raise CannotTile(_NEEDS_OTHER_TILES)
        # Only a halo can bring a tensor from another stage.
        is_at_hand = source.place.covers(self._op.step.place, self._mesh)
        if not is_at_hand and (not fetched or View(source, extents, self._mesh).rank > source.rank):
            raise CannotTile("it moves data between devices")
        if not extents:
            self._whole.append(source)
            return source
        runs = {}
        for axis, extent in extents.items():
            own = self._runs[axis]
            runs[axis] = tuple(
                self._axes[axis].named_run(run, only_if=own.count)
                for run in needs.get(extent.dim, [own])
            )
        tile = self._tile(source, extents, runs)
        self._has_margins |= bool(fetched)
        self._reads.append(tile)
        return tile.tensor

    def _broadcast_runs(self, position: int, extents: Extents) -> dict[int, list[IndexRun]]:
        """What a tile needs of each dimension whose size may turn out to be 1."""
        source = self._op.operands[position]
        axis_of = {extent.dim: axis for axis, extent in extents.items()}
        runs = {}
        for operand, dim, _, _ in self._op.factors.misaligned:
            if operand == position and dim in axis_of:
                runs[dim] = [indices_of_broadcast(source.dims[dim], self._runs[axis_of[dim]])]
            elif operand == position and source.sharding.dims[dim]:
                raise CannotTile("it moves data between devices")
        return runs

    def _tile(
        self, source: Sharded, extents: Extents, runs: Mapping[TileAxis, tuple[IndexRun, ...]]
    ) -> Tile:
        lengths = {
            axis: self._axes[axis].named(dims.total(run.count for run in of_axis))
            for axis, of_axis in runs.items()
        }
        return Tile(source, extents, runs, View(source, extents, self._mesh).tile(lengths))


def _refuse(_: object) -> Sequence[Sharded]:
    raise CannotTile(_NEEDS_OTHER_TILES)
