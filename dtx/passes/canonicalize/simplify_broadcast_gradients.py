"""Make the gradient of a broadcast independent of the other operand's shape.

For the gradient of `x * mask` by `x`, TensorFlow asks `BroadcastGradientArgs` which axes to sum. If
the mask's batch may be 1, those axes are unknown while planning, and the sum cannot be sharded.
Comparing `x` with the result's shape gives the same gradient, and axes that follow from `x` alone.
This applies where only one operand's axes are used.

                                                    both = BroadcastArgs(sx, sm)
    axes, _ = BroadcastGradientArgs(sx, sm)   ->    axes, _ = BroadcastGradientArgs(sx, both)
"""

from dtx.ir import Function, Node, Value
from dtx.ir.editing import Builder, Users, replace_nodes
from dtx.passes.context import PassContext


def simplify_broadcast_gradients(function: Function, context: PassContext) -> None:
    graph = function.graph
    if not any(node.op == "BroadcastGradientArgs" for node in graph.walk()):
        return
    users = Users(graph)

    def rewrite(node: Node) -> list[Node] | None:
        if node.op != "BroadcastGradientArgs":
            return None
        used = [position for position, axes in enumerate(node.outputs) if users.count(axes)]
        if len(used) != 1 or not _unit_axes_are_harmless(node.outputs[used[0]], users):
            return None
        builder = Builder(node)
        dtype = node.inputs[0].dtype
        result_shape = builder.value(
            "result_shape", "BroadcastArgs", node.inputs, node.attrs, dtype
        )
        node.inputs[1 - used[0]] = result_shape
        return [*builder.nodes, node]

    replace_nodes(graph, rewrite)


def _unit_axes_are_harmless(axes: Value, users: Users) -> bool:
    """The two forms may list different axes of size 1, which changes the rank of a plain Sum."""
    if not _only_feeds(axes, "Sum", users):
        return False
    return all(
        total.attrs["keep_dims"] or _only_feeds(total.outputs[0], "Reshape", users)
        for total in users.of(axes)
    )


def _only_feeds(value: Value, op: str, users: Users) -> bool:
    return not users.is_returned(value) and all(user.op == op for user in users.of(value))
