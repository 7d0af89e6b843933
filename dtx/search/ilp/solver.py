"""A Problem as an integer program.

Each option of a decision is a 0/1 variable. Two decisions that share a cost have a variable for each pair of
options, whose sums by row and by column must equal the options' own. That makes every cost linear.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from dtx.search.ilp.highs import IntegerProgram, minimize
from dtx.search.ilp.problem import Budget, Choices, Decision, Problem, Table, Term

_EFFORT, _LOW_EFFORT = 16_000, 8_000  # variables
_SCALE = 1e4  # the size of a typical cost or limit, well above the solver's tolerances
_NUDGE, _INPUT_NUDGE = 1e-3, 2e-2  # at that scale

Key = tuple[Decision, ...]
Sums = dict[Key, Table]


@dataclass(frozen=True)
class Solution:
    choices: Choices
    seconds: float
    bound: float  # no choices within the budget take less
    weights: float
    memory: float


class Solver:
    def __init__(self, problem: Problem, representatives: Mapping[Decision, Decision]) -> None:
        self._representatives = representatives
        self._order = {
            decision: at for at, decision in enumerate(dict.fromkeys(representatives.values()))
        }
        self._seconds, self._weights = self._summed(problem.seconds), self._summed(problem.weights)
        self._inputs = self._summed(problem.inputs)
        self._moments = [self._summed([*moment, *problem.weights]) for moment in problem.moments]
        self.timed_out = False
        self._lay_out()

    def fastest(self, budget: Budget, deadline: float, thorough: bool = True) -> Solution | None:
        """None if nothing fits, or if nothing was found in time."""
        limits = [
            (self._weights, budget.weights),
            *((moment, budget.memory) for moment in self._moments),
        ]
        given = [(sums, limit) for sums, limit in limits if limit is not None]
        return self._solve(given, [], deadline, _EFFORT if thorough else _LOW_EFFORT)

    def lightest(self, deadline: float) -> Solution | None:
        """The fastest choices among those with the fewest bytes of weights."""
        least = sum(table.min() for table in self._weights.values())
        return self._solve([(self._weights, least)], [], deadline) or self._solve(
            [], [self._weights], deadline
        )

    def leanest(self, weights: int | None, deadline: float) -> Solution | None:
        """The choices with the lowest peak of memory."""
        return self._solve(
            [] if weights is None else [(self._weights, weights)], self._moments, deadline
        )

    def _summed(self, terms: Iterable[Term]) -> Sums:
        """One table for each representative, and for each pair of them."""
        sums: Sums = {}
        for term in terms:
            key, table = (
                tuple(self._representatives[decision] for decision in term.decisions),
                term.table,
            )
            if len(key) == 2 and key[0] is key[1]:
                key, table = key[:1], np.diagonal(table)
            elif len(key) == 2 and 1 in table.shape:
                key, table = (key[table.shape[0] == 1],), table.ravel()
            elif len(key) == 2 and self._order[key[0]] > self._order[key[1]]:
                key, table = key[::-1], table.T
            sums[key] = sums.get(key, 0) + table
        return sums

    def _lay_out(self) -> None:
        """Number the variables, and tie those of pairs to those of options."""
        tables = defaultdict(list)
        for sums in (self._seconds, *self._moments):
            for key, table in sums.items():
                tables[key].append(table)
        self._cells: dict[
            Key, tuple[int, tuple[NDArray[np.intp], ...]]
        ] = {}  # the first variable, and each one's cell
        entries, count = [], 0
        for decision, row in self._order.items():
            self._cells[decision,] = count, (np.arange(decision.count),)
            entries.append(
                (
                    np.full(decision.count, row),
                    count + np.arange(decision.count),
                    np.ones(decision.count),
                )
            )
            count += decision.count
        self._options, rows = count, len(self._order)
        for key in (key for key in tables if len(key) == 2):
            # Options that cost the same against every option of the other decision share their variables.
            sides = [
                _distinct(np.hstack([t.T if side else t for t in tables[key]])) for side in (0, 1)
            ]
            cells = np.nonzero(np.isfinite(sum(tables[key])[np.ix_(sides[0][0], sides[1][0])]))  # type: ignore[index]
            self._cells[key] = (
                count,
                tuple(firsts[cell] for (firsts, _), cell in zip(sides, cells, strict=True)),
            )
            for decision, (firsts, groups), cell in zip(key, sides, cells, strict=True):
                options = self._cells[decision,][0] + np.arange(decision.count)
                entries.append((rows + cell, count + np.arange(len(cell)), np.ones(len(cell))))
                entries.append((rows + groups, options, -np.ones(decision.count)))
                rows += len(firsts)
            count += len(cells[0])
        self.variables = count
        in_row, in_column, value = map(np.concatenate, zip(*entries, strict=True))
        self._totals = (np.arange(rows) < len(self._order)).astype(float)
        self._equal = sparse.csc_matrix((value, (in_row, in_column)), shape=(rows, count + 1))

    def _vector(self, sums: Sums) -> Table:
        """Coefficients of all variables. The last one is the peak, where that is minimised."""
        vector = np.zeros(self.variables + 1)
        for key, table in sums.items():
            start, cells = self._cells[key]
            vector[start : start + len(cells[0])] = table[cells]
        return vector

    def _solve(
        self,
        limits: Sequence[tuple[Sums, float]],
        peaks: Sequence[Sums],
        deadline: float,
        effort: int = _LOW_EFFORT,
    ) -> Solution | None:
        """Minimise the highest of `peaks` if there are any, and else the time."""
        seconds = self._vector(self._seconds)
        slowest = seconds[np.isfinite(seconds)].max() or 1
        unit = (
            slowest if peaks else max(_floor(self._seconds), slowest / _SCALE) / _SCALE
        )  # or time only breaks ties
        objective: Table = seconds / unit
        objective[-1] = 1
        # Among equals, inputs are small, and the earlier option wins: an image is cut into rows, not columns.
        nudges: Sums = {(d,): _NUDGE * np.arange(d.count) / d.count for d in self._order}
        nudges |= {
            key: _INPUT_NUDGE * sizes / max(sizes.max(), 1) for key, sizes in self._inputs.items()
        }
        objective += self._vector(nudges)
        nudged = sum(table.max() for table in nudges.values())
        rows = [self._vector(sums) * (_SCALE / max(limit, 1)) for sums, limit in limits]
        ceilings = [_SCALE * (limit + 0.5) / max(limit, 1) for _, limit in limits]
        for sums in peaks:
            rows.append(
                np.append(self._vector(sums)[:-1] * (_SCALE / max(*map(_floor, peaks), 1)), -1)
            )
            ceilings.append(0)
        limited = sparse.csc_matrix(np.reshape(rows, (-1, len(objective))))
        is_integer = np.arange(len(objective)) < self._options
        upper = np.append(
            np.ones(self.variables), max((np.abs(row).sum() for row in rows), default=0)
        )
        program = IntegerProgram(
            objective, is_integer, upper, self._equal, self._totals, limited, np.array(ceilings)
        )
        answer = minimize(program, effort, deadline)
        self.timed_out |= answer.timed_out
        if answer.x is None:
            return None
        chosen = {d: int(answer.x[self._cells[d,][0] :][: d.count].argmax()) for d in self._order}
        self._break_constraints(chosen, [*peaks, *(sums for sums, _ in limits)])
        return Solution(
            {decision: chosen[first] for decision, first in self._representatives.items()},
            _total(self._seconds, chosen),
            _floor(self._seconds)
            if peaks
            else max((answer.bound - nudged) * unit, _floor(self._seconds)),
            _total(self._weights, chosen),
            max((_total(moment, chosen) for moment in self._moments), default=0),
        )

    def _break_constraints(self, chosen: dict[Decision, int], limited: Sequence[Sums]) -> None:
        """Slicing is free, so a weight or an input may be whole for no reason. Take the smallest that is no worse."""
        touching = defaultdict(list)
        for at, sums in enumerate((self._seconds, *limited)):
            for key, table in sums.items():
                for decision in key:
                    touching[decision].append((at, key, table))
        for (decision,), sizes in (self._weights | self._inputs).items():
            costs = np.zeros((len(limited) + 1, decision.count))
            for at, key, table in touching[decision]:
                costs[at] += table[
                    tuple(slice(None) if each is decision else chosen[each] for each in key)
                ]
            no_worse = np.flatnonzero((costs <= costs[:, [chosen[decision]]] * (1 + 1e-9)).all(0))
            chosen[decision] = int(no_worse[sizes[no_worse].argmin()])


def _distinct(table: Table) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The first row of each group of equal rows, and each row's group."""
    numbers: dict[bytes, int] = {}
    groups = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in table])
    return np.unique(groups, return_index=True)[1], groups


def _total(sums: Sums, chosen: Choices) -> float:
    return sum(Term(key, table).at(chosen) for key, table in sums.items())


def _floor(sums: Sums) -> float:
    return float(sum(table.min() for table in sums.values()))
