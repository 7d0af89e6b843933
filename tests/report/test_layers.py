"""Which layer a tensor or a weight belongs to."""

import tensorflow as tf
from msgspec import convert

import dtx
from dtx.report.document import Report
from dtx.report.layers import Layers
from tests.support import export, normal
from tests.support.reports import FIXTURE, transformer


def layers_of(model, **options):
    report = convert(dtx.analyze(model, **options), Report)
    return Layers(plan := report.signatures["serving_default"], report.variables), plan


def test_layers_feed_each_other_and_hold_all_traffic():
    layers, plan = layers_of(transformer(), spec=FIXTURE / "spec.yaml")
    assert {
        ("tokens", "embedding"),
        ("embedding", "block_0"),
        ("block_0", "block_1"),
    } <= layers.edges
    assert {each.layer for each in plan.collectives} <= {*layers.names}


def test_a_weight_and_its_copies_belong_to_the_layers_that_use_them(tmp_path):
    def tied(x, w):
        copy = tf.identity(w, "argument_0")
        with tf.name_scope("first"):
            x = x @ copy
        with tf.name_scope("second"):
            x = tf.identity(x @ tf.transpose(copy), "w")
        with tf.name_scope("last"):
            return tf.while_loop(lambda i, x: x[0, 0] > i, lambda i, x: (i + 1, x / 2), (0.0, x))

    layers, _ = layers_of(
        export(tmp_path / "m", tied, {"x": [4, 4]}, {"second/w": normal(4, 4)}), mesh="data=2"
    )
    assert layers.of_weight["second/w"] == layers.of_tensor["argument_0"] == ["first", "second"]
    assert layers.of_tensor["second/w"] == ["second"]
    assert not [name for name in layers.names if "argument" in name or ":" in name]
