"""dtx calibrate gives a file that dtx can plan from. How good its figures are, a benchmark says."""

import subprocess
import sys

import pytest

from dtx.calibration import links, sampling
from dtx.machine import OpKind, read_machine
from tests.support import dtx, isolated
from tests.support.machines import TWO_WORKERS

ONE_ROUND = "from dtx.calibration import sampling; sampling._MOST_ROUNDS = 1"


@pytest.mark.slow
def test_this_process_is_measured(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_ROUNDS", 1)
    status, said, _ = dtx(capsys, "calibrate", "-o", tmp_path / "m.yaml")
    machine = read_machine(tmp_path / "m.yaml")
    assert status == 0 and "--machine" in said
    assert (machine.device_type, machine.devices, machine.between_processes) == ("cpu", 1, {})
    assert set(machine.rates.arithmetic) == set(OpKind)
    assert OpKind.PRODUCT in machine.compiled_rates.arithmetic and machine.memory


@pytest.mark.slow
def test_workers_and_their_link_are_measured(tmp_path):
    words = ["calibrate", "--workers", "2", "--trust-network", "-o", str(tmp_path / "m.yaml")]
    program = f"{ONE_ROUND}; from dtx.cli import main; main({words!r})"
    subprocess.run([*isolated(), sys.executable, "-c", program], check=True)
    machine = read_machine(tmp_path / "m.yaml")
    assert (machine.processes, machine.devices, list(machine.between_processes)) == (2, 2, [(0, 1)])
    assert machine.between_processes[0, 1].bandwidth < float("inf") and machine.memory


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--workers 2", "--trust-network"),
        ("--workers 0 --trust-network", "from 1 to"),
        ("-o edited.yaml", "--force"),
        ("-o absent/m.yaml", "a folder that exists"),
    ],
)
def test_bad_input_is_refused_before_any_measurement(tmp_path, capsys, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edited.yaml").write_text(TWO_WORKERS)
    status, _, err = dtx(capsys, "calibrate", *words.split())
    assert status == 2 and cause in err and "Measuring" not in err
    assert (tmp_path / "edited.yaml").read_text() == TWO_WORKERS


@pytest.mark.parametrize("workers", [1, 2, 5, 7, 100])
def test_a_large_cluster_has_only_some_links_measured(workers):
    pairs = links.pairs_to_measure(workers)
    assert len(pairs) == workers * (workers - 1) // 2 or 5 <= len(pairs) <= links.MOST_LINKS
    assert all(0 <= first < second < workers for first, second in pairs)
