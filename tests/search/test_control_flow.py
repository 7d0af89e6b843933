"""The search agrees with the planner on loops, branches and ops that run replicated."""

import random

import pytest
import tensorflow as tf

from dtx.planning.cost.timing import Rates
from tests.search.test_search import find
from tests.support import export, normal


def block(rng, depth, x, k, weights):
    def inner(y):
        return block(rng, depth - 1, y, k, weights)

    for _ in range(rng.randint(1, 2)):
        kind = rng.choice(
            ["dense", "dense", "softmax", "fallback", *["cond", "case", "loop"] * (depth > 0)]
        )
        if kind == "dense":
            x = tf.tanh(x @ rng.choice(weights))
        elif kind == "softmax":
            x = tf.nn.softmax(x)
        elif kind == "fallback":
            x = tf.reshape(
                tf.image.extract_glimpse(x[None, :, :, None], x.shape, [[0.0, 0.0]]), x.shape
            )
        elif kind == "cond":
            x = tf.cond(k > 0, lambda x=x: inner(x), lambda x=x: x * 2)
        elif kind == "case":
            x = tf.switch_case(k, [lambda x=x: inner(x)] * 3)
        else:
            x = tf.while_loop(lambda at, _: at < 3, lambda at, y: (at + 1, inner(y)), (0, x))[1]
    return x


@pytest.mark.parametrize("seed", range(16))
def test_the_bound_is_never_above_the_real_cost(seed, tmp_path):
    def function(x, k, *weights):
        return block(random.Random(seed), 2, x @ weights[0], k, weights)

    weights = {name: normal(64, 64) for name in "abc"}
    model = export(tmp_path, function, {"x": [32, 64], "k": ([], tf.int32)}, weights)
    for pins in ({}, {"inputs": {"x": "replicated"}, "variables": {"a": ["m", None]}}):
        found = find(model, {"mesh": {"m": 4}, **pins})
        assert 0 < found.bound <= found.seconds * (1 + 1e-6)


def test_the_ops_of_one_branch_share_a_gather(tmp_path):
    def function(x, k, w):
        return tf.cond(k > 0, lambda: x @ w, lambda: tf.linalg.inv(x) + tf.linalg.cholesky(x))

    model = export(tmp_path, function, {"x": [8, 8], "k": ([], tf.int32)}, {"w": normal(8, 8)})
    found = find(model, {"mesh": {"m": 2}, "inputs": {"x": ["m", None]}}, Rates())
    assert found.bound == pytest.approx(found.seconds, rel=0.01)
