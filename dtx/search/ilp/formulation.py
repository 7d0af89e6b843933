"""Turning a model into a Problem. An op that only passes its operand's layout on shares that operand's decision."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from dtx.ir import HANDLES, DType, Node, Value, dims
from dtx.planning.layouts import Shardings
from dtx.planning.partition.partitioner import Partitioner
from dtx.planning.partition.policies import Usage, linear_operands, passes_as, passing_assignment
from dtx.planning.resolve.constraints import Constraint, Nest, runs_of
from dtx.planning.resolve.placements import Placements
from dtx.planning.resolve.resolved_spec import ResolvedFunction, ResolvedSpec
from dtx.rules import Trait, has
from dtx.rules.traits import original
from dtx.search.ilp.candidates import Candidates, Places
from dtx.search.ilp.moments import Moments
from dtx.search.ilp.pricing import Pricer, local_bytes, op_kind, tensor_kind
from dtx.search.ilp.problem import Budget, Choices, Decision, Problem, Table, Term
from dtx.sharding import CostModel, Layout, Sharding, axes_of
from dtx.spmd import Assignment

SMALL_MODEL = 24  # ops in a signature; up to here every op has a decision of its own
_SMALL_TABLE = 2**16  # elements; what is made of constants and no larger is computed whole

Option = tuple[Assignment, Sharding | None]  # and the pending reduction that passes through the op


@dataclass(frozen=True)
class Held:
    """A tensor's sharding under each option of a decision."""

    decision: Decision
    shardings: Sequence[Sharding]

    @property
    def may_be_pending(self) -> bool:
        return any(sharding.pending for sharding in self.shardings)

    def at(self, choices: Choices) -> Sharding:
        return self.shardings[choices[self.decision]]


