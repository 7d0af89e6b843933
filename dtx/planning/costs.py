"""What a program costs each device in one call: bytes sent, arithmetic and memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dtx.ir import HANDLES, Dim, Node
from dtx.planning.liveness import Timeline
from dtx.rules import Trait, has
from dtx.sharding import Meter, PerDevice
from dtx.spmd import Branch, Collective, Compute, Loop, Program, Sharded, Step

_LISTED_AT_PEAK = 10


@dataclass(frozen=True)
class Transfer:
    step: Collective
    sent: PerDevice  # bytes, over all repeats
    repeats: int  # turns of the loops around it

    @property
    def bytes(self) -> int:
        return int(self.sent.sum())


@dataclass(frozen=True)
class Costs:
    transfers: list[Transfer]
    sent: PerDevice
    flops: PerDevice
    peak: PerDevice  # of live activations, without weights
    largest_at_peak: list[tuple[Sharded, int]]  # on the fullest device
    unknown_loops: list[Node]  # counted as one turn

    @property
    def communication(self) -> int:
        return int(self.sent.sum())


def measure(program: Program, meter: Meter) -> Costs:
    steps = _heaviest_run(program, meter).steps
    work = sum((flops(step, meter) * repeats for step, repeats in steps if isinstance(step, Compute)), meter.zeros())
    moving = (Transfer(step, step.sent(meter) * n, n) for step, n in steps if isinstance(step, Collective))
    transfers = [transfer for transfer in moving if transfer.sent.any()]
    sent = sum((transfer.sent for transfer in transfers), meter.zeros())
    peak, largest = Timeline(program).peak(meter)
    unknown = [step.node for step, _ in steps if isinstance(step, Loop) and step.trips is None]
    return Costs(transfers, sent, work, peak, largest[:_LISTED_AT_PEAK], unknown)


def traffic(program: Program, meter: Meter) -> int:
    return _heaviest_run(program, meter).bytes


def turns(trips: Dim | None, meter: Meter) -> tuple[int, int]:
    """How often a loop runs its condition, and its body."""
    count = 1 if trips is None else meter.size(trips)
    return count + 1, count


class _Run(NamedTuple):
    steps: list[tuple[Step, int]]  # with how often each runs
    bytes: int


def _heaviest_run(program: Program, meter: Meter) -> _Run:
    """Of several branches, the one that moves the most counts."""
    steps, moved = [], 0
    for step in program.steps:
        steps.append((step, 1))
        moved += int(step.sent(meter).sum()) if isinstance(step, Collective) else 0
        runs = [_heaviest_run(region, meter) for region in step.regions]
        repeats: Sequence[int] = turns(step.trips, meter) if isinstance(step, Loop) else ()
        if isinstance(step, Branch):
            heaviest = max(range(len(runs)), key=lambda at: (runs[at].bytes, len(step.regions[at].steps)))
            runs, repeats = [runs[heaviest]], [1]
        for run, count in zip(runs, repeats, strict=True):
            steps += [(inner, times * count) for inner, times in run.steps]
            moved += run.bytes * count
    return _Run(steps, moved)


def flops(step: Compute, meter: Meter) -> PerDevice:
    if step.work is not None:
        return step.work.shares(meter)
    touched = step.outputs if has(step.node, Trait.PICKS) else (*step.inputs, *step.outputs)
    tensors = [value for value in touched if value.dtype not in HANDLES]
    if step.view or not step.inputs or not tensors:
        return meter.zeros()
    return np.max([meter.elements(value.dims, value.tiling, value.ragged) for value in tensors], 0)  # type: ignore[no-any-return]
