"""Reading back a report or a baseline."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from dtx.errors import InputError
from dtx.report.wording import Json


def is_stored(path: Path) -> bool:
    """Whether a path is a folder that `dtx expand` wrote, or a JSON file, rather than a model."""
    return (path / "report.json").is_file() if path.is_dir() else path.suffix == ".json"


def read_stored(path: Path) -> Json:
    file = path / "report.json" if path.is_dir() else path
    try:
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON ({error}). {_way_out(path)}") from error
    if not isinstance(document, dict) or document.get("format", document.get("dtx_baseline")) != 1:
        raise InputError(f"{file} is not a report or a baseline of format 1. {_way_out(path)}")
    return document


@contextlib.contextmanager
def blaming(*paths: Path) -> Iterator[None]:
    """Within this block, a missing key or a wrong type is the fault of the stored document."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        names = " or ".join(map(str, paths))
        raise InputError(f"{names} is damaged or from another version of dtx: {cause}. {_way_out(paths[0])}") from error


def _way_out(path: Path) -> str:
    if path.is_dir() or path.name == "report.json":
        return "Expand the model again."
    return "Record a baseline with: dtx check MODEL --spec SPEC --baseline FILE --update"
