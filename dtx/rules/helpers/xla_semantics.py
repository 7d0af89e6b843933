"""XLA's meaning of common ops, written in TensorFlow's ops.

An op of a compiled original means what XLA's kernel does. Where such an op has to run outside XLA, and TensorFlow's
kernel would answer otherwise, its restatement from this module runs in its place. An op that differs and has no
restatement stays in XLA: see `lowering/compilable.py`.
"""

import math
from collections.abc import Callable

from dtx.emit import Emitter, Ref
from dtx.ir import FLOATS, HALVES, DType, Node
from dtx.rules.expansion import Local, Restatement, Write
from dtx.tf.ops.xla import ordinal

Condition = Callable[[Node], bool]
_RESTATEMENTS: dict[str, tuple[Restatement, Condition]] = {}


def restatement_of(node: Node) -> Restatement | None:
    if not node.compiled or node.op not in _RESTATEMENTS:
        return None
    restatement, applies = _RESTATEMENTS[node.op]
    return restatement if applies(node) else None


def _restates(ops: str, when: Condition = lambda _: True) -> Callable[[Restatement], Restatement]:
    def register(function: Restatement) -> Restatement:
        _RESTATEMENTS.update(dict.fromkeys(ops.split(), (function, when)))
        return function

    return register


def _takes_floats(node: Node) -> bool:
    return node.inputs[0].dtype in FLOATS


def _checks_indices(node: Node) -> bool:
    return node.attrs.get("bad_indices_policy") != "IGNORE"


def _shape(device: Emitter, ref: Ref) -> Ref:
    return device.op("Shape", ref, out_type=DType.int64)


def _size_along(device: Emitter, shape: Ref, axes: Ref) -> Ref:
    """An axis may count from the end."""
    rank = device.op("Size", shape, out_type=DType.int32)
    return device.op(
        "GatherV2", shape, device.op("FloorMod", device.cast(axes, DType.int32), rank), 0
    )


# Maxima and minima. On a CPU, XLA keeps its first operand unless the second compares as better, and so passes over NaN.
# On a GPU it gives NaN, as TensorFlow does.


def _worst(device: Emitter, op: str, dtype: DType) -> Ref:
    return device.constant(-math.inf if "Max" in op else math.inf, dtype)


def without_nan(device: Local, ref: Ref, unless: Ref | None = None) -> Ref:
    """An operand of a maximum or a minimum, with the op's identity in the place of each NaN that XLA passes over."""
    if device.device_type != "cpu" or ref.dtype not in FLOATS:
        return ref
    is_skipped = device.op("IsNan", ref)
    if unless is not None:
        is_skipped = device.op("LogicalAnd", is_skipped, device.op("LogicalNot", unless))
    return device.op("SelectV2", is_skipped, _worst(device, device.origin.op, ref.dtype), ref)


@_restates("Max Min", _takes_floats)
def _reduction(device: Local, operands: list[Ref], write: Write) -> list[Ref]:
    """XLA makes a reshape of a reduction of one element, so that NaN stays."""
    values, axes = operands
    sizes = _size_along(device, _shape(device, values), device.op("Reshape", axes, [-1]))
    is_single = device.op("Equal", device.op("Prod", sizes, 0), device.ints(1, DType.int64))
    return write([without_nan(device, values, unless=is_single), axes])


@_restates("Maximum Minimum", _takes_floats)
def _pairwise(device: Local, operands: list[Ref], write: Write) -> list[Ref]:
    if device.device_type != "cpu":
        return write(operands)
    first, second = operands
    is_better = device.op("Greater" if device.origin.op == "Maximum" else "Less", second, first)
    return [device.op("SelectV2", is_better, second, first)]


@_restates("Relu", _takes_floats)
def _relu(device: Local, operands: list[Ref], _: Write) -> list[Ref]:
    """Whether TensorFlow's kernel keeps -0.0 depends on the element's place."""
    zero = device.constant(0, operands[0].dtype)
    return [device.op("SelectV2", device.op("Less", operands[0], zero), zero, operands[0])]


