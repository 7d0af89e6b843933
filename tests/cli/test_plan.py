"""dtx plan and dtx expand --auto."""

import json

import pytest
import tensorflow as tf

from dtx import api
from dtx.spec import read_spec
from tests.support import dtx, export, normal

LIMITED = ("--mesh", "y=4", "--max-device-weights", "4KiB", "--sample", "x=4,16")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    weights = {"up": normal(16, 128), "down": normal(128, 16)}
    return export(
        tmp_path_factory.mktemp("m"),
        lambda x, u, d: tf.nn.relu(x @ u) @ d,
        {"x": ([None, 16],)},
        weights,
    )


def test_the_spec_is_printed_or_written(model, tmp_path, capsys):
    status, printed, err = dtx(capsys, "plan", model, *LIMITED)
    assert (status, err) == (0, "Reading the model\nSearching for layouts\nShortening the spec\n")
    assert "  up: [null, y]\n" in printed and "  max_device_weights: 4KiB\n" in printed
    path = tmp_path / "layouts.yaml"
    for _ in range(2):  # It replaces its own.
        status, out, _ = dtx(capsys, "plan", model, *LIMITED, "-o", path)
        assert (
            status == 0
            and "yes, chosen" in out
            and path.read_text().rpartition("# dtx replaces")[0] == printed
        )
    assert dtx(capsys, "check", model, "--spec", path)[0] == 0


def test_rates_are_options(model, capsys):
    rates = ("--flops", "1e9", "--bandwidth", "2GB", "--bandwidth", "b=50GB/s", "--latency", "7")
    status, out, err = dtx(capsys, "plan", model, "--mesh", "a=1,b=2", *rates)
    assert (
        status == 0 and "Rates: 1.0 GFLOP/s; 500 GB/s of memory; 50 GB/s and 7 us along b." in out
    )
    assert "assumed sizes x=8,16" in err


def test_another_file_is_not_replaced(model, tmp_path, capsys):
    path = tmp_path / "mine.yaml"
    path.write_text("mesh: {m: 2}\n")
    status, _, err = dtx(capsys, "plan", model, "--spec", path, "-o", path)
    assert status == 2 and "--force" in err and path.read_text() == "mesh: {m: 2}\n"
    assert dtx(capsys, "plan", model, "--spec", path, "-o", path, "--force")[0] == 0
    assert read_spec(path).inputs


def test_nothing_is_written_if_nothing_fits(model, tmp_path, capsys):
    for command in (["plan"], ["expand", "--auto"]):
        status, out, err = dtx(
            capsys,
            *command,
            model,
            "--devices",
            "2",
            "--max-device-weights",
            "1KB",
            "-o",
            tmp_path / "o",
        )
        assert (
            (status, out) == (1, "")
            and "--max-device-weights 8192" in err
            and not list(tmp_path.iterdir())
        )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("plan", "no mesh"),
        ("plan --mesh a=2 --devices 2", "not both"),
        ("plan --mesh a=2 --max-device-memory lots", "--max-device-memory: 'lots' is not a size"),
        ("plan --mesh a=2 --bandwidth a=1GB,a=2GB", "twice"),
        ("plan --mesh a=2 --bandwidth 0", "at least 1"),
        ("plan --mesh a=2 --flops nan", "at least 1"),
        ("plan --mesh a=2 --latency -1", "0 or more"),
        ("plan --mesh a=2 --time-limit 0", "above 0"),
        ("plan --devices 99999999999", "the limit is"),
        ("expand --mesh a=2 --time-limit 5", "Add --auto"),
        ("expand --mesh a=2 --bandwidth b=1GB", "names the axis 'b'"),
        ("plan --max-device-memory 1,000,000", "sizes with units"),
        ("plan --stages 3 --max-device-weights 1MiB,2MiB", "has 2 sizes, for 3 stages"),
        ("plan --mesh a=2 --max-device-weights 1MiB,2MiB", "--stages 2"),
        ("plan --mesh a=2 --machine absent.yaml", "cannot read the machine file absent.yaml"),
    ],
)
def test_bad_options(model, capsys, words, cause):
    status, out, err = dtx(capsys, *words.split(), model)
    assert (status, out) == (2, "") and cause in err


def test_auto_expands_validates_and_keeps_the_spec(model, tmp_path, capsys):
    out = tmp_path / "out"
    status, printed, _ = dtx(capsys, "expand", model, "--auto", *LIMITED, "-o", out)
    report = json.loads((out / "report.json").read_text())
    assert status == 0 and str(out / "layouts.yaml") in printed
    assert report["validation"]["passed"] and report["device_weight_bytes"] == [4096] * 4
    assert report["source"]["spec"] == "layouts.yaml"
    again = api.analyze(model, spec=out / "layouts.yaml")
    for key in ("communication_bytes", "peak_device_bytes", "collectives"):
        assert (
            again["signatures"]["serving_default"][key]
            == report["signatures"]["serving_default"][key]
        )
