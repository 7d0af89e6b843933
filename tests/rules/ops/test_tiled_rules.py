"""Every rule's cases, with tiles along each dimension of an input, alone and on a mesh."""

import zlib

import numpy as np
import pytest
import tensorflow as tf

from tests.rules.ops.test_rules import CASES
from tests.support.harness import Bench, assert_traffic_is_reported
from tests.support.tiles import RECOMPUTE_ALL, forced, random_counts, tile_loops


def between_elementwise_ops(function):
    """The case's op gets operands to spare, and results that a loop reads by tiles."""

    def passed_on(x):
        is_dense = isinstance(x, tf.Tensor) and x.dtype.is_floating and x.shape.rank
        return -x if is_dense else x

    def surrounded(*inputs):
        results = function(*(passed_on(passed_on(x)) for x in inputs))
        return [passed_on(result) for result in tf.nest.flatten(results)]

    return surrounded


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_rule_in_tiles(case):
    rng = np.random.default_rng(zlib.crc32(case.name.encode()))
    key, shape = f"a{case.lead}", case.inputs[case.lead].shape
    splittable = [dim for dim, cost in enumerate(case.splits) if cost != "w"]
    dynamic = ()
    if case.dynamic and rng.random() < 0.5:
        dynamic = tuple(shape[dim] for dim in splittable) if case.dynamic is True else case.dynamic
    reference = case.reference and between_elementwise_ops(case.reference)
    bench = Bench(between_elementwise_ops(case.function), case.inputs, reference, dynamic)

    alone = [[3 if dim == tiled else 1 for dim in range(len(shape))] for tiled in range(len(shape))]
    attempts = [({"x": 1}, counts, {}) for counts in alone]
    attempts.append(({"x": 2}, random_counts(len(shape), rng), bench.random_layouts({"x": 2}, rng)))
    with forced(RECOMPUTE_ALL):
        for mesh, counts, layouts in attempts:
            sections = {"tiles": {key: counts}, **layouts}
            if tile_loops(bench.plan(mesh, **sections)):  # If not, `test_rule` has covered it.
                assert_traffic_is_reported(bench.run(mesh, **sections))
