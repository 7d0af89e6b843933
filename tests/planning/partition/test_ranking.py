"""Sparse features split by batch, and tables split by rows: the traffic, answers and failures."""

import re

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import control_flow_util
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from dtx.report.building import build_report
from tests.rules.cases import sparse as sparse_cases
from tests.rules.cases.sparse import sparse
from tests.support.answers import gives
from tests.support.harness import Bench, F, In, N, running, variable

v1 = tf.compat.v1
X4, COUNTS = {"x": 4}, 700  # bytes
BY_BATCH = {"a0": ["x", "..."]}
BAGS, TABLE = N(32, 40, dtype="int64", high=400), F(400, 16)
SUMS = 3 * 32 * 16 * 4  # bytes, when each device sends every other its block of the pooled rows


def held(value, name="table"):
    """A variable that starts each call with this value."""
    handle = variable(value, name)
    return BaseResourceVariable(
        True, value.shape, value.dtype, handle, handle_name=name, unique_id=name
    )


def with_rows_split(bench, mesh=X4, axes="x", **sections):
    """The inputs after the first are fed to variables that are split alike."""
    inputs = BY_BATCH | {key: [axes, None] for key in bench.feed if key != "a0"}
    return bench.run(mesh, inputs=inputs, variables={"*": [axes, None]}, **sections)


def gathered(outcome):
    return [
        each.step.inputs[0].name
        for each in outcome.plan.signatures[0].costs.transfers
        if each.step.kind == "AllGather"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["weighted bags", "bags in sequences", "ragged sums", "StringNGrams", "sparse crosses"]
)
@pytest.mark.parametrize("dynamic", [(), (202,)])
def test_only_counts_cross_between_devices(name, dynamic):
    case = next(each for each in sparse_cases.CASES if each.name == name)
    records = In((202,), "string", make=case.inputs[0].make)

    def function(*operands):  # Sums, since an output's blocks would be evened out.
        results = tf.nest.flatten(case.function(*operands))
        return [tf.reduce_max(tf.strings.length(x) if x.dtype == tf.string else x) for x in results]

    outcome = Bench(function, [records, *case.inputs[1:]], dynamic=dynamic).run(X4, inputs=BY_BATCH)
    assert not outcome.fallbacks and not gathered(outcome)
    assert outcome.moved < 3 * COUNTS


def test_a_mask_asks_no_other_device_for_its_count():
    bench = Bench(lambda x: tf.reduce_sum(tf.boolean_mask(x, x[:, 0] > 0)), [F(30, 4)])
    assert bench.run(X4, inputs=BY_BATCH).moved == 2 * 3 * 4


def test_an_output_whose_size_depends_on_data_follows_the_block_rule():
    bench = Bench(lambda x: tf.boolean_mask(x, x > 0), [F(12, make=lambda _: np.arange(12) - 5.5)])
    blocks = bench.run(X4, inputs=BY_BATCH, outputs={"out0": ["x"]}).values[1]
    assert [len(blocks[f"out0_{device}"]) for device in range(4)] == [2, 2, 2, 0]


@pytest.mark.parametrize(
    "kept", [[0, 1, 2], [7]], ids=["as many, in other blocks", "one, which is stretched"]
)
def test_counts_that_meet_need_not_have_the_same_blocks(kept):
    def function(x):
        return tf.boolean_mask(x, tf.range(8) > 4) * tf.boolean_mask(
            x, x * 0 + np.isin(np.arange(8), kept) > 0
        )

    assert not Bench(function, [F(8)]).run(X4, inputs=BY_BATCH).fallbacks


@pytest.mark.parametrize("kept", [[0, 1, 2], [7]])
@pytest.mark.parametrize("width", [1, 6])
def test_an_operand_is_realigned_in_one_dimension_and_stretched_in_another(kept, width):
    def function(x, y):
        is_kept = tf.reduce_sum(y * 0, 1) + np.isin(np.arange(8), kept) > 0
        return tf.boolean_mask(x, tf.range(8) > 4) * tf.boolean_mask(y, is_kept)

    both = {"*": ["x", "y"]}
    bench = Bench(function, [F(8, 6), F(8, width)], dynamic=(1, 6))
    assert "AllGather" not in bench.run({"x": 2, "y": 2}, inputs=both, outputs=both).kinds


