"""XLA's slices, updates, gathers and scatters. Along a split dimension, each device serves the indices in its block."""

from collections.abc import Mapping, Sequence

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
    plain,
    rebuilt,
    replaced,
)
from dtx.rules.ops.gathering import picking
from dtx.rules.ops.slicing import slicing
from dtx.rules.traits import Trait
from dtx.sharding import Reducer, Run
from dtx.spmd import Sharded
from dtx.tf import protos
from dtx.tf.ops.xla import COMBINER


def _wide(device: Local, numbers: Dim | Sequence[Dim]) -> Ref:
    return device.ints(numbers, DType.int64)


def _clamped(device: Local, indices: Ref, highest: Dim | Sequence[Dim]) -> Ref:
    return device.op(
        "Maximum", device.op("Minimum", indices, _wide(device, highest)), _wide(device, 0)
    )


def _fits(part: Sequence[Dim], whole: Shape, what: str) -> list[Requirement]:
    return [
        requirements.at_most(*pair, f"the {what} must fit its operand")
        for pair in zip(part, whole, strict=True)
    ]


class _Window:
    """A part of the first operand. XLA clamps its start so that it fits, and so to 0 where it is as large as that."""

    def __init__(self, node: Node, sizes: Sequence[Dim], start: Value, what: str) -> None:
        self.whole, self.sizes = node.inputs[0].dims, sizes
        if len(sizes) != len(self.whole) or start.rank != 1:
            raise InvalidOperands(
                "its start must be a vector, and its slice must have the rank of its operand"
            )
        is_complete = requirements.equal(
            start.dims[0], len(sizes), "its start must have an index for each dimension"
        )
        self.requires = [is_complete, *_fits(sizes, self.whole, what)]
        self.partial = [dim for dim, size in enumerate(sizes) if size != self.whole[dim]]

    def start(self, device: Local, given: Ref) -> Ref:
        """Counted from this device's block, which it may lie before or beyond."""
        last = [whole - size for whole, size in zip(self.whole, self.sizes, strict=True)]
        block = [
            device.range(dim, size).start if dim in self.partial else 0
            for dim, size in enumerate(self.whole)
        ]
        return device.op(
            "Sub", _clamped(device, device.cast(given, DType.int64), last), _wide(device, block)
        )


def _shifted(
    device: Local, source: Ref, shape: Shape, offsets: Ref, counts: Mapping[int, Dim], others: Ref
) -> Ref:
    """Along some dimensions, so many elements of `source` from an offset on, and `others` where it has none."""
    inside = device.constant(True, DType.bool)
    for dim, count in counts.items():
        steps = device.op("Range", *(_wide(device, each) for each in (0, count, 1)))
        wanted = device.op("AddV2", steps, device.op("GatherV2", offsets, dim, 0))
        nearest = _clamped(device, wanted, shape[dim] - 1)
        source = device.op("GatherV2", source, nearest, dim)
        found = device.op(
            "Reshape", device.op("Equal", wanted, nearest), [count, *[1] * (len(shape) - dim - 1)]
        )
        inside = device.op("LogicalAnd", inside, found)
    return device.op("SelectV2", inside, source, others)


@rule("XlaDynamicSlice", Trait.PICKS)
def dynamic_slice(node: Node) -> Rule:
    window, dtype = (
        _Window(node, elements(node.inputs[2]), node.inputs[1], "slice"),
        node.outputs[0].dtype,
    )
    if node.inputs[1].is_known and node.inputs[2].is_known:
        sides = zip(elements(node.inputs[1]), window.sizes, window.whole, strict=False)
        return slicing(
            node,
            [Run(dims.clamp(at, 0, whole - size), size) for at, size, whole in sides],
            window.requires,
        )

    def emit(device: Local) -> Sequence[Ref] | Ref:
        split = {dim: window.sizes[dim] for dim in window.partial if device.axes(dim)}
        if not split:
            return device.changed({2: device.shape()})
        held, start = device.operand_shape(), window.start(device, device.inputs[1])
        sizes = [held[dim] if dim in split else size for dim, size in enumerate(device.shape())]
        rows = device.same(device.inputs[0], start, _wide(device, sizes), Tindices=DType.int64)[0]
        return _shifted(
            device, rows, held, start, split, device.constant(device.results[0].nothing, dtype)
        )

    result = replaced(
        labels(node.inputs[0]), {dim: Unsplit(window.sizes[dim]) for dim in window.partial}
    )
    declared = Rule(
        [labels(node.inputs[0]), [UNSPLIT], rebuilt(node.inputs[2])],
        [result],
        emit=emit,
        fails_on_empty=True,
    )
    declared.reduce, declared.ranged = picking(window.partial, dtype), window.partial
    declared.requires = window.requires
    return declared


