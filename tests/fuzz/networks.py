"""Random convolutional networks in one to three dimensions, to try tiles on long chains of windows.

A long run is `python -m tests.fuzz COUNT SEED --networks`.
"""

import numpy as np
import tensorflow as tf

from dtx.planning.topology import Topology
from dtx.spmd import Primitive
from tests.support.harness import (
    CAN_PLAN_FOR_GPUS,
    Bench,
    F,
    assert_close,
    assert_traffic_is_reported,
    build,
    random_layout,
    running,
    session_of,
)
from tests.support.tiles import forced, random_counts, random_policy, tile_loops

_BATCH = 3
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_MESHES = [{"x": 1}, {"x": 1}, {"x": 2}, {"x": 3}, {"x": 2, "y": 2}]


class _Layers:
    """Each public method adds one random layer to a tensor whose channels come last."""

    def __init__(self, seed, rank):
        self._rng = np.random.default_rng(seed)
        self._rank = rank  # of the spatial dimensions
        self._spatial = list(range(1, rank + 1))

    def _pick(self, *options):
        return options[self._rng.integers(len(options))]

    def _each(self, *options):
        return [self._pick(*options) for _ in self._spatial]

    def _weights(self, *shape):
        values = self._rng.standard_normal(shape) / np.sqrt(np.prod(shape[:-1]))
        return tf.constant(values, tf.float32)

    def _sizes(self, x):
        return [tf.shape(x)[dim] for dim in self._spatial]

    def _fitted(self, x, like):
        """`x`, padded and cropped to the spatial sizes of another tensor."""
        extra = [
            [0, tf.maximum(new - old, 0)]
            for old, new in zip(self._sizes(x), self._sizes(like), strict=True)
        ]
        padded = tf.pad(x, [[0, 0], *extra, [0, 0]])
        result = tf.slice(padded, [0] * (self._rank + 2), [-1, *self._sizes(like), -1])
        return tf.ensure_shape(result, [*like.shape[:-1], x.shape[-1]])

    def _any(self, x, depth):
        for _ in range(self._pick(1, 2, 3)):
            simple = [self.convolution] * 3 + [self.pooling, self.transposed, self.resize, self.pad]
            simple += [self.crop, self.statistics, self.dense, self.shuffle, self.reorder]
            nested = [lambda x: self.skip(x, depth - 1)] * (3 if depth else 0)
            x = self._pick(*simple, *nested)(x)
        return x

    def network(self, x):
        middle = self._any(self.convolution(x), depth=2)
        last = self._any(middle, depth=1)
        return self._pick([last], [last], [last, self._any(middle, 0)], [self.attention(last)])

    def convolution(self, x):
        channels = x.shape[-1]
        kernel = self._weights(*self._each(1, 2, 3, 3), channels, self._pick(2, 4))
        padding = self._pick("SAME", "SAME", "VALID")
        if self._rank == 2 and self._rng.random() < 0.2:
            return tf.nn.depthwise_conv2d(x, kernel[..., :1], [1] * 4, padding)
        if self._rank < 3 and self._rng.random() < 0.3:
            return tf.nn.convolution(x, kernel, padding=padding, dilations=self._each(1, 2))
        return tf.tanh(tf.nn.convolution(x, kernel, self._each(1, 1, 2), padding))

    def transposed(self, x):
        strides = self._each(1, 2)
        kernel = self._weights(*self._each(2, 3), 2, x.shape[-1])
        sizes = [size * stride for size, stride in zip(self._sizes(x), strides, strict=True)]
        shape = tf.stack([tf.shape(x)[0], *sizes, 2])
        transpose = getattr(tf.nn, f"conv{self._rank}d_transpose")
        y = transpose(x, kernel, shape, strides, "SAME")
        return tf.ensure_shape(y, [*[None] * (self._rank + 1), 2])

    def pooling(self, x):
        pool = self._pick(tf.nn.max_pool, tf.nn.avg_pool)
        return pool(x, self._each(2, 3), self._each(1, 2), "SAME")

    def resize(self, x):
        if self._rank != 2 or self._rng.random() < 0.3:
            return tf.repeat(x, 2, self._pick(*self._spatial))
        sizes = [size * self._pick(2, 3, 4) // self._pick(1, 2) for size in self._sizes(x)]
        resize = self._pick(tf.raw_ops.ResizeBilinear, tf.raw_ops.ResizeNearestNeighbor)
        options = self._pick({}, {"half_pixel_centers": True}, {"align_corners": True})
        return resize(images=x, size=sizes, **options)

    def pad(self, x):
        mode = self._pick("CONSTANT", "REFLECT", "SYMMETRIC")
        amounts = [[self._pick(0, 1, 2), self._pick(0, 1)] for _ in self._spatial]
        return tf.pad(x, [[0, 0], *amounts, [0, 0]], mode)

    def crop(self, x):
        options = (slice(None), slice(1, None), slice(None, -1), slice(1, None, 2))
        return x[(slice(None), *self._each(*options))]

    def reorder(self, x):
        axis = self._pick(*self._spatial)
        return self._pick(
            lambda: x + tf.reverse(x, [axis]),
            lambda: tf.roll(x, 2, axis),
            lambda: tf.concat([x, tf.sin(x)[(*[slice(None)] * axis, slice(2))]], axis),
            lambda: tf.cumsum(x, axis) / 4,
        )()

    def shuffle(self, x):
        if self._rank != 2:
            return tf.sin(x)
        return tf.nn.depth_to_space(tf.einsum("bhwc,cd->bhwd", x, self._weights(x.shape[-1], 8)), 2)

    def dense(self, x):
        """As Keras does it, on all positions as the rows of one matrix."""
        y = tf.tanh(tf.reshape(x, [-1, x.shape[-1]]) @ self._weights(x.shape[-1], 4))
        return tf.reshape(y, [tf.shape(x)[0], *self._sizes(x), 4])

    def statistics(self, x):
        def instance_norm():
            mean, variance = tf.nn.moments(x, self._spatial, keepdims=True)
            return (x - mean) * tf.math.rsqrt(variance + 1)

        def batch_norm():
            ones = tf.ones(x.shape[-1])
            image = x if self._rank > 1 else x[:, None]
            y = tf.compat.v1.nn.fused_batch_norm(image, ones, ones, epsilon=1.0)[0]
            return y if self._rank > 1 else y[:, 0]

        return self._pick(
            instance_norm,
            batch_norm,
            lambda: x * tf.sigmoid(tf.reduce_mean(x, self._spatial, keepdims=True)),
            lambda: x - tf.reduce_max(x, self._pick(None, *self._spatial), keepdims=True),
            lambda: tf.nn.softmax(x, self._pick(*self._spatial)),
        )()

    def skip(self, x, depth):
        if self._rng.random() < 0.2:
            return self._keras_skip(x)
        deeper = self._fitted(self._any(x, depth), like=x)
        if deeper.shape[-1] == x.shape[-1] and self._rng.random() < 0.5:
            return x + deeper
        return self._pick(tf.identity, self.convolution)(tf.concat([x, deeper], -1))

    def _keras_skip(self, x):
        """Pools and repeats, after which the devices' blocks end elsewhere than those of `x`."""
        axis = self._pick(*self._spatial)
        window = [2 if dim == axis else 1 for dim in self._spatial]
        even = tf.repeat(x, 2, axis)[(*[slice(None)] * axis, slice(1, -1))]
        coarse = tf.tanh(tf.nn.avg_pool(even, window, window, "SAME"))
        return tf.concat([tf.repeat(coarse, 2, axis), even], -1)

    def attention(self, x):
        tokens = tf.reshape(x, [tf.shape(x)[0], -1, x.shape[-1]])
        mask = tf.linalg.band_part(tf.ones([tf.shape(tokens)[1]] * 2), -1, 0)
        scores = tf.matmul(tf.tanh(tokens), tokens, transpose_b=True) + (mask - 1) * 1e9
        return tf.nn.softmax(scores) @ tokens


def judge_network(seed, tally):
    """Raises AssertionError, or whatever dtx raises, on a fault."""
    rng = np.random.default_rng(seed)
    rank = int(rng.choice([1, 2, 2, 3]))
    sizes = [int(size) for size in rng.permutation(range(6, 24 // rank + 4))[:rank]]
    shape = (_BATCH, *sizes, 2)
    dynamic = (_BATCH, *sizes) if rng.random() < 0.6 else ()
    device_type = "gpu" if seed % 3 == 0 and CAN_PLAN_FOR_GPUS else "cpu"
    topology = Topology(device_type=device_type, compile=str(rng.choice(["auto"] * 5 + ["on"])))

    def function(x):
        return _Layers(seed, rank).network(x)

    try:
        graph_def, _ = build(function, [F(*shape)], dynamic)
        if _answer(graph_def, np.zeros(shape, np.float32)) is None:
            raise ValueError
    except ValueError:
        tally.outcomes["networks whose windows outgrow their input"] += 1
        return
    bench = Bench(function, [F(*shape)], dynamic=dynamic, seed=seed, topology=topology)

    mesh = dict(_MESHES[rng.integers(len(_MESHES))])
    sections = {
        "tiles": {"a0": [*random_counts(rank + 1, rng), 1]},
        "inputs": {"a0": [*random_layout(rank + 1, mesh, rng), None]},
    }
    if rng.random() < 0.25:
        mesh["s"] = 2
        sections["stages"] = {"axis": "s", "micro_batches": int(rng.integers(1, 3))}
    try:
        with forced(random_policy(rng)):
            outcome = bench.run(mesh, **sections)
        assert_traffic_is_reported(outcome)
        tally.outcomes["networks"] += 1
        tally.outcomes["loops over tiles"] += len(tile_loops(outcome.plan))
        tally.outcomes["products over the parts of a concatenation"] += sum(
            step.kernel is Primitive.SUM
            for loop in tile_loops(outcome.plan)
            for step in loop.body.steps
        )
        if dynamic:
            _hold_other_sizes(outcome.plan, graph_def, bench.outputs, shape, rng, tally)
    except Exception as error:
        error.add_note(f"network {seed}: {shape}, dynamic {dynamic}, mesh {mesh}, {sections}")
        raise


def _hold_other_sizes(plan, graph_def, outputs, shape, rng, tally):
    """Also at sizes below a tile's margins, and below the number of tiles."""
    with running(plan, str(rng.choice(["optimised", "separate"]))) as call:
        for _ in range(3):
            sizes = [int(rng.choice([1, 2, 3, 5, size + 1])) for size in shape[:-1]]
            x = rng.standard_normal([*sizes, shape[-1]]).astype(np.float32)
            wanted = _answer(graph_def, x)
            if wanted is None:
                continue
            try:
                joined, _, _ = call({"a0": x}, trace=False)
                for name in outputs:
                    assert_close(joined[name], wanted[name])
            except Exception as error:
                error.add_note(f"at the sizes {sizes}")
                raise
            tally.outcomes["calls at other sizes"] += 1


def _answer(graph_def, x):
    """The original's outputs. None if it fails, or if a tensor is empty: kernels differ there."""
    names = {node.name: f"{node.name}:0" for node in graph_def.node if node.name.startswith("out")}
    windows = [
        f"{node.name}:0"
        for node in graph_def.node
        if "Conv" in node.op or node.op == "StridedSlice"
    ]
    unpadded = [
        (node, [f"{name}:0" for name in node.input])
        for node in graph_def.node
        if node.op in _CONVOLUTIONS and node.attr["padding"].s == b"VALID"
    ]
    with session_of(graph_def, 1) as session:
        try:
            answer, inner, operands = session.run(
                [names, windows, [pair for _, pair in unpadded]], {"a0:0": x}
            )
        except tf.errors.OpError:
            return None
    # Where a convolution's result would be empty, oneDNN gives one of the operand's shape.
    for (node, _), (image, kernel) in zip(unpadded, operands, strict=True):
        dilations = node.attr["dilations"].list.i[1:-1] or 1
        spans = (np.array(kernel.shape[:-2]) - 1) * dilations + 1
        if (spans > image.shape[1:-1]).any():
            return None
    return answer if all(np.size(each) for each in inner) else None
