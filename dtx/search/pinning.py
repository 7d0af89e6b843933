"""Turns the solver's choices into a few pins that lead the planner to the same shardings."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dtx.ir import HANDLES, Value
from dtx.planning.cost.timing import Timer
from dtx.planning.plan import Plan
from dtx.planning.resolve.pins import tensor_names
from dtx.rules import Trait, has
from dtx.search.attempts import Attempt, PinKey, Pins, Setting
from dtx.search.deadline import Deadline
from dtx.search.ilp.candidates import writable_layout
from dtx.search.ilp.formulation import Formulation
from dtx.search.ilp.highs import GAP
from dtx.search.ilp.problem import Budget
from dtx.search.ilp.solver import Solution
from dtx.sharding import Layout, Sharding
from dtx.spec.globs import stem

_ROUNDS = 6  # How often to add pins, for each of the two kinds of goal.
# The solver's sum of live tensors leaves out halos and other temporary buffers, so it may be only
# this share of the real peak.
_MEMORY_ACCURACY = 0.99
# How many ops may be planned, in all, while pruning. A count keeps timing out of the result.
_PRUNING_WORK = 30_000


def is_matrix(value: Value) -> bool:
    """Whether a tensor has two or more dimensions that are not of size 1."""
    return sum(size != 1 for size in value.dims) > 1


class _Goal(NamedTuple):
    """The sharding that a tensor should have, and the layout that pins it to that."""

    sharding: Sharding
    layout: Layout


class Pinner:
    """Finds pins that reproduce one Solution, by planning the model with more and more of them."""

    def __init__(
        self, formulation: Formulation, solution: Solution, setting: Setting, budget: Budget
    ) -> None:
        self._formulation = formulation
        self._resolved = formulation.resolved
        self._solution = solution
        self._choices = solution.choices
        self._setting = setting
        self._budget = budget
        weights = self._resolved.analysis.model.weights
        self._weight_names = {weight.handle: weight.name for weight in reversed(weights)}

    def attempt(self, pins: Pins) -> Attempt:
        resolved = self._resolved
        return self._setting.attempt(resolved.analysis, resolved.spec, pins, self._budget)

    def find_pins(self) -> Attempt:
        """Pins inputs, outputs and split matrices, then whatever the planner shards differently."""
        pins = self._input_and_output_pins()
        for handle, key, layout in self._chosen_weight_layouts():
            if layout.axes and is_matrix(handle):
                pins[key] = layout
        deadline = self._setting.deadline
        first = self.attempt(pins)
        best = first
        for as_used in (True, False):
            goals = self._tensor_goals(as_used)
            latest = first
            for rounds_left in reversed(range(_ROUNDS)):
                if self._is_as_good_as_solution(best) or deadline.has_passed():
                    return best
                corrections = self._corrections(latest, goals, rounds_left)
                if not corrections:
                    break
                latest = self.attempt({**latest.pins, **corrections})
                if latest.rank < best.rank:
                    best = latest
        if deadline.has_passed():
            return best
        without_search = self._attempt_without_search()
        return without_search if without_search.rank < best.rank else best

    def prune(self, attempt: Attempt, deadline: Deadline) -> Attempt:
        """Removes the pins that propagation makes unnecessary.

        It tries to drop a batch of families at once, and halves a batch that cannot be dropped.
        """
        batches = deque(_prunable_batches(attempt.pins))
        pruned = attempt
        max_trials = max(_PRUNING_WORK // max(len(self._resolved.constraints), 500), 2)
        for _ in range(max_trials):
            if not batches or deadline.has_passed():
                break
            batch = batches.popleft()
            dropped = {key for family in batch for key in family}
            remaining = {key: layout for key, layout in pruned.pins.items() if key not in dropped}
            trial = self.attempt(remaining)
            if trial.is_about_as_good_as(attempt):
                pruned = trial
            elif len(batch) > 1:
                middle = len(batch) // 2
                batches.extend([batch[:middle], batch[middle:]])
        return pruned

    def _is_as_good_as_solution(self, attempt: Attempt) -> bool:
        """Whether a plan is as fast as the solution, and within the limits or as near to them."""
        solution = self._solution
        budget = self._budget
        return (
            _is_excess_expected(attempt.excess.weights, budget.weights, solution.weights)
            and _is_excess_expected(attempt.excess.memory, budget.memory, solution.memory)
            and _serial_seconds(attempt.plan) <= solution.seconds * (1 + GAP)
        )

    def _attempt_without_search(self) -> Attempt:
        """What the user's spec gives by itself. The search's result should never be worse."""
        plan = self.attempt({}).plan
        inferred: dict[PinKey, set[Layout]] = defaultdict(set)
        for signature in plan.signatures:
            for name, value in signature.function.inputs.items():
                inferred[PinKey("inputs", name)].add(plan.layout(value))
            for name, value in signature.outputs.items():
                inferred[PinKey("outputs", name)].add(plan.layout(value))
        pins = self._input_and_output_pins()
        for key in pins:
            if len(inferred[key]) == 1:
                (pins[key],) = inferred[key]
        return self.attempt(pins)

    def _input_and_output_pins(self) -> dict[PinKey, Layout]:
        """The solver's layouts for the inputs and outputs that the user has not pinned."""
        boundary = self._formulation.boundary
        pins = {}
        for function in self._resolved.functions:
            sections = {"inputs": function.function.inputs, "outputs": function.outputs}
            for section, values in sections.items():
                for name, value in values.items():
                    if value in boundary:
                        pins[PinKey(section, name)] = boundary[value].at(self._choices)
        return pins

    def _chosen_weight_layouts(self) -> Iterator[tuple[Value, PinKey, Layout]]:
        """The handle, the key and the solver's layout of each weight that has no user's pin."""
        boundary = self._formulation.boundary
        for handle, name in self._weight_names.items():
            if handle in boundary:
                yield handle, PinKey("variables", name), boundary[handle].at(self._choices)

    def _tensor_goals(self, as_used: bool) -> dict[Value, _Goal]:
        """What to pin each tensor to, for those that can be pinned.

        A tensor that is resharded can be pinned as its producer leaves it, or as it is used. Each
        steers one of the two ops. A pin applies to the tensors of one name in all signatures, so
        those must have the same goal.
        """
        goals_by_name: dict[str, dict[Value, _Goal | None]] = defaultdict(dict)
        for value in tensor_names(self._resolved.analysis):
            goals_by_name[value.name][value] = self._tensor_goal(value, as_used)
        agreed = {}
        for goals in goals_by_name.values():
            layouts = {goal.layout if goal else None for goal in goals.values()}
            if len(layouts) == 1:
                agreed.update({value: goal for value, goal in goals.items() if goal})
        return agreed

    def _tensor_goal(self, value: Value, as_used: bool) -> _Goal | None:
        formulation = self._formulation
        canonical = formulation.canonical(value)
        is_free = value not in self._resolved.pins and value not in formulation.constants
        is_splittable = value.rank and value.dtype not in HANDLES
        if not (is_free and is_splittable and canonical in formulation.held):
            return None
        sharding = formulation.held[canonical].at(self._choices)
        wanted = {options.at(self._choices) for options in formulation.wanted[canonical]}
        pin_as_used = as_used or has(value.producer, Trait.READS_VARIABLE) or sharding.pending
        if pin_as_used and len(wanted) == 1:
            (sharding,) = wanted
        if sharding.pending:
            return None
        layout = writable_layout(sharding, value, self._resolved.mesh)
        return None if layout is None else _Goal(sharding, layout)

    def _corrections(
        self, attempt: Attempt, goals: Mapping[Value, _Goal], rounds_left: int
    ) -> Pins:
        """Further pins that bring a plan nearer to the solution. Few are tried before many."""
        if pins := self._deviating_weights(attempt):
            return pins
        deviating = []
        if rounds_left:
            deviating = self._deviating_tensors(attempt, goals, skip_followers=rounds_left > 1)
        if not deviating:
            # The last resort. A tensor may be held as chosen, although propagation asked its
            # producer for another sharding.
            propagated = attempt.plan.shardings
            deviating = [value for value in goals if propagated.of(value) != goals[value].sharding]
        return {PinKey("tensors", value.name): goals[value].layout for value in deviating}

    def _deviating_weights(self, attempt: Attempt) -> Pins:
        """Pins for the weights that a plan shards differently from the solution."""
        return {
            key: layout
            for handle, key, layout in self._chosen_weight_layouts()
            if attempt.plan.shardings.of(handle) != self._formulation.held[handle].at(self._choices)
        }

    def _deviating_tensors(
        self, attempt: Attempt, goals: Mapping[Value, _Goal], skip_followers: bool
    ) -> list[Value]:
        """The tensors with a goal that a plan holds neither as chosen nor as the goal says.

        `skip_followers` leaves out those downstream of another, which its pin may correct too.
        """
        actual: dict[Value, Sharding] = {}
        for signature in attempt.plan.signatures:
            for value, tensor in signature.partitioned.held.items():
                actual[value] = tensor.sharding
        deviating = []
        affected: set[Value] = set()  # By a deviation that a pin can correct.
        for value in self._results_in_order():
            held = self._formulation.held.get(self._formulation.canonical(value))
            is_comparable = value in actual and value not in attempt.plan.pins
            if held is None or value.producer is None or not is_comparable:
                continue
            goal = goals.get(value)
            if actual[value] == held.at(self._choices) or (goal and actual[value] == goal.sharding):
                continue
            is_follower = not affected.isdisjoint(value.producer.inputs)
            if goal and not (skip_followers and is_follower):
                deviating.append(value)
            if goal or is_follower:
                affected.add(value)
        return deviating

    def _results_in_order(self) -> Iterator[Value]:
        for constraint in self._resolved.constraints:
            if not constraint.is_hint:
                yield from constraint.node.outputs