def test_an_operand_is_realigned_in_its_summed_dimension_and_stretched_in_its_batch():
    def function(x, y):
        is_kept = tf.reduce_sum(y * 0, [1, 2]) + np.arange(8) < 3
        pair = tf.boolean_mask(x, tf.range(8) > 4), tf.boolean_mask(y, is_kept)
        return tf.matmul(*(tf.transpose(each, [1, 0, 2]) for each in pair), transpose_a=True)

    bench = Bench(function, [F(8, 6, 2), F(8, 1, 2)], dynamic=(1, 6))
    assert not bench.run({"x": 2, "y": 2}, inputs={"*": ["x", "y", None]}).fallbacks


def rows_of(entries):
    return tf.RaggedTensor.from_value_rowids(
        entries.values, entries.indices[:, 0], entries.dense_shape[0], validate=False
    )


POOLINGS = {
    "mean": lambda ids, table: tf.nn.safe_embedding_lookup_sparse(table, sparse(ids)),
    "sqrtn": lambda ids, table: tf.nn.safe_embedding_lookup_sparse(
        table, sparse(ids), combiner="sqrtn"
    ),
    "weights": lambda ids, table: tf.nn.safe_embedding_lookup_sparse(
        table, sparse(ids), sparse_cases.floats(ids)
    ),
    "not filled": lambda ids, table: tf.nn.embedding_lookup_sparse(
        table, sparse(ids), None, combiner="sum"
    ),
    "ragged": lambda ids, table: tf.reduce_sum(tf.gather(table, rows_of(sparse(ids))), 1),
    "dense": lambda ids, table: tf.reduce_mean(tf.gather(table, ids), 1),
    "masked": lambda ids, table: tf.reduce_mean(
        tf.gather(table, ids) * tf.cast(ids > 9, tf.float32)[..., None], 1
    ),
    "dense weights": lambda ids, table: tf.reduce_sum(
        tf.gather(table, ids) * tf.cast(ids, tf.float32)[..., None], 1
    ),
    "segments": lambda ids, table: tf.math.segment_mean(
        tf.gather(table, sparse(ids).values), sparse(ids).indices[:, 0]
    ),
    "selected": lambda ids, table: tf.reduce_sum(
        tf.where((ids > 9)[..., None], tf.gather(table, ids), 0.0), 1
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", POOLINGS)
def test_rows_are_pooled_before_they_move(name):
    bench = Bench(lambda ids, table: POOLINGS[name](ids, held(table)), [BAGS, TABLE])
    outcome = with_rows_split(bench, outputs={"out0": ["x", None]})
    assert "ReduceScatter" in outcome.kinds and "Reply" not in outcome.kinds
    assert outcome.moved < 32 * 40 * 16 * 4 * 3 / 4  # as the rows themselves would
    whole = bench.run(
        X4, inputs={"a0": [None, None], "a1": ["x", None]}, variables={"*": ["x", None]}
    )
    assert whole.moved < 2 * SUMS + COUNTS


@pytest.mark.parametrize("shapes", [((8, 6), (8, 6)), ((1, 6), (8, 6)), ((8, 6), (8, 1))])
def test_dense_weights_broadcast_and_may_be_infinite(shapes):
    def function(ids, weights, table):
        return tf.reduce_sum(tf.gather(held(table), ids) * weights[..., None], 1)

    weights = F(
        *shapes[1], make=lambda w: np.where(np.arange(w.size).reshape(w.shape) == 3, np.inf, w)
    )
    bench = Bench(function, [N(*shapes[0], high=400), weights, TABLE], dynamic=(1, 6, 8))
    assert "ReduceScatter" in with_rows_split(bench).kinds


@pytest.mark.parametrize("layout", ["x,- x,- x,- table=x,-", "x,- x,- -,- table=-,-"])
def test_ids_that_are_stretched_to_none_are_still_checked(layout):
    def function(ids, weights, table):
        return tf.reduce_sum(tf.gather(held(table), ids) * weights[..., None], 1)

    table, none = np.float32([[1], [2], [3], [4]]), np.zeros((2, 0), "f")
    plan = gives(
        function,
        layout,
        [[[0, 1], [2, 3]], [[1, 1], [1, 2.0]], table, [[3], [11]]],
        [[[0], [3]], none, table, [[0], [0]]],
        [[[0], [4]], none, table, re.compile("an index is not in")],
    )
    assert "Bag" in {node.op for node in plan.function.graph.nodes}


def test_ids_that_are_stretched_are_looked_up_once():
    def function(ids, weights, table):
        return tf.reduce_sum(tf.gather(held(table), ids) * weights[..., None], 1)

    outcome = with_rows_split(Bench(function, [N(32, 1, high=400), F(32, 200), TABLE]))
    assert outcome.moved < 32 * (16 * 4 + 4) + COUNTS


@pytest.mark.parametrize("mesh", [{"x": 1, "y": 4}, {"x": 3, "y": 2}])
def test_entries_are_scattered_back_beside_a_split_of_their_columns(mesh):
    def function(x, weights):
        kept = tf.where(x[..., 0] > 0)
        return tf.scatter_nd(kept, tf.gather_nd(x, kept) @ weights, [4, 6, 5])

    inputs, outputs = BY_BATCH | {"a1": [None, "y"]}, {"out0": ["x", None, "y"]}
    assert (
        Bench(function, [F(4, 6, 3), F(3, 5)]).run(mesh, inputs=inputs, outputs=outputs).moved == 0
    )


def test_a_sparse_shape_must_declare_its_rows():
    def function(ids):
        entries = sparse(ids)
        return tf.raw_ops.SparseSlice(
            indices=entries.indices,
            values=entries.values,
            shape=[-1, 40],
            start=[0, 0],
            size=[32, 3],
        ).output_values

    with pytest.raises(tf.errors.InvalidArgumentError):
        Bench(function, [BAGS], reference=tf.identity).run(X4, compare=False, inputs=BY_BATCH)


def test_rows_that_are_not_added_up_go_only_to_who_asked():
    bench = Bench(lambda ids, table: tf.reduce_max(tf.gather(held(table), ids), 1), [BAGS, TABLE])
    assert with_rows_split(bench).kinds == ["Route", "Reply"]


def test_ragged_tensors_stay_split_where_they_broadcast():
    def function(ids):
        values = rows_of(sparse_cases.floats(ids))
        return tf.reduce_sum(values * tf.reduce_max(values, 1, keepdims=True), 1)

    outcome = Bench(function, [N(64, 200, dtype="int64", high=400)], dynamic=(64,)).run(
        X4, inputs=BY_BATCH
    )
    assert (
        outcome.moved < 64 * 200 * 4 / 2
    )  # A few rows start in a neighbour's block of the splits.


def test_the_rows_of_short_bags_move_instead_of_their_sums():
    bench = Bench(
        lambda ids, table: POOLINGS["mean"](ids, held(table)),
        [N(32, 1, dtype="int64", high=400), TABLE],
    )
    assert with_rows_split(bench).kinds == ["Route", "Reply"]


def test_the_parts_of_a_partitioned_table_stay_split_and_pool_together():
    def function(ids, *parts):
        return v1.nn.safe_embedding_lookup_sparse(
            [held(part, f"part_{at}") for at, part in enumerate(parts)], sparse(ids)
        )

    outcome = with_rows_split(Bench(function, [BAGS, F(134, 16), F(133, 16), F(133, 16)]))
    assert outcome.kinds == ["Route"] * 3 + ["ReduceScatter"]


@pytest.mark.parametrize("mesh, axes", [(X4, "x"), ({"x": 2, "y": 3}, ["y", "x"])])
def test_rows_go_only_to_who_asked(mesh, axes):
    outcome = with_rows_split(
        Bench(lambda ids, table: tf.gather(held(table), ids), [N(2000, high=400), TABLE]),
        mesh,
        axes,
    )
    assert outcome.kinds[:2] == ["Route", "Reply"]
    assert outcome.moved == pytest.approx(outcome.plan.signatures[0].costs.communication, rel=0.05)


@pytest.mark.parametrize("bad", [-1, 400])
@pytest.mark.parametrize("use", ["rows", "bag", "update"])
def test_an_id_out_of_range_fails(use, bad):
    def function(ids, table):
        table = held(table)
        if use == "update":
            return table.scatter_add(tf.IndexedSlices(tf.ones([32, 16]), ids[:, 0])).read_value()
        return tf.gather(table, ids) if use == "rows" else POOLINGS["not filled"](ids, table)

    bench = Bench(function, [BAGS, TABLE])
    bench.feed["a0"][-1, 0] = bad
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"an index is not in \[0, 400\)"):
        with_rows_split(bench)


def test_a_gradient_that_sorts_its_ids_still_checks_their_range():
    def function(ids, table):
        sums, rows = tf.raw_ops.SparseSegmentSumGradV2(
            grad=tf.ones([32, 16]), indices=ids, segment_ids=tf.range(32), dense_output_dim0=100
        )
        return held(table).scatter_add(tf.IndexedSlices(sums, rows)).read_value()

    bench = Bench(function, [N(32, high=100), TABLE])
    with_rows_split(bench)
    bench.feed["a0"][-1] = 100  # a row of the table, but beyond what the op allows
    with pytest.raises(tf.errors.InvalidArgumentError):
        with_rows_split(bench)


def trained(update, pool):
    def function(ids, table, slot):
        table, slot = held(table), held(slot * slot + 1, "slot")
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tanh(POOLINGS[pool](ids, table)))
        gradient = tape.gradient(loss, table)
        rows, places = tf.unique(gradient.indices)
        update(
            table, slot, rows, tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
        )
        return table.read_value(), slot.read_value()

    return tf.function(function, autograph=False)


