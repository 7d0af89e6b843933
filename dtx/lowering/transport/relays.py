"""All-gather and reduce-scatter within a group, as a hierarchy of subgroups if it is large.

That way n devices need about n log n edges, and not n squared. The bytes are the same as for direct
sends: a device is never sent what it has, and it passes on only what it has reduced.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dtx.emit import Emitter, Ref
from dtx.ir import Dim, dims

# The most tensors that one op concatenates, or splits a tensor into.
FAN = 8


class Contribution(NamedTuple):
    """One slice of the result of an all-gather, on the device that holds it."""

    holder: int
    # The tensor that the holder itself uses, and the one that it sends to the others.
    kept: Ref
    sent: Ref


def all_gather(
    emitter: Emitter, group: Sequence[int], contributions: Sequence[Contribution], dim: int
) -> list[Ref]:
    """Returns the concatenation of all contributions on each member of a group.

    Each subgroup concatenates its own first, and each member passes that on to a few others.
    """
    position_of = {device: position for position, device in enumerate(group)}
    known: dict[tuple[int, range], Ref] = {}

    def concatenated(receiver: int, span: range) -> Ref:
        """A span of the contributions, concatenated on the receiver."""
        if (receiver, span) not in known:
            operands = [source_for(receiver, subspan) for subspan in _subdivide(span)]
            known[receiver, span] = emitter.on(receiver).concat(operands, dim)
        return known[receiver, span]

    def source_for(receiver: int, span: range) -> Ref:
        """The same, on the one of the span's holders from which the receiver takes it."""
        holders = [contributions[position].holder for position in span]
        if len(span) == 1:
            contribution = contributions[span[0]]
            return contribution.kept if receiver in holders else contribution.sent
        if receiver in holders:
            return concatenated(receiver, span)
        return concatenated(holders[position_of[receiver] % len(span)], span)

    return [concatenated(device, range(len(contributions))) for device in group]


def reduce_scatter(
    emitter: Emitter,
    group: Sequence[int],
    tensors: Sequence[Ref],
    sizes: Sequence[Dim],
    dim: int,
    reduce: Callable[[Emitter, Sequence[Ref]], Ref],
) -> list[Ref]:
    """Reduces the members' tensors, and returns each member's slice of the result.

    `sizes` are those of the slices along `dim`. Each subgroup is first sent its range of every
    tensor, and then reduce-scatters that range by itself.
    """
    if len(group) == 1:
        return list(tensors)
    subgroups = _subdivide(range(len(group)))
    subgroup_sizes = [
        dims.total(sizes[position] for position in subgroup) for subgroup in subgroups
    ]
    # Indexed by sender, then by subgroup.
    slices = [
        emitter.on(device).split(tensor, subgroup_sizes, dim)
        for device, tensor in zip(group, tensors, strict=True)
    ]

    results = []
    for number, subgroup in enumerate(subgroups):
        # Members keep their own slices, and those from outside are dealt to them in rotation.
        inboxes: dict[int, list[Ref]] = {position: [] for position in subgroup}
        for sender, by_subgroup in enumerate(slices):
            receiver = sender if sender in subgroup else subgroup[sender % len(subgroup)]
            inboxes[receiver].append(by_subgroup[number])
        partial_results = [
            reduce(emitter.on(group[position]), inboxes[position]) for position in subgroup
        ]
        members = [group[position] for position in subgroup]
        member_sizes = [sizes[position] for position in subgroup]
        results += reduce_scatter(emitter, members, partial_results, member_sizes, dim, reduce)
    return results


def _subdivide(span: range) -> list[range]:
    """Divides a range into at most `FAN` consecutive ones."""
    size = math.ceil(len(span) / FAN)
    return [span[start : start + size] for start in range(0, len(span), size)]
