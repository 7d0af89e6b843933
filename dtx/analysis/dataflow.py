"""Data dependencies between tensors, including those through loops, branches and variables."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dtx.ir import DType, Effect, Node, Value
from dtx.ir.traversal import reachable

Edge = tuple[Value, Value]  # a tensor, and one that is computed directly from it


def edges_of(nodes: Iterable[Node]) -> Iterator[Edge]:
    """The data flow edges of these nodes. Those of the nodes in their regions are not included."""
    for node in nodes:
        yield from _loop_edges(node) if node.is_loop else _op_edges(node)


def _loop_edges(loop: Node) -> Iterator[Edge]:
    condition, body = loop.regions
    for sources in (loop.inputs, body.results):
        for targets in (condition.args, body.args, loop.outputs):
            yield from zip(sources, targets, strict=True)
    predicate = condition.results[0]
    for output in loop.outputs:
        yield predicate, output


def _op_edges(node: Node) -> Iterator[Edge]:
    """The edges of an op or a branch. A resource that an op writes depends on all its operands."""
    for region in node.regions:
        yield from zip(region.results, node.outputs, strict=True)
    targets = list(node.outputs)
    if node.effect == Effect.WRITES:
        targets += [value for value in node.inputs if value.dtype == DType.resource]
    yield from itertools.product(node.inputs, targets)


def reachable_values(starts: Iterable[Value], edges: Iterable[Edge]) -> set[Value]:
    """The values that can be reached from `starts` along `edges`, including `starts`."""
    successors = defaultdict(list)
    for source, target in edges:
        successors[source].append(target)
    return reachable(starts, lambda value: successors[value])
