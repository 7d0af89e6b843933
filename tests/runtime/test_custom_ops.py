"""--op-library and --import."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support import custom_op, dtx, isolated
from tests.support.runtime import normal, report_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return custom_op.build(tmp_path_factory.mktemp("custom"))


def process(folder, words, before=()):
    command = [*before, sys.executable, "-m", "dtx", *words.split()]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(
        command, capture_output=True, text=True, cwd=folder, env=environment, timeout=300
    )


@pytest.mark.slow
def test_a_module_registers_an_op_for_planning_and_validation(folder):
    done = process(folder, "expand bare.pb --mesh data=2 -o bare --import backwards_op")
    assert done.returncode == 0, done.stderr
    (plan,) = report_of(folder / "bare")["signatures"].values()
    assert [each["op"] for each in plan["fallbacks"]] == ["Backwards"] and plan["outputs"][
        "Identity"
    ]["shape"] == [
        None,
        3,
    ]


@pytest.mark.slow
def test_a_library_registers_an_op_for_run_and_its_workers(folder, capsys):
    status, _, said = dtx(
        capsys, "expand", folder / "model", "--mesh", "data=2", "-o", folder / "out"
    )
    assert (
        status == 2
        and "uses Backwards" in said
        and "--op-library" in said
        and "written but not validated" in said
    )
    np.savez(folder / "x.npz", x=(x := normal(4, 3)))
    words = (
        "run out --inputs x.npz --outputs y.npz --op-library backwards.so "
        "--workers 2 --trust-network"
    )
    done = process(folder, words, isolated())
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(folder / "y.npz")["y"], np.tanh(x * 2)[::-1, ::-1], 1e-5)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            [],
            "Backwards op, which this TensorFlow does not have. "
            "If it is a custom op, register it with --op-library",
        ),
        (["--op-library", "missing.so"], "missing.so is not a file"),
        (["--import", "a/b.py"], "takes the name of a module"),
        (["--import", "no_such_module"], "--import no_such_module fails: No module named"),
    ],
)
def test_the_error_names_the_op_or_the_flag(folder, flags, cause, capsys):
    status, _, said = dtx(capsys, "check", folder / "bare.pb", "--mesh", "data=2", *flags)
    assert status == 2 and cause in said


def test_a_module_that_exits_is_an_error(folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "quits.py").write_text("raise SystemExit(0)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    status, _, said = dtx(
        capsys,
        "expand",
        folder / "model",
        "--mesh",
        "x=2",
        "-o",
        tmp_path / "1",
        "--import",
        "quits",
    )
    assert status == 2 and "--import quits fails" in said
