"""Unstacks a tensor, such as the weights of all experts, along a dimension that may be split.

Each row is fetched by a step of its own, so that an expert can be placed where its row lives.
"""

from collections.abc import Sequence

from dtx.ir import Dim, Node, Requirement
from dtx.rules.declaration import Dims, Resized, Rule
from dtx.rules.expansion import Expansion, reshaped
from dtx.rules.helpers.operands import labels, replaced
from dtx.sharding import IndexRun
from dtx.spmd import Sharded


def fetch_row(op: Expansion, value: Sharded, axis: int, row: Dim) -> Sharded:
    """Bring every device one index of the dimension `axis`, whose label must be `axis` too."""
    blocks = op.mesh.ways(op.axes(axis))
    return op.fetch(value, {axis: (axis, [[IndexRun(row, 1)]] * blocks)})


def unstacking(
    node: Node, position: int, axis: int, result: Dims, requires: Sequence[Requirement]
) -> Rule:
    """The rule of an op that has a result for each index along `axis` of the operand at `position`.

    Each result has the entries `result`. The other operands are needed replicated.
    """

    def expand(op: Expansion) -> list[Sharded]:
        results: list[Sharded] = []
        for index in range(len(node.outputs)):
            row = fetch_row(op, op.operands[position], axis, index)
            results += op.local(reshaped, [row], [op.result(index)], is_main=True)
        return results

    stack = node.inputs[position]
    stack_entries = replaced(labels(stack), {axis: Resized(axis, stack.dims[axis])})
    return Rule(
        operands=[*[None] * position, stack_entries],
        results=[result] * len(node.outputs),
        expand_if_split=[axis],
        expand=expand,
        emit_hooks=[reshaped],
        requires=requires,
    )
