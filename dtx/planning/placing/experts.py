"""Finds experts: constant slices, such as `w[3]`, of a split weight that lie on a single device.

Partitioning alone would send such a slice to all devices. Placing its users on the device that has
it sends the activations there instead, which is expert parallelism.
"""

from collections.abc import Sequence

import numpy as np

from dtx.ir import Value
from dtx.planning.partition.partitioner import Partitioned
from dtx.planning.resolve.placements import Placement
from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.rules.traits import is_weight
from dtx.sharding import MICRO, CostModel
from dtx.spmd import Exchange, Sharded


def find_experts(
    resolved: ResolvedSpec, functions: Sequence[Partitioned]
) -> dict[Value, Placement]:
    """The tensors of the model that are experts, each with the placement of its owner."""
    experts: dict[Value, Placement] = {}
    for resolved_function, function in zip(resolved.functions, functions, strict=True):
        steps = list(function.program.walk())
        owners: dict[Sharded, Placement] = {
            step.outputs[0]: _sole_sender(step, resolved_function.cost_model)
            for step in steps
            if isinstance(step, Exchange) and _fetches_constant_slice_of_weight(step)
        }
        # The step after the Exchange turns the fetched rows into the result of the model's op.
        for step in steps:
            if len(step.inputs) != 1 or not owners.get(step.inputs[0]):
                continue
            for value in step.node.outputs:
                if function.held.get(value) in step.outputs:
                    experts[value] = owners[step.inputs[0]]
    return experts


def _fetches_constant_slice_of_weight(step: Exchange) -> bool:
    if not any(is_weight(value) for value in step.node.inputs):
        return False
    runs = (run for need in step.outputs[0].explicit_indices.values() for run in need.runs[0])
    return all(isinstance(run.start, int) and isinstance(run.count, int) for run in runs)


def _sole_sender(step: Exchange, cost_model: CostModel) -> Placement:
    """The sender's index along each axis where one index sends the same data to all others."""
    senders = np.flatnonzero(step.sent(cost_model))
    placement = {}
    for axis in step.uniform_axes - {MICRO}:
        indices = set(cost_model.index((axis,))[senders].tolist())
        if len(indices) == 1:
            placement[axis] = indices.pop()
    return placement
