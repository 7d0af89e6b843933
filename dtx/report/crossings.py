"""What passes from stage to stage."""

from collections import Counter, defaultdict
from typing import NamedTuple

from dtx.report.document import Signature
from dtx.sharding import Mesh, Place


class Crossing(NamedTuple):
    source: int
    target: int
    tensors: Counter[str]  # bytes in one call
    guessed: bool


def crossings(plan: Signature) -> list[Crossing]:
    """One for each pair of stages. A transfer to several counts for each as an equal share."""
    if not plan.staging:
        return []
    axis, guessed = plan.staging.axis, set[tuple[int, int]]()
    line = Mesh({axis: len(plan.staging.stages)})
    found: dict[tuple[int, int], Counter[str]] = defaultdict(Counter)
    for transfer in (each for each in plan.collectives if axis in each.axes):
        senders = Place.parse(transfer.from_at or {}).holders(line)
        pairs = [
            (senders[at], at)
            for at in Place.parse(transfer.to_at or {}).members(line)
            if senders[at] != at
        ]
        for pair in pairs:
            found[pair][transfer.tensor] += transfer.bytes // len(pairs)
        guessed.update(pairs if transfer.guessed else ())
    return [Crossing(*pair, found[pair], pair in guessed) for pair in sorted(found)]
