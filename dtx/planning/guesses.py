"""Which of a signature's costs rest on which guesses."""

import enum
from collections import defaultdict
from collections.abc import Iterable

from dtx.ir import Dim, DType, dims
from dtx.ir.dims import Symbol
from dtx.planning.cost.costs import heaviest_side
from dtx.planning.cost.estimates import Guess
from dtx.planning.plan import FunctionPlan
from dtx.spec import Runs
from dtx.spmd import Branch, Collective, Compute, Loop, Program, Sharded, Step

Doubt = frozenset[Guess]


class Cost(enum.StrEnum):
    MEMORY = "memory"
    WORK = "work"
    TRAFFIC = "traffic"
    COLLECTIVES = "collectives"


class Guesses:
    def __init__(self, plan: FunctionPlan) -> None:
        self._cost_model, self._derivation = plan.cost_model, plan.estimate.derivation
        steps = (step for step in plan.partitioned.program.walk() if isinstance(step, Branch))
        self._branches = {
            step.node: self._side(step) for step in steps if step.node not in self._cost_model.runs
        }
        self._of = plan.estimate.doubts(_of_inputs(plan), self._branches)
        self._amounts = {value.name: amount for value, amount in self._derivation.amounts.items()}
        self.costs: dict[Guess, set[Cost]] = defaultdict(set)  # in the order of the run
        self.sizes: dict[Step, Doubt] = {}  # behind the bytes that a step holds, or moves at a time
        self.runs: dict[Step, Doubt] = {}  # behind how often it runs
        self._note(self._of_tensors(plan.partitioned.program.args), Cost.MEMORY)
        self._follow(plan.partitioned.program, frozenset())

    def affect(self, cost: Cost) -> bool:
        return any(cost in costs for costs in self.costs.values())

    def _note(self, doubt: Doubt, *costs: Cost) -> None:
        for guess in sorted(doubt, key=lambda each: each.name):
            self.costs[guess].update(costs)

    def _of_tensors(self, values: Iterable[Sharded]) -> Doubt:
        sizes: list[Dim] = []
        for value in (value for value in values if value.dtype != DType.resource):
            sizes += [*value.dims, self._amounts.get(value.name, 0)]
            sizes += [
                run.count for need in value.ragged.values() for runs in need.runs for run in runs
            ]
        return frozenset().union(*map(self._of, sizes))

    def _follow(self, program: Program, around: Doubt) -> None:
        for step in program.steps:
            sizes = self.sizes[step] = self._of_tensors((*step.inputs, *step.outputs))
            self.runs[step] = around
            self._note(sizes, Cost.MEMORY)
            if isinstance(step, Collective) and self._cost_model.crossing(step.axes):
                self._note(sizes | around, Cost.TRAFFIC)
                self._note(around, Cost.COLLECTIVES)
            elif isinstance(step, Compute) and step.inputs and not step.view:
                self._note(sizes | around, Cost.WORK)
            inner = around | self.of_regions(step) if step.regions else around
            for region in step.regions:
                self._follow(region, inner)

    def of_regions(self, step: Step) -> Doubt:
        """Behind the turns of a loop, or the side that a branch takes."""
        node = step.node
        if isinstance(step, Loop):
            return self._of(self._derivation.loops[node].count.dim)
        return frozenset(
            [self._branches[node]]
            if node in self._branches and node in self._derivation.branches
            else ()
        )

    def _side(self, branch: Step) -> Guess:
        node, taken = branch.node, heaviest_side(branch, self._cost_model)
        runs = Runs(
            tuple((node.region_name(at), int(at == taken)) for at in range(len(node.regions)))
        )
        return Guess("assume", node.name, runs, "runs of each side of a branch")


def _of_inputs(plan: FunctionPlan) -> dict[Symbol, Guess]:
    found: dict[Symbol, Guess] = {}
    for key, value in plan.function.inputs.items():
        guess = Guess(
            "samples", key, tuple(map(plan.cost_model.size, value.dims)), "sizes of an input"
        )
        for symbol in dims.symbols(value.dims):
            if symbol not in plan.stated:
                found.setdefault(symbol, guess)
    return found
