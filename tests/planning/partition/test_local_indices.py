"""Indices that point into their own device's block: routed tokens, crops and picked elements."""

import pytest
import tensorflow as tf

from tests.support.harness import Bench, F, N

X4, COUNTS = {"x": 4}, 700  # bytes
BY_BATCH = {"a0": ["x", "..."]}


def routed(scatter):
    def function(x, router, experts):
        tokens = tf.reshape(x, [-1, 6])
        share, chosen = tf.math.top_k(tf.nn.softmax(tokens @ router), 2)
        total = tokens
        for expert in range(3):
            at = tf.where(tf.equal(chosen, expert))
            rows = tf.gather(tokens, at[:, 0]) @ experts[expert] * tf.gather_nd(share, at)[:, None]
            total = scatter(total, at[:, :1], rows)
        return total

    return function


@pytest.mark.parametrize("scatter", [tf.tensor_scatter_nd_add, tf.tensor_scatter_nd_update])
@pytest.mark.parametrize(("batch", "dynamic"), [((64,), ()), ((3,), (3,)), ((7, 9), (7, 9))])
def test_tokens_that_are_routed_to_experts_stay_with_their_rows(scatter, batch, dynamic):
    bench = Bench(routed(scatter), [F(*batch, 6), F(6, 4), F(4, 6, 6)], dynamic=dynamic)
    outcome = bench.run(X4, inputs=BY_BATCH)
    assert not outcome.fallbacks
    assert "AllGather" not in outcome.kinds
    assert outcome.moved <= 3 * COUNTS


@pytest.mark.parametrize("layout", [[None, "x"], ["x", "y"], [["y", "x"], None], [None, None]])
def test_local_updates_reach_a_target_in_any_layout(layout):
    def function(target, scores):
        at = tf.where(scores > 0)
        picked = tf.gather_nd(scores, at)
        rows = tf.tensor_scatter_nd_sub(target, at[:, :1], picked[:, None] * tf.ones([3]))
        return rows, tf.tensor_scatter_nd_max(target, at, picked)

    bench = Bench(function, [F(7, 3), F(7, 3)])
    outcome = bench.run({"x": 4, "y": 2}, inputs={"a0": layout, "a1": ["x", None]})
    assert not outcome.fallbacks


@pytest.mark.parametrize("dynamic", [(), (7,)])
def test_each_device_crops_its_own_images(dynamic):
    def function(images, boxes):
        which = tf.repeat(tf.range(tf.shape(images)[0]), 3)
        crops = tf.image.crop_and_resize(images, tf.reshape(boxes, [-1, 4]), which, [2, 3])
        return crops, images + tf.gradients(crops**2, images)[0]

    bench = Bench(function, [F(7, 6, 6, 5), F(7, 3, 4, low=0, high=1)], dynamic=dynamic)
    assert bench.run(X4, inputs=BY_BATCH).moved == 0


def picked_gradient(logits, labels):
    picked = tf.gather(tf.nn.log_softmax(logits), labels, batch_dims=2)
    return tf.convert_to_tensor(tf.gradients(picked, logits)[0])


@pytest.mark.parametrize("layout", [[None, None, "x"], ["x", None, None], [None, "x", "y"]])
def test_the_gradient_of_picked_elements_is_made_by_blocks(layout):
    bench = Bench(picked_gradient, [F(4, 18, 4001), N(4, 18, high=4001)])
    outcome = bench.run({"x": 4, "y": 2}, inputs={"a0": layout, "a1": layout[:2]})
    signature = outcome.plan.signatures[0]
    tensors = [value for step in signature.partitioned.program.steps for value in step.outputs]
    largest = max(value.local_bytes(signature.cost_model).max() for value in tensors)
    assert largest <= bench.feed["a0"].nbytes / 3.9
    assert outcome.moved <= 4 * 18 * 200


@pytest.mark.parametrize("entries", [None, "x", "y"])
@pytest.mark.parametrize("dynamic", [(), (5,)])
def test_segments_may_lie_in_blocks_that_interleave(entries, dynamic):
    def function(like, values, ids):
        sums = tf.math.unsorted_segment_sum(values, ids, tf.size(like))
        return like + tf.reshape(sums, tf.shape(like))

    bench = Bench(function, [F(5, 3, 7), F(40), N(40, low=-9, high=105)], dynamic=dynamic)
    layouts = {"a0": [None, "y", "x"], "a1": [entries], "a2": [entries]}
    assert not bench.run({"x": 4, "y": 2}, inputs=layouts).fallbacks
