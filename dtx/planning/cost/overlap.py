"""Estimates the time of a call from those of its steps, with the overlap that TensorFlow gives.

TensorFlow starts a node as soon as its operands are there. So each processor goes through its steps
and waits only for their operands, while its link carries the transfers whose operands are ready.

Micro-batches are counted as in GPipe. The first passes through all stages, and each further one
adds the time of the busiest processor or link. That holds for each phase of the Program by itself.
A phase ends where all micro-batches are needed together.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from dtx.machine import Machine
from dtx.planning.cost.timing import Seconds, Timer, region_runs
from dtx.sharding import MICRO
from dtx.spmd import Collective, Compute, Program, Sharded, Step


class CallTime(NamedTuple):
    """How long a Program takes, and for how much of that each device of the mesh works."""

    seconds: float
    busy: Seconds


def call_time(program: Program, timer: Timer) -> CallTime:
    """The time of one call, from feeding its inputs to having its outputs."""
    on_devices = _Simulation(timer).run(program)
    busy = timer.cost_model.sum_micro_batches(on_devices.busy)
    parallelism = busy.sum() / on_devices.seconds if on_devices.seconds else 1
    factor = _slowdown(timer.machine, parallelism)
    client = timer.machine.client
    on_host = timer.feed_and_fetch_seconds(program) + (client.latency if client else 0)
    return CallTime(float(on_devices.seconds * factor + on_host), busy * factor)


def _slowdown(machine: Machine, parallelism: float) -> float:
    """Corrects for rates that were measured with all processors busy, if on average fewer are."""
    if machine.processors == 1:
        return 1
    alone = 1 / machine.speedup_when_alone
    return float(np.interp(parallelism, (1, machine.processors), (alone, 1)))


class _Simulation:
    """Runs one Program or region on a clock for each processor, and one for its link."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._busy = np.zeros(timer.cost_model.mesh.devices)
        idle = timer.by_processor(self._busy)[0]
        self._clock = idle.copy()
        self._link_clock = idle.copy()
        # What the micro-batches after the first add to the current phase.
        self._later = idle.copy()
        self._later_on_link = idle.copy()
        # When each tensor is complete on each processor. One that is missing is there at the start.
        self._ready: dict[Sharded, Seconds] = {}

    def run(self, program: Program) -> CallTime:
        end = 0.0
        for steps in _phases(program, self._timer.cost_model.mesh.micro_batches):
            for step in steps:
                finished = self._run_step(step)
                self._ready |= dict.fromkeys(step.outputs, finished)
                end = max(end, float(finished.max()))
            end += float(max(self._later.max(), self._later_on_link.max()))
            self._clock[:] = self._link_clock[:] = end
            self._later[:] = self._later_on_link[:] = 0
        return CallTime(end, self._busy)

    def _run_step(self, step: Step) -> Seconds:
        """Returns when the step's results are ready."""
        start = np.zeros_like(self._clock)
        for value in step.used_tensors():
            if value in self._ready:
                start = np.maximum(start, self._ready[value])
        if isinstance(step, Collective):
            return self._transfer(step, start)
        if isinstance(step, Compute):
            return self._compute(self._timer.compute_seconds(step), start)
        return self._run_regions(step, start)

    def _compute(self, seconds: Seconds, start: Seconds) -> Seconds:
        first = self._count_work(seconds)
        has_work = first > 0
        self._clock = np.where(has_work, np.maximum(self._clock, start) + first, self._clock)
        return np.where(has_work, self._clock, start)

    def _count_work(self, seconds: Seconds) -> Seconds:
        """Records the devices' work. Returns each processor's time for the first micro-batch."""
        self._busy += seconds
        by_micro_batch = self._timer.by_processor(seconds)
        self._later += by_micro_batch[1:].sum(0)
        first: Seconds = by_micro_batch[0]
        return first

    def _transfer(self, step: Collective, start: Seconds) -> Seconds:
        timer = self._timer
        time = timer.transfer_time(step)
        if time is None:
            return start
        sides = (step.place, step.inputs[0].place)
        ends = np.maximum(*(timer.on_members(place, 1.0) for place in sides))
        ends_by_micro_batch = timer.by_processor(ends) > 0
        is_end = ends_by_micro_batch.any(0)
        begin = max(start.max(), self._link_clock[is_end].max())
        self._link_clock[is_end] = begin + time.sending
        self._later_on_link += ends_by_micro_batch[1:].sum(0) * time.sending

        # What does not overlap keeps both ends from other work, whenever that runs.
        blocking = (time.latency + time.sending) * (1 - time.overlap)
        work = self._count_work(ends * blocking + timer.on_members(step.place, time.local))
        self._clock += work
        arrival = begin + max(time.total, work.max())
        return np.where(is_end, arrival, 0)

    def _run_regions(self, step: Step, start: Seconds) -> Seconds:
        timer = self._timer
        seconds = 0.0
        busy = np.zeros_like(self._busy)
        for region, runs in zip(step.regions, region_runs(step, timer.cost_model), strict=True):
            once = _Simulation(timer).run(region)
            seconds += runs * once.seconds
            busy += runs * once.busy
        if step.runs_regions_alone:
            return self._compute(busy, start)
        self._busy += busy
        takes_part = timer.by_processor(busy).any(0)
        end = max(start.max(), self._clock[takes_part].max(initial=0)) + seconds
        self._clock[takes_part] = end
        return np.full_like(start, end)


def _phases(program: Program, micro_batches: int) -> list[list[Step]]:
    """The steps in groups, each of which all micro-batches finish before the next begins."""
    if micro_batches == 1:
        return [program.steps]
    phase_of: dict[Sharded, int] = {}
    phases: dict[int, list[Step]] = defaultdict(list)
    for step in program.steps:
        phase = max((phase_of.get(value, 0) for value in step.used_tensors()), default=0)
        if _needs_all_micro_batches(step):
            phase += 1
        phase_of |= dict.fromkeys(step.outputs, phase)
        phases[phase].append(step)
    return [phases[phase] for phase in sorted(phases)]


def _needs_all_micro_batches(step: Step) -> bool:
    if isinstance(step, Collective):
        # To cut a tensor into micro-batches, none has to wait for another.
        return MICRO in step.axes and MICRO in step.inputs[0].varying_axes
    return bool(step.regions) and not step.runs_regions_alone
