"""Evaluating shape arithmetic while planning. Elements may be Dims, or None where only the run can tell."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx import bounds
from dtx.ir import INDICES, DType, Node, Requirement, Value, dims, proofs, requirements
from dtx.ir.dims import Dim, Expr
from dtx.rules.declaration import CannotShard
from dtx.rules.factors import Factors
from dtx.rules.helpers.operands import elements, integers, is_number, made_by
from dtx.rules.ops.slicing import slice_items

Array = NDArray[Any]
_OF_SHAPES: dict[str, Callable[[Sequence[Dim]], Any]] = {
    "Shape": list,
    "ShapeN": list,
    "VariableShape": list,
    "Size": dims.product,
    "Rank": len,
}
_FOLDED_TYPES = (*INDICES, DType.bool, DType.float32, DType.float64)
_EXACT_ON_FLOATS = {"AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply, "RealDiv": np.divide}
_EXACT_ON_FLOATS |= {"Floor": np.floor, "Ceil": np.ceil}  # type: ignore[dict-item]
# A size is a plain integer here, and wraps around in the graph. These ops can make one that does.
_GROWING = (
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
# These give another result for a number that has wrapped around.
_COMPARING = (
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
_MODEST_SIZE = (
    64  # arithmetic that overflows even at this size, as a hash does, is left to TensorFlow
)
_VAST_SIZE = 2**29  # what does not overflow at this size is not checked


def fold(node: Node) -> list[Array | None]:
    """What is known of each result's elements; an empty list if nothing is."""
    if not node.outputs or node.outputs[0].dtype not in _FOLDED_TYPES:
        return []
    if node.op in _OF_SHAPES:
        shapes = [
            value.shape if node.op == "VariableShape" else value.own_shape for value in node.inputs
        ]
        results = [None if shape is None else _OF_SHAPES[node.op](shape) for shape in shapes]
    elif node.op == "TensorListLength":
        results = [node.inputs[0].list_length]
    elif (bound := _absorbing(node)) is not None:
        results = [bound]
    elif node.op in _FOLDERS and any(value.constant is not None for value in node.inputs):
        try:
            result = (
                _fold_floats(node)
                if _has_floats(node)
                else _FOLDERS[node.op](node, *map(_array, node.inputs))
            )
        except (CannotShard, ArithmeticError, IndexError, ValueError):
            return []  # TensorFlow will compute it, or say what is wrong with it.
        results = result if isinstance(result, list) else [result]
    else:
        return []
    if node.op in _GROWING:
        results = [_without_overflows(results[0], node.outputs[0].dtype)]
    return [
        stored(result, value.dtype) for result, value in zip(results, node.outputs, strict=False)
    ]


def _absorbing(node: Node) -> Dim | None:
    """min(n, max(n, x)) is n, whatever x is. That is how `bincount` comes by its length, and so a ragged tensor."""
    if node.op != "Minimum" or node.outputs[0].shape != () or node.outputs[0].dtype not in INDICES:
        return None
    for bound, other in (node.inputs, node.inputs[::-1]):
        inner = made_by(other, "Maximum")
        if (
            bound.is_known
            and inner
            and any(is_number(each, elements(bound)[0]) for each in inner.inputs)
        ):
            return elements(bound)[0]
    return None


def _overflows(item: Any, dtype: DType, size: int) -> bool:
    """Whether an element depends on sizes, and may not fit its type when they are up to this large."""
    if not isinstance(item, Expr) or dtype not in INDICES:
        return False
    return max(map(abs, dims.interval(item, size))) > int(np.iinfo(dtype.numpy).max)


def _without_overflows(result: Any, dtype: DType) -> Any:
    kept = np.frompyfunc(lambda item: None if _overflows(item, dtype, _MODEST_SIZE) else item, 1, 1)
    return kept(np.array(result, object))


