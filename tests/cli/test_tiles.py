"""Tiles as users meet them: options, the written model, the report, the search and validation."""

import json
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import dtx as api
from dtx import memory
from dtx.errors import InputError
from dtx.validation.inputs import input_shapes
from tests.support import call, dtx, export, normal

TILES = ["--tile", "image=1,8,1,1"]
SAMPLE = ["--sample", "image=1,256,64,1"]
IMAGE = {"image": [None, None, None, 1]}
KERNELS = {"first": normal(3, 3, 1, 16), "last": normal(3, 3, 16, 1) / 12}


def two_layers(image, first, last, between=tf.nn.relu):
    return tf.nn.conv2d(between(tf.nn.conv2d(image, first, 1, "SAME")), last, 1, "SAME")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export(tmp_path_factory.mktemp("tiles") / "model", two_layers, IMAGE, KERNELS)


def report_of(out):
    return json.loads((out / "report.json").read_text())


def test_a_large_input_is_validated_at_a_smaller_size(model, tmp_path, capsys):
    out = tmp_path / "out"
    status, printed, _ = dtx(
        capsys, "expand", model, *TILES, "--sample", "image=1,32768,32768,1", "-o", out
    )
    assert status == 0 and "in 8 tiles. That is a smaller size" in printed
    signature = report_of(out)["signatures"]["serving_default"]
    (loop,) = signature["tiling"]["loops"]
    assert loop["reads"]["image"]["margins"] == [0, 2, 0, 0]
    # Two eighths are a tile and its padded copy, and the rest is the input and the output.
    assert signature["device_activation_bytes"][0] < (
        0.35 * signature["tiling"]["untiled_activation_bytes"]
    )
    assert signature["device_flops"][0] > signature["tiling"]["untiled_flops"]
    image = normal(2, 5, 3, 1)
    np.testing.assert_allclose(
        call(out, image=image)["out0"], call(model, image=image)["out0"], atol=1e-5
    )


def test_given_inputs_are_cropped_if_the_original_has_no_room(model, tmp_path, monkeypatch):
    np.savez(inputs := tmp_path / "inputs.npz", image=normal(1, 4096, 1024, 1))
    monkeypatch.setattr(memory, "available", lambda: 2 << 30)
    report = api.expand(model, tmp_path / "out", tiles={"image": [1, 8, 1, 1]}, inputs=inputs)
    tiled_call = report["validation"]["signatures"]["serving_default"]["tiled_call"]
    assert report["validation"]["passed"] and tiled_call["reduced"] and tiled_call["tiles"] == 8


def at_least_2048_rows(image, first, last):
    with tf.control_dependencies([tf.debugging.assert_greater_equal(tf.shape(image)[1], 2048)]):
        return two_layers(tf.identity(image), first, last)


def test_an_original_that_rejects_small_sizes_gets_the_largest_that_fit(tmp_path):
    model = export(tmp_path / "m", at_least_2048_rows, IMAGE, KERNELS)
    sizes = {"tiles": {"image": [1, 8, 1, 1]}, "samples": {"image": [1, 2048, 200, 1]}}
    with mock.patch.object(input_shapes, "_LARGEST_MADE_UP", 1 << 20):
        validation = api.expand(model, tmp_path / "out", **sizes)["validation"]
    assert validation["passed"]
    assert validation["signatures"]["serving_default"]["tiled_call"]["reduced"] is False


def test_a_rejected_corner_is_not_blamed_on_the_given_inputs(tmp_path):
    model = export(tmp_path / "m", at_least_2048_rows, IMAGE, KERNELS)
    np.savez(inputs := tmp_path / "inputs.npz", image=normal(1, 2048, 64, 1))
    with (
        mock.patch.object(input_shapes, "_LARGEST_SHARE", 1e-6),
        pytest.raises(InputError, match="too large for the original model, and it rejects a"),
    ):
        api.expand(model, tmp_path / "out", tiles={"image": [1, 8, 1, 1]}, inputs=inputs)


