"""Induction variables: how a number changes over a loop's iterations, and when the loop ends.

Like `derivation.py`, this serves only the cost model, and may be approximate.
"""

import functools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from dtx.ir import Dim, dims
from dtx.ir.dims import Symbol

# A loop that allows this many iterations, and has another test, is meant to end by that test.
_UNREACHED_BOUND = 10**6


class KnownFormulas(Protocol):
    """The formulas that `derivation.py` has found so far."""

    def resolve(self, dim: Dim) -> Dim:
        """`dim` with the known formulas substituted."""

    def dependencies(self, sizes: Iterable[Dim]) -> set[Symbol]:
        """The symbols that these sizes depend on, however indirectly."""


@dataclass(frozen=True)
class TripCount:
    """The symbols for a loop's iterations, and what its condition says about their number."""

    index: Symbol  # the current iteration, from 0
    count: Symbol  # the number of iterations
    bound: Dim | None = None  # an upper bound, if a counter ends the loop
    is_exact: bool = False  # nothing else can end the loop, so the bound is the trip count

    def at_iteration(self, formula: Dim, iteration: Dim) -> Dim:
        """A formula with `iteration` in the place of the loop's index."""
        return dims.substitute(
            formula, lambda symbol: iteration if symbol == self.index else symbol.dim
        )


@dataclass(frozen=True)
class Recurrence:
    """A number that a loop carries, such as a counter or the size of a growing tensor."""

    current: Symbol  # at the start of an iteration
    initial: Dim
    next_value: Dim  # at the end of that iteration

    def closed_form(
        self, index: Symbol, carried: set[Symbol], inner_names: Container[str], known: KnownFormulas
    ) -> Dim | None:
        """The number in iteration `index`, for the updates `x += c` and `x = c`. Otherwise None.

        `c` may not depend on the symbols that the loop carries, `carried`. The `c` of `x += c` may
        depend on the tensors computed in the loop, `inner_names`, since costs use means, and means
        add up. That of `x = c` may not, since the last of several values is not their mean.
        """
        increment = self.next_value - self.current.dim
        if carried.isdisjoint(known.dependencies([increment])):
            return self.initial + increment * index.dim
        sources = known.dependencies([self.next_value])
        if all(symbol.anchor.name not in inner_names for symbol in sources):
            # `initial` in iteration 0, and `next_value` in all later ones.
            return self.initial + (self.next_value - self.initial) * dims.minimum(index.dim, 1)
        return None


@dataclass(frozen=True)
class LoopCondition:
    """The tests that must all hold for a loop to continue."""

    # A test holds while its margin is above 0: `i < n` has the margin `n - i`. None stands for a
    # test that compares no integers.
    margins: Sequence[Dim | None]
    inner_names: Container[str]  # of the tensors that are computed in the loop

    def with_bound(self, trips: TripCount, known: KnownFormulas) -> TripCount:
        """`trips` with the upper bound that the loop's counters set, if they set one."""
        bounds = []
        for margin in self.margins:
            if margin is not None:
                bound = self._counter_bound(known.resolve(margin), trips, known)
                if bound is not None:
                    bounds.append(bound)
        if not bounds:
            return trips
        lowest = functools.reduce(dims.minimum, bounds)
        is_exact = len(bounds) == len(self.margins)
        is_only_a_safety_limit = not is_exact and dims.at_most(_UNREACHED_BOUND, lowest)
        if is_only_a_safety_limit:
            return trips
        return replace(trips, bound=lowest, is_exact=is_exact)

    def _counter_bound(self, margin: Dim, trips: TripCount, known: KnownFormulas) -> Dim | None:
        """The iterations until a margin is used up, if it falls by the same step in each."""
        initial = trips.at_iteration(margin, 0)
        step = dims.quotient(initial - margin, trips.index.dim)
        if not step or not dims.at_most(0, step):
            return None
        # Data means a tensor's elements, or the size of a tensor that the loop computes.
        depends_on_data = any(
            symbol.kind == "element" or symbol.anchor.name in self.inner_names
            for symbol in dims.symbols([margin])
        )
        if depends_on_data or trips.count in known.dependencies([initial, step]):
            return None
        return dims.maximum((initial + step - 1) // step, 0)
