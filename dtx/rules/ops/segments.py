"""Reductions over sorted segments. Along split rows, each device reduces its own into a partial result."""

import math
from collections.abc import Sequence

import numpy as np

from dtx.emit import Ref
from dtx.ir import FLOATS, DType, Node, Shape, dims
from dtx.rules.declaration import WHOLE, Rule, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.operands import labels
from dtx.rules.ops.scattering import SEGMENT_REDUCERS
from dtx.sharding import Reducer, Run, Tiling
from dtx.spmd import Sharded


def _in_order(device: Local) -> Ref:
    """Given its ids, and those again after the last of the block before."""
    ids, count = device.inputs[1], device.operand_shape(1)[0]
    zero = device.ints([0], ids.dtype)
    earlier = device.select(device.concat([zero, ids], 0), 1, {0: Run(0, count)})
    holds = device.op("GreaterEqual", ids, earlier)
    return device.checked(device.inputs[0], holds, f"{device.origin.name}: segment ids are not increasing from 0 on")


def _as_rows(device: Local, ref: Ref, count: Ref) -> Ref:
    """As a matrix, since Pad and SelectV2 take only a few dimensions."""
    width = device.ints(dims.product(device.operand_shape()[1:]), DType.int64)
    return device.op("Reshape", ref, device.op("Pack", count, width))


def _unflattened(device: Local, rows: Ref, count: Ref) -> Ref:
    inner = (device.ints(size, DType.int64) for size in device.operand_shape()[1:])
    return device.op("Reshape", rows, device.op("Pack", count, *inner))


def _length(device: Local, ref: Ref) -> Ref:
    return device.op("GatherV2", device.op("Shape", ref, out_type=DType.int64), 0, 0)


def _partial(device: Local) -> Ref:
    """Given data, their ids and the last id of all. A segment of which the block has nothing gets the identity."""
    (data, ids, last), reducer = device.inputs.values(), device.results[0].tiling.reducer
    zero, one = (device.ints(number, DType.int64) for number in (0, 1))
    count = device.op("Maximum", device.op("AddV2", device.cast(last, DType.int64), one), zero)
    name = next(name for name, each in SEGMENT_REDUCERS.items() if each == reducer)
    if reducer in (Reducer.ADD, Reducer.MUL):
        return device.op(f"UnsortedSegment{name}", data, ids, count)
    # The unsorted twin starts from the lowest finite number, and so would lose -inf.
    own = device.op(f"Segment{name}", _as_rows(device, data, _length(device, data)), ids)
    missing = device.op("Pack", zero, device.op("Sub", count, _length(device, own)))
    padded = device.op("Pad", own, device.op("Pack", missing, device.ints([0, 0], DType.int64)))
    sizes = device.op("UnsortedSegmentSum", device.fill([device.operand_shape()[0], 1], 1, DType.int32), ids, count)
    ends = (
        (-math.inf, math.inf)
        if data.dtype in FLOATS
        else (np.iinfo(data.dtype.numpy).min, np.iinfo(data.dtype.numpy).max)
    )
    identity = device.constant(ends[reducer == Reducer.MIN], data.dtype)
    return _unflattened(device, device.op("SelectV2", device.op("Greater", sizes, 0), padded, identity), count)


def _finished(device: Local) -> Ref:
    """Given the totals, and each segment's size. An empty segment is 0."""
    count = _length(device, device.inputs[0])
    totals, sizes = _as_rows(device, device.inputs[0], count), device.op("ExpandDims", device.inputs[1], 1)
    if device.origin.op == "SegmentMean":
        rows = device.op("RealDiv", totals, device.cast(device.op("Maximum", sizes, 1), totals.dtype))
    else:
        rows = device.op("SelectV2", device.op("Greater", sizes, 0), totals, device.constant(0, totals.dtype))
    return device.cast(_unflattened(device, rows, count), device.results[0].dtype)


@rule("SegmentSum SegmentProd SegmentMin SegmentMax SegmentMean")
def sorted_segment(node: Node) -> Rule:
    data, kind = node.inputs[0], node.op.removeprefix("Segment")

    def expand(op: Expansion) -> Sequence[Sharded]:
        ids, shape = op.given[1], node.outputs[0].dims
        runs = [
            Run(b.start - 1, (b.count + 1) * dims.minimum(b.count, 1)).within(Run(0, ids.dims[0])) for b in op.blocks(0)
        ]
        overlapping = op.fetch(ids, {0: (0, [[run] for run in runs])})
        (ids,) = op.local(_in_order, [ids, overlapping], [op.tensor(ids.dtype, ids.dims, ids.tiling)])
        last = op.settled(op.apply("Max", ids, 0))

        def reduced(name: str, values: Sharded, shape: Shape) -> Sharded:
            tiling = Tiling(((), *values.tiling.dims[1:]), op.mesh.ordered(op.axes(0)), SEGMENT_REDUCERS[name])
            return op.settled(op.local(_partial, [values, ids, last], [op.tensor(values.dtype, shape, tiling)])[0])

        if kind in ("Sum", "Prod"):
            return [reduced(kind, op.given[0], shape)]
        totals = reduced("Sum", op.widened(op.given[0]), shape) if kind == "Mean" else reduced(kind, op.given[0], shape)
        return op.local(
            _finished, [totals, reduced("Sum", op.cast(op.apply("Equal", ids, ids), DType.int32), shape[:1])]
        )

    whole = [0] if kind == "Mean" and data.dtype not in FLOATS else []
    result, parts = [WHOLE, *labels(data)[1:]], [_in_order, _partial, _finished]
    return Rule([labels(data), [0]], [result], whole=whole, special=[0], expand=expand, parts=parts, fails=True)
