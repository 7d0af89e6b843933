"""The gradient of a broadcast with respect to one operand, restated without the other operand's shape."""

from collections import defaultdict

from dtx.ir import Function, Node, Value
from dtx.passes.context import PassContext


def simplify_broadcast_gradients(function: Function, context: PassContext) -> None:
    """Where only the axes for `x` are used, BroadcastGradientArgs(x, mask) gets the result's shape for the mask's.

    The gradient is the same. But its axes then follow from the batch of `x` alone, whether the mask's is 1 or not.
    """
    graph = function.graph
    users: dict[Value, list[Node | None]] = defaultdict(list)  # None stands for the end of a graph
    for each in graph.graphs():
        for value in each.results:
            users[value].append(None)
        for node in each.nodes:
            for value in node.inputs:
                users[value].append(node)

    def ignores_unit_axes(user: Node | None) -> bool:
        """The two forms may differ in the axes of size 1 that they list."""
        if user is None or user.op != "Sum":
            return False
        is_reshaped = all(
            later is not None and later.op == "Reshape" for later in users[user.outputs[0]]
        )
        return user.attrs["keep_dims"] or is_reshaped

    for each in graph.graphs():
        nodes = []
        for node in each.nodes:
            used = [at for at, value in enumerate(node.outputs) if users[value]]
            is_one_sided = node.op == "BroadcastGradientArgs" and len(used) == 1
            if is_one_sided and all(map(ignores_unit_axes, users[node.outputs[used[0]]])):
                result = node.part(
                    "result_shape", "BroadcastArgs", list(node.inputs), dict(node.attrs)
                )
                node.inputs[1 - used[0]] = result.add_output(node.inputs[0].dtype)
                nodes.append(result)
            nodes.append(node)
        each.nodes = nodes
