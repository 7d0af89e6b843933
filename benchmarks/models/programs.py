"""Small programs for both TensorFlow and JAX, with the layouts of their inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dtx.runtime.quiet import tf

_RNG = np.random.default_rng(0)
_LINE, _SQUARE = {"x": 4}, {"x": 2, "y": 2}


@dataclass(frozen=True)
class Program:
    """A layout has one letter for each dimension: its axis, or a dot where it is whole."""

    name: str
    mesh: dict[str, int]
    inputs: list[tuple[Any, str]]
    outputs: list[str]
    in_tensorflow: Callable[..., Any]
    in_jax: Callable[..., Any]


def _normal(*shape: int) -> Any:
    return _RNG.standard_normal(shape, np.float32)


def _attention(einsum: Any, softmax: Any) -> Callable[..., Any]:
    def attend(x: Any, query: Any, key: Any, value: Any, mix: Any) -> Any:
        q, k, v = (einsum("bsd,dhe->bshe", x, kernel) for kernel in (query, key, value))
        weights = softmax(einsum("bqhe,bkhe->bhqk", q, k) / 1024)
        return einsum("bshe,hed->bsd", einsum("bhqk,bkhe->bqhe", weights, v), mix)

    return attend


def _tf_convolve(image: Any, kernel: Any) -> Any:
    return tf.nn.conv2d(image, kernel, 1, "SAME")


def _jax_convolve(image: Any, kernel: Any) -> Any:
    return jax.lax.conv_general_dilated(
        image, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _tf_gradients(image: Any, kernel: Any, upstream: Any) -> Any:
    return tf.gradients(_tf_convolve(image, kernel), [image, kernel], upstream)


def _jax_gradients(image: Any, kernel: Any, upstream: Any) -> Any:
    return jax.vjp(_jax_convolve, image, kernel)[1](upstream)


def _tf_summed_gradients(batches: Any, kernel: Any) -> Any:
    def turn(at: Any, total: Any) -> Any:
        loss = tf.reduce_mean(tf.tanh(batches[at] @ kernel) ** 2)
        return at + 1, total + tf.gradients(loss, kernel)[0]

    return tf.while_loop(lambda at, _: at < batches.shape[0], turn, (0, tf.zeros(kernel.shape)))[1]


def _jax_summed_gradients(batches: Any, kernel: Any) -> Any:
    gradient = jax.grad(lambda kernel, batch: jnp.mean(jnp.tanh(batch @ kernel) ** 2))
    return jax.lax.fori_loop(
        0, len(batches), lambda at, total: total + gradient(kernel, batches[at]), 0 * kernel
    )


def _tf_picked_gradient(hidden: Any, labels: Any, head: Any) -> Any:
    scores = tf.nn.log_softmax(tf.einsum("bsd,dv->bsv", hidden, head))
    return tf.gradients(-tf.reduce_mean(tf.gather(scores, labels, batch_dims=2)), head)


def _jax_picked_gradient(hidden: Any, labels: Any, head: Any) -> Any:
    def loss(head: Any) -> Any:
        scores = jax.nn.log_softmax(hidden @ head)
        return -jnp.mean(jnp.take_along_axis(scores, labels[..., None], 2))

    return jax.grad(loss)(head)


def _windowed_attention(einsum: Any, softmax: Any, windows: Any) -> Callable[..., Any]:
    def attend(q: Any, k: Any, v: Any) -> Any:
        weights = softmax(einsum("bsd,bswd->bsw", q, windows(k)) / 8)
        return einsum("bsw,bswd->bsd", weights, windows(v))

    return attend


def _tf_windows(x: Any) -> Any:
    return tf.signal.frame(tf.pad(x, [[0, 0], [15, 0], [0, 0]]), 16, 1, axis=1)


def _jax_windows(x: Any) -> Any:
    padded = jnp.pad(x, [[0, 0], [15, 0], [0, 0]])
    return jnp.stack([padded[:, start : start + x.shape[1]] for start in range(16)], 2)


def _grouped_attention(ops: Any, softmax: Any) -> Callable[..., Any]:
    """Eight query heads share two key heads. `ops` is TensorFlow or JAX's NumPy."""

    def attend(x: Any, query: Any, key: Any, value: Any, mix: Any) -> Any:
        q, k, v = (ops.reshape(x @ kernel, [2, 64, -1, 32]) for kernel in (query, key, value))
        weights = softmax(ops.einsum("bqhe,bkhe->bhqk", q, ops.repeat(k, 4, 2)) / 2048)
        heads = ops.einsum("bhqk,bkhe->bqhe", weights, ops.repeat(v, 4, 2))
        return ops.reshape(heads, [2, 64, 256]) @ mix

    return attend


def _tf_dilated_depthwise(image: Any, kernel: Any) -> Any:
    spread = tf.space_to_batch(image, [2, 2], [[2, 2], [2, 2]])
    convolved = tf.nn.depthwise_conv2d(spread, kernel, [1] * 4, "VALID")
    return tf.batch_to_space(convolved, [2, 2], [[0, 0], [0, 0]])


def _jax_dilated_depthwise(image: Any, kernel: Any) -> Any:
    return jax.lax.conv_general_dilated(
        image,
        jnp.swapaxes(kernel, 2, 3),
        (1, 1),
        "SAME",
        rhs_dilation=(2, 2),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=image.shape[-1],
    )


