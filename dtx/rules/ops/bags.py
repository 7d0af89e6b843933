"""Lookups whose rows are pooled by segment. Rows of a split table are pooled where they live, and only sums move."""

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
from dtx.rules.ops.gathering import own_indices
from dtx.rules.traits import Trait, mark
from dtx.sharding import Reducer, Sharding
from dtx.spmd import Sharded

# What `passes/optimize/fuse_bags.py` makes of a lookup and its pooling. Its operands are those of a SparseSegment op, and then any
# weights. The table may be a variable.
BAG = "Bag"
# It is there to fail unless a Bag's ids are below its attribute `rows`.
CHECKED_IDS = "CheckedIds"
PARTS = "parts"  # on a Bag in one of so many variables of a table. It gives every row, and their sums are added.
_KINDS = ("Sum", "Mean", "SqrtN")
POOLINGS = [f"SparseSegment{kind}{ending}" for kind in _KINDS for ending in ("", "WithNumSegments")]
SPARSE_GRADIENTS = [f"SparseSegment{kind}GradV2" for kind in _KINDS]
mark(
    "SparseSegment*Grad", Trait.MISHANDLES_EMPTY
)  # Without indices, they leave their result as they found it.
_TABLE, _IDS, _SEGMENTS, _COUNT = range(4)
_SUMS = -1  # in the place of the table, once its rows are added up


def form_of(op: str) -> dict[str, Any]:
    """The attributes of a Bag that pools as this op does."""
    kind = next(each for each in _KINDS if each in op)
    is_sorted = not op.startswith("Unsorted")
    return {
        "kind": kind,
        "is_sorted": is_sorted,
        "has_count": not is_sorted or op.endswith("NumSegments"),
    }


