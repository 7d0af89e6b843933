"""A compiled op keeps XLA's semantics, whether it is split, replicated or run outside XLA."""

import dataclasses
import re
from math import inf, nan

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from dtx.lowering.linking import link
from dtx.planning.topology import Topology
from tests.support.answers import Expanded, gives, ramp
from tests.support.harness import (
    Bench,
    F,
    N,
    assert_traffic_is_reported,
    read_after,
    running,
    variable,
)
from tests.support.jax_exports import converted

raw = tf.raw_ops
LARGEST = float(np.finfo(np.float32).max)


def jit(function):
    """The outer function keeps control edges, which a graph drops at a compiled call."""
    compiled = tf.function(function, autograph=False, jit_compile=True)
    return tf.function(lambda *operands: compiled(*operands), autograph=False)


def in_mode(plan, mode, device_type="cpu"):
    return dataclasses.replace(plan, topology=Topology(compile=mode, device_type=device_type))


def keeps(function, layouts, *calls, mesh="x=2"):
    """Each call is its inputs and then the original's answer; None for random numbers.

    Returns the ops that XLA compiles even with `--compile off`.
    """
    expanded = Expanded(function, layouts, [call[:-1] for call in calls], mesh)
    wanted = [expanded.original(feed) for feed in expanded.feeds]
    for want, (*_, answer) in zip(wanted, calls, strict=True):
        if answer is not None:
            np.testing.assert_array_equal(want, np.asarray(answer).astype(want.dtype), strict=True)
    for mode, form in (("auto", "optimised"), ("off", "linked")):
        with running(in_mode(expanded.plan, mode), form) as call:
            for feed, want in zip(expanded.feeds, wanted, strict=True):
                expanded.assert_gives(call, feed, want)
    return {
        node.op
        for node in link(in_mode(expanded.plan, "off"), "test")
        .compilations["serving_default"]
        .compiled
    }


@pytest.mark.parametrize("layout", ["-,x", "x,-"])
@pytest.mark.parametrize(("function", "sign"), [(tf.argmax, 1), (tf.argmin, -1)])
def test_an_arg_extreme_starts_again_after_nan(function, sign, layout):
    rows = {
        (1, 9, 2, 3, nan, 4): 5,
        (9, nan, 2, 3, 3, 1): 3,
        (9, 8, nan, 3, 2, 1): 3,
        (nan, 7, 1, 1, 7, 1): 1,
        (9, 1, 1, nan, -inf, -inf): 4,
        (9, 1, 1, 1, 1, nan): 5,
        (1, 2, 9, 9, 1, 1): 2,
    }
    call = [sign * np.float32([*rows]), [*rows.values()]]
    assert not keeps(jit(lambda x: function(x, -1)), layout, call, mesh="x=4")


def test_an_arg_max_sends_no_more_for_being_compiled():
    benches = (
        Bench(wrap(lambda x: tf.argmax(x, 1)), [F(4, 12)])
        for wrap in (jit, lambda function: function)
    )
    compiled, plain = (bench.run({"x": 3}, inputs={"a0": [None, "x"]}) for bench in benches)
    assert_traffic_is_reported(compiled)
    assert compiled.moved == plain.moved


def test_an_arg_max_over_blocks_that_interleave():
    function = jit(lambda x: tf.argmax(tf.reshape(x, [-1])))
    keeps(
        function, "-,x", [[[9, 1, nan, 2], [3, 1, 1, 1.0]], 4], [[[1, 1, 5, 2], [5, 1, 1, 1.0]], 2]
    )


@pytest.mark.parametrize("layout", ["-,x", "x,-"])
@pytest.mark.parametrize(("function", "sign"), [(tf.reduce_max, 1), (tf.reduce_min, -1)])
def test_a_reduction_passes_over_nan_unless_it_is_alone(function, sign, layout):
    three = [
        sign * np.float32([[nan, 1, 2], [3, 1, nan], [nan, nan, nan]]),
        sign * np.float32([2, 3, -inf]),
    ]
    one = [[[nan], [1], [2]], [nan, 1, 2]]
    assert not keeps(jit(lambda x: function(x, 1)), layout, three, one, mesh="x=3")


def test_a_reduction_that_runs_replicated_skips_nan():
    keeps(
        jit(tf.reduce_max),
        "x,- .",
        [[[nan, 1], [3, nan]], 0, [3, 1]],
        [[[nan, 1], [3, nan]], -1, [1, 3]],
    )


