"""What a program costs each device in one call: bytes sent, arithmetic and memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dtx.ir.dtypes import DType
from dtx.ir.graph import Node
from dtx.sharding.traffic import Meter, PerDevice
from dtx.spmd.collectives import Collective
from dtx.spmd.program import Compute, Control, Program, Sharded, Step

INDEXING = ("ResourceGather", "ResourceScatter", "ResourceSparse")  # After these, TensorFlow copies on reading.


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
    steps = list(executed(program, meter))
    flops = sum((_flops(step, meter) * repeats for step, repeats in steps if isinstance(step, Compute)), meter.zeros())
    transfers = _transfers(program, meter)
    loops = [step for step, _ in steps if isinstance(step, Control) and step.node.op == "While"]
    peak, largest = _peak(program, meter)
    sent = sum((transfer.sent for transfer in transfers), meter.zeros())
    return Costs(transfers, sent, flops, peak, largest, [step.node for step in loops if step.trips is None])


def traffic(program: Program, meter: Meter) -> int:
    return sum(transfer.bytes for transfer in _transfers(program, meter))


def executed(program: Program, meter: Meter, repeats: int = 1) -> Iterator[tuple[Step, int]]:
    """Each step, and how often it runs. Of several branches, the one that moves the most counts."""
    for step in program.steps:
        yield step, repeats
        if isinstance(step, Control) and step.node.op == "While":
            turns = 1 if step.trips is None else meter.size(step.trips)
            yield from executed(step.programs[0], meter, repeats * (turns + 1))
            yield from executed(step.programs[1], meter, repeats * turns)
        elif step.regions:
            yield from executed(
                max(step.regions, key=lambda each: (traffic(each, meter), len(each.steps))), meter, repeats
            )


def _transfers(program: Program, meter: Meter) -> list[Transfer]:
    steps = ((step, repeats) for step, repeats in executed(program, meter) if isinstance(step, Collective))
    transfers = (Transfer(step, step.sent(meter) * repeats, repeats) for step, repeats in steps)
    return [transfer for transfer in transfers if transfer.sent.any()]


def _flops(step: Compute, meter: Meter) -> PerDevice:
    if step.flops is not None:
        return step.flops(meter)
    touched = step.outputs if "Gather" in step.node.op else (*step.inputs, *step.outputs)
    tensors = [value for value in touched if value.dtype not in (DType.resource, DType.variant)]
    if step.view or not step.inputs or not tensors:
        return meter.zeros()
    return np.max([meter.elements(value.dims, value.tiling, value.ragged) for value in tensors], 0)  # type: ignore[no-any-return]


def _peak(program: Program, meter: Meter) -> tuple[PerDevice, list[tuple[Sharded, int]]]:
    """Run the steps in order, and free each tensor after its last use. Views and weights take no new memory."""
    owner: dict[Sharded, Sharded | None] = {value: value for value in program.args}
    last_use: dict[Sharded | None, int] = {}
    indexed = {value for step in program.walk() if step.node.op.startswith(INDEXING) for value in step.inputs}
    for at, step in enumerate(program.steps):
        inner = [value for region in step.regions for each in region.walk() for value in each.inputs]
        last_use |= {owner.get(value): at for value in (*step.inputs, *inner)}
        for value in step.outputs:
            owner[value] = owner.get(step.inputs[0]) if _is_view(step, indexed) else value
            last_use[owner[value]] = at
    last_use |= {owner.get(value): len(program.steps) for value in (*program.results, *program.args)}
    freed = defaultdict(list)
    for buffer, at in last_use.items():
        if buffer is not None:
            freed[at].append(buffer)

    sizes = {value: value.local_bytes(meter) for value in program.args}
    born = dict.fromkeys(program.args, -1)
    live = sum(sizes.values(), meter.zeros())
    peak, highest, moment = live, int(live.max()), -1
    for at, step in enumerate(program.steps):
        if reused := _overwritten(step, [value for value in step.inputs if last_use[owner.get(value)] == at], owner):
            freed[at].remove(reused)
            last_use[reused] = at - 1
            live = live - sizes[reused]
        for value in step.outputs:
            if owner[value] is value and value.dtype != DType.resource:
                sizes[value], born[value] = value.local_bytes(meter), at
                live = live + sizes[value]
        during = live + _scratch(step, meter)
        peak = np.maximum(peak, during)
        if during.max() > highest:
            highest, moment = int(during.max()), at
        for value in freed[at]:
            live = live - sizes.get(value, 0)
    fullest = int(peak.argmax())
    at_peak = [(value, int(size[fullest])) for value, size in sizes.items() if born[value] <= moment <= last_use[value]]
    return peak, sorted(at_peak, key=lambda pair: -pair[1])[:10]


def _is_view(step: Step, indexed: set[Sharded]) -> bool:
    """Once a variable has been indexed, TensorFlow copies it for every read of the whole."""
    if not isinstance(step, Compute):
        return False
    if step.view:
        return step.inputs[0].dtype != DType.resource or step.inputs[0] not in indexed
    return step.node.op == "Pack" and len(step.node.inputs) == len(step.inputs) == 1


def _overwritten(step: Step, ending: list[Sharded], owner: dict[Sharded, Sharded | None]) -> Sharded | None:
    """TensorFlow lets an elementwise op write over an operand of its result's size that nothing else needs."""
    if not isinstance(step, Compute) or step.view or step.flops is not None or len(step.outputs) != 1:
        return None
    result = step.outputs[0]
    for value in ending:
        buffer = owner.get(value)
        alike = (value.shape, value.dtype, value.tiling.dims) == (result.shape, result.dtype, result.tiling.dims)
        if alike and buffer is not None and DType.resource not in (buffer.dtype, value.dtype):
            return buffer
    return None


def _scratch(step: Step, meter: Meter) -> PerDevice | int:
    """Memory that a step needs only while it runs."""
    if step.regions:
        carried = sum(value.local_bytes(meter) for value in step.regions[-1].args)  # Already counted as its results.
        return np.maximum(np.max([_peak(region, meter)[0] for region in step.regions], 0) - carried, 0)  # type: ignore[no-any-return]
    return 0
