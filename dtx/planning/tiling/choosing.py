"""Chooses between keeping and recomputing, by grouping a Program under several policies.

The choice is the least product of peak memory and work: twice the work must at least halve the
memory. If that is over the spec's limit on memory, it is the least work that fits.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dtx.ir import Model
from dtx.planning.cost.costs import Costs
from dtx.planning.partition.partitioner import Partitioned
from dtx.planning.resolve.resolved_spec import ResolvedFunction
from dtx.planning.tiling.grouping import Grouped, Grouping, Policy, TooMuchRepeated
from dtx.planning.tiling.ops import TileableOps
from dtx.planning.tiling.summary import Tiling, summarize
from dtx.sharding import PerDevice
from dtx.spmd.instrumentation import after_program_pass

# The share that margins may add to a tile of a tensor that could be kept. No bound is tried too.
MAX_OVERHEAD = 0.25
# The least that is tried as `Policy.keepable` is this fraction of a tile of the largest tensor.
_LEAST_KEEPABLE = 0.25
_NO_TILES = Policy(small=math.inf, keepable=math.inf, max_overhead=0)


@dataclass(frozen=True)
class _Candidate:
    grouped: Grouped
    costs: Costs

    @property
    def work(self) -> int:
        return int(self.costs.flops.max())

    @property
    def memory_times_work(self) -> int:
        return int(self.costs.peak.max()) * self.work


def tile(
    model: Model, function: ResolvedFunction, partitioned: Partitioned, room: PerDevice | None
) -> Tiling:
    """Rewrites a Program in place. `room` has each device's bytes for activations, if limited."""
    program = partitioned.program
    ops = TileableOps(model, function, partitioned)

    def candidate(policy: Policy) -> _Candidate:
        grouped = Grouping(ops, policy, shares_loops=not function.function.needed_by).run(program)
        costs = Costs(replace(program, steps=grouped.steps), function.estimate)
        return _Candidate(grouped, costs)

    candidates = []
    for small, keepable in thresholds(ops):
        with contextlib.suppress(TooMuchRepeated):
            candidates.append(candidate(Policy(small, keepable, MAX_OVERHEAD)))
            if candidates[-1].grouped.has_cut_margins:
                candidates.append(candidate(Policy(small, keepable, math.inf)))
    whole = candidate(_NO_TILES)
    best = _best(candidates, whole, room)

    untiled = replace(program)
    program.steps = best.grouped.steps
    after_program_pass("tile", function.function.name, program, function.cost_model)
    return summarize(best.grouped, ops, untiled, whole.costs)


def thresholds(ops: TileableOps) -> Iterator[tuple[int, int]]:
    """The `small` and `keepable` of each Policy to try: from keeping anything, down by halves."""
    small = ops.largest_tile
    limit = float(max(ops.result_bytes, default=0))
    tried = set()
    while True:
        # Limits between the same two tensors' sizes come to the same.
        keepable = max((size for size in ops.result_bytes if size <= limit), default=0)
        if keepable not in tried:
            tried.add(keepable)
            yield min(small, keepable), keepable
        if limit <= max(small * _LEAST_KEEPABLE, 1):
            return
        limit /= 2


def _best(tiled: Sequence[_Candidate], whole: _Candidate, room: PerDevice | None) -> _Candidate:
    """Tiles that would raise the peak are left out."""
    peak = whole.costs.peak.max()
    candidates = [each for each in tiled if each.costs.peak.max() <= peak] or [whole]
    best = min(candidates, key=lambda candidate: (candidate.memory_times_work, candidate.work))
    if room is None or (best.costs.peak <= room).all():
        return best

    def excess_then_work(candidate: _Candidate) -> tuple[int, int]:
        return max(int((candidate.costs.peak - room).max()), 0), candidate.work

    return min(candidates, key=excess_then_work)
