"""Scatters. In a split target, each device applies the updates that fall into its block."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dtx.emit import Emitter, Operand, Ref
from dtx.emit.functional import if_positive
from dtx.ir import (
    INDICES,
    Dim,
    DType,
    Effect,
    Locality,
    Node,
    Requirement,
    Span,
    Value,
    dims,
    requirements,
)
from dtx.rules.declaration import UNSPLIT, CannotShard, Dims, Entry, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import elements, integers, labels, named, rebuilt, single_labels
from dtx.rules.helpers.routing import (
    Router,
    checked_indices,
    coordinate_count,
    locality_of,
    shift_indices,
    table_span,
)
from dtx.rules.helpers.rowwise import RowWise, rows_of
from dtx.rules.ops.gathering import indices_in_block
from dtx.sharding import Reducer
from dtx.spmd import Sharded


def _updates_in_block(
    device: Local, indices_at: int, updates_at: int, depth: int | None, by_row: bool = False
) -> dict[int, Operand]:
    """The operands to replace, so that a device applies just the updates for its block, in order.

    `depth` is the length of an index vector, or None if each index is a scalar. With `by_row`, the
    indices are split as the target's rows are, and already point into the device's own.
    """
    indices = device.inputs[indices_at]
    indexed = range(depth or 1)
    if not any(map(device.axes, indexed)):
        if device.origin.effect != Effect.WRITES or device.mesh.devices == 1:
            return {}
        # A kernel that meets a bad index has already changed some rows, and maybe not the same
        # ones on every device. So the indices are checked first.
        sizes = [device.kernel.sizes[label] for label in indexed]
        return {indices_at: checked_indices(device, indices, sizes if depth else sizes[0])}
    if by_row and depth and not any(map(device.axes, indexed[1:])):
        return {indices_at: shift_indices(device, indices, -device.range(0).start, depth)}
    if device.origin.compiled and indices.dtype in INDICES:
        # XLA drops the updates that lie outside the block.
        starts = [device.range(label).start for label in indexed]
        offset = device.ints(starts if depth else starts[0], indices.dtype)
        return {indices_at: device.op("Sub", indices, offset)}

    indices_shape = device.operand_shape(indices_at)
    batch_shape = indices_shape[:-1] if depth else indices_shape
    count = dims.product(batch_shape)
    flat = device.op("Reshape", indices, [count, depth] if depth else [count])
    relative, inside = indices_in_block(device, flat, indexed, is_vector=bool(depth), by_row=by_row)
    kept = device.op("Reshape", device.op("Where", inside), [-1])
    kept_indices = device.cast(device.op("GatherV2", relative, kept, 0), indices.dtype)
    if not depth and not device.operands[updates_at].rank:
        # One scalar is the update for every index.
        return {indices_at: kept_indices}
    update_shape = device.operand_shape(updates_at)[len(batch_shape) :]
    updates = device.op("Reshape", device.inputs[updates_at], [count, *update_shape])
    return {indices_at: kept_indices, updates_at: device.op("GatherV2", updates, kept, 0)}


def _has_nothing_to_update(device: Local) -> bool:
    """Whether a device's block of a variable is empty, and is not the first.

    The first block is empty only if the variable is, and then the op must run to report that.
    """
    updates_variable = not device.results
    is_first_block = device.mesh.index(device.device, device.operands[0].sharding.axes) == 0
    return updates_variable and not is_first_block and 0 in device.operand_shape()


def _index_depth(indices: Value) -> int:
    depth = indices.dims[-1] if indices.rank else 0
    if not isinstance(depth, int) or depth == 0:
        raise CannotShard("the length of its index vectors is dynamic or 0")
    return depth


def _not_empty(target_shape: Sequence[Dim], indices: Value, updates: Value) -> Requirement:
    index_count = dims.product(indices.dims)
    update_count = dims.product(updates.dims)
    counts = (dims.product(target_shape), index_count, update_count)
    text = "its target, indices and updates must not be empty, unless the last two both are"
    none_empty = Requirement(functools.reduce(dims.minimum, counts) - 1, text, counts)
    return none_empty.unless(-index_count - update_count)


def _one_update_each(indices: Sequence[Dim], updates: Sequence[Dim]) -> list[Requirement]:
    """A variable's kernel checks this too, but a failure there looks like an interrupted write."""
    return [
        requirements.equal(*pair, "each index must have one update")
        for pair in zip(indices, updates, strict=False)
    ]


