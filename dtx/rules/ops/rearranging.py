"""Joining, splitting, padding, repeating and reordering. Each result is a list of runs of its operand's indices."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from dtx.emit import Ref
from dtx.ir import Dim, Node, Requirement, dims, requirements
from dtx.rules.declaration import UNSPLIT, UNUSED, CannotShard, Entry, Resized, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import (
    axes_in,
    axis_in,
    axis_of,
    elements,
    integers,
    labels,
    rebuilt,
    replaced,
)
from dtx.rules.helpers.stacks import unstacking
from dtx.rules.helpers.windows import overhang
from dtx.rules.traits import Trait, is_weight, mark
from dtx.sharding import Run
from dtx.spmd import Label, Sharded


def _portion(runs: Sequence[Run], block: Run) -> list[Run]:
    """The part of a sequence of runs that a block of their concatenation holds."""
    parts, offset = [], block.start
    for run in runs:
        inside = Run(offset, block.count).within(Run(0, run.count))
        parts += (
            [Run(run.start + inside.start * run.step, inside.count, run.step)]
            if inside.count != 0
            else []
        )
        offset -= run.count
    return parts


def _remap(op: Expansion, value: Sharded, sequences: Mapping[int, Sequence[Run]]) -> Sharded:
    """Along each split dimension, give every block its part of a sequence of the operand's indices."""
    wanted = {
        dim: (
            dim,
            [
                _portion(runs, block)
                for block in op.blocks(dim, dims.total(run.count for run in runs))
            ],
        )
        for dim, runs in sequences.items()
        if op.axes(dim)
    }
    return op.fetch(value, wanted)


def _remapping(
    node: Node,
    sequences: Mapping[int, Sequence[Run]],
    rest: Callable[[Local, list[int]], list[Ref]],
) -> Rule:
    """`rest` applies the op along the given dimensions, which are those that are not split."""
    value = node.inputs[0]

    def remapped(device: Local) -> list[Ref]:
        return rest(device, [dim for dim in sequences if not device.axes(dim)])

    def expand(op: Expansion) -> Sequence[Sharded]:
        return op.local(remapped, [_remap(op, op.given[0], sequences)])

    resized: dict[int, Entry] = {
        d: Resized(d, dims.total(run.count for run in runs)) for d, runs in sequences.items()
    }
    entries = replaced(labels(value), resized)
    return Rule([entries], [entries], special=list(sequences), expand=expand, emit_hooks=[remapped])


