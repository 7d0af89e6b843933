"""BatchFunction is declared stateless, and runs a function that may read, write and draw."""

import numpy as np
import tensorflow as tf

from dtx.tf.graphs import Dependencies
from tests.support import call, export, normal
from tests.support.runtime import expand
from tests.support.v1_exports import meta_graph_of

SPLIT = {"variables": {"*": [None, "m"]}}


def batched(function):
    return tf.nondifferentiable_batch_function(1, 8, 100)(function)


def expanded(folder, function, **variables):
    model = export(folder / "model", function, {"x": [None, 4]}, variables)
    return expand(model, folder / "out", SPLIT, mesh="m=2")


def test_it_waits_for_the_copies_of_split_weights_and_keeps_them_separate(tmp_path):
    x, first, second = (normal(4, 4, seed=seed) for seed in range(3))
    out = expanded(
        tmp_path, lambda x, a, b: batched(lambda rows: rows @ a - rows @ b)(x), a=first, b=second
    )
    np.testing.assert_allclose(call(out, x=x)["out0"], x @ first - x @ second, atol=1e-5)
    graph = Dependencies(meta_graph_of(out).graph_def, out)
    calls = [name for name, node in graph.nodes.items() if node.op == "BatchFunction"]
    awaited = [
        [graph.nodes[each].op for each in graph.needed_nodes([name])].count("AssignVariableOp")
        for name in calls
    ]
    assert awaited == [2, 2]


def test_what_it_writes_is_kept(tmp_path):
    def function(x, total):
        return batched(lambda rows: rows @ total.assign_add(tf.ones([4, 4])))(x)

    loaded = tf.saved_model.load(str(expanded(tmp_path, function, total=np.zeros((4, 4), "f"))))
    seen = [loaded.signatures["serving_default"](x=tf.ones([1, 4]))["out0"][0, 0] for _ in range(3)]
    assert list(map(float, seen)) == [4, 8, 12]


def test_replicas_agree_on_what_it_draws(tmp_path):
    def function(x, w):
        noisy = batched(lambda rows: rows @ w.assign_add(tf.random.normal([4, 4])))(x)
        with tf.control_dependencies([noisy]):
            return noisy, w.read_value()

    model = export(tmp_path / "model", function, {"x": [None, 4]}, {"w": normal(4, 4)})
    out = expand(model, tmp_path / "out", {"variables": {"w": "replicated"}}, mesh="m=2")
    blocks = call(out, "serving_default_shards", x=np.eye(4, dtype="f"))
    for key in ("out0_1", "out1_0", "out1_1"):
        np.testing.assert_array_equal(blocks[key], blocks["out0_0"])
