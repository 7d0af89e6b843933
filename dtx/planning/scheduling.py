"""The `schedule` pass: decides how each collective is carried out. The bytes moved stay the same.

What is quickest depends on the Topology, which the earlier passes ignore. There are three choices:

- Devices that share memory sum fastest on one of them, the group's leader. Between processes or
  GPUs that one would carry all the traffic, so a large AllReduce there is marked to run as a
  reduce-scatter and an all-gather.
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
from dataclasses import dataclass

from dtx.errors import InputError
from dtx.planning.batching import batch_small_collectives, is_small
from dtx.planning.leaders import move_work_to_leaders
from dtx.sharding import MICRO, Axes, CostModel, Mesh, Place
from dtx.spmd import AllReduce, Program


@dataclass(frozen=True)
class Topology:
    """What a Program runs on. Each process gets an equal, consecutive range of the devices."""

    processes: int = 1
    device_type: str = "cpu"
    # What XLA compiles: what the original compiled (auto), all that it can (on), or only what it
    # must (off).
    compile: str = "auto"

    def __post_init__(self) -> None:
        if self.compile not in ("auto", "on", "off"):
            raise InputError(f"unknown way to compile {self.compile!r}: use auto, on or off")
        if self.device_type not in ("cpu", "gpu"):
            raise InputError(f"unknown device type {self.device_type!r}: use cpu or gpu")
        if self.processes < 1:
            raise InputError(f"the number of processes must be 1 or more, not {self.processes}")

    def process_of(self, device: int, mesh: Mesh) -> int:
        return device * self.processes // mesh.devices

    def shares_memory(self, mesh: Mesh, axes: Axes) -> bool:
        """Whether the devices of each group along these axes can pass tensors without copying."""
        if self.device_type != "cpu":
            return False
        if self.processes == 1:
            return True
        for group in mesh.groups(axes):
            processes = {self.process_of(device, mesh) for device in group}
            if len(processes) > 1:
                return False
        return True


ONE_PROCESS = Topology()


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
