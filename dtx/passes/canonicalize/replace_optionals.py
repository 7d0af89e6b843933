"""Rewrite Optionals as TensorLists of at most one item.

The gradient of a conditional passes each branch's intermediate results in Optionals. An Optional is
an opaque variant, so its content would be gathered. A list has a rule, and keeps its items' layout.
Only an Optional of one tensor is rewritten, and only if no other kind of op sees it.

    o = OptionalFromValue(x)          o = TensorListPushBack(EmptyTensorList(), x)
    y = OptionalGetValue(o)     ->    _, y = TensorListPopBack(o)
"""

from collections import defaultdict

from dtx.ir import HANDLES, DType, Function, Graph, Node, Value
from dtx.ir.editing import Builder, Users, mutate, replace_nodes
from dtx.ir.traversal import reachable
from dtx.passes.context import PassContext

_PRODUCERS = ("OptionalFromValue", "OptionalNone")
_READERS = ("OptionalGetValue", "OptionalHasValue")
_BRANCHES = ("If", "Case")


def replace_optionals(function: Function, context: PassContext) -> None:
    item_types = _replaceable_ops(function.graph)
    if item_types:
        replace_nodes(
            function.graph,
            lambda node: _as_list_ops(node, item_types[node]) if node in item_types else None,
        )


def _replaceable_ops(graph: Graph) -> dict[Node, DType]:
    """The ops on Optionals that can become lists, each with the type of its item."""
    starts = [node for node in graph.walk() if node.op == "OptionalFromValue"]
    if not starts:
        return {}
    users = Users(graph)
    aliases = _aliases(graph)
    escaping = set(graph.results)
    for node in graph.walk():
        if node.is_loop:
            escaping.update(node.regions[1].results)

    item_types: dict[Node, DType] = {}
    for start in starts:
        if start in item_types:
            continue
        dtype = start.inputs[0].dtype
        same = reachable(start.outputs, lambda value: aliases[value])
        if dtype in HANDLES or not same.isdisjoint(escaping):
            continue
        producers = {value.producer for value in same if not _is_alias(value)}
        readers = {node for value in same for node in users.of(value) if not node.is_copy}
        holds_one_type = all(_wraps_only(node, dtype) for node in producers)
        if holds_one_type and all(node.op in _READERS for node in readers):
            item_types |= dict.fromkeys(filter(None, producers | readers), dtype)
    return item_types


def _aliases(graph: Graph) -> dict[Value, list[Value]]:
    """For each value, those that may be the same tensor: its copies, and branches' results."""
    aliases: dict[Value, list[Value]] = defaultdict(list)
    for node in graph.walk():
        if node.is_copy:
            sides = [node.inputs]
        elif node.op in _BRANCHES:
            sides = [region.results for region in node.regions]
        else:
            continue
        for side in sides:
            for value, result in zip(side, node.outputs, strict=True):
                aliases[value].append(result)
                aliases[result].append(value)
    return aliases


def _is_alias(value: Value) -> bool:
    producer = value.producer
    return producer is not None and (producer.is_copy or producer.op in _BRANCHES)


def _wraps_only(node: Node | None, dtype: DType) -> bool:
    """Whether it produces an Optional that is empty, or holds one tensor of this type."""
    if node is None or node.op not in _PRODUCERS:
        return False
    return [value.dtype for value in node.inputs] in ([], [dtype])


def _as_list_ops(node: Node, dtype: DType) -> list[Node]:
    builder = Builder(node)
    # As an item's shape or a list's limit, -1 means unknown.
    number = builder.constant("number", 0 if node.op == "OptionalHasValue" else -1)
    list_attrs = {"element_dtype": dtype}
    empty_attrs = list_attrs | {"shape_type": DType.int32}

    if node.op == "OptionalNone":
        mutate(node, "EmptyTensorList", [number, number], empty_attrs)
    elif node.op == "OptionalFromValue":
        operands = [number, number]
        empty = builder.value("empty", "EmptyTensorList", operands, empty_attrs, DType.variant)
        mutate(node, "TensorListPushBack", [empty, *node.inputs], list_attrs)
    elif node.op == "OptionalGetValue":
        mutate(node, "TensorListPopBack", [*node.inputs, number], list_attrs)
        node.outputs.insert(0, Value(f"{node.name}/rest", DType.variant, producer=node))
    else:
        length = builder.value("length", "TensorListLength", node.inputs, {}, DType.int32)
        mutate(node, "Greater", [length, number], {"T": DType.int32})
    return [*builder.nodes, node]
