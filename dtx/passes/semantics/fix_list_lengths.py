"""Gives the lists of a compiled original the lengths that they have under XLA.

To XLA a list is a buffer of a fixed length, with the index at which the next item is pushed. Stacking gives the whole
buffer. TensorFlow's list holds only what was pushed, and may grow. So the buffer and the index are spelled out:

    items = EmptyTensorList(shape, 4)           items, top = TensorListReserve(shape, 4), 0
    items = TensorListPushBack(items, x)        items, top = TensorListSetItem(items, top, x), top + 1
    items, x = TensorListPopBack(items)         top = top - 1; x = TensorListGetItem(items, top)

A list that is only pushed to and popped from, as a gradient's is, means the same either way and stays as it is.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dtx.ir import DType, Function, Graph, Node, Value, constant_node
from dtx.ir.traversal import reachable
from dtx.passes.context import PassContext

_MAKERS = ("EmptyTensorList", "TensorListReserve", "TensorListFromTensor")
_STACK_OPS = ("TensorListPushBack", "TensorListPopBack")
_BUFFER_OPS = (
    *("TensorListStack", "TensorListConcatV2", "TensorListLength"),
    *("TensorListGetItem", "TensorListSetItem", "TensorListGather"),
)
_KNOWN = {*_MAKERS, *_STACK_OPS, *_BUFFER_OPS, "TensorListElementShape", "Identity"}


def fix_list_lengths(function: Function, context: PassContext) -> None:
    """Runs before shapes are inferred."""
    graph = function.graph
    for node in graph.walk():
        if node.compiled and node.op == "TensorListSetItem":
            node.attrs["resize_if_index_out_of_bounds"] = False
    if lists := _buffers(graph):
        _Rewriter(lists).rewrite(graph)


def _lists(values: list[Value]) -> list[Value]:
    return [value for value in values if value.dtype == DType.variant]


def _versions(node: Node) -> Iterator[list[Value]]:
    """Sets of values that are one list at different times."""
    if node.is_loop:
        condition, body = node.regions
        columns = zip(
            node.inputs, condition.args, body.args, body.results, node.outputs, strict=True
        )
        yield from (_lists(list(column)) for column in columns)
    elif node.regions:
        columns = zip(node.outputs, *(region.results for region in node.regions), strict=True)
        yield from (_lists(list(column)) for column in columns)
    else:
        yield _lists([*node.inputs, *node.outputs])


def _buffers(graph: Graph) -> set[Value]:
    """All versions of the lists whose meaning depends on where they run."""
    neighbours: dict[Value, list[Value]] = defaultdict(list)
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.walk():
        for versions in _versions(node):
            for value in versions:
                neighbours[value] += versions
                users[value] += [] if node.regions else [node]
    found: set[Value] = set()
    seen: set[Value] = set()
    for value in neighbours:
        if value in seen:
            continue
        family = reachable([value], neighbours.__getitem__)
        seen |= family
        nodes = [node for each in family for node in users[each]]
        ops = {node.op for node in nodes}
        is_nested = any(node.attrs.get("element_dtype") == DType.variant for node in nodes)
        is_understood = ops <= _KNOWN and not is_nested and all(node.compiled for node in nodes)
        has_index = not ops.isdisjoint(("EmptyTensorList", *_STACK_OPS))
        if is_understood and has_index and not ops.isdisjoint(_BUFFER_OPS):
            found |= family
    return found


class _Rewriter:
    def __init__(self, lists: set[Value]) -> None:
        self._lists = lists
        self._tops: dict[Value, Value] = {}  # where each list's next item is pushed

    def rewrite(self, graph: Graph) -> None:
        nodes: list[Node] = []
        for node in graph.nodes:
            if node.regions:
                self._control_flow(node)
                nodes.append(node)
            elif self._lists.isdisjoint(node.outputs):
                nodes.append(node)
            else:
                nodes += self._op(node)
        graph.nodes = nodes

    def _control_flow(self, node: Node) -> None:
        """Each list's index goes through it beside the list."""
        positions = [at for at, value in enumerate(node.outputs) if value in self._lists]
        if node.is_loop:
            node.inputs += [self._tops[node.inputs[at]] for at in positions]
            for region in node.regions:
                region.args += [self._new_top(region.args[at]) for at in positions]
        for region in node.regions:
            self.rewrite(region)
        for region in node.regions[1:] if node.is_loop else node.regions:
            region.results += [self._tops[region.results[at]] for at in positions]
        node.outputs += [self._new_top(node.outputs[at], node) for at in positions]

    def _new_top(self, items: Value, producer: Node | None = None) -> Value:
        self._tops[items] = Value(
            f"{items.name.replace(':', '_')}/top", DType.int32, producer=producer
        )
        return self._tops[items]

    def _op(self, node: Node) -> list[Node]:
        """The nodes that replace one which gives a list."""
        result = node.outputs[0]
        if node.op == "EmptyTensorList":
            node.op, zero = "TensorListReserve", _number(node, 0)
            self._tops[result] = zero.outputs[0]
            return [node, zero]
        if node.op in _MAKERS:
            length = node.part("top", "TensorListLength", [result], {})
            self._tops[result] = length.add_output(DType.int32)
            return [node, length]
        items, *others = node.inputs
        if node.op not in _STACK_OPS:
            self._tops[result] = self._tops[items]
            return [node]
        step = _number(node, 1 if node.op == "TensorListPushBack" else -1)
        moved = node.part("top", "AddV2", [self._tops[items], *step.outputs], {"T": DType.int32})
        self._tops[result] = moved.add_output(DType.int32)
        if node.op == "TensorListPushBack":
            node.op, node.inputs = "TensorListSetItem", [items, self._tops[items], *others]
            node.attrs["resize_if_index_out_of_bounds"] = False
            return [node, step, moved]
        read = node.part(
            "item", "TensorListGetItem", [items, self._tops[result], *others], node.attrs
        )
        read.outputs = [node.outputs.pop()]
        read.outputs[0].producer = read
        node.op, node.inputs, node.attrs = "Identity", [items], {"T": DType.variant}
        return [node, step, moved, read]


def _number(owner: Node, number: int) -> Node:
    node = constant_node(f"{owner.name}/number", np.array(number, np.int32), DType.int32)
    node.compiled = True
    return node
