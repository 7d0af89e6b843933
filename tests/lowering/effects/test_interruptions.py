"""A call interrupted among its writes leaves the replicas equal, or makes later calls fail."""

import time

import numpy as np
import pytest
import tensorflow as tf

import dtx
from dtx.lowering.effects.interruptions import MESSAGE
from tests.support.runtime import normal
from tests.support.v1_exports import served

raw = tf.raw_ops
ROWS = tf.TensorSpec([None, 64], name="x")


def expanded(folder, module, step, inputs, spec):
    signatures = {
        "step": tf.function(step, inputs, autograph=False),
        "read": tf.function(lambda: {"w": tf.stack(module.held)}, [], autograph=False),
    }
    tf.saved_model.save(module, str(folder / "model"), signatures)
    dtx.expand(folder / "model", folder / "out", spec=spec, validate=False)
    return folder / "out"


def descend(module, x):
    with tf.GradientTape() as tape:
        for w in module.held:
            x = tf.tanh(x @ w)
        loss = tf.reduce_mean(x**2)
    for w, gradient in zip(module.held, tape.gradient(loss, module.held), strict=True):
        w.assign_sub(0.01 * gradient)
    return loss


def in_a_loop(module, x):
    return tf.while_loop(
        lambda at, _: at < 3, lambda at, _: (at + 1, descend(module, x)), (0, 0.0)
    )[1]


def in_a_branch(module, x):
    return (
        descend(module, x)
        + tf.cond(tf.size(x) > 0, lambda: descend(module, x), lambda: 0.0)
        + descend(module, x)
    )


def in_a_compiled_loop(module, _):
    def body(at):
        for w in module.held:
            w.assign(tf.tanh(w @ w) + 0.01)
        return [at + 1]

    repeat = tf.function(
        lambda: tf.while_loop(lambda at: at < 20, body, [0])[0], autograph=False, jit_compile=True
    )
    return repeat()


def trainer(folder, train):
    module = tf.Module()
    module.held = [tf.Variable(normal(64, 64) / 8, name=f"w{at}") for at in range(4)]
    return expanded(folder, module, lambda x: {"y": train(module, x)}, [ROWS], {"mesh": {"d": 4}})


def replicas_agree(model):
    first, *others = model.call("read_shards", {}).values()
    return all(np.array_equal(first, other) for other in others)


@pytest.mark.slow
@pytest.mark.parametrize("train", [descend, in_a_loop, in_a_branch, in_a_compiled_loop])
def test_no_call_goes_on_with_replicas_that_a_deadline_has_made_diverge(train, tmp_path):
    feed, interrupted = {"x": normal(2048, 64)}, 0
    with served(trainer(tmp_path, train)) as model:
        model.call("step", feed)
        for share in np.random.default_rng(0).uniform(0.2, 1.1, 150):
            begin = time.monotonic()
            model.call("step", feed)
            try:
                model.call(
                    "step", feed, timeout_ms=max(1, int((time.monotonic() - begin) * 1e3 * share))
                )
            except tf.errors.DeadlineExceededError:
                interrupted += 1
            try:
                assert replicas_agree(model)
            except tf.errors.InvalidArgumentError as error:
                assert MESSAGE in error.message
                model.restore()
    assert interrupted


def test_calls_and_saving_fail_while_a_marker_is_set_and_a_restore_clears_it(tmp_path):
    feed = {"x": normal(8, 64)}
    with served(trainer(tmp_path, descend)) as model:
        first = model.call("step", feed)["y"]
        assignments = (
            op for op in model.session.graph.get_operations() if op.type == "AssignVariableOp"
        )
        (mark,) = (op for op in assignments if "writing_on" in str(op.inputs[0].op.node_def))
        model.session.run(mark, model.feeds("step", feed))
        for fails in (
            lambda: model.call("step", feed),
            lambda: model.call("read", {}),
            lambda: model.save(tmp_path),
        ):
            with pytest.raises(tf.errors.InvalidArgumentError, match="an earlier call was cut off"):
                fails()
        model.restore()
        assert model.call("step", feed)["y"] == first


def scatter(module, ids):
    module.held[0].scatter_add(tf.IndexedSlices(tf.ones([tf.size(ids), 3]), ids))


