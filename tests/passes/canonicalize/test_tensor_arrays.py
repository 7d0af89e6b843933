"""A TF1 TensorArray becomes a list, and still fails where it failed."""

import numpy as np
import pytest
import tensorflow as tf

import dtx
from tests.support import call, normal
from tests.support.v1_exports import (
    SERVE,
    edited,
    expands,
    export_v1,
    serve,
    served,
    v1,
    weight,
    without_noted_shapes,
)


def main(report):
    return report["signatures"][SERVE]


def test_a_loop_over_tensor_arrays_keeps_its_weight_split(tmp_path):
    def build():
        x, kernel = v1.placeholder(tf.float32, [3, None, 64]), weight(64, 64, name="kernel")
        return {"x": x}, {"y": tf.scan(lambda state, step: tf.tanh((state + step) @ kernel), x)}

    model, feed = without_noted_shapes(export_v1(tmp_path, build)), {"x": normal(3, 2, 64)}
    by_batch = main(expands(model, feed, spec={"inputs": {"x": [None, "data", None]}}))
    assert (by_batch["communication_bytes"], by_batch["fallbacks"]) == (0, [])
    by_columns = main(expands(model, feed, spec={"variables": {"kernel": [None, "data"]}}))
    assert by_columns["fallbacks"] == [] and not any(
        each["weight"] for each in by_columns["collectives"]
    )


def grown(x):
    def body(i, array):
        return i + 1, v1.cond(i > 0, lambda: array.write(i, x * 2), lambda: array.write(i, x))

    return v1.while_loop(
        lambda i, _: i < 3, body, (0, tf.TensorArray(tf.float32, 0, dynamic_size=True))
    )[1].stack()


def read_after_a_control_edge(x):
    written = (array := tf.TensorArray(tf.float32, 2)).write(0, x)
    with tf.control_dependencies([written.flow]):
        return array.read(0) + written.write(1, -x * 3).read(1)


def written_twice_from_one_flow(x):
    array = tf.TensorArray(tf.float32, 2, clear_after_read=False)
    return array.write(1, array.write(0, x).read(0) * 2).stack()


def written_in_a_loop_that_does_not_carry_it(x):
    array = tf.TensorArray(tf.float32, 4, clear_after_read=False).write(0, x)
    return v1.while_loop(
        lambda i, _: i < 4, lambda i, y: (i + 1, array.write(i, y * 2).read(i - 1) + y), (1, x)
    )[1]


def read_after_a_control_edge_from_a_branch(x):
    array = tf.TensorArray(tf.float32, 1)
    with tf.control_dependencies(
        [v1.cond(x[0, 0] > 0, lambda: array.write(0, x), lambda: array.write(0, -x)).flow]
    ):
        return array.read(0)


def read_and_then_written_in_each_turn(x):
    def inner(y):
        first = tf.TensorArray(tf.float32, 3, clear_after_read=False).write(0, y)
        array = v1.while_loop(
            lambda i, _: i < 3, lambda i, a: (i + 1, a.write(i, a.read(i - 1) * 2)), (1, first)
        )[1]
        return tf.reduce_sum(array.stack(), 0)

    return v1.while_loop(
        lambda i, _: i < 2, lambda i, y: (i + 1, tf.reshape(inner(y), [-1, 4])), (0, x)
    )[1]


@pytest.mark.parametrize(
    ("function", "becomes_a_list"),
    [
        (grown, True),
        (read_and_then_written_in_each_turn, True),
        (written_twice_from_one_flow, False),
        (written_in_a_loop_that_does_not_carry_it, False),
        (read_after_a_control_edge, False),
        (read_after_a_control_edge_from_a_branch, False),
        (
            lambda x: (
                tf.TensorArray(tf.float32, 0, dynamic_size=True).scatter([4, 1], [x, x * 2]).stack()
            ),
            False,
        ),
        (
            lambda x: (
                tf.TensorArray(tf.float32, 2, infer_shape=False)
                .write(0, x)
                .write(1, x[:1])
                .concat()
            ),
            False,
        ),
        (lambda x: tf.gradients(tf.scan(lambda a, b: tf.tanh(a * b), x), x)[0], False),
    ],
)
def test_a_tensor_array_becomes_a_list_only_where_that_is_the_same(
    function, becomes_a_list, tmp_path
):
    model = export_v1(
        tmp_path, lambda: ({"x": (x := v1.placeholder(tf.float32, [None, 4]))}, {"y": function(x)})
    )
    listed = main(expands(model, {"x": normal(5, 4)}))["fallbacks"]
    fallbacks = {each["op"] for each in listed if "/checks/" not in each["node"]}
    assert fallbacks == set() if becomes_a_list else "TensorArrayV3" in fallbacks


