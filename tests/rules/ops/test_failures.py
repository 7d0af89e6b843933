"""Where the original fails, the expanded model fails too, and names the cause."""

import re

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from dtx.errors import ModelError
from dtx.planning.plan import make_plan
from dtx.spec import read_spec
from tests.support.answers import Expanded, gives, ramp
from tests.support.harness import running
from tests.support.jax_exports import converted

raw = tf.raw_ops
FOUR = ramp(4)


def rows(x):
    return tf.shape(x)[0]


def written(x, at):
    return raw.TensorListLength(input_handle=tf.TensorArray("float32", 2).write(at, x).flow)


def pushed(x, count):
    empty = raw.EmptyTensorList(element_shape=[-1], max_num_elements=-1, element_dtype=x.dtype)

    def push(at, items):
        return at + 1, raw.TensorListPushBack(input_handle=items, tensor=x)

    items = tf.while_loop(lambda at, _: at < count, push, (0, empty))[1]
    return raw.TensorListStack(input_handle=items, element_shape=[-1], element_dtype=x.dtype)


def only_awaited(x, at):
    with tf.control_dependencies([tf.gather(x, at)]):
        return x + 0


# The function, its layouts, a call that it answers, one that fails, and the cause.
FAILURES = {
    "negative padding": (
        lambda x, n: tf.pad(x, [[n, 0]]),
        "x .",
        (FOUR, 1, [0, 1, 2, 3, 4]),
        (FOUR, -1),
        "padding must not be negative",
    ),
    "mirror": (
        lambda x, n: tf.pad(x, [[n, 0]], "REFLECT"),
        "x .",
        (FOUR, 1, [2, 1, 2, 3, 4]),
        (FOUR, 4),
        "cannot mirror more",
    ),
    "order within a block": (
        tf.math.segment_sum,
        "x x",
        (FOUR, [0, 0, 1, 1], [3, 7]),
        (FOUR, [1, 0, 1, 1]),
        "not increasing",
    ),
    "order across blocks": (
        tf.math.segment_max,
        "x x",
        (FOUR, [0, 0, 1, 1], [2, 4]),
        (FOUR, [0, 2, 1, 2]),
        "not increasing",
    ),
    "space to batch": (
        lambda x: tf.space_to_batch(x, [2], [[0, 0]]),
        "-,x",
        (ramp(1, 2), [[1], [2]]),
        (ramp(1, 7),),
        "divisible by 2",
    ),
    "batch to space, of a count and only for its shape": (
        lambda x: tf.shape(tf.batch_to_space(tf.boolean_mask(x, x[:, 0] > 0), [2], [[0, 0]])),
        "x,-",
        (ramp(4, 1), [2, 2]),
        (ramp(4, 1) - 1,),
        "must be equal|not divisible",
    ),
    "backward range": (
        lambda x: tf.range(3, rows(x)),
        "x y=x",
        (FOUR, [3]),
        (ramp(2),),
        "from its start to its limit",
    ),
    "slice": (
        lambda x, n: tf.slice(x, [n], [2]),
        "x .",
        (FOUR, 1, [2, 3]),
        (FOUR, 3),
        "end beyond its operand",
    ),
    "index": (lambda x, n: x[n], "x .", (FOUR, -1, 4), (FOUR, 4), "within its dimension"),
    "list": (written, "x .", (FOUR, 1, 2), (FOUR, 2), "element 2 in a list with 2"),
    "empty map of undeclared width": (
        lambda x: tf.map_fn(tf.square, x),
        "x,-",
        (ramp(2, 1), [[1], [4]]),
        (ramp(0, 2),),
        "undeclared shape must not be empty",
    ),
    "empty list of undeclared width": (
        pushed,
        "x .",
        (FOUR, 1, [FOUR]),
        (ramp(2), 0),
        "stack elements of an empty list",
    ),
    "empty table": (tf.gather, "x -", (FOUR, [1], [2]), (ramp(0), [1]), "index is not in"),
    "division by a size": (
        lambda x: tf.size(x) // rows(x),
        "x,-",
        (ramp(4, 2), 2),
        (ramp(0, 2),),
        "divide by zero",
    ),
    "split": (
        lambda x: tf.split(x, 2)[0],
        "x",
        (FOUR, [1, 2]),
        (ramp(5),),
        "split into 2 results of these sizes",
    ),
    "reshape": (
        lambda x: tf.reshape(x, [-1, 2]),
        "x",
        (ramp(2), [[1, 2]]),
        (ramp(5),),
        "as many elements",
    ),
    "top k": (
        lambda x: tf.math.top_k(x, 3).values,
        "x",
        (FOUR, [4, 3, 2]),
        (ramp(2),),
        "k must not exceed",
    ),
    "start of an update": (
        lambda x, at: xla.dynamic_update_slice(x, tf.zeros([1, 1]), at),
        "x,- -",
        (ramp(2, 2), [1, 0], [[1, 2], [0, 4]]),
        (ramp(2, 2), [1]),
        "an index for each dimension",
    ),
    "argmax": (tf.argmax, "x", (FOUR, 3), (ramp(0),), "must not be empty"),
    "scatter into nothing": (
        lambda x, i: tf.tensor_scatter_nd_add(x, i, x[:1]),
        "x,- -,-",
        (ramp(2, 1), [[1]], [[1], [3]]),
        (ramp(2, 0), [[1]]),
        "must not be empty",
    ),
    "fill": (
        lambda x: tf.fill([rows(x) - 3], 1),
        "x y=x",
        (FOUR, [1]),
        (ramp(2),),
        "must not be negative",
    ),
    "tile": (
        lambda x, n: tf.tile(x, [n]),
        "x .",
        (ramp(1), 2, [1, 1]),
        (ramp(0), -1),
        "must not be negative",
    ),
    "only its shape is used": (
        lambda x, i: tf.shape(tf.gather(x, i)),
        "x x",
        (FOUR, [1], [1]),
        (FOUR, [0, 4]),
        "is not in",
    ),
    "only a control edge uses it": (only_awaited, "x .", (FOUR, 1, FOUR), (FOUR, 4), "is not in"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_failure(name):
    function, layouts, answered, failing, cause = FAILURES[name]
    gives(function, layouts, answered, (*failing, re.compile(cause)))


def test_an_empty_list_of_a_declared_shape_is_stacked():
    gives(
        lambda x: tf.map_fn(tf.square, x), "x,-", (ramp(1, 2), [[1, 4]]), (ramp(0, 2), ramp(0, 2))
    )


def test_a_model_that_fails_on_every_input_is_refused():
    with pytest.raises(
        ModelError, match=r"\(Slice\) cannot run.*end beyond its operand, and it has 5 and 4"
    ):
        Expanded(
            lambda x: tf.slice(x, [rows(x) - 1], tf.identity(tf.size(x) // 2)[None]), "x", [(FOUR,)]
        )


def test_an_op_that_cannot_run_fails_only_if_its_branch_is_taken():
    def chosen(x, test):
        hidden = tf.compat.v1.placeholder_with_default(x, [None])
        return tf.cond(test, lambda: tf.split(hidden, 3)[0], lambda: hidden)

    gives(chosen, "x .", (FOUR, False, FOUR), (FOUR, True, re.compile("split")))


def test_an_op_that_only_a_branch_never_taken_uses_still_fails():
    def chosen(a, b):
        product = a @ b
        return tf.cond(
            tf.shape(product)[0] >= 0, lambda: tf.reduce_sum(a), lambda: tf.reduce_sum(product)
        )

    gives(
        chosen,
        "x,- -,-",
        (ramp(2, 1), ramp(1, 3), 3),
        (ramp(2, 3), ramp(4, 3), re.compile("must be equal")),
    )


def test_a_module_in_a_loop_fails_on_sizes_that_are_known_to_differ():
    def looped(x, iterations):
        module = converted(lambda y, other: y + other.sum(), [range(1), range(1)])

        def body(at, y):
            return at + 1, module(y, y[: tf.size(y) // 4])

        return tf.while_loop(
            lambda at, _: at < iterations,
            body,
            (0, x),
            (tf.TensorShape([]), tf.TensorShape([None])),
        )[1]

    gives(looped, "x .", (FOUR, 0, FOUR), (FOUR, 1, re.compile("inconsistency")))


def test_a_result_loads_though_only_dtx_knows_that_an_op_without_a_rule_must_fail():
    def off_the_edge(x):
        return tf.linalg.diag_part(
            tf.reshape(x, [-1, tf.size(tf.reshape(x, [-1])[::4]) * tf.rank(x)]), k=1
        )

    def hidden(x):
        return off_the_edge(tf.raw_ops.PlaceholderWithDefault(input=x, shape=[None]))

    gives(hidden, "x", (FOUR, re.compile("out of bound")))


ITEM = {"element_shape": [4, 2], "element_dtype": tf.float32}


def limited(limit):
    return raw.EmptyTensorList(max_num_elements=limit, **ITEM)


LIMITED_LISTS = {
    "fixed": lambda most, _: limited(most),
    "by data": lambda _, fed: limited(fed),
    "by a size that depends on data": lambda _, fed: limited(rows(tf.where(tf.range(9) < fed))),
    "alike in two branches": lambda _, fed: tf.cond(
        fed > 1, lambda: limited(fed), lambda: limited(fed)
    ),
    "by its branch": lambda _, fed: tf.cond(fed > 1, lambda: limited(fed + 5), lambda: limited(1)),
}


@pytest.mark.parametrize("most", [1, 2])
@pytest.mark.parametrize("name", LIMITED_LISTS)
def test_a_list_keeps_its_limit_when_its_items_move(name, most):
    def function(x, fed):
        items = LIMITED_LISTS[name](most, fed)
        for push in ("first", "second"):
            items = raw.TensorListPushBack(input_handle=items, tensor=x, name=push)
        return raw.TensorListStack(input_handle=items, **ITEM)

    expanded = Expanded(function, "x,-", [(x := ramp(4, 2), most)])
    if name == "by its branch":  # With no one limit to give a new list, its items never move.
        assert "TensorListPushBack" in [
            each.node.op for each in expanded.plan.signatures[0].partitioned.fallbacks
        ]
    else:
        pins = {"tensors": {"first": ["x", None], "second": [None, "x"]}}
        expanded.plan = make_plan(expanded.analysis, read_spec(pins, "x=2"))
    with running(expanded.plan) as call:
        if most == 2:
            expanded.assert_gives(call, expanded.feeds[0], np.stack([x, x]))
        else:
            with pytest.raises(tf.errors.InvalidArgumentError, match="full list"):
                call(expanded.feeds[0])
