"""The errors that dtx raises on purpose. Each carries the exit status of the command line."""

import difflib
from collections.abc import Iterable, Sequence


class DtxError(Exception):
    """Base of every error that dtx reports without a traceback."""

    status = 3

    def __init__(self, message: object = "", *details: object) -> None:
        """Each detail is a line of its own. A line break within either is a user's text, and is shown escaped."""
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
    """The spec has faults. `faults` lists them all, each with its line."""

    def __init__(self, faults: Sequence[str]) -> None:
        self.faults = tuple(faults)
        heading = [] if len(faults) == 1 else [f"{len(faults)} faults in the spec:"]
        super().__init__(*heading, *faults)


class ValidationError(DtxError):
    """The expanded model does not give the original's results."""

    status = 1


class NothingFits(DtxError):
    """No layouts or stages are within the limits. The message gives the least that would do."""

    status = 1


class RunError(DtxError):
    """A disk, a worker or TensorFlow failed while dtx was working."""


def nearest(word: str, known: Iterable[str], count: int = 3) -> str:
    """A sentence that offers the known names most like `word`; empty if there are none."""
    close = difflib.get_close_matches(word, sorted(known), count, cutoff=0.3)
    return f" Nearest: {', '.join(close)}." if close else ""
