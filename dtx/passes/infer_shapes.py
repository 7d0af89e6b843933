"""Give every tensor its global shape, and bind every op to its sharding rule.

Dynamic sizes become symbols, and what an op requires of them is proved or kept as a run-time check.
The work is in `analysis/shapes/`. This pass does it the first time, and again only if an earlier
pass has called `invalidate_shapes`.

    y: float32[*] = MatMul(x, w)    ->    y: float32[x[0], 8] = MatMul(x, w)
"""

from dtx.analysis.shapes.annotation import annotate
from dtx.analysis.shapes.ranks import forced_ranks
from dtx.ir import Function
from dtx.ir.instrumentation import verifies_each
from dtx.ir.verifier import Malformed
from dtx.passes.context import PassContext


def infer_shapes(function: Function, context: PassContext) -> None:
    if function not in context.annotations:
        _annotate(function, context)
        # An input of unknown rank may have only one rank that the ops accept.
        while forced := forced_ranks(function.graph):
            context.input_shapes = {**context.input_shapes, **forced}
            _annotate(function, context)
    elif function in context.stale:
        _annotate(function, context)
    elif verifies_each() and context.inferred_nodes[function] != _nodes(function):
        raise Malformed(
            "a pass since the last infer_shapes has changed the graph, and has not called "
            "context.invalidate_shapes"
        )


def _nodes(function: Function) -> list[tuple[object, ...]]:
    return [(node, node.op, *node.inputs) for node in function.graph.walk()]


def _annotate(function: Function, context: PassContext) -> None:
    inputs = {arg: context.input_shapes.get(arg, arg.declared) for arg in function.graph.args}
    context.annotations[function] = annotate(function, inputs)
    context.stale.discard(function)
    if verifies_each():
        context.inferred_nodes[function] = _nodes(function)
    # Inference gives these ops their checks back, which would keep them from being dead code.
    for node in context.fused_away:
        node.may_fail = False
        node.requirements = []
