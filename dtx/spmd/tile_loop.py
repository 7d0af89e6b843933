"""The step in which each device goes through its blocks tile by tile.

    %9: float32[1, H, W, 1] = Tiles(x, w0, w1)
      body()
        %0: float32[1, a, W, 1] = Slice(x)      # a tile, with the margins of both convolutions
        %1: float32[1, b, W, 32] = Conv2D(%0, w0)
        %2: float32[1, c, W, 1] = Conv2D(%1, w1)
        return %2

A tensor of the body has the tile's length in its shape, where the model's has the dimension's.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dtx.ir import Dim
from dtx.ir.tile_sizes import TileIndex
from dtx.sharding import Axes, CostModel, IndexRun, Reducer
from dtx.spmd.program import Program, Step


@dataclass(frozen=True)
class TileCounter:
    """Counts the tiles along one dimension."""

    index: TileIndex
    # The number of tiles of each block along `axes`. A short block has fewer than were asked for.
    counts: Sequence[Dim]
    axes: Axes
    # For costs: a block's length over that of its largest tile.
    usual: float


@dataclass(frozen=True)
class TileWrite:
    """How a tile that the body returns becomes part of one of the loop's results."""

    runs: Mapping[int, IndexRun]  # where it lies in the device's block, by dimension
    reducer: Reducer | None  # set if it is a partial result, to be combined with what lies there


@dataclass(eq=False)
class TileLoop(Step):
    """Runs its one region for each tile, one tile at a time. No data moves inside it.

    Its inputs are all that the region reads from outside.
    """

    counters: Sequence[TileCounter]
    writes: Sequence[TileWrite]  # one for each result

    @property
    def body(self) -> Program:
        return self.regions[0]

    @property
    def runs_regions_alone(self) -> bool:
        return True

    def region_runs(self, cost_model: CostModel) -> Sequence[float]:
        return [math.prod(counter.usual for counter in self.counters)]

    def tile_count(self, cost_model: CostModel) -> int:
        """How many tiles the first device goes through, at the sample sizes."""
        return math.prod(cost_model.size(counter.counts[0]) for counter in self.counters)
