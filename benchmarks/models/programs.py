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
]
