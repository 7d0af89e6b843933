"""Lookups in like tables exchange their ids together."""

import pytest
import tensorflow as tf

import dtx
from dtx import bounds
from dtx.planning import plan as planning
from tests.support.harness import Bench, F, N, build, variable

ROWS = (9, 5, 12, 1, 9, 7)
BY_ROWS = {"inputs": {"a0": ["x", "..."]}, "variables": {"t*": ["x", None]}}


def tables_of(values):
    return [variable(value, f"t{number}") for number, value in enumerate(values)]


def gather(table, ids):
    return tf.raw_ops.ResourceGather(resource=table, indices=ids, dtype=tf.float32)


def each_table(ids, *values):
    pairs = enumerate(zip(tables_of(values), ROWS, strict=False))
    return [gather(table, ids[:, at] % rows) for at, (table, rows) in pairs]


def side_by_side(ids, *values):
    return tf.concat(each_table(ids, *values), -1)


def bench_of(function, batch=(7,), **options):
    ids = N(batch[0], len(ROWS), *batch[1:], high=50)
    return Bench(function, [ids, *(F(rows, 3) for rows in ROWS)], **options)


@pytest.mark.parametrize("batch", [(8,), (1,), (0,), (11, 2)], ids=str)
@pytest.mark.parametrize("mesh", [{"x": 4}, {"y": 2, "x": 3}], ids=str)
def test_one_route_and_one_reply_serve_all_tables(mesh, batch):
    outcome = bench_of(side_by_side, batch, dynamic=(11,)).run(mesh, **BY_ROWS)
    assert outcome.kinds == (["Route", "Reply"] if batch[0] else [])


@pytest.mark.parametrize("layout", [["x", None, None], ["x", None, "y"], ["x", "y", None]], ids=str)
def test_ids_that_are_columns_of_one_tensor_are_not_sliced_one_by_one(layout):
    def by_columns(ids, *values):
        pairs = zip(tables_of(values), (4, 0, -1, 2, 2, 1), strict=True)
        found = [gather(table, ids[:, column]) for table, column in pairs]
        return tf.concat(found, -1) + tf.cast(ids[:, 0, :, None], tf.float32)

    bench = Bench(by_columns, [N(7, 6, 3, high=9), *[F(9, 2)] * 6], dynamic=(7,))
    outcome = bench.run({"x": 3, "y": 2}, **(BY_ROWS | {"inputs": {"a0": layout}}))
    steps = outcome.plan.signatures[0].partitioned.program.steps
    if layout[1] is None:
        assert sum(step.node.op == "StridedSlice" for step in steps) == 1


def test_the_same_bytes_move(monkeypatch):
    bench = bench_of(side_by_side, (16,))
    grouped = bench.run({"x": 4}, **BY_ROWS)
    monkeypatch.setattr(planning, "group_lookups", lambda *_: False)
    apart = bench.run({"x": 4}, **BY_ROWS)
    assert apart.kinds.count("Route") == len(ROWS) and grouped.moved == apart.moved


def test_a_lookup_whose_ids_come_from_another_stays_behind_it():
    def chained(ids, *values):
        last, found = variable(values[-1], "tail"), each_table(ids, *values[:-1])
        return tf.concat([*found, gather(last, tf.argmax(found[0], 1, tf.int32))], 1)

    outcome = bench_of(chained).run({"x": 4}, **BY_ROWS)
    assert outcome.kinds == ["Route", "Reply"] * 2


def test_lookups_for_different_outputs_stay_apart_since_a_call_may_fetch_only_one():
    assert bench_of(each_table).run({"x": 4}, **BY_ROWS).kinds.count("Route") == len(ROWS)


@pytest.mark.parametrize("bad", [-1, 5])
def test_an_id_outside_its_own_table_fails_though_it_is_inside_another(bad):
    def unchecked(ids, *values):
        return tf.add_n([gather(table, ids[:, at]) for at, table in enumerate(tables_of(values))])

    inputs = [N(7, len(ROWS), high=1), *(F(rows, 3) for rows in ROWS)]
    bench = Bench(unchecked, inputs)
    ids = bench.feed["a0"].copy()
    ids[3, 1] = bad
    with pytest.raises(tf.errors.InvalidArgumentError, match="not in"):
        bench.run({"x": 4}, feed=bench.feed | {"a0": ids}, **BY_ROWS)


def test_too_many_pairs_of_devices_are_refused_with_the_way_out(tmp_path, monkeypatch):
    graph_def, outputs = build(side_by_side, bench_of(side_by_side).inputs)
    (tmp_path / "m.pb").write_bytes(graph_def.SerializeToString())
    monkeypatch.setattr(bounds, "MAX_ROUTED_PAIRS", 31)
    with pytest.raises(dtx.InputError, match=r"32 pairs .* Pin the smaller tables"):
        dtx.expand(tmp_path / "m.pb", tmp_path / "out", mesh="x=4", spec=BY_ROWS, fetch=outputs)
