"""The device on which each node runs."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import dtx
from dtx.lowering.linking import link
from dtx.output.folder import OutputFolder
from dtx.planning.topology import Topology
from dtx.runtime import expanded
from dtx.runtime.cluster import Task
from dtx.tf import protos
from tests.support import export, normal
from tests.support.harness import CAN_PLAN_FOR_GPUS, Bench, F, assert_close, running
from tests.support.tiles import RECOMPUTE_ALL, forced
from tests.support.v1_exports import meta_graph_of

pytestmark = pytest.mark.skipif(
    not CAN_PLAN_FOR_GPUS, reason="this TensorFlow lists no GPU kernels"
)


def test_gpu_placement_follows_the_kernel_registry(tmp_path):
    def function(words, w):
        rows = tf.gather(w, tf.strings.to_hash_bucket_fast(words, 9))
        return tf.nn.softmax(rows @ tf.transpose(w)), tf.math.bincount(
            tf.argmax(rows, 1, tf.int32), axis=-1, binary_output=True
        )

    model = export(tmp_path / "m", function, {"words": ([None], tf.string)}, {"w": normal(9, 4)})
    spec = {"inputs": {"words": ["data"]}, "variables": {"w": ["model", None]}}
    report = dtx.expand(
        model, tmp_path / "out", mesh="data=2,model=2", spec=spec, device_type="gpu"
    )
    assert report["validation"]["passed"]
    nodes = (
        protos.SavedModel.FromString((tmp_path / "out/saved_model.pb").read_bytes())
        .meta_graphs[0]
        .graph_def.node
    )
    places = {
        op: {node.device for node in nodes if node.op == op}
        for op in ("MatMul", "VarHandleOp", "StringToHashBucketFast", "RestoreV2")
    }
    assert (
        places["MatMul"]
        == places["VarHandleOp"]
        == {f"/device:GPU:{device}" for device in range(4)}
    )
    assert places["StringToHashBucketFast"] == places["RestoreV2"] == {"/device:CPU:0"}
    for node in (node for node in nodes if "GPU" in node.device):
        offered = [
            k
            for k in kernels.get_registered_kernels_for_op(node.op).kernel
            if k.device_type in ("GPU", "DEFAULT")
        ]
        typed = [[c for c in k.constraint if node.attr[c.name].type] for k in offered]
        assert any(
            all(node.attr[c.name].type in c.allowed_values.list.type for c in each)
            for each in typed
        ), node.name
        assert not np.isin(tf.string.as_datatype_enum, [attr.type for attr in node.attr.values()])


def for_gpus(folder, function, x, spec):
    model = export(folder / "m", function, {"x": x}, {"k": normal(3, 3, 3, 4)})
    dtx.expand(model, folder / "out", mesh="m=4", spec=spec, device_type="gpu", validate=False)
    return {node.name: node for node in meta_graph_of(folder / "out").graph_def.node}


def test_a_list_of_strings_stays_on_the_cpu_all_through_its_loop(tmp_path):
    def function(files, k):
        images = tf.map_fn(
            lambda file: tf.image.resize(tf.io.decode_png(file, 3), [8, 8]), files, tf.float32
        )
        return tf.nn.conv2d(images, k, 1, "SAME")

    nodes = for_gpus(
        tmp_path, function, ([None], tf.string), {"variables": {"k": [None, None, None, "m"]}}
    )
    lists = [
        node
        for node in nodes.values()
        if node.attr["element_dtype"].type == tf.string.as_datatype_enum
    ]
    carriers = [
        nodes[node.input[0].partition(":")[0]] for node in lists if node.op == "TensorListGetItem"
    ]
    assert carriers and {node.device for node in (*lists, *carriers)} == {"/device:CPU:0"}
    assert {node.device for node in nodes.values() if node.op == "Conv2D"} == {
        f"/device:GPU:{at}" for at in range(4)
    }


def test_no_gpu_computes_a_size(tmp_path):
    def function(x, k):
        return tf.while_loop(
            lambda i, _: i < 2, lambda i, y: (i + 1, tf.nn.conv2d(y, k, 1, "SAME")[..., :3]), (0, x)
        )[1]

    nodes = for_gpus(
        tmp_path, function, [None, None, None, 3], {"inputs": {"x": [None, "m", "..."]}}
    ).values()
    sizes = [
        node
        for node in nodes
        if tf.int64.as_datatype_enum in (attr.type for attr in node.attr.values())
    ]
    assert len(sizes) > 50 and {node.device for node in sizes} == {"/device:CPU:0"}


def test_a_loop_over_tiles_keeps_its_tensors_on_the_gpu_and_its_sizes_off_it(tmp_path):
    def function(x, k):
        return tf.reduce_max(tf.tanh(tf.nn.conv2d(x, k, 1, "SAME")), -1)

    spec = {"inputs": {"x": ["m", "..."]}, "tiles": {"x": [1, 4, 1, 1]}}
    nodes = for_gpus(tmp_path, function, [None, None, None, 3], spec).values()
    gpus = {f"/device:GPU:{at}" for at in range(4)}
    for op in ("TensorStridedSliceUpdate", "Exit"):
        assert {node.device for node in nodes if node.op == op} == gpus
    assert {node.device for node in nodes if node.op == "FloorDiv"} == {"/device:CPU:0"}


def test_a_tile_computes_no_size_behind_its_guard_against_empty_tiles():
    def function(x):
        return tf.reduce_max(tf.nn.conv2d(tf.tanh(x), normal(3, 3, 3, 4), 1, "SAME"), -1)

    bench = Bench(function, [F(2, 64, 8, 3)], dynamic=(2, 64), topology=Topology(device_type="gpu"))
    with forced(RECOMPUTE_ALL):
        linked = link(bench.run({"x": 1}, tiles={"a0": [1, 4, 1, 1]}).plan, "test")
    on_gpu = [
        inner.op
        for node in linked.nodes
        if not linked.assigner.is_kept_on_cpu(node)
        for inner in node.walk()
    ]
    assert "StatelessCase" in on_gpu and not {"Pack", "Minimum", "Maximum", "Mul"} & set(on_gpu)


def summed_over_tiles(x):
    return tf.reduce_sum(tf.sin(tf.sin(x)), 1)


def adds_a_size_in_a_loop(x):
    def body(i, total):
        return i + 1, total * 2 + tf.shape(x, tf.int64)[0]

    return tf.while_loop(lambda i, _: i < 4, body, (0, tf.argmax(x, 1)))[1]


@pytest.mark.parametrize(
    ("function", "options", "sections"),
    [
        (summed_over_tiles, {"compile": "on"}, {"tiles": {"a0": [1, 4, 1]}}),
        (adds_a_size_in_a_loop, {}, {}),
    ],
)
def test_a_loop_ends_if_the_cpu_only_brings_a_size_into_it(function, options, sections):
    topology = Topology(device_type="gpu", **options)
    bench = Bench(function, [F(2, 48, 3)], dynamic=() if sections else (2,), topology=topology)
    with forced(RECOMPUTE_ALL):
        plan = bench.plan({"x": 1}, **sections)
    assert "DeepCopy" in {node.op for node in link(plan, "test").nodes}
    with running(plan, "optimised") as call:
        assert_close(call(bench.feed, trace=False)[0]["out0"], bench.expected[0])


def test_on_a_cluster_of_gpus_each_worker_restores_its_own_blocks(tmp_path, monkeypatch):
    for_gpus(tmp_path, lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"), [None, 8, 8, 3], None)
    tasks = [Task("worker", index, f"localhost:{2222 + index}") for index in range(2)]
    devices = [
        f"{task.device}/device:{name}" for task in tasks for name in ("CPU:0", "GPU:0", "GPU:1")
    ]
    cluster = SimpleNamespace(tasks=tasks, target="")
    monkeypatch.setattr(expanded, "device_incarnations", lambda _: dict.fromkeys(devices, 1))
    monkeypatch.setattr(expanded.ExpandedSession, "load", lambda *_: None)
    folder = OutputFolder(tmp_path / "out")
    with expanded.open_expanded(folder, recipe := expanded.linked_recipe(folder, False), cluster):
        readers = [node.device for node in recipe.graph.node if node.op == "RestoreV2"]
    assert readers == [f"{tasks[device // 2].device}/device:CPU:0" for device in range(4)]


def test_grappler_leaves_the_guards_of_a_later_stage_on_its_device(tmp_path):
    """The ops of a micro-batch are each in a Case, which gets its weights from another call."""

    layers = 24  # The reads of a stage's weights must be enough to become a call.

    def convolutions(x, *weights):
        for at in range(0, len(weights), 5):
            x = tf.nn.conv2d(x, weights[at], 1, "SAME")
            x = tf.compat.v1.nn.fused_batch_norm(x, *weights[at + 1 : at + 5], is_training=False)[0]
        return x

    shapes = [(3, 3, 8, 8), *[(8,)] * 4] * layers
    weights = {f"w{at}": normal(*shape, seed=at) ** 2 for at, shape in enumerate(shapes)}
    model = export(tmp_path / "m", convolutions, {"x": [None, None, None, 8]}, weights)
    dtx.expand(model, tmp_path / "out", stages=2, micro_batches=4, processes=2, validate=False)

    v1 = tf.compat.v1
    config, metadata = v1.ConfigProto(device_count={"CPU": 2}), v1.RunMetadata()
    with v1.Session(graph=tf.Graph(), config=config) as session:
        loaded = v1.saved_model.load(session, ["serve"], str(tmp_path / "out"))
        signature = loaded.signature_def["serving_default"]
        feed = {signature.inputs["x"].name: normal(4, 5, 5, 8)}
        options = v1.RunOptions(output_partition_graphs=True)
        session.run(signature.outputs["out0"].name, feed, options, metadata)
    ops = [node.op for graph in metadata.partition_graphs for node in graph.node]
    assert 0 < ops.count("_Recv") < 20
