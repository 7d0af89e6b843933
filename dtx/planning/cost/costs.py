"""What a program costs each device in one call: bytes sent, arithmetic and memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtx.errors import InputError
from dtx.ir import HANDLES, dims
from dtx.planning.cost.estimates import Estimate
from dtx.planning.cost.liveness import Timeline
from dtx.rules import Trait, has
from dtx.sharding import CostModel, PerDevice
from dtx.spmd import Collective, Compute, Program, Sharded, Step

_LISTED_AT_PEAK = 10


@dataclass(frozen=True)
class Transfer:
    step: Collective
    sent: PerDevice  # bytes, over all repeats
    repeats: int  # turns of the loops around it

    @property
    def bytes(self) -> int:
        return int(self.sent.sum())


class Costs:
    """Each is counted when it is first asked for, since a search asks for few."""

    def __init__(self, program: Program, estimate: Estimate) -> None:
        self._program, self._estimate = program, estimate

    @cached_property
    def _runs(self) -> list[tuple[Step, float, CostModel]]:
        cost_models = self._estimate.across_iterations()
        return [
            (step, runs / len(cost_models), cost_model)
            for cost_model in cost_models
            for step, runs in _run(self._program, cost_model).steps
        ]

    @cached_property
    def transfers(self) -> list[Transfer]:
        sent, repeats = dict[Collective, NDArray[np.float64]](), dict[Collective, float]()
        for step, runs, cost_model in self._runs:
            if isinstance(step, Collective):
                sent[step] = sent.get(step, 0) + cost_model.folded(step.sent(cost_model)) * runs
                repeats[step] = repeats.get(step, 0) + runs
        _refuse_overflow(sum(each.sum() for each in sent.values()))
        moving = (
            Transfer(step, _whole(each), math.ceil(round(repeats[step], 6)))
            for step, each in sent.items()
        )
        return [transfer for transfer in moving if transfer.sent.any()]

    @property
    def sent(self) -> PerDevice:
        return sum(
            (transfer.sent for transfer in self.transfers),
            np.zeros(self._estimate.cost_model.mesh.real.devices, np.int64),
        )

    @property
    def communication(self) -> int:
        return int(self.sent.sum())

    @cached_property
    def flops(self) -> PerDevice:
        shares = (
            flops(step, cost_model) * runs
            for step, runs, cost_model in self._runs
            if isinstance(step, Compute)
        )
        cost_model = self._estimate.cost_model
        return _whole(cost_model.folded(reduce(np.add, shares, np.zeros(cost_model.mesh.devices))))

    @cached_property
    def _peaks(self) -> list[tuple[PerDevice, list[tuple[Sharded, int]]]]:
        return list(map(Timeline(self._program).peak, self._estimate.at_extremes()))

    @property
    def peak(self) -> PerDevice:
        """Of live activations, without weights."""
        return np.max([peak for peak, _ in self._peaks], 0)  # type: ignore[no-any-return]

    @property
    def largest_at_peak(self) -> list[tuple[Sharded, int]]:
        """On the fullest device."""
        return max(self._peaks, key=lambda each: each[0].max())[1][:_LISTED_AT_PEAK]


def _whole(amounts: NDArray[np.float64]) -> PerDevice:
    _refuse_overflow(amounts.max(initial=0))
    return np.rint(amounts).astype(np.int64)


def _refuse_overflow(amount: float) -> None:
    if amount >= 2**63:
        raise InputError(
            f"one call would cost {amount:.3g} bytes or operations, too many to count. State fewer turns."
        )


def traffic(program: Program, cost_model: CostModel) -> int:
    return round(_run(program, cost_model).bytes)


class _Run(NamedTuple):
    steps: list[tuple[Step, float]]  # with how often each runs
    bytes: float


def heaviest_side(branch: Step, cost_model: CostModel) -> int:
    return _heaviest(branch, [_run(region, cost_model) for region in branch.regions])


def _heaviest(branch: Step, runs: Sequence[_Run]) -> int:
    return max(range(len(runs)), key=lambda at: (runs[at].bytes, len(branch.regions[at].steps)))


def _run(program: Program, cost_model: CostModel) -> _Run:
    """Unless the runs of a branch's sides are stated, the one that moves the most counts."""
    steps, moved = list[tuple[Step, float]](), 0.0
    for step in program.steps:
        steps.append((step, 1))
        moved += int(step.sent(cost_model).sum()) if isinstance(step, Collective) else 0
        runs = [_run(region, cost_model) for region in step.regions]
        repeats = step.runs(cost_model)
        if runs and not repeats:
            runs, repeats = [runs[_heaviest(step, runs)]], [1]
        for run, count in zip(runs, repeats, strict=True):
            steps += [(inner, times * count) for inner, times in run.steps]
            moved += run.bytes * count
    return _Run(steps, moved)


def shares_of_work(
    program: Program, cost_model: CostModel
) -> list[tuple[Step, NDArray[Any], float]]:
    """For each step in a call, each device's arithmetic, and what one device would need for all of it."""
    ways = {
        inner: cost_model.mesh.ways(step.map_axes)
        for step in program.walk()
        if step.map_axes
        for inner in step.walk()
    }
    found: list[tuple[Step, NDArray[Any], float]] = []
    for step, runs in _run(program, cost_model).steps:
        if isinstance(step, Compute):
            sizes = (
                [step.work.flops]
                if step.work
                else [dims.product(value.dims) for value in _touched(step)]
            )
            found.append(
                (
                    step,
                    cost_model.folded(flops(step, cost_model)) * runs,
                    max(map(cost_model.size, sizes), default=0) * runs * ways.get(step, 1),
                )
            )
    return found


def _touched(step: Compute) -> list[Sharded]:
    """The tensors of which the largest gives an op's arithmetic, unless its rule states that."""
    touched = step.outputs if has(step.node, Trait.PICKS) else (*step.inputs, *step.outputs)
    return (
        []
        if step.view or not step.inputs
        else [value for value in touched if value.dtype not in HANDLES]
    )


def flops(step: Compute, cost_model: CostModel) -> PerDevice:
    if step.work is not None:
        return step.work.shares(cost_model) * cost_model.within(step.at)
    if not (tensors := _touched(step)):
        return cost_model.zeros()
    sizes = [cost_model.elements(value.dims, value.sharding, value.ragged) for value in tensors]
    return np.max(sizes, 0) * cost_model.within(step.at)  # type: ignore[no-any-return]
