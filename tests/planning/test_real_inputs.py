"""The inputs of `dtx expand --inputs` give the sizes for costs, unless the user states others."""

import numpy as np
import pytest
import tensorflow as tf

from dtx import api
from tests.support import dtx
from tests.support.runtime import export, export_mlp, normal, report_of

S = "serving_default"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export_mlp(tmp_path_factory.mktemp("sizes") / "model")


@pytest.mark.parametrize(
    ("flags", "shape", "sample", "is_guessed"),
    [
        ("", (50, 5), [50, 5], False),
        ("--auto", (50, 5), [50, 5], False),
        ("--sample x=64,5", (50, 5), [64, 5], False),
        ("", (50, 4), [8, 5], True),
        ("", (0, 5), [8, 5], True),
    ],
)
def test_which_sizes_count(flags, shape, sample, is_guessed, model, tmp_path, capsys):
    np.savez(tmp_path / "x.npz", **{"x:0": normal(*shape)})
    words = ["--mesh", "d=2", "--inputs", tmp_path / "x.npz", "--no-validate", *flags.split()]
    status, printed, _ = dtx(capsys, "expand", model, "-o", tmp_path / "out", *words)
    signature = report_of(tmp_path / "out")["signatures"][S]
    assert (status, signature["inputs"]["x"]["sample_shape"]) == (0, sample)
    assert bool(signature["guesses"]) == ("guess" in printed) == is_guessed


def test_records_are_one_batch(tmp_path):
    inputs = {"text": ([None], "string")}
    model = export(tmp_path / "model", lambda m, text: {"n": tf.strings.length(text)}, inputs)
    with tf.io.TFRecordWriter(str(tmp_path / "x.tfrecord")) as writer:
        for number in range(11):
            writer.write(b"a" * number)
    report = api.expand(model, tmp_path / "out", mesh="d=2", inputs=tmp_path / "x.tfrecord")
    assert report["signatures"][S]["inputs"]["text"]["sample_shape"] == [11]
    assert report["validation"]["inputs"] == "x.tfrecord"
