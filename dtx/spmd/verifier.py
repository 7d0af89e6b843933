"""What holds of every Program between two passes. One that breaks it shows a bug in dtx."""

from dtx.ir import DType, Node
from dtx.ir.verifier import Definitions, require
from dtx.sharding import MICRO, Reducer
from dtx.spmd.collectives import (
    AllReduce,
    Broadcast,
    Collective,
    Fetch,
    Relayout,
    Send,
    relayout_kind,
)
from dtx.spmd.kernels import RunReplicated
from dtx.spmd.program import Branch, Compute, Loop, Program, Step


def verify_program(
    program: Program, owner: Node | None = None, around: Definitions | None = None
) -> None:
    known = around or Definitions()
    known.define(program.args, owner)
    for step in program.steps:
        # Collectives that travel together do so at the first of them.
        known.use(
            [
                v
                for each in (step.batch if isinstance(step, Collective) else ())
                for v in each.inputs
            ],
            step.node,
        )
        known.use(step.inputs, step.node)
        for region in step.regions:
            verify_program(region, step.node, known)
        known.define(step.outputs, step.node)
        verify_step(step)
    known.use(program.results, owner)
    require(
        not any(value.sharding.pending for value in program.results),
        owner,
        "a result is still to be reduced",
    )
    known.visible.difference_update(program.args, *(step.outputs for step in program.steps))


def verify_step(step: Step) -> None:
    node = step.node
    for value in (*step.inputs, *step.outputs):
        sharding, axes = value.sharding, (*value.sharding.axes, *value.sharding.pending)
        require(
            len(sharding.dims) == value.rank, node, f"the layout of {value.name} must have its rank"
        )
        require(len(axes) == len(set(axes)), node, f"the layout of {value.name} uses an axis twice")
        require(
            bool(sharding.pending) == bool(sharding.reducer),
            node,
            "a pending reduction needs axes and a reducer",
        )
        is_logical = sharding.reducer in (Reducer.ANY, Reducer.ALL)
        require(
            not sharding.pending or is_logical == (value.dtype == DType.bool),
            node,
            "only Any and All reduce bool",
        )
    pending = {axis for value in step.inputs for axis in value.sharding.pending}
    if isinstance(step, (Relayout, AllReduce)):
        (source,), (result,) = step.inputs, step.outputs
        require(
            (source.shape, source.dtype) == (result.shape, result.dtype),
            node,
            "a transfer changes no type",
        )
        if isinstance(step, Relayout):
            kind = relayout_kind(source.sharding, result.sharding)
            require(
                type(step) is kind, node, f"these layouts call for {kind.__name__}, not {step.kind}"
            )
            require(
                {*step.summed} <= {*result.sharding.axes},
                node,
                "the reduced axes must split the result",
            )
        else:
            is_finished = step.axes and source.sharding.dims == result.sharding.dims
            require(
                is_finished and {*result.sharding.pending} < pending,
                node,
                "it must finish what is pending, only",
            )
    else:
        kept = {axis for value in step.outputs for axis in value.sharding.pending}
        require(pending <= kept, node, "it takes a partial result for a finished one")
    if isinstance(step, Compute) and isinstance(step.kernel, RunReplicated):
        require(
            all(value.sharding.is_replicated for value in step.inputs),
            node,
            "it needs whole operands",
        )
    if isinstance(step, (Loop, Branch)):
        choice, alike = step.inputs, [region.results for region in step.regions]
        if isinstance(step, Loop):
            condition, body = step.regions
            choice, alike = (
                condition.results,
                [[*step.inputs], condition.args, body.args, body.results],
            )
        require(
            len(choice) == 1 and choice[0].sharding.is_replicated,
            node,
            "every device must know which way to go",
        )
        # A whole tensor may differ in rank between turns or branches.
        splits = {
            tuple(v.sharding.axes and v.sharding for v in values)
            for values in (step.outputs, *alike)
        }
        require(len(splits) == 1, node, "its regions must keep the layouts of its results")
    if step.map_axes:
        shared = (
            each.axes if isinstance(each, Collective) else getattr(each, "once", ())
            for each in step.walk()
        )
        require(not any(shared), node, "devices that run their own turns can exchange nothing")
    for value in step.outputs:
        require(
            value.varying.isdisjoint(value.at.axes) or value.ragged,
            node,
            f"blocks of {value.name} are left out",
        )
    for value in () if isinstance(step, (Fetch, Send, Loop)) else step.inputs:
        held, needed = dict(value.at.indices), dict(step.at.indices)
        is_there = all(
            axis in needed and {*needed[axis]} <= {*held[axis]} for axis in held.keys() - {MICRO}
        )
        require(
            is_there or isinstance(step, Broadcast), node, f"{value.name} is not where it is used"
        )
    split = {axis for value in step.outputs for axis in value.sharding.axes}
    require(split.isdisjoint(step.leaders), node, "only replicated work can be left to one device")
