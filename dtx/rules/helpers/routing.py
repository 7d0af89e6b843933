"""Taking indices, and what goes with them, to the devices whose blocks they point into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dtx.emit import Ref
from dtx.ir import Dim, DType, Locality, Node, Span, Value, dims
from dtx.rules.expansion import EmitHook, Expansion, Local
from dtx.sharding import Axes, DimLayout, Mesh, Run, Sharding, Splits, block_range
from dtx.sharding.tensor_sharding import compose, splits_of
from dtx.spmd import Label, Reply, Route, Sharded


class Delivery(NamedTuple):
    """Entries at their owners: the indices, which are still global, and then what came with them."""

    tensors: Sequence[Sharded]
    reply: Callable[[Sharded, Sharded], Sharded] | None = (
        None  # gives the second the answers; None if none has left
    )
    index_rank: int = 1  # before they left

    def answers(self, op: Expansion, result: Sharded) -> Sharded:
        """A new tensor for what the owners make of the entries, where the senders are to have `result`."""
        if self.reply is None:
            return result
        keys, skipped = self.tensors[0], self.index_rank
        sharding = Sharding((keys.sharding.dims[0], *result.sharding.dims[skipped:]))
        return op.tensor(result.dtype, (keys.dims[0], *result.dims[skipped:]), sharding)

    def back(self, answers: Sharded, result: Sharded) -> Sharded:
        return answers if self.reply is None else self.reply(answers, result)


def splits_over(span: Span, axes: Axes, mesh: Mesh) -> Splits:
    return compose([splits_of(DimLayout(axes), span.blocks, mesh), ()], span)


@dataclass(frozen=True)
class Router:
    """For indices into a dimension that carries `label`. A rule that uses one lists `owners` among its parts."""

    label: Label
    span: Span
    drops_negative: bool = False
    checks: Dim = 1  # as TensorFlow does only if this is above 0

    def shared(self, op: Expansion | Local, keys: Sharded) -> Axes:
        """The axes that split both the indices and what they point into."""
        return tuple(axis for axis in keys.sharding.axes if axis in op.axes(self.label))

    def is_local(self, op: Expansion, keys: Sharded, is_vector: bool = False) -> bool:
        known, axes = locality_of(keys, is_vector), op.axes(self.label)
        if not axes or known is None or not known.is_sure or known.target != self.span:
            return not axes
        own = splits_over(Span(known.source, keys.dims[0] // known.source), axes, op.mesh)
        return keys.sharding.dims[0] == own and op.builder.are_made_in(
            [known.source, self.span.blocks], op.mesh.ways(axes)
        )

    def deliver(
        self,
        op: Expansion,
        keys: Sharded,
        *payloads: Sharded,
        is_vector: bool = False,
        owners: EmitHook | None = None,
    ) -> Delivery:
        """With `is_vector`, the last dimension of `keys` holds coordinates, and the first of them counts.

        A rule's second router needs a part of another name for its `owners`.
        """
        if self.is_local(op, keys, is_vector):
            return Delivery([keys, *payloads])
        rank, over, mesh = keys.rank - is_vector, self.shared(op, keys), op.mesh
        targets = op.tensor(DType.int32, keys.dims[:rank], Sharding(keys.sharding.dims[:rank]))
        # Along the label's other axes every device has the same entries, and keeps those that are its own.
        others = tuple(axis for axis in op.axes(self.label) if axis not in over)
        targets.per_device_axes = others
        op.local(owners or self.owners, [keys], [targets], fails_on_empty=False)
        first = op.varying(keys.dtype, (*keys.sharding.axes, *others), dims.product(targets.dims))
        arrived = [first, *(op.tensor(each.dtype, first.dims, first.sharding) for each in payloads)]
        for value, sent in zip(arrived, (keys, *payloads), strict=True):
            value.shape = (*value.dims, *sent.dims[rank:])
            value.sharding = Sharding((*value.sharding.dims, *sent.sharding.dims[rank:]))
        tally = op.tensor(DType.int64, (mesh.ways(over),), Sharding.replicated(1))
        tally.per_device_axes = first.sharding.axes
        known = locality_of(keys, is_vector)
        stays = (
            known is not None
            and points_into(known.target, self.span)
            and over == op.axes(self.label)
        )
        crossing = 0 if stays else (1 - 1 / mesh.ways(over)) / mesh.ways(others)
        op.builder.add(
            Route(op.node, [keys, *payloads, targets], [*arrived, tally], over, crossing)
        )

        def reply(answers: Sharded, result: Sharded) -> Sharded:
            return op.builder.add(
                Reply(op.node, [answers, targets, tally], [result], over, crossing)
            ).outputs[0]

        return Delivery(arrived, reply, rank)

    def owners(self, device: Local) -> Ref:
        """For each index, the member of this device's group that holds it; or one more than the last, if none does."""
        mesh, axes, keys = (
            device.mesh,
            device.axes(self.label),
            device.cast(device.inputs[0], DType.int64),
        )
        if device.operands[0].rank > device.results[0].rank:
            keys = device.op("GatherV2", keys, 0, device.results[0].rank)
        keys = checked_indices(device, keys, self.span.size, self.drops_negative, self.checks)
        over, ways = self.shared(device, device.operands[0]), mesh.ways(axes)
        members = {
            mesh.index(mesh.moved(device.device, over, at), axes): at
            for at in range(mesh.ways(over))
        }
        stops = [
            0,
            *(block_range(self.span.blocks, ways, at)[1] * self.span.inner for at in range(ways)),
        ]
        flat = device.op("Reshape", keys, [1, -1])
        blocks = device.op(
            "UpperBound", device.ints([stops], DType.int64), flat, out_type=DType.int32
        )
        chosen = device.op(
            "GatherV2", [members.get(at, len(members)) for at in range(-1, ways + 1)], blocks, 0
        )
        return device.op("Reshape", chosen, device.op("Shape", keys, out_type=DType.int32))

    def own(self, device: Local) -> Run:
        return device.span(self.label, self.span)


