"""The elements that devices hold and send, against counts made element by element."""

import itertools

import numpy as np
import pytest

from dtx.ir import Count, DType, Value
from dtx.sharding import EVERYWHERE, MICRO, BlockIndices, CostModel, IndexRun, Mesh, Place
from tests.sharding.support import MESH, block_of, dynamic_size, layouts, sharding_of

DEVICES = range(MESH.devices)
X, Y = ("x",), ("y",)


def sent_by_brute_force(shape, source, target, summed=(), held=EVERYWHERE, wanted=EVERYWHERE):
    """A receiver is served by the devices that differ from it only along the axes that change."""
    changed = [old for old, new in zip(source.dims, target.dims, strict=True) if old != new]
    group_axes = {*summed, *(axis for splits in changed for split in splits for axis in split.axes)}
    fixed_axes = tuple(axis for axis in MESH if axis not in group_axes)
    sent = [0] * MESH.devices
    for device, receiver in itertools.product(DEVICES, wanted.members(MESH)):
        sender = held.nearest_members(MESH)[device]
        is_in_group = MESH.index(device, fixed_axes) == MESH.index(receiver, fixed_axes)
        if is_in_group and sender != receiver:
            blocks = block_of(source, shape, device), block_of(target, shape, receiver)
            sent[sender] += np.intersect1d(*blocks).size
    return sent


def test_sizes_are_taken_from_the_sample():
    batch = dynamic_size()
    count = Value("where", DType.int64).counted(Count(batch.dim * 3))
    cost_model = CostModel(MESH, {batch: 5})
    assert cost_model.shape((batch.dim * 2, count, batch.dim - 9, 7)) == [10, 15, 0, 7]
    halves = sharding_of(["x"], (count,))
    assert cost_model.local_elements((count,), halves).tolist() == [8, 8, 8, 7, 7, 7]


@pytest.mark.parametrize("shape", [(6, 12), (5, 2), (0, 3)])
def test_local_elements(shape):
    cost_model = CostModel(MESH, {})
    for written in layouts(2):
        sharding = sharding_of(written, shape)
        expected = [block_of(sharding, shape, device).size for device in DEVICES]
        assert cost_model.local_elements(shape, sharding).tolist() == expected


def test_an_all_gather():
    mesh, shape = Mesh({"x": 2}), (5,)
    source, target = sharding_of(["x"], shape, mesh), sharding_of([None], shape, mesh)
    assert CostModel(mesh, {}).sent_by_relayout(shape, source, target).tolist() == [3, 2]
    assert CostModel(mesh, {}).sent_by_relayout(shape, target, source).tolist() == [0, 0]


@pytest.mark.parametrize("shape", [(6, 6), (5, 2), (0, 3)])
def test_every_relayout(shape):
    cost_model = CostModel(MESH, {})
    shardings = [sharding_of(written, shape) for written in layouts(2)]
    for source, target in itertools.product(shardings, repeat=2):
        sent = cost_model.sent_by_relayout(shape, source, target)
        assert sent.tolist() == sent_by_brute_force(shape, source, target)
        lacking = (
            np.setdiff1d(block_of(target, shape, device), block_of(source, shape, device)).size
            for device in DEVICES
        )
        assert sent.sum() == sum(lacking)


def test_a_dynamic_size_costs_what_its_sample_does():
    batch = dynamic_size()
    written = (["x", "y"], [["y", "x"], None])
    dynamic = [sharding_of(layout, (batch.dim, 4)) for layout in written]
    static = [sharding_of(layout, (7, 4)) for layout in written]
    sent = CostModel(MESH, {batch: 7}).sent_by_relayout((batch.dim, 4), *dynamic)
    assert sent.tolist() == sent_by_brute_force((7, 4), *static)


def test_a_reduce_scatter_needs_every_partial_result():
    shape = (4, 5)
    source, target = sharding_of(["x", None], shape), sharding_of(["x", "y"], shape)
    sent = CostModel(MESH, {}).sent_by_relayout(shape, source, target, Y)
    assert sent.tolist() == sent_by_brute_force(shape, source, target, Y) == [6, 6, 8] * 2


@pytest.mark.parametrize(
    ("runs", "held", "sent"),
    [
        pytest.param([[IndexRun(0, 5)], [IndexRun(3, 5)]], [5, 5], [1, 1], id="halo"),
        pytest.param([[IndexRun(7, 4, -1)], [IndexRun(3, 4, -1)]], [4, 4], [4, 4], id="reversed"),
        pytest.param([[IndexRun(0, 3, 3)], [IndexRun(7, 3, -2)]], [3, 3], [1, 1], id="strided"),
        pytest.param([[IndexRun(6, 2), IndexRun(0, 1)], []], [3, 0], [0, 2], id="several runs"),
    ],
)
def test_an_exchange(runs, held, sent):
    mesh, shape = Mesh({"x": 2}), (8,)
    cost_model, source = CostModel(mesh, {}), sharding_of(["x"], shape, mesh)
    needs = {0: BlockIndices(X, tuple(map(tuple, runs)))}
    assert cost_model.local_elements(shape, source, needs).tolist() == held
    assert cost_model.sent_by_exchange(shape, source, needs).tolist() == sent


@pytest.mark.parametrize(("held", "wanted"), [({}, {}), ({"y": 0}, {"y": 2}), ({"y": [1, 2]}, {})])
def test_a_relayout_between_places(held, wanted):
    shape, cost_model = (5, 4), CostModel(MESH, {})
    places = Place.parse(held), Place.parse(wanted)
    shardings = [sharding_of(written, shape) for written in (["x", None], [None, "x"], [None] * 2)]
    for source, target in itertools.product(shardings, repeat=2):
        needs = cost_model.relayout_needs(shape, source, target)
        sent = cost_model.sent_between_places(shape, source, needs, (), *places)
        assert sent.tolist() == sent_by_brute_force(shape, source, target, (), *places)


def test_the_members_of_a_place():
    assert np.flatnonzero(CostModel(MESH, {}).member_mask(Place.parse({"y": 1}))).tolist() == [1, 4]


def test_micro_batches_share_a_device_unless_layouts_are_being_chosen():
    mesh = Mesh({"x": 2}, micro_batches=2)
    reporting, choosing = CostModel(mesh, {}), CostModel(mesh, {}, chooses_layouts=True)
    assert reporting.sum_micro_batches(np.array([1, 2, 10, 20])).tolist() == [11, 22]
    assert (reporting.physical_device.tolist(), reporting.communicating_axes((MICRO, "x"))) == (
        [0, 1, 0, 1],
        X,
    )
    assert (choosing.physical_device.tolist(), choosing.communicating_axes((MICRO,))) == (
        [0, 1, 2, 3],
        (MICRO,),
    )
