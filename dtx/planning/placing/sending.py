"""Writes a placement into the Programs: sets each step's and tensor's `place`, and adds Sends."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, cast

from dtx.ir import DType, Node
from dtx.planning.placing.colocation import ColocationGroups
from dtx.planning.placing.dataflow import Placeable
from dtx.spmd import Branch, Broadcast, Fetch, Loop, Program, Send, Sharded, Step

Indices: TypeAlias = frozenset[int]  # along the axis


class _Demand(NamedTuple):
    """One use of a tensor, which is redirected to a copy if the tensor has to be sent."""

    values: Sequence[Sharded]  # the list of operands or results that holds the tensor
    position: int  # in that list
    indices: Indices  # where the tensor is needed
    node: Node | None  # the op that needs it; None for the function's caller


class Sender:
    """Applies the index of each colocation group to the Programs, along one axis.

    A group without an index runs at every index. If `default_everywhere`, so does all else that has
    no reason to be anywhere in particular.
    """

    def __init__(
        self,
        groups: ColocationGroups,
        group_indices: Mapping[Placeable, int],
        default_everywhere: bool,
    ) -> None:
        self._groups = groups
        self._flow = groups.flow
        self._group_indices = group_indices
        self._default_everywhere = default_everywhere
        self._all_indices = frozenset(range(self._flow.mesh[self._flow.axis]))
        self._demands: dict[Sharded, list[_Demand]] = defaultdict(list)
        # For each op of the model, where its steps that have been placed so far run.
        self._node_indices: dict[Node, Indices] = defaultdict(frozenset)

    def run(self, outputs_needed_everywhere: Collection[Sharded]) -> None:
        flow = self._flow
        for step in flow.steps:
            step.inputs = list(step.inputs)  # a list of its own, in which uses can be redirected
        for program in flow.programs:
            for position, value in enumerate(program.results):
                if value in outputs_needed_everywhere:
                    self._demand(program.results, position, self._all_indices, None)
            self._place_steps(program, self._all_indices)
            for value in program.args:
                self._restrict([value], self._indices_of_source(self._demanded([value])))
        self._place_weights()
        regions = [region for step in flow.steps for region in step.regions]
        for program in (*flow.programs, *regions):
            self._insert_sends(program)

    def _place_weights(self) -> None:
        """A weight without an index of its own is kept wherever any function needs it."""
        demanded: dict[Placeable, Indices] = defaultdict(frozenset)
        for held, weight in self._flow.weights.items():
            demanded[weight] |= self._demanded([held])
        for held, weight in self._flow.weights.items():
            indices = self._assigned(weight) or self._indices_of_source(demanded[weight])
            self._restrict([held], indices)

    def _place_steps(self, program: Program, available: Indices) -> None:
        """Places the steps of a Program or a region, which runs at the `available` indices.

        It goes backward, so that all demands for a step's results are known when it is placed.
        """
        for step in reversed(program.steps):
            indices = self._indices_of_step(step, available)
            self._restrict([step], indices)
            self._node_indices[step.node] |= indices
            if step.regions:
                self._place_regions(step, indices)
            else:
                self._restrict(step.outputs, indices)
            # A loop's operands are demanded by its variables. The other two move data themselves.
            if not isinstance(step, (Loop, Broadcast)) and not self._groups.fetches_directly(step):
                for position in range(len(step.inputs)):
                    self._demand(step.inputs, position, indices, step.node)

    def _place_regions(self, step: Step, indices: Indices) -> None:
        for result in self._flow.region_results[step]:
            result_indices = self._assigned(result)
            self._restrict(result.defined, result_indices)
            for values in result.source_lists:
                self._demand(values, result.position, result_indices, step.node)
        if not isinstance(step, Branch):
            # Every index that takes part in a loop needs its predicate.
            condition = step.regions[0]
            self._demand(condition.results, 0, indices, step.node)
        for region in step.regions:
            self._place_steps(region, indices)

    def _indices_of_step(self, step: Step, available: Indices) -> Indices:
        if step.regions:
            indices = self._participants(step)
        else:
            indices = self._assigned(step) or self._demanded(step.outputs)
        return indices or self._default_indices(step, available)

    def _assigned(self, member: Placeable | None) -> Indices:
        """The indices of a member's group. There are none for a step that runs on demand."""
        if member is None or member not in self._groups.group_of:
            return frozenset()
        group = self._groups.group_of[member]
        if group in self._group_indices:
            return frozenset([self._group_indices[group]])
        return self._all_indices

    def _participants(self, step: Step) -> Indices:
        """The indices that have to run a loop or a branch, because something inside needs them."""
        indices: set[int] = set()
        for inner in step.walk():
            indices |= self._assigned(inner)
            indices |= self._fetched_from(inner)
            for result in self._flow.region_results.get(inner, ()):
                indices |= self._assigned(result)
        return frozenset(indices)

    def _fetched_from(self, step: Step) -> Indices:
        """The indices that a Fetch takes data from. They follow the control flow around it."""
        if isinstance(step, Fetch) and step.inputs[0] in self._flow.varying:
            return self._all_indices
        if self._groups.fetches_directly(step):
            return self._assigned(self._groups.producer(step.inputs[0]))
        return frozenset()

    def _default_indices(self, step: Step, available: Indices) -> Indices:
        """Where a step runs that has no group, and whose results no other step needs.

        A check runs wherever its op does. A step whose results only the caller or a dynamic size
        needs runs at one index, beside its operands.
        """
        with_its_op = self._node_indices[step.node]
        if self._default_everywhere:
            return (with_its_op & available) or available
        nearby = with_its_op
        for value in step.inputs:
            for root in self._groups.roots(value):
                nearby |= self._assigned(self._groups.producer(root))
        nearby &= available
        if not nearby:
            return frozenset([min(available)])
        return nearby if step.may_fail else frozenset([max(nearby)])

    def _indices_of_source(self, demanded: Indices) -> Indices:
        """Where an input or a copied weight is kept, given where it is needed."""
        if self._default_everywhere:
            return self._all_indices
        return demanded or frozenset([0])

    def _demand(
        self, values: Sequence[Sharded], position: int, indices: Indices, node: Node | None
    ) -> None:
        self._demands[values[position]].append(_Demand(values, position, indices, node))

    def _demanded(self, values: Iterable[Sharded]) -> Indices:
        """The indices that need any of these tensors."""
        indices: set[int] = set()
        for value in values:
            for demand in self._demands.get(value, ()):
                indices |= demand.indices
        return frozenset(indices)

    def _restrict(self, items: Iterable[Step | Sharded], indices: Indices) -> None:
        for item in items:
            item.place = item.place.narrowed(self._flow.axis, indices, self._flow.mesh)

    def _insert_sends(self, program: Program) -> None:
        """Each tensor is sent once, right after it is computed, straight to all that lack it."""
        steps = self._sends(program.args)
        for step in program.steps:
            steps.append(step)
            steps += self._sends(step.outputs)
        program.steps = steps

    def _sends(self, values: Iterable[Sharded]) -> list[Step]:
        """A Send for each tensor that is needed elsewhere. The users there get its copy."""
        axis = self._flow.axis
        mesh = self._flow.mesh
        sends: list[Step] = []
        for value in values:
            holders = set(value.place.along(axis, mesh))
            unmet = [d for d in self._demands.get(value, ()) if not d.indices <= holders]
            if not unmet:
                continue
            assert value.dtype != DType.resource, f"{value.name} cannot be sent"
            receivers = {index for demand in unmet for index in demand.indices}
            place = value.place.narrowed(axis, receivers, mesh)
            copy = replace(value, place=place, anchored=set())
            for demand in unmet:
                cast(list[Sharded], demand.values)[demand.position] = copy
            node = value.producer or unmet[-1].node or Node(value.name, "Output", [])
            sends.append(Send(node, [value], [copy], (axis,), place=place))
        return sends
