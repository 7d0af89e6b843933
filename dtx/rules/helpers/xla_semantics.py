"""XLA's semantics of common ops, written in TensorFlow's ops.

Where the original model is compiled, an op means what XLA's kernel does. If such an op has to run
outside XLA, and TensorFlow's kernel would give another answer, its restatement from this module
runs in its place. An op that differs and has no restatement stays in XLA: see
`lowering/compilable.py`.

A restatement is given the op's operands, and `write`, which emits the op itself.
"""

import math
from collections.abc import Callable

from dtx.emit import Emitter, Ref
from dtx.ir import FLOATS, HALVES, DType, Node
from dtx.rules.expansion import Local, Restatement, Write
from dtx.tf.ops.xla import total_order_key

Condition = Callable[[Node], bool]
_RESTATEMENTS: dict[str, tuple[Restatement, Condition]] = {}


def restatement_of(node: Node) -> Restatement | None:
    """What to emit for this node outside XLA, or None if it has no restatement."""
    if not node.compiled or node.op not in _RESTATEMENTS:
        return None
    restatement, applies = _RESTATEMENTS[node.op]
    return restatement if applies(node) else None


def _restates(ops: str, when: Condition = lambda _: True) -> Callable[[Restatement], Restatement]:
    """A decorator that registers the restatement of op types, separated by white space."""

    def register(function: Restatement) -> Restatement:
        for op in ops.split():
            _RESTATEMENTS[op] = (function, when)
        return function

    return register


def _takes_floats(node: Node) -> bool:
    return node.inputs[0].dtype in FLOATS


def _checks_indices(node: Node) -> bool:
    return node.attrs.get("bad_indices_policy") != "IGNORE"


def _shape(device: Emitter, ref: Ref) -> Ref:
    return device.op("Shape", ref, out_type=DType.int64)


def _rank(device: Emitter, shape: Ref) -> Ref:
    return device.op("Size", shape, out_type=DType.int32)


def _size_along(device: Emitter, shape: Ref, axes: Ref) -> Ref:
    """The sizes that a shape has at these axes, which may count from the end."""
    rank = _rank(device, shape)
    dims = device.op("FloorMod", device.cast(axes, DType.int32), rank)
    return device.op("GatherV2", shape, dims, 0)


# Maxima and minima. On a CPU, XLA keeps its first operand unless the second compares as better, and
# so skips NaN. On a GPU it gives NaN, as TensorFlow does.


def _identity_of(device: Emitter, op: str, dtype: DType) -> Ref:
    """The value that never wins in this maximum or minimum."""
    return device.constant(-math.inf if "Max" in op else math.inf, dtype)


def without_nan(device: Local, ref: Ref, unless: Ref | None = None) -> Ref:
    """An operand of a maximum or a minimum, with the op's identity for each NaN that XLA skips."""
    if device.device_type != "cpu" or ref.dtype not in FLOATS:
        return ref
    is_skipped = device.op("IsNan", ref)
    if unless is not None:
        is_skipped = device.op("LogicalAnd", is_skipped, device.op("LogicalNot", unless))
    return device.op("SelectV2", is_skipped, _identity_of(device, device.origin.op, ref.dtype), ref)


@_restates("Max Min", _takes_floats)
def _reduction(device: Local, operands: list[Ref], write: Write) -> list[Ref]:
    """XLA skips NaN, except in a reduction of one element, which it turns into a reshape."""
    values, axes = operands
    sizes = _size_along(device, _shape(device, values), device.op("Reshape", axes, [-1]))
    is_single = device.op("Equal", device.op("Prod", sizes, 0), device.ints(1, DType.int64))
    return write([without_nan(device, values, unless=is_single), axes])


@_restates("Maximum Minimum", _takes_floats)
def _pairwise(device: Local, operands: list[Ref], write: Write) -> list[Ref]:
    if device.device_type != "cpu":
        return write(operands)
    first, second = operands
    comparison = "Greater" if device.origin.op == "Maximum" else "Less"
    is_second_better = device.op(comparison, second, first)
    return [device.op("SelectV2", is_second_better, second, first)]


@_restates("Relu", _takes_floats)
def _relu(device: Local, operands: list[Ref], _: Write) -> list[Ref]:
    """XLA keeps -0.0. Whether TensorFlow's kernel does depends on the element's position."""
    (values,) = operands
    zero = device.constant(0, values.dtype)
    return [device.op("SelectV2", device.op("Less", values, zero), zero, values)]


