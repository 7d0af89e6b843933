"""Searches the layouts on one mesh.

It solves the integer program, finds pins for the solution, and plans the model with those. If that
real plan is over a limit, it solves again with a tighter one.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.search.attempts import Attempt, Excess, Pins, Setting
from dtx.search.deadline import Deadline, TimeIsUp
from dtx.search.ilp.building import formulate
from dtx.search.ilp.candidates import Candidates
from dtx.search.ilp.pricing import Pricer
from dtx.search.ilp.problem import Budget
from dtx.search.ilp.solver import Solution, Solver
from dtx.search.pinning import Pinner

# The most axes that one integer program assigns. An op's options multiply with each further axis.
MAX_JOINT_AXES = 2
_MAX_TRIES = 4


class _Pinned(NamedTuple):
    pinner: Pinner
    attempt: Attempt


@dataclass(frozen=True)
class Outcome:
    """The result of the search on one mesh."""

    attempt: Attempt  # The fastest that fits, or else the smallest.
    # The solver's layouts, as planned without stages, places or tiles. None if none were sought.
    solved: _Pinned | None = None

    def fewest_pins(self, deadline: Deadline) -> Pins:
        """Its pins without those that propagation makes unnecessary."""
        if self.solved is None:
            return self.attempt.pins
        return self.solved.pinner.prune(self.solved.attempt, deadline).pins


class MeshSearch:
    """The search on a mesh without stages or places. `run` may be called once."""

    def __init__(self, resolved: ResolvedSpec, setting: Setting, budget: Budget) -> None:
        self._resolved = resolved
        self._setting = setting
        self._budget = budget
        self._pricer = Pricer(setting.topology, setting.deadline.check)
        self._solvers: list[Solver] = []

    def run(self) -> Outcome | None:
        """Returns None if nothing was found in time, or if no layouts agree with the pins."""
        resolved = self._resolved
        if resolved.mesh.devices == 1:
            return Outcome(
                self._setting.attempt(resolved.analysis, resolved.spec, {}, self._budget)
            )
        try:
            tried = self._solve_and_pin()
        except TimeIsUp:
            return None
        if any(solver.timed_out for solver in self._solvers):
            self._setting.deadline.record_hit()
        best = min(tried, key=lambda pinned: pinned.attempt.rank, default=None)
        return Outcome(best.attempt, best) if best else None

    def _solve_and_pin(self) -> list[_Pinned]:
        self._setting.deadline.check()
        self._candidates = Candidates(self._resolved)
        if len(self._candidates.axes) > MAX_JOINT_AXES:
            self._assign_all_axes_but_last()
        self._formulate()
        fastest = self._solver.fastest(self._budget, self._solver_deadline())
        tried = self._pin_until_it_fits(fastest)
        if not any(pinned.attempt.fits for pinned in tried):
            smallest = self._smallest()
            if smallest:
                tried.append(smallest)
        return tried

    def _formulate(self) -> None:
        """Builds the Problem and its solver from the current candidates."""
        self._formulation = formulate(self._resolved, self._candidates, self._pricer, self._budget)
        self._solver = Solver(self._formulation.problem, self._formulation.representatives())
        self._solvers.append(self._solver)

    def _solver_deadline(self) -> float:
        """Leaves a quarter of the remaining time for finding the pins."""
        return self._setting.deadline.part(3 / 4).at

    def _quick_solution(self, budget: Budget) -> Solution | None:
        return self._solver.fastest(budget, self._solver_deadline(), thorough=False)

    def _find_pins(self, solution: Solution, budget: Budget) -> _Pinned:
        pinner = Pinner(self._formulation, solution, self._setting, budget)
        return _Pinned(pinner, pinner.find_pins())

    def _pin_until_it_fits(self, solution: Solution | None) -> list[_Pinned]:
        """Pins a solution, and then ones for tighter limits for as long as the plan is over."""
        tried = []
        solver_budget = self._budget
        for _ in range(_MAX_TRIES):
            if solution is None:
                break
            pinned = self._find_pins(solution, self._budget)
            tried.append(pinned)
            if pinned.attempt.fits:
                break
            solver_budget = _tightened(solver_budget, solution, pinned.attempt.excess)
            solution = self._quick_solution(solver_budget)
        return tried

    def _nearest_to_limits(self, budget: Budget) -> Solution | None:
        """The choices that come nearest to limits that cannot be met."""
        solution = None
        if budget.memory is not None:
            solution = self._solver.least_memory(budget.weights, self._solver_deadline())
        return solution or self._solver.least_weights(self._solver_deadline())

    def _smallest(self) -> _Pinned | None:
        """The plan that takes the least memory, for when no other has fitted."""
        budget = self._budget
        solution = self._nearest_to_limits(budget)
        if solution is None:
            return None
        pinning_budget = budget
        if budget.memory is not None:
            if not budget.weights or solution.weights <= budget.weights:
                equally_small = replace(budget, memory=int(solution.memory))
                solution = self._quick_solution(equally_small) or solution
            # A limit that nothing meets gives the same pins, whichever limit the user asked for.
            pinning_budget = replace(budget, memory=0)
        pins = self._find_pins(solution, pinning_budget).attempt.pins
        pinner = Pinner(self._formulation, solution, self._setting, budget)
        return _Pinned(pinner, pinner.attempt(pins))

    def _assign_all_axes_but_last(self) -> None:
        """Assigns axes one at a time, the largest first, and leaves only the smallest open.

        Each round's limits are looser by the factor that the remaining axes can still save.
        """
        candidates = self._candidates
        mesh = self._resolved.mesh
        axes = sorted(candidates.axes, key=lambda axis: -mesh[axis])
        for position, open_axis in enumerate(axes[:-1]):
            candidates.frozen_axes = tuple(axis for axis in axes if axis != open_axis)
            budget = self._budget.times(mesh.ways(axes[position + 1 :]))
            self._formulate()
            solution = self._quick_solution(budget) or self._nearest_to_limits(budget)
            if solution:
                candidates.earlier_targets = self._formulation.axis_targets(solution.choices)
        candidates.frozen_axes = tuple(axes[:-1])


def _tightened(budget: Budget, solution: Solution, excess: Excess) -> Budget:
    """Lowers each exceeded limit to the solution's own figure, less the real plan's excess."""
    return Budget(
        weights=int(solution.weights) - excess.weights if excess.weights else budget.weights,
        memory=int(solution.memory) - excess.memory if excess.memory else budget.memory,
    )
