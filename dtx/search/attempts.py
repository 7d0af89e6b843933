"""A set of pins that the search tries, and the real plan that they give."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dtx.analysis.analysis import Analysis
from dtx.planning.plan import Plan, make_plan
from dtx.planning.topology import Topology
from dtx.search.deadline import Deadline
from dtx.search.ilp.highs import GAP
from dtx.search.ilp.problem import Budget
from dtx.sharding import Layout
from dtx.spec import CAPACITIES, Pin, Spec

PIN_SECTIONS = ("inputs", "variables", "tensors", "outputs")


class PinKey(NamedTuple):
    section: str  # One of PIN_SECTIONS.
    name: str  # An exact name, not a glob.


Pins = Mapping[PinKey, Layout]


class Excess(NamedTuple):
    """The bytes by which a plan is over each limit, or 0 where it is within."""

    weights: int
    memory: int


def excess(plan: Plan, budget: Budget | None = None) -> Excess:
    """Against a budget, or else against the limits of the plan's own spec."""
    if budget is None:
        return Excess(*(int(plan.over_limit(name).max()) for name in CAPACITIES))
    weights = 0 if budget.weights is None else plan.most_weights() - budget.weights
    memory = 0 if budget.memory is None else plan.most_memory() - budget.memory
    return Excess(max(weights, 0), max(memory, 0))


@dataclass(frozen=True)
class Attempt:
    """Some pins, with the plan that the planner makes from them and what that costs."""

    pins: Pins
    plan: Plan
    excess: Excess
    seconds: float

    @classmethod
    def of(cls, pins: Pins, plan: Plan, budget: Budget | None = None) -> "Attempt":
        return cls(pins, plan, excess(plan, budget), plan.seconds())

    @property
    def fits(self) -> bool:
        return not any(self.excess)

    @property
    def rank(self) -> tuple[Excess, float]:
        """A sort key by which the best comes first: the least over the limits, then the fastest."""
        return self.excess, self.seconds

    def is_about_as_good_as(self, other: "Attempt") -> bool:
        """Whether it ranks no worse than another, allowing for the solver's tolerance on time."""
        return self.rank <= (other.excess, other.seconds * (1 + GAP))


@dataclass(frozen=True)
class Setting:
    """What all parts of a search share: the hardware to plan for, and the time to do it in."""

    topology: Topology
    deadline: Deadline

    def part(self, share: float) -> "Setting":
        """The setting for work that may take this share of the time that is left."""
        return replace(self, deadline=self.deadline.part(share))

    def attempt(
        self, analysis: Analysis, spec: Spec, pins: Pins, budget: Budget | None = None
    ) -> Attempt:
        """Plans a model with these pins added to the spec's own."""
        with self.deadline.planning():
            plan = make_plan(analysis, _with_pins(spec, pins), self.topology)
            return Attempt.of(pins, plan, budget)


def _with_pins(spec: Spec, pins: Pins) -> Spec:
    sections: dict[str, Any] = {}
    for section in PIN_SECTIONS:
        added = (Pin(key.name, pins[key], line=0) for key in pins if key.section == section)
        sections[section] = (*getattr(spec, section), *added)
    return replace(spec, **sections)
