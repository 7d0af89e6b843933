"""A spec's entries are kept or refused, never dropped. Where one is missing, the guess is valid."""

import pytest
import tensorflow as tf

import dtx
from dtx.report.stored import read_report
from tests.support import export, normal

SERVE = "serving_default"


def transposed(x):
    return tf.reduce_sum(tf.transpose(tf.tanh(x), name="inner"), 0)


def padded(x):
    with tf.name_scope("layer"):
        wider = tf.pad(x[:, :, None, None], [[0, 0], [1, 1], [0, 0], [0, 0]], name="inner")
        return tf.nn.conv2d(wider, normal(3, 1, 1, 2), 1, "VALID")


def tensors(model, **spec):
    return dtx.analyze(model, mesh="t=2", spec=spec)["signatures"][SERVE]["tensors"]


@pytest.mark.parametrize(("function", "name"), [(transposed, "inner"), (padded, "layer/inner")])
@pytest.mark.parametrize("is_glob", [False, True])
def test_a_place_survives_a_fusion(function, name, is_glob, tmp_path):
    model = export(tmp_path / "model", function, {"x": [None, 6]})
    assert name not in tensors(model)
    assert tensors(model, place={"*inner" if is_glob else name: {"t": 1}})[name]["at"] == {"t": 1}


def test_a_glob_over_a_layer_leaves_it_fused(tmp_path):
    found = tensors(
        export(tmp_path / "model", padded, {"x": [None, 6]}), place={"layer/*": {"t": 1}}
    )
    assert "layer/inner" not in found and found["layer/Conv2D"]["at"] == {"t": 1}


def test_an_empty_limit_and_flags_that_disagree_are_refused(tmp_path):
    model = export(tmp_path / "model", tf.tanh, {"x": [None, 6]})
    for limit in ("max_device_weights", "max_collectives", "allow_fallbacks"):
        with pytest.raises(dtx.SpecError, match=f"{limit} has no value"):
            dtx.check(model, mesh="d=2", spec={"limits": {limit: None}})
    with pytest.raises(dtx.SpecError, match="--stages 2 and --mesh stage=4 disagree"):
        dtx.check(model, mesh="stage=4", stages=2)
    assert dtx.analyze(model, mesh="stage=2", stages=2)["mesh"] == {"stage": 2}
    assert dtx.analyze(model, spec={"mesh": {"stage": 4}}, stages=2)["mesh"] == {"stage": 2}


@pytest.mark.parametrize(
    ("assume", "side"), [({}, 6), ({"resize/ResizeBilinear": [8, 4, 4, 3]}, 0)]
)
def test_no_size_in_a_report_is_negative(assume, side, tmp_path):
    def function(x, scale, kernel):
        image = tf.image.resize(x, tf.cast([64 * scale] * 2, tf.int32))
        return tf.nn.conv2d(image, kernel, 1, "VALID")

    inputs = {"x": [None, 64, 64, 3], "scale": []}
    model = export(tmp_path / "model", function, inputs, {"kernel": normal(11, 11, 3, 4)})
    dtx.expand(model, tmp_path / "out", mesh="d=2", spec={"assume": assume}, validate=False)
    assert read_report(tmp_path / "out").signatures[SERVE].outputs["out0"].sample_shape == [
        8,
        side,
        side,
        4,
    ]
