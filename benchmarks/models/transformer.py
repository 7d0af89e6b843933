"""A stack of pre-norm transformer layers, written once for TensorFlow, dtx and DTensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dtx.runtime.quiet import tf

HEADS = 8
# Megatron's layout: the first product of each pair is split by columns, and the second by rows.
SPLITS: dict[str, list[str | None]] = {
    "query": [None, "model"],
    "key": [None, "model"],
    "value": [None, "model"],
    "mix": ["model", None],
    "up": [None, "model"],
    "up_bias": ["model"],
    "down": ["model", None],
}
SPEC = {
    "mesh": {"model": 4},
    "inputs": {"x": "replicated"},
    "variables": {f"*/{name}": layout for name, layout in SPLITS.items()},
    "outputs": {"y": "replicated"},
}


def initial_weights(layers: int, width: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
        ("query", "key", "value", "mix"), (width, width)
    )
    shapes |= {"up": (width, 4 * width), "up_bias": (4 * width,), "down": (4 * width, width)}
    shapes |= dict.fromkeys(
        ("mix_bias", "down_bias", "scale_1", "shift_1", "scale_2", "shift_2"), (width,)
    )
    return {
        f"layer_{layer}/{name}": rng.normal(float("scale" in name), shape[0] ** -0.5, shape).astype(
            np.float32
        )
        for layer in range(layers)
        for name, shape in shapes.items()
    }


def forward(weights: Mapping[str, Any], x: Any) -> Any:
    layers: dict[str, dict[str, Any]] = {}
    for path, weight in weights.items():
        layer, _, name = path.partition("/")
        layers.setdefault(layer, {})[name] = weight
    for layer, own in layers.items():
        with tf.name_scope(layer):
            x = _layer(own, x)
    return x


def export(
    path: Path,
    weights: Mapping[str, Any],
    shape: tuple[int, ...],
    function: Callable[..., Any] = forward,
    compiled: bool | None = None,
) -> Path:
    variables = {name: tf.Variable(value, name=name) for name, value in weights.items()}
    module = tf.Module()
    module.held = list(variables.values())
    serve = tf.function(
        lambda x: {"y": function(variables, x)},
        [tf.TensorSpec(shape, name="x")],
        autograph=False,
        jit_compile=compiled,
    )
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(
        module, str(path), signatures=serve.get_concrete_function(), options=options
    )
    return path


def _layer(w: Mapping[str, Any], x: Any) -> Any:
    batch, length, width = x.shape
    normed = _norm(x) * w["scale_1"] + w["shift_1"]
    query, key, value = (
        tf.reshape(_dense(normed, w[name]), (batch, length, HEADS, width // HEADS))
        for name in ("query", "key", "value")
    )
    attention = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", query, key) * (width // HEADS) ** -0.5)
    mixed = tf.reshape(tf.einsum("bhqk,bkhd->bqhd", attention, value), (batch, length, width))
    x += _dense(mixed, w["mix"]) + w["mix_bias"]
    hidden = tf.nn.gelu(_dense(_norm(x) * w["scale_2"] + w["shift_2"], w["up"]) + w["up_bias"])
    return x + _dense(hidden, w["down"]) + w["down_bias"]


def _dense(x: Any, kernel: Any) -> Any:
    return tf.einsum("bsi,io->bso", x, kernel)


def _norm(x: Any) -> Any:
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + 1e-5)
