"""Sums up the tensors that cross from one pipeline stage to another."""

from collections import Counter, defaultdict
from typing import NamedTuple

from dtx.report.document import Signature, Transfer
from dtx.sharding import Mesh


class Crossing(NamedTuple):
    """All that one stage sends to another in one call."""

    source: int
    target: int
    tensors: Counter[str]  # The bytes of each tensor.
    guessed: bool  # Whether any of those figures depends on a guess.


def crossings(signature: Signature) -> list[Crossing]:
    """One crossing for each pair of stages that has traffic.

    The bytes of a transfer to several stages are shared equally among those.
    """
    if not signature.staging:
        return []
    axis = signature.staging.axis
    stage_mesh = Mesh({axis: len(signature.staging.stages)})
    traffic: dict[tuple[int, int], Counter[str]] = defaultdict(Counter)
    guessed: set[tuple[int, int]] = set()
    for transfer in signature.collectives:
        if axis not in transfer.axes:
            continue
        pairs = _stage_pairs(transfer, stage_mesh)
        for pair in pairs:
            traffic[pair][transfer.tensor] += transfer.bytes // len(pairs)
        if transfer.guessed:
            guessed.update(pairs)
    return [Crossing(*pair, traffic[pair], pair in guessed) for pair in sorted(traffic)]


def _stage_pairs(transfer: Transfer, stage_mesh: Mesh) -> list[tuple[int, int]]:
    """The sending and the receiving stage, for each stage that does not have the tensor yet."""
    senders = transfer.source_place.nearest_members(stage_mesh)
    receivers = transfer.target_place.members(stage_mesh)
    return [(senders[stage], stage) for stage in receivers if senders[stage] != stage]
