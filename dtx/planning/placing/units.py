"""What must stay together, what is made anew wherever it is needed, and what the rest hand one another."""

import functools
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import cast

from dtx.ir import HANDLES, DType, Effect, Value
from dtx.ir.traversal import reachable
from dtx.planning.placing.dataflow import Dataflow, Part
from dtx.planning.placing.min_cut import Net
from dtx.rules import Trait, has
from dtx.spmd import Broadcast, Check, Compute, Fetch, Relayout, RunReplicated, Send, Sharded, Step

_MOST_ROOTS = 8  # that a tensor is recomputed from
_FED = 1 / 8  # what a byte from the host counts as, so that a mask is made anew from its input
_PER_TRANSFER = (
    64  # bytes, so that of two cuts that move as much, the one with fewer transfers wins
)


class Units:
    """A unit is a set of parts with one home, and is named by the first of them.

    `copied` are weights that no call changes, and that every index which needs them has for itself.
    """

    def __init__(self, flow: Dataflow, fixed: Container[Part], copied: Collection[Value]) -> None:
        self.flow, self.copied = flow, copied
        self.of: dict[Part, Part] = {}  # the unit of each part that has one
        self._roots: dict[Sharded, frozenset[Sharded]] = {}  # of what is recomputed
        self._roots |= {
            held: frozenset() for held, weight in flow.weights.items() if weight in copied
        }
        partners = self._partners()
        parts: list[Part] = [
            weight for weight in dict.fromkeys(flow.weights.values()) if weight not in copied
        ]
        for step in flow.steps:
            parts += flow.slots.get(step, ())
            if step in partners or not (step.regions or self._follows_demand(step, step in fixed)):
                parts.append(step)
        for part in (part for part in parts if part not in self.of):
            self.of |= dict.fromkeys(reachable([part], lambda each: partners.get(each, ())), part)
        spanning = {self.of[part] for part in parts if self._spans(part)}
        self.single = [
            part for part in parts if self.of[part] is part and part not in spanning
        ]  # can have one home

    def placements(self, parts: Mapping[Part, int]) -> dict[Part, int]:
        """By unit. Where the parts of one disagree, the first counts."""
        single = set(self.single)
        return {
            self.of[part]: at
            for part, at in reversed([*parts.items()])
            if self.of.get(part) in single
        }

    def _partners(self) -> dict[Part, list[Part]]:
        """A variable or a list stays with the steps on it, and a loop that devices run apart stays in one piece."""
        flow, found = self.flow, defaultdict(list)
        pairs: list[tuple[Part, Part]] = []
        for step in flow.steps:
            users: list[tuple[Part, Collection[Sharded]]] = [
                (slot, slot.taken) for slot in flow.slots.get(step, ())
            ]
            for user, values in users if step.regions else [(step, step.inputs)]:
                handles = (
                    value for value in values if value.dtype in HANDLES and value not in self._roots
                )
                pairs += [(user, flow.makers[value]) for value in handles if self._is_bound(value)]
            for inner in step.walk() if step.map_axes else ():
                pairs += [
                    (step, part) for part in cast(list[Part], [inner, *flow.slots.get(inner, ())])
                ]
        for one, other in pairs:
            found[one].append(other)
            found[other].append(one)
        return found

    def _is_bound(self, handle: Sharded) -> bool:
        """Every device has its own tables."""
        return handle in self.flow.weights or (
            handle.dtype == DType.variant and handle in self.flow.makers
        )

    def _spans(self, part: Part) -> bool:
        flow = self.flow
        if isinstance(part, Value):
            return part in self._split_weights
        if not isinstance(part, Step):
            return not flow.differing.isdisjoint(part.defined)
        values = (*part.inputs, *part.outputs)
        if isinstance(part, Compute) and not part.once:
            tables = (v for v in values if v.dtype == DType.resource and v not in flow.weights)
            if any(part.effect == Effect.WRITES or table in part.outputs for table in tables):
                return True
        return flow.axis in part.map_axes or not flow.differing.isdisjoint(values)

    @functools.cached_property
    def _split_weights(self) -> set[Value]:
        return {weight for held, weight in self.flow.weights.items() if held in self.flow.differing}

    def _follows_demand(self, step: Step, is_fixed: bool) -> bool:
        """Whether it runs wherever its results are needed. For one that is recomputed, this notes from what."""
        flow = self.flow
        if isinstance(step, Compute) and isinstance(step.kernel, Check):
            return True
        if not flow.differing.isdisjoint(step.outputs):
            return False
        if not flow.differing.isdisjoint(step.inputs):
            return isinstance(step, Fetch)
        if isinstance(step, Broadcast):
            self._roots[step.outputs[0]] = frozenset(step.inputs)
            return True
        if is_fixed or flow.is_heavy(step) or not _is_cheap(step):
            return False
        roots = frozenset().union(*map(self.roots, step.inputs))
        price = sum(flow.bytes(root) * (1 if root in flow.makers else _FED) for root in roots)
        made = sum(map(flow.bytes, step.outputs))
        only_rearranges = not isinstance(step, Compute) or step.view
        if roots and (
            len(roots) > _MOST_ROOTS or price > made or (price == made and not only_rearranges)
        ):
            return False
        self._roots |= dict.fromkeys(step.outputs, roots)
        return True

    def roots(self, value: Sharded) -> frozenset[Sharded]:
        """What must be at an index for a tensor to be had there."""
        return self._roots.get(value, frozenset([value]))

    def maker(self, value: Sharded) -> Part | None:
        return self.of.get(self.flow.makers[value]) if value in self.flow.makers else None

    def fetches_directly(self, step: Step) -> bool:
        """Whether each device takes just its own part of the operand, from wherever that is."""
        return (
            isinstance(step, Fetch)
            and step.outputs[0] in self.flow.differing
            and bool(self.maker(step.inputs[0]))
        )

    def nets(self, outputs: Iterable[Sharded] | None = None) -> list[Net[Part]]:
        """Of the tensors that pass between units with one home. Given the `outputs`, also those that leave them."""
        users: dict[Sharded, set[Part]] = defaultdict(set)
        single, caller = set(self.single), Value("the caller", DType.bool)
        for user, value in (*self._uses(), *((caller, value) for value in outputs or ())):
            for root in self.roots(value) if user in single or outputs is not None else ():
                users[root].add(user)
        made = ((value, self.maker(value)) for value in self.flow.makers if value in users)
        return [
            Net(maker, frozenset(users[value] - {maker}), self.flow.bytes(value) + _PER_TRANSFER)
            for value, maker in made
            if maker is not None and maker in single and users[value] != {maker}
        ]

    def _uses(self) -> Iterator[tuple[Part, Sharded]]:
        for step in self.flow.steps:
            yield from (
                (self.of[slot], value)
                for slot in self.flow.slots.get(step, ())
                for value in slot.taken
            )
            if step in self.of and not step.regions and not self.fetches_directly(step):
                yield from ((self.of[step], value) for value in step.inputs)


def _is_cheap(step: Step) -> bool:
    if not isinstance(step, Compute):
        return isinstance(step, (Relayout, Send))
    if has(step.node, Trait.READS_VARIABLE) and step.view:
        return True  # Only the read of a copied weight comes here.
    if step.effect or step.fails or isinstance(step.kernel, RunReplicated):
        return False
    return not any(
        value.dtype in (*HANDLES, DType.string) for value in (*step.inputs, *step.outputs)
    )
