"""Chains of dense layers and of convolutions, written once for TensorFlow and JAX."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

DENSE_INPUT, IMAGE = (2048, 512), (1, 512, 512, 3)
DENSE_LAYERS, MICRO_BATCHES = 4, 8


def dense_weights() -> dict[str, Any]:
    rng, width = np.random.default_rng(0), DENSE_INPUT[1]
    shapes = {"up": (width, 4 * width), "down": (4 * width, width)}
    return {
        f"layer_{layer}/{name}": rng.standard_normal(shape, np.float32) / shape[0] ** 0.5
        for layer in range(DENSE_LAYERS)
        for name, shape in shapes.items()
    }


def dense_layer(x: Any, up: Any, down: Any, mean: Callable[..., Any], relu: Any) -> Any:
    centred = x - mean(x, -1, keepdims=True)
    normed = centred / (mean(centred * centred, -1, keepdims=True) + 1e-5) ** 0.5
    return x + relu(normed @ up) @ down


def dense(weights: Mapping[str, Any], x: Any, mean: Callable[..., Any], relu: Any) -> Any:
    for layer in range(DENSE_LAYERS):
        up, down = weights[f"layer_{layer}/up"], weights[f"layer_{layer}/down"]
        x = dense_layer(x, up, down, mean, relu)
    return mean(x, -1)


def kernels() -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {
        f"layer_{layer}/kernel": rng.standard_normal((3, 3, channels, 32), np.float32) / 17
        for layer, channels in enumerate([IMAGE[3]] + [32] * 7)
    }


def convolutions(weights: Mapping[str, Any], x: Any, mean: Any, relu: Any, convolve: Any) -> Any:
    for name in sorted(weights):
        x = relu(convolve(x, weights[name]))
    return mean(x, -1)
