"""The original gives the same results when it is laid over several devices, and weights stay put.

Logical CPUs stand for the workers here. test_on_workers.py uses real ones.
"""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from dtx.output.folder import OutputFolder
from dtx.progress import SILENT
from dtx.runtime.expanded import linked_recipe
from dtx.runtime.recipe import Recipe
from dtx.runtime.session import Session, session_config
from dtx.runtime.tf_errors import Rejected
from dtx.tf.conventions import split_edge, variable_bytes
from dtx.validation.original import open_original
from dtx.validation.spreading import flattening, large_tables, load_spread
from tests.support import spreadable
from tests.support.runtime import expand, export, normal
from tests.support.v1_exports import export_v1, meta_graph_of, v1

S = "serving_default"
CPUS = [f"/job:localhost/replica:0/task:0/device:CPU:{index}" for index in range(3)]
INPUTS = {
    "x": normal(5, 8),
    "words": np.array([b"c", b"z", b"a"], object),
    "ids": np.array([[0, 99, 50], [9, 10, 11]], np.int32),
}


@pytest.fixture(autouse=True)
def parts_of_ten_rows(monkeypatch):
    monkeypatch.setattr(large_tables, "PART_BYTES", 10 * 8 * 4)


@pytest.fixture
def both(tmp_path, request):
    """Gives the sessions of a model on one device and on three, and inputs for it."""

    def open_both(build):
        model = build(tmp_path)
        folder = OutputFolder(expand(model, tmp_path / "out", mesh="d=1"))
        context = open_original(model, folder, allow_unsafe_ops=False)
        whole, spread = context.__enter__(), Session(session_config(len(CPUS)))
        request.addfinalizer(lambda: context.__exit__(None, None, None) or spread.__exit__())
        load_spread(spread, whole.recipe, CPUS, (), SILENT)
        return whole, spread, {key: INPUTS[key] for key in folder.signatures[S].inputs}

    return open_both


def bytes_by_device(session):
    held = Counter()
    for node in session.recipe.graph.node:
        held[node.device] += variable_bytes(node)
    return [held[cpu] for cpu in CPUS]


@pytest.mark.parametrize("build", spreadable.MODELS)
def test_results_are_the_same_and_each_device_holds_a_third(build, both):
    whole, spread, inputs = both(build)
    for _ in range(3):
        (expected,), (actual,) = whole.call([S], inputs), spread.call([S], inputs)
        for key, value in expected.items():
            np.testing.assert_allclose(actual[key], value, rtol=1e-5, atol=1e-6)
    held = bytes_by_device(spread)
    assert max(held) <= 0.4 * sum(held)


@pytest.mark.parametrize("build", spreadable.MODELS)
def test_no_kernel_moves_to_another_device(build, both):
    _, spread, inputs = both(build)
    endpoints = spread.recipe.signatures[S]
    options = tf.compat.v1.RunOptions(output_partition_graphs=True)
    ran = tf.compat.v1.RunMetadata()
    feeds = {endpoints.inputs[key]: value for key, value in inputs.items()}
    spread.steps._session.run(endpoints.outputs, feeds, options, ran)
    sources = []
    for graph in ran.partition_graphs:
        nodes = {node.name: node for node in graph.node}
        for sent in (node for node in graph.node if node.op == "_Send"):
            while sent.op in ("_Send", "Identity", "Enter", "Switch") and sent.input:
                sent = nodes[split_edge(sent.input[0])[0]]
            sources.append(sent.op)
    assert sources and not {"ReadVariableOp", "VariableV2", "VarHandleOp"} & set(sources)


def test_a_graph_that_dtx_wrote_for_one_device_is_spread_too(tmp_path):
    """The search for a divergence runs one. Its functions make their own handles."""
    weights = {f"w{layer}": normal(8, 8 + layer)[:, :8] / 8 for layer in range(48)}

    def serve(m, x):
        return {"y": spreadable.through(x, [getattr(m, name) for name in weights])}

    model = export(tmp_path / "model", serve, spreadable.ROWS, **weights)
    recipe = linked_recipe(OutputFolder(expand(model, tmp_path / "out", mesh="d=1")), False)
    assert any(
        node.op == "VarHandleOp" for f in recipe.graph.library.function for node in f.node_def
    )
    with Session(session_config(len(CPUS))) as spread:
        load_spread(spread, recipe, CPUS, (), SILENT)
        actual = spread.call([S], {"x": INPUTS["x"]})[0]["y"]
    np.testing.assert_allclose(
        actual, spreadable.through(INPUTS["x"], weights.values()), 1e-3, 1e-4
    )
    assert len(set(bytes_by_device(spread))) == 1