def test_on_a_gpu_a_reduction_keeps_nan():
    expanded = Expanded(jit(tf.reduce_max), "x", [[ramp(4)]])
    for device_type, tests_for_nan in (("cpu", True), ("gpu", False)):
        nodes = link(in_mode(expanded.plan, "auto", device_type), "test").nodes
        assert ("IsNan" in {each.op for node in nodes for each in node.walk()}) == tests_for_nan


def test_a_jax_reduction_passes_over_nan():
    function = converted(lambda x: jnp.max(x, 1), [(None, None)])
    assert not keeps(function, "-,x", [[[nan, 1, 2], [3, 1, nan]], [2, 3]], mesh="x=3")


def test_a_maximum_keeps_its_first_operand_unless_that_is_a_constant():
    def extremes(x, y):
        return tf.stack([tf.maximum(x, y), tf.minimum(x, y), tf.maximum(tf.zeros_like(x), y)])

    assert not keeps(
        jit(extremes), "x x", [[nan, 1, 2], [1, nan, 3], [[nan, 1, 3], [nan, 1, 2], [1, nan, 3]]]
    )


@pytest.mark.parametrize("layouts", ["x x", "- - y=x"])
def test_segments_pass_over_nan_and_drop_ids_out_of_range(layouts):
    def least(x, ids):
        return tf.math.unsorted_segment_min(x, ids, tf.reduce_max(ids) % 5 + 1)

    calls = (
        [[1, 2, nan, 4], [1, 0, 2, 2], [2, 1, 4]],
        [[1, 2, nan, 4], [0, 7, 1, -1], [1, LARGEST, LARGEST]],
    )
    assert not keeps(jit(least), layouts, *calls)


@pytest.mark.parametrize("layout", ["x,-", "-,x"])
def test_gathers_clamp(layout):
    def gathers(x, ids):
        pairs = tf.stack([ids, ids], 1)
        return tf.stack(
            [tf.gather(x, ids)[:, 0], tf.gather(x, ids, axis=-1)[0], tf.gather_nd(x, pairs)]
        )

    assert not keeps(jit(gathers), f"{layout} -", [ramp(3, 2), [-1, 9], [[1, 5], [1, 2], [1, 6]]])


@pytest.mark.parametrize("layout", ["x", "-"])
def test_scatters_drop(layout):
    def scatters(x, ids):
        updates = tf.constant([10.0, 20, 30, 40])
        return tf.tensor_scatter_nd_update(x, ids[:, None], updates) + tf.scatter_nd(
            ids[:, None], updates, [4]
        )

    assert not keeps(
        jit(scatters), f"{layout} - y={layout}", [ramp(4), [-1, 3, 4, -(2**31)], [1, 2, 3, 40]]
    )


@pytest.mark.parametrize("layout", ["x", "-"])
def test_a_variable_drops_updates_out_of_range_and_clamps_reads(layout):
    def update(handle, ids):
        rows = raw.ResourceScatterAdd(resource=handle, indices=ids, updates=[10.0, 20, 30])
        with tf.control_dependencies([rows]):
            cells = raw.ResourceScatterNdSub(ref=handle, indices=ids[:, None], updates=[1.0, 2, 3])
        with tf.control_dependencies([cells]):
            picked = raw.ResourceGather(resource=handle, indices=ids, dtype=tf.float32)
        return tf.concat([read_after(cells, handle), picked], 0)

    def function(x, ids):
        handle = variable(x)
        return jit(lambda ids: update(handle, ids))(ids)

    assert not keeps(function, f"- x v={layout}", [ramp(4), [-1, 3, 4], [1, 2, 3, 22, 1, 22, 22]])


def pushed(x, iterations):
    """Each iteration moves data, so that the list cannot stay in XLA."""
    items = raw.EmptyTensorList(element_shape=[2], max_num_elements=3, element_dtype=tf.float32)

    def body(at, x, items):
        return at + 1, x + tf.reduce_sum(x), raw.TensorListPushBack(input_handle=items, tensor=x)

    return tf.while_loop(lambda at, *_: at < iterations, body, (0, x, items))[2]


def stacked(items):
    return raw.TensorListStack(input_handle=items, element_shape=[2], element_dtype=tf.float32)


def test_a_list_has_all_the_items_that_it_has_room_for():
    few, many = [[1, 2], [0, 0], [0, 0]], [[1, 2], [4, 5], [40, 41]]
    assert not keeps(
        jit(lambda *given: stacked(pushed(*given))), "x .", [ramp(2), 1, few], [ramp(2), 4, many]
    )
    keeps(
        jit(lambda *given: raw.TensorListLength(input_handle=pushed(*given))),
        "x .",
        [ramp(2), 1, 3],
    )


