"""Nothing that is folded or assumed of sizes changes an answer."""

import re

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from dtx.ir import DType, Value, dims, proofs
from tests.support.answers import Expanded, gives, ramp
from tests.support.harness import running


def rows(x):
    return tf.shape(x)[0]


def test_a_remainder_may_be_one_or_not():
    calls = [(ramp(4), [10.0, 20.0], [11, 21]), (ramp(5), [10.0, 20.0], [11, 22])]
    unfit = (ramp(3), [10.0, 20.0], re.compile("equal, or one of them 1"))
    gives(lambda x, y: x[: rows(x) % 3] + y, "x x", *calls, unfit)


@pytest.mark.parametrize("mesh", ["x=2", "x=5"])
def test_either_input_may_broadcast_and_nothing_moves_if_neither_does(mesh):
    calls = [
        (ramp(3), ramp(3), [2, 4, 6]),
        ([5.0], ramp(3), [6, 7, 8]),
        (ramp(3), [5.0], [6, 7, 8]),
        ([], [5.0], []),
    ]
    plan = gives(tf.add, "x x y=x", *calls, (ramp(4), ramp(2), re.compile("add|Add")), mesh=mesh)
    assert plan.costs.communication == 0 and not plan.partitioned.fallbacks


def test_a_size_of_one_stays_one_where_it_is_not_broadcast():
    gives(
        lambda x, y: x * y + tf.reduce_sum(y),
        "x x",
        (ramp(2), ramp(2), [4, 7]),
        (ramp(3), [2.0], [4, 6, 8]),
    )


def test_batches_of_matrices_and_targets_broadcast_too():
    gives(
        tf.matmul,
        "x,-,- x,-,-",
        (ramp(2, 1, 1), ramp(2, 1, 1), [[[1]], [[4]]]),
        (ramp(3, 1, 1), [[[2.0]]], [[[2]], [[4]], [[6]]]),
    )
    gives(
        lambda x, y: tf.broadcast_to(x, tf.shape(y)),
        "x x y=x",
        (ramp(2), ramp(2), [1, 2]),
        ([7.0], ramp(3), [7, 7, 7]),
    )


def test_a_loop_that_never_runs_needs_no_sizes_to_fit():
    def looped(x, y, turns):
        return tf.while_loop(
            lambda i, _: i < turns, lambda i, s: (i + 1, s + tf.tensordot(x, y, 1)), (0, 0.0)
        )[1]

    gives(
        looped,
        "x x .",
        (ramp(2), ramp(2), 2, 10),
        (ramp(3), ramp(4), 0, 0),
        (ramp(3), ramp(4), 1, re.compile("equal")),
    )


@pytest.mark.parametrize("k", [1, -1])
def test_a_probed_size_holds_for_every_shape(k):
    lengths = {1: (3, 3, 1), -1: (2, 3, 2)}[k]
    calls = zip((ramp(3, 5), ramp(4, 4), ramp(6, 2)), lengths, strict=True)
    gives(lambda x: tf.size(tf.linalg.diag_part(x, k=k)), "x,-", *calls)


def test_arithmetic_on_sizes_wraps_around():
    gives(lambda x: rows(x) * 1103515245 % 1000, "x", (ramp(1), 245), (ramp(4), 684))
    gives(lambda x: rows(x[-5:3]) * 1103515245 % 1000, "x", (ramp(9), 0), (ramp(4), 439))
    gives(
        lambda x: tf.cast(tf.size(x, "int64") * 2**31, "int32"),
        "x",
        (ramp(2), 0),
        (ramp(3), -(2**31)),
    )


def test_an_overflow_at_a_large_size_is_refused():
    expanded = Expanded(lambda x: rows(x) * 1000003 % 1000, "x", [(ramp(2),), (ramp(5000),)])
    with (
        running(expanded.plan) as call,
        pytest.raises(tf.errors.InvalidArgumentError, match="overflow int32"),
    ):
        call(expanded.feeds[1])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_slice_takes_the_lowest_and_highest_bounds(dtype):
    low, high = dtype(np.iinfo(dtype).min), dtype(np.iinfo(dtype).max)
    calls = [
        (ramp(4), dtype(1), low, []),
        (ramp(4), low, high, [1, 2, 3, 4]),
        (ramp(4), high, low, []),
    ]
    gives(lambda x, start, stop: x[start:stop], "x . .", *calls)


_SYMBOLS = [dims.Symbol(Value(name, DType.float32), 0, "input") for name in "ab"]
_FUNCTIONS = st.sampled_from(
    [dims.minimum, dims.maximum, lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b]
)
_SIZES = st.recursive(
    st.integers(-2, 4) | st.sampled_from([symbol.dim for symbol in _SYMBOLS]),
    lambda inner: (
        st.builds(lambda f, a, b: f(a, b), _FUNCTIONS, inner, inner)
        | st.builds(
            lambda a, n, whole: a // n if whole else a % n, inner, st.integers(1, 4), st.booleans()
        )
    ),
    max_leaves=5,
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(_SIZES, _SIZES)
def test_what_is_proved_holds(first, second):
    samples = [dict(zip(_SYMBOLS, (a, b), strict=True)) for a in range(7) for b in range(7)]
    pairs = [(dims.evaluate(first, sample), dims.evaluate(second, sample)) for sample in samples]
    assert not proofs.is_never_negative(first - second) or all(a >= b for a, b in pairs)
    low, high = dims.interval(first, 6)
    assert all(low <= a <= high for a, _ in pairs)
    assert not proofs.is_unit(first) or all(a in (0, 1) for a, _ in pairs)
    assert proofs.may_broadcast(first, second) or all(a != 1 or b == 1 for a, b in pairs)


def test_a_slice_past_the_end_of_a_shape_fails_only_where_it_runs():
    def branching(x, flag):
        return tf.cond(
            flag > 0, lambda: tf.reduce_sum(tf.slice(tf.shape(x), [0], [3])), lambda: tf.size(x)
        )

    gives(branching, "x,- .", (ramp(4, 2), 0, 8), (ramp(5, 2), 1, re.compile("size")))


@pytest.mark.parametrize("layouts", ["x,-", "x,- y=x", "x,- y=-"])
def test_the_row_ids_of_no_filled_rows_are_an_empty_matrix(layouts):
    def row_ids(x):
        found, count = tf.where(x > 2), tf.shape(x, tf.int64)[0]
        values = tf.gather_nd(x, found)
        return tf.raw_ops.RaggedFillEmptyRows(
            value_rowids=found[:, 0], values=values, nrows=count, default_value=7.0
        )[0]

    gives(row_ids, layouts, (ramp(3, 2), [0, 1, 1, 2, 2]), (ramp(1, 2), [0]))
    expanded = Expanded(row_ids, layouts, [(ramp(0, 2),), (ramp(1, 2),)])
    assert expanded.original(expanded.feeds[0]).shape == (0, 1)
    for form in ("linked", "optimised"):
        with running(expanded.plan, form) as call:
            assert call(expanded.feeds[0])[0]["y"].shape == (0, 1)
