"""Writing homes into the programs: where each step runs, and the Sends that bring it its operands."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, cast

from dtx.ir import DType, Node
from dtx.planning.placing.dataflow import Part
from dtx.planning.placing.units import Units
from dtx.spmd import Branch, Broadcast, Fetch, Loop, Program, Send, Sharded, Step

Indices: TypeAlias = frozenset[int]


class _Use(NamedTuple):
    values: Sequence[Sharded]  # the operands or results among which the tensor stands
    position: int
    indices: Indices
    node: Node | None


class Sender:
    """A unit without a home runs at every index. So does, if `is_shared`, all that has no reason to be elsewhere."""

    def __init__(self, units: Units, placements: Mapping[Part, int], is_shared: bool) -> None:
        self._units, self._flow, self._placements, self._is_shared = (
            units,
            units.flow,
            placements,
            is_shared,
        )
        self._all = frozenset(range(units.flow.mesh[units.flow.axis]))
        self._uses: dict[Sharded, list[_Use]] = defaultdict(list)
        self._served: dict[Node, Indices] = defaultdict(frozenset)

    def run(self, everywhere: Collection[Sharded]) -> None:
        """`everywhere` are the results that every index must have."""
        flow = self._flow
        for step in flow.steps:
            step.inputs = list(step.inputs)
        for program in flow.programs:
            for at in (at for at, value in enumerate(program.results) if value in everywhere):
                self._use(program.results, at, self._all, None)
            self._settle(program, self._all)
            for value in program.args:
                self._put([value], self._kept(self._wanted([value])))
        wanted: dict[Part, Indices] = defaultdict(frozenset)
        for held, weight in flow.weights.items():
            wanted[weight] |= self._wanted([held])
        for held, weight in flow.weights.items():
            self._put([held], self._home(weight) or self._kept(wanted[weight]))
        for program in (
            *flow.programs,
            *(region for step in flow.steps for region in step.regions),
        ):
            steps: list[Step] = [*self._sends(program.args)]
            for step in program.steps:
                steps += [step, *self._sends(step.outputs)]
            program.steps = steps

    def _kept(self, wanted: Indices) -> Indices:
        """Where an input or a copied weight is."""
        return self._all if self._is_shared else wanted or frozenset([0])

    def _home(self, part: Part | None) -> Indices:
        """Nothing for a part that follows demand."""
        if part is None or part not in self._units.of:
            return frozenset()
        unit = self._units.of[part]
        return frozenset([self._placements[unit]]) if unit in self._placements else self._all

    def _wanted(self, values: Iterable[Sharded]) -> Indices:
        return frozenset().union(
            *(use.indices for value in values for use in self._uses.get(value, ()))
        )

    def _use(
        self, values: Sequence[Sharded], position: int, indices: Indices, node: Node | None
    ) -> None:
        self._uses[values[position]].append(_Use(values, position, indices, node))

    def _put(self, things: Iterable[Step | Sharded], indices: Indices) -> None:
        for thing in things:
            thing.at = thing.at.narrowed(self._flow.axis, indices, self._flow.mesh)

    def _settle(self, program: Program, members: Indices) -> None:
        """From the last step to the first, so that all users of a result are known."""
        for step in reversed(program.steps):
            indices = (
                self._members(step)
                if step.regions
                else self._home(step) or self._wanted(step.outputs)
            )
            indices = indices or self._by_default(step, members)
            self._put([step], indices)
            self._served[step.node] |= indices
            if step.regions:
                self._settle_regions(step, indices)
            else:
                self._put(step.outputs, indices)
            if not isinstance(step, (Loop, Broadcast)) and not self._units.fetches_directly(step):
                for at in range(len(step.inputs)):
                    self._use(step.inputs, at, indices, step.node)

    def _settle_regions(self, step: Step, members: Indices) -> None:
        for slot in self._flow.slots[step]:
            self._put(slot.defined, self._home(slot))
            for values in slot.sources:
                self._use(values, slot.position, self._home(slot), step.node)
        if not isinstance(step, Branch):
            self._use(step.regions[0].results, 0, members, step.node)
        for region in step.regions:
            self._settle(region, members)

    def _members(self, step: Step) -> Indices:
        parts = (
            part for inner in step.walk() for part in (inner, *self._flow.slots.get(inner, ()))
        )
        return frozenset().union(*map(self._home, parts), *map(self._senders, step.walk()))

    def _senders(self, step: Step) -> Indices:
        """Those that a fetch takes from. They must follow the loop or the branch around it, though they do no more."""
        if isinstance(step, Fetch) and step.inputs[0] in self._flow.differing:
            return self._all
        return (
            self._home(self._units.maker(step.inputs[0]))
            if self._units.fetches_directly(step)
            else frozenset()
        )

    def _by_default(self, step: Step, members: Indices) -> Indices:
        """A check runs with its op. What only the caller or a size needs is made beside its operands."""
        if self._is_shared:
            return (members & self._served[step.node]) or members
        roots = (root for value in step.inputs for root in self._units.roots(value))
        near = (
            self._served[step.node].union(*(self._home(self._units.maker(root)) for root in roots))
            & members
        )
        return near if near and step.fails else frozenset([max(near, default=min(members))])

    def _sends(self, values: Iterable[Sharded]) -> Iterator[Send]:
        """Each tensor is sent once, as soon as it is made, straight to all that lack it."""
        axis, mesh = self._flow.axis, self._flow.mesh
        for value in values:
            if away := [
                use
                for use in self._uses.get(value, ())
                if not use.indices <= {*value.at.along(axis, mesh)}
            ]:
                assert value.dtype != DType.resource, f"{value.name} cannot be sent"
                place = value.at.narrowed(
                    axis, frozenset().union(*(use.indices for use in away)), mesh
                )
                copy, node = (
                    replace(value, at=place, anchored=set()),
                    value.producer or away[-1].node,
                )
                for use in away:
                    cast(list[Sharded], use.values)[use.position] = copy
                yield Send(
                    node or Node(value.name, "Output", []), [value], [copy], (axis,), at=place
                )
