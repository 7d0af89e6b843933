"""Taking a stacked weight apart. Each row is fetched by itself, so that an expert can stay where it lives."""

from collections.abc import Sequence

from dtx.ir import Dim, Node, Requirement
from dtx.rules.declaration import Dims, Resized, Rule
from dtx.rules.expansion import Expansion, reshaped
from dtx.rules.helpers.operands import labels, replaced
from dtx.sharding import Run
from dtx.spmd import Sharded


def fetch_row(op: Expansion, value: Sharded, axis: int, row: Dim) -> Sharded:
    return op.fetch(value, {axis: (axis, [[Run(row, 1)]] * op.mesh.ways(op.axes(axis)))})


def unstacking(
    node: Node, at: int, axis: int, result: Dims, requires: Sequence[Requirement]
) -> Rule:
    """For an op with one result for each row of an operand. Its other operands are needed whole."""

    def expand(op: Expansion) -> list[Sharded]:
        rows = (fetch_row(op, op.given[at], axis, row) for row in range(len(node.outputs)))
        return [
            op.local(reshaped, [row], [op.result(slot)], is_main=True)[0]
            for slot, row in enumerate(rows)
        ]

    stack = replaced(labels(node.inputs[at]), {axis: Resized(axis, node.inputs[at].dims[axis])})
    operands, results = [*[None] * at, stack], [result] * len(node.outputs)
    return Rule(
        operands, results, special=[axis], expand=expand, emit_hooks=[reshaped], requires=requires
    )
