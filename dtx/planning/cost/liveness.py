"""Liveness analysis: when each tensor takes memory, in the order that TensorFlow runs steps."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from dtx.ir import DType
from dtx.planning.cost.execution_order import waves
from dtx.planning.cost.op_kinds import overwritable_operands
from dtx.planning.cost.scratch import allocator_slack, scratch_buffers, with_allocator_slack
from dtx.rules import Trait, has
from dtx.sharding import CostModel, PerDevice
from dtx.spmd import Collective, Compute, Program, Sharded, Step

# For each tensor of a Program or a region, the tensor whose memory it uses: itself, or the one that
# it is a view of. None stands for memory that is counted elsewhere.
_Buffers: TypeAlias = dict[Sharded, Sharded | None]


@dataclass
class Span:
    """The first and the last moment at which a tensor is live."""

    first: int
    last: int


class Peak(NamedTuple):
    """The peak memory of a Program's activations. Each device has its own."""

    bytes: PerDevice
    moments: PerDevice  # the first at which each device has that many bytes


class Timeline:
    """A Program as a sequence of moments, with the Span of each tensor.

    Each step is a moment, those in regions too. The start, and the end of the Program and of each
    region, are moments without a step. A tensor is freed after its last use, or after the last step
    that runs beside that. Views and weights take no memory of their own, and so have no span.

    `awaited` has the tensors that some steps are to wait for, beside their operands.
    """

    def __init__(self, program: Program, awaited: Mapping[Step, Sharded] | None = None) -> None:
        self.moments: list[Step | None] = [None]
        self.spans = {value: Span(0, 0) for value in program.args}
        self._running: dict[Step, Span] = {}
        self._awaited = awaited or {}
        self._operands_of_sparse_access = {
            value
            for step in program.walk()
            if has(step.node, Trait.INDEXES_VARIABLE)
            for value in step.inputs
        }
        self._add(program, {value: value for value in program.args})
        self._pauses = [moment for moment, step in enumerate(self.moments) if _is_pause(step)]

    def _add(self, program: Program, buffers: _Buffers) -> list[Sharded]:
        """Adds the moments of a Program or a region. Returns the outer tensors that it uses."""
        outer: list[Sharded] = []

        def use_now(values: Iterable[Sharded]) -> None:
            for value in values:
                if value not in buffers:
                    outer.append(value)
                elif buffer := buffers[value]:
                    self.spans[buffer].last = len(self.moments) - 1

        for wave in waves(program.steps, self._awaited):
            used = []
            for step in wave:
                moment = len(self.moments)
                self._running[step] = Span(moment, moment)
                self.moments.append(step)
                for region in step.regions:
                    # A loop's variables are counted as the loop's results.
                    used += self._add(region, dict.fromkeys(region.args))
                for value in step.outputs:
                    if self._is_view(step):
                        buffers[value] = buffers.get(step.inputs[0])
                    else:
                        buffers[value] = value
                        self.spans[value] = Span(moment, moment)
                used += [*step.inputs, *step.outputs]
            use_now(used)
            for step in wave:
                self._running[step].last = len(self.moments) - 1
        self.moments.append(None)
        use_now(value for value in (*program.results, *program.args) if value in buffers)
        self._reuse_buffers(program.steps, buffers)
        return list(dict.fromkeys(outer))

    def _is_view(self, step: Step) -> bool:
        if not isinstance(step, Compute) or not step.is_view:
            return False
        # TensorFlow copies a variable on each read if some op gathers from it or scatters into it.
        operand = step.inputs[0]
        return not (operand.dtype == DType.resource and operand in self._operands_of_sparse_access)

    def _reuse_buffers(self, steps: Iterable[Step], buffers: _Buffers) -> None:
        """Frees an operand one moment early if its last user can write the result over it."""
        for step in steps:
            moment = self._running[step].first
            for operand in overwritable_operands(step):
                buffer = buffers.get(operand)
                if buffer is not None and self.spans[buffer].last == moment:
                    self.spans[buffer].last -= 1
                    break

    def peak(self, cost_model: CostModel) -> Peak:
        allocated: dict[int, list[PerDevice]] = defaultdict(list)
        freed: dict[int, list[PerDevice]] = defaultdict(list)
        for span, size in self._buffers(cost_model):
            allocated[span.first].append(size)
            freed[span.last + 1].append(size)
        live = np.zeros(cost_model.mesh.physical.devices, np.int64)
        peak = Peak(bytes=np.zeros_like(live), moments=np.zeros_like(live))
        for moment in sorted(allocated.keys() | freed.keys()):
            for size in allocated[moment]:
                live += size
            for size in freed[moment]:
                live -= size
            peak.moments[live > peak.bytes] = moment
            np.maximum(peak.bytes, live, out=peak.bytes)
        return peak

    def _buffers(self, cost_model: CostModel) -> Iterable[tuple[Span, PerDevice]]:
        """When each tensor and each step's scratch space is live, and its bytes on each device."""
        for value, span in self.spans.items():
            if value.dtype != DType.resource:
                size = with_allocator_slack(_block_bytes(value, cost_model))
                yield span, self._on_real_devices(size, span, cost_model)
        for step, span in self._running.items():
            for size in self._scratch(step, cost_model):
                yield span, size

    def _scratch(self, step: Step, cost_model: CostModel) -> Iterable[PerDevice]:
        operand = self.spans.get(step.inputs[0]) if step.inputs else None
        frees_operand = operand is not None and operand.last <= self._running[step].last
        for size in scratch_buffers(step, cost_model, frees_operand):
            yield _largest_micro_batch(with_allocator_slack(size), cost_model)

    def live_at(self, moment: int, device: int, cost_model: CostModel) -> dict[Sharded, int]:
        """The tensors that a device holds at a moment, with their bytes there."""
        sizes = {
            value: self._on_real_devices(_block_bytes(value, cost_model), span, cost_model)
            for value, span in self.spans.items()
            if value.dtype != DType.resource and span.first <= moment <= span.last
        }
        return {value: int(size[device]) for value, size in sizes.items() if size[device]}

    def overhead_at(self, moment: int, device: int, cost_model: CostModel) -> int:
        """The bytes of scratch space and of the allocator's slack on a device at a moment."""
        slack = (
            self._on_real_devices(
                allocator_slack(_block_bytes(value, cost_model)), self.spans[value], cost_model
            )
            for value in self.live_at(moment, device, cost_model)
        )
        running = (
            step for step, span in self._running.items() if span.first <= moment <= span.last
        )
        scratch = (size for step in running for size in self._scratch(step, cost_model))
        return sum(int(size[device]) for size in (*slack, *scratch))

    def _on_real_devices(self, size: PerDevice, span: Span, cost_model: CostModel) -> PerDevice:
        """What a tensor takes on each real device while it is live.

        Between two pauses, a device finishes one micro-batch before it starts the next. So it holds
        all micro-batches of a tensor only if that is live across a pause.
        """
        if cost_model.mesh.micro_batches == 1:
            return size
        pauses_before = bisect.bisect_left(self._pauses, span.first)
        pauses_until_end = bisect.bisect_right(self._pauses, span.last)
        if pauses_before < pauses_until_end:
            return cost_model.sum_micro_batches(size)
        return _largest_micro_batch(size, cost_model)


def _block_bytes(value: Sharded, cost_model: CostModel) -> PerDevice:
    return value.local_bytes(cost_model) * cost_model.member_mask(value.place)


def _largest_micro_batch(size: PerDevice, cost_model: CostModel) -> PerDevice:
    largest: PerDevice = size.reshape(cost_model.mesh.micro_batches, -1).max(0)
    return largest


def _is_pause(step: Step | None) -> bool:
    """Whether a device may turn to other micro-batches here: at a transfer, or a region's edge."""
    if step is None or step.regions:
        return True
    return isinstance(step, Collective) and bool(step.axes)