def _span_of_own_rows(node: Node, indices_at: int, rows: Dim) -> Span | None:
    """The span of the indices' first dimension, if the indices of each row name only that row.

    That is so for a routing mask. `rows` is the size of the target's first dimension.
    """
    indices, updates = node.inputs[indices_at : indices_at + 2]
    if indices.rank < 2 or dims.count_of(rows) or rows == 0:
        return None
    per_row = dims.quotient(indices.dims[0], rows)
    if per_row is None or node.effect or updates.dims[:1] != indices.dims[:1]:
        return None
    locality = _first_coordinate_locality(indices)
    if locality and locality.is_sure and (locality.source, locality.target) == (rows, Span(rows)):
        return Span(rows, per_row)
    return None


def _first_coordinate_locality(indices: Value) -> Locality | None:
    """Where the first coordinate of each index vector points, looking back through reshapes."""
    depth = indices.dims[-1]
    producer = indices.producer
    while producer and producer.op in ("Reshape", "Cast", "Identity") and not indices.locality:
        indices = producer.inputs[0]
        if indices.dtype not in INDICES or not indices.rank or indices.dims[-1] != depth:
            return None
        producer = indices.producer
    locality = locality_of(indices, is_vector=True)
    if locality is not None or producer is None or producer.op not in ("Pack", "ConcatV2"):
        return locality
    axis = producer.attrs["axis"] if producer.op == "Pack" else integers(producer.inputs[-1])[0]
    joins_coordinates = axis in (-1, indices.rank - 1)
    return locality_of(producer.inputs[0]) if joins_coordinates else None


def _scatter_into_block(device: Local, changes: Mapping[int, Operand] | None = None) -> list[Ref]:
    """Emits a ScatterNd that has the shape of this device's block, with other operands changed."""
    return device.with_operands({**(changes or {}), 2: device.shape()})


@rule("ScatterNd")
def scatter_nd(node: Node) -> Rule:
    """Where the updates are split, each device scatters its own, which leaves a pending sum.

    No sum is needed if each device is known to have the updates of its own rows.
    """
    indices, updates, shape_operand = node.inputs
    shape = elements(shape_operand)
    depth = _index_depth(indices)
    own_rows = _span_of_own_rows(node, 0, shape[0]) if shape else None
    requires = [_not_empty(shape, indices, updates)]
    features = labels(len(shape))[depth:]

    if dims.count_of(indices.dims[0]) and updates.dims[1:] == tuple(shape[depth:]):
        with contextlib.suppress(CannotShard):
            rows = RowWise(node, rows_of(node, 0, shape[0]))
            rows.takes_entries(0, 1, rest=features)
            rows.takes_shape(2)
            rows.gives_rows(0, *map(Unsplit, shape[1:depth]), *features)
            by_rows = rows.rule(_scatter_into_block)
            by_rows.emit = _scatter_into_block
            by_rows.requires = requires
            by_rows.fails_on_empty = True
            return by_rows

    def emit(device: Local) -> list[Ref]:
        changes = _updates_in_block(device, 0, 1, depth, by_row=own_rows is not None)
        return _scatter_into_block(device, changes)

    declared = Rule(
        [],
        [labels(len(shape))],
        sizes=dict(enumerate(shape)),
        emit=emit,
        contiguous=range(depth),
        requires=requires,
        may_fail=True,
        fails_on_empty=True,
    )
    entries = summed = named("index", indices.rank - 1)
    if own_rows is not None:
        summed = entries[1:]
        entries = [declared.label_span(0, own_rows), *summed]
    declared.operands = [[*entries, UNSPLIT], entries + features, rebuilt(shape_operand)]
    if node.outputs[0].dtype not in (DType.bool, DType.string):
        declared.reduce = dict.fromkeys(single_labels(summed), Reducer.ADD)
    return declared


@rule("TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax TensorScatterUpdate")
@rule("ResourceScatterNdAdd ResourceScatterNdSub ResourceScatterNdMin ResourceScatterNdMax")
@rule("ResourceScatterNdUpdate")
def scatter_into(node: Node) -> Rule:
    """Each device needs all the indices, unless they are known to point into its own rows."""
    target, indices, updates = node.inputs
    depth = _index_depth(indices)
    own_rows = _span_of_own_rows(node, 1, target.dims[0]) if target.rank else None

    def emit(device: Local) -> list[Ref]:
        if _has_nothing_to_update(device):
            return []
        return device.with_operands(
            _updates_in_block(device, 1, 2, depth, by_row=own_rows is not None)
        )

    requires = [_not_empty(target.dims, indices, updates)]
    if node.effect:
        requires += _one_update_each(indices.dims[:-1], updates.dims)
    declared = Rule(
        [],
        [labels(target)] * len(node.outputs),
        emit=emit,
        contiguous=range(depth),
        requires=requires,
        fails_on_empty=True,
        may_fail=True,
    )
    entries: list[Entry] = [UNSPLIT] * (indices.rank - 1)
    index_labels = None
    if own_rows is not None:
        entries[0] = declared.label_span(0, own_rows)
        index_labels = [*entries, UNSPLIT]
    declared.operands = [labels(target), index_labels, [*entries, *labels(target)[depth:]]]
    if own_rows is None and node.outputs and indices.rank == 2 and not node.compiled:
        _keep_local_updates(declared, node, depth)
    return declared


