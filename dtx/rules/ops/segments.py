"""Reductions over segments. Each device reduces its own entries, either into the segments that it
owns or into a partial result for all segments.
"""

import contextlib
from collections.abc import Sequence

from dtx.emit import Operand, Ref
from dtx.ir import FLOATS, INDICES, Dim, DType, Node, Span, dims
from dtx.ir.dims import Symbol
from dtx.rules.declaration import UNSPLIT, CannotShard, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.blocks import locate
from dtx.rules.helpers.operands import elements, labels, rebuilt
from dtx.rules.helpers.routing import Router, checked_indices, in_range, table_span
from dtx.rules.helpers.rowwise import RowWise, rows_of, weights_of
from dtx.rules.ops.elementwise import pass_through
from dtx.rules.ops.gathering import indices_in_block
from dtx.rules.ops.reduction import identity_of
from dtx.sharding import IndexRun, Reducer, Sharding
from dtx.spmd import Label, Sharded

_SEGMENT = "segment"
_REDUCERS = {"Sum": Reducer.ADD, "Prod": Reducer.MUL, "Min": Reducer.MIN, "Max": Reducer.MAX}
_SORTED_OPS = {reducer: f"Segment{kind}" for kind, reducer in _REDUCERS.items()}


@rule("SegmentSum SegmentProd SegmentMin SegmentMax SegmentMean")
def sorted_segment(node: Node) -> Rule:
    try:
        return _sorted_by_rows(node)
    except CannotShard:
        return _sorted_by_partial_results(node)


def _sorted_by_rows(node: Node) -> Rule:
    """The rule where each device is known to have the entries of its own segments."""

    def reduce_all_rows(device: Local, changes: dict[int, Operand]) -> list[Ref]:
        """The kernel stops at the last segment that it meets, so the block's others are added."""
        (reduced,) = device.with_operands(changes)
        if not node.outputs[0].count:
            return [reduced]
        row_count, *row_shape = device.shape()
        missing = device.op("Sub", device.ints(row_count, DType.int64), device.length(reduced))
        shape = device.op("Pack", missing, *(device.ints(size, DType.int64) for size in row_shape))
        of_empty_segment = device.constant(1 if node.op == "SegmentProd" else 0, reduced.dtype)
        return [device.concat([reduced, device.op("Fill", shape, of_empty_segment)], 0)]

    features = labels(node.inputs[0])[1:]
    rows = RowWise(node, rows_of(node, 1))
    rows.takes_entries(1, 0, rest=features)
    rows.gives_segments(1, *features)
    return rows.rule(reduce_all_rows)


def _sorted_by_partial_results(node: Node) -> Rule:
    """The rule where a segment may span blocks, so each device gives a partial result for all."""
    data = node.inputs[0]
    kind = node.op.removeprefix("Segment")

    def expand(op: Expansion) -> Sequence[Sharded]:
        overlapping = _with_previous_id(op, op.operands[1], 0)
        ids = checked_to_ascend(op, op.operands[1], 0)
        last_id = op.reduced(op.apply("Max", ids, 0))

        def reduced(values: Sharded, reducer: Reducer) -> Sharded:
            pending = op.mesh.ordered(op.axes(0))
            sharding = Sharding(((), *values.sharding.dims[1:]), pending, reducer)
            partial = op.tensor(values.dtype, (), sharding)
            # Its length is read from itself, since the op's result does not exist yet.
            partial.shape = (Symbol(partial, 0, "size").dim, *values.dims[1:])
            op.local(_reduce_block, [values, ids, overlapping, last_id], [partial])
            return op.reduced(partial)

        if kind != "Mean":
            return op.local(pass_through, [reduced(op.operands[0], _REDUCERS[kind])])
        ones = op.cast(op.apply("Equal", ids, ids), DType.int32)
        sums = reduced(op.widened(op.operands[0]), Reducer.ADD)
        sizes = reduced(ones, Reducer.ADD)
        return op.local(_divide_by_sizes, [sums, sizes])

    return Rule(
        [labels(data), [0]],
        [[UNSPLIT, *labels(data)[1:]]],
        unsplit=[0] if kind == "Mean" and data.dtype not in FLOATS else [],
        expand_if_split=[0],
        expand=expand,
        emit_hooks=[check_ascending, _reduce_block, pass_through, _divide_by_sizes],
        may_fail=True,
    )


def checked_to_ascend(op: Expansion, ids: Sharded, label: Label) -> Sharded:
    """Split segment ids, behind a check of their order. The rule must list `check_ascending`."""
    checked = op.tensor(ids.dtype, ids.dims, ids.sharding)
    return op.local(check_ascending, [ids, _with_previous_id(op, ids, label)], [checked])[0]


