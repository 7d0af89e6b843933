"""What XLA compiles, and that it changes neither a result nor a failure."""

from collections import defaultdict

import numpy as np
import pytest
import tensorflow as tf

import dtx
from dtx.lowering.export.graph_files import saved_model
from dtx.lowering.linking import link
from dtx.lowering.tf_devices import DeviceAssigner
from dtx.planning.topology import Topology
from tests.support import dtx as command
from tests.support import export, normal
from tests.support.harness import Bench, F, N, assert_traffic_is_reported

MEGATRON = {"a0": "replicated", "a1": [None, "x"], "a2": ["x", None]}
WEIGHTS = [F(4, 8), F(8, 12), F(12, 8)]
ON = Topology(compile="on")


def jit(function):
    return tf.function(function, autograph=False, jit_compile=True)


def layer(x, up, down):
    return x + tf.nn.relu(tf.tanh(x) @ up) @ down / 9


def layers(x, up, down):
    return layer(layer(layer(x, up, down), up, down), up, down)


def looped(x, up, down):
    return tf.while_loop(lambda at, _: at < 3, lambda at, x: (at + 1, layer(x, up, down)), (0, x))[
        1
    ]


def ops(outcome, compiled):
    """Those of device 0 that are inside a compiled call, or those that are not."""
    nodes = (
        node
        for node in link(outcome.plan, "test").nodes
        if node.device == 0 and node.is_compiled == compiled
    )
    return [each.op for node in nodes for each in node.walk()]


def record(outcome):
    return link(outcome.plan, "test").compilations["serving_default"]


def left_out(outcome):
    return {node.op: reason for node, reason in record(outcome).left_out.items()}


@pytest.mark.parametrize(
    ("mode", "is_original_compiled", "inside"),
    [("auto", True, 6), ("auto", False, 0), ("on", False, 6), ("off", True, 0)],
)
def test_modes(mode, is_original_compiled, inside):
    bench = Bench(
        jit(layers) if is_original_compiled else layers, WEIGHTS, topology=Topology(compile=mode)
    )
    outcome = bench.run({"x": 2}, inputs=MEGATRON)
    assert_traffic_is_reported(outcome)
    assert (ops(outcome, True).count("MatMul"), ops(outcome, False).count("MatMul")) == (
        inside,
        6 - inside,
    )


def test_only_the_compiled_function_of_a_model_is_compiled():
    outcome = Bench(lambda x, up, down: tf.sin(jit(layer)(x @ up @ down, up, down)), WEIGHTS).run(
        {"x": 2}
    )
    assert ops(outcome, True).count("MatMul") == ops(outcome, False).count("MatMul") == 2
    assert "Sin" in ops(outcome, False)


def test_a_piece_reaches_from_one_transfer_to_the_next_and_layers_share_it():
    outcome = Bench(jit(layers), WEIGHTS).run({"x": 4}, inputs=MEGATRON)
    calls = [
        node for node in link(outcome.plan, "test").nodes if node.is_compiled and node.device == 3
    ]
    assert len(calls) <= 4
    assert len({call.bodies[0].digest for call in calls}) < len(calls)


def test_a_loop_is_compiled_as_one_op_unless_data_moves_in_it():
    bench = Bench(jit(looped), WEIGHTS, dynamic=(4,))
    local = bench.run({"x": 3}, inputs={"a0": ["x", None], "a1": "replicated", "a2": "replicated"})
    assert "StatelessWhile" in ops(local, True) and "Enter" not in ops(local, False)
    split = bench.run({"x": 2}, inputs=MEGATRON)
    assert "Enter" in ops(split, False) and "MatMul" not in ops(split, False)
    assert left_out(split) == {"While": "data moves inside it"}


def test_a_scatter_into_a_split_tensor_is_compiled():
    bench = Bench(
        jit(lambda x, ids: tf.tensor_scatter_nd_add(x, ids, [1.0, 2.0])),
        [F(6), N(2, 1, low=-1, high=8)],
    )
    assert "TensorScatterAdd" in ops(
        bench.run({"x": 2}, inputs={"a0": ["x"], "a1": "replicated"}), True
    )


def test_the_pieces_of_a_loop_that_cannot_be_compiled_as_one_op_are_compiled():
    def counting(x):
        def body(at, x):
            noisy = x + tf.random.stateless_normal([6], [at, 0])
            return at + 1, noisy + tf.reduce_sum(
                tf.gather(tf.stack([x, -x], 1), tf.where([at < 2, at > 0]), axis=1), [1, 2]
            )

        return tf.while_loop(lambda at, _: at < 3, body, (0, x))[1]

    outcome = Bench(jit(counting), [F(6)]).run({"x": 2})
    assert left_out(outcome).keys() == {"While", "Where"}
    assert "StatelessRandomNormalV2" in ops(outcome, True)


def test_sizes_reach_compiled_pieces_in_a_branch_that_moves_data():
    def branched(x):
        def centred():
            return tf.reshape(tf.sin(x - tf.reduce_mean(x)), [tf.shape(x)[0], 3, 2])

        return tf.cond(tf.reduce_sum(x) > -99, centred, lambda: tf.zeros([tf.shape(x)[0], 3, 2]))

    assert left_out(Bench(jit(branched), [F(4, 6)], dynamic=(4,)).run({"x": 2})).keys() == {"If"}