def locality_of(keys: Value, is_vector: bool = False) -> Locality | None:
    """Where its elements point. What is known of coordinates says nothing to an op that takes each for an index."""
    known = keys.locality
    return known if known and not known.is_splits and (is_vector or known.columns is None) else None


def table_span(node: Node, indices_at: int = 1, size: Dim | None = None) -> tuple[Span, bool]:
    """The dimension that these indices point into, and whether they are known or expected to stay in their block."""
    plain = Span(node.inputs[0].dims[0] if size is None else size)
    if (known := locality_of(node.inputs[indices_at], is_vector=True)) is None:
        return plain, False
    return (
        (known.target, True)
        if known.target.size == plain.size
        else (plain, points_into(known.target, plain))
    )


def points_into(target: Span, span: Span) -> bool:
    """Whether indices into the one are to be expected to suit the other.

    Counts that meet are mostly equal, and the splits of some rows are one more than those.
    """
    is_near = target == span or target.size + 1 == span.size
    return is_near or bool(dims.count_of(target.size) and dims.count_of(span.size))


def moved(device: Local, indices: Ref, amount: Dim, columns: Dim = 1) -> Ref:
    """Indices plus an amount; of coordinates, only the first."""
    if columns == 1 or amount == 0:
        return device.shifted(indices, amount)
    assert isinstance(columns, int)
    return device.op("AddV2", indices, device.ints([amount, *[0] * (columns - 1)], indices.dtype))


def checked_indices(
    device: Local,
    indices: Ref,
    sizes: Dim | Sequence[Dim],
    allow_negative: bool = False,
    picked: Dim = 1,
) -> Ref:
    """Fail the call on an index out of range, as the unsharded op does unless it picks no element. XLA checks none."""
    if device.origin.compiled or device.origin.attrs.get("bad_indices_policy") == "IGNORE":
        return indices
    holds = in_range(device, indices, sizes, allow_negative)
    if not dims.at_most(1, picked):
        holds = device.op(
            "LogicalOr",
            holds,
            device.op("Less", device.ints(picked, DType.int64), device.ints(1, DType.int64)),
        )
    return device.checked(
        indices,
        holds,
        f"{device.origin.name} ({device.origin.op}): an index is not in [0, {sizes})",
    )


def in_range(
    device: Local, indices: Ref, sizes: Dim | Sequence[Dim], allow_negative: bool = False
) -> Ref:
    below = device.op("Less", indices, device.ints(sizes, indices.dtype))
    if allow_negative:
        return below
    return device.op(
        "LogicalAnd", below, device.op("GreaterEqual", indices, device.ints(0, indices.dtype))
    )