class _Bag:
    def __init__(self, node: Node) -> None:
        form = node.attrs if node.op == BAG else form_of(node.op)
        self._node, self._kind, self._is_sorted = node, form["kind"], form["is_sorted"]
        self._count = elements(node.inputs[_COUNT])[0] if form["has_count"] else None
        self._weights = list(range(_COUNT + form["has_count"], len(node.inputs)))
        self._parts = form.get(PARTS, 1)
        self._inner = labels(node.inputs[_TABLE])[1:]
        span, self._stays = table_span(node)
        self._table = Router(0, Span(span.size))
        known = locality_of(node.inputs[_SEGMENTS], is_vector=True)
        if self._count is None and self._parts > 1:
            self._count = rows_of(node, _SEGMENTS).size
        is_known_to_ascend = bool(known and known.is_ordered)
        self._is_ordered = is_known_to_ascend or not self._is_sorted
        self._ascends = is_known_to_ascend or self._is_sorted

    def rule(self) -> Rule:
        node = self._node
        if node.inputs[_IDS].rank != 1 or node.inputs[_SEGMENTS].rank != 1:
            raise CannotShard("its indices are no vectors")
        if node.compiled:
            return Rule(
                [[UNSPLIT, *self._inner]], [[Unsplit(self._count), *self._inner]], fails=True
            )
        declared = (
            self._by_rows()
            if self._is_ordered
            else Rule([None], [[Unsplit(self._count), *self._inner]])
        )
        declared.operands = [labels(node.inputs[_TABLE]), *declared.operands[1:]]
        declared.reduce, declared.ranged, declared.emit = {0: Reducer.ADD}, [0], self.unsplit
        declared.indexes, declared.fails = (_IDS, node.inputs[_TABLE].dims[0]), True
        declared.flops = dims.product((node.inputs[_IDS].dims[0], *node.inputs[_TABLE].dims[1:]))
        return declared

    def _by_rows(self) -> Rule:
        node, count = self._node, self._count
        span = rows_of(node, _SEGMENTS) if count is None else table_span(node, _SEGMENTS, count)[0]
        self._rows = rows = RowWise(node, span, drops_negative=not self._is_sorted)
        rows.takes_entries(_SEGMENTS, _IDS, *self._weights)
        if count is None:
            rows.gives_segments(_SEGMENTS, *self._inner)
        else:
            rows.gives_rows(0, *self._inner)
        declared = rows.rule(
            self._own_rows, self.checked_ids, self.owners_of_ids, self.looked_up, self.partial
        )
        # Ids and table on one axis are no conflict: sending the ids to the rows is never dearer than another way.
        return replace(declared, expand=self._expand, routed=[0], indexes_locally=True)

    def _expand(self, op: Expansion) -> Sequence[Sharded]:
        ids, segments, rows = op.given[_IDS], op.given[_SEGMENTS], self._rows
        shared = self._table.shared(op, ids)
        if not shared or (self._table.is_local(op, ids) and rows.router.is_local(op, segments)):
            if not self._is_sorted and not shared and not rows.router.is_local(op, segments):
                # An entry of a negative segment goes nowhere, but its id must still be in range.
                (ids,) = op.local(
                    self.checked_ids, [ids], [op.tensor(ids.dtype, ids.dims, ids.sharding)]
                )
            return rows.expand(replace(op, given={**op.given, _IDS: ids}))
        size, ways = op.builder.cost_model.size, op.mesh.ways(op.axes(ROW))
        fetched = size(ids.dims[0]) * self._parts * (1 - 1 / op.mesh.ways(shared))
        pools = not self._stays and size(rows.rows.size) * (ways - 1) < fetched
        given = {at: value for at, value in op.given.items() if at != _TABLE}
        if pools:
            sums = self._pooled_by_owners(op)
            if self._parts > 1:
                return [sums]  # The parts' are added up before they move.
            given[_SUMS] = op.builder.relayout(
                sums,
                op.natural[0].reduced.with_dim(0, splits_over(rows.rows, op.axes(ROW), op.mesh)),
            )
        else:
            given[_IDS] = self._fetched(op)
        rest = {label: splits for label, splits in op.assignment.items() if label != 0}
        return rows.expand(
            replace(op, assignment=rest, work=None, given=given, natural=[op.natural[0].reduced])
        )

    def _fetched(self, op: Expansion) -> Sharded:
        """Where bags are short, their rows are fewer than the sums from all devices would be."""
        table, ids = op.given[_TABLE], op.given[_IDS]
        delivery = self._table.deliver(op, ids, owners=self.owners_of_ids)
        pending = op.natural[0].pending
        sharding = Sharding(
            (*ids.sharding.dims, *table.sharding.dims[1:]),
            pending,
            Reducer.PICK if pending else None,
        )
        result = op.tensor(table.held or table.dtype, (*ids.dims, *table.dims[1:]), sharding)
        (found,) = op.local(
            self.looked_up,
            [table, delivery.tensors[0]],
            [delivery.answers(op, result)],
            is_main=True,
        )
        return op.settled(delivery.back(found, result))

    def _pooled_by_owners(self, op: Expansion) -> Sharded:
        sent, table, span = [_IDS, _SEGMENTS, *self._weights], op.given[_TABLE], self._rows.rows
        arrived = self._table.deliver(
            op, *(op.given[at] for at in sent), owners=self.owners_of_ids
        ).tensors
        dtype, inner = self._node.outputs[0].dtype, table.sharding.dims[1:]
        sharding = Sharding(
            ((), *inner), op.mesh.ordered({*op.axes(ROW), *op.axes(0)}), Reducer.ADD
        )
        sums = op.tensor(
            DType.float32 if dtype in HALVES else dtype, (span.size, *table.dims[1:]), sharding
        )
        return op.local(
            self.partial,
            {_TABLE: table, **dict(zip(sent, arrived, strict=True))},
            [sums],
            is_main=True,
        )[0]

    def checked_ids(self, device: Local) -> Ref:
        return checked_indices(device, device.inputs[0], self._table.span.size)

    def owners_of_ids(self, device: Local) -> Ref:
        return self._table.owners(device)

    def looked_up(self, device: Local) -> Ref:
        return _lookup(device, device.shifted(device.inputs[_IDS], -self._table.own(device).start))

    def partial(self, device: Local) -> Ref:
        return self._pool(device, device.inputs[_SEGMENTS], self._rows.rows.size, "Sum")

    def _own_rows(self, device: Local, changes: dict[int, Operand]) -> list[Ref]:
        segments = changes[_SEGMENTS]
        assert isinstance(segments, Ref)
        return [self._pool(device, segments, self._rows.router.own(device).count, self._kind)]

    def unsplit(self, device: Local) -> Sequence[Ref] | Ref:
        """With all the entries."""
        if self._node.op != BAG and not device.axes(0):
            return device.unchanged()
        segments = device.inputs[_SEGMENTS]
        if not self._is_ordered:
            segments = _in_order(device, segments, device.inputs[_IDS])
        if self._count is not None:
            return self._pool(device, segments, self._count, self._kind)
        last = device.op("Maximum", device.op("Max", segments, 0), device.ints(-1, segments.dtype))
        return self._pool(
            device, segments, device.op("AddV2", last, device.ints(1, last.dtype)), self._kind
        )

    def _pool(self, device: Local, segments: Ref, count: Ref | Dim, kind: str) -> Ref:
        dtype = device.results[0].carried
        if _SUMS in device.inputs:
            return device.cast(_divided(device, device.inputs[_SUMS], segments, count, kind), dtype)
        ids, kept, weights = (
            device.inputs[_IDS],
            segments,
            [device.inputs[at] for at in self._weights],
        )
        if {*device.axes(0)} & {*device.operands[_IDS].sharding.axes}:
            ids = device.shifted(ids, -self._table.own(device).start)
        elif device.axes(0):
            ids, inside = own_indices(device, ids, [0], False)
            own = device.op("Reshape", device.op("Where", inside), [-1])
            ids, kept, *weights = (
                device.op("GatherV2", each, own, 0) for each in (ids, segments, *weights)
            )
        table, wide = device.inputs.get(_TABLE), DType.float32 if dtype in HALVES else dtype
        if table is not None and self._is_sorted and not weights:
            if table.dtype != dtype:
                distinct, ids = device.ops("Unique", ids, out_idx=DType.int32)
                table = device.cast(_lookup(device, distinct), dtype)
                if device.graph.has_writes:
                    # Grappler would replace the lookup by a read of the whole table that waits for nothing.
                    ids = device.op("Maximum", ids, 0)
            if kept is segments:
                return device.op(f"SparseSegment{kind}WithNumSegments", table, ids, segments, count)
            sums = device.op("SparseSegmentSumWithNumSegments", table, ids, kept, count)
            return _divided(device, sums, segments, count, kind)
        rows = device.cast(ids if table is None else _lookup(device, ids), dtype)
        for each in weights:
            rows = device.op("Mul", rows, device.cast(each, dtype))
        rows = device.cast(rows, wide)
        if self._ascends:  # This kernel is several times as fast.
            places = device.op("Range", 0, device.cast(device.length(rows), DType.int32), 1)
            sums = device.op("SparseSegmentSumWithNumSegments", rows, places, kept, count)
        else:
            sums = device.op("UnsortedSegmentSum", rows, kept, count)
        return device.cast(_divided(device, sums, segments, count, kind), dtype)


