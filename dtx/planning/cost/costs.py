"""Counts what one call of a Program costs each device: bytes sent, arithmetic and peak memory."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtx.errors import InputError
from dtx.ir import HANDLES, dims
from dtx.planning.cost.estimates import Estimate
from dtx.planning.cost.liveness import Peak, Timeline
from dtx.rules import Trait, has
from dtx.sharding import CostModel, PerDevice, Sharding
from dtx.spmd import Collective, Compute, Program, Sharded, Step, TileLoop, with_sharding

_LISTED_AT_PEAK = 10


@dataclass(frozen=True)
class TransferCost:
    """A collective, with what it moves in one call."""

    step: Collective
    sent: PerDevice  # bytes, over all repeats
    repeats: int  # how often it runs, which follows from the loops around it

    @property
    def bytes(self) -> int:
        return int(self.sent.sum())


class Costs:
    """The costs of one call. Each is counted when it is first asked for, as a search needs few."""

    def __init__(self, program: Program, estimate: Estimate) -> None:
        self._program = program
        self._estimate = estimate

    @cached_property
    def transfers(self) -> list[TransferCost]:
        """The collectives that move any bytes, in the order in which they run."""
        sent: dict[Collective, NDArray[np.float64]] = {}
        repeats: dict[Collective, float] = {}
        for step, runs, cost_model in self._weighted_steps:
            if isinstance(step, Collective):
                sent[step] = (
                    sent.get(step, 0) + cost_model.sum_micro_batches(step.sent(cost_model)) * runs
                )
                repeats[step] = repeats.get(step, 0) + runs
        _refuse_overflow(sum(amounts.sum() for amounts in sent.values()))
        # Rounding first keeps an error of floating point from adding a repeat.
        transfers = [
            TransferCost(step, _to_integers(amounts), math.ceil(round(repeats[step], 6)))
            for step, amounts in sent.items()
        ]
        return [transfer for transfer in transfers if transfer.sent.any()]

    @property
    def sent(self) -> PerDevice:
        """The bytes that each device sends."""
        total = np.zeros(self._estimate.cost_model.mesh.physical.devices, np.int64)
        for transfer in self.transfers:
            total += transfer.sent
        return total

    @property
    def communication(self) -> int:
        """The bytes that all devices send together."""
        return int(self.sent.sum())

    @cached_property
    def flops(self) -> PerDevice:
        """The arithmetic that each device does."""
        total = np.zeros(self._estimate.cost_model.mesh.devices)
        for step, runs, cost_model in self._weighted_steps:
            if isinstance(step, Compute):
                total += flops(step, cost_model) * runs
        return _to_integers(self._estimate.cost_model.sum_micro_batches(total))

    @property
    def peak(self) -> PerDevice:
        """The most bytes of live activations that each device has. Weights are not included."""
        highest: PerDevice = np.max([peak.bytes for _, peak in self._peaks], 0)
        return highest

    def largest_at_peak(self, device: int) -> list[tuple[Sharded, int]]:
        """The largest tensors that a device holds at its peak, with their bytes there."""
        moment, cost_model = self._moment_of_peak(device)
        live = self._timeline.live_at(moment, device, cost_model)
        return Counter(live).most_common(_LISTED_AT_PEAK)

    def overhead_at_peak(self, device: int) -> int:
        """The bytes of a device's peak that belong to no tensor."""
        moment, cost_model = self._moment_of_peak(device)
        return self._timeline.overhead_at(moment, device, cost_model)

    def _moment_of_peak(self, device: int) -> tuple[int, CostModel]:
        cost_model, peak = max(self._peaks, key=lambda pair: pair[1].bytes[device])
        return int(peak.moments[device]), cost_model

    def flops_by_step(self, device: int) -> dict[Compute, int]:
        """The arithmetic that one device does for each step, leaving out those without any."""
        amounts: dict[Compute, float] = defaultdict(float)
        for step, runs, cost_model in self._weighted_steps:
            if isinstance(step, Compute):
                per_device = cost_model.sum_micro_batches(flops(step, cost_model))
                amounts[step] += float(per_device[device]) * runs
        return {step: round(amount) for step, amount in amounts.items() if amount}

    @cached_property
    def _weighted_steps(self) -> list[tuple[Step, float, CostModel]]:
        """Each step under each cost model, with the number of its runs that this stands for."""
        cost_models = self._estimate.cost_models_to_average
        return [
            (step, runs / len(cost_models), cost_model)
            for cost_model in cost_models
            for step, runs in _trace(self._program, cost_model).steps
        ]

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self._program)

    @cached_property
    def _peaks(self) -> list[tuple[CostModel, Peak]]:
        cost_models = self._estimate.cost_models_for_peak()
        return [(cost_model, self._timeline.peak(cost_model)) for cost_model in cost_models]


