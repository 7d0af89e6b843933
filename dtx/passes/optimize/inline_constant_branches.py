"""Replace an `If` or a `Case` by its only live branch, where the predicate is known while planning.

Exports are full of such branches: on a training flag, or on a shape that the spec fixes. The other
branch may not even have valid shapes, and the live one is partitioned better without a region
around it.

    y = If(true)
      then: Exp(x)      ->    y = Exp(x)
      else: Neg(x)
"""

from dtx.analysis.shapes.inference import taken_branch
from dtx.ir import Function, Node, Value
from dtx.ir.editing import replace_nodes, replace_uses
from dtx.passes.context import PassContext


def inline_constant_branches(function: Function, context: PassContext) -> None:
    replacements: dict[Value, Value] = {}

    def inlined(node: Node) -> list[Node] | None:
        branch = taken_branch(node)
        if branch is None:
            return None
        replacements.update(zip(node.outputs, branch.results, strict=True))
        replace_nodes(branch, inlined)
        return branch.nodes

    if replace_nodes(function.graph, inlined):
        replace_uses(function.graph, replacements)
        context.invalidate_shapes(function)
