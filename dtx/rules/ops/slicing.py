"""Slices, their gradients and assignments to them. Along a split dimension, only the chosen
elements move.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dtx.emit import Ref
from dtx.ir import Dim, DType, Node, Requirement, Shape, Value, dims, proofs, requirements
from dtx.ir.dims import Expr
from dtx.rules.declaration import (
    CannotShard,
    Entry,
    InvalidOperands,
    Resized,
    Rule,
    Unsplit,
    rule,
)
from dtx.rules.expansion import Expansion, Local, reshaped, with_own_shape
from dtx.rules.helpers.operands import elements, integers, labels, rebuilt
from dtx.rules.traits import is_weight
from dtx.sharding import BlockIndices, IndexRun, Sharding
from dtx.spmd import Compute, Primitive, Sharded
from dtx.tf.ops.xla import CLAMPS

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
# Beyond every size, and yet far from overflowing.
_MAX_BOUND = 2**48
# The StridedSlice kernel takes a higher rank only if it need not copy, which depends on the block.
_MAX_KERNEL_RANK = 8


def slice_items(
    attrs: Mapping[str, Any], begin: Sequence[Dim], end: Sequence[Dim], strides: Sequence[int]
) -> list[Any]:
    """A StridedSlice as the items of a Python subscript."""
    items: list[Any] = []
    for bit, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        no_start, no_stop, is_ellipsis, is_new_axis, is_index = (
            attrs[mask] >> bit & 1 for mask in _MASKS
        )
        if is_ellipsis:
            items.append(Ellipsis)
        elif is_new_axis:
            items.append(None)
        elif is_index:
            items.append(start)
        else:
            items.append(slice(None if no_start else start, None if no_stop else stop, step))
    return items


def _without_ellipsis(items: Sequence[Any], rank: int) -> list[Any]:
    """A subscript that has an item for every dimension."""
    missing = rank - len([item for item in items if item is not None and item is not Ellipsis])
    if missing < 0:
        raise InvalidOperands(f"it has more indices than the {rank} dimensions")
    position = items.index(Ellipsis) if Ellipsis in items else len(items)
    return [*items[:position], *[slice(None, None, 1)] * missing, *items[position + 1 :]]


def _bounds(value: Value) -> list[Dim]:
    """A slice's begins or ends, clamped if they may be the lowest or the highest int64.

    Those two stand for no bound at all, and would overflow in arithmetic on sizes.
    """
    are_expressions_small = value.is_known or value.dtype != DType.int64
    bounds = []
    for bound in elements(value):
        is_small = isinstance(bound, Expr) and are_expressions_small
        bounds.append(bound if is_small else dims.clamp(bound, -_MAX_BOUND, _MAX_BOUND))
    return bounds


def _from_start(index: Dim, size: Dim) -> Dim:
    """A negative index counts from the end."""
    is_negative = dims.clamp(-index, 0, 1)
    return index + size * is_negative


def _run_of(item: slice, size: Dim) -> IndexRun:
    """The indices that a Python slice takes of a dimension."""
    step = item.step
    if step == 0:
        raise InvalidOperands("a stride must not be 0")
    # Each end is clamped on one side only. Beyond the other side, the count is 0 anyway.
    if step > 0:
        start = 0 if item.start is None else dims.maximum(_from_start(item.start, size), 0)
        stop = size if item.stop is None else _from_start(item.stop, size)
        # The proof also sees that a size which was rounded down is no larger, as for frames.
        if not proofs.is_never_negative(size - stop):
            stop = dims.minimum(stop, size)
        distance = stop - start
    else:
        last = size - 1
        start = last if item.start is None else dims.minimum(_from_start(item.start, size), last)
        stop = -1 if item.stop is None else dims.maximum(_from_start(item.stop, size), -1)
        distance = start - stop
    return IndexRun(start, dims.maximum(dims.ceil_divide(distance, abs(step)), 0), step)


def _is_dynamic_slice(runs: Collection[IndexRun]) -> bool:
    """Whether only the starts depend on data. XLA would compile a Slice anew for each start."""
    if dims.from_inputs(run.start for run in runs):
        return False
    return all(run.step == 1 and dims.from_inputs([run.count]) for run in runs)


class _Overlap(NamedTuple):
    """The elements of a slice that lie in one block of the tensor, in the tensor's order."""

    in_slice: IndexRun
    in_block: IndexRun


