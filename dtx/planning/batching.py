"""Fuses small collectives of one kind, to pay for latency once. It is a step of `schedule`.

This resembles gradient bucketing. The steps stay separate in the Program, and share a `batch` list.
"""

from collections.abc import Collection, Hashable
from typing import NamedTuple

from dtx.rules import Trait, has
from dtx.sharding import MICRO, CostModel
from dtx.spmd import (
    AllGather,
    AllReduce,
    Collective,
    Program,
    ReduceScatter,
    Relayout,
    Sharded,
    Step,
)

SMALL_BYTES = 64 * 1024  # Below this, a transfer's latency outweighs its size.


class _Batch(NamedTuple):
    position: int  # of its first step, which is where the whole batch runs
    steps: list[Collective]


def is_small(step: Collective, cost_model: CostModel) -> bool:
    """Whether the larger end of a collective is below `SMALL_BYTES` on every device."""
    larger_end = step.outputs[0] if isinstance(step, AllGather) else step.inputs[0]
    return int(larger_end.local_bytes(cost_model).max()) < SMALL_BYTES


def batch_small_collectives(program: Program, cost_model: CostModel) -> None:
    """Adds each small collective to the latest batch of its kind, if its operand is ready."""
    keys: dict[Collective, Hashable] = {}
    for step in program.steps:
        if isinstance(step, (AllReduce, AllGather, ReduceScatter)):
            key = _batch_key(step, cost_model)
            if key is not None:
                keys[step] = key
    _hoist_weight_reads(program, {step.inputs[0] for step in keys})

    produced_at = {
        value: position for position, step in enumerate(program.steps) for value in step.outputs
    }
    latest: dict[Hashable, _Batch] = {}
    for collective, key in keys.items():
        ready_at = produced_at.get(collective.inputs[0], -1)
        if key not in latest or ready_at >= latest[key].position:
            latest[key] = _Batch(produced_at[collective.outputs[0]], [])
        collective.batch = latest[key].steps
        collective.batch.append(collective)


def _batch_key(step: AllReduce | Relayout, cost_model: CostModel) -> Hashable | None:
    """What the collectives of one batch have in common; None if this one must travel alone."""
    (operand,) = step.inputs
    (result,) = step.outputs
    is_static = all(isinstance(size, int) for size in operand.dims)
    if step.leader_axes or MICRO in step.axes or not is_static or not is_small(step, cost_model):
        return None
    axes = step.axes
    if isinstance(step, Relayout):
        if not step.is_among_peers(cost_model.mesh):
            return None
        even_split = step.even_split(cost_model.mesh)
        if even_split is None:
            return None
        _, axes = even_split
    return (
        step.kind,
        axes,
        operand.block_dtype,
        result.block_dtype,
        operand.sharding.reducer,
        step.place,
    )


def _hoist_weight_reads(program: Program, operands: Collection[Sharded]) -> None:
    """Moves the reads of weights that give these operands to the front, so that they are ready.

    A weight is otherwise read just before its first use.
    """

    def can_be_hoisted(step: Step) -> bool:
        is_read = has(step.node, Trait.READS_VARIABLE) and bool(step.effect)
        if not is_read or step.node.controls:
            return False
        return step.outputs[0] in operands and step.inputs[0].producer is None

    program.steps.sort(key=lambda step: not can_be_hoisted(step))