def _lookup(device: Local, ids: Ref) -> Ref:
    table, held = device.inputs[_TABLE], device.origin.inputs[_TABLE].held
    if table.dtype != DType.resource:
        return device.op("GatherV2", table, ids, 0)
    return Ref(device.stateful(device.typed("ResourceGather", table, ids, dtype=held)))


def _divided(device: Local, sums: Ref, segments: Ref, count: Ref | Dim, kind: str) -> Ref:
    if kind == "Sum":
        return sums
    ones = device.op("Fill", device.op("Shape", segments, out_type=DType.int32), 1)
    sizes = device.cast(
        device.op("Maximum", device.op("UnsortedSegmentSum", ones, segments, count), 1), sums.dtype
    )
    sizes = device.op("Reshape", sizes, [-1, *[1] * (device.results[0].rank - 1)])
    return device.op("RealDiv", sums, sizes if kind == "Mean" else device.op("Sqrt", sizes))


def _in_order(device: Local, segments: Ref, ids: Ref) -> Ref:
    """The kernel would check only the entries that it is given."""
    earlier = device.concat([device.ints([0], segments.dtype), segments], 0)
    earlier = device.op(
        "Slice", earlier, device.ints([0], DType.int64), device.op("Pack", device.length(segments))
    )
    message = f"{device.origin.name} ({device.origin.op}): its segment ids must ascend from 0 on, one for each index"
    ascending = device.checked(segments, device.op("GreaterEqual", segments, earlier), message)
    return device.checked(
        ascending, device.op("Equal", device.length(segments), device.length(ids)), message
    )


