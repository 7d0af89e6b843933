"""Reversing, rolling and repeating a tensor, and moving space into the batch. Along a split
dimension, each block of the result fetches the runs of the operand's indices that it is made of.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from dtx.emit import Ref
from dtx.ir import Dim, Node, Requirement, Value, dims, requirements
from dtx.rules.declaration import UNSPLIT, UNUSED, CannotShard, Entry, Resized, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import (
    axes_in,
    axis_in,
    elements,
    integers,
    labels,
    rebuilt,
    replaced,
)
from dtx.rules.helpers.windows import overhang
from dtx.sharding import IndexRun
from dtx.spmd import Label, Sharded


def fetch_for_blocks(
    op: Expansion,
    value: Sharded,
    result_sizes: Mapping[int, Dim],
    needed: Callable[[int, IndexRun], Sequence[IndexRun]],
    purpose: str = "Exchange",
) -> Sharded:
    """Brings each block of a result the indices of `value` that it is computed from.

    That is done along those dimensions of `result_sizes` that are split, each of which must be its
    own label. `needed` maps a dimension and a block of the result to runs of `value`'s indices.
    """
    wanted = {
        dim: (dim, [needed(dim, block) for block in op.blocks(dim, size)])
        for dim, size in result_sizes.items()
        if op.axes(dim)
    }
    return op.fetch(value, wanted, purpose)


def overlap(block: IndexRun, start: Dim, size: Dim) -> IndexRun:
    """The indices of a tensor that lie in `block` if the tensor is placed at `start`."""
    return IndexRun(block.start - start, block.count).intersect(IndexRun(0, size))


def _runs_in_block(runs: Sequence[IndexRun], block: IndexRun) -> list[IndexRun]:
    """The indices that one block of the concatenation of `runs` holds."""
    held = []
    start: Dim = 0
    for run in runs:
        inside = overlap(block, start, run.count)
        if inside.count != 0:
            held.append(IndexRun(run.start + inside.start * run.step, inside.count, run.step))
        start += run.count
    return held


def _lengths(sequences: Mapping[int, Sequence[IndexRun]]) -> dict[int, Dim]:
    return {dim: dims.total(run.count for run in runs) for dim, runs in sequences.items()}


def fetch_sequences(
    op: Expansion, value: Sharded, sequences: Mapping[int, Sequence[IndexRun]]
) -> Sharded:
    """Along each split dimension, gives each block its share of a sequence of `value`'s indices."""

    def needed(dim: int, block: IndexRun) -> list[IndexRun]:
        return _runs_in_block(sequences[dim], block)

    return fetch_for_blocks(op, value, _lengths(sequences), needed)


def rearrangement(
    node: Node,
    sequences: Mapping[int, Sequence[IndexRun]],
    apply_along: Callable[[Local, list[int]], list[Ref]],
) -> Rule:
    """The rule of an op whose result, along some dimensions, is a sequence of runs of its operand.

    A fetch does the op's work along the split dimensions. `apply_along` emits it for the others.
    """

    def along_unsplit_dims(device: Local) -> list[Ref]:
        return apply_along(device, [dim for dim in sequences if not device.axes(dim)])

    def expand(op: Expansion) -> Sequence[Sharded]:
        return op.local(along_unsplit_dims, [fetch_sequences(op, op.operands[0], sequences)])

    entries = resized_labels(node.inputs[0], _lengths(sequences))
    return Rule(
        [entries],
        [entries],
        expand_if_split=list(sequences),
        expand=expand,
        emit_hooks=[along_unsplit_dims],
    )


def resized_labels(value: Value, result_sizes: Mapping[int, Dim]) -> list[Entry]:
    """The labels of an operand and of a result that has other sizes along some dimensions."""
    return replaced(labels(value), {dim: Resized(dim, size) for dim, size in result_sizes.items()})


