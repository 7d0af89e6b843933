"""Recognises indices that are affine in their position, as those of `range(n)[:, None] * 2` are."""

from typing import NamedTuple

import numpy as np

from dtx.ir import INDICES, Dim, Value

_MAX_DEPTH = 12  # of the arithmetic that is followed


class Affine(NamedTuple):
    """A tensor of integers: its first element, and what one step along each dimension adds."""

    offset: Dim
    steps: tuple[int, ...]


def affine_form(value: Value, depth: int = _MAX_DEPTH) -> Affine | None:
    """The form of a tensor's elements, if it follows from the ops that compute them."""
    node = value.producer
    if value.dtype not in INDICES or value.shape is None:
        return None
    if value.is_known:
        return _form_of_elements(value)
    if node is None or not depth:
        return None
    if node.op == "Range":
        start, _, step = (affine_form(operand, depth - 1) for operand in node.inputs)
        if start is None or step is None or not isinstance(step.offset, int):
            return None
        return Affine(start.offset, (step.offset,))
    if node.op in ("Identity", "Cast", "Reshape", "ExpandDims", "Squeeze"):
        return _reshaped(affine_form(node.inputs[0], depth - 1), node.inputs[0], value)
    if node.op not in ("Add", "AddV2", "Sub", "Mul"):
        return None
    left, right = (_broadcast(affine_form(each, depth - 1), each, value) for each in node.inputs)
    if left is None or right is None:
        return None
    if node.op == "Mul":
        return _scaled(left, right) or _scaled(right, left)
    sign = -1 if node.op == "Sub" else 1
    steps = (a + sign * b for a, b in zip(left.steps, right.steps, strict=True))
    return Affine(left.offset + sign * right.offset, tuple(steps))


def _form_of_elements(value: Value) -> Affine | None:
    assert value.constant is not None
    array = value.constant.astype(object)
    if not array.size:
        return None
    steps = []
    for dim in range(array.ndim):
        differences = set(np.diff(array, axis=dim).flat) or {0}
        step = differences.pop()
        if differences or not isinstance(step, int):
            return None
        steps.append(step)
    return Affine(array.flat[0], tuple(steps))


def _reshaped(form: Affine | None, operand: Value, result: Value) -> Affine | None:
    """The form after sizes of 1 have been added or dropped."""
    if form is None:
        return None
    old = [(size, step) for size, step in zip(operand.dims, form.steps, strict=True) if size != 1]
    if [size for size, _ in old] != [size for size in result.dims if size != 1]:
        return None
    steps = (step for _, step in old)
    return Affine(form.offset, tuple(0 if size == 1 else next(steps) for size in result.dims))


def _broadcast(form: Affine | None, operand: Value, result: Value) -> Affine | None:
    if form is None:
        return None
    sizes = zip(reversed(operand.dims), reversed(result.dims), strict=False)
    if any(own not in (1, size) for own, size in sizes):
        return None  # Only the run shows whether it is broadcast.
    steps = (0 if size == 1 else step for size, step in zip(operand.dims, form.steps, strict=True))
    return Affine(form.offset, (*[0] * (result.rank - operand.rank), *steps))


def _scaled(form: Affine, factor: Affine) -> Affine | None:
    if any(factor.steps) or not isinstance(factor.offset, int):
        return None
    return Affine(form.offset * factor.offset, tuple(step * factor.offset for step in form.steps))
