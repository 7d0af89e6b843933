"""How long a call takes when its stages work on different micro-batches at once."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from dtx.planning.cost.timing import Rates, expected_runs
from dtx.sharding import MICRO, CostModel
from dtx.spmd import Collective, Program, Sharded


class Pipeline:
    """The first micro-batch passes all stages, and each further one adds the time of the slowest.

    That holds for each phase by itself. A phase ends where all micro-batches are needed together.
    """

    def __init__(
        self, program: Program, cost_model: CostModel, rates: Rates, axis: str | None
    ) -> None:
        self._cost_model, self._rates, self._axis = cost_model, rates, axis
        self.busy = np.zeros(cost_model.mesh[axis] if axis else 1)  # seconds of each stage
        self.seconds = rates.seconds(program, cost_model)
        if axis:
            self.seconds -= self._overlap(program, 1) * (
                1 - 1 / _filled_batches(program, cost_model)
            )

    @property
    def idle_share(self) -> float:
        return max(1 - float(self.busy.mean()) / self.seconds, 0) if self.seconds else 0

    def _overlap(self, program: Program, runs: float) -> float:
        """The seconds that endless micro-batches would hide. It also sums up `busy`."""
        cost_model, hidden, phases = self._cost_model, 0.0, dict[Sharded, int]()
        loads = defaultdict[int, NDArray[np.float64]](lambda: np.zeros_like(self.busy))
        for step in program.steps:
            phase = max((phases.get(value, 0) for value in step.inputs), default=0)
            ends_phase = bool(step.regions) or (isinstance(step, Collective) and MICRO in step.axes)
            phases |= dict.fromkeys(step.outputs, phase + ends_phase)
            if step.regions:
                counts = step.runs(cost_model) or expected_runs(step.node, cost_model)
                hidden += sum(
                    self._overlap(each, runs * n)
                    for each, n in zip(step.regions, counts, strict=True)
                )
                continue
            stages = [*step.at.along(self._axis or "", cost_model.mesh)]
            self.busy[stages] += (seconds := self._rates.step_seconds(step, cost_model) * runs)
            if len(stages) == 1 and MICRO not in step.at.axes and not ends_phase:
                loads[phase][stages] += seconds
        return hidden + sum(float(load.sum() - load.max()) for load in loads.values())


def _filled_batches(program: Program, cost_model: CostModel) -> int:
    """The micro-batches that have rows. The first tensor that they cut tells."""
    cut = (
        value for step in program.walk() for value in step.outputs if MICRO in value.sharding.axes
    )
    if (first := next(cut, None)) is None:
        return 1
    return max(
        int(first.local_bytes(cost_model).reshape(cost_model.mesh.micro_batches, -1).any(1).sum()),
        1,
    )
