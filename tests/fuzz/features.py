"""Moves that build sparse and ragged features, and their pipelines. Rows may be empty."""

import tensorflow as tf

from tests.fuzz.moves import move

raw = tf.raw_ops
ROWS, WIDTH = 10, 3  # of a table


def _ids(b, x):
    """A matrix of ids, in which 0 is none. In a call with corners some are out of range."""
    rows, width = tf.shape(x)[0], b.pick(1, 3, 4)
    ids = tf.reshape(tf.cast(b.indices(8, rows * width), tf.int64), [rows, width])
    place = tf.range(rows)[:, None]
    kept = b.pick(True, place % 2 > 0, place >= rows // 2, place < 1, place < 0)
    ids = tf.where(kept & tf.not_equal(ids % b.pick(2, 3, 9), 0), ids, 0)
    return ids


def _sparse(b, ids):
    found = tf.sparse.from_dense(ids)
    for _ in range(b.pick(0, 0, 1, 2)):
        found = b.pick(
            lambda s: tf.sparse.retain(s, s.values % 3 > 0),
            lambda s: tf.sparse.fill_empty_rows(s, 1)[0],
            lambda s: tf.sparse.concat(1, [s, tf.sparse.from_dense(ids // 4)]),
            lambda s: tf.sparse.reshape(tf.sparse.expand_dims(s, 1), s.dense_shape),
            lambda s: tf.sparse.cross_hashed([s, ids[:, :1]], ROWS),
            lambda s: _ragged(b, s).to_sparse(),
            lambda s: tf.sparse.slice(s, [0, b.pick(0, 1)], [s.dense_shape[0], 2]),
        )(found)
    return found


def _ragged(b, entries):
    found = tf.RaggedTensor.from_value_rowids(
        entries.values, entries.indices[:, 0], entries.dense_shape[0], validate=False
    )
    return b.pick(
        lambda: found,
        lambda: found,
        lambda: found[:, b.pick(slice(2), slice(1, None), slice(-1, None))],
        lambda: tf.ragged.boolean_mask(found, found > 2),
        lambda: _through_text(found),
    )()


def _through_text(ragged):
    text = tf.strings.reduce_join(tf.as_string(ragged.to_tensor()), 1, separator=" ")
    return tf.strings.to_number(tf.strings.split(tf.strings.regex_replace(text, "0", "")), tf.int64)


def _weights(b, entries):
    weights = entries.with_values(tf.cast(entries.values % 3, tf.float32))
    if b.chance(0.5):  # As a feature of its own, it has a count of its own.
        own = tf.sparse.from_dense(tf.sparse.to_dense(entries.with_values(weights.values + 1)))
        return own.with_values(own.values - 1)
    return weights


def _pooled(b, table, entries):
    lookup = b.pick(tf.nn.safe_embedding_lookup_sparse, tf.nn.embedding_lookup_sparse)
    weights = _weights(b, entries) if b.chance(0.4) else None
    return lookup(
        table,
        entries,
        weights,
        combiner=b.pick("sum", "mean", "sqrtn"),
        max_norm=b.pick(None, None, None, 1.0),
    )


@move(rounds=True, smooth=False)
def bags(b, x):
    tables = (
        [b.table((ROWS // 2, WIDTH)) for _ in range(2)] if b.chance(0.2) else b.table((ROWS, WIDTH))
    )
    return _pooled(b, tables, _sparse(b, _ids(b, x)))


@move(rounds=True, smooth=False)
def dense_bags(b, x):
    """Either the ids or their weights may be stretched."""
    ids = _ids(b, x)
    weights = tf.cast(ids % 3, tf.float32)[..., None]
    ids, weights = b.pick((ids, weights), (ids, weights), (ids[:, :1], weights), (ids, weights[:1]))
    return tf.reduce_sum(tf.gather(b.table((ROWS, WIDTH), is_variable=True), ids) * weights, 1)


@move(smooth=False)
def sparse_features(b, x):
    found = _sparse(b, _ids(b, x))
    return b.pick(
        lambda: [found.indices, found.values, found.dense_shape],
        lambda: tf.sparse.to_dense(found),
        lambda: list(
            raw.SparseFillEmptyRows(
                indices=found.indices,
                values=found.values,
                dense_shape=found.dense_shape,
                default_value=0,
            )
        ),
        lambda: tf.math.segment_max(found.values, found.indices[:, 0]),
        lambda: tf.gather(x, found.indices[:, 0]),
        lambda: tf.scatter_nd(found.indices, found.values, found.dense_shape),
        lambda: tf.scatter_nd(
            found.indices[:, :1], tf.stack([found.values] * 3, 1), [found.dense_shape[0], 3]
        ),
        lambda: tf.sparse.add(found, found * tf.constant(2, tf.int64)).values,
    )()


@move(rounds=True, smooth=False)
def ragged_features(b, x):
    found = _ragged(b, _sparse(b, _ids(b, x)))
    return b.pick(
        lambda: [found.values, found.row_splits],
        lambda: found.to_tensor(shape=b.pick(None, [None, 2])),
        lambda: b.pick(tf.reduce_sum, tf.reduce_min)(tf.gather(b.table((ROWS, WIDTH)), found), 1),
        lambda: tf.math.bincount(found, None, ROWS, ROWS, axis=-1),
        lambda: (
            (
                found * b.pick(found, found.row_lengths()[:, None], found.row_lengths()[:1, None])
            ).values
        ),
    )()


@move(smooth=False)
def masked_twice(b, x):
    """Two counts meet. They may be equal in all, though not in each block, or one may be 1."""
    mask = b.indices(2, tf.shape(x)[0]) > 0
    other = b.pick(mask, mask[::-1], tf.range(tf.shape(x)[0]) < 1)
    pair = tf.boolean_mask(x, mask), tf.boolean_mask(x, other)
    return b.pick(tf.equal, lambda *both: tf.stack(both, 1), lambda *both: tf.concat(both, 0))(
        *pair
    )


@move(rounds=True, smooth=False)
def sparse_update(b, x):
    table, squares, ids = (
        b.table((ROWS, WIDTH), is_variable=True),
        b.table((ROWS, WIDTH), is_variable=True),
        _ids(b, x),
    )
    with tf.GradientTape() as tape:
        parts = [
            b.pick(lambda: tf.gather(table, ids), lambda: _pooled(b, table, _sparse(b, ids)))()
            for _ in range(b.pick(1, 1, 2))
        ]
        loss = tf.add_n([tf.reduce_sum(tf.tanh(each)) for each in parts])
    gradient = tape.gradient(loss, table)
    if b.chance(0.7):
        rows, places = tf.unique(gradient.indices)
        gradient = tf.IndexedSlices(
            tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows)), rows
        )
    b.pick(
        lambda: table.scatter_sub(gradient),
        lambda: squares.scatter_add(tf.IndexedSlices(gradient.values**2, gradient.indices)),
        lambda: squares.scatter_update(
            tf.IndexedSlices(tf.gather(squares, gradient.indices) * 2, gradient.indices)
        ),
    )()
    return loss, table.read_value(), squares.read_value()


@move(rounds=True, smooth=False)
def mapped(b, x):
    other = b.pick(
        lambda: tf.cast(tf.size(x), tf.float32), lambda: tf.reduce_sum(b.table((ROWS, WIDTH)))
    )()

    def turn(row):
        count = tf.cast(tf.size(tf.where(tf.reshape(tf.equal(row, row), [-1]))), tf.float32)
        return row if x.shape[1:].is_fully_defined() else tf.zeros(
            [], x.dtype
        ), count + other  # Else 0 rows fail.

    return tf.map_fn(turn, x, fn_output_signature=(x.dtype, tf.float32))


FEATURES = [
    each.__name__
    for each in (
        bags,
        dense_bags,
        sparse_features,
        ragged_features,
        masked_twice,
        sparse_update,
        mapped,
    )
]
