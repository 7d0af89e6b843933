"""The errors that dtx raises on purpose. Each class carries the command line's exit status."""

import difflib
import shlex
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self


class Fault(NamedTuple):
    """One thing that is wrong with the user's input, and where it is if that is known."""

    message: str  # It names the file and the line too, for a reader who sees nothing else.
    file: Path | None = None
    line: int | None = None

    @classmethod
    def in_file(cls, file: str | Path, line: int | None, cause: str) -> Self:
        location = f"{file}:{line}" if line else file
        return cls(f"{location}: {cause}", Path(file), line)


class DtxError(Exception):
    """The base of every error that dtx reports without a traceback.

    `lines` holds the message and then one indented line for each detail. A line break inside one of
    them can only come from a user's text, so the command line shows it escaped.
    """

    status = 3

    def __init__(self, message: object = "", *details: object) -> None:
        self.lines = [str(message), *(f"  {detail}" for detail in details)]
        self.resume_with: Sequence[str] = ()  # the words of a command that goes on from here
        self._location: tuple[Path | None, int | None] = (None, None)
        super().__init__("\n".join(self.lines))

    def __str__(self) -> str:
        way_on = [f"Go on with: {shlex.join(self.resume_with)}"] if self.resume_with else []
        return "\n".join([*self.lines, *way_on])

    def add_detail(self, detail: str) -> None:
        self.lines.append(f"  {detail}")

    def as_one_line(self) -> str:
        return " ".join(line.strip() for line in self.lines)

    def at(self, file: Path, line: int | None = None) -> Self:
        """Record the file, and the line, in which the cause is. Returns the error."""
        self._location = (file, line)
        return self

    def located_faults(self) -> list[Fault]:
        """Each cause of the error, for an annotation in CI."""
        return [Fault(self.as_one_line(), *self._location)]


class InputError(DtxError):
    """A file, flag or value from the user is wrong."""

    status = 2


class ModelError(InputError):
    """The model is damaged, or holds something that dtx cannot shard."""


class SpecError(InputError):
    """A spec or a machine file has faults. `faults` lists them all, each with its line number."""

    def __init__(self, faults: Sequence[Fault], noun: str = "spec") -> None:
        self._located = list(faults)
        self._noun = noun
        self.faults = tuple(fault.message for fault in faults)
        if len(faults) == 1:
            super().__init__(self.faults[0])
        else:
            super().__init__(f"{len(faults)} faults in the {noun}:", *self.faults)

    def located_faults(self) -> list[Fault]:
        return self._located

    def __reduce__(self) -> tuple[object, ...]:
        return SpecError, (self._located, self._noun), vars(self)


class ValidationError(DtxError):
    """The expanded model does not give the original's results."""

    status = 1


class NothingFits(DtxError):
    """No layouts or pipeline stages meet the limits. The message names the least that would do."""

    status = 1


class RunError(DtxError):
    """A disk, a worker or TensorFlow failed while dtx was working."""


class OutOfMemory(RunError):
    """The work does not fit the memory at hand."""


class OutOfTime(RunError):
    """A call exceeded the time that dtx had allowed it."""


class WorkerLost(RunError):
    """A worker has stopped, or cannot be reached."""


class WorkerExited(WorkerLost):
    """A worker that dtx had started has ended."""

    was_killed = False  # by SIGKILL, as a process is when the system runs out of memory


def nearest(word: str, known: Iterable[str], count: int = 3) -> str:
    """Return a "did you mean" sentence to append to a message, or "" if no known name is close."""
    close = difflib.get_close_matches(word, sorted(known), count, cutoff=0.3)
    return f" Nearest: {', '.join(close)}." if close else ""


def suggestion(key: str, known: Collection[str]) -> str:
    """Return a sentence with the known key nearest to a misspelt one, or else with all of them."""
    return nearest(key[:100].lower(), known, 1) or f" Choose from: {', '.join(known)}."
