"""Scatters. In a split target each device applies the updates that fall into its block."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace

from dtx.emit import Operand, Ref
from dtx.ir import INDICES, Dim, DType, Effect, Node, Requirement, Span, Value, dims, requirements
from dtx.rules.declaration import UNSPLIT, CannotShard, Dims, Entry, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local, with_own_shape
from dtx.rules.helpers.operands import elements, integers, labels, named, plain, rebuilt
from dtx.rules.helpers.routing import Router, checked_indices, locality_of, moved, table_span
from dtx.rules.helpers.rowwise import RowWise, rows_of
from dtx.rules.ops.gathering import own_indices
from dtx.sharding import Reducer
from dtx.spmd import Sharded


def own_updates(
    device: Local, at: int, updates_at: int, depth: int | None, by_row: bool = False
) -> dict[int, Operand]:
    """The indices and updates that fall into this device's block, in their order. `depth` is an index's length."""
    indexed = range(depth or 1)
    if not any(device.axes(label) for label in indexed):
        sizes = [device.kernel.sizes[label] for label in indexed]
        # A kernel that meets a bad index has already changed some rows, and might not have on every device.
        is_shared = device.origin.effect == Effect.WRITES and device.mesh.devices > 1
        return (
            {at: checked_indices(device, device.inputs[at], sizes if depth else sizes[0])}
            if is_shared
            else {}
        )
    if by_row and depth and not any(map(device.axes, indexed[1:])):
        return {at: moved(device, device.inputs[at], -device.range(0).start, depth)}
    if (
        device.origin.compiled and device.inputs[at].dtype in INDICES
    ):  # XLA drops what then lies outside the block.
        starts = [device.range(label).start for label in indexed]
        offset = device.ints(starts if depth else starts[0], device.inputs[at].dtype)
        return {at: device.op("Sub", device.inputs[at], offset)}
    shape = device.operand_shape(at)[: -1 if depth else None]
    count, indices = dims.product(shape), device.inputs[at]
    local, inside = own_indices(
        device,
        device.op("Reshape", indices, [count, *filter(None, [depth])]),
        indexed,
        bool(depth),
        by_row,
    )
    kept = device.op("Reshape", device.op("Where", inside), [-1])
    changes: dict[int, Operand] = {
        at: device.cast(device.op("GatherV2", local, kept, 0), indices.dtype)
    }
    if device.operands[updates_at].rank or depth:
        rows = device.op(
            "Reshape",
            device.inputs[updates_at],
            [count, *device.operand_shape(updates_at)[len(shape) :]],
        )
        changes[updates_at] = device.op("GatherV2", rows, kept, 0)
    return changes


def _is_idle(device: Local) -> bool:
    """Whether its block of a variable is empty. The first is so only if the variable is, and the op then says so."""
    is_first = not device.mesh.index(device.device, device.operands[0].sharding.axes)
    return not device.results and not is_first and 0 in device.operand_shape()


def _depth(indices: Value) -> int:
    if not indices.rank or not isinstance(depth := indices.dims[-1], int) or not depth:
        raise CannotShard("the length of its index vectors is dynamic or 0")
    return depth


def _has_room(target: Sequence[Dim], indices: Value, updates: Value) -> Requirement:
    counts = tuple(map(dims.product, (target, indices.dims, updates.dims)))
    text = "its target, indices and updates must not be empty, unless the last two both are"
    return Requirement(functools.reduce(dims.minimum, counts) - 1, text, counts).unless(
        -counts[1] - counts[2]
    )


def _one_update_each(indices: Sequence[Dim], updates: Sequence[Dim]) -> list[Requirement]:
    """A variable's kernel checks this too, but a failure there would pass for a write that was cut off."""
    return [
        requirements.equal(*pair, "each index must have one update")
        for pair in zip(indices, updates, strict=False)
    ]


def _by_row(node: Node, at: int, rows: Dim) -> Span | None:
    """How the indices run along the target's rows, if those of each row name only that row, as in a routing mask."""
    column, depth = node.inputs[at], node.inputs[at].dims[-1]
    inner = (
        dims.quotient(column.dims[0], rows)
        if column.rank > 1 and not dims.count_of(rows) and rows != 0
        else None
    )
    if inner is None or node.effect or node.inputs[at + 1].dims[:1] != column.dims[:1]:
        return None
    while (
        (maker := column.producer)
        and maker.op in ("Reshape", "Cast", "Identity")
        and not column.locality
    ):
        if (
            (column := maker.inputs[0]).dtype not in INDICES
            or not column.rank
            or column.dims[-1] != depth
        ):
            return None
    known = locality_of(column, is_vector=True)
    if known is None and maker and maker.op in ("Pack", "ConcatV2"):
        axis = maker.attrs["axis"] if maker.op == "Pack" else integers(maker.inputs[-1])[0]
        known = locality_of(maker.inputs[0]) if axis in (-1, column.rank - 1) else None
    is_own = known and known.is_sure and (known.source, known.target) == (rows, Span(rows))
    return Span(rows, inner) if is_own else None