def test_a_popped_item_stays_in_its_list():
    def popped(x, iterations):
        rest, last = raw.TensorListPopBack(
            input_handle=pushed(x, iterations), element_shape=[2], element_dtype=tf.float32
        )
        return tf.concat([stacked(rest), [last]], 0)

    keeps(jit(popped), "x .", [ramp(2), 2, [[1, 2], [4, 5], [0, 0], [4, 5]]])


def test_a_list_clamps_its_indices_and_does_not_grow():
    def rewritten(x, at):
        items = tf.TensorArray(tf.float32, 2, dynamic_size=True).unstack(x)
        return items.write(at, items.read(-at) + tf.reduce_sum(x)).stack()

    assert not keeps(jit(rewritten), "-,x .", [ramp(2, 2), 5, [[1, 2], [11, 12]]])


@pytest.mark.parametrize("layout", ["x,-", "-,x"])
@pytest.mark.parametrize(
    "take", [lambda x, at: x[at], lambda x, at: tf.slice(x, [at, 0], [1, 2])[0]]
)
def test_a_slice_is_clamped_if_a_loop_carries_its_start(take, layout):
    def rows(x, start):
        def body(at, total):
            return at + 1, total + take(x, at)

        return tf.while_loop(lambda at, _: at < start + 2, body, (start, tf.zeros([2])))[1]

    keeps(jit(rows), f"{layout} .", [ramp(3, 2), 2, [10, 12]], [ramp(3, 2), -9, [2, 4]])


def test_a_slice_whose_start_is_fed_still_fails():
    gives(
        jit(lambda x, at: x[at]),
        "x .",
        [ramp(4), 1, 2],
        [ramp(4), 4, re.compile("must lie within")],
    )


@pytest.mark.parametrize(("algorithm", "length"), [("threefry", 2), ("philox", 3)])
def test_a_generator_draws_the_same_numbers(algorithm, length):
    def draw(state):
        held = BaseResourceVariable(
            False, [length], tf.int64, variable(state), handle_name="v", unique_id="v"
        )
        generator = tf.random.Generator(state=held, alg=algorithm)
        return jit(lambda: generator.uniform_full_int([4]) + generator.uniform_full_int([4]))()

    assert "RngReadAndSkip" in keeps(draw, "- y=x", [ramp(length, dtype="int64"), None])


def test_an_op_without_a_restatement_stays_in_xla():
    def corners(x, divisors):
        return tf.cast(tf.abs(x), tf.int32) + tf.truncatediv(7, divisors)

    assert keeps(jit(corners), "x x", [[nan, 1e20], [1, 0], [7, 2**31 - 2]]) == {
        "Cast",
        "TruncateDiv",
    }


def test_a_scatter_is_spared_a_block_without_columns():
    function = jit(lambda x, rows: tf.scatter_nd(rows[:, None], x, tf.shape(x)))
    keeps(
        function,
        "-,x - y=-,x",
        [[[1.0], [2.0]], [1, 0], [[2], [1]]],
        [ramp(2, 2), [1, 0], [[3, 4], [1, 2]]],
    )


@pytest.mark.parametrize("layout", ["x,- - .", "-,x - ."])
def test_a_scalar_update_serves_all_indices(layout):
    function = jit(
        lambda x, rows, update: raw.TensorScatterAdd(
            tensor=x, indices=rows[:, None], updates=update
        )
    )
    keeps(function, layout, [ramp(3, 2), [2, 7, 0], 10.0, [[11, 12], [3, 4], [15, 16]]])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["-,x,-,-", "x,-,-,-"])
@pytest.mark.parametrize("attrs", [{}, {"align_corners": True}, {"half_pixel_centers": True}])
@pytest.mark.parametrize("corner", [nan, inf])
def test_a_bilinear_resize_and_its_gradient_spread_what_xla_spreads(corner, attrs, layout):
    def function(x):
        gradient = raw.ResizeBilinearGrad(grads=x, original_image=tf.zeros([2, 6, 6, 1]), **attrs)
        return tf.concat(
            [raw.ResizeBilinear(images=x, size=[4, 4], **attrs), gradient[:, :, :4]], 1
        )

    image = np.zeros((2, 4, 4, 1), "f")
    image[0, 1, 1] = corner
    keeps(jit(function), layout, [image, None])


