"""Rewrite TF1 TensorArrays as TensorLists, which have rules and keep their items' layout.

A TensorArray is a resource handle, with a dummy `flow` tensor that orders the ops on it. A list is
a value, so the flow becomes the list. That is right only if the flow really orders all accesses,
and if each op has a list form. Any other array, such as one with a gradient, stays and runs
replicated. `add_array_checks` later restores the checks that only an array makes.

    h, f0 = TensorArrayV3(n)                    f0 = TensorListReserve(shape, n)
    f1 = TensorArrayWriteV3(h, i, x, f0)   ->   f1 = TensorListSetItem(f0, i, x)
    y = TensorArrayReadV3(h, i, f1)             y = TensorListGetItem(f1, i, shape)
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from dtx.ir import DType, Effect, Function, Graph, Node, Value
from dtx.ir.editing import Builder, Users, mutate, replace_nodes
from dtx.ir.traversal import reachable, used_values
from dtx.passes.array_ops import (
    ARRAY_OP,
    CREATE,
    READ,
    READERS,
    SCATTER,
    SIZE,
    WRITE,
    WRITERS,
    ArrayOp,
)
from dtx.passes.context import PassContext


class _Array(NamedTuple):
    """What its ops need to know of an array, from before its creator is rewritten."""

    creator: Node
    dtype: DType
    size: Value
    may_grow: bool


def replace_tensor_arrays(function: Function, context: PassContext) -> None:
    graph = function.graph
    creators = [
        (node, region) for region in graph.graphs() for node in region.nodes if node.op == CREATE
    ]
    if not creators:
        return

    flows = _Flows(graph)
    arrays: dict[Node, _Array] = {}  # by each op that is to be rewritten
    for creator, region in creators:
        states = flows.states_of(creator)
        if flows.can_be_list(creator, region, states):
            attrs = creator.attrs
            array = _Array(creator, attrs["dtype"], creator.inputs[0], attrs["dynamic_size"])
            arrays |= dict.fromkeys((creator, *flows.users.of(creator.outputs[0])), array)
            _retype_as_lists(states)
    replace_nodes(graph, lambda node: _as_list_ops(node, arrays[node]) if node in arrays else None)


class _Flows:
    """How the flow tensors of a graph's arrays follow from one another."""

    def __init__(self, graph: Graph) -> None:
        self.users = Users(graph)
        self._next: dict[Value, list[Value]] = defaultdict(list)
        self._neighbours: dict[Value, list[Value]] = defaultdict(list)
        for earlier, later in _successions(graph):
            self._next[earlier].append(later)
            self._neighbours[earlier].append(later)
            self._neighbours[later].append(earlier)

    def states_of(self, creator: Node) -> set[Value]:
        """All flow tensors of one array."""
        return reachable(creator.outputs[1:], lambda value: self._neighbours[value])

    def can_be_list(self, creator: Node, region: Graph, states: set[Value]) -> bool:
        """`region` is the graph that holds the creator."""
        handle = creator.outputs[0]
        accesses = self.users.of(handle)
        if self.users.is_returned(handle) or not states.isdisjoint((*region.args, *region.results)):
            return False

        # Only copies, loops and branches may touch a flow, besides the array's own ops.
        touching = {node for value in states for node in (value.producer, *self.users.of(value))}
        others = touching - {None, creator, *accesses}
        if any(node and not node.is_copy and not node.regions for node in others):
            return False

        if not all(
            _has_list_form(node, creator) and node.inputs[-1] in states for node in accesses
        ):
            return False
        writers = (node for node in accesses if node.op in WRITERS)
        return all(self._is_threaded(writer, region, states) for writer in writers)

    def _is_threaded(self, writer: Node, region: Graph, states: Container[Value]) -> bool:
        """Whether all that runs after a write takes its flow from that write.

        An array shows a write to whatever runs later. A list shows it only in the write's result.
        """
        if not self.users.count(writer.outputs[0]):
            return False
        fresh = reachable(writer.outputs, lambda value: self._next[value])
        return all(value in fresh for value in _used_after(writer, region) if value in states)


