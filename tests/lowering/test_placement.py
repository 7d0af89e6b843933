"""The device on which each node runs."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import dtx
from dtx.tf import protos
from tests.support import export, normal


@pytest.mark.skipif(not tf.test.is_built_with_gpu_support(), reason="this TensorFlow lists no GPU kernels")
def test_gpu_placement_follows_the_kernel_registry(tmp_path):
    def function(words, w):
        rows = tf.gather(w, tf.strings.to_hash_bucket_fast(words, 9))
        return tf.nn.softmax(rows @ tf.transpose(w)), tf.math.bincount(
            tf.argmax(rows, 1, tf.int32), axis=-1, binary_output=True
        )

    model = export(tmp_path / "m", function, {"words": ([None], tf.string)}, {"w": normal(9, 4)})
    spec = {"inputs": {"words": ["data"]}, "variables": {"w": ["model", None]}}
    report = dtx.expand(model, tmp_path / "out", mesh="data=2,model=2", spec=spec, device_type="gpu")
    assert report["validation"]["passed"]
    nodes = protos.SavedModel.FromString((tmp_path / "out/saved_model.pb").read_bytes()).meta_graphs[0].graph_def.node
    places = {
        op: {node.device for node in nodes if node.op == op}
        for op in ("MatMul", "VarHandleOp", "StringToHashBucketFast", "RestoreV2")
    }
    assert places["MatMul"] == places["VarHandleOp"] == {f"/device:GPU:{device}" for device in range(4)}
    assert places["StringToHashBucketFast"] == places["RestoreV2"] == {"/device:CPU:0"}
    for node in (node for node in nodes if "GPU" in node.device):
        offered = [
            k for k in kernels.get_registered_kernels_for_op(node.op).kernel if k.device_type in ("GPU", "DEFAULT")
        ]
        typed = [[c for c in k.constraint if node.attr[c.name].type] for k in offered]
        assert any(all(node.attr[c.name].type in c.allowed_values.list.type for c in each) for each in typed), node.name
        assert not np.isin(tf.string.as_datatype_enum, [attr.type for attr in node.attr.values()])