@dataclass
class _Selection:
    """The indices that a slice takes of a tensor. Each label is a dimension of the tensor."""

    shape: Shape  # of the tensor
    # The indices along those dimensions of which the slice does not take everything.
    runs: dict[int, IndexRun] = field(default_factory=dict)
    slice_labels: list[Entry] = field(default_factory=list)
    requires: list[Requirement] = field(default_factory=list)

    @classmethod
    def strided(cls, node: Node, shape: Shape) -> _Selection:
        """From an op whose operands 1 to 3 and masks are those of a StridedSlice."""
        begin, end, strides = node.inputs[1:4]
        items = slice_items(node.attrs, _bounds(begin), _bounds(end), integers(strides))
        selection = cls(shape)
        dim = 0
        for item in _without_ellipsis(items, len(shape)):
            if item is None:
                selection.slice_labels.append(Unsplit(1))
                continue
            if isinstance(item, slice):
                selection.add_run(dim, _run_of(item, shape[dim]))
            else:
                selection._add_index(dim, item, clamps=CLAMPS in node.attrs)
            dim += 1
        return selection

    def add_run(self, dim: int, run: IndexRun) -> None:
        if run == IndexRun(0, self.shape[dim]):
            self.slice_labels.append(dim)
        else:
            self.runs[dim] = run
            self.slice_labels.append(Resized(dim, run.count))

    def _add_index(self, dim: int, index: Dim, clamps: bool) -> None:
        """Takes one index of a dimension, which the slice then lacks."""
        size = self.shape[dim]
        start = _from_start(index, size)
        if clamps:
            start = dims.clamp(start, 0, size - 1)
            self.requires.append(requirements.not_empty(size, "a dimension that it indexes"))
        else:
            margin = dims.minimum(size + index, size - 1 - index)
            text = "an index must lie within its dimension"
            self.requires.append(Requirement(margin, text, (index, size)))
        self.runs[dim] = IndexRun(start, 1)

    @property
    def tensor_labels(self) -> list[Entry]:
        return [
            Resized(dim, size) if dim in self.runs else dim for dim, size in enumerate(self.shape)
        ]

    @property
    def slice_shape(self) -> Shape:
        return tuple(
            self.shape[entry] if isinstance(entry, int) else getattr(entry, "size", 1)
            for entry in self.slice_labels
        )

    def _shape_after(self, runs: Mapping[int, IndexRun]) -> Shape:
        return tuple(
            runs[dim].count if dim in runs else size for dim, size in enumerate(self.shape)
        )

    def _unsplit_runs(self, op: Expansion | Local) -> dict[int, IndexRun]:
        return {dim: run for dim, run in self.runs.items() if not op.axes(dim)}

    def reading_rule(self, node: Node) -> Rule:
        """The rule of an op that gives this slice of its first operand."""
        if is_weight(node.inputs[0]):
            # One row of a weight may be an expert. It is to stay on its own devices, and would go
            # to the first block if its dimension were split.
            self.slice_labels = [
                Unsplit(1) if isinstance(entry, Resized) and entry.size == 1 else entry
                for entry in self.slice_labels
            ]
        return Rule(
            [self.tensor_labels],
            [self.slice_labels],
            expand_if_split=list(self.runs),
            expand=self._expand,
            emit_hooks=[self.take, reshaped],
            requires=self.requires,
        )

    def take(self, device: Local) -> Ref:
        """Slices a block along the unsplit dimensions. A fetch slices along the others."""
        block = device.inputs[0]
        unsplit = self._unsplit_runs(device)
        if device.is_under_xla and _is_dynamic_slice(unsplit.values()):
            shape = device.operand_shape()
            runs = [unsplit.get(dim, IndexRun(0, size)) for dim, size in enumerate(shape)]
            starts = device.ints([run.start for run in runs], DType.int64)
            counts = device.ints([run.count for run in runs], DType.int64)
            taken = device.op("XlaDynamicSlice", block, starts, counts)
        else:
            taken = device.select(block, len(self.shape), unsplit)
        return device.op("Reshape", taken, device.shape())

    def _needed(self, op: Expansion, dim: int) -> list[list[IndexRun]]:
        """For each block of the slice along a dimension, the tensor's indices that it holds."""
        run = self.runs[dim]
        if Resized(dim, run.count) in self.slice_labels:
            blocks = op.blocks(dim, run.count)
        else:
            # The slice is not split along this dimension, so every block needs its one index.
            blocks = [IndexRun(0, 1)] * op.mesh.ways(op.axes(dim))
        return [
            [IndexRun(run.start + block.start * run.step, block.count, run.step)]
            for block in blocks
        ]

    def _expand(self, op: Expansion) -> Sequence[Sharded]:
        value = op.operands[0]
        unsplit = self._unsplit_runs(op)
        wanted = {dim: (dim, self._needed(op, dim)) for dim in self.runs if op.axes(dim)}
        if not (unsplit and op.would_send(value, wanted)):
            return op.local(self.take, [op.fetch(value, wanted)])
        # Slice along the unsplit dimensions first, so that only the chosen elements move.
        narrowed = op.tensor(value.dtype, self._shape_after(unsplit), value.sharding)
        op.local(self.take, [value], [narrowed])
        return op.local(reshaped, [op.fetch(narrowed, wanted)])

    def _overlap(self, dim: int, block: IndexRun) -> _Overlap:
        run = self.runs[dim]
        is_reversed = run.step < 0
        if is_reversed:
            run = IndexRun(run.start + (run.count - 1) * run.step, run.count, -run.step)
        inside = run.intersect(block)
        first = (inside.start - run.start) // run.step
        if is_reversed:
            in_slice = IndexRun(run.count - 1 - first, inside.count, -1)
        else:
            in_slice = IndexRun(first, inside.count)
        start_in_block = (inside.start - block.start) * dims.minimum(inside.count, 1)
        return _Overlap(in_slice, IndexRun(start_in_block, inside.count, run.step))

    def deliver(self, op: Expansion, update: Sharded) -> Sharded:
        """Brings each block of the tensor the elements of a slice-shaped `update` that lie in it.

        The result has the tensor's rank.
        """
        slice_dim_of = {
            entry.label if isinstance(entry, Resized) else entry: slice_dim
            for slice_dim, entry in enumerate(self.slice_labels)
        }
        needs = {}
        for dim in self.runs:
            blocks = op.blocks(dim, self.shape[dim])
            runs = tuple((self._overlap(dim, block).in_slice,) for block in blocks)
            needs[dim] = BlockIndices(op.axes(dim), runs)
        slice_needs = {slice_dim_of[dim]: needs[dim] for dim in needs if dim in slice_dim_of}
        update = op.builder.cheapest_copy(update, slice_needs)
        splits = tuple(
            update.sharding.dims[slice_dim_of[dim]] if dim in slice_dim_of else ()
            for dim in range(len(self.shape))
        )
        full_rank = op.tensor(update.dtype, self._shape_after(self.runs), Sharding(splits))
        op.builder.add(Compute(op.node, [update], [full_rank], Primitive.RESHAPE))
        return op.builder.exchange(full_rank, needs, "Exchange")

    def write_block(self, device: Local, first_operand: Ref | Shape, update: Ref) -> list[Ref]:
        """Emits the op with the bounds at which a block takes the `update` from `deliver`."""
        runs = [IndexRun(0, 0)] * len(self.shape)
        untouched = 0
        for dim, size in enumerate(self.shape):
            if dim in self.runs:
                runs[dim] = self._overlap(dim, device.range(dim, size)).in_block
            else:
                untouched |= 1 << dim
        begin = [run.start for run in runs]
        end = [run.stop for run in runs]
        strides = [run.step for run in runs]
        masks = dict.fromkeys(_MASKS, 0) | {"begin_mask": untouched, "end_mask": untouched}
        return device.original_op(first_operand, begin, end, strides, update, **masks)