@rule("XlaDynamicUpdateSlice")
def dynamic_update_slice(node: Node) -> Rule:
    """Where the start is known, each block is sent its part of the update. Elsewhere each needs all of it."""
    target, update, start = node.inputs
    window = _Window(node, update.dims, start, "update")
    given = enumerate(() if start.constant is None else start.constant.tolist())
    known = {
        dim: Run(dims.clamp(first, 0, target.dims[dim] - update.dims[dim]), update.dims[dim])
        for dim, first in given
        if first is not None and dim in window.partial
    }

    def emit(device: Local) -> list[Ref]:
        if not any(map(device.axes, window.partial)):
            return device.unchanged()
        block, new, first = (
            device.inputs[0],
            device.inputs[1],
            window.start(device, device.inputs[2]),
        )
        held, sizes = device.operand_shape(0), device.operand_shape(1)
        # A window that is clamped into the block covers all that lands there. The rest of it is written back as it was.
        counts = {
            d: dims.minimum(sizes[d], held[d])
            for d in window.partial
            if device.axes(d) and d not in known
        }
        covered = [counts.get(dim, size) for dim, size in enumerate(sizes)]
        at = _clamped(
            device, first, [whole - size for whole, size in zip(held, covered, strict=True)]
        )
        if counts:
            old = device.op("XlaDynamicSlice", block, at, _wide(device, covered))
            new = _shifted(device, new, sizes, device.op("Sub", at, first), counts, old)
        return device.same(block, new, at, Tindices=DType.int64)

    def expand(op: Expansion) -> Sequence[Sharded]:
        wanted = {
            dim: (
                dim,
                [
                    [Run(block.start - run.start, block.count).within(Run(0, run.count))]
                    for block in blocks
                ],
            )
            for dim, run in known.items()
            if len(blocks := op.blocks(dim, target.dims[dim])) > 1
        }
        return op.local(None, {**op.given, 1: op.fetch(op.given[1], wanted)})

    placed: dict[int, Entry] = {
        dim: Resized(dim) if dim in known else UNSPLIT for dim in window.partial
    }
    operands: list[list[Entry]] = [labels(target), replaced(labels(target), placed), [UNSPLIT]]
    declared = Rule(
        operands,
        [labels(target)],
        emit=emit,
        ranged=window.partial,
        special=list(known),
        expand=expand,
    )
    declared.requires = window.requires
    return declared


class _Indices:
    """The index operand of a gather or a scatter: vectors along one dimension, or else scalars."""

    def __init__(
        self, value: Value, along: int, indexed: Sequence[int], paired: Mapping[int, int]
    ) -> None:
        """`paired` has the dimension of the first operand that goes with each of its batching dimensions."""
        self._rank, self._along, self.indexed = value.rank, along, list(indexed)
        self.entries = replaced(named("index", value.rank), {**paired, along: UNSPLIT})
        self.batch = [entry for entry in self.entries if entry != UNSPLIT]

    def vector(self, device: Local, numbers: Sequence[Dim]) -> Ref:
        """One number for each indexed dimension, shaped to meet the indices."""
        shape = (
            [len(numbers), *[1] * (self._rank - self._along - 1)]
            if self._along < self._rank
            else []
        )
        return device.op("Reshape", _wide(device, numbers), shape)

    def from_block(self, device: Local, indices: Ref, split: Sequence[int]) -> Ref:
        starts = [device.range(dim).start if dim in split else 0 for dim in self.indexed]
        return device.op("Sub", device.cast(indices, DType.int64), self.vector(device, starts))

    def clamped(self, device: Local, indices: Ref, shape: Shape, window: Sequence[Dim]) -> Ref:
        last = self.vector(device, [shape[dim] - window[dim] for dim in self.indexed])
        return device.op(
            "Maximum",
            device.op("Minimum", device.cast(indices, DType.int64), last),
            _wide(device, 0),
        )

    def all(self, device: Local, truths: Ref) -> Ref:
        return device.op("All", truths, self._along) if self._along < self._rank else truths


def _interleaved(windows: Mapping[int, Entry], batch: Sequence[Entry]) -> list[Entry]:
    rest = iter(batch)
    return [
        windows[dim] if dim in windows else next(rest) for dim in range(len(windows) + len(batch))
    ]