def adagrad(table, slot, rows, sums):
    slot.scatter_add(tf.IndexedSlices(sums * sums, rows))
    table.scatter_sub(tf.IndexedSlices(sums / tf.sqrt(tf.gather(slot, rows)), rows))


def fused_adagrad(table, slot, rows, sums):
    tf.raw_ops.ResourceSparseApplyAdagrad(
        var=table.handle, accum=slot.handle, lr=0.1, grad=sums, indices=rows
    )


def adam(table, slot, rows, sums):
    slot.assign(slot * 0.9)
    slot.scatter_add(tf.IndexedSlices(sums * sums, rows))
    table.assign_sub(1 / tf.sqrt(slot))


@pytest.mark.parametrize("pool", ["mean", "dense"])
@pytest.mark.parametrize("update", [adagrad, fused_adagrad, adam])
def test_an_update_moves_each_gradient_once_and_never_the_table(update, pool):
    bench = Bench(
        trained(update, pool), [N(32, 8, dtype="int64", high=4000), F(4000, 16), F(4000, 16)]
    )
    outcome = with_rows_split(bench)
    assert not outcome.fallbacks
    assert outcome.moved < 2 * 32 * 8 * (64 + 24)


@pytest.mark.parametrize(
    "use",
    [
        lambda rows, places, x: rows,
        lambda rows, places, x: tf.size(rows),
        lambda rows, places, x: places,
        lambda rows, places, x: tf.gather(tf.cumsum(rows), places),
        lambda rows, places, x: tf.gather(rows + tf.range(tf.size(rows)), places),
        lambda rows, places, x: tf.gather(
            tf.math.unsorted_segment_sum(x, places, tf.size(rows)), places
        ),
        lambda rows, places, x: tf.gather(x, places),
        lambda rows, places, x: tf.reduce_sum(rows),
    ],
)
def test_a_unique_stays_exact_wherever_that_shows(use):
    outcome = Bench(lambda x: use(*tf.unique(x), x), [N(24, high=7)]).run(X4, inputs=BY_BATCH)
    assert outcome.fallbacks[0] == "Unique"


