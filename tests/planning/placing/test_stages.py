"""Stages, micro-batches and places: the same answers, and no more moved than has to."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from dtx.errors import SpecError
from dtx.lowering import micro_batch_order
from dtx.planning.placing.balance import SLACK, Load, StageLoads, tabulate
from dtx.planning.placing.min_cut import Hyperedge, assign_positions
from dtx.planning.topology import Topology
from tests.support import machines, normal
from tests.support.harness import Bench, F, N, assert_traffic_is_reported, read_after, variable

ROWS, WIDTH = 8, 128
ACTIVATION, LAYER = ROWS * WIDTH * 4, WIDTH * WIDTH * 4
STAGED = {"stages": {"axis": "s"}}


def batches(count):
    return {"stages": {"axis": "s", "micro_batches": count}}


def weight(name, *shape):
    return tf.constant(
        normal(*shape or (WIDTH, WIDTH), seed=sum(name.encode())) / WIDTH**0.5, name=name
    )


def chain(x, count=4, first=0):
    for at in range(first, first + count):
        x = tf.tanh(x @ weight(f"w{at}"))
    return x


def stages_of(plan):
    return {each.name: plan.place(each).to_json().get("s") for each in plan.model.weights}


def sends(outcome):
    steps = (each.step for each in outcome.plan.signatures[0].costs.transfers)
    return sorted(
        (step.inputs[0].place.to_json()["s"], step.outputs[0].place.to_json()["s"])
        for step in steps
    )


def test_the_fullest_stage_is_that_of_the_best_of_all_divisions():
    rng = np.random.default_rng(0)
    for _ in range(20):
        work, weights = rng.integers(1, 50, (2, 7))
        tables = [
            tabulate((Load(each, [at]) for at, each in enumerate(row)), 7)
            for row in (work, weights, [0] * 7)
        ]
        room = weights.sum() / 2
        division = StageLoads(*tables, [0] * 3, [0] * 3).divide([room] * 3)

        def figures(stages, work=work, weights=weights, room=room):
            loads = [np.bincount(stages, row) for row in (work, weights)]
            return max(loads[1].max() - room, 0), max(each.max() / each.sum() for each in loads)

        every = (
            np.searchsorted(cuts, range(7), "right")
            for cuts in itertools.combinations(range(1, 7), 2)
        )
        excess, fullest = min(map(figures, every))
        assert (division.fits, division.fullest) == (not excess, pytest.approx(fullest))
        assert figures(division.stages) <= (excess, fullest * SLACK)


def test_each_boundary_is_a_minimum_cut():
    costs = [9, 2, 7, 8, 3, 9]
    edges = [Hyperedge(at, frozenset([at + 1]), cost) for at, cost in enumerate(costs)]
    assert list(assign_positions(edges, range(7), {0: 0, 3: 1, 6: 2}, 3).values()) == [
        0,
        0,
        1,
        1,
        1,
        2,
        2,
    ]


def test_a_skip_goes_straight_and_a_mask_is_recomputed():
    def model(x, lengths):
        mask = tf.cast(tf.range(WIDTH) < lengths[:, None], tf.float32)
        first = chain(x, 1) * mask
        return chain(chain(first, 1, 1) * mask, 1, 2) * mask * first

    outcome = Bench(model, [F(ROWS, WIDTH), N(ROWS, high=WIDTH)]).run({"s": 3}, **STAGED)
    assert stages_of(outcome.plan) == {"w0": 0, "w1": 1, "w2": 2}
    assert outcome.moved == 3 * ACTIVATION
    assert_traffic_is_reported(outcome)


@pytest.mark.parametrize(
    "topology", [Topology(), Topology(processes=2)], ids=["freely", "one at a time"]
)
def test_micro_batches_change_no_mean_of_any_batch(topology):
    def model(x):
        x = chain(x, 2)
        return chain(x - tf.reduce_mean(x, 0), 2, 2)

    for rows in (7, 2):
        Bench(model, [F(rows, WIDTH)], dynamic=(rows,), topology=topology).run(
            {"s": 2}, **batches(4)
        )


def test_each_stage_runs_one_micro_batch_after_another_from_the_first_on(monkeypatch):
    chained = []

    def record(emitter, earlier, later):
        chained.append((later[0].device, earlier[0].micro_batch, later[0].micro_batch))
        return add_barrier(emitter, earlier, later)

    add_barrier = micro_batch_order._add_barrier
    monkeypatch.setattr(micro_batch_order, "_add_barrier", record)
    Bench(chain, [F(ROWS, WIDTH)], topology=Topology(processes=2)).run({"s": 2}, **batches(4))
    assert sorted(chained) == [(stage, at, at + 1) for stage in range(2) for at in range(3)]


def test_a_scan_over_micro_batches_sends_what_is_reported():
    bench = Bench(lambda x: tf.cumsum(x, 0), [F(6, 3)])
    assert_traffic_is_reported(
        bench.run({"s": 3, "x": 4}, inputs={"a0": [None, "x"]}, **batches(2))
    )


def test_a_block_that_two_micro_batches_take_is_sent_as_reported():
    bench = Bench(lambda x: tf.tile(x, [5])[:5], [F(12)])
    stages = {"axis": "s", "micro_batches": 2}
    assert_traffic_is_reported(bench.run({"s": 1, "x": 3}, inputs={"a0": ["x"]}, stages=stages))


def test_micro_batches_hide_the_faster_stages_except_across_a_join():
    def seconds(model, count):
        bench = Bench(model, [F(ROWS, WIDTH)], topology=machines.topology())
        return bench.plan({"s": 2}, **batches(count)).seconds()

    def joined(x):
        x = chain(x, 2)
        return chain(x - tf.reduce_mean(x, 0), 2, 2)

    assert seconds(chain, 4) / seconds(chain, 1) == pytest.approx(5 / 8, rel=0.02)
    assert seconds(chain, 8 * ROWS) == pytest.approx(seconds(chain, ROWS))
    assert seconds(joined, 4) / seconds(joined, 1) == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize(
    ("vocabulary", "holders"), [(128, None), (2048, 0)], ids=["on both stages", "on the first"]
)
def test_a_tied_embedding_is_copied_only_if_that_balances(vocabulary, holders):
    def model(ids):
        table = weight("table", vocabulary, WIDTH)
        x = chain(tf.gather(table, ids), 16)
        return tf.matmul(x, table, transpose_b=True) + weight("bias", 4, vocabulary)[0]

    outcome = Bench(model, [N(ROWS, high=vocabulary)]).run({"s": 2}, **STAGED)
    assert stages_of(outcome.plan)["table"] == holders
    assert outcome.moved == ACTIVATION * (2 if holders == 0 else 1)


def test_stages_stay_within_the_limit_on_weights():
    def model(x):
        return chain(tf.tile(chain(x, 3), [8, 1]), 1, 3)

    bench = Bench(model, [F(ROWS, WIDTH)])
    assert bench.plan({"s": 2}, **STAGED).most_weights() == 3 * LAYER
    assert (
        bench.plan({"s": 2}, **STAGED, limits={"max_device_weights": 2 * LAYER}).most_weights()
        == 2 * LAYER
    )


@pytest.mark.parametrize(
    "rows", [lambda stack: [stack[:, at] for at in range(2)], lambda s: tf.unstack(s, axis=1)]
)
def test_a_loop_keeps_each_layers_cache_on_its_stage(rows):
    iterations = 3

    def model(x):
        weights = [weight(f"w{at}") for at in range(2)]

        def body(i, x, caches):
            updated = []
            for w, cache in zip(weights, rows(caches), strict=True):
                updated.append(cache + tf.one_hot(i, 16)[:, None] * (x @ w)[:, None])
                x = tf.tanh(tf.reduce_sum(updated[-1] ** 2, 1))
            return i + 1, x, tf.stack(updated, 1)

        return tf.while_loop(
            lambda i, *_: i < iterations,
            body,
            (0, x, tf.fill([tf.shape(x)[0], 2, 16, WIDTH], 0.01)),
        )[1]

    outcome = Bench(
        model, [F(ROWS, WIDTH)], dynamic=(ROWS,), spec={"mesh": {"s": 2}, **STAGED}
    ).run({"s": 2}, **batches(2))
    assert stages_of(outcome.plan) == {"w0": 0, "w1": 1}
    assert outcome.moved <= iterations * (2 * ACTIVATION + 32)


def test_what_is_not_placed_follows_and_layouts_combine():
    bench = Bench(chain, [F(ROWS, WIDTH)])
    places = {"w0": {"s": 1}, "w3": {"s": 0}}
    outcome = bench.run({"s": 2, "d": 2}, place=places, inputs={"a0": ["d", None]})
    assert sends(outcome) == [(1, 0)] and outcome.moved == ACTIVATION
    with pytest.raises(SpecError, match="placed at one index of s, and also split"):
        bench.plan({"s": 2}, place=places, variables={"w0": ["s", None]})


def test_stage_boundaries_fall_around_a_placed_layer():
    outcome = Bench(lambda x: chain(x, 9), [F(ROWS, WIDTH)]).run(
        {"s": 3}, **STAGED, place={"w3": {"s": 0}}
    )
    assert sends(outcome) == [(0, 1), (1, 2)]


def test_a_lookup_that_is_routed_takes_micro_batches():
    bench = Bench(
        lambda ids: chain(tf.gather(weight("table", 200, WIDTH), ids), 2),
        [N(7, high=200)],
        dynamic=(7,),
    )
    bench.run(
        {"s": 2, "d": 2}, **batches(3), inputs={"a0": ["d"]}, variables={"table": ["d", None]}
    )


def test_a_map_whose_list_is_placed_keeps_all_its_iterations():
    bench = Bench(lambda x: tf.map_fn(tf.tanh, x), [F(3, 2)])
    bench.run({"x": 2}, inputs={"a0": ["x", None]}, place={"map/TensorArrayV2_1": {"x": 1}})


def test_the_ops_of_a_tf1_array_stay_together():
    def model(x, order):
        raw = tf.raw_ops
        handle, flow = raw.TensorArrayV3(size=1, dtype=tf.float32, dynamic_size=True)
        for at in range(2):
            flow = raw.TensorArrayWriteV3(handle=handle, index=order[at], value=x, flow_in=flow)
        # These indices follow from split items, so the op that takes them cannot be placed.
        every = tf.range(raw.TensorArraySizeV3(handle=handle, flow_in=flow))
        return raw.TensorArrayGatherV3(handle=handle, indices=every, flow_in=flow, dtype=tf.float32)

    bench = Bench(model, [F(ROWS, WIDTH), N(2, make=lambda _: [1, 0])])
    bench.run({"s": 2}, inputs={"a0": ["s", None]}, place={"a1": {"s": 1}})


def test_a_placed_tensor_is_assigned_to_a_split_variable():
    def model(x):
        handle = variable(tf.zeros([ROWS, WIDTH]))
        return read_after(
            tf.raw_ops.AssignAddVariableOp(resource=handle, value=tf.tanh(x, "new")), handle
        )

    Bench(model, [F(ROWS, WIDTH)]).run(
        {"s": 2}, place={"new": {"s": 1}}, variables={"v": ["s", None]}
    )


def test_each_block_of_a_table_finds_its_own_ids_wherever_they_are_placed():
    def model(ids, rows):
        handle = variable(tf.zeros([20, 4]))
        return read_after(
            tf.raw_ops.ResourceScatterAdd(resource=handle, indices=ids, updates=rows), handle
        )

    layouts = {"inputs": {"a0": ["x"], "a1": ["x", None]}, "variables": {"v": [["y", "x"], None]}}
    Bench(model, [N(12, high=20), F(12, 4)]).run(
        {"x": 2, "y": 2}, **layouts, place={"a0": {"y": 1}}
    )


def test_a_placed_op_in_a_branch_gathers_from_devices_that_do_nothing_else():
    def model(x, flag):
        return tf.sin(tf.cond(flag > 0, lambda: tf.tanh(x), lambda: tf.cos(x)), "after")

    bench = Bench(model, [F(6, 4), N(low=1)])
    bench.run(
        {"x": 3},
        inputs={"a0": ["x", None]},
        place={key: {"x": 1} for key in ("Tanh", "Cos", "after")},
    )


def test_an_update_that_every_micro_batch_computes_alike_is_applied_once():
    def model(ids):
        ids = tf.sparse.from_dense(ids)
        shape = tf.raw_ops.SparseReshape(
            input_indices=ids.indices, input_shape=ids.dense_shape, new_shape=[-1, 4]
        )[1]
        handle = variable(tf.zeros([2]))
        return read_after(
            tf.raw_ops.AssignAddVariableOp(resource=handle, value=tf.cast(shape, tf.float32)),
            handle,
        )

    Bench(model, [N(6, 2)], dynamic=(6,)).run({"s": 1}, **batches(3))


def test_micro_batches_of_merged_rows_are_priced_when_there_are_none():
    bench = Bench(lambda x: tf.reshape(x, [-1, 2]), [F(2, 0, 2)], dynamic=(0,))
    outcome = bench.run(
        {"s": 2, "x": 2},
        inputs={"a0": ["x", None, None]},
        outputs={"out0": ["x", None]},
        **batches(2),
    )
    assert outcome.moved == outcome.plan.signatures[0].costs.communication == 0
