"""What a mesh axis splits if nothing is pinned, in a plan and in the starter spec."""

import numpy as np
import pytest
import tensorflow as tf
import yaml

import dtx as package
from tests.support import dtx, export, normal

ROWS, BATCH = [None, "d", None, None], ["d", None, None, None]


def convolution(image, kernel):
    return tf.nn.conv2d(image, kernel, 1, "SAME")


def channels_first(image, kernel):
    return convolution(tf.transpose(image, [0, 2, 3, 1]), kernel)


def image_model(folder, shape, function=convolution):
    return export(folder / "model", function, {"image": shape}, {"kernel": normal(3, 3, 3, 8)})


def layouts(model, **options):
    (plan,) = package.analyze(model, **options)["signatures"].values()
    return {key: entry["layout"] for key, entry in plan["inputs"].items()}


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ([1, 64, 64, 3], {}, ROWS),
        ([1, 48, 64, 3], {}, ROWS),
        ([1, None, None, 3], {}, ROWS),
        ([1, 1, 64, 3], {}, [None, None, "d", None]),
        ([2, 64, 64, 3], {}, ROWS),
        ([6, 64, 64, 3], {}, BATCH),  # Two idle devices cost less than halos.
        ([8, 64, 64, 3], {}, BATCH),
        ([None, 64, 64, 3], {}, BATCH),
        ([None, 64, 64, 3], {"shapes": ["image=1,64,64,3"]}, ROWS),
        ([None, 64, 64, 3], {"samples": ["image=1,64,64,3"]}, BATCH),
    ],
)
def test_a_small_batch_gives_way_to_what_divides_the_work(shape, options, expected, tmp_path):
    assert layouts(image_model(tmp_path, shape), mesh="d=8", **options) == {"image": expected}


def test_channels_are_passed_over(tmp_path):
    model = image_model(tmp_path, [1, 3, 64, 64], channels_first)
    for mesh in ("d=3", "d=8"):
        assert layouts(model, mesh=mesh) == {"image": [None, None, "d", None]}


def test_a_batch_stays_split_if_nothing_else_divides_the_work(tmp_path):
    model = export(tmp_path / "model", tf.linalg.inv, {"x": [2, 32, 32]})
    assert layouts(model, mesh="d=8") == {"x": ["d", None, None]}


def test_a_small_setting_does_not_stand_for_the_batch(tmp_path):
    model = export(tmp_path / "model", tf.multiply, {"x": [None, 16], "scale": [1]})
    assert layouts(model, mesh="d=4")["x"] == ["d", None]


def test_each_signature_has_its_own_choice(tmp_path):
    module = tf.Module()
    module.kernel = tf.Variable(normal(3, 3, 3, 8))
    shapes = {"square": [1, 64, 64, 3], "strip": [1, 1, 64, 3], "many": [None, 8, 8, 3]}
    function = tf.function(lambda x: convolution(x, module.kernel), autograph=False)
    signatures = {
        name: function.get_concrete_function(tf.TensorSpec(shape)) for name, shape in shapes.items()
    }
    tf.saved_model.save(module, str(tmp_path / "model"), signatures)
    plans = package.analyze(tmp_path / "model", mesh="d=8")["signatures"]
    assert [plans[name]["inputs"]["x"]["layout"].index("d") for name in shapes] == [1, 2, 0]


def test_one_row_of_real_inputs_keeps_a_dynamic_batch_split(tmp_path, capsys):
    np.savez(tmp_path / "one.npz", image=normal(1, 16, 16, 3))
    model = image_model(tmp_path, [None, 16, 16, 3])
    starter = dtx(capsys, "init", model, "--mesh", "d=4", "--inputs", tmp_path / "one.npz")[1]
    assert yaml.safe_load(starter)["inputs"] == {"image": ["d", "..."]}
    assert "To split the rows of an image instead, write [null, d, ...]." in starter


def test_expand_and_init_say_what_they_chose(tmp_path, capsys):
    model = image_model(tmp_path, [1, 32, 32, 3])
    choice = "the axis rows splits dimension 1 of image, since the batch is too small"
    status, out, err = dtx(capsys, "expand", model, "--mesh", "rows=4", "-o", tmp_path / "out")
    assert status == 0 and choice in out and "warning" not in err
    _, starter, err = dtx(capsys, "init", model, "--mesh", "rows=4")
    assert yaml.safe_load(starter)["inputs"] == {"image": [None, "rows", "..."]} and not err
    assert choice in starter.replace("\n#", "")


def test_init_says_when_it_splits_nothing(tmp_path, capsys):
    model = export(tmp_path / "model", tf.tanh, {"x": [1, 2]})
    _, starter, err = dtx(capsys, "init", model, "--mesh", "rows=4")
    assert yaml.safe_load(starter)["inputs"] == {"x": "replicated"}
    assert "No input has a dimension" in starter and "nothing is split over the axis rows" in err


def test_init_says_when_a_small_batch_leaves_devices_idle(tmp_path, capsys):
    _, starter, err = dtx(capsys, "init", image_model(tmp_path, [6, 64, 64, 3]), "--mesh", "d=8")
    assert yaml.safe_load(starter)["inputs"] == {"image": ["d", "..."]}
    assert "2 of them hold nothing" in err
