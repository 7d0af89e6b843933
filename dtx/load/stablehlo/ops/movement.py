"""A module's ops that make, rearrange, slice or index tensors."""

from collections.abc import Sequence
from typing import Any

from jaxlib.mlir.dialects import stablehlo

from dtx.ir import DType, Value
from dtx.load.stablehlo.building import Builder, Held, LazyBroadcast, NotCovered, Operand
from dtx.load.stablehlo.ops import patterns
from dtx.load.stablehlo.ops.elementwise import REALS, WHOLES
from dtx.load.stablehlo.ops.table import renamed, writes
from dtx.load.stablehlo.reading import Op
from dtx.tf import protos
from dtx.tf.ops.xla import COMBINER


def result_sizes(builder: Builder, op: Op) -> Operand:
    """An op whose result has dynamic sizes takes them as its last operand."""
    shape = op.results[0].shape
    return builder.indices(op.operands[-1])[0] if None in shape else [size or 0 for size in shape]


@writes("broadcast_in_dim dynamic_broadcast_in_dim")
def broadcast(builder: Builder, op: Op) -> LazyBroadcast:
    held, places = builder.held[op.operands[0]], op.numbers("broadcast_dimensions")
    base, dims = (
        (held.base, [places[dim] for dim in held.dims])
        if isinstance(held, LazyBroadcast)
        else (held, places)
    )
    return LazyBroadcast(base, tuple(dims), op.results[0].rank, result_sizes(builder, op))


@writes("iota dynamic_iota", computes=True)
def iota(builder: Builder, op: Op) -> LazyBroadcast:
    result, dim, sizes = op.results[0], op.number("iota_dimension"), result_sizes(builder, op)
    if result.dtype not in REALS | WHOLES:
        raise NotCovered
    size = result.shape[dim]
    count = (
        builder.op("GatherV2", sizes, dim, 0)
        if size is None
        else builder.constant(size, DType.int32)
    )
    steps = builder.op("Range", 0, count, 1, Tidx=count.dtype)
    return LazyBroadcast(builder.cast(steps, result.dtype), (dim,), result.rank, sizes)


@writes("get_dimension_size")
def dimension_size(builder: Builder, op: Op) -> Value:
    return builder.op(
        "GatherV2", builder.op("Shape", builder.full(op.operands[0])), op.number("dimension"), 0
    )


@writes("set_dimension_size")
def same_size(builder: Builder, op: Op) -> Held:
    """A TensorFlow function that was compiled into the module ends by restating its sizes."""
    size = op.operands[0].shape[op.number("dimension")]
    if size is None or patterns.uniform(op.operands[1]) != size:
        raise NotCovered
    return builder.held[op.operands[0]]


@writes("reshape dynamic_reshape")
def reshape(builder: Builder, op: Op) -> Held:
    held, sizes = builder.held[op.operands[0]], result_sizes(builder, op)
    if isinstance(held, LazyBroadcast) and not held.dims:
        return LazyBroadcast(held.base, (), op.results[0].rank, sizes)
    return builder.op("Reshape", builder.full(op.operands[0]), sizes)


@writes("transpose")
def transpose(builder: Builder, op: Op) -> Value:
    return builder.op("Transpose", *builder.operands(op), op.numbers("permutation"))


@writes("reverse")
def reverse(builder: Builder, op: Op) -> Value:
    if op.results[0].rank > 8:  # TensorFlow would refuse to load the graph.
        raise NotCovered
    return builder.op("ReverseV2", *builder.operands(op), op.numbers("dimensions"))


@writes("concatenate")
def concatenate(builder: Builder, op: Op) -> Value:
    parts = tuple(builder.operands(op))
    return builder.op("ConcatV2", parts, op.number("dimension")) if len(parts) > 1 else parts[0]


@writes("bitcast_convert", computes=True)
def bitcast(builder: Builder, op: Op) -> Value:
    if (
        op.operands[0].is_narrow
        or not {op.operands[0].dtype, op.results[0].dtype} <= REALS | WHOLES
    ):
        raise NotCovered
    return builder.op("Bitcast", *builder.operands(op), type=op.results[0].dtype)


@writes("pad dynamic_pad")
def pad(builder: Builder, op: Op) -> Value:
    keys = ("edge_padding_low", "edge_padding_high", "interior_padding")
    amounts: Sequence[Operand] = builder.indices(*op.operands[2:]) or [
        op.numbers(key) for key in keys
    ]
    return builder.op("XlaPad", *map(builder.full, op.operands[:2]), *amounts)


@writes("slice")
def static_slice(builder: Builder, op: Op) -> Value:
    value = builder.full(op.operands[0])
    starts, ends, steps = map(op.numbers, ("start_indices", "limit_indices", "strides"))
    if set(steps) - {1}:
        return builder.op("StridedSlice", value, starts, ends, steps)
    return builder.op(
        "Slice", value, starts, [end - start for start, end in zip(starts, ends, strict=True)]
    )


