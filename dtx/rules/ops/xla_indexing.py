"""XLA's dynamic slices, updates, gathers and scatters. Along a split dimension, each device serves
the indices that lie in its block.
"""

from collections.abc import Collection, Mapping, Sequence

from dtx.emit import Operand, Ref
from dtx.ir import HALVES, Dim, DType, Node, Requirement, Shape, Value, dims, requirements
from dtx.ir.dtypes import negative_zero
from dtx.rules.declaration import UNSPLIT, Entry, InvalidOperands, Resized, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import (
    dimension_numbers,
    elements,
    labels,
    named,
    rebuilt,
    replaced,
    single_labels,
)
from dtx.rules.helpers.xla_semantics import clamped_to
from dtx.rules.ops.gathering import lookup_reducers
from dtx.rules.ops.rearranging import fetch_for_blocks, overlap
from dtx.rules.ops.slicing import slice_rule
from dtx.rules.traits import Trait
from dtx.sharding import IndexRun, Reducer
from dtx.spmd import Sharded
from dtx.tf import protos
from dtx.tf.ops.xla import COMBINER


def _int64(device: Local, numbers: Dim | Sequence[Dim]) -> Ref:
    return device.ints(numbers, DType.int64)


def _last_starts(shape: Sequence[Dim], window: Sequence[Dim]) -> list[Dim]:
    """The highest start along each dimension at which a window fits into a shape."""
    return [size - width for size, width in zip(shape, window, strict=True)]


def _fits(window: Sequence[Dim], shape: Shape, what: str) -> list[Requirement]:
    return [
        requirements.at_most(width, size, f"the {what} must fit its operand")
        for width, size in zip(window, shape, strict=True)
    ]


class _Window:
    """The box of the first operand that a dynamic slice reads, or a dynamic update writes.

    XLA clamps the start so that the window fits. Along a dimension that the window covers, the
    start is therefore 0.
    """

    def __init__(self, node: Node, sizes: Sequence[Dim], start: Value, what: str) -> None:
        self._shape = node.inputs[0].dims
        self.sizes = sizes
        if len(sizes) != len(self._shape) or start.rank != 1:
            raise InvalidOperands(
                "its start must be a vector, and its slice must have the rank of its operand"
            )
        is_complete = requirements.equal(
            start.dims[0], len(sizes), "its start must have an index for each dimension"
        )
        self.requires = [is_complete, *_fits(sizes, self._shape, what)]
        # The dimensions that the window is not known to cover.
        self.sliced_dims = [dim for dim, size in enumerate(sizes) if size != self._shape[dim]]

    def run(self, dim: int, start: Dim) -> IndexRun:
        """The window's indices along a dimension whose start is known."""
        size = self.sizes[dim]
        return IndexRun(dims.clamp(start, 0, self._shape[dim] - size), size)

    def relative_start(self, device: Local, start: Ref) -> Ref:
        """The clamped start relative to a device's block. It may lie before or beyond the block."""
        block_starts = [
            device.range(dim, size).start if dim in self.sliced_dims else 0
            for dim, size in enumerate(self._shape)
        ]
        start = device.cast(start, DType.int64)
        start = clamped_to(device, start, _int64(device, _last_starts(self._shape, self.sizes)))
        return device.op("Sub", start, _int64(device, block_starts))


def _slice_or_fill(
    device: Local, source: Ref, shape: Shape, starts: Ref, counts: Mapping[int, Dim], fill: Ref
) -> Ref:
    """Slices `source`, of this shape, along the dimensions in `counts`.

    The slice may reach beyond `source` on either side, and takes those elements from `fill`.
    """
    inside = device.constant(True, DType.bool)
    for dim, count in counts.items():
        steps = device.op("Range", _int64(device, 0), _int64(device, count), _int64(device, 1))
        wanted = device.op("AddV2", steps, device.op("GatherV2", starts, dim, 0))
        nearest = clamped_to(device, wanted, _int64(device, shape[dim] - 1))
        source = device.op("GatherV2", source, nearest, dim)
        along_dim = [count, *[1] * (len(shape) - dim - 1)]
        is_in_range = device.op("Reshape", device.op("Equal", wanted, nearest), along_dim)
        inside = device.op("LogicalAnd", inside, is_in_range)
    return device.op("SelectV2", inside, source, fill)


