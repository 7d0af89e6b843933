"""Bringing the uses of variables into one form."""

from collections import defaultdict

from dtx.errors import ModelError
from dtx.ir import Function, Graph, Node, Value
from dtx.ir.editing import read_node
from dtx.ir.traversal import source, used_values
from dtx.passes.context import PassContext


def replace_references(function: Function, context: PassContext) -> None:
    """Read a TF1 variable where an op uses it as a value, and make the ops that change it take its handle.

    A copy, such as `w/read`, shares the variable's memory. So an op that waits for a change, and then uses a copy that
    was made before, reads the variable again.
    """
    graph = function.graph
    handles = context.reference_variables
    aliases = {handle: handle for handle in handles}
    copies: dict[Value, Value] = {}
    awaited: dict[Node | None, frozenset[Value]] = defaultdict(
        frozenset
    )  # the variables changed by it, or before it

    def rewrite(region: Graph, around: frozenset[Value]) -> None:
        nodes: list[Node] = []

        def as_value(value: Value, user: str, changed: frozenset[Value]) -> Value:
            handle = copies[value] if copies.get(value) in changed else aliases.get(value)
            if handle is None:
                return value
            nodes.append(read_node(f"{user}/read_{len(nodes)}", handle))
            return nodes[-1].outputs[0]

        for node in region.nodes:
            inner = [each for part in node.regions for each in part.walk()]
            earlier = [*(value.producer for value in used_values(node)), *node.controls]
            before = around.union(*(awaited[each] for each in earlier))
            written = (
                v
                for each in (node, *inner)
                for v in each.inputs[: each.attrs.get("_references", 0)]
            )
            awaited[node] = before.union(
                aliases[value] for value in map(source, written) if value in aliases
            )
            count = node.attrs.pop("_references", 0)
            if any(value not in aliases for value in node.inputs[:count]):
                raise ModelError(
                    f"{node.name} ({node.op}) changes TF1 state that is not a variable. Export the model again "
                    "after tf.compat.v1.enable_resource_variables(), with the V2 form of this op."
                )
            if node.is_copy and (
                handle := aliases.get(node.inputs[0]) or copies.get(node.inputs[0])
            ):
                copies[node.outputs[0]] = handle
            changed = [aliases[value] for value in node.inputs[:count]]
            node.inputs = changed + [
                as_value(value, node.name, before) for value in node.inputs[count:]
            ]
            if changed and _to_resource_op(node):
                aliases[node.outputs.pop()] = changed[0]
            for part in node.regions:
                rewrite(part, awaited[node] if node.is_loop else before)
            nodes.append(node)
        at_end = around.union(*(awaited[node] for node in region.nodes))
        region.results = [
            as_value(value, value.name.replace(":", "_"), at_end) for value in region.results
        ]
        region.nodes = nodes

    if handles or any("_references" in node.attrs for node in graph.walk()):
        rewrite(graph, frozenset())


def _to_resource_op(node: Node) -> bool:
    """Rename the op and its attributes; say whether its result was the variable itself."""
    if node.op == "IsVariableInitialized":
        node.op, node.attrs = "VarIsInitializedOp", {}
        return False
    if node.op.startswith("Assign"):
        node.op, node.attrs = f"{node.op}VariableOp", {"dtype": node.attrs["T"]}
    elif node.op.startswith("Scatter") and not node.op.startswith("ScatterNd"):
        node.op, node.attrs = (
            f"Resource{node.op}",
            {"dtype": node.attrs["T"], "Tindices": node.attrs["Tindices"]},
        )
    else:
        node.op = f"Resource{node.op}"
    return node.op != "ResourceCountUpTo"