def _to_integers(amounts: NDArray[np.float64]) -> PerDevice:
    _refuse_overflow(amounts.max(initial=0))
    return np.rint(amounts).astype(np.int64)


def _refuse_overflow(amount: float) -> None:
    if amount >= 2**63:
        raise InputError(
            f"one call would cost {amount:.3g} bytes or operations, too many to count. "
            "Give fewer iterations under `assume`."
        )


class _Trace(NamedTuple):
    """What happens when a Program or a region runs once."""

    steps: list[tuple[Step, float]]  # with how often each runs; those of regions are included
    bytes: float  # moved between devices


def _trace(program: Program, cost_model: CostModel) -> _Trace:
    """A branch counts as its heaviest side, unless the spec says how often it takes each."""
    steps: list[tuple[Step, float]] = []
    moved = 0.0
    for step in program.steps:
        steps.append((step, 1))
        if isinstance(step, Collective):
            moved += int(step.sent(cost_model).sum())
        if not step.regions:
            continue
        traces = [_trace(region, cost_model) for region in step.regions]
        region_runs = step.region_runs(cost_model)
        if not region_runs:
            traces = [traces[_heaviest(step, traces)]]
            region_runs = [1]
        for trace, runs in zip(traces, region_runs, strict=True):
            steps += [(inner, inner_runs * runs) for inner, inner_runs in trace.steps]
            moved += trace.bytes * runs
    return _Trace(steps, moved)


def traffic(program: Program, cost_model: CostModel) -> int:
    """The bytes that one call moves between devices, under a single cost model."""
    return round(_trace(program, cost_model).bytes)


def heaviest_side(branch: Step, cost_model: CostModel) -> int:
    """The index of the side that moves the most bytes. A tie goes to the one with more steps."""
    return _heaviest(branch, [_trace(side, cost_model) for side in branch.regions])


def _heaviest(branch: Step, traces: Sequence[_Trace]) -> int:
    def weight(side: int) -> tuple[float, int]:
        return traces[side].bytes, len(branch.regions[side].steps)

    return max(range(len(traces)), key=weight)


def global_bytes(value: Sharded, cost_model: CostModel) -> int:
    """The bytes of a tensor that is not split."""
    unsplit = with_sharding(value, Sharding.replicated(value.rank))
    return int(unsplit.local_bytes(cost_model)[0])


class WorkShare(NamedTuple):
    """How the arithmetic of one step, over one call, is divided among the devices."""

    step: Step
    per_device: NDArray[Any]
    unsharded: float  # what a single device would have to do


def shares_of_work(program: Program, cost_model: CostModel) -> list[WorkShare]:
    """The WorkShare of each step that computes."""
    # In a map that is split, a step's runs are those of one device only.
    sharing_devices = {
        inner: cost_model.mesh.ways(step.map_axes)
        for step in program.walk()
        if step.map_axes
        for inner in step.walk()
    }
    # Nor does a tile's shape say that other devices have other tiles.
    for loop in program.steps:
        if isinstance(loop, TileLoop):
            ways = cost_model.mesh.ways(axis for counter in loop.counters for axis in counter.axes)
            sharing_devices |= {step: ways for step in loop.body.steps if not step.has_flops}
    shares = []
    for step, runs in _trace(program, cost_model).steps:
        if isinstance(step, Compute):
            per_device = cost_model.sum_micro_batches(flops(step, cost_model)) * runs
            unsharded = _unsharded_flops(step, cost_model) * runs * sharing_devices.get(step, 1)
            shares.append(WorkShare(step, per_device, unsharded))
    return shares


def flops(step: Compute, cost_model: CostModel) -> PerDevice:
    """Each device's arithmetic for one run of a step.

    Unless the op's rule gives a count, it is one operation for each element of the largest block.
    """
    if step.work is not None:
        return step.work.flops_per_device(cost_model) * cost_model.member_mask(step.place)
    tensors = _processed_tensors(step)
    if not tensors:
        return cost_model.zeros()
    elements = [
        cost_model.local_elements(value.dims, value.sharding, value.explicit_indices)
        for value in tensors
    ]
    largest: PerDevice = np.max(elements, 0)
    return largest * cost_model.member_mask(step.place)


def _unsharded_flops(step: Compute, cost_model: CostModel) -> int:
    if step.work is not None:
        return cost_model.size(step.work.flops)
    elements = [cost_model.size(dims.product(value.dims)) for value in _processed_tensors(step)]
    return max(elements, default=0)


def _processed_tensors(step: Compute) -> list[Sharded]:
    """The tensors that a step goes through element by element. A lookup skips most of its table."""
    if step.is_view or not step.inputs:
        return []
    tensors = step.outputs if has(step.node, Trait.GATHERS) else (*step.inputs, *step.outputs)
    return [value for value in tensors if value.dtype not in HANDLES]