def amount_pairs(value: Value) -> list[tuple[Dim, Dim]]:
    """An operand of paddings or crops, as the amounts before and after each dimension."""
    amounts = elements(value)
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def none_negative(pairs: Iterable[tuple[Dim, Dim]], what: str) -> list[Requirement]:
    return [requirements.not_negative(amount, what) for pair in pairs for amount in pair]


@rule("ReverseV2")
def reverse(node: Node) -> Rule:
    value = node.inputs[0]
    sequences = {
        dim: [IndexRun(value.dims[dim] - 1, value.dims[dim], -1)]
        for dim in axes_in(node.inputs[1], value.rank)
    }
    return rearrangement(
        node, sequences, lambda device, axes: device.original_op(device.inputs[0], axes)
    )


@rule("Roll")
def roll(node: Node) -> Rule:
    value = node.inputs[0]
    shifts: dict[int, Dim] = {}
    for axis, shift in zip(integers(node.inputs[2]), elements(node.inputs[1]), strict=True):
        dim = axis_in(axis, value.rank)
        shifts[dim] = (shifts.get(dim, 0) + shift) % dims.maximum(value.dims[dim], 1)
    sequences = {
        dim: [IndexRun(value.dims[dim] - shift, shift), IndexRun(0, value.dims[dim] - shift)]
        for dim, shift in shifts.items()
        if shift != 0
    }

    def roll_along(device: Local, axes: list[int]) -> list[Ref]:
        if not axes:
            return [device.inputs[0]]
        return device.original_op(device.inputs[0], [shifts[dim] for dim in axes], axes)

    declared = rearrangement(node, sequences, roll_along)
    declared.fails_on_empty = True
    declared.emit = lambda device: roll_along(device, list(sequences))
    return declared


@rule("Tile")
def tile(node: Node) -> Rule:
    value = node.inputs[0]
    multiples = elements(node.inputs[1])
    operand = labels(value)
    result = labels(value)
    # The multiples of the dimensions along which a block of the result needs other blocks' data.
    repeats: dict[int, int] = {}
    broadcast_sizes: dict[Label, Dim] = {}
    for dim, (size, times) in enumerate(zip(value.dims, multiples, strict=True)):
        # Gradients write a multiple of 1 as size // max(size, 1).
        if times == 1 or times == size // dims.maximum(size, 1):
            multiples[dim] = 1
        elif size == 1:
            operand[dim] = UNSPLIT
            broadcast_sizes[dim] = times
        elif not isinstance(times, int):
            operand[dim] = UNSPLIT
            result[dim] = Unsplit(size * times)
        else:
            operand[dim] = result[dim] = Resized(dim, size * times)
            repeats[dim] = times
    result_sizes = {dim: value.dims[dim] * times for dim, times in repeats.items()}

    def repeats_locally(op: Expansion | Local, dim: int) -> bool:
        """A block that holds more than one copy is sent one, and repeats that itself."""
        return repeats[dim] > op.mesh.ways(op.axes(dim))

    def emit(device: Local) -> list[Ref]:
        block = device.inputs[0]
        split_dims = [dim for dim in repeats if device.axes(dim)]
        for dim in split_dims:
            if repeats_locally(device, dim):
                rows = device.range(dim, result_sizes[dim])
                positions = device.op("Range", rows.start, rows.stop, 1)
                indices = device.op("FloorMod", positions, dims.maximum(value.dims[dim], 1))
                block = device.op("GatherV2", block, indices, dim)
        local_multiples = list(multiples)
        for dim, size in enumerate(value.dims):
            if dim in split_dims:
                local_multiples[dim] = 1
            elif size == 1 and multiples[dim] != 1:
                local_multiples[dim] = device.shape()[dim]
        return device.original_op(block, local_multiples)

    def expand(op: Expansion) -> Sequence[Sharded]:
        def needed(dim: int, block: IndexRun) -> list[IndexRun]:
            one_copy = [IndexRun(0, value.dims[dim])]
            if repeats_locally(op, dim):
                return one_copy
            return _runs_in_block(one_copy * repeats[dim], block)

        return op.local(None, [fetch_for_blocks(op, op.operands[0], result_sizes, needed)])

    return Rule(
        [operand, rebuilt(node.inputs[1])],
        [result],
        sizes=broadcast_sizes,
        emit=emit,
        expand_if_split=list(repeats),
        expand=expand,
        requires=[requirements.not_negative(times, "a multiple") for times in multiples],
    )


