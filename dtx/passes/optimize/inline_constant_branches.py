"""TODO"""

from dtx.analysis.shapes.inference import taken_branch
from dtx.ir import Function, Graph, Node, Value
from dtx.ir.editing import replace_uses
from dtx.passes.context import PassContext


def inline_constant_branches(function: Function, context: PassContext) -> None:
    graph = function.graph
    if _run(graph):
        context.invalidate_shapes(function)


def _run(graph: Graph) -> bool:
    replacements: dict[Value, Value] = {}

    def spliced(nodes: list[Node]) -> list[Node]:
        result = []
        for node in nodes:
            if branch := taken_branch(node):
                result += spliced(branch.nodes)
                replacements.update(zip(node.outputs, branch.results, strict=True))
                continue
            for region in node.regions:
                region.nodes = spliced(region.nodes)
            result.append(node)
        return result

    count = sum(1 for _ in graph.walk())
    graph.nodes = spliced(graph.nodes)
    replace_uses(graph, replacements)
    return sum(1 for _ in graph.walk()) < count
