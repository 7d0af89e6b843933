"""Reductions over segments. Each device reduces its own entries: into its own segments, or into a partial result."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dtx.emit import Operand, Ref
from dtx.ir import FLOATS, INDICES, Dim, DType, Node, Span, dims
from dtx.ir.dims import Symbol
from dtx.ir.dtypes import negative_zero
from dtx.rules.declaration import UNSPLIT, CannotShard, Entry, Resized, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import elements, labels, rebuilt
from dtx.rules.helpers.routing import Router, table_span
from dtx.rules.helpers.rowwise import RowWise, rows_of, weights_of
from dtx.rules.ops.gathering import own_indices
from dtx.sharding import Reducer, Run, Sharding
from dtx.spmd import Label, Sharded

_REDUCERS = {"Sum": Reducer.ADD, "Prod": Reducer.MUL, "Min": Reducer.MIN, "Max": Reducer.MAX}


def _in_order(device: Local) -> Ref:
    """Given its ids, and those again after the last of the block before."""
    ids, count = device.inputs[1], device.operand_shape(1)[0]
    earlier = device.select(
        device.concat([device.ints([0], ids.dtype), ids], 0), 1, {0: Run(0, count)}
    )
    message = f"{device.origin.name} ({device.origin.op}): segment ids are not increasing from 0 on"
    return device.checked(device.inputs[0], device.op("GreaterEqual", ids, earlier), message)


def _reshaped(device: Local, ref: Ref, inner: Sequence[Dim]) -> Ref:
    sizes = (device.ints(size, DType.int64) for size in inner)
    return device.op("Reshape", ref, device.op("Pack", device.length(ref), *sizes))


def _identity(reducer: Reducer | None, dtype: DType) -> complex:
    if reducer in (Reducer.MIN, Reducer.MAX):
        ends = (
            (-math.inf, math.inf)
            if dtype in FLOATS
            else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
        )
        return ends[reducer == Reducer.MIN]
    return 1 if reducer == Reducer.MUL else negative_zero(dtype)


def _partial(device: Local) -> Ref:
    """Given data, their ids, those after the last of the block before, and the last of all.

    A block answers for its own segments and for the empty ones before them. The others get the identity.
    """
    (data, ids, overlapping, last), reducer = (
        device.inputs.values(),
        device.results[0].sharding.reducer,
    )
    name = next(name for name, each in _REDUCERS.items() if each == reducer)
    zero, one, inner = (
        device.ints(0, DType.int64),
        device.ints(1, DType.int64),
        device.operand_shape()[1:],
    )
    own = device.op(
        f"Segment{name}", _reshaped(device, data, [dims.product(inner)]), ids
    )  # Pad takes few dimensions.
    count, start = device.length(own), zero
    if device.block(0):
        ends = (device.cast(device.op("Min", each, 0), DType.int64) for each in (ids, overlapping))
        first, previous = (device.op("Minimum", each, count) for each in ends)
        start = device.op("Minimum", first, device.op("AddV2", previous, one))
        # The blocks of a count may be empty before this one.
        start = device.op(
            "Mul", start, device.ints(dims.minimum(device.range(0).start, 1), DType.int64)
        )
    own = device.op(
        "Slice", own, device.op("Pack", start, zero), device.ints([-1, -1], DType.int64)
    )
    total = device.op("Maximum", device.op("AddV2", device.cast(last, DType.int64), one), zero)
    amounts = device.op(
        "Pack",
        device.op("Pack", start, device.op("Sub", total, count)),
        device.op("Pack", zero, zero),
    )
    return _reshaped(
        device,
        device.op("PadV2", own, amounts, device.constant(_identity(reducer, own.dtype), own.dtype)),
        inner,
    )


def _whole(device: Local) -> Ref:
    return device.inputs[0]


def _mean(device: Local) -> Ref:
    """Given the sums, and each segment's size."""
    sums, sizes = device.inputs.values()
    divisors = _reshaped(
        device,
        device.cast(device.op("Maximum", sizes, 1), sums.dtype),
        [1] * (device.results[0].rank - 1),
    )
    return device.cast(device.op("RealDiv", sums, divisors), device.results[0].dtype)


