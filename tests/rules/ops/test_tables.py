"""Lookup tables that are split by key, or that the devices of a process share."""

import re

import numpy as np
import pytest
import tensorflow as tf

from dtx.errors import SpecError
from dtx.planning.topology import Topology
from dtx.rules.helpers.key_hashing import KEY_BUCKETS, buckets_of
from tests.support.harness import Bench, F, N, assert_traffic_is_reported, op

raw = tf.raw_ops
MESH = {"x": 2, "y": 3}
LARGE = {"t": 10**6}
LAYOUTS = [["x"], ["y"], [["y", "x"]], "replicated"]


def as_type(numbers, dtype):
    return tf.as_string(numbers) if dtype == tf.string else tf.cast(numbers, dtype)


def new_table(kind, key_dtype, value_dtype, **attrs):
    create = getattr(raw, kind)
    return create(key_dtype=key_dtype, value_dtype=value_dtype, shared_name="t", name="t", **attrs)


def in_turn(*steps):
    results = []
    for step in steps:
        with tf.control_dependencies(tf.nest.flatten(results[-1:])):
            results.append(step())
    return [each for each in tf.nest.flatten(results) if isinstance(each, tf.Tensor)]


def sorted_entries(table, key_dtype, value_dtype):
    keys, values = raw.LookupTableExportV2(table_handle=table, Tkeys=key_dtype, Tvalues=value_dtype)
    numbers = tf.strings.to_number(keys, tf.int64) if key_dtype == tf.string else keys
    order = tf.argsort(numbers)
    return tf.gather(keys, order), tf.gather(values, order)


def fixed(key_dtype, value_dtype, entries=9):
    def function(asked):
        table = new_table("HashTableV2", key_dtype, value_dtype)
        keys = tf.range(entries) * 3 - 6
        values, default = as_type(keys + 100, value_dtype), as_type(-1, value_dtype)
        return in_turn(
            lambda: op("LookupTableImportV2")(table, as_type(keys, key_dtype), values),
            lambda: op("LookupTableFindV2")(table, as_type(asked, key_dtype), default),
            lambda: op("LookupTableSizeV2")(table),
            lambda: sorted_entries(table, key_dtype, value_dtype),
        )

    return function


def changing(key_dtype):
    def function(written, rows, asked, defaults):
        table = new_table("MutableHashTableOfTensorsV2", key_dtype, tf.float32, value_shape=[2])
        written, asked = as_type(written, key_dtype), as_type(asked, key_dtype)
        return in_turn(
            lambda: op("LookupTableInsertV2")(table, written, rows),
            lambda: op("LookupTableFindV2")(table, asked, [7.0, 8.0]),
            lambda: op("LookupTableRemoveV2")(table, asked[0]),
            lambda: op("LookupTableFindV2")(table, asked, defaults),
            lambda: op("LookupTableSizeV2")(table),
            lambda: sorted_entries(table, key_dtype, tf.float32),
        )

    return function


def run_with_random_layouts(bench, layout, rounds=3, **sections):
    rng = np.random.default_rng(5)
    for _ in range(rounds):
        layouts = bench.random_layouts(MESH, rng) | {"variables": {"t": layout}}
        outcome = bench.run(MESH, **layouts, **sections)
        assert not [
            name for name in outcome.fallbacks if re.search("Table(Find|Size|Export)", name)
        ]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    ("key_dtype", "value_dtype"),
    [(tf.string, tf.int64), (tf.int64, tf.string), (tf.int32, tf.float32)],
    ids=lambda dtype: dtype.name,
)
def test_an_immutable_table_answers_alike_in_any_layout(key_dtype, value_dtype, layout):
    bench = Bench(fixed(key_dtype, value_dtype), [N(5, 7, low=-8, high=20)], dynamic=(5,))
    run_with_random_layouts(bench, layout)


@pytest.mark.parametrize("shape", [(), (0,), (1,)])
def test_most_blocks_may_be_empty_and_so_may_the_keys(shape):
    bench = Bench(fixed(tf.int64, tf.int64, entries=1), [N(*shape, low=-6, high=-5)])
    bench.run(MESH, variables={"t": [["x", "y"]]})


