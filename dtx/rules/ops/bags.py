"""Embedding bags: lookups whose rows are pooled by segment. Where it is cheaper, the rows of a
split table are pooled on the devices that own them, so that only sums move.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dtx.emit import Operand, Ref
from dtx.ir import HALVES, Dim, DType, Node, Span, dims
from dtx.ir.dims import Symbol
from dtx.rules.declaration import UNSPLIT, CannotShard, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import elements, labels
from dtx.rules.helpers.routing import Router, checked_indices, locality_of, splits_over, table_span
from dtx.rules.helpers.rowwise import ROW, RowWise, rows_of
from dtx.rules.ops.gathering import indices_in_block
from dtx.rules.traits import Trait, mark
from dtx.sharding import Axes, IndexRun, Reducer, Sharding
from dtx.spmd import Sharded

# The op into which `passes/optimize/fuse_bags.py` fuses a lookup and its pooling. Its operands are
# those of a SparseSegment op, followed by any weights. The table may be a variable.
BAG = "Bag"
# An op that fails the call unless a Bag's ids are below the op's attribute `rows`.
CHECKED_IDS = "CheckedIds"
# An attribute of a Bag that reads one variable of a partitioned table: the number of variables.
# Each such Bag gives every row of the result, and their results are added up.
TABLE_PARTITIONS = "parts"

_KINDS = ("Sum", "Mean", "SqrtN")
POOLINGS = [f"SparseSegment{kind}{ending}" for kind in _KINDS for ending in ("", "WithNumSegments")]
SPARSE_GRADIENTS = [f"SparseSegment{kind}GradV2" for kind in _KINDS]

# The positions of the operands.
_TABLE, _IDS, _SEGMENTS, _NUM_SEGMENTS = range(4)
# A made-up position for the operand that replaces the table once its rows are summed by segment.
_SUMS = -1
# The label of the table's first dimension.
_TABLE_ROWS = 0

# Without indices, these kernels leave their result uninitialised.
mark("SparseSegment*Grad", Trait.MISHANDLES_EMPTY)


def bag_attrs(op: str) -> dict[str, Any]:
    """The attributes of a Bag that pools as this op does."""
    kind = next(kind for kind in _KINDS if kind in op)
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

    def rule(self) -> Rule:
        table, ids, segments = self._node.inputs[:3]
        if ids.rank != 1 or segments.rank != 1:
            raise CannotShard("its indices are not vectors")
        all_rows = [Unsplit(self._num_segments), *self._feature_labels]
        if self._node.compiled:
            return Rule([[UNSPLIT, *self._feature_labels]], [all_rows], may_fail=True)
        declared = self._rule_by_rows() if self._can_split_by_rows else Rule([None], [all_rows])
        declared.operands = [labels(table), *declared.operands[1:]]
        declared.reduce = {_TABLE_ROWS: Reducer.ADD}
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
        self._rowwise.takes_entries(_SEGMENTS, _IDS, *self._weight_positions)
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
        return declared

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
        pending = op.mesh.ordered({*op.axes(ROW), *op.axes(_TABLE_ROWS)})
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
        return _look_up(device, self._relative_ids(device))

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
            segments = _checked_to_ascend(device, segments, device.inputs[_IDS])
        if self._num_segments is not None:
            return self._pool(device, segments, self._num_segments, self._kind)
        last = device.op("Maximum", device.op("Max", segments, 0), device.ints(-1, segments.dtype))
        num_segments = device.op("AddV2", last, device.ints(1, last.dtype))
        return self._pool(device, segments, num_segments, self._kind)

    def _pool(self, device: Local, segments: Ref, num_segments: Ref | Dim, kind: str) -> Ref:
        """Pools a device's entries, given the table, the rows for its ids, or finished sums."""
        dtype = device.results[0].block_dtype

        def normalized(sums: Ref) -> Ref:
            return _normalized(device, sums, segments, num_segments, kind)

        if _SUMS in device.inputs:
            return device.cast(normalized(device.inputs[_SUMS]), dtype)

        ids, kept_segments, *weights = self._entries_in_table_block(device, segments)
        table = device.inputs.get(_TABLE)
        if table is not None and self._requires_sorted and not weights:
            if table.dtype != dtype:
                table, ids = _distinct_rows(device, ids, dtype)
            if kept_segments is segments:
                return _pool_sorted(device, kind, table, ids, segments, num_segments)
            return normalized(_pool_sorted(device, "Sum", table, ids, kept_segments, num_segments))

        # Without a table, `_fetch_rows` has put the rows in the place of the ids.
        rows = device.cast(ids if table is None else _look_up(device, ids), dtype)
        for weight in weights:
            rows = device.op("Mul", rows, device.cast(weight, dtype))
        rows = device.cast(rows, _accumulator_type(dtype))
        if self._segments_ascend:
            # This kernel is several times as fast as the unsorted one.
            every_row = device.op("Range", 0, device.cast(device.length(rows), DType.int32), 1)
            sums = _pool_sorted(device, "Sum", rows, every_row, kept_segments, num_segments)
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