def constant_index_taken(node: Node) -> tuple[int, int] | None:
    """The dimension and the index, if all that a StridedSlice does is take one constant index."""
    if node.op != "StridedSlice":
        return None
    shape = node.inputs[0].dims
    try:
        selection = _Selection.strided(node, shape)
    except (CannotShard, InvalidOperands):
        return None
    if len(selection.runs) != 1:
        return None
    ((dim, run),) = selection.runs.items()
    if selection.slice_labels != [other for other in range(len(shape)) if other != dim]:
        return None
    row = run.start
    size = shape[dim]
    if isinstance(row, int) and isinstance(size, int) and 0 <= row < size:
        return dim, row
    return None


@rule("StridedSlice")
def strided_slice(node: Node) -> Rule:
    value = node.inputs[0]
    selection = _Selection.strided(node, value.dims)
    declared = selection.reading_rule(node)
    would_recompile = node.compiled and _is_dynamic_slice(selection.runs.values())
    if would_recompile or CLAMPS in node.attrs or value.rank > _MAX_KERNEL_RANK:
        declared.emit = selection.take
    return declared


@rule("Slice")
def plain_slice(node: Node) -> Rule:
    value, begin, size_operand = node.inputs
    starts = elements(begin)
    counts = elements(size_operand)
    # With a size of -1, XLA pads the operand and does not move the start.
    clamps = CLAMPS in node.attrs and all(dims.at_most(0, count) for count in counts)
    runs = []
    requires = []
    for size, start, count in zip(value.dims, starts, counts, strict=True):
        if clamps:
            start = dims.maximum(dims.minimum(start, size - count), 0)
        # A size of -1 stands for all that remains.
        is_negative = dims.clamp(-count, 0, 1)
        run = IndexRun(start, count + (size - start + 1) * is_negative)
        runs.append(run)
        furthest = dims.maximum(start, run.stop)
        requires += [
            requirements.not_negative(start, "its start"),
            requirements.at_most(-1, count, "a size must be -1 or more"),
            requirements.at_most(furthest, size, "it must not end beyond its operand"),
        ]
    return slice_rule(node, runs, requires)


