"""A number for every size and count of one signature: derived, stated, or else guessed."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dtx.analysis.derivation import Derivation
from dtx.ir import Dim, Function, Node, PartialShape, Shape, Value, dims
from dtx.ir.dims import Sample, Symbol
from dtx.planning.cost.assumptions import Assumed
from dtx.sharding import CostModel, Mesh
from dtx.spec import Amount

Turn = Callable[
    [int], int
]  # given how many turns a loop makes, the one at which its sizes are taken

_MOST_TURNS = 16  # at which costs are counted, where sizes change from turn to turn
_GOLDEN = (math.sqrt(5) - 1) / 2
_STEPS = [0, *(1 << bits for bits in range(36))]  # at which an element that decides a size is tried
_FACTORS = [1 << bits for bits in range(1, 11)]  # by which a guess that is too small is raised


@dataclass(frozen=True)
class Guess:
    """A size or a count that nobody stated, as a spec would state it."""

    section: str
    name: str
    value: Amount
    what: str


def _middle(count: int) -> int:
    return count // 2


def _spread(at: int, among: int, count: int) -> int:
    """One turn from each equal share of a loop. They mirror each other, and fall in step with no period."""
    if 2 * at >= among:
        return count - 1 - _spread(among - 1 - at, among, count)
    return int((at + (at + 1) * _GOLDEN % 1) * count / among)


class Estimate:
    def __init__(
        self,
        derivation: Derivation,
        assumed: Assumed,
        sample: Sample,
        mesh: Mesh,
        decides: bool = False,
    ) -> None:
        self._decides = decides
        self.derivation, self._assumed, self._sample, self._mesh = derivation, assumed, sample, mesh
        self._indices = {turns.index: turns for turns in derivation.loops.values()}
        self._counts = {turns.count: node for node, turns in derivation.loops.items()}
        self._free: dict[Symbol, int] = {}
        self._stated: set[Symbol] = set()
        for symbol, holder in derivation.unknowns.items():
            stated = assumed.elements[holder][symbol.index] if holder in assumed.elements else None
            usual = 1 if holder in derivation.amounts else dims.UNSAMPLED_SIZE
            self._free[symbol] = usual if stated is None else stated
            self._stated |= set() if stated is None else {symbol}
        for value in (value for value in derivation.tensors if value in assumed.extents):
            self._fit(derivation.extent(value), assumed.extents[value])
        self._outgrow_windows()
        self.cost_model = self._cost_model(_middle)

    def across_iterations(self) -> list[CostModel]:
        """Meters over which a cost is averaged. One will do unless a size changes from turn to turn."""
        among = min(
            max((math.ceil(self.cost_model.runs[loop][1]) for loop in self._changing), default=0),
            _MOST_TURNS,
        )
        return [self._cost_model(functools.partial(_spread, at, among)) for at in range(among)] or [
            self.cost_model
        ]

    def at_extremes(self) -> list[CostModel]:
        """Meters at which memory may peak."""
        if not self._changing:
            return [self.cost_model]
        sizes = {size for value in self.derivation.tensors for size in value.dims}
        fullest = max(
            self.across_iterations(), key=lambda cost_model: sum(map(cost_model.size, sizes))
        )
        return [self._cost_model(lambda count: count - 1), self._cost_model(lambda _: 0), fullest]

    @functools.cached_property
    def _changing(self) -> list[Node]:
        """The loops on whose turn a size depends, or the length of another loop."""
        derivation = self.derivation
        sizes = [size for value in derivation.tensors for size in derivation.extent(value)]
        symbols = derivation.behind(
            [*sizes, *(turns.most or 0 for turns in derivation.loops.values())]
        )
        return [loop for loop, turns in derivation.loops.items() if turns.index in symbols]

    def _cost_model(self, turn: Turn) -> CostModel:
        size, derivation, assumed = self._sizes(turn), self.derivation, self._assumed
        symbols = (*self._free, *derivation.choices, *derivation.meanings)
        sample = {**self._sample, **{symbol: size(symbol.dim) for symbol in symbols}}
        amounts = {value.name: max(size(amount), 0) for value, amount in derivation.amounts.items()}
        turns = {
            node: assumed.iterations.get(node, size(each.count.dim))
            for node, each in derivation.loops.items()
        }
        runs: dict[Node, Sequence[float]] = {
            node: (count + 1, count) for node, count in turns.items()
        }
        runs |= {
            node: [each / max(sum(sides), 1) for each in sides]
            for node, sides in assumed.runs.items()
        }
        return CostModel(self._mesh, sample, amounts, runs, self._decides)

    def _sizes(self, turn: Turn, trial: Sample | None = None) -> Callable[[Dim], int]:
        derivation, assumed = self.derivation, self._assumed

        @functools.cache
        def number(symbol: Symbol) -> int:
            if symbol in derivation.meanings:
                return size(derivation.meanings[symbol])
            if symbol in self._indices:
                return max(turn(number(self._indices[symbol].count)), 0)
            if (loop := self._counts.get(symbol)) is not None:
                most = derivation.loops[loop].most
                return round(assumed.iterations.get(loop, 1 if most is None else size(most)))
            if symbol in derivation.choices:
                branch, sides = derivation.choices[symbol]
                if not any(runs := assumed.runs.get(branch, ())):
                    return max(map(size, sides))
                return round(
                    sum(size(side) * count for side, count in zip(sides, runs, strict=True))
                    / sum(runs)
                )
            if symbol.count and symbol not in self._stated:
                return size(symbol.count.usual)
            # An element that decides no size is a position, and 0 is within any range.
            return (trial or {}).get(symbol, self._sample.get(symbol, self._free.get(symbol, 0)))

        def size(dim: Dim) -> int:
            return dims.evaluate(dims.substitute(dim, number), {})

        return size

    def _fit(self, extent: Shape, wanted: Sequence[int | None]) -> None:
        """Set the free symbols that are not yet stated so that these sizes come nearest to those that are wanted."""

        def size_with(dim: Dim, symbol: Symbol, number: int) -> int:
            return self._sizes(_middle, {symbol: number})(dim)

        def error(symbol: Symbol, number: int) -> int:
            return sum(abs(size_with(dim, symbol, number) - goal) for dim, goal in goals)

        goals = [(dim, goal) for dim, goal in zip(extent, wanted, strict=False) if goal is not None]
        behind = self.derivation.behind(dim for dim, _ in goals)
        symbols = [
            symbol for symbol in self._free if symbol in behind and symbol not in self._stated
        ]
        self._stated.update(symbols)
        for symbol in symbols * min(len(symbols), 2):
            sizes = (functools.partial(size_with, dim, symbol) for dim, _ in goals)
            found = [
                number
                for size, (_, goal) in zip(sizes, goals, strict=True)
                for number in _nearest(size, goal)
            ]
            self._free[symbol] = min(
                [self._free[symbol], *found], key=functools.partial(error, symbol)
            )

    def _outgrow_windows(self) -> None:
        """Double the guesses behind a negative size, as of an image that is smaller than a convolution's window."""
        unstated = self._free.keys() - self._stated
        if not unstated:
            return
        size = self._sizes(_middle)
        extents = (
            dim for value in self.derivation.tensors for dim in self.derivation.extent(value)
        )
        for dim in dict.fromkeys(extents):
            if size(dim) >= 0:
                continue
            guessed = self.derivation.behind([dim]) & unstated
            for factor in _FACTORS:
                larger = {symbol: max(self._free[symbol], 1) * factor for symbol in guessed}
                if self._sizes(_middle, larger)(dim) > 0:
                    self._free |= larger
                    size = self._sizes(_middle)
                    break

    def is_counted(self, loop: Node) -> bool:
        """Whether its turns are stated, or follow from sizes."""
        return loop in self._assumed.iterations or self.derivation.loops[loop].is_exact

    def doubts(
        self, inputs: Mapping[Symbol, Guess], branches: Mapping[Node, Guess]
    ) -> Callable[[Dim], frozenset[Guess]]:
        """A function that gives the guesses behind a size, given those behind the inputs' sizes and the branches."""
        derivation, size = self.derivation, self._sizes(_middle)

        @functools.cache
        def of_symbol(symbol: Symbol) -> frozenset[Guess]:
            if symbol in derivation.meanings:
                return of(derivation.resolve(symbol.dim))
            if symbol in self._indices:
                return of_symbol(self._indices[symbol].count)
            if (
                loop := self._counts.get(symbol)
            ) is not None and loop not in self._assumed.iterations:
                turns = derivation.loops[loop]
                what = (
                    "turns of a loop"
                    if turns.most is None
                    else "turns of a loop that may end sooner"
                )
                own = () if turns.is_exact else [Guess("assume", loop.name, size(symbol.dim), what)]
                return of(turns.most or 0).union(own)
            if symbol in derivation.choices:
                branch, sides = derivation.choices[symbol]
                return frozenset([branches[branch]] if branch in branches else ()).union(
                    *map(of, sides)
                )
            if symbol in self._free and symbol not in self._stated:
                return frozenset([self._guess(symbol, size)])
            return frozenset([inputs[symbol]] if symbol in inputs else ())

        @functools.cache
        def of(dim: Dim) -> frozenset[Guess]:
            return frozenset().union(*map(of_symbol, dims.symbols([dim])))

        return of

    def _guess(self, symbol: Symbol, size: Callable[[Dim], int]) -> Guess:
        holder = self.derivation.unknowns[symbol]
        if symbol.kind == "element":
            known = {
                each.index: number
                for each, number in self._free.items()
                if each.anchor is symbol.anchor
            }
            elements = tuple(known.get(at) for at in range(size(dims.product(holder.dims))))
            return Guess(
                "assume",
                holder.name,
                elements if holder.rank else known[0],
                "value that decides a size",
            )
        extent = tuple(max(size(each), 0) for each in self.derivation.extent(holder))
        if holder not in self.derivation.amounts:
            return Guess("assume", holder.name, extent, "shape that depends on data")
        what = "items of a list" if holder.held else "elements, of unknown rank"
        return Guess("assume", holder.name, extent[0], what)


def unranked_inputs(
    function: Function, stated: Mapping[Value, PartialShape]
) -> dict[Value, tuple[int]]:
    """The elements of each input of unknown rank that has a sample."""
    shapes = {value: stated.get(value) for value in function.graph.args if value.shape is None}
    return {
        v: (math.prod(each or 0 for each in s),)
        for v, s in shapes.items()
        if s is not None and None not in s
    }


def _nearest(size: Callable[[int], int], goal: int) -> list[int]:
    """The numbers around the first at which a size crosses the goal; if it never does, the one that comes nearest."""
    for low, high in itertools.pairwise(_STEPS):
        if (is_below := size(low) < goal) != (size(high) < goal):
            found = low + bisect.bisect_left(
                range(low, high), True, key=lambda each: (size(each) < goal) != is_below
            )
            return [found, found - 1]
    return [min(_STEPS, key=lambda each: abs(size(each) - goal))]
