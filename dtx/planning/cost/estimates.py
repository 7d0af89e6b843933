"""Gives a number to every symbolic size and trip count of one function, for counting costs.

`analysis/derivation.py` has restated the sizes that are read at run time in terms of the inputs'
sizes, each loop's iteration, and a few unknowns that only data decides. Here the inputs' sizes come
from the sample, and the unknowns from the spec's `assume` section or else from a guess.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dtx.analysis.derivation import SizeFormulas
from dtx.ir import Dim, Function, Node, PartialShape, Shape, Value, dims
from dtx.ir.dims import Sample, Symbol
from dtx.planning.cost.assumptions import Assumed
from dtx.sharding import CostModel, Mesh
from dtx.spec import Amount

# Given a loop's trip count, picks the iteration at which the sizes inside the loop are evaluated.
PickIteration = Callable[[int], int]

# If sizes change between iterations, costs are averaged over at most this many.
_MOST_SAMPLED_ITERATIONS = 16
_GOLDEN_FRACTION = (math.sqrt(5) - 1) / 2
# The values at which an unknown is tried, to bracket the one that gives a wanted size.
_PROBES = [0, *(2**power for power in range(36))]
# The factors by which a guess that is too small is raised.
_GROWTH_FACTORS = [2**power for power in range(1, 11)]


@dataclass(frozen=True)
class Guess:
    """A size or a count that the spec lacks, in the form of the entry that would give it."""

    section: str  # of the spec
    name: str
    value: Amount
    what: str  # a description for the user


def _first(trip_count: int) -> int:
    return 0


def _middle(trip_count: int) -> int:
    return trip_count // 2


def _last(trip_count: int) -> int:
    return trip_count - 1


def _stratified(index: int, strata: int, trip_count: int) -> int:
    """An iteration from the `index`th of `strata` equal ranges of a loop.

    The picks are symmetric about the middle, so a size that grows linearly averages exactly. Their
    offsets follow the golden ratio, so they do not fall in step with any period.
    """
    if 2 * index >= strata:
        return trip_count - 1 - _stratified(strata - 1 - index, strata, trip_count)
    offset = (index + 1) * _GOLDEN_FRACTION % 1
    return int((index + offset) * trip_count / strata)


class Estimate:
    """The numbers for one function's symbols, and the cost models that use them.

    `decides` is passed on to those cost models.
    """

    def __init__(
        self,
        derivation: SizeFormulas,
        assumed: Assumed,
        sample: Sample,
        mesh: Mesh,
        decides: bool = False,
    ) -> None:
        self.derivation = derivation
        self.assumed = assumed
        self.sample = sample
        self._mesh = mesh
        self._decides = decides
        # Each loop has one symbol for the index of its current iteration, and one for its count.
        self.trip_count_of_index = {trips.index: trips.count for trips in derivation.loops.values()}
        self.loop_of_trip_count = {trips.count: loop for loop, trips in derivation.loops.items()}
        self.unknowns: dict[Symbol, int] = {}  # the number for each symbol that only data decides
        self.given_unknowns: set[Symbol] = set()  # those whose number follows from the spec
        self._initialize_unknowns()
        for value in derivation.dynamic_tensors:
            if value in assumed.extents:
                self._fit_unknowns(derivation.extent(value), assumed.extents[value])
        self._raise_guesses_that_are_too_small()
        # With each loop at its middle iteration.
        self.cost_model = self._cost_model_at(_middle)

    def evaluator(self, overrides: Sample | None = None) -> SizeEvaluator:
        """Evaluates sizes at each loop's middle iteration, with `overrides` for some unknowns."""
        return SizeEvaluator(self, _middle, overrides or {})

    def is_guessed(self, symbol: Symbol) -> bool:
        """Whether the symbol is an unknown for which the spec gives no number."""
        return symbol in self.unknowns and symbol not in self.given_unknowns

    def has_known_trip_count(self, loop: Node) -> bool:
        """Whether a loop's trip count is given in the spec, or follows from sizes."""
        return loop in self.assumed.iterations or self.derivation.loops[loop].is_exact

    @functools.cached_property
    def cost_models_to_average(self) -> list[CostModel]:
        """Cost models at several iterations. One is enough if no size depends on them."""
        trip_counts = [
            math.ceil(self.cost_model.region_runs[loop][1]) for loop in self._changing_loops
        ]
        strata = min(max(trip_counts, default=0), _MOST_SAMPLED_ITERATIONS)
        if strata <= 0:
            return [self.cost_model]
        return [
            self._cost_model_at(functools.partial(_stratified, index, strata))
            for index in range(strata)
        ]

    def cost_models_for_peak(self) -> list[CostModel]:
        """Cost models at the iterations in which memory may peak."""
        if at_peak := self.assumed.at_peak():
            largest_case = Estimate(self.derivation, at_peak, self.sample, self._mesh)
            return largest_case.cost_models_for_peak()
        if not self._changing_loops:
            return [self.cost_model]
        sizes = {size for value in self.derivation.dynamic_tensors for size in value.dims}
        largest = max(
            self.cost_models_to_average, key=lambda cost_model: sum(map(cost_model.size, sizes))
        )
        return [self._cost_model_at(_last), self._cost_model_at(_first), largest]

    @functools.cached_property
    def _changing_loops(self) -> list[Node]:
        """The loops on whose iteration a size, or another loop's trip count, depends."""
        derivation = self.derivation
        sizes = [size for value in derivation.dynamic_tensors for size in derivation.extent(value)]
        bounds = [trips.bound or 0 for trips in derivation.loops.values()]
        symbols = derivation.dependencies([*sizes, *bounds])
        return [loop for loop, trips in derivation.loops.items() if trips.index in symbols]

    def _cost_model_at(self, pick_iteration: PickIteration) -> CostModel:
        derivation = self.derivation
        size = SizeEvaluator(self, pick_iteration, {}).size
        sample = dict(self.sample)
        for symbol in (*self.unknowns, *derivation.branch_results, *derivation.formulas):
            sample[symbol] = size(symbol.dim)
        amounts = {
            value.name: max(size(amount), 0) for value, amount in derivation.flat_sizes.items()
        }
        runs: dict[Node, Sequence[float]] = {}
        for loop, trips in derivation.loops.items():
            iterations = self.assumed.iterations.get(loop, size(trips.count.dim))
            runs[loop] = (iterations + 1, iterations)  # of the condition, and of the body
        for branch, side_counts in self.assumed.runs.items():
            total = max(sum(side_counts), 1)
            runs[branch] = [count / total for count in side_counts]
        return CostModel(self._mesh, sample, amounts, runs, self._decides)

    def _initialize_unknowns(self) -> None:
        for symbol, tensor in self.derivation.unknowns.items():
            elements = self.assumed.elements.get(tensor)
            given = None if elements is None else elements[symbol.index]
            if given is not None:
                self.unknowns[symbol] = given
                self.given_unknowns.add(symbol)
            elif tensor in self.derivation.flat_sizes:
                self.unknowns[symbol] = 1
            else:
                self.unknowns[symbol] = dims.UNSAMPLED_SIZE

    def _fit_unknowns(self, extent: Shape, wanted: Sequence[int | None]) -> None:
        """Sets the guessed unknowns behind a tensor's sizes, to bring those near to `wanted`."""
        goals = [(dim, goal) for dim, goal in zip(extent, wanted, strict=False) if goal is not None]
        behind = self.derivation.dependencies(dim for dim, _ in goals)
        symbols = [s for s in self.unknowns if s in behind and s not in self.given_unknowns]
        self.given_unknowns.update(symbols)
        # They are fitted one at a time. Several may depend on each other, and get a second round.
        for _ in range(min(len(symbols), 2)):
            for symbol in symbols:
                self.unknowns[symbol] = self._best_number(symbol, goals)

    def _best_number(self, symbol: Symbol, goals: Sequence[tuple[Dim, int]]) -> int:
        """The number for one unknown that brings some sizes nearest to their goals."""

        def size_with(dim: Dim, number: int) -> int:
            return self.evaluator({symbol: number}).size(dim)

        def error(number: int) -> int:
            return sum(abs(size_with(dim, number) - goal) for dim, goal in goals)

        candidates = [self.unknowns[symbol]]
        for dim, goal in goals:
            candidates += _numbers_near_goal(functools.partial(size_with, dim), goal)
        return min(candidates, key=error)

    def _raise_guesses_that_are_too_small(self) -> None:
        """Doubles the guesses behind a negative size, as of an image smaller than a filter."""
        guessed = self.unknowns.keys() - self.given_unknowns
        if not guessed:
            return
        derivation = self.derivation
        evaluator = self.evaluator()
        sizes = (size for value in derivation.dynamic_tensors for size in derivation.extent(value))
        for size in dict.fromkeys(sizes):
            if evaluator.size(size) >= 0:
                continue
            symbols = derivation.dependencies([size]) & guessed
            for factor in _GROWTH_FACTORS:
                larger = {symbol: max(self.unknowns[symbol], 1) * factor for symbol in symbols}
                if self.evaluator(larger).size(size) > 0:
                    self.unknowns |= larger
                    evaluator = self.evaluator()
                    break


