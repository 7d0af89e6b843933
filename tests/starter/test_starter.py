"""dtx init."""

import json

import jsonschema
import keras
import pytest
import tensorflow as tf
import yaml

import dtx as package
from tests.support import dtx, export, normal
from tests.support.reports import spec_file, transformer


@pytest.mark.parametrize("mesh", ["data=4", "model=2", "x=2,y=3"])
def test_the_starter_is_valid_with_every_entry_uncommented(tmp_path, capsys, mesh):
    schema = json.loads(dtx(capsys, "schema", "spec")[1])
    starter = dtx(capsys, "init", transformer(), "--mesh", mesh, "--shape", "tokens=?,16")[1]
    for text in (starter, starter.replace("\n  # ", "\n  ")):
        jsonschema.validate(yaml.safe_load(text), schema)
        assert (
            dtx(capsys, "inspect", "layouts", transformer(), "--spec", spec_file(tmp_path, text))[0]
            == 0
        )
    assert yaml.safe_load(starter)["shapes"] == {"tokens": [None, 16]}
    assert bool(yaml.safe_load(starter)["variables"]) == (mesh != "data=4")


def variables(capsys, model, mesh="model=4"):
    return yaml.safe_load(dtx(capsys, "init", model, "--mesh", mesh)[1])["variables"]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [[None, 32], None])
def test_two_layers_are_paired_across_their_moments(axis, shape, tmp_path, capsys):
    def function(x, second, first):
        mean, variance = tf.nn.moments(
            hidden := tf.raw_ops.MatMul(a=x, b=first), [axis], keepdims=True
        )
        return tf.nn.relu((hidden - mean) * tf.math.rsqrt(variance + 1e-3)) @ second

    model = export(
        tmp_path / "m", function, {"x": shape}, {"a": normal(128, 8), "b": normal(32, 128)}
    )
    assert variables(capsys, model) == {"a": ["model", None], "b": [None, "model"]}


def test_a_retrieval_table_is_split_by_its_entries(tmp_path, capsys):
    def function(query, items):
        return tf.math.top_k(tf.matmul(query, items, transpose_b=True), 5)

    model = export(tmp_path / "m", function, {"query": [None, 128]}, {"items": normal(4000, 128)})
    assert variables(capsys, model) == {"items": ["model", None]}


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((2**21, 2), ["data", None]), ((2, 2**21), [None, "data"]), ((4000, 64), None)],
    ids=["rows", "columns", "replicated"],
)
def test_a_table_beside_a_split_batch(shape, layout, tmp_path, capsys):
    inputs, weights = {"ids": ([None], tf.int32)}, {"table": normal(*shape)}
    model = export(
        tmp_path / "m", lambda ids, table: tf.reduce_max(tf.gather(table, ids), 1), inputs, weights
    )
    assert variables(capsys, model, "data=4") == (layout and {"table": layout})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared_heads", "keys"), [(4, [None, "model", None]), (1, [None, None, "model"])]
)
def test_grouped_query_attention_takes_one_line_for_all_its_layers(
    shared_heads, keys, tmp_path, capsys
):
    keras.backend.clear_session()
    x = hidden = keras.Input((None, 64))
    for _ in range(6):
        hidden = hidden + keras.layers.GroupQueryAttention(8, 8, shared_heads)(hidden, hidden)
        hidden = hidden + keras.layers.Dense(64)(keras.layers.Dense(256, "relu")(hidden))
    keras.Model(x, hidden).export(tmp_path / "m", verbose=False)
    found = variables(capsys, tmp_path / "m")
    assert (found["*/query/kernel"], found.get("*/key/kernel")) == (
        [None, "model", None],
        keys,
    ) and len(found) <= 10
    plan = package.analyze(tmp_path / "m", mesh="model=4", spec={"variables": found})["signatures"][
        "serving_default"
    ]
    kinds = [each["kind"] for each in plan["collectives"]]
    # With one key head, each device gathers that head, and its value head.
    assert sorted(kinds) == ["AllGather"] * (12 if shared_heads == 1 else 0) + ["AllReduce"] * 12