def _pairs(items: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    return list(zip(items[::2], items[1::2], strict=True))


def _margins(amounts: Iterable[Sequence[Dim]], what: str = "a padding") -> list[Requirement]:
    return [requirements.not_negative(amount, what) for pair in amounts for amount in pair]


@rule("ReverseV2")
def reverse(node: Node) -> Rule:
    value = node.inputs[0]
    sequences = {
        dim: [Run(value.dims[dim] - 1, value.dims[dim], -1)]
        for dim in axes_in(node.inputs[1], value.rank)
    }
    return _remapping(node, sequences, lambda device, axes: device.same(device.inputs[0], axes))


@rule("Roll")
def roll(node: Node) -> Rule:
    value, shifts = node.inputs[0], dict[int, Dim]()
    for axis, shift in zip(integers(node.inputs[2]), elements(node.inputs[1]), strict=True):
        dim = axis_in(axis, value.rank)
        shifts[dim] = (shifts.get(dim, 0) + shift) % dims.maximum(value.dims[dim], 1)
    sequences = {
        dim: [Run(value.dims[dim] - s, s), Run(0, value.dims[dim] - s)]
        for dim, s in shifts.items()
        if s != 0
    }

    def rest(device: Local, axes: list[int]) -> list[Ref]:
        return (
            device.same(device.inputs[0], [shifts[dim] for dim in axes], axes)
            if axes
            else [device.inputs[0]]
        )

    declared = _remapping(node, sequences, rest)
    declared.fails_on_empty = True
    declared.emit = lambda device: rest(device, list(sequences))
    return declared


@rule("MirrorPad")
def mirror_pad(node: Node) -> Rule:
    value, edge = node.inputs[0], int(node.attrs["mode"] == "REFLECT")
    amounts = _pairs(elements(node.inputs[1]))
    sequences = {
        dim: [Run(before - 1 + edge, before, -1), Run(0, size), Run(size - 1 - edge, after, -1)]
        for dim, (size, (before, after)) in enumerate(zip(value.dims, amounts, strict=True))
        if (before, after) != (0, 0)
    }

    def rest(device: Local, axes: list[int]) -> list[Ref]:
        paddings = [pair if dim in axes else (0, 0) for dim, pair in enumerate(amounts)]
        return [device.op("Reshape", device.same(device.inputs[0], paddings)[0], device.shape())]

    declared = _remapping(node, sequences, rest)
    limits = (
        (dims.maximum(*pair), size - edge) for pair, size in zip(amounts, value.dims, strict=True)
    )
    declared.requires = _margins(amounts) + [
        requirements.at_most(*each, "it cannot mirror more than there is") for each in limits
    ]
    declared.fails_on_empty = True
    return declared


@rule("MirrorPadGrad")
def mirror_pad_gradient(node: Node) -> Rule:
    value, amounts = node.inputs[0], enumerate(_pairs(elements(node.inputs[1])))
    padded: dict[int, Entry] = {
        dim: Unsplit(value.dims[dim] - a - b) for dim, (a, b) in amounts if (a, b) != (0, 0)
    }
    return Rule(
        [replaced(labels(value), padded)],
        [replaced(labels(value), padded)],
        fails_on_empty=True,
        fails=True,
    )


@rule("Pad PadV2")
def pad(node: Node) -> Rule:
    value = node.inputs[0]
    amounts = {
        dim: pair for dim, pair in enumerate(_pairs(elements(node.inputs[1]))) if pair != (0, 0)
    }
    sizes = {dim: value.dims[dim] + before + after for dim, (before, after) in amounts.items()}

    def shifted(dim: int, block: Run) -> Run:
        return Run(block.start - amounts[dim][0], block.count)

    def at_edges(device: Local) -> list[Ref]:
        own = {
            dim: overhang(shifted(dim, device.range(dim, size)), value.dims[dim])
            for dim, size in sizes.items()
        }
        return device.changed({1: [own.get(dim, [0, 0]) for dim in range(value.rank)]})

    def expand(op: Expansion) -> Sequence[Sharded]:
        wanted = {
            dim: (
                dim,
                [
                    [shifted(dim, block).within(Run(0, value.dims[dim]))]
                    for block in op.blocks(dim, size)
                ],
            )
            for dim, size in sizes.items()
            if op.axes(dim)
        }
        return op.local(at_edges, {**op.given, 0: op.fetch(op.given[0], wanted)})

    entries = replaced(labels(value), {dim: Resized(dim, size) for dim, size in sizes.items()})
    return Rule(
        [entries],
        [entries],
        special=list(sizes),
        expand=expand,
        emit_hooks=[at_edges],
        requires=_margins(amounts.values()),
    )


@rule("Tile")
def tile(node: Node) -> Rule:
    value, multiples = node.inputs[0], elements(node.inputs[1])
    source, result, repeated = labels(value), labels(value), {}
    for dim, (size, times) in enumerate(zip(value.dims, multiples, strict=True)):
        if times == 1 or times == size // dims.maximum(
            size, 1
        ):  # The second is how gradients write 1.
            multiples[dim] = 1
        elif size == 1 or not isinstance(times, int):
            source[dim], result[dim] = (
                UNSPLIT,
                Resized(dim, times) if size == 1 else Unsplit(size * times),
            )
        else:
            source[dim] = result[dim] = Resized(dim, size * times)
            repeated[dim] = times

    def is_gathered(op: Expansion | Local, dim: int) -> bool:
        """A block that holds more than one copy is sent one, and repeats it itself."""
        return repeated[dim] > op.mesh.ways(op.axes(dim))

    def emit(device: Local) -> list[Ref]:
        block, split = device.inputs[0], [dim for dim in repeated if device.axes(dim)]
        for dim in (dim for dim in split if is_gathered(device, dim)):
            own = device.range(dim, value.dims[dim] * repeated[dim])
            indices = device.op(
                "FloorMod",
                device.op("Range", own.start, own.stop, 1),
                dims.maximum(value.dims[dim], 1),
            )
            block = device.op("GatherV2", block, indices, dim)
        pairs = enumerate(zip(value.dims, multiples, strict=True))
        own_multiples = [
            1 if d in split or m == 1 else device.shape()[d] if size == 1 else m
            for d, (size, m) in pairs
        ]
        return device.same(block, own_multiples)

    def expand(op: Expansion) -> Sequence[Sharded]:
        wanted = {
            dim: (
                dim,
                [
                    [run] if is_gathered(op, dim) else _portion([run] * repeated[dim], block)
                    for block in blocks
                ],
            )
            for dim, run in ((dim, Run(0, value.dims[dim])) for dim in repeated if op.axes(dim))
            for blocks in [op.blocks(dim, run.count * repeated[dim])]
        }
        return op.local(None, [op.fetch(op.given[0], wanted)])

    operands, requires = [source, rebuilt(node.inputs[1])], _margins([multiples], "a multiple")
    return Rule(
        operands, [result], emit=emit, special=list(repeated), expand=expand, requires=requires
    )


