"""Moves of several ops, whose work the planner defers, moves or groups."""

import tensorflow as tf

from tests.fuzz.moves import move

raw = tf.raw_ops


def _matrix(x):
    """Any tensor of a rank as a matrix of floats."""
    rows = tf.shape(x)[0]
    return tf.reshape(tf.cast(x, tf.float32), [rows, tf.reduce_prod(tf.shape(x)[1:])])


@move(rounds=True, smooth=False)
def summed_in_a_loop(b, x):
    x = _matrix(x)
    combine = b.pick(tf.add, tf.subtract, lambda total, term: total / 2 + term)
    peeks = b.chance(0.2)

    def turn(at, total, seen):
        term = tf.matmul(x + tf.cast(at, x.dtype), x, transpose_a=True)
        return at + 1, combine(total, term), seen + tf.reduce_sum(tf.abs(total)) * float(peeks)

    turns = b.pick(3, tf.minimum(b.size(), 3))
    start = (0, tf.ones([tf.shape(x)[1]] * 2), 0.0)
    return tf.while_loop(lambda at, *_: at < turns, turn, start)[1 : 3 if peeks else 2]


@move(rounds=True, smooth=False)
def picked_gradient(b, x):
    x = _matrix(x)
    labels = b.indices(tf.shape(x)[1], tf.shape(x)[0])
    return tf.gradients(tf.gather(x * x, labels, batch_dims=1), x)[0] + 0.0


@move()
def widened(b, x):
    axis = b.axis(x)
    wide = b.pick(
        lambda: tf.repeat(x, b.pick(2, 3), axis),
        lambda: tf.broadcast_to(x, tf.concat([[3], tf.shape(x)], 0)),
        lambda: tf.cast(x, tf.float64) * 2,
    )()
    return wide + tf.reverse(wide, [b.axis(wide)])


@move()
def framed(b, x):
    axis, length = b.axis(x), b.pick(2, 3)
    if b.chance(0.5):
        x = tf.pad(x, [[length - 1 if dim == axis else 0, 0] for dim in range(x.shape.rank)])
    return tf.signal.frame(x, length, b.pick(1, 1, 2), axis=axis)


@move(rounds=True, smooth=False)
def routed_rows(b, x):
    x = _matrix(x)
    at = tf.where(x > 0)
    rows = tf.gather(x, at[:, 0]) * tf.gather_nd(x, at)[:, None]
    return b.pick(tf.tensor_scatter_nd_add, tf.tensor_scatter_nd_sub)(x, at[:, :1], rows)


@move(smooth=False)
def like_lookups(b, x):
    count = tf.shape(x)[0]
    tables = [b.table((b.pick(7, 9), 2), is_variable=True) for _ in range(5)]
    ids = [tf.cast(b.indices(7, count), tf.int32) for _ in tables]
    return tf.concat([tf.gather(*pair) for pair in zip(tables, ids, strict=True)], 1)


@move(smooth=False)
def hashed(b, x):
    """A lookup table that each call fills anew."""
    key_dtype = b.pick(tf.int64, tf.string)

    def keys(numbers):
        numbers = tf.cast(numbers, tf.int64)
        return tf.as_string(numbers) if key_dtype == tf.string else numbers

    table = b.hash_table(key_dtype)
    first, later = keys(tf.range(-2, 3)), keys(b.indices(6, 5))
    raw.LookupTableImportV2(table_handle=table, keys=first, values=tf.range(5, dtype=tf.int64))
    raw.LookupTableInsertV2(table_handle=table, keys=later, values=tf.range(5, 10, dtype=tf.int64))
    if b.chance(0.5):
        raw.LookupTableRemoveV2(table_handle=table, keys=keys(b.indices(4)))
    asked = keys(x if x.dtype.is_integer else b.indices(8, tf.shape(x)[0]))
    found = raw.LookupTableFindV2(
        table_handle=table, keys=asked, default_value=tf.cast(-1, tf.int64)
    )
    return found, raw.LookupTableSizeV2(table_handle=table)


PLAN_MOVES = [
    each.__name__
    for each in (
        summed_in_a_loop,
        picked_gradient,
        widened,
        framed,
        routed_rows,
        like_lookups,
        hashed,
    )
]
