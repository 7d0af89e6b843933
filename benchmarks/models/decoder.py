"""A compiled decode loop with a KV cache for each layer, written once for TensorFlow and JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import transformer
from dtx.runtime.quiet import tf

LAYERS, BATCH, TURNS = 4, 4, 32


@dataclass(frozen=True)
class _Library:
    """What the loop needs beyond operators."""

    einsum: Callable[..., Any]
    reshape: Callable[..., Any]
    where: Callable[..., Any]
    softmax: Callable[[Any], Any]
    relu: Callable[[Any], Any]
    mean: Callable[..., Any]
    rsqrt: Callable[[Any], Any]
    empty_cache: Callable[[tuple[int, ...]], Any]
    update: Callable[[Any, Any, list[Any]], Any]
    loop: Callable[
        [Callable[[Any, Any], Any], Any], Any
    ]  # of TURNS turns, from a first state to the last


def initial_weights(width: int) -> dict[str, Any]:
    return {
        name: value
        for name, value in transformer.initial_weights(LAYERS, width).items()
        if value.ndim == 2
    }


def spec(devices: int) -> dict[str, Any]:
    layouts = {
        name: layout for name, layout in transformer.SPEC["variables"].items() if len(layout) == 2
    }
    return {**transformer.SPEC, "mesh": {"model": devices}, "variables": layouts}


def export(path: Path, weights: Mapping[str, Any], shape: tuple[int, ...]) -> Path:
    def loop(turn: Callable[[Any, Any], Any], first: Any) -> Any:
        return tf.while_loop(
            lambda at, _: at < TURNS, lambda at, state: (at + 1, turn(at, state)), (0, first)
        )[1]

    def update(cache: Any, entry: Any, start: list[Any]) -> Any:
        from tensorflow.compiler.tf2xla.python import xla

        return xla.dynamic_update_slice(cache, entry, start)

    ops = tf.einsum, tf.reshape, tf.where, tf.nn.softmax, tf.nn.relu, tf.reduce_mean, tf.math.rsqrt
    library = _Library(*ops, tf.zeros, update, loop)
    return transformer.export(
        path, weights, shape, lambda held, x: _decode(library, held, x), compiled=True
    )


def _jax_library(empty_cache: Callable[[tuple[int, ...]], Any]) -> _Library:
    import jax
    import jax.numpy as jnp

    ops = jnp.einsum, jnp.reshape, jnp.where, jax.nn.softmax, jax.nn.relu, jnp.mean, jax.lax.rsqrt
    return _Library(
        *ops,
        empty_cache,
        jax.lax.dynamic_update_slice,
        functools.partial(jax.lax.fori_loop, 0, TURNS),
    )


def export_from_jax(path: Path, weights: Mapping[str, Any], shape: tuple[int, ...]) -> Path:
    import jax.numpy as jnp
    from jax.experimental import jax2tf

    decode = jax2tf.convert(
        functools.partial(_decode, _jax_library(jnp.zeros)), with_gradient=False
    )
    return transformer.export(path, weights, shape, lambda held, x: decode(dict(held), x))


def in_jax(weights: Mapping[str, Any], x: Any) -> Callable[[], Any]:
    """On all of JAX's devices: the weights in Megatron's layout, and the caches split by heads."""
    import jax
    import jax.numpy as jnp

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("model",))

    def sharding(*axes: str | None) -> Any:
        return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))

    library = _jax_library(
        lambda shape: jax.lax.with_sharding_constraint(
            jnp.zeros(shape), sharding(None, None, "model")
        )
    )
    placed = {
        name: jax.device_put(value, sharding(*transformer.SPLITS[name.partition("/")[2]]))
        for name, value in weights.items()
    }
    replicated = jax.device_put(x, sharding())
    decode = jax.jit(lambda held, x: _decode(library, held, x), out_shardings=sharding())
    return lambda: np.asarray(decode(placed, replicated))


def _decode(ops: _Library, weights: Mapping[str, Any], prompt: Any) -> Any:
    batch, width = prompt.shape
    heads = (transformer.HEADS, width // transformer.HEADS)

    def norm(x: Any) -> Any:
        return x * ops.rsqrt(ops.mean(x * x, -1, keepdims=True) + 1e-5)

    def layer(at: Any, number: int, x: Any, keys: Any, values: Any) -> tuple[Any, tuple[Any, Any]]:
        def dense(x: Any, name: str) -> Any:
            return x @ weights[f"layer_{number}/{name}"]

        normed = norm(x)
        query = ops.reshape(dense(normed, "query"), (batch, *heads))
        keys = ops.update(
            keys, ops.reshape(dense(normed, "key"), (1, batch, *heads)), [at, 0, 0, 0]
        )
        values = ops.update(
            values, ops.reshape(dense(normed, "value"), (1, batch, *heads)), [at, 0, 0, 0]
        )
        scores = ops.einsum("bhd,tbhd->bht", query, keys) * heads[1] ** -0.5
        attention = ops.softmax(ops.where(at >= np.arange(TURNS, dtype=np.int32), scores, -1e9))
        x += dense(
            ops.reshape(ops.einsum("bht,tbhd->bhd", attention, values), (batch, width)), "mix"
        )
        return x + dense(ops.relu(dense(norm(x), "up")), "down"), (keys, values)

    def turn(at: Any, state: Any) -> Any:
        # The prompt enters every iteration. Otherwise rounding errors would grow with each one, and
        # no results would agree.
        x, caches = prompt + norm(state[0]) / 2, []
        for number, cache in enumerate(state[1]):
            x, cache = layer(at, number, x, *cache)
            caches.append(cache)
        return x, caches

    empty = ops.empty_cache((TURNS, batch, *heads))
    return ops.loop(turn, (prompt, [(empty, empty)] * LAYERS))[0]
