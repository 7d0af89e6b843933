"""The data classes that describe a machine: its devices' rates, its links and its memory."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from dtx.errors import InputError
from dtx.ir import DType


class OpKind(enum.StrEnum):
    """Ops whose kernels do arithmetic at about the same rate. The values are the file's keys."""

    PRODUCT = "product"
    CONVOLUTION = "convolution"
    GROUPED_CONVOLUTION = "grouped_convolution"
    DEPTHWISE_CONVOLUTION = "depthwise_convolution"
    ELEMENTWISE = "elementwise"
    TRANSCENDENTAL = "transcendental"
    REDUCTION = "reduction"
    TRANSPOSE = "transpose"
    POOLING = "pooling"
    SORT = "sort"
    RANDOM = "random"
    STRINGS = "strings"

    @property
    def substitute(self) -> "OpKind":
        """The kind whose rate applies if a machine has none for this one."""
        if self in (OpKind.GROUPED_CONVOLUTION, OpKind.DEPTHWISE_CONVOLUTION):
            return OpKind.CONVOLUTION
        if self in (OpKind.CONVOLUTION, OpKind.ELEMENTWISE):
            return OpKind.PRODUCT
        return OpKind.ELEMENTWISE


@dataclass(frozen=True)
class Rates:
    """How fast one device computes, either with TensorFlow's kernels or with XLA's."""

    # Operations in a second. Each kind has a rate for float32, which stands for unlisted types.
    arithmetic: Mapping[OpKind, Mapping[DType, float]]
    # A product with this few rows runs at half the rate, since it uses each weight so few times.
    half_rate_rows: float = 0

    def of(self, kind: OpKind, dtype: DType) -> float:
        while kind not in self.arithmetic:
            kind = kind.substitute
        by_type = self.arithmetic[kind]
        return by_type.get(dtype, by_type[DType.float32])


@dataclass(frozen=True)
class Link:
    """A path for tensors."""

    latency: float  # the seconds that a small tensor takes one way
    bandwidth: float = math.inf  # the bytes that one device sends in a second
    # The share of a transfer's time in which both ends can go on computing.
    overlap: float = 1.0

    @staticmethod
    def slowest(links: "list[Link]") -> "Link":
        """A link that is nowhere better than any of these."""
        return Link(
            latency=max(link.latency for link in links),
            bandwidth=min(link.bandwidth for link in links),
            overlap=min(link.overlap for link in links),
        )


ProcessPair: TypeAlias = tuple[int, int]  # the lower number first


@dataclass(frozen=True)
class Machine:
    """The hardware that a plan is to run on. A plan may have more devices, which are alike.

    The rates are those of a processor: a GPU, or all the cores of a process, which its CPU devices
    share. They hold while all processors are busy.
    """

    rates: Rates
    memory_bandwidth: float  # bytes in a second, read and written together
    within_process: Link
    between_processes: Mapping[ProcessPair, Link] = field(default_factory=dict)
    client: Link | None = None  # for inputs and outputs; its latency is that of an empty call
    compiled_rates: Rates | None = None
    op_floor: float = 0  # the seconds that an op takes, however small its operands are
    compiled_call_floor: float = 0
    # How many times as fast a processor is while the others are idle, as if they share a host.
    speedup_when_alone: float = 1

    device_type: str | None = None  # None for round figures, in which each device is a processor
    processes: int = 1
    devices_per_process: int = 1
    memory: tuple[int, ...] = ()  # the bytes of each processor, or one size for all

    # The bandwidth along the mesh axes for which the user has given one.
    axis_bandwidths: Mapping[str, float] = field(default_factory=dict)

    @property
    def devices(self) -> int:
        return self.processes * self.devices_per_process

    @property
    def shares_cores(self) -> bool:
        """Whether the devices of a process are one processor."""
        return self.device_type == "cpu"

    @property
    def processors(self) -> int:
        return self.processes if self.shares_cores else self.devices

    def processes_for(self, devices: int) -> int:
        """How many processes a mesh runs in, unless the user says."""
        return 1 if self.processes == 1 else math.ceil(devices / self.devices_per_process)

    def link_among(self, processes: set[int]) -> Link:
        """The slowest link among some processes. A pair without one takes the slowest of all."""
        if len(processes) == 1 or not self.between_processes:
            return self.within_process
        links = [
            link for pair, link in self.between_processes.items() if processes.issuperset(pair)
        ]
        if len(links) < math.comb(len(processes), 2):
            links = list(self.between_processes.values())
        return Link.slowest(links)

    def with_overrides(
        self,
        flops: float | None = None,
        bandwidth: float | None = None,
        latency: float | None = None,
        axis_bandwidths: Mapping[str, float] | None = None,
    ) -> "Machine":
        """Applies --flops, --bandwidth and --latency. The first scales all arithmetic alike."""
        axis_bandwidths = axis_bandwidths or {}
        given_rates = (flops, bandwidth, *axis_bandwidths.values())
        if not all(rate is None or 1 <= rate < math.inf for rate in given_rates):
            raise InputError(
                "--flops and --bandwidth must be at least 1, as in --flops 10e12 --bandwidth 10GB"
            )
        if latency is not None and not 0 <= latency < math.inf:
            raise InputError("--latency must be 0 or more microseconds")
        speedup = flops / self.rates.of(OpKind.PRODUCT, DType.float32) if flops else 1

        def overridden(link: Link) -> Link:
            new_latency = link.latency if latency is None else latency
            return replace(link, latency=new_latency, bandwidth=bandwidth or link.bandwidth)

        return replace(
            self,
            rates=_scaled(self.rates, speedup),
            compiled_rates=self.compiled_rates and _scaled(self.compiled_rates, speedup),
            within_process=overridden(self.within_process),
            between_processes={
                pair: overridden(link) for pair, link in self.between_processes.items()
            },
            axis_bandwidths=axis_bandwidths,
        )


def _scaled(rates: Rates, factor: float) -> Rates:
    """Ops on strings keep their rate, since they run on a CPU whatever the device is."""
    arithmetic = dict(rates.arithmetic)
    for kind in arithmetic.keys() - {OpKind.STRINGS}:
        arithmetic[kind] = {dtype: rate * factor for dtype, rate in arithmetic[kind].items()}
    return replace(rates, arithmetic=arithmetic)


# Stands in where the user gives no machine: GPUs that share a PCIe bus.
ROUND_FIGURES = Machine(
    rates=Rates({OpKind.PRODUCT: {DType.float32: 10e12}, OpKind.STRINGS: {DType.float32: 1e8}}),
    memory_bandwidth=500e9,
    within_process=Link(latency=5e-6, bandwidth=10e9),
    op_floor=2e-6,
    compiled_call_floor=20e-6,
)
