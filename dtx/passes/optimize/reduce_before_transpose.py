"""Rewrite a reduction of a transpose as a transpose of the reduction.

If the transposed tensor has to be resharded, it is then the small result that moves, and not the
operand. The transpose must have no other user, and no pin.

    t = Transpose(x, [1, 2, 0])           s = Sum(x, [1])
    y = Sum(t, [0])                 ->    y = Transpose(s, [1, 0])
"""

from dtx.ir import DType, Function, Node
from dtx.ir.editing import Builder, Users, mutate, replace_nodes
from dtx.passes.context import PassContext
from dtx.rules.declaration import CannotShard, InvalidOperands
from dtx.rules.helpers.operands import axes_in, integers

_REDUCTIONS = ("Sum", "Prod", "Min", "Max", "Mean", "Any", "All", "EuclideanNorm")


def reduce_before_transpose(function: Function, context: PassContext) -> None:
    graph = function.graph
    if not any(map(_transpose_before, graph.walk())):
        return
    users = Users(graph)

    def rewrite(node: Node) -> list[Node] | None:
        transpose = _transpose_before(node)
        if transpose is None:
            return None
        transposed = node.inputs[0]
        if users.count(transposed) != 1 or transposed in context.pinned:
            return None
        return _swap(node, transpose)

    if replace_nodes(graph, rewrite):
        context.invalidate_shapes(function)


def _transpose_before(node: Node) -> Node | None:
    """The Transpose that this node reduces, if it does."""
    producer = node.inputs[0].producer if node.op in _REDUCTIONS else None
    return producer if producer and producer.op == "Transpose" else None


def _swap(node: Node, transpose: Node) -> list[Node] | None:
    """Turn the reduction `node` into the Transpose. The old Transpose is left as dead code."""
    operand, permutation = transpose.inputs
    try:
        written = integers(permutation)
        order = [dim % len(written) for dim in written]
        reduced = [order[axis] for axis in axes_in(node.inputs[1], len(order))]
    except (CannotShard, InvalidOperands):  # The axes are dynamic, or out of range.
        return None
    kept = [dim for dim in order if node.attrs["keep_dims"] or dim not in reduced]

    builder = Builder(node)
    dtype = node.outputs[0].dtype
    axes = builder.constant("axes", reduced)
    new_permutation = builder.constant("perm", [sorted(kept).index(dim) for dim in kept])
    attrs = node.attrs | {"Tidx": DType.int32}
    result = builder.value("before_transpose", node.op, [operand, axes], attrs, dtype)
    mutate(node, "Transpose", [result, new_permutation], {"T": dtype, "Tperm": DType.int32})
    return [*builder.nodes, node]
