"""Recorded outputs stand in for the original."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

from dtx import validate
from dtx.errors import InputError, ValidationError
from tests.support import dtx
from tests.support.runtime import edit_linked, expand, export, export_trainer, normal, report_of
from tests.support.v1_exports import dense, export_v1, v1

S = "serving_default"
X, W = normal(4, 5), normal(5, 3)
Y = np.tanh(X @ W)
ROWS = {"x": ([None, 5], "float32")}


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    def serve(m, x):
        y = tf.tanh(x @ m.w)
        best = tf.argmax(y, 1, tf.int32)
        return {"y": y, "best": best, "label": tf.as_string(best)}

    folder = tmp_path_factory.mktemp("expected")
    out = expand(export(folder / "model", serve, ROWS, w=W), folder / "out", mesh="d=3")
    shutil.rmtree(folder / "model")
    return out


@pytest.fixture
def out(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "out")


def against(out, signature=None, x=X, **outputs):
    np.savez(out.parent / "x.npz", x=x)
    np.savez(out.parent / "y.npz", **outputs)
    files = {"inputs": out.parent / "x.npz", "expected": out.parent / "y.npz"}
    return validate(out, **files, signature=signature)


def test_outputs_pass_as_a_client_would_have_saved_them(out):
    best = Y.argmax(1)
    result = against(out, y=Y.astype(float).round(7), best=best, label=best.astype(str))
    assert (result["passed"], result["not_compared"], result["expected"]) == (True, [], "y.npz")
    assert report_of(out)["validation"] == result
    assert "against the outputs in y.npz" in (out / "report.html").read_text()


def test_outputs_that_the_file_lacks_are_named(out):
    result = against(out, y=Y)
    assert result["passed"]
    assert {entry["name"] for entry in result["not_compared"]} == {"best", "label"}


@pytest.mark.parametrize("wrong", [Y + 1e-3, Y[:3], Y * np.nan])
def test_other_outputs_fail(out, wrong):
    with pytest.raises(ValidationError, match=r"does not match .*y\.npz.* the output y"):
        against(out, y=wrong)


def test_a_fault_in_the_model_fails(out):
    edit_linked(out, lambda node: node.op == "Tanh" and setattr(node, "op", "Sin"))
    with pytest.raises(ValidationError, match="the output y"):
        against(out, y=Y)


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        ({}, "holds no arrays"),
        ({"lable": Y}, "'lable', which is not an output.* Nearest: label"),
        ({"y": Y[0]}, r"y is float32\[3\]; it must be float32\[\?, 3\]"),
        ({"best": Y[:, 0]}, "best is float32"),
    ],
)
def test_a_file_that_cannot_be_the_outputs_is_bad_input(out, outputs, cause):
    with pytest.raises(InputError, match=cause):
        against(out, **outputs)
    assert report_of(out)["validation"] is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--expected y.npz", "Add --inputs"),
        ("--expected y.npz --inputs x.npz --model m", "not with both"),
        ("--signature s", "Add --expected"),
    ],
)
def test_flags_that_do_not_go_together(flags, cause, capsys):
    status, _, err = dtx(capsys, "validate", "out", *flags.split())
    assert status == 2 and cause in err


def test_the_signature_is_the_default_unless_one_is_named(tmp_path):
    def scaled(factor, key="y"):
        def build():
            x = v1.placeholder(tf.float32, [None, 6])
            return {"x": x}, {key: x * factor}

        return build

    others = {"double": scaled(2), "a": scaled(3, "z"), "b": scaled(4, "z")}
    out, x = (
        expand(export_v1(tmp_path, dense, **others), tmp_path / "out", mesh="d=2"),
        normal(2, 6),
    )
    assert list(against(out, "double", x, y=2 * x)["signatures"]) == ["double"]
    with pytest.raises(InputError, match=S):
        against(out, x=x, y=2 * x)
    with pytest.raises(InputError, match=r"fit a, b\. Say which"):
        against(out, x=x, z=3 * x)


def test_a_training_step_is_called_once_from_its_checkpoint(tmp_path):
    out = expand(export_trainer(tmp_path / "model"), tmp_path / "out", mesh="d=2")
    result = against(out, loss=np.mean(np.square(X @ normal(5, 6) - 1)))
    assert result["passed"] and result["signatures"][S]["calls"] == 1
    assert {entry["name"] for entry in result["not_compared"]} == {"w", "count"}


def test_random_outputs_prove_nothing(tmp_path):
    model = export(tmp_path / "model", lambda m, x: {"y": tf.nn.dropout(x, 0.5)}, ROWS)
    with pytest.raises(ValidationError, match=r"nothing could be compared: y\. .*--expected"):
        against(expand(model, tmp_path / "out", mesh="d=2"), y=X)