def folding_requirements(node: Node, factors: Factors | None) -> Iterator[Requirement]:
    """What must hold for an op to do as it was folded, or to take sizes as they were folded. Ask after `fold`."""
    is_folded = any(value.constant is not None for value in node.outputs) and node.op in _FOLDERS
    compares = is_folded and (node.op in _COMPARING or node.outputs[0].dtype == DType.bool)
    for at, value in enumerate(node.inputs):
        is_read_as_sizes = (
            not is_folded and factors is not None and not factors.operands[at] and value.rank <= 2
        )
        if (
            value.dtype == DType.int32
            and value.constant is not None
            and (compares or is_read_as_sizes)
        ):
            for item in value.constant.flat if value.constant.dtype == object else ():
                if _overflows(item, value.dtype, _VAST_SIZE):
                    fits = dims.minimum(2**31 - 1 - item, item + 2**31)
                    yield Requirement(
                        fits, "its arithmetic on sizes must not overflow int32", (item,)
                    ).assumed()
    if is_folded and node.op in ("FloorDiv", "FloorMod"):
        for divisor in filter(None, _array(node.inputs[1]).flat):
            yield Requirement(
                dims.distance(divisor, 0) - 1, "it must not divide by zero", (divisor,)
            )
    elif is_folded and node.op == "BroadcastArgs":
        yield from (
            requirements.broadcastable(*pair)
            for pair in _broadcast_pairs(*map(_array, node.inputs))
        )
    elif is_folded and node.op == "BroadcastGradientArgs":
        for pair in _broadcast_pairs(*map(_array, node.inputs)):
            units = (size for size in pair if pair[0] != pair[1] and proofs.is_unit(size))
            yield from (
                requirements.not_empty(size, "a tensor that is stretched").assumed()
                for size in units
            )


def _array(value: Value) -> Array:
    shape = [size for size in value.dims if isinstance(size, int)]
    if (
        value.shape is None
        or len(shape) < value.rank
        or math.prod(shape) > bounds.MAX_FOLDED_ELEMENTS
    ):
        raise CannotShard("too large to fold")
    return np.full(shape, None, object) if value.constant is None else value.constant.astype(object)


def stored(result: Any, dtype: DType) -> Array | None:
    array = np.array(result, object)
    items = list(array.flat)
    if len(items) > bounds.MAX_FOLDED_ELEMENTS or (items and all(item is None for item in items)):
        return None
    if any(item is None or isinstance(item, Expr) for item in items):
        return array
    if dtype in INDICES:  # Integers wrap, as they do in TensorFlow.
        return (
            np.array([int(item) % 2**64 for item in items], np.uint64)
            .astype(dtype.numpy)
            .reshape(array.shape)
        )
    return array.astype(dtype.numpy)


def _has_floats(node: Node) -> bool:
    return any(value.dtype not in (*INDICES, DType.bool) for value in (*node.inputs, *node.outputs))


def _fold_floats(node: Node) -> Any:
    """Sizes pass through floats where an image is resized by a factor. Only exact operations are folded."""
    arrays = [
        value.constant
        for value in node.inputs
        if value.constant is not None and value.constant.dtype != object
    ]
    if len(arrays) < len(node.inputs) or any(
        a.size > 4 or not np.isfinite(a).all() for a in arrays
    ):
        return None
    with np.errstate(all="raise"):
        if node.op in ("Cast", "Identity") and node.inputs[0].dtype in _FOLDED_TYPES:
            return arrays[0].astype(node.outputs[0].dtype.numpy)
        return _EXACT_ON_FLOATS[node.op](*arrays) if node.op in _EXACT_ON_FLOATS else None


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*items: Any) -> Any:
        return None if any(item is None for item in items) else function(*items)

    return lambda node, *arrays: np.frompyfunc(guarded, len(arrays), 1)(*arrays)


def _less(a: Dim, b: Dim) -> bool | None:
    return True if dims.at_most(a + 1, b) else False if dims.at_most(b, a) else None


