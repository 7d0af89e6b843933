"""Recognise the cumulative ops and the splits that JAX has lowered to more general ops.

JAX writes `cumsum` as a window as wide as the dimension, whose halo would be the whole tensor. It
writes `split` as separate slices, which hide that a fused QKV product has equal groups. The rules
of `Cumsum` and `Split` move far less. This needs sizes, so the importer cannot do it.

    y = XlaReduceWindow(x, add, width n, padding n-1)   ->    y = Cumsum(x, axis)
    a, b = Slice(x, 0, 4), Slice(x, 4, 4)               ->    a, b = Split(axis, x)
"""

from collections import defaultdict
from typing import NamedTuple

from dtx.ir import HALVES, DType, Function, Graph, Node, Value
from dtx.ir.editing import Builder, mutate, replace_nodes, set_results
from dtx.passes.context import PassContext
from dtx.rules.helpers.operands import elements
from dtx.tf.ops.xla import COMBINER

_SCAN_OPS = {"add": "Cumsum", "multiply": "Cumprod"}  # by the window's reducer


class _Scan(NamedTuple):
    dim: int
    reverse: bool


class _EqualSplit(NamedTuple):
    """A split of one dimension of a tensor into `ways` equal chunks."""

    operand: Value
    dim: int
    ways: int


def restore_scans_and_splits(function: Function, context: PassContext) -> None:
    splits: dict[Node, list[Node]] = {}
    for region in function.graph.graphs():
        splits |= _splits(region)

    def rewrite(node: Node) -> list[Node] | None:
        scan = _match_scan(node)
        return _as_scan(node, scan) if scan else splits.get(node)

    if replace_nodes(function.graph, rewrite):
        context.invalidate_shapes(function)


def _match_scan(node: Node) -> _Scan | None:
    """A window that covers, along one dimension, all that precedes or follows each element."""
    if node.op != "XlaReduceWindow" or node.attrs.get(COMBINER) not in _SCAN_OPS:
        return None
    operand, _, *geometry = node.inputs
    if operand.shape is None or not all(value.is_known for value in geometry):
        return None
    widths, *strides_and_dilations, paddings = map(elements, geometry)
    if any(step != 1 for steps in strides_and_dilations for step in steps):
        return None

    padding_of = [paddings[2 * dim : 2 * dim + 2] for dim in range(len(widths))]
    windowed = [dim for dim, width in enumerate(widths) if width != 1 or padding_of[dim] != [0, 0]]
    if len(windowed) != 1:
        return None
    (dim,) = windowed
    size = operand.dims[dim]
    if widths[dim] != size or padding_of[dim] not in ([size - 1, 0], [0, size - 1]):
        return None
    return _Scan(dim, reverse=padding_of[dim][0] == 0)


def _as_scan(node: Node, scan: _Scan) -> list[Node]:
    builder = Builder(node)
    operand = node.inputs[0]
    op = _SCAN_OPS[node.attrs[COMBINER]]
    axis = builder.constant("axis", scan.dim)
    attrs = {"Tidx": DType.int32, "exclusive": False, "reverse": scan.reverse}
    if operand.dtype in HALVES:
        # TensorFlow's kernel would add 16-bit floats one by one, until the sum stops growing.
        wide = DType.float32
        cast_attrs = {"SrcT": operand.dtype, "DstT": wide}
        widened = builder.value("widened", "Cast", [operand], cast_attrs, wide)
        result = builder.value(op, op, [widened, axis], {"T": wide, **attrs}, wide)
        mutate(node, "Cast", [result], {"SrcT": wide, "DstT": operand.dtype})
    else:
        mutate(node, op, [operand, axis], {"T": operand.dtype, **attrs})
    return [*builder.nodes, node]


def _splits(graph: Graph) -> dict[Node, list[Node]]:
    """The replacement of each slice that, with others in this graph, makes up a whole split."""
    slices: dict[_EqualSplit, dict[int, Node]] = defaultdict(dict)  # by the chunk's index
    for node in graph.nodes:
        if found := _match_chunk(node):
            split, index = found
            slices[split].setdefault(index, node)

    replacements: dict[Node, list[Node]] = {}
    for split, chunks in slices.items():
        if len(chunks) < split.ways:
            continue
        # The Split takes the place and the name of the first slice.
        first, *others = chunks.values()
        builder = Builder(first)
        axis = builder.constant("axis", split.dim)
        attrs = {"T": split.operand.dtype, "num_split": split.ways}
        split_node = Node(first.name, "Split", [axis, split.operand], attrs, compiled=True)
        set_results(split_node, [chunks[index].outputs[0] for index in range(split.ways)])
        replacements[first] = [*builder.nodes, split_node]
        replacements |= {node: [] for node in others}
    return replacements


def _match_chunk(node: Node) -> tuple[_EqualSplit, int] | None:
    """If this slice takes one chunk of an equal split: that split, and the chunk's index."""
    if node.op != "Slice" or not node.compiled:
        return None
    operand, starts, lengths = node.inputs
    if not starts.is_known or not lengths.is_known:
        return None
    ranges = zip(elements(starts), elements(lengths), operand.dims, strict=False)
    sliced = [
        (dim, start, length, size)
        for dim, (start, length, size) in enumerate(ranges)
        if (start, length) != (0, size)
    ]
    if len(sliced) != 1:
        return None
    dim, start, length, size = sliced[0]
    if not (isinstance(start, int) and isinstance(length, int) and isinstance(size, int)):
        return None
    if length < 2 or size % length or start % length or not 0 <= start < size:
        return None
    return _EqualSplit(operand, dim, size // length), start // length
