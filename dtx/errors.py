"""The errors that dtx raises on purpose. Each class carries the command line's exit status."""

import difflib
from collections.abc import Iterable, Sequence


class DtxError(Exception):
    """The base of every error that dtx reports without a traceback.

    `lines` holds the message and then one indented line for each detail. A line break inside one of
    them can only come from a user's text, so the command line shows it escaped.
    """

    status = 3

    def __init__(self, message: object = "", *details: object) -> None:
        self.lines = [str(message), *(f"  {detail}" for detail in details)]
        super().__init__("\n".join(self.lines))

    def add_detail(self, detail: str) -> None:
        self.lines.append(f"  {detail}")
        self.args = ("\n".join(self.lines),)


class InputError(DtxError):
    """A file, flag or value from the user is wrong."""

    status = 2


class ModelError(InputError):
    """The model is damaged, or holds something that dtx cannot shard."""


class SpecError(InputError):
    """The spec has faults. `faults` lists them all, each with its line number."""

    def __init__(self, faults: Sequence[str]) -> None:
        self.faults = tuple(faults)
        if len(faults) == 1:
            super().__init__(faults[0])
        else:
            super().__init__(f"{len(faults)} faults in the spec:", *faults)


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


class WorkerExited(RunError):
    """A worker that dtx had started has ended."""

    was_killed = False  # by SIGKILL, as a process is when the system runs out of memory


def nearest(word: str, known: Iterable[str], count: int = 3) -> str:
    """Return a "did you mean" sentence to append to a message, or "" if no known name is close."""
    close = difflib.get_close_matches(word, sorted(known), count, cutoff=0.3)
    return f" Nearest: {', '.join(close)}." if close else ""
