"""The ranks that an input can have, where the export does not state one. TensorFlow's shape functions are the judge."""

from dtx.analysis.shapes.probing import infer_with
from dtx.ir import HANDLES, INDICES, Graph, PartialShape, Value

_RANKS = range(7)  # what takes only the highest may take higher ones too


def possible_ranks(graph: Graph, value: Value) -> list[int]:
    """The graph must be annotated."""
    return [rank for rank in _RANKS if _accepts(graph, value, rank)]


def forced_ranks(graph: Graph) -> dict[Value, PartialShape]:
    """The shapes of those inputs of unknown rank on which a call must fail at every rank but one."""
    forced: dict[Value, PartialShape] = {}
    for value in (
        value for value in graph.args if value.shape is None and value.dtype not in HANDLES
    ):
        accepted = (rank for rank in _RANKS if _accepts(graph, value, rank))
        first, second = next(accepted, _RANKS[-1]), next(accepted, None)
        is_sizes = (
            value.dtype in INDICES and first < 2
        )  # Kernels take a scalar and a vector alike for many of those.
        if second is None and first != _RANKS[-1] and not is_sizes:
            forced[value] = (None,) * first
    return forced


def _accepts(graph: Graph, value: Value, rank: int) -> bool:
    """Follows the tensors whose rank depends on this one's. What is in a loop or a branch may never run."""
    shapes: dict[Value, PartialShape] = {value: (None,) * rank}
    for node in graph.nodes:
        if not node.regions and not shapes.keys().isdisjoint(node.inputs):
            if (results := infer_with(node, shapes)) is None:
                return False
            pairs = zip(node.outputs, results, strict=True)
            shapes |= {
                each: shape
                for each, shape in pairs
                if each.shape is None and shape is not None and each.dtype not in HANDLES
            }
    return True
