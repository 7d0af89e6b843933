"""Padding with a constant or with a mirror image. Along a split dimension, the elements shift to
the blocks of the padded tensor.
"""

from collections.abc import Sequence

from dtx.emit import Ref
from dtx.ir import Dim, Node, dims, requirements
from dtx.rules.declaration import Entry, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import labels, replaced
from dtx.rules.helpers.windows import overhang
from dtx.rules.ops.rearranging import (
    amount_pairs,
    fetch_for_blocks,
    none_negative,
    overlap,
    rearrangement,
    resized_labels,
)
from dtx.sharding import IndexRun
from dtx.spmd import Sharded


def _paddings_by_dim(node: Node) -> dict[int, tuple[Dim, Dim]]:
    """The amounts before and after each dimension that is padded at all."""
    return {dim: pair for dim, pair in enumerate(amount_pairs(node.inputs[1])) if pair != (0, 0)}


@rule("Pad PadV2")
def pad(node: Node) -> Rule:
    value = node.inputs[0]
    paddings = _paddings_by_dim(node)
    sizes = {dim: value.dims[dim] + before + after for dim, (before, after) in paddings.items()}

    def needed(dim: int, block: IndexRun) -> list[IndexRun]:
        before, _ = paddings[dim]
        return [overlap(block, before, value.dims[dim])]

    def pad_at_edges(device: Local) -> list[Ref]:
        local_paddings: list[Sequence[Dim]] = [(0, 0)] * value.rank
        for dim, (before, _) in paddings.items():
            block = device.range(dim, sizes[dim])
            local_paddings[dim] = overhang(
                IndexRun(block.start - before, block.count), value.dims[dim]
            )
        return device.with_operands({1: local_paddings})

    def expand(op: Expansion) -> Sequence[Sharded]:
        fetched = fetch_for_blocks(op, op.operands[0], sizes, needed)
        return op.local(pad_at_edges, {**op.operands, 0: fetched})

    entries = resized_labels(value, sizes)
    return Rule(
        [entries],
        [entries],
        expand_if_split=list(sizes),
        expand=expand,
        emit_hooks=[pad_at_edges],
        requires=none_negative(paddings.values(), "a padding"),
    )


@rule("MirrorPad")
def mirror_pad(node: Node) -> Rule:
    value = node.inputs[0]
    # REFLECT leaves the element at the edge out of the mirror image, and SYMMETRIC repeats it.
    skipped = 1 if node.attrs["mode"] == "REFLECT" else 0
    paddings = amount_pairs(node.inputs[1])
    requires = none_negative(paddings, "a padding")
    sequences = {}
    for dim, (size, (before, after)) in enumerate(zip(value.dims, paddings, strict=True)):
        widest = dims.maximum(before, after)
        requires.append(
            requirements.at_most(widest, size - skipped, "it cannot mirror more than there is")
        )
        if (before, after) != (0, 0):
            leading = IndexRun(before - 1 + skipped, before, -1)
            trailing = IndexRun(size - 1 - skipped, after, -1)
            sequences[dim] = [leading, IndexRun(0, size), trailing]

    def pad_along(device: Local, axes: list[int]) -> list[Ref]:
        local_paddings = [pair if dim in axes else (0, 0) for dim, pair in enumerate(paddings)]
        padded = device.original_op(device.inputs[0], local_paddings)[0]
        return [device.op("Reshape", padded, device.shape())]

    declared = rearrangement(node, sequences, pad_along)
    declared.requires = requires
    declared.fails_on_empty = True
    return declared


@rule("MirrorPadGrad")
def mirror_pad_gradient(node: Node) -> Rule:
    """The padded dimensions are not split."""
    value = node.inputs[0]
    unpadded: dict[int, Entry] = {
        dim: Unsplit(value.dims[dim] - before - after)
        for dim, (before, after) in _paddings_by_dim(node).items()
    }
    entries = replaced(labels(value), unpadded)
    return Rule([entries], [entries], fails_on_empty=True, may_fail=True)
