"""The float ops that NumPy rounds as TensorFlow does, so that planning can compute them."""

import numpy as np

EXACT_ON_FLOATS: dict[str, np.ufunc] = {
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Floor": np.floor,
    "Ceil": np.ceil,
}
