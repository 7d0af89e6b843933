"""Finds the tensors that are used as indices, so that validation can make up ones in range."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from dtx.analysis.analysis import Analysis
from dtx.analysis.dataflow import Edge, edges_of, reachable_values
from dtx.ir import INTEGERS, DType, Node, Value
from dtx.rules import Trait, has

_INDEX_CARRIERS = (*INTEGERS, DType.variant)  # a list may hold indices


def index_limits(analysis: Analysis) -> dict[Value, int]:
    """For each tensor that flows into an index operand, the smallest size that it indexes."""
    nodes = analysis.model.nodes
    indices_by_limit = defaultdict(list)
    for node in nodes:
        factors = analysis.factors.get(node)
        if factors is not None and factors.rule.index_operand:
            position, limit = factors.rule.index_operand
            if isinstance(limit, int):
                indices_by_limit[limit].append(node.inputs[position])

    edges = list(_backward_edges(nodes))
    limits: dict[Value, int] = {}
    for limit in sorted(indices_by_limit, reverse=True):  # Smaller limits overwrite larger ones.
        limits |= dict.fromkeys(reachable_values(indices_by_limit[limit], edges), limit)
    return limits


def _backward_edges(nodes: Sequence[Node]) -> Iterator[Edge]:
    """Edges from an index to what it is computed from: integers, lists, or a cast's operand."""
    for node in nodes:
        converts = has(node, Trait.CONVERTS)
        for source, target in edges_of([node]):
            if target.dtype in _INDEX_CARRIERS and (source.dtype in _INDEX_CARRIERS or converts):
                yield target, source
        if converts:
            yield node.outputs[0], node.inputs[0]
