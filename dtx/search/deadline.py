"""Keeps a search within its time limit, with enough left over to write its result."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

# A plan cannot be interrupted. After the last look at the clock, layouts may still be planned
# without their stages and with them, and then from the text of their spec.
_RESERVED_PLANS = 3


class TimeIsUp(Exception):
    """Ends a piece of the search that has no result yet."""


@dataclass
class _Clock:
    """What a Deadline shares with its parts."""

    end: float
    longest_plan: float = 0
    was_hit: bool = False


class Deadline:
    """The time by which a search, or a part of it, must stop looking."""

    def __init__(self, seconds: float, clock: _Clock | None = None) -> None:
        self._end = time.monotonic() + seconds
        self._clock = clock or _Clock(self._end)

    @property
    def at(self) -> float:
        """On the scale of `time.monotonic`."""
        return min(self._end, self._clock.end - _RESERVED_PLANS * self._clock.longest_plan)

    @property
    def was_hit(self) -> bool:
        """Whether this or any related deadline has cut work short."""
        return self._clock.was_hit

    def part(self, share: float) -> "Deadline":
        """The deadline for work that may take this share of the time that is left."""
        return Deadline((self.at - time.monotonic()) * share, self._clock)

    def has_passed(self) -> bool:
        """Ask only if there is more work to do, since a yes counts as a hit."""
        is_late = time.monotonic() >= self.at
        self._clock.was_hit |= is_late
        return is_late

    def check(self) -> None:
        if self.has_passed():
            raise TimeIsUp

    def record_hit(self) -> None:
        """For work that has watched the clock by itself."""
        self._clock.was_hit = True

    @contextlib.contextmanager
    def planning(self) -> Iterator[None]:
        """Times the making of a plan, to know how long further ones may take."""
        start = time.monotonic()
        yield
        self._clock.longest_plan = max(self._clock.longest_plan, time.monotonic() - start)
