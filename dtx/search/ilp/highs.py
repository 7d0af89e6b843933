"""Solving an integer program with HiGHS, with an effort that is counted and not timed.

The relaxation is solved first. A variable's reduced cost there is the least that using it adds to the
relaxation's optimum. So the variables with small ones make a small program that holds the good answers,
and the smallest that was left out bounds what any other answer could gain.
"""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse

from dtx.errors import RunError
from dtx.files import silenced
from dtx.search.ilp.problem import Table

GAP = 1e-3  # the solver stops when it has proved to be this near the optimum
_MARGINS = (
    0.01,
    0.05,
    0.25,
    np.inf,
)  # of reduced cost, as a share of the optimum; widened until an answer exists
_NODES = 300  # of branch and bound
_TOLERANCE = 1e-6
_OPTIMAL, _STOPPED, _INFEASIBLE = range(3)


@dataclass(frozen=True)
class IntegerProgram:
    """Minimise `objective @ x` for x >= 0, with `equal @ x == totals` and `limited @ x <= ceilings`."""

    objective: Table  # infinite for a variable that must be 0
    is_integer: NDArray[np.bool_]
    upper: Table  # what no optimum exceeds; the relaxation does without, so that no reduced cost is negative
    equal: sparse.csc_matrix
    totals: Table
    limited: sparse.csc_matrix
    ceilings: Table


@dataclass(frozen=True)
class Answer:
    x: Table | None = None
    value: float = np.inf
    bound: float = -np.inf  # no x has a lower value
    timed_out: bool = False


@silenced(
    1
)  # HiGHS prints stray lines whatever its options say, and standard output may be the spec.
def minimize(program: IntegerProgram, effort: int, deadline: float) -> Answer:
    """`effort` is the most variables to take up in looking for a better answer than the first."""
    allowed = np.flatnonzero(np.isfinite(program.objective))
    relaxed = optimize.linprog(
        program.objective[allowed],
        program.limited[:, allowed],
        program.ceilings,
        program.equal[:, allowed],
        program.totals,
        method="highs-ds",
        options={"presolve": False, "time_limit": _left(deadline)},
    )
    if relaxed.status in (_STOPPED, _INFEASIBLE):
        return Answer(timed_out=relaxed.status == _STOPPED)
    if relaxed.status != _OPTIMAL:  # Without reduced costs, all variables are taken.
        return _restricted(program, allowed, deadline)
    order = np.argsort(relaxed.lower.marginals, kind="stable")
    reduced = np.append(relaxed.lower.marginals[order], np.inf)

    def within(margin: float) -> int:
        return int(np.searchsorted(reduced[:-1], margin + _TOLERANCE, "right"))

    def solve(count: int) -> Answer:
        answer = _restricted(program, np.sort(allowed[order[:count]]), deadline)
        bound = max(min(answer.bound, relaxed.fun + reduced[count]), relaxed.fun)
        return Answer(answer.x, answer.value, bound, answer.timed_out)

    for count in dict.fromkeys(within(share * max(relaxed.fun, 1)) for share in _MARGINS):
        first = solve(count)
        if first.x is not None or first.timed_out:
            break
    wider = min(within(first.value - relaxed.fun), effort)
    if first.timed_out or wider <= count or first.value <= first.bound * (1 + GAP):
        return first
    second = solve(wider)
    best = second if second.value < first.value else first
    return Answer(best.x, best.value, max(first.bound, second.bound), second.timed_out)


def _restricted(program: IntegerProgram, kept: NDArray[np.intp], deadline: float) -> Answer:
    """The best answer in which all other variables are 0."""
    result: Any = optimize.milp(
        program.objective[kept],
        integrality=program.is_integer[kept],
        bounds=optimize.Bounds(0, program.upper[kept]),
        constraints=[
            optimize.LinearConstraint(program.equal[:, kept], program.totals, program.totals),
            optimize.LinearConstraint(program.limited[:, kept], -np.inf, program.ceilings),
        ],
        # Presolve gains little here, and HiGHS 1.12 can loop in it for ever, past the time limit.
        options={
            "time_limit": _left(deadline),
            "mip_rel_gap": GAP,
            "node_limit": _NODES,
            "presolve": False,
        },
    )
    if result.status == _INFEASIBLE:
        return Answer(bound=np.inf)
    timed_out = result.status != _OPTIMAL and _left(deadline) == 0
    if result.x is None:
        if result.status != _STOPPED and "limit" not in result.message.lower():
            raise RunError(f"the solver failed: {result.message}")
        return Answer(timed_out=timed_out)
    x = np.zeros(len(program.objective))
    x[kept] = result.x
    return Answer(x, result.fun, result.mip_dual_bound, timed_out)


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
