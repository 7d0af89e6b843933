"""Takes measurements in rounds, since a machine's speed drifts from one second to the next."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from dtx.progress import Progress
from dtx.runtime.tf_errors import Rejected

T = TypeVar("T")

_MOST_ROUNDS = 5
_SECONDS = 32  # No repeat begins after this long.


class _Measurement(NamedTuple):
    take: Callable[[], Any]
    samples: list[Any]
    may_fail: bool
    repeats: bool


class Sampler:
    """Takes each measurement once, and then the important ones again while there is time."""

    def __init__(self) -> None:
        self._measurements: list[_Measurement] = []

    def add(self, take: Callable[[], T], may_fail: bool = False, repeats: bool = True) -> list[T]:
        """Returns the list that `run` puts the samples in. It stays empty if that fails."""
        samples: list[T] = []
        self._measurements.append(_Measurement(take, samples, may_fail, repeats))
        return samples

    def run(self, progress: Progress) -> None:
        end = time.monotonic() + _SECONDS
        progress.start("Measuring", len(self._measurements), "figures")
        for measurement in self._measurements:
            try:
                measurement.samples.append(measurement.take())
            except Rejected:
                if not measurement.may_fail:
                    raise
            progress.advance()

        repeated = [each for each in self._measurements if each.repeats and each.samples]
        progress.start("Measuring again", time_limit=max(end - time.monotonic(), 0))
        for measurement in repeated * (_MOST_ROUNDS - 1):
            if time.monotonic() >= end:
                break
            measurement.samples.append(measurement.take())
