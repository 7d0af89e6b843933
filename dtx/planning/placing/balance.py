"""Cutting a row of positions into consecutive stages, exactly, by dynamic programming."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dtx.planning.cost.timing import Rates

Table: TypeAlias = NDArray[
    np.float64
]  # at [i, j], a figure of the stage with the positions from i to before j
SLACK = 1.1  # how much fuller than need be the fullest stage may get, for the sake of narrow cuts


class Amount(NamedTuple):
    """It counts once for a stage that has any of some positions, unless the stage has the `source` too."""

    size: float
    positions: Collection[int]
    source: int | None = None


def table_of(amounts: Iterable[Amount], count: int) -> Table:
    corners = np.zeros((count + 2, count + 2))
    for size, positions, source in amounts:
        points = sorted({*positions, *([] if source is None else [source])})
        for before, point in itertools.pairwise(
            [-1, *points]
        ):  # the stages whose first point this is
            if point != source:
                stop = (source if source is not None and source > point else count) + 1
                corners[before + 1, point + 1] += size
                corners[before + 1, stop] -= size
                corners[point + 1, point + 1] -= size
                corners[point + 1, stop] += size
    return np.maximum(corners.cumsum(0).cumsum(1)[:-1, :-1], 0)  # type: ignore[no-any-return]


class Cutting(NamedTuple):
    stages: list[int]  # of each position
    fits: bool
    fullest: float  # the largest share of the work or of the weights that a stage has
    cost: float


@dataclass(frozen=True)
class Loads:
    work: Table
    weights: Table
    received: Table
    given_work: Sequence[float]  # what the spec has placed on each stage
    given_weights: Sequence[float]

    def cut(self, room: Sequence[float], held: Collection[tuple[int, int]] = ()) -> Cutting | None:
        """First the fullest stage is made as light as can be. Then, within a slack, the stages are made even and
        quick. If the weights cannot stay within each stage's `room`, they exceed it as little as they can.

        `held` has positions with the stage that each must be on. None means that no consecutive stages allow that.
        """

        def excess(stage: int) -> Table:
            table: Table = np.maximum(self.weights + self.given_weights[stage] - room[stage], 0)
            for position in (position for position, own in held if own == stage):
                table[position + 1 :] = table[:, : position + 1] = np.inf
            return table

        def share(stage: int) -> Table:
            pairs = ((self.work, self.given_work), (self.weights, self.given_weights))
            shares = [
                (table + given[stage]) / max(table[0, -1] + sum(given), 1) for table, given in pairs
            ]
            return np.where(excess(stage) <= least_excess, np.maximum(*shares), np.inf)

        def cost(stage: int) -> Table:
            seconds = (
                self.work + self.given_work[stage]
            ) / Rates.flops + self.received / Rates.bandwidth
            return np.where(share(stage) <= fullest * SLACK, seconds**2, np.inf)

        if (least_excess := self._best(excess, np.maximum)[0]) == np.inf:
            return None
        fullest = self._best(share, np.maximum)[0]
        total, stages = self._best(cost, np.add)
        return Cutting(stages, not least_excess, fullest, total)

    def _best(self, price: Callable[[int], Table], combine: np.ufunc) -> tuple[float, list[int]]:
        count = len(self.work) - 1
        best, starts = np.array([0, *[np.inf] * count]), []
        for stage, given in enumerate(zip(self.given_work, self.given_weights, strict=True)):
            may_be_empty = stage >= count or any(given)
            totals = combine(best[:, None], price(stage))
            totals[np.tril_indices(count + 1, -may_be_empty)] = np.inf
            starts.append(totals.argmin(0))
            best = totals.min(0)
        stages, stop = [0] * count, count
        for stage in reversed(range(len(starts))):
            start = int(starts[stage][stop])
            stages[start:stop], stop = [stage] * (stop - start), start
        return float(best[-1]), stages
