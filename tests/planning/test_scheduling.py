"""How sums travel, and where replicated work runs."""

import pytest
import tensorflow as tf

from dtx.lowering.linking import link
from dtx.planning.topology import Topology
from tests.support.harness import Bench, F, assert_traffic_is_reported

MEGATRON = {"a0": "replicated", "a1": [None, "x"], "a2": ["x", None]}


def residual_blocks(x, up, down):
    for _ in range(3):
        normed = x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True))
        x += tf.tensordot(tf.nn.relu(tf.tensordot(normed, up, 1)), down, 1) / 9
    return x


def devices_running(plan, op):
    return [
        node.device for node in link(plan, "test").nodes for each in node.walk() if each.op == op
    ]


@pytest.mark.parametrize("dynamic", [(), (3,)])
def test_replicated_work_after_a_sum_runs_once_and_moves_no_more(dynamic):
    outcome = Bench(residual_blocks, [F(3, 5, 8), F(8, 12), F(12, 8)], dynamic=dynamic).run(
        {"x": 4}, inputs=MEGATRON
    )
    assert outcome.kinds == ["AllReduce"] * 3
    assert outcome.moved == 3 * 6 * (3 * 5 * 8 * 4)
    # The first normalisation follows no sum, and so runs on all four devices.
    assert sorted(devices_running(outcome.plan, "Rsqrt")) == [0, 0, 0, 1, 2, 3]


def test_work_that_makes_a_sum_larger_is_repeated():
    bench = Bench(lambda x: tf.sin(tf.reduce_sum(x, 0)[:, None] * tf.ones(9)), [F(8, 5)])
    outcome = bench.run({"x": 4}, inputs={"a0": ["x", None]})
    assert (outcome.moved, devices_running(outcome.plan, "Sin")) == (6 * 5 * 4, [0, 1, 2, 3])


@pytest.mark.parametrize(("processes", "is_balanced"), [(1, False), (2, False), (3, True)])
def test_no_device_carries_a_group_that_spans_processes(processes, is_balanced):
    bench = Bench(tf.matmul, [F(301, 6), F(6, 149)], dynamic=(301,), topology=Topology(processes))
    outcome = bench.run({"d": 2, "x": 3}, inputs={"a0": ["d", "x"], "a1": ["x", None]})
    sent = outcome.plan.signatures[0].costs.sent
    assert outcome.moved == sent.sum() == 4 * 301 * 149 * 4
    assert (sent.max() < 1.01 * sent.mean()) == is_balanced


@pytest.mark.parametrize(("dtype", "summing"), [("float32", [0, 1]), ("float16", [0])])
def test_two_processes_swap_a_small_sum_unless_that_moves_more(dtype, summing):
    bench = Bench(tf.matmul, [F(3, 6, dtype=dtype), F(6, 5, dtype=dtype)], topology=Topology(2))
    outcome = bench.run({"x": 2}, inputs={"a0": [None, "x"], "a1": ["x", None]})
    assert_traffic_is_reported(outcome)
    assert devices_running(outcome.plan, "AddN") == summing


def test_small_sums_travel_together():
    def sums(*tensors):
        return [tf.reduce_sum(each, 0) for each in tensors] + [
            tf.reduce_sum(tensors[0] * tf.reduce_mean(tensors[0]))
        ]

    bench = Bench(sums, [F(8, 2), F(8), F(8, 3, 2)], topology=Topology(processes=4))
    outcome = bench.run({"x": 4}, inputs={"*": ["x", "..."]})
    assert_traffic_is_reported(outcome)
    # The last sum needs the mean, and so travels in a second batch.
    assert (len(outcome.kinds), len(devices_running(outcome.plan, "AddN"))) == (5, 2)