def decoded(records):
    return tf.map_fn(
        lambda each: tf.image.resize(tf.io.decode_png(each, 3), [4, 4]),
        records,
        fn_output_signature=tf.float32,
    )


@pytest.mark.parametrize("is_old", [False, True])
def test_each_device_runs_its_own_iterations_of_a_map(is_old, monkeypatch):
    pictures = [
        tf.io.encode_png(np.full((3 + at, 5, 3), 9 * at, np.uint8)).numpy() for at in range(6)
    ]
    with monkeypatch.context() as patch:
        patch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", not is_old)
        bench = Bench(
            decoded, [In((6,), "string", make=lambda _: np.array(pictures, object))], dynamic=(6,)
        )
    outcome = bench.run(X4, inputs=BY_BATCH)
    assert outcome.moved == 0
    assert (
        max(outcome.plan.signatures[0].costs.flops)
        < 0.3 * bench.plan({"x": 1}).signatures[0].costs.flops[0]
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.scan(lambda total, row: total + row, x),
        lambda x: tf.map_fn(
            lambda pair: pair[0] + tf.gather(x, pair[1]),
            (x, tf.range(7)[::-1]),
            fn_output_signature=tf.float32,
        ),
        lambda x: tf.map_fn(lambda row: row - tf.reduce_mean(x, 0), x),
    ],
    ids=["iterations depend on each other", "one reads another row", "one reads all rows"],
)
def test_a_loop_that_needs_other_rows_gets_them(function):
    assert Bench(function, [F(7, 5)]).run(X4, inputs=BY_BATCH).moved


