"""A tensor moves where it is smallest, and cheap ops run again on what has arrived."""

import numpy as np
import pytest
import tensorflow as tf

from tests.rules.ops.test_rules import CASES
from tests.support.harness import Bench, F, N, assert_traffic_is_reported

X4 = {"x": 4}
ROWS = ["x", None]
CODEBOOK = np.linspace(-1, 1, 16, dtype=np.float32)


def moved(outcome):
    assert_traffic_is_reported(outcome)
    assert not outcome.fallbacks
    return outcome.moved


def scaled(codes):
    return tf.cast(codes, tf.float32) * tf.range(8.0)


def nibbles(codes):
    pairs = tf.stack([tf.bitwise.bitwise_and(codes, 15), tf.bitwise.right_shift(codes, 4)], -1)
    return tf.reshape(pairs, [16, 16])


DEQUANTISERS = {
    "int8": scaled,
    "packed": lambda codes: (tf.cast(nibbles(codes), tf.float32) - 8) / 7,
    "codebook": lambda codes: tf.gather(CODEBOOK, tf.cast(nibbles(codes), tf.int32)),
    "quint8": lambda codes: tf.quantization.dequantize(tf.bitcast(codes, tf.quint8), -1.0, 1.0),
}


@pytest.mark.parametrize("name", DEQUANTISERS)
def test_quantised_weights_move_as_their_codes_and_once_for_all_users(name):
    def function(x, codes):
        w = DEQUANTISERS[name](codes)
        return tf.matmul(tf.tanh(x @ w), w, transpose_b=True)

    bench = Bench(function, [F(512, 16), N(16, 8, dtype="uint8", high=255)])
    outcome = bench.run(X4, inputs={"a0": ROWS, "a1": ROWS}, outputs={"out0": ROWS})
    assert moved(outcome) == 3 * 16 * 8


def test_a_conflict_is_decided_at_the_size_of_the_codes():
    """As floats, the weight would be dearer to move than the batch and its partial sums."""
    bench = Bench(lambda x, codes: x @ scaled(codes), [F(16, 64), N(64, 8, dtype="int8")])
    assert moved(bench.run(X4, inputs={"a0": ROWS, "a1": ROWS})) == 3 * 64 * 8


def test_the_layouts_show_an_op_as_it_runs():
    bench = Bench(lambda x, codes: x @ scaled(codes), [F(512, 16), N(16, 8, dtype="int8")])
    held = bench.plan(X4, inputs={"a0": ROWS, "a1": ROWS}).signatures[0].partitioned.held
    assert [each.sharding.axes for value, each in held.items() if value.name == "Cast"] == [()]


def test_a_pinned_tensor_moves_as_it_is():
    spec = {"tensors": {"mul": ROWS}}
    bench = Bench(lambda x, c: x @ scaled(c), [F(512, 16), N(16, 8, dtype="int8")], spec=spec)
    outcome = bench.run(X4, inputs={"a0": ROWS, "a1": ROWS}, outputs={"out0": ROWS}, **spec)
    assert moved(outcome) == 3 * 16 * 8 * 4


def test_the_codes_are_gathered_before_a_loop():
    def function(x, codes):
        w = scaled(codes)
        return tf.while_loop(lambda i, _: i < 5, lambda i, h: (i + 1, tf.tanh(h @ w)), (0, x))[1]

    bench = Bench(function, [F(512, 8), N(8, 8, dtype="int8")])
    plan = bench.run(X4, inputs={"a0": ROWS, "a1": ROWS}, outputs={"out0": ROWS}).plan
    assert plan.signatures[0].costs.communication == 3 * 8 * 8


def rotated(heads):
    first, second = tf.split(heads, 2, -1)
    return heads * 0.6 + tf.concat([-second, first], -1) * 0.8


@pytest.mark.parametrize("before_repeating", [tf.identity, rotated])
@pytest.mark.parametrize("dynamic", [(), (5,)])
@pytest.mark.parametrize(("key_heads", "devices"), [(2, 8), (1, 4), (2, 4)])
def test_each_device_fetches_only_the_key_head_of_its_queries(
    before_repeating, dynamic, key_heads, devices
):
    def scores(queries, keys):
        heads = before_repeating(tf.reshape(keys, [-1, key_heads, 16]))
        return tf.einsum("qhe,khe->hqk", queries, tf.repeat(heads, 8 // key_heads, 1))

    bench = Bench(scores, [F(5, 8, 16), F(5, key_heads * 16)], dynamic=dynamic)
    outcome = bench.run({"x": devices}, inputs={"a0": [None, "x", None], "a1": [None, "x"]})
    assert moved(outcome) == 5 * (devices * 16 - key_heads * 16) * 4


@pytest.mark.parametrize("dynamic", [(), (64,)])
@pytest.mark.parametrize(("length", "step"), [(5, 1), (6, 2), (6, 4)])
def test_sliding_windows_of_a_padded_sequence_take_one_halo(dynamic, length, step):
    def windows(x):
        padded = tf.pad(x, [[length - step, 0], [0, 0]])
        return tf.signal.frame(padded, length, step, axis=0)

    outcome = Bench(windows, [F(64, 3)], dynamic=dynamic).run(X4, inputs={"a0": ROWS})
    assert moved(outcome) == 3 * (length - step) * 3 * 4


def test_a_halo_is_taken_before_rows_are_repeated_or_widened():
    def function(x, w):
        large = tf.image.resize(tf.cast(x, tf.float32), [32, 8], "nearest")
        return tf.nn.conv2d(large, w, 1, "SAME")

    bench = Bench(function, [N(1, 16, 4, 3, dtype="uint8"), F(3, 3, 3, 2)])
    outcome = bench.run(X4, inputs={"a0": [None, "x", None, None]})
    assert moved(outcome) <= 6 * 8 * 3 * 4 // 2


def test_a_transfer_that_others_need_is_not_counted_as_saved():
    def function(x):
        padded = tf.pad(x, [[8, 0], [0, 0]])
        return padded, padded[2:]

    outcome = Bench(function, [F(64, 3)]).run(X4, inputs={"a0": ROWS})
    assert outcome.kinds == ["Exchange", "Exchange"]
    assert all(
        each.step.inputs[0].name != "a0" for each in outcome.plan.signatures[0].costs.transfers[1:]
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_every_op_gives_the_same_when_it_runs_again_for_a_halo(case):
    """Padding before the op moves data, so the planner tries to take the halo from before that."""
    lead = case.inputs[case.lead]
    if case.reference or not lead.shape or lead.shape[0] < 3 or lead.dtype != "float32":
        pytest.skip("it has no rows of floats to shift")

    def function(*operands):
        operands = list(operands)
        operands[case.lead] = tf.roll(operands[case.lead], 2, 0)
        results = tf.nest.flatten(case.function(*operands))
        return [tf.roll(each, -2, 0) if each.shape.rank else each for each in results]

    def unrolled(drawn):
        return np.roll(lead.make(drawn) if lead.make else drawn, -2, 0)

    inputs = list(case.inputs)
    inputs[case.lead] = F(*lead.shape, low=lead.low, high=lead.high, make=unrolled)
    outcome = Bench(function, inputs).run(X4, inputs={f"a{case.lead}": ["x", "..."]})
    assert_traffic_is_reported(outcome)
