"""Element types, numbered as TensorFlow numbers them."""

import enum
import functools
from typing import Any

import numpy as np


class DType(enum.Enum):
    float32 = 1
    float64 = 2
    int32 = 3
    uint8 = 4
    int16 = 5
    int8 = 6
    string = 7
    complex64 = 8
    int64 = 9
    bool = 10
    qint8 = 11
    quint8 = 12
    qint32 = 13
    bfloat16 = 14
    qint16 = 15
    quint16 = 16
    uint16 = 17
    complex128 = 18
    float16 = 19
    resource = 20
    variant = 21
    uint32 = 22
    uint64 = 23
    float8_e5m2 = 24
    float8_e4m3fn = 25
    float8_e4m3fnuz = 26
    float8_e4m3b11fnuz = 27
    float8_e5m2fnuz = 28
    int4 = 29
    uint4 = 30

    def __str__(self) -> str:
        return self.name

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type. Strings and handles are Python objects, and so count as 8 bytes each."""
        if self.name in ("string", "resource", "variant"):
            return np.dtype(object)
        unquantized = self.name.removeprefix("q")
        if unquantized == "bool" or hasattr(np, unquantized):  # NumPy 1.26 has no `np.bool`.
            return np.dtype(unquantized)
        import ml_dtypes  # It can take a second to import, and few models need it.

        scalar: type[np.generic] = getattr(ml_dtypes, self.name)
        return np.dtype(scalar)

    @property
    def size(self) -> int:
        """Bytes of one element."""
        return self.numpy.itemsize


FLOATS = frozenset(dtype for dtype in DType if "float" in dtype.name)
HALVES = frozenset({DType.float16, DType.bfloat16})
INTEGERS = frozenset(dtype for dtype in DType if dtype.name.startswith(("int", "uint")))
QUANTIZED = frozenset(dtype for dtype in DType if dtype.name.startswith("q"))
INDICES = frozenset({DType.int32, DType.int64})
HANDLES = frozenset({DType.resource, DType.variant})


def negative_zero(dtype: DType) -> complex:
    """The exact identity of addition. Adding +0.0 is not one, since it turns -0.0 into +0.0."""
    if dtype.numpy.kind == "c":
        return complex(-0.0, -0.0)
    return -0.0 if dtype in FLOATS else 0
