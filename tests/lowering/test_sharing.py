"""Devices that run equal code call one function."""

import numpy as np
import pytest
import tensorflow as tf

import dtx
from dtx.lowering.calls import LEAST_NODES
from dtx.lowering.linking import link
from dtx.tf import protos
from dtx.tf.graphs import all_nodes, restored_keys
from tests.harness import Bench, F, assert_traffic_is_reported
from tests.support import call, export, normal


def deep(x):
    """Each device adds other positions, and only device 0 pools an empty batch."""
    for _ in range(LEAST_NODES):
        x = tf.tanh(x) + tf.cast(tf.range(tf.shape(x)[0]), tf.float32)[:, None, None, None] / 9
    x = tf.nn.max_pool2d(x, 2, 1, "SAME")
    for _ in range(LEAST_NODES):
        x = tf.sin(x)
    return x


@pytest.mark.parametrize("dynamic", [(), (7,)])
def test_uneven_blocks_and_offsets_do_not_keep_devices_from_sharing(dynamic):
    outcome = Bench(deep, [F(7, 3, 3, 2)], dynamic=dynamic).run({"x": 4})
    assert_traffic_is_reported(outcome)
    nodes = link(outcome.plan, "test").nodes
    bodies = {body for node in nodes for body in node.bodies}
    written = [node.op for node in (*nodes, *(node for body in bodies for node in body.nodes))]
    # Only device 0 knows its first position before the call.
    assert (written.count("Tanh"), written.count("Sin")) == (LEAST_NODES * (2 if dynamic else 1), LEAST_NODES)


def test_a_branch_in_a_call_takes_the_result_of_another_on_its_own_device():
    def convolved(x):
        for _ in range(LEAST_NODES):
            x = tf.sin(x)
        x = tf.nn.conv2d(x, tf.fill([2, 2, 2, 2], tf.reduce_mean(x)), 1, "SAME")
        for _ in range(LEAST_NODES):
            x = tf.cos(x)
        return x

    outcome = Bench(convolved, [F(7, 3, 3, 2)], dynamic=(7,)).run({"x": 4})
    calls = [node for node in link(outcome.plan, "test").nodes if node.op == "PartitionedCall"]
    assert any(node.op == "StatelessCase" for each in calls for node in each.walk())


def test_a_function_in_a_loop_that_spans_devices_runs_in_every_turn():
    def looped(x):
        def turn(at, x):
            for _ in range(LEAST_NODES):
                x = tf.sin(x) + 1
            return at + 1, x - tf.reduce_mean(x)

        return tf.while_loop(lambda at, _: at < 3, turn, (0, x))[1]

    outcome = Bench(looped, [F(6, 2)]).run({"x": 3})
    assert any(node.bodies and node.scope.parent for node in link(outcome.plan, "test").nodes)


def test_many_weights_are_reached_and_restored_through_calls(tmp_path):
    weights = {f"w{at}": normal(4, seed=at) for at in range(LEAST_NODES)}

    def step(x, *held):
        return [sum(x * w.assign_add(tf.ones(4)) for w in held)]

    model, out = export(tmp_path / "m", step, {"x": [None, 4]}, weights), tmp_path / "out"
    assert dtx.expand(model, out, mesh="x=2", spec={"variables": {"w1*": ["x"]}})["validation"]["passed"]
    np.testing.assert_allclose(call(out, x=normal(3, 4))["out0"], call(model, x=normal(3, 4))["out0"], rtol=1e-4)
    graph = protos.SavedModel.FromString((out / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    assert not any(node.op == "AssignVariableOp" for node in graph.node)
    keys = restored_keys(graph)
    assert len(keys) == 2 * LEAST_NODES and keys["device_1/weights/w1"] == b"w1/block_1"
    own = protos.GraphDef.FromString((out / "devices/1.pb").read_bytes())
    assert all(b"/device_1/" in node.attr["shared_name"].s for node in all_nodes(own) if node.op == "VarHandleOp")


def test_a_divergence_is_found_inside_a_function(tmp_path):
    def chain(x):
        for at in range(LEAST_NODES):
            x = tf.cos(x, "odd_one") if at == 20 else tf.sin(x)
        return x

    model, out = export(tmp_path / "m", chain, {"x": [4, 3]}), tmp_path / "out"
    dtx.expand(model, out, mesh="x=2", validate=False)
    saved = protos.SavedModel.FromString((out / "saved_model.pb").read_bytes())
    (function,) = saved.meta_graphs[0].graph_def.library.function
    next(node for node in function.node_def if node.op == "Cos").op = "Tanh"
    (out / "saved_model.pb").write_bytes(saved.SerializeToString())
    with pytest.raises(dtx.ValidationError, match=r"first diverges at odd_one \(Cos\)"):
        dtx.validate(out)
