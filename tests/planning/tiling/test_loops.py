"""What the `tile` pass puts into loops, and that the loops give the original's numbers."""

import numpy as np
import pytest
import tensorflow as tf

from dtx.lowering.linking import link
from dtx.planning.topology import Topology
from tests.support import normal
from tests.support.harness import Bench, F, N, assert_close, assert_traffic_is_reported, running
from tests.support.tiles import (
    CUT_AT_MARGINS,
    KEEP_SHARED,
    RECOMPUTE_ALL,
    forced,
    tile_loops,
    tiled_ops,
)

ONE = {"x": 1}
ROWS = {"a0": [1, 4, 1, 1]}


def convolve(x, channels=8, size=3, **options):
    rank = len(x.shape) - 2
    kernel = normal(*[size] * rank, x.shape[-1], channels) / size**rank
    return tf.nn.relu(tf.nn.convolution(x, kernel, **{"padding": "SAME", **options}))


def unet(x):
    skip = convolve(convolve(x))
    deep = convolve(tf.nn.max_pool2d(skip, 2, 2, "SAME"))
    larger = tf.image.resize(deep, tf.shape(deep)[1:3] * 2, "nearest")
    larger = larger[:, : tf.shape(x)[1], : tf.shape(x)[2]]
    return convolve(convolve(tf.concat([larger, skip], -1)), 1)


def tiling(outcome):
    return outcome.plan.signatures[0].tiling


def memory_share(outcome):
    return outcome.plan.signatures[0].costs.peak.max() / tiling(outcome).untiled_costs.peak.max()


def input_margins(outcome):
    (loop,) = tiling(outcome).loops
    return next(read.margins for read in loop.reads if read.source.name == "a0")


@pytest.mark.parametrize(
    ("function", "margin"),
    [
        (lambda x: convolve(convolve(x)), 2),
        (lambda x: convolve(convolve(x, size=5), dilations=3), 5),
        (lambda x: convolve(convolve(convolve(x, size=1, strides=2))), 4),
        (lambda x: convolve(tf.nn.avg_pool2d(convolve(x), 3, 1, "SAME")), 3),
    ],
)
def test_margins_add_up_along_the_ops(function, margin):
    bench = Bench(lambda x: convolve(function(x), 1, size=1), [F(1, 128, 8, 1)])
    assert input_margins(bench.run(ONE, tiles=ROWS)) == [0, margin, 0, 0]


@pytest.mark.parametrize("counts", [[1, 8, 1], [1, 2, 1, 3, 1], [3, 1, 1, 1]])
def test_sequences_volumes_and_batches(counts):
    bench = Bench(lambda x: convolve(convolve(x), 1), [F(5, *[24] * (len(counts) - 2), 1)])
    outcome = bench.run(ONE, tiles={"a0": counts})
    assert len(tile_loops(outcome.plan)) == 1 and memory_share(outcome) < 0.6


@pytest.mark.parametrize("compile", ["auto", "on"])
def test_one_graph_takes_sizes_below_its_margins_and_its_counts(compile):
    bench = Bench(
        unet, [F(3, 256, 128, 1)], dynamic=(3, 256, 128), topology=Topology(compile=compile)
    )
    plan = bench.plan(ONE, tiles={"a0": [1, 4, 3, 1]})
    assert len(tile_loops(plan)) == 1
    images = [normal(*shape, 1) for shape in [(1, 37, 22), (2, 3, 2), (1, 1, 1)]]
    expected = [unet(image).numpy() for image in images]
    # For an empty batch, oneDNN's convolution gives the original a wrong number of channels.
    images.append(normal(0, 8, 8, 1))
    expected.append(normal(0, 8, 8, 1))
    with running(plan, "optimised") as call:
        for image, want in zip(images, expected, strict=True):
            assert_close(call({"a0": image}, trace=False)[0]["out0"], want)


def test_the_graph_does_not_grow_with_the_number_of_tiles():
    bench = Bench(unet, [F(1, 64, 32, 1)], dynamic=(64, 32))
    with forced(RECOMPUTE_ALL):
        plans = [bench.plan(ONE, tiles={"a0": [1, count, 1, 1]}) for count in (3, 7, 1001)]
    assert all(map(tile_loops, plans))
    assert len({len(link(plan, "test").nodes) for plan in plans}) == 1


