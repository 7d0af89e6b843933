"""Which inputs are indices, so that validation can make up valid ones."""

from collections import defaultdict

from dtx.analysis.analysis import Analysis
from dtx.analysis.dataflow import edges_of, reach
from dtx.ir import INTEGERS, DType, Value
from dtx.rules import Trait, has


def index_limits(analysis: Analysis) -> dict[Value, int]:
    """For each integer tensor that flows into an index, the smallest size that it indexes."""
    nodes = analysis.model.nodes
    carriers = (*INTEGERS, DType.variant)
    backward = [
        (target, source)
        for node in nodes
        for source, target in edges_of([node])
        if target.dtype in carriers and (source.dtype in carriers or has(node, Trait.CONVERTS))
    ]
    backward += [(node.outputs[0], node.inputs[0]) for node in nodes if has(node, Trait.CONVERTS)]
    indices = defaultdict(list)
    for node in nodes:
        indexes = analysis.factors[node].rule.indexes if node in analysis.factors else None
        if indexes and isinstance(indexes[1], int):
            indices[indexes[1]].append(node.inputs[indexes[0]])
    return {
        value: limit
        for limit in sorted(indices, reverse=True)
        for value in reach(indices[limit], backward)
    }