def _has_list_form(node: Node, creator: Node) -> bool:
    if node.op == SCATTER:
        # A scatter that grows a list leaves gaps in it, from which a gather returns stray memory.
        return not creator.attrs["dynamic_size"]
    return node.op in (CREATE, SIZE, *READERS, *WRITERS)


def _successions(graph: Graph) -> Iterator[tuple[Value, Value]]:
    """The pairs of tensors that may be one state of an array and the next."""
    for node in graph.walk():
        if node.is_loop:
            # The loop's result stands for the carried value at any time.
            for region in node.regions:
                yield from zip(node.outputs, region.args, strict=True)
            sources = [node.inputs, node.regions[1].results]
        elif node.is_copy or node.op in WRITERS:
            sources = [node.inputs[-1:]]
        else:
            sources = [region.results for region in node.regions]
        for values in sources:
            yield from zip(values, node.outputs, strict=True)


def _used_after(writer: Node, graph: Graph) -> Iterator[Value]:
    """The operands of all that must wait for `writer`, by a data edge or a control edge."""
    waiting: set[Node | None] = set()
    for node in graph.nodes:
        holders = [region for region in node.regions if writer in region.walk()]
        if holders and node.is_loop:
            # All of the next iteration comes after the write.
            for region in node.regions:
                yield from region.results
                for inner in region.nodes:
                    yield from used_values(inner)
        elif holders:
            for region in holders:
                yield from region.results
                yield from _used_after(writer, region)
        elif node is not writer:
            awaited = (*node.controls, *(value.producer for value in used_values(node)))
            if waiting.isdisjoint(awaited):
                continue
            yield from used_values(node)
        waiting.add(node)


def _retype_as_lists(states: set[Value]) -> None:
    for value in states:
        value.dtype = DType.variant
        value.declared = None
        if value.producer and value.producer.is_copy:
            value.producer.attrs["T"] = DType.variant


def _as_list_ops(node: Node, array: _Array) -> list[Node]:
    original = ArrayOp(array.creator, node.op, node.attrs)
    builder = Builder(node)
    flow = node.inputs[-1]
    attrs = {"element_dtype": array.dtype}

    if node.op == CREATE:
        operands = [_item_shape(builder), array.size]
        mutate(node, "TensorListReserve", operands, attrs | {"shape_type": DType.int32})
        del node.outputs[0]  # the handle
    elif node.op == WRITE:
        _, index, item, _ = node.inputs
        grows = {"resize_if_index_out_of_bounds": array.may_grow}
        mutate(node, "TensorListSetItem", [flow, index, item], attrs | grows)
    elif node.op == SCATTER:
        _, indices, items, _ = node.inputs
        checked = _checked_indices(builder, indices, array.size)
        mutate(node, "TensorListScatterIntoExistingList", [flow, items, checked], attrs)
    elif node.op == SIZE:
        mutate(node, "TensorListLength", [flow], {})
    else:
        op = "TensorListGetItem" if node.op == READ else "TensorListGather"
        mutate(node, op, [flow, node.inputs[1], _item_shape(builder)], attrs)
    node.effect = Effect.NONE
    node.attrs[ARRAY_OP] = original
    return [*builder.nodes, node]


def _item_shape(builder: Builder) -> Value:
    """The array op's `element_shape` as a list op takes it, with -1 for what is unknown."""
    declared = builder.origin.attrs.get("element_shape")
    if declared is None or declared.dims is None:
        return builder.constant("item_shape", -1)
    return builder.constant("item_shape", [-1 if size is None else size for size in declared.dims])


def _checked_indices(builder: Builder, indices: Value, size: Value) -> Value:
    """The same indices. One past the size fails, as on an array, where a list would grow."""
    start = builder.constant("range_0", 0)
    step = builder.constant("range_1", 1)
    bounds = [start, size, step]
    valid = builder.value("places", "Range", bounds, {"Tidx": DType.int32}, DType.int32)
    attrs = {"Tparams": DType.int32, "Tindices": DType.int32}
    return builder.value("indices_within_size", "Gather", [valid, indices], attrs, DType.int32)