def scatter_cells(module, ids):
    module.held[0].scatter_nd_add(tf.stack([ids, ids * 0], 1), tf.ones([tf.size(ids)]))


def apply_sparsely(module, ids):
    handles = {"var": module.held[0].handle, "accum": module.held[1].handle}
    raw.ResourceSparseApplyAdagrad(**handles, lr=0.1, grad=tf.ones([tf.size(ids), 3]), indices=ids)


def apply_without_a_rule(module, ids):
    handles, rates = (
        {"var": module.held[0].handle, "accum": module.held[1].handle},
        {"lr": 0.1, "l1": 0.0, "l2": 0.0},
    )
    raw.ResourceSparseApplyProximalAdagrad(
        **handles, **rates, grad=tf.ones([tf.size(ids), 3]), indices=ids
    )


def look_up(module, ids):
    module.held[0].assign_add(tf.reduce_sum(tf.gather(module.held[1], ids)) * tf.ones([4, 3]))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["replicated", ["d", None], [None, "d"]])
@pytest.mark.parametrize(
    "update", [scatter, scatter_cells, apply_sparsely, apply_without_a_rule, look_up]
)
def test_a_bad_index_fails_only_its_own_call(update, layout, tmp_path):
    module = tf.Module()
    module.held = [tf.Variable(tf.ones([4, 3]), name=f"w{at}") for at in range(2)]

    def step(ids):
        module.held[1].assign_add(tf.ones([4, 3]))
        update(module, ids)
        module.held[1].assign_add(tf.ones([4, 3]))
        return {"y": tf.size(ids)}

    spec = {"mesh": {"d": 3}, "variables": {"*": layout}}
    out = expanded(tmp_path, module, step, [tf.TensorSpec([None], tf.int32, name="ids")], spec)
    with served(out) as model:
        for _ in range(30):
            with pytest.raises(tf.errors.InvalidArgumentError) as raised:
                model.call("step", {"ids": [0, 1, 9]})
            assert MESSAGE not in raised.value.message
        assert model.call("step", {"ids": [0, 1, 2]})["y"] == 3
        assert layout != "replicated" or replicas_agree(model)


def variable():
    return tf.Variable(tf.zeros(4))


def table():
    return tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)


def dense_table():
    return tf.lookup.experimental.DenseHashTable(
        tf.int64, tf.float32, 0.0, empty_key=-1, deleted_key=-2
    )


def insert_in_a_branch(held, keys, values):
    tf.cond(tf.size(keys) > 0, lambda: (held.insert(keys, values), 0)[1], lambda: 0)


THREE_VALUES = {"values": [1.0, 2.0, 3.0]}
MALFORMED = {
    "insert": (table, lambda held, keys, values: held.insert(keys, values), THREE_VALUES),
    "insert in a branch": (table, insert_in_a_branch, THREE_VALUES),
    "empty key": (
        dense_table,
        lambda held, keys, values: held.insert(keys, values),
        {"keys": [1, -1]},
    ),
    "cells": (
        variable,
        lambda held, keys, values: held.scatter_nd_add(keys[:, None], values),
        THREE_VALUES,
    ),
    "rows": (
        variable,
        lambda held, keys, values: held.scatter_add(tf.IndexedSlices([values], [keys])),
        THREE_VALUES,
    ),
    "slice": (variable, lambda held, _, values: held[:2].assign(values), THREE_VALUES),
}


@pytest.mark.parametrize("kind", MALFORMED)
def test_a_malformed_write_fails_only_its_own_call(kind, tmp_path):
    make, write, changes = MALFORMED[kind]
    module, good = tf.Module(), {"keys": [1, 2], "values": [1.0, 2.0]}
    module.state = make()

    @tf.function(
        input_signature=[tf.TensorSpec([None], tf.int64), tf.TensorSpec([None])], autograph=False
    )
    def step(keys, values):
        write(module.state, keys, values)
        return {"y": tf.reduce_sum(values)}

    tf.saved_model.save(module, str(tmp_path / "model"), {"step": step})
    dtx.expand(tmp_path / "model", tmp_path / "out", mesh="d=2", validate=False)
    with served(tmp_path / "out") as model:
        for _ in range(5):
            with pytest.raises(tf.errors.InvalidArgumentError):
                model.call("step", good | changes)
            assert model.call("step", good)["y"] == 3