def test_global_statistics_take_a_loop_each():
    def function(x):
        x = convolve(x, 32)
        mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
        return convolve((x - mean) * tf.math.rsqrt(variance + 1), 1)

    outcome = Bench(function, [F(1, 128, 8, 1)]).run(ONE, tiles={"a0": [1, 8, 1, 1]})
    assert len(tile_loops(outcome.plan)) == 3 and memory_share(outcome) < 0.3


def test_attention_goes_by_queries_and_its_scores_and_mask_are_never_whole():
    def function(x):
        keys = x @ normal(4, 4)
        mask = tf.linalg.band_part(tf.ones([tf.shape(x)[1]] * 2), -1, 0)
        scores = tf.matmul(x @ normal(4, 4, seed=1), keys, transpose_b=True) + (mask - 1) * 1e9
        return tf.nn.softmax(scores) @ x

    outcome = Bench(function, [F(1, 256, 4)], dynamic=(256,)).run(ONE, tiles={"a0": [1, 16, 1]})
    costs = outcome.plan.signatures[0].costs
    assert costs.peak.max() < 256 * 256 * 4 / 2
    assert costs.flops.max() < 1.1 * tiling(outcome).untiled_costs.flops.max()
    assert "MatrixBandPart" in {node.op for node in link(outcome.plan, "test").nodes}


@pytest.mark.parametrize("compile", ["auto", "on"])
@pytest.mark.parametrize("keys_first", [False, True])
def test_keys_and_values_are_transposed_once_for_all_tiles(keys_first, compile):
    def function(x):
        keys = tf.tanh(x)
        if keys_first:
            scores = tf.einsum("bkhe,bqhe->bhqk", keys, x)
        else:
            scores = tf.einsum("bqhe,bkhe->bhqk", x, keys)
        return tf.einsum("bhqk,bkhe->bqhe", tf.nn.softmax(scores), keys)

    bench = Bench(function, [F(2, 64, 3, 4)], topology=Topology(compile=compile))
    plan = bench.run(ONE, tiles={"a0": [1, 8, 1, 1]}).plan
    assert tiled_ops(plan).count("Einsum") == 2
    if compile == "auto":
        transposes = [node for node in link(plan, "test").nodes if node.op == "Transpose"]
        assert len(transposes) == 2 and not any(node.scope.parent for node in transposes)


def test_tiles_end_where_margins_would_outgrow_them():
    def function(x):
        for _ in range(6):
            x = convolve(convolve(x), strides=2)
        return x

    outcome = Bench(function, [F(1, 256, 64, 1)]).run(ONE, tiles={"a0": [1, 8, 1, 1]})
    costs = outcome.plan.signatures[0].costs
    assert 2 <= tiled_ops(outcome.plan).count("Conv2D") < 12 and memory_share(outcome) < 0.5
    assert costs.flops.max() < 1.3 * tiling(outcome).untiled_costs.flops.max()


def test_an_op_that_cannot_be_tiled_is_named_and_tiles_resume_after_it():
    def function(x):
        return convolve(convolve(tf.sort(convolve(convolve(x, 64), 2), axis=1), 64), 1)

    outcome = Bench(function, [F(1, 128, 8, 1)]).run(ONE, tiles={"a0": [1, 64, 1, 1]})
    (untiled,) = tiling(outcome).untiled_steps
    assert untiled.step.node.op == "TopKV2" and untiled.bytes >= 2 * 128 * 8 * 2 * 4
    assert tiled_ops(outcome.plan).count("Conv2D") == 4


@pytest.mark.parametrize("devices", [1, 2])
def test_tiles_go_on_beside_and_along_a_size_that_depends_on_data(devices):
    def function(x, stops):
        cropped = tf.tanh(x)[: 1 + stops[0], : 100 + stops[1]]
        return convolve(convolve(convolve(cropped, 32), 32), 1)

    with forced(RECOMPUTE_ALL):
        outcome = Bench(function, [F(3, 128, 8, 1), N(2)]).run(
            {"x": devices}, tiles=ROWS, inputs={"a0": [None, "x", None, None], "a1": [None]}
        )
    assert tiled_ops(outcome.plan).count("Conv2D") == 3


