"""The proof that the rows of a batch do not mix, held against what the models really compute."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from dtx.analysis.rows import why_rows_may_mix
from dtx.planning.request import Request
from dtx.spec import read_spec
from tests.support import call, export, normal

W = normal(6, 6)


def batch(x):
    return tf.shape(x)[0]


def as_float(number):
    return tf.cast(number, tf.float32)


def checked(check):
    def function(x):
        with tf.control_dependencies([check(x)]):
            return x + 1

    return function


def looped(condition, step):
    return lambda x: tf.while_loop(condition, lambda i, h: (i + 1, step(h)), (0, x))[1]


def through_time_major(x):
    flat = tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 6]) @ W
    return tf.transpose(tf.reshape(flat, [tf.shape(x)[1], -1, 6]), [1, 0, 2])


def parsed(x):
    records = tf.fill([batch(x)], b"")
    feature = tf.io.FixedLenFeature([], tf.float32, 2.0)
    return tf.io.parse_example(records, {"f": feature})["f"][:, None, None] * x


INDEPENDENT = {
    "dense": lambda x: tf.nn.softmax(tf.tensordot(x, W, 1)),
    "attention": lambda x: tf.nn.softmax(x @ tf.transpose(x, [0, 2, 1])) @ x,
    "merged after the sequence": through_time_major,
    "a token for each row": lambda x: tf.concat([tf.tile(W[None, :1], [batch(x), 1, 1]), x], 1),
    "a filled tensor": lambda x: x + tf.ones(tf.shape(x)),
    "the length as a number": lambda x: x / as_float(tf.shape(x)[1]),
    "a convolution": lambda x: tf.nn.conv1d(x, normal(3, 6, 2), 1, "SAME"),
    "a gather within rows": lambda x: tf.gather(x, tf.argmax(x[..., 0], 1), batch_dims=1),
    "a loop of fixed length": looped(lambda i, _: i < 3, lambda h: tf.tanh(h @ W)),
    "a map over rows": lambda x: tf.map_fn(lambda row: row - tf.reduce_mean(row), x),
    "a branch on a size": lambda x: tf.cond(tf.shape(x)[1] > 2, lambda: x + 1, lambda: x * 2),
    "a check of every element": checked(lambda x: tf.debugging.assert_less(x, 100.0)),
    "parsing": parsed,
}
MIXED = {
    "a mean": (lambda x: x - tf.reduce_mean(x, 0), "Mean"),
    "the batch size": (lambda x: x / as_float(batch(x)), "size of the batch"),
    "positions": (lambda x: x + as_float(tf.range(batch(x)))[:, None, None], "size of the batch"),
    "a range from the size": (
        lambda x: x + as_float(tf.range(batch(x), batch(x) + 6)),
        "size of the batch",
    ),
    "a column by the size": (lambda x: x[:, :, batch(x)], "StridedSlice"),
    "a slice from the size": (lambda x: tf.slice(x, [0, 0, batch(x)], [-1, -1, 1]), "Slice"),
    "a roll by the size": (lambda x: tf.roll(x, batch(x), 2), "Roll"),
    "a reversal": (lambda x: x[::-1], "StridedSlice"),
    "a scan": (lambda x: tf.cumsum(x, 0), "Cumsum"),
    "a softmax": (lambda x: tf.nn.softmax(x, 0), "Softmax"),
    "the first row": (lambda x: x + x[:1], "StridedSlice"),
    "a scrambling reshape": (
        lambda x: tf.reshape(tf.transpose(x, [1, 0, 2]), tf.shape(x)),
        "Reshape",
    ),
    "pairs": (lambda x: x[:, 0] @ tf.transpose(x[:, 0]), "MatMul"),
    "a time-major output": (lambda x: tf.transpose(x, [1, 0, 2]), "first dimension"),
    "flattened rows": (lambda x: tf.reshape(x, [-1, 6]), "first dimension"),
    "filtered rows": (lambda x: tf.boolean_mask(x, x[:, 0, 0] > 0), "Where"),
    "noise": (lambda x: x + tf.random.normal([6]), "random"),
    "seeded noise": (lambda x: x + tf.random.stateless_normal(tf.shape(x), [1, 2]), "Stateless"),
    "a loop until all are done": (
        looped(lambda i, h: tf.reduce_any(h < 3), lambda h: h + 1),
        "iterations",
    ),
    "a loop that mixes": (looped(lambda i, _: i < 3, lambda h: tf.cumsum(h, 0)), "Cumsum"),
    "a map that sees the batch": (lambda x: tf.map_fn(lambda row: row + x[0], x), ""),
    "a map that sees the size": (lambda x: tf.map_fn(lambda row: row * as_float(batch(x)), x), ""),
    "a branch on all rows": (
        lambda x: tf.cond(tf.reduce_all(x > 0), lambda: x + 1, lambda: x * 2),
        "If",
    ),
    "a check that others can pass": (
        checked(lambda x: tf.debugging.Assert(tf.reduce_any(x > 0), [x])),
        "",
    ),
}


def reason_for(model):
    analysis = Request(model).analyze(read_spec(None))
    return why_rows_may_mix(analysis, analysis.model.functions[0])


def assert_rows_are_independent(model):
    assert reason_for(model) is None
    x = normal(5, 4, 6)
    apart = [call(model, x=rows)["out0"] for rows in (x[:2], x[2:])]
    np.testing.assert_allclose(call(model, x=x)["out0"], np.concatenate(apart), atol=1e-5)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_proved_so(name, tmp_path):
    assert_rows_are_independent(export(tmp_path, INDEPENDENT[name], {"x": [None, None, 6]}))


def test_a_recurrent_layer_keeps_rows_apart(tmp_path):
    layer = keras.layers.LSTM(3, return_sequences=True)
    layer.build([None, None, 6])
    module = tf.Module()
    module.held = [weight.value for weight in layer.weights]
    spec = tf.TensorSpec([None, None, 6], name="x")
    module.serve = tf.function(lambda x: {"out0": layer(x)}, [spec], autograph=False)
    tf.saved_model.save(module, str(tmp_path), signatures=module.serve)
    assert_rows_are_independent(tmp_path)


@pytest.mark.parametrize("name", MIXED)
def test_anything_else_gets_its_reason(name, tmp_path):
    function, cause = MIXED[name]
    reason = reason_for(export(tmp_path, function, {"x": [None, None, 6]}))
    assert reason is not None and cause in reason


def test_a_write_keeps_requests_apart(tmp_path):
    def count(x, calls):
        return x + calls.assign_add(1.0)

    assert "side effect" in reason_for(export(tmp_path, count, {"x": [None]}, {"calls": 0.0}))


def test_inputs_without_a_batch_are_settings(tmp_path):
    inputs = {"x": [None, 6], "y": [None, 1], "scale": [], "bias": [6]}
    assert reason_for(export(tmp_path, lambda x, y, s, b: x * y * s + b, inputs)) is None
    assert "dynamic" in reason_for(export(tmp_path / "fixed", tf.sin, {"x": [4, 6]}))