def _pool_sorted(
    device: Local, kind: str, table: Ref, ids: Ref, segments: Ref, num_segments: Ref | Dim
) -> Ref:
    """The GPU kernel refuses zero segments. So there it gets at least one, which is sliced off."""

    def pooled(count: Ref | Dim) -> Ref:
        return device.op(f"SparseSegment{kind}WithNumSegments", table, ids, segments, count)

    if device.device_type == "cpu":
        return pooled(num_segments)
    if isinstance(num_segments, Ref):
        rows = pooled(device.op("Maximum", num_segments, device.ints(1, num_segments.dtype)))
        start = device.ints([0], num_segments.dtype)
        step = device.ints([1], num_segments.dtype)
        return device.op("StridedSlice", rows, start, device.op("Pack", num_segments), step)
    if dims.at_most(1, num_segments):
        return pooled(num_segments)
    rows = pooled(dims.maximum(num_segments, 1))
    return device.select(rows, device.results[0].rank, {0: IndexRun(0, num_segments)})


def _look_up(device: Local, ids: Ref) -> Ref:
    table = device.inputs[_TABLE]
    if table.dtype != DType.resource:
        return device.op("GatherV2", table, ids, 0)
    dtype = device.origin.inputs[_TABLE].content_dtype
    return Ref(device.stateful(device.typed_node("ResourceGather", table, ids, dtype=dtype)))


def _distinct_rows(device: Local, ids: Ref, dtype: DType) -> tuple[Ref, Ref]:
    """A small table of this type that has only the rows for these ids, and the ids into it."""
    distinct, new_ids = device.ops("Unique", ids, out_idx=DType.int32)
    rows = device.cast(_look_up(device, distinct), dtype)
    if device.graph.has_writes:
        # This hides the pattern from Grappler, which would replace the lookup by a read of the
        # full table that waits for no write.
        new_ids = device.op("Maximum", new_ids, 0)
    return rows, new_ids


def _normalized(device: Local, sums: Ref, segments: Ref, num_segments: Ref | Dim, kind: str) -> Ref:
    """Divides each segment's sum by its size for "Mean", or by the root of that for "SqrtN"."""
    if kind == "Sum":
        return sums
    ones = device.op("Fill", device.op("Shape", segments, out_type=DType.int32), 1)
    sizes = device.op("UnsortedSegmentSum", ones, segments, num_segments)
    divisors = device.cast(device.op("Maximum", sizes, 1), sums.dtype)
    divisors = device.op("Reshape", divisors, [-1, *[1] * (device.results[0].rank - 1)])
    if kind == "SqrtN":
        divisors = device.op("Sqrt", divisors)
    return device.op("RealDiv", sums, divisors)