@_restates("Softmax")
def _softmax(device: Local, operands: list[Ref], _: Write) -> list[Ref]:
    """For a row with NaN, oneDNN's kernel gives zeros."""
    (given,) = operands
    values = device.cast(given, DType.float32) if given.dtype in HALVES else given
    powers = device.op(
        "Exp", device.op("Sub", values, device.op("Max", values, -1, keep_dims=True))
    )
    return [
        device.cast(
            device.op("RealDiv", powers, device.op("Sum", powers, -1, keep_dims=True)), given.dtype
        )
    ]


def arg_extreme(
    device: Emitter, op: str, values: Ref, axis: Ref, restarts: Ref | None = None
) -> Ref:
    """XLA's ArgMax or ArgMin of floats, as int64. The axis is kept, and must not count from the end.

    XLA keeps the best element so far only while that compares as at least as good as the next. No comparison with NaN
    holds, so the search starts again after each NaN. It also starts again at each element where `restarts` is true.
    """
    shape = _shape(device, values)
    zero, one = (device.ints(number, DType.int64) for number in (0, 1))
    count = device.op("GatherV2", shape, axis, 0)
    is_axis = device.op(
        "Equal", device.op("Range", 0, device.op("Size", shape, out_type=DType.int32), 1), axis
    )
    places = device.op(
        "Reshape", device.op("Range", zero, count, one), device.op("SelectV2", is_axis, shape, one)
    )

    is_nan = device.op("IsNan", values)
    starts = zero if restarts is None else device.op("SelectV2", restarts, places, zero)
    starts = device.op("SelectV2", is_nan, device.op("AddV2", places, one), starts)
    is_searched = device.op("GreaterEqual", places, device.op("Max", starts, axis, keep_dims=True))

    searched = device.op("SelectV2", is_searched, values, _worst(device, op, values.dtype))
    best = device.op(op.removeprefix("Arg"), searched, axis, keep_dims=True)
    is_best = device.op("LogicalAnd", is_searched, device.op("Equal", values, best))
    last = device.op(
        "Sub", count, one
    )  # It is the result if it is NaN, and then nothing is searched.
    return device.op("Min", device.op("SelectV2", is_best, places, last), axis, keep_dims=True)


@_restates("ArgMax ArgMin", _takes_floats)
def _arg_extreme(device: Local, operands: list[Ref], _: Write) -> list[Ref]:
    values, axis = operands[0], device.cast(operands[1], DType.int32)
    axis = device.op(
        "FloorMod", axis, device.op("Size", _shape(device, values), out_type=DType.int32)
    )
    found = device.op(
        "Min", arg_extreme(device, device.origin.op, values, axis), axis
    )  # That drops the axis.
    return [device.cast(found, device.origin.outputs[0].dtype)]


@_restates("TopKV2")
def _top_k(device: Local, operands: list[Ref], _: Write) -> list[Ref]:
    """XLA always sorts, and its order has a place for NaN and for -0.0."""
    values, count = operands[0], device.cast(operands[1], DType.int32)
    places = device.ops(
        "TopKV2", ordinal(device, values) if values.dtype in FLOATS else values, count
    )[1]
    chosen = device.op("GatherV2", values, places, -1, batch_dims=-1)
    return [chosen, device.cast(places, device.origin.outputs[1].dtype)]


# Indices out of range. XLA clamps those of a read and of a write to a list, and drops those of a scatter.


def clamped(device: Emitter, indices: Ref, sizes: Ref) -> Ref:
    """`sizes` is an int64."""
    last = device.op("Sub", sizes, device.ints(1, DType.int64))
    below = device.op("Minimum", device.cast(indices, DType.int64), last)
    return device.cast(device.op("Maximum", below, device.ints(0, DType.int64)), indices.dtype)


def _table_shape(device: Local, table: Ref) -> Ref:
    if table.dtype == DType.resource:
        return device.ints(device.operand_shape(), DType.int64)
    return _shape(device, table)


def _has_shape(node: Node) -> bool:
    return node.inputs[0].dtype != DType.resource or node.inputs[0].shape is not None


