"""In code that the original compiles, give TensorLists the lengths that they have under XLA.

To XLA a list is a buffer of a fixed length, with the index at which the next item is pushed, and
stacking gives the whole buffer. TensorFlow's own list holds only what was pushed, and may grow. The
expanded model may run these ops outside XLA, so the buffer and the index are spelled out. A list
that is only pushed to and popped from, as a gradient's is, means the same either way, and stays.

    items = EmptyTensorList(shape, 4)         items, top = TensorListReserve(shape, 4), 0
    items = TensorListPushBack(items, x)  ->  items, top = TensorListSetItem(items, top, x), top + 1
    items, x = TensorListPopBack(items)       top = top - 1; x = TensorListGetItem(items, top)
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from dtx.ir import DType, Function, Graph, Node, Value
from dtx.ir.editing import Builder, Users, mutate, set_results
from dtx.ir.traversal import reachable
from dtx.passes.context import PassContext

_CREATORS = ("EmptyTensorList", "TensorListReserve", "TensorListFromTensor")
_PUSH_AND_POP = ("TensorListPushBack", "TensorListPopBack")
# These see the difference between a buffer and a stack.
_BUFFER_OPS = (
    "TensorListStack",
    "TensorListConcatV2",
    "TensorListLength",
    "TensorListGetItem",
    "TensorListSetItem",
    "TensorListGather",
)
_KNOWN_OPS = {*_CREATORS, *_PUSH_AND_POP, *_BUFFER_OPS, "TensorListElementShape", "Identity"}
_MAY_GROW = "resize_if_index_out_of_bounds"


def fix_list_lengths(function: Function, context: PassContext) -> None:
    graph = function.graph
    compiled = [node for node in graph.walk() if node.compiled]
    if not compiled:
        return
    for node in compiled:
        if node.op == "TensorListSetItem":
            node.attrs[_MAY_GROW] = False
    if buffers := _buffers(graph):
        _Rewriter(buffers).rewrite(graph)


def _buffers(graph: Graph) -> set[Value]:
    """All versions of the lists that behave differently under XLA."""
    neighbours: dict[Value, list[Value]] = defaultdict(list)
    for node in graph.walk():
        for values in _connected_values(node):
            versions = [value for value in values if value.dtype == DType.variant]
            for value in versions:
                neighbours[value] += versions
    if not neighbours:
        return set()

    users = Users(graph)
    buffers: set[Value] = set()
    seen: set[Value] = set()
    for start in neighbours:
        if start in seen:
            continue
        versions_of_list = reachable([start], lambda value: neighbours[value])
        seen |= versions_of_list
        nodes = (node for value in versions_of_list for node in (value.producer, *users.of(value)))
        if _differs_under_xla([node for node in nodes if node and not node.regions]):
            buffers |= versions_of_list
    return buffers


def _connected_values(node: Node) -> Iterator[Iterable[Value]]:
    """Groups of a node's values. The lists in one group are versions of the same list."""
    if node.is_loop:
        condition, body = node.regions
        carried = (node.inputs, condition.args, body.args, body.results, node.outputs)
        yield from zip(*carried, strict=True)
    elif node.regions:
        yield from zip(node.outputs, *(region.results for region in node.regions), strict=True)
    else:
        yield [*node.inputs, *node.outputs]


def _differs_under_xla(nodes: list[Node]) -> bool:
    """Given all ops on one list, whether it needs the rewrite and can have it."""
    ops = {node.op for node in nodes}
    is_nested = any(node.attrs.get("element_dtype") == DType.variant for node in nodes)
    is_understood = ops <= _KNOWN_OPS and not is_nested and all(node.compiled for node in nodes)
    has_index = not ops.isdisjoint(("EmptyTensorList", *_PUSH_AND_POP))
    return is_understood and has_index and not ops.isdisjoint(_BUFFER_OPS)


class _Rewriter:
    """Gives each version of a buffer its `top`: the index at which the next item is pushed."""

    def __init__(self, buffers: set[Value]) -> None:
        self._buffers = buffers
        self._tops: dict[Value, Value] = {}

    def rewrite(self, graph: Graph) -> None:
        # In program order, into regions too, since each `top` follows from an earlier one.
        nodes: list[Node] = []
        for node in graph.nodes:
            if node.regions:
                self._thread_tops(node)
                nodes.append(node)
            elif self._buffers.isdisjoint(node.outputs):
                nodes.append(node)
            else:
                nodes += self._rewrite_op(node)
        graph.nodes = nodes

    def _thread_tops(self, node: Node) -> None:
        """Pass each buffer's `top` through a loop or a branch, beside the buffer."""
        positions = [at for at, value in enumerate(node.outputs) if value in self._buffers]
        if node.is_loop:
            node.inputs += [self._tops[node.inputs[at]] for at in positions]
            for region in node.regions:
                region.args += [self._new_top(region.args[at]) for at in positions]
        for region in node.regions:
            self.rewrite(region)
        returning = node.regions[1:] if node.is_loop else node.regions
        for region in returning:
            region.results += [self._tops[region.results[at]] for at in positions]
        node.outputs += [self._new_top(node.outputs[at], node) for at in positions]

    def _new_top(self, buffer: Value, producer: Node | None = None) -> Value:
        name = f"{buffer.name.replace(':', '_')}/top"
        self._tops[buffer] = Value(name, DType.int32, producer=producer)
        return self._tops[buffer]

    def _rewrite_op(self, node: Node) -> list[Node]:
        """The nodes that replace one whose first result is a buffer."""
        builder = Builder(node)
        result = node.outputs[0]
        if node.op == "EmptyTensorList":
            node.op = "TensorListReserve"
            self._tops[result] = builder.constant("number", 0)
        elif node.op in _CREATORS:
            self._tops[result] = builder.value("top", "TensorListLength", [result], {}, DType.int32)
        elif node.op == "TensorListPushBack":
            buffer, item = node.inputs
            top = self._tops[buffer]
            self._tops[result] = _moved(builder, top, 1)
            mutate(node, "TensorListSetItem", [buffer, top, item], node.attrs | {_MAY_GROW: False})
        elif node.op == "TensorListPopBack":
            buffer, item_shape = node.inputs
            top = _moved(builder, self._tops[buffer], -1)
            self._tops[result] = top
            read = builder.node("item", "TensorListGetItem", [buffer, top, item_shape], node.attrs)
            set_results(read, [node.outputs.pop()])
            mutate(node, "Identity", [buffer], {"T": DType.variant})
        else:
            self._tops[result] = self._tops[node.inputs[0]]
        return [node, *builder.nodes]


def _moved(builder: Builder, top: Value, step: int) -> Value:
    operands = [top, builder.constant("number", step)]
    return builder.value("top", "AddV2", operands, {"T": DType.int32}, DType.int32)
