"""Move inputs and weights by one rounding step, to learn how much of a result is rounding noise."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from dtx.output.folder import NamedSignature
from dtx.report.document import Variable
from dtx.runtime.arrays import Arrays
from dtx.runtime.session import Session
from dtx.validation.comparison import Difference, is_inexact

NOISE_FACTOR = 4


def is_noise(difference: Difference, noise: float) -> bool:
    """Whether a float result fails by no more than rounding alone would explain."""
    return 0 < difference.tolerance < difference.error <= NOISE_FACTOR * noise < float("inf")


def jitter_weights(session: Session, variables: Mapping[str, Variable]) -> None:
    """`variables` is keyed by node. `session.restore()` undoes this."""
    floats = (node for node, variable in variables.items() if is_inexact(variable.dtype))
    session.write(
        {
            node: _jitter(value)
            for node, value in session.read(filter(session.has_variable, floats)).items()
        }
    )


def jitter_inputs(signature: NamedSignature, calls: list[Arrays]) -> list[Arrays]:
    floats = {key for key, described in signature.inputs.items() if is_inexact(described.dtype)}
    return [
        {key: _jitter(value) if key in floats else value for key, value in inputs.items()}
        for inputs in calls
    ]


def _jitter(array: NDArray[Any]) -> NDArray[Any]:
    # Whole numbers are left alone: they are often masks or indices, which do not round.
    whole = np.round(array.real.astype(np.float64)) == array
    steps = np.where(whole, 0, np.random.default_rng(array.size).choice([-1.0, 1.0], array.shape))
    return np.asarray(array * (1 + steps * float(ml_dtypes.finfo(array.dtype).eps))).astype(
        array.dtype
    )