@writes("real_dynamic_slice")
def slice_of_dynamic_size(builder: Builder, op: Op) -> Value:
    value, (starts, ends, steps) = builder.full(op.operands[0]), builder.indices(*op.operands[1:])
    if patterns.uniform(op.operands[3]) != 1:
        return builder.op("StridedSlice", value, starts, ends, steps)
    found = patterns.match(("add", "starts", "sizes"), op.operands[2])
    if found and found["starts"] is op.operands[1]:  # Only so may its start depend on data.
        return builder.op(
            "XlaDynamicSlice", value, *builder.indices(found["starts"], found["sizes"])
        )
    return builder.op("Slice", value, starts, builder.op("Sub", ends, starts))


@writes("dynamic_slice")
def dynamic_slice(builder: Builder, op: Op) -> Value:
    value, starts = builder.full(op.operands[0]), tuple(builder.indices(*op.operands[1:]))
    return (
        builder.op("XlaDynamicSlice", value, builder.op("Pack", starts), op.numbers("slice_sizes"))
        if starts
        else value
    )


@writes("dynamic_update_slice")
def dynamic_update_slice(builder: Builder, op: Op) -> Value:
    (target, update), starts = (
        map(builder.full, op.operands[:2]),
        tuple(builder.indices(*op.operands[2:])),
    )
    return (
        builder.op("XlaDynamicUpdateSlice", target, update, builder.op("Pack", starts))
        if starts
        else update
    )


@writes("gather dynamic_gather")
def gather(builder: Builder, op: Op) -> Value:
    numbers = stablehlo.GatherDimensionNumbers(op.attr("dimension_numbers"))
    table, (indices, *given) = builder.full(op.operands[0]), builder.indices(*op.operands[1:])
    sizes = given[0] if given else op.numbers("slice_sizes")
    if op.operands[1].rank == 1 and numbers.index_vector_dim == 0 and numbers.start_index_map:
        return _one_slice(builder, op, numbers, table, indices, sizes)
    if _takes_whole_rows(op, numbers):
        return _rows(builder, op, numbers, table, indices)
    stated = renamed(numbers, protos.GatherDimensionNumbers)
    return builder.op(
        "XlaGather", table, indices, sizes, dimension_numbers=stated, indices_are_sorted=False
    )


def _one_slice(
    builder: Builder, op: Op, numbers: Any, table: Value, indices: Value, sizes: Operand
) -> Value:
    """That is how JAX subscripts a tensor with dynamic sizes."""
    given = builder.ops("Unpack", indices, num=len(numbers.start_index_map))
    starts, zero = (
        dict(zip(numbers.start_index_map, given, strict=True)),
        builder.constant(0, indices.dtype),
    )
    start = builder.op("Pack", tuple(starts.get(dim, zero) for dim in range(op.operands[0].rank)))
    part, dropped = (
        builder.op("XlaDynamicSlice", table, start, sizes),
        list(numbers.collapsed_slice_dims),
    )
    return builder.op("Squeeze", part, squeeze_dims=dropped) if dropped else part


def _takes_whole_rows(op: Op, numbers: Any) -> bool:
    if len(numbers.start_index_map) != 1 or numbers.collapsed_slice_dims != numbers.start_index_map:
        return False
    row = list(op.operands[0].shape)
    count = row.pop(numbers.start_index_map[0])
    return (
        bool(count)
        and None not in row
        and row == [op.results[0].shape[dim] for dim in numbers.offset_dims]
    )


def _rows(builder: Builder, op: Op, numbers: Any, table: Value, indices: Value) -> Value:
    """As TensorFlow's lookup, whose indices can also be routed to the rows' owners."""
    (axis,), rank, offsets = numbers.start_index_map, op.results[0].rank, list(numbers.offset_dims)
    if numbers.index_vector_dim < op.operands[1].rank:
        indices = builder.op("Squeeze", indices, squeeze_dims=[numbers.index_vector_dim])
    last = (op.operands[0].shape[axis] or 0) - 1
    rows = builder.op(
        "GatherV2", table, builder.op("Minimum", builder.op("Maximum", indices, 0), last), axis
    )
    places = [*offsets[:axis], *(dim for dim in range(rank) if dim not in offsets), *offsets[axis:]]
    return (
        rows
        if places == sorted(places)
        else builder.op("Transpose", rows, [*map(places.index, range(rank))])
    )


@writes("scatter", computes=True)
def scatter(builder: Builder, op: Op) -> Value:
    if len(op.results) > 1 or op.operands[0].dtype != op.results[0].dtype:
        raise NotCovered
    numbers = renamed(
        stablehlo.ScatterDimensionNumbers(op.attr("scatter_dimension_numbers")),
        protos.ScatterDimensionNumbers,
        scatter_dims_to_operand_dims="scattered_dims_to_operand_dims",
    )
    operands = [
        builder.full(op.operands[0]),
        *builder.indices(op.operands[1]),
        builder.full(op.operands[2]),
    ]
    attrs = {"update_computation": builder.function(op), COMBINER: patterns.combiner(op)}
    return builder.op(
        "XlaScatter", *operands, dimension_numbers=numbers, indices_are_sorted=False, **attrs
    )
