"""The built-in example."""

import shlex
import shutil

import numpy as np
import pytest

from dtx.cli import main
from tests.support import call, dtx
from tests.support.runtime import report_of


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example") / "démo"
    with pytest.raises(SystemExit) as stop:
        main(["example", str(folder)])
    assert stop.value.code == 0
    return folder


@pytest.fixture
def folder(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / "my example")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_is_sharded_and_validated_without_a_warning(first_run):
    report = report_of(first_run / "out")
    assert report["mesh"] == {"data": 2, "model": 2} and report["validation"]["passed"]
    assert report["warnings"] == report["validation"]["warnings"] == []
    assert (
        len(report["signatures"]["serving_default"]["collectives"]) == 5
    )  # two for each block, one for the table
    assert "block_0/mlp/up" in (first_run / "out/report.html").read_text()


def test_the_batch_and_the_length_are_dynamic(first_run):
    tokens = np.arange(0, 1001, 50, np.int32).reshape(3, 7)
    expected, got = (call(first_run / name, tokens=tokens)["logits"] for name in ("model", "out"))
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_a_second_run_keeps_edits_and_its_suggestions_work(folder, capsys, monkeypatch):
    edited = (
        (folder / "spec.yaml").read_text().replace("{data: 2, model: 2}", "{data: 1, model: 2}")
    )
    (folder / "spec.yaml").write_text(edited)
    (folder / "inputs.npz").unlink()
    (folder / "out/notes.txt").write_text("mine")
    status, printed, _ = dtx(capsys, "example", folder)
    assert (
        status == 0
        and f"Kept {folder}/spec.yaml" in printed
        and f"Wrote {folder}/inputs.npz" in printed
    )
    assert (folder / "spec.yaml").read_text() == edited and report_of(folder / "out")["mesh"][
        "data"
    ] == 1
    assert (folder / "out/notes.txt").read_text() == "mine"

    (_, where), *commands = (
        shlex.split(line) for line in printed.partition("or try:\n")[2].splitlines()
    )
    monkeypatch.chdir(where)
    assert [dtx(capsys, *words[1:])[0] for words in commands] == [0] * 5


def test_a_changed_result_is_not_replaced(folder, capsys):
    (folder / "out/saved_model.pb").write_text("mine")
    before = contents(folder)
    status, _, err = dtx(capsys, "example", folder)
    assert (
        status == 2
        and "changed since dtx wrote it: saved_model.pb" in err
        and contents(folder) == before
    )


@pytest.mark.parametrize("target", [".", "spec.yaml"])
def test_the_files_of_others_are_refused(tmp_path, target, capsys):
    (tmp_path / "spec.yaml").write_text("mine")
    status, _, err = dtx(capsys, "example", tmp_path / target)
    assert (
        status == 2
        and "did not write it" in err
        and contents(tmp_path) == {tmp_path / "spec.yaml": b"mine"}
    )
