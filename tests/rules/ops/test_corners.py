"""Empty tensors, the corners of floating point, and features that few models use."""

from math import inf, nan

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from dtx.planning.topology import Topology
from tests.support.answers import Expanded, gives, ramp
from tests.support.harness import Bench, F, N, assert_traffic_is_reported, running

raw = tf.raw_ops


@pytest.mark.parametrize(
    ("dtype", "of_nothing"), [("int32", 0), ("float32", nan), ("complex64", 0)]
)
def test_the_mean_of_an_empty_batch(dtype, of_nothing):
    gives(
        lambda x: tf.reduce_mean(x, 0),
        "x",
        (ramp(3, dtype=dtype), 2),
        (ramp(0, dtype=dtype), of_nothing),
    )


@pytest.mark.parametrize("layout", ["x,-,-,-", "-,x,-,-"])
def test_a_convolution_of_an_empty_batch_has_the_shape_of_any_other(layout):
    """With oneDNN, the original gives its operand's shape."""
    feeds = [(ramp(1, 4, 4, 2),), (ramp(0, 4, 4, 2),)]
    expanded = Expanded(lambda x: tf.nn.conv2d(x, tf.ones([3, 3, 2, 5]), 2, "SAME"), layout, feeds)
    with running(expanded.plan) as call:
        expanded.assert_gives(call, expanded.feeds[1], ramp(0, 2, 2, 5))


@pytest.mark.parametrize("mesh", ["x=2", "x=3", "x=6"])
@pytest.mark.parametrize(
    ("function", "data", "answer"),
    [
        (tf.math.segment_max, [-inf, -inf, 1.0, nan, -0.0], [0, -inf, 0, nan, -0.0]),
        (tf.math.segment_min, [inf, inf, 1.0, 2.0, 3.0], [0, inf, 0, 1, 3]),
        (tf.math.segment_sum, [1.0, 2.0, 3.0, 4.0, -0.0], [0, 3, 0, 7, -0.0]),
        (tf.math.segment_prod, [1.0, 2.0, 3.0, 4.0, 0.0], [1, 2, 1, 12, 0]),
        (tf.math.segment_mean, [1.0, 2.0, 3.0, 4.0, 5.0], [0, 1.5, 0, 3.5, 5]),
    ],
)
def test_sorted_segments(function, data, answer, mesh):
    gives(function, "x x", (data, [1, 1, 3, 3, 4], answer), mesh=mesh)


@pytest.mark.parametrize("place", range(7))
def test_top_k_with_nan_anywhere_is_the_originals(place):
    row = np.insert(np.float32([1, 6, 2, 5, 3, 4]), place, nan)
    expanded = Expanded(lambda x: tf.math.top_k(x, 3).indices, "-,x", [(row[None],)], "x=3")
    for form in ("linked", "separate"):
        with running(expanded.plan, form) as call:
            expanded.assert_gives(call, expanded.feeds[0], expanded.original(expanded.feeds[0]))


def test_top_k_with_nan_among_beams_is_the_originals():
    rows = np.float32([[1, 6, 2, 5], [3, nan, 6, 4]])
    expanded = Expanded(lambda x: tf.math.top_k(tf.reshape(x, [-1]), 3).indices, "-,x", [(rows,)])
    with running(expanded.plan) as call:
        expanded.assert_gives(call, expanded.feeds[0], expanded.original(expanded.feeds[0]))