class SizeEvaluator:
    """Evaluates symbolic sizes under an Estimate, with each loop at one chosen iteration."""

    def __init__(
        self, estimate: Estimate, pick_iteration: PickIteration, overrides: Sample
    ) -> None:
        self._estimate = estimate
        self._pick_iteration = pick_iteration
        self._overrides = overrides
        self._numbers: dict[Symbol, int] = {}

    def size(self, dim: Dim) -> int:
        return dims.evaluate(dims.substitute(dim, self._number), {})

    def _number(self, symbol: Symbol) -> int:
        if symbol not in self._numbers:
            self._numbers[symbol] = self._evaluate(symbol)
        return self._numbers[symbol]

    def _evaluate(self, symbol: Symbol) -> int:
        estimate = self._estimate
        if symbol in estimate.derivation.formulas:
            return self.size(estimate.derivation.formulas[symbol])
        if symbol in estimate.trip_count_of_index:
            trip_count = self._number(estimate.trip_count_of_index[symbol])
            return max(self._pick_iteration(trip_count), 0)
        if symbol in estimate.loop_of_trip_count:
            return self._trip_count(estimate.loop_of_trip_count[symbol])
        if symbol in estimate.derivation.branch_results:
            return self._size_after_branch(*estimate.derivation.branch_results[symbol])
        if symbol.count and symbol not in estimate.given_unknowns:
            return self.size(symbol.count.usual)
        for numbers in (self._overrides, estimate.sample, estimate.unknowns):
            if symbol in numbers:
                return numbers[symbol]
        # An element that decides no size is a position, and 0 is within any range.
        return 0

    def _trip_count(self, loop: Node) -> int:
        """The spec's number, or else the most that the loop's counter allows, or else 1."""
        bound = self._estimate.derivation.loops[loop].bound
        default = 1 if bound is None else self.size(bound)
        return round(self._estimate.assumed.iterations.get(loop, default))

    def _size_after_branch(self, branch: Node, side_sizes: Sequence[Dim]) -> int:
        """The mean over the sides if the spec says how often each runs, and else the largest."""
        side_counts = self._estimate.assumed.runs.get(branch, ())
        if not any(side_counts):
            return max(map(self.size, side_sizes))
        total = sum(
            self.size(size) * count for size, count in zip(side_sizes, side_counts, strict=True)
        )
        return round(total / sum(side_counts))


def unranked_inputs(
    function: Function, sample_shapes: Mapping[Value, PartialShape]
) -> dict[Value, tuple[int]]:
    """The number of elements of each input of unknown rank that has a complete sample shape."""
    amounts = {}
    for value in function.graph.args:
        shape = sample_shapes.get(value)
        if value.shape is None and shape is not None and None not in shape:
            amounts[value] = (math.prod(size for size in shape if size is not None),)
    return amounts


def _numbers_near_goal(size: Callable[[int], int], goal: int) -> list[int]:
    """The two numbers between which `size` first crosses the goal, or else the nearest probe."""

    def is_below(number: int) -> bool:
        return size(number) < goal

    for low, high in itertools.pairwise(_PROBES):
        starts_below = is_below(low)
        if is_below(high) != starts_below:
            offset = bisect.bisect_left(
                range(low, high), True, key=lambda number: is_below(number) != starts_below
            )
            return [low + offset, low + offset - 1]
    return [min(_PROBES, key=lambda number: abs(size(number) - goal))]
