"""Rewrites of what JAX spells out in several ops, or in a general one, into the op whose rule moves less."""

from collections import defaultdict

import numpy as np

from dtx.ir import HALVES, DType, Function, Graph, Node, Value, constant_node
from dtx.passes.context import PassContext
from dtx.rules.helpers.operands import elements
from dtx.tf.ops.xla import COMBINER

_SCANS = {"add": "Cumsum", "multiply": "Cumprod"}


def restore_scans_and_splits(function: Function, context: PassContext) -> None:
    graph = function.graph
    if _run(graph):
        context.invalidate_shapes(function)


def _run(graph: Graph) -> bool:
    """Returns whether shapes must be inferred again."""
    changed = False
    for each in graph.graphs():
        nodes: list[Node] = []
        splits = _splits(each)
        for node in each.nodes:
            if scan := _scan(node):
                nodes += _as_scan(node, *scan)
            elif node in splits:
                nodes += splits[node]
            else:
                nodes.append(node)
        changed |= nodes != each.nodes
        each.nodes = nodes
    return changed


def _axis(owner: Node, axis: int) -> Node:
    return constant_node(f"{owner.name}/axis", np.array(axis, np.int32), DType.int32)


def _scan(node: Node) -> tuple[int, bool] | None:
    """The axis of a window that takes in all that precedes each element, and whether it takes all that follows."""
    if node.op != "XlaReduceWindow" or node.attrs.get(COMBINER) not in _SCANS:
        return None
    if node.inputs[0].shape is None or not all(value.is_known for value in node.inputs[2:]):
        return None
    widths, *steps, padding = map(elements, node.inputs[2:])
    wide = [
        dim
        for dim, width in enumerate(widths)
        if (width, *padding[2 * dim : 2 * dim + 2]) != (1, 0, 0)
    ]
    if len(wide) != 1 or any(step != 1 for each in steps for step in each):
        return None
    size, margins = node.inputs[0].dims[wide[0]], padding[2 * wide[0] : 2 * wide[0] + 2]
    is_scan = widths[wide[0]] == size and margins in ([size - 1, 0], [0, size - 1])
    return (wide[0], margins[0] == 0) if is_scan else None


def _as_scan(node: Node, dim: int, reverse: bool) -> list[Node]:
    """In float32 for halves, which TensorFlow's own kernel would add up one by one until the sum stands still."""
    value, axis, op = node.inputs[0], _axis(node, dim), _SCANS[node.attrs[COMBINER]]
    dtype = DType.float32 if value.dtype in HALVES else value.dtype
    attrs = {"T": dtype, "Tidx": DType.int32, "exclusive": False, "reverse": reverse}
    if dtype == value.dtype:
        node.op, node.inputs, node.attrs = op, [value, *axis.outputs], attrs
        return [axis, node]
    widened = node.part("widened", "Cast", [value], {"SrcT": value.dtype, "DstT": dtype})
    scan = node.part(op, op, [widened.add_output(dtype), *axis.outputs], attrs)
    node.op, node.inputs, node.attrs = (
        "Cast",
        [scan.add_output(dtype)],
        {"SrcT": dtype, "DstT": value.dtype},
    )
    return [axis, widened, scan, node]


def _splits(graph: Graph) -> dict[Node, list[Node]]:
    """What replaces each of the slices that together cut a tensor into equal parts, as a fused weight's product is."""
    families: dict[tuple[Value, int, int], dict[int, Node]] = defaultdict(dict)
    for node in graph.nodes:
        if part := _part(node):
            dim, index, count = part
            families[node.inputs[0], dim, count].setdefault(index, node)
    replacements: dict[Node, list[Node]] = {}
    for (whole, dim, count), parts in families.items():
        if len(parts) == count:
            first, *others = parts.values()
            axis, results = _axis(first, dim), [parts[index].outputs[0] for index in range(count)]
            attrs = {"T": whole.dtype, "num_split": count}
            split = Node(first.name, "Split", [*axis.outputs, whole], attrs, results, compiled=True)
            for value in results:
                value.producer = split
            replacements |= {first: [axis, split]} | {node: [] for node in others}
    return replacements


def _part(node: Node) -> tuple[int, int, int] | None:
    """The dimension that a slice cuts, which of its equal parts it takes, and how many there are."""
    if (
        node.op != "Slice"
        or not node.compiled
        or not all(value.is_known for value in node.inputs[1:])
    ):
        return None
    sides = enumerate(zip(*map(elements, node.inputs[1:]), node.inputs[0].dims, strict=False))
    cut = [
        (dim, start, count, size)
        for dim, (start, count, size) in sides
        if (start, count) != (0, size)
    ]
    if len(cut) != 1:
        return None
    dim, start, count, size = cut[0]
    if (
        not (isinstance(start, int) and isinstance(count, int) and isinstance(size, int))
        or count < 2
    ):
        return None
    return (
        None
        if size % count or start % count or not 0 <= start < size
        else (dim, start // count, size // count)
    )