@rule("SegmentSum SegmentProd SegmentMin SegmentMax SegmentMean")
def sorted_segment(node: Node) -> Rule:
    data, kind = node.inputs[0], node.op.removeprefix("Segment")

    def expand(op: Expansion) -> Sequence[Sharded]:
        ids = op.given[1]
        runs = [
            Run(b.start - 1, (b.count + 1) * dims.minimum(b.count, 1)).within(Run(0, ids.dims[0]))
            for b in op.blocks(0)
        ]
        overlapping = op.fetch(ids, {0: (0, [[run] for run in runs])})
        (ids,) = op.local(
            _in_order, [ids, overlapping], [op.tensor(ids.dtype, ids.dims, ids.sharding)]
        )
        last = op.settled(op.apply("Max", ids, 0))

        def reduced(name: str, values: Sharded) -> Sharded:
            sharding = Sharding(
                ((), *values.sharding.dims[1:]), op.mesh.ordered(op.axes(0)), _REDUCERS[name]
            )
            part = op.tensor(values.dtype, (), sharding)
            part.shape = (
                Symbol(part, 0, "size").dim,
                *values.dims[1:],
            )  # The result does not exist yet to be measured.
            return op.settled(op.local(_partial, [values, ids, overlapping, last], [part])[0])

        if kind != "Mean":
            return op.local(_whole, [reduced(kind, op.given[0])])
        ones = op.cast(op.apply("Equal", ids, ids), DType.int32)
        return op.local(_mean, [reduced("Sum", op.widened(op.given[0])), reduced("Sum", ones)])

    def all_rows(device: Local, changes: dict[int, Operand]) -> list[Ref]:
        """The kernel ends at the last segment that it meets."""
        (own,), (count, *inner) = device.changed(changes), device.shape()
        if not node.outputs[0].count:
            return [own]
        missing = device.op("Sub", device.ints(count, DType.int64), device.length(own))
        shape = device.op("Pack", missing, *(device.ints(size, DType.int64) for size in inner))
        return [
            device.concat(
                [own, device.op("Fill", shape, device.constant(kind == "Prod", own.dtype))], 0
            )
        ]

    with contextlib.suppress(
        CannotShard
    ):  # Unless each device is known to have its own segments, they are partial.
        rows = RowWise(node, rows_of(node, 1))
        rows.takes_entries(1, 0, rest=labels(data)[1:])
        rows.gives_segments(1, *labels(data)[1:])
        return rows.rule(all_rows)
    whole = [0] if kind == "Mean" and data.dtype not in FLOATS else []
    result, parts = [UNSPLIT, *labels(data)[1:]], [_in_order, _partial, _whole, _mean]
    return Rule(
        [labels(data), [0]],
        [result],
        unsplit=whole,
        special=[0],
        expand=expand,
        emit_hooks=parts,
        fails=True,
    )


@rule("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMin UnsortedSegmentMax")
def unsorted_segment(node: Node) -> Rule:
    data, ids = node.inputs[:2]
    count, entries = elements(node.inputs[2])[0], labels(data)
    span, stays = table_span(node, 1, count)
    if stays and ids.rank == 1 and not node.compiled:
        rows = RowWise(node, span, drops_negative=True)
        rows.takes_entries(1, 0, rest=entries[1:])
        rows.takes_shape(2)
        rows.gives_rows(0, *entries[1:])
        return replace(rows.rule(), indexes=(1, count))
    router = Router(
        "segment", Span(count), drops_negative=True, checks=dims.product(data.dims[ids.rank :])
    )

    def emit(device: Local) -> list[Ref]:
        changes: dict[int, Operand] = {2: device.range("segment").count}
        if device.axes("segment"):
            picked = dims.product(data.dims)
            local, inside = own_indices(
                device, device.inputs[1], ["segment"], False, allow_negative=True, picked=picked
            )
            own = device.op(
                "SelectV2", inside, local, device.ints(-1, local.dtype)
            )  # Negative ids are dropped.
            changes[1] = device.cast(own, ids.dtype)
        return device.changed(changes)

    def delivered(device: Local) -> list[Ref]:
        own = router.own(device)
        return device.changed({1: device.shifted(device.inputs[1], -own.start), 2: own.count})

    def expand(op: Expansion) -> Sequence[Sharded]:
        if not router.shared(op, op.given[1]):
            return op.default()
        keys, values = router.deliver(op, op.given[1], op.given[0]).tensors
        return op.local(delivered, {0: values, 1: keys})

    merged: dict[Label, Reducer] = dict.fromkeys(
        range(ids.rank), _REDUCERS[node.op.partition("Segment")[2]]
    )
    result: list[Entry] = [Resized("segment", count), *entries[ids.rank :]]
    operands = [entries, entries[: ids.rank], rebuilt(node.inputs[2])]
    declared = Rule(operands, [result], reduce=merged, emit=emit, indexes=(1, count), fails=True)
    if node.compiled or not ids.rank or ids.dtype not in INDICES:
        return declared
    # The places that a split Unique gives point into all of its blocks, so the sums are to be split as those are.
    declared.indexes_locally = dims.count_of(count) is not None
    return replace(
        declared, routed=["segment"], expand=expand, emit_hooks=[router.owners, delivered]
    )


@rule("DenseBincount")
def bincount(node: Node) -> Rule:
    """A matrix is counted by rows. No weights are given as an empty tensor."""
    values, weights = node.inputs[0], node.inputs[2]
    entries, count = labels(values), elements(node.inputs[1])[0]
    if values.rank == 1 and not node.compiled:
        with contextlib.suppress(CannotShard):  # Else the blocks' counts are added up.
            rows = RowWise(node, rows_of(node, 0, count))
            rows.takes_entries(0, *weights_of(node, 2, 0))
            rows.takes_shape(1)
            rows.gives_rows(0)
            return rows.rule()
    merged: dict[Label, Reducer] = {
        values.rank - 1: Reducer.MAX if node.attrs["binary_output"] else Reducer.ADD
    }
    operands = [entries, None, None if 0 in weights.dims else entries]
    return Rule(
        operands,
        [[*entries[:-1], Unsplit(count)]],
        reduce=merged,
        indexes=(0, count),
        guesses=True,
        fails=True,
    )
