"""A sum that a loop only adds to is reduced once, after the loop."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import dtx
from dtx.planning.topology import Topology
from tests.support.harness import Bench, F, In, N

X4 = {"x": 4}
BY_BATCH = {"a0": [None, "x", None], "a1": [None, None]}


def term(x, i):
    return tf.matmul(x[i], x[i], transpose_a=True)


def looped(body, iterations=5):
    def function(x, start):
        def turn(i, total):
            return i + 1, body(x, i, total)

        return tf.while_loop(lambda i, _: i < iterations, turn, (0, start))[1]

    return function


def reductions(outcome):
    """How often each reduction runs in one call."""
    transfers = outcome.plan.signatures[0].costs.transfers
    return [each.repeats for each in transfers if "Reduce" in each.step.kind]


def nested(x, i, total):
    return looped(lambda x, j, inner: inner + term(x, j), 2)(x, total) + term(x, i)


BODIES = {
    "add": lambda x, i, total: total + term(x, i),
    "subtract": lambda x, i, total: tf.identity(total) - term(x, i),
    "several terms": lambda x, i, total: tf.add_n([term(x, i), total, term(x, 0)]) + term(x, i),
    "nested loops": nested,
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("dynamic", [(), (7,)])
@pytest.mark.parametrize("compiled", ["off", "on"])
def test_it_is_reduced_once(name, dynamic, compiled):
    inputs = [F(5, 7, 3), F(3, 3)]
    bench = Bench(
        looped(BODIES[name]), inputs, dynamic=dynamic, topology=Topology(compile=compiled)
    )
    assert reductions(bench.run(X4, inputs=BY_BATCH)) == [1]


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "int32", "complex64"])
def test_any_type_is_summed(dtype):
    bench = Bench(looped(BODIES["add"]), [In((5, 7, 3), dtype), In((3, 3), dtype)])
    assert reductions(bench.run(X4, inputs=BY_BATCH)) == [1]


def test_without_iterations_the_start_comes_back_exactly():
    def function(x, start, count):
        return looped(BODIES["add"], count)(x, start)

    start = F(3, 3, make=lambda drawn: np.where(drawn > 0, drawn, -0.0))
    bench = Bench(function, [F(5, 7, 3), start, N(high=1)])
    outcome = bench.run(X4, inputs=BY_BATCH)
    assert reductions(outcome) == [1]
    assert outcome.values[0]["out0"].tobytes() == bench.feed["a1"].tobytes()


@pytest.mark.parametrize(
    "body",
    [
        lambda x, i, total: tf.tanh(total) + term(x, i),
        lambda x, i, total: total + term(x, i) + total,
        lambda x, i, total: total + term(x, i) + tf.ones([3, 3]),
    ],
    ids=["read", "used twice", "a finished term"],
)
def test_a_sum_that_is_needed_is_reduced_in_each_iteration(body):
    bench = Bench(looped(body), [F(5, 7, 3), F(3, 3)])
    assert reductions(bench.run(X4, inputs=BY_BATCH)) == [5]


def test_a_split_sum_stays_as_small_as_its_layout():
    bench = Bench(looped(BODIES["add"]), [F(5, 7, 4), F(4, 4)])
    outcome = bench.run(X4, inputs={**BY_BATCH, "a1": ["x", None]})
    assert reductions(outcome) == [5]


@pytest.mark.slow
@pytest.mark.parametrize("layer", [keras.layers.LSTM, keras.layers.GRU, keras.layers.SimpleRNN])
def test_a_recurrent_layer_reduces_its_gradients_once(layer, tmp_path):
    module = tf.Module()
    cell = layer(8)
    cell.build((None, 12, 5))
    module.held = [weight.value for weight in cell.trainable_weights]

    @tf.function(input_signature=[tf.TensorSpec([None, 12, 5], name="x")])
    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(cell(x) ** 2)
        return {f"g{at}": each for at, each in enumerate(tape.gradient(loss, module.held))}

    tf.saved_model.save(module, tmp_path / "m", signatures=gradients)
    report = dtx.expand(tmp_path / "m", tmp_path / "out", mesh="x=4")
    weights = sum(each.numpy().nbytes for each in module.held)
    assert report["validation"]["passed"]
    assert report["signatures"]["serving_default"]["communication_bytes"] == 2 * 3 * weights
