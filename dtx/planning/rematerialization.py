"""The `rematerialize` pass: gathers a tensor again where it is needed, so that a limit is met.

A gathered copy is normally kept until its last use, which for a weight in training is in the
backward pass. If that is more than `max_device_memory` allows, copies that are live at the peak are
dropped and gathered again, as in FSDP. Cheap ops on them, such as a cast, then run again too.

    %1 = AllGather(w)                   %1 = AllGather(After(w, x))
    %2 = MatMul(x, %1)          ->      %2 = MatMul(x, %1)
    ...                                 ...
    %8 = MatMul(dy, %1)                 %7 = AllGather(After(w, dy))
                                        %8 = MatMul(dy, %7)

TensorFlow runs a node as soon as its operands are there, and a weight always is. So `After` makes
each gather of a weight wait for an activation, which also keeps Grappler from merging the two. A
large copy that is computed from a weight, such as its cast to a wider type, waits likewise.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from dtx.ir import HANDLES, DType, Effect, Function
from dtx.planning.cost.liveness import Timeline
from dtx.planning.users import outputs_needing_steps
from dtx.sharding import EVERYWHERE, CostModel, PerDevice
from dtx.spmd import Compute, Primitive, Program, Relayout, Sharded, Step

_MAX_STEPS = 32  # that run again for one tensor
_LARGE_COPY_BYTES = 1 << 20


def rematerialize(
    function: Function,
    program: Program,
    anchors: Collection[Sharded],
    cost_model: CostModel,
    room: PerDevice,
) -> None:
    """Rewrites a Program in place. `room` has the bytes that each device's activations may take."""
    if (Timeline(program).peak(cost_model).bytes <= room).all():
        return
    repeated: set[Sharded] = set()
    while True:
        awaited = _activations_to_await(function, program, cost_model, repeated)
        if not _Round(program, anchors, cost_model, awaited, repeated).run(room):
            break
        program.remove_dead_steps(set(anchors))
    _delay(program, awaited)


def _growth(step: Step, cost_model: CostModel) -> int:
    """By how many bytes a relayout's result is larger than its operand. It is 0 for other steps."""
    if not isinstance(step, Relayout):
        return 0
    source, result = step.inputs[0], step.outputs[0]
    return int(result.local_bytes(cost_model).max() - source.local_bytes(cost_model).max())


class _Use(NamedTuple):
    step: Step
    moment: int


