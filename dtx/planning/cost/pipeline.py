"""Estimates how long a call takes when its stages work on different micro-batches at once."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from dtx.planning.cost.timing import Rates, region_runs
from dtx.sharding import MICRO, CostModel
from dtx.spmd import Branch, Collective, Loop, Program, Sharded, Step


class Pipeline:
    """The time of one call, with the stages along `axis`, or with none.

    As in GPipe, the first micro-batch passes through all stages, and each further one adds the time
    of the slowest stage. That holds for each phase of the Program by itself. A phase ends where all
    micro-batches are needed together.
    """

    def __init__(
        self, program: Program, cost_model: CostModel, rates: Rates, axis: str | None
    ) -> None:
        self._cost_model = cost_model
        self._rates = rates
        self.busy = np.zeros(cost_model.mesh[axis] if axis else 1)  # the seconds of each stage
        self.seconds = rates.seconds(program, cost_model)
        if axis:
            overlappable = self._add_up(program, axis, runs=1)
            self.seconds -= overlappable * (1 - 1 / _nonempty_micro_batches(program, cost_model))

    @property
    def idle_share(self) -> float:
        """The share of the call for which the average stage waits: the pipeline's bubble."""
        if not self.seconds:
            return 0
        return max(1 - float(self.busy.mean()) / self.seconds, 0)

    def _add_up(self, program: Program, axis: str, runs: float) -> float:
        """Adds a Program's or a region's steps to `busy`.

        Returns the seconds that overlap would save if there were infinitely many micro-batches.
        """
        cost_model = self._cost_model
        saved_in_regions = 0.0
        phases: dict[Sharded, int] = {}
        # For each phase, the seconds of each stage that can overlap with other stages.
        loads: dict[int, NDArray[np.float64]] = defaultdict(lambda: np.zeros_like(self.busy))
        for step in program.steps:
            phase = max((phases.get(value, 0) for value in step.inputs), default=0)
            ends_phase = _needs_all_micro_batches(step)
            phases |= dict.fromkeys(step.outputs, phase + 1 if ends_phase else phase)
            if isinstance(step, (Loop, Branch)):
                saved_in_regions += sum(
                    self._add_up(region, axis, runs * count)
                    for region, count in zip(
                        step.regions, region_runs(step, cost_model), strict=True
                    )
                )
                continue
            stages = list(step.place.along(axis, cost_model.mesh))
            seconds = self._rates.step_seconds(step, cost_model) * runs
            self.busy[stages] += seconds
            runs_per_micro_batch = MICRO not in step.place.axes and not ends_phase
            if len(stages) == 1 and runs_per_micro_batch:
                loads[phase][stages] += seconds
        return saved_in_regions + sum(float(load.sum() - load.max()) for load in loads.values())


def _needs_all_micro_batches(step: Step) -> bool:
    if isinstance(step, Collective):
        return MICRO in step.axes
    return isinstance(step, (Loop, Branch))


def _nonempty_micro_batches(program: Program, cost_model: CostModel) -> int:
    """How many micro-batches have rows, judging by the first tensor that is split into them."""
    for step in program.walk():
        for value in step.outputs:
            if MICRO in value.sharding.axes:
                sizes = value.local_bytes(cost_model).reshape(cost_model.mesh.micro_batches, -1)
                return max(int(np.count_nonzero(sizes.any(axis=1))), 1)
    return 1