def _equal(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if _less(a, b) or _less(b, a) else None


def _negated(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def _reduction(function: Callable[[Any, Any], Any], of_nothing: Any) -> Callable[..., Any]:
    def reduce(node: Node, array: Array, _: Array) -> Any:
        if any(item is None for item in array.flat):
            return None
        if not array.size:
            return np.full(_array(node.outputs[0]).shape, of_nothing, object)
        for axis in integers(node.inputs[1]):
            array = np.frompyfunc(function, 2, 1).reduce(array, axis, keepdims=True)
        return _reshaped(node, array)

    return reduce


def _cast(node: Node, array: Array) -> Any:
    to_bool = node.outputs[0].dtype == DType.bool
    return _each(lambda item: _negated(_equal(item, 0)) if to_bool else item + 0)(node, array)


def _reshaped(node: Node, array: Array, *_: Array) -> Any:
    return array.reshape(_array(node.outputs[0]).shape)


def _strided_slice(node: Node, array: Array, *_: Array) -> Any:
    begin, end, strides = map(integers, node.inputs[1:])
    return array[tuple(slice_items(node.attrs, begin, end, strides))]


def _slice(node: Node, array: Array, *_: Array) -> Any:
    sides = zip(integers(node.inputs[1]), integers(node.inputs[2]), array.shape, strict=True)
    spans = [
        (start, length if size == -1 else start + size, length) for start, size, length in sides
    ]
    if not all(0 <= start <= end <= length for start, end, length in spans):
        raise IndexError("the slice is out of range")  # NumPy would clamp it.
    return array[tuple(slice(start, end) for start, end, _ in spans)]


def _split(node: Node, *arrays: Array) -> Any:
    data, axis = (1, 0) if node.op == "Split" else (0, 2)
    dim = integers(node.inputs[axis])[0]
    return np.split(
        arrays[data],
        np.cumsum([_array(part).shape[dim] for part in node.outputs[:-1]], dtype=int),
        dim,
    )


def _gather(node: Node, array: Array, indices: Array, _: Array) -> Any:
    picked = integers(node.inputs[1])
    if node.attrs["batch_dims"] or min(picked, default=0) < 0:
        return None
    return np.take(
        array, np.reshape(np.array(picked, int), indices.shape), integers(node.inputs[2])[0]
    )


def _range(node: Node, *_: Array) -> Any:
    indices = range(*(integers(value)[0] for value in node.inputs))
    return np.array(indices, object) if len(indices) <= bounds.MAX_FOLDED_ELEMENTS else None


def _stitch(node: Node, *arrays: Array) -> Any:
    count = len(arrays) // 2
    merged: dict[int, Any] = {}
    for indices, places, data in zip(node.inputs[:count], arrays, arrays[count:], strict=False):
        if places.shape != data.shape:
            return None
        merged |= dict(zip(integers(indices), data.flat, strict=True))
    return (
        np.array([merged.get(at) for at in range(max(merged) + 1)], object)
        if min(merged) >= 0
        else None
    )


def _scatter(node: Node, *arrays: Array) -> Any:
    """Paddings and starts are often built so. An index out of range is left for the op to refuse or to drop."""
    at = int(node.op != "ScatterNd")
    result = arrays[0].copy() if at else np.zeros(_array(node.outputs[0]).shape, object)
    shape, updates = arrays[at].shape, arrays[at + 1]
    if not shape or not result.size or updates.shape != (*shape[:-1], *result.shape[shape[-1] :]):
        return None
    places = np.reshape(np.array(integers(node.inputs[at]), int), shape)
    if node.outputs[0].dtype not in INDICES or places.min(initial=0) < 0:
        return None
    rows = places.reshape(-1, shape[-1])
    if node.op == "TensorScatterUpdate" and len(np.unique(rows, axis=0)) < len(rows):
        return None  # Which update wins is not defined.
    for position in np.ndindex(*shape[:-1]):
        place, new = tuple(places[position]), updates[position]
        result[place] = (
            new
            if node.op == "TensorScatterUpdate"
            else _each(operator.add)(node, result[place], new)
        )
    return result


def _inverse(node: Node, _: Array) -> Any:
    order = integers(node.inputs[0])
    return np.argsort(order) if sorted(order) == list(range(len(order))) else None


def _list_diff(node: Node, *_: Array) -> Any:
    kept = [
        (item, at)
        for at, item in enumerate(integers(node.inputs[0]))
        if item not in integers(node.inputs[1])
    ]
    return [np.array([pair[side] for pair in kept], object) for side in (0, 1)]


def _concat_offset(node: Node, _: Array, *shapes: Array) -> Any:
    axis, offsets = integers(node.inputs[0])[0], [np.zeros(len(shape), object) for shape in shapes]
    if len({tuple(np.delete(shape, axis)) for shape in shapes}) > 1 and all(
        isinstance(s, int) for s in np.ravel(shapes)
    ):
        raise ValueError("the shapes differ")
    for before, offset, shape in zip(offsets, offsets[1:], shapes, strict=False):
        offset[axis] = (
            None if shape[axis] is None or before[axis] is None else before[axis] + shape[axis]
        )
    return offsets


def _broadcast_pairs(first: Array, second: Array) -> list[tuple[Any, Any]]:
    rank = max(len(first), len(second))
    pairs = list(
        zip(*([1] * (rank - len(shape)) + list(shape) for shape in (first, second)), strict=True)
    )
    if any(a is None or b is None for a, b in pairs):
        raise CannotShard("the sizes are not known")
    return pairs


def _broadcast_shape(node: Node, first: Array, second: Array) -> Any:
    return np.array([proofs.broadcast(*pair) for pair in _broadcast_pairs(first, second)], object)


def _gradient_axes(node: Node, first: Array, second: Array) -> Any:
    pairs = _broadcast_pairs(first, second)
    if any(a != b and not proofs.is_unit(a) and not proofs.is_unit(b) for a, b in pairs):
        raise CannotShard("the sizes may or may not broadcast")
    if list(first) == list(second):
        return [np.array([], object)] * 2
    summed = [[size == 1 or (a != b and proofs.is_unit(size)) for size in (a, b)] for a, b in pairs]
    return [
        np.array([at for at, each in enumerate(summed) if each[side]], object) for side in (0, 1)
    ]


def _select(node: Node, *arrays: Array) -> Any:
    if node.op == "Select" and arrays[0].ndim not in (0, arrays[1].ndim):
        return None
    return np.frompyfunc(lambda test, a, b: None if test is None else a if test else b, 3, 1)(
        *arrays
    )


def _spread(node: Node, array: Array) -> Any:
    return np.broadcast_to(array, _array(node.outputs[0]).shape)


_FOLDERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("Identity", "StopGradient", "Reshape", "ExpandDims", "Squeeze", "EnsureShape"), _reshaped
    ),
    **dict.fromkeys(("Add", "AddV2"), _each(operator.add)),
    **dict.fromkeys(("Select", "SelectV2"), _select),
    **dict.fromkeys(("RealDiv", "Floor", "Ceil"), lambda *_: None),
    "Sub": _each(operator.sub),
    "Mul": _each(operator.mul),
    "Neg": _each(operator.neg),
    "Abs": _each(lambda item: dims.maximum(item, -item)),
    "FloorDiv": _each(lambda a, b: None if b == 0 else a // b),
    "FloorMod": _each(lambda a, b: None if b == 0 else a % b),
    "TruncateDiv": _each(
        lambda a, b: a // b if dims.at_most(0, a) and dims.at_most(1, b) else None
    ),
    "TruncateMod": _each(lambda a, b: a % b if dims.at_most(0, a) and dims.at_most(1, b) else None),
    "Maximum": _each(dims.maximum),
    "Minimum": _each(dims.minimum),
    "Equal": _each(_equal),
    "NotEqual": _each(lambda a, b: _negated(_equal(a, b))),
    "Less": _each(_less),
    "Greater": _each(lambda a, b: _less(b, a)),
    "LessEqual": _each(lambda a, b: _negated(_less(b, a))),
    "GreaterEqual": _each(lambda a, b: _negated(_less(a, b))),
    "LogicalAnd": _each(operator.and_),
    "LogicalOr": _each(operator.or_),
    "LogicalNot": _each(operator.not_),
    "AddN": _each(lambda *items: functools.reduce(operator.add, items)),
    "Prod": _reduction(operator.mul, 1),
    "Sum": _reduction(operator.add, 0),
    "Min": _reduction(dims.minimum, None),
    "Max": _reduction(dims.maximum, None),
    "All": _reduction(operator.and_, True),
    "Any": _reduction(operator.or_, False),
    **dict.fromkeys(("ScatterNd", "TensorScatterAdd", "TensorScatterUpdate"), _scatter),
    "Cast": _cast,
    "Fill": lambda node, _, item: _spread(node, item),
    "BroadcastTo": lambda node, array, _: _spread(node, array),
    "Range": _range,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "GatherV2": _gather,
    "DynamicStitch": _stitch,
    "ListDiff": _list_diff,
    "ConcatOffset": _concat_offset,
    "BroadcastGradientArgs": _gradient_axes,
    "BroadcastArgs": _broadcast_shape,
    "InvertPermutation": _inverse,
    "Pack": lambda node, *arrays: np.stack(arrays, node.attrs["axis"]),
    "Split": _split,
    "SplitV": _split,
    "Unpack": lambda node, array: list(np.moveaxis(array, node.attrs["axis"], 0)),
    "ConcatV2": lambda node, *arrays: np.concatenate(arrays[:-1], integers(node.inputs[-1])[0]),
    "Transpose": lambda node, array, _: array.transpose(integers(node.inputs[1])),
    "ReverseV2": lambda node, array, _: np.flip(array, tuple(integers(node.inputs[1]))),
    "ZerosLike": lambda _, array: np.zeros(array.shape, object),
}
