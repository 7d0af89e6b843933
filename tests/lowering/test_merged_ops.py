"""oneDNN's merging of a convolution with its neighbours never makes a call wait for itself."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

import dtx
from dtx.emit import Ref, Scope
from dtx.emit.merged_ops import safe_to_await, would_merge
from dtx.emit.nodes import argument
from dtx.ir import DType
from dtx.lowering.outlining.calls import LEAST_NODES
from tests.support import call, export, normal

v1 = tf.compat.v1
X = normal(4, 8, 8, 8)
WEIGHTS = {"first": normal(1, 1, 8, 8), "bias": normal(8), "second": normal(3, 3, 8, 8, seed=1)}


def assert_stock_tensorflow_answers(tmp_path, function, mesh, spec):
    model, out = export(tmp_path / "m", function, {"x": [None, 8, 8, 8]}, WEIGHTS), tmp_path / "out"
    dtx.expand(model, out, mesh=mesh, spec=spec, validate=False)
    config = v1.ConfigProto(device_count={"CPU": 2}, operation_timeout_in_ms=10_000)
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        signature = v1.saved_model.load(session, ["serve"], str(out)).signature_def[
            "serving_default"
        ]
        got = session.run(signature.outputs["out0"].name, {signature.inputs["x"].name: X})
    np.testing.assert_allclose(got, call(model, x=X)["out0"], rtol=1e-3, atol=1e-3)


def test_a_convolution_before_a_call_that_adds_its_bias(tmp_path):
    def function(x, first, bias, second):
        y = tf.nn.bias_add(tf.nn.conv2d(x, first, 1, "VALID"), bias)
        y = tf.reshape(y, [tf.shape(x)[0], 64, 8])
        for _ in range(LEAST_NODES):
            y = tf.sin(y)
        return [y * second[0, 0, 0]]

    assert_stock_tensorflow_answers(tmp_path, function, "x=1", {})


def test_a_bias_whose_gather_is_delayed_to_save_memory(tmp_path):
    def function(x, first, bias, second):
        y = tf.nn.bias_add(tf.nn.conv2d(x, first, 1, "VALID"), bias)
        return [tf.nn.conv2d(y, second, 1, "SAME")]

    spec = {
        "inputs": {"x": ["x", "..."]},
        "variables": {"first": ["...", "x"], "bias": ["x"], "second": ["...", "x"]},
        "tensors": {"Conv2D": ["x", "..."]},
        "shapes": {"x": [4, 8, 8, 8]},
        "limits": {"max_device_memory": 1},
    }
    assert_stock_tensorflow_answers(tmp_path, function, "x=2", spec)


def test_a_wait_goes_back_past_every_op_that_is_merged_with_the_next():
    chain = [argument(DType.float32, 0, Scope())]
    for op in ("Relu", "Pad", "Identity", "Conv2D"):
        chain.append(Ref(replace(chain[-1].node, op=op, inputs=[chain[-1]])))
    _, relu, _, padded, convolved = chain
    assert safe_to_await(convolved) == safe_to_await(padded) == safe_to_await(relu) == relu
    assert would_merge(padded, convolved.node) and not would_merge(relu, convolved.node)
