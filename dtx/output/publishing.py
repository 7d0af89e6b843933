"""Bringing a new result to its folder: it takes the place of an old one, or of a server's version, once it is valid."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dtx.errors import DtxError, RunError
from dtx.files import real_path
from dtx.output.guard import FolderDestination
from dtx.output.manifest import read_contents
from dtx.output.serving import is_version
from dtx.output.writing import fill_folder
from dtx.planning.plan import Plan
from dtx.report.document import Report


class Publication(contextlib.ExitStack):
    """From `write` until it is closed, any other run with the same destination waits."""

    def __init__(self, out: Path, force: bool, validates: bool, sources: Sequence[Path]) -> None:
        """Raises InputError, before any long work, if `out` may not be written."""
        super().__init__()
        self._final = FolderDestination(out, sources, force)
        self._validates = validates
        self._choose_first()

    @property
    def written(self) -> Path:
        """Where the result is until it has validated."""
        return self._first.path

    def _choose_first(self) -> None:
        """A server loads a numbered folder as soon as it sees one, and ignores any other name."""
        self._final.check()
        self._first, out = self._final, self._final.path
        if self._validates and (is_version(out) or not self._final.is_vacant()):
            target = real_path(out) if out.is_symlink() or out.name == ".." else out
            waiting = target.with_name(f"{target.name}.unvalidated")
            self._first = FolderDestination(waiting, self._final.sources, force=True)
            self._first.check()

    def write(
        self, plan: Plan, progress: Callable[[str], None], found_spec: str | None = None
    ) -> Report:
        """`found_spec` is the text of the layouts that a search found."""
        progress(f"Waiting for other runs that write {self._final.path}")
        self.enter_context(self._final.claimed())
        self._choose_first()  # Another run may have come first.
        if self._first is not self._final:
            self.enter_context(self._first.claimed())
        with self._first.staged() as folder:
            found = None if found_spec is None else (self._final.path, found_spec)
            report = fill_folder(plan, folder, progress, found)
        self._files = report.files
        return report

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Once the block has validated `written`, that becomes the destination."""
        if self._first is self._final:
            yield
            return
        try:
            yield
            contents = read_contents(self.written)
            if contents is None or contents.unchanged != self._files:
                raise RunError(f"{self.written} was changed while it was being validated.")
            self._final.take(real_path(self.written))
        except DtxError as error:
            ignored = (
                ", which TF Serving ignores until you rename it"
                if is_version(self._final.path)
                else ""
            )
            error.add_detail(
                f"{self._final.path} is left as it was. The result is in {self.written}{ignored}."
            )
            raise
