"""Gathering and scattering within a group. A large one works in stages, so that n devices need n log n edges.

The bytes are those of sending directly: a device is never sent what it has, and sends only what it has summed.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from dtx.emit import Emitter, Ref
from dtx.ir import Dim, dims

FAN = 8  # the most parts that one op joins, or cuts a tensor into
Item = TypeVar("Item")


class Part(NamedTuple):
    holder: int
    kept: Ref  # as the holder itself takes it
    sent: Ref


def _teams(items: Sequence[Item]) -> list[Sequence[Item]]:
    size = -(-len(items) // FAN)
    return [items[start : start + size] for start in range(0, len(items), size)]


def gather(emitter: Emitter, group: Sequence[int], parts: Sequence[Part], dim: int) -> list[Ref]:
    """For each member, all the parts joined. Neighbours join theirs first, and each passes that on to a few others."""
    places = {device: at for at, device in enumerate(group)}
    made: dict[tuple[int, Sequence[int]], Ref] = {}

    def joined(receiver: int, span: Sequence[int]) -> Ref:
        if (receiver, span) not in made:
            made[receiver, span] = emitter.on(receiver).concat(
                [taken(receiver, team) for team in _teams(span)], dim
            )
        return made[receiver, span]

    def taken(receiver: int, team: Sequence[int]) -> Ref:
        holders = [parts[at].holder for at in team]
        if len(team) == 1:
            return parts[team[0]].kept if receiver in holders else parts[team[0]].sent
        return joined(
            receiver if receiver in holders else holders[places[receiver] % len(team)], team
        )

    return [joined(device, range(len(parts))) for device in group]


def scatter(
    emitter: Emitter,
    group: Sequence[int],
    tensors: Sequence[Ref],
    counts: Sequence[Dim],
    dim: int,
    reduce: Callable[[Emitter, Sequence[Ref]], Ref],
) -> list[Ref]:
    """For each member, its part of all the tensors, reduced. Each team is first sent its share, to deal with alone."""
    if len(group) == 1:
        return list(tensors)
    teams, results = _teams(range(len(group))), []
    sizes = [dims.total(counts[at] for at in team) for team in teams]
    shares = [
        emitter.on(device).split(tensor, sizes, dim)
        for device, tensor in zip(group, tensors, strict=True)
    ]
    for team, column in zip(teams, zip(*shares, strict=True), strict=True):
        taken: dict[int, list[Ref]] = {at: [] for at in team}
        for sender, share in enumerate(column):
            taken[sender if sender in taken else team[sender % len(team)]].append(share)
        sums = [reduce(emitter.on(group[at]), taken[at]) for at in team]
        results += scatter(
            emitter, [group[at] for at in team], sums, [counts[at] for at in team], dim, reduce
        )
    return results