def test_a_split_that_saves_nothing_is_named_where_it_ends():
    def function(x, w):
        return tf.cast(tf.unique(x)[0], tf.float32)[:, None] * w[:1] @ w

    def warnings(bench):
        found = build_report(bench.plan(X4, inputs=BY_BATCH)).warnings
        return [each.message for each in found if each.code == "idle-split"]

    ended, kept = Bench(function, [N(64), F(32, 32)]), Bench(tf.matmul, [F(64, 32), F(32, 32)])
    (message,) = warnings(ended)
    assert "100% of the original's work. It ends at Unique (Unique)" in message
    assert not warnings(kept)


def given(array):
    array = np.array(array)
    return In(
        array.shape, "string" if array.dtype == object else array.dtype.name, make=lambda _: array
    )


def scattered(name, indices, updates):
    target = held(tf.zeros([8]))
    with tf.control_dependencies(
        [getattr(tf.raw_ops, name)(resource=target.handle, indices=indices, updates=updates)]
    ):
        return target.read_value()


def partitioned_twice(p, a, b):
    first, second = (tf.dynamic_partition(x[x > 0], p[p < 2], 2)[0] for x in (a, b))
    return first * second


LOWER = np.tril(np.ones((8, 8), bool))
TRAPS = {
    "coordinates as ids": (
        lambda x: tf.math.unsorted_segment_sum(tf.where(x) * 0 + 1, tf.where(x), 8),
        LOWER,
    ),
    "coordinates as rows": (lambda x, table: tf.gather(table, tf.where(x)), LOWER, np.arange(8.0)),
    "coordinates as updates": (lambda x: scattered("ResourceScatterAdd", tf.where(x), 1.0), LOWER),
    "updates in the order of a unique": (
        lambda x, w: scattered("ResourceScatterUpdate", tf.unique(x)[0], w),
        [7, 5, 7, 1, 5, 3, 1, 7],
        np.float32([1, 2, 3, 4]),
    ),
    "zeros of both signs": (
        lambda x: (lambda u, at: tf.gather(1 / u, at) > 0)(*tf.unique(x)),
        [0, 1, -0.0, 2, 3, 4, 5, 6],
    ),
    "one partition of two counts": (
        partitioned_twice,
        np.int32([0, 9] * 4),
        [1, 2, 3, 4, 0, 0, 0, 0],
        [1, 0, 3, 4, 0, 0, 0, 8],
    ),
    "splits as segments": (
        lambda s, t: tf.math.unsorted_segment_sum(
            tf.gather(held(t), tf.range(5)), tf.strings.split(s).row_splits, 9
        ),
        np.array([b"a b", b"", b"c", b"d"], object),
        np.ones((8, 2), np.float32),
    ),
    "padded n-grams": (
        lambda s: tf.strings.ngrams(tf.strings.split(s), 2, pad_values="_").row_lengths(),
        np.array([b"", b"", b"a b", b"c"], object),
    ),
    "a mask inside compiled code": (
        tf.function(lambda x: tf.boolean_mask(x, x[:, 0] > 2) * 2, jit_compile=True),
        np.arange(16.0).reshape(8, 2),
    ),
}