class _BlockSource(NamedTuple):
    """What one block of the result of SpaceToBatchND or BatchToSpaceND is made of."""

    rows: IndexRun  # of the operand
    amounts: list[Dim]  # the block's own paddings or crops


@rule("SpaceToBatchND BatchToSpaceND")
def space_and_batch(node: Node) -> Rule:
    """A dilated convolution is often written as a plain one between these two ops.

    The label "phase" is a position within `block_shape`, which SpaceToBatchND moves to the batch.
    """
    value = node.inputs[0]
    to_batch = node.op == "SpaceToBatchND"
    # Each device gets this as a new constant, since a graph loads only if its length is known.
    block_shape = list(integers(node.inputs[1]))
    steps = dict(enumerate(block_shape, 1))
    amounts = dict(enumerate(amount_pairs(node.inputs[2]), 1))
    if not steps:
        raise CannotShard("it has no block dimensions")

    requires = none_negative(amounts.values(), "a padding or a crop")
    result_sizes: dict[int, Dim] = {}
    for dim, step in steps.items():
        if to_batch:
            padded = value.dims[dim] + sum(amounts[dim])
            requires.append(requirements.multiple(padded, step, "a padded size"))
            result_sizes[dim] = padded // step
        else:
            result_sizes[dim] = value.dims[dim] * step - sum(amounts[dim])

    def source_of(dim: int, block: IndexRun) -> _BlockSource:
        step = steps[dim]
        before, _ = amounts[dim]
        if to_batch:
            size = value.dims[dim]
            rows = IndexRun(block.start * step - before, block.count * step)
            return _BlockSource(rows.intersect(IndexRun(0, size)), overhang(rows, size))
        first = (block.start + before) // step
        stop = dims.ceil_divide(block.stop + before, step)
        rows = IndexRun(first, (stop - first) * dims.minimum(block.count, 1))
        crops = [block.start + before - first * step, stop * step - block.stop - before]
        return _BlockSource(rows, crops)

    def emit(device: Local) -> list[Ref]:
        return device.with_operands({1: block_shape})

    def windowed(device: Local) -> list[Ref]:
        local_amounts = []
        for dim in steps:
            if device.axes(dim):
                local_amounts.append(source_of(dim, device.range(dim, result_sizes[dim])).amounts)
            else:
                local_amounts.append(list(amounts[dim]))
        return device.with_operands({1: block_shape, 2: local_amounts})

    def expand(op: Expansion) -> Sequence[Sharded]:
        fetched = fetch_for_blocks(
            op,
            op.operands[0],
            result_sizes,
            lambda dim, block: [source_of(dim, block).rows],
            "Halo",
        )
        return op.local(windowed, {**op.operands, 0: fetched}, fails_on_empty=not to_batch)

    in_space = resized_labels(value, result_sizes)
    in_batch = replaced(in_space, {0: ("phase", 0)})
    operand, result = (in_space, in_batch) if to_batch else (in_batch, in_space)
    phases = dims.product(block_shape)
    batch = value.dims[0] if to_batch else value.dims[0] // phases
    sizes: dict[Label, Dim] = {"phase": phases, 0: batch}
    return Rule(
        [operand, UNUSED],
        [result],
        sizes=sizes,
        unsplit=["phase"],
        expand_if_split=list(steps),
        emit=emit,
        expand=expand,
        emit_hooks=[windowed],
        requires=requires,
    )
