"""Rewrites that need no knowledge of single ops."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from dtx.ir.dtypes import DType
from dtx.ir.graph import Effect, Graph, Node, Value

Item = TypeVar("Item")


def source(value: Value) -> Value:
    """The tensor that `value` is a plain copy of."""
    while value.producer is not None and value.producer.is_copy:
        value = value.producer.inputs[0]
    return value


def reachable(starts: Iterable[Item], following: Callable[[Item], Iterable[Item]]) -> set[Item]:
    reached, pending = set(), list(starts)
    while pending:
        if (item := pending.pop()) not in reached:
            reached.add(item)
            pending += following(item)
    return reached


def in_order(starts: Iterable[Item], preceding: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """What `reachable` finds, each item after those that precede it."""
    seen, order = set(), []
    path: list[Item] = []
    pending = [iter(starts)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(preceding(item)))
                break
        else:
            pending.pop()
            order += [path.pop()] if path else []
    return order


def used_values(node: Node) -> Iterator[Value]:
    """The operands of a node and of everything in its regions."""
    yield from node.inputs
    for region in node.regions:
        yield from region.results
        for inner in region.nodes:
            yield from used_values(inner)


def written_resources(graph: Graph) -> set[Value]:
    writers = (node for node in graph.walk() if node.effect == Effect.WRITES and not node.regions)
    return {value for node in writers for value in node.inputs if value.dtype == DType.resource}


def is_temporary(handle: Value) -> bool:
    """Whether the call makes this resource for itself, as it does a TensorArray or a stack."""
    return (
        handle.producer is not None
        and handle.producer.effect != Effect.NONE
        and not handle.producer.regions
    )
