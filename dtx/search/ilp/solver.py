"""Solves a Problem for the least time within limits on memory, or for the least memory."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dtx.search.ilp.encoding import Encoding, Tables
from dtx.search.ilp.highs import IntegerProgram, minimize
from dtx.search.ilp.problem import Budget, Choices, Decision, Problem, Table, Term

# The most variables to take up in improving on a first answer.
_HIGH_EFFORT = 16_000
_LOW_EFFORT = 8_000

# Costs and limits are scaled to about this size, which is well above the solver's tolerances.
_SCALE = 1e4
# The largest penalties that break ties, at that scale.
_LATER_OPTION_PENALTY = 1e-3
_LARGER_INPUT_PENALTY = 2e-2


@dataclass(frozen=True)
class Solution:
    """The options that the solver chose, with their estimated time and bytes."""

    choices: Choices
    seconds: float
    weights: float
    memory: float


class _Limit(NamedTuple):
    cost: Tables
    most: float


class Solver:
    """Solves one Problem for several goals. Decisions with one representative are solved as one."""

    def __init__(self, problem: Problem, representatives: Mapping[Decision, Decision]) -> None:
        self._representatives = representatives
        distinct = dict.fromkeys(representatives.values())
        self._positions = {decision: position for position, decision in enumerate(distinct)}
        self._seconds = self._merge(problem.seconds)
        self._weights = self._merge(problem.weights)
        self._inputs = self._merge(problem.inputs)
        self._moments = [self._merge([*moment, *problem.weights]) for moment in problem.moments]
        self._encoding = Encoding(distinct, [self._seconds, *self._moments])
        self.timed_out = False

    def fastest(self, budget: Budget, deadline: float, thorough: bool = True) -> Solution | None:
        """The fastest choices within a budget. None if none fit, or none were found in time."""
        effort = _HIGH_EFFORT if thorough else _LOW_EFFORT
        return self._solve(self._limits(budget), deadline, effort=effort)

    def least_weights(self, deadline: float) -> Solution | None:
        """The fastest choices among those with the fewest bytes of weights."""
        all_smallest = _Limit(self._weights, _lower_bound(self._weights))
        if solution := self._solve([all_smallest], deadline):
            return solution
        return self._solve([], deadline, peak_of=[self._weights])

    def least_memory(self, max_weights: int | None, deadline: float) -> Solution | None:
        """The choices with the lowest peak of memory."""
        limits = self._limits(Budget(weights=max_weights))
        return self._solve(limits, deadline, peak_of=self._moments)

    def _limits(self, budget: Budget) -> list[_Limit]:
        limits = []
        if budget.weights is not None:
            limits.append(_Limit(self._weights, budget.weights))
        if budget.memory is not None:
            limits.extend(_Limit(moment, budget.memory) for moment in self._moments)
        return limits

    def _merge(self, terms: Iterable[Term]) -> Tables:
        """Adds terms up into one table for each representative, and for each pair of them."""
        tables: Tables = {}
        for term in terms:
            merged = self._on_representatives(term)
            tables[merged.decisions] = tables.get(merged.decisions, 0) + merged.table
        return tables

    def _on_representatives(self, term: Term) -> Term:
        """Restates a term on as few representatives as possible, in a fixed order."""
        decisions = tuple(self._representatives[decision] for decision in term.decisions)
        if len(decisions) == 1:
            return Term(decisions, term.table)
        first, second = decisions
        if first is not second:
            rows, columns = term.table.shape
            if rows == 1:
                return Term((second,), term.table.ravel())
            if columns == 1:
                return Term((first,), term.table.ravel())
            if self._positions[first] > self._positions[second]:
                return Term((second, first), term.table.T)
        return Term(decisions, term.table).simplified()

    def _solve(
        self,
        limits: Sequence[_Limit],
        deadline: float,
        peak_of: Sequence[Tables] = (),
        effort: int = _LOW_EFFORT,
    ) -> Solution | None:
        """Minimises the largest of the costs in `peak_of` if there are any, and else the time."""
        if time.monotonic() >= deadline:
            self.timed_out = True
            return None
        seconds = self._encoding.coefficients(self._seconds)
        least_seconds = _lower_bound(self._seconds)
        slowest = seconds[np.isfinite(seconds)].max() or 1
        # Beside a peak, time is scaled so small that it only breaks ties.
        time_unit = slowest if peak_of else max(least_seconds, slowest / _SCALE) / _SCALE
        penalties = self._tie_breaking_penalties()
        objective: Table = seconds / time_unit
        objective[-1] = 1  # The variable for the peak.
        objective += self._encoding.coefficients(penalties)

        answer = minimize(self._program(objective, limits, peak_of), effort, deadline)
        self.timed_out |= answer.timed_out
        if answer.x is None:
            return None
        chosen = {
            decision: self._encoding.chosen_option(decision, answer.x)
            for decision in self._positions
        }
        self._shrink_where_free(chosen, [*peak_of, *(limit.cost for limit in limits)])
        return Solution(
            choices={decision: chosen[first] for decision, first in self._representatives.items()},
            seconds=_total(self._seconds, chosen),
            weights=_total(self._weights, chosen),
            memory=max((_total(moment, chosen) for moment in self._moments), default=0),
        )

    def _tie_breaking_penalties(self) -> Tables:
        """Small costs that, among equally fast choices, prefer small inputs and earlier options.

        That is why an image is split into rows and not into columns.
        """
        penalties: Tables = {
            (decision,): _LATER_OPTION_PENALTY * np.arange(decision.count) / decision.count
            for decision in self._positions
        }
        for key, sizes in self._inputs.items():
            penalties[key] = _LARGER_INPUT_PENALTY * sizes / max(sizes.max(), 1)
        return penalties

    def _program(
        self, objective: Table, limits: Sequence[_Limit], peak_of: Sequence[Tables]
    ) -> IntegerProgram:
        encoding = self._encoding
        rows = []
        ceilings = []
        for cost, most in limits:
            rows.append(encoding.coefficients(cost) * (_SCALE / max(most, 1)))
            # Half a byte of room keeps rounding from ruling out choices that fit exactly.
            ceilings.append(_SCALE * (most + 0.5) / max(most, 1))
        peak_scale = _SCALE / max([*map(_lower_bound, peak_of), 1])
        for cost in peak_of:
            row = encoding.coefficients(cost) * peak_scale
            row[-1] = -1  # The cost minus the peak must not exceed 0.
            rows.append(row)
            ceilings.append(0)
        upper = np.ones(encoding.variable_count)
        upper[-1] = max((np.abs(row).sum() for row in rows), default=0)
        return IntegerProgram(
            objective=objective,
            is_integer=np.arange(encoding.variable_count) < encoding.option_count,
            upper=upper,
            equal=encoding.equations,
            totals=encoding.totals,
            limited=sparse.csc_matrix(np.reshape(rows, (-1, encoding.variable_count))),
            ceilings=np.array(ceilings),
        )

    def _shrink_where_free(self, chosen: dict[Decision, int], limited: Sequence[Tables]) -> None:
        """Gives each weight and input its smallest option that raises no time or limited cost.

        Slicing is free, so the solver may leave one replicated for no reason.
        """
        costs = [self._seconds, *limited]
        tables_of = defaultdict(list)
        for cost_index, cost in enumerate(costs):
            for key, table in cost.items():
                for decision in key:
                    tables_of[decision].append((cost_index, key, table))
        for (decision,), sizes in (self._weights | self._inputs).items():
            # Each cost under each option of this decision, while all other decisions stay.
            by_option = np.zeros((len(costs), decision.count))
            for cost_index, key, table in tables_of[decision]:
                index = tuple(slice(None) if other is decision else chosen[other] for other in key)
                by_option[cost_index] += table[index]
            current = by_option[:, [chosen[decision]]]
            no_worse = np.flatnonzero((by_option <= current * (1 + 1e-9)).all(axis=0))
            chosen[decision] = int(no_worse[sizes[no_worse].argmin()])


def _total(cost: Tables, chosen: Choices) -> float:
    return sum(Term(key, table).at(chosen) for key, table in cost.items())


def _lower_bound(cost: Tables) -> float:
    """The cost if every table could be at its own minimum."""
    return float(sum(table.min() for table in cost.values()))
