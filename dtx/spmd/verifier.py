"""Checks the invariants that every Program has between passes. A failure is a bug in dtx."""

from collections.abc import Sequence

from dtx.ir import DType, Node
from dtx.ir.verifier import Definitions, require
from dtx.sharding import MICRO, TILES, Reducer, Sharding
from dtx.spmd.collectives import AllReduce, Broadcast, Collective, Send
from dtx.spmd.fetches import Exchange, Fetch, Relayout, relayout_kind
from dtx.spmd.kernels import RunReplicated
from dtx.spmd.program import Branch, Compute, Loop, Program, Sharded, Step
from dtx.spmd.tile_loop import TileLoop


def verify_program(
    program: Program, owner: Node | None = None, around: Definitions | None = None
) -> None:
    """Raises Malformed. For a region, `owner` is its loop or branch, and `around` is in scope."""
    _verify_steps(program, owner, around or Definitions())
    # Only a loop's variables may stay pending, from one iteration to the next.
    stays_pending = _pending_axes(program.results) <= _pending_axes(program.args)
    require(stays_pending, owner, "a result is still to be reduced")


def _verify_steps(program: Program, owner: Node | None, definitions: Definitions) -> None:
    definitions.define(program.args, owner)
    for step in program.steps:
        if isinstance(step, Collective):
            # Combined collectives all run at the first of them, which so needs all their operands.
            for combined in step.batch:
                definitions.use(combined.inputs, step.node)
        definitions.use(step.inputs, step.node)
        for region in step.regions:
            # A tile may be a partial result.
            verify_region = _verify_steps if isinstance(step, TileLoop) else verify_program
            verify_region(region, step.node, definitions)
        definitions.define(step.outputs, step.node)
        verify_step(step)
    definitions.use(program.results, owner)
    definitions.visible.difference_update(program.args, *(step.outputs for step in program.steps))


def verify_step(step: Step) -> None:
    for value in (*step.inputs, *step.outputs):
        _verify_sharding(value, step.node)
    if isinstance(step, (Relayout, AllReduce)):
        _verify_transfer(step)
    else:
        stays_pending = _pending_axes(step.inputs) <= _pending_axes(step.outputs)
        require(stays_pending, step.node, "it takes a partial result for a finished one")
    if isinstance(step, Compute) and isinstance(step.kernel, RunReplicated):
        are_replicated = all(value.sharding.is_replicated for value in step.inputs)
        require(are_replicated, step.node, "it needs replicated operands")
    if isinstance(step, Exchange):
        _verify_exchange(step)
    if isinstance(step, (Loop, Branch)):
        _verify_control_flow(step)
    if isinstance(step, TileLoop):
        _verify_tile_loop(step)
    if step.map_axes:
        require(
            not any(map(_involves_other_devices, step.walk())),
            step.node,
            "devices that run their own iterations can exchange nothing",
        )
    _verify_places(step)


def _verify_sharding(value: Sharded, node: Node) -> None:
    sharding = value.sharding
    require(
        len(sharding.dims) == value.rank, node, f"the layout of {value.name} must have its rank"
    )
    axes = (*sharding.axes, *sharding.pending)
    require(len(axes) == len(set(axes)), node, f"the layout of {value.name} uses an axis twice")
    has_both_or_neither = bool(sharding.pending) == bool(sharding.reducer)
    require(has_both_or_neither, node, "a pending reduction needs axes and a reducer")
    if sharding.pending:
        is_logical = sharding.reducer in (Reducer.ANY, Reducer.ALL)
        require(is_logical == (value.dtype == DType.bool), node, "only Any and All reduce bool")


def _pending_axes(values: Sequence[Sharded]) -> set[str]:
    return {axis for value in values for axis in value.sharding.pending}


def _verify_transfer(step: Relayout | AllReduce) -> None:
    node = step.node
    (source,) = step.inputs
    (result,) = step.outputs
    keeps_type = source.shape == result.shape and source.dtype == result.dtype
    require(keeps_type, node, "a transfer changes no type")
    if isinstance(step, Relayout):
        kind = relayout_kind(source.sharding, result.sharding)
        require(
            type(step) is kind, node, f"these layouts call for {kind.__name__}, not {step.kind}"
        )
        is_scattered = set(step.reduced_axes) <= set(result.sharding.axes)
        require(is_scattered, node, "the reduced axes must split the result")
    else:
        keeps_splits = source.sharding.dims == result.sharding.dims
        reduces = set(result.sharding.pending) < set(source.sharding.pending)
        require(keeps_splits and reduces, node, "it must finish what is pending, and do no more")


def _verify_exchange(step: Exchange) -> None:
    (source,) = step.inputs
    (result,) = step.outputs
    kept = [dim for dim in range(source.rank) if dim not in result.explicit_indices]
    keeps_splits = all(source.sharding.dims[dim] == result.sharding.dims[dim] for dim in kept)
    require(keeps_splits, step.node, "it must list the indices of each dimension that it changes")


def _verify_control_flow(step: Loop | Branch) -> None:
    selector: Sequence[Sharded]
    if isinstance(step, Loop):
        condition, body = step.regions
        selector = condition.results
        matching = [step.inputs, condition.args, body.args, body.results]
    else:
        selector = step.inputs
        matching = [region.results for region in step.regions]
    is_replicated = len(selector) == 1 and selector[0].sharding.is_replicated
    require(is_replicated, step.node, "every device must know which way to go")

    def shardings(values: Sequence[Sharded]) -> list[Sharding | None]:
        # An unsplit tensor may differ in rank between iterations or branches.
        return [None if value.sharding.is_replicated else value.sharding for value in values]

    are_kept = all(shardings(values) == shardings(step.outputs) for values in matching)
    require(are_kept, step.node, "its regions must keep the layouts of its results")


def _verify_tile_loop(loop: TileLoop) -> None:
    is_pure = all(isinstance(step, Compute) and not step.effect for step in loop.body.steps)
    require(is_pure, loop.node, "a tile may be computed twice, and so can have no side effect")
    for tile, write, result in zip(loop.body.results, loop.writes, loop.outputs, strict=True):
        is_partial = TILES in tile.sharding.pending
        require(is_partial == bool(write.reducer), loop.node, "only partial results are combined")
        require(tile.rank == result.rank, loop.node, "a tile must have its result's rank")


def _involves_other_devices(step: Step) -> bool:
    if isinstance(step, Collective):
        return bool(step.axes)
    return isinstance(step, Compute) and step.runs_once


def _verify_places(step: Step) -> None:
    node = step.node
    for value in step.outputs:
        has_all_blocks = value.varying_axes.isdisjoint(value.place.axes)
        require(
            has_all_blocks or value.explicit_indices, node, f"blocks of {value.name} are left out"
        )
    if not isinstance(step, (Fetch, Send, Broadcast, Loop)):
        for value in step.inputs:
            require(_is_held_where_run(value, step), node, f"{value.name} is not where it is used")
    split_axes = {axis for value in step.outputs for axis in value.sharding.axes}
    is_replicated = split_axes.isdisjoint(step.leader_axes)
    require(is_replicated, node, "only replicated work can be left to one device")


def _is_held_where_run(value: Sharded, step: Step) -> bool:
    running = dict(step.place.indices)
    return all(
        axis in running and set(running[axis]) <= set(holding)
        for axis, holding in value.place.indices
        if axis != MICRO
    )
