"""Finds which of a signature's costs depend on guesses, so that a report can mark them as rough.

A guess is a number that costs need, and that neither the graph nor the spec gives: the size of an
input or of a data-dependent tensor, the iterations of a loop, the side that a branch takes, or the
entries of a table.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from dtx.ir import Dim, DType, Node, Table, dims
from dtx.ir.dims import Symbol
from dtx.planning.cost.costs import heaviest_side
from dtx.planning.cost.estimates import Estimate, Guess
from dtx.planning.cost.kinds import Cost
from dtx.planning.plan import FunctionPlan
from dtx.planning.table_sharing import HeldTable
from dtx.sharding import CostModel
from dtx.spec import BranchCounts
from dtx.spmd import Branch, Collective, Compute, Loop, Program, Sharded, Step

GuessSet = frozenset[Guess]
_NO_GUESSES: GuessSet = frozenset()


class Guesses:
    """The guesses behind one signature's costs."""

    def __init__(self, plan: FunctionPlan, tables: Mapping[Table, HeldTable]) -> None:
        program = plan.partitioned.program
        self._cost_model = plan.cost_model
        self._derivation = plan.estimate.derivation
        self._branch_guesses = _guesses_of_branches(program, plan.cost_model)
        self._tracer = _SizeTracer(plan.estimate, _guesses_of_inputs(plan), self._branch_guesses)
        self._amounts = {
            value.name: amount for value, amount in self._derivation.flat_sizes.items()
        }
        # The costs that each guess affects. The guesses are in the order in which a run meets them.
        self.affected_costs: dict[Guess, set[Cost]] = defaultdict(set)
        # For each step, the guesses behind the bytes that it holds or moves each time it runs.
        self.behind_sizes: dict[Step, GuessSet] = {}
        # For each step, the guesses behind how often it runs.
        self.behind_runs: dict[Step, GuessSet] = {}
        self.of_tables = frozenset(
            Guess("assume", table.name, held.entries, "entries of a table")
            for table, held in tables.items()
            if held.is_guess
        )
        self._record(self.of_tables | self._of_tensors(program.args), Cost.MEMORY)
        self._visit(program, _NO_GUESSES)

    def affect(self, cost: Cost) -> bool:
        """Whether any guess affects this cost."""
        return any(cost in costs for costs in self.affected_costs.values())

    def of_regions(self, step: Step) -> GuessSet:
        """The guesses behind the iterations of a loop, or behind the side that a branch takes."""
        node = step.node
        if isinstance(step, Loop):
            return self._tracer.of_size(self._derivation.loops[node].count.dim)
        if node in self._branch_guesses and node in self._derivation.branches:
            return frozenset([self._branch_guesses[node]])
        return _NO_GUESSES

    def _visit(self, program: Program, of_runs: GuessSet) -> None:
        """`of_runs` has the guesses behind how often this Program or region runs."""
        for step in program.steps:
            of_sizes = self._of_tensors((*step.inputs, *step.outputs))
            self.behind_sizes[step] = of_sizes
            self.behind_runs[step] = of_runs
            self._record(of_sizes, Cost.MEMORY)
            if isinstance(step, Collective) and self._cost_model.communicating_axes(step.axes):
                self._record(of_sizes | of_runs, Cost.TRAFFIC)
                self._record(of_runs, Cost.COLLECTIVES)
            elif isinstance(step, Compute) and step.inputs and not step.is_view:
                self._record(of_sizes | of_runs, Cost.WORK)
            for region in step.regions:
                self._visit(region, of_runs | self.of_regions(step))

    def _record(self, guesses: GuessSet, cost: Cost) -> None:
        for guess in sorted(guesses, key=lambda guess: guess.name):
            self.affected_costs[guess].add(cost)

    def _of_tensors(self, values: Iterable[Sharded]) -> GuessSet:
        sizes: list[Dim] = []
        for value in values:
            if value.dtype == DType.resource:
                continue
            sizes += value.dims
            sizes.append(self._amounts.get(value.name, 0))
            for need in value.explicit_indices.values():
                sizes += [run.count for runs in need.runs for run in runs]
        return self._tracer.of_sizes(sizes)


