"""Tensors of variants other than lists: encoded ragged or sparse rows, and stacks of lists."""

import pytest
import tensorflow as tf

from tests.support.answers import gives, ramp
from tests.support.harness import op

raw = tf.raw_ops
FOUR, FIVE = ramp(4, 2), ramp(5, 2)
ROWS = tf.RaggedTensorSpec([None], tf.float32, 0)


def serialized(x):
    return tf.io.serialize_many_sparse(tf.sparse.from_dense(x), out_type=tf.variant)


def ragged(x):
    """The rows [1, 2], [3], [5, 6] and so on."""
    return tf.RaggedTensor.from_tensor(x, padding=4.0)


@pytest.mark.parametrize(
    ("measure", "of_four", "of_five"), [("Size", 12, 15), ("Shape", [4, 3], [5, 3]), ("Rank", 2, 2)]
)
def test_variants_have_their_own_shape(measure, of_four, of_five):
    def measured(x):
        return op(measure)(serialized(x))

    gives(measured, "x,-", (FOUR, of_four), (FIVE, of_five))
    gives(measured, "x,-", (FOUR, of_four))


def test_variants_are_rearranged_like_other_tensors():
    def last_two_reversed(x):
        rows = tf.reshape(tf.reshape(serialized(x), [-1]), [-1, 3])
        picked = tf.gather(rows[-2:], [1, 0])
        return raw.DeserializeSparse(serialized_sparse=picked, dtype=tf.float32).sparse_values

    gives(last_two_reversed, "x,-", (FOUR, [7, 8, 5, 6]), (FIVE, [9, 10, 7, 8]))


def test_a_stack_of_lists_is_no_list():
    def second(x):
        lists = tf.stack(
            [raw.TensorListFromTensor(tensor=each, element_shape=[2]) for each in (x, -x)]
        )
        stacked = raw.TensorListStack(
            input_handle=lists[1], element_shape=[2], element_dtype=tf.float32
        )
        return stacked[0] * tf.cast(tf.size(lists) + tf.size(lists[0]), tf.float32)

    gives(second, "-,x", (FOUR, [-3, -6]), (FIVE, [-3, -6]))


@pytest.mark.parametrize("layout", ["x,-", "-,x"])
def test_a_map_over_ragged_rows(layout):
    def sums(x):
        return tf.map_fn(tf.reduce_sum, ragged(x), fn_output_signature=tf.float32)

    gives(sums, layout, (FOUR, [3, 3, 11, 15]), (FIVE, [3, 3, 11, 15, 19]), (ramp(1, 2), [3]))


def test_a_map_returns_ragged_rows():
    def doubled(x):
        return tf.map_fn(
            lambda row: tf.concat([row, row[:1]], 0), ragged(x), fn_output_signature=ROWS
        ).to_tensor()

    gives(
        doubled,
        "x,-",
        (ramp(2, 2), [[1, 2, 1], [3, 3, 0]]),
        (ramp(3, 2), [[1, 2, 1], [3, 3, 0], [5, 6, 5]]),
    )


def test_a_map_makes_ragged_rows_of_dense_ones():
    def ranges(x):
        return tf.map_fn(tf.range, x, fn_output_signature=ROWS).to_tensor(-1.0)

    gives(ranges, "x", (ramp(2), [[0, -1], [0, 1]]), ([2.0, 0.0, 1.0], [[0, 1], [-1, -1], [0, -1]]))


def test_the_gradient_of_a_map_over_ragged_rows():
    def slopes(x):
        rows = ragged(x)
        squares = tf.map_fn(tf.square, rows, fn_output_signature=ROWS)
        return tf.gradients(tf.reduce_sum(squares.flat_values), rows.flat_values)[0]

    gives(slopes, "x,-", (ramp(2, 2), [2, 4, 6]), (ramp(3, 2), [2, 4, 6, 10, 12]))
