"""Makes the planner run cheap ops again wherever it can, so that small programs reach all cases."""

import contextlib
from unittest import mock

from dtx.planning.partition.cheap_ops import CheapOps
from dtx.planning.partition.recomputation import Recomputer
from dtx.spmd import Compute


def _ops_behind(cheap_ops, value, depth=4):
    node = cheap_ops.producer(value) if depth else None
    if node is None:
        return ()
    behind = (_ops_behind(cheap_ops, each, depth - 1) for each in cheap_ops.operands(node))
    return (*dict.fromkeys(op for ops in behind for op in ops), node)


@contextlib.contextmanager
def always_recomputing():
    """The cheap ops behind a tensor run again whenever it moves, whatever that costs."""
    with (
        mock.patch.object(CheapOps, "widening", _ops_behind),
        mock.patch.object(Recomputer, "_saved", lambda *_: 2**60),
    ):
        yield


def computes_ranges(plan):
    steps = plan.signatures[0].partitioned.program.walk()
    return any(
        isinstance(step, Compute) and any(value.explicit_indices for value in step.outputs)
        for step in steps
    )