def test_lists_and_branches_stay_inside_a_compiled_loop():
    def scan(x):
        def body(at, rows):
            return at + 1, rows.write(
                at, tf.cond(at % 2 < 1, lambda: tf.sin(x[:, at]), lambda: -x[:, at])
            )

        return tf.while_loop(lambda at, _: at < 3, body, (0, tf.TensorArray(tf.float32, 3)))[
            1
        ].stack()

    outcome = Bench(jit(scan), [F(4, 3)]).run({"x": 2}, inputs={"a0": ["x", None]})
    assert {"TensorListReserve", "StatelessWhile", "StatelessCase"} <= {*ops(outcome, True)}
    assert not left_out(outcome)


def test_a_check_of_sizes_in_a_compiled_loop_still_fails_the_call():
    def columns(x, start):
        def body(at, total):
            return at + 1, total + tf.cond(
                at < 9, lambda: tf.slice(x, [0, at], [-1, 1])[:, 0], lambda: total
            )

        return tf.while_loop(lambda at, _: at < start + 2, body, (start, x[:, 0]))[1]

    bench = Bench(jit(columns), [F(4, 6), N(high=3)])
    assert "StatelessWhile" in ops(bench.run({"x": 2}), True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="it must not end beyond its operand"):
        bench.run({"x": 2}, feed=bench.feed | {"a1": np.int32(5)})


@pytest.mark.parametrize("layout", [["x", None], [None, "x"]])
def test_on_compiles_no_check_away(layout):
    def lookup(table, ids):
        with tf.control_dependencies(
            [tf.debugging.assert_less(tf.reduce_sum(ids), 25, "too large")]
        ):
            return tf.debugging.check_numerics(tf.tanh(tf.gather(tf.sin(table), ids)), "not finite")

    bench = Bench(lookup, [F(6, 4), N(5)], topology=ON)
    assert {"Sin", "Tanh"} <= {*ops(bench.run({"x": 2}, inputs={"a0": layout}), True)}
    faults = {
        r"not in \[0, 6\)": {"a1": np.int32([0, 0, 6, 0, 0])},
        "too large": {"a1": np.full(5, 5, np.int32)},
        "not finite": {"a0": np.full((6, 4), np.nan, np.float32)},
    }
    for message, feed in faults.items():
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            bench.run({"x": 2}, feed=bench.feed | feed, inputs={"a0": layout})


@pytest.mark.parametrize("layout", [["x", None], [None, "x"]])
def test_what_the_compiled_original_lets_pass_passes(layout):
    def lenient(table, ids):
        tf.debugging.assert_less(ids, 0)
        return tf.gather(table, ids), tf.math.unsorted_segment_sum(tf.ones([9, 4]), ids, 6) + table

    Bench(jit(lenient), [F(6, 4), N(9, low=-3, high=12)]).run(
        {"x": 4}, inputs={"a0": layout, "a1": "replicated"}
    )


def test_on_leaves_out_what_xla_would_answer_otherwise():
    def corners(x):
        x = tf.math.log(x)
        return (
            tf.maximum(1.0, tf.reduce_max(x, 1)),
            tf.cast(x, tf.int32),
            tf.random.stateless_normal([4], [1, 2]),
            tf.as_string(x > 0),
        )

    outcome = Bench(corners, [F(4, 6)], topology=ON).run({"x": 2}, compare=False)
    assert np.isnan(outcome.values[0]["out0"]).all()
    assert "Log" in ops(outcome, True)
    assert {"Max", "Maximum", "Cast", "StatelessRandomNormalV2", "AsString"} <= left_out(
        outcome
    ).keys()


def test_nothing_is_compiled_anew_for_each_iteration():
    def growing(x):
        def body(at, total):
            return at + 1, total + tf.reduce_sum(tf.tile(x, [1, at])) + tf.reduce_sum(x[:, at])

        return tf.while_loop(lambda at, _: at < 3, body, (1, 0.0))[1]

    outcome = Bench(growing, [F(4, 6)], topology=ON).run({"x": 2})
    assert {"Tile", "StridedSlice"} <= {*ops(outcome, False)}
    assert {"Tile", "StridedSlice"}.isdisjoint(ops(outcome, True))


def test_an_empty_block_skips_the_op_when_compiled_too():
    bench = Bench(jit(lambda x: tf.argmax(x, 1)), [N(3, 2)], dynamic=(2,))
    assert "ArgMax" in ops(bench.run({"x": 4}, inputs={"a0": [None, "x"]}), True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "is_guarded"), [(["x", None, None, None], False), ([None, "x", None, None], True)]
)
def test_xla_gets_no_branch_for_a_batch_that_may_be_empty(layout, is_guarded):
    def step(x, kernel, bias):
        pooled = tf.nn.avg_pool2d(
            tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias), 2, 1, "SAME"
        )
        return tf.argmax(pooled, 3), *tf.gradients(pooled**2, [x, kernel, bias])

    bench = Bench(jit(step), [F(5, 6, 4, 2), F(3, 3, 2, 7), F(7)], dynamic=(5, 6))
    plan = bench.run({"x": 4}, inputs={"a0": layout}).plan
    graph = (
        saved_model(link(plan, "test"), plan.model, DeviceAssigner("cpu")).meta_graphs[0].graph_def
    )
    compiled = [
        each for each in graph.library.function if each.signature.name.startswith("dtx_compiled")
    ]
    written = {node.op for function in compiled for node in function.node_def}
    assert written
    assert ("StatelessCase" in written) == is_guarded


