"""Partitions reductions so that the small result moves between devices, and not the operand."""

from collections.abc import Mapping, Sequence

from dtx.rules.factors import Factors
from dtx.sharding import CostModel, Sharding
from dtx.spmd import Assignment, Sharded


def natural_assignment(
    factors: Factors,
    operands: Mapping[int, Sharded],
    operand_shardings: Mapping[int, Sharding],
    result_shardings: Sequence[Sharding],
    cost_model: CostModel,
) -> Assignment:
    """The assignment that reduces the operands as they are sharded.

    If their shardings differ, all take the one that is cheapest to reach.
    """
    positions = [position for position, dim_factors in enumerate(factors.operands) if dim_factors]
    if not positions:
        return {}

    def bytes_to_reach(target: Sharding) -> int:
        total = 0
        for position in positions:
            operand = operands[position]
            moved = cost_model.sent_by_relayout(operand.dims, operand_shardings[position], target)
            total += int(moved.sum()) * operand.dtype.size
        return total

    choices = list(dict.fromkeys(operand_shardings[position] for position in positions))
    common = choices[0] if len(choices) == 1 else min(choices, key=bytes_to_reach)
    mesh = cost_model.mesh
    of_operands = factors.to_assignment(factors.operands[positions[0]] or [], common, mesh)
    of_results = [
        factors.to_assignment(dim_factors, sharding, mesh)
        for dim_factors, sharding in zip(factors.results, result_shardings, strict=False)
    ]
    # The operands come first, so the results add only those splits that cost nothing.
    assignment, _ = factors.merge([of_operands, *of_results], mesh)
    return assignment


def is_reduce_scatter(natural: Sharding, wanted: Sharding) -> bool:
    """Whether a reduce-scatter takes a result with a pending reduction to the wanted sharding."""
    is_scattered = not set(natural.pending).isdisjoint(wanted.axes)
    return is_scattered and natural.reduced.contains(wanted)
