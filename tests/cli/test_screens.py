"""What the commands print in a terminal, and what they say of a folder that was not validated."""

import fcntl
import json
import os
import pty
import re
import shutil
import struct
import subprocess
import sys
import termios

import numpy as np
import pytest
import tensorflow as tf

import dtx as package
from dtx.validation.supervising import Supervisor
from tests.support import dtx, export, normal
from tests.support.reports import lopsided, spec_file
from tests.support.runtime import export_trainer

SCOPE = "a_model/its_encoder/its_block_{}/self_attention/a_projection"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with a model that has long names and two equal signatures, and inputs for it."""
    folder, module = tmp_path_factory.mktemp("screens"), tf.Module()
    module.kernels = [
        tf.Variable(normal(64, 64) / 8, name=f"{SCOPE.format(at)}/kernel") for at in range(4)
    ]

    @tf.function(input_signature=[tf.TensorSpec([None, 64], name="x")], autograph=False)
    def serve(x):
        for at, kernel in enumerate(module.kernels):
            with tf.name_scope(SCOPE.format(at)):
                x = tf.tanh(x @ kernel)
        return {"y": x}

    tf.saved_model.save(module, str(folder / "model"), {"serve": serve, "serving_default": serve})
    np.savez(folder / "x.npz", x=normal(4, 64))
    package.expand(folder / "model", folder / "staged", stages=4, validate=False)
    return folder


@pytest.fixture
def here(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "private-name"))
    return tmp_path / "private-name"


@pytest.mark.parametrize("width", [60, 80])
@pytest.mark.parametrize(
    "words",
    [
        "expand model --stages 4 --micro-batches 2 -o out",
        "expand model --auto --devices 2 --no-validate",
        "expand model --mesh d=2 -o staged",
        "expand model --mesh d=2 --no-such-option-of-this-or-any-other-command-that-dtx-has",
        "validate staged",
        "run staged --inputs x.npz",
        "bench staged --seconds 0",
        "check model --stages 2 --baseline staged/report.json",
        "explain model y --mesh d=2 --signature serve",
        "inspect layouts staged --all",
        "inspect layouts model --mesh d=8 --match x --sample x=80000,64",
        "inspect collectives staged",
        "inspect costs staged",
        "inspect program model --stages 2",
        "inspect shapes model",
        "inspect names model",
    ],
)
def test_no_line_is_wider_than_the_terminal(words, width, here, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    status, out, err = dtx(capsys, *words.split())
    assert status < 3 and out + err
    assert [line for line in (out + err).splitlines() if len(line) > width] == []


def test_a_terminal_gives_the_width_and_a_pipe_gives_none(project):
    command = [sys.executable, "-m", "dtx", "inspect", "costs", project / "staged"]
    reader, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 70, 0, 0))
    environment = os.environ | {"NO_COLOR": "1", "TERM": "xterm"}
    subprocess.run(command, stdin=terminal, stdout=terminal, env=environment, check=True)
    os.close(terminal)
    with open(reader, "rb", buffering=0) as screen:
        shown = screen.read(10_000).decode()
    assert 60 < max(len(line) for line in shown.splitlines() if "\x1b" not in line) <= 70
    assert max(map(len, subprocess.check_output(command, text=True).splitlines())) > 100


def test_expand_answers_four_questions_in_order_on_one_screen(here, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = dtx(capsys, "expand", "model", "--mesh", "data=2", "-o", "out")
    answers = ["data splits the batch", "Validation passed", "Each device needs", "traffic"]
    positions = [out.index(text) for text in (*answers, "dtx run out", "serve.sh")]
    assert status == 0 and positions == sorted(positions)
    # The server's three commands follow, in five lines unless the paths are as long as a test's.
    assert len(out.partition("  mkdir")[0].splitlines()) + 5 <= 24
    assert out.count("serve, serving_default") == 1


def test_expand_says_whether_the_limits_are_kept(here, capsys):
    spec = spec_file(here, "limits: {max_device_weights: 1MiB, max_device_memory: 1KiB}")
    _, out, err = dtx(capsys, "expand", "model", "--mesh", "d=2", "--spec", spec, "--no-validate")
    assert "It is not validated." in out and "dtx validate model-dtx" in out
    assert "within the limit of 1.0 MiB" in out and "over the limit of 1.0 KiB" in err


def test_an_interrupted_validation_says_what_is_written(here, capsys, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Supervisor, "run", interrupt)
    status, _, err = dtx(capsys, "expand", "model", "--mesh", "d=2", "-o", "staged", "--force")
    assert status == 130 and "staged.unvalidated is written but not validated." in err


@pytest.mark.parametrize(("spec", "mark"), [("", "~"), ("assume: {while: 3}", "")])
def test_plan_marks_an_idle_share_that_rests_on_a_guess(spec, mark, tmp_path, capsys):
    def function(x, first, second):
        return tf.while_loop(lambda x: x[0, 0] < 1, lambda x: [x @ second], [x @ first])

    weights = dict.fromkeys(("first", "second"), normal(8, 8))
    model = export(tmp_path / "model", function, {"x": [4, 8]}, weights)
    out = dtx(capsys, "plan", model, "--stages", 2, "--spec", spec_file(tmp_path, spec))[1]
    assert re.findall(r"idle for (~?)\d+%", out) == [mark]


def test_alike_signatures_share_their_rows_of_results(here, capsys):
    out = dtx(capsys, "validate", "staged")[1]
    assert [line.split()[:3] for line in out.splitlines() if line.endswith("ok")] == [
        ["serve,", "serving_default", "y"]
    ]


def test_run_has_no_column_for_values_that_it_does_not_show(here, capsys):
    out = dtx(capsys, "run", "staged", "--inputs", "x.npz")[1]
    assert out.splitlines()[0].split() == ["output", "dtype", "shape"]


@pytest.mark.parametrize("words", ["run staged --inputs x.npz", "bench staged --seconds 0 --json"])
def test_a_folder_that_has_not_passed_validation_says_so(words, here, capsys):
    assert "warning: staged was never validated" in dtx(capsys, *words.split())[2]
    np.savez("wrong.npz", y=np.ones((4, 64), np.float32))
    against_wrong = ["--inputs", "x.npz", "--expected", "wrong.npz", "--signature", "serve"]
    assert dtx(capsys, "validate", "staged", *against_wrong)[0] == 1
    assert "warning: staged failed its validation" in dtx(capsys, *words.split())[2]
    assert dtx(capsys, "validate", "staged")[0] == 0
    assert "warning" not in dtx(capsys, *words.split())[2]


@pytest.mark.parametrize("validate", [False, True])
def test_a_saved_state_has_the_standing_of_its_folder(validate, tmp_path, capsys):
    report = package.expand(
        export_trainer(tmp_path / "model"), tmp_path / "0", mesh="d=2", validate=validate
    )
    name, train = next(each for each in report["signatures"].items() if each[1]["updates"])
    inputs = {key: normal(*entry["sample_shape"]) for key, entry in train["inputs"].items()}
    np.savez(tmp_path / "x.npz", **inputs)
    flags = ["--signature", name, "--inputs", tmp_path / "x.npz", "--save-state"]
    for at in range(3):
        status, _, err = dtx(capsys, "run", tmp_path / str(at), *flags, tmp_path / str(at + 1))
        assert status == 0 and ("never validated" in err) != validate


def test_a_result_names_no_folder_above_it_and_moves_with_its_model(here, capsys):
    spec = spec_file(here, "mesh: {d: 2}\nassume: {Identity: [8, 64]}\ninputs: {x: [d, null]}\n")
    package.expand(here / "model", here / "results/out", spec=spec, inputs=here / "x.npz")
    assert dtx(capsys, "run", "results/out", "--inputs", "x.npz", "--save-state", "state")[0] == 0
    assert (
        dtx(capsys, "expand", here / "model", "--auto", "--devices=2", "-o", here / "auto")[0] == 0
    )
    files = [file for file in here.rglob("*") if file.is_file()]
    assert [file for file in files if b"private-name" in file.read_bytes()] == []

    moved = here.rename(here.with_name("moved"))
    os.chdir("/")
    sources = [
        json.loads((moved / name / "report.json").read_text())["source"]
        for name in ("results/out", "state")
    ]
    assert [(source["model"], source["spec"]) for source in sources] == [
        ("../../model", "../../spec.yaml"),
        ("../model", "../spec.yaml"),
    ]
    assert all(package.validate(moved / name)["passed"] for name in ("results/out", "state"))
    assert f"{str(moved)[1:]}/spec.yaml:2: " in dtx(capsys, "inspect", "costs", moved / "state")[2]
    status, _, err = dtx(capsys, "validate", (moved / "results/out").rename(moved / "alone"))
    assert status == 2 and "was moved without it" in err


def test_the_fullest_device_is_chosen_with_its_weights(tmp_path, capsys):
    model, spec = lopsided(tmp_path)
    report = package.analyze(model, spec=spec_file(tmp_path, spec))
    (plan,) = report["signatures"].values()
    first, second = plan["device_activation_bytes"]
    assert first > second and plan["peak_device_bytes"] == 64 * 1024 * 4 + second
    assert plan["largest_at_peak_on"] == 1
    assert sum(live["bytes"] for live in plan["largest_at_peak"]) == second

    out = dtx(capsys, "inspect", "costs", model, "--spec", tmp_path / "spec.yaml")[1]
    assert "The fullest is device 1, which needs" in out and "256.0 KiB of weights" in out
    assert "Largest at the peak of device 1: second/matmul" in out and "\ntogether " in out

    limited = spec_file(tmp_path, spec + "limits: {max_device_memory: 260KiB}")
    finding = package.check(model, spec=limited)["findings"][0]
    assert finding["message"].endswith("on device 1")
    details = " ".join(detail["text"] for detail in finding["details"])
    assert "large, weight" in details and "second/matmul" in details and "small" not in details
