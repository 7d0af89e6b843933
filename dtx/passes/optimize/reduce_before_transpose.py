"""TODO"""

from collections.abc import Callable

import numpy as np

from dtx.ir import DType, Function, Graph, Node, Value, constant_node
from dtx.ir.editing import Users
from dtx.passes.context import PassContext
from dtx.rules.declaration import CannotShard, InvalidOperands
from dtx.rules.helpers.operands import axes_in, integers

_REDUCTIONS = ("Sum", "Prod", "Min", "Max", "Mean", "Any", "All", "EuclideanNorm")


def reduce_before_transpose(function: Function, context: PassContext) -> None:
    graph = function.graph
    if _run(graph, context.pinned.__contains__):
        context.invalidate_shapes(function)


def _run(graph: Graph, is_pinned: Callable[[Value], bool]) -> bool:
    """Rewrite Reduce(Transpose(x)) as Transpose(Reduce(x))."""
    uses, changed = Users(graph), False
    for each in graph.graphs():
        nodes = []
        for node in each.nodes:
            transpose = node.inputs[0].producer if node.op in _REDUCTIONS else None
            if (
                transpose
                and transpose.op == "Transpose"
                and uses.count(node.inputs[0]) == 1
                and not is_pinned(node.inputs[0])
            ):
                before = _swap(node, transpose)
                changed |= bool(before)
                nodes += before
            nodes.append(node)
        each.nodes = nodes
    return changed


def _swap(node: Node, transpose: Node) -> list[Node]:
    """Make `node` the Transpose, and return the nodes that now precede it."""
    try:
        order = [dim % len(integers(transpose.inputs[1])) for dim in integers(transpose.inputs[1])]
        reduced = [order[axis] for axis in axes_in(node.inputs[1], len(order))]
    except (CannotShard, InvalidOperands):
        return []
    kept = [dim for dim in order if node.attrs["keep_dims"] or dim not in reduced]
    axes = constant_node(f"{node.name}/axes", np.array(reduced, np.int32), DType.int32)
    perm = constant_node(
        f"{node.name}/perm", np.array([sorted(kept).index(d) for d in kept], np.int32), DType.int32
    )
    attrs, dtype = node.attrs | {"Tidx": DType.int32}, node.outputs[0].dtype
    reduction = node.part(
        "before_transpose", node.op, [transpose.inputs[0], axes.outputs[0]], attrs
    )
    node.op, node.attrs = "Transpose", {"T": dtype, "Tperm": DType.int32}
    node.inputs = [reduction.add_output(dtype), perm.outputs[0]]
    return [axes, perm, reduction]
