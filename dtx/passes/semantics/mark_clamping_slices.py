"""Records in the graph what XLA does with an op because it knows an operand while it compiles, or does not.

A piece of the expanded model has other constants than the original's function, so this cannot be left to XLA. Both
passes run before shapes are inferred.
"""

from dtx.ir import Function, Graph, Value
from dtx.passes.context import PassContext
from dtx.tf.ops.xla import CLAMPS

_MEASURES = ("Shape", "ShapeN", "Size", "Rank", "TensorListLength")


def mark_clamping_slices(function: Function, context: PassContext) -> None:
    """XLA takes a function's arguments as constants where a slice starts at one, and refuses a slice that does not fit.
    What a loop carries cannot be a constant. A start that follows from that is moved so that the slice fits.
    """
    graph = function.graph
    _mark(graph, set())


def _mark(graph: Graph, varying: set[Value]) -> None:
    """`varying` collects the tensors that XLA cannot know while it compiles."""
    for node in graph.nodes:
        if node.is_loop and node.compiled:
            varying.update(node.outputs, *(region.args for region in node.regions))
        for region in node.regions:
            _mark(region, varying)
        if not node.compiled or node.op in _MEASURES:
            continue
        sources = [*node.inputs, *(value for region in node.regions for value in region.results)]
        if not varying.isdisjoint(sources):
            varying.update(node.outputs)
        if node.op in ("Slice", "StridedSlice") and node.inputs[1] in varying:
            node.attrs[CLAMPS] = True
