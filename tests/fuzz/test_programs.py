"""A seeded, short run of the fuzzer. CONTRIBUTING.md says how to make a long one."""

from dataclasses import replace

import pytest

from dtx.passes import pipeline
from dtx.passes.semantics.guard_updates import guard_updates
from dtx.rules import RULES, supported_ops
from dtx.rules.ops import reduction
from tests.fuzz.judging import Tally, judge
from tests.fuzz.networks import judge_network
from tests.fuzz.programs import STATEFUL_PROGRAMS, for_programs
from tests.fuzz.spreading import judge_spread, judge_spread_stateful
from tests.fuzz.stateful import judge_stateful
from tests.fuzz.swept import SWEPT, ops_of


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    tally = Tally()
    for_programs(30, seed, lambda program: judge(program, tally))
    assert tally.outcomes["programs"] == 30
    assert (
        tally.outcomes["calls answered, with their bytes counted"]
        and tally.outcomes["calls that fail in both"]
    )


def with_a_small_batch(program):
    """The program with nothing pinned, and inputs whose first size is fixed at 1."""
    return replace(
        program,
        inputs=tuple((dtype, (0, *shape[1:3], 1)) for dtype, shape in program.inputs),
        sizes=((1, 1), (8, 8), *program.sizes[2:]),
        mesh=(4,),
        pins=0,
    )


@pytest.mark.slow
def test_random_programs_with_a_small_batch():
    tally = Tally()
    for_programs(30, 0, lambda program: judge(with_a_small_batch(program), tally))
    assert tally.outcomes["programs whose default split is not the batch"]


@pytest.mark.slow
def test_random_programs_with_state():
    tally = Tally()
    for_programs(8, 0, lambda program: judge_stateful(program, tally), programs=STATEFUL_PROGRAMS)
    assert tally.outcomes["calls for some outputs of a model with state"]


@pytest.mark.slow
def test_random_programs_spread_over_devices():
    tally = Tally()
    for_programs(40, 0, lambda program: judge_spread(program, tally))
    assert tally.outcomes["calls answered on several devices"]


@pytest.mark.slow
def test_random_programs_with_state_spread_over_devices():
    tally = Tally()
    for_programs(
        30, 0, lambda program: judge_spread_stateful(program, tally), programs=STATEFUL_PROGRAMS
    )
    assert tally.outcomes["calls answered on several devices"]


@pytest.mark.slow
def test_random_networks_in_tiles():
    tally = Tally()
    for seed in range(30):
        judge_network(seed, tally)
    assert tally.outcomes["loops over tiles"] > 30 and tally.outcomes["calls at other sizes"]


@pytest.mark.slow
def test_it_finds_a_planted_fault(monkeypatch):
    monkeypatch.setitem(reduction._REDUCERS, "Sum", "Max")
    with pytest.raises((AssertionError, ExceptionGroup)):
        for_programs(200, 0, lambda program: judge(program, Tally()), shrink=False)


@pytest.mark.slow
def test_it_finds_an_update_that_was_not_fetched(monkeypatch):
    without_guards = [entry for entry in pipeline.PIPELINE if guard_updates not in entry]
    monkeypatch.setattr(pipeline, "PIPELINE", without_guards)
    with pytest.raises((AssertionError, ExceptionGroup)):
        for_programs(
            50, 0, lambda program: judge_stateful(program, Tally()), False, STATEFUL_PROGRAMS
        )


def test_it_can_draw_every_op_that_has_a_kernel():
    without = {"Relayout", "RelayoutLike", "Conv3DBackpropInput", "Conv3DBackpropFilter"}
    without |= {"Conv2DBackpropInputV2", "Conv2DBackpropFilterV2"}
    assert {*supported_ops()} & RULES.keys() - {
        op for name in SWEPT for op in ops_of(name)
    } == without
