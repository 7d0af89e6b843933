"""NumPy implementations of the ops that shape arithmetic uses, for `folding.py`.

An evaluator is given the node, and an array of objects for each operand. It returns an array, or a
list of them for several results. None stands for an element, or a result, that is not known.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dtx import bounds
from dtx.ir import INDICES, DType, Node, Value, dims, proofs
from dtx.ir.dims import Dim
from dtx.rules.declaration import CannotShard
from dtx.rules.helpers.exact_floats import EXACT_ON_FLOATS
from dtx.rules.helpers.operands import integers
from dtx.rules.ops.slicing import slice_items

Array: TypeAlias = NDArray[Any]
Evaluator: TypeAlias = Callable[..., Any]

FOLDED_TYPES = (*INDICES, DType.bool, DType.float32, DType.float64)
_MAX_FOLDED_FLOATS = 4


def evaluate(node: Node) -> list[Any]:
    """The results of an op in `EVALUATORS`. It may raise if the operands do not suit the op."""
    tensors = (*node.inputs, *node.outputs)
    if all(value.dtype in (*INDICES, DType.bool) for value in tensors):
        result = EVALUATORS[node.op](node, *map(known_elements, node.inputs))
    else:
        result = _evaluate_floats(node)
    return result if isinstance(result, list) else [result]


def known_elements(value: Value) -> Array:
    """A small tensor's elements as objects, with None for those that are not known."""
    shape = _static_shape(value)
    return np.full(shape, None, object) if value.constant is None else value.constant.astype(object)


def _static_shape(value: Value) -> tuple[int, ...]:
    shape = tuple(size for size in value.dims if isinstance(size, int))
    is_static = value.shape is not None and len(shape) == value.rank
    if not is_static or math.prod(shape) > bounds.MAX_FOLDED_ELEMENTS:
        raise CannotShard("too large to fold")
    return shape


def _result_shape(node: Node) -> tuple[int, ...]:
    return _static_shape(node.outputs[0])


def _evaluate_floats(node: Node) -> Any:
    """Folds exact ops on a few floats, as where an image's size is multiplied by a factor."""
    arrays = []
    for value in node.inputs:
        array = value.constant
        if array is None or array.dtype == object:
            return None
        arrays.append(array)
    if any(array.size > _MAX_FOLDED_FLOATS or not np.isfinite(array).all() for array in arrays):
        return None
    with np.errstate(all="raise"):
        if node.op in ("Cast", "Identity") and node.inputs[0].dtype in FOLDED_TYPES:
            return arrays[0].astype(node.outputs[0].dtype.numpy)
        return EXACT_ON_FLOATS[node.op](*arrays) if node.op in EXACT_ON_FLOATS else None


# Elementwise ops and reductions. A comparison of symbolic sizes is None unless it can be proved.


def _elementwise(function: Callable[..., Any]) -> Evaluator:
    def on_elements(*items: Any) -> Any:
        return None if any(item is None for item in items) else function(*items)

    return lambda node, *arrays: np.frompyfunc(on_elements, len(arrays), 1)(*arrays)


def _less(a: Dim, b: Dim) -> bool | None:
    if dims.at_most(a + 1, b):
        return True
    return False if dims.at_most(b, a) else None


def _equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    return False if _less(a, b) or _less(b, a) else None


