"""Scatters and segment reductions. In a split target each device applies the updates that fall into its block."""

from collections.abc import Sequence

from dtx.emit import Operand, Ref
from dtx.ir import FLOATS, DType, Node, Value, dims
from dtx.rules.declaration import WHOLE, Dims, Entry, Resized, Rule, RunsWhole, Whole, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.operands import elements, labels, named, plain, rebuilt
from dtx.rules.ops.gathering import own_indices
from dtx.sharding import Reducer, Tiling
from dtx.spmd import Label, Sharded

_SEGMENT_REDUCERS = {"Sum": Reducer.ADD, "Prod": Reducer.MUL, "Min": Reducer.MIN, "Max": Reducer.MAX}


def own_updates(device: Local, at: int, updates_at: int, depth: int | None) -> dict[int, Operand]:
    """The indices and updates that fall into this device's block, in their order. `depth` is an index's length."""
    indexed = range(depth or 1)
    if not any(device.axes(label) for label in indexed):
        return {}
    shape = device.operand_shape(at)[: -1 if depth else None]
    count, indices = dims.product(shape), device.inputs[at]
    local, inside = own_indices(
        device, device.op("Reshape", indices, [count, *filter(None, [depth])]), indexed, bool(depth)
    )
    kept = device.op("Reshape", device.op("Where", inside), [-1])
    changes: dict[int, Operand] = {at: device.cast(device.op("GatherV2", local, kept, 0), indices.dtype)}
    if device.operands[updates_at].rank or depth:
        rows = device.op("Reshape", device.inputs[updates_at], [count, *device.operand_shape(updates_at)[len(shape) :]])
        changes[updates_at] = device.op("GatherV2", rows, kept, 0)
    return changes


def _depth(indices: Value) -> int:
    if not indices.rank or not isinstance(depth := indices.dims[-1], int) or not depth:
        raise RunsWhole("the length of its index vectors is dynamic or 0")
    return depth


@rule("ScatterNd")
def scatter_nd(node: Node) -> Rule:
    indices, sizes = node.inputs[0], elements(node.inputs[2])
    depth, picks = _depth(indices), named("index", indices.rank - 1)

    def emit(device: Local) -> list[Ref]:
        return device.changed({**own_updates(device, 0, 1, depth), 2: device.shape()})

    operands = [[*picks, WHOLE], picks + labels(len(sizes))[depth:], rebuilt(node.inputs[2])]
    declared = Rule(operands, [labels(len(sizes))], dict(enumerate(sizes)), emit=emit, ranged=range(depth))
    if node.outputs[0].dtype not in (DType.bool, DType.string):
        declared.reduce = dict.fromkeys(plain(picks), Reducer.ADD)
    declared.fragile = True
    return declared


@rule("TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax TensorScatterUpdate")
@rule("ResourceScatterNdAdd ResourceScatterNdSub ResourceScatterNdMin ResourceScatterNdMax ResourceScatterNdUpdate")
def scatter_into(node: Node) -> Rule:
    target, indices = node.inputs[:2]
    depth = _depth(indices)

    def emit(device: Local) -> list[Ref]:
        return [] if 0 in device.operand_shape() else device.changed(own_updates(device, 1, 2, depth))

    operands = [labels(target), None, [*[WHOLE] * (indices.rank - 1), *labels(target)[depth:]]]
    return Rule(operands, [labels(target)] * len(node.outputs), emit=emit, ranged=range(depth), fragile=True)


@rule("ResourceScatterAdd ResourceScatterSub ResourceScatterMul ResourceScatterDiv")
@rule("ResourceScatterMin ResourceScatterMax ResourceScatterUpdate")
def scatter_rows(node: Node) -> Rule:
    return row_update(node, indices_at=1, updates_at=2)


def row_update(node: Node, indices_at: int, updates_at: int) -> Rule:
    """An op that changes some rows of its variables."""
    variable, indices = node.inputs[0], node.inputs[indices_at]
    operands: list[Dims | None] = [labels(variable) if v.dtype == DType.resource else None for v in node.inputs]
    if node.inputs[updates_at].rank:
        operands[updates_at] = [*[WHOLE] * indices.rank, *labels(variable)[1:]]

    def emit(device: Local) -> list[Ref]:
        return [] if 0 in device.operand_shape() else device.changed(own_updates(device, indices_at, updates_at, None))

    return Rule(operands, [], emit=emit, ranged=[0], indexes=(indices_at, variable.dims[0]))


