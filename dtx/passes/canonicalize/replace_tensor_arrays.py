"""TF1's TensorArrays, rewritten as lists, which keep their items' layout.

An array is a handle, and a `flow` number that orders the ops on it. The flow becomes the list.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from dtx.ir import DType, Effect, Function, Graph, Node, Value, constant_node, traversal
from dtx.ir.editing import Users
from dtx.passes.context import PassContext
from dtx.passes.semantics.add_array_checks import ARRAY_OP, ArrayOp

_ARRAY_OP = re.compile(r"TensorArray(|Read|Write|Gather|Scatter|Size)V3")
_WRITERS = ("Write", "Scatter")


def _kind(node: Node) -> str | None:
    return found[1] or "Make" if (found := _ARRAY_OP.fullmatch(node.op)) else None


def replace_tensor_arrays(function: Function, context: PassContext) -> None:
    """Only an array whose every op has a twin, and whose flow orders them all. One with a gradient stays."""
    graph = function.graph
    if not (
        makers := {
            node: each for each in graph.graphs() for node in each.nodes if _kind(node) == "Make"
        }
    ):
        return
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.walk():
        for value in node.inputs:
            users[value].append(node)
    following: dict[Value, list[Value]] = defaultdict(list)
    neighbours: dict[Value, list[Value]] = defaultdict(list)
    for earlier, later in _successions(graph):
        following[earlier].append(later)
        neighbours[earlier].append(later)
        neighbours[later].append(earlier)
    uses = Users(graph)

    def is_threaded(writer: Node, home: Graph, flows: Container[Value]) -> bool:
        """An array shows a write to whatever runs later. A list shows it only through the write's own result."""
        fresh = traversal.reachable(writer.outputs, following.__getitem__)
        return uses.count(writer.outputs[0]) > 0 and all(
            v in fresh for v in _used_after(writer, home) if v in flows
        )

    replaced: dict[Node, Node] = {}  # each op, and the one that makes its array
    for maker, home in makers.items():
        handle, ops = maker.outputs[0], users[maker.outputs[0]]
        flows = traversal.reachable(maker.outputs[1:], neighbours.__getitem__)
        ends = {
            *(value.producer for value in flows),
            *(node for value in flows for node in users[value]),
        }
        others = [
            node for node in ends - {maker, *ops} if node and not (node.is_copy or node.regions)
        ]
        is_closed = (
            not others
            and flows.isdisjoint((*home.args, *home.results))
            and uses.count(handle) == len(ops)
        )
        has_twins = all(_has_twin(node, maker) and node.inputs[-1] in flows for node in ops)
        if (
            is_closed
            and has_twins
            and all(is_threaded(node, home, flows) for node in ops if _kind(node) in _WRITERS)
        ):
            replaced |= dict.fromkeys((maker, *ops), maker)
            for value in flows:
                value.dtype, value.declared = DType.variant, None
                if value.producer and value.producer.is_copy:
                    value.producer.attrs["T"] = DType.variant
    arrays = {maker: maker.attrs | {"size": maker.inputs[0]} for maker in makers}
    were = {node: ArrayOp(maker, node.op, node.attrs) for node, maker in replaced.items()}
    for each in graph.graphs():
        each.nodes = [
            new
            for node in each.nodes
            for new in (_as_list_ops(node, arrays[replaced[node]]) if node in replaced else [node])
        ]
    for node, was in were.items():
        node.attrs = node.attrs | {ARRAY_OP: was}


def _has_twin(node: Node, maker: Node) -> bool:
    """A scatter that grows a list leaves gaps in it, from which a gather returns stray memory."""
    return _kind(node) is not None and not (
        _kind(node) == "Scatter" and maker.attrs["dynamic_size"]
    )


def _successions(graph: Graph) -> Iterator[tuple[Value, Value]]:
    """The pairs of tensors that may be one state of an array and the next."""
    for node in graph.walk():
        sides = [region.results for region in node.regions]
        if node.is_loop:
            sides = [node.inputs, node.regions[1].results]
            yield from (
                pair
                for region in node.regions
                for pair in zip(node.outputs, region.args, strict=True)
            )
        elif node.is_copy or _kind(node) in _WRITERS:
            sides = [node.inputs[-1:]]
        yield from (pair for side in sides for pair in zip(side, node.outputs, strict=True))


def _used_after(writer: Node, graph: Graph) -> Iterator[Value]:
    """The operands of whatever must wait for `writer`, by any edge. In its loop, that is all of the next turn."""
    late: set[Node | None] = set()
    for node in graph.nodes:
        if homes := [region for region in node.regions if writer in region.walk()]:
            for region in node.regions if node.is_loop else homes:
                yield from region.results
                inside = (value for inner in region.nodes for value in traversal.used_values(inner))
                yield from inside if node.is_loop else _used_after(writer, region)
        elif node is not writer:
            if late.isdisjoint(
                (*node.controls, *(value.producer for value in traversal.used_values(node)))
            ):
                continue
            yield from traversal.used_values(node)
        late.add(node)


def _as_list_ops(node: Node, array: dict[str, Any]) -> list[Node]:
    """Changes `node` in place, and returns it after the nodes that it now needs."""
    kind, (*operands, flow), typed = _kind(node), node.inputs, {"element_dtype": array["dtype"]}
    stated = node.attrs.get("element_shape")
    sizes = (
        -1
        if stated is None or stated.dims is None
        else [-1 if size is None else size for size in stated.dims]
    )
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
        checks = _within(node, operands[1], array["size"])
        node.op, node.attrs = "TensorListScatterIntoExistingList", typed
        node.inputs = [flow, operands[2], checks[-1].outputs[0]]
        return [*checks, node]
    elif kind == "Size":
        node.op, node.inputs, node.attrs = "TensorListLength", [flow], {}
    else:
        node.op = "TensorListGetItem" if kind == "Read" else "TensorListGather"
        node.inputs, node.attrs = [flow, operands[1], shape], typed
    return [constant, node]


def _within(node: Node, indices: Value, size: Value) -> list[Node]:
    """The last node returns the indices, and fails on one past the size, where a list would grow."""
    start, step = (
        constant_node(f"{node.name}/range_{n}", np.array(n, np.int32), DType.int32) for n in (0, 1)
    )
    places = node.part(
        "places", "Range", [*start.outputs, size, *step.outputs], {"Tidx": DType.int32}
    )
    types = {"Tparams": DType.int32, "Tindices": DType.int32}
    picked = node.part(
        "indices_within_size", "Gather", [places.add_output(DType.int32), indices], types
    )
    picked.add_output(DType.int32)
    return [start, step, places, picked]