@pytest.mark.parametrize("join", [tf.add, lambda *both: tf.concat(both, -1)])
def test_sizes_that_are_tied_by_a_factor_shrink_together(join, tmp_path):
    def function(image, coarse, first, last):
        pooled = tf.nn.avg_pool2d(image, 2, 2, "VALID")
        both = tf.reduce_sum(join(pooled, coarse), -1, keepdims=True)
        return two_layers(both, first, last)

    model = export(tmp_path / "m", function, {**IMAGE, "coarse": IMAGE["image"]}, KERNELS)
    samples = {"image": [1, 65536, 65536, 1], "coarse": [1, 32768, 32768, 1]}
    report = api.expand(model, tmp_path / "out", tiles={"*": [1, 8, 1, 1]}, samples=samples)
    tiled_call = report["validation"]["signatures"]["serving_default"]["tiled_call"]
    assert report["validation"]["passed"] and tiled_call["reduced"] and tiled_call["tiles"] == 8


def test_fixed_sizes_that_the_original_cannot_take_are_refused_at_once(tmp_path, capsys):
    model = export(tmp_path / "m", two_layers, {"image": [1, 16384, 8192, 1]}, KERNELS)
    with mock.patch.object(memory, "available", lambda: 3 << 30):
        status, _, error = dtx(capsys, "expand", model, *TILES, "-o", tmp_path / "out")
    assert status and "validation does not fit" in error and "--expected" in error
    assert "smaller inputs" not in error


@pytest.mark.parametrize("options", [{"tiles": {"image": [1, 4, 1, 1]}}, {"mesh": "data=2"}])
def test_no_size_is_tried_at_which_a_convolution_is_empty(options, tmp_path):
    def function(image):
        return tf.reduce_sum(tf.nn.conv2d(image, normal(2, 2, 1, 4), 1, "VALID"), [1, 2])

    report = api.expand(export(tmp_path / "m", function, IMAGE), tmp_path / "out", **options)
    tried = report["validation"]["signatures"]["serving_default"]["other_sizes"]
    assert report["validation"]["passed"] and tried
    assert not [sizes for sizes in tried if sizes.endswith(",1,1,1")]


def test_outputs_that_run_only_when_fetched_have_their_own_loops(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        image = v1.placeholder("float32", IMAGE["image"])
        calls = v1.Variable(0.0, name="calls")
        outputs = {"mask": two_layers(image, **KERNELS), "calls": calls.assign_add(1.0) + 0}
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"image": image}, outputs)
    report = api.expand(tmp_path / "m", tmp_path / "out", tiles={"image": [1, 4, 1, 1]})
    assert report["validation"]["passed"]
    assert report["signatures"]["serving_default"]["tiling"]["loops"]


def test_a_sparse_input_keeps_its_sizes_while_the_image_shrinks(tmp_path):
    module = tf.Module()

    @tf.function
    def serve(image, words):
        bias = tf.sparse.reduce_sum(words, 1)[:, None, None, None]
        return {"out": two_layers(image + tf.ensure_shape(bias, [None, 1, 1, 1]), **KERNELS)}

    specs = tf.TensorSpec(IMAGE["image"]), tf.SparseTensorSpec([None, None])
    tf.saved_model.save(module, str(tmp_path / "m"), serve.get_concrete_function(*specs))
    report = api.expand(
        tmp_path / "m",
        tmp_path / "out",
        tiles={"image": [1, 8, 1, 1]},
        samples={"image": [1, 8192, 8192, 1]},
    )
    tiled_call = report["validation"]["signatures"]["serving_default"]["tiled_call"]
    assert report["validation"]["passed"] and tiled_call["reduced"] and tiled_call["tiles"] == 8


