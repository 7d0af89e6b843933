"""Restate ragged ops that no rule can split as ops on one ragged dimension, which rules can.

    y = ToTensor(values, outer, inner)    ->    y = ToTensor(ToTensor(values, inner), outer)
    y = ToSparse(outer, inner, values)    ->    the coordinates of each level, joined
    y = RaggedGather(splits, values, i)   ->    y = Gather(values, RaggedRange(starts[i], stops[i]))

`tf.concat` or `tf.stack` along ragged rows is exported as a RaggedGather from one long tensor. It
becomes a SparseConcat, so that each device joins its own rows. And a parser of ragged feature lists
is made to return the length of each step, since those have a block on each device.
"""

import itertools
from collections.abc import Collection
from typing import NamedTuple

from dtx.ir import Dim, DType, Function, Graph, Node, Value, dims
from dtx.ir.editing import Users, mutate, producer_of, replace_nodes, set_results
from dtx.ir.traversal import source
from dtx.passes.context import PassContext
from dtx.passes.infer_shapes import infer_shapes
from dtx.passes.typed_builder import TypedBuilder
from dtx.rules import declare
from dtx.rules.declaration import CannotShard
from dtx.rules.helpers.operands import counts_up, integers, made_by
from dtx.rules.helpers.row_splits import splits_locality, uniform_length
from dtx.rules.ops.parsing import GIVES_STEP_LENGTHS
from dtx.rules.ops.slicing import slice_items

_SPLITS, _ROW_IDS, _ROW_COUNT = "ROW_SPLITS", "VALUE_ROWIDS", "FIRST_DIM_SIZE"


def decompose_ragged(function: Function, context: PassContext) -> None:
    # One rewrite can show where the operands of the next lie, once shapes are inferred again.
    while _decompose_once(function.graph, context.annotations[function].fallbacks):
        context.invalidate_shapes(function)
        infer_shapes(function, context)


def _decompose_once(graph: Graph, fallbacks: Collection[Node]) -> bool:
    """Returns whether it has changed the graph."""
    if not any(node.op in _REWRITES for node in fallbacks):
        return False
    users = Users(graph)

    def rewrite(node: Node) -> list[Node] | None:
        if node.op not in _REWRITES or node not in fallbacks or node.compiled:
            return None
        try:
            return _REWRITES[node.op](node, _Builder(node, "ragged"), users)
        except CannotShard:  # An operand that would have to be known is not.
            return None

    return replace_nodes(graph, rewrite)


