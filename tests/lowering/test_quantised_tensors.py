"""TensorFlow lacks many kernels for quantised types, but their blocks must move like any others."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.harness import Bench, F, assert_traffic_is_reported
from tests.support.tiles import RECOMPUTE_ALL, forced, tile_loops

TYPES = [tf.qint8, tf.quint8, tf.qint16, tf.quint16, tf.qint32]
pytestmark = pytest.mark.parametrize("dtype", TYPES, ids=lambda dtype: dtype.name)


def encode(x, dtype):
    return tf.identity(tf.quantization.quantize(x, -3.0, 3.0, dtype).output, "codes")


def decode(codes):
    return tf.quantization.dequantize(codes, -3.0, 3.0)


@pytest.mark.parametrize("dynamic", [(), (8,)])
def test_they_are_resharded(dtype, dynamic):
    spec = {"tensors": {"codes": [None, "x"]}}
    bench = Bench(lambda x: decode(encode(x, dtype)), [F(8, 12)], dynamic=dynamic, spec=spec)
    outcome = bench.run({"x": 4}, inputs={"a0": ["x", None]}, **spec)
    assert outcome.moved == 8 * 12 * dtype.size * 3 // 4


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [(), (3, 5)])
def test_they_are_reshaped_in_any_layout(dtype, dynamic):
    def function(x):
        codes = tf.concat([encode(x, dtype), encode(-x, dtype)], 1)
        picked = tf.gather(tf.reshape(codes, [-1, 2]), [7, 0, 11, 7])
        return decode(picked), decode(tf.reshape(codes, [2, -1]))

    bench = Bench(function, [F(3, 5)], dynamic=dynamic)
    mesh, rng = {"x": 2, "y": 3}, np.random.default_rng(0)
    for _ in range(4):
        assert_traffic_is_reported(bench.run(mesh, **bench.random_layouts(mesh, rng)))


def test_they_are_computed_in_tiles(dtype):
    bench = Bench(lambda x: encode(-x, dtype), [F(7, 5)])
    with forced(RECOMPUTE_ALL):
        plan = bench.plan({"x": 1}, tiles={"a0": [3, 1]})
    assert tile_loops(plan)
    bench.run_plan(plan)


def test_they_pass_through_loops_and_branches_that_communicate(dtype):
    def carrying(carried):
        def pack(x):
            return tf.bitcast(encode(x, dtype), carried) if carried != dtype else encode(x, dtype)

        def unpack(codes):
            return decode(tf.bitcast(codes, dtype) if carried != dtype else codes)

        def step(codes):
            def centred():
                return pack(unpack(codes) - tf.reduce_max(unpack(codes), 0))

            return [tf.cond(tf.reduce_max(unpack(codes)) > 0.5, centred, lambda: codes)]

        return lambda x: unpack(
            *tf.while_loop(lambda _: True, step, [pack(x)], maximum_iterations=2)
        )

    # A session cannot run such a loop itself, so the reference carries plain integers.
    function, reference = carrying(dtype), carrying(tf.as_dtype(dtype.as_numpy_dtype[0]))
    bench = Bench(function, [F(7, 5)], reference)
    assert "AllReduce" in bench.run({"x": 4}, inputs={"a0": ["x", None]}).kinds


def test_they_pass_between_stages(dtype):
    def function(x, w):
        return decode(encode(x @ w, dtype)) @ w

    bench = Bench(function, [F(8, 5), F(5, 5)])
    bench.run({"s": 2}, stages={"axis": "s", "micro_batches": 2})
