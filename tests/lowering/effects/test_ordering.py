"""Reads and writes keep their order, and the replicas of a variable never diverge."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from tests.support.answers import Expanded, gives, ramp
from tests.support.harness import read_after, running, variable

raw = tf.raw_ops


def late_zero(x):
    """An index that takes a while, so that a write that does not wait overtakes its read."""
    square = tf.fill([256, 256], tf.reduce_max(x))
    for _ in range(4):
        square = tf.tanh(square @ square)
    return tf.cast(tf.reduce_sum(square) < 0, tf.int32)


def in_a_loop(read, x):
    return tf.while_loop(
        lambda i, _: i < 2, lambda i, seen: (i + 1, seen + read() / 2), (0, tf.zeros(2))
    )[1]


def in_a_branch(read, x):
    return tf.cond(x[0, 0] > 0, read, lambda: tf.zeros(2))


def in_a_condition(read, x):
    return tf.while_loop(
        lambda seen: seen[0] < tf.minimum(read()[0], 9), lambda seen: [seen + x[0]], [tf.zeros(2)]
    )[0]


@pytest.mark.parametrize(
    "region",
    [in_a_loop, in_a_branch, in_a_condition, lambda r, x: in_a_loop(lambda: in_a_branch(r, x), x)],
)
def test_a_write_waits_for_the_reads_in_a_region(region):
    def function(x):
        handle = variable(x)
        seen = region(
            lambda: raw.ResourceGather(resource=handle, indices=late_zero(x), dtype=x.dtype), x
        )
        with tf.control_dependencies([seen]):
            write = raw.AssignAddVariableOp(resource=handle, value=x * 0 + 100)
        with tf.control_dependencies([write]):
            return tf.identity(seen)

    gives(function, "-,x v=-,x", *[(ramp(2, 2), [1, 2])] * 3)


@pytest.mark.parametrize("layout", ["x", "-"])
def test_concurrent_calls_run_one_at_a_time(layout):
    def function(x):
        handle = variable(x)
        return read_after(raw.AssignAddVariableOp(resource=handle, value=x), handle)

    expanded = Expanded(function, f"x v={layout} y={layout}", [(ramp(8),)], "x=4")
    assert [value.name for value in expanded.plan.signatures[0].locked] == ["v"]
    with running(expanded.plan) as call, ThreadPoolExecutor(6) as pool:
        list(
            pool.map(
                lambda n: expanded.assert_gives(call, {"a0": ramp(8) * n}, ramp(8) * n * 2),
                range(300),
            )
        )


def test_a_call_that_fails_leaves_the_replicas_equal_and_the_lock_free():
    def function(is_first, table, ids):
        handle = raw.VarHandleOp(dtype=tf.int32, shape=[], shared_name="v", name="v")

        def reset():
            with tf.control_dependencies([raw.AssignVariableOp(resource=handle, value=0)]):
                return tf.identity(0)

        with tf.control_dependencies([tf.cond(is_first, reset, lambda: 0)]):
            count = read_after(raw.AssignAddVariableOp(resource=handle, value=1), handle, tf.int32)
        return count + tf.reduce_sum(tf.gather(table, ids))

    table = np.zeros(4, np.int32)
    expanded = Expanded(
        function,
        ". - x",
        [(True, table, [0] * 4), (False, table, [0, 0, 0, 9]), (False, table, [0] * 4)],
        "x=4",
    )
    first, failing, last = expanded.feeds
    with running(expanded.plan) as call:
        call(first)
        for _ in range(100):
            with pytest.raises(tf.errors.InvalidArgumentError):
                call(failing, trace=False)
        expanded.assert_gives(call, last, np.int32(102))


def test_a_model_that_changes_nothing_takes_no_lock():
    assert not Expanded(tf.tanh, "x", [(ramp(4),)]).plan.signatures[0].locked


def test_a_bag_reads_its_table_between_the_writes_around_it():
    def function(x, ids):
        handle, (distinct, places) = variable(x), tf.unique(ids)
        grown = raw.AssignAddVariableOp(resource=handle, value=x + tf.cast(late_zero(x), x.dtype))
        with tf.control_dependencies([grown]):
            rows = raw.ResourceGather(resource=handle, indices=distinct, dtype=x.dtype)
        return tf.sparse.segment_sum(rows, places, [0, 0, 1])

    gives(function, "x,- - v=x,-", *[(ramp(3, 2), [0, 2, 1], [[12, 16], [6, 8]])] * 3)
