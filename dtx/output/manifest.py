"""Which files of an expanded folder dtx wrote, and which a user has added or edited."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dtx.output.serving import SESSION_CONFIG, fingerprinted_files, session_config
from dtx.tf.checkpoint.writer import DATA_SUFFIX
from dtx.tf.conventions import NO_RESAVING

REPORTS = ("report.json", "report.html")  # Every validation writes them again.
INDEX, DATA = "variables/variables.index", f"variables/variables{DATA_SUFFIX}"
_GRAPHS = re.compile(r"saved_model\.pb|host\.pb|devices/\d+\.pb")


@dataclass(frozen=True)
class Contents:
    """Paths are relative to the folder."""

    unchanged: dict[str, str]  # what dtx wrote, with the checksums
    edited: dict[str, str]  # with the checksums that they had
    added: list[str]
    is_trained: bool


def checksums(folder: Path) -> dict[str, str]:
    """The manifest of a folder that dtx has just filled."""
    return {name: _checksum(folder, name) for name in sorted(_files(folder)) if name not in REPORTS}


def read_contents(folder: Path) -> Contents | None:
    """None if dtx did not write the folder."""
    try:
        report = json.loads((folder / "report.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    if (
        not isinstance(report, dict)
        or not {"format", "mesh"} <= report.keys()
        or not (folder / "devices").is_dir()
    ):
        return None
    present = sorted(set(_files(folder)) - set(REPORTS))
    written = (
        report["files"]
        if isinstance(report.get("files"), dict)
        else _inferred(folder, report, present)
    )
    unchanged = {
        name: written[name]
        for name in present
        if name in written and written[name] == _checksum(folder, name)
    }
    edited = {name: written[name] for name in present if name in written and name not in unchanged}
    added = [name for name in present if name not in written]
    return Contents(unchanged, edited, added, bool(report.get("trained")))


def has_trained_weights(folder: Path) -> bool:
    """By `dtx run`, or by a user's own program that saved into the folder."""
    contents = read_contents(folder)
    return contents is not None and (contents.is_trained or INDEX in contents.edited)


def _files(folder: Path) -> Iterator[str]:
    """A link counts as a file, wherever it leads."""
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links))


def _checksum(folder: Path, name: str) -> str:
    """The index holds a checksum of each weight, and so stands for the data, which may take minutes to read."""
    path = folder / (INDEX if name == DATA else name)
    if (folder / name).is_symlink() or not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _inferred(folder: Path, report: dict[str, Any], present: list[str]) -> dict[str, str]:
    """The manifest of a folder whose report has none. Its fingerprint and the original tell what has been edited."""
    source = report["source"] if isinstance(report.get("source"), dict) else {}
    original, devices = Path(str(source.get("model"))), len(report.get("device_weight_bytes") or ())
    is_intact = dict.fromkeys([INDEX, "fingerprint.pb", f"assets/{NO_RESAVING}/README"], True)
    is_intact |= dict.fromkeys(filter(_GRAPHS.fullmatch, present), True) | fingerprinted_files(
        folder
    )
    is_intact[DATA] = is_intact[INDEX]
    if (folder / SESSION_CONFIG).is_file():
        expected = session_config(str(source.get("device_type")), devices)
        is_intact[SESSION_CONFIG.as_posix()] = (
            folder / SESSION_CONFIG
        ).read_bytes() == expected.encode()
    for name in present:
        if name not in is_intact and _checksum(original, name) == _checksum(folder, name) != "":
            is_intact[name] = True
    return {
        name: _checksum(folder, name) if intact else "unknown" for name, intact in is_intact.items()
    }
