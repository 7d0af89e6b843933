"""Encodes decisions as the variables and equations of an integer linear program.

Each option of a decision is a 0/1 variable, and the variables of one decision sum to 1. Two
decisions that share a cost also have a variable for each pair of options, whose sums by row and by
column must equal the options' own variables. That makes every cost linear.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from dtx.search.ilp.problem import Decision, Table

Indices: TypeAlias = NDArray[np.intp]
# A cost, as one table for each decision or pair of decisions that it depends on.
Tables: TypeAlias = dict[tuple[Decision, ...], Table]


class _Variables(NamedTuple):
    """The consecutive variables of one decision, or of one pair of decisions."""

    start: int
    cells: tuple[Indices, ...]  # The table entry of each variable, as a NumPy index.

    @property
    def indices(self) -> Indices:
        return self.start + np.arange(len(self.cells[0]))


class _OptionGroups(NamedTuple):
    """A decision's options, grouped by having equal costs against another decision."""

    firsts: Indices  # The first option of each group.
    group_of: Indices  # The group of each option.


class Encoding:
    """The variables for some decisions and their costs, and the equations among those.

    The variables of options come first, then those of pairs. One more variable at the end stands
    for the peak of memory, where that is minimised.
    """

    def __init__(self, decisions: Iterable[Decision], costs: Iterable[Tables]) -> None:
        self._variables: dict[tuple[Decision, ...], _Variables] = {}
        self._next_variable = 0
        self._totals: list[float] = []
        self._entries: list[tuple[Indices, Indices, Table]] = []  # Rows, columns, coefficients.

        for decision in decisions:
            self._add_decision(decision)
        self.option_count = self._next_variable

        tables_by_pair = defaultdict(list)
        for cost in costs:
            for key, table in cost.items():
                if len(key) == 2:
                    tables_by_pair[key].append(table)
        for (first, second), tables in tables_by_pair.items():
            self._add_pair(first, second, tables)
        self.variable_count = self._next_variable + 1

        rows, columns, coefficients = map(np.concatenate, zip(*self._entries, strict=True))
        self.totals = np.array(self._totals)
        self.equations = sparse.csc_matrix(
            (coefficients, (rows, columns)), shape=(len(self.totals), self.variable_count)
        )

    def coefficients(self, cost: Tables) -> Table:
        """A cost as a linear function of all variables."""
        vector = np.zeros(self.variable_count)
        for key, table in cost.items():
            start, cells = self._variables[key]
            vector[start : start + len(cells[0])] = table[cells]
        return vector

    def chosen_option(self, decision: Decision, x: Table) -> int:
        return int(x[self._variables[(decision,)].indices].argmax())

    def _add_decision(self, decision: Decision) -> None:
        variables = self._new_variables((decision,), (np.arange(decision.count),))
        row = self._new_equations(1, total=1)
        self._add_entries(np.full(decision.count, row), variables.indices, coefficient=1)

    def _add_pair(self, first: Decision, second: Decision, tables: Sequence[Table]) -> None:
        # Options that cost the same against every option of the other decision share variables.
        row_groups = _group_equal_rows(np.hstack(tables))
        column_groups = _group_equal_rows(np.vstack(tables).T)
        # A pair of options that is ruled out needs no variable.
        combined = np.sum(tables, axis=0)[np.ix_(row_groups.firsts, column_groups.firsts)]
        rows, columns = np.nonzero(np.isfinite(combined))
        cells = (row_groups.firsts[rows], column_groups.firsts[columns])
        pairs = self._new_variables((first, second), cells)
        self._equate_sums(first, row_groups, pairs, rows)
        self._equate_sums(second, column_groups, pairs, columns)

    def _equate_sums(
        self, decision: Decision, groups: _OptionGroups, pairs: _Variables, pair_groups: Indices
    ) -> None:
        """Requires that, in each group, the pairs' variables have the same sum as the options'."""
        first_row = self._new_equations(len(groups.firsts), total=0)
        options = self._variables[(decision,)]
        self._add_entries(first_row + pair_groups, pairs.indices, coefficient=1)
        self._add_entries(first_row + groups.group_of, options.indices, coefficient=-1)

    def _new_variables(self, key: tuple[Decision, ...], cells: tuple[Indices, ...]) -> _Variables:
        self._variables[key] = _Variables(self._next_variable, cells)
        self._next_variable += len(cells[0])
        return self._variables[key]

    def _new_equations(self, count: int, total: float) -> int:
        """Adds equations with this right-hand side, and returns the row of the first."""
        first_row = len(self._totals)
        self._totals += [float(total)] * count
        return first_row

    def _add_entries(self, rows: Indices, columns: Indices, coefficient: float) -> None:
        self._entries.append((rows, columns, np.full(len(rows), float(coefficient))))


def _group_equal_rows(table: Table) -> _OptionGroups:
    numbers: dict[bytes, int] = {}
    group_of = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in table])
    _, firsts = np.unique(group_of, return_index=True)
    return _OptionGroups(firsts, group_of)
