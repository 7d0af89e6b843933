"""Optionals, rewritten as lists of at most one item.

The gradient of a conditional passes each branch's intermediate results in them. As lists they keep their layout.
"""

from collections import defaultdict

import numpy as np

from dtx.ir import HANDLES, DType, Function, Node, Value, constant_node, traversal
from dtx.passes.context import PassContext

_MAKERS = ("OptionalFromValue", "OptionalNone")
_READERS = ("OptionalGetValue", "OptionalHasValue")


def replace_optionals(function: Function, context: PassContext) -> None:
    """Only those of one tensor are rewritten, and only if no other kind of op sees them."""
    graph = function.graph
    users: dict[Value, list[Node]] = defaultdict(list)
    aliases: dict[Value, list[Value]] = defaultdict(list)
    for node in graph.walk():
        for value in node.inputs:
            users[value].append(node)
        sources = [region.results for region in node.regions] if node.op in ("If", "Case") else []
        for values in [node.inputs] if node.op == "Identity" else sources:
            for source, result in zip(values, node.outputs, strict=True):
                aliases[source].append(result)
                aliases[result].append(source)
    leaving = {
        *graph.results,
        *(v for node in graph.walk() if node.op == "While" for v in node.regions[1].results),
    }
    held: dict[Node, DType] = {}
    for start in (
        node for node in graph.walk() if node.op == "OptionalFromValue" and node not in held
    ):
        same, dtype = traversal.reachable(start.outputs, aliases.__getitem__), start.inputs[0].dtype
        makers = {
            v.producer
            for v in same
            if v.producer is None or v.producer.op not in ("Identity", "If", "Case")
        }
        readers = {node for value in same for node in users[value] if node.op != "Identity"}
        is_closed = all(node and node.op in _MAKERS for node in makers) and all(
            node.op in _READERS for node in readers
        )
        contents = {tuple(v.dtype for v in node.inputs) for node in makers if node and node.inputs}
        if (
            is_closed
            and same.isdisjoint(leaving)
            and contents == {(dtype,)}
            and dtype not in HANDLES
        ):
            held |= dict.fromkeys(filter(None, makers | readers), dtype)
    for each in graph.graphs() if held else ():
        each.nodes = [
            new
            for node in each.nodes
            for new in (_as_list_ops(node, held[node]) if node in held else [node])
        ]


def _as_list_ops(node: Node, dtype: DType) -> list[Node]:
    """Changes `node` in place, and returns it after the nodes that it now needs."""
    number = constant_node(
        f"{node.name}/number",
        np.array(0 if node.op == "OptionalHasValue" else -1, np.int32),
        DType.int32,
    )
    operand, typed = number.outputs[0], {"element_dtype": dtype}
    empty = node.part(
        "empty", "EmptyTensorList", [operand] * 2, typed | {"shape_type": DType.int32}
    )
    if node.op == "OptionalNone":
        node.op, node.inputs, node.attrs = empty.op, empty.inputs, empty.attrs
    elif node.op == "OptionalFromValue":
        node.op, node.inputs, node.attrs = (
            "TensorListPushBack",
            [empty.add_output(DType.variant), *node.inputs],
            typed,
        )
        return [number, empty, node]
    elif node.op == "OptionalGetValue":
        node.op, node.inputs, node.attrs = "TensorListPopBack", [*node.inputs, operand], typed
        node.outputs.insert(0, Value(f"{node.name}/rest", DType.variant, producer=node))
    else:
        length = node.part("length", "TensorListLength", node.inputs, {})
        node.op, node.inputs, node.attrs = (
            "Greater",
            [length.add_output(DType.int32), operand],
            {"T": DType.int32},
        )
        return [number, length, node]
    return [number, node]
