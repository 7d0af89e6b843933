"""Facts that validation needs: which tensors are random, and which inputs are indices."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from dtx.analysis.analysis import Analysis
from dtx.ir import INTEGERS, DType, Effect, Node, Value
from dtx.ir.passes import reachable
from dtx.rules import Trait, has


def _edges(node: Node) -> Iterator[tuple[Value, Value]]:
    """Pairs of a tensor and one that is computed from it."""
    if node.is_loop:
        condition, body = node.regions
        for sources in (node.inputs, body.results):
            for targets in (condition.args, body.args, node.outputs):
                yield from zip(sources, targets, strict=True)
        yield from ((condition.results[0], value) for value in node.outputs)
        return
    for region in node.regions:
        yield from zip(region.results, node.outputs, strict=True)
    written = [value for value in node.inputs if value.dtype == DType.resource and node.effect == Effect.WRITES]
    yield from ((source, target) for source in node.inputs for target in (*node.outputs, *written))


def _reach(starts: Iterable[Value], edges: Iterable[tuple[Value, Value]]) -> set[Value]:
    following = defaultdict(list)
    for source, target in edges:
        following[source].append(target)
    return reachable(starts, following.__getitem__)


def _nodes(analysis: Analysis) -> list[Node]:
    return [node for function in analysis.model.functions for node in function.graph.walk()]


def random_values(analysis: Analysis) -> set[Value]:
    """The tensors and variables that a stateful random op feeds."""
    nodes = _nodes(analysis)
    starts = [value for node in nodes if node.effect and has(node, Trait.RANDOM) for value in node.outputs]
    return _reach(starts, (edge for node in nodes for edge in _edges(node))) if starts else set()


def index_limits(analysis: Analysis) -> dict[Value, int]:
    """For each integer tensor that flows into an index, the smallest size that it indexes."""
    nodes = _nodes(analysis)
    carriers = (*INTEGERS, DType.variant)
    backward = [
        (target, source)
        for node in nodes
        for source, target in _edges(node)
        if target.dtype in carriers and (source.dtype in carriers or has(node, Trait.CONVERTS))
    ]
    backward += [(node.outputs[0], node.inputs[0]) for node in nodes if has(node, Trait.CONVERTS)]
    indices = defaultdict(list)
    for node in nodes:
        indexes = analysis.factors[node].rule.indexes if node in analysis.factors else None
        if indexes and isinstance(indexes[1], int):
            indices[indexes[1]].append(node.inputs[indexes[0]])
    return {value: limit for limit in sorted(indices, reverse=True) for value in _reach(indices[limit], backward)}
