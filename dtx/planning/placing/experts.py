"""Finding experts: static slices of a split weight that lie on one device, and that all devices would be sent."""

from collections.abc import Sequence

import numpy as np

from dtx.ir import Value
from dtx.planning.partition.partitioner import Partitioned
from dtx.planning.resolve.placements import Indices
from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.rules.traits import is_weight
from dtx.sharding import MICRO
from dtx.spmd import Exchange


def find_experts(resolved: ResolvedSpec, functions: Sequence[Partitioned]) -> dict[Value, Indices]:
    found: dict[Value, Indices] = {}
    for part, each in zip(resolved.functions, functions, strict=True):
        steps = list(each.program.walk())
        owners = {}
        for step in steps:
            if isinstance(step, Exchange) and any(map(is_weight, step.node.inputs)):
                runs = (run for need in step.outputs[0].ragged.values() for run in need.runs[0])
                if all(isinstance(run.start, int) and isinstance(run.count, int) for run in runs):
                    senders = np.flatnonzero(step.sent(part.cost_model))
                    indices = {
                        axis: {*part.cost_model.index((axis,))[senders].tolist()}
                        for axis in step.alike - {MICRO}
                    }
                    owners[step.outputs[0]] = {
                        axis: min(at) for axis, at in indices.items() if len(at) == 1
                    }
        for step in (
            step for step in steps if len(step.inputs) == 1 and owners.get(step.inputs[0])
        ):
            slices = (value for value in step.node.outputs if each.held.get(value) in step.outputs)
            found |= dict.fromkeys(slices, owners[step.inputs[0]])
    return found
