"""Measures the error of a result against the original's, and sets the tolerance for it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from dtx.ir import FLOATS, DType
from dtx.report.document import Match
from dtx.sharding import Layout, Mesh
from dtx.validation.spill import unload

Array = NDArray[Any]

_TOLERANCES = {
    DType.float64: 1e-9,
    DType.complex128: 1e-9,
    DType.float32: 1e-4,
    DType.complex64: 1e-4,
    DType.float16: 1e-2,
    DType.bfloat16: 4e-2,
}
_FLOAT8_TOLERANCE = 0.25
_UPDATE_FACTOR = 100  # optimizers such as Adam magnify the rounding of small gradients
_MAX_UPDATE_TOLERANCE = 0.25
# A number this large stands for infinity in a mask, and must not set the scale for its neighbours.
_MASK_VALUE = 1e9
_CHUNK_ELEMENTS = 1 << 15
_CHUNKS_IN_MEMORY = 16  # of an array on disk


@dataclass(frozen=True)
class Difference:
    """The error of one result. With a tolerance of 0, it is the share of elements that differ."""

    error: float
    tolerance: float
    device: int | None = None
    # Describes a difference that has no size, such as a wrong shape. The error is then infinite.
    problem: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        if self.problem:
            text = self.problem
        elif self.tolerance:
            text = f"its error is {self.error:.1e}, and the tolerance {self.tolerance:.0e}"
        else:
            text = f"{100 * self.error:.3g}% of its elements differ"
        return text if self.device is None else f"on device {self.device}, {text}"

    def as_match(self) -> Match:
        """The entry for the report, with numbers rounded to three digits."""
        error = float(f"{self.error:.3g}") if math.isfinite(self.error) else None
        tolerance = float(f"{self.tolerance:.3g}")
        if self.passed:
            return Match(passed=True, error=error, tolerance=tolerance)
        return Match(
            passed=False, error=error, tolerance=tolerance, device=self.device, problem=str(self)
        )


def worst(differences: Iterable[Difference]) -> Difference:
    return max(differences, key=lambda difference: difference.error)


def is_inexact(dtype: DType) -> bool:
    """Whether it is a float or complex type."""
    return dtype in FLOATS or dtype in _TOLERANCES


def tolerance_for(dtypes: Iterable[DType]) -> float:
    """The tolerance of the least precise of these types, or 0 if none of them rounds."""
    tolerances = (
        _TOLERANCES.get(dtype, _FLOAT8_TOLERANCE) for dtype in dtypes if is_inexact(dtype)
    )
    return max(tolerances, default=0.0)


class Expectation:
    """A global tensor from the original, to compare results with. A tolerance of 0 means equality.

    The error is the largest difference, relative to the tensor's largest magnitude. For a variable,
    whose value `before` the calls is given, it is the root mean square of the difference, relative
    to that of the update. That way a small update that goes missing is noticed.
    """

    def __init__(self, value: Array, tolerance: float, before: Array | None = None) -> None:
        self.value = value
        self.tolerance = tolerance
        self._is_update = before is not None and before.shape == value.shape
        if not tolerance:
            return
        if before is not None and self._is_update:
            self.tolerance = max(tolerance, min(tolerance * _UPDATE_FACTOR, _MAX_UPDATE_TOLERANCE))
            # However small the update, the variable's own rounding must stay within the tolerance.
            epsilon = float(ml_dtypes.finfo(value.dtype).eps)
            magnitude = _rms(_widen(chunk) for (chunk,) in _in_chunks(value))
            with np.errstate(invalid="ignore"):
                update = _rms(_widen(new) - _widen(old) for new, old in _in_chunks(value, before))
            self._scale = update + 2 * epsilon * magnitude / self.tolerance
        else:
            self._scale = max(_largest_magnitude(chunk) for (chunk,) in _in_chunks(value))

    def compare(self, actual: Array) -> Difference:
        """The difference of a global tensor."""
        return self._difference(actual, self.value)

    def compare_blocks(
        self, blocks: Iterable[tuple[int, Array]], layout: Layout, mesh: Mesh
    ) -> Difference:
        """The worst difference among the blocks of a sharded tensor, each after its device."""
        differences = []
        for device, block in blocks:
            difference = self._difference(block, layout.block(self.value, mesh, device))
            differences.append(replace(difference, device=device))
        return worst(differences)

    def _difference(self, actual: Array, expected: Array) -> Difference:
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            problem = f"it is {_describe_type(actual)} in place of {_describe_type(expected)}"
            return Difference(math.inf, self.tolerance, problem=problem)
        differing = 0
        squares = largest = 0.0
        for got, wanted in _in_chunks(actual, expected):
            both_nan = (got != got) & (wanted != wanted)
            differs = ~np.asarray((got == wanted) | both_nan)
            differing += int(np.count_nonzero(differs))
            if not self.tolerance or not differs.any():
                continue
            # From here on, only the elements that differ are looked at.
            got, wanted = _widen(got[differs]), _widen(wanted[differs])
            if not (np.isfinite(got).all() and np.isfinite(wanted).all()):
                problem = "its NaNs or infinities are not the original's"
                return Difference(math.inf, self.tolerance, problem=problem)
            errors = np.abs(got - wanted)
            if self._is_update:
                squares += float(np.square(errors).sum())
            else:
                # In a tensor with no magnitude of its own, zeros are compared absolutely.
                floor = self._scale if self._scale else np.asarray(wanted == 0, float)
                largest = max(largest, float((errors / np.maximum(np.abs(wanted), floor)).max()))

        if not differing or not self.tolerance:
            return Difference(differing / max(actual.size, 1), self.tolerance)
        if self._is_update:
            return Difference(math.sqrt(squares / actual.size) / (self._scale or 1), self.tolerance)
        return Difference(largest, self.tolerance)


def _in_chunks(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """Matching views of arrays of one shape, small enough that their temporaries do not count."""
    for number, chunks in enumerate(_divide(arrays), 1):
        yield chunks
        if number % _CHUNKS_IN_MEMORY == 0:
            for array in arrays:
                unload(array)


def _divide(arrays: tuple[Array, ...]) -> Iterator[tuple[Array, ...]]:
    size, shape = arrays[0].size, arrays[0].shape
    if size <= _CHUNK_ELEMENTS:
        yield arrays
    elif rows := _CHUNK_ELEMENTS // (size // shape[0]):
        for start in range(0, shape[0], rows):
            yield tuple(array[start : start + rows] for array in arrays)
    else:
        for row in zip(*arrays, strict=True):
            yield from _divide(row)


def _describe_type(array: Array) -> str:
    return f"{array.dtype} {list(array.shape)}"


def _widen(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _largest_magnitude(array: Array) -> float:
    magnitudes = np.abs(_widen(array))
    return float(magnitudes.max(initial=0, where=magnitudes < _MASK_VALUE))


def _rms(chunks: Iterable[Array]) -> float:
    """The root mean square of the finite elements."""
    squares, count = 0.0, 0
    for chunk in chunks:
        finite = chunk[np.isfinite(chunk)]
        squares += float(np.square(np.abs(finite)).sum())
        count += finite.size
    return math.sqrt(squares / max(count, 1))