def test_a_scatter_past_the_size_of_a_tensor_array_still_fails(tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [None])
        return {"x": x}, {"y": tf.TensorArray(tf.float32, 8).unstack(x).stack()}

    assert main(expands(export_v1(tmp_path, build), {"x": normal(3)}))["fallbacks"] == []
    with pytest.raises(tf.errors.InvalidArgumentError, match="indices_within_size"):
        call(tmp_path / "out", x=normal(11))


def array_of(size=3, **options):
    return tf.TensorArray(tf.float32, size, **options)


def written_at_a_stride(x, at):
    return v1.while_loop(
        lambda i, _: i < 2, lambda i, a: (i + 1, a.write(i * at, x)), (0, array_of())
    )[1].stack()


def written_by_a_counter_that_stands_still(x, at):
    start = (0, 0, array_of())
    return v1.while_loop(
        lambda i, *_: i < 2, lambda i, k, a: (i + 1, k + at, a.write(k, x)), start
    )[2].stack()


def read_in_an_inner_loop(x, at):
    array = array_of(2).unstack(tf.stack([x, -x]))

    def inner(y):
        return v1.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y + array.read(i)), (0, y))[1]

    return v1.while_loop(lambda i, _: i < 2 - at, lambda i, y: (i + 1, inner(y)), (0, x))[1]


def read_before_a_loop_too(x, at):
    array = array_of(2).unstack(tf.stack([x, -x]))
    return v1.while_loop(
        lambda i, _: i < 2 - at, lambda i, y: (i + 1, y + array.read(i)), (0, array.read(1))
    )[1]


def read_twice(x, at):
    array = array_of(2).unstack(tf.stack([x, -x]))
    return array.read(0) * array.read(at)


def written_after_a_read(x, at):
    array = array_of(clear_after_read=False).write(2, x)
    return array.write(0, array.read(at) + 1).stack()


def written_in_unlike_shapes(x, at):
    def turn(i, array):
        return i + 1, array.write(i, x[: 4 - i * (1 - at)])

    return v1.while_loop(lambda i, _: i < 2, turn, (0, array_of()))[1].gather(tf.range(1))


def filled_in_part(x, at):
    start = (0, array_of(2, infer_shape=False))
    return v1.while_loop(lambda i, _: i < 1 + at, lambda i, a: (i + 1, a.write(i, x)), start)[
        1
    ].stack()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, at: array_of().write(0, x).write(at, -x).stack(), "already been written"),
        (lambda x, at: array_of().scatter([0, at], [x, -x]).stack(), "already been written"),
        (written_at_a_stride, "already been written"),
        (written_by_a_counter_that_stands_still, "already been written"),
        (written_after_a_read, "already been read"),
        (read_twice, "twice"),
        (read_before_a_loop_too, "twice"),
        (read_in_an_inner_loop, "twice"),
        (lambda x, at: array_of().write(1, x).gather([1, 1 - at]), "twice"),
        (lambda x, at: array_of(infer_shape=False).write(1, x).read(at), "not fully defined"),
        (filled_in_part, "not fully defined"),
        (written_in_unlike_shapes, "incompatible with the TensorArray's inferred element shape"),
    ],
)
def test_a_list_fails_where_its_array_does(function, cause, tmp_path):
    def build():
        x, at = v1.placeholder(tf.float32, [None, 4]), v1.placeholder(tf.int32, [])
        return {"x": x, "at": at}, {"y": function(x, at)}

    model, out, x = export_v1(tmp_path, build), tmp_path / "out", normal(5, 4)
    plan = main(
        dtx.expand(
            model, out, mesh="data=2", spec={"inputs": {"x": [None, "data"]}}, validate=False
        )
    )
    assert {"/checks/" in each["node"] for each in plan["fallbacks"] if "Array" in each["op"]} == {
        True
    }
    np.testing.assert_array_equal(*(serve(each, {"x": x, "at": 1})["y"] for each in (out, model)))
    for each in (model, out):
        with pytest.raises(tf.errors.InvalidArgumentError, match=cause):
            serve(each, {"x": x, "at": 0})


def filled_for(x, turns):
    return v1.while_loop(
        lambda i, _: i < turns, lambda i, a: (i + 1, a.write(i, x)), (0, array_of())
    )[1]