def _negated(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def _truncates_like_floor(a: Dim, b: Dim) -> bool:
    return dims.at_most(0, a) and dims.at_most(1, b)


def _cast(node: Node, array: Array) -> Any:
    if node.outputs[0].dtype == DType.bool:
        return _elementwise(lambda item: _negated(_equal(item, 0)))(node, array)
    return _elementwise(lambda item: item + 0)(node, array)  # That turns a bool into an integer.


def _select(node: Node, condition: Array, if_true: Array, if_false: Array) -> Any:
    if node.op == "Select" and condition.ndim not in (0, if_true.ndim):
        return None  # It selects rows, which is not how NumPy broadcasts.

    def choose(holds: Any, a: Any, b: Any) -> Any:
        if holds is None:
            return None
        return a if holds else b

    return np.frompyfunc(choose, 3, 1)(condition, if_true, if_false)


def _reduction(function: Callable[[Any, Any], Any], of_nothing: Any) -> Evaluator:
    def reduce(node: Node, array: Array, _: Array) -> Any:
        if any(item is None for item in array.flat):
            return None
        if not array.size:
            return np.full(_result_shape(node), of_nothing, object)
        for axis in integers(node.inputs[1]):
            array = np.frompyfunc(function, 2, 1).reduce(array, axis, keepdims=True)
        return _reshape(node, array)

    return reduce


# Ops that create, pick or rearrange elements.


def _tile(node: Node, array: Array, _: Array) -> Any:
    shape = _result_shape(node)  # This refuses a result that is too large.
    return np.tile(array, integers(node.inputs[1])).reshape(shape)


def _reshape(node: Node, array: Array, *_: Array) -> Any:
    return array.reshape(_result_shape(node))


def _range(node: Node, *_: Array) -> Any:
    start, stop, step = (integers(value)[0] for value in node.inputs)
    numbers = range(start, stop, step)
    return np.array(numbers, object) if len(numbers) <= bounds.MAX_FOLDED_ELEMENTS else None


def _strided_slice(node: Node, array: Array, *_: Array) -> Any:
    begin, end, strides = map(integers, node.inputs[1:])
    return array[tuple(slice_items(node.attrs, begin, end, strides))]


def _slice(node: Node, array: Array, *_: Array) -> Any:
    starts, sizes = map(integers, node.inputs[1:])
    slices = []
    for start, size, length in zip(starts, sizes, array.shape, strict=True):
        stop = length if size == -1 else start + size
        if not 0 <= start <= stop <= length:
            raise IndexError("the slice is out of range")  # NumPy would clamp it.
        slices.append(slice(start, stop))
    return array[tuple(slices)]


def _split(node: Node, *arrays: Array) -> Any:
    if node.op == "Split":
        array, axis = arrays[1], node.inputs[0]
    else:
        array, axis = arrays[0], node.inputs[2]
    dim = integers(axis)[0]
    lengths = [_static_shape(result)[dim] for result in node.outputs[:-1]]
    return np.split(array, np.cumsum(lengths, dtype=int), dim)


def _gather(node: Node, array: Array, indices: Array, _: Array) -> Any:
    flat_indices = integers(node.inputs[1])
    if node.attrs["batch_dims"] or min(flat_indices, default=0) < 0:
        return None
    axis = integers(node.inputs[2])[0]
    return np.take(array, np.array(flat_indices, int).reshape(indices.shape), axis)


def _dynamic_stitch(node: Node, *arrays: Array) -> Any:
    count = len(arrays) // 2  # The operands are that many indices, and then as many data.
    by_index: dict[int, Any] = {}
    for position in range(count):
        data = arrays[count + position]
        if arrays[position].shape != data.shape:
            return None
        by_index.update(zip(integers(node.inputs[position]), data.flat, strict=True))
    if min(by_index) < 0:
        return None
    return np.array([by_index.get(index) for index in range(max(by_index) + 1)], object)


def _scatter(node: Node, *arrays: Array) -> Any:
    """Paddings and starts are often built so. A bad index is left for the op to refuse or drop."""
    if node.op == "ScatterNd":
        result = np.zeros(_result_shape(node), object)
        indices_position = 0
    else:
        result = arrays[0].copy()
        indices_position = 1
    indices_shape = arrays[indices_position].shape
    updates = arrays[indices_position + 1]
    if not indices_shape or not result.size:
        return None
    *batch_shape, depth = indices_shape
    if updates.shape != (*batch_shape, *result.shape[depth:]):
        return None
    indices = np.array(integers(node.inputs[indices_position]), int).reshape(indices_shape)
    if node.outputs[0].dtype not in INDICES or indices.min(initial=0) < 0:
        return None

    overwrites = node.op == "TensorScatterUpdate"
    rows = indices.reshape(-1, depth)
    if overwrites and len(np.unique(rows, axis=0)) < len(rows):
        return None  # Which update wins is not defined.
    add = _elementwise(operator.add)
    for entry in np.ndindex(*batch_shape):
        target = tuple(indices[entry])
        result[target] = updates[entry] if overwrites else add(node, result[target], updates[entry])
    return result


def _invert_permutation(node: Node, _: Array) -> Any:
    permutation = integers(node.inputs[0])
    is_valid = sorted(permutation) == list(range(len(permutation)))
    return np.argsort(permutation) if is_valid else None


def _list_diff(node: Node, *_: Array) -> Any:
    items = integers(node.inputs[0])
    removed = integers(node.inputs[1]) if items else []
    indices = [index for index, item in enumerate(items) if item not in removed]
    return [np.array([items[index] for index in indices], object), np.array(indices, object)]


# Ops whose operands are shapes.


def _concat_offset(node: Node, _: Array, *shapes: Array) -> Any:
    axis = integers(node.inputs[0])[0]
    other_sizes = {tuple(np.delete(shape, axis)) for shape in shapes}
    if len(other_sizes) > 1 and all(isinstance(size, int) for size in np.ravel(shapes)):
        raise ValueError("the shapes differ")
    offsets = []
    start: Any = 0
    for shape in shapes:
        offset = np.zeros(len(shape), object)
        offset[axis] = start
        offsets.append(offset)
        start = None if start is None or shape[axis] is None else start + shape[axis]
    return offsets


def broadcast_pairs(first: Array, second: Array) -> list[tuple[Any, Any]]:
    """The sizes that meet where two shapes broadcast. Raises CannotShard if one is not known."""
    rank = max(len(first), len(second))
    padded = ([1] * (rank - len(shape)) + list(shape) for shape in (first, second))
    pairs = list(zip(*padded, strict=True))
    if any(a is None or b is None for a, b in pairs):
        raise CannotShard("the sizes are not known")
    return pairs


def _broadcast_args(node: Node, first: Array, second: Array) -> Any:
    return np.array([proofs.broadcast(a, b) for a, b in broadcast_pairs(first, second)], object)


def _broadcast_gradient_args(node: Node, first: Array, second: Array) -> Any:
    """For each of two operands that broadcast, the axes over which its gradient is summed."""
    pairs = broadcast_pairs(first, second)
    if any(a != b and not proofs.is_unit(a) and not proofs.is_unit(b) for a, b in pairs):
        raise CannotShard("the sizes may or may not broadcast")
    if list(first) == list(second):
        return [np.array([], object)] * 2

    def is_summed(size: Dim, other: Dim) -> bool:
        return size == 1 or (size != other and proofs.is_unit(size))

    first_axes = [axis for axis, (a, b) in enumerate(pairs) if is_summed(a, b)]
    second_axes = [axis for axis, (a, b) in enumerate(pairs) if is_summed(b, a)]
    return [np.array(first_axes, object), np.array(second_axes, object)]


EVALUATORS: dict[str, Evaluator] = {
    # Arithmetic.
    "Add": _elementwise(operator.add),
    "AddV2": _elementwise(operator.add),
    "AddN": _elementwise(lambda *items: functools.reduce(operator.add, items)),
    "Sub": _elementwise(operator.sub),
    "Mul": _elementwise(operator.mul),
    "Neg": _elementwise(operator.neg),
    "Abs": _elementwise(lambda item: dims.maximum(item, -item)),
    "FloorDiv": _elementwise(lambda a, b: None if b == 0 else a // b),
    "FloorMod": _elementwise(lambda a, b: None if b == 0 else a % b),
    "TruncateDiv": _elementwise(lambda a, b: a // b if _truncates_like_floor(a, b) else None),
    "TruncateMod": _elementwise(lambda a, b: a % b if _truncates_like_floor(a, b) else None),
    "Maximum": _elementwise(dims.maximum),
    "Minimum": _elementwise(dims.minimum),
    "Cast": _cast,
    # These are folded only on floats.
    **dict.fromkeys(("RealDiv", "Floor", "Ceil"), lambda *_: None),
    # Comparisons and logic.
    "Equal": _elementwise(_equal),
    "NotEqual": _elementwise(lambda a, b: _negated(_equal(a, b))),
    "Less": _elementwise(_less),
    "Greater": _elementwise(lambda a, b: _less(b, a)),
    "LessEqual": _elementwise(lambda a, b: _negated(_less(b, a))),
    "GreaterEqual": _elementwise(lambda a, b: _negated(_less(a, b))),
    "LogicalAnd": _elementwise(operator.and_),
    "LogicalOr": _elementwise(operator.or_),
    "LogicalNot": _elementwise(operator.not_),
    "Select": _select,
    "SelectV2": _select,
    # Reductions.
    "Prod": _reduction(operator.mul, 1),
    "Sum": _reduction(operator.add, 0),
    "Min": _reduction(dims.minimum, None),
    "Max": _reduction(dims.maximum, None),
    "All": _reduction(operator.and_, True),
    "Any": _reduction(operator.or_, False),
    # Creating elements.
    "Fill": lambda node, _, item: np.broadcast_to(item, _result_shape(node)),
    "BroadcastTo": lambda node, array, _: np.broadcast_to(array, _result_shape(node)),
    "Tile": _tile,
    "ZerosLike": lambda _, array: np.zeros(array.shape, object),
    "Range": _range,
    # Picking and rearranging elements.
    **dict.fromkeys(
        ("Identity", "StopGradient", "Reshape", "ExpandDims", "Squeeze", "EnsureShape"), _reshape
    ),
    **dict.fromkeys(("ScatterNd", "TensorScatterAdd", "TensorScatterUpdate"), _scatter),
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "GatherV2": _gather,
    "DynamicStitch": _dynamic_stitch,
    "ListDiff": _list_diff,
    "InvertPermutation": _invert_permutation,
    "Split": _split,
    "SplitV": _split,
    "Pack": lambda node, *arrays: np.stack(arrays, node.attrs["axis"]),
    "Unpack": lambda node, array: list(np.moveaxis(array, node.attrs["axis"], 0)),
    "ConcatV2": lambda node, *arrays: np.concatenate(arrays[:-1], integers(node.inputs[-1])[0]),
    "Transpose": lambda node, array, _: array.transpose(integers(node.inputs[1])),
    "ReverseV2": lambda node, array, _: np.flip(array, tuple(integers(node.inputs[1]))),
    # Ops on shapes.
    "ConcatOffset": _concat_offset,
    "BroadcastArgs": _broadcast_args,
    "BroadcastGradientArgs": _broadcast_gradient_args,
}