def _with_previous_id(op: Expansion, ids: Sharded, label: Label) -> Sharded:
    """The segment ids, with the last id of the block before in front of each block that has any."""
    wanted = []
    for block in op.blocks(label):
        extended = IndexRun(block.start - 1, (block.count + 1) * dims.minimum(block.count, 1))
        wanted.append([extended.intersect(IndexRun(0, ids.dims[0]))])
    return op.fetch(ids, {0: (label, wanted)})


def check_ascending(device: Local) -> Ref:
    """Checks a block of segment ids. The second operand is its block of `_with_previous_id`."""
    overlapping = device.inputs[1]
    after_zero = device.concat([device.ints([0], overlapping.dtype), overlapping], 0)
    previous = device.select(after_zero, 1, {0: IndexRun(0, device.operand_shape(1)[0])})
    ascends = device.op("GreaterEqual", overlapping, previous)
    message = f"{device.origin.name} ({device.origin.op}): segment ids are not increasing from 0 on"
    return device.checked(device.inputs[0], ascends, message)


def _reduce_block(device: Local) -> Ref:
    """A device's partial result for all segments.

    The device answers for its own segments and for the empty ones just before them. All others get
    the reduction's identity. `overlapping` is its block of `_with_previous_id`, and `last_id` is
    the last id of all blocks.
    """
    data, ids, overlapping, last_id = device.inputs.values()
    reducer = device.results[0].sharding.reducer
    assert reducer is not None
    zero = device.ints(0, DType.int64)
    one = device.ints(1, DType.int64)
    row_shape = device.operand_shape()[1:]
    # The rows are flattened, since Pad takes only a few dimensions.
    matrix = _with_row_shape(device, data, [dims.product(row_shape)])
    reduced = device.op(_SORTED_OPS[reducer], matrix, ids)
    stop = device.length(reduced)

    def first_of(segment_ids: Ref) -> Ref:
        smallest = device.cast(device.op("Min", segment_ids, 0), DType.int64)
        return device.op("Minimum", smallest, stop)

    start = zero
    if device.block(0):
        first_id = first_of(ids)
        previous_id = first_of(overlapping)
        start = device.op("Minimum", first_id, device.op("AddV2", previous_id, one))
        # Along a count, all the blocks before this one may be empty.
        has_predecessor = device.ints(dims.minimum(device.range(0).start, 1), DType.int64)
        start = device.op("Mul", start, has_predecessor)
    begin = device.op("Pack", start, zero)
    answered = device.op("Slice", reduced, begin, device.ints([-1, -1], DType.int64))

    after_last = device.op("AddV2", device.cast(last_id, DType.int64), one)
    num_segments = device.op("Maximum", after_last, zero)
    row_paddings = device.op("Pack", start, device.op("Sub", num_segments, stop))
    paddings = device.op("Pack", row_paddings, device.op("Pack", zero, zero))
    identity = device.constant(identity_of(reducer, answered.dtype), answered.dtype)
    return _with_row_shape(device, device.op("PadV2", answered, paddings, identity), row_shape)


def _divide_by_sizes(device: Local) -> Ref:
    sums, sizes = device.inputs.values()
    result = device.results[0]
    divisors = device.cast(device.op("Maximum", sizes, 1), sums.dtype)
    column = _with_row_shape(device, divisors, [1] * (result.rank - 1))
    return device.cast(device.op("RealDiv", sums, column), result.dtype)


def _with_row_shape(device: Local, rows: Ref, row_shape: Sequence[Dim]) -> Ref:
    """Reshapes each row of a tensor whose number of rows only the run knows."""
    row_count = device.length(rows)
    sizes = [device.ints(size, DType.int64) for size in row_shape]
    return device.op("Reshape", rows, device.op("Pack", row_count, *sizes))


@rule("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMin UnsortedSegmentMax")
def unsorted_segment(node: Node) -> Rule:
    """If the ids are expected to point into each device's own segments, the op is split by rows.

    Otherwise the entries and the segments are split independently.
    """
    data, ids = node.inputs[:2]
    num_segments = elements(node.inputs[2])[0]
    span, ids_are_local = table_span(node, 1, num_segments)
    if ids_are_local and ids.rank == 1 and not node.compiled:
        features = labels(data)[1:]
        rows = RowWise(node, span, drops_negative=True)
        rows.takes_entries(1, 0, rest=features)
        rows.takes_shape(2)
        rows.gives_rows(0, *features)
        declared = rows.rule()
    else:
        declared = _unsorted_by_partial_results(node, num_segments)
    declared.index_operand = (1, num_segments)
    return declared