class _Builder(TypedBuilder):
    def size(self, value: Value, dtype: DType) -> Value:
        """The size of a tensor's first dimension."""
        shape = self.op("Shape", value, out_type=dtype)
        return self.op("GatherV2", shape, self.literal(0), self.literal(0), batch_dims=0)

    def rows(self, splits: Value, dtype: DType) -> Value:
        return self.op("Sub", self.size(splits, dtype), self.literal(1, dtype))

    def sliced(self, value: Value, start: list[int], stop: list[int]) -> Value:
        """`value[start:stop]` along its leading dimensions, where a stop of 0 means the end."""
        to_end = sum(1 << dim for dim, each in enumerate(stop) if not each)
        bounds = map(self.literal, (start, stop, [1] * len(start)))
        masks = dict.fromkeys(
            ("begin_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0
        )
        return self.op("StridedSlice", value, *bounds, end_mask=to_end, **masks)

    def take(self, table: Value, indices: Value, axis: int = 0) -> Value:
        return self.op("GatherV2", table, indices, self.literal(axis), batch_dims=0)

    def splits_of(self, lengths: Value) -> Value:
        ends = self.op("Cumsum", lengths, self.literal(0), exclusive=False, reverse=False)
        return self.op("ConcatV2", self.literal([0], lengths.dtype), ends, self.literal(0))

    def lengths_of(self, splits: Value) -> Value:
        return self.op("Sub", self.sliced(splits, [1], [0]), self.sliced(splits, [0], [-1]))

    def to_sparse(self, splits: Value, values: Value) -> list[Value]:
        return self.results("RaggedTensorToSparse", splits, values, RAGGED_RANK=1)

    def take_over(self, value: Value, new: Value) -> None:
        """Makes a result of the origin a copy of a new tensor."""
        self.nodes.append(producer_of(value, "Identity", [new], {"T": new.dtype}, self.origin))


class _Level(NamedTuple):
    """One ragged dimension."""

    kind: str
    partition: Value

    def row_count(self) -> Dim | None:
        if self.kind == _SPLITS:
            return self.partition.dims[0] - 1
        locality = self.partition.locality
        return locality.target.size if locality and locality.is_ordered else None

    def entry_count(self) -> Dim | None:
        if self.kind == _ROW_IDS:
            return self.partition.dims[0]
        locality = splits_locality(self.partition, self.partition)
        return locality.target.size if locality and locality.is_sure else None

    def entries(self, builder: _Builder) -> Value:
        """`entry_count` as a tensor."""
        dtype = self.partition.dtype
        if self.kind == _ROW_IDS:
            return builder.size(self.partition, dtype)
        if length := uniform_length(self.partition):
            rows = builder.rows(self.partition, dtype)
            return builder.op("Mul", rows, builder.literal(length, dtype))
        symbol = dims.as_symbol(self.entry_count() or 0)
        if symbol is None or not symbol.count or not isinstance(symbol.anchor, Value):
            raise CannotShard("no tensor has its number of values")
        return builder.size(symbol.anchor, dtype)


def _fit_together(levels: list[_Level]) -> bool:
    """Whether there are several levels, and each surely has a row for each entry of the last."""
    if len(levels) < 2 or any(level.partition.rank != 1 for level in levels):
        return False
    pairs = itertools.pairwise(levels)
    counts = [(outer.entry_count(), inner.row_count()) for outer, inner in pairs]
    return all(entries is not None and entries == rows for entries, rows in counts)


def _to_tensor(node: Node, builder: _Builder, _: Users) -> list[Node] | None:
    shape, values, default, *partitions = node.inputs
    levels = list(map(_Level, node.attrs["row_partition_types"], partitions))
    leading = [levels.pop(0)] if levels[0].kind == _ROW_COUNT else []
    has_plain_levels = {level.kind for level in levels} <= {_SPLITS, _ROW_IDS}
    if not has_plain_levels or not _fit_together(levels) or default.shape != ():
        return None

    def arguments(
        shape: Value, values: Value, own: list[_Level]
    ) -> tuple[list[Value], dict[str, object]]:
        kinds = {
            "row_partition_types": [level.kind for level in own],
            "num_row_partition_tensors": len(own),
        }
        return [shape, values, default, *(level.partition for level in own)], node.attrs | kinds

    for depth in reversed(range(1, len(levels))):
        own = [levels[depth]]
        if own[0].kind == _ROW_IDS:
            own.insert(0, _Level(_ROW_COUNT, levels[depth - 1].entries(builder)))
        own_shape = shape
        if shape.shape != ():
            own_shape = builder.literal([-1, *integers(shape)[depth + 1 :]], shape.dtype)
        name = builder.name_for(node.op)
        values = builder.value(name, node.op, *arguments(own_shape, values, own), values.dtype)
    mutate(node, node.op, *arguments(shape, values, [*leading, levels[0]]))
    return [*builder.nodes, node]


def _to_sparse(node: Node, builder: _Builder, _: Users) -> list[Node] | None:
    *partitions, values = node.inputs
    levels = [_Level(_SPLITS, partition) for partition in partitions]
    if not _fit_together(levels) or values.rank != 1:
        return None
    indices, values, shape = builder.to_sparse(partitions[-1], values)
    for level in reversed(levels[:-1]):
        count = builder.op("Pack", level.entries(builder), axis=0)
        anything = builder.op("Fill", count, builder.literal(0))
        outer_indices, _unused, outer_shape = builder.to_sparse(level.partition, anything)
        parents = builder.take(outer_indices, builder.take(indices, builder.literal(0), axis=1))
        own = builder.sliced(indices, [0, 1], [0, 0])
        indices = builder.op("ConcatV2", parents, own, builder.literal(1))
        widths = builder.sliced(shape, [1], [0])
        shape = builder.op("ConcatV2", outer_shape, widths, builder.literal(0))
    for result, new in zip(node.outputs, (indices, values, shape), strict=True):
        builder.take_over(result, new)
    return builder.nodes


def _gather(node: Node, builder: _Builder, users: Users) -> list[Node] | None:
    if len(node.inputs) != 3 or len(node.outputs) != 2:
        return None
    if _join_rows(node, builder, users):
        return builder.nodes
    splits, values, indices = node.inputs
    locality = splits_locality(splits, values)
    if not locality or locality.target.size != values.dims[0] or indices.rank != 1:
        return None
    starts = builder.take(builder.sliced(splits, [0], [-1]), indices)
    stops = builder.take(builder.sliced(splits, [1], [0]), indices)
    step = builder.literal(1, splits.dtype)
    new_splits, positions = builder.results(
        "RaggedRange", starts, stops, step, Tsplits=splits.dtype
    )
    builder.take_over(node.outputs[0], new_splits)
    builder.take_over(node.outputs[1], builder.take(values, positions))
    return builder.nodes


def _join_rows(gather: Node, builder: _Builder, users: Users) -> bool:
    """Rewrites a RaggedGather that takes the first row of each of k tensors, then the second..."""
    all_splits, all_values, order = gather.inputs
    parts = _concatenated(all_splits, all_values)
    if not parts or not _interleaves(order, len(parts), parts[0][0].dims[0] - 1):
        return False
    # `tf.concat` goes on to take every k-th split, and `tf.stack` keeps them all.
    strides = [
        user
        for user in users.of(gather.outputs[0])
        if user.op == "StridedSlice"
        and _subscript(user.outputs[0]) == [slice(None, None, len(parts))]
    ]

    operands = zip(*(builder.to_sparse(splits, values) for splits, values in parts), strict=True)
    attrs = {"concat_dim": 1, "N": len(parts), "T": all_values.dtype}
    types = (DType.int64, all_values.dtype, DType.int64)
    flat = [value for group in operands for value in group]
    joined = builder.node(builder.name_for("SparseConcat"), "SparseConcat", flat, attrs, *types)
    builder.take_over(gather.outputs[1], joined.outputs[1])

    by_row = builder.op("Pack", *(builder.lengths_of(splits) for splits, _ in parts), axis=1)
    in_turn = builder.op("Reshape", by_row, builder.literal([-1]))
    builder.take_over(gather.outputs[0], builder.splits_of(in_turn))
    for stride in strides:
        # Counted from the entries, the splits are sure to agree with the blocks of the values.
        row_ids = builder.take(joined.outputs[0], builder.literal(0), axis=1)
        rows = builder.rows(parts[0][0], DType.int64)
        no_weights = builder.literal([], all_splits.dtype)
        lengths = builder.op("DenseBincount", row_ids, rows, no_weights, binary_output=False)
        mutate(stride, "Identity", [builder.splits_of(lengths)], {"T": all_splits.dtype})
    return True


def _subscript(value: Value) -> list[object] | None:
    """The subscript by which a tensor was sliced from another, if it was."""
    node = made_by(value, "StridedSlice")
    return slice_items(node.attrs, *map(integers, node.inputs[1:])) if node else None


def _sliced_from(value: Value, item: object) -> Value | None:
    """The tensor `x`, if this one is `x[item]`."""
    node = made_by(value, "StridedSlice")
    return source(node.inputs[0]) if node and _subscript(value) == [item] else None


def _summands(value: Value) -> list[Value]:
    node = made_by(value, "AddV2")
    return [each for operand in node.inputs for each in _summands(operand)] if node else [value]


def _concatenated(splits: Value, values: Value) -> list[tuple[Value, Value]]:
    """The splits and values of the ragged vectors whose rows, one after another, these are."""
    of_splits, of_values = made_by(splits, "ConcatV2"), made_by(values, "ConcatV2")
    if not of_splits or not of_values or values.rank != 1:
        return []
    if len(of_splits.inputs) != len(of_values.inputs):
        return []
    found = [source(of_splits.inputs[0])]
    for piece in of_splits.inputs[1:-1]:
        # Each later piece is its own splits, without the 0, plus the ends of all before it.
        own, *offsets = _summands(piece)
        unshifted = _sliced_from(own, slice(1, None, 1))
        ends = [_sliced_from(offset, -1) for offset in offsets]
        if unshifted is None or ends != found:
            return []
        found.append(unshifted)
    parts = list(zip(found, of_values.inputs, strict=False))
    return parts if all(splits_locality(*part) for part in parts) else []


def _interleaves(order: Value, count: int, rows: Dim) -> bool:
    """Whether it is `range(count * rows)`, reshaped to [count, rows], transposed and flattened."""
    flatten = made_by(order, "Reshape")
    transpose = flatten and made_by(flatten.inputs[0], "Transpose")
    reshape = transpose and made_by(transpose.inputs[0], "Reshape")
    if not transpose or not reshape or integers(transpose.inputs[1]) != [1, 0]:
        return False
    return reshape.outputs[0].shape == (count, rows) and counts_up(reshape.inputs[0], count * rows)


def _parse_feature_lists(node: Node, builder: _Builder, _: Users) -> list[Node] | None:
    """The last results of the op are the inner splits of its ragged feature lists."""
    count = len(node.attrs["feature_list_ragged_value_types"])
    attrs = node.attrs | {GIVES_STEP_LENGTHS: True}
    if not count or GIVES_STEP_LENGTHS in node.attrs:
        return None
    declare(
        Node(node.name, node.op, node.inputs, attrs, _stand_ins(node.outputs))
    )  # It may refuse.
    node.attrs = attrs
    kept, inner_splits = node.outputs[:-count], node.outputs[-count:]
    lengths = [Value(f"{each.name}/lengths", each.dtype) for each in inner_splits]
    set_results(node, [*kept, *lengths])
    for splits, own_lengths in zip(inner_splits, lengths, strict=True):
        builder.take_over(splits, builder.splits_of(own_lengths))
    return [node, *builder.nodes]


def _stand_ins(values: list[Value]) -> list[Value]:
    return [Value(value.name, value.dtype) for value in values]


_REWRITES = {
    "RaggedTensorToTensor": _to_tensor,
    "RaggedTensorToSparse": _to_sparse,
    "RaggedGather": _gather,
    "ParseSequenceExampleV2": _parse_feature_lists,
}
