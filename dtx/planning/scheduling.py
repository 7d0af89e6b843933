"""The `schedule` pass: decides how each collective is carried out. The bytes moved stay the same.

What is quickest depends on the Topology, which the earlier passes ignore. There are three choices:

- Devices that share memory sum fastest on one of them, the group's leader. Between processes or
  GPUs that one would carry all the traffic, so a large AllReduce there is marked to run as a
  reduce-scatter and an all-gather. For a small one, two devices swap their partial results.
- Where a leader has the sum, it also does the replicated work that follows (`leaders.py`).
- Small collectives that are ready at the same time are sent as one (`batching.py`).

Before, in one process, every device applies the activation:

    %1 = AllReduce[model](%0)
    %2 = Relu(%1)

After, only the leader does, and the others receive %2 in place of %1:

    %1 = AllReduce[model](%0)   # on the first device along model
    %2 = Relu(%1)               # on the first device along model
"""

from collections import defaultdict

from dtx.planning.batching import batch_small_collectives, is_small
from dtx.planning.leaders import move_work_to_leaders
from dtx.planning.topology import Topology
from dtx.sharding import MICRO, Axes, CostModel, Place
from dtx.spmd import AllReduce, Program


def schedule(program: Program, cost_model: CostModel, topology: Topology) -> None:
    """Annotates the steps of a Program in place, and those of its regions too."""
    regions = [region for step in program.walk() for region in step.regions]
    for region in (program, *regions):
        _schedule_all_reduces(region, cost_model, topology)
        batch_small_collectives(region, cost_model)


def _schedule_all_reduces(program: Program, cost_model: CostModel, topology: Topology) -> None:
    by_devices: dict[tuple[Axes, Place], list[AllReduce]] = defaultdict(list)
    for step in program.steps:
        if isinstance(step, AllReduce) and MICRO not in step.axes:
            by_devices[step.axes, step.place].append(step)
    for axes, place in sorted(by_devices, key=lambda devices: (devices[0], devices[1].indices)):
        reductions = by_devices[axes, place]
        if topology.shares_memory(cost_model.mesh.physical, axes):
            move_work_to_leaders(program, reductions, cost_model)
        else:
            for step in reductions:
                step.uses_reduce_scatter = not is_small(step, cost_model)
                step.swaps = step.could_swap(cost_model.mesh)
