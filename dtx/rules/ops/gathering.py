"""Lookups. In a split table each device looks up the rows that it has, and a pending sum puts them together."""

from collections.abc import Sequence

from dtx.emit import Ref
from dtx.ir import FLOATS, INTEGERS, Dim, DType, Node
from dtx.rules.declaration import WHOLE, Entry, Rule, RunsWhole, rule
from dtx.rules.expansion import Local
from dtx.rules.operands import axis_of, labels, named
from dtx.rules.traits import Trait, mark
from dtx.sharding import Reducer
from dtx.spmd import Label

mark("*Gather*", Trait.PICKS)
mark("ResourceGather*", Trait.ONLY_READS | Trait.INDEXES_VARIABLE)


def checked_indices(device: Local, indices: Ref, sizes: Dim | Sequence[Dim], allow_negative: bool = False) -> Ref:
    """Fail the call on an index out of range, as the unsharded op does. A block alone could not tell."""
    holds = device.op("Less", indices, device.ints(sizes, indices.dtype))
    if not allow_negative:
        holds = device.op("LogicalAnd", holds, device.op("GreaterEqual", indices, device.ints(0, indices.dtype)))
    return device.checked(indices, holds, f"{device.origin.name}: an index is not in [0, {sizes})")


def own_indices(
    device: Local, indices: Ref, indexed: Sequence[Label], is_vector: bool, allow_negative: bool = False
) -> tuple[Ref, Ref]:
    """The indices counted from this device's block, and which of them lie in it.

    With `is_vector`, the last dimension of `indices` has one coordinate for each of the labels.
    """

    def numbers(values: Sequence[Dim]) -> Dim | Sequence[Dim]:
        return values if is_vector else values[0]

    indices = indices if indices.dtype == DType.int64 else device.cast(indices, DType.int32)
    if not any(device.block(label) for label in indexed):
        sizes = numbers([device.kernel.sizes[label] for label in indexed])
        indices = checked_indices(device, indices, sizes, allow_negative)
    blocks = [device.range(label) for label in indexed]
    local = device.op("Sub", indices, device.ints(numbers([block.start for block in blocks]), indices.dtype))
    below = device.op("Less", local, device.ints(numbers([block.count for block in blocks]), indices.dtype))
    inside = device.op("LogicalAnd", device.op("GreaterEqual", local, device.ints(0, indices.dtype)), below)
    return local, device.op("All", inside, -1) if is_vector else inside


def _lookup(node: Node, operands: Sequence[Sequence[Entry]], result: Sequence[Entry], indexed: Sequence[int]) -> Rule:
    is_vector, dtype = node.op.endswith("Nd"), node.outputs[0].dtype
    index_labels = operands[1][:-1] if is_vector else operands[1]

    def emit(device: Local) -> Sequence[Ref] | Ref:
        if not any(device.axes(label) for label in indexed):
            return device.unchanged()
        local, inside = own_indices(device, device.inputs[1], indexed, is_vector)
        chosen = device.op("ExpandDims", inside, -1) if is_vector else inside
        safe = device.op("SelectV2", chosen, local, device.ints(0, local.dtype))
        rows = device.changed({1: safe}, Tindices=safe.dtype)[0]
        shape = [size if entry in index_labels else 1 for entry, size in zip(result, device.shape(), strict=True)]
        return device.op("SelectV2", device.op("Reshape", inside, shape), rows, device.constant(0, dtype))

    def guarded(device: Local) -> Sequence[Ref] | Ref:
        """A variable's block may be empty, and then no index is valid."""
        is_empty = any(device.range(label).count == 0 for label in indexed)
        return device.fill(device.shape(), 0, dtype) if is_empty else emit(device)

    can_sum = dtype in FLOATS | INTEGERS or "complex" in dtype.name
    reducer = Reducer.ADD if can_sum else Reducer.ANY if dtype == DType.bool else None
    declared = Rule(operands, [result], emit=guarded, ranged=indexed)
    declared.reduce = dict.fromkeys(indexed, reducer) if reducer else {}
    declared.fragile = any(not isinstance(node.inputs[0].dims[dim], int) for dim in indexed)
    declared.indexes = (1, node.inputs[0].dims[indexed[0]]) if len(indexed) == 1 else None
    return declared


@rule("Gather GatherV2 ResourceGather", Trait.LOOKS_UP)
def gather(node: Node) -> Rule:
    table, indices = node.inputs[:2]
    batch = node.attrs.get("batch_dims", 0)
    batch += indices.rank if batch < 0 else 0
    axis = axis_of(node.inputs[2], table.rank) if node.op == "GatherV2" else batch
    axis = axis or batch  # TensorFlow reads an axis of 0 as the first one after the batch.
    picks, entries = named("index", indices.rank - batch), labels(table)
    return _lookup(node, [entries, entries[:batch] + picks], [*entries[:axis], *picks, *entries[axis + 1 :]], [axis])


@rule("GatherNd ResourceGatherNd")
def gather_nd(node: Node) -> Rule:
    table, indices = node.inputs
    if not isinstance(depth := indices.dims[-1], int):
        raise RunsWhole("the length of its index vectors is dynamic")
    picks = named("index", indices.rank - 1)
    return _lookup(node, [labels(table), [*picks, WHOLE]], picks + labels(table)[depth:], range(depth))


@rule("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN")
def sparse_segment(node: Node) -> Rule:
    entries = [WHOLE, *labels(node.inputs[0])[1:]]
    return Rule([entries], [entries], indexes=(1, node.inputs[0].dims[0]))
