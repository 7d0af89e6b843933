"""How long a call takes when its stages work on different micro-batches at once."""

import numpy as np

from dtx.planning.timing import Rates, expected_runs
from dtx.sharding import MICRO, Meter
from dtx.spmd import Collective, Program, Sharded


class Pipeline:
    """The first micro-batch passes all stages, and each further one adds the time of the slowest."""

    def __init__(self, program: Program, meter: Meter, rates: Rates, axis: str | None) -> None:
        self._meter, self._rates, self._axis = meter, rates, axis
        self.busy = np.zeros(meter.mesh[axis] if axis else 1)  # seconds of each stage
        self._overlapping = np.zeros_like(self.busy)
        self.seconds = rates.seconds(program, meter)
        if axis:
            self._follow(program, 1, set())
            hidden = self._overlapping.sum() - self._overlapping.max()
            self.seconds -= float(hidden) * (1 - 1 / meter.mesh.micro_batches)

    @property
    def idle_share(self) -> float:
        return max(1 - float(self.busy.mean()) / self.seconds, 0) if self.seconds else 0

    def _follow(self, program: Program, runs: float, joined: set[Sharded]) -> None:
        """`joined` follow from all micro-batches together. No step that needs one can overlap with those before it."""
        meter = self._meter
        for step in program.steps:
            waits = not joined.isdisjoint(step.inputs)
            if waits or (isinstance(step, Collective) and MICRO in step.axes):
                joined.update(step.outputs)
            if step.regions:
                for region, count in zip(
                    step.regions, step.runs(meter) or expected_runs(step.node, meter), strict=True
                ):
                    self._follow(region, runs * count, joined)
                continue
            stages, seconds = (
                [*step.at.along(self._axis or "", meter.mesh)],
                self._rates.step_seconds(step, meter) * runs,
            )
            self.busy[stages] += seconds
            if len(stages) == 1 and MICRO not in step.at.axes and not waits:
                self._overlapping[stages] += seconds
