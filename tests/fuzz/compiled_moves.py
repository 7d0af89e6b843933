"""Moves for compiled functions, on which XLA's kernels and TensorFlow's differ."""

import tensorflow as tf

from tests.fuzz import features, moves
from tests.fuzz.moves import move

raw = tf.raw_ops


@move(smooth=False)
def pushed(b, x):
    """A list may end up with fewer items than it has room for, or with more."""
    item = {"element_shape": tf.shape(x), "element_dtype": x.dtype}
    items, turns = (
        raw.EmptyTensorList(max_num_elements=b.pick(2, 4), **item),
        tf.minimum(b.size(), 3),
    )

    def turn(at, items):
        return at + 1, raw.TensorListPushBack(
            input_handle=items, tensor=tf.roll(x, at, 0) if x.shape.rank else x
        )

    items = tf.while_loop(lambda at, _: at < turns, turn, (0, turn(1, items)[1]))[1]
    popped = []
    if b.chance(0.3):
        items, *popped = raw.TensorListPopBack(input_handle=items, **item)
    return popped, b.pick(
        lambda: raw.TensorListStack(input_handle=items, **item),
        lambda: raw.TensorListLength(input_handle=items),
        lambda: raw.TensorListGetItem(input_handle=items, index=b.size(), **item),
    )()


@move(smooth=False)
def sliding(b, x):
    """A start that a loop carries may leave the tensor."""
    start, sizes = b.size(), b.pick(tf.unstack(tf.shape(x))[1:], [-1] * (x.shape.rank - 1))
    take = b.pick(lambda at: x[at], lambda at: tf.slice(x, [at, *[0] * len(sizes)], [1, *sizes])[0])
    return tf.while_loop(
        lambda at, _: at < start + 2, lambda at, _: (at + 1, take(at)), (start, x[0])
    )[1]


@move(rounds=True)
def scatter_extreme(b, x):
    indices = b.indices(count := tf.shape(x)[0], count)[:, None]
    return b.pick(tf.tensor_scatter_nd_max, tf.tensor_scatter_nd_min)(x, indices, b.partner(x))


@move(rounds=True)
def segment_extreme(b, x):
    """The number of segments may depend on the ids."""
    ids = b.indices(3, tf.shape(x)[0])
    count = b.pick(3, tf.maximum(tf.reduce_max(ids), 0) % 9 + 1)
    return b.pick(tf.math.unsorted_segment_max, tf.math.unsorted_segment_min)(x, ids, count)


@move(rounds=True)
def generated(b, x):
    """Each call sets the generator's state. Only XLA has the algorithm ThreeFry."""
    algorithm = b.pick("philox", "threefry") if b.is_compiled else "philox"
    state = b.generator_state(3 if algorithm == "philox" else 2)
    generator = tf.random.Generator(state=state, alg=algorithm)
    return generator.normal([b.size(), 2]), generator.uniform([3]), state.read_value()


_OWN = (pushed, sliding, scatter_extreme, segment_extreme, generated)
_CHOOSING = (moves.extreme, moves.reduce, moves.choose, moves.cast, moves.binary, moves.unary)
_INDEXING = (
    moves.gather,
    moves.scatter,
    moves.listed,
    moves.read,
    moves.write,
    moves.sized_by_data,
)
TOUCHY_IN_XLA = [
    each.__name__ for each in (*_OWN, *_CHOOSING, *_CHOOSING[:3], *_INDEXING, features.masked_twice)
]
