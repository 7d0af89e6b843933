"""In code that the original compiles, mark the slices whose start XLA clamps.

If XLA knows a slice's start while it compiles, it refuses a slice that does not fit. It treats a
function's arguments as constants to that end. A value that a loop carries cannot be a constant, so
a start that depends on one gives a dynamic slice, whose start is moved until the slice fits. The
expanded model has other functions than the original, so the choice is recorded here.

    body(i)                           body(i)
      y = Slice(x, i, size)     ->      y = Slice(x, i, size) {_dtx_clamps=True}
"""

from dtx.ir import Function, Graph, Value
from dtx.passes.context import PassContext
from dtx.tf.ops.xla import CLAMPS

# XLA knows their results whatever their operands' elements are.
_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank", "TensorListLength")


def mark_clamping_slices(function: Function, context: PassContext) -> None:
    _mark(function.graph, set())


def _mark(graph: Graph, dynamic: set[Value]) -> None:
    """`dynamic` collects the tensors that XLA cannot know while it compiles."""
    for node in graph.nodes:
        if node.is_loop and node.compiled:
            dynamic.update(node.outputs, *(region.args for region in node.regions))
        for region in node.regions:
            _mark(region, dynamic)
        if not node.compiled or node.op in _SHAPE_OPS:
            continue
        sources = [*node.inputs, *(value for region in node.regions for value in region.results)]
        if not dynamic.isdisjoint(sources):
            dynamic.update(node.outputs)
        if node.op in ("Slice", "StridedSlice") and node.inputs[1] in dynamic:
            node.attrs[CLAMPS] = True