def test_a_compiled_gradient_of_a_slice_may_miss_a_block():
    def gradient(x):
        return tf.raw_ops.StridedSliceGrad(shape=[13], begin=[0], end=[4], strides=[3], dy=x)

    Bench(jit(gradient), [F(2)]).run({"x": 4}, inputs={"a0": ["x"]}, outputs={"out0": ["x"]})


def test_seeds_give_the_numbers_of_the_compiled_original(tmp_path):
    def noisy(x):
        return x + tf.random.stateless_normal(tf.shape(x), [1, 2]), x + tf.random.uniform(
            tf.shape(x)
        )

    model = export(tmp_path / "m", jit(noisy), {"x": [4, 3]})
    report = dtx.expand(model, tmp_path / "out", mesh="x=2")
    assert report["validation"]["passed"] and not report["validation"]["not_compared"]
    report = dtx.expand(model, tmp_path / "off", mesh="x=2", compile="off")
    assert report["validation"]["passed"] and not report["warnings"]


def test_the_report_says_what_is_compiled_and_what_is_lost(tmp_path, capsys):
    def counted(x, ids, rows):
        sums = tf.math.unsorted_segment_sum(tf.tanh(x) @ rows, ids % 3, tf.reduce_max(ids % 3) + 1)
        return tf.reduce_sum(sums**2, 0)

    model = export(
        tmp_path / "m", jit(counted), {"x": [6, 3], "ids": ([6], tf.int32)}, {"rows": normal(3, 2)}
    )
    status, out, err = command(capsys, "expand", model, "--mesh", "x=2", "-o", tmp_path / "out")
    assert (
        status == 0 and "XLA compiles" in out and "Left to TensorFlow: 1 UnsortedSegmentSum" in out
    )
    assert "UnsortedSegmentSum was compiled in the original and is not here" in err
    assert "XLA compiles" in (tmp_path / "out/report.html").read_text()


def test_an_unknown_mode_is_refused(tmp_path):
    with pytest.raises(dtx.InputError, match="use auto, on or off"):
        dtx.expand(tmp_path, tmp_path.parent / "never", mesh="x=2", compile="yes")


def test_a_search_in_unsorted_rows_is_not_left_to_xla():
    inputs = [N(4, 3, make=lambda _: [[3, 1, 2]] * 4), N(4, 1, make=lambda _: [[2]] * 4)]
    bench = Bench(
        lambda x, v: tf.searchsorted(x * 2, v * 2, "right") + 1,
        inputs,
        topology=Topology(compile="on"),
    )
    bench.run({"x": 2}, inputs={"*": ["x", None]})


def test_the_mean_of_no_integers_is_not_left_to_xla():
    topology = Topology(compile="on")
    bench = Bench(
        lambda x: tf.reduce_mean(x[:, :0] * 2, 1) + x[:, 0],
        [N(4, 3)],
        dynamic=(3,),
        topology=topology,
    )
    bench.run({"x": 2}, inputs={"a0": ["x", None]})


def test_compiled_pieces_share_no_branch():
    """TensorFlow would then lose track of which operands of the later piece must be constants."""
    bench = Bench(
        jit(lambda x: tf.roll(tf.roll(x, 1, 0) + tf.reduce_sum(x), 2, 0) * 2), [F(7)], dynamic=(7,)
    )
    plan = bench.plan({"x": 3})
    graph = (
        saved_model(link(plan, "test"), plan.model, DeviceAssigner("cpu")).meta_graphs[0].graph_def
    )
    callers = defaultdict(set)
    for function in graph.library.function:
        for node in (node for node in function.node_def if "branches" in node.attr):
            for branch in node.attr["branches"].list.func:
                callers[branch.name].add(function.signature.name)
    assert len(callers) > 2 and all(len(each) == 1 for each in callers.values())


def test_every_node_in_a_loop_keeps_the_pivot_that_a_call_would_wait_for():
    def summed(x, limit, step):
        return tf.while_loop(
            lambda at, _: at < limit, lambda at, y: (at + step, y + tf.reduce_sum(y)), (step, x)
        )[1]

    bench = Bench(jit(summed), [F(6), N(low=2, high=4), N(low=1, high=2)])
    for place in ({}, {"a0": {"s": 1}, "out0": {"s": 1}}):
        nodes = set(
            link(bench.plan({"s": 2, "x": 2}, inputs={"a0": ["x"]}, place=place), "test").nodes
        )
        assert all(pivot in nodes for node in nodes for pivot in node.scope.pivot(node.device))