@rule("XlaDynamicSlice", Trait.GATHERS)
def dynamic_slice(node: Node) -> Rule:
    """With a start that is not known, each block gives what it has, as in a lookup."""
    value, start, sizes = node.inputs
    dtype = node.outputs[0].dtype
    window = _Window(node, elements(sizes), start, "slice")
    if start.is_known and sizes.is_known:
        runs = [window.run(dim, first) for dim, first in enumerate(elements(start)[: value.rank])]
        return slice_rule(node, runs, window.requires)

    def emit(device: Local) -> Sequence[Ref] | Ref:
        split = {dim: window.sizes[dim] for dim in window.sliced_dims if device.axes(dim)}
        if not split:
            return device.with_operands({2: device.shape()})
        block_shape = device.operand_shape()
        first = window.relative_start(device, device.inputs[1])
        # The op itself slices only along the unsplit dimensions.
        shape = [
            block_shape[dim] if dim in split else size for dim, size in enumerate(device.shape())
        ]
        rows = device.original_op(
            device.inputs[0], first, _int64(device, shape), Tindices=DType.int64
        )[0]
        identity = device.constant(device.results[0].neutral_element, dtype)
        return _slice_or_fill(device, rows, block_shape, first, split, identity)

    sliced: dict[int, Entry] = {dim: Unsplit(window.sizes[dim]) for dim in window.sliced_dims}
    return Rule(
        [labels(value), [UNSPLIT], rebuilt(sizes)],
        [replaced(labels(value), sliced)],
        reduce=lookup_reducers(window.sliced_dims, dtype),
        contiguous=window.sliced_dims,
        emit=emit,
        requires=window.requires,
        fails_on_empty=True,
    )


@rule("XlaDynamicUpdateSlice")
def dynamic_update_slice(node: Node) -> Rule:
    """Along a dimension whose start is known, each block is sent only its share of the update.

    Along any other, each block needs all of it.
    """
    target, update, start = node.inputs
    window = _Window(node, update.dims, start, "update")
    known_starts = [] if start.constant is None else start.constant.tolist()
    known_runs = {
        dim: window.run(dim, first)
        for dim, first in enumerate(known_starts)
        if first is not None and dim in window.sliced_dims
    }

    def emit(device: Local) -> list[Ref]:
        if not any(map(device.axes, window.sliced_dims)):
            return device.unchanged()
        block = device.inputs[0]
        new = device.inputs[1]
        block_shape = device.operand_shape(0)
        update_shape = device.operand_shape(1)
        first = window.relative_start(device, device.inputs[2])
        # A window that is clamped into the block covers all of the update that falls there. Its
        # other elements are written back as they were.
        counts = {
            dim: dims.minimum(update_shape[dim], block_shape[dim])
            for dim in window.sliced_dims
            if device.axes(dim) and dim not in known_runs
        }
        written_shape = [counts.get(dim, size) for dim, size in enumerate(update_shape)]
        corner = clamped_to(device, first, _int64(device, _last_starts(block_shape, written_shape)))
        if counts:
            old = device.op("XlaDynamicSlice", block, corner, _int64(device, written_shape))
            offsets = device.op("Sub", corner, first)
            new = _slice_or_fill(device, new, update_shape, offsets, counts, old)
        return device.original_op(block, new, corner, Tindices=DType.int64)

    def needed(dim: int, block: IndexRun) -> list[IndexRun]:
        return [overlap(block, known_runs[dim].start, known_runs[dim].count)]

    def expand(op: Expansion) -> Sequence[Sharded]:
        sizes = {dim: target.dims[dim] for dim in known_runs if op.mesh.ways(op.axes(dim)) > 1}
        return op.local(
            None, {**op.operands, 1: fetch_for_blocks(op, op.operands[1], sizes, needed)}
        )

    sliced: dict[int, Entry] = {
        dim: Resized(dim) if dim in known_runs else UNSPLIT for dim in window.sliced_dims
    }
    return Rule(
        [labels(target), replaced(labels(target), sliced), [UNSPLIT]],
        [labels(target)],
        emit=emit,
        contiguous=window.sliced_dims,
        expand_if_split=list(known_runs),
        expand=expand,
        requires=window.requires,
    )


