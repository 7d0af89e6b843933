"""The conditions that an op puts on its operands' sizes.

A device sees only its own block, so its kernels cannot check a condition on global sizes. Each one
that `proofs.py` cannot prove is therefore checked on every call.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from dtx.ir import dims
from dtx.ir.dims import Dim, Symbol

WAY_OUT = (
    "dtx relies on this, though TensorFlow may not. "
    "Expand the model with these sizes fixed by --shape"
)
SHOWN = ". It has"  # ends a message; the numbers follow it


@dataclass(frozen=True)
class Requirement:
    """The condition `slack >= 0`. A call that breaks it fails with `text` and the `shown` sizes."""

    slack: Dim
    text: str
    shown: tuple[Dim, ...]
    is_assumed: bool = False  # dtx needs it, and the original model may run without it

    def unless(self, slack: Dim) -> Requirement:
        """The same requirement, waived where this other `slack` is 0 or more."""
        return replace(self, slack=dims.maximum(self.slack, slack))

    def assumed(self) -> Requirement:
        return replace(self, is_assumed=True)

    def message(self) -> str:
        text = f"{self.text}. {WAY_OUT}" if self.is_assumed else self.text
        return text + SHOWN

    def symbols(self) -> Iterator[Symbol]:
        return dims.symbols([self.slack, *self.shown])


def at_most(a: Dim, b: Dim, text: str) -> Requirement:
    return Requirement(b - a, text, (a, b))


def not_negative(number: Dim, what: str) -> Requirement:
    return Requirement(number, f"{what} must not be negative", (number,))


def not_empty(size: Dim, what: str) -> Requirement:
    return Requirement(size - 1, f"{what} must not be empty", (size,))


def equal(a: Dim, b: Dim, text: str = "two sizes must be equal") -> Requirement:
    return Requirement(-dims.distance(a, b), text, (a, b))


def multiple(size: Dim, step: Dim, what: str) -> Requirement:
    return Requirement(-(size % step), f"{what} must be divisible by {step}", (size,))


def broadcastable(a: Dim, b: Dim) -> Requirement:
    requirement = equal(a, b, "two sizes must be equal, or one of them 1")
    return requirement.unless(-dims.distance(a, 1)).unless(-dims.distance(b, 1))
