"""The estimate of a call's time, and the rates behind it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dtx.errors import InputError
from dtx.ir import DType, Node
from dtx.planning.cost import costs
from dtx.sharding import MICRO, CostModel
from dtx.spmd import Collective, Compute, Program, Step

TEXT_RATE = (
    1e8  # elements in a second. Strings are parsed, split and hashed on a CPU, whatever the device.
)


@dataclass(frozen=True)
class Rates:
    flops: float = 10e12  # of one device, in a second
    bandwidth: float = 10e9  # bytes that one device sends in a second
    latency: float = 5e-6  # seconds for each collective
    axis_bandwidths: Mapping[str, float] = field(default_factory=dict)  # where an axis has its own

    def __post_init__(self) -> None:
        if not all(
            1 <= rate < math.inf
            for rate in (self.flops, self.bandwidth, *self.axis_bandwidths.values())
        ):
            raise InputError(
                "--flops and --bandwidth must be at least 1, as in --flops 10e12 --bandwidth 10GB"
            )
        if not 0 <= self.latency < math.inf:
            raise InputError("--latency must be 0 or more microseconds")

    def along(self, axis: str) -> float:
        return self.axis_bandwidths.get(axis, self.bandwidth)

    def seconds(self, program: Program, cost_model: CostModel) -> float:
        """Unless stages overlap, the time of a program is the sum of its steps', and can be priced piece by piece."""
        return sum(self.step_seconds(step, cost_model) for step in program.steps)

    def step_seconds(self, step: Step, cost_model: CostModel) -> float:
        if isinstance(step, Compute):
            is_text = any(value.dtype == DType.string for value in step.inputs)
            return int(cost_model.folded(costs.flops(step, cost_model)).max()) / (
                min(self.flops, TEXT_RATE) if is_text else self.flops
            )
        if isinstance(step, Collective):
            bandwidth = min(map(self.along, cost_model.crossing(step.axes)), default=self.bandwidth)
            batches = len(step.at.along(MICRO, cost_model.mesh))
            sent = float(step.sent(cost_model).sum()) / (
                len(step.at.members(cost_model.mesh)) / batches
            )
            return sent and self.latency * batches + sent / bandwidth
        pairs = zip(
            step.regions, step.runs(cost_model) or expected_runs(step.node, cost_model), strict=True
        )
        return sum(runs * self.seconds(region, cost_model) for region, runs in pairs)


def expected_runs(node: Node, cost_model: CostModel) -> Sequence[float]:
    """Of each of a node's regions. Unless stated, branches are equally likely, so that a search minds them all."""
    return cost_model.runs.get(node) or [1 / len(node.regions)] * len(node.regions)
