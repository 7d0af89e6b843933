"""The timing of calls, on a clock that only the calls move."""

import itertools

import pytest

from dtx import stopwatch
from dtx.stopwatch import Stopwatch, Timing, time_interleaved


class Clock:
    def __init__(self):
        self.now, self.order = 0, ""

    def call(self, name, *seconds):
        """Takes each of `seconds` once, and the last from then on."""
        lengths = itertools.chain(seconds, itertools.repeat(seconds[-1]))

        def call():
            self.now += next(lengths)
            self.order += name

        return call


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: clock.now)
    return clock


def test_each_round_starts_with_the_next_call(clock):
    time_interleaved({name: clock.call(name, 1) for name in "abc"}, rounds=2)
    assert clock.order == "abc" + "bca" + "cab"


def test_warming_up_is_left_out_and_an_outlier_moves_nothing(clock):
    calls = {"a": clock.call("a", 90, 80, 3, 1, 70, 4, 2), "b": clock.call("b", 5)}
    assert time_interleaved(calls, rounds=5, warm_up=2) == {
        "a": Timing(2, 3, 4, 5),
        "b": Timing(5, 5, 5, 5),
    }


@pytest.mark.parametrize(("budget", "rounds"), [(0, 3), (9, 3), (30, 10), (31, 11)])
def test_rounds_go_on_until_the_budget_is_spent(clock, budget, rounds):
    timings = time_interleaved(
        {"a": clock.call("a", 100, 1), "b": clock.call("b", 2)}, rounds=3, seconds=budget
    )
    assert [timing.calls for timing in timings.values()] == [rounds, rounds]


def test_a_stopwatch_adds_up_only_its_blocks(clock):
    watch, work = Stopwatch(), clock.call("a", 2)
    for _ in range(3):
        with watch.running():
            work()
        work()
    assert watch.seconds == 6
