"""Solves an integer program with HiGHS, limiting the effort by counts so that runs repeat.

The linear relaxation is solved first. A variable's reduced cost there is the least that using it
adds to the relaxation's optimum. So the variables with small reduced costs form a small program
that contains the good answers, and the smallest reduced cost that was left out bounds what any
other answer could gain.
"""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse

from dtx.errors import RunError
from dtx.files import silenced
from dtx.search.ilp.problem import Table

GAP = 1e-3  # The solver stops once it has proved to be within this share of the optimum.

# The largest reduced cost to admit, as a share of the optimum. It widens until an answer exists.
_MARGINS = (0.01, 0.05, 0.25, np.inf)
_MAX_BRANCH_AND_BOUND_NODES = 300
_TOLERANCE = 1e-6
_STDOUT = 1

# SciPy's status codes.
_OPTIMAL = 0
_STOPPED = 1
_INFEASIBLE = 2


@dataclass(frozen=True)
class IntegerProgram:
    """A mixed-integer linear program over x >= 0.

    Minimise `objective @ x`, subject to `equal @ x == totals` and `limited @ x <= ceilings`.
    """

    objective: Table  # Infinite for a variable that must be 0.
    is_integer: NDArray[np.bool_]
    # Bounds that no optimum exceeds. The relaxation omits them, so no reduced cost is negative.
    upper: Table
    equal: sparse.csc_matrix
    totals: Table
    limited: sparse.csc_matrix
    ceilings: Table


@dataclass(frozen=True)
class Answer:
    """The best `x` that was found, if any, and its objective value."""

    x: Table | None = None
    value: float = np.inf
    bound: float = -np.inf  # No x has a lower value.
    timed_out: bool = False


# HiGHS prints stray lines whatever its options say, and standard output may be the spec.
@silenced(_STDOUT)
def minimize(program: IntegerProgram, effort: int, deadline: float) -> Answer:
    """Solves a program. Improving on the first answer may take up to `effort` variables."""
    allowed = np.flatnonzero(np.isfinite(program.objective))
    relaxed = optimize.linprog(
        c=program.objective[allowed],
        A_ub=program.limited[:, allowed],
        b_ub=program.ceilings,
        A_eq=program.equal[:, allowed],
        b_eq=program.totals,
        method="highs-ds",
        options={"presolve": False, "time_limit": _seconds_left(deadline)},
    )
    if relaxed.status in (_STOPPED, _INFEASIBLE):
        return Answer(timed_out=relaxed.status == _STOPPED)
    if relaxed.status != _OPTIMAL:
        # There are no reduced costs to choose variables by.
        return _solve_restricted(program, allowed, deadline)
    cheapest_first = np.argsort(relaxed.lower.marginals, kind="stable")
    reduced_costs = relaxed.lower.marginals[cheapest_first]

    def count_within(margin: float) -> int:
        return int(np.searchsorted(reduced_costs, margin + _TOLERANCE, "right"))

    def solve_with_cheapest(count: int) -> Answer:
        answer = _solve_restricted(program, np.sort(allowed[cheapest_first[:count]]), deadline)
        cheapest_left_out = reduced_costs[count] if count < len(reduced_costs) else np.inf
        bound = min(answer.bound, relaxed.fun + cheapest_left_out)
        return replace(answer, bound=max(bound, relaxed.fun))

    for count in dict.fromkeys(count_within(share * max(relaxed.fun, 1)) for share in _MARGINS):
        first = solve_with_cheapest(count)
        if first.x is not None or first.timed_out:
            break
    # Only a variable whose reduced cost is below the remaining gap can be in a better answer.
    wider_count = min(count_within(first.value - relaxed.fun), effort)
    if first.timed_out or wider_count <= count or first.value <= first.bound * (1 + GAP):
        return first
    second = solve_with_cheapest(wider_count)
    best = second if second.value < first.value else first
    return replace(best, timed_out=second.timed_out)


def _solve_restricted(program: IntegerProgram, kept: NDArray[np.intp], deadline: float) -> Answer:
    """The best answer in which all variables but the kept ones are 0."""
    result: Any = optimize.milp(
        program.objective[kept],
        integrality=program.is_integer[kept],
        bounds=optimize.Bounds(0, program.upper[kept]),
        constraints=[
            optimize.LinearConstraint(program.equal[:, kept], program.totals, program.totals),
            optimize.LinearConstraint(program.limited[:, kept], -np.inf, program.ceilings),
        ],
        options={
            "time_limit": _seconds_left(deadline),
            "mip_rel_gap": GAP,
            "node_limit": _MAX_BRANCH_AND_BOUND_NODES,
            # Presolve gains little here, and HiGHS 1.12 can loop in it past the time limit.
            "presolve": False,
        },
    )
    if result.status == _INFEASIBLE:
        return Answer(bound=np.inf)
    timed_out = result.status != _OPTIMAL and _seconds_left(deadline) == 0
    if result.x is None:
        reached_limit = result.status == _STOPPED or "limit" in result.message.lower()
        if not reached_limit:
            raise RunError(f"the solver failed: {result.message}")
        return Answer(timed_out=timed_out)
    x = np.zeros(len(program.objective))
    x[kept] = result.x
    return Answer(x, value=result.fun, bound=result.mip_dual_bound, timed_out=timed_out)


def _seconds_left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
