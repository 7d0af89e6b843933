"""Ops that take a tensor of any shape. Each gets the builder `b` and its operand."""

import functools

import numpy as np
import tensorflow as tf

raw = tf.raw_ops
DTYPES = [
    *("float32", "float16", "bfloat16", "float64", "complex64", "complex128", "bool", "string"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
]
MOVES = {}


def move(rounds=False, smooth=True):
    """With `rounds`, the result may depend on the split. Only a `smooth` op gets such floats."""

    def register(function):
        MOVES[function.__name__] = function
        function.rounds, function.smooth = rounds, smooth
        return function

    return register


def _along(rank, axis, item, others):
    return [item if dim == axis else others for dim in range(rank)]


@move()
def arithmetic(b, x):
    return b.pick(tf.add, tf.subtract, lambda *xs: tf.add_n(xs), lambda x, y: -x - y)(
        x, b.partner(x)
    )


@move(smooth=False)
def binary(b, x):
    y = b.partner(x)
    if x.dtype.is_integer and b.chance(0.4):
        return b.pick(tf.math.floordiv, tf.math.floormod, tf.truncatediv)(
            x, y if b.chance(0.3) else y * 2 + 1
        )
    if x.dtype.is_complex:
        return tf.equal(x, y)
    return b.pick(
        tf.multiply, tf.less, tf.equal, tf.not_equal, lambda x, y: tf.where(b.partner(x) > y, x, y)
    )(x, y)


@move(rounds=True)
def extreme(b, x):
    return b.pick(tf.maximum, tf.minimum)(x, b.partner(x))


@move(rounds=True)
def unary(b, x):
    return b.pick(tf.tanh, tf.sigmoid, tf.abs, tf.nn.relu, tf.nn.log_softmax)(x)


@move(smooth=False)
def cast(b, x):
    dtype = tf.as_dtype(b.pick(*DTYPES))
    if tf.string in (x.dtype, dtype):
        return tf.strings.to_number(x) if x.dtype == tf.string else tf.as_string(x)
    if (
        dtype.is_integer and not x.dtype.is_integer and not b.is_compiled
    ):  # Only XLA defines it for all floats.
        x = tf.cast(x, tf.float32)
        x = tf.where(tf.abs(x) < 100, tf.abs(x), 0)
    return tf.cast(x, dtype)


@move(rounds=True)
def reduce(b, x):
    numeric = (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)
    function = b.pick(tf.reduce_any, tf.reduce_all) if x.dtype.is_bool else b.pick(*numeric)
    return function(x, b.pick(None, b.axis(x), b.axis(x), [0, -1]), keepdims=b.chance(0.4))


@move(rounds=True)
def scan(b, x):
    return tf.cumsum(x, b.axis(x), exclusive=b.chance(0.5), reverse=b.chance(0.5))


@move(rounds=True, smooth=False)
def product(b, x):
    y = b.partner(x)
    return b.pick(
        lambda: tf.matmul(x, y, transpose_b=True),
        lambda: tf.matmul(x, y, transpose_a=True),
        lambda: tf.einsum("...a,...a->...", x, y),
    )()


@move(smooth=False)
def choose(b, x):
    if b.chance(0.5):
        return b.pick(tf.argmax, tf.argmin)(x, b.axis(x))
    return list(tf.math.top_k(x, b.pick(1, 2, b.size())))


@move()
def transpose(b, x):
    is_fatal = x.dtype == tf.string and x.shape.rank > 8  # TensorFlow would end the process.
    return [] if is_fatal else tf.transpose(x, b.rng.permutation(x.shape.rank))


@move()
def reshape(b, x):
    shape, axis = tf.shape(x), b.axis(x)
    return b.pick(
        lambda: tf.reshape(x, [-1]),
        lambda: tf.reshape(x, [shape[0], -1]),
        lambda: tf.reshape(x, [-1, shape[-1]]),
        lambda: tf.reshape(
            x, tf.concat([shape[:axis], [b.pick(2, 3, b.size()), -1], shape[axis + 1 :]], 0)
        ),
        lambda: tf.reshape(x, shape[::-1]),
        lambda: tf.reshape(x, tf.shape(b.partner(x))),
        lambda: tf.expand_dims(x, axis),
        lambda: tf.squeeze(x, axis),
        lambda: tf.ensure_shape(x, _along(x.shape.rank, axis, b.pick(1, 2, 4), None)),
    )()


def _subscript(b, x):
    def bound():
        return b.pick(
            None, None, 1, -1, 2, b.size(), b.size(), b.pick(2**31 - 1, -(2**31), b.index())
        )

    item = (
        b.pick(0, -1, b.size())
        if b.chance(0.25)
        else slice(bound(), bound(), b.pick(1, 1, 1, 2, -1, -2))
    )
    return (*[slice(None)] * b.axis(x), item)


@move()
def strided_slice(b, x):
    return x[_subscript(b, x)]


@move()
def plain_slice(b, x):
    rank, axis = x.shape.rank, b.axis(x)
    return tf.slice(
        x,
        _along(rank, axis, b.pick(0, 1, b.size()), 0),
        _along(rank, axis, b.pick(-1, 1, b.size()), -1),
    )


@move(rounds=True)
def gradient(b, x):
    x = x if x.shape.rank < 9 else tf.reshape(x, [-1])  # At rank 9, StridedSliceGrad gives garbage.
    y = b.pick(strided_slice, arithmetic, pad, tile, gather, concat)(b, x := tf.identity(x))
    return tf.convert_to_tensor(tf.gradients(y, x, y)[0])


@move()
def pad(b, x):
    amounts = _along(
        x.shape.rank, b.axis(x), [b.pick(0, 1, b.size()), b.pick(0, 2, b.size())], [0, 0]
    )
    return tf.pad(x, amounts, b.pick("CONSTANT", "CONSTANT", "REFLECT", "SYMMETRIC"))


@move()
def tile(b, x):
    return tf.tile(x, _along(x.shape.rank, b.axis(x), b.pick(2, 3, b.size()), 1))


@move()
def reorder(b, x):
    return (
        tf.reverse(x, [b.axis(x)])
        if b.chance(0.5)
        else tf.roll(x, b.pick(1, -3, b.size()), b.axis(x))
    )


@move()
def concat(b, x):
    return b.pick(tf.concat, tf.concat, tf.stack)([x, b.partner(x)], b.axis(x))


@move()
def split(b, x):
    if b.chance(0.2):
        return tf.unstack(x, b.pick(None, 2), b.axis(x))
    return tf.split(x, b.pick(2, [1, -1], tf.stack([b.size(), -1])), b.axis(x))


@move()
def stretch(b, x):
    return tf.broadcast_to(
        x, b.pick(tf.shape(b.partner(x)), tf.concat([[b.size()], tf.shape(x)], 0))
    )


@move()
def space_to_batch(b, x):
    amounts = [[b.pick(0, 1, b.size()), b.pick(0, -tf.shape(x)[1] % 2)]]
    return b.pick(tf.space_to_batch, tf.batch_to_space)(x, [2], amounts)


@move()
def gather(b, x):
    if b.chance(0.3):
        indices = b.indices(tf.shape(x)[0])[:, None]
        return raw.GatherNd(params=x, indices=indices, bad_indices_policy=b.pick("", "IGNORE"))
    return tf.gather(x, b.indices(tf.shape(x)[axis := b.axis(x)]), axis=axis)


@move(rounds=True)
def scatter(b, x):
    indices, policy = (
        b.indices(count := tf.shape(x)[0], count)[:, None],
        {"bad_indices_policy": b.pick("", "IGNORE")},
    )
    if b.chance(0.5):
        return raw.ScatterNd(indices=indices, updates=x, shape=tf.shape(x), **policy)
    return raw.TensorScatterAdd(tensor=x, indices=indices, updates=b.partner(x), **policy)


@move(rounds=True)
def segments(b, x):
    ids, kind = (
        b.indices(count := b.pick(3, b.size()), tf.shape(x)[0]),
        b.pick("Sum", "Max", "Min", "Mean"),
    )
    if kind != "Mean" and b.chance(0.5):
        return getattr(raw, f"UnsortedSegment{kind}")(data=x, segment_ids=ids, num_segments=count)
    return getattr(raw, f"Segment{kind}")(
        data=x, segment_ids=ids if b.chance(0.15) else tf.cumsum(ids % 3)
    )


@move(smooth=False)
def sized_by_data(b, x):
    return b.pick(
        lambda: tf.boolean_mask(x, b.indices(2, tf.shape(x)[0]) > 0),
        lambda: tf.where(tf.not_equal(x, b.partner(x))),
        lambda: list(tf.unique(b.indices(5))),
        lambda: tf.dynamic_partition(x, b.indices(2, tf.shape(x)[0]), 2),
    )()


@move()
def without_a_rule(b, x):
    return b.pick(
        lambda: tf.linalg.diag_part(x, k=b.pick(1, -1)),
        lambda: raw.DeepCopy(x=x),
    )()


@move()
def make(b, x):
    return b.pick(
        lambda: tf.fill([b.size(), b.size()], b.size()),
        lambda: tf.range(b.pick(0, 1, b.size()), b.size(), b.pick(1, 1, 2, -1)),
        lambda: tf.one_hot(b.indices(4), b.size()),
        lambda: tf.random.stateless_uniform([b.size(), 3], [1, 2]),
    )()


@move()
def measure(b, x):
    """What is used only for its shape must still fail."""
    size = b.pick(tf.size(x), tf.shape(x)[-1], b.size())
    large = b.pick(1, 7, 65537, 1103515245, 2**31 - 1)
    return b.pick(
        lambda: tf.shape(x),
        lambda: size * large % 1000,
        lambda: size * large // b.size() < 9,
        lambda: tf.cast(tf.cast(size, tf.int64) * large * 3, tf.int32),
        lambda: tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(b.partner(x))),
    )()


