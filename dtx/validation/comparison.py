"""Measures the error of a result against the original's, and sets the tolerance for it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from dtx.ir import FLOATS, DType
from dtx.report.document import Match
from dtx.sharding import Layout, Mesh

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
        wide = _widen(value)
        if before is not None and self._is_update:
            self.tolerance = max(tolerance, min(tolerance * _UPDATE_FACTOR, _MAX_UPDATE_TOLERANCE))
            # However small the update, the variable's own rounding must stay within the tolerance.
            epsilon = float(ml_dtypes.finfo(value.dtype).eps)
            rounding = 2 * epsilon * _rms(wide) / self.tolerance
            with np.errstate(invalid="ignore"):
                self._scale = _rms(wide - _widen(before)) + rounding
        else:
            magnitudes = np.abs(wide)
            self._scale = float(magnitudes.max(initial=0, where=magnitudes < _MASK_VALUE))

    def compare(self, actual: Array) -> Difference:
        """The difference of a global tensor."""
        return self._difference(actual, self.value)

    def compare_blocks(self, blocks: Mapping[int, Array], layout: Layout, mesh: Mesh) -> Difference:
        """The worst difference among the blocks of a sharded tensor, which are given by device."""
        differences = []
        for device, block in blocks.items():
            difference = self._difference(block, layout.block(self.value, mesh, device))
            differences.append(replace(difference, device=device))
        return worst(differences)

    def _difference(self, actual: Array, expected: Array) -> Difference:
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            problem = f"it is {_describe_type(actual)} in place of {_describe_type(expected)}"
            return Difference(math.inf, self.tolerance, problem=problem)
        both_nan = (actual != actual) & (expected != expected)
        differs = ~np.asarray((actual == expected) | both_nan)
        if not differs.any() or not self.tolerance:
            share = int(np.count_nonzero(differs)) / max(differs.size, 1)
            return Difference(share, self.tolerance)

        # From here on, only the elements that differ are looked at.
        actual = _widen(actual[differs])
        expected = _widen(expected[differs])
        if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
            problem = "its NaNs or infinities are not the original's"
            return Difference(math.inf, self.tolerance, problem=problem)
        if self._is_update:
            rms_over_all = _rms(actual - expected) * math.sqrt(actual.size / differs.size)
            error = rms_over_all / self._scale if self._scale else rms_over_all
        else:
            # In a tensor with no magnitude of its own, zeros are compared absolutely.
            floor = self._scale if self._scale else np.asarray(expected == 0, float)
            error = float((np.abs(actual - expected) / np.maximum(np.abs(expected), floor)).max())
        return Difference(error, self.tolerance)


def _describe_type(array: Array) -> str:
    return f"{array.dtype} {list(array.shape)}"


def _widen(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _rms(array: Array) -> float:
    """The root mean square of the finite elements."""
    finite = array[np.isfinite(array)]
    return float(np.linalg.norm(finite)) / math.sqrt(max(finite.size, 1))
