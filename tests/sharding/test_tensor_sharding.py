"""Layouts bound to sizes, and splits through reshapes."""

import itertools

import numpy as np
import pytest

from dtx.ir import Count, DType, Value
from dtx.ir.dims import evaluate, substitute
from dtx.sharding import (
    MICRO,
    Layout,
    Mesh,
    Reducer,
    Sharding,
    Split,
    block_range,
    contiguous_splits,
    unflatten_splits,
    with_split,
)
from dtx.sharding.tensor_sharding import even_share, flatten_splits, without_micro_batches
from tests.sharding.support import ENTRIES, MESH, block_of, dynamic_size, layouts, sharding_of

X, Y = ("x",), ("y",)


def test_an_even_split_has_one_entry_for_each_axis():
    assert sharding_of([["x", "y"]], (12,)).dims == ((Split(X, 1, 6), Split(Y, 2, 2)),)
    assert sharding_of([["x", "y"]], (7,)).dims == ((Split(("x", "y")),),)


def test_an_axis_of_size_one_and_an_empty_dimension_are_unsplit():
    assert sharding_of(["x"], (4,), Mesh({"x": 1})).is_replicated
    assert sharding_of(["x"], (0,)).is_replicated


@pytest.mark.parametrize("size", [2, 10, 12, 36])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_sharding_has_the_blocks_of_its_layout(size, groups):
    for entry in ENTRIES:
        layout = Layout.parse([{"axes": entry, "groups": groups}])
        sharding = Sharding.of(layout, (size,), MESH)
        assert sharding.layout((size,), MESH) == layout
        for device in range(MESH.devices):
            block = layout.block(np.arange(size), MESH, device)
            assert block_of(sharding, (size,), device).tolist() == block.tolist()
            assert sharding.local_shape((size,), MESH, device) == block.shape


@pytest.mark.parametrize("shape", [(6, 12), (5, 7), (6, 5)])
def test_flattening_moves_no_data_and_can_be_undone(shape):
    flat_shape = (shape[0] * shape[1],)
    for written in layouts(2):
        sharding = sharding_of(written, shape)
        flat = Sharding((flatten_splits(sharding.dims, shape),))
        for device in range(MESH.devices):
            expected = block_of(sharding, shape, device).ravel().tolist()
            assert block_of(flat, flat_shape, device).tolist() == expected
            assert flat.local_shape(flat_shape, MESH, device) == (len(expected),)
        assert unflatten_splits(flat.dims[0], shape) == (list(sharding.dims), ())


def test_flattening_a_dynamic_batch():
    batch = dynamic_size().dim
    sharding = sharding_of(["x", "y"], (batch, 6))
    flat = flatten_splits(sharding.dims, (batch, 6))
    assert flat == (Split(X, 1, 6), Split(Y, batch, 2))
    assert unflatten_splits(flat, (batch, 6)) == (list(sharding.dims), ())
    assert Sharding((flat,)).layout((batch * 6,), MESH) is None


def test_a_split_that_straddles_the_new_dimensions_is_returned_separately():
    (halves,) = sharding_of(["x"], (12,)).dims
    assert unflatten_splits(halves, (3, 4)) == ([(), ()], halves)
    assert unflatten_splits(halves, (4, 3)) == ([(Split(X, 1, 2),), ()], ())


def test_adding_a_split():
    major, minor = sharding_of([["x", "y"]], (12,)).dims[0]
    assert with_split((minor,), major, 12) == (major, minor)
    assert with_split((major,), minor, 12) == (major, minor)
    assert with_split((major,), Split(Y, 1, 4), 12) is None


def test_contiguous_splits_keep_only_the_axes():
    assert contiguous_splits((Split(X, 3, 2),), 8, MESH) == (Split(X, 1, 4),)


def test_containment_means_that_slicing_suffices():
    shape = (6, 6)
    shardings = [sharding_of(written, shape) for written in layouts(2)]
    for outer, inner in itertools.product(shardings, repeat=2):
        suffices = all(
            np.isin(block_of(inner, shape, device), block_of(outer, shape, device)).all()
            for device in range(MESH.devices)
        )
        assert outer.contains(inner) == suffices


def test_descriptions():
    pending = Sharding(sharding_of(["x", None], (4, 4)).dims, Y, Reducer.ADD)
    assert pending.describe((4, 4), MESH) == "[x, null] pending Add(y)"
    assert pending.reduced.describe((4, 4), MESH) == "[x, null]"
    interleaved = Sharding(((Split(X, 1, 12), Split(Y, 4, 2)),))
    assert interleaved.describe((24,), MESH) == "[x of (1, 2, 12) & y of (4, 3, 2)]"


def test_dropping_the_axis_of_micro_batches():
    assert without_micro_batches((Split((MICRO,), 1, 4), Split((MICRO, "x"), 2))) == (Split(X, 2),)


@pytest.mark.parametrize("ways", [1, 2, 4])
def test_symbolic_bounds_follow_the_block_rule(ways):
    symbol = dynamic_size()
    for size, index in itertools.product(range(10), range(ways)):
        block_size = -(-size // ways)
        expected = [min(block * block_size, size) for block in (index, index + 1)]
        assert list(block_range(size, ways, index)) == expected
        bounds = block_range(symbol.dim, ways, index)
        assert [evaluate(bound, {symbol: size}) for bound in bounds] == expected


def test_the_blocks_of_a_count_have_lengths_of_their_own():
    count = Value("where", DType.int64).counted(Count(8))
    start, stop = block_range(count, 3, 1)
    assert (str(start), str(stop - start)) == (
        "where.shape[0]{before 1/3}",
        "where.shape[0]{in 1/3}",
    )
    assert block_range(count, 1, 0) == (0, count)
    # Costs assume the block rule. A symbol that is not sampled is 8.
    assert [evaluate(substitute(bound, even_share), {}) for bound in (start, stop)] == [3, 6]
