"""Sends indices, and the data that goes with them, to the devices whose blocks they point into.

This is how a gather or a scatter works where one mesh axis splits both the table and the indices.
Each index goes to its owner, the device that holds that row of the table, and any answer comes
back. Indices stay global throughout. Nothing is sent if a `Locality` proves that each device's
indices point into its own block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dtx.emit import Ref
from dtx.ir import Dim, DType, Locality, Node, Span, Value, dims
from dtx.rules.expansion import EmitHook, Expansion, Local
from dtx.rules.helpers.blocks import locate
from dtx.sharding import Axes, DimLayout, IndexRun, Mesh, Sharding, Splits, block_range
from dtx.sharding.tensor_sharding import contiguous_splits, flatten_splits, splits_of
from dtx.spmd import Label, Reply, Route, Sharded


class Delivery(NamedTuple):
    """Entries that have arrived at their owners, and the way back for answers to them."""

    tensors: Sequence[Sharded]  # the indices, which are still global, and then their payloads
    # `reply(answers, result)` adds the step that returns answers. It is None if nothing was sent.
    reply: Callable[[Sharded, Sharded], Sharded] | None = None
    # How many leading dimensions listed the entries before they were sent. They arrive as one.
    index_rank: int = 1

    def answers(self, op: Expansion, result: Sharded) -> Sharded:
        """A tensor for the owners' answers, which become `result` once they are sent back."""
        if self.reply is None:
            return result
        indices = self.tensors[0]
        shape = (indices.dims[0], *result.dims[self.index_rank :])
        splits = (indices.sharding.dims[0], *result.sharding.dims[self.index_rank :])
        return op.tensor(result.dtype, shape, Sharding(splits))

    def send_back(self, answers: Sharded, result: Sharded) -> Sharded:
        """Send the answers to the devices that the entries came from, as `result`."""
        return answers if self.reply is None else self.reply(answers, result)


def splits_over(span: Span, axes: Axes, mesh: Mesh) -> Splits:
    """The splits of a dimension whose `span.blocks` units are split contiguously over `axes`."""
    unit_splits = splits_of(DimLayout(axes), span.blocks, mesh)
    return flatten_splits([unit_splits, ()], [span.blocks, span.inner])