def _guesses_of_branches(program: Program, cost_model: CostModel) -> dict[Node, Guess]:
    """Unless the spec says how often a branch takes each side, it takes the heaviest."""
    guesses = {}
    for step in program.walk():
        node = step.node
        if isinstance(step, Branch) and node not in cost_model.region_runs:
            taken = heaviest_side(step, cost_model)
            sides = tuple(
                (node.region_name(side), 1 if side == taken else 0)
                for side in range(len(node.regions))
            )
            guesses[node] = Guess(
                "assume", node.name, BranchCounts(sides), "runs of each side of a branch"
            )
    return guesses


def _guesses_of_inputs(plan: FunctionPlan) -> dict[Symbol, Guess]:
    """For each dynamic size without a sample in the spec, the shape of the first input with it."""
    guesses: dict[Symbol, Guess] = {}
    for key, value in plan.function.inputs.items():
        shape = tuple(plan.cost_model.size(size) for size in value.dims)
        for symbol in dims.symbols(value.dims):
            if symbol not in plan.given_sizes:
                guesses.setdefault(symbol, Guess("samples", key, shape, "sizes of an input"))
    return guesses


class _SizeTracer:
    """Traces a symbolic size back to the guesses that its estimate depends on."""

    def __init__(
        self, estimate: Estimate, inputs: Mapping[Symbol, Guess], branches: Mapping[Node, Guess]
    ) -> None:
        self._estimate = estimate
        self._derivation = estimate.derivation
        self._size = estimate.evaluator().size
        self._inputs = inputs
        self._branches = branches
        self._by_size: dict[Dim, GuessSet] = {}
        self._by_symbol: dict[Symbol, GuessSet] = {}

    def of_sizes(self, sizes: Iterable[Dim]) -> GuessSet:
        return _NO_GUESSES.union(*map(self.of_size, sizes))

    def of_size(self, size: Dim) -> GuessSet:
        if size not in self._by_size:
            self._by_size[size] = _NO_GUESSES.union(*map(self._of_symbol, dims.symbols([size])))
        return self._by_size[size]

    def _of_symbol(self, symbol: Symbol) -> GuessSet:
        if symbol not in self._by_symbol:
            self._by_symbol[symbol] = self._trace(symbol)
        return self._by_symbol[symbol]

    def _trace(self, symbol: Symbol) -> GuessSet:
        estimate = self._estimate
        if symbol in self._derivation.formulas:
            return self.of_size(self._derivation.resolve(symbol.dim))
        if symbol in estimate.trip_count_of_index:
            return self._of_symbol(estimate.trip_count_of_index[symbol])
        loop = estimate.loop_of_trip_count.get(symbol)
        if loop is not None and loop not in estimate.assumed.iterations:
            return self._of_trip_count(loop)
        if symbol in self._derivation.branch_results:
            branch, sides = self._derivation.branch_results[symbol]
            of_sides = self.of_sizes(sides)
            return of_sides | {self._branches[branch]} if branch in self._branches else of_sides
        if estimate.is_guessed(symbol):
            return frozenset([self._guess_of_unknown(symbol)])
        if symbol in self._inputs:
            return frozenset([self._inputs[symbol]])
        return _NO_GUESSES

    def _of_trip_count(self, loop: Node) -> GuessSet:
        trips = self._derivation.loops[loop]
        of_bound = self.of_size(trips.bound or 0)
        if trips.is_exact:
            return of_bound
        what = "iterations of a loop"
        if trips.bound is not None:
            what = "iterations of a loop that may end sooner"
        return of_bound | {Guess("assume", loop.name, self._size(trips.count.dim), what)}

    def _guess_of_unknown(self, symbol: Symbol) -> Guess:
        """The guess for a symbol that only data decides. It covers all of the symbol's tensor."""
        tensor = self._derivation.unknowns[symbol]
        if symbol.kind == "element":
            known = {
                sibling.index: number
                for sibling, number in self._estimate.unknowns.items()
                if sibling.anchor is symbol.anchor
            }
            count = self._size(dims.product(tensor.dims))
            elements = tuple(known.get(index) for index in range(count))
            value = elements if tensor.rank else known[0]
            return Guess("assume", tensor.name, value, "value that decides a size")
        extent = tuple(max(self._size(size), 0) for size in self._derivation.extent(tensor))
        if tensor not in self._derivation.flat_sizes:
            return Guess("assume", tensor.name, extent, "shape that depends on data")
        what = "items of a list" if tensor.content_dtype else "elements, of unknown rank"
        return Guess("assume", tensor.name, extent[0], what)
