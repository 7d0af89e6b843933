"""Timing calls that are to be compared, for `dtx bench` and for the project's benchmarks."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import NamedTuple, Self


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Adds the time that the block takes."""
        start = perf_counter()
        yield
        self.seconds += perf_counter() - start


class Timing(NamedTuple):
    """The quartiles of some calls, in seconds. Half of the calls lie between `low` and `high`."""

    low: float
    median: float
    high: float
    calls: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
        return cls(low, median, high, len(seconds))


def seconds_of(call: Callable[[], object]) -> float:
    start = perf_counter()  # A Stopwatch would add its own microseconds to a short call.
    call()
    return perf_counter() - start


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], rounds: int, seconds: float = 0, warm_up: int = 1
) -> dict[str, Timing]:
    """Time at least `rounds` rounds, which must be two or more, and go on until they have taken `seconds`.

    Each round starts with the next call, so that a change in the machine's load falls on all alike.
    """
    names, spent = list(calls), 0.0
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in itertools.count():
        first = turn % len(names)
        taken = {name: seconds_of(calls[name]) for name in names[first:] + names[:first]}
        if turn >= warm_up:
            spent += sum(taken.values())
            for name in names:
                times[name].append(taken[name])
        if turn + 1 >= warm_up + rounds and spent >= seconds:
            break
    return {name: Timing.of(each) for name, each in times.items()}
