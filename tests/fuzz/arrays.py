"""TF1 TensorArrays: a few writes and reads of one, at indices that may repeat or leave gaps."""

import tensorflow as tf

from tests.fuzz.moves import move

raw = tf.raw_ops


@move(smooth=False)
def tensor_array(b, x):
    if b.is_compiled:  # XLA's arrays check nothing.
        return []
    size = b.pick(tf.shape(x)[0], tf.shape(x)[0], 3)
    array = _Array(b, x, size)
    flow = array.first_flow
    for _ in range(b.pick(1, 1, 2)):
        flow = b.pick(array.scatter, array.write_in_a_loop, array.write_in_a_loop, array.write)(
            flow
        )
    return [
        b.pick(array.gather, array.gather, array.read_in_a_loop, array.read)(flow)
        for _ in range(b.pick(1, 1, 2))
    ]


class _Array:
    """Its items are rows of `x`."""

    def __init__(self, b, x, size):
        self._b, self._x, self._size = b, x, size
        self._item = x[0].shape
        self._handle, self.first_flow = raw.TensorArrayV3(
            size=size,
            dtype=x.dtype,
            element_shape=b.pick(None, self._item),
            dynamic_size=b.chance(0.2),
            clear_after_read=b.chance(0.6),
            identical_element_shapes=b.chance(0.7),
        )

    def _index(self):
        return self._b.pick(0, 1, self._size - 1, self._b.size(0))

    def _indices(self):
        every = tf.range(self._size)
        return self._b.pick(every, every, every, every[::-1], every[1:], every // 2)

    def _rows(self, at):
        return tf.gather(self._x, at % tf.maximum(tf.shape(self._x)[0], 1))

    def _in_a_loop(self, access, start):
        """`access` takes an index and what is carried."""
        b, last = self._b, self._size - 1
        first, bound, step = b.pick(0, 0, 0, 1), self._size - b.pick(0, 0, 0, 1), b.pick(1, 1, 1, 2)
        index = b.pick(
            *[lambda at: at] * 4, lambda at: at - 1, lambda at: last - at, lambda at: at // 2
        )

        def turn(at, carried):
            return at + step, access(index(at), carried)

        return tf.while_loop(lambda at, _: at < bound, turn, (first, start), parallel_iterations=1)[
            1
        ]

    def _write(self, at, flow):
        return raw.TensorArrayWriteV3(
            handle=self._handle, index=at, value=self._rows(at), flow_in=flow
        )

    def _read(self, at, flow):
        item = raw.TensorArrayReadV3(
            handle=self._handle, index=at, flow_in=flow, dtype=self._x.dtype
        )
        item.set_shape(self._item)
        return item

    def write(self, flow):
        return self._write(self._index(), flow)

    def write_in_a_loop(self, flow):
        return self._in_a_loop(self._write, flow)

    def scatter(self, flow):
        at = self._indices()
        return raw.TensorArrayScatterV3(
            handle=self._handle, indices=at, value=self._rows(at), flow_in=flow
        )

    def read(self, flow):
        return self._read(self._index(), flow)

    def read_in_a_loop(self, flow):
        return self._in_a_loop(lambda at, _: self._read(at, flow), self._x[0])

    def gather(self, flow):
        stated = {"dtype": self._x.dtype, "element_shape": self._b.pick(None, self._item)}
        is_stack = self._b.chance(0.3)
        at = (
            tf.range(raw.TensorArraySizeV3(handle=self._handle, flow_in=flow))
            if is_stack
            else self._indices()
        )
        items = raw.TensorArrayGatherV3(handle=self._handle, indices=at, flow_in=flow, **stated)
        items.set_shape([None, *self._item])
        return items
