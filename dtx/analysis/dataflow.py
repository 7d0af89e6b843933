"""Which tensors are computed from which, through loops, branches and variables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from dtx.ir import DType, Effect, Node, Value
from dtx.ir.traversal import reachable


def edges_of(nodes: Iterable[Node]) -> Iterator[tuple[Value, Value]]:
    """Pairs of a tensor and one that is computed from it."""
    return (edge for node in nodes for edge in _edges(node))


def _edges(node: Node) -> Iterator[tuple[Value, Value]]:
    if node.is_loop:
        condition, body = node.regions
        for sources in (node.inputs, body.results):
            for targets in (condition.args, body.args, node.outputs):
                yield from zip(sources, targets, strict=True)
        yield from ((condition.results[0], value) for value in node.outputs)
        return
    for region in node.regions:
        yield from zip(region.results, node.outputs, strict=True)
    written = [
        value
        for value in node.inputs
        if value.dtype == DType.resource and node.effect == Effect.WRITES
    ]
    yield from ((source, target) for source in node.inputs for target in (*node.outputs, *written))


def reach(starts: Iterable[Value], edges: Iterable[tuple[Value, Value]]) -> set[Value]:
    following = defaultdict(list)
    for source, target in edges:
        following[source].append(target)
    return reachable(starts, following.__getitem__)
