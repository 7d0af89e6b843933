"""Converts the paths of a report's model and spec between the current folder and the report's own.

A stored report has them relative to its folder. It then names no home folder, and stays right when
it is moved together with the model.
"""

import os
from pathlib import Path

from msgspec.structs import replace

from dtx.files import real_path
from dtx.report.document import Source


def relative_to(folder: Path, source: Source) -> Source:
    """The source as the report in `folder` stores it."""

    def relative(path: str) -> str:
        # Links are resolved, since `..` leads up from where a link points.
        return os.path.relpath(real_path(Path(path)), real_path(folder))

    return replace(source, model=relative(source.model), spec=source.spec and relative(source.spec))


def found_from(folder: Path, source: Source) -> Source:
    """The source of the report in `folder`, with paths that lead there from anywhere."""
    if os.path.isabs(source.model):
        # Up to dtx 0.2, the model's path was absolute, and the spec's was as the user gave it.
        return source

    def absolute(path: str) -> str:
        return os.path.normpath(real_path(folder) / path)

    return replace(source, model=absolute(source.model), spec=source.spec and absolute(source.spec))
