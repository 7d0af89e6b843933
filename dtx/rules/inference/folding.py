"""Constant folding of shape arithmetic, at planning time.

A folded tensor is a small NumPy array. Its elements may be numbers, symbolic sizes, or None where
they are known only at run time. So `tf.shape(x)[0] * 2` folds to `2*x[0]`, even for a dynamic
batch. `evaluators.py` computes the single ops.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dtx import bounds
from dtx.ir import INDICES, DType, Node, Requirement, Value, dims, proofs, requirements
from dtx.ir.dims import Dim, Expr
from dtx.rules.declaration import CannotShard
from dtx.rules.factors import Factors
from dtx.rules.helpers.operands import elements, is_number, made_by
from dtx.rules.inference.evaluators import (
    EVALUATORS,
    FOLDED_TYPES,
    Array,
    broadcast_pairs,
    evaluate,
    known_elements,
)

# The ops whose results follow from their operands' shapes.
_SHAPE_READERS: dict[str, Callable[[Sequence[Dim]], Any]] = {
    "Shape": list,
    "ShapeN": list,
    "VariableShape": list,
    "Size": dims.product,
    "Rank": len,
}

# A symbolic size is an unbounded integer, while the graph's integers wrap around.
# These ops can produce a number that wraps.
_MAY_OVERFLOW = (
    "Add",
    "AddV2",
    "AddN",
    "Sub",
    "Mul",
    "Sum",
    "Prod",
    "Cast",
    "ScatterNd",
    "TensorScatterAdd",
)
# These give another result for an operand that has wrapped, as comparisons do.
_SENSITIVE_TO_OVERFLOW = (
    "Abs",
    "Cast",
    "FloorDiv",
    "FloorMod",
    "Max",
    "Maximum",
    "Min",
    "Minimum",
    "TruncateDiv",
    "TruncateMod",
)
# Arithmetic that overflows even for sizes this small, as a hash does, is left to TensorFlow.
_SMALL_SIZE = 64
# Arithmetic that does not overflow even for sizes this large is not checked at run time.
_HUGE_SIZE = 2**29


def fold(node: Node) -> list[Array | None]:
    """What is known of the elements of each result. The list may be empty if nothing is."""
    if not node.outputs or node.outputs[0].dtype not in FOLDED_TYPES:
        return []
    results = _raw_results(node)
    if results and node.op in _MAY_OVERFLOW:
        results = [_without_overflows(results[0], node.outputs[0].dtype)]
    pairs = zip(results, node.outputs, strict=False)
    return [as_constant(result, value.dtype) for result, value in pairs]


def _raw_results(node: Node) -> list[Any]:
    """Each result as anything that NumPy can make an array of."""
    if node.op in _SHAPE_READERS:
        return [_read_shape(node.op, value) for value in node.inputs]
    if node.op == "TensorListLength":
        return [node.inputs[0].list_length]
    if (bound := _clamped_to_one_value(node)) is not None:
        return [bound]
    if node.op not in EVALUATORS or all(value.constant is None for value in node.inputs):
        return []
    try:
        return evaluate(node)
    except (CannotShard, ArithmeticError, IndexError, ValueError):
        return []  # TensorFlow will compute it, or say what is wrong with it.


def _read_shape(op: str, value: Value) -> Any:
    shape = value.shape if op == "VariableShape" else value.tf_shape
    return None if shape is None else _SHAPE_READERS[op](shape)


def _clamped_to_one_value(node: Node) -> Dim | None:
    """n, if the node is min(n, max(n, x)) for a known scalar n and any x.

    That is how `tf.math.bincount` computes its length if `minlength` and `maxlength` are equal, and
    so how a ragged tensor gets its number of rows.
    """
    result = node.outputs[0]
    if node.op != "Minimum" or result.shape != () or result.dtype not in INDICES:
        return None
    left, right = node.inputs
    for limit, other in (left, right), (right, left):
        maximum = made_by(other, "Maximum")
        if maximum and limit.is_known:
            bound = elements(limit)[0]
            if any(is_number(operand, bound) for operand in maximum.inputs):
                return bound
    return None


def as_constant(result: Any, dtype: DType) -> Array | None:
    """A folded result as `Value.constant` holds it, or None if it is too large or all unknown.

    The array has this type, unless an element is symbolic or unknown: then it holds objects.
    """
    array = np.array(result, object)
    items = list(array.flat)
    is_unknown = bool(items) and all(item is None for item in items)
    if is_unknown or len(items) > bounds.MAX_FOLDED_ELEMENTS:
        return None
    if any(item is None or isinstance(item, Expr) for item in items):
        return array
    if dtype in INDICES:  # Integers wrap around, as they do in TensorFlow.
        wrapped = np.array([int(item) % 2**64 for item in items], np.uint64)
        return wrapped.astype(dtype.numpy).reshape(array.shape)
    return array.astype(dtype.numpy)


def _may_overflow(item: Any, dtype: DType, largest_size: int) -> bool:
    """Whether an element is symbolic, and may not fit its type if sizes are up to this large."""
    if not isinstance(item, Expr) or dtype not in INDICES:
        return False
    low, high = dims.interval(item, largest_size)
    return max(abs(low), abs(high)) > int(np.iinfo(dtype.numpy).max)


def _without_overflows(result: Any, dtype: DType) -> Any:
    def kept(item: Any) -> Any:
        return None if _may_overflow(item, dtype, _SMALL_SIZE) else item

    return np.frompyfunc(kept, 1, 1)(np.array(result, object))


def folding_requirements(node: Node, factors: Factors | None) -> Iterator[Requirement]:
    """What must hold at run time for folding to have been right. Call it after `fold`.

    That concerns an op that was folded, and an op that reads folded operands as sizes.
    """
    is_folded = node.op in EVALUATORS and any(value.constant is not None for value in node.outputs)
    if is_folded:
        if node.op in _SENSITIVE_TO_OVERFLOW or node.outputs[0].dtype == DType.bool:
            for value in node.inputs:
                yield from _fits_int32(value)
        yield from _operand_requirements(node)
    elif factors is not None:
        for position, value in enumerate(node.inputs):
            # A rule may read sizes from any small operand to which it gives no labels.
            if not factors.operands[position] and value.rank <= 2:
                yield from _fits_int32(value)


def _fits_int32(value: Value) -> Iterator[Requirement]:
    if value.dtype != DType.int32 or value.constant is None or value.constant.dtype != object:
        return
    for item in value.constant.flat:
        if _may_overflow(item, value.dtype, _HUGE_SIZE):
            slack = dims.minimum(2**31 - 1 - item, item + 2**31)
            text = "its arithmetic on sizes must not overflow int32"
            yield Requirement(slack, text, (item,)).assumed()


def _operand_requirements(node: Node) -> Iterator[Requirement]:
    """What a folded op would have checked, or what its evaluator assumed."""
    if node.op in ("FloorDiv", "FloorMod"):
        for divisor in known_elements(node.inputs[1]).flat:
            if divisor is not None and divisor != 0:  # Otherwise that element was not folded.
                slack = dims.distance(divisor, 0) - 1
                yield Requirement(slack, "it must not divide by zero", (divisor,))
    elif node.op == "BroadcastArgs":
        for pair in broadcast_pairs(*map(known_elements, node.inputs)):
            yield requirements.broadcastable(*pair)
    elif node.op == "BroadcastGradientArgs":
        for first, second in broadcast_pairs(*map(known_elements, node.inputs)):
            for size in first, second:
                # A size that is 1, or 0 for tiny inputs, was taken to be 1.
                if first != second and proofs.is_unit(size):
                    yield requirements.not_empty(size, "a tensor that is broadcast").assumed()
