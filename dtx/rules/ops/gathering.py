"""Lookups. In a split table each device looks up the rows that it has, and a pending sum puts them together.
Where one axis splits both the table and the indices, those go to their owners, and the rows come back.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from dtx.emit import Ref
from dtx.ir import FLOATS, INDICES, INTEGERS, Dim, DType, Effect, Node, Span, dims
from dtx.rules.declaration import UNSPLIT, CannotShard, Entry, Rule, rule
from dtx.rules.expansion import Expansion, Local, reshaped
from dtx.rules.helpers.operands import axis_of, elements, labels, named
from dtx.rules.helpers.routing import Router, checked_indices, in_range, moved, table_span
from dtx.rules.helpers.stacks import fetch_row
from dtx.rules.helpers.xla_semantics import clamped
from dtx.rules.traits import Trait, is_weight, mark
from dtx.sharding import DimLayout, Reducer, Sharding
from dtx.sharding.tensor_sharding import splits_of
from dtx.spmd import Label, Sharded

mark("*Gather*", Trait.PICKS)
mark("ResourceGather*", Trait.ONLY_READS | Trait.INDEXES_VARIABLE)


def own_indices(
    device: Local,
    indices: Ref,
    indexed: Sequence[Label],
    is_vector: bool,
    by_row: bool = False,
    **leniency: Any,
) -> tuple[Ref, Ref]:
    """The indices counted from this device's block, and which of them lie in it.

    With `is_vector`, the last dimension of `indices` has one coordinate for each of the labels.
    The first block checks them. Before a variable is changed all do, so that none is.
    With `by_row`, each block of the first label has indices of its own.
    """

    def numbers(values: Sequence[Dim]) -> Dim | Sequence[Dim]:
        return values if is_vector else values[0]

    indices = indices if indices.dtype == DType.int64 else device.cast(indices, DType.int32)
    is_checker = device.origin.effect == Effect.WRITES or not any(
        map(device.block, indexed[by_row:])
    )
    is_checker |= any(
        dims.count_of(device.kernel.sizes[label]) for label in indexed
    )  # Its first block may be empty.
    if is_checker:
        indices = checked_indices(
            device, indices, numbers([device.kernel.sizes[each] for each in indexed]), **leniency
        )
    blocks = [device.range(label) for label in indexed]
    local = device.op(
        "Sub", indices, device.ints(numbers([block.start for block in blocks]), indices.dtype)
    )
    inside = in_range(device, local, numbers([block.count for block in blocks]))
    return local, device.op("All", inside, -1) if is_vector else inside


def picking(indexed: Iterable[Label], dtype: DType) -> dict[Label, Reducer]:
    """How the elements that the blocks along these labels have found are put together. Strings cannot be."""
    can_sum = dtype in FLOATS | INTEGERS or "complex" in dtype.name
    reducer = Reducer.PICK if can_sum else Reducer.ANY if dtype == DType.bool else None
    return dict.fromkeys(indexed, reducer) if reducer else {}


def _lookup(
    node: Node, operands: Sequence[Sequence[Entry]], result: Sequence[Entry], indexed: Sequence[int]
) -> Rule:
    is_vector, dtype = node.op.endswith("Nd"), node.outputs[0].dtype
    table = node.inputs[0]
    index_labels = operands[1][:-1] if is_vector else operands[1]

    def emit(device: Local) -> Sequence[Ref] | Ref:
        if not any(device.axes(label) for label in indexed):
            return device.unchanged()
        # GatherNd checks its indices even if its result is empty.
        picked = 1 if is_vector else dims.product(node.outputs[0].dims)
        local, inside = own_indices(
            device, as_taken(device, device.inputs[1]), indexed, is_vector, picked=picked
        )
        chosen = device.op("ExpandDims", inside, -1) if is_vector else inside
        safe = device.op("SelectV2", chosen, local, device.ints(0, local.dtype))
        rows = device.changed({1: safe}, Tindices=safe.dtype)[0]
        others = device.constant(device.results[0].nothing, dtype)
        if node.attrs.get("bad_indices_policy") == "IGNORE" and not any(map(device.block, indexed)):
            is_valid = in_range(
                device, device.cast(device.inputs[1], local.dtype), [table.dims[d] for d in indexed]
            )
            rows = where(device, device.op("All", is_valid, -1), rows, device.constant(0, dtype))
            inside = device.op(
                "LogicalOr", inside, device.op("LogicalNot", device.op("All", is_valid, -1))
            )
        return where(device, inside, rows, others)

    def as_taken(device: Local, indices: Ref) -> Ref:
        """XLA clamps them, if the original is compiled."""
        if not node.compiled or node.attrs.get("bad_indices_policy") == "IGNORE":
            return indices
        sizes = [table.dims[dim] for dim in indexed]
        return clamped(device, indices, device.ints(sizes if is_vector else sizes[0], DType.int64))

    def where(device: Local, condition: Ref, rows: Ref, others: Ref) -> Ref:
        """Neighbouring dimensions are merged first, since SelectV2 broadcasts only a few."""
        groups = itertools.groupby(
            zip(result, device.shape(), strict=True), lambda pair: pair[0] in index_labels
        )
        merged = [(is_index, dims.product(size for _, size in group)) for is_index, group in groups]
        condition = device.op(
            "Reshape", condition, [size if is_index else 1 for is_index, size in merged]
        )
        rows = device.op(
            "SelectV2", condition, device.op("Reshape", rows, [size for _, size in merged]), others
        )
        return device.op("Reshape", rows, device.shape())

    def guarded(device: Local) -> Sequence[Ref] | Ref:
        """A variable's block may be empty, and then no index is valid."""
        is_empty = any(map(device.block, indexed)) and any(
            device.range(label).count == 0 for label in indexed
        )
        return (
            device.fill(device.shape(), device.results[0].nothing, dtype)
            if is_empty
            else emit(device)
        )

    declared = Rule(
        operands, [result], reduce=picking(indexed, dtype), emit=guarded, ranged=indexed, fails=True
    )
    declared.fails_on_empty = is_vector or any(
        not isinstance(node.inputs[0].dims[dim], int) for dim in indexed
    )
    declared.indexes = (1, node.inputs[0].dims[indexed[0]]) if len(indexed) == 1 else None
    if not is_vector and indexed == [0] and (row := _fixed_row(node)) is not None:
        return _one_row(declared, row)
    return _routing(node, declared, len(indexed)) if indexed[:1] in ([0], range(1)) else declared