@rule("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMin UnsortedSegmentMax")
def unsorted_segment(node: Node) -> Rule:
    data, ids = node.inputs[:2]
    count, entries = elements(node.inputs[2])[0], labels(data)

    def emit(device: Local) -> list[Ref]:
        changes: dict[int, Operand] = {2: device.range("segment").count}
        if device.axes("segment"):
            local, inside = own_indices(device, device.inputs[1], ["segment"], is_vector=False, allow_negative=True)
            own = device.op("SelectV2", inside, local, device.ints(-1, local.dtype))  # Negative ids are dropped.
            changes[1] = device.cast(own, ids.dtype)
        return device.changed(changes)

    merged: dict[Label, Reducer] = dict.fromkeys(range(ids.rank), _SEGMENT_REDUCERS[node.op.partition("Segment")[2]])
    result: list[Entry] = [Resized("segment", count), *entries[ids.rank :]]
    operands = [entries, entries[: ids.rank], rebuilt(node.inputs[2])]
    return Rule(operands, [result], reduce=merged, emit=emit, indexes=(1, count))


@rule("DenseBincount")
def bincount(node: Node) -> Rule:
    """A matrix is counted by rows. No weights are given as an empty tensor."""
    values, weights = node.inputs[0], node.inputs[2]
    entries, count = labels(values), elements(node.inputs[1])[0]
    merged: dict[Label, Reducer] = {values.rank - 1: Reducer.MAX if node.attrs["binary_output"] else Reducer.ADD}
    operands = [entries, None, None if 0 in weights.dims else entries]
    return Rule(operands, [[*entries[:-1], Whole(count)]], reduce=merged, indexes=(0, count))


@rule("SegmentSum SegmentProd SegmentMin SegmentMax SegmentMean")
def sorted_segment(node: Node) -> Rule:
    """Along split rows these run as their unsorted twins, with the number of segments agreed on first."""
    data, kind = node.inputs[0], node.op.removeprefix("Segment")

    def unsorted(device: Local) -> Ref:
        one, reducer = device.ints(1, device.inputs[2].dtype), device.results[0].tiling.reducer
        count = device.op("AddV2", device.op("Maximum", device.inputs[2], device.op("Neg", one)), one)
        name = next(name for name, each in _SEGMENT_REDUCERS.items() if each == reducer)
        return device.op(f"UnsortedSegment{name}", device.inputs[0], device.inputs[1], count)

    def segments(op: Expansion, kind: str, values: Sharded, last: Sharded, shape: tuple[dims.Dim, ...]) -> Sharded:
        tiling = Tiling(((), *values.tiling.dims[1:]), op.mesh.ordered(op.axes(0)), _SEGMENT_REDUCERS[kind])
        return op.settled(op.local(unsorted, [values, op.given[1], last], [op.tensor(values.dtype, shape, tiling)])[0])

    def finish(device: Local) -> Ref:
        totals = device.inputs[0]
        sizes = device.op("Reshape", device.cast(device.inputs[1], totals.dtype), [-1] + [1] * (data.rank - 1))
        if kind == "Mean":
            return device.op("RealDiv", totals, device.op("Maximum", sizes, device.constant(1, sizes.dtype)))
        zero = device.constant(0, totals.dtype)  # An empty segment is 0, not the reducer's identity.
        return device.op("SelectV2", device.op("Equal", sizes, zero), zero, totals)

    def expand(op: Expansion) -> Sequence[Sharded]:
        ids, shape = op.given[1], node.outputs[0].dims
        last = op.settled(op.apply("Max", ids, 0))
        totals = segments(op, "Sum" if kind == "Mean" else kind, op.given[0], last, shape)
        if kind in ("Sum", "Prod"):
            return [totals]
        ones = op.cast(op.apply("Equal", ids, ids), DType.int32)
        return op.local(finish, [totals, segments(op, "Sum", ones, last, shape[:1])])

    whole = [0] if kind == "Mean" and data.dtype not in FLOATS else []
    result = [WHOLE, *labels(data)[1:]]
    return Rule([labels(data), [0]], [result], whole=whole, special=[0], expand=expand, parts=[unsorted, finish])