@_restates("Softmax")
def _softmax(device: Local, operands: list[Ref], _: Write) -> list[Ref]:
    """XLA gives NaN for a row with NaN, where oneDNN's kernel gives zeros."""
    (logits,) = operands
    values = device.cast(logits, DType.float32) if logits.dtype in HALVES else logits
    largest = device.op("Max", values, -1, keep_dims=True)
    powers = device.op("Exp", device.op("Sub", values, largest))
    total = device.op("Sum", powers, -1, keep_dims=True)
    return [device.cast(device.op("RealDiv", powers, total), logits.dtype)]


def arg_extreme(
    device: Emitter, op: str, values: Ref, axis: Ref, restarts: Ref | None = None
) -> Ref:
    """XLA's ArgMax or ArgMin of floats, as int64. The axis is kept, and must not be negative.

    XLA keeps the best element so far only while that compares as at least as good as the next. No
    comparison with NaN holds, so the search starts again after each NaN. It also starts again at
    each element where `restarts` is true.
    """
    shape = _shape(device, values)
    zero = device.ints(0, DType.int64)
    one = device.ints(1, DType.int64)
    count = device.op("GatherV2", shape, axis, 0)
    # Each element's index along the axis, in a shape that broadcasts against the values.
    is_axis = device.op("Equal", device.op("Range", 0, _rank(device, shape), 1), axis)
    iota = device.op("Range", zero, count, one)
    indices = device.op("Reshape", iota, device.op("SelectV2", is_axis, shape, one))

    # Only the elements from the last restart on can win.
    is_nan = device.op("IsNan", values)
    starts = zero if restarts is None else device.op("SelectV2", restarts, indices, zero)
    starts = device.op("SelectV2", is_nan, device.op("AddV2", indices, one), starts)
    last_start = device.op("Max", starts, axis, keep_dims=True)
    is_searched = device.op("GreaterEqual", indices, last_start)

    searched = device.op("SelectV2", is_searched, values, _identity_of(device, op, values.dtype))
    best = device.op(op.removeprefix("Arg"), searched, axis, keep_dims=True)
    is_best = device.op("LogicalAnd", is_searched, device.op("Equal", values, best))
    # If the last element is NaN, nothing is searched, and that element is the result.
    last = device.op("Sub", count, one)
    return device.op("Min", device.op("SelectV2", is_best, indices, last), axis, keep_dims=True)


@_restates("ArgMax ArgMin", _takes_floats)
def _arg_max_or_min(device: Local, operands: list[Ref], _: Write) -> list[Ref]:
    values, given_axis = operands
    axis = device.cast(given_axis, DType.int32)
    axis = device.op("FloorMod", axis, _rank(device, _shape(device, values)))
    with_axis = arg_extreme(device, device.origin.op, values, axis)
    indices = device.op("Min", with_axis, axis)  # This only drops the axis, whose size is 1.
    return [device.cast(indices, device.origin.outputs[0].dtype)]


@_restates("TopKV2")
def _top_k(device: Local, operands: list[Ref], _: Write) -> list[Ref]:
    """XLA always sorts, and by a total order that includes NaN and -0.0."""
    values = operands[0]
    count = device.cast(operands[1], DType.int32)
    keys = total_order_key(device, values) if values.dtype in FLOATS else values
    indices = device.ops("TopKV2", keys, count)[1]
    chosen = device.op("GatherV2", values, indices, -1, batch_dims=-1)
    return [chosen, device.cast(indices, device.origin.outputs[1].dtype)]


# Indices that are out of range. XLA clamps those of a read and of a write to a list, and drops
# those of a scatter.


def clamped(device: Emitter, indices: Ref, sizes: Ref) -> Ref:
    """The indices clamped to [0, size - 1]. `sizes` must have the type int64."""
    last = device.op("Sub", sizes, device.ints(1, DType.int64))
    return device.cast(clamped_to(device, indices, last), indices.dtype)


def clamped_to(device: Emitter, indices: Ref, highest: Ref) -> Ref:
    """The indices as int64, clamped between 0 and `highest`."""
    at_most_highest = device.op("Minimum", device.cast(indices, DType.int64), highest)
    return device.op("Maximum", at_most_highest, device.ints(0, DType.int64))


def _table_shape(device: Local, table: Ref) -> Ref:
    if table.dtype == DType.resource:
        return device.ints(device.operand_shape(), DType.int64)
    return _shape(device, table)