@pytest.mark.parametrize("name", TRAPS)
def test_what_only_looks_like_a_devices_own(name):
    function, *arrays = TRAPS[name]
    split = {"*": ["x", "..."]}
    bench = Bench(function, list(map(given, arrays)))
    bench.run(
        X4, inputs=split, outputs=split, variables=split if bench.analysis.model.weights else {}
    )


def test_the_id_of_an_entry_that_is_dropped_is_still_checked():
    def function(ids, segments, table):
        return tf.math.unsorted_segment_sum(tf.gather(held(table), ids), segments, 4)

    bench = Bench(function, [N(8), given([0, 1, 2, -1, 3, 3, 2, 1]), F(8, 4)])
    bench.feed["a0"][3] = 99
    with pytest.raises(tf.errors.InvalidArgumentError, match="an index is not in"):
        bench.run(X4, inputs={"a0": ["x"], "a1": ["x"]})


@pytest.mark.parametrize("filters", [True, False])
def test_rows_stay_split_through_a_branch_that_may_drop_some(filters):
    def function(x, flag):
        return tf.reduce_sum(
            tf.tanh(tf.cond(flag, lambda: tf.boolean_mask(x, x[:, 0] > 0), lambda: x))
        )

    assert not gathered(Bench(function, [F(12, 5), given(filters)]).run(X4, inputs=BY_BATCH))


def test_a_sparse_input_joins_a_batch_that_is_split():
    def function(x, indices, values, shape, table):
        return tf.concat(
            [x, tf.nn.safe_embedding_lookup_sparse(table, tf.SparseTensor(indices, values, shape))],
            1,
        )

    parts = given([[0, 0], [0, 1], [3, 0], [7, 2]]), given([5, 1, 2, 2]), given([8, 3])
    outcome = Bench(function, [F(8, 2), *parts, TABLE]).run(X4, inputs=BY_BATCH)
    assert not outcome.fallbacks and outcome.plan.layout(
        outcome.plan.signatures[0].outputs["out0"]
    ).axes == ("x",)


def test_a_device_without_rows_fills_none_under_grappler():
    bench = Bench(
        lambda ids: sparse_cases.ragged_filled(ids)[0], [N(7, 5, dtype="int64")], dynamic=(5,)
    )
    plan = bench.plan({"x": 2, "y": 3}, inputs={"a0": [["y", "x"], None]}, outputs={"out0": ["x"]})
    with running(plan, "optimised") as call:
        np.testing.assert_array_equal(call(bench.feed)[0]["out0"], bench.expected[0])


def weighted(ids, weights, table):
    return tf.reduce_sum(tf.gather(held(table), ids) * weights[..., None], 1)


