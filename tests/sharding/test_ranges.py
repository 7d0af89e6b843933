"""Runs of indices: their intersections, and those that blocks hold and need."""

import itertools

import pytest

from dtx.ir.dims import evaluate
from dtx.sharding import (
    MAX_RUNS,
    IndexRun,
    Mesh,
    Sharding,
    Split,
    block_indices,
    held_runs,
    indices_to_broadcast,
    indices_to_realign,
)
from dtx.sharding.tensor_sharding import flatten_splits
from tests.sharding.support import MESH, block_of, dynamic_size, indices, layouts, sharding_of

X = ("x",)
LINE = Mesh({"x": 3})


def sampled(need, sample):
    """The indices of each block, for these values of the dynamic sizes."""
    return [
        indices(
            *(IndexRun(evaluate(run.start, sample), evaluate(run.count, sample)) for run in runs)
        )
        for runs in need.runs
    ]


@pytest.mark.parametrize("step", [1, 2, 3, -1, -3])
def test_an_intersection_keeps_the_order(step):
    for start, count, low, length in itertools.product(range(-2, 9), range(5), (0, 3), range(5)):
        run, held = IndexRun(start, count, step), IndexRun(low, length)
        assert indices(run.intersect(held)) == [i for i in indices(run) if i in indices(held)]


def test_the_first_indices_of_a_run():
    assert indices(IndexRun(9, 3, -2).up_to(2)) == [9, 7]
    assert indices(IndexRun.between(2, 4).up_to(5)) == [2, 3]


@pytest.mark.parametrize("shape", [(6, 12), (5, 7), (1, 4)])
def test_the_runs_of_a_flattened_tensor(shape):
    size = shape[0] * shape[1]
    for written in layouts(2):
        splits = flatten_splits(sharding_of(written, shape).dims, shape)
        assert indices(*(held.run for held in held_runs(splits, size, MESH))) == list(range(size))
        need = block_indices(splits, size, MESH)
        for device in range(MESH.devices):
            block = block_of(Sharding((splits,)), (size,), device).tolist()
            assert indices(*need.runs_of(MESH, device)) == block
            assert need.count(MESH, device) == len(block)


def test_a_held_run_knows_its_local_offset():
    runs = held_runs((Split(X, outer=2),), 6, MESH)
    assert [(indices(held.run), held.block, held.offset) for held in runs] == [
        ([0, 1], 0, 0),
        ([2], 1, 0),
        ([3, 4], 0, 2),
        ([5], 1, 1),
    ]


def test_too_many_runs_are_not_listed():
    assert held_runs((Split(X, MAX_RUNS),), MAX_RUNS * 2, MESH) is not None
    assert held_runs((Split(X, MAX_RUNS + 1),), (MAX_RUNS + 1) * 2, MESH) is None
    batch = dynamic_size().dim
    assert held_runs((Split(X, batch),), batch * 2, MESH) is None


@pytest.mark.parametrize(
    ("size", "result", "blocks"),
    [(4, 4, [[0, 1], [2, 3], []]), (1, 4, [[0], [0], []]), (1, 1, [[0], [], []]), (1, 0, [[]] * 3)],
)
def test_an_operand_that_may_broadcast(size, result, blocks):
    operand_size, result_size = dynamic_size("operand"), dynamic_size("result")
    sample = {operand_size: size, result_size: result}
    by_broadcast = indices_to_broadcast(operand_size.dim, result_size.dim, X, LINE)
    assert sampled(by_broadcast, sample) == blocks
    by_realigning = indices_to_realign(operand_size.dim, [result_size.dim], True, X, LINE)
    assert sampled(by_realigning, sample) == blocks


@pytest.mark.parametrize(
    ("first", "blocks"), [(3, [[0], [1], [2]]), (1, [[0, 1], [2, 3], [4]])], ids=str
)
def test_realigning_follows_the_first_lead_that_is_not_one(first, blocks):
    lead = dynamic_size()
    assert sampled(indices_to_realign(5, [lead.dim, 5], False, X, LINE), {lead: first}) == blocks