def _checked_to_ascend(device: Local, segments: Ref, ids: Ref) -> Ref:
    """Checks all segment ids. The kernel would check only the entries that a device keeps."""
    message = (
        f"{device.origin.name} ({device.origin.op}): "
        "its segment ids must ascend from 0 on, one for each index"
    )
    after_zero = device.concat([device.ints([0], segments.dtype), segments], 0)
    start = device.ints([0], DType.int64)
    previous = device.op("Slice", after_zero, start, device.op("Pack", device.length(segments)))
    ascending = device.checked(segments, device.op("GreaterEqual", segments, previous), message)
    lengths_agree = device.op("Equal", device.length(segments), device.length(ids))
    return device.checked(ascending, lengths_agree, message)


@rule(BAG, Trait.INTERNAL | Trait.GATHERS | Trait.ONLY_READS | Trait.INDEXES_VARIABLE)
@rule(" ".join(POOLINGS))
def bag(node: Node) -> Rule:
    return _Bag(node).rule()


@rule(CHECKED_IDS, Trait.INTERNAL)
def checked_ids(node: Node) -> Rule:
    def emit(device: Local) -> Ref:
        return checked_indices(device, device.inputs[0], node.attrs["rows"])

    return Rule([labels(node.inputs[0])], [labels(node.inputs[0])], emit=emit, may_fail=True)


@rule(" ".join(f"SparseSegment{kind}Grad" for kind in _KINDS))
def bag_gradient(node: Node) -> Rule:
    """Each entry takes its segment's gradient, and the entries with one id are added up."""
    gradient = node.inputs[0]
    table_size = elements(node.inputs[3])[0]
    kind = bag_attrs(node.op)["kind"]
    features = labels(gradient)[1:]
    table_rows, ids_are_local = table_span(node, _IDS, table_size)
    if not ids_are_local or node.compiled:
        return Rule([[UNSPLIT, *features]], [[Unsplit(table_size), *features]], may_fail=True)

    def expand(op: Expansion) -> Sharded:
        by_segment = op.widened(op.operands[0])
        segments = op.operands[_SEGMENTS]
        if kind != "Sum":
            num_segments = by_segment.dims[0]
            ones = op.cast(op.apply("Equal", segments, segments), by_segment.dtype)
            sizes = op.apply("UnsortedSegmentSum", ones, segments, num_segments)
            divisors = op.apply("Maximum", sizes, op.constant(1, by_segment.dtype))
            if kind == "SqrtN":
                divisors = op.apply("Sqrt", divisors)
            divisors = op.apply("Reshape", divisors, [num_segments, *[1] * len(features)])
            by_segment = op.apply("RealDiv", by_segment, divisors)
        by_entry = op.apply("GatherV2", by_segment, segments, 0)
        sums = op.apply("UnsortedSegmentSum", by_entry, op.operands[_IDS], table_size)
        return op.cast(op.reduced(sums), gradient.dtype)

    declared = Rule(
        [],
        [],
        split_together=[ROW, "entry", "index"],
        expand_if_split=[ROW],
        expand=expand,
        may_fail=True,
    )
    gradient_rows, _ = table_span(node, _SEGMENTS)
    declared.operands = [[declared.label_span(ROW, gradient_rows), *features], ["entry"], ["entry"]]
    declared.results = [[declared.label_span("index", table_rows), *features]]
    return declared


@rule(" ".join(SPARSE_GRADIENTS), Trait.SHAPE_ONLY)
def sparse_bag_gradient(node: Node) -> Rule:
    """The gradient of only the table's rows that were used, sorted by id.

    Where nothing depends on that order, `passes/optimize/relax_uniques.py` replaces the op by
    others that can be split.
    """
    used_rows = Unsplit(Symbol(node.outputs[1], 0, "size").dim)
    return Rule([], [[used_rows, *map(Unsplit, node.inputs[0].dims[1:])], [used_rows]])
