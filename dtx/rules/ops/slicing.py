"""Slices, their gradients and assignments to them. Along a split dimension, only the chosen indices move."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dtx.emit import Ref
from dtx.ir import Dim, DType, Node, Requirement, Shape, Value, dims, requirements
from dtx.ir.dims import Expr
from dtx.rules.declaration import CannotShard, Entry, InvalidOperands, Resized, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local, reshaped, with_own_shape
from dtx.rules.helpers.operands import elements, integers, labels, rebuilt
from dtx.rules.traits import is_weight
from dtx.sharding import Need, Run, Sharding
from dtx.spmd import Compute, Primitive, Sharded
from dtx.tf.ops.xla import CLAMPS

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
_FAR = 2**48  # beyond every size, and far from overflowing
_MOST_DIMENSIONS = 8  # TensorFlow's StridedSlice takes more only where it need not copy, which depends on the block


def slice_items(
    attrs: Mapping[str, Any], begin: Sequence[Dim], end: Sequence[Dim], strides: Sequence[int]
) -> list[Any]:
    """A StridedSlice as the items of a Python subscript."""
    items: list[Any] = []
    for at, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        no_start, no_stop, is_ellipsis, is_new, is_index = (
            attrs[mask] >> at & 1 for mask in _MASKS
        )
        span = slice(None if no_start else start, None if no_stop else stop, step)
        items.append(Ellipsis if is_ellipsis else None if is_new else start if is_index else span)
    return items


def _bounds(value: Value) -> list[Dim]:
    """An end may be the lowest or the highest int64, to mean that there is none."""
    is_size = [
        isinstance(each, Expr) and (value.is_known or value.dtype != DType.int64)
        for each in elements(value)
    ]
    return [
        each if fits else dims.clamp(each, -_FAR, _FAR)
        for each, fits in zip(elements(value), is_size, strict=True)
    ]


def _from_start(index: Dim, size: Dim) -> Dim:
    return index + size * dims.clamp(-index, 0, 1)


def _run_of(span: slice, size: Dim) -> Run:
    step = span.step
    if step == 0:
        raise InvalidOperands("a stride must not be 0")
    # Each end is clamped on one side only: beyond the other, the count is 0 anyway.
    first, last = (0, size) if step > 0 else (size - 1, -1)
    inward, outward = (dims.maximum, dims.minimum) if step > 0 else (dims.minimum, dims.maximum)
    start = first if span.start is None else inward(_from_start(span.start, size), first)
    stop = last if span.stop is None else outward(_from_start(span.stop, size), last)
    return Run(
        start,
        dims.maximum(dims.ceil_divide((stop - start) * (1 if step > 0 else -1), abs(step)), 0),
        step,
    )


def _slides(runs: Collection[Run]) -> bool:
    """Whether only their starts depend on data. XLA would compile a Slice of that kind anew for each start."""
    return not dims.from_inputs(r.start for r in runs) and all(
        r.step == 1 and dims.from_inputs([r.count]) for r in runs
    )


@dataclass
class _Selection:
    """Which indices of a tensor a slice takes, and the labels of the two. A label is the tensor's dimension."""

    shape: Shape
    runs: dict[int, Run]  # for the dimensions that are not taken whole
    taken: list[Entry]
    requires: list[Requirement] = field(default_factory=list)

    @property
    def source(self) -> list[Entry]:
        return [
            Resized(dim, size) if dim in self.runs else dim for dim, size in enumerate(self.shape)
        ]

    @property
    def taken_shape(self) -> Shape:
        return tuple(
            self.shape[each] if isinstance(each, int) else getattr(each, "size", 1)
            for each in self.taken
        )

    @classmethod
    def strided(cls, node: Node, shape: Shape) -> _Selection:
        begin, end, strides = node.inputs[1:4]
        items = slice_items(node.attrs, _bounds(begin), _bounds(end), integers(strides))
        at = next((at for at, item in enumerate(items) if item is Ellipsis), len(items))
        missing = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
        if missing < 0:
            raise InvalidOperands(f"it has more indices than the {len(shape)} dimensions")
        selection, sizes = cls(shape, {}, []), iter(enumerate(shape))
        for item in [*items[:at], *[slice(None, None, 1)] * missing, *items[at + 1 :]]:
            if item is None:
                selection.taken.append(Unsplit(1))
                continue
            dim, size = next(sizes)
            if isinstance(item, slice):
                selection.add(dim, _run_of(item, size))
            elif CLAMPS in node.attrs:
                selection.runs[dim] = Run(dims.clamp(_from_start(item, size), 0, size - 1), 1)
                selection.requires.append(
                    requirements.not_empty(size, "a dimension that it indexes")
                )
            else:
                selection.runs[dim] = Run(_from_start(item, size), 1)
                inside = dims.minimum(size + item, size - 1 - item)
                selection.requires.append(
                    Requirement(inside, "an index must lie within its dimension", (item, size))
                )
        return selection

    def add(self, dim: int, run: Run) -> None:
        if run == Run(0, self.shape[dim]):
            self.taken.append(dim)
        else:
            self.runs[dim] = run
            self.taken.append(Resized(dim, run.count))

    def keep_rows_whole(self) -> None:
        """One row of a weight may be an expert, which is to stay where it lives, and not go to the first block."""
        self.taken = [
            Unsplit(1) if isinstance(each, Resized) and each.size == 1 else each
            for each in self.taken
        ]

    def is_dropped(self, dim: int) -> bool:
        return dim in self.runs and Resized(dim, self.runs[dim].count) not in self.taken

    def _unsplit(self, op: Expansion | Local) -> dict[int, Run]:
        return {dim: run for dim, run in self.runs.items() if not op.axes(dim)}

    def take(self, device: Local) -> Ref:
        unsplit = self._unsplit(device)
        if device.is_under_xla and _slides(unsplit.values()):
            runs = [
                unsplit.get(dim, Run(0, size)) for dim, size in enumerate(device.operand_shape())
            ]
            starts, counts = (
                device.ints(each, DType.int64)
                for each in zip(*((r.start, r.count) for r in runs), strict=True)
            )
            return device.op(
                "Reshape",
                device.op("XlaDynamicSlice", device.inputs[0], starts, counts),
                device.shape(),
            )
        return device.op(
            "Reshape", device.select(device.inputs[0], len(self.shape), unsplit), device.shape()
        )

    def expand(self, op: Expansion) -> Sequence[Sharded]:
        value, unsplit, wanted = op.given[0], self._unsplit(op), {}
        for dim, run in self.runs.items():
            blocks = (
                [Run(0, 1)] * len(op.blocks(dim))
                if self.is_dropped(dim)
                else op.blocks(dim, run.count)
            )
            if op.axes(dim):
                wanted[dim] = (
                    dim,
                    [[Run(run.start + b.start * run.step, b.count, run.step)] for b in blocks],
                )
        with op.builder.region() as trial:
            if unsplit:
                op.fetch(value, wanted)
        if not op.builder.traffic(trial):
            return op.local(self.take, [op.fetch(value, wanted)])
        # Split along the whole dimensions first, so that only what is chosen moves.
        shape = tuple(
            unsplit[dim].count if dim in unsplit else size for dim, size in enumerate(self.shape)
        )
        narrow = op.local(self.take, [value], [op.tensor(value.dtype, shape, value.sharding)])[0]
        return op.local(reshaped, [op.fetch(narrow, wanted)])

    def landing(self, dim: int, block: Run) -> tuple[Run, Run]:
        """The positions in the slice that fall into a block of the tensor, and where in the block, ascending."""
        run = self.runs[dim]
        if run.step < 0:
            run = Run(run.start + (run.count - 1) * run.step, run.count, -run.step)
        inside = run.within(block)
        first = (inside.start - run.start) // run.step
        positions = (
            Run(first, inside.count)
            if self.runs[dim].step > 0
            else Run(run.count - 1 - first, inside.count, -1)
        )
        return positions, Run(
            (inside.start - block.start) * dims.minimum(inside.count, 1), inside.count, run.step
        )

    def deliver(self, op: Expansion, part: Sharded) -> Sharded:
        """Bring each block of the tensor the elements of a slice-shaped `part` that land in it."""
        places = {
            entry.label if isinstance(entry, Resized) else entry: at
            for at, entry in enumerate(self.taken)
        }
        landings = {
            dim: [(self.landing(dim, b)[0],) for b in op.blocks(dim, self.shape[dim])]
            for dim in self.runs
        }
        needs = {dim: Need(op.axes(dim), tuple(runs)) for dim, runs in landings.items()}
        part = op.builder.nearest(
            part, {places[dim]: need for dim, need in needs.items() if dim in places}
        )
        sharding = Sharding(
            tuple(
                part.sharding.dims[places[d]] if d in places else () for d in range(len(self.shape))
            )
        )
        shape = tuple(
            self.runs[dim].count if dim in self.runs else size
            for dim, size in enumerate(self.shape)
        )
        dense = op.tensor(part.dtype, shape, sharding)
        op.builder.add(Compute(op.node, [part], [dense], Primitive.RESHAPE))
        return op.builder.exchange(dense, needs, "Exchange")

    def local_bounds(self, device: Local) -> tuple[list[Dim], list[Dim], list[int], dict[str, int]]:
        """Begin, end, strides and masks with which this device's block takes what `deliver` brought."""
        runs = [
            self.landing(dim, device.range(dim, size))[1] if dim in self.runs else Run(0, 0)
            for dim, size in enumerate(self.shape)
        ]
        whole = sum(1 << dim for dim in range(len(runs)) if dim not in self.runs)
        masks = dict.fromkeys(_MASKS, 0) | {"begin_mask": whole, "end_mask": whole}
        return (
            [run.start for run in runs],
            [run.stop for run in runs],
            [run.step for run in runs],
            masks,
        )


