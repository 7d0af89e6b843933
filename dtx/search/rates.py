"""The estimate of a step's time, and the rates behind it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from dtx.errors import InputError
from dtx.planning.costs import Costs, Transfer
from dtx.planning.plan import Plan


@dataclass(frozen=True)
class Rates:
    flops: float = 10e12  # of one device, in a second
    bandwidth: float = 10e9  # bytes that one device sends in a second
    latency: float = 5e-6  # seconds for each collective
    axis_bandwidths: Mapping[str, float] = field(default_factory=dict)  # where an axis has its own

    def __post_init__(self) -> None:
        if not all(1 <= rate < math.inf for rate in (self.flops, self.bandwidth, *self.axis_bandwidths.values())):
            raise InputError("--flops and --bandwidth must be at least 1, as in --flops 10e12 --bandwidth 10GB")
        if not 0 <= self.latency < math.inf:
            raise InputError("--latency must be 0 or more microseconds")

    def along(self, axis: str) -> float:
        return self.axis_bandwidths.get(axis, self.bandwidth)

    def seconds(self, costs: Costs) -> float:
        """Nothing overlaps: the busiest device's arithmetic, and then each transfer."""
        return int(costs.flops.max()) / self.flops + sum(map(self._transfer_seconds, costs.transfers))

    def step_seconds(self, plan: Plan) -> float:
        """For one call of each signature."""
        return sum(self.seconds(signature.costs) for signature in plan.signatures)

    def _transfer_seconds(self, transfer: Transfer) -> float:
        bandwidth = min(map(self.along, transfer.step.axes), default=self.bandwidth)
        return self.latency * transfer.repeats + transfer.bytes / len(transfer.sent) / bandwidth
