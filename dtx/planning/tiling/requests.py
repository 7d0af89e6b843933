"""Works out which tile of an op a loop needs: along which labels, and over which indices."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from dtx.planning.tiling.extents import (
    CannotTile,
    LabelExtent,
    LabelExtents,
    TileAxis,
    View,
    extents_on,
    finer,
    rescaled,
)
from dtx.planning.tiling.loops import MAX_RESULT_RANK, OpenLoop
from dtx.planning.tiling.ops import NEEDS_ALL, TileableOp, TileableOps
from dtx.planning.tiling.runs import SymbolSource, TileRuns
from dtx.planning.tiling.tile_expansion import Tile, TiledOp, expand_for_tile
from dtx.sharding import Axes, CostModel, IndexRun, Mesh
from dtx.spmd import Sharded, Step

_NOT_BY_TILES = "it does not give all its results by tiles"


class Request(NamedTuple):
    """What one loop needs of one op, and one step can give."""

    op: TileableOp
    loop: OpenLoop
    labels: LabelExtents
    reads: list[Tile]  # the tiles of the op's results that later ops of the loop read
    kept: Sequence[Sharded] = ()  # the op's results that the loop is to put together

    def runs(self) -> dict[TileAxis, IndexRun]:
        """For each axis, the range of the op's label that holds all that is needed."""
        op = self.op
        runs = {}
        for axis, label in self.labels.items():
            axis_runs = self.loop.axes[axis]
            size = op.extent_size(label)
            wanted = [axis_runs.core(size)] if self.kept or op.checks_values else []
            for read in self.reads:
                computed = op.result_extents(read.source, self.labels)[axis]
                for run in map(axis_runs.enclosing, read.runs[axis]):
                    wanted.append(axis_runs.named_run(rescaled(run, read.extents[axis], computed)))
            runs[axis] = axis_runs.hull(wanted, size)
        return runs

    def overhead(self) -> float:
        """The share that margins add to the op's tile."""
        growth = 1.0
        for axis, run in self.runs().items():
            size = self.op.extent_size(self.labels[axis])
            growth *= 1 + self.loop.axes[axis].margin(run, size).overhead
        return growth - 1

    def expand(self, cost_model: CostModel) -> TiledOp:
        """The step that meets the request. Raises CannotTile if there is none."""
        tiled = expand_for_tile(self.op, self.labels, self.runs(), self.loop.axes, cost_model)
        needed = [*self.kept, *(read.source for read in self.reads)]
        if any(value not in tiled.results for value in needed):
            raise CannotTile(_NOT_BY_TILES)
        for value in self.kept:
            self._check_assembly(tiled.results[value], cost_model.mesh)
        return tiled

    def _check_assembly(self, tile: Tile, mesh: Mesh) -> None:
        """Raises CannotTile unless a result can be put together from such tiles."""
        lacking = (self.labels[axis] for axis in self.labels if axis not in tile.extents)
        if any(self.op.is_kept(extent.label) for extent in lacking):
            raise CannotTile(_NOT_BY_TILES)
        view = View(tile.source, tile.extents, mesh)
        if not all(map(view.has_usual_blocks, tile.extents)):
            raise CannotTile("its tiles do not line up with its devices' blocks")
        if view.rank > MAX_RESULT_RANK:
            raise CannotTile("its result has too many dimensions")


def requests_of_readers(
    ops: TileableOps, op: TileableOp, reads: Sequence[tuple[OpenLoop, Tile]]
) -> list[Request]:
    """Groups reads by loop and by labels. Raises CannotTile if one cannot be met in its loop."""
    mesh = ops.cost_model.mesh
    requests: dict[Hashable, Request] = {}
    for loop, read in reads:
        labels = op.labels_for(read.source, read.extents)
        computed = op.result_extents(read.source, labels)
        common = {axis: finer(computed[axis], read.extents[axis]) for axis in labels}
        is_strided = any(run.step != 1 for runs in read.runs.values() for run in runs)
        if is_strided and common != read.extents:
            raise CannotTile("its tiles do not line up with its shape")
        for extents in (computed, common):
            view = View(read.source, extents, mesh)
            if any(view.mesh_axes(axis) != loop.axes[axis].mesh_axes for axis in labels):
                raise CannotTile("it is split in another way than the loop")
        if not op.step.place.covers(loop.place, mesh) or _is_repeated(ops, op, loop, labels):
            raise CannotTile("it is better computed before the loop")
        key = (loop, frozenset(labels.items()))
        requests.setdefault(key, Request(op, loop, labels, [])).reads.append(read)
    return list(requests.values())


def _is_repeated(ops: TileableOps, op: TileableOp, loop: OpenLoop, labels: LabelExtents) -> bool:
    """Whether each tile along some axis would repeat the same work, as for attention's keys.

    That is accepted for what is as cheap as a mask.
    """
    lacking = {axis for axis in loop.axes if axis.tiles > 1 and axis not in labels}
    if lacking and op.step.work:
        return True
    return any(lacking & ops.reach.tiled_axes(value) for value in op.step.outputs)


def request_of_new_loop(
    ops: TileableOps, op: TileableOp, kept: Sequence[Sharded], phase: int, symbols: SymbolSource
) -> Request:
    """A loop that gives results of an op, along every axis that can run through it.

    A label that the results have comes first: attention goes by queries, and not by keys.
    """

    def request_along(labels: LabelExtents) -> Request:
        axes = {
            axis: TileRuns(
                axis.tiles,
                op.extent_size(labels[axis]),
                _mesh_axes(op, labels, axis, ops.cost_model.mesh),
                symbols,
                ops.cost_model,
            )
            for axis in sorted(labels)
        }
        return Request(op, OpenLoop(phase, axes, op.step.place), labels, [], kept)

    labels: dict[TileAxis, LabelExtent] = {}
    obstacle = CannotTile(NEEDS_ALL)
    reached = ops.reach.labels(op.factors, op.operands)
    for axis in sorted(reached, key=lambda axis: (axis.tiles > 1, -axis.tiles)):
        if axis.tiles == 1 and axis not in ops.halo_axes:
            continue
        for extent in sorted(reached[axis], key=lambda each: not op.is_kept(each.label)):
            try:
                trial = request_along({**labels, axis: op.checked(extent)})
                if axis.tiles > 1:
                    trial.expand(ops.cost_model)
            except CannotTile as error:
                obstacle = error
            else:
                labels[axis] = trial.labels[axis]
                break
    if not any(axis.tiles > 1 for axis in labels):
        raise obstacle
    return request_along(labels)


def _mesh_axes(op: TileableOp, labels: LabelExtents, axis: TileAxis, mesh: Mesh) -> Axes:
    """The mesh axes that split a tile axis's extent, in the op's own tensors."""
    tensors = [*zip(op.expanded.results, op.factors.results, strict=True)]
    for position, operand in reversed(list(op.expanded.operands.items())):
        tensors.append((operand, op.factors.operands[position] or []))
    for value, tensor in tensors:
        extents = extents_on(tensor, labels)
        if axis in extents:
            return View(value, extents, mesh).mesh_axes(axis)
    raise CannotTile(NEEDS_ALL)


def obstacle_of(ops: TileableOps, step: Step) -> str | None:
    """Why no loop could give a step's results, or None if one could or no tiles reach it."""
    if step in ops.obstacles:
        return ops.obstacles[step]
    op = ops.by_step[step]
    if not any(map(ops.reach.tiled_axes, op.operands.values())):
        return None
    try:
        request_of_new_loop(ops, op, step.outputs, 0, SymbolSource())
    except CannotTile as obstacle:
        return str(obstacle)
    return None
