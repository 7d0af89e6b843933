"""Infers every tensor's sharding from the pinned ones.

A worklist carries splits across each constraint, forward and backward, until nothing changes.
Splits are only ever added, so that ends. `relaxation.py` then removes those that do not pay.
"""

import enum
import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from dtx.ir import DType, Node, Value, dims
from dtx.planning.partition.cheap_ops import CheapOps
from dtx.planning.partition.expander import Expander, Site, without_axes
from dtx.planning.partition.policies import must_stay_unsplit
from dtx.planning.partition.recomputation import Recomputer
from dtx.planning.propagate.relaxation import fits_a_layout, relax
from dtx.planning.resolve.constraints import Constraint
from dtx.planning.resolve.pins import Pinned
from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.planning.shardings import Reason, Shardings
from dtx.rules.factors import Factors
from dtx.sharding import Sharding, Splits, axes_of, contiguous_splits, with_split
from dtx.spmd import Assignment, ProgramBuilder, Sharded, with_sharding


class _Priority(enum.IntEnum):
    """The order in which constraints are visited."""

    PASSES_THROUGH = 0
    COMPUTES = 1
    CONFLICTED = 2  # last, when the most is known about the tensors around the conflict


class _Worklist:
    """The constraints that are still to be visited, by priority and then in program order."""

    def __init__(self, constraints: Sequence[Constraint]) -> None:
        self._constraints = constraints
        self._positions = {constraint: position for position, constraint in enumerate(constraints)}
        self._heap: list[tuple[_Priority, int]] = []
        self._entries: set[tuple[_Priority, int]] = set()

    def __bool__(self) -> bool:
        return bool(self._heap)

    def push(self, constraint: Constraint, priority: _Priority) -> None:
        entry = (priority, self._positions[constraint])
        if entry not in self._entries:
            self._entries.add(entry)
            heapq.heappush(self._heap, entry)

    def pop(self) -> tuple[Constraint, _Priority]:
        entry = heapq.heappop(self._heap)
        self._entries.remove(entry)
        priority, position = entry
        return self._constraints[position], priority


def propagate(
    resolved: ResolvedSpec, pins: Mapping[Value, Pinned], forward_first: bool
) -> Shardings:
    """With `forward_first`, no split flows backward until all that can have flowed forward."""
    propagation = _Propagation(resolved, pins)
    if forward_first:
        propagation.run_to_fixed_point(backward=False)
    propagation.run_to_fixed_point(backward=True)
    relax(
        propagation.shardings,
        propagation.tensors,
        fixed=(*pins, *resolved.analysis.model.written, *propagation.outputs),
        inputs_and_weights=propagation.inputs_and_weights,
        mesh=resolved.mesh,
    )
    return propagation.shardings