@pytest.mark.parametrize("mesh", ["x=2", "x=3", "x=5"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_lookup_keeps_the_sign_of_zero(dtype, mesh):
    table = np.array([-0.0, 0.0, 0.0, -0.0], dtype)
    gives(lambda w, i: 1 / tf.gather(w, i), "x -", (table, [0, 1, 3], [-inf, inf, -inf]), mesh=mesh)
    gives(lambda w, i: 1 / -tf.gather(w, i), "x -", (table, [0, 1, 3], [inf, -inf, inf]), mesh=mesh)


def test_partial_sums_of_halves_neither_overflow_nor_cancel():
    gives(
        tf.matmul,
        "-,x x,-",
        (np.float16([[200] * 4]), np.float16([[-200], [0], [200], [200]]), [[40000]]),
    )
    gives(
        tf.cumsum,
        "x",
        (np.float16([0, -4e4, 4e4, 4e4, 0, 0]), [0, -4e4, 0, 4e4, 4e4, 4e4]),
        mesh="x=3",
    )
    gives(tf.reduce_sum, "x", (np.array([256, 1, -256, 1], ml_dtypes.bfloat16), 2))


@pytest.mark.parametrize(
    ("processes", "layout"), [(1, [None, None]), (4, [None, None]), (1, ["x", None])]
)
def test_their_bytes_are_counted(processes, layout):
    bench = Bench(
        tf.matmul,
        [F(200, 2000, dtype="float16"), F(2000, 200, dtype="float16")],
        topology=Topology(processes),
    )
    outcome = bench.run(
        {"x": 4}, inputs={"a0": [None, "x"], "a1": ["x", None]}, outputs={"out0": layout}
    )
    assert_traffic_is_reported(outcome)
    assert outcome.moved == 3 * 200 * 200 * (4 if layout[0] else 4 + 2)


def test_a_lookup_of_halves_travels_as_halves():
    outcome = Bench(tf.gather, [F(8, 10, dtype="float16"), N(3)]).run(
        {"x": 2}, inputs={"a0": ["x", None], "a1": [None]}
    )
    assert outcome.moved == 2 * 3 * 10 * 2


def test_bilinear_resizing_keeps_infinity():
    image = np.float32([[1, 1], [1, -inf]]).reshape(1, 2, 2, 1)
    expanded = Expanded(lambda x: raw.ResizeBilinear(images=x, size=[4, 4]), "-,-,x,-", [(image,)])
    with running(expanded.plan) as call:
        expanded.assert_gives(call, expanded.feeds[0], expanded.original(expanded.feeds[0]))


def test_an_image_that_keeps_its_size_is_copied():
    images = [np.float32([[1, -0.0], [2, -inf]]).reshape(1, 2, 2, 1), ramp(1, 2, 3, 1)]
    for feeds in (images[:1], images):
        expanded = Expanded(
            lambda x: raw.ResizeBilinear(images=x, size=[2, 2]),
            "-,x,-,-",
            [(each,) for each in feeds],
        )
        with running(expanded.plan) as call:
            for feed in expanded.feeds:
                expanded.assert_gives(call, feed, expanded.original(feed))


def test_bad_indices_may_be_ignored():
    ignore, indices = {"bad_indices_policy": "IGNORE"}, [[3], [9], [-1]]
    gives(
        lambda x, i: 1 / raw.GatherNd(params=x, indices=i, **ignore),
        "x -,-",
        (ramp(4), indices, [0.25, inf, inf]),
    )
    scattered = (indices, ramp(3), [0, 0, 0, 1])
    gives(
        lambda i, x: raw.ScatterNd(indices=i, updates=x, shape=[4], **ignore),
        "-,- - y=x",
        scattered,
    )
    gives(
        lambda i, x: raw.TensorScatterAdd(tensor=tf.zeros(4), indices=i, updates=x, **ignore),
        "-,- - y=x",
        scattered,
    )


def test_tensors_of_rank_nine():
    nine, rest = ramp(4, 2, 1, 2, 1, 2, 1, 2, 2), ",-" * 7
    gives(tf.gather, f"x,-{rest} -", (nine, [3, 0], nine[[3, 0]]))
    gives(lambda x: x + 1, f"x,-{rest} y=-,x{rest}", (nine, nine + 1))
    gives(lambda x: tf.math.segment_max(x, [0, 0, 0, 1]), f"x,-{rest}", (nine, nine[2:]))


def test_a_slice_of_rank_nine_whose_blocks_tensorflow_would_have_to_copy():
    """The kernel takes any rank only if it can share the operand's memory, so if rows align."""
    nine = ramp(3, 4, 1, 2, 1, 2, 1, 1, 1)
    gives(lambda x: x[1:], f"-,x{',-' * 7}", (nine, nine[1:]))


def test_a_routed_lookup_in_a_block_without_columns():
    ids = [[1], [0], [3], [2]]
    calls = [(table, ids, table[[1, 0, 3, 2]]) for table in (ramp(4, 2), ramp(4, 1))]
    gives(tf.gather_nd, "x,y x,- y=x,y", *calls, mesh="x=2,y=2")


def test_segments_that_are_summed_across_processes():
    inputs = [F(60, 9000), N(60, high=4, make=np.sort)]
    outcome = Bench(tf.math.segment_sum, inputs, topology=Topology(2)).run(
        {"x": 2}, inputs={"a0": ["x", None], "a1": ["x"]}, outputs={"out0": [None, None]}
    )
    assert any(
        getattr(step, "uses_reduce_scatter", False)
        for step in outcome.plan.signatures[0].partitioned.program.steps
    )