@pytest.mark.parametrize("dynamic", [(), (7, 41)])
@pytest.mark.parametrize(
    ("ids", "rows"),
    [
        ([None, "x"], None),
        ([None, "x"], "x"),
        ([None, "x"], "y"),
        (["y", "x"], None),
        (["y", "x"], "x"),
        (["y", "x"], "y"),
    ],
)
def test_a_dense_bag_that_is_split_along_its_length_sums_its_own_entries(ids, rows, dynamic):
    bench = Bench(weighted, [N(7, 41, high=400), F(7, 41), TABLE], dynamic=dynamic)
    layouts = {"a0": ids, "a1": ids, "a2": [rows, None]}
    outcome = bench.run({"x": 4, "y": 2}, inputs=layouts, variables={"*": [rows, None]})
    assert not gathered(outcome) and "AllToAll" not in outcome.kinds
    if rows is None:
        assert outcome.kinds == ["AllReduce"]


FED_SEGMENTS = N(90, high=9, make=np.sort)
BY_FED_SEGMENTS = {
    "sum": lambda table, ids, segments: tf.math.segment_sum(tf.gather(table, ids), segments),
    "mean": lambda table, ids, segments: tf.math.segment_mean(tf.gather(table, ids), segments),
    "root": lambda table, ids, segments: tf.sparse.segment_sqrt_n(table, ids, segments, 11),
}


@pytest.mark.parametrize("name", BY_FED_SEGMENTS)
@pytest.mark.parametrize("layout", [[None, None], ["y", None], [None, "y"]])
@pytest.mark.parametrize("dynamic", [(), (90,)])
def test_a_bag_with_fed_segments_is_split_by_its_entries(name, layout, dynamic):
    def function(ids, segments, table):
        return BY_FED_SEGMENTS[name](held(table), ids, segments)

    bench = Bench(function, [N(90, high=400), FED_SEGMENTS, TABLE], dynamic=dynamic)
    layouts = {"a0": ["x"], "a1": ["x"], "a2": layout}
    outcome = bench.run({"x": 4, "y": 2}, inputs=layouts, variables={"*": layout})
    assert not outcome.fallbacks and not {"a0", "a1"} & set(gathered(outcome))
    with running(outcome.plan) as call, pytest.raises(tf.errors.InvalidArgumentError):
        call(bench.feed | {"a1": np.roll(bench.feed["a1"], 23)})


CROSSES = {
    "dense": lambda a, b: tf.sparse.to_dense(tf.sparse.cross_hashed([a, b], 50)),
    "sparse": lambda a, b: tf.sparse.to_dense(tf.sparse.cross([tf.sparse.from_dense(a), b]), "-"),
    "ragged": lambda a, b: tf.ragged.cross([tf.strings.split(a[:, 0], "1"), b]).to_tensor(),
}


@pytest.mark.parametrize("name", CROSSES)
def test_features_that_are_fed_apart_are_crossed_by_batch(name):
    bench = Bench(CROSSES[name], [In((9, 2), "string"), In((9, 3), "string")], dynamic=(9,))
    outcome = bench.run(X4, inputs={"*": ["x", None]})
    assert not outcome.fallbacks and not gathered(outcome) and outcome.moved < COUNTS
    with running(outcome.plan) as call, pytest.raises(tf.errors.InvalidArgumentError):
        call(bench.feed | {"a1": bench.feed["a1"][:8]})


def test_splits_that_do_not_end_at_the_values_fail_as_in_the_original():
    def function(values, lengths):
        ragged = tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
        return ragged.to_sparse().indices

    bench = Bench(function, [F(12), N(4, dtype="int64", low=3, high=4)])
    outcome = bench.run(X4, inputs={"*": ["x"]})
    assert not outcome.fallbacks
    with running(outcome.plan) as call, pytest.raises(tf.errors.InvalidArgumentError):
        call(bench.feed | {"a1": np.array([3, 3, 3, 2])})
