"""Moves that are JAX programs: a few random steps, converted into one XlaCallModule."""

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax import lax

from tests.fuzz.moves import DTYPES, move
from tests.support.jax_exports import converted


def _module(b, steps, *operands):
    """Dynamic sizes at one place share a symbol, so the call fails unless they are equal."""
    if any(each.dtype == tf.string for each in operands):
        raise TypeError("JAX has no strings")
    chosen = [b.pick(*steps) for _ in range(b.pick(1, 2, 3))]

    def program(x, *others):
        for step in chosen:
            x = step(b, x, *others)
        return x

    try:
        with jax.enable_x64():
            return converted(program, [range(each.shape.rank) for each in operands])(*operands)
    except (
        NotImplementedError,
        jax.errors.InconclusiveDimensionOperation,
        AssertionError,
    ) as error:
        raise ValueError("JAX cannot export it") from error


def _axis(b, x):
    return int(b.rng.integers(x.ndim))


def _along(b, x, item):
    return x[(*[slice(None)] * _axis(b, x), item)]


def _padded(b, x, _):
    amounts = [
        (b.pick(0, 2, -1), b.pick(0, 1), b.pick(0, 0, 1)) if b.chance(0.5) else (0, 0, 0)
        for _ in x.shape
    ]
    return lax.pad(x, np.ones((), x.dtype), amounts)


def _updated(b, x, at):
    axis = _axis(b, x)
    return lax.dynamic_update_slice_in_dim(
        x, lax.dynamic_slice_in_dim(x, 1 - at, 1, axis), at, axis
    )


def _taken(b, x, at):
    ids = jnp.stack([at, at + 1, -at, 0])
    return jnp.take(
        x, b.pick(ids, ids.reshape(2, 2), at), _axis(b, x), mode=b.pick("fill", "clip", "wrap")
    )


def _scanned(b, x, _):
    return lax.scan(lambda last, row: (row, last), x[0], x, reverse=b.chance(0.5))[1]


_MOVING = [
    *(_padded, _updated, _taken, _scanned),
    lambda b, x, _: _along(
        b, x, b.pick(slice(1, None), slice(None, None, 2), slice(None, None, -1), -1, None)
    ),
    lambda b, x, _: jnp.concatenate(jnp.split(x, 2, axis := _axis(b, x))[::-1], axis),
    lambda b, x, _: jnp.repeat(x, 2, _axis(b, x)),
    lambda b, x, _: x.transpose(b.rng.permutation(x.ndim)),
    lambda b, x, _: x.reshape(-1, *x.shape[b.pick(1, 2) :]),
    lambda b, x, _: jnp.broadcast_to(x, (2, *x.shape)),
    lambda b, x, at: x.at[at].set(x[0], mode=b.pick("drop", "clip")),
    lambda b, x, at: lax.switch(at, [lambda x: x, jnp.flip, jnp.zeros_like], x),
    lambda b, x, _: jnp.where(
        jnp.indices(x.shape).sum(0) % 3 > x.shape[0] // 2, x, jnp.zeros_like(x)
    ),
]
_EXACT = [
    *(
        lambda b, x, y, f=f: f(x, y.astype(x.dtype))
        for f in (lax.add, lax.mul, lax.rem, lax.lt, lax.eq, lax.bitwise_xor)
    ),
    lambda b, x, y: b.pick(lax.div, jnp.floor_divide, jnp.remainder)(
        x.astype(np.int32), b.pick(y.astype(np.int32), 3)
    ),
    lambda b, x, y: b.pick(lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)(
        x, y
    ),
    lambda b, x, _: b.pick(lax.round, jnp.round, lax.sign, lax.population_count, jnp.floor)(x),
    lambda b, x, _: x.real.astype(b.pick(*(name for name in DTYPES if name != "string"))),
    lambda b, x, _: b.pick(jnp.argsort, jnp.sort, jnp.argmax, jnp.argmin, jnp.any)(x, _axis(b, x)),
    lambda b, x, _: lax.top_k(x, 1)[b.pick(0, 1)],
]


def _convolved(b, x):
    image, options = (
        x.reshape(-1, 1, x.shape[-1]),
        {"lhs_dilation": [b.pick(1, 2)], "rhs_dilation": [b.pick(1, 2)]},
    )
    kernel = np.arange(6, dtype=x.dtype).reshape(2, 1, 3) / 4
    return lax.conv_general_dilated(
        image, kernel.astype(x.dtype), [b.pick(1, 2)], [(3, b.pick(1, 2))], **options
    )


def _pooled(b, x):
    widths, strides = ([b.pick(1, 2) for _ in x.shape] for _ in range(2))
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, widths, strides, "SAME")


_SUMMING = [
    *(_convolved, _pooled),
    lambda b, x: b.pick(jnp.sum, jnp.cumsum, jnp.mean)(x, _axis(b, x)),
    lambda b, x: jnp.tensordot(x, x, [tuple(range(_axis(b, x) % 2, x.ndim))] * 2),
    lambda b, x: jax.ops.segment_sum(x, jnp.arange(x.shape[0]) % 4 - 1, 2),
    lambda b, x: jnp.tanh(x),
    lambda b, x: jnp.fft.fft(x.astype(np.complex64)).real,  # It has no rule.
]


def _pooled_extreme(b, x, _):
    widths = [b.pick(1, 2) for _ in x.shape]
    return lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, widths, [1] * x.ndim, "SAME")


def _segment_ids(x):
    return jnp.arange(x.shape[0]) % 4 - 1


_EXTREMES = [
    _pooled_extreme,
    lambda b, x, _: b.pick(jnp.max, jnp.min)(x, b.pick(None, _axis(b, x)), keepdims=True),
    lambda b, x, _: x - jnp.max(x, _axis(b, x), keepdims=True, initial=b.pick(-np.inf, 0)),
    lambda b, x, y: b.pick(lax.max, lax.min)(x, y),
    lambda b, x, _: b.pick(jax.nn.relu, lambda x: jnp.clip(x, -1, 1), lambda x: jnp.maximum(0, x))(
        x
    ),
    lambda b, x, _: b.pick(lax.cummax, lax.cummin)(x, _axis(b, x)),
    lambda b, x, _: b.pick(jax.ops.segment_max, jax.ops.segment_min)(x, _segment_ids(x), 2),
    lambda b, x, _: x + jax.random.normal(jax.random.key(b.pick(0, 1)), (), x.dtype),
]


@move()
def jax_moving(b, x):
    return _module(b, _MOVING, x, b.size())


@move(smooth=False)
def jax_exact(b, x):
    return _module(b, _EXACT, x, b.partner(x))


@move(rounds=True)
def jax_summing(b, x):
    if x.dtype != tf.float32:  # The error that is allowed goes by the types outside the module.
        x = tf.cast(x, tf.float32) if x.dtype != tf.string else x
    return _module(b, _SUMMING, x)


@move(rounds=True)
def jax_extremes(b, x):
    x = x if x.dtype.is_floating or x.dtype == tf.string else tf.cast(x, tf.float32)
    return _module(b, _EXTREMES, x, b.partner(x))


JAX_MOVES = [each.__name__ for each in (jax_moving, jax_exact, jax_summing, jax_extremes)]
