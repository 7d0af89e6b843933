"""Estimates the time of a call from the rates at which devices compute and communicate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dtx.errors import InputError
from dtx.ir import DType, Node
from dtx.planning.cost import costs
from dtx.sharding import MICRO, CostModel
from dtx.spmd import Collective, Compute, Program, Step

# Strings are parsed, split and hashed on a CPU, whatever the device is.
STRINGS_PER_SECOND = 1e8


@dataclass(frozen=True)
class Rates:
    """The speed of the hardware, as far as the estimate of time knows it."""

    flops: float = 10e12  # of one device, in a second
    bandwidth: float = 10e9  # the bytes that one device sends in a second
    latency: float = 5e-6  # the seconds that each collective adds
    axis_bandwidths: Mapping[str, float] = field(default_factory=dict)  # where an axis has its own

    def __post_init__(self) -> None:
        rates = (self.flops, self.bandwidth, *self.axis_bandwidths.values())
        if not all(1 <= rate < math.inf for rate in rates):
            raise InputError(
                "--flops and --bandwidth must be at least 1, as in --flops 10e12 --bandwidth 10GB"
            )
        if not 0 <= self.latency < math.inf:
            raise InputError("--latency must be 0 or more microseconds")

    def along(self, axis: str) -> float:
        """The bandwidth along one mesh axis."""
        return self.axis_bandwidths.get(axis, self.bandwidth)

    def seconds(self, program: Program, cost_model: CostModel) -> float:
        """The time of a Program whose stages do not overlap.

        It is a plain sum over the steps, so that the search can price each op by itself.
        """
        return sum(self.step_seconds(step, cost_model) for step in program.steps)

    def step_seconds(self, step: Step, cost_model: CostModel) -> float:
        if isinstance(step, Compute):
            return self._compute_seconds(step, cost_model)
        if isinstance(step, Collective):
            return self._transfer_seconds(step, cost_model)
        return sum(
            runs * self.seconds(region, cost_model)
            for region, runs in zip(step.regions, region_runs(step, cost_model), strict=True)
        )

    def _compute_seconds(self, step: Compute, cost_model: CostModel) -> float:
        """The time of the device that has the most to do."""
        most_flops = int(cost_model.sum_micro_batches(costs.flops(step, cost_model)).max())
        takes_strings = any(value.dtype == DType.string for value in step.inputs)
        rate = min(self.flops, STRINGS_PER_SECOND) if takes_strings else self.flops
        return most_flops / rate

    def _transfer_seconds(self, step: Collective, cost_model: CostModel) -> float:
        """The time of the average device, at the bandwidth of the slowest axis that is crossed."""
        mesh = cost_model.mesh
        micro_batches = len(step.place.along(MICRO, mesh))
        real_devices = len(step.place.members(mesh)) / micro_batches
        sent_per_device = float(step.sent(cost_model).sum()) / real_devices
        if not sent_per_device:
            return 0.0
        bandwidth = min(
            map(self.along, cost_model.communicating_axes(step.axes)), default=self.bandwidth
        )
        return self.latency * micro_batches + sent_per_device / bandwidth


def expected_runs(node: Node, cost_model: CostModel) -> Sequence[float]:
    """How often each region of a loop or a branch runs, each time that the node does.

    Unless the spec says otherwise, a branch's sides are equally likely, so a search minds them all.
    """
    return cost_model.region_runs.get(node) or [1 / len(node.regions)] * len(node.regions)


def region_runs(step: Step, cost_model: CostModel) -> Sequence[float]:
    """Like `expected_runs`, but for one device, which runs only its share of a sharded map."""
    return step.region_runs(cost_model) or expected_runs(step.node, cost_model)