def test_state_is_written_once_and_random_numbers_are_those_without_tiles(tmp_path):
    def function(image, first, last, total):
        noisy = image + tf.random.stateless_normal(tf.shape(image), [1, 2])
        noisy += tf.random.uniform(tf.shape(image), seed=3)
        result = two_layers(noisy, first, last)
        return result, total.assign_add(tf.reduce_mean(result))

    model = export(tmp_path / "m", function, IMAGE, {**KERNELS, "total": 0.0})
    report = api.expand(model, tmp_path / "out", tiles={"image": [1, 4, 1, 1]}, validate=False)
    assert report["signatures"]["serving_default"]["tiling"]["loops"]

    def two_calls(folder):
        signature = (loaded := tf.saved_model.load(str(folder))).signatures["serving_default"]
        calls = [signature(image=tf.constant(normal(1, 20, 6, 1))) for _ in range(2)]
        del loaded
        return tf.nest.flatten(calls)

    for got, want in zip(two_calls(tmp_path / "out"), two_calls(model), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_a_limit_implies_the_search_which_chooses_tiles(model, tmp_path, capsys):
    out = tmp_path / "out"
    words = ["--devices", "1", "--max-device-memory", "512KiB", *SAMPLE, "--no-validate"]
    assert dtx(capsys, "expand", model, *words, "-o", out)[0] == 0
    signature = report_of(out)["signatures"]["serving_default"]
    assert signature["device_activation_bytes"][0] < 512 << 10
    again = api.analyze(model, spec=out / "layouts.yaml")["signatures"]["serving_default"]
    assert again["tiling"] == signature["tiling"]


def test_the_search_adds_tiles_to_a_mesh(model, capsys):
    words = ["--devices", "2", "--max-device-memory", "300KiB", *SAMPLE]
    status, printed, _ = dtx(capsys, "plan", model, *words)
    assert status == 0 and "\ntiles:" in printed


def test_the_search_adds_no_tiles_to_a_plan_that_fits(model, capsys):
    words = ["--devices", "1", "--max-device-memory", "1GiB", *SAMPLE]
    status, printed, _ = dtx(capsys, "plan", model, *words)
    assert status == 0 and "tiles" not in printed


def test_a_limit_below_the_input_itself_is_not_met(model, capsys):
    words = ["--devices", "1", "--max-device-memory", "32KiB", *SAMPLE]
    status, _, error = dtx(capsys, "plan", model, *words)
    assert status == 1 and "32.0 KiB" in error


@pytest.mark.parametrize(
    ("name", "sentence"),
    [
        ("image", "in [1, 8, 1, 1] tiles"),
        ("Relu", "with margins of [0, 1, 0, 0].\n  It never exists in full."),
        ("out0", "It is also kept in full."),
    ],
)
def test_explain(model, capsys, name, sentence):
    assert sentence in dtx(capsys, "explain", model, name, *TILES, *SAMPLE)[1]


def test_an_op_in_one_piece_is_a_warning_with_its_memory(tmp_path, capsys):
    def function(image, first, last):
        return two_layers(image, first, last, lambda x: tf.sort(x, axis=1))

    model = export(tmp_path / "m", function, IMAGE, KERNELS)
    printed = "".join(dtx(capsys, "check", model, *TILES, *SAMPLE)[1:])
    assert "TopKV2 runs in one piece, on up to 3.0 MiB" in printed


def test_a_baseline_guards_the_counts(model, tmp_path):
    def check(count, **options):
        tiles = {"image": [1, count, 1, 1]}
        return api.check(model, tiles=tiles, baseline=tmp_path / "plan.json", **options)

    check(8, update=True)
    assert check(8)["passed"]
    assert "tiles" in [finding["code"] for finding in check(16)["findings"]]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("image=1,0,1,1", "'0' is not a number of tiles"),
        ("image=1,-2,1,1", "'-2' is not a number of tiles"),
        ("image=1,8", "2 counts of tiles for image, which has the shape [?, ?, ?, 1]"),
        ("imag=1,8,1,1", "image"),
        ("1,8,1,1", "names no input"),
        ("image=1,1000,1000,1", "the limit is 65,536"),
    ],
)
def test_bad_counts(model, tmp_path, capsys, option, cause):
    status, _, error = dtx(capsys, "expand", model, "--tile", option, "-o", tmp_path / "out")
    assert status == 2 and cause in error and not (tmp_path / "out").exists()
    assert "no mesh" not in error
