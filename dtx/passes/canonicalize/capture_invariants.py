"""TODO"""

from dtx.ir import Function
from dtx.ir.dtypes import DType
from dtx.ir.editing import drop_results, replace_uses
from dtx.ir.graph import Value
from dtx.ir.traversal import source
from dtx.passes.context import PassContext


def capture_invariants(function: Function, context: PassContext) -> None:
    """Let regions use an outer value directly where they only pass it through. Handles lose their copies."""
    graph = function.graph
    replacements: dict[Value, Value] = {}
    homes = {
        value: each for each in graph.graphs() for node in each.nodes for value in node.outputs
    }

    def origin(value: Value) -> Value:
        while (value := source(value)) in replacements:
            value = replacements[value]
        return value

    for node in graph.walk():
        if node.is_loop:
            condition, body = node.regions
            fixed = {at for at, arg in enumerate(body.args) if origin(body.results[at]) is arg}
            for at in fixed:
                replacements |= dict.fromkeys(
                    (condition.args[at], body.args[at], node.outputs[at]), node.inputs[at]
                )
            drop_results(node, fixed)
        elif node.regions:
            origins = [
                {origin(region.results[at]) for region in node.regions}
                for at in range(len(node.outputs))
            ]
            only = {at: found.pop() for at, found in enumerate(origins) if len(found) == 1}
            fixed = {at for at, value in only.items() if homes.get(value) not in node.regions}
            replacements |= {node.outputs[at]: only[at] for at in fixed}
            drop_results(node, fixed)
    copies = [node.outputs[0] for node in graph.walk() if node.is_copy]
    replace_uses(
        graph,
        replacements
        | {copy: origin(copy) for copy in copies if origin(copy).dtype == DType.resource},
    )