@pytest.mark.slow
@pytest.mark.parametrize("assume", [{}, LARGE], ids=["copied", "shared"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("key_dtype", [tf.string, tf.int64], ids=lambda dtype: dtype.name)
def test_the_last_insert_of_a_key_wins_in_any_layout(key_dtype, layout, assume):
    inputs = [N(5, 7, high=20), F(5, 7, 2), N(4, 3, high=25), F(4, 3, 2)]
    bench = Bench(changing(key_dtype), inputs, dynamic=(5, 4), topology=Topology(processes=2))
    run_with_random_layouts(bench, layout, rounds=2, assume=assume)


def lookups(asked):
    return fixed(tf.int64, tf.int64)(asked)[:2]


@pytest.mark.parametrize("layout", [["x", "y"], [None, "y"], "replicated"], ids=str)
@pytest.mark.parametrize(("processes", "holders"), [(1, [0]), (2, [0, 3]), (6, list(range(6)))])
def test_a_process_holds_a_large_table_once(processes, holders, layout):
    bench = Bench(lookups, [N(5, 7, dtype="int64")], topology=Topology(processes))
    outcome = bench.run(MESH, inputs={"a0": layout}, assume=LARGE)
    assert_traffic_is_reported(outcome)
    assert np.flatnonzero(outcome.plan.device_weight_bytes > 10**7).tolist() == holders
    assert ("SharedLookup" in outcome.kinds) == (processes < 6)


def test_a_small_table_is_copied_and_moves_nothing():
    outcome = Bench(lookups, [N(6, 7, dtype="int64")]).run(MESH, inputs={"a0": ["x", "y"]})
    assert outcome.moved == 0


@pytest.mark.parametrize("layout", ["replicated", ["x"]], ids=str)
@pytest.mark.parametrize("loop", ["while", "map"])
def test_a_table_is_used_in_a_loop(loop, layout):
    def function(asked):
        table = new_table("MutableHashTableV2", tf.int64, tf.int64)
        keys = tf.range(20, dtype=tf.int64)
        missing = tf.constant(0, tf.int64)

        def find(keys):
            return op("LookupTableFindV2")(table, keys, missing)

        with tf.control_dependencies([op("LookupTableInsertV2")(table, keys, keys * 7 % 20)]):
            if loop == "map":
                return tf.map_fn(find, asked)
            turn = lambda step, keys: (step + 1, tf.ensure_shape(find(keys), asked.shape))  # noqa: E731
            return tf.while_loop(lambda step, _: step < 3, turn, (0, asked))[1]

    bench = Bench(function, [N(6, 4, dtype="int64", high=20)])
    bench.run(MESH, inputs={"a0": ["x", "y"]}, variables={"t": layout}, assume=LARGE)


def test_the_keys_of_a_filter_are_looked_up_in_a_split_table():
    def function(asked):
        return fixed(tf.string, tf.int64)(tf.boolean_mask(asked, asked > 2))[0]

    bench = Bench(function, [N(9, 4, high=12)])
    for layout in LAYOUTS:
        bench.run(MESH, inputs={"a0": ["x", None]}, variables={"t": layout}, assume=LARGE)


def test_values_that_do_not_fit_their_keys_fail_as_in_the_original():
    inputs = [N(2, 3), F(2, 3, 2), N(4, 3), F(4, 3, 2)]
    bench = Bench(changing(tf.int64), inputs, dynamic=(2, 3))
    feed = bench.feed | {"a0": bench.feed["a0"].T}
    with pytest.raises(tf.errors.InvalidArgumentError, match="do not fit the keys"):
        bench.run(MESH, feed=feed, variables={"t": ["x"]})


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"variables": {"t": ["x", "y"]}}, r"by key alone. Write \[x\]"),
        ({"variables": {"t": ["x"]}, "stages": {"axis": "x"}}, "places ops"),
        ({"variables": {"tt": ["x"]}}, "matches no variable"),
    ],
)
def test_a_layout_that_a_table_cannot_have_is_refused(sections, message):
    with pytest.raises(SpecError, match=message):
        Bench(lookups, [N(5, dtype="int64")]).plan(MESH, **sections)


def test_the_hash_is_that_of_saved_states():
    words = np.array([b"", b"user-1", "né".encode()], object)
    assert (
        buckets_of(words).tolist()
        == tf.strings.to_hash_bucket_fast(words, KEY_BUCKETS).numpy().tolist()
    )
    assert buckets_of(np.array([0, 1, -1, 2**62])).tolist() == [0, 40503, 25032, 16384]
    spread = np.bincount(buckets_of(np.arange(4000) * 4096) * 4 // KEY_BUCKETS)
    assert spread.min() > 950
