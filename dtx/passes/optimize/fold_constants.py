"""Turn each op whose results are all known into `Const`s, which may hold symbolic sizes.

Shape inference has already computed the values. Folding matters for more than speed: on a device,
`Shape(x)` would give the size of a block, and the model's arithmetic needs the global one.

    s = Shape(x)    ->    s = Const([x[0], 3])
"""

from dtx.ir import Function, Node
from dtx.ir.editing import producer_of, replace_nodes
from dtx.passes.context import PassContext
from dtx.rules import declare
from dtx.rules.binding import bind


def fold_constants(function: Function, context: PassContext) -> None:
    graph = function.graph
    factors = context.annotations[function].factors
    context.before_folding[function] = [value for node in graph.walk() for value in node.outputs]

    def fold(node: Node) -> list[Node] | None:
        if node.is_constant or not node.is_folded:
            return None
        constants = []
        for value in node.outputs:
            attrs = {"value": value.constant, "dtype": value.dtype}
            constant = producer_of(value, "Const", [], attrs, like=node)
            factors[constant] = bind(declare(constant), constant)
            constant.requirements = node.requirements
            constants.append(constant)
        return constants

    replace_nodes(graph, fold)