@dataclass(frozen=True)
class Router:
    """Routes indices into one dimension. A rule that uses one lists `owners` in its `emit_hooks`.

    Where its methods take `is_vector`, the last dimension of `keys` holds coordinates, as for a
    GatherNd, and the first coordinate is the index.
    """

    label: Label  # of the dimension that the indices point into
    span: Span  # that dimension's size, and the units in which it is split
    drops_negative: bool = False  # The op ignores negative indices instead of failing.
    # The elements that one index selects. TensorFlow checks indices only if there are any.
    elements_per_index: Dim = 1
    may_interleave: bool = False  # The rule lists the label under that name.

    def shared_axes(self, op: Expansion | Local, keys: Sharded) -> Axes:
        """The axes that split both the indices and the dimension that they point into."""
        return tuple(axis for axis in keys.sharding.axes if axis in op.axes(self.label))

    def owned_indices(self, device: Local) -> IndexRun:
        """The indices that this device owns."""
        return device.span(self.label, self.span)

    def is_local(self, op: Expansion, keys: Sharded, is_vector: bool = False) -> bool:
        """Whether each device's indices are sure to point into its own block."""
        axes = op.axes(self.label)
        if not axes:
            return True
        locality = locality_of(keys, is_vector)
        if locality is None or not locality.is_sure or locality.target != self.span:
            return False
        key_span = Span(locality.source, keys.dims[0] // locality.source)
        # Further splits lie within those blocks.
        splits = splits_over(key_span, axes, op.mesh)
        if keys.sharding.dims[0][: len(splits)] != splits:
            return False
        return op.builder.were_counted_in([locality.source, self.span.blocks], op.mesh.ways(axes))

    def deliver(
        self,
        op: Expansion,
        keys: Sharded,
        *payloads: Sharded,
        is_vector: bool = False,
        owners: EmitHook | None = None,
    ) -> Delivery:
        """Add the steps that send each index, with its entry of each payload, to its owner.

        A step names its hook, so a rule's second router must pass `owners` under another name.
        """
        if self.is_local(op, keys, is_vector):
            return Delivery([keys, *payloads])
        index_rank = keys.rank - 1 if is_vector else keys.rank
        shared_axes = self.shared_axes(op, keys)
        # Along the label's other axes all devices have the same entries, and each keeps its own.
        other_axes = tuple(axis for axis in op.axes(self.label) if axis not in shared_axes)

        index_sharding = Sharding(keys.sharding.dims[:index_rank])
        destinations = op.tensor(DType.int32, keys.dims[:index_rank], index_sharding)
        destinations.per_device_axes = other_axes
        op.local(owners or self.owners, [keys], [destinations], fails_on_empty=False)

        sent = [keys, *payloads]
        arrived = _arrivals(op, sent, index_rank, (*keys.sharding.axes, *other_axes))
        from_each = op.tensor(DType.int64, (op.mesh.ways(shared_axes),), Sharding.replicated(1))
        from_each.per_device_axes = arrived[0].sharding.axes
        fraction = self._remote_fraction(op, locality_of(keys, is_vector), shared_axes, other_axes)
        route = Route(op.node, [*sent, destinations], [*arrived, from_each], shared_axes, fraction)
        op.builder.add(route)

        def reply(answers: Sharded, result: Sharded) -> Sharded:
            operands = [answers, destinations, from_each]
            op.builder.add(Reply(op.node, operands, [result], shared_axes, fraction))
            return result

        return Delivery(arrived, reply, index_rank)

    def _remote_fraction(
        self, op: Expansion, locality: Locality | None, shared_axes: Axes, other_axes: Axes
    ) -> float:
        """The fraction of the entries that costs assume to change devices."""
        is_expected_local = locality is not None and points_into(locality.target, self.span)
        if is_expected_local and shared_axes == op.axes(self.label):
            return 0
        # Otherwise the indices are taken to be uniformly distributed.
        return (1 - 1 / op.mesh.ways(shared_axes)) / op.mesh.ways(other_axes)

    def owners(self, device: Local) -> Ref:
        """An emit hook: for each index, the member of this device's group that owns it.

        If no member does, it gives the number of members.
        """
        keys = self.indices(device)
        ways = device.mesh.ways(device.axes(self.label))
        members = self._members_by_block(device)
        member_of_bucket = [members.get(block, len(members)) for block in range(-1, ways + 1)]
        owners = device.op("GatherV2", member_of_bucket, self._buckets(device, keys), 0)
        return device.op("Reshape", owners, device.op("Shape", keys, out_type=DType.int32))

    def indices(self, device: Local) -> Ref:
        """The indices by which a device's entries are routed, checked and as int64."""
        keys = device.cast(device.inputs[0], DType.int64)
        index_rank = device.results[0].rank
        if device.operands[0].rank > index_rank:
            keys = device.op("GatherV2", keys, 0, index_rank)  # the first coordinate
        return checked_indices(
            device, keys, self.span.size, self.drops_negative, self.elements_per_index
        )

    def interleaved_splits(self, device: Local) -> Splits:
        """The label's splits if a block is not one range, which its rule may allow. Else none."""
        if not self.may_interleave:
            return ()
        splits = device.kernel.assignment.get(self.label, ())
        is_contiguous = splits == contiguous_splits(splits, self.span.size, device.mesh)
        return () if is_contiguous else splits

    def _buckets(self, device: Local, keys: Ref) -> Ref:
        """For each index, b + 1 if it lies in block b. Out of range, it is 0 or the last bucket."""
        if splits := self.interleaved_splits(device):
            blocks, _ = locate(device, keys, splits, self.span.size)
            buckets = device.op("AddV2", blocks, device.ints(1, DType.int64))
            is_valid = in_range(device, keys, self.span.size)
            return device.op("SelectV2", is_valid, buckets, device.ints(0, DType.int64))
        # A binary search among the blocks' boundaries.
        ways = device.mesh.ways(device.axes(self.label))
        stops = (block_range(self.span.blocks, ways, block)[1] for block in range(ways))
        boundaries = [0, *(stop * self.span.inner for stop in stops)]
        flat = device.op("Reshape", keys, [1, -1])
        sorted_row = device.ints([boundaries], DType.int64)
        return device.op("UpperBound", sorted_row, flat, out_type=DType.int32)

    def _members_by_block(self, device: Local) -> dict[int, int]:
        """For each block that a member of this device's group holds, which member that is."""
        mesh = device.mesh
        shared_axes = self.shared_axes(device, device.operands[0])
        members = {}
        for member in range(mesh.ways(shared_axes)):
            peer = mesh.peer(device.device, shared_axes, member)
            members[mesh.index(peer, device.axes(self.label))] = member
        return members


def _arrivals(op: Expansion, sent: Sequence[Sharded], index_rank: int, axes: Axes) -> list[Sharded]:
    """Tensors for routed entries. Their first `index_rank` dimensions become one shared count."""
    keys, *payloads = sent
    first = op.counted_vector(keys.dtype, axes, usual=dims.product(keys.dims[:index_rank]))
    arrived = [
        first,
        *(op.tensor(payload.dtype, first.dims, first.sharding) for payload in payloads),
    ]
    for arrival, source in zip(arrived, sent, strict=True):
        arrival.shape = (*arrival.dims, *source.dims[index_rank:])
        arrival.sharding = Sharding((*arrival.sharding.dims, *source.sharding.dims[index_rank:]))
    return arrived


# What is known of where indices point.


def locality_of(keys: Value, is_vector: bool = False) -> Locality | None:
    """What is known of where a tensor's elements point, if they are used as indices.

    What is known of coordinates holds for the first only, so it applies only with `is_vector`.
    """
    locality = keys.locality
    if locality is None or locality.is_splits:
        return None
    return locality if is_vector or locality.columns is None else None


def coordinate_count(locality: Locality) -> int:
    """How many coordinates each entry has. A plain index has one."""
    return 1 + len(locality.columns or ())


def table_span(node: Node, indices_at: int = 1, size: Dim | None = None) -> tuple[Span, bool]:
    """The dimension that an op's indices point into, and whether they are expected to be local.

    That dimension has this `size`. By default it is the first one of the first operand.
    """
    table = Span(node.inputs[0].dims[0] if size is None else size)
    locality = locality_of(node.inputs[indices_at], is_vector=True)
    if locality is None:
        return table, False
    if locality.target.size == table.size:
        return locality.target, True
    return table, points_into(locality.target, table)


def points_into(target: Span, span: Span) -> bool:
    """Whether indices that are local to the blocks of `target` are expected to be so for `span`.

    This is a heuristic, which affects plans and costs but never results. Two counts that meet are
    usually equal. And a dimension that is one larger is taken to hold the row splits of the
    target's rows, though any size that happens to be one larger passes too.
    """
    if target == span or target.size + 1 == span.size:
        return True
    return bool(dims.count_of(target.size) and dims.count_of(span.size))


# Emitting arithmetic and checks on indices.


def shift_indices(device: Local, indices: Ref, amount: Dim, columns: Dim = 1) -> Ref:
    """Indices plus an amount. If each has several `columns`, it is added to the first only."""
    if columns == 1 or amount == 0:
        return device.shifted(indices, amount)
    assert isinstance(columns, int)
    offsets = [amount] + [0] * (columns - 1)
    return device.op("AddV2", indices, device.ints(offsets, indices.dtype))


def checked_indices(
    device: Local,
    indices: Ref,
    sizes: Dim | Sequence[Dim],
    allow_negative: bool = False,
    picked: Dim = 1,
) -> Ref:
    """The indices, behind a check that fails the call wherever the unsharded op would.

    TensorFlow checks the range only if an index selects some elements, whose number is `picked`.
    XLA never checks.
    """
    origin = device.origin
    if origin.compiled or origin.attrs.get("bad_indices_policy") == "IGNORE":
        return indices
    is_valid = in_range(device, indices, sizes, allow_negative)
    if not dims.at_most(1, picked):
        count = device.ints(picked, DType.int64)
        picks_nothing = device.op("Less", count, device.ints(1, DType.int64))
        is_valid = device.op("LogicalOr", is_valid, picks_nothing)
    message = f"{origin.name} ({origin.op}): an index is not in [0, {sizes})"
    return device.checked(indices, is_valid, message)


def in_range(
    device: Local, indices: Ref, sizes: Dim | Sequence[Dim], allow_negative: bool = False
) -> Ref:
    """For each index, whether it lies in [0, size)."""
    is_below = device.op("Less", indices, device.ints(sizes, indices.dtype))
    if allow_negative:
        return is_below
    is_not_negative = device.op("GreaterEqual", indices, device.ints(0, indices.dtype))
    return device.op("LogicalAnd", is_below, is_not_negative)