def row_taken(node: Node) -> tuple[int, int] | None:
    """The dimension and the index, if a StridedSlice takes one fixed index of one dimension and all of the others."""
    try:
        s = _Selection.strided(node, node.inputs[0].dims)
    except (CannotShard, InvalidOperands):
        return None
    if len(s.runs) != 1 or s.taken != [dim for dim in range(len(s.shape)) if dim not in s.runs]:
        return None
    ((dim, run),) = s.runs.items()
    row, size = run.start, s.shape[dim]
    return (
        (dim, row) if isinstance(row, int) and isinstance(size, int) and 0 <= row < size else None
    )


@rule("StridedSlice")
def strided_slice(node: Node) -> Rule:
    s = _Selection.strided(node, node.inputs[0].dims)
    if is_weight(node.inputs[0]):
        s.keep_rows_whole()
    declared = Rule(
        [s.source], [s.taken], special=list(s.runs), expand=s.expand, requires=s.requires
    )
    declared.emit_hooks = [s.take, reshaped]
    slides_in_xla = node.compiled and _slides(s.runs.values())
    if slides_in_xla or CLAMPS in node.attrs or len(s.shape) > _MOST_DIMENSIONS:
        declared.emit = s.take
    return declared


@rule("Slice")
def plain_slice(node: Node) -> Rule:
    runs, requires = [], []
    # With a size of -1, XLA pads the operand and does not move the start.
    clamps = CLAMPS in node.attrs and all(
        dims.at_most(0, count) for count in elements(node.inputs[2])
    )
    for size, start, count in zip(
        node.inputs[0].dims, *map(elements, node.inputs[1:]), strict=True
    ):
        if clamps:
            start = dims.maximum(dims.minimum(start, size - count), 0)
        runs.append(run := Run(start, count + (size - start + 1) * dims.clamp(-count, 0, 1)))
        requires += [
            requirements.not_negative(start, "its start"),
            requirements.at_most(-1, count, "a size must be -1 or more"),
            requirements.at_most(
                dims.maximum(start, run.stop), size, "it must not end beyond its operand"
            ),
        ]
    return slicing(node, runs, requires)


