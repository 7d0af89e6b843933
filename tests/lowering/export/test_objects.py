"""`tf.train.Checkpoint` saves and restores a loaded model that calls change."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from dtx.output.gathering import gather
from tests.runtime.test_tables import TABLES, count, export_counter
from tests.support.runtime import expand, export_trainer, normal, run
from tests.support.v1_exports import SERVE, export_v1, v1

X = tf.constant(normal(4, 5))


def load(folder):
    return tf.saved_model.load(str(folder))


def losses(loaded, steps):
    return [float(loaded.signatures[SERVE](x=X)["loss"]) for _ in range(steps)]


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")
    model = export_trainer(folder / "model")
    for name, layout in (("out", ["m", None]), ("other", [None, "m"])):
        expand(model, folder / name, {"variables": {"w": layout}}, mesh="d=2,m=2")
    return folder


def test_training_goes_on_from_a_checkpoint_and_gather_reads_it(trainer, tmp_path):
    original, first, second = load(trainer / "model"), load(trainer / "out"), load(trainer / "out")
    seen = losses(first, 2)
    path = tf.train.CheckpointManager(tf.train.Checkpoint(model=first), tmp_path, 1).save()
    tf.train.Checkpoint(model=second).restore(path).assert_consumed()
    assert seen + losses(second, 2) == pytest.approx(losses(original, 4), rel=1e-5)
    assert losses(load(trainer / "out"), 1) == seen[:1]

    gather(trainer / "out", tmp_path / "weights", state=tmp_path / path)
    tf.train.Checkpoint(original).read(str(tmp_path / "weights")).assert_existing_objects_matched()
    assert original.count.numpy() == 2 and losses(original, 1) == pytest.approx(
        losses(first, 1), rel=1e-5
    )


def test_a_checkpoint_of_other_layouts_is_refused(trainer, tmp_path):
    path = tf.train.Checkpoint(load(trainer / "out")).write(str(tmp_path / "state"))
    with pytest.raises(tf.errors.NotFoundError, match="written_for_this_mesh_and_these_layouts"):
        tf.train.Checkpoint(load(trainer / "other")).read(path)


def test_reading_a_folders_own_checkpoint_fails_and_says_how_to_load_it(trainer):
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"Load that folder with tf\.saved_model\.load"
    ):
        tf.train.Checkpoint(load(trainer / "out")).read(str(trainer / "out/variables/variables"))


def test_a_checkpoint_keeps_a_table_that_the_init_op_also_fills(tmp_path):
    def build():
        table, keys = TABLES["scalars"](), v1.placeholder(tf.int64, [None])
        v1.add_to_collection("legacy_init_op", table.insert(tf.constant([1], tf.int64), [5.0]))
        return {"k": keys}, {"n": count(table, keys)}

    out, keys = (
        expand(export_v1(tmp_path, build), tmp_path / "out", mesh="d=2"),
        tf.constant([1, 2], tf.int64),
    )
    first, second = load(out), load(out)
    first.signatures[SERVE](k=keys)
    tf.train.Checkpoint(second).read(
        tf.train.Checkpoint(first).write(str(tmp_path / "state"))
    ).assert_consumed()
    assert second.signatures[SERVE](k=keys)["n"].numpy().tolist() == [7, 2]


def test_a_saved_state_loads_with_its_weights(trainer, tmp_path):
    np.savez(tmp_path / "x.npz", x=X)
    run(trainer / "out", [tmp_path / "x.npz"], steps=2, save_state=tmp_path / "state")
    assert losses(load(tmp_path / "state"), 1) == pytest.approx(
        losses(load(trainer / "model"), 3)[2:], rel=1e-5
    )


@pytest.mark.slow
def test_each_block_stays_on_its_device(trainer, tmp_path):
    script = """
import sys, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
tf.config.set_soft_device_placement(False)
tf.debugging.set_log_device_placement(True)
first, second = (tf.saved_model.load(sys.argv[1]) for _ in range(2))
def step(loaded):
    blocks = loaded.signatures["serving_default_shards"](tf.ones([4, 5]))
    return {float(block) for block in blocks.values()}
step(first)
tf.train.Checkpoint(second).read(tf.train.Checkpoint(first).write(sys.argv[2]))
assert len(step(first) | step(second)) == 1
"""
    command, logging = (
        [sys.executable, "-c", script, trainer / "out", tmp_path / "state"],
        {"TF_CPP_MIN_LOG_LEVEL": "0"},
    )
    done = subprocess.run(command, capture_output=True, env=os.environ | logging)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    placed = re.findall(
        r"device_(\d)/\S*: \((?:MatMul|\w*Variable\w*)\): \S*CPU:(\d)", done.stderr.decode()
    )
    assert set(placed) == {(device, device) for device in "0123"}


def test_a_checkpoint_has_the_tables(tmp_path):
    out = expand(export_counter(tmp_path, "scalars"), tmp_path / "out", mesh="d=2")
    first, second, keys = load(out), load(out), tf.range(5, dtype=tf.int64)
    first.signatures[SERVE](keys)
    tf.train.Checkpoint(second).read(tf.train.Checkpoint(first).write(str(tmp_path / "state")))
    assert second.signatures[SERVE](keys)["n"].numpy().tolist() == [2] * 5


def test_signatures_are_called_as_the_originals_are(tmp_path):
    """Covers sparse and ragged entries, non-identifier keys, an asset, a loop and a branch."""
    (tmp_path / "words.txt").write_text("one\ntwo\n")

    def build():
        words = tf.lookup.TextFileInitializer(
            str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1
        )
        table, calls = tf.lookup.StaticHashTable(words, -1), v1.Variable(0.0, use_resource=True)
        word, bag = v1.placeholder(tf.string, [None]), v1.sparse_placeholder(tf.float32, [None, 3])
        start = tf.cast(table.lookup(word), tf.float32) + calls.assign_add(1.0)
        scaled = tf.while_loop(lambda y: tf.reduce_sum(y) < 50, lambda y: [y * 2], [start])[0]
        scaled = tf.cond(scaled[0] > 0, lambda: scaled, lambda: -scaled)
        v1.add_to_collection("legacy_init_op", v1.tables_initializer())
        rows = tf.RaggedTensor.from_row_lengths(scaled, tf.ones_like(scaled, tf.int64))
        first, second = v1.placeholder(tf.float32, []), v1.placeholder(tf.float32, [])
        inputs = {"a/word:0": word, "bag": bag, "x.1": first, "x0": second}
        scaled += first - second
        return inputs, {"y:0": scaled, "bag": bag.with_values(bag.values + 1), "rows": rows}

    model = export_v1(tmp_path, build)
    original, expanded = load(model), load(expand(model, tmp_path / "out", mesh="d=2"))
    feed = {
        "a/word:0": ["two", "one", "?"],
        "bag_indices": np.array([[0, 1]]),
        "bag_values": [2.0],
        "x.1": 5.0,
        "x0": 2.0,
    }
    feed = {
        key: tf.constant(value)
        for key, value in (feed | {"bag_dense_shape": np.array([1, 3])}).items()
    }
    for call in (
        expanded.signatures[SERVE],
        tf.function(lambda **_: expanded.signatures[SERVE](**feed)),
    ):
        want, got = original.signatures[SERVE](**feed), call(**feed)
        tf.nest.assert_same_structure(got, want, expand_composites=True)
        for components in zip(
            *(tf.nest.flatten(each, expand_composites=True) for each in (got, want)), strict=True
        ):
            np.testing.assert_array_equal(*components, strict=True)