class Formulation:
    def __init__(
        self, resolved: ResolvedSpec, candidates: Candidates, pricer: Pricer, budget: Budget
    ) -> None:
        self.resolved, self._candidates, self._pricer, self._mesh = (
            resolved,
            candidates,
            pricer,
            resolved.mesh,
        )
        self.is_small = all(
            sum(not t.node.is_constant for t in part.constraints) <= SMALL_MODEL
            for part in resolved.functions
        )
        self.problem, self._limits_weights = Problem(), budget.weights is not None
        self.held: dict[Value, Held] = {}
        self.wanted: dict[Value, list[Held]] = defaultdict(list)  # by the ops that use it
        self.boundary: dict[
            Value, tuple[Decision, list[Layout]]
        ] = {}  # inputs, outputs and weights that are free
        self.constants: set[Value] = set()  # and the small tensors that are made of them
        self._options: dict[Node, tuple[Decision, list[Option]]] = {}
        self._ranks: dict[Decision, int] = {}
        self._fixed = self._decide("", "fixed", 1)
        self.same: dict[Value, Value] = {}  # later reads of a variable, and the first
        self.slack = 0.0  # seconds that the ops without a decision of their own might save by being split further
        self.floor = 0.0  # seconds, if all work were spread evenly and nothing sent
        # The planner may let each device run the turns of its own rows, which then need not move.
        self._mapped = {
            node: rows
            for each in resolved.analysis.maps.values()
            for node, rows in each.sources.items()
        }
        self._add_boundary()
        self._free_weights = {
            each.handle for each in resolved.analysis.model.weights
        } & self.boundary.keys()
        for part in resolved.functions:
            self._add_signature(part, budget.memory is not None)

    def places(self, choices: Choices) -> dict[Node | Value, Places]:
        """What each axis splits in each op and each tensor."""
        found: dict[Node | Value, Places] = {}
        for node, (decision, options) in self._options.items():
            found[node] = {
                a: label
                for label, splits in options[choices[decision]][0].items()
                for a in axes_of(splits)
            }
        for value, held in self.held.items():
            found[value] = {
                axis: dim
                for dim, splits in enumerate(held.at(choices).dims)
                for axis in axes_of(splits)
            }
        return found

    def _decide(self, name: str, kind: Hashable, count: int) -> Decision:
        self.problem.decisions.append(decision := Decision(name, (kind, count), count))
        self._ranks[decision] = len(self._ranks)
        return decision

    def _hold(self, value: Value, shardings: Sequence[Sharding], copy: str = "") -> Held:
        """A new decision on how to hold a tensor, or a copy of it. Those of one name are solved as one."""
        shardings = list(dict.fromkeys(shardings))
        kind = (
            tensor_kind(value, self._cost_model),
            *(self._pricer.number(each, self._cost_model) for each in shardings),
        )
        return Held(self._decide(value.name + copy, kind, len(shardings)), shardings)

    def _pinned(self, value: Value) -> Held:
        return Held(
            self._fixed, [Sharding.of(self.resolved.pins[value].layout, value.dims, self._mesh)]
        )

    def _add_boundary(self) -> None:
        """A spec has one entry for each key, so inputs or outputs of one name share a decision."""
        parts = self.resolved.functions
        groups: dict[tuple[str, str], list[tuple[Value, CostModel]]] = defaultdict(list)
        for weight in self.resolved.analysis.model.weights:
            groups["weight", weight.name].append((weight.handle, parts[0].cost_model))
        for part in parts:
            for role, values in (("input", part.function.inputs), ("output", part.outputs)):
                for key, value in values.items():
                    groups[role, key].append((value, part.cost_model))
        for (role, key), members in groups.items():
            first, cost_model = members[0]
            if first in self.resolved.pins:
                self.held |= {value: self._pinned(value) for value, _ in members}
            else:
                layouts = self._candidates.layouts([value for value, _ in members], cost_model)
                decision = self._decide(
                    key, (role, tensor_kind(first, cost_model), *layouts), len(layouts)
                )
                for value, _ in members:
                    shardings = [
                        Sharding.of(
                            layout.for_shape(dims.static(value.dims)), value.dims, self._mesh
                        )
                        for layout in layouts
                    ]
                    self.held[value], self.boundary[value] = (
                        Held(decision, shardings),
                        (decision, layouts),
                    )
            if role != "output":
                terms = self.problem.weights if role == "weight" else self.problem.inputs
                terms.append(self._size(first, self.held[first], cost_model))

    def _size(self, value: Value, held: Held, cost_model: CostModel) -> Term:
        return Term((held.decision,), local_bytes(value, held.shardings, cost_model))

    def _add_signature(self, part: ResolvedFunction, with_memory: bool) -> None:
        self._cost_model, self._usage = (
            part.cost_model,
            Usage(part.function.graph, self.resolved.pins),
        )
        # The planner's own program for one layout shows what is computed at all, and for how long it is kept.
        self._unsplit = Partitioner(
            self.resolved.analysis, Shardings(), {}, Placements(), part.cost_model
        ).run(part.function, part.outputs, Shardings())
        self._computed = {step.node for step in self._unsplit.program.walk()}
        self._moments = Moments(self._unsplit) if with_memory else None
        self._nests: dict[Value, Nest] = defaultdict(tuple)  # where each tensor is made
        self._reads: dict[Value, Value] = {}
        self._fetches: dict[tuple[Value, int, float], Node] = {}
        self._deciding: set[Node] = set()
        self._demands: dict[Value, list[tuple[Held, Nest]]] = defaultdict(list)
        for constraint in (constraint for constraint in part.constraints if not constraint.resumes):
            if self._moments:
                self._moments.reach(
                    None
                    if constraint.is_link and constraint.node.outputs[0] in part.outputs.values()
                    else constraint.node
                )
            self._add_link(constraint) if constraint.is_link else self._add_op(constraint)
        for value, demands in self._demands.items():
            self._serve(value, self._held(value), demands)
        if self._moments:
            self.problem.moments += self._moments.fullest(
                lambda v: self._size(v, self._held(v), part.cost_model)
            )

    def _held(self, value: Value) -> Held:
        value = self.same.get(value, value)
        return self.held.get(value) or Held(self._fixed, [Sharding.replicated(value.rank)])

    def _add_link(self, constraint: Constraint) -> None:
        (source,), (target,) = constraint.node.inputs, constraint.node.outputs
        self._nests[target] = constraint.target_nest or ()
        if constraint.carries:
            self.held[target] = self._held(source)
            return self._finish(target)
        if target not in self.held:
            is_pinned = target in self.resolved.pins
            shardings = self._candidates.shardings(target, self._cost_model)
            self.held[target] = self._pinned(target) if is_pinned else self._hold(target, shardings)
        wanted = (
            self.held[target]
            if constraint.factors
            else Held(self._fixed, [Sharding.replicated(source.rank)])
        )
        self._demand(source, wanted, constraint.nest)

    def _add_op(self, constraint: Constraint) -> None:
        node, factors = constraint.node, constraint.factors
        if self._usage.is_read_once(node) and node.outputs[0] not in self.resolved.pins:
            if (
                first := self._reads.setdefault(node.inputs[0], node.outputs[0])
            ) is not node.outputs[0]:
                self.same[node.outputs[0]] = first
                return
        else:
            self._nests |= dict.fromkeys(node.outputs, constraint.nest)
        decision, options = self._options[node] = self._choose(constraint)
        if node in self._computed:
            self._price(constraint, decision, options)
        needs = [self._operands(constraint, option) for option in options]
        for at, value in enumerate(
            node.inputs if node in self._computed or (factors and factors.rule.copies) else ()
        ):
            shardings = [each for need in needs if (each := need[at]) is not None]
            if shardings and self._mapped.get(node) is not value:
                self._demand(value, Held(decision, shardings), constraint.nest)
        results = [self._results(constraint, option) for option in options]
        for value, shardings in zip(
            node.outputs, map(list, zip(*results, strict=True)), strict=True
        ):
            self.held[value] = Held(decision, shardings)
            self._finish(value)

    def _price(self, constraint: Constraint, decision: Decision, options: Sequence[Option]) -> None:
        node, runs = constraint.node, runs_of(constraint.nest)
        needed = tuple(self._unsplit.held[value] in self._unsplit.needed for value in node.outputs)
        whole, *prices = self._pricer.ops(
            constraint, [{}, *(assignment for assignment, _ in options)], needed
        )
        self._cost((decision,), np.array([price.seconds for price in prices]), runs)
        self.floor += whole.seconds * runs / self._mesh.devices
        is_mapped = any(region.owner in self.resolved.analysis.maps for region in constraint.nest)
        if is_mapped or (constraint.factors and node not in self._deciding):
            self.slack += whole.seconds * runs * (1 - 1 / self._mesh.devices)
        for at in dict.fromkeys(fetch.operand for price in prices for fetch in price.fetches):
            value = self.same.get(node.inputs[at], node.inputs[at])
            source = self._held(value)
            table = np.zeros((len(source.shardings), len(prices)))
            for column, fetch in (
                (n, each) for n, price in enumerate(prices) for each in price.fetches
            ):
                # Ops share a fetch that they both need, so only the first that may need one is charged for it.
                if (
                    fetch.operand == at
                    and self._fetches.setdefault((value, fetch.sharding, fetch.seconds), node)
                    is node
                ):
                    # Nothing need move for a tensor that is whole, but no input is to be fed whole to save a halo.
                    is_fed = fetch.is_halo and value in self.boundary
                    split = [
                        is_fed or not fetch.axes.isdisjoint((*t.axes, *t.pending))
                        for t in source.shardings
                    ]
                    table[split, column] += fetch.seconds
            self._cost((source.decision, decision), table, runs)

    def _choose(self, constraint: Constraint) -> tuple[Decision, list[Option]]:
        node, factors = constraint.node, constraint.factors
        if all(value in self.constants for value in node.inputs) and all(
            map(self._is_small, node.outputs)
        ):
            self.constants.update(node.outputs)
            return self._fixed, [({}, None)]
        if factors is None:
            return self._fixed, [({}, None)]
        linear = self._linear_operands(constraint)

        def passing(sharding: Sharding) -> list[Option]:
            found = (
                passing_assignment(node, factors, {linear[0]: sharding}, self._mesh)
                if linear
                else None
            )
            return [] if found is None else [(found, sharding)]

        if (at := self._lead(constraint, linear)) is not None:
            held = self._held(node.inputs[at])
            wishes = {
                sharding: factors.read(factors.operands[at] or [], sharding, self._mesh)
                for sharding in held.shardings
            }
            followed = {
                t: passing(t) or [(factors.merge([wish], self._mesh)[0], None)]
                for t, wish in wishes.items()
            }
            return held.decision, [followed[sharding][0] for sharding in held.shardings]
        options: list[Option] = [
            (assignment, None) for assignment in self._candidates.assignments(constraint)
        ]
        for sharding in (
            dict.fromkeys(self._held(node.inputs[linear[0]]).shardings) if linear else ()
        ):
            options += passing(sharding)
        shape = tuple(
            self._pricer.number(t, self._cost_model)
            for each in options
            for t in self._results(constraint, each)[:1]
        )
        self._deciding.add(node)
        return self._decide(node.name, (op_kind(constraint), shape), len(options)), options

    def _is_small(self, value: Value) -> bool:
        return value.is_known or self._cost_model.size(dims.product(value.dims)) <= _SMALL_TABLE

    def _lead(self, constraint: Constraint, linear: list[int]) -> int | None:
        """The operand whose layout the op takes over: of those that have all its labels, the one decided last."""
        node, factors = constraint.node, constraint.factors
        assert factors is not None
        if has(node, Trait.READS_VARIABLE):
            return 0
        if self.is_small or factors.rule.flops is not None or len(linear) > 1:
            return None
        labels, leads = {*self._candidates.labels(constraint)}, []
        for at, (value, uses) in enumerate(zip(node.inputs, factors.operands, strict=True)):
            held = self._held(value)
            covers = uses and labels <= {label for use in uses for label in use.labels}
            is_outside = (
                value.dtype not in HANDLES
                and self._hoisted(value, constraint.nest) != constraint.nest
            )
            if (
                covers
                and not is_outside
                and held.decision.count > 1
                and (linear or not held.may_be_pending)
            ):
                leads.append((value.dtype in HANDLES, self._ranks[held.decision], at))
        return max(leads)[2] if leads else None

    def _linear_operands(self, constraint: Constraint) -> list[int]:
        """Those whose pending reductions may wait until after the op, if all of them may have one."""
        linear = (
            linear_operands(constraint.node, constraint.factors, self._cost_model)
            if constraint.factors
            else []
        )
        return (
            linear
            if all(self._held(constraint.node.inputs[at]).may_be_pending for at in linear)
            else []
        )

    def _operands(self, constraint: Constraint, option: Option) -> list[Sharding | None]:
        shardings, passing = list(constraint.operand_shardings(option[0])), option[1]
        linear = self._linear_operands(constraint) if passing else []
        for at in linear:
            if passing and (sharding := shardings[at]):
                # A lookup's result and a sum may pass together, though their reducers differ.
                held = (
                    [passing]
                    if at == linear[0]
                    else self._held(constraint.node.inputs[at]).shardings
                )
                alike = (
                    each
                    for each in held
                    if passes_as(constraint.factors, each) == passes_as(constraint.factors, passing)
                )
                shardings[at] = Sharding(
                    sharding.dims, passing.pending, next(alike, passing).reducer
                )
        return shardings

    def _results(self, constraint: Constraint, option: Option) -> list[Sharding]:
        if constraint.factors is None:
            return [Sharding.replicated(value.rank) for value in constraint.node.outputs]
        return constraint.factors.result_shardings(
            constraint.node, option[0], self._mesh, option[1]
        )

    def _finish(self, value: Value) -> None:
        natural = self.held[value]
        if not self._usage.is_relaid_at_once(value, natural.may_be_pending):
            return
        settled = [sharding.reduced for sharding in natural.shardings]
        if value in self.resolved.pins:
            finished = self._pinned(value)
        elif has(value.producer, Trait.REDUCES) and not self.is_small:
            finished = Held(natural.decision, settled)
        else:
            finished = self._hold(
                value, [*self._candidates.shardings(value, self._cost_model), *settled]
            )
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
        left = (
            nest[len(self._hoisted(value, nest)) :] if original(value) in self._free_weights else ()
        )
        source = self._held(value)
        if left and self._limits_weights:
            moves = self._pricer.moves(value, source.shardings, wanted.shardings, self._cost_model)
            self._cost((source.decision, wanted.decision), np.where(moves > 0, np.inf, 0.0), 1)
        if self._moments and value.dtype != DType.resource:
            self._moments.add_scratch(
                self._copy(value, source, wanted), left[0].owner if left else None
            )

    def _copy(self, value: Value, source: Held, target: Held) -> Term:
        """The bytes of a second copy, where the two layouts differ."""
        rows, columns = (
            [self._pricer.number(t, self._cost_model) for t in each.shardings]
            for each in (source, target)
        )
        table = np.not_equal.outer(rows, columns) * local_bytes(
            value, target.shardings, self._cost_model
        )
        return _term((source.decision, target.decision), table)

    def _serve(self, value: Value, source: Held, demands: Sequence[tuple[Held, Nest]]) -> None:
        """Ops that want a tensor in one layout share its relayout, so those of a region use a common copy."""

        def follows(wanted: Held) -> bool:
            return wanted == source or wanted.decision is source.decision is not self._fixed

        others = [(each, nest) for each, nest in demands if not follows(each)]
        may_share = value.dtype not in HANDLES and not any(
            each.may_be_pending for each, _ in demands
        )
        is_split = any(not sharding.is_replicated for sharding in source.shardings)
        if may_share and is_split and len({each.decision for each, _ in others}) > 1:
            shardings = [
                sharding.reduced
                for each in (source, *(each for each, _ in others))
                for sharding in each.shardings
            ]
            nests = zip(*(nest for _, nest in others), strict=False)
            around = tuple(
                regions[0] for regions in itertools.takewhile(lambda each: len({*each}) == 1, nests)
            )
            common = self._hold(
                value, shardings, f" for {others[0][0].decision.name} at depth {len(around)}"
            )
            for inner in dict.fromkeys(nest[: len(around) + 1] for _, nest in others):
                group = [each for each in others if each[1][: len(around) + 1] == inner]
                (self._move if inner == around else self._serve)(value, common, group)
            demands = [(common, around), *(each for each in demands if follows(each[0]))]
        self._move(value, source, demands)

    def _move(self, value: Value, source: Held, targets: Sequence[tuple[Held, Nest]]) -> None:
        for at, (target, nest) in enumerate(targets):
            if target.decision is source.decision:
                pairs = zip(source.shardings, target.shardings, strict=True)
                table = np.diag(
                    [
                        0 if a == b else self._pricer.moves(value, [a], [b], self._cost_model)[0, 0]
                        for a, b in pairs
                    ]
                )
            else:
                table = self._pricer.moves(
                    value, source.shardings, target.shardings, self._cost_model
                )
            if (
                value.dtype == DType.resource
                and source.decision is self._fixed
                and source.shardings[0].axes
            ):
                whole = [
                    not sharding.axes for sharding in target.shardings
                ]  # The op runs on a copy of the variable.
                table[0, whole] = self._pricer.gathers(value, source.shardings[0], self._cost_model)
            for earlier, made in targets[:at]:
                if earlier.decision is target.decision and made == nest[: len(made)]:
                    table[
                        :,
                        [a == b for a, b in zip(earlier.shardings, target.shardings, strict=True)],
                    ] = 0
            self._cost((source.decision, target.decision), table, runs_of(nest))

    def _cost(self, decisions: tuple[Decision, ...], table: Table, runs: float) -> None:
        table = np.multiply(
            table, runs, out=table.astype(float), where=np.isfinite(table)
        )  # Even 0 runs need a way.
        if table.any():
            self.problem.seconds.append(_term(decisions, table))


def _term(decisions: tuple[Decision, ...], table: Table) -> Term:
    is_one = len(decisions) == 2 and decisions[0] is decisions[1]
    return Term(decisions[:1], np.diagonal(table)) if is_one else Term(decisions, table)
