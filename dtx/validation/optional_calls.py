"""Guards the calls that dtx adds of its own accord, so that their cost never fails a validation.

A made-up value or size can ask for terabytes, or for a loop without end. Such a call is skipped,
and the report names it. If it ends the process or has to be stopped, `supervising.py` starts the
validation again without it.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from dtx import memory
from dtx.errors import InputError, OutOfMemory
from dtx.runtime.session import Session
from dtx.stopwatch import Stopwatch

T = TypeVar("T")

RAN_OUT_OF_MEMORY = "it ran out of memory"

_LEAST_SECONDS = 30.0
_TIME_FACTOR = 10  # over the slowest call that is not optional


class Attempt(NamedTuple):
    """Optional work that is under way."""

    name: str  # such as "a call of serve on x=9,6"
    # If the expanded model crashes on inputs that the original took, that is a finding.
    in_expanded_model: bool


@dataclass
class OptionalCalls:
    """Runs optional work, and remembers what was given up."""

    # Is told of each attempt, and gets None once that has ended well.
    announce: Callable[[Attempt | None], None] = lambda attempt: None
    skipped: dict[str, str] = field(default_factory=dict)  # the reasons, by the attempts' names
    _is_attempting: bool = False
    _slowest_seconds: float = 0.0

    def attempt(self, name: str, work: Callable[[], T]) -> T | None:
        """The result of work on the reference, or None if it is skipped."""
        if name in self.skipped:
            return None
        try:
            with self.attempting(Attempt(name, in_expanded_model=False)):
                return work()
        except (OutOfMemory, MemoryError):
            self.skipped[name] = RAN_OUT_OF_MEMORY
            self.announce(None)
            return None
        except InputError:  # The caller may go on without these inputs.
            self.announce(None)
            raise

    @contextlib.contextmanager
    def attempting(self, attempt: Attempt) -> Iterator[None]:
        """Enclose optional work. If it raises an error, the attempt remains announced."""
        self.announce(attempt)
        self._is_attempting = True
        try:
            with memory.capped_at_available():
                yield
        finally:
            self._is_attempting = False
        self.announce(None)

    @contextlib.contextmanager
    def timed(self, original: Session) -> Iterator[None]:
        """Enclose one call of the original. An optional one may take only so long."""
        if self._is_attempting:
            seconds = max(_LEAST_SECONDS, _TIME_FACTOR * self._slowest_seconds)
            with original.steps.time_limit(seconds):
                yield
        else:
            watch = Stopwatch()
            with watch.running():
                yield
            self._slowest_seconds = max(self._slowest_seconds, watch.seconds)

    def warnings(self) -> list[str]:
        return [f"{name} was skipped, since {reason}" for name, reason in self.skipped.items()]
