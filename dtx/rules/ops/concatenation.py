"""Concatenating tensors along an axis, and splitting one into several. Where their sizes are equal,
the joined tensor is sharded in groups, and nothing moves.
"""

from collections.abc import Sequence

from dtx.emit import Ref
from dtx.ir import Dim, Node, Requirement, dims, requirements
from dtx.rules.declaration import ANY_REDUCER, Dims, Resized, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import axis_of, elements, labels, replaced
from dtx.rules.helpers.stacks import unstacking
from dtx.rules.ops.elementwise import pass_through
from dtx.rules.ops.rearranging import fetch_sequences, overlap
from dtx.rules.traits import Trait, is_weight, mark
from dtx.sharding import IndexRun
from dtx.spmd import Sharded

# The label that counts the equally large tensors within the joined dimension.
_GROUP = "part"

mark("SplitV", Trait.TRUSTS_AXIS)


def _form_groups(sizes: Sequence[Dim]) -> bool:
    """Whether tensors of these sizes can each be sharded as one group of the joined tensor."""
    return len(set(sizes)) == 1 and sizes[0] != 1


@rule("Concat ConcatV2", Trait.CONCATENATES)
def concat(node: Node) -> Rule:
    if node.op == "Concat":
        axis_operand, *values = node.inputs
        first_position = 1
    else:
        *values, axis_operand = node.inputs
        first_position = 0
    axis = axis_of(axis_operand, values[0].rank)
    sizes = [value.dims[axis] if axis < value.rank else 0 for value in values]
    entries = labels(values[0])

    def operands(value_labels: Dims) -> list[Dims | None]:
        return [*[None] * first_position, *[value_labels] * len(values)]

    if _form_groups(sizes):
        result = replaced(entries, {axis: (_GROUP, axis)})
        return Rule(
            operands(entries),
            [result],
            sizes={_GROUP: len(values)},
            unsplit=[_GROUP],
            linear=ANY_REDUCER,
        )

    def expand(op: Expansion) -> Sequence[Sharded]:
        fetched = dict(op.operands)
        blocks = op.blocks(axis, dims.total(sizes))
        start: Dim = 0
        for position, size in enumerate(sizes, first_position):
            wanted = [[overlap(block, start, size)] for block in blocks]
            fetched[position] = op.fetch(fetched[position], {axis: (axis, wanted)})
            start += size
        return op.local(None, fetched)

    resized = replaced(entries, {axis: Resized(axis, dims.total(sizes))})
    return Rule(
        operands(resized), [resized], expand_if_split=[axis], expand=expand, linear=ANY_REDUCER
    )


def _resolve_sizes(asked: Sequence[Dim], total: Dim) -> tuple[list[Dim], list[Requirement]]:
    """The sizes of a split's results, one of which may be asked for as -1, for what remains."""
    unclaimed = total - dims.total(asked)
    sizes = []
    for size in asked:
        is_negative = dims.clamp(-size, 0, 1)
        sizes.append(size + is_negative * unclaimed)
    sum_of_negatives = dims.total(dims.minimum(size, 0) for size in asked)
    text = f"its operand must split into {len(sizes)} results of these sizes"
    return sizes, [
        requirements.at_most(-1, sum_of_negatives, "one size at most may be -1"),
        requirements.equal(total, dims.total(sizes), text),
    ]


@rule("Split SplitV")
def split(node: Node) -> Rule:
    count = len(node.outputs)
    is_even = node.op == "Split"
    position, axis_position = (1, 0) if is_even else (0, 2)
    value = node.inputs[position]
    axis = axis_of(node.inputs[axis_position], value.rank)
    total = value.dims[axis]
    asked = [total // count] * count if is_even else elements(node.inputs[1])
    sizes, requires = _resolve_sizes(asked, total)
    entries = labels(value)

    def operands(value_labels: Dims) -> list[Dims | None]:
        return [*[None] * position, value_labels]

    if set(sizes) == {1} and is_weight(value):
        return unstacking(node, position, axis, replaced(entries, {axis: Unsplit(1)}), requires)

    def emit_groups(device: Local) -> list[Ref]:
        if is_even:
            return device.unchanged()
        return device.with_operands({1: [device.shape()[axis]] * count})

    if _form_groups(sizes):
        # Each group of the operand, as of a fused weight, becomes one result.
        return Rule(
            operands(replaced(entries, {axis: (_GROUP, axis)})),
            [entries] * count,
            sizes={_GROUP: count, axis: sizes[0]},
            emit=emit_groups,
            requires=requires,
        )

    def expand(op: Expansion) -> list[Sharded]:
        runs = [IndexRun(dims.total(sizes[:slot]), size) for slot, size in enumerate(sizes)]
        slices = [fetch_sequences(op, op.operands[position], {axis: [run]}) for run in runs]
        return [
            op.local(pass_through, [fetched], [op.result(slot)])[0]
            for slot, fetched in enumerate(slices)
        ]

    results = [replaced(entries, {axis: Resized(axis, size)}) for size in sizes]
    return Rule(
        operands(results[0]),
        results,
        expand_if_split=[axis],
        expand=expand,
        emit_hooks=[pass_through],
        requires=requires,
    )