@pytest.mark.parametrize(
    "read", [lambda a: a.read(2), lambda a: a.stack(), lambda a: a.gather([2])]
)
@pytest.mark.parametrize("items", [lambda x: x, lambda x: tf.boolean_mask(x, x[:, 0] > 0)])
def test_an_unwritten_item_is_zeros_only_once_another_has_given_the_shape(read, items, tmp_path):
    def build():
        x, turns = v1.placeholder(tf.float32, [None, 4]), v1.placeholder(tf.int32, [])
        return {"x": x, "turns": turns}, {"y": read(filled_for(items(x), turns))}

    model, out, x = export_v1(tmp_path, build), tmp_path / "out", normal(5, 4)
    dtx.expand(model, out, mesh="data=2", spec={"inputs": {"x": [None, "data"]}}, validate=False)
    np.testing.assert_array_equal(
        *(serve(each, {"x": x, "turns": 1})["y"] for each in (out, model)), strict=True
    )
    for each in (model, out):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"fully.defined"):
            serve(each, {"x": x, "turns": 0})


def decoded(x, **options):
    """Data decides its length."""
    turns = 1 + tf.cast(tf.reduce_max(tf.concat([x[:, 0], [0]], 0)) > 1, tf.int32)
    start = (0, array_of(0 if options else turns, **options))
    return v1.while_loop(lambda i, _: i < turns, lambda i, a: (i + 1, a.write(i, x)), start)[
        1
    ].stack()


def test_a_shared_out_map_of_no_rows_fails_without_a_stated_shape(tmp_path):
    def build():
        return {"x": (x := v1.placeholder(tf.float32, [None, None]))}, {"y": tf.map_fn(tf.tanh, x)}

    expands(model := export_v1(tmp_path, build), {"x": normal(1, 3)})
    for each in (model, tmp_path / "out"):
        with pytest.raises(
            tf.errors.OpError, match=r"size zero|undeclared shape must not be empty"
        ):
            serve(each, {"x": normal(0, 3)})


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        decoded,
        lambda x: decoded(x, dynamic_size=True),
        lambda x: tf.map_fn(tf.tanh, x),
        lambda x: tf.scan(tf.add, x, reverse=True),
        lambda x: v1.while_loop(
            lambda i, _: i < 3, lambda i, a: (1 + i, a.write(i, x)), (0, array_of())
        )[1].stack(),
        lambda x: tf.foldr(tf.subtract, x, x[0]),
        lambda x: tf.map_fn(lambda row: tf.scan(tf.add, row, 0.0), x),
    ],
)
def test_the_usual_loops_need_no_checks(function, tmp_path):
    model = export_v1(
        tmp_path, lambda: ({"x": (x := v1.placeholder(tf.float32, [None, 4]))}, {"y": function(x)})
    )
    assert main(expands(model, {"x": normal(5, 4)}))["fallbacks"] == []


def test_a_map_of_an_old_export_is_still_shared_out(tmp_path):
    def build():
        x, kernel = v1.placeholder(tf.float32, [None, 4, 8]), weight(8, 8)
        return {"x": x}, {"y": tf.map_fn(lambda row: tf.tanh(row @ kernel), x)}

    with edited(model := export_v1(tmp_path, build)) as meta_graph:
        for node in meta_graph.graph_def.node:
            node.attr.pop("identical_element_shapes", None)
    plan = main(expands(model, {"x": normal(5, 4, 8)}))
    assert (plan["communication_bytes"], plan["fallbacks"]) == (0, [])


def test_a_failed_read_spoils_no_later_call(tmp_path):
    def build():
        at, calls = v1.placeholder(tf.int32, []), v1.Variable(0, use_resource=True, name="calls")
        with tf.control_dependencies([calls.assign_add(1)]):
            return {"at": at}, {"y": array_of().write(0, 1.0).write(1, 2.0).read(at) + 0}

    assert main(dtx.expand(export_v1(tmp_path, build), tmp_path / "out", mesh="d=2"))["locked"] == [
        "calls"
    ]
    with served(tmp_path / "out") as model:
        with pytest.raises(tf.errors.InvalidArgumentError):
            model.call(SERVE, {"at": 5})
        assert model.call(SERVE, {"at": 1})["y"] == 2


def test_the_stacks_of_a_loops_gradient_are_no_state(tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [None, 4])

        def inner(y):
            return tf.while_loop(lambda at, y: at < 2, lambda at, y: (at + 1, tf.tanh(y)), (0, y))

        _, y = tf.while_loop(lambda at, y: at < 3, lambda at, y: (at + 1, inner(y)[1] * y), (0, x))
        return {"x": x}, {"y": tf.gradients(y, x)[0]}

    assert main(expands(export_v1(tmp_path, build), {"x": normal(5, 4)}))["locked"] == []
