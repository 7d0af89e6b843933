"""dtx gather."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

from dtx.errors import InputError
from dtx.output.gathering import gather
from dtx.tf.checkpoint import reader
from tests.support.runtime import MLP_SPEC, expand, export, export_mlp, normal

v1 = tf.compat.v1


def tensors_in(prefix):
    stock = tf.train.load_checkpoint(str(prefix))
    return {
        key: np.asarray(stock.get_tensor(key)).tolist() for key in stock.get_variable_to_shape_map()
    }


@pytest.mark.parametrize(
    "layout",
    [[["a", "b"], None], [{"axes": "b", "groups": 2}, "a"], ["a", {"axes": "b", "groups": 3}]],
    ids=str,
)
def test_gather_gives_back_the_original_checkpoint(layout, tmp_path, monkeypatch):
    model = export(
        tmp_path / "m",
        lambda m, x: {"y": x @ m.w},
        {"x": ([2, 10], "float32")},
        w=normal(10, 6),
        other=1,
    )
    expand(model, tmp_path / "out", {"mesh": {"a": 2, "b": 3}, "variables": {"w": layout}})
    monkeypatch.setattr(reader, "CHUNK_BYTES", 80)
    gather(tmp_path / "out", tmp_path / "weights")
    assert tensors_in(tmp_path / "weights") == tensors_in(model / "variables/variables")


def test_gather_joins_partitioned_variables(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 3])
        parts = list(v1.get_variable("w", [9, 4], partitioner=v1.fixed_size_partitioner(3)))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(
            session, str(tmp_path / "m"), {"x": x}, {"y": x @ parts[0] + x @ parts[2]}
        )
    expand(tmp_path / "m", tmp_path / "out", {"mesh": {"a": 2}, "variables": {"w/*": ["a", None]}})
    gather(tmp_path / "out", tmp_path / "weights")
    assert tensors_in(tmp_path / "weights") == tensors_in(tmp_path / "m/variables/variables")


def test_gather_replaces_nothing_unasked(tmp_path_factory, tmp_path):
    mlp = tmp_path_factory.mktemp("mlp")
    expand(export_mlp(mlp / "model"), mlp / "out", MLP_SPEC)
    gather(mlp / "out", tmp_path / "weights")
    with pytest.raises(InputError, match="--force"):
        gather(mlp / "out", tmp_path / "weights")
    for folder in ("model", "out"):
        with pytest.raises(InputError, match="only reads"):
            gather(mlp / "out", mlp / folder / "variables/variables", force=True)
    gather(mlp / "out", tmp_path / "weights", force=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "weights.data-00000-of-00001",
        "weights.index",
    ]


def test_gather_without_the_original(tmp_path):
    expand(export_mlp(tmp_path / "model"), tmp_path / "out", MLP_SPEC)
    shutil.rmtree(tmp_path / "model")
    assert "no object graph" in gather(tmp_path / "out", tmp_path / "weights").warnings[0]
    assert (
        tensors_in(tmp_path / "weights")["up/.ATTRIBUTES/VARIABLE_VALUE"]
        == (normal(5, 7) / 2).tolist()
    )
