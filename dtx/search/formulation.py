"""Turning a model into a Problem. An op that only passes its operand's layout on shares that operand's decision."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from dtx.ir import HANDLES, DType, Node, Value, dims
from dtx.planning.homes import Homes
from dtx.planning.partition import Partitioner
from dtx.planning.policies import Usage, linear_operands, passes_as, passing_assignment
from dtx.planning.propagation import Layouts
from dtx.planning.setting import Part, Setting
from dtx.planning.ties import Nest, Tie, runs_of
from dtx.rules import Trait, has
from dtx.rules.traits import original
from dtx.search.candidates import Candidates, Places
from dtx.search.moments import Moments
from dtx.search.pricing import Pricer, local_bytes, op_kind, tensor_kind
from dtx.search.problem import Budget, Choices, Decision, Problem, Table, Term
from dtx.sharding import Layout, Meter, Tiling, axes_of
from dtx.spmd import Assignment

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
    def __init__(self, setting: Setting, candidates: Candidates, pricer: Pricer, budget: Budget) -> None:
        self.setting, self._candidates, self._pricer, self._mesh = setting, candidates, pricer, setting.mesh
        self.is_small = all(sum(not t.node.is_constant for t in part.ties) <= SMALL_MODEL for part in setting.parts)
        self.problem, self._limits_weights = Problem(), budget.weights is not None
        self.held: dict[Value, Held] = {}
        self.wanted: dict[Value, list[Held]] = defaultdict(list)  # by the ops that use it
        self.boundary: dict[Value, tuple[Decision, list[Layout]]] = {}  # inputs, outputs and weights that are free
        self.constants: set[Value] = set()  # and the small tensors that are made of them
        self._options: dict[Node, tuple[Decision, list[Option]]] = {}
        self._ranks: dict[Decision, int] = {}
        self._fixed = self._decide("", "fixed", 1)
        self.same: dict[Value, Value] = {}  # later reads of a variable, and the first
        self.slack = 0.0  # seconds that the ops without a decision of their own might save by being split further
        self.floor = 0.0  # seconds, if all work were spread evenly and nothing sent
        # The planner may let each device run the turns of its own rows, which then need not move.
        self._mapped = {node: rows for each in setting.analysis.maps.values() for node, rows in each.sources.items()}
        self._add_boundary()
        self._free_weights = {each.handle for each in setting.analysis.model.weights} & self.boundary.keys()
        for part in setting.parts:
            self._add_signature(part, budget.memory is not None)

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

    def _hold(self, value: Value, tilings: Sequence[Tiling], copy: str = "") -> Held:
        """A new decision on how to hold a tensor, or a copy of it. Those of one name are solved as one."""
        tilings = list(dict.fromkeys(tilings))
        kind = (tensor_kind(value, self._meter), *(self._pricer.number(each, self._meter) for each in tilings))
        return Held(self._decide(value.name + copy, kind, len(tilings)), tilings)

    def _pinned(self, value: Value) -> Held:
        return Held(self._fixed, [Tiling.of(self.setting.pins[value].layout, value.dims, self._mesh)])

    def _add_boundary(self) -> None:
        """A spec has one entry for each key, so inputs or outputs of one name share a decision."""
        parts = self.setting.parts
        groups: dict[tuple[str, str], list[tuple[Value, Meter]]] = defaultdict(list)
        for weight in self.setting.analysis.model.weights:
            groups["weight", weight.name].append((weight.handle, parts[0].meter))
        for part in parts:
            for role, values in (("input", part.function.inputs), ("output", part.outputs)):
                for key, value in values.items():
                    groups[role, key].append((value, part.meter))
        for (role, key), members in groups.items():
            first, meter = members[0]
            if first in self.setting.pins:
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
        self._meter, self._usage = part.meter, Usage(part.function.graph, self.setting.pins)
        # The planner's own program for one layout shows what is computed at all, and for how long it is kept.
        self._unsplit = Partitioner(self.setting.analysis, Layouts(), {}, Homes(), part.meter).run(
            part.function, part.outputs, Layouts()
        )
        self._computed = {step.node for step in self._unsplit.program.walk()}
        self._moments = Moments(self._unsplit) if with_memory else None
        self._nests: dict[Value, Nest] = defaultdict(tuple)  # where each tensor is made
        self._reads: dict[Value, Value] = {}
        self._fetches: dict[tuple[Value, int, float], Node] = {}
        self._deciding: set[Node] = set()
        self._demands: dict[Value, list[tuple[Held, Nest]]] = defaultdict(list)
        for tie in (tie for tie in part.ties if not tie.resumes):
            if self._moments:
                self._moments.reach(None if tie.is_link and tie.node.outputs[0] in part.outputs.values() else tie.node)
            self._add_link(tie) if tie.is_link else self._add_op(tie)
        for value, demands in self._demands.items():
            self._serve(value, self._held(value), demands)
        if self._moments:
            self.problem.moments += self._moments.fullest(lambda v: self._size(v, self._held(v), part.meter))

    def _held(self, value: Value) -> Held:
        value = self.same.get(value, value)
        return self.held.get(value) or Held(self._fixed, [Tiling.whole(value.rank)])

    def _add_link(self, tie: Tie) -> None:
        (source,), (target,) = tie.node.inputs, tie.node.outputs
        self._nests[target] = tie.target_nest or ()
        if tie.carries:
            self.held[target] = self._held(source)
            return self._finish(target)
        if target not in self.held:
            is_pinned = target in self.setting.pins
            tilings = self._candidates.tilings(target, self._meter)
            self.held[target] = self._pinned(target) if is_pinned else self._hold(target, tilings)
        wanted = self.held[target] if tie.factors else Held(self._fixed, [Tiling.whole(source.rank)])
        self._demand(source, wanted, tie.nest)

    def _add_op(self, tie: Tie) -> None:
        node, factors = tie.node, tie.factors
        if self._usage.is_read_once(node) and node.outputs[0] not in self.setting.pins:
            if (first := self._reads.setdefault(node.inputs[0], node.outputs[0])) is not node.outputs[0]:
                self.same[node.outputs[0]] = first
                return
        else:
            self._nests |= dict.fromkeys(node.outputs, tie.nest)
        decision, options = self._options[node] = self._choose(tie)
        if node in self._computed:
            self._price(tie, decision, options)
        needs = [self._operands(tie, option) for option in options]
        for at, value in enumerate(node.inputs if node in self._computed or (factors and factors.rule.copies) else ()):
            tilings = [each for need in needs if (each := need[at]) is not None]
            if tilings and self._mapped.get(node) is not value:
                self._demand(value, Held(decision, tilings), tie.nest)
        results = [self._results(tie, option) for option in options]
        for value, tilings in zip(node.outputs, map(list, zip(*results, strict=True)), strict=True):
            self.held[value] = Held(decision, tilings)
            self._finish(value)

    def _price(self, tie: Tie, decision: Decision, options: Sequence[Option]) -> None:
        node, runs = tie.node, runs_of(tie.nest)
        needed = tuple(self._unsplit.held[value] in self._unsplit.needed for value in node.outputs)
        whole, *prices = self._pricer.ops(tie, [{}, *(assignment for assignment, _ in options)], needed)
        self._cost((decision,), np.array([price.seconds for price in prices]), runs)
        self.floor += whole.seconds * runs / self._mesh.devices
        is_mapped = any(region.owner in self.setting.analysis.maps for region in tie.nest)
        if is_mapped or (tie.factors and node not in self._deciding):
            self.slack += whole.seconds * runs * (1 - 1 / self._mesh.devices)
        for at in dict.fromkeys(fetch.operand for price in prices for fetch in price.fetches):
            value = self.same.get(node.inputs[at], node.inputs[at])
            source = self._held(value)
            table = np.zeros((len(source.tilings), len(prices)))
            for column, fetch in ((n, each) for n, price in enumerate(prices) for each in price.fetches):
                # Ops share a fetch that they both need, so only the first that may need one is charged for it.
                if fetch.operand == at and self._fetches.setdefault((value, fetch.tiling, fetch.seconds), node) is node:
                    # Nothing need move for a tensor that is whole, but no input is to be fed whole to save a halo.
                    is_fed = fetch.is_halo and value in self.boundary
                    split = [is_fed or not fetch.axes.isdisjoint((*t.axes, *t.pending)) for t in source.tilings]
                    table[split, column] += fetch.seconds
            self._cost((source.decision, decision), table, runs)

    def _choose(self, tie: Tie) -> tuple[Decision, list[Option]]:
        node, factors = tie.node, tie.factors
        if all(value in self.constants for value in node.inputs) and all(map(self._is_small, node.outputs)):
            self.constants.update(node.outputs)
            return self._fixed, [({}, None)]
        if factors is None:
            return self._fixed, [({}, None)]
        linear = self._linear_operands(tie)

        def passing(tiling: Tiling) -> list[Option]:
            found = passing_assignment(node, factors, {linear[0]: tiling}, self._mesh) if linear else None
            return [] if found is None else [(found, tiling)]

        if (at := self._lead(tie, linear)) is not None:
            held = self._held(node.inputs[at])
            wishes = {tiling: factors.read(factors.operands[at] or [], tiling, self._mesh) for tiling in held.tilings}
            followed = {t: passing(t) or [(factors.merge([wish], self._mesh)[0], None)] for t, wish in wishes.items()}
            return held.decision, [followed[tiling][0] for tiling in held.tilings]
        options: list[Option] = [(assignment, None) for assignment in self._candidates.assignments(tie)]
        for tiling in dict.fromkeys(self._held(node.inputs[linear[0]]).tilings) if linear else ():
            options += passing(tiling)
        shape = tuple(self._pricer.number(t, self._meter) for each in options for t in self._results(tie, each)[:1])
        self._deciding.add(node)
        return self._decide(node.name, (op_kind(tie), shape), len(options)), options

    def _is_small(self, value: Value) -> bool:
        return value.is_known or self._meter.size(dims.product(value.dims)) <= _SMALL_TABLE

    def _lead(self, tie: Tie, linear: list[int]) -> int | None:
        """The operand whose layout the op takes over: of those that have all its labels, the one decided last."""
        node, factors = tie.node, tie.factors
        assert factors is not None
        if has(node, Trait.READS_VARIABLE):
            return 0
        if self.is_small or factors.rule.flops is not None or len(linear) > 1:
            return None
        labels, leads = {*self._candidates.labels(tie)}, []
        for at, (value, uses) in enumerate(zip(node.inputs, factors.operands, strict=True)):
            held = self._held(value)
            covers = uses and labels <= {label for use in uses for label in use.labels}
            is_outside = value.dtype not in HANDLES and self._hoisted(value, tie.nest) != tie.nest
            if covers and not is_outside and held.decision.count > 1 and (linear or not held.may_be_pending):
                leads.append((value.dtype in HANDLES, self._ranks[held.decision], at))
        return max(leads)[2] if leads else None

    def _linear_operands(self, tie: Tie) -> list[int]:
        """Those whose pending reductions may wait until after the op, if all of them may have one."""
        linear = linear_operands(tie.node, tie.factors, self._meter) if tie.factors else []
        return linear if all(self._held(tie.node.inputs[at]).may_be_pending for at in linear) else []

    def _operands(self, tie: Tie, option: Option) -> list[Tiling | None]:
        tilings, passing = list(tie.operand_tilings(option[0])), option[1]
        linear = self._linear_operands(tie) if passing else []
        for at in linear:
            if passing and (tiling := tilings[at]):
                # A lookup's result and a sum may pass together, though their reducers differ.
                held = [passing] if at == linear[0] else self._held(tie.node.inputs[at]).tilings
                alike = (each for each in held if passes_as(tie.factors, each) == passes_as(tie.factors, passing))
                tilings[at] = Tiling(tiling.dims, passing.pending, next(alike, passing).reducer)
        return tilings

    def _results(self, tie: Tie, option: Option) -> list[Tiling]:
        if tie.factors is None:
            return [Tiling.whole(value.rank) for value in tie.node.outputs]
        return tie.factors.result_tilings(tie.node, option[0], self._mesh, option[1])

    def _finish(self, value: Value) -> None:
        natural = self.held[value]
        if not self._usage.is_relaid_at_once(value, natural.may_be_pending):
            return
        settled = [tiling.settled for tiling in natural.tilings]
        if value in self.setting.pins:
            finished = self._pinned(value)
        elif has(value.producer, Trait.REDUCES) and not self.is_small:
            finished = Held(natural.decision, settled)
        else:
            finished = self._hold(value, [*self._candidates.tilings(value, self._meter), *settled])
        self._move(value, natural, [(finished, self._nests[value])])
        self.held[value] = finished
        self.constants.discard(value)
        if self._moments:
            self._moments.add_scratch(self._copy(value, finished, natural))

    def _hoisted(self, value: Value, nest: Nest) -> Nest:
        """Where a relayout for a user in `nest` is made: before the loops that do not change the tensor."""
        while len(nest) > len(self._nests[self.same.get(value, value)]) and nest[-1].repeats:
            nest = nest[:-1]
        return nest

    def _demand(self, value: Value, wanted: Held, nest: Nest) -> None:
        value = self.same.get(value, value)
        self.wanted[value].append(wanted)
        if value not in self.constants:
            self._demands[value].append((wanted, self._hoisted(value, nest)))
        # A weight that is gathered for a loop stays so for all its turns.
        left = nest[len(self._hoisted(value, nest)) :] if original(value) in self._free_weights else ()
        source = self._held(value)
        if left and self._limits_weights:
            moves = self._pricer.moves(value, source.tilings, wanted.tilings, self._meter)
            self._cost((source.decision, wanted.decision), np.where(moves > 0, np.inf, 0.0), 1)
        if self._moments and value.dtype != DType.resource:
            self._moments.add_scratch(self._copy(value, source, wanted), left[0].owner if left else None)

    def _copy(self, value: Value, source: Held, target: Held) -> Term:
        """The bytes of a second copy, where the two layouts differ."""
        rows, columns = ([self._pricer.number(t, self._meter) for t in each.tilings] for each in (source, target))
        table = np.not_equal.outer(rows, columns) * local_bytes(value, target.tilings, self._meter)
        return _term((source.decision, target.decision), table)

    def _serve(self, value: Value, source: Held, demands: Sequence[tuple[Held, Nest]]) -> None:
        """Ops that want a tensor in one layout share its relayout, so those of a region use a common copy."""

        def follows(wanted: Held) -> bool:
            return wanted == source or wanted.decision is source.decision is not self._fixed

        others = [(each, nest) for each, nest in demands if not follows(each)]
        may_share = value.dtype not in HANDLES and not any(each.may_be_pending for each, _ in demands)
        is_split = any(not tiling.is_whole for tiling in source.tilings)
        if may_share and is_split and len({each.decision for each, _ in others}) > 1:
            tilings = [tiling.settled for each in (source, *(each for each, _ in others)) for tiling in each.tilings]
            nests = zip(*(nest for _, nest in others), strict=False)
            around = tuple(regions[0] for regions in itertools.takewhile(lambda each: len({*each}) == 1, nests))
            common = self._hold(value, tilings, f" for {others[0][0].decision.name} at depth {len(around)}")
            for inner in dict.fromkeys(nest[: len(around) + 1] for _, nest in others):
                group = [each for each in others if each[1][: len(around) + 1] == inner]
                (self._move if inner == around else self._serve)(value, common, group)
            demands = [(common, around), *(each for each in demands if follows(each[0]))]
        self._move(value, source, demands)

    def _move(self, value: Value, source: Held, targets: Sequence[tuple[Held, Nest]]) -> None:
        for at, (target, nest) in enumerate(targets):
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
            for earlier, made in targets[:at]:
                if earlier.decision is target.decision and made == nest[: len(made)]:
                    table[:, [a == b for a, b in zip(earlier.tilings, target.tilings, strict=True)]] = 0
            self._cost((source.decision, target.decision), table, runs_of(nest))

    def _cost(self, decisions: tuple[Decision, ...], table: Table, runs: float) -> None:
        table = np.multiply(table, runs, out=table.astype(float), where=np.isfinite(table))  # Even 0 runs need a way.
        if table.any():
            self.problem.seconds.append(_term(decisions, table))


def _term(decisions: tuple[Decision, ...], table: Table) -> Term:
    is_one = len(decisions) == 2 and decisions[0] is decisions[1]
    return Term(decisions[:1], np.diagonal(table)) if is_one else Term(decisions, table)