@rule("ScatterNd")
def scatter_nd(node: Node) -> Rule:
    indices, sizes = node.inputs[0], elements(node.inputs[2])
    depth, picks = _depth(indices), named("index", indices.rank - 1)
    by_row = _by_row(node, 0, sizes[0]) if sizes else None

    def emit(device: Local) -> list[Ref]:
        return device.changed({**own_updates(device, 0, 1, depth, bool(by_row)), 2: device.shape()})

    requires, inner = [_has_room(sizes, *node.inputs[:2])], labels(len(sizes))[depth:]
    if dims.count_of(indices.dims[0]) and node.inputs[1].dims[1:] == tuple(sizes[depth:]):
        with contextlib.suppress(
            CannotShard
        ):  # Unless each device is known to have its own rows, they are partial.
            rows = RowWise(node, rows_of(node, 0, sizes[0]))
            rows.takes_entries(0, 1, rest=inner)
            rows.takes_shape(2)
            rows.gives_rows(0, *map(Unsplit, sizes[1:depth]), *inner)
            declared = rows.rule(
                lambda device, changes: device.changed({**changes, 2: device.shape()})
            )
            return replace(declared, emit=with_own_shape(2), requires=requires, fails_on_empty=True)
    declared = Rule(
        [], [labels(len(sizes))], dict(enumerate(sizes)), emit=emit, ranged=range(depth)
    )
    entries = [declared.spanning(0, by_row), *picks[1:]] if by_row else picks
    declared.operands = [[*entries, UNSPLIT], entries + inner, rebuilt(node.inputs[2])]
    if node.outputs[0].dtype not in (DType.bool, DType.string):
        declared.reduce = dict.fromkeys(plain(picks[bool(by_row) :]), Reducer.ADD)
    declared.fails_on_empty = declared.fails = True
    declared.requires = requires
    return declared


@rule("TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax TensorScatterUpdate")
@rule(
    "ResourceScatterNdAdd ResourceScatterNdSub ResourceScatterNdMin ResourceScatterNdMax ResourceScatterNdUpdate"
)
def scatter_into(node: Node) -> Rule:
    target, indices = node.inputs[:2]
    depth = _depth(indices)
    by_row = _by_row(node, 1, target.dims[0]) if target.rank else None

    def emit(device: Local) -> list[Ref]:
        return (
            []
            if _is_idle(device)
            else device.changed(own_updates(device, 1, 2, depth, bool(by_row)))
        )

    results, requires = (
        [labels(target)] * len(node.outputs),
        [_has_room(target.dims, *node.inputs[1:3])],
    )
    if node.effect:
        requires += _one_update_each(indices.dims[:-1], node.inputs[2].dims)
    declared = Rule(
        [],
        results,
        emit=emit,
        ranged=range(depth),
        requires=requires,
        fails_on_empty=True,
        fails=True,
    )
    entries = [
        declared.spanning(0, by_row) if by_row and not dim else UNSPLIT
        for dim in range(indices.rank - 1)
    ]
    declared.operands = [
        labels(target),
        [*entries, UNSPLIT] if by_row else None,
        [*entries, *labels(target)[depth:]],
    ]
    return declared


@rule("ResourceScatterAdd ResourceScatterSub ResourceScatterMul ResourceScatterDiv")
@rule("ResourceScatterMin ResourceScatterMax ResourceScatterUpdate")
def scatter_rows(node: Node) -> Rule:
    return row_update(node, indices_at=1, updates_at=2)


def row_update(node: Node, indices_at: int, updates_at: int) -> Rule:
    """An op that changes some rows of its variables. Where one axis splits both, updates go only to their owners."""
    variable, indices = node.inputs[0], node.inputs[indices_at]
    operands: list[Dims | None] = [
        labels(variable) if v.dtype == DType.resource else None for v in node.inputs
    ]
    is_routed = bool(indices.rank and variable.rank) and not node.compiled
    entries: list[Entry] = [
        "entry" if is_routed and not dim else UNSPLIT for dim in range(indices.rank)
    ]
    sent = [indices_at, *[updates_at] * bool(node.inputs[updates_at].rank)]
    for at, rest in zip(sent, ([], labels(variable)[1:]), strict=False):
        operands[at] = [*entries, *rest]
    router = Router(0, Span(variable.dims[0]))

    def emit(device: Local) -> list[Ref]:
        return (
            []
            if _is_idle(device)
            else device.changed(own_updates(device, indices_at, updates_at, None))
        )

    def expand(op: Expansion) -> Sequence[Sharded]:
        shared = router.shared(op, op.given[indices_at])
        tensors: Sequence[Sharded] = [op.relaid(op.given[at], shared) for at in sent]
        tensors = router.deliver(op, *tensors).tensors if shared else tensors
        return op.local(None, {**op.given, **dict(zip(sent, tensors, strict=True))})

    declared = Rule(
        operands, [], emit=emit, ranged=[0], indexes=(indices_at, variable.dims[0]), fails=True
    )
    if not node.compiled:  # The label "entry" already holds the first sizes equal.
        is_empty = -dims.product(indices.dims)
        later = _one_update_each(indices.dims[1:], node.inputs[updates_at].dims[1:])
        declared.requires = [each.unless(is_empty) for each in later]
    if not is_routed:
        return declared
    declared.indexes_locally = table_span(node, indices_at)[1]
    return replace(
        declared, routed=[0], special=["entry"], expand=expand, emit_hooks=[router.owners]
    )
