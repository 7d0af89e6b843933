"""Makes the `tile` pass follow one policy, so that small tensors reach all of its cases."""

import contextlib
import math
from unittest import mock

from dtx.planning.tiling import choosing
from dtx.spmd import TileLoop

# The `small` and `keepable` of a policy, and its `max_overhead`.
RECOMPUTE_ALL = (0, 0, math.inf)
KEEP_SHARED = (0, math.inf, math.inf)
CUT_AT_MARGINS = (0, math.inf, 0.5)


@contextlib.contextmanager
def forced(policy):
    """With None, dtx chooses."""
    if policy is None:
        yield
        return
    *thresholds, overhead = policy
    with (
        mock.patch.object(choosing, "thresholds", lambda *_: [thresholds]),
        mock.patch.object(choosing, "MAX_OVERHEAD", overhead),
        mock.patch.object(choosing, "_best", lambda tiled, whole, _: [*tiled, whole][0]),
    ):
        yield


def random_policy(rng):
    some = (0, int(rng.choice([64, 256, 2048])), float(rng.choice([0, 1, math.inf])))
    policies = [RECOMPUTE_ALL, RECOMPUTE_ALL, KEEP_SHARED, CUT_AT_MARGINS, some, None]
    return policies[rng.integers(len(policies))]


def random_counts(rank, rng):
    """A number of tiles for each dimension. Mostly one or two have several."""
    counts = [int(rng.choice([1, 1, 1, 2, 3, 5])) for _ in range(rank)]
    for dim in rng.permutation(rank)[3:]:
        counts[dim] = 1
    if rank:
        counts[rng.integers(rank)] = int(rng.integers(2, 5))
    return counts


def tile_loops(plan):
    steps = plan.signatures[0].partitioned.program.steps
    return [step for step in steps if isinstance(step, TileLoop)]


def tiled_ops(plan):
    """The op of each step in a loop over tiles that runs one of the model's, with repeats."""
    steps = (step for loop in tile_loops(plan) for step in loop.body.steps)
    return [step.node.op for step in steps if getattr(step.kernel, "tiles", None)]
