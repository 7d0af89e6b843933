"""Divides a sequence of layers into consecutive, balanced stages, by dynamic programming.

A layer is known here only by its position in the sequence. The division is optimal.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dtx.ir import DType
from dtx.machine import ROUND_FIGURES, OpKind

# A figure for every possible stage: at [start, stop], that of the positions in range(start, stop).
Table: TypeAlias = NDArray[np.float64]

# How much fuller than necessary the fullest stage may get, so that less crosses stage boundaries.
SLACK = 1.1
# The round figures and not the machine's rates, so that a spec gives the same stages everywhere.
_FLOP_RATE = ROUND_FIGURES.rates.of(OpKind.PRODUCT, DType.float32)
_BANDWIDTH = ROUND_FIGURES.within_process.bandwidth


class Load(NamedTuple):
    """A cost that a stage pays once if it holds any of `positions`: arithmetic or bytes.

    A tensor that the stage receives is free if the stage also holds its `source`.
    """

    size: float
    positions: Collection[int]
    source: int | None = None  # for a tensor that is received, the position of its producer


def tabulate(loads: Iterable[Load], count: int) -> Table:
    """The total load of every possible stage of a sequence of `count` positions."""
    # A load adds to rectangles of the table. Only their corners are marked, and two cumulative sums
    # then fill them all in.
    corners = np.zeros((count + 2, count + 2))
    for size, positions, source in loads:
        points = set(positions)
        if source is not None:
            points.add(source)
        for previous, point in itertools.pairwise([-1, *sorted(points)]):
            if point == source:
                continue
            # The stages with previous < start <= point < stop <= last_stop.
            last_stop = source if source is not None and source > point else count
            corners[previous + 1, point + 1] += size
            corners[previous + 1, last_stop + 1] -= size
            corners[point + 1, point + 1] -= size
            corners[point + 1, last_stop + 1] += size
    table: Table = np.maximum(corners.cumsum(0).cumsum(1)[:-1, :-1], 0)
    return table


class Division(NamedTuple):
    """A division of the positions into stages."""

    stages: list[int]  # the stage of each position
    fits: bool  # no stage's weights exceed its budget
    # The smallest achievable maximum of the stages' shares of the work or the weights. The chosen
    # division may exceed it by `SLACK`.
    fullest: float
    cost: float  # the sum of the squares of the stages' times


@dataclass(frozen=True)
class StageLoads:
    """The loads of all possible stages, and those that the spec has already put on each stage."""

    work: Table
    weights: Table
    received: Table
    placed_work: Sequence[float]
    placed_weights: Sequence[float]

    def divide(
        self, weight_budgets: Sequence[float], required: Collection[tuple[int, int]] = ()
    ) -> Division | None:
        """The best division, by three goals in order of priority.

        1. Each stage's weights stay within its budget, or exceed it as little as possible.
        2. The fullest stage is as light as possible, give or take `SLACK`.
        3. The sum of the squares of the stages' times is least.

        `required` has pairs of a position and the stage that it must be on. The result is None if
        no consecutive stages allow that.
        """

        def excess(stage: int) -> Table:
            weights = self.weights + self.placed_weights[stage]
            table: Table = np.maximum(weights - weight_budgets[stage], 0)
            for position, required_stage in required:
                if required_stage == stage:
                    table[position + 1 :, :] = np.inf  # starts too late
                    table[:, : position + 1] = np.inf  # stops too early
            return table

        least_excess, _ = self._minimize(excess, np.maximum)
        if least_excess == np.inf:
            return None

        def share(stage: int) -> Table:
            of_work = _share_of_total(self.work, self.placed_work, stage)
            of_weights = _share_of_total(self.weights, self.placed_weights, stage)
            return np.where(excess(stage) <= least_excess, np.maximum(of_work, of_weights), np.inf)

        fullest, _ = self._minimize(share, np.maximum)

        def squared_seconds(stage: int) -> Table:
            computing = (self.work + self.placed_work[stage]) / _FLOP_RATE
            receiving = self.received / _BANDWIDTH
            return np.where(share(stage) <= fullest * SLACK, (computing + receiving) ** 2, np.inf)

        cost, stages = self._minimize(squared_seconds, np.add)
        return Division(stages, fits=least_excess == 0, fullest=fullest, cost=cost)

    def _minimize(
        self, cost_of_stage: Callable[[int], Table], combine: np.ufunc
    ) -> tuple[float, list[int]]:
        """The least maximum or sum of the stages' costs, and each position's stage under it."""
        count = len(self.work) - 1
        stage_count = len(self.placed_work)
        # At [stop], the least cost of giving the positions before `stop` to the stages so far.
        best = np.array([0, *[np.inf] * count])
        best_starts = []  # for each stage, its best start for each stop
        for stage in range(stage_count):
            totals = combine(best[:, None], cost_of_stage(stage))
            has_placed_load = self.placed_work[stage] != 0 or self.placed_weights[stage] != 0
            has_too_few_layers = stage >= count
            may_be_empty = has_too_few_layers or has_placed_load
            # Below the diagonal a stage would stop before it starts, and on it, it is empty.
            totals[np.tril_indices(count + 1, -1 if may_be_empty else 0)] = np.inf
            best_starts.append(totals.argmin(0))
            best = totals.min(0)

        stages = [0] * count
        stop = count
        for stage in reversed(range(stage_count)):
            start = int(best_starts[stage][stop])
            stages[start:stop] = [stage] * (stop - start)
            stop = start
        return float(best[-1]), stages


def _share_of_total(table: Table, placed: Sequence[float], stage: int) -> Table:
    """For every possible extent of a stage, its load as a fraction of the model's."""
    total: float = table[0, -1] + sum(placed)
    return (table + placed[stage]) / max(total, 1)
