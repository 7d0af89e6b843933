"""Finds the versions of a model on disk, and opens one if it is fit to be served."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from dtx.errors import InputError, ModelError
from dtx.files import refuse_url
from dtx.output.folder import OutputFolder
from dtx.output.manifest import REPORTS, read_contents

LONE_VERSION = 1
_NUMBER = re.compile("[0-9]{1,18}")  # A version is an int64.


class Stamp(NamedTuple):
    """The names, sizes and times of a folder's files, which show that it has changed."""

    model: frozenset[tuple[str, int, int]]
    reports: frozenset[tuple[str, int, int]]  # Each validation rewrites them.


def is_lone(base: Path) -> bool:
    """Whether `base` is itself a model. Raises InputError if it is no folder."""
    refuse_url(base)
    if not base.is_dir():
        cause = "is not a folder" if base.exists() else "does not exist"
        raise InputError(
            f"{base} {cause}. Give a folder that dtx expand wrote, or a folder of numbered ones."
        )
    return (base / "report.json").exists() or (base / "saved_model.pb").exists()


def numbered_folders(base: Path) -> dict[int, Path]:
    """The versions in `base`. There are none while it cannot be read."""
    try:
        names = sorted(filter(_NUMBER.fullmatch, os.listdir(base)))
        return {int(name): base / name for name in names if (base / name).is_dir()}
    except OSError:
        return {}


def stamp_of(folder: Path) -> Stamp:
    files = set()
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # It was removed meanwhile.
                path = Path(parent, name)
                status = path.stat()
                files.add((str(path.relative_to(folder)), status.st_size, status.st_mtime_ns))
    reports = frozenset(file for file in files if file[0] in REPORTS)
    return Stamp(frozenset(files - reports), reports)


def has_failed_validation(path: Path) -> bool:
    try:
        return OutputFolder(path).validation_outcome == "failed"
    except InputError:  # A report that cannot be read says nothing against a loaded model.
        return False


def open_version(path: Path) -> OutputFolder:
    """Raises InputError if the folder is not whole, or is known to give wrong results."""
    folder = OutputFolder(path)
    if folder.validation_outcome == "failed":
        raise ModelError(folder.validation_warning())
    # The checkpoint has checksums of its own. Half of a vocabulary would load without an error.
    contents = read_contents(path)
    for name in folder.report.files or ():
        is_loaded = name == "saved_model.pb" or name.startswith("assets/")
        if is_loaded and not (contents and name in contents.unchanged):
            raise ModelError(
                f"{path / name} is not as dtx wrote it. "
                "Finish copying the folder, or expand the model again."
            )
    return folder
