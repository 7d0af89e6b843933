"""TODO"""

from dtx.ir import Function, Node
from dtx.passes.context import PassContext
from dtx.rules import declare
from dtx.rules.binding import bind


def fold_constants(function: Function, context: PassContext) -> None:
    graph = function.graph
    analysis = context.annotations[function]
    context.before_folding[function] = [value for node in graph.walk() for value in node.outputs]
    for each in graph.graphs():
        nodes = []
        for node in each.nodes:
            if (
                node.is_constant
                or not node.outputs
                or not all(value.is_known for value in node.outputs)
            ):
                nodes.append(node)
                continue
            for value in node.outputs:
                attrs = {"value": value.constant, "dtype": value.dtype}
                value.producer = constant = Node(
                    value.name.replace(":", "_"), "Const", [], attrs, [value]
                )
                analysis.factors[constant] = bind(declare(constant), constant)
                constant.requirements, constant.compiled = node.requirements, node.compiled
                nodes.append(constant)
        each.nodes = nodes
