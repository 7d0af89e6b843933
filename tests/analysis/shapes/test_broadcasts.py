"""One mask serves a whole batch, and allowing for that moves nothing when each row has its own."""

import numpy as np
import pytest
import tensorflow as tf

from dtx.ir.requirements import WAY_OUT
from dtx.planning.plan import make_plan
from dtx.spec import read_spec
from tests.support.answers import Expanded, ramp
from tests.support.harness import assert_close, held_to, running

WEIGHT = np.eye(4, dtype="float32")[::-1] / 2


def dense(x):
    return tf.reshape(tf.reshape(x, [-1, 4]) @ WEIGHT, tf.shape(x))


def masked_dense(x, mask):
    return tf.reshape(tf.reshape(x * mask[..., None], [-1, 4]) @ WEIGHT, tf.shape(x))


def heads(x):
    return tf.transpose(tf.reshape(dense(x), [tf.shape(x)[0], -1, 2, 2]), [0, 2, 1, 3])


def merged(attended, x):
    return x + dense(tf.reshape(tf.transpose(attended, [0, 2, 1, 3]), [tf.shape(x)[0], -1, 4]))


def attention(x, mask):
    for _ in range(2):
        scores = tf.matmul(heads(x), heads(x), transpose_b=True) + mask[:, None, None]
        x = merged(tf.nn.softmax(scores) @ heads(x), x)
    return x


def attention_over_flat_heads(x, mask):
    batch, length = tf.shape(x)[0], tf.shape(x)[1]
    flat = tf.reshape(heads(x), [batch * 2, length, 2])
    scores = (
        tf.reshape(tf.matmul(flat, flat, transpose_b=True), [batch, 2, length, length])
        + mask[:, None, None]
    )
    attended = tf.reshape(tf.nn.softmax(scores), [-1, length, length]) @ flat
    return merged(tf.reshape(attended, [batch, 2, length, 2]), x)


def recurrent(x, mask):
    def step(at, state):
        return at + 1, tf.where(mask[:, at, None] > 0.2, tf.tanh(state @ WEIGHT + x[:, at]), state)

    return tf.while_loop(lambda at, _: at < tf.shape(x)[1], step, (0, x[:, 0]))[1]


def branching(x, mask):
    return dense(
        tf.cond(tf.shape(x)[1] > 1, lambda: masked_dense(x, mask), lambda: x * mask[..., None]) + x
    )


def gradient_of(function):
    return lambda x, mask: tf.gradients(tf.square(function(x, mask)), x)[0]


MODELS = {
    "dense": masked_dense,
    "attention": attention,
    "flat heads": attention_over_flat_heads,
    "loop": recurrent,
    "branch": branching,
    "gradient of a product": gradient_of(lambda x, mask: x * mask[..., None]),
    "gradient of attention": gradient_of(attention),
}


def feed(batch, rows_of_mask, length):
    return np.sin(ramp(batch, length, 4)), np.cos(ramp(rows_of_mask, length))


FEEDS = [feed(4, 4, 5), feed(5, 1, 3), feed(1, 1, 2)]


def assert_answers(expanded, plan, feeds):
    with running(plan) as call:
        for each in feeds:
            want = expanded.original(each)
            for got, expected in held_to(plan, "y", want, *call(each)[:2]):
                assert_close(got, expected, want)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_mask_may_have_one_row(name):
    expanded = Expanded(MODELS[name], "x,-,- x,-", FEEDS, "x=3")
    plan = expanded.plan.signatures[0]
    assert plan.costs.communication == 0 and not plan.partitioned.fallbacks
    assert_answers(expanded, expanded.plan, expanded.feeds)


def test_the_order_of_the_inputs_does_not_say_which_is_the_mask():
    expanded = Expanded(
        lambda mask, x: attention(x, mask), "x,- x,-,-", [each[::-1] for each in FEEDS]
    )
    assert_answers(expanded, expanded.plan, expanded.feeds)


@pytest.mark.parametrize(
    "spec",
    [
        {"mesh": {"x": 2, "y": 2}, "inputs": {"a0": ["x", "y", None], "a1": ["x", "y"]}},
        {"mesh": {"stage": 2}, "stages": {"axis": "stage", "micro_batches": 2}},
    ],
)
def test_one_row_reaches_other_splits_and_micro_batches(spec):
    expanded = Expanded(attention, "x,-,- x,-", FEEDS)
    assert_answers(expanded, make_plan(expanded.analysis, read_spec(spec)), expanded.feeds)


def test_inputs_whose_gradients_are_both_taken_do_not_bind_the_mask():
    def summed(x, mask, other):
        return tf.add_n(tf.gradients(tf.square(attention(x + other, mask)), [x, other]))

    expanded = Expanded(summed, "x,-,- x,- x,-,-", [(x, mask, -x / 2) for x, mask in FEEDS])
    assert expanded.plan.signatures[0].costs.communication == 0
    assert_answers(expanded, expanded.plan, expanded.feeds)


def test_a_batch_of_one_that_a_reshape_names_is_not_broadcast_and_the_way_out_is_named():
    def flattened(x, mask):
        return tf.reshape(x * mask[..., None], [tf.shape(x)[0], -1, 4])

    expanded = Expanded(flattened, "x,-,- x,-", [feed(4, 4, 5), feed(1, 3, 2)])
    assert expanded.original(expanded.feeds[1]).shape == (1, 6, 4)
    with (
        running(expanded.plan) as call,
        pytest.raises(tf.errors.InvalidArgumentError, match=WAY_OUT),
    ):
        call(expanded.feeds[1])
