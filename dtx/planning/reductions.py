"""Laying reductions out so that what moves between devices is the small result and not the operand."""

from collections.abc import Sequence

from dtx.rules.factors import Factors
from dtx.sharding import Meter, Tiling
from dtx.spmd import Assignment, Sharded


def natural_assignment(
    factors: Factors, operands: dict[int, Sharded], views: dict[int, Tiling], asked: Sequence[Tiling], meter: Meter
) -> Assignment:
    """Give all operands one layout, the one that is cheapest to reach, and reduce in that."""
    reduced = {at: uses for at, uses in enumerate(factors.operands) if uses}

    def price(tiling: Tiling) -> int:
        moves = ((operands[at], views[at]) for at in reduced)
        return sum(int(meter.relayout(value.dims, view, tiling).sum()) * value.dtype.size for value, view in moves)

    if not reduced:
        return {}
    choices = list(dict.fromkeys(views[at] for at in reduced))
    common = choices[0] if len(choices) == 1 else min(choices, key=price)
    natural = factors.read(next(iter(reduced.values())), common, meter.mesh)
    wanted = [factors.read(uses, tiling, meter.mesh) for uses, tiling in zip(factors.results, asked, strict=False)]
    return factors.merge([natural, *wanted], meter.mesh)[0]  # It takes only those cuts that cost nothing.


def produces_directly(natural: Tiling, asked: Tiling) -> bool:
    """Whether finishing the pending reduction as a reduce-scatter already gives the layout asked for."""
    return bool(natural.pending) and natural.settled.contains(asked) and bool({*natural.pending} & {*asked.axes})
