"""Estimates rounding noise by *jitter*: moving inputs and weights by one rounding step."""

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from dtx.output.folder import NamedSignature
from dtx.report.document import Variable
from dtx.runtime.arrays import Arrays
from dtx.runtime.quiet import tf
from dtx.runtime.session import Session
from dtx.validation.comparison import Difference, is_inexact

NOISE_FACTOR = 4  # an error may be this many times the measured noise


def is_noise(difference: Difference, noise: float) -> bool:
    """Whether a float result fails, but by no more than rounding alone would explain."""
    return 0 < difference.tolerance < difference.error <= NOISE_FACTOR * noise < math.inf


def jitter_weights(session: Session, variables: Mapping[str, Variable]) -> None:
    """Jitter the float variables, which are given by node name. `session.restore()` undoes it."""
    nodes = [
        node
        for node, variable in variables.items()
        if is_inexact(variable.dtype) and session.state.has_variable(node)
    ]
    session.state.update(nodes, _jitter_tensor)


def jitter_inputs(signature: NamedSignature, calls: list[Arrays]) -> list[Arrays]:
    """The inputs of each call, with those that are floats jittered."""
    floats = {key for key, described in signature.inputs.items() if is_inexact(described.dtype)}
    return [
        {key: _jitter(value) if key in floats else value for key, value in inputs.items()}
        for inputs in calls
    ]


def _jitter(array: NDArray[Any]) -> NDArray[Any]:
    signs = np.random.default_rng(array.size).choice([-1.0, 1.0], array.shape)
    # Integer values are left alone: they are often masks or indices, which do not round.
    is_integer = np.round(array.real.astype(np.float64)) == array
    steps = np.where(is_integer, 0, signs)
    epsilon = float(ml_dtypes.finfo(array.dtype).eps)
    return np.asarray(array * (1 + steps * epsilon)).astype(array.dtype)


def _jitter_tensor(value: Any) -> Any:
    """`_jitter` in TensorFlow's ops, so that a weight never leaves its device."""
    wide = value if value.dtype.size >= tf.float32.size else tf.cast(value, tf.float32)
    real = tf.math.real(wide)
    goes_up = tf.random.stateless_uniform(tf.shape(wide), [tf.size(wide, tf.int64), 0]) < 0.5
    epsilon = tf.constant(float(ml_dtypes.finfo(value.dtype.as_numpy_dtype).eps), real.dtype)
    moved = wide * tf.cast(1 + tf.where(goes_up, epsilon, -epsilon), wide.dtype)
    return tf.cast(tf.where(tf.equal(tf.round(real), real), wide, moved), value.dtype)