def slicing(node: Node, runs: Sequence[Run], requires: Sequence[Requirement]) -> Rule:
    """Of an op that takes a run of each dimension of its first operand, where its other operands say."""
    s = _Selection(node.inputs[0].dims, {}, [])
    for dim, run in enumerate(runs):
        s.add(dim, run)
    if is_weight(node.inputs[0]):
        s.keep_rows_whole()
    declared = Rule(
        [s.source, *map(rebuilt, node.inputs[1:])], [s.taken], emit=s.take, requires=requires
    )
    return replace(declared, special=list(s.runs), expand=s.expand, emit_hooks=[s.take, reshaped])


@rule("StridedSliceGrad")
def strided_slice_gradient(node: Node) -> Rule:
    s = _Selection.strided(node, tuple(elements(node.inputs[0])))

    def landed(device: Local) -> list[Ref]:
        begin, end, strides, masks = s.local_bounds(device)
        return device.same(device.shape(), begin, end, strides, device.inputs[0], **masks)

    def expand(op: Expansion) -> Sequence[Sharded]:
        return op.local(
            landed, [s.deliver(op, op.given[4])], fails_on_empty=True
        )  # XLA pads an empty part too far.

    operands = [rebuilt(node.inputs[0]), None, None, None, s.taken]
    declared = Rule(operands, [s.source], dict(enumerate(s.shape)), emit=with_own_shape(0))
    declared.requires = [*s.requires, *map(requirements.equal, s.taken_shape, node.inputs[4].dims)]
    return replace(declared, special=list(s.runs), expand=expand, emit_hooks=[landed])


@rule("TensorStridedSliceUpdate ResourceStridedSliceAssign")
def strided_slice_update(node: Node) -> Rule:
    target, part = node.inputs[0], node.inputs[4]
    s = _Selection.strided(node, target.dims)
    if s.taken_shape != part.shape:
        raise CannotShard("its value is broadcast over the slice")

    def landed(device: Local) -> list[Ref]:
        begin, end, strides, masks = s.local_bounds(device)
        return device.same(device.inputs[0], begin, end, strides, device.inputs[1], **masks)

    def expand(op: Expansion) -> Sequence[Sharded]:
        return op.local(landed, [op.given[0], s.deliver(op, op.given[4])])

    operands, results = [labels(target), None, None, None, s.taken], [s.source] * len(node.outputs)
    return Rule(
        operands,
        results,
        special=list(s.runs),
        expand=expand,
        emit_hooks=[landed],
        requires=s.requires,
    )