def slice_rule(node: Node, runs: Sequence[IndexRun], requires: Sequence[Requirement]) -> Rule:
    """The rule of an op that takes these runs of its first operand, as its other operands say."""
    selection = _Selection(node.inputs[0].dims, requires=list(requires))
    for dim, run in enumerate(runs):
        selection.add_run(dim, run)
    declared = selection.reading_rule(node)
    declared.operands = [*declared.operands, *map(rebuilt, node.inputs[1:])]
    declared.emit = selection.take
    return declared


@rule("StridedSliceGrad")
def strided_slice_gradient(node: Node) -> Rule:
    shape = tuple(elements(node.inputs[0]))
    selection = _Selection.strided(node, shape)

    def write_into_zeros(device: Local) -> list[Ref]:
        return selection.write_block(device, device.shape(), device.inputs[0])

    def expand(op: Expansion) -> Sequence[Sharded]:
        upstream = selection.deliver(op, op.operands[4])
        # XLA pads an empty operand too far.
        return op.local(write_into_zeros, [upstream], fails_on_empty=True)

    has_slice_shape = map(requirements.equal, selection.slice_shape, node.inputs[4].dims)
    return Rule(
        [rebuilt(node.inputs[0]), None, None, None, selection.slice_labels],
        [selection.tensor_labels],
        sizes=dict(enumerate(shape)),
        emit=with_own_shape(0),
        expand_if_split=list(selection.runs),
        expand=expand,
        emit_hooks=[write_into_zeros],
        requires=[*selection.requires, *has_slice_shape],
    )


@rule("TensorStridedSliceUpdate ResourceStridedSliceAssign")
def strided_slice_update(node: Node) -> Rule:
    target = node.inputs[0]
    selection = _Selection.strided(node, target.dims)
    if selection.slice_shape != node.inputs[4].shape:
        raise CannotShard("its value is broadcast over the slice")

    def write_into_block(device: Local) -> list[Ref]:
        return selection.write_block(device, device.inputs[0], device.inputs[1])

    def expand(op: Expansion) -> Sequence[Sharded]:
        return op.local(write_into_block, [op.operands[0], selection.deliver(op, op.operands[4])])

    return Rule(
        [labels(target), None, None, None, selection.slice_labels],
        [selection.tensor_labels] * len(node.outputs),
        expand_if_split=list(selection.runs),
        expand=expand,
        emit_hooks=[write_into_block],
        requires=selection.requires,
    )