@rule("XlaGather", Trait.PICKS)
def gather(node: Node) -> Rule:
    table, sizes, dtype = node.inputs[0], elements(node.inputs[2]), node.outputs[0].dtype
    numbers = dimension_numbers(node, protos.GatherDimensionNumbers)
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    indices = _Indices(node.inputs[1], numbers.index_vector_dim, numbers.start_index_map, paired)
    kept = [
        dim
        for dim in range(table.rank)
        if dim not in (*numbers.collapsed_slice_dims, *paired.values())
    ]
    places = dict(zip(kept, numbers.offset_dims, strict=True))
    windows: dict[int, Entry] = {
        at: d if sizes[d] == table.dims[d] else Unsplit(sizes[d]) for d, at in places.items()
    }
    picked = [dim for dim in indices.indexed if dim in numbers.collapsed_slice_dims]

    def emit(device: Local) -> Sequence[Ref] | Ref:
        own = [
            device.shape()[places[dim]] if dim in places else size for dim, size in enumerate(sizes)
        ]
        for dim in paired.values():  # An empty block has no row to take.
            own[dim] = dims.minimum(own[dim], device.operand_shape()[dim])
        if not (split := [dim for dim in picked if device.axes(dim)]):
            return device.changed({2: own})
        local = indices.from_block(
            device, indices.clamped(device, device.inputs[1], table.dims, sizes), split
        )
        nearest = indices.clamped(device, local, device.operand_shape(), own)
        changes: dict[int, Operand] = {1: nearest, 2: _wide(device, own)}
        rows = device.changed(changes, Tindices=DType.int64, indices_are_sorted=False)[0]
        shape = [1 if dim in windows else size for dim, size in enumerate(device.shape())]
        inside = device.op(
            "Reshape", indices.all(device, device.op("Equal", local, nearest)), shape
        )
        return device.op(
            "SelectV2", inside, rows, device.constant(device.results[0].nothing, dtype)
        )

    operands, result = (
        [labels(table), indices.entries, rebuilt(node.inputs[2])],
        _interleaved(windows, indices.batch),
    )
    declared = Rule(
        operands,
        [result],
        reduce=picking(picked, dtype),
        emit=emit,
        ranged=picked,
        fails_on_empty=True,
    )
    declared.requires = _fits(sizes, table.dims, "slice")
    declared.indexes = (
        (1, table.dims[picked[0]]) if len(picked) == len(indices.indexed) == 1 else None
    )
    return declared


@rule("XlaScatter")
def scatter(node: Node) -> Rule:
    """XLA drops an update that is out of range, and so each device drops those for other blocks."""
    target, updates = node.inputs[0], node.inputs[2]
    numbers = dimension_numbers(node, protos.ScatterDimensionNumbers)
    paired = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.input_batching_dims, strict=True)
    )
    indices = _Indices(
        node.inputs[1], numbers.index_vector_dim, numbers.scatter_dims_to_operand_dims, paired
    )
    kept = [
        dim
        for dim in range(target.rank)
        if dim not in (*numbers.inserted_window_dims, *paired.values())
    ]
    places = dict(zip(kept, numbers.update_window_dims, strict=True))
    windows: dict[int, Entry] = {
        at: d if updates.dims[at] == target.dims[d] else UNSPLIT for d, at in places.items()
    }
    picked = [dim for dim in indices.indexed if dim in numbers.inserted_window_dims]

    # Parts of halves would be float32, which its function does not take.
    adds = node.attrs.get(COMBINER) == "add" and target.dtype not in (*HALVES, DType.bool)
    summed = [label for label in plain(indices.batch) if adds and label not in paired.values()]

    def emit(device: Local) -> list[Ref]:
        changes: dict[int, Operand] = {}
        if any(
            map(device.block, summed)
        ):  # Only the first block of the updates is added to the target.
            changes[0] = device.fill(device.shape(), negative_zero(target.dtype), target.dtype)
        if not (split := [dim for dim in picked if device.axes(dim)]):
            return device.changed(changes)
        return device.changed(
            changes | {1: indices.from_block(device, device.inputs[1], split)}, Tindices=DType.int64
        )

    operands = [labels(target), indices.entries, _interleaved(windows, indices.batch)]
    free = {
        *picked,
        *paired.values(),
        *(dim for dim, at in places.items() if windows[at] != UNSPLIT),
    }
    whole = [dim for dim in range(target.rank) if dim not in free]
    reduce = dict.fromkeys(summed, Reducer.ADD)
    return Rule(
        operands,
        [labels(target)],
        reduce=reduce,
        unsplit=whole,
        emit=emit,
        ranged=picked,
        fails_on_empty=not summed,
    )