def added_by_a_call(compute, folder, is_functional):
    """The value of a variable after one call, on one device and on three. It starts at 0."""
    held = {}

    def main():
        x, held["w"] = v1.placeholder(tf.float32, []), v1.Variable(0.0, use_resource=True)
        return {"x": x}, {"y": tf.identity(compute(x, held["w"]))}

    model = export_v1(folder, main, is_functional, read=lambda: ({}, {"w": held["w"] + 0}))
    recipe = Recipe.of_saved_model(meta_graph_of(model), model, [S, "read"])
    with Session(session_config()) as whole, Session(session_config(len(CPUS))) as spread:
        whole.load(recipe)
        load_spread(spread, recipe, CPUS, (), SILENT)
        for session in (whole, spread):
            session.call([S], {"x": np.float32(0)})
        return [session.call(["read"], {})[0]["w"] for session in (whole, spread)]


@pytest.mark.parametrize("construct", ["loop", "branch", "switch in a TF1 loop"])
@pytest.mark.parametrize("is_awaited", [False, True])
def test_a_loop_or_branch_runs_only_the_updates_that_an_output_needs(
    construct, is_awaited, tmp_path
):
    def compute(x, w):
        def update(y, total):
            return y + 1, total + v1.assign_add(w, 1.0)

        def switch(y, total):
            return tf.switch_case(tf.cast(y, tf.int32), [lambda: (y + 1, total + w)] * 2)

        first = tf.identity(v1.assign_add(w, 10.0))
        with tf.control_dependencies([first] if is_awaited else []):
            if construct == "branch":
                return tf.cond(x < 3, lambda: update(x, first), lambda: (x, first))[0]
            body = update if construct == "loop" else switch
            return tf.while_loop(lambda y, _: y < 3, body, (x, first))[0]

    added = added_by_a_call(compute, tmp_path, is_functional="TF1" not in construct)
    assert added == [10 if is_awaited else 0] * 2


def test_a_call_runs_the_updates_behind_all_its_operands(tmp_path):
    def compute(x, w):
        call = tf.function(lambda y, total: (y + 1, total + 1), autograph=False)
        return call(x, tf.identity(v1.assign_add(w, 10.0)))[0]

    assert added_by_a_call(compute, tmp_path, is_functional=False) == [10, 10]


def test_each_variable_is_restored_on_its_own_device(both):
    _, spread, _ = both(spreadable.layers)
    restores = [node for node in spread.recipe.graph.node if node.op == "RestoreV2"]
    assert {len(node.attr["dtypes"].list.type) for node in restores} == {1}
    floats = [node for node in restores if node.attr["dtypes"].list.type == [tf.float32]]
    assert Counter(node.device for node in floats) == dict.fromkeys(CPUS, 2)


def test_updates_are_the_same_and_can_be_undone(both):
    whole, spread, inputs = both(spreadable.training_step)
    names = [*spreadable.KERNELS, "mw0"]
    for session in (whole, spread):
        session.call([S], inputs)
    expected, actual = whole.state.read(names), spread.state.read(names)
    for name in names:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5, atol=1e-7)
    assert actual["mw0"].any()
    spread.restore()
    assert not spread.state.read(["mw0"])["mw0"].any()


@pytest.mark.parametrize("outside", [-1, 100, 105])
def test_a_divided_table_still_refuses_an_id_outside_it(outside, both):
    _, spread, _ = both(spreadable.large_table)
    with pytest.raises(Rejected, match="is not in"):
        spread.call([S], {"ids": np.array([[0, outside, 1]], np.int32)})
    assert spread.call([S], {"ids": np.zeros((0, 3), np.int32)})[0]["y"].shape == (0, 8)


def test_a_table_that_is_also_multiplied_stays_whole(both):
    def tied(folder):
        def serve(m, ids):
            return {"y": tf.matmul(tf.gather(m.table, ids), m.table, transpose_b=True)}

        return export(folder / "model", serve, {"ids": ([None, 3], "int32")}, table=normal(100, 8))

    whole, spread, inputs = both(tied)
    assert sorted(bytes_by_device(spread)) == [0, 0, 3200]
    np.testing.assert_array_equal(spread.call([S], inputs)[0]["y"], whole.call([S], inputs)[0]["y"])


@pytest.mark.parametrize(
    ("most_compiled", "is_random", "held"),
    [(1 << 20, False, [0, 0, 1536]), (1000, False, [512] * 3), (1000, True, [0, 0, 1536])],
)
def test_only_a_large_model_gives_up_xla(most_compiled, is_random, held, both, monkeypatch):
    def compiled(folder):
        def serve(m, x):
            @tf.function(jit_compile=True, autograph=False)
            def layers(x):
                x += tf.random.stateless_normal([8], [1, 2]) if is_random else 0
                twice = (
                    lambda at, _: at < 2,
                    lambda at, x: (at + 1, spreadable.through(x, weights)),
                )
                return tf.while_loop(*twice, (0, x))[1]

            weights = spreadable.kernels(m)
            return {"y": layers(x)}

        return export(folder / "model", serve, spreadable.ROWS, **spreadable.KERNELS)

    monkeypatch.setattr(flattening, "MOST_COMPILED_BYTES", most_compiled)
    whole, spread, inputs = both(compiled)
    assert sorted(bytes_by_device(spread)) == held
    expected = whole.call([S], inputs)[0]["y"]
    np.testing.assert_allclose(spread.call([S], inputs)[0]["y"], expected, rtol=1e-4, atol=1e-4)