@_restates("Gather GatherV2 ResourceGather", _has_shape)
def _gather(device: Local, operands: list[Ref], write: Write) -> list[Ref]:
    table, indices, *stated_axis = operands
    batch = device.origin.attrs.get("batch_dims", 0)
    axis = device.ints(batch + device.origin.inputs[1].rank if batch < 0 else batch)
    if stated_axis:  # An axis of 0 is the first one after the batch.
        stated = device.cast(stated_axis[0], DType.int32)
        axis = device.op("SelectV2", device.op("Equal", stated, 0), axis, stated)
    size = _size_along(device, _table_shape(device, table), axis)
    return write([table, clamped(device, indices, size), *stated_axis])


@_restates("GatherNd ResourceGatherNd", lambda node: _has_shape(node) and _checks_indices(node))
def _gather_nd(device: Local, operands: list[Ref], write: Write) -> list[Ref]:
    table, indices = operands
    depth = _size_along(device, _shape(device, indices), device.ints([-1]))
    sizes = device.op("Slice", _table_shape(device, table), device.ints([0], DType.int64), depth)
    return write([table, clamped(device, indices, sizes)])


@_restates("TensorListGetItem TensorListSetItem TensorListGather")
def _list_access(device: Local, operands: list[Ref], write: Write) -> list[Ref]:
    items, indices, other = operands
    length = device.cast(device.op("TensorListLength", items), DType.int64)
    return write([items, clamped(device, indices, length), other])


def stretches_update(node: Node) -> bool:
    """Whether it scatters a scalar, which XLA alone repeats for all indices."""
    return node.op.startswith(("TensorScatter", "ResourceScatterNd")) and node.inputs[2].shape == ()


def _is_plain_scatter(node: Node) -> bool:
    return _checks_indices(node) and not stretches_update(node)


@_restates(
    "ScatterNd ResourceScatterNdAdd ResourceScatterNdSub ResourceScatterNdUpdate", _is_plain_scatter
)
@_restates(
    "TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax TensorScatterUpdate",
    _is_plain_scatter,
)
def _scatter_nd(_: Local, operands: list[Ref], write: Write) -> list[Ref]:
    return write(operands, bad_indices_policy="IGNORE")


@_restates(
    "ResourceScatterAdd ResourceScatterSub ResourceScatterMul ResourceScatterDiv", _has_shape
)
@_restates("ResourceScatterMin ResourceScatterMax ResourceScatterUpdate", _has_shape)
def _scatter_rows(device: Local, operands: list[Ref], write: Write) -> list[Ref]:
    variable, indices, updates = operands
    rows, *row_shape = (device.ints(size, DType.int64) for size in device.operand_shape())
    indices = device.op("Reshape", indices, [-1])
    wide = device.cast(indices, DType.int64)
    is_natural = device.op("GreaterEqual", wide, device.ints(0, DType.int64))
    is_inside = device.op("LogicalAnd", is_natural, device.op("Less", wide, rows))
    kept = device.op("Reshape", device.op("Where", is_inside), [-1])
    if device.origin.inputs[2].shape != ():  # A scalar serves all rows.
        updates = device.op(
            "Reshape", updates, device.op("Pack", device.length(indices), *row_shape)
        )
        updates = device.op("GatherV2", updates, kept, 0)
    return write([variable, device.op("GatherV2", indices, kept, 0), updates])


@_restates("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMin UnsortedSegmentMax")
def _segments(device: Local, operands: list[Ref], write: Write) -> list[Ref]:
    """TensorFlow drops only negative ids."""
    data, ids, count = operands
    is_inside = device.op("Less", device.cast(ids, DType.int64), device.cast(count, DType.int64))
    ids = device.op("SelectV2", is_inside, ids, device.ints(-1, ids.dtype))
    is_extreme = device.origin.op.endswith(("Min", "Max"))
    return write([without_nan(device, data) if is_extreme else data, ids, count])


@_restates("CheckNumerics")
def _unchecked(device: Local, operands: list[Ref], _: Write) -> list[Ref]:
    return [device.op("Identity", operands[0])]
