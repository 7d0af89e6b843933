"""The one rule for writing over things: dtx replaces only what it wrote and can write again.

A user's files, a user's edits and trained weights are kept, or the command refuses and names them. dtx knows a file
of its own by a seal, and a folder of its own by the manifest in its report.
"""

import contextlib
import filecmp
import itertools
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dtx import seal
from dtx.errors import DtxError, InputError
from dtx.files import (
    exclusively,
    link_or_copy,
    model_folder,
    real_path,
    refuse_url,
    replace_folder,
    staging_area,
    write_atomically,
    writing,
)
from dtx.output.manifest import Contents, read_contents
from dtx.text import listed


def check_outside(path: Path, sources: Sequence[Path]) -> None:
    """Raise InputError if writing `path` would change one of `sources`."""
    refuse_url(path)
    target = real_path(path)
    for source in sources:
        whole = real_path(model_folder(source))
        if (target.is_relative_to(whole) and not whole.is_file()) or whole.is_relative_to(target):
            relation = (
                "is"
                if target == whole
                else "lies inside"
                if target.is_relative_to(whole)
                else "holds"
            )
            raise InputError(
                f"{path} {relation} {source}, which dtx only reads. Write somewhere else."
            )


def has_seal(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - seal.LENGTH, 0))
        return seal.ends_in_a_seal(file.read()) and seal.is_sealed(path.read_bytes())


@dataclass(frozen=True)
class FileDestination:
    """A file to write. `--force`, where a command has it, moves a user's file aside and deletes nothing."""

    path: Path
    sources: Sequence[Path] = ()  # what the command reads
    force: bool | None = None  # None if no flag overrides a refusal
    is_own: Callable[[Path], bool] = has_seal
    companions: Callable[[], Sequence[Path]] = (
        tuple  # other files that belong with it, as a checkpoint's data do
    )

    def check(self) -> list[Path]:
        """Raise InputError unless it may be written. Returns the user's files that have to make room."""
        check_outside(self.path, self.sources)
        with writing(self.path):
            if self.path.is_dir():
                raise InputError(
                    f"cannot write {self.path}: it is a folder. Give the name of a file."
                )
            if self.path.is_file() and self.is_own(self.path):
                return []
            taken = [
                each
                for each in (self.path, *self.companions())
                if each.is_file() and each.stat().st_size
            ]
        if taken and not self.force:
            flag = "" if self.force is None else ", or pass --force to have it renamed"
            raise InputError(
                f"{taken[0]} exists, and dtx did not write it or cannot write it again, so it is not replaced. "
                f"Choose another name, or move it away{flag}."
            )
        return taken

    def check_early(self) -> None:
        """Before any long work."""
        self.check()
        if not self.path.parent.is_dir():
            raise InputError(
                f"cannot write {self.path}: give the name of a file in a folder that exists"
            )

    def make_room(self) -> list[str]:
        """Returns a warning for each file that it renamed."""
        taken = self.check()
        for number in itertools.count(1):
            backups = [
                each.with_name(f"{each.stem}.backup-{number}{each.suffix}") for each in taken
            ]
            if not any(map(os.path.lexists, backups)):
                break
        with writing(self.path):
            for each, backup in zip(taken, backups, strict=True):
                each.rename(backup)
        return [
            f"{each} is nothing that dtx can write again, and is now {to}"
            for each, to in zip(taken, backups, strict=True)
        ]

    def write(self, content: bytes) -> list[str]:
        """Returns the warnings of `make_room`."""
        warnings = self.make_room()
        write_atomically(self.path, content)
        return warnings


@dataclass(frozen=True)
class FolderDestination:
    """An expanded folder to write. Files that a user added to the earlier one are carried over."""

    path: Path
    sources: Sequence[Path] = ()
    force: bool = False
    is_trained: bool = (
        False  # It cannot be written again, and may take the place of earlier trained weights.
    )
    updates: Collection[
        str
    ] = ()  # Only if the new folder is a copy of the old one: the files in which it differs.

    def check(self) -> Contents | None:
        """Raise InputError unless it may be written. Returns what is there now."""
        path, target = self.path, real_path(self.path)
        with writing(path):
            check_outside(path, self.sources)
            if Path.cwd().is_relative_to(target):
                raise InputError(f"{path} is or holds the current folder. Choose a new folder.")
            if self.is_vacant():
                return None
            contents = read_contents(target)
        if contents is None:
            raise InputError(
                f"{path} exists and dtx did not write it, so it is never replaced. Choose another folder."
            )
        if contents.is_trained and not self.is_trained:
            raise InputError(
                f"{path} holds trained weights, which dtx cannot write again, so it is not replaced. "
                "Choose another folder, or move it away."
            )
        if contents.edited and not self.updates:
            raise self._refusal(contents.edited, "changed since dtx wrote it")
        if not self.force:
            raise InputError(
                f"{path} exists. Pass --force to replace it, or choose another folder."
            )
        return contents

    def is_vacant(self) -> bool:
        target = real_path(self.path)
        return not target.exists() or (target.is_dir() and not any(target.iterdir()))

    def claimed(self) -> contextlib.AbstractContextManager[None]:
        """Other runs wait until this ends. `staged` and `take` need it."""
        return exclusively(real_path(self.path))

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """An empty folder to fill, which takes the place of the destination if the block ends without an error."""
        with staging_area(real_path(self.path)) as stage:
            (folder := stage / "filled").mkdir()
            yield folder
            try:
                self.take(folder)
            except DtxError as error:
                if self.is_trained and folder.exists():
                    error.add_detail(f"The new state is in {self._rescue(folder)}.")
                raise

    def take(self, folder: Path) -> None:
        """Put a finished folder in its place."""
        target = real_path(self.path)
        with writing(self.path):
            if contents := self.check():
                users = [
                    name for name in (*contents.added, *contents.edited) if name not in self.updates
                ]
                missing = [name for name in users if not os.path.lexists(folder / name)]
                if differing := [
                    name for name in users if name not in missing and _differs(name, target, folder)
                ]:
                    raise self._refusal(
                        differing, "yours, and the new result has another of that name"
                    )
                _carry_over(target, folder, missing)
            replace_folder(folder, target)

    def _refusal(self, names: Collection[str], cause: str) -> InputError:
        return InputError(
            f"{self.path} is not replaced, since it holds what is {cause}: {listed(names, 8)}. "
            "Choose another folder, or move or delete those files."
        )

    def _rescue(self, folder: Path) -> Path:
        target = real_path(self.path)
        names = (target.with_name(f"{target.name}.new-{number}") for number in itertools.count(1))
        return folder.rename(next(name for name in names if not os.path.lexists(name)))


def _differs(name: str, first: Path, second: Path) -> bool:
    both = (first / name, second / name)
    return not all(each.is_file() for each in both) or not filecmp.cmp(*both, shallow=False)


def _carry_over(old: Path, new: Path, files: Sequence[str]) -> None:
    """These files, and with them the folders' permissions and all empty folders."""
    for name in files:
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(old / name, new / name)
    for parent, folders, names in os.walk(old, topdown=False):
        twin = new / Path(parent).relative_to(old)
        if not folders and not names and not os.path.lexists(twin):
            twin.mkdir(parents=True)
        if twin.is_dir():
            shutil.copymode(parent, twin)