@rule("Concat ConcatV2")
def concat(node: Node) -> Rule:
    first = int(node.op == "Concat")
    parts = node.inputs[first : len(node.inputs) - 1 + first]
    axis = axis_of(node.inputs[0 if first else -1], parts[0].rank)
    sizes, entries = (
        [part.dims[axis] if axis < part.rank else 0 for part in parts],
        labels(parts[0]),
    )
    if (
        len(set(sizes)) == 1 and sizes[0] != 1
    ):  # Equal parts stay where they are: the result is split in groups.
        result = replaced(entries, {axis: ("part", axis)})
        return Rule(
            [*[None] * first, *[entries] * len(parts)],
            [result],
            {"part": len(parts)},
            unsplit=["part"],
        )

    def expand(op: Expansion) -> Sequence[Sharded]:
        operands, blocks = dict(op.given), op.blocks(axis, dims.total(sizes))
        for at, size in enumerate(sizes):
            offset = dims.total(sizes[:at])
            wanted = [
                [Run(block.start - offset, block.count).within(Run(0, size))] for block in blocks
            ]
            operands[first + at] = op.fetch(operands[first + at], {axis: (axis, wanted)})
        return op.local(None, operands)

    entries = replaced(entries, {axis: Resized(axis, dims.total(sizes))})
    return Rule(
        [*[None] * first, *[entries] * len(parts)], [entries], special=[axis], expand=expand
    )


mark("SplitV", Trait.TRUSTS_AXIS)


