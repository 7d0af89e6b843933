"""Laying reductions out so that what moves between devices is the small result and not the operand."""

from collections.abc import Sequence

from dtx.rules.factors import Factors
from dtx.sharding import CostModel, Sharding
from dtx.spmd import Assignment, Sharded


def natural_assignment(
    factors: Factors,
    operands: dict[int, Sharded],
    views: dict[int, Sharding],
    asked: Sequence[Sharding],
    cost_model: CostModel,
) -> Assignment:
    """Give all operands one layout, the one that is cheapest to reach, and reduce in that."""
    reduced = {at: uses for at, uses in enumerate(factors.operands) if uses}

    def price(sharding: Sharding) -> int:
        moves = ((operands[at], views[at]) for at in reduced)
        return sum(
            int(cost_model.relayout(value.dims, view, sharding).sum()) * value.dtype.size
            for value, view in moves
        )

    if not reduced:
        return {}
    choices = list(dict.fromkeys(views[at] for at in reduced))
    common = choices[0] if len(choices) == 1 else min(choices, key=price)
    natural = factors.read(next(iter(reduced.values())), common, cost_model.mesh)
    wanted = [
        factors.read(uses, sharding, cost_model.mesh)
        for uses, sharding in zip(factors.results, asked, strict=False)
    ]
    return factors.merge([natural, *wanted], cost_model.mesh)[
        0
    ]  # It takes only those cuts that cost nothing.


def produces_directly(natural: Sharding, asked: Sharding) -> bool:
    """Whether finishing the pending reduction as a reduce-scatter already gives the layout asked for."""
    return (
        bool(natural.pending)
        and natural.reduced.contains(asked)
        and bool({*natural.pending} & {*asked.axes})
    )