_IMAGE, _KERNEL, _WIDE = (
    _normal(2, 64, 64, 16),
    (_normal(3, 3, 16, 16), "...."),
    (_normal(32, 4096), ".x"),
)
_HEADS = [(_normal(128, 8, 16), ".x.") for _ in range(3)]

PROGRAMS = [
    Program(
        "MLP, batch and hidden units split",
        _SQUARE,
        [(_normal(64, 128), "x."), (_normal(128, 512), ".y"), (_normal(512, 128), "y.")],
        ["x."],
        lambda x, up, down: tf.nn.relu(x @ up) @ down,
        lambda x, up, down: jax.nn.relu(x @ up) @ down,
    ),
    Program(
        "Attention, heads split",
        _LINE,
        [(_normal(4, 64, 128), "..."), *_HEADS, (_normal(8, 16, 128), "x..")],
        ["..."],
        _attention(tf.einsum, tf.nn.softmax),
        _attention(jnp.einsum, jax.nn.softmax),
    ),
    Program(
        "MatMul, all three split in 2-D",
        _SQUARE,
        [(_normal(256, 256), "xy"), (_normal(256, 256), "xy")],
        ["xy"],
        tf.matmul,
        jnp.matmul,
    ),
    Program("Softmax along the split", _LINE, [_WIDE], [".x"], tf.nn.softmax, jax.nn.softmax),
    Program(
        "Embedding, rows split",
        _LINE,
        [(_normal(4096, 64), "x."), (_RNG.integers(0, 4096, (8, 32), np.int32), "..")],
        ["..."],
        tf.gather,
        lambda table, ids: table[ids],
    ),
    Program(
        "Convolution, height split",
        _LINE,
        [(_IMAGE, ".x.."), _KERNEL],
        [".x.."],
        _tf_convolve,
        _jax_convolve,
    ),
    Program(
        "Convolution, height and width split",
        _SQUARE,
        [(_IMAGE, ".xy."), _KERNEL],
        [".xy."],
        _tf_convolve,
        _jax_convolve,
    ),
    Program(
        "Both gradients of a convolution, height split",
        _LINE,
        [(_IMAGE, ".x.."), _KERNEL, (_normal(2, 64, 64, 16), ".x..")],
        [".x..", "...."],
        _tf_gradients,
        _jax_gradients,
    ),
    Program(
        "Max pooling, 3 wide with stride 2, height split",
        _LINE,
        [(_IMAGE, ".x..")],
        [".x.."],
        lambda image: tf.nn.max_pool2d(image, 3, 2, "SAME"),
        lambda image: jax.lax.reduce_window(
            image, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"
        ),
    ),
    Program(
        "Cumsum along the split",
        _LINE,
        [_WIDE],
        [".x"],
        lambda x: tf.cumsum(x, 1),
        lambda x: jnp.cumsum(x, 1),
    ),
    Program(
        "Top 8 along the split",
        _LINE,
        [_WIDE],
        ["..", ".."],
        lambda x: tf.math.top_k(x, 8),
        lambda x: jax.lax.top_k(x, 8),
    ),
    Program(
        "Argmax along the split",
        _LINE,
        [_WIDE],
        ["."],
        lambda x: tf.argmax(x, 1, tf.int32),
        lambda x: jnp.argmax(x, 1),
    ),
    Program(
        "Gradients summed over 8 batches in a loop, rows split",
        _LINE,
        [(_normal(8, 256, 128), ".x."), (_normal(128, 128) / 16, "..")],
        [".."],
        _tf_summed_gradients,
        _jax_summed_gradients,
    ),
    Program(
        "Gradient of picked log-probabilities, vocabulary split",
        _LINE,
        [
            (_normal(4, 64, 64), "..."),
            (_RNG.integers(0, 4000, (4, 64), np.int32), ".."),
            (_normal(64, 4000) / 8, ".x"),
        ],
        [".x"],
        _tf_picked_gradient,
        _jax_picked_gradient,
    ),
    Program(
        "MatMul with int8 weights, batch and weights split",
        _LINE,
        [
            (_normal(2048, 512), "x."),
            (_RNG.integers(-127, 127, (512, 512), np.int8), "x."),
            (_normal(512), "."),
        ],
        ["x."],
        lambda x, codes, scale: x @ (tf.cast(codes, tf.float32) * scale),
        lambda x, codes, scale: x @ (codes.astype(np.float32) * scale),
    ),
    Program(
        "Attention in windows of 16, length split",
        _LINE,
        [(_normal(2, 512, 64), ".x.") for _ in range(3)],
        [".x."],
        _windowed_attention(tf.einsum, tf.nn.softmax, _tf_windows),
        _windowed_attention(jnp.einsum, jax.nn.softmax, _jax_windows),
    ),
    Program(
        "Attention with 2 key heads, columns split",
        _LINE,
        [
            (_normal(2, 64, 256), "..."),
            *((_normal(256, width), ".x") for width in (256, 64, 64)),
            (_normal(256, 256), "x."),
        ],
        ["..."],
        _grouped_attention(tf, tf.nn.softmax),
        _grouped_attention(jnp, jax.nn.softmax),
    ),
    Program(
        "Dilated depthwise convolution, height split",
        _LINE,
        [(_IMAGE, ".x.."), (_normal(3, 3, 16, 1), "....")],
        [".x.."],
        _tf_dilated_depthwise,
        _jax_dilated_depthwise,
    ),
]