def _fixed_row(node: Node) -> int | None:
    table, index = node.inputs[:2]
    if not is_weight(table) or index.rank or not index.is_known:
        return None
    row, size = elements(index)[0], table.dims[0]
    return row if isinstance(row, int) and isinstance(size, int) and 0 <= row < size else None


def _one_row(declared: Rule, row: int) -> Rule:
    """It may be an expert, so it is fetched from its owner, and not summed. Every block offers a row for that."""

    def offered(device: Local) -> Ref:
        block = device.range(0)
        assert isinstance(block.start, int) and isinstance(block.count, int)
        if not 0 <= row - block.start < block.count:
            return device.op(
                "BroadcastTo", device.fill([], 0, device.results[0].dtype), device.shape()
            )
        return device.op("Reshape", device.changed({1: row - block.start})[0], device.shape())

    def expand(op: Expansion) -> Sequence[Sharded]:
        blocks, result = op.blocks(0), op.result()
        sharding = Sharding(
            (splits_of(DimLayout(op.axes(0)), len(blocks), op.mesh), *result.sharding.dims)
        )
        rows = op.tensor(result.dtype, (len(blocks), *result.dims), sharding)
        op.local(offered, op.given, [rows], is_main=True)
        owner = next(at for at, block in enumerate(blocks) if dims.at_most(row + 1, block.stop))
        return op.local(reshaped, [fetch_row(op, rows, 0, owner)], [result], can_fail=False)

    return replace(declared, reduce={}, special=[0], expand=expand, emit_hooks=[offered, reshaped])


def _routing(node: Node, declared: Rule, depth: int) -> Rule:
    (table, indices), is_vector = node.inputs[:2], node.op.endswith("Nd")
    span, stays = table_span(node)
    stays &= indices.locality is not None and (indices.locality.columns is not None) == (depth > 1)
    router = Router(
        0,
        span if stays else Span(table.dims[0]),
        checks=1 if is_vector else dims.product(table.dims[1:]),
    )
    is_plain = indices.dtype in INDICES and indices.rank > is_vector and not node.compiled
    if (
        not is_plain
        or node.attrs.get("bad_indices_policy") == "IGNORE"
        or not (stays or (declared.reduce and depth == 1))
    ):
        return declared
    if table.dtype == DType.resource and not declared.reduce:
        return declared

    def own_rows(device: Local) -> list[Ref]:
        return device.changed(
            {1: moved(device, device.inputs[1], -router.own(device).start, depth)}
        )

    def expand(op: Expansion) -> Sequence[Sharded] | Sharded:
        shared = router.shared(op, op.given[1])
        if not declared.reduce and {*shared} != {*op.axes(0)}:  # No sum would put strings together.
            rest = {label: splits for label, splits in op.assignment.items() if label != 0}
            return replace(
                op, assignment=rest, given={**op.given, 0: op.relaid(op.given[0], ())}
            ).default()
        if not shared and router.span.inner == 1 and not dims.count_of(span.size):
            return op.default()
        delivery, result = router.deliver(op, op.given[1], is_vector=is_vector), op.result()
        rows = delivery.answers(op, result)
        op.local(
            own_rows,
            {**op.given, 1: delivery.tensors[0]},
            [rows],
            fails_on_empty=is_vector,
            is_main=True,
        )
        return delivery.back(rows, result)

    declared.unsplit = list(range(1, depth))
    declared.operands = [
        [declared.spanning(0, router.span), *labels(table)[1:]],
        *declared.operands[1:],
    ]
    return replace(
        declared,
        routed=[0],
        indexes_locally=stays,
        expand=expand,
        emit_hooks=[router.owners, own_rows],
    )


@rule("Gather GatherV2 ResourceGather")
def gather(node: Node) -> Rule:
    table, indices = node.inputs[:2]
    batch = node.attrs.get("batch_dims", 0)
    batch += indices.rank if batch < 0 else 0
    axis = axis_of(node.inputs[2], table.rank) if node.op == "GatherV2" else batch
    axis = axis or batch  # TensorFlow reads an axis of 0 as the first one after the batch.
    picks, entries = named("index", indices.rank - batch), labels(table)
    return _lookup(
        node,
        [entries, entries[:batch] + picks],
        [*entries[:axis], *picks, *entries[axis + 1 :]],
        [axis],
    )


@rule("GatherNd ResourceGatherNd")
def gather_nd(node: Node) -> Rule:
    table, indices = node.inputs
    if not isinstance(depth := indices.dims[-1], int):
        raise CannotShard("the length of its index vectors is dynamic")
    picks = named("index", indices.rank - 1)
    return _lookup(
        node, [labels(table), [*picks, UNSPLIT]], picks + labels(table)[depth:], range(depth)
    )
