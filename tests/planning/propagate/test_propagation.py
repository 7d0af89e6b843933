"""Shapes, propagation, and the faults of a spec."""

import numpy as np
import pytest
import tensorflow as tf

import dtx
from dtx.planning.request import Request
from dtx.tf import protos
from tests.rules.cases.state import nested
from tests.support import export, normal
from tests.support.harness import Bench, F, N, build, op, read_after, variable


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    def function(x, up, bias, down):
        return tf.nn.relu(tf.nn.bias_add(x @ up, bias), name="hidden") @ down

    weights = {"up": normal(6, 8), "bias": normal(8), "down": normal(8, 6)}
    return export(tmp_path_factory.mktemp("mlp"), function, {"x": [None, 6]}, weights)


def test_one_pinned_weight_gives_the_tensor_parallel_plan(mlp):
    report = dtx.analyze(
        mlp,
        mesh="data=2,model=2",
        spec={"inputs": {"x": ["data", None]}, "variables": {"up": [None, "model"]}},
    )
    plan = report["signatures"]["serving_default"]
    assert [report["variables"][name]["layout"] for name in ("bias", "down")] == [
        ["model"],
        ["model", None],
    ]
    assert (plan["tensors"]["hidden"]["layout"], plan["tensors"]["hidden"]["shape"]) == (
        ["data", "model"],
        [None, 8],
    )
    assert [(each["kind"], each["axes"]) for each in plan["collectives"]] == [
        ("AllReduce", ["model"])
    ]


def test_layouts_flow_backward_from_a_pinned_tensor(mlp):
    report = dtx.analyze(
        mlp, mesh="data=2,model=2", spec={"tensors": {"hidden": ["data", "model"]}}
    )
    assert report["signatures"]["serving_default"]["inputs"]["x"]["layout"] == ["data", None]
    assert report["variables"]["up"]["layout"] == [None, "model"]


def test_a_weight_split_over_the_data_axis_is_gathered_and_its_gradient_scattered(tmp_path):
    def step(x, w):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tanh(x @ w))
        w.assign_sub(tape.gradient(loss, w))
        return loss

    model = export(tmp_path, step, {"x": [None, 32]}, {"w": normal(32, 32)})
    report = dtx.analyze(
        model,
        mesh="data=4",
        spec={"inputs": {"x": ["data", None]}, "variables": {"w": ["data", None]}},
    )
    moved = sorted(
        (each["kind"], each["bytes"])
        for each in report["signatures"]["serving_default"]["collectives"]
    )
    assert moved == [("AllGather", 3 * 4096), ("AllReduce", 24), ("ReduceScatter", 3 * 4096)]


def test_device_nodes_declare_their_shapes_and_layouts(mlp, tmp_path):
    dtx.expand(
        mlp, tmp_path / "out", mesh="x=3", spec={"variables": {"up": [None, "x"]}}, validate=False
    )
    nodes = {
        node.name: node
        for node in protos.GraphDef.FromString((tmp_path / "out/devices/2.pb").read_bytes()).node
    }

    def sizes(node, key):
        return [dim.size for dim in node.attr[key].list.shape[0].dim]

    hidden, handle = nodes["device_2/serving_default/hidden"], nodes["device_2/weights/up"]
    assert (sizes(hidden, "_global_shape"), sizes(hidden, "_output_shapes")) == ([-1, 8], [-1, 2])
    assert hidden.attr["_layout"].list.s == [b"[null, x]"]
    assert sizes(handle, "_global_shape") == [6, 8]


def test_all_faults_of_a_spec_are_listed_at_once(mlp, tmp_path):
    spec = tmp_path / "layouts.yaml"
    spec.write_text(
        "inputs:\n  x: [data]\n"
        "variables:\n  upp: [null, data]\n  down: [modle, null]\n"
        "tensors:\n  hiden: replicated\n"
    )
    with pytest.raises(dtx.SpecError) as caught:
        dtx.analyze(mlp, mesh="data=2,model=2", spec=spec, shapes=["x=3,7"])
    text = str(caught.value)
    assert len(caught.value.faults) == 5
    for part in (
        ":2: input x: [data] has rank 1",
        ":4: 'upp' matches no variable. Nearest: up",
        ":5:",
        "Nearest: model",
        "Nearest: hidden",
        "[?, 6]",
    ):
        assert part in text


def test_a_tensor_that_every_device_can_make_is_not_gathered():
    def function(x):
        positions = tf.cast(tf.range(tf.shape(x)[0]), tf.float32)
        return x * positions[:, None] + positions[None, :]

    assert Bench(function, [F(8, 8)]).run({"x": 4}, inputs={"a0": ["x", None]}).moved == 0


