"""Transfers in large groups, and small ones that travel together."""

import pytest
import tensorflow as tf

from dtx.lowering.linking import link
from dtx.lowering.transport import relays
from dtx.planning.request import Request
from dtx.planning.topology import Topology
from tests.support import export, normal
from tests.support.harness import Bench, F, assert_traffic_is_reported


def crossing_edges(plan):
    nodes = [node for node in link(plan, "test").nodes if node.device >= 0]
    return len(
        {
            (ref, node.device)
            for node in nodes
            for ref in node.inputs
            if 0 <= ref.device != node.device
        }
    )


def summed(x):
    return tf.reduce_sum(x, 0)


CASES = {
    "AllGather": (tf.sin, ["x", None, "y"], [None, None, None]),
    "ReduceScatter": (summed, [["x", "y"], None, None], ["x", "y"]),
    "AllToAll": (tf.sin, ["x", None, None], [None, "x", None]),
}


@pytest.mark.parametrize("dynamic", [(), (11, 5)])
@pytest.mark.parametrize("kind", CASES)
def test_stages_move_the_same_bytes(kind, dynamic, monkeypatch):
    monkeypatch.setattr(relays, "FAN", 2)
    function, before, after = CASES[kind]
    outcome = Bench(function, [F(11, 5, 3)], dynamic=dynamic).run(
        {"x": 7, "y": 2},
        inputs={"a0": before},
        tensors={"Sin": before} if function is tf.sin else {},
        outputs={"out0": after},
    )
    assert outcome.kinds == [kind]
    assert_traffic_is_reported(outcome)


def test_a_large_sum_is_reduce_scattered_in_stages(monkeypatch):
    monkeypatch.setattr(relays, "FAN", 2)
    outcome = Bench(summed, [F(5, 20_001)], topology=Topology(5)).run(
        {"x": 5}, inputs={"a0": ["x", None]}, outputs={"out0": [None]}
    )
    assert outcome.plan.signatures[0].costs.transfers[0].step.uses_reduce_scatter
    assert_traffic_is_reported(outcome)


@pytest.mark.parametrize(("function", "after"), [(tf.identity, [None, None]), (summed, ["x"])])
def test_edges_grow_as_n_log_n(function, after):
    bench = Bench(function, [F(128, 256)])
    few, many = (
        bench.plan({"x": n}, inputs={"a0": ["x", None]}, outputs={"out0": after}) for n in (8, 64)
    )
    assert (crossing_edges(few), crossing_edges(many)) == (8 * 7, 64 * 7 * 2)


def test_small_weights_are_gathered_as_one_though_they_are_used_one_at_a_time(tmp_path):
    weights = {name: normal(4, 4) for name in "uvw"}
    model = export(tmp_path / "m", lambda x, u, v, w: x @ u @ v @ w, {"x": [400, 4]}, weights)
    spec = {
        "inputs": {"x": ["x", None]},
        "variables": {"*": [None, "x"]},
        "outputs": {"out0": ["x", None]},
    }
    assert crossing_edges(Request(model, "x=4", spec).plan()) == 4 * 3


def test_small_tensors_are_gathered_as_one():
    def gathered(*tensors):
        return [tf.identity(each) for each in tensors]

    layouts = {"a0": ["x", None], "a1": [None, "x", None], "a2": ["x"]}
    outcome = Bench(gathered, [F(8, 3), F(2, 4, 3), F(12)]).run(
        {"x": 4}, inputs=layouts, outputs={"*": "replicated"}
    )
    assert_traffic_is_reported(outcome)
    assert (outcome.kinds, crossing_edges(outcome.plan)) == (["AllGather"] * 3, 4 * 3)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_small_sums_are_scattered_as_one(dtype):
    bench = Bench(
        lambda *tensors: list(map(summed, tensors)), [F(8, 4, dtype=dtype), F(8, 3, 8, dtype=dtype)]
    )
    outcome = bench.run(
        {"x": 4}, inputs={"*": ["x", "..."]}, outputs={"out0": ["x"], "out1": [None, "x"]}
    )
    assert_traffic_is_reported(outcome)
    assert (outcome.kinds, crossing_edges(outcome.plan)) == (["ReduceScatter"] * 2, 4 * 3)