def test_a_device_tiles_its_own_block_after_one_wide_halo():
    bench = Bench(lambda x: convolve(convolve(convolve(x)), 1), [F(1, 256, 8, 1)])
    outcome = bench.run({"x": 2}, tiles=ROWS, inputs={"a0": [None, "x", None, None]})
    assert_traffic_is_reported(outcome)
    assert len(outcome.kinds) == 1 and outcome.moved == 2 * 3 * 8 * 4
    assert memory_share(outcome) < 0.5


@pytest.mark.parametrize("policy", [None, KEEP_SHARED, CUT_AT_MARGINS])
@pytest.mark.parametrize("rows", [256, 38, 6, 2])
def test_repeated_rows_join_a_skip_connection_whose_blocks_end_elsewhere(rows, policy):
    def function(x):
        skip = convolve(x)
        larger = tf.repeat(convolve(tf.nn.max_pool2d(skip, 2, 2, "VALID")), 2, 1)
        return convolve(tf.concat([tf.repeat(larger, 2, 2), skip], -1), 1)

    bench = Bench(function, [F(1, rows, 8, 1)], dynamic=(rows,))
    with forced(policy):
        outcome = bench.run({"x": 2}, tiles=ROWS, inputs={"a0": [None, "x", None, None]})
    assert_traffic_is_reported(outcome)
    if rows == 256 and policy is None:
        assert not tiling(outcome).untiled_steps
        assert len(tile_loops(outcome.plan)) == 1 and memory_share(outcome) < 0.5


@pytest.mark.parametrize(
    ("between", "op", "reason"),
    [
        (lambda x: tf.cumsum(x, 1), "Cumsum", "the results of other tiles"),
        (lambda x: tf.image.resize(x, [256, 16], "bicubic"), "ResizeBicubic", "needs all"),
    ],
)
def test_tiles_never_raise_the_peak_and_the_op_in_their_way_is_named(between, op, reason):
    bench = Bench(lambda x: convolve(between(convolve(x, 16)), 1), [F(1, 128, 8, 1)])
    outcome = bench.run(ONE, tiles=ROWS)
    (untiled,) = tiling(outcome).untiled_steps
    assert untiled.step.node.op == op and reason in untiled.reason and memory_share(outcome) <= 1


def test_a_loop_of_the_model_is_named_with_the_memory_inside_it():
    def function(x):
        def body(count, x):
            return count + 1, convolve(convolve(x, 16), 1)

        return tf.while_loop(lambda count, _: count < 2, body, (0, x))[1]

    (untiled,) = tiling(Bench(function, [F(1, 128, 8, 1)]).run(ONE, tiles=ROWS)).untiled_steps
    assert untiled.reason == "it is a loop or a branch" and untiled.bytes >= 128 * 8 * 16 * 4


def test_blocks_that_are_empty_in_several_loops():
    def function(x):
        narrow = convolve(convolve(x), strides=2)
        return narrow, convolve(convolve(tf.roll(narrow, 1, 1) + narrow))

    with forced(KEEP_SHARED):
        outcome = Bench(function, [F(1, 12, 2, 1)]).run(
            {"x": 2}, tiles=ROWS, inputs={"a0": [None, None, "x", None]}
        )
    assert len(tile_loops(outcome.plan)) > 1


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_each_stage_has_its_own_loop(micro_batches):
    def function(x):
        for _ in range(4):
            x = convolve(convolve(x, 32), 1)
        return x

    stages = {"axis": "x", "micro_batches": micro_batches}
    outcome = Bench(function, [F(2, 256, 8, 1)]).run({"x": 2}, tiles=ROWS, stages=stages)
    assert len({loop.place for loop in tile_loops(outcome.plan)}) == 2


def test_a_bad_index_in_any_tile_fails_the_call():
    def function(ids):
        return tf.reduce_sum(tf.tanh(tf.gather(normal(5, 64), ids))[:, ::4], -1)

    bench = Bench(function, [N(1, 32)])
    with forced(RECOMPUTE_ALL):
        plan = bench.plan(ONE, tiles={"a0": [1, 4]})
    assert "GatherV2" in tiled_ops(plan)
    with running(plan) as call, pytest.raises(tf.errors.InvalidArgumentError):
        call({"a0": np.where(np.arange(32) == 31, 5, bench.feed["a0"])})
