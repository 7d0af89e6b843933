"""Embedding bags: lookups whose rows are pooled by segment. Where it is cheaper, the rows of a
split table are pooled on the devices that own them, so that only sums move.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dtx.emit import Operand, Ref
from dtx.ir import HALVES, Dim, DType, Node, Span, dims
from dtx.ir.dims import Symbol
from dtx.rules.declaration import UNSPLIT, CannotShard, Dims, Rule, Unsplit, rule
from dtx.rules.expansion import EmitHook, Expansion, Local
from dtx.rules.helpers.operands import elements, labels
from dtx.rules.helpers.pooling_rows import (
    distinct_rows,
    divided_by_sizes,
    look_up,
    normalized_sums,
    pool_sorted,
    segment_sizes,
    with_order_checked,
)
from dtx.rules.helpers.routing import Router, checked_indices, locality_of, splits_over, table_span
from dtx.rules.helpers.rowwise import ROW, RowWise, rows_of
from dtx.rules.ops.gathering import indices_in_block
from dtx.rules.ops.segments import check_ascending, checked_to_ascend
from dtx.rules.traits import Trait
from dtx.sharding import Axes, Reducer, Sharding
from dtx.spmd import Label, Sharded

# The op into which `passes/optimize/fuse_bags.py` fuses a lookup and its pooling. Its operands are
# those of a SparseSegment op, followed by any weights. The table may be a variable.
BAG = "Bag"
# An op that fails the call unless a Bag's ids are below the op's attribute `rows`.
CHECKED_IDS = "CheckedIds"
# An attribute of a Bag that reads one variable of a partitioned table: the number of variables.
# Each such Bag gives every row of the result, and their results are added up.
TABLE_PARTITIONS = "parts"

KINDS = ("Sum", "Mean", "SqrtN")
POOLINGS = [f"SparseSegment{kind}{ending}" for kind in KINDS for ending in ("", "WithNumSegments")]

# The positions of the operands.
_TABLE, _IDS, _SEGMENTS, _NUM_SEGMENTS = range(4)
# A made-up position for the operand that replaces the table once its rows are summed by segment.
_SUMS = -1
# Likewise for the last segment id of all blocks.
_LAST_SEGMENT = -2
# The label of the table's first dimension.
_TABLE_ROWS = 0
# The label of the entries, where a segment may have some on each device.
_ENTRY = "entry"


def bag_attrs(op: str) -> dict[str, Any]:
    """The attributes of a Bag that pools as this op does."""
    kind = next(kind for kind in KINDS if kind in op)
    is_sorted = not op.startswith("Unsorted")
    return {
        "kind": kind,
        "is_sorted": is_sorted,
        "has_count": not is_sorted or op.endswith("NumSegments"),
    }


class _Bag:
    """The rule and the hooks of one Bag or SparseSegment op.

    An entry is one id with its segment and weights. Each segment is one row of the result.
    """

    def __init__(self, node: Node) -> None:
        attrs = node.attrs if node.op == BAG else bag_attrs(node.op)
        self._node = node
        self._kind = attrs["kind"]
        self._requires_sorted = attrs["is_sorted"]
        self._table_partitions = attrs.get(TABLE_PARTITIONS, 1)
        self._feature_labels = labels(node.inputs[_TABLE])[1:]

        self._num_segments: Dim | None = None
        first_weight = _NUM_SEGMENTS
        if attrs["has_count"]:
            self._num_segments = elements(node.inputs[_NUM_SEGMENTS])[0]
            first_weight += 1
        elif self._table_partitions > 1:
            self._num_segments = rows_of(node, _SEGMENTS).size
        self._weight_positions = list(range(first_weight, len(node.inputs)))

        table_rows, self._ids_are_local = table_span(node)
        self._table_router = Router(_TABLE_ROWS, Span(table_rows.size))

        locality = locality_of(node.inputs[_SEGMENTS], is_vector=True)
        is_known_to_ascend = bool(locality and locality.is_ordered)
        # If the op demands an order that is not known to hold, a device needs all entries to check.
        self._can_split_by_rows = is_known_to_ascend or not self._requires_sorted
        self._segments_ascend = is_known_to_ascend or self._requires_sorted
        self._within_row: Label = _ENTRY  # the label of one row's entries

    def rule(self) -> Rule:
        table, ids, segments = self._node.inputs[:3]
        if ids.rank != 1 or segments.rank != 1:
            raise CannotShard("its indices are not vectors")
        all_rows = [Unsplit(self._num_segments), *self._feature_labels]
        if self._node.compiled:
            return Rule([[UNSPLIT, *self._feature_labels]], [all_rows], may_fail=True)
        declared = self._rule_by_rows() if self._can_split_by_rows else self._rule_by_entries()
        declared.operands = [labels(table), *declared.operands[1:]]
        declared.reduce = {**declared.reduce, _TABLE_ROWS: Reducer.ADD}
        declared.contiguous = [_TABLE_ROWS]
        declared.emit = self._pool_all_entries
        declared.index_operand = (_IDS, table.dims[0])
        declared.may_fail = True
        declared.flops = dims.product((ids.dims[0], *table.dims[1:]))
        return declared

    def _rule_by_rows(self) -> Rule:
        """The rule under which each device pools the entries of its own rows of the result."""
        node = self._node
        if self._num_segments is None:
            rows = rows_of(node, _SEGMENTS)
        else:
            rows, _ = table_span(node, _SEGMENTS, self._num_segments)
        self._rowwise = RowWise(node, rows, drops_negative=not self._requires_sorted)
        entries = self._rowwise.takes_entries(_SEGMENTS, _IDS, *self._weight_positions)
        if self._num_segments is None:
            self._rowwise.gives_segments(_SEGMENTS, *self._feature_labels)
        else:
            self._rowwise.gives_rows(0, *self._feature_labels)
        hooks = [self.check_ids, self.owners_of_ids, self.look_up_rows, self.sum_table_block]
        declared = self._rowwise.rule(self._pool_own_rows, *hooks)
        declared.expand = self._expand
        # It is no conflict if one axis splits both the ids and the table: sending the ids to
        # their rows never costs more than the alternatives.
        declared.routed = [_TABLE_ROWS]
        declared.indexes_locally = True
        if isinstance(entries, tuple) and self._kind == "Sum" and not self._requires_sorted:
            # Each row has equally many entries, as in a matrix of ids. To split those leaves a
            # partial sum for each row.
            self._within_row = entries[1]
            declared.unsplit = [label for label in declared.unsplit if label != self._within_row]
            declared.reduce = {self._within_row: Reducer.ADD}
        return declared

    def _rule_by_entries(self) -> Rule:
        """The rule where segments are not known to ascend, so each block may have any of them."""
        node = self._node
        operands: list[Dims | None] = [None] * len(node.inputs)
        for position in (_IDS, _SEGMENTS, *self._weight_positions):
            operands[position] = [_ENTRY, *[UNSPLIT] * (node.inputs[position].rank - 1)]
        return Rule(
            operands,
            [[Unsplit(self._num_segments), *self._feature_labels]],
            expand_if_split=[_ENTRY],
            expand=self._expand_by_entries,
            emit_hooks=[check_ascending, self.partial_sums, self.partial_sizes, self.divided],
        )

    def _expand_by_entries(self, op: Expansion) -> Sequence[Sharded]:
        """Each device sums its own entries for all segments, and those sums are added."""
        segments = checked_to_ascend(op, op.operands[_SEGMENTS], _ENTRY)
        operands = {**op.operands, _SEGMENTS: segments}
        if self._num_segments is None:
            operands[_LAST_SEGMENT] = op.reduced(op.apply("Max", segments, 0))

        def total(hook: EmitHook, like: Sharded, axes: Axes, is_main: bool) -> Sharded:
            sharding = Sharding(((), *like.sharding.dims[1:]), op.mesh.ordered(axes), Reducer.ADD)
            partial = op.tensor(like.dtype, like.dims, sharding)
            if self._num_segments is None:  # The op's result, which has that size, comes later.
                partial.shape = (Symbol(partial, 0, "size").dim, *like.dims[1:])
            op.local(hook, operands, [partial], is_main=is_main)
            return op.reduced(partial)

        result = op.result()
        result.sharding = result.sharding.reduced
        wide = op.tensor(_accumulator_type(result.dtype), result.dims, result.sharding)
        totals = [total(self.partial_sums, wide, (*op.axes(_ENTRY), *op.axes(_TABLE_ROWS)), True)]
        if self._kind != "Sum":
            sizes = op.tensor(DType.int32, result.dims[:1], Sharding.replicated(1))
            totals.append(total(self.partial_sizes, sizes, op.axes(_ENTRY), False))
        return op.local(self.divided, totals, [result], can_fail=False)

    def _segment_count(self, device: Local, last: Ref) -> Ref | Dim:
        """The number of segments: the one given, or else one more than the last id of any."""
        if self._num_segments is not None:
            return self._num_segments
        last = device.op("Maximum", last, device.ints(-1, last.dtype))
        return device.op("AddV2", last, device.ints(1, last.dtype))

    def partial_sums(self, device: Local) -> Ref:
        segments = device.inputs[_SEGMENTS]
        count = self._segment_count(device, device.inputs.get(_LAST_SEGMENT, segments))
        return self._pool(device, segments, count, "Sum")

    def partial_sizes(self, device: Local) -> Ref:
        segments = device.inputs[_SEGMENTS]
        count = self._segment_count(device, device.inputs.get(_LAST_SEGMENT, segments))
        return segment_sizes(device, segments, count)

    def divided(self, device: Local) -> Ref:
        sums, *sizes = device.inputs.values()
        pooled = divided_by_sizes(device, sums, sizes[0], self._kind) if sizes else sums
        return device.cast(device.op("Identity", pooled), device.results[0].dtype)

    def _expand(self, op: Expansion) -> Sequence[Sharded]:
        ids = op.operands[_IDS]
        segments = op.operands[_SEGMENTS]
        row_router = self._rowwise.router
        shared_axes = self._table_router.shared_axes(op, ids)
        if shared_axes:
            is_local = self._table_router.is_local(op, ids) and row_router.is_local(op, segments)
            if not is_local:
                return self._expand_with_routed_ids(op, shared_axes)
        elif not self._requires_sorted and not row_router.is_local(op, segments):
            # An entry of a negative segment is sent nowhere, but its id must still be in range.
            checked = op.tensor(ids.dtype, ids.dims, ids.sharding)
            (ids,) = op.local(self.check_ids, [ids], [checked])
        return self._rowwise.expand(replace(op, operands={**op.operands, _IDS: ids}))

    def _expand_with_routed_ids(self, op: Expansion, shared_axes: Axes) -> Sequence[Sharded]:
        """Sends the ids to the devices that own their rows, which answer with sums or with rows."""
        operands = {
            position: value for position, value in op.operands.items() if position != _TABLE
        }
        result_sharding = op.result_shardings[0].reduced
        if op.axes(self._within_row):
            return [op.cast(op.reduced(self._sum_at_owners(op)), self._node.outputs[0].dtype)]
        if self._are_sums_cheaper(op, shared_axes):
            sums = self._sum_at_owners(op)
            if self._table_partitions > 1:
                # The sums of all partitions are added up before they move.
                return [sums]
            row_splits = splits_over(self._rowwise.rows, op.axes(ROW), op.mesh)
            operands[_SUMS] = op.builder.relayout(sums, result_sharding.with_dim(0, row_splits))
        else:
            operands[_IDS] = self._fetch_rows(op)
        assignment = {
            label: splits for label, splits in op.assignment.items() if label != _TABLE_ROWS
        }
        without_table = replace(
            op,
            assignment=assignment,
            work=None,
            operands=operands,
            result_shardings=[result_sharding],
        )
        return self._rowwise.expand(without_table)

    def _are_sums_cheaper(self, op: Expansion, shared_axes: Axes) -> bool:
        """Whether sending all devices' sums moves less than sending rows, as for long bags."""
        if self._ids_are_local:
            return False
        size = op.builder.cost_model.size
        id_count = size(op.operands[_IDS].dims[0]) * self._table_partitions
        rows_moved = id_count * (1 - 1 / op.mesh.ways(shared_axes))
        sums_moved = size(self._rowwise.rows.size) * (op.mesh.ways(op.axes(ROW)) - 1)
        return bool(sums_moved < rows_moved)

    def _fetch_rows(self, op: Expansion) -> Sharded:
        """The table's row for each id, on the device that has the id."""
        table = op.operands[_TABLE]
        ids = op.operands[_IDS]
        delivery = self._table_router.deliver(op, ids, owners=self.owners_of_ids)
        pending = op.result_shardings[0].pending
        reducer = Reducer.PICK if pending else None
        sharding = Sharding((*ids.sharding.dims, *table.sharding.dims[1:]), pending, reducer)
        rows = op.tensor(table.content_dtype or table.dtype, (*ids.dims, *table.dims[1:]), sharding)
        answers = delivery.answers(op, rows)
        op.local(self.look_up_rows, [table, delivery.tensors[0]], [answers], is_main=True)
        return op.reduced(delivery.send_back(answers, rows))

    def _sum_at_owners(self, op: Expansion) -> Sharded:
        """For every segment, each device's partial sum over its block of the table."""
        table = op.operands[_TABLE]
        positions = [_IDS, _SEGMENTS, *self._weight_positions]
        entries = [op.operands[position] for position in positions]
        delivery = self._table_router.deliver(op, *entries, owners=self.owners_of_ids)
        pending = op.mesh.ordered(
            {*op.axes(ROW), *op.axes(self._within_row), *op.axes(_TABLE_ROWS)}
        )
        sums = op.tensor(
            _accumulator_type(self._node.outputs[0].dtype),
            (self._rowwise.rows.size, *table.dims[1:]),
            Sharding(((), *table.sharding.dims[1:]), pending, Reducer.ADD),
        )
        operands = {_TABLE: table, **dict(zip(positions, delivery.tensors, strict=True))}
        return op.local(self.sum_table_block, operands, [sums], is_main=True)[0]

    def check_ids(self, device: Local) -> Ref:
        return checked_indices(device, device.inputs[0], self._table_router.span.size)

    def owners_of_ids(self, device: Local) -> Ref:
        """Hooks are found by name, and the router of the segments already has an `owners`."""
        return self._table_router.owners(device)

    def look_up_rows(self, device: Local) -> Ref:
        return look_up(device, self._relative_ids(device))

    def sum_table_block(self, device: Local) -> Ref:
        return self._pool(device, device.inputs[_SEGMENTS], self._rowwise.rows.size, "Sum")

    def _relative_ids(self, device: Local) -> Ref:
        return device.shifted(device.inputs[_IDS], -self._table_router.owned_indices(device).start)

    def _pool_own_rows(self, device: Local, changes: dict[int, Operand]) -> list[Ref]:
        segments = changes[_SEGMENTS]
        assert isinstance(segments, Ref)
        row_count = self._rowwise.router.owned_indices(device).count
        return [self._pool(device, segments, row_count, self._kind)]

    def _pool_all_entries(self, device: Local) -> Sequence[Ref] | Ref:
        if self._node.op != BAG and not device.axes(_TABLE_ROWS):
            return device.unchanged()
        segments = device.inputs[_SEGMENTS]
        if not self._can_split_by_rows:
            segments = with_order_checked(device, segments, device.inputs[_IDS])
        count = self._segment_count(device, device.op("Max", segments, 0))
        return self._pool(device, segments, count, self._kind)

    def _pool(self, device: Local, segments: Ref, num_segments: Ref | Dim, kind: str) -> Ref:
        """Pools a device's entries, given the table, the rows for its ids, or finished sums."""
        dtype = device.results[0].block_dtype

        def normalized(sums: Ref) -> Ref:
            return normalized_sums(device, sums, segments, num_segments, kind)

        if _SUMS in device.inputs:
            return device.cast(normalized(device.inputs[_SUMS]), dtype)

        ids, kept_segments, *weights = self._entries_in_table_block(device, segments)
        table = device.inputs.get(_TABLE)
        if table is not None and self._requires_sorted and not weights:
            if table.dtype != dtype:
                table, ids = distinct_rows(device, ids, dtype)
            if kept_segments is segments:
                return pool_sorted(device, kind, table, ids, segments, num_segments)
            return normalized(pool_sorted(device, "Sum", table, ids, kept_segments, num_segments))

        # Without a table, `_fetch_rows` has put the rows in the place of the ids.
        rows = device.cast(ids if table is None else look_up(device, ids), dtype)
        for weight in weights:
            rows = device.op("Mul", rows, device.cast(weight, dtype))
        rows = device.cast(rows, _accumulator_type(dtype))
        # Routed entries arrive by sender, which is not by row if each has some of every row.
        if self._segments_ascend and not device.axes(self._within_row):
            # This kernel is several times as fast as the unsorted one.
            every_row = device.op("Range", 0, device.cast(device.length(rows), DType.int32), 1)
            sums = pool_sorted(device, "Sum", rows, every_row, kept_segments, num_segments)
        else:
            sums = device.op("UnsortedSegmentSum", rows, kept_segments, num_segments)
        return device.cast(normalized(sums), dtype)

    def _entries_in_table_block(self, device: Local, segments: Ref) -> list[Ref]:
        """The ids, segments and weights of the entries whose rows this device has.

        The ids are relative to its block of the table.
        """
        ids = device.inputs[_IDS]
        weights = [device.inputs[position] for position in self._weight_positions]
        table_axes = device.axes(_TABLE_ROWS)
        if not table_axes:
            return [ids, segments, *weights]
        are_at_owners = not set(table_axes).isdisjoint(device.operands[_IDS].sharding.axes)
        if are_at_owners:
            return [self._relative_ids(device), segments, *weights]
        ids, inside = indices_in_block(device, ids, [_TABLE_ROWS])
        kept = device.op("Reshape", device.op("Where", inside), [-1])
        return [device.op("GatherV2", vector, kept, 0) for vector in (ids, segments, *weights)]


def _accumulator_type(dtype: DType) -> DType:
    return DType.float32 if dtype in HALVES else dtype


@rule(BAG, Trait.INTERNAL | Trait.GATHERS | Trait.ONLY_READS | Trait.INDEXES_VARIABLE)
@rule(" ".join(POOLINGS))
def bag(node: Node) -> Rule:
    return _Bag(node).rule()


@rule(CHECKED_IDS, Trait.INTERNAL)
def checked_ids(node: Node) -> Rule:
    def emit(device: Local) -> Ref:
        return checked_indices(device, device.inputs[0], node.attrs["rows"])

    return Rule([labels(node.inputs[0])], [labels(node.inputs[0])], emit=emit, may_fail=True)
