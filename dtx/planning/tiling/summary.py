"""Describes what the `tile` pass did, for the report."""

from collections.abc import Iterator
from dataclasses import dataclass

from dtx.planning.cost.costs import Costs
from dtx.planning.tiling.extents import View
from dtx.planning.tiling.grouping import Grouped
from dtx.planning.tiling.loops import OpenLoop
from dtx.planning.tiling.ops import TileableOps
from dtx.planning.tiling.requests import obstacle_of
from dtx.planning.tiling.tile_expansion import Tile
from dtx.sharding import CostModel
from dtx.spmd import Exchange, Program, Sharded, Step, TileLoop


@dataclass(frozen=True)
class TileOfTensor:
    """The largest tile that a loop has of a tensor, at the sample sizes."""

    source: Sharded
    shape: list[int]  # with the margins
    margins: list[int]  # for each dimension, the most that is added on one side
    bytes: int


@dataclass(frozen=True)
class LoopSummary:
    step: TileLoop
    reads: list[TileOfTensor]  # of the tensors that exist in full before it
    computed: list[TileOfTensor]
    results: list[Sharded]


@dataclass(frozen=True)
class UntiledStep:
    """A step that tiles reach and cannot go through, with the bytes that it needs in full."""

    step: Step
    reason: str
    bytes: int


@dataclass(frozen=True)
class Tiling:
    """The loops over tiles of one signature."""

    loops: list[LoopSummary]
    untiled_steps: list[UntiledStep]
    untiled_costs: Costs  # of the same plan without tiles


def summarize(grouped: Grouped, ops: TileableOps, untiled: Program, untiled_costs: Costs) -> Tiling:
    loops = [_summarize_loop(step, loop, ops.cost_model) for step, loop in grouped.loops.items()]
    return Tiling(loops, list(_untiled_steps(grouped, ops, untiled)), untiled_costs)


def _untiled_steps(grouped: Grouped, ops: TileableOps, untiled: Program) -> Iterator[UntiledStep]:
    """The steps that cannot be tiled, and that have a tensor which would be worth tiling."""
    boundary = {*untiled.args, *untiled.results}  # These exist in full anyway.
    remaining = set(grouped.steps)
    for step in untiled.steps:
        # A loop could replace any halo or shift by its own wide halo.
        if step not in remaining or isinstance(step, Exchange) or step in ops.shifts:
            continue
        tensors = ops.bytes.keys() & {*step.used_tensors(), *step.outputs}
        tiled = {each for each in tensors if ops.reach.tiled_axes(each) or each in grouped.sliced}
        inside = _largest_step_inside(step, ops.cost_model) if tiled else 0
        largest = max([inside, *(ops.bytes[value] for value in tiled - boundary)])
        if largest > ops.largest_tile and (reason := obstacle_of(ops, step)):
            size = inside + sum(ops.bytes[value] for value in tensors - boundary)
            yield UntiledStep(step, reason, size)


def _largest_step_inside(step: Step, cost_model: CostModel) -> int:
    """The most bytes that one step of a loop or a branch gives."""
    sizes = (
        sum(int(value.local_bytes(cost_model).max()) for value in inner.outputs)
        for region in step.regions
        for inner in region.walk()
    )
    return max(sizes, default=0)


def _summarize_loop(step: TileLoop, loop: OpenLoop, cost_model: CostModel) -> LoopSummary:
    ops = list(reversed(loop.ops))
    reads = [read for op in ops for read in op.reads if read.holder is None]
    computed = [tile for op in ops for tile in op.results.values()]
    return LoopSummary(
        step,
        reads=[_describe(tile, loop, cost_model) for tile in reads],
        computed=[_describe(tile, loop, cost_model) for tile in computed],
        results=[result.value for result in reversed(loop.results)],
    )


def _describe(tile: Tile, loop: OpenLoop, cost_model: CostModel) -> TileOfTensor:
    view = View(tile.source, tile.extents, cost_model.mesh)
    margins = [0] * tile.source.rank
    for axis, extent in tile.extents.items():
        axis_runs = loop.axes[axis]
        hull = axis_runs.hull(list(map(axis_runs.enclosing, tile.runs[axis])), view.size(axis))
        widest = axis_runs.margin(hull, view.size(axis)).widest * cost_model.size(extent.inner)
        margins[extent.dim] = max(margins[extent.dim], widest)
    shape = cost_model.shape(tile.tensor.local_shape(cost_model.mesh, 0))
    return TileOfTensor(tile.source, shape, margins, int(tile.tensor.local_bytes(cost_model).max()))
