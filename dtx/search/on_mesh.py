"""The search on one mesh: solve, pin, plan for real, and solve again if the real plan is over a limit."""

import time
from dataclasses import dataclass, replace

from dtx.planning.cost.timing import Rates
from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.search.ilp.candidates import Candidates
from dtx.search.ilp.formulation import Formulation
from dtx.search.ilp.pricing import Pricer
from dtx.search.ilp.problem import Budget
from dtx.search.ilp.repeats import representatives
from dtx.search.ilp.solver import Solution, Solver
from dtx.search.pinning import Attempt, Pinner

JOINT_AXES = 2  # the most that one program places; the options of an op multiply with each
_RETRIES = 4


@dataclass(frozen=True)
class Outcome:
    pinner: Pinner
    attempt: Attempt  # the fastest that fits, or else the smallest
    bound: float  # seconds that no candidate within the limits beats
    layouts: Attempt  # the same pins as the pinner plans them, without stages
    floor: float  # seconds, if all work were spread evenly and nothing sent


class MeshSearch:
    def __init__(
        self, resolved: ResolvedSpec, rates: Rates, budget: Budget, deadline: float
    ) -> None:
        self._resolved, self._rates, self._budget, self._deadline = (
            resolved,
            rates,
            budget,
            deadline,
        )
        self._candidates, self._pricer = Candidates(resolved), Pricer(rates)
        self._stages: list[Solver | Pinner] = []

    @property
    def timed_out(self) -> bool:
        return any(stage.timed_out for stage in self._stages)

    def run(self) -> Outcome | None:
        """None if the time ran out before anything was found."""
        is_joint = len(self._candidates.axes) <= JOINT_AXES
        if not is_joint:
            self._place_all_but_last()
        self._formulate()
        first = solution = self._solver.fastest(self._budget, self._stop())
        budget, tried = self._budget, []
        for _ in range(_RETRIES):
            if solution is None:
                break
            tried.append(self._realize(solution, self._budget))
            if tried[-1][1].fits:
                break
            budget = _tightened(budget, solution, tried[-1][1])
            solution = self._solver.fastest(budget, self._stop(), thorough=False)
        if not any(attempt.fits for _, attempt in tried):
            tried += self._smallest()
        if not tried:
            return None
        pinner, attempt = min(tried, key=lambda pair: pair[1].rank)
        solved = first.bound - self._formulation.slack if first and is_joint else 0
        return Outcome(
            pinner, attempt, max(solved, self._formulation.floor), attempt, self._formulation.floor
        )

    def _formulate(self) -> None:
        self._formulation = Formulation(
            self._resolved, self._candidates, self._pricer, self._budget
        )
        problem = self._formulation.problem
        self._solver = Solver(
            problem, representatives(problem, merge_layers=not self._formulation.is_small)
        )
        self._stages.append(self._solver)

    def _stop(self) -> float:
        """When the solver must stop, so that some time is left for finding the pins."""
        return self._deadline - (self._deadline - time.monotonic()) / 4

    def _realize(self, solution: Solution, budget: Budget) -> tuple[Pinner, Attempt]:
        pinner = Pinner(self._formulation, solution, self._rates, budget)
        self._stages.append(pinner)
        return pinner, pinner.realize(self._deadline)

    def _least(self, budget: Budget) -> Solution | None:
        """The choices that come nearest to limits that cannot be met."""
        leanest = (
            None if budget.memory is None else self._solver.leanest(budget.weights, self._stop())
        )
        return leanest or self._solver.lightest(self._stop())

    def _smallest(self) -> list[tuple[Pinner, Attempt]]:
        if (solution := self._least(self._budget)) is None:
            return []
        if self._budget.memory is not None and solution.weights <= (
            self._budget.weights or solution.weights
        ):
            as_lean = Budget(self._budget.weights, int(solution.memory))
            solution = self._solver.fastest(as_lean, self._stop(), thorough=False) or solution
        # With a limit that nothing meets, the pins are the same whichever limit was asked for.
        _, attempt = self._realize(
            solution, replace(self._budget, memory=self._budget.memory and 0)
        )
        pinner = Pinner(self._formulation, solution, self._rates, self._budget)
        return [(pinner, pinner.attempt(attempt.pins))]

    def _place_all_but_last(self) -> None:
        """With many axes, place the largest first, one at a time, each within its share of the limits."""
        candidates, mesh = self._candidates, self._resolved.mesh
        axes = sorted(candidates.axes, key=lambda axis: -mesh[axis])
        for count in range(1, len(axes)):
            candidates.settled = (*axes[: count - 1], *axes[count:])
            ways = mesh.ways(axes[count:])
            share = Budget(
                *(limit and limit * ways for limit in (self._budget.weights, self._budget.memory))
            )
            self._formulate()
            solution = self._solver.fastest(share, self._stop(), thorough=False)
            if solution := solution or self._least(share):
                candidates.earlier = self._formulation.places(solution.choices)
        candidates.settled = tuple(axes[:-1])


def _tightened(budget: Budget, solution: Solution, attempt: Attempt) -> Budget:
    """Ask for as much less as the real plan was over."""
    weights, memory = attempt.excess
    return Budget(
        int(solution.weights) - weights if weights else budget.weights,
        int(solution.memory) - memory if memory else budget.memory,
    )
