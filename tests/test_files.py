"""Output appears complete or not at all, and nothing else is ever replaced."""

import contextlib
import errno
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from dtx import files
from dtx.errors import InputError, RunError
from dtx.files import write_atomically
from dtx.output.guard import FolderDestination
from dtx.output.manifest import checksums


@contextlib.contextmanager
def staged_folder(out, force=True):
    destination = FolderDestination(out, force=force)
    with destination.locked(), destination.staged() as folder:
        yield folder


def fill(folder, version):
    (folder / "devices").mkdir()
    (folder / version).touch()
    (folder / "report.json").write_text(
        json.dumps({"format": 1, "mesh": {}, "files": checksums(folder)})
    )


def write(out, version, force=True):
    with staged_folder(out, force) as folder:
        fill(folder, version)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def out(tmp_path):
    write(tmp_path / "out", "first", force=False)
    return tmp_path / "out"


@pytest.mark.parametrize("can_exchange", [True, False])
def test_force_replaces_an_earlier_result(out, can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(files.ctypes, "CDLL", lambda _: None)
    with pytest.raises(InputError, match="--force"):
        write(out, "second", force=False)
    write(out, "second")
    assert listing(out) == ["devices", "report.json", "second"]
    assert listing(out.parent) == ["out"]


def test_an_empty_folder_and_missing_parents_are_fine(tmp_path):
    (tmp_path / "empty").mkdir()
    for target in (tmp_path / "empty", tmp_path / "a/b/out"):
        write(target, "first", force=False)
        assert "first" in listing(target)


def test_a_link_is_followed(out):
    (link := out.parent / "link").symlink_to(out)
    write(link, "second")
    assert link.is_symlink() and "second" in listing(out)


@pytest.mark.parametrize("report", ["{}", "[]", "{", None])
def test_force_spares_what_dtx_did_not_write(out, report):
    (out / "report.json").write_text(report) if report else (out / "devices").rmdir()
    for target in (out, out / "first"):
        with pytest.raises(InputError, match="dtx did not write it"):
            write(target, "second")
    assert "first" in listing(out)


def test_sources_and_the_current_folder_are_spared(out, monkeypatch):
    model = out / "model"
    for target, source in (
        (model, model),
        (model / "x", model),
        (out, model),
        (model / "x", model / "saved_model.pb"),
    ):
        with pytest.raises(InputError, match="only reads"):
            FolderDestination(target, [source], True).check()
    FolderDestination(out / "frozen-dtx", [out / "frozen.pb"]).check()
    monkeypatch.chdir(out)
    with pytest.raises(InputError, match="current folder"):
        FolderDestination(Path("."), force=True).check()


def test_a_full_disk_leaves_the_earlier_result(out):
    with pytest.raises(RunError, match="No space left"), staged_folder(out) as folder:
        (folder / "half").touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert "first" in listing(out) and listing(out.parent) == ["out"]


def test_a_kill_leaves_the_earlier_result_and_is_cleaned_up_later(out):
    script = (
        "import os, pathlib, sys, dtx.output.guard as guard\n"
        "destination = guard.FolderDestination(pathlib.Path(sys.argv[1]), force=True)\n"
        "with destination.locked(), destination.staged(): os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, out]).returncode == -signal.SIGKILL
    assert "first" in listing(out) and len(listing(out.parent)) == 3
    write(out, "second")
    assert listing(out.parent) == ["out"]


def test_a_second_run_waits_for_the_first(out):
    with staged_folder(out) as folder:
        (second := threading.Thread(target=write, args=(out, "third"))).start()
        second.join(0.2)
        assert second.is_alive() and "first" in listing(out)
        fill(folder, "second")
    second.join()
    assert listing(out) == ["devices", "report.json", "third"] and listing(out.parent) == ["out"]


def test_without_locks_a_run_in_progress_is_not_taken_for_a_leftover(out, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(files.fcntl, "flock", no_locks)
    with staged_folder(out) as folder:
        write(out, "second")
        fill(folder, "third")
    assert listing(out) == ["devices", "report.json", "third"]


def test_a_stop_between_two_renames_is_undone(out, monkeypatch):
    rename = Path.rename

    def interrupted(path, target):
        if path.name == "filled":
            raise KeyboardInterrupt
        rename(path, target)

    monkeypatch.setattr(files.ctypes, "CDLL", lambda _: None)
    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(out, "second")
    assert "first" in listing(out)


def test_write_atomically(tmp_path):
    write_atomically(path := tmp_path / "f", b"old")
    path.chmod(0o600)
    write_atomically(path, "né")
    assert (path.read_bytes(), path.stat().st_mode & 0o777, listing(tmp_path)) == (
        "né".encode(),
        0o600,
        ["f"],
    )
    with pytest.raises(RunError, match="cannot write"):
        write_atomically(tmp_path / "missing/f", "")


def test_a_killed_write_of_a_file_is_cleaned_up_by_the_next(tmp_path):
    killed = (
        "import os, sys, pathlib, dtx.files as f; "
        "pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)"
    )
    subprocess.run(
        [sys.executable, "-c", f"{killed}; f.write_atomically(pathlib.Path('plan.json'), 'a')"],
        cwd=tmp_path,
    )
    assert len(list(tmp_path.iterdir())) == 1
    write_atomically(tmp_path / "plan.json", "b")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("plan.json", "b")]