def test_batch_and_sequence_splits_survive_a_dense_layer():
    bench = Bench(lambda x, w: tf.tensordot(x, w, 1), [F(5, 7, 4), F(4, 3)], dynamic=(5, 7))
    assert (
        bench.run(
            {"d": 2, "s": 3}, inputs={"a0": ["d", "s", None]}, outputs={"out0": ["d", "s", None]}
        ).moved
        == 0
    )


@pytest.mark.parametrize(
    "separate",
    [
        lambda y: tf.split(y, 3, -1),
        lambda y: [y[:, :8], y[:, 8:16], y[:, 16:]],
        lambda y: tf.unstack(tf.reshape(y, [2, 3, 8]), axis=1),
    ],
)
def test_fused_weights_are_separated_without_traffic(separate):
    bench = Bench(lambda x, w: separate(x @ w), [F(2, 5), F(5, 24)])
    assert (
        bench.run(
            {"x": 4}, inputs={"a1": [None, {"axes": "x", "groups": 3}]}, outputs={"*": [None, "x"]}
        ).moved
        == 0
    )


def test_pending_sums_are_added_and_reduced_before_they_travel():
    bench = Bench(
        lambda x, a, b: tf.reduce_sum(tf.transpose(x @ a - x @ b), 1), [F(6, 8), F(8, 5), F(8, 5)]
    )
    outcome = bench.run({"x": 4}, inputs={"a0": [None, "x"]})
    assert (outcome.kinds, outcome.moved) == (["AllReduce"], 6 * 5 * 4)


def test_a_reduction_runs_before_a_transpose_and_in_its_natural_layout():
    bench = Bench(lambda x: tf.reduce_max(tf.transpose(x, [2, 1, 0]), 0), [F(8, 8, 16)])
    assert [
        node.op for node in bench.analysis.model.functions[0].graph.nodes if node.op != "Const"
    ] == [
        "Max",
        "Transpose",
        "Identity",
    ]
    outcome = bench.run({"x": 4}, inputs={"a0": ["x", None, None]}, outputs={"out0": ["x", None]})
    assert (outcome.kinds, outcome.moved) == (["AllToAll"], 8 * 8 * 3)
    assert bench.run(
        {"x": 4}, inputs={"a0": [None, None, "x"]}, outputs={"out0": ["x", None]}
    ).kinds == ["ReduceScatter"]


def test_an_op_without_a_rule_runs_replicated_and_is_reported():
    outcome = Bench(
        lambda x: tf.raw_ops.RGBToHSV(images=tf.sigmoid(x)) + x, [F(5, 3)], dynamic=(5,)
    ).run({"x": 2}, inputs={"a0": ["x", None]})
    assert outcome.fallbacks == ["RGBToHSV"]


def test_the_ops_after_a_fallback_are_split_again(tmp_path):
    with tf.Graph().as_default() as graph:  # A frozen graph states no shapes of its own.
        x = tf.compat.v1.placeholder(tf.float32, (None, 3), "x")
        tf.tanh(tf.raw_ops.RGBToHSV(images=x), "y")
    tf.io.write_graph(graph, str(tmp_path), "graph.pb", as_text=False)
    for outputs, layout in ({}, ["data", None]), ({"y": "replicated"}, [None, None]):
        spec = {"inputs": {"x": ["data", None]}, "outputs": outputs}
        plan = dtx.analyze(tmp_path / "graph.pb", mesh="data=2", spec=spec)["signatures"][
            "serving_default"
        ]
        assert ([each["op"] for each in plan["fallbacks"]], plan["outputs"]["y"]["layout"]) == (
            ["RGBToHSV"],
            layout,
        )
        assert plan["communication_bytes"] == 8 * 3 * 4


def test_a_pinned_tensor_is_really_held_so():
    bench = Bench(lambda x: tf.tanh(tf.tanh(x, "middle")), [F(4, 4)])
    rows = ["x", None]
    outcome = bench.run(
        {"x": 2}, inputs={"a0": rows}, tensors={"middle": [None, "x"]}, outputs={"out0": rows}
    )
    assert outcome.kinds == ["AllToAll", "AllToAll"]


