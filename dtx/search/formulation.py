"""Turning a model into a Problem. An op that only passes its operand's layout on shares that operand's decision."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from dtx.ir import dims, passes
from dtx.ir.dtypes import HANDLES, DType
from dtx.ir.graph import Graph, Node, Value
from dtx.planning.costs import INDEXING
from dtx.planning.loops import trip_count
from dtx.planning.propagation import Tie
from dtx.planning.reductions import REDUCTIONS
from dtx.rules.factors import Assignment
from dtx.search.candidates import Candidates, Places
from dtx.search.liveness import Liveness
from dtx.search.pricing import Pricer, local_bytes, op_kind, operand_tilings, tensor_kind
from dtx.search.problem import Choices, Decision, Problem, Table, Term
from dtx.search.scope import Part, Scope
from dtx.sharding.layout import Layout
from dtx.sharding.tiling import Tiling, axes_of
from dtx.sharding.traffic import Meter

SMALL_MODEL = 24  # ops in a signature; up to here every op has a decision of its own
_SMALL_TABLE = 2**16  # elements; what is made of constants and no larger is computed whole

Option = tuple[Assignment, Tiling | None]  # and the pending reduction that passes through the op


@dataclass(frozen=True)
class Held:
    """A tensor's tiling under each option of a decision."""

    decision: Decision
    tilings: Sequence[Tiling]

    @property
    def may_be_pending(self) -> bool:
        return any(tiling.pending for tiling in self.tilings)

    def at(self, choices: Choices) -> Tiling:
        return self.tilings[choices[self.decision]]


