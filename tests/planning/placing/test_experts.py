"""Experts run where they live, and a routing mask is computed block by block."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.harness import Bench, F, assert_traffic_is_reported

EXPERTS, TOKENS, WIDTH = 4, 8, 128
ACTIVATION = TOKENS * WIDTH * 4
STACKS = {"up": ["x", None, None], "down": ["x", None, None]}


def stack(name):
    values = np.random.default_rng(len(name)).standard_normal((EXPERTS, WIDTH, WIDTH), "float32")
    return tf.constant(values / WIDTH**0.5, name=name)


TAKING_APART = {
    "subscript": lambda w: [w[e] for e in range(EXPERTS)],
    "range": lambda w: [w[e : e + 1][0] for e in range(EXPERTS)],
    "unstack": tf.unstack,
    "gather": lambda w: [tf.gather(w, e) for e in range(EXPERTS)],
    "split": lambda w: [tf.squeeze(each, 0) for each in tf.split(w, EXPERTS)],
    "slice": lambda w: [tf.slice(w, [e, 0, 0], [1, -1, -1])[0] for e in range(EXPERTS)],
}


def mixture(unstack):
    def run(x):
        pairs = zip(unstack(stack("up")), unstack(stack("down")), strict=True)
        return tf.add_n([tf.nn.gelu(x @ up) @ down for up, down in pairs])

    return Bench(run, [F(TOKENS, WIDTH)])


@pytest.mark.parametrize("form", TAKING_APART)
def test_tokens_move_and_experts_do_not(form):
    bench = mixture(TAKING_APART[form])
    for devices in (2, 3, 5):  # even blocks, uneven ones, and an empty one
        outcome = bench.run({"x": devices}, variables=STACKS, inputs={"a0": "replicated"})
        assert outcome.moved <= 2 * (devices - 1) * ACTIVATION
        assert_traffic_is_reported(outcome)


def test_tokens_stay_with_an_expert_between_its_layers():
    outcome = mixture(tf.unstack).run({"x": 4}, variables=STACKS, inputs={"a0": ["x", None]})
    assert outcome.moved <= 2 * 3 * ACTIVATION


def pairs_by_token(chosen):
    rows = tf.tile(tf.range(tf.shape(chosen)[0])[:, None], [1, 2])
    return tf.stack([rows, chosen], -1)


def by_token(scores):
    best, chosen = tf.math.top_k(scores, 2)
    return tf.scatter_nd(pairs_by_token(chosen), best, tf.shape(scores))


def flattened(scores):
    best, chosen = tf.math.top_k(scores, 2)
    pairs = tf.reshape(pairs_by_token(chosen), [-1, 2])
    return tf.tensor_scatter_nd_update(tf.zeros_like(scores), pairs, tf.reshape(best, [-1]))


def repeated(scores):
    best, chosen = tf.math.top_k(scores, 2)
    pairs = tf.stack([tf.repeat(tf.range(tf.shape(scores)[0]), 2), tf.reshape(chosen, [-1])], 1)
    return tf.tensor_scatter_nd_add(scores, pairs, tf.reshape(best, [-1]))


@pytest.mark.parametrize("dynamic", [(), (7,)])
@pytest.mark.parametrize("mask", [by_token, flattened, repeated])
def test_a_routing_mask_is_scattered_by_block(mask, dynamic):
    bench = Bench(mask, [F(7, 6)], dynamic=dynamic)
    assert bench.run({"x": 5}, inputs={"a0": ["x", None]}).moved == 0
    bench.run({"x": 2, "y": 2}, inputs={"a0": ["x", None]}, outputs={"out0": ["x", "y"]})


def test_rows_that_name_others_are_not_taken_for_a_mask():
    def swapped(scores):
        best, chosen = tf.math.top_k(scores, 2)
        return tf.scatter_nd(pairs_by_token(chosen)[..., ::-1], best, tf.shape(scores))

    Bench(swapped, [F(6, 6)]).run({"x": 3}, inputs={"a0": ["x", None]})