class _Round:
    """Drops copies that are live at the peak, until that is low enough. Another may then be."""

    def __init__(
        self,
        program: Program,
        anchors: Collection[Sharded],
        cost_model: CostModel,
        awaited: Mapping[Step, Sharded],
        repeated: set[Sharded],
    ) -> None:
        """`repeated` has the copies that earlier rounds have made, and gets those of this one."""
        self._repeated = repeated
        self._cost_model = cost_model
        self._timeline = Timeline(program, awaited)
        self._owners = {
            step: each for each in program.communicating_regions() for step in each.steps
        }
        self._moments = {step: at for at, step in enumerate(self._timeline.moments) if step}
        self._producers = {value: step for step in self._owners for value in step.outputs}
        self._uses: dict[Sharded, list[_Use]] = defaultdict(list)
        # The tensors that must stay as they are.
        self._fixed = {*anchors, *program.results}
        for step, moment in self._moments.items():
            self._fixed.update(value for region in step.regions for value in region.results)
            if step not in self._owners:
                self._fixed.update(step.inputs)
            for value in dict.fromkeys(step.inputs):
                self._uses[value].append(_Use(step, moment))
        # For each moment, how many products, loops and branches have begun before it.
        is_long = (
            bool(step and (step.has_flops or step.regions)) for step in self._timeline.moments
        )
        self._long_steps = list(itertools.accumulate(is_long, initial=0))

    def run(self, room: PerDevice) -> bool:
        """Returns whether it has changed the Program."""
        peak = self._timeline.peak(self._cost_model)
        device = int((peak.bytes - room).argmax())
        excess = int(peak.bytes[device] - room[device])
        if excess <= 0:
            return False
        moment = int(peak.moments[device])
        live = self._timeline.live_at(moment, device, self._cost_model)
        idle = [value for value in self._producers if self._is_idle_at(value, moment)]
        has_changed = False
        # What is needed last goes first, since it also lowers the peaks that lie before its use.
        for value in sorted(idle, key=lambda value: -self._uses[value][-1].moment):
            recipe = self._recipe(value, _MAX_STEPS)
            gain = self._gain(recipe, live, device)
            if gain > 0 and excess > 0:
                self._repeat(value, recipe, moment)
                excess -= gain
                has_changed = True
        return has_changed

    def _is_idle_at(self, value: Sharded, moment: int) -> bool:
        """Whether a tensor is only kept at a moment, and some product runs before it is needed."""
        defined = self._moments[self._producers[value]]
        uses = self._uses[value]
        if value in self._fixed or value.anchored or not uses or defined >= moment:
            return False
        if any(use.moment == moment for use in uses):
            return False
        program = self._owners[self._producers[value]]
        if any(self._owners[use.step] is not program for use in uses):
            # A loop keeps it for all its iterations. Only some devices may take part in one.
            return value.place == EVERYWHERE and all(use.step.place == EVERYWHERE for use in uses)
        if value in self._repeated and uses[0].moment > moment:
            return False  # It already comes as late as it can.
        before = max((use.moment for use in uses if use.moment < moment), default=defined - 1)
        after = min((use.moment for use in uses if use.moment > moment), default=before)
        return self._long_steps[after] > self._long_steps[max(before, 0)]

    def _recipe(self, value: Sharded, most: int) -> list[Step]:
        """The gathers behind a tensor and the cheap steps after them, in their order, if any."""
        step = self._producers.get(value)
        if step is None or most <= 0 or len(step.outputs) != 1 or value.dtype in HANDLES:
            return []
        if _growth(step, self._cost_model) > 0:
            return [] if step.inputs[0].sharding.pending else [step]
        is_cheap = isinstance(step, Compute) and not step.has_flops and not step.runs_once
        if not is_cheap or step.effect != Effect.NONE or value.anchored:
            return []
        steps: list[Step] = []
        for operand in dict.fromkeys(step.inputs):
            steps += self._recipe(operand, (most - len(steps) - 1) // max(len(step.inputs) - 1, 1))
        return [*dict.fromkeys(steps), step] if steps else []

    def _gain(self, recipe: Sequence[Step], live: dict[Sharded, int], device: int) -> int:
        """The bytes that a device frees: the recipe's results, less the operands that it keeps."""
        results = {step.outputs[0] for step in recipe}
        operands = {value for step in recipe for value in step.inputs} - results
        kept = (value for value in operands if value in self._timeline.spans and value not in live)
        freed = max((live.get(value, 0) for value in results), default=0)
        return freed - sum(int(value.local_bytes(self._cost_model)[device]) for value in kept)

    def _repeat(self, value: Sharded, recipe: Sequence[Step], moment: int) -> None:
        """Gives the users in each region, before and after a moment, a copy of their own."""
        groups: dict[tuple[Program, bool], list[Step]] = defaultdict(list)
        for use in self._uses[value]:
            groups[self._owners[use.step], use.moment > moment].append(use.step)
        groups.pop((self._owners[self._producers[value]], False), None)
        for (program, _), users in groups.items():
            copies: dict[Sharded, Sharded] = {}
            steps = []
            for step in recipe:
                copies[step.outputs[0]] = replace(step.outputs[0])
                inputs = [copies.get(operand, operand) for operand in step.inputs]
                steps.append(replace(step, inputs=inputs, outputs=[copies[step.outputs[0]]]))
            self._repeated.update(copies.values())
            position = min(map(program.steps.index, users))
            program.steps[position:position] = steps
            for user in users:
                user.inputs = [copies[value] if each is value else each for each in user.inputs]


def _activations(program: Program) -> set[Sharded]:
    """The tensors that follow from a product or a loop's iteration. All others are soon there."""
    regions = itertools.islice(program.communicating_regions(), 1, None)
    found = {arg for region in regions for arg in region.args}
    for step in program.walk():
        if step.regions or step.has_flops or not found.isdisjoint(step.inputs):
            found.update(step.outputs)
    return found


def _early_copies(program: Program, cost_model: CostModel, repeated: set[Sharded]) -> set[Step]:
    """The gathers and the large copies that TensorFlow would start long before they are needed."""
    activations = _activations(program)
    from_weights: set[Sharded] = set()
    copies = set()
    for region in program.communicating_regions():
        for step in region.steps:
            if _growth(step, cost_model) > 0 and step.outputs[0] in repeated:
                copies.add(step)
            if not step.inputs or step.regions or not activations.isdisjoint(step.inputs):
                continue
            source = step.inputs[0]
            if source.dtype == DType.resource or source in from_weights:
                from_weights.update(step.outputs)
            is_gather = _growth(step, cost_model) > 0 and not source.sharding.pending
            if is_gather or (source in from_weights and _makes_large_copy(step, cost_model)):
                copies.add(step)
    return copies


def _makes_large_copy(step: Step, cost_model: CostModel) -> bool:
    if not isinstance(step, Compute) or step.is_view or step.effect != Effect.NONE:
        return False
    sizes = (value.local_bytes(cost_model).max() for value in step.outputs)
    return max(sizes, default=0) >= _LARGE_COPY_BYTES and step.inputs[0].dtype not in HANDLES


def _activations_to_await(
    function: Function, program: Program, cost_model: CostModel, repeated: set[Sharded]
) -> dict[Step, Sharded]:
    """For each early copy, the latest activation that is live across it, if there is one."""
    copies = _early_copies(program, cost_model, repeated)
    activations = _activations(program)
    outputs_of = outputs_needing_steps(function, program)
    # A call that fetches only some outputs must not wait for what only the others need.
    needed_for = {value: outputs for step, outputs in outputs_of.items() for value in step.outputs}
    awaited = {}
    for region in program.communicating_regions():
        last_use = {
            value: position
            for position, step in enumerate(region.steps)
            for value in step.used_tensors()
        }
        candidates = [arg for arg in region.args if arg in activations]
        for position, step in enumerate(region.steps):
            if step in copies:
                candidates = [each for each in candidates if last_use.get(each, 0) > position]
                outputs = outputs_of.get(step, frozenset())
                for each in candidates:
                    is_needed_anyway = outputs <= needed_for.get(each, outputs)
                    if is_needed_anyway and _can_wait_for(step.inputs[0], each):
                        awaited[step] = each
            candidates += (value for value in step.outputs if value in activations)
    return awaited


def _delay(program: Program, awaited: Mapping[Step, Sharded]) -> None:
    """Makes some steps' first operands wait for these activations."""
    for region in program.communicating_regions():
        steps: list[Step] = []
        for step in region.steps:
            if step in awaited:
                source, *others = step.inputs
                delayed = replace(source, anchored=set())
                wait = Compute(
                    step.node, [source, awaited[step]], [delayed], Primitive.AFTER, is_view=True
                )
                wait.place = source.place
                steps.append(wait)
                step.inputs = [delayed, *others]
            steps.append(step)
        region.steps = steps


def _can_wait_for(source: Sharded, activation: Sharded) -> bool:
    is_plain = activation.dtype not in HANDLES and not activation.sharding.pending
    return is_plain and activation.rank > 0 and activation.place == source.place