def _has_table_shape(node: Node) -> bool:
    """Whether `_table_shape` works. It needs to know the shape of a variable."""
    table = node.inputs[0]
    return table.dtype != DType.resource or table.shape is not None


@_restates("Gather GatherV2 ResourceGather", _has_table_shape)
def _gather(device: Local, operands: list[Ref], write: Write) -> list[Ref]:
    table, indices, *axis_operand = operands
    batch_dims = device.origin.attrs.get("batch_dims", 0)
    if batch_dims < 0:
        batch_dims += device.origin.inputs[1].rank
    axis = device.ints(batch_dims)
    if axis_operand:  # An axis of 0 stands for the first one after the batch dimensions.
        given_axis = device.cast(axis_operand[0], DType.int32)
        axis = device.op("SelectV2", device.op("Equal", given_axis, 0), axis, given_axis)
    size = _size_along(device, _table_shape(device, table), axis)
    return write([table, clamped(device, indices, size), *axis_operand])


@_restates(
    "GatherNd ResourceGatherNd", lambda node: _has_table_shape(node) and _checks_indices(node)
)
def _gather_nd(device: Local, operands: list[Ref], write: Write) -> list[Ref]:
    table, indices = operands
    depth = _size_along(device, _shape(device, indices), device.ints([-1]))
    sizes = device.op("Slice", _table_shape(device, table), device.ints([0], DType.int64), depth)
    return write([table, clamped(device, indices, sizes)])


@_restates("TensorListGetItem TensorListSetItem TensorListGather")
def _list_access(device: Local, operands: list[Ref], write: Write) -> list[Ref]:
    items, indices, item_or_shape = operands
    length = device.cast(device.op("TensorListLength", items), DType.int64)
    return write([items, clamped(device, indices, length), item_or_shape])


def broadcasts_update(node: Node) -> bool:
    """Whether it scatters a scalar update, which only XLA broadcasts to all indices."""
    return node.op.startswith(("TensorScatter", "ResourceScatterNd")) and node.inputs[2].shape == ()


def _is_plain_scatter(node: Node) -> bool:
    return _checks_indices(node) and not broadcasts_update(node)


@_restates(
    "ScatterNd ResourceScatterNdAdd ResourceScatterNdSub ResourceScatterNdUpdate "
    "TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax TensorScatterUpdate",
    _is_plain_scatter,
)
def _scatter_nd(_: Local, operands: list[Ref], write: Write) -> list[Ref]:
    return write(operands, bad_indices_policy="IGNORE")


@_restates(
    "ResourceScatterAdd ResourceScatterSub ResourceScatterMul ResourceScatterDiv "
    "ResourceScatterMin ResourceScatterMax ResourceScatterUpdate",
    _has_table_shape,
)
def _scatter_rows(device: Local, operands: list[Ref], write: Write) -> list[Ref]:
    """These ops cannot be told to ignore bad indices, so those are filtered out first."""
    variable, indices, updates = operands
    rows, *row_shape = (device.ints(size, DType.int64) for size in device.operand_shape())
    indices = device.op("Reshape", indices, [-1])
    as_int64 = device.cast(indices, DType.int64)
    is_not_negative = device.op("GreaterEqual", as_int64, device.ints(0, DType.int64))
    is_in_range = device.op("LogicalAnd", is_not_negative, device.op("Less", as_int64, rows))
    kept = device.op("Reshape", device.op("Where", is_in_range), [-1])
    if device.origin.inputs[2].shape != ():  # A scalar update serves all rows as it is.
        flat_shape = device.op("Pack", device.length(indices), *row_shape)
        updates = device.op("GatherV2", device.op("Reshape", updates, flat_shape), kept, 0)
    return write([variable, device.op("GatherV2", indices, kept, 0), updates])


@_restates("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMin UnsortedSegmentMax")
def _segments(device: Local, operands: list[Ref], write: Write) -> list[Ref]:
    """TensorFlow drops only negative ids, so those that are too large become -1."""
    data, ids, count = operands
    is_below = device.op("Less", device.cast(ids, DType.int64), device.cast(count, DType.int64))
    ids = device.op("SelectV2", is_below, ids, device.ints(-1, ids.dtype))
    if device.origin.op.endswith(("Min", "Max")):
        data = without_nan(device, data)
    return write([data, ids, count])


@_restates("CheckNumerics")
def _check_numerics(device: Local, operands: list[Ref], _: Write) -> list[Ref]:
    """XLA checks nothing."""
    return [device.op("Identity", operands[0])]
