"""Runs a fused optimiser op whose state is split further than its weight, as in ZeRO stage 1.

Each device updates only the block of the weight for which it has the state. Only the weight's new
blocks move. With `w` replicated and `m` split, `ResourceApplyMomentum(w, m, ..., g)` becomes:

    %0 = AllScatter(Read(w))
    %1 = VarHandleOp(%0)            # a temporary variable
    ResourceApplyMomentum(%1, m, ..., g)
    Assign(w, AllGather(Read(%1)))
"""

from collections.abc import Sequence
from dataclasses import replace

from dtx.planning.partition.expander import Expander, Site
from dtx.planning.partition.variable_copies import (
    assign_variable,
    read_variable,
    temporary_variable,
)
from dtx.spmd import ProgramBuilder, Sharded


def is_elementwise_update(site: Site) -> bool:
    """Whether the op changes its variables element by element, and so runs on any blocks."""
    rule = site.factors.rule
    has_labels = all(site.factors.operands[position] for position in site.resources)
    is_plain = rule.emit is None and rule.expand is None and not rule.results
    return has_labels and is_plain and not site.forbidden_axes


def update_through_copies(
    builder: ProgramBuilder, expander: Expander, site: Site
) -> Sequence[Sharded]:
    """Adds the op's steps. A variable that does not fit the others is copied out and back."""
    node = site.node
    copies = {}
    for position, sharding in expander.misfit_variables(site).items():
        assert sharding is not None
        value = read_variable(builder, node, site.operands[position])
        copies[position] = temporary_variable(builder, node, builder.relayout(value, sharding))
    shardings = site.operand_shardings | {at: copy.sharding for at, copy in copies.items()}
    results = expander.expand(
        replace(site, operands=site.operands | copies, operand_shardings=shardings)
    )
    for position, copy in copies.items():
        assign_variable(builder, node, site.operands[position], read_variable(builder, node, copy))
    return results
