"""When each tensor of a program takes memory, if a device runs its steps one at a time."""

import bisect
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from dtx.ir import DType
from dtx.rules import Trait, has
from dtx.sharding import CostModel, PerDevice
from dtx.spmd import Collective, Compute, Program, Sharded, Step


@dataclass
class Span:
    first: int
    last: int


class Timeline:
    """A moment for each step, those of regions included, and one each before and after them all.

    A tensor is freed after its last use. Views and weights take no memory of their own, and so have no span.
    """

    def __init__(self, program: Program) -> None:
        self.moments: list[Step | None] = [None]
        self.spans = {value: Span(0, 0) for value in program.args}
        self._indexed = {
            v
            for step in program.walk()
            if has(step.node, Trait.INDEXES_VARIABLE)
            for v in step.inputs
        }
        self._follow(program, {value: value for value in program.args})
        self._pauses = [now for now, step in enumerate(self.moments) if _is_pause(step)]

    def _follow(self, program: Program, owners: dict[Sharded, Sharded | None]) -> list[Sharded]:
        """`owners` has the buffer behind each of this program's tensors. Returns the outer tensors that it uses."""
        outer: list[Sharded] = []
        starts: list[int] = []

        def use(values: list[Sharded]) -> None:
            for value in values:
                if value not in owners:
                    outer.append(value)
                elif buffer := owners[value]:
                    self.spans[buffer].last = len(self.moments) - 1

        for step in program.steps:
            starts.append(len(self.moments))
            self.moments.append(step)
            # What a loop carries is counted as its results.
            inner = [
                value
                for region in step.regions
                for value in self._follow(region, dict.fromkeys(region.args))
            ]
            for value in step.outputs:
                is_view = (
                    isinstance(step, Compute) and step.view and not self._copies_variable(step)
                )
                owners[value] = owners.get(step.inputs[0]) if is_view else value
                if not is_view:
                    self.spans[value] = Span(starts[-1], starts[-1])
            use([*step.inputs, *inner, *step.outputs])
        self.moments.append(None)
        use([value for value in (*program.results, *program.args) if value in owners])
        for step, now in zip(program.steps, starts, strict=True):
            buffers = (owners.get(value) for value in _overwritable(step))
            if ending := next(
                (each for each in buffers if each and self.spans[each].last == now), None
            ):
                self.spans[ending].last -= 1
        return list(dict.fromkeys(outer))

    def _copies_variable(self, step: Step) -> bool:
        return step.inputs[0].dtype == DType.resource and step.inputs[0] in self._indexed

    def _bytes(self, value: Sharded, cost_model: CostModel) -> PerDevice:
        """Between two transfers, a device finishes one micro-batch before it starts the next."""
        held, span = value.local_bytes(cost_model) * cost_model.within(value.at), self.spans[value]
        if cost_model.mesh.micro_batches == 1:
            return held
        if bisect.bisect_left(self._pauses, span.first) < bisect.bisect_right(
            self._pauses, span.last
        ):
            return cost_model.folded(held)
        return held.reshape(cost_model.mesh.micro_batches, -1).max(0)  # type: ignore[no-any-return]

    def peak(self, cost_model: CostModel) -> tuple[PerDevice, list[tuple[Sharded, int]]]:
        """Each device's most bytes, and the tensors that the fullest has at its fullest, the largest first."""
        sizes = {
            value: self._bytes(value, cost_model)
            for value in self.spans
            if value.dtype != DType.resource
        }
        changes: dict[int, list[tuple[np.ufunc, PerDevice]]] = defaultdict(list)
        for value, size in sizes.items():
            changes[self.spans[value].first].append((np.add, size))
            changes[self.spans[value].last + 1].append((np.subtract, size))
        live, peak, highest, moment = (
            cost_model.folded(cost_model.zeros()),
            cost_model.folded(cost_model.zeros()),
            0,
            0,
        )
        for now in sorted(changes):
            for change, size in changes[now]:
                change(live, size, out=live)
            np.maximum(peak, live, out=peak)
            if (most := live.max()) > highest:
                highest, moment = most, now
        fullest = int(peak.argmax())
        held = (
            value for value in sizes if self.spans[value].first <= moment <= self.spans[value].last
        )
        return peak, sorted(
            ((value, int(sizes[value][fullest])) for value in held), key=lambda pair: -pair[1]
        )


def _is_pause(step: Step | None) -> bool:
    return step is None or bool(step.regions) or (isinstance(step, Collective) and bool(step.axes))


def _overwritable(step: Step) -> list[Sharded]:
    """TensorFlow lets an elementwise op write over an operand of its result's size that nothing else needs."""
    if (
        not isinstance(step, Compute)
        or step.view
        or step.work is not None
        or len(step.outputs) != 1
    ):
        return []
    result = step.outputs[0]
    wanted = (result.shape, result.dtype, result.sharding.dims)
    return [
        v
        for v in step.inputs
        if (v.shape, v.dtype, v.sharding.dims) == wanted and v.dtype != DType.resource
    ]