def _keep_local_updates(declared: Rule, node: Node, depth: int) -> None:
    """Lets updates stay with their rows where a `Locality` ties them to those, as it does the
    tokens that `Where` has chosen for an expert. Any that point elsewhere are routed.
    """
    target, indices, updates = node.inputs
    span, are_local = table_span(node)
    if not are_local or updates.rank != 1 + target.rank - depth:
        return
    assert indices.locality is not None
    if coordinate_count(indices.locality) != depth:
        return
    router = Router(0, span)

    def own_rows(device: Local) -> list[Ref]:
        def scatter(inner: Emitter) -> list[Ref]:
            start = router.owned_indices(device).start
            local = replace(device, **vars(inner))
            return local.with_operands({1: shift_indices(local, device.inputs[1], -start, depth)})

        # The kernel takes no indices, but not empty updates for some.
        update_size = dims.product(device.operand_shape(2)[1:])
        return if_positive(device, update_size, scatter, lambda _: [device.inputs[0]])

    def expand(op: Expansion) -> Sequence[Sharded]:
        shared_axes = router.shared_axes(op, op.operands[1])
        tensors: Sequence[Sharded] = [op.operands[1], op.operands[2]]
        if tensors[0].sharding.axes != shared_axes:
            tensors = [op.split_rows(tensor, shared_axes) for tensor in tensors]
        if op.axes(0):
            tensors = router.deliver(op, *tensors, is_vector=True).tensors
        return op.local(own_rows, [op.operands[0], *tensors], fails_on_empty=False)

    rows = [declared.label_span(0, span), *labels(target)[1:]]
    declared.operands = [rows, ["entry", UNSPLIT], ["entry", *rows[depth:]]]
    declared.results = [rows]
    declared.unsplit = [*declared.unsplit, *range(1, depth)]
    declared.routed = [0]
    declared.indexes_locally = True
    declared.expand_if_split = ["entry"]
    declared.expand = expand
    declared.emit_hooks = [router.owners, own_rows]


@rule("ResourceScatterAdd ResourceScatterSub ResourceScatterMul ResourceScatterDiv")
@rule("ResourceScatterMin ResourceScatterMax ResourceScatterUpdate")
def scatter_rows(node: Node) -> Rule:
    return row_update(node, indices_at=1, updates_at=2)


def row_update(node: Node, indices_at: int, updates_at: int) -> Rule:
    """The rule of an op that changes some rows of its variables.

    Where one axis splits both the rows and the updates, each update is sent only to its owner.
    """
    variable = node.inputs[0]
    indices = node.inputs[indices_at]
    updates = node.inputs[updates_at]
    is_routed = indices.rank > 0 and variable.rank > 0 and not node.compiled

    entries: list[Entry] = [UNSPLIT] * indices.rank
    if is_routed:
        entries[0] = "entry"
    operands: list[Dims | None] = [
        labels(variable) if value.dtype == DType.resource else None for value in node.inputs
    ]
    operands[indices_at] = entries
    routed_positions = [indices_at]
    if updates.rank:
        operands[updates_at] = [*entries, *labels(variable)[1:]]
        routed_positions.append(updates_at)
    router = Router(0, Span(variable.dims[0]))

    def emit(device: Local) -> list[Ref]:
        if _has_nothing_to_update(device):
            return []
        return device.with_operands(_updates_in_block(device, indices_at, updates_at, depth=None))

    def expand(op: Expansion) -> Sequence[Sharded]:
        shared_axes = router.shared_axes(op, op.operands[indices_at])
        tensors: Sequence[Sharded] = [
            op.split_rows(op.operands[position], shared_axes) for position in routed_positions
        ]
        if shared_axes:
            tensors = router.deliver(op, *tensors).tensors
        return op.local(None, {**op.operands, **dict(zip(routed_positions, tensors, strict=True))})

    declared = Rule(
        operands,
        [],
        emit=emit,
        contiguous=[0],
        index_operand=(indices_at, variable.dims[0]),
        may_fail=True,
    )
    if not node.compiled:
        # The label "entry" already requires the first sizes to be equal.
        sizes_agree = _one_update_each(indices.dims[1:], updates.dims[1:])
        index_count = dims.product(indices.dims)
        declared.requires = [requirement.unless(-index_count) for requirement in sizes_agree]
    if is_routed:
        _, declared.indexes_locally = table_span(node, indices_at)
        declared.routed = [0]
        declared.expand_if_split = ["entry"]
        declared.expand = expand
        declared.emit_hooks = [router.owners]
    return declared