@rule("Split SplitV")
def split(node: Node) -> Rule:
    is_even, count = node.op == "Split", len(node.outputs)
    value = node.inputs[int(is_even)]
    axis = axis_of(node.inputs[0 if is_even else 2], value.rank)
    size, entries = value.dims[axis], labels(value)
    sizes = [size // count] * count if is_even else elements(node.inputs[1])
    flags = [dims.clamp(-each, 0, 1) for each in sizes]  # One size may be -1, for what remains.
    requires = [
        requirements.at_most(
            -1, dims.total(dims.minimum(each, 0) for each in sizes), "one size at most may be -1"
        )
    ]
    rest = size - dims.total(sizes)
    sizes = [each + flag * rest for each, flag in zip(sizes, flags, strict=True)]
    requires.append(
        requirements.equal(
            size, dims.total(sizes), f"its operand must split into {count} such parts"
        )
    )

    def operands(dims_of_value: list[Entry]) -> list[list[Entry] | None]:
        return [None, dims_of_value] if is_even else [dims_of_value]

    if set(sizes) == {1} and is_weight(value):
        return unstacking(node, int(is_even), axis, replaced(entries, {axis: Unsplit(1)}), requires)
    if len(set(sizes)) == 1 and sizes[0] != 1:  # A fused weight's groups become the parts.

        def emit(device: Local) -> list[Ref]:
            return device.changed({} if is_even else {1: [device.shape()[axis]] * count})

        parts: dict[Label, Dim] = {"part": count, axis: sizes[0]}
        return Rule(
            operands(replaced(entries, {axis: ("part", axis)})),
            [entries] * count,
            parts,
            emit=emit,
            requires=requires,
        )

    def piece(device: Local) -> Ref:
        return device.inputs[0]

    def expand(op: Expansion) -> list[Sharded]:
        runs = [Run(dims.total(sizes[:at]), each) for at, each in enumerate(sizes)]
        pieces = [_remap(op, op.given[int(is_even)], {axis: [run]}) for run in runs]
        return [op.local(piece, [each], [op.result(at)])[0] for at, each in enumerate(pieces)]

    results = [replaced(entries, {axis: Resized(axis, each)}) for each in sizes]
    return Rule(
        operands(results[0]),
        results,
        special=[axis],
        expand=expand,
        emit_hooks=[piece],
        requires=requires,
    )


@rule("SpaceToBatchND BatchToSpaceND")
def space_and_batch(node: Node) -> Rule:
    """A dilated convolution is often written with these two around a plain one."""
    value, to_batch = node.inputs[0], node.op == "SpaceToBatchND"
    block_shape = list(
        integers(node.inputs[1])
    )  # Written anew, since a graph loads only if its length is known.
    steps = dict(enumerate(block_shape, 1))
    amounts = dict(enumerate(_pairs(elements(node.inputs[2])), 1))
    if not steps:
        raise CannotShard("it has no block dimensions")
    phases = dims.product(steps.values())
    sizes = {
        dim: (value.dims[dim] + sum(amounts[dim])) // step
        if to_batch
        else value.dims[dim] * step - sum(amounts[dim])
        for dim, step in steps.items()
    }

    def plan(dim: int, block: Run) -> tuple[Run, list[Dim]]:
        """The operand's rows for a block of the result, and that block's own paddings or crops."""
        step, before = steps[dim], amounts[dim][0]
        if to_batch:
            rows = Run(block.start * step - before, block.count * step)
            return rows.within(Run(0, value.dims[dim])), overhang(rows, value.dims[dim])
        first, last = (block.start + before) // step, dims.ceil_divide(block.stop + before, step)
        rows = Run(first, (last - first) * dims.minimum(block.count, 1))
        return rows, [block.start + before - first * step, last * step - block.stop - before]

    def windowed(device: Local) -> list[Ref]:
        split = [dim for dim in steps if device.axes(dim)]
        own = [
            plan(d, device.range(d, sizes[d]))[1] if d in split else list(amounts[d]) for d in steps
        ]
        return device.changed({1: block_shape, 2: own})

    def expand(op: Expansion) -> Sequence[Sharded]:
        wanted = {
            d: (d, [[plan(d, block)[0]] for block in op.blocks(d, sizes[d])])
            for d in steps
            if op.axes(d)
        }
        return op.local(
            windowed,
            {**op.given, 0: op.fetch(op.given[0], wanted, "Halo")},
            fails_on_empty=to_batch is False,
        )

    spread = replaced(labels(value), {dim: Resized(dim, size) for dim, size in sizes.items()})
    stacked = replaced(spread, {0: ("phase", 0)})
    parts: dict[Label, Dim] = {
        "phase": phases,
        0: value.dims[0] if to_batch else value.dims[0] // phases,
    }
    source, result = (spread, stacked) if to_batch else (stacked, spread)
    declared = Rule(
        [source, UNUSED], [result], parts, unsplit=["phase"], special=list(steps), expand=expand
    )
    declared.emit_hooks, declared.emit = [windowed], lambda device: device.changed({1: block_shape})
    padded = {dim: value.dims[dim] + sum(amounts[dim]) for dim in steps if to_batch}
    declared.requires = _margins(amounts.values(), "a padding or a crop")
    declared.requires += [
        requirements.multiple(size, steps[dim], "a padded size") for dim, size in padded.items()
    ]
    return declared
