"""Write files and folders so that they appear whole or not at all."""

import contextlib
import ctypes
import fcntl
import glob
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from dtx.errors import InputError, RunError

MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_STAGE_MARK = ".dtx-staging-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def model_folder(path: Path) -> Path:
    """A SavedModel may be named by its graph's file. Any other path stays as it is."""
    return path.parent if path.name in MODEL_FILES else path


def refuse_url(path: Path) -> None:
    """As a path, gs://bucket/x has lost a slash, and would name a local folder `gs:`."""
    if url := re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]+):/(.*)", str(path), re.DOTALL):
        raise InputError(
            f"{url[1]}://{url[2]} is a URL, and dtx reads and writes only local files. "
            "Work on a local copy, or mount the storage and give that path."
        )


def check_destination(out: Path, force: bool, sources: Sequence[Path]) -> None:
    """Raise InputError unless dtx may put a new folder at `out`."""
    with _writing(out):
        check_outside(out, sources)
        target = real_path(out)
        if Path.cwd().is_relative_to(target):
            raise InputError(f"{out} is or holds the current folder. Choose a new folder with -o.")
        if not target.exists() or (target.is_dir() and not any(target.iterdir())):
            return
        if not _written_by_dtx(target):
            raise InputError(f"{out} exists and dtx did not write it, so it is never replaced. Choose another with -o.")
        if not force:
            raise InputError(f"{out} exists. Pass --force to replace it, or choose another folder with -o.")


def check_outside(path: Path, sources: Sequence[Path]) -> None:
    """Raise InputError if writing `path` would change one of `sources`."""
    refuse_url(path)
    target = real_path(path)
    for source in sources:
        whole = real_path(model_folder(source))
        if target.is_relative_to(whole) or whole.is_relative_to(target):
            relation = "is" if target == whole else "lies inside" if target.is_relative_to(whole) else "holds"
            raise InputError(f"{path} {relation} {source}, which dtx only reads. Write somewhere else.")


def check_file_destination(path: Path, sources: Sequence[Path]) -> None:
    """Raise InputError, before any long work, unless dtx may put a file at `path`."""
    check_outside(path, sources)
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: give the name of a file in a folder that exists")


@contextlib.contextmanager
def staged_folder(out: Path, force: bool, sources: Sequence[Path]) -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `out` if the block ends without an error."""
    target = real_path(out)
    with _writing(out):
        check_destination(out, force, sources)
        with staging_area(target) as stage:
            (stage / "new").mkdir()
            yield stage / "new"
            check_destination(out, force, sources)
            _swap_in(stage, target)


def move_folder(folder: Path, out: Path, force: bool) -> None:
    """Put a folder on the same disk in the place of `out`, in one step."""
    check_destination(out, force, [])
    with staging_area(real_path(out)) as stage:
        folder.rename(stage / "new")
        _swap_in(stage, real_path(out))


@contextlib.contextmanager
def staging_area(target: Path) -> Iterator[Path]:
    """A temporary folder beside `target`, on the same disk. It is locked for as long as it is in use."""
    with _writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_leftovers(target)
        stage = Path(tempfile.mkdtemp(prefix=f".{target.name}{_STAGE_MARK}", dir=target.parent))
        with _lock(stage):
            try:
                yield stage
            finally:
                _discard(stage, target)


def write_atomically(path: Path, data: bytes | str) -> None:
    """Replace the file at `path` in one step. Text is written as UTF-8."""
    content = data.encode() if isinstance(data, str) else data
    with _writing(path):
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_bytes(content)
            return
        target = real_path(path)
        _clear_leftovers(target)
        partial = target.with_name(f".{target.name}{_STAGE_MARK}{secrets.token_hex(4)}")
        try:
            with partial.open("xb") as file, _lock(partial):
                file.write(content)
                file.flush()
                if target.exists():
                    shutil.copymode(target, partial)
                partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _written_by_dtx(folder: Path) -> bool:
    try:
        report = json.loads((folder / "report.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(report, dict) and {"format", "mesh"} <= report.keys() and (folder / "devices").is_dir()


def _swap_in(stage: Path, target: Path) -> None:
    if target.exists():
        exchange = getattr(ctypes.CDLL(None), "renameat2", None)
        if exchange and exchange(_AT_FDCWD, bytes(stage / "new"), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
            return
        # This system cannot exchange two folders in one step. `_discard` undoes a stop between the two.
        target.rename(stage / "old")
    (stage / "new").rename(target)


def _discard(stage: Path, target: Path) -> None:
    if (stage / "old").exists() and (stage / "new").exists() and not target.exists():
        (stage / "old").rename(target)
    shutil.rmtree(stage, ignore_errors=True)


def _clear_leftovers(target: Path) -> None:
    """Remove what killed runs left. A run that is still going holds the lock on its file or folder."""
    for stage in target.parent.glob(f".{glob.escape(target.name)}{_STAGE_MARK}*"):
        with contextlib.suppress(OSError), _lock(stage) as held:
            if held:
                _discard(stage, target) if stage.is_dir() else stage.unlink()


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[bool]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        held = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        yield held
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}. Nothing was changed there.") from error


@contextlib.contextmanager
def silenced(descriptor: int) -> Iterator[None]:
    """Drop what native code writes straight to standard output or standard error."""
    saved = os.dup(descriptor)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, descriptor)
        os.close(saved)