@rule(BAG, Trait.INTERNAL | Trait.PICKS | Trait.ONLY_READS | Trait.INDEXES_VARIABLE)
@rule(" ".join(POOLINGS))
def bag(node: Node) -> Rule:
    return _Bag(node).rule()


@rule(CHECKED_IDS, Trait.INTERNAL)
def checked_ids(node: Node) -> Rule:
    def emit(device: Local) -> Ref:
        return checked_indices(device, device.inputs[0], node.attrs["rows"])

    return Rule([labels(node.inputs[0])], [labels(node.inputs[0])], emit=emit, fails=True)


@rule(" ".join(f"SparseSegment{kind}Grad" for kind in _KINDS))
def bag_gradient(node: Node) -> Rule:
    """Each entry takes its segment's gradient, and those of one index are added up."""
    gradient, count, kind = node.inputs[0], elements(node.inputs[3])[0], form_of(node.op)["kind"]
    inner, (span, stays) = labels(gradient)[1:], table_span(node, _IDS, count)

    def expand(op: Expansion) -> Sharded:
        rows, ids, segments = op.widened(op.given[0]), op.given[_IDS], op.given[_SEGMENTS]
        if kind != "Sum":
            ones = op.cast(op.apply("Equal", segments, segments), rows.dtype)
            sizes = op.apply(
                "Maximum",
                op.apply("UnsortedSegmentSum", ones, segments, rows.dims[0]),
                op.constant(1, rows.dtype),
            )
            sizes = op.apply(
                "Reshape",
                sizes if kind == "Mean" else op.apply("Sqrt", sizes),
                [rows.dims[0], *[1] * len(inner)],
            )
            rows = op.apply("RealDiv", rows, sizes)
        sums = op.apply("UnsortedSegmentSum", op.apply("GatherV2", rows, segments, 0), ids, count)
        return op.cast(op.settled(sums), gradient.dtype)

    if not stays or node.compiled:
        return Rule([[UNSPLIT, *inner]], [[Unsplit(count), *inner]], fails=True)
    declared = Rule(
        [], [], together=[ROW, "entry", "index"], special=[ROW], expand=expand, fails=True
    )
    declared.operands = [
        [declared.spanning(ROW, table_span(node, _SEGMENTS)[0]), *inner],
        ["entry"],
        ["entry"],
    ]
    declared.results = [[declared.spanning("index", span), *inner]]
    return declared


@rule(" ".join(SPARSE_GRADIENTS), Trait.SHAPE_ONLY)
def sorted_bag_gradient(node: Node) -> Rule:
    """Where nothing depends on the order of its rows, `passes/optimize/relax_uniques.py` replaces it by ops that are split."""
    count = Unsplit(Symbol(node.outputs[1], 0, "size").dim)
    return Rule([], [[count, *map(Unsplit, node.inputs[0].dims[1:])], [count]])
