"""A saved state keeps what calls put into lookup tables."""

import json

import numpy as np
import pytest
import tensorflow as tf

from dtx.errors import InputError
from dtx.output.gathering import gather
from tests.support.runtime import expand, report_of, run
from tests.support.v1_exports import SERVE, export_v1, v1

lookup = tf.lookup.experimental
TABLES = {
    "scalars": lambda **more: lookup.MutableHashTable(tf.int64, tf.float32, 0.0, **more),
    "vectors": lambda **more: lookup.MutableHashTable(tf.string, tf.float32, [0.0, 0.0], **more),
    "dense": lambda **more: lookup.DenseHashTable(
        tf.int64, tf.float32, 0.0, -1, -2, initial_num_buckets=4, **more
    ),
}


def count(table, keys):
    with tf.control_dependencies([table.insert(keys, table.lookup(keys) + 1)]):
        return table.lookup(keys)


def export_counter(folder, kind):
    module = tf.Module()
    module.table, module.w = TABLES[kind](), tf.Variable(1.0)
    spec = tf.TensorSpec([None], module.table.key_dtype, "k")
    module.serve = tf.function(
        lambda k: {"n": count(module.table, k) * module.w}, [spec], autograph=False
    )
    tf.saved_model.save(module, str(folder / "model"), signatures=module.serve)
    return folder / "model"


def keys_file(folder, kind):
    np.savez(folder / "k.npz", k=np.arange(7).astype(bytes if kind == "vectors" else np.int64))
    return [folder / "k.npz"]


def assert_counts_on(folder, kind):
    keys = keys_file(folder, kind)
    assert "updated tables" in run(folder / "out", keys).warnings[0]
    assert not run(folder / "out", keys, steps=2, save_state=folder / "state").warnings
    run(folder / "state", keys, save_state=folder / "state", force=True)
    assert np.unique(run(folder / "state", keys).outputs["n"]).tolist() == [4]
    assert report_of(folder / "state")["trained"]


SPECS = {
    "copied": {},
    "placed": {"place": {"*": {"d": 1}}},
    "shared": {"assume": {"table": 10**6}},
    "split": {"inputs": {"k": ["d"]}, "variables": {"table": ["d"]}},
}


@pytest.mark.parametrize(
    ("kind", "held"),
    [(kind, held) for kind in TABLES for held in SPECS if (kind, held) != ("dense", "split")],
)
def test_a_table_is_saved_and_gathered(kind, held, tmp_path):
    spec = SPECS[held]
    model = export_counter(tmp_path, kind)
    expand(model, tmp_path / "out", spec, mesh="d=2")
    assert_counts_on(tmp_path, kind)
    gather(tmp_path / "state", tmp_path / "weights")
    original = tf.saved_model.load(str(model))
    tf.train.Checkpoint(original).read(str(tmp_path / "weights")).assert_existing_objects_matched()
    assert np.unique(original.serve(np.load(tmp_path / "k.npz")["k"].tolist())["n"]).tolist() == [4]


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_outside_the_originals_checkpoint_is_saved_too(kind, tmp_path):
    def build():
        table = TABLES[kind](checkpoint=False)
        keys = v1.placeholder(table.key_dtype, [None])
        return {"k": keys}, {"n": count(table, keys)}

    expand(export_v1(tmp_path, build), tmp_path / "out", mesh="d=2")
    assert_counts_on(tmp_path, kind)


def test_a_table_that_each_load_would_overwrite_is_refused_before_the_first_call(tmp_path):
    def build():
        table, keys = TABLES["scalars"](), v1.placeholder(tf.int64, [None])
        v1.add_to_collection("legacy_init_op", table.insert(tf.constant([1], tf.int64), [5.0]))
        return {"k": keys}, {"n": count(table, keys)}

    out = expand(export_v1(tmp_path, build), tmp_path / "out", mesh="d=2")
    with pytest.raises(InputError, match="fills anew"):
        run(out, keys_file(tmp_path, "scalars"), save_state=tmp_path / "state")


def test_a_variable_that_each_load_would_overwrite_is_named(tmp_path):
    def build():
        x, total = (
            v1.placeholder(tf.float32, [None]),
            v1.Variable(0.0, name="total", use_resource=True),
        )
        v1.add_to_collection("legacy_init_op", tf.group(total.initializer))
        return {"x": x}, {"y": total.assign_add(tf.reduce_sum(x)) + 0}

    np.savez(tmp_path / "x.npz", x=np.ones(2, "f"))
    out = expand(export_v1(tmp_path, build), tmp_path / "out", mesh="d=2")
    (warning,) = run(out, [tmp_path / "x.npz"], save_state=tmp_path / "state").warnings
    assert "the model sets total whenever it is loaded" in warning


def test_a_report_that_does_not_list_the_tables_is_refused(tmp_path):
    report = report_of(
        out := expand(export_counter(tmp_path, "scalars"), tmp_path / "out", mesh="d=2")
    )
    del report["tables"], report["signatures"][SERVE]["updated_tables"]
    (out / "report.json").write_text(json.dumps(report))
    with pytest.raises(InputError, match="Expand the model again"):
        run(out, keys_file(tmp_path, "scalars"), save_state=tmp_path / "state")
