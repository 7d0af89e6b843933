"""Optimiser state that is split beside a replicated weight, as in ZeRO stage 1."""

import pytest
import tensorflow as tf

from tests.support.harness import Bench, F, op, read_after, variable

WEIGHT_BYTES = 8 * 6 * 4
LAYOUTS = {
    "inputs": {"a0": ["x", None], "a1": [None, None], "a2": ["x", None]},
    "variables": {"w": [None, None], "m": ["x", None]},
}


def by_assignments(w, m, gradient):
    moved = read_after(op("AssignAddVariableOp")(m, gradient), m)
    return op("AssignSubVariableOp")(w, 0.1 * moved)


def fused(w, m, gradient):
    return op("ResourceApplyMomentum")(w, m, 0.1, gradient, 0.9)


@pytest.mark.parametrize("update", [by_assignments, fused])
def test_only_the_gradient_and_the_new_weight_move(update):
    def step(x, first_weight, first_state):
        w, m = variable(first_weight, "w"), variable(first_state, "m")
        gradient = tf.matmul(x, x[:, :6], transpose_a=True)
        done = update(w, m, gradient)
        return read_after(done, w), read_after(done, m)

    outcome = Bench(step, [F(64, 8), F(8, 6), F(8, 6)]).run({"x": 4}, **LAYOUTS)
    assert not outcome.fallbacks
    assert outcome.kinds == ["ReduceScatter", "AllGather"]
    assert outcome.moved == 2 * 3 * WEIGHT_BYTES