class _Indices:
    """The index operand of a gather or a scatter.

    It holds vectors along `vector_dim`, or scalars if that is its rank.
    """

    def __init__(
        self,
        value: Value,
        vector_dim: int,
        indexed_dims: Sequence[int],
        batching: Mapping[int, int],
    ) -> None:
        """`batching` maps each of its batching dimensions to that of the op's first operand."""
        self._rank = value.rank
        self._vector_dim = vector_dim
        self._has_vectors = vector_dim < value.rank
        self.indexed_dims = list(indexed_dims)
        self.labels = replaced(named("index", value.rank), {**batching, vector_dim: UNSPLIT})
        self.batch_labels = [entry for entry in self.labels if entry != UNSPLIT]

    def _vector(self, device: Local, numbers: Sequence[Dim]) -> Ref:
        """One number for each indexed dimension, shaped to broadcast against the indices."""
        trailing = [1] * (self._rank - self._vector_dim - 1)
        shape = [len(numbers), *trailing] if self._has_vectors else []
        return device.op("Reshape", _int64(device, numbers), shape)

    def relative(self, device: Local, indices: Ref, split_dims: Collection[int]) -> Ref:
        """The indices as int64, relative to a device's block."""
        starts = [device.range(dim).start if dim in split_dims else 0 for dim in self.indexed_dims]
        return device.op("Sub", device.cast(indices, DType.int64), self._vector(device, starts))

    def last_starts(self, device: Local, shape: Shape, window: Sequence[Dim]) -> Ref:
        """The highest index vector at which a window fits into a shape."""
        return self._vector(device, [shape[dim] - window[dim] for dim in self.indexed_dims])

    def all_coordinates(self, device: Local, mask: Ref) -> Ref:
        """Whether a mask of the indices' shape is true for all coordinates of each index."""
        return device.op("All", mask, self._vector_dim) if self._has_vectors else mask


def _pair_window_dims(
    rank: int, dropped: Collection[int], window_dims: Sequence[int]
) -> dict[int, int]:
    """Maps the first operand's dimensions to those of a gather's result or a scatter's updates."""
    kept = [dim for dim in range(rank) if dim not in dropped]
    return dict(zip(kept, window_dims, strict=True))


def _interleaved(window_labels: Mapping[int, Entry], batch_labels: Sequence[Entry]) -> list[Entry]:
    """The window's labels at their dimensions, and the batch's in order at all others."""
    remaining = iter(batch_labels)
    rank = len(window_labels) + len(batch_labels)
    return [window_labels[dim] if dim in window_labels else next(remaining) for dim in range(rank)]