def test_an_axis_known_only_at_run_time_falls_back_and_one_out_of_range_is_an_error(tmp_path):
    assert Bench(tf.cumsum, [F(5, 3), N(high=2)]).run(
        {"x": 2}, inputs={"a0": ["x", None]}
    ).fallbacks == ["Cumsum"]
    model = export(tmp_path, lambda x: tf.cumsum(x, 2), {"x": None})
    with pytest.raises(dtx.ModelError, match="axis 2 is out of range for a tensor of rank 2"):
        dtx.analyze(model, mesh="x=2", shapes=["x=4,4"])


def test_an_op_without_a_rule_can_change_a_split_variable():
    def function(x, accumulated, gradient):
        handle = variable(x)
        step = op("ResourceSparseApplyProximalAdagrad")(
            handle, variable(accumulated, "sum"), 0.1, 0.1, 0.1, gradient, [4, 0]
        )
        return read_after(step, handle)

    outcome = Bench(function, [F(5, 3), F(5, 3, low=1, high=2), F(2, 3)]).run(
        {"x": 2}, variables={"v": ["x", None]}
    )
    assert outcome.fallbacks == ["ResourceSparseApplyProximalAdagrad"]


def test_stateful_random_numbers_agree_across_replicas_and_differ_across_blocks():
    bench = Bench(
        lambda x: [x + tf.random.normal(tf.shape(x)), tf.random.shuffle(tf.range(50))],
        [F(6, 40, low=0, high=0)],
    )
    blocks = bench.run({"x": 2, "y": 2}, compare=False, inputs={"a0": ["x", None]}).values[1]
    assert np.array_equal(blocks["out0_0"], blocks["out0_1"]) and np.array_equal(
        blocks["out0_2"], blocks["out0_3"]
    )
    assert not np.isin(blocks["out0_0"], blocks["out0_2"]).any()
    assert 0.7 < blocks["out0_0"].std() < 1.3
    assert all(np.array_equal(blocks["out1_0"], blocks[f"out1_{device}"]) for device in range(4))


def test_a_loop_whose_tensor_grows():
    @tf.function(autograph=False)
    def function(x):
        invariants = (tf.TensorShape([]), tf.TensorShape([None, None]))
        return tf.while_loop(
            lambda i, _: i < 3,
            lambda i, y: (i + 1, tf.concat([y, y[:, -1:] * 2], 1)),
            (0, x),
            invariants,
        )[1]

    outcome = Bench(function, [F(5, 3)]).run({"x": 2}, inputs={"a0": ["x", None]})
    assert (
        outcome.kinds,
        outcome.plan.layout(outcome.plan.signatures[0].outputs["out0"]).to_json(),
    ) == (
        [],
        ["x", None],
    )


def test_sizes_that_are_built_from_one_another_stay_small():
    def function(x):
        for _ in range(40):
            x = tf.concat([x[:, -2:], x[:, :-1:2], x[:, 1::2]], 1)[:, : tf.shape(x)[1]]
        return x

    assert (
        Bench(function, [F(5, 7)], dynamic=(5, 7)).run({"x": 2}, inputs={"a0": ["x", None]}).moved
        == 0
    )


def test_two_models_with_the_same_names_keep_their_sizes_apart():
    for _ in range(2):
        bench = Bench(lambda x: tf.where(x > 0) + 1, [F(9)])
        assert (
            bench.run(
                {"x": 2}, tensors={"Where": [None, None]}, outputs={"out0": ["x", None]}
            ).moved
            == 0
        )


def test_the_plan_does_not_grow_with_the_mesh(mlp):
    plans = [
        Request(mlp, {"x": devices}, {"variables": {"up": [None, "x"]}}).plan()
        for devices in (2, 1024)
    ]
    assert len({len(plan.signatures[0].partitioned.program.steps) for plan in plans}) == 1


def test_a_loop_declares_the_rank_that_its_operand_lacks(tmp_path):
    graph, outputs = build(tf.function(nested, autograph=False), [F(5, 7)])
    graph.node[0].attr["shape"].shape.CopyFrom(tf.TensorShape(None).as_proto())
    del graph.node[0].attr["_output_shapes"]
    (tmp_path / "graph.pb").write_bytes(graph.SerializeToString())
    dtx.expand(tmp_path / "graph.pb", tmp_path / "out", mesh="x=2", fetch=outputs, validate=False)
    np.savez(tmp_path / "in.npz", a0=normal(5, 7))
    assert dtx.validate(tmp_path / "out", inputs=tmp_path / "in.npz")["passed"]


def test_the_gradient_of_an_empty_slice_with_a_bound_from_the_run():
    def function(x, start):
        return tf.gradients(tf.tanh(x[start:0]), x)

    assert Bench(function, [F(5, 7), N(high=3)]).run({"x": 2}, inputs={"a0": ["x", None]}).values