def _unsorted_by_partial_results(node: Node, num_segments: Dim) -> Rule:
    """Splitting the entries leaves a pending reduction. A block of segments drops the others'.

    Blocks of segments may interleave. The gradient of a batched gather flattens all dimensions into
    its segments, and any of those may be the one that is split.
    """
    data, ids = node.inputs[:2]
    is_counted = any(symbol.count for symbol in dims.symbols([num_segments]))
    router = Router(
        _SEGMENT,
        Span(num_segments),
        drops_negative=True,
        elements_per_index=dims.product(data.dims[ids.rank :]),
        may_interleave=not is_counted,
    )

    def in_own_block(device: Local) -> tuple[Ref, Ref]:
        """The ids relative to this device's block, and a mask of those that lie in it."""
        picked = dims.product(data.dims)
        given = device.inputs[1]
        splits = router.interleaved_splits(device)
        if not splits:
            return indices_in_block(device, given, [_SEGMENT], allow_negative=True, picked=picked)
        given = device.cast(given, DType.int64)
        given = checked_indices(device, given, num_segments, allow_negative=True, picked=picked)
        blocks, relative = locate(device, given, splits, num_segments)
        is_own = device.op("Equal", blocks, device.ints(device.block(_SEGMENT), DType.int64))
        return relative, device.op("LogicalAnd", is_own, in_range(device, given, num_segments))

    def emit(device: Local) -> list[Ref]:
        changes: dict[int, Operand] = {2: device.shape()[0]}
        if device.axes(_SEGMENT):
            relative, inside = in_own_block(device)
            # The kernel drops the entries with a negative id.
            local_ids = device.op("SelectV2", inside, relative, device.ints(-1, relative.dtype))
            changes[1] = device.cast(local_ids, ids.dtype)
        return device.with_operands(changes)

    def reduce_delivered(device: Local) -> list[Ref]:
        if router.interleaved_splits(device):
            return emit(device)
        block = router.owned_indices(device)
        return device.with_operands(
            {1: device.shifted(device.inputs[1], -block.start), 2: block.count}
        )

    def expand(op: Expansion) -> Sequence[Sharded]:
        """Where one axis splits both entries and segments, each entry is sent to its segment."""
        if not router.shared_axes(op, op.operands[1]):
            return op.default()
        delivered_ids, delivered_data = router.deliver(op, op.operands[1], op.operands[0]).tensors
        return op.local(reduce_delivered, {0: delivered_data, 1: delivered_ids})

    reducer = _REDUCERS[node.op.removeprefix("UnsortedSegment")]
    data_labels = labels(data)
    declared = Rule(
        [data_labels, data_labels[: ids.rank], rebuilt(node.inputs[2])],
        [[_SEGMENT, *data_labels[ids.rank :]]],
        sizes={_SEGMENT: num_segments},
        reduce=dict.fromkeys(range(ids.rank), reducer),
        contiguous=[_SEGMENT] if is_counted else [],
        may_interleave=[_SEGMENT],
        untiled=[_SEGMENT],
        emit=emit,
        may_fail=True,
    )
    if not node.compiled and ids.rank and ids.dtype in INDICES:
        declared.routed = [_SEGMENT]
        declared.expand = expand
        declared.emit_hooks = [router.owners, reduce_delivered]
        # The positions that a split Unique gives point into all of its blocks. So a count of
        # segments is to be split as those blocks are.
        declared.indexes_locally = dims.count_of(num_segments) is not None
    return declared


@rule("DenseBincount")
def bincount(node: Node) -> Rule:
    """Each row of a matrix is counted by itself. An empty tensor of weights stands for none."""
    values, size, weights = node.inputs
    bins = elements(size)[0]
    if values.rank == 1 and not node.compiled:
        # Unless each device is known to have the values of its own bins, the counts are combined.
        with contextlib.suppress(CannotShard):
            rows = RowWise(node, rows_of(node, 0, bins))
            rows.takes_entries(0, *weights_of(node, 2, 0))
            rows.takes_shape(1)
            rows.gives_rows(0)
            return rows.rule()
    entries = labels(values)
    return Rule(
        [entries, None, None if 0 in weights.dims else entries],
        [[*entries[:-1], Unsplit(bins)]],
        reduce={values.rank - 1: Reducer.MAX if node.attrs["binary_output"] else Reducer.ADD},
        index_operand=(0, bins),
        sizes_may_differ=True,
        may_fail=True,
    )
