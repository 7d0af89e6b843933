"""Estimates the time of single steps on a machine, by a roofline model.

An op takes the machine's floor, plus the longer of its arithmetic and its memory traffic. A
collective takes a latency for each hop, plus its bytes at the bandwidth of the slowest link.
`overlap.py` puts these times together into that of a call.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dtx.ir import HANDLES, DType, Node
from dtx.machine import Link, OpKind
from dtx.planning.cost import costs, op_kinds
from dtx.planning.topology import Topology
from dtx.sharding import MICRO, Axes, CostModel, Place
from dtx.spmd import (
    AllReduce,
    Carry,
    Collective,
    Combine,
    Compute,
    Program,
    Send,
    Sharded,
    SharedLookup,
    Step,
)

Seconds: TypeAlias = NDArray[np.float64]  # one time for each device, or for each processor

# The kinds that work like a matrix product, and so are slow on few rows.
_BLOCKED_KINDS = (OpKind.PRODUCT, OpKind.CONVOLUTION)


class TransferTime(NamedTuple):
    """The time of a collective, for one micro-batch."""

    latency: float
    sending: float  # for which it occupies the link
    overlap: float  # the share of those two in which the devices can compute
    local: float  # for cutting, joining or summing the pieces

    @property
    def total(self) -> float:
        return self.latency + self.sending + self.local


class Timer:
    """Times steps at one cost model's sizes."""

    def __init__(self, topology: Topology, cost_model: CostModel) -> None:
        self.cost_model = cost_model
        self.machine = topology.machine
        self._topology = topology
        self._mesh = cost_model.mesh
        physical = self._mesh.physical
        devices = np.arange(physical.devices)
        self._process_of = np.array(
            [topology.process_of(device, physical) for device in devices.tolist()]
        )
        self._processor_of = self._process_of if self.machine.shares_cores else devices
        self._links: dict[Axes, Link] = {}

    def by_processor(self, seconds: Seconds) -> Seconds:
        """Adds up the devices' times on each processor, in a row for each micro-batch."""
        rows = seconds.reshape(self._mesh.micro_batches, -1)
        if not self.machine.shares_cores:
            return rows
        first_devices = np.flatnonzero(np.diff(self._processor_of, prepend=-1))
        return np.add.reduceat(rows, first_devices, axis=1)

    def on_members(self, place: Place, seconds: float) -> Seconds:
        return np.where(self.cost_model.member_mask(place), seconds, 0.0)

    # Sums, in which nothing overlaps, so that a search can price each op by itself.

    def call_seconds(self, program: Program) -> float:
        return self.program_seconds(program) + self.feed_and_fetch_seconds(program)

    def program_seconds(self, program: Program) -> float:
        return sum(map(self.step_seconds, program.steps))

    def step_seconds(self, step: Step) -> float:
        """The time of the processor that has the most to do."""
        if isinstance(step, Compute):
            return self._longest(self.compute_seconds(step))
        if isinstance(step, Collective):
            transfer = self.transfer_time(step)
            if transfer is None:
                return 0
            local = self._longest(self.on_members(step.place, transfer.local))
            micro_batches = len(step.place.along(MICRO, self._mesh))
            return (transfer.latency + transfer.sending) * micro_batches + local
        return sum(
            runs * self.program_seconds(region)
            for region, runs in zip(step.regions, region_runs(step, self.cost_model), strict=True)
        )

    def _longest(self, seconds: Seconds) -> float:
        return float(self.by_processor(seconds).sum(0).max())

    # Local steps

    def compute_seconds(self, step: Compute) -> Seconds:
        """Each device's time for one run of a step."""
        cost_model = self.cost_model
        if not step.inputs:
            return np.zeros(self._mesh.devices)  # A constant is there before the call.
        is_compiled = self._topology.compiles(step.node)
        traffic = op_kinds.memory_traffic(step, cost_model, is_compiled)
        seconds = np.maximum(
            self._arithmetic_seconds(step, is_compiled), traffic / self.machine.memory_bandwidth
        )
        if not is_compiled:
            seconds += self.machine.op_floor
        seconds *= cost_model.member_mask(step.place)
        if step.leader_axes:
            seconds *= cost_model.index(step.leader_axes) == 0
        return seconds

    def _arithmetic_seconds(self, step: Compute, is_compiled: bool) -> Seconds:
        cost_model = self.cost_model
        tensors = op_kinds.touched_tensors(step)
        if not tensors:
            return np.zeros(self._mesh.devices)
        kind = op_kinds.kind_of(step)
        rates = self.machine.rates
        compiled_rates = self.machine.compiled_rates
        if is_compiled and compiled_rates and kind in compiled_rates.arithmetic:
            rates = compiled_rates
        elements = np.max([_elements(value, cost_model) for value in tensors], 0)
        operations = elements if step.work is None else costs.flops(step, cost_model)
        if kind in _BLOCKED_KINDS:
            # Hockney's model: it takes as long as if its narrowest dimension were that much wider.
            # The largest tensor is the one that lacks this dimension.
            operations = operations + 2 * rates.half_rate_rows * elements
        seconds: Seconds = operations / rates.of(kind, _arithmetic_type(tensors))
        return seconds

    # Transfers

    def transfer_time(self, step: Collective) -> TransferTime | None:
        """That of the average device. It is None if nothing is sent."""
        cost_model = self.cost_model
        machine = self.machine
        members = int(cost_model.member_mask(step.place).sum())
        sent = float(step.sent(cost_model).sum()) / members
        if not sent:
            return None
        link = self.link_along(cost_model.communicating_axes(step.axes))
        follows_another = bool(step.batch) and step is not step.batch[0]
        latency = 0 if follows_another else link.latency * self._hops(step)
        local = machine.op_floor
        if self._topology.compiles(step.node) and not follows_another:
            local = machine.compiled_call_floor  # The transfer ends one call, and begins another.
        if not isinstance(step, Send):
            tensors = (step.inputs[0], *step.outputs)
            largest = max(int(value.local_bytes(cost_model).max()) for value in tensors)
            local += 2 * largest / machine.memory_bandwidth
        return TransferTime(latency, sent / link.bandwidth, link.overlap, local)

    def _hops(self, step: Collective) -> int:
        """How many messages follow one another in a collective."""
        mesh = self._mesh
        if isinstance(step, Carry):
            return mesh.ways(step.axes) - 1
        # A search prices steps that are not scheduled yet, so this does not go by `swaps`.
        if isinstance(step, AllReduce) and MICRO not in step.axes and step.could_swap(mesh):
            return 2 if self._topology.shares_memory(mesh.physical, step.axes) else 1
        goes_there_and_back = isinstance(step, (AllReduce, Combine, SharedLookup))
        return 2 if goes_there_and_back else 1

    def link_along(self, axes: Axes) -> Link:
        """The slowest link that any group of devices along these axes uses."""
        if axes not in self._links:
            machine = self.machine
            groups = self._mesh.physical.groups(axes) if self._process_of[-1] else [[0]]
            process_sets = {frozenset(self._process_of[group].tolist()) for group in groups}
            link = Link.slowest([machine.link_among(set(each)) for each in process_sets])
            bandwidths = [machine.axis_bandwidths.get(axis, link.bandwidth) for axis in axes]
            self._links[axes] = replace(link, bandwidth=min(bandwidths, default=link.bandwidth))
        return self._links[axes]

    # Inputs and outputs

    def feed_and_fetch_seconds(self, program: Program) -> float:
        seconds = sum(self.host_seconds(value, is_input=True) for value in program.args)
        return seconds + sum(self.host_seconds(value, is_input=False) for value in program.results)

    def host_seconds(self, value: Sharded, is_input: bool) -> float:
        """The time to take an input from the client to its devices, or an output back.

        The host, which is in the first process, cuts the inputs and joins the outputs.
        """
        machine = self.machine
        cost_model = self.cost_model
        if machine.client is None:
            return 0
        total = costs.global_bytes(value, cost_model)
        held = value.local_bytes(cost_model) * cost_model.member_mask(value.place)
        if MICRO not in value.sharding.axes:
            held = held * (np.arange(self._mesh.devices) < len(self._process_of))
        held = cost_model.sum_micro_batches(held)
        in_first_process = int(held[self._process_of == 0].sum())
        # An input goes to every device that has a copy, and an output comes from one.
        remote = held.sum() - in_first_process if is_input else max(total - in_first_process, 0)

        seconds = total / machine.client.bandwidth
        if value.sharding.axes:
            seconds += 2 * total / machine.memory_bandwidth
        if remote:
            link = machine.link_among(set(self._process_of.tolist()))
            seconds += link.latency + remote / link.bandwidth
        return seconds


def _elements(value: Sharded, cost_model: CostModel) -> NDArray[np.int64]:
    return cost_model.local_elements(value.dims, value.sharding, value.explicit_indices)


def _arithmetic_type(tensors: Sequence[Sharded]) -> DType:
    first = tensors[0]
    return (first.content_dtype or DType.float32) if first.dtype in HANDLES else first.dtype


def expected_runs(node: Node, cost_model: CostModel) -> Sequence[float]:
    """How often each region of a loop or a branch runs, each time that the node does.

    Unless the spec says otherwise, a branch's sides are equally likely, so a search minds them all.
    """
    return cost_model.region_runs.get(node) or [1 / len(node.regions)] * len(node.regions)


def region_runs(step: Step, cost_model: CostModel) -> Sequence[float]:
    """Like `expected_runs`, but for one device, which runs only its share of a sharded map."""
    return step.region_runs(cost_model) or expected_runs(step.node, cost_model)
