"""Each device draws only its own block of a stateless random op, with the original's numbers."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.harness import Bench, F, In, N, op

PHILOX = 1


def draws(outcome):
    """The most elements that a device draws in each step."""
    signature = outcome.plan.signatures[0]
    return [
        int(step.outputs[0].local_bytes(signature.cost_model).max()) // step.outputs[0].dtype.size
        for step in signature.partitioned.program.steps
        if step.node.op.startswith("StatelessRandom") and "Get" not in step.node.op
        if step.outputs[0].rank > 1 and hasattr(step, "kernel")
    ]


def assert_identical(bench, outcome):
    np.testing.assert_array_equal(outcome.values[0]["out0"], bench.expected[0])


@pytest.mark.parametrize("dynamic", [(), (7,)])
def test_a_dropout_mask_is_drawn_by_blocks(dynamic):
    def dropout(x, seed):
        return tf.nn.experimental.stateless_dropout(x, 0.5, seed)

    bench = Bench(dropout, [F(7, 5, 3), N(2)], dynamic=dynamic)
    outcome = bench.run({"x": 4}, inputs={"a0": ["x", None, None]})
    assert_identical(bench, outcome)
    assert (draws(outcome), outcome.moved) == ([2 * 5 * 3], 0)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *(
            (kind, dtype)
            for kind in ("Uniform", "Normal")
            for dtype in ("float16", "bfloat16", "float32", "float64")
        ),
        *(("UniformFullInt", dtype) for dtype in ("int32", "int64", "uint32", "uint64")),
    ],
)
def test_every_type_keeps_its_numbers_where_the_counter_carries(kind, dtype):
    def draw(state):
        attrs = {"dtype": tf.as_dtype(dtype)}
        return op(f"StatelessRandom{kind}V2", **attrs)([3, 7, 5], state[:1], state[1:], PHILOX)

    near_carry = In((3,), "uint64", make=lambda _: np.array([5, 2**64 - 9, 3], np.uint64))
    bench = Bench(draw, [near_carry])
    outcome = bench.run({"x": 2, "y": 3}, outputs={"out0": ["x", "y", None]})
    assert_identical(bench, outcome)
    assert draws(outcome) == [2 * 3 * 5]


@pytest.mark.parametrize(("rows", "dynamic"), [(200, ()), (6, (6,))])
def test_a_block_of_too_many_runs_is_sliced_from_a_larger_one(rows, dynamic):
    def noise(x, seed):
        return x + tf.random.stateless_uniform(tf.shape(x), seed)

    bench = Bench(noise, [F(rows, 8), N(2)], dynamic=dynamic)
    outcome = bench.run({"x": 2, "y": 2}, inputs={"a0": ["x", "y"]})
    assert_identical(bench, outcome)
    assert (draws(outcome), outcome.moved) == ([rows // 2 * 8], 0)
