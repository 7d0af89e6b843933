"""Inferring every tensor's layout from those that are pinned."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

from dtx.ir import DType, Value, dims
from dtx.planning.layouts import Reason, Shardings
from dtx.planning.partition.expander import Expander, Site, without
from dtx.planning.resolve.constraints import Constraint
from dtx.planning.resolve.pins import Pinned
from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.rules import Trait, has
from dtx.rules.factors import Factors
from dtx.sharding import MAX_RUNS, Sharding, Splits, axes_of, contiguous, with_split
from dtx.sharding.tensor_sharding import dim_layout_of
from dtx.spmd import Assignment, Builder, held_as

_PASSING, _COMPUTING, _CONFLICTED = range(3)


class Propagation:
    """Spreads cuts across ties until nothing changes. Splits are only ever added, so it ends."""

    def __init__(self, resolved: ResolvedSpec, pins: Mapping[Value, Pinned]) -> None:
        analysis, constraints = resolved.analysis, resolved.constraints
        self._constraints, self._pins, self._placements, self._mesh = (
            constraints,
            pins,
            resolved.placements,
            resolved.mesh,
        )
        self._outputs = {value for part in resolved.functions for value in part.outputs.values()}
        functions = analysis.model.all_functions
        self._fed = {value for function in functions for value in function.graph.args}
        self._fed |= {weight.handle for weight in analysis.model.weights}
        self._written = analysis.model.written
        self._tensors = {constraint: constraint.tensors() for constraint in constraints}
        self._touching: dict[Value, list[Constraint]] = defaultdict(list)
        for constraint, tensors in self._tensors.items():
            for value, _ in tensors:
                self._touching[value].append(constraint)
        self._kept_whole = {
            value
            for constraint in constraints
            for at, value in enumerate(constraint.node.inputs)
            if value.dtype == DType.resource
            and not (constraint.factors and constraint.factors.operands[at])
        }
        self._layouts = Shardings()

    def run(self, forward_first: bool) -> Shardings:
        """With `forward_first`, nothing flows backward until all that can has flowed forward."""
        self._layouts = Shardings(
            {v: Sharding.of(pin.layout, v.dims, self._mesh) for v, pin in self._pins.items()}
        )
        if forward_first:
            self._settle(backward=False)
        self._settle(backward=True)
        self._relax()
        return self._layouts

    def _settle(self, backward: bool) -> None:
        """Ops that only pass a layout through go first. Conflicts go last, when the most is known around them."""
        places = {constraint: at for at, constraint in enumerate(self._constraints)}
        queue: list[tuple[int, int]] = []
        queued: set[tuple[int, int]] = set()

        def enqueue(constraint: Constraint, turn: int) -> None:
            if (entry := (turn, places[constraint])) not in queued:
                queued.add(entry)
                heapq.heappush(queue, entry)

        changed: Sequence[Value] | None = [
            value for value, sharding in self._layouts.shardings.items() if sharding.axes
        ]
        while True:
            for constraint in (
                constraint for value in changed or () for constraint in self._touching[value]
            ):
                enqueue(constraint, _PASSING if constraint.passes_through else _COMPUTING)
            if not queue:
                return
            queued.remove(entry := heapq.heappop(queue))
            constraint = self._constraints[entry[1]]
            changed = self._spread(constraint, backward, may_decide=entry[0] == _CONFLICTED)
            if changed is None:
                enqueue(constraint, _CONFLICTED)

    def _spread(
        self, constraint: Constraint, backward: bool, may_decide: bool
    ) -> list[Value] | None:
        """The tensors that gained cuts; None if there is a conflict that must wait."""
        factors, layouts, tensors = constraint.factors, self._layouts, self._tensors[constraint]
        assert factors is not None
        wishes = [factors.read(uses, layouts.of(value), self._mesh) for value, uses in tensors]
        assignment, conflict = factors.merge(wishes, self._mesh)
        if conflict and not constraint.resumes:
            layouts.had_conflicts = True
            if not may_decide:
                return None
            assignment = self._settle_conflict(constraint, factors) or assignment
        assignment = without(assignment, self._placements.nodes.get(constraint.node, ()))
        changed = []
        for value, uses in tensors if assignment else ():
            is_result = value in constraint.node.outputs
            if (
                value in self._pins
                or value in self._kept_whole
                or value.is_known
                or not (is_result or (backward and not constraint.resumes))
            ):
                continue
            before = layouts.of(value)
            after = self._grown(
                value, before, factors.write(uses, value.rank, assignment, self._mesh)
            )
            if after != before:
                gained = tuple(axis for axis in after.axes if axis not in before.axes)
                sources = (
                    other
                    for (other, _), wish in zip(tensors, wishes, strict=True)
                    if other is not value
                    and any(gained[0] in axes_of(splits) for splits in wish.values())
                )
                layouts.shardings[value] = after
                layouts.reasons.setdefault(value, []).append(
                    Reason(gained, constraint.node, next(sources, value), is_result)
                )
                changed.append(value)
        return changed

    def _settle_conflict(self, constraint: Constraint, factors: Factors) -> Assignment | None:
        builder = Builder(constraint.cost_model)
        builder.node = constraint.node
        operands = {
            at: held_as(value, self._layouts.of(value))
            for at, value in enumerate(constraint.node.inputs)
        }
        site = Site(
            constraint.node,
            factors,
            operands,
            [self._layouts.of(v) for v in constraint.node.outputs],
            open_results=True,
        )
        site.barred, expander = self._placements.nodes.get(constraint.node, ()), Expander(builder)
        return expander.choose(site) if expander.fits_variables(site) else None

    def _grown(self, value: Value, sharding: Sharding, offered: Sharding) -> Sharding:
        for dim, (size, splits) in enumerate(zip(value.dims, offered.dims, strict=True)):
            own = (
                each
                for each in dims.symbols([size])
                if each.anchor is value and each.kind == "size"
            )
            if not splits or any(not symbol.count for symbol in own):
                continue  # Devices learn such a size from their own copy of this tensor.
            if value in self._outputs and not self._can_be_written(splits, size):
                splits = contiguous(splits, size, self._mesh)
            for split in splits:
                if split in sharding.dims[dim]:
                    continue
                if not {*split.axes}.isdisjoint(self._placements.values.get(value, ())):
                    break
                wider = (
                    with_split(sharding.dims[dim], split, size)
                    if {*split.axes}.isdisjoint(sharding.axes)
                    else None
                )
                is_boundary = value in self._fed or value in self._outputs
                if wider is None or (is_boundary and not self._can_be_written(wider, size)):
                    break
                sharding = sharding.with_dim(dim, wider)
        return sharding

    def _can_be_written(self, splits: Splits, size: dims.Dim) -> bool:
        split = dim_layout_of(splits, size, self._mesh)
        return split is not None and split.groups <= MAX_RUNS

    def _relax(self) -> None:
        """Take back a cut that only flowed backward, unless every user of the tensor wants it.

        Such a tensor can be had whole for nothing, and slicing it is free, whereas gathering it is not.
        """
        layouts = self._layouts
        forced = {
            value: {*layouts.of(value).axes}
            for value in (*self._pins, *self._written, *self._outputs)
        }
        users: dict[Value, list[Constraint]] = defaultdict(list)
        for constraint in self._constraints:
            incoming = {
                axis
                for value in constraint.node.inputs
                if constraint.factors
                for axis in forced.get(value, ())
            }
            for value in constraint.node.outputs:
                axes = {*layouts.of(value).axes}
                forced.setdefault(value, axes if constraint.is_link else axes & incoming)
            for value in constraint.node.inputs:
                users[value].append(constraint)
        for value in (
            *(
                value
                for constraint in reversed(self._constraints)
                for value in constraint.node.outputs
            ),
            *self._fed,
        ):
            sharding = layouts.of(value)
            if {*sharding.axes} <= (fixed := forced.get(value, set())):
                continue
            wanted = [self._wanted(constraint, value, forced) for constraint in users[value]]
            kept = [
                tuple(
                    c
                    for c in splits
                    if fixed & {*c.axes} or all(w is None or c in w.dims[dim] for w in wanted)
                )
                for dim, splits in enumerate(sharding.dims)
            ]
            if value in self._fed:
                kept = [
                    splits if self._can_be_written(splits, size) else ()
                    for splits, size in zip(kept, value.dims, strict=True)
                ]
            layouts.shardings[value] = Sharding(tuple(kept))

    def _wanted(
        self, constraint: Constraint, value: Value, forced: Mapping[Value, set[str]]
    ) -> Sharding | None:
        """The layout in which an op would take this operand if it could have any; None if it does not read it."""
        factors, node = constraint.factors, constraint.node
        if factors is None:
            return Sharding.replicated(value.rank)
        if (own := factors.operands[node.inputs.index(value)]) is None or not (
            node.outputs or node.effect
        ):
            return None
        others = [
            (v, uses)
            for v, uses in reversed(self._tensors[constraint])
            if v in node.outputs or forced.get(v)
        ]
        assignment = factors.merge(
            (factors.read(u, self._layouts.of(v), self._mesh) for v, u in others), self._mesh
        )[0]
        if value.dtype == DType.resource or has(value.producer, Trait.READS_VARIABLE):
            assignment = {
                label: splits
                for label, splits in assignment.items()
                if label not in factors.rule.special
            }
        return factors.write(own, value.rank, assignment, self._mesh)
