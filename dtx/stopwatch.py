"""Times calls so that they can be compared fairly, for `dtx bench` and the project's benchmarks."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import NamedTuple, Self


class Stopwatch:
    """Adds up the time that is spent inside `with stopwatch.running()` blocks."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self.seconds += perf_counter() - start


class Timing(NamedTuple):
    """The quartiles of some calls' durations, in seconds. Half lie between `low` and `high`."""

    low: float
    median: float
    high: float
    calls: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
        return cls(low, median, high, calls=len(seconds))


def seconds_of(call: Callable[[], object]) -> float:
    """Time one call. A Stopwatch would add microseconds of its own, which distort a short call."""
    start = perf_counter()
    call()
    return perf_counter() - start


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], rounds: int, seconds: float = 0, warm_up: int = 1
) -> dict[str, Timing]:
    """Time several functions in rounds that call each of them once.

    The first `warm_up` rounds are not counted. Timing then goes on for at least `rounds` rounds,
    which must be two or more, and for at least `seconds`. The order of the calls rotates from round
    to round, so that a change in the machine's load affects them all alike.
    """
    names = list(calls)
    durations: dict[str, list[float]] = {name: [] for name in names}
    total_seconds = 0.0
    for round_index in itertools.count():
        first = round_index % len(names)
        order = names[first:] + names[:first]
        this_round = {name: seconds_of(calls[name]) for name in order}
        if round_index >= warm_up:
            total_seconds += sum(this_round.values())
            for name in names:
                durations[name].append(this_round[name])
        counted_rounds = round_index + 1 - warm_up
        if counted_rounds >= rounds and total_seconds >= seconds:
            break
    return {name: Timing.of(durations[name]) for name in names}
