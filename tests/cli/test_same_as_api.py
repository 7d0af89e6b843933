"""A command and the Python function of its name do the same."""

import json

import pytest

import dtx as api
from dtx.errors import InputError, RunError
from dtx.validation.validating import Validator
from tests.support import dtx
from tests.support.runtime import export_mlp, report_of


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export_mlp(tmp_path_factory.mktemp("same") / "mlp")


def test_expand_gives_one_report_and_shows_the_progress_of_validation(model, tmp_path, capsys):
    progress = []
    returned = api.expand(model, tmp_path / "a", mesh="data=2", progress=progress.append)
    assert dtx(capsys, "expand", model, "--mesh", "data=2", "-o", tmp_path / "b")[0] == 0
    assert returned["validation"]["passed"]
    assert json.loads(json.dumps(returned)) == report_of(tmp_path / "a")
    assert report_of(tmp_path / "a") == report_of(tmp_path / "b")
    assert "Planning" in progress and "Checking the weights" in progress


def test_both_say_how_to_resume_a_validation_that_could_not_run(
    model, tmp_path, capsys, monkeypatch
):
    def fail(*_):
        raise RunError("the disk is full")

    def advice(out):
        return f"{out} is written but not validated. Go on with: dtx validate {out}"

    monkeypatch.setattr(Validator, "run", fail)
    with pytest.raises(RunError) as raised:
        api.expand(model, tmp_path / "a", mesh="data=2")
    assert advice(tmp_path / "a") in " ".join(str(raised.value).split())
    status, _, err = dtx(capsys, "expand", model, "--mesh", "data=2", "-o", tmp_path / "b")
    assert status == 3 and advice(tmp_path / "b") in " ".join(err.split())


@pytest.mark.parametrize(("option", "value"), [("steps", 0), ("tolerance", -1), ("timeout", 0)])
def test_both_refuse_a_validation_option_that_is_out_of_range(option, value, capsys):
    with pytest.raises(InputError, match=f"{option} must be"):
        api.validate("out", **{option: value})
    status, _, err = dtx(capsys, "validate", "out", f"--{option}={value}")
    assert status == 2 and f"--{option}" in err