def _serial_seconds(plan: Plan) -> float:
    """A plan's time as the solver counts it, which is without overlap."""
    return sum(
        Timer(plan.topology, signature.cost_model).call_seconds(signature.partitioned.program)
        for signature in plan.signatures
    )


def _is_excess_expected(excess: int, limit: int | None, solved_bytes: float) -> bool:
    """Whether a plan is within a limit, or the solution itself is about as far over it."""
    if limit is None or not excess:
        return True
    return solved_bytes > limit and solved_bytes >= (limit + excess) * _MEMORY_ACCURACY


def _prunable_batches(pins: Pins) -> list[list[list[PinKey]]]:
    """The pins to try without: first those on tensors, then those on minor weights.

    A batch is a list of families, and a family has the pins whose names differ only in numbers.
    """
    families: dict[tuple[str, str], list[PinKey]] = defaultdict(list)
    for key in pins:
        families[key.section, stem(key.name)].append(key)
    tensors = []
    minor_weights = []
    for (section, _), family in families.items():
        if section == "tensors":
            tensors.append(family)
        elif section == "variables" and all(_is_minor(pins[key]) for key in family):
            minor_weights.append(family)
    return [batch for batch in (tensors, minor_weights) if batch]


def _is_minor(layout: Layout) -> bool:
    """Whether a weight's pin may be pruned. A split matrix's stays, as readers look for it."""
    return not layout.axes or len(layout.dims) == 1
