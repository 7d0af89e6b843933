"""Queries on graphs that need no knowledge of single ops."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from dtx.ir.dtypes import DType
from dtx.ir.graph import Effect, Graph, Node, Value

Item = TypeVar("Item")


def source(value: Value) -> Value:
    """The tensor that `value` is a copy of, through any chain of `Identity` ops."""
    while value.producer is not None and value.producer.is_copy:
        value = value.producer.inputs[0]
    return value


def reachable(starts: Iterable[Item], following: Callable[[Item], Iterable[Item]]) -> set[Item]:
    """The starts, and all that can be reached from them. `following` gives an item's successors."""
    reached: set[Item] = set()
    pending = list(starts)
    while pending:
        item = pending.pop()
        if item not in reached:
            reached.add(item)
            pending += following(item)
    return reached


def in_order(starts: Iterable[Item], preceding: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """What `reachable` finds, in post-order: each item comes after those that precede it.

    It keeps its own stack, since real graphs are deeper than Python's.
    """
    seen: set[Item] = set()
    order: list[Item] = []
    path: list[Item] = []
    pending = [iter(starts)]  # the unvisited starts, and the unvisited predecessors along the path
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(preceding(item)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def used_values(node: Node) -> Iterator[Value]:
    """The operands of a node, and all that its regions use or return."""
    yield from node.inputs
    for region in node.regions:
        yield from region.results
        for inner in region.nodes:
            yield from used_values(inner)


def written_resources(graph: Graph) -> set[Value]:
    """The handles that the graph's writing ops take."""
    writers = (node for node in graph.walk() if node.effect == Effect.WRITES and not node.regions)
    return {value for node in writers for value in node.inputs if value.dtype == DType.resource}


def is_temporary(handle: Value) -> bool:
    """Whether each call creates this resource for itself, as it does a TensorArray or a stack."""
    producer = handle.producer
    return producer is not None and producer.effect != Effect.NONE and not producer.regions
