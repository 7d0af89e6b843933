"""Finds the ranks that an input can have if the model declares none.

Each rank is tried with TensorFlow's shape functions. The graph's shapes must have been inferred.
"""

from collections.abc import Iterator

from dtx.analysis.shapes.probing import infer_with
from dtx.ir import HANDLES, INDICES, Graph, PartialShape, Value

_HIGHEST_TRIED_RANK = 6


def possible_ranks(graph: Graph, value: Value) -> list[int]:
    """The ranks, up to the highest that is tried, at which no op rejects this input."""
    return list(_accepted_ranks(graph, value))


def forced_ranks(graph: Graph) -> dict[Value, PartialShape]:
    """The shapes of those inputs of unknown rank on which a call fails at every rank but one."""
    forced: dict[Value, PartialShape] = {}
    for value in graph.args:
        if value.shape is None and value.dtype not in HANDLES:
            rank = _only_rank(graph, value)
            if rank is not None:
                forced[value] = (None,) * rank
    return forced


def _only_rank(graph: Graph, value: Value) -> int | None:
    accepted = _accepted_ranks(graph, value)
    rank = next(accepted, None)
    if rank is None or next(accepted, None) is not None:
        return None
    if rank == _HIGHEST_TRIED_RANK:  # Higher ranks may be accepted too.
        return None
    # For many operands that are sizes or indices, kernels take a scalar and a vector alike.
    if value.dtype in INDICES and rank < 2:
        return None
    return rank


def _accepted_ranks(graph: Graph, value: Value) -> Iterator[int]:
    return (rank for rank in range(_HIGHEST_TRIED_RANK + 1) if _accepts(graph, value, rank))


def _accepts(graph: Graph, value: Value, rank: int) -> bool:
    """Whether no op rejects the input at this rank, nor any tensor whose rank follows from it.

    Loops and branches are skipped, since the ops in them may never run.
    """
    shapes: dict[Value, PartialShape] = {value: (None,) * rank}
    for node in graph.nodes:
        if node.regions or shapes.keys().isdisjoint(node.inputs):
            continue
        result_shapes = infer_with(node, shapes)
        if result_shapes is None:
            return False
        for result, shape in zip(node.outputs, result_shapes, strict=True):
            if result.shape is None and shape is not None and result.dtype not in HANDLES:
                shapes[result] = shape
    return True
