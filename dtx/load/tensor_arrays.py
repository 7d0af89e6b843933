"""TF1's TensorArrays, rewritten as lists, which keep their items' layout.

An array is a handle, and a `flow` number that orders the ops on it. The flow becomes the list.
"""

import re
from collections import defaultdict

import numpy as np

from dtx.ir import DType, Effect, Graph, Node, Value, constant_node, passes
from dtx.ir.verifier import a_pass

_ARRAY_OP = re.compile(r"TensorArray(|Read|Write|Gather|Scatter|Size)V3")
_WRITERS = ("Write", "Scatter")


def _kind(node: Node) -> str | None:
    return found[1] or "Make" if (found := _ARRAY_OP.fullmatch(node.op)) else None


@a_pass
def replace_tensor_arrays(graph: Graph) -> None:
    """Only an array whose every op has a twin, and whose flow orders them all. One with a gradient stays."""
    if not (makers := [node for node in graph.walk() if node.op == "TensorArrayV3"]):
        return
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.walk():
        for value in node.inputs:
            users[value].append(node)
    links, uses = _links(graph), graph.uses()
    awaited = {
        passes.source(value).producer for node in graph.walk() for each in node.controls for value in each.outputs[:1]
    }
    replaced: dict[Node, Node] = {}  # each op, and the one that makes its array
    for maker in makers:
        handle, ops = maker.outputs[0], users[maker.outputs[0]]
        flows = passes.reachable(maker.outputs[1:], links.__getitem__)
        ends = {*(value.producer for value in flows), *(node for value in flows for node in users[value])}
        others = [node for node in ends - {maker, *ops} if node and not (node.is_copy or node.regions)]
        writers = [node for node in ops if _kind(node) in _WRITERS]
        is_closed = not others and flows.isdisjoint((*graph.args, *graph.results)) and uses[handle] == len(ops)
        is_ordered = all(uses[node.outputs[0]] and node not in awaited for node in writers)
        if is_closed and is_ordered and all(_kind(node) and node.inputs[-1] in flows for node in ops):
            replaced |= dict.fromkeys((maker, *ops), maker)
            for value in flows:
                value.dtype, value.declared = DType.variant, None
                if value.producer and value.producer.is_copy:
                    value.producer.attrs["T"] = DType.variant
    arrays = {maker: maker.attrs for maker in makers}
    for each in graph.graphs():
        each.nodes = [
            new
            for node in each.nodes
            for new in (_as_list_ops(node, arrays[replaced[node]]) if node in replaced else [node])
        ]


def _links(graph: Graph) -> dict[Value, list[Value]]:
    """Both ways between the tensors that may be states of one array."""
    links: dict[Value, list[Value]] = defaultdict(list)
    for node in graph.walk():
        sides = [region.results for region in node.regions]
        if node.is_loop:
            sides = [node.inputs, node.regions[1].results, *(region.args for region in node.regions)]
        elif node.is_copy or _kind(node) in _WRITERS:
            sides = [node.inputs[-1:]]
        for first, second in (pair for side in sides for pair in zip(side, node.outputs, strict=True)):
            links[first].append(second)
            links[second].append(first)
    return links


def _as_list_ops(node: Node, array: dict[str, object]) -> list[Node]:
    """Changes `node` in place, and returns it after the constant that it now needs."""
    kind, (*operands, flow), typed = _kind(node), node.inputs, {"element_dtype": array["dtype"]}
    stated = node.attrs.get("element_shape")
    sizes = -1 if stated is None or stated.dims is None else [-1 if size is None else size for size in stated.dims]
    constant = constant_node(f"{node.name}/item_shape", np.array(sizes, np.int32), DType.int32)
    shape, node.effect = constant.outputs[0], Effect.NONE
    if kind == "Make":
        node.op, node.inputs = "TensorListReserve", [shape, *node.inputs]
        node.attrs = typed | {"shape_type": DType.int32}
        del node.outputs[0]
    elif kind == "Write":
        node.op, node.inputs = "TensorListSetItem", [flow, *operands[1:]]
        node.attrs = typed | {"resize_if_index_out_of_bounds": array["dynamic_size"]}
    elif kind == "Scatter":
        node.op, node.inputs, node.attrs = "TensorListScatterIntoExistingList", [flow, operands[2], operands[1]], typed
    elif kind == "Size":
        node.op, node.inputs, node.attrs = "TensorListLength", [flow], {}
    else:
        node.op = "TensorListGetItem" if kind == "Read" else "TensorListGather"
        node.inputs, node.attrs = [flow, operands[1], shape], typed
    return [constant, node]