def test_an_op_with_more_dimensions_than_tensorflow_takes_stays_in_xla():
    x, y = ramp(2, 1, 2, 1, 2, 1), ramp(1, 2, 1, 2, 1, 2)
    assert "AddV2" in keeps(jit(tf.add), "x,-,-,-,-,- -,-,-,-,-,-", [x, y, x + y])


def test_rules_that_decompose_an_op_follow_xla():
    def is_best(scores, targets):
        return tf.math.in_top_k(targets, scores, 1)

    def losses(scores, labels):
        return raw.SparseSoftmaxCrossEntropyWithLogits(features=scores, labels=labels)[0]

    keeps(jit(is_best), "-,x -", [[[nan, 4], [4, nan], [-1, -1]], [1, 1, -1], [True, False, True]])
    keeps(jit(losses), "-,x -", [[[0, 99], [0, 99], [0, 99.0]], [0, 2, -1], [99, nan, nan]])
    keeps(jit(tf.reduce_mean), "x", [ramp(3, dtype="int32"), 2], [ramp(0, dtype="int32"), -1])


def test_a_check_of_numerics_and_a_softmax_let_nan_pass():
    function = jit(lambda x: tf.nn.softmax(tf.debugging.check_numerics(x, "not finite")))
    assert not keeps(function, "x,-", [[[nan, 1], [2, 2]], [[nan, nan], [0.5, 0.5]]])


@pytest.mark.parametrize("layout", ["x,-", "-,x", "-,- y=x,-", "-,- y=-,x"])
def test_two_masks_meet(layout):
    def masked(mask, x):
        return tf.boolean_mask(x, mask) * tf.boolean_mask(x, mask[::-1])

    keeps(jit(masked), f"- {layout}", [[True, False, True, False], ramp(4, 2), [[3, 8], [35, 48]]])


@pytest.mark.parametrize("layouts", ["x,- x", "-,x -", "-,- - y=x,-"])
def test_a_partition_is_stitched_together(layouts):
    def stitched(x, parts):
        places = tf.dynamic_partition(tf.range(4), parts, 2)
        first, second = tf.dynamic_partition(x, parts, 2)
        return raw.ParallelDynamicStitch(indices=places, data=[first, -second])

    keeps(jit(stitched), layouts, [ramp(4, 2), [1, 0, 0, 1], ramp(4, 2) * [[-1], [1], [1], [-1]]])


def test_on_leaves_out_what_differs_only_in_corners():
    def corners(x, ids):
        pooled = tf.nn.max_pool1d(tf.math.log(x * 0)[..., None], 2, 2, "VALID")
        return pooled, 1 / tf.sign(x * -0.0), tf.gather(x, ids)

    bench = Bench(corners, [F(4, 6, low=1, high=2), N(3, high=4)], topology=Topology(compile="on"))
    joined = bench.run({"x": 2}, compare=False).values[0]
    for name, want in zip(bench.outputs, bench.expected, strict=True):
        np.testing.assert_array_equal(joined[name], want)


@pytest.mark.parametrize("layouts", ["- y=-,x", "- y=-,-"])
def test_a_loop_whose_blocks_depend_on_its_counter_runs(layouts):
    def rolled(x):
        def body(at, items):
            return at + 1, items.write(at, tf.roll(x, at, 0))

        return tf.while_loop(lambda at, _: at < 2, body, (0, tf.TensorArray(x.dtype, 2)))[1].stack()

    keeps(jit(rolled), layouts, [ramp(4), [[1, 2, 3, 4], [4, 1, 2, 3]]])


def test_an_op_that_only_xla_has_is_spared_an_empty_block():
    calls = [np.uint16([2, 0, 4]), 2], [np.uint16([4, 3]), 0]
    assert keeps(jit(tf.argmax), "x", *calls, mesh="x=3") == {"ArgMax"}


def test_a_reduction_of_rank_nine_passes_over_nan():
    nine = np.float32([[nan, 1], [3, 2]]).reshape(2, 2, *[1] * 7)
    keeps(jit(lambda x: tf.reshape(tf.reduce_max(x, 0), [-1])), f"x{',-' * 8}", [nine, [3, 2]])


def test_sizes_that_depend_on_data_reach_a_compiled_piece():
    def rolled(x):
        return jit(lambda rows: tf.roll(rows, 1, 0) + 1)(tf.boolean_mask(x, x > 2))

    keeps(rolled, "x", [ramp(6), [7, 4, 5, 6]], mesh="x=3")
