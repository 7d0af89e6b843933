"""The command line as a whole, and the commands that run a model."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import yaml

from dtx.cli.app import app
from dtx.errors import RunError
from dtx.planning.request import Request
from dtx.version import __version__
from tests.cli.test_progress import PHASES_OF_EXPAND
from tests.support import dtx
from tests.support.runtime import MLP_SPEC, edit_weight, export_mlp, normal, report_of


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    (folder / "spec.yaml").write_text(yaml.safe_dump(MLP_SPEC))
    return export_mlp(folder / "mlp")


def process(*words, **arguments):
    return subprocess.run(
        [sys.executable, "-m", "dtx", *words], text=True, timeout=300, **arguments
    )


def test_help_imports_nothing_heavy():
    done = process("--help", capture_output=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported
    assert not imported & {"tensorflow", "numpy", "google.protobuf", "yaml", "scipy"}


@pytest.mark.parametrize(
    "command", [[], *([entry.name or entry.callback.__name__] for entry in app.registered_commands)]
)
def test_help_fits_80_columns(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = dtx(capsys, *command, "--help")
    assert status == 0 and max(map(len, out.splitlines())) <= 80


def test_version_and_usage(capsys):
    assert dtx(capsys, "--version") == (0, f"dtx {__version__}\n", "")
    status, out, err = dtx(capsys, "expand", "model", "--mseh", "x=2")
    assert (status, out) == (2, "") and "--mesh" in err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (RunError("[red]disk[/red] \x1b[2J"), 3, "error: [red]disk[/red] \\x1b[2J\n"),
        (
            KeyError("x"),
            3,
            "error: a bug in dtx: KeyError: 'x'\nRun again with --debug for the traceback.\n",
        ),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_failures_have_a_status_and_no_traceback(error, status, message, capsys, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(Request, "plan", fail)
    assert dtx(capsys, "expand", "model") == (status, "", f"Planning\n{message}")


@pytest.mark.parametrize(
    "words", [["--debug", "validate", "missing"], ["validate", "missing", "--debug"]]
)
def test_debug_shows_the_traceback(words, capsys):
    status, _, err = dtx(capsys, *words)
    assert status == 2 and "Traceback" in err and "missing does not exist" in err


@pytest.mark.parametrize("words", [["--help"], ["--version"]])
def test_a_closed_pipe_is_a_quiet_stop(words):
    reading, writing = os.pipe()
    os.close(reading)
    done = process(*words, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")


def test_no_color(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "31m" in dtx(capsys, "gather", "missing", "-o", "x")[2]
    monkeypatch.setenv("NO_COLOR", "1")
    assert "31m" not in dtx(capsys, "gather", "missing", "-o", "x")[2]


@pytest.mark.slow
def test_expand_validates_with_plain_output_and_no_log_noise(model, tmp_path):
    quiet = {
        key: value
        for key, value in os.environ.items()
        if key not in ("TF_CPP_MIN_LOG_LEVEL", "FORCE_COLOR")
    }
    done = process(
        "expand",
        model,
        "--spec",
        model.parent / "spec.yaml",
        capture_output=True,
        cwd=tmp_path,
        env=quiet,
    )
    assert (done.returncode, done.stderr.splitlines()) == (0, PHASES_OF_EXPAND)
    assert (
        "Validation passed on 4 logical CPU devices.\n" in done.stdout and "\x1b" not in done.stdout
    )
    assert report_of(tmp_path / "mlp-dtx")["validation"]["passed"]


def test_expand_run_gather_and_a_failed_validation(model, tmp_path, capsys):
    out, command = (
        tmp_path / "out",
        ["expand", model, "--mesh", "data=2", "-o", tmp_path / "out", "--no-validate"],
    )
    assert dtx(capsys, *command)[0] == 0 and report_of(out)["validation"] is None
    assert [dtx(capsys, *command, *flags)[0] for flags in ([], ["--force"])] == [2, 0]
    (out / "spec.yaml").touch()
    assert (
        dtx(capsys, *command, "--force", "--spec", out / "spec.yaml")[0] == 2
        and (out / "spec.yaml").exists()
    )

    np.savez(tmp_path / "in.npz", x=normal(3, 5))
    status, printed, _ = dtx(
        capsys, "run", out, "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "y.npz"
    )
    assert status == 0 and "[3, 3]" in printed and np.load(tmp_path / "y.npz")["y"].shape == (3, 3)
    assert "2 joined from blocks" in dtx(capsys, "gather", out, "-o", tmp_path / "weights")[1]

    edit_weight(out, "up/block_0", lambda block: block.fill(1))
    status, printed, err = dtx(capsys, "validate", out)
    assert status == 1 and "differs" in printed and "the weight up on device 0" in err
    status, printed, _ = dtx(capsys, "validate", out, "--json")
    assert status == 1 and json.loads(printed) == report_of(out)["validation"]


def test_a_bad_inputs_file_stops_expand_before_it_writes(model, tmp_path, capsys):
    (tmp_path / "in.npz").write_text("x")
    status, _, err = dtx(
        capsys,
        "expand",
        model,
        "--mesh",
        "x=2",
        "-o",
        tmp_path / "o",
        "--inputs",
        tmp_path / "in.npz",
    )
    assert status == 2 and "not an .npz file" in err and not (tmp_path / "o").exists()


def test_a_worker_needs_trust(capsys, monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    status, _, err = dtx(capsys, "worker")
    assert status == 2 and "without authentication" in err and "--trust-network" in err


def test_an_interrupt_while_the_first_modules_load_is_quiet():
    script = """
import sys
class Interrupting:
    def find_spec(self, name, *_):
        if name.startswith("dtx.") and name not in ("dtx.__main__", "dtx.version"):
            raise KeyboardInterrupt
sys.meta_path.insert(0, Interrupting())
from dtx.__main__ import main
main()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")