class _Propagation:
    def __init__(self, resolved: ResolvedSpec, pins: Mapping[Value, Pinned]) -> None:
        model = resolved.analysis.model
        self._constraints = resolved.constraints
        self._placements = resolved.placements
        self._mesh = resolved.mesh
        self._factors = resolved.analysis.factors
        self._cheap_ops = {
            cost_model: CheapOps(self._factors, cost_model, pins, self._placements.values)
            for cost_model in {constraint.cost_model for constraint in self._constraints}
        }
        self.outputs = {
            value for function in resolved.functions for value in function.outputs.values()
        }
        self.inputs_and_weights = {
            value for function in model.all_functions for value in function.graph.args
        }
        self.inputs_and_weights |= {weight.handle for weight in model.weights}
        self.tensors = {constraint: constraint.tensors() for constraint in self._constraints}
        self._constraints_on: dict[Value, list[Constraint]] = defaultdict(list)
        for constraint, tensors in self.tensors.items():
            for value, _ in tensors:
                self._constraints_on[value].append(constraint)
        self._frozen = {*pins, *_resources_needed_replicated(self._constraints)}
        self._frozen |= {table.handle for table in model.tables}  # Only a pin splits one.
        self.shardings = Shardings(
            {value: Sharding.of(pin.layout, value.dims, self._mesh) for value, pin in pins.items()}
        )

    def run_to_fixed_point(self, backward: bool) -> None:
        worklist = _Worklist(self._constraints)
        split = [value for value, sharding in self.shardings.by_value.items() if sharding.axes]
        self._push_constraints_on(split, worklist)
        while worklist:
            constraint, priority = worklist.pop()
            changed = self._visit(constraint, backward, may_decide=priority is _Priority.CONFLICTED)
            if changed is None:
                worklist.push(constraint, _Priority.CONFLICTED)
            else:
                self._push_constraints_on(changed, worklist)

    def _push_constraints_on(self, values: Iterable[Value], worklist: _Worklist) -> None:
        for value in values:
            for constraint in self._constraints_on[value]:
                if constraint.passes_through:
                    worklist.push(constraint, _Priority.PASSES_THROUGH)
                else:
                    worklist.push(constraint, _Priority.COMPUTES)

    def _visit(
        self, constraint: Constraint, backward: bool, may_decide: bool
    ) -> list[Value] | None:
        """Offers each tensor of a constraint the splits of the others.

        Returns the tensors that gained a split, or None if there is a conflict that must wait.
        """
        node = constraint.node
        factors = constraint.factors
        assert factors is not None
        tensors = self.tensors[constraint]
        is_hint = constraint.is_hint
        # What each tensor's sharding implies for the op's labels.
        proposals = [
            factors.to_assignment(dim_factors, self.shardings.of(value), self._mesh)
            for value, dim_factors in tensors
        ]
        assignment, has_conflict = factors.merge(proposals, self._mesh)
        if has_conflict and not is_hint:
            self.shardings.had_conflicts = True
            if not may_decide:
                return None
            assignment = self._resolve_conflict(constraint, factors) or assignment
        assignment = without_axes(assignment, self._placements.nodes.get(node, ()))
        if not assignment:
            return []

        may_change_operands = backward and not is_hint
        changed = []
        for value, dim_factors in tensors:
            is_result = value in node.outputs
            if value in self._frozen or value.is_known or not (is_result or may_change_operands):
                continue
            offered = factors.to_sharding(dim_factors, value.rank, assignment, self._mesh)
            before = self.shardings.of(value)
            after = self._add_splits(value, before, offered)
            if after != before:
                gained = tuple(axis for axis in after.axes if axis not in before.axes)
                source = self._source_of_split(constraint, proposals, value, gained)
                self.shardings.by_value[value] = after
                reason = Reason(gained, node, source, forward=is_result)
                self.shardings.reasons.setdefault(value, []).append(reason)
                changed.append(value)
        return changed

    def _source_of_split(
        self,
        constraint: Constraint,
        proposals: Sequence[Assignment],
        value: Value,
        gained_axes: Sequence[str],
    ) -> Value:
        """The first other tensor that proposed the split which `value` gained; else `value`."""
        for (other, _), proposal in zip(self.tensors[constraint], proposals, strict=True):
            if other is value:
                continue
            if any(gained_axes[0] in axes_of(splits) for splits in proposal.values()):
                return other
        return value

    def _resolve_conflict(self, constraint: Constraint, factors: Factors) -> Assignment | None:
        """Partitions the op in each possible way, and returns the one that moves the fewest bytes.

        Returns None if the op cannot work on its variables as they are split.
        """
        node = constraint.node
        builder = ProgramBuilder(constraint.cost_model)
        expander = Expander(builder)
        # An operand that cheap ops have widened is priced as it will move: from before those ops.
        cheap_ops = self._cheap_ops[constraint.cost_model]
        recomputer = Recomputer(builder, expander, cheap_ops)
        computed: dict[Value, Sharded] = {}
        for op in dict.fromkeys(op for value in node.inputs for op in cheap_ops.widening(value)):
            builder.node = op
            results = recomputer.expand(self._site(op, self._factors[op], computed))
            computed.update(zip(op.outputs, results, strict=True))

        builder.node = node
        site = self._site(node, factors, computed)
        site.results_may_gain_splits = True
        return expander.choose(site) if expander.fits_variables(site) else None

    def _site(self, node: Node, factors: Factors, computed: Mapping[Value, Sharded]) -> Site:
        """An op with its tensors' shardings so far. `computed` has the partitioned operands."""
        operands = {}
        for position, value in enumerate(node.inputs):
            sharding = self.shardings.of(value)
            is_computed = value in computed and computed[value].sharding == sharding
            operands[position] = computed[value] if is_computed else with_sharding(value, sharding)
        return Site(
            node,
            factors,
            operands,
            result_shardings=[self.shardings.of(value) for value in node.outputs],
            forbidden_axes=self._placements.nodes.get(node, ()),
        )

    def _add_splits(self, value: Value, sharding: Sharding, offered: Sharding) -> Sharding:
        """A tensor's sharding, with those of the offered splits that are compatible with it."""
        for dim, (size, splits) in enumerate(zip(value.dims, offered.dims, strict=True)):
            if not splits or must_stay_unsplit(value, size):
                continue
            if value in self.outputs and not fits_a_layout(splits, size, self._mesh):
                splits = contiguous_splits(splits, size, self._mesh)
            sharding = self._add_splits_to_dim(value, sharding, dim, size, splits)
        return sharding

    def _add_splits_to_dim(
        self, value: Value, sharding: Sharding, dim: int, size: dims.Dim, splits: Splits
    ) -> Sharding:
        """Adds splits from major to minor, and stops at the first that does not fit."""
        placed_axes = self._placements.values.get(value, ())
        needs_layout = value in self.inputs_and_weights or value in self.outputs
        for split in splits:
            if split in sharding.dims[dim]:
                continue
            if any(axis in placed_axes or axis in sharding.axes for axis in split.axes):
                break
            extended = with_split(sharding.dims[dim], split, size)
            if extended is None or (needs_layout and not fits_a_layout(extended, size, self._mesh)):
                break
            sharding = sharding.with_dim(dim, extended)
        return sharding


def _resources_needed_replicated(constraints: Iterable[Constraint]) -> set[Value]:
    """The handles that cannot be split, since some op has no labels for their dimensions."""
    handles = set()
    for constraint in constraints:
        factors = constraint.factors
        for position, value in enumerate(constraint.node.inputs):
            if value.dtype == DType.resource and not (factors and factors.operands[position]):
                handles.add(value)
    return handles
