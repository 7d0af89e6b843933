"""From the solver's choices to few pins that make the planner take the same ones."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dtx.ir import HANDLES, Value
from dtx.planning.cost.timing import Rates
from dtx.planning.plan import Plan, make_plan
from dtx.planning.resolve.pins import tensor_names
from dtx.rules import Trait, has
from dtx.search.ilp.formulation import Formulation
from dtx.search.ilp.highs import GAP
from dtx.search.ilp.problem import Budget
from dtx.search.ilp.solver import Solution
from dtx.sharding import MAX_RUNS, Layout, Sharding
from dtx.spec import Pin, Spec
from dtx.spec.globs import stem

_ROUNDS = 6  # of adding pins, for each kind of goal
_NEAR = 0.99  # the solver's sum of live tensors leaves out halos and other scratch
_PRUNING_WORK = 30_000  # ops planned while taking pins away again; a count, so that timing cannot change the result

Key = tuple[str, str]  # a section of the spec, and an exact name
Pins = Mapping[Key, Layout]


def excess(plan: Plan, budget: Budget) -> tuple[int, int]:
    """The bytes of weights and of memory by which a plan is over."""
    weights = 0 if budget.weights is None else plan.most_weights() - budget.weights
    memory = 0 if budget.memory is None else plan.most_memory() - budget.memory
    return max(weights, 0), max(memory, 0)


def with_pins(spec: Spec, pins: Pins) -> Spec:
    sections = {
        name: [*getattr(spec, name)] for name in ("inputs", "variables", "tensors", "outputs")
    }
    for (section, name), layout in pins.items():
        sections[section].append(Pin(name, layout, 0))
    return replace(spec, **{name: tuple(entries) for name, entries in sections.items()})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Attempt:
    """Pins, and the plan that they really give."""

    pins: Pins
    plan: Plan
    excess: tuple[int, int]
    seconds: float

    @classmethod
    def of(cls, pins: Pins, plan: Plan, rates: Rates, budget: Budget) -> "Attempt":
        return cls(pins, plan, excess(plan, budget), plan.seconds(rates))

    @property
    def fits(self) -> bool:
        return not any(self.excess)

    @property
    def rank(self) -> tuple[tuple[int, int], float]:
        return self.excess, self.seconds


class Pinner:
    def __init__(
        self, formulation: Formulation, solution: Solution, rates: Rates, budget: Budget
    ) -> None:
        self._formulation, self._resolved, self._solution = (
            formulation,
            formulation.resolved,
            solution,
        )
        self._rates, self._budget = rates, budget
        self._weights = {
            weight.handle: weight.name for weight in reversed(self._resolved.analysis.model.weights)
        }
        self._goals: dict[Value, tuple[Sharding, Layout]] = {}
        self.timed_out = False

    def attempt(self, pins: Pins) -> Attempt:
        plan = make_plan(self._resolved.analysis, with_pins(self._resolved.spec, pins))
        return Attempt.of(pins, plan, self._rates, self._budget)

    def realize(self, deadline: float) -> Attempt:
        """Start from the inputs, the outputs and the split matrices, and pin whatever then comes out otherwise."""
        pins = self._ends() | {
            ("variables", name): layout
            for handle, name in self._weights.items()
            if (layout := self._chosen(handle))
            and layout.axes
            and sum(size != 1 for size in handle.dims) > 1
        }
        best = first = self.attempt(pins)
        for as_used in (True, False):
            self._goals, latest = self._tensor_goals(as_used), first
            for left in reversed(range(_ROUNDS)):
                if self._is_as_solved(best) or self._is_late(deadline):
                    return best
                more = self._stray_weights(latest) or (
                    left and self._stray_tensors(latest, first_only=left > 1)
                )
                if not (more := more or self._inferred_otherwise(latest)):
                    break
                latest = self.attempt({**latest.pins, **more})
                best = min(best, latest, key=lambda each: each.rank)
        return min(best, self._unaided(), key=lambda each: each.rank)

    def _is_as_solved(self, attempt: Attempt) -> bool:
        """As fast as the solution, and within the limits, or else as near to them as it is."""
        solution, limits = self._solution, (self._budget.weights, self._budget.memory)
        sizes = zip((solution.weights, solution.memory), limits, attempt.excess, strict=True)
        is_small = all(
            not over or (limit or 0) < size >= ((limit or 0) + over) * _NEAR
            for size, limit, over in sizes
        )
        return is_small and attempt.seconds <= solution.seconds * (1 + GAP)

    def _unaided(self) -> Attempt:
        """What the user's spec gives without a search. The result should never be worse."""
        plan, inferred = self.attempt({}).plan, defaultdict(set)
        for signature in plan.signatures:
            for section, values in (
                ("inputs", signature.function.inputs),
                ("outputs", signature.outputs),
            ):
                for key, value in values.items():
                    inferred[section, key].add(plan.layout(value))
        return self.attempt(
            {
                key: inferred[key].pop() if len(inferred[key]) == 1 else each
                for key, each in self._ends().items()
            }
        )

    def prune(self, attempt: Attempt, deadline: float) -> Attempt:
        """Take away the pins that propagation makes up for, a family of names at a time, by halving."""
        families = defaultdict(list)
        for key in attempt.pins:
            families[key[0], stem(key[1])].append(key)
        sections = ("tensors", "variables")
        queue = [
            [keys for (section, _), keys in families.items() if section == each]
            for each in sections
        ]
        small = [
            keys for keys in queue[1] if all(self._is_minor(attempt.pins[key]) for key in keys)
        ]
        queue, goal = [batch for batch in (queue[0], small) if batch], attempt
        for _ in range(max(_PRUNING_WORK // max(len(self._resolved.constraints), 500), 2)):
            if not queue or self._is_late(deadline):
                break
            batch = queue.pop(0)
            dropped = {key for keys in batch for key in keys}
            trial = self.attempt(
                {key: layout for key, layout in attempt.pins.items() if key not in dropped}
            )
            if trial.rank <= (goal.excess, goal.seconds * (1 + GAP)):
                attempt = trial
            elif len(batch) > 1:
                queue += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
        return attempt

    @staticmethod
    def _is_minor(layout: Layout) -> bool:
        """A split matrix stays pinned even if it could be inferred: it is what a reader looks for."""
        return not layout.axes or len(layout.dims) == 1

    def _is_late(self, deadline: float) -> bool:
        self.timed_out |= time.monotonic() > deadline
        return self.timed_out

    def _chosen(self, value: Value) -> Layout | None:
        """None if the user has pinned it."""
        if value not in self._formulation.boundary:
            return None
        decision, layouts = self._formulation.boundary[value]
        return layouts[self._solution.choices[decision]]

    def _ends(self) -> dict[Key, Layout]:
        return {
            (section, key): layout
            for part in self._resolved.functions
            for section, values in (("inputs", part.function.inputs), ("outputs", part.outputs))
            for key, value in values.items()
            if (layout := self._chosen(value))
        }

    def _stray_weights(self, attempt: Attempt) -> Pins:
        held, choices = self._formulation.held, self._solution.choices
        return {
            ("variables", name): layout
            for handle, name in self._weights.items()
            if (layout := self._chosen(handle))
            and attempt.plan.layouts.of(handle) != held[handle].at(choices)
        }

    def _tensor_goals(self, as_used: bool) -> dict[Value, tuple[Sharding, Layout]]:
        """What to pin each tensor to, if a spec can write it and no namesake in another signature differs.

        A tensor that is relaid can be pinned as its op leaves it, or as it is used. Each steers one of the two ops.
        """
        formulation, choices, goals = self._formulation, self._solution.choices, {}
        namesakes = defaultdict(list)
        for value in tensor_names(self._resolved.analysis):
            namesakes[value.name].append(value)
            first = formulation.same.get(value, value)
            is_free = value not in self._resolved.pins and value not in formulation.constants
            if (
                not is_free
                or first not in formulation.held
                or not value.rank
                or value.dtype in HANDLES
            ):
                continue
            sharding = formulation.held[first].at(choices)
            wanted = {each.at(choices) for each in formulation.wanted[first]}
            is_read = has(value.producer, Trait.READS_VARIABLE)
            if len(wanted) == 1 and (as_used or is_read or sharding.pending):
                sharding = wanted.pop()
            layout = None if sharding.pending else sharding.layout(value.dims, self._resolved.mesh)
            if layout and all(split.groups <= MAX_RUNS for split in layout.dims):
                goals[value] = sharding, layout
        agreed = (
            each
            for each in namesakes.values()
            if len({v in goals and goals[v][1] for v in each}) == 1
        )
        return {value: goals[value] for each in agreed for value in each if value in goals}

    def _stray_tensors(self, attempt: Attempt, first_only: bool) -> Pins:
        """Those that the plan holds otherwise; with `first_only`, not those that may only follow such a one."""
        actual = {
            v: held.sharding
            for each in attempt.plan.signatures
            for v, held in each.partitioned.held.items()
        }
        strays, following = [], set[Value]()
        for value in (
            value
            for constraint in self._resolved.constraints
            if not constraint.resumes
            for value in constraint.node.outputs
        ):
            held = self._formulation.held.get(self._formulation.same.get(value, value))
            if (
                held is None
                or value not in actual
                or value.producer is None
                or value in attempt.plan.pins
            ):
                continue
            goal = self._goals.get(value)
            if actual[value] not in (held.at(self._solution.choices), goal and goal[0]):
                follows = not following.isdisjoint(value.producer.inputs)
                strays += [value] if goal and not (first_only and follows) else []
                following |= {value} if goal or follows else set()
        return {("tensors", value.name): self._goals[value][1] for value in strays}

    def _inferred_otherwise(self, attempt: Attempt) -> Pins:
        """The last resort: a tensor may be held as chosen, and still be asked of its op in another layout."""
        of = attempt.plan.layouts.of
        return {
            ("tensors", value.name): layout
            for value, (goal, layout) in self._goals.items()
            if of(value) != goal
        }
