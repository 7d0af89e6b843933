"""Write files and folders so that they appear whole or not at all. `output/guard.py` decides what may be replaced."""

import contextlib
import ctypes
import fcntl
import glob
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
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


def replace_folder(folder: Path, target: Path) -> None:
    """Put a folder on the same disk in the place of `target`, in one step. If that fails, both stay as they were."""
    with staging_area(target) as stage:
        if not target.exists():
            folder.rename(target)
        elif _exchange(folder, target):
            folder.rename(stage / "replaced")
        else:
            target.rename(stage / "old")  # `_discard` undoes a stop between these two.
            folder.rename(target)


@contextlib.contextmanager
def exclusively(target: Path) -> Iterator[None]:
    """Wait until no other run of dtx is writing `target`, and keep the others waiting until the block ends."""
    path = target.with_name(f".{target.name}.dtx-lock")
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        while True:
            file = path.open("ab")
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            # The run before removes its file when it ends. A lock on that one would keep nobody out.
            if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                break
            file.close()
    with file:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def staging_area(target: Path) -> Iterator[Path]:
    """A temporary folder beside `target`, on the same disk. It is locked for as long as it is in use."""
    with writing(target):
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
    with writing(path):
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


def link_or_copy(source: Path, target: Path) -> None:
    """A hard link costs nothing, and a program that is still writing the file loses nothing."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # The file system has no hard links, or is another.
        shutil.copy2(source, target, follow_symlinks=False)


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _exchange(first: Path, second: Path) -> bool:
    """Whether this system could swap the two in one step."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and bool(
        rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
    )


def _discard(stage: Path, target: Path) -> None:
    if (stage / "old").exists() and not target.exists():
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
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror or error}. Nothing was changed there."
        ) from error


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
