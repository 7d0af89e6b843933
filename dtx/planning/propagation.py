"""Inferring every tensor's layout from those that are pinned."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dtx.ir import DType, Node, Value, dims
from dtx.planning.expander import Expander, Site, without
from dtx.planning.pins import Pinned
from dtx.planning.setting import Setting
from dtx.planning.ties import Tie
from dtx.rules import Trait, has
from dtx.rules.factors import Factors
from dtx.sharding import MAX_RUNS, Axes, Cuts, Tiling, axes_of, contiguous, with_cut
from dtx.sharding.tiling import split_of
from dtx.spmd import Assignment, Builder, held_as

_PASSING, _COMPUTING, _CONFLICTED = range(3)


@dataclass(frozen=True)
class Reason:
    """A tensor is split over `axes` because `source` is, and `node` ties the two."""

    axes: Axes
    node: Node
    source: Value
    forward: bool


@dataclass
class Layouts:
    tilings: dict[Value, Tiling] = field(default_factory=dict)
    reasons: dict[Value, list[Reason]] = field(default_factory=dict)
    had_conflicts: bool = False

    def of(self, value: Value) -> Tiling:
        return self.tilings.get(value) or Tiling.whole(value.rank)


class Propagation:
    """Spreads cuts across ties until nothing changes. Cuts are only ever added, so it ends."""

    def __init__(self, setting: Setting, pins: Mapping[Value, Pinned]) -> None:
        analysis, ties = setting.analysis, setting.ties
        self._ties, self._pins, self._homes, self._mesh = ties, pins, setting.homes, setting.mesh
        self._outputs = {value for part in setting.parts for value in part.outputs.values()}
        functions = analysis.model.all_functions
        self._fed = {value for function in functions for value in function.graph.args}
        self._fed |= {weight.handle for weight in analysis.model.weights}
        self._written = analysis.model.written
        self._tensors = {tie: tie.tensors() for tie in ties}
        self._touching: dict[Value, list[Tie]] = defaultdict(list)
        for tie, tensors in self._tensors.items():
            for value, _ in tensors:
                self._touching[value].append(tie)
        self._kept_whole = {
            value
            for tie in ties
            for at, value in enumerate(tie.node.inputs)
            if value.dtype == DType.resource and not (tie.factors and tie.factors.operands[at])
        }
        self._layouts = Layouts()

    def run(self, forward_first: bool) -> Layouts:
        """With `forward_first`, nothing flows backward until all that can has flowed forward."""
        self._layouts = Layouts({v: Tiling.of(pin.layout, v.dims, self._mesh) for v, pin in self._pins.items()})
        if forward_first:
            self._settle(backward=False)
        self._settle(backward=True)
        self._relax()
        return self._layouts

    def _settle(self, backward: bool) -> None:
        """Ops that only pass a layout through go first. Conflicts go last, when the most is known around them."""
        places = {tie: at for at, tie in enumerate(self._ties)}
        queue: list[tuple[int, int]] = []
        queued: set[tuple[int, int]] = set()

        def enqueue(tie: Tie, turn: int) -> None:
            if (entry := (turn, places[tie])) not in queued:
                queued.add(entry)
                heapq.heappush(queue, entry)

        changed: Sequence[Value] | None = [value for value, tiling in self._layouts.tilings.items() if tiling.axes]
        while True:
            for tie in (tie for value in changed or () for tie in self._touching[value]):
                enqueue(tie, _PASSING if tie.passes_through else _COMPUTING)
            if not queue:
                return
            queued.remove(entry := heapq.heappop(queue))
            tie = self._ties[entry[1]]
            changed = self._spread(tie, backward, may_decide=entry[0] == _CONFLICTED)
            if changed is None:
                enqueue(tie, _CONFLICTED)

    def _spread(self, tie: Tie, backward: bool, may_decide: bool) -> list[Value] | None:
        """The tensors that gained cuts; None if there is a conflict that must wait."""
        factors, layouts, tensors = tie.factors, self._layouts, self._tensors[tie]
        assert factors is not None
        wishes = [factors.read(uses, layouts.of(value), self._mesh) for value, uses in tensors]
        assignment, conflict = factors.merge(wishes, self._mesh)
        if conflict and not tie.resumes:
            layouts.had_conflicts = True
            if not may_decide:
                return None
            assignment = self._settle_conflict(tie, factors) or assignment
        assignment = without(assignment, self._homes.nodes.get(tie.node, ()))
        changed = []
        for value, uses in tensors if assignment else ():
            is_result = value in tie.node.outputs
            if (
                value in self._pins
                or value in self._kept_whole
                or value.is_known
                or not (is_result or (backward and not tie.resumes))
            ):
                continue
            before = layouts.of(value)
            after = self._grown(value, before, factors.write(uses, value.rank, assignment, self._mesh))
            if after != before:
                gained = tuple(axis for axis in after.axes if axis not in before.axes)
                sources = (
                    other
                    for (other, _), wish in zip(tensors, wishes, strict=True)
                    if other is not value and any(gained[0] in axes_of(cuts) for cuts in wish.values())
                )
                layouts.tilings[value] = after
                layouts.reasons.setdefault(value, []).append(Reason(gained, tie.node, next(sources, value), is_result))
                changed.append(value)
        return changed

    def _settle_conflict(self, tie: Tie, factors: Factors) -> Assignment | None:
        builder = Builder(tie.meter)
        builder.node = tie.node
        operands = {at: held_as(value, self._layouts.of(value)) for at, value in enumerate(tie.node.inputs)}
        site = Site(tie.node, factors, operands, [self._layouts.of(v) for v in tie.node.outputs], open_results=True)
        site.barred, expander = self._homes.nodes.get(tie.node, ()), Expander(builder)
        return expander.choose(site) if expander.fits_variables(site) else None

    def _grown(self, value: Value, tiling: Tiling, offered: Tiling) -> Tiling:
        for dim, (size, cuts) in enumerate(zip(value.dims, offered.dims, strict=True)):
            own = (each for each in dims.symbols([size]) if each.anchor is value and each.kind == "size")
            if not cuts or any(not symbol.count for symbol in own):
                continue  # Devices learn such a size from their own copy of this tensor.
            if value in self._outputs and not self._can_be_written(cuts, size):
                cuts = contiguous(cuts, size, self._mesh)
            for cut in cuts:
                if cut in tiling.dims[dim]:
                    continue
                if not {*cut.axes}.isdisjoint(self._homes.values.get(value, ())):
                    break
                wider = with_cut(tiling.dims[dim], cut, size) if {*cut.axes}.isdisjoint(tiling.axes) else None
                is_boundary = value in self._fed or value in self._outputs
                if wider is None or (is_boundary and not self._can_be_written(wider, size)):
                    break
                tiling = tiling.with_dim(dim, wider)
        return tiling

    def _can_be_written(self, cuts: Cuts, size: dims.Dim) -> bool:
        split = split_of(cuts, size, self._mesh)
        return split is not None and split.groups <= MAX_RUNS

    def _relax(self) -> None:
        """Take back a cut that only flowed backward, unless every user of the tensor wants it.

        Such a tensor can be had whole for nothing, and slicing it is free, whereas gathering it is not.
        """
        layouts = self._layouts
        forced = {value: {*layouts.of(value).axes} for value in (*self._pins, *self._written, *self._outputs)}
        users: dict[Value, list[Tie]] = defaultdict(list)
        for tie in self._ties:
            incoming = {axis for value in tie.node.inputs if tie.factors for axis in forced.get(value, ())}
            for value in tie.node.outputs:
                axes = {*layouts.of(value).axes}
                forced.setdefault(value, axes if tie.is_link else axes & incoming)
            for value in tie.node.inputs:
                users[value].append(tie)
        for value in (*(value for tie in reversed(self._ties) for value in tie.node.outputs), *self._fed):
            tiling = layouts.of(value)
            if {*tiling.axes} <= (fixed := forced.get(value, set())):
                continue
            wanted = [self._wanted(tie, value, forced) for tie in users[value]]
            kept = [
                tuple(c for c in cuts if fixed & {*c.axes} or all(w is None or c in w.dims[dim] for w in wanted))
                for dim, cuts in enumerate(tiling.dims)
            ]
            if value in self._fed:
                kept = [
                    cuts if self._can_be_written(cuts, size) else ()
                    for cuts, size in zip(kept, value.dims, strict=True)
                ]
            layouts.tilings[value] = Tiling(tuple(kept))

    def _wanted(self, tie: Tie, value: Value, forced: Mapping[Value, set[str]]) -> Tiling | None:
        """The layout in which an op would take this operand if it could have any; None if it does not read it."""
        factors, node = tie.factors, tie.node
        if factors is None:
            return Tiling.whole(value.rank)
        if (own := factors.operands[node.inputs.index(value)]) is None or not (node.outputs or node.effect):
            return None
        others = [(v, uses) for v, uses in reversed(self._tensors[tie]) if v in node.outputs or forced.get(v)]
        assignment = factors.merge((factors.read(u, self._layouts.of(v), self._mesh) for v, u in others), self._mesh)[0]
        if value.dtype == DType.resource or has(value.producer, Trait.READS_VARIABLE):
            assignment = {label: cuts for label, cuts in assignment.items() if label not in factors.rule.special}
        return factors.write(own, value.rank, assignment, self._mesh)
