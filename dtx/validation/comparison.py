"""How far a result lies from the original's, and how far it may."""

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
_MASK_VALUE = (
    1e9  # such a number stands for infinity, and must not set the scale for its neighbours
)


@dataclass(frozen=True)
class Difference:
    """`problem` describes a difference that has no size, such as a wrong shape; `error` is then infinite."""

    error: float
    tolerance: float
    device: int | None = None
    problem: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        place = "" if self.device is None else f"on device {self.device}, "
        if self.problem or not self.tolerance:
            return place + (self.problem or f"{100 * self.error:.3g}% of its elements differ")
        return f"{place}its error is {self.error:.1e}, and the tolerance {self.tolerance:.0e}"

    def match(self) -> Match:
        error = float(f"{self.error:.3g}") if math.isfinite(self.error) else None
        figures = self.passed, error, float(f"{self.tolerance:.3g}")
        return Match(*figures) if self.passed else Match(*figures, self.device, str(self))


def worst(differences: Iterable[Difference]) -> Difference:
    return max(differences, key=lambda difference: difference.error)


def is_inexact(dtype: DType) -> bool:
    return dtype in FLOATS or dtype in _TOLERANCES


def tolerance_for(dtypes: Iterable[DType]) -> float:
    """What the least precise of these types allows."""
    return max(
        (_TOLERANCES.get(dtype, _FLOAT8_TOLERANCE) for dtype in dtypes if is_inexact(dtype)),
        default=0.0,
    )


class Expectation:
    """A global tensor of the original. A tolerance of 0 asks for equality.

    The error is the largest difference over the tensor's largest magnitude. For a variable, whose value
    `before` the calls is given, it is the root mean square difference over that of the update, so that a
    small update that goes missing is seen.
    """

    def __init__(self, value: Array, tolerance: float, before: Array | None = None) -> None:
        self.value = value
        self.tolerance = tolerance
        self._is_update = before is not None and before.shape == value.shape
        if not tolerance:
            return
        wide = _wide(value)
        if before is not None and self._is_update:
            self.tolerance = max(tolerance, min(tolerance * _UPDATE_FACTOR, _MAX_UPDATE_TOLERANCE))
            rounding = 2 * float(ml_dtypes.finfo(value.dtype).eps) * _rms(wide) / self.tolerance
            with np.errstate(invalid="ignore"):
                self._scale = _rms(wide - _wide(before)) + rounding
        else:
            sizes = np.abs(wide)
            self._scale = float(sizes.max(initial=0, where=sizes < _MASK_VALUE))

    def whole(self, got: Array) -> Difference:
        return self._difference(got, self.value)

    def blocks(self, got: Mapping[int, Array], layout: Layout, mesh: Mesh) -> Difference:
        """The worst among the devices' blocks."""
        return worst(
            replace(self._difference(block, layout.block(self.value, mesh, device)), device=device)
            for device, block in got.items()
        )

    def _difference(self, got: Array, want: Array) -> Difference:
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            problem = (
                f"it is {got.dtype} {list(got.shape)} in place of {want.dtype} {list(want.shape)}"
            )
            return Difference(math.inf, self.tolerance, problem=problem)
        same = np.asarray((got == want) | ((got != got) & (want != want)))
        if same.all() or not self.tolerance:
            return Difference(int(np.count_nonzero(~same)) / max(same.size, 1), self.tolerance)
        got, want = _wide(got[~same]), _wide(want[~same])
        if not (np.isfinite(got).all() and np.isfinite(want).all()):
            return Difference(
                math.inf, self.tolerance, problem="its NaNs or infinities are not the original's"
            )
        if self._is_update:
            error = _rms(got - want) * math.sqrt(got.size / same.size) / (self._scale or 1)
        else:
            error = float(
                (np.abs(got - want) / np.maximum(np.abs(want), self._scale or _unit(want))).max()
            )
        return Difference(error, self.tolerance)


def _unit(want: Array) -> Array:
    """The scale for a tensor with no magnitude of its own: zeros are compared absolutely."""
    return np.asarray(want == 0, float)


def _wide(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _rms(array: Array) -> float:
    finite = array[np.isfinite(array)]
    return float(np.linalg.norm(finite)) / math.sqrt(max(finite.size, 1))