class Formulation:
    def __init__(self, scope: Scope, candidates: Candidates, pricer: Pricer, with_memory: bool) -> None:
        self.scope, self._candidates, self._pricer, self._mesh = scope, candidates, pricer, scope.mesh
        self.is_small = all(sum(t.node.op != "Const" for t in part.ties) <= SMALL_MODEL for part in scope.parts)
        self.problem = Problem()
        self.held: dict[Value, Held] = {}
        self.wanted: dict[Value, list[Held]] = defaultdict(list)  # by the ops that use it
        self.boundary: dict[Value, tuple[Decision, list[Layout]]] = {}  # inputs, outputs and weights that are free
        self.constants: set[Value] = set()  # and the small tensors that are made of them
        self._options: dict[Node, tuple[Decision, list[Option]]] = {}
        self._ranks: dict[Decision, int] = {}
        self._fixed = self._decide("", "fixed", 1)
        self.same: dict[Value, Value] = {}  # other names of one tensor
        self._add_boundary()
        for part in scope.parts:
            self._add_signature(part, with_memory)

    def places(self, choices: Choices) -> dict[Node | Value, Places]:
        """What each axis splits in each op and each tensor."""
        found: dict[Node | Value, Places] = {}
        for node, (decision, options) in self._options.items():
            found[node] = {a: label for label, cuts in options[choices[decision]][0].items() for a in axes_of(cuts)}
        for value, held in self.held.items():
            found[value] = {axis: dim for dim, cuts in enumerate(held.at(choices).dims) for axis in axes_of(cuts)}
        return found

    def _decide(self, name: str, kind: Hashable, count: int) -> Decision:
        self.problem.decisions.append(decision := Decision(name, (kind, count), count))
        self._ranks[decision] = len(self._ranks)
        return decision

    def _hold(self, value: Value, tilings: Sequence[Tiling]) -> Held:
        """A new decision on how to hold a tensor."""
        tilings = list(dict.fromkeys(tilings))
        kind = (tensor_kind(value, self._meter), *(self._pricer.number(each, self._meter) for each in tilings))
        return Held(self._decide(value.name, kind, len(tilings)), tilings)

    def _pinned(self, value: Value) -> Held:
        return Held(self._fixed, [Tiling.of(self.scope.pins[value].layout, value.dims, self._mesh)])

    def _add_boundary(self) -> None:
        """A spec has one entry for each key, so inputs or outputs of one name share a decision."""
        parts = self.scope.parts
        groups: dict[tuple[str, str], list[tuple[Value, Meter]]] = defaultdict(list)
        for weight in self.scope.analysis.model.weights:
            groups["weight", weight.name].append((weight.handle, parts[0].meter))
        for part in parts:
            for role, values in (("input", part.function.inputs), ("output", part.outputs)):
                for key, value in values.items():
                    groups[role, key].append((value, part.meter))
        for (role, key), members in groups.items():
            first, meter = members[0]
            if first in self.scope.pins:
                self.held |= {value: self._pinned(value) for value, _ in members}
            else:
                layouts = self._candidates.layouts([value for value, _ in members], meter)
                decision = self._decide(key, (role, tensor_kind(first, meter), *layouts), len(layouts))
                for value, _ in members:
                    tilings = [
                        Tiling.of(layout.for_shape(dims.static(value.dims)), value.dims, self._mesh)
                        for layout in layouts
                    ]
                    self.held[value], self.boundary[value] = Held(decision, tilings), (decision, layouts)
            if role != "output":
                terms = self.problem.weights if role == "weight" else self.problem.inputs
                terms.append(self._size(first, self.held[first], meter))

    def _size(self, value: Value, held: Held, meter: Meter) -> Term:
        return Term((held.decision,), local_bytes(value, held.tilings, meter))

    def _add_signature(self, part: Part, with_memory: bool) -> None:
        graph = part.function.graph
        self._meter, self._uses, self._written = part.meter, graph.uses(), passes.written_resources(graph)
        self._turns: dict[Node | Value, int] = {}
        self._count_turns(graph, 1)
        # TensorFlow copies such a variable for every read of the whole.
        self._indexed = {node.inputs[0] for node in graph.walk() if node.op.startswith(INDEXING)}
        self._reads: dict[Value, Value] = {}
        self._demands: dict[Value, list[Held]] = defaultdict(list)
        self._live = Liveness() if with_memory else None
        for value in graph.args:
            self._keep(value)
        for tie in part.ties:
            if self._live:
                self._live.advance()
            self._add_link(tie) if tie.is_link else self._add_op(tie)
        for value, demands in self._demands.items():
            self._serve(value, demands)
        if self._live:
            self._live.advance()
            for value in (*graph.args, *graph.results):
                self._live.use(self.same.get(value, value))
            self.problem.moments += self._live.peaks()

    def _count_turns(self, graph: Graph, turns: int) -> None:
        self._turns |= dict.fromkeys(graph.args, turns)
        for node in graph.nodes:
            self._turns |= dict.fromkeys((node, *node.outputs), turns)
            trips = trip_count(node) if node.op == "While" else None
            for region in node.regions:
                self._count_turns(region, turns * (1 if trips is None else max(self._meter.size(trips), 1)))
            if node.op == "While":
                for others in (node.regions[0].args, node.outputs):
                    self.same.update(zip(others, node.regions[1].args, strict=True))

    def _held(self, value: Value) -> Held:
        value = self.same.get(value, value)
        return self.held.get(value) or Held(self._fixed, [Tiling.whole(value.rank)])

    def _add_link(self, tie: Tie) -> None:
        source, target = tie.node.inputs[0], tie.node.outputs[0]
        if target in self.same:
            return
        if target not in self.held:
            is_pinned = target in self.scope.pins
            tilings = self._candidates.tilings(target, self._meter)
            self.held[target] = self._pinned(target) if is_pinned else self._hold(target, tilings)
            self._keep(target)
        held = self.held[target]
        self._demand(source, held if tie.factors else Held(self._fixed, [Tiling.whole(source.rank)]))

    def _add_op(self, tie: Tie) -> None:
        node, factors = tie.node, tie.factors
        if (
            node.op == "ReadVariableOp"
            and node.inputs[0] not in self._written
            and node.outputs[0] not in self.scope.pins
        ):
            first = self._reads.setdefault(node.inputs[0], node.outputs[0])
            if first is not node.outputs[0]:  # A variable that does not change is read, and gathered, once.
                self.same[node.outputs[0]] = first
                return
            self._turns[first] = 1
        decision, options = self._options[node] = self._choose(tie)
        seconds = self._pricer.ops(tie, [assignment for assignment, _ in options])
        self._cost((decision,), seconds * self._turns[node])
        needs = [self._operands(tie, option) for option in options]
        for at, value in enumerate(node.inputs):
            if tilings := [each for need in needs if (each := need[at]) is not None]:
                self._demand(value, Held(decision, tilings))
        is_view = factors is not None and (factors.signature.view or factors.signature.copies)
        is_view = is_view and node.inputs[0] not in self._indexed
        if self._live and factors and not is_view and factors.signature.flops is None and len(node.outputs) == 1:
            result = node.outputs[0]
            self._live.may_overwrite(v for v in node.inputs if (v.shape, v.dtype) == (result.shape, result.dtype))
        for at, value in enumerate(node.outputs):
            self.held[value] = Held(decision, [self._result(tie, at, option) for option in options])
            self._keep(value, node.inputs[0] if is_view else None)
            self._finish(value)

    def _choose(self, tie: Tie) -> tuple[Decision, list[Option]]:
        node, factors = tie.node, tie.factors
        if all(value in self.constants for value in node.inputs) and all(map(self._is_small, node.outputs)):
            self.constants.update(node.outputs)
            return self._fixed, [({}, None)]
        if factors is None:
            return self._fixed, [({}, None)]
        if (at := self._lead(tie)) is not None:
            held = self._held(node.inputs[at])
            wishes = {tiling: factors.read(factors.operands[at] or [], tiling, self._mesh) for tiling in held.tilings}
            followed = {tiling: factors.merge([wish], self._mesh)[0] for tiling, wish in wishes.items()}
            return held.decision, [
                (followed[t], t if self._passes(tie, t, followed[t]) else None) for t in held.tilings
            ]
        assignments = self._candidates.assignments(tie)
        options: list[Option] = [(assignment, None) for assignment in assignments]
        if linear := self._linear_operands(tie):
            for tiling in dict.fromkeys(self._held(node.inputs[linear[0]]).tilings):
                wish = factors.merge([factors.read(factors.operands[linear[0]] or [], tiling, self._mesh)], self._mesh)
                options += [(wish[0], tiling)] if self._passes(tie, tiling, wish[0]) else []
        shape = tuple(self._pricer.number(self._result(tie, 0, each), self._meter) for each in options if node.outputs)
        return self._decide(node.name, (op_kind(tie), shape), len(options)), options

    def _is_small(self, value: Value) -> bool:
        return value.is_known or self._meter.size(dims.product(value.dims)) <= _SMALL_TABLE

    def _lead(self, tie: Tie) -> int | None:
        """The operand whose layout the op takes over: of those that have all its labels, the one decided last."""
        node, factors = tie.node, tie.factors
        assert factors is not None
        if node.op == "ReadVariableOp":
            return 0
        linear = self._linear_operands(tie)
        if self.is_small or factors.signature.flops is not None or len(linear) > 1:
            return None
        labels, leads = {*self._candidates.labels(tie)}, []
        for at, (value, uses) in enumerate(zip(node.inputs, factors.operands, strict=True)):
            held = self._held(value)
            covers = uses and labels <= {label for use in uses for label in use.labels}
            is_outside = value.dtype not in HANDLES and self._turns.get(value) != self._turns[node]  # of this loop
            if covers and not is_outside and held.decision.count > 1 and (linear or not held.may_be_pending):
                leads.append((value.dtype in HANDLES, self._ranks[held.decision], at))
        return max(leads)[2] if leads else None

    def _linear_operands(self, tie: Tie) -> list[int]:
        """The operands whose pending reductions may wait until after the op, if all of them have one."""
        node, factors = tie.node, tie.factors
        if factors is None or not node.outputs or not (factors.signature.linear or factors.signature.copies):
            return []
        linear = [at for at, entries in enumerate(factors.signature.operands) if isinstance(entries, Sequence)]
        operands = [node.inputs[at] for at in linear]
        before, after = (sum(self._meter.size(dims.product(v.dims)) for v in each) for each in (operands, node.outputs))
        return linear if after <= before and all(self._held(value).may_be_pending for value in operands) else []

    def _passes(self, tie: Tie, tiling: Tiling, assignment: Assignment) -> bool:
        if not tiling.pending or tie.factors is None or not (linear := self._linear_operands(tie)):
            return False
        signature = tie.factors.signature
        is_linear = signature.copies or tiling.reducer in signature.linear
        fits = operand_tilings(tie, assignment)[linear[0]] == tiling.settled
        return is_linear and fits and assignment.keys().isdisjoint(signature.special)

    def _operands(self, tie: Tie, option: Option) -> list[Tiling | None]:
        tilings, passing = operand_tilings(tie, option[0]), option[1]
        for at in self._linear_operands(tie) if passing else ():
            if passing and (tiling := tilings[at]):
                tilings[at] = Tiling(tiling.dims, passing.pending, passing.reducer)
        return tilings

    def _result(self, tie: Tie, at: int, option: Option) -> Tiling:
        (assignment, passing), rank = option, tie.node.outputs[at].rank
        tiling = tie.factors.result_tiling(at, rank, assignment, self._mesh) if tie.factors else Tiling.whole(rank)
        if passing:
            return Tiling(tiling.dims, self._mesh.ordered(tiling.pending + passing.pending), passing.reducer)
        return tiling

    def _finish(self, value: Value) -> None:
        """As in the planner, a result is relaid at once if it is pinned, or pending and used more than once."""
        natural = self.held[value]
        if value in self.scope.pins:
            finished = self._pinned(value)
        elif not natural.may_be_pending or self._uses[value] <= 1:
            return
        elif value.producer and value.producer.op in REDUCTIONS and not self.is_small:
            finished = Held(natural.decision, [tiling.settled for tiling in natural.tilings])
        else:
            settled = [tiling.settled for tiling in natural.tilings]
            finished = self._hold(value, [*self._candidates.tilings(value, self._meter), *settled])
        self._move(value, natural, [finished])
        self.held[value] = finished
        self.constants.discard(value)
        if self._live:
            self._live.add_scratch(self._copy(value, finished, natural))
        self._keep(value)

    def _keep(self, value: Value, viewed: Value | None = None) -> None:
        if self._live and value.dtype != DType.resource:
            if viewed is None:
                self._live.define(value, self._size(value, self.held[value], self._meter))
            else:
                self._live.alias(value, self.same.get(viewed, viewed))

    def _demand(self, value: Value, wanted: Held) -> None:
        value = self.same.get(value, value)
        self.wanted[value].append(wanted)
        if value not in self.constants:
            self._demands[value].append(wanted)
        if self._live and value.dtype != DType.resource:
            self._live.use(value)
            self._live.add_scratch(self._copy(value, self._held(value), wanted))

    def _copy(self, value: Value, source: Held, target: Held) -> Term:
        """The bytes of a second copy, where the two layouts differ."""
        rows, columns = ([self._pricer.number(t, self._meter) for t in each.tilings] for each in (source, target))
        table = np.not_equal.outer(rows, columns) * local_bytes(value, target.tilings, self._meter)
        return _term((source.decision, target.decision), table)

    def _serve(self, value: Value, demands: Sequence[Held]) -> None:
        """Ops that want one tensor in one layout share its relayout, so they are served from a common copy."""
        source = self._held(value)
        counts = Counter(each.decision for each in demands if each.decision is not source.decision)
        if len(counts) > 1 and value.dtype not in HANDLES and not any(each.may_be_pending for each in demands):
            others = [each for each in demands if each.decision in counts]
            tilings = [tiling.settled for each in (source, *others) for tiling in each.tilings]
            if any(tiling.axes or tiling.pending for tiling in source.tilings):
                common = self._hold(value, tilings)
                self._move(value, common, others)
                demands = [common, *(each for each in demands if each.decision not in counts)]
        self._move(value, source, demands)

    def _move(self, value: Value, source: Held, targets: Sequence[Held]) -> None:
        for at, target in enumerate(targets):
            if target.decision is source.decision:
                pairs = zip(source.tilings, target.tilings, strict=True)
                table = np.diag(
                    [0 if a == b else self._pricer.moves(value, [a], [b], self._meter)[0, 0] for a, b in pairs]
                )
            else:
                table = self._pricer.moves(value, source.tilings, target.tilings, self._meter)
            if value.dtype == DType.resource and source.decision is self._fixed and source.tilings[0].axes:
                whole = [not tiling.axes for tiling in target.tilings]  # The op runs on a copy of the variable.
                table[0, whole] = self._pricer.gathers(value, source.tilings[0], self._meter)
            for earlier in (each for each in targets[:at] if each.decision is target.decision):
                table[:, [a == b for a, b in zip(earlier.tilings, target.tilings, strict=True)]] = 0
            self._cost((source.decision, target.decision), table * self._turns.get(value, 1))

    def _cost(self, decisions: tuple[Decision, ...], table: Table) -> None:
        if table.any():
            self.problem.seconds.append(_term(decisions, table))


def _term(decisions: tuple[Decision, ...], table: Table) -> Term:
    is_one = len(decisions) == 2 and decisions[0] is decisions[1]
    return Term(decisions[:1], np.diagonal(table)) if is_one else Term(decisions, table)