@rule("XlaGather", Trait.GATHERS)
def gather(node: Node) -> Rule:
    """A dimension of which each index takes one row can be split, as a lookup's table is."""
    table = node.inputs[0]
    slice_sizes = elements(node.inputs[2])
    dtype = node.outputs[0].dtype
    numbers = dimension_numbers(node, protos.GatherDimensionNumbers)
    batching = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    indices = _Indices(node.inputs[1], numbers.index_vector_dim, numbers.start_index_map, batching)
    dropped = (*numbers.collapsed_slice_dims, *batching.values())
    result_dim_of = _pair_window_dims(table.rank, dropped, numbers.offset_dims)
    window_labels: dict[int, Entry] = {
        result_dim: dim if slice_sizes[dim] == table.dims[dim] else Unsplit(slice_sizes[dim])
        for dim, result_dim in result_dim_of.items()
    }
    row_dims = [dim for dim in indices.indexed_dims if dim in numbers.collapsed_slice_dims]

    def emit(device: Local) -> Sequence[Ref] | Ref:
        block_shape = device.operand_shape()
        local_sizes = list(slice_sizes)
        for dim, result_dim in result_dim_of.items():
            local_sizes[dim] = device.shape()[result_dim]
        for dim in batching.values():
            # An empty block has no row to take.
            local_sizes[dim] = dims.minimum(local_sizes[dim], block_shape[dim])
        split_dims = [dim for dim in row_dims if device.axes(dim)]
        if not split_dims:
            return device.with_operands({2: local_sizes})

        last_in_table = indices.last_starts(device, table.dims, slice_sizes)
        in_table = clamped_to(device, device.inputs[1], last_in_table)
        relative = indices.relative(device, in_table, split_dims)
        in_block = clamped_to(
            device, relative, indices.last_starts(device, block_shape, local_sizes)
        )
        changes: dict[int, Operand] = {1: in_block, 2: _int64(device, local_sizes)}
        rows = device.with_operands(changes, Tindices=DType.int64, indices_are_sorted=False)[0]
        inside = indices.all_coordinates(device, device.op("Equal", relative, in_block))
        mask_shape = [
            1 if dim in window_labels else size for dim, size in enumerate(device.shape())
        ]
        mask = device.op("Reshape", inside, mask_shape)
        return device.op(
            "SelectV2", mask, rows, device.constant(device.results[0].neutral_element, dtype)
        )

    declared = Rule(
        [labels(table), indices.labels, rebuilt(node.inputs[2])],
        [_interleaved(window_labels, indices.batch_labels)],
        reduce=lookup_reducers(row_dims, dtype),
        emit=emit,
        contiguous=row_dims,
        requires=_fits(slice_sizes, table.dims, "slice"),
        fails_on_empty=True,
    )
    if len(row_dims) == len(indices.indexed_dims) == 1:
        declared.index_operand = (1, table.dims[row_dims[0]])
    return declared


@rule("XlaScatter")
def scatter(node: Node) -> Rule:
    """XLA drops an update that is out of range, so each device drops those for other blocks."""
    target, index_operand, updates = node.inputs
    numbers = dimension_numbers(node, protos.ScatterDimensionNumbers)
    batching = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.input_batching_dims, strict=True)
    )
    indices = _Indices(
        index_operand, numbers.index_vector_dim, numbers.scatter_dims_to_operand_dims, batching
    )
    dropped = (*numbers.inserted_window_dims, *batching.values())
    update_dim_of = _pair_window_dims(target.rank, dropped, numbers.update_window_dims)
    covered_dims = [
        dim
        for dim, update_dim in update_dim_of.items()
        if updates.dims[update_dim] == target.dims[dim]
    ]
    window_labels: dict[int, Entry] = {
        update_dim: dim if dim in covered_dims else UNSPLIT
        for dim, update_dim in update_dim_of.items()
    }
    row_dims = [dim for dim in indices.indexed_dims if dim in numbers.inserted_window_dims]

    # Updates that are added can be split, which leaves a pending sum. The partial sums of 16-bit
    # floats would be float32, which the op's function does not take.
    summed = []
    if node.attrs.get(COMBINER) == "add" and target.dtype not in (*HALVES, DType.bool):
        summed = [
            label for label in single_labels(indices.batch_labels) if label not in batching.values()
        ]

    def emit(device: Local) -> list[Ref]:
        changes: dict[int, Operand] = {}
        if any(map(device.block, summed)):
            # Only the first block of the updates is added to the target.
            changes[0] = device.fill(device.shape(), negative_zero(target.dtype), target.dtype)
        split_dims = [dim for dim in row_dims if device.axes(dim)]
        if not split_dims:
            return device.with_operands(changes)
        changes[1] = indices.relative(device, device.inputs[1], split_dims)
        return device.with_operands(changes, Tindices=DType.int64)

    splittable = {*row_dims, *batching.values(), *covered_dims}
    return Rule(
        [labels(target), indices.labels, _interleaved(window_labels, indices.batch_labels)],
        [labels(target)],
        reduce=dict.fromkeys(summed, Reducer.ADD),
        unsplit=[dim for dim in range(target.rank) if dim not in splittable],
        emit=emit,
        contiguous=row_dims,
        untiled=summed,
        fails_on_empty=not summed,
    )