@move()
def listed(b, x):
    items = tf.TensorArray(x.dtype, tf.shape(x)[0], dynamic_size=b.chance(0.3)).unstack(x)
    items = items.write(b.pick(0, 1, b.size()), items.read(b.pick(0, b.size())))
    return b.pick(items.stack, functools.partial(raw.TensorListLength, input_handle=items.flow))()


@move()
def pushed_to_a_limit(b, x):
    """The list's limit may depend on data."""
    if b.is_compiled:  # `compiled_moves.py` has the lists that XLA takes.
        return []
    item = {"element_dtype": x.dtype, "element_shape": b.pick(-1, tf.shape(x))}
    items = raw.EmptyTensorList(max_num_elements=b.pick(-1, 2, b.size(), b.size(0)), **item)
    for each in (x, *[x[::-1]] * b.pick(0, 1, 2)):
        items = raw.TensorListPushBack(input_handle=items, tensor=each)
    stacked = raw.TensorListStack(input_handle=items, **item)
    stacked.set_shape([None, *x.shape])
    return stacked


@move(smooth=False)
def asserted(b, x):
    with tf.control_dependencies([tf.debugging.Assert(b.size() < 7, ["too large", x])]):
        return tf.identity(x)


@move(smooth=False)
def read(b, x):
    handle, shape = b.variable()
    if b.chance(0.5):
        return raw.ResourceGather(resource=handle, indices=b.indices(shape[0]), dtype=tf.int32)
    return raw.ReadVariableOp(resource=handle, dtype=tf.int32)


@move(smooth=False)
def write(b, x):
    handle, shape = b.variable()
    before, amount = read(b, x), b.size()
    if b.chance(0.4):
        raw.ResourceScatterAdd(resource=handle, indices=b.indices(shape[0]), updates=amount)
    else:
        ramp = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        b.pick(raw.AssignVariableOp, raw.AssignAddVariableOp)(resource=handle, value=ramp + amount)
    return before
