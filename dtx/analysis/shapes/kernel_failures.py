"""Decides whether an op may fail at run time, which keeps it from being removed as dead code."""

from collections.abc import Sequence

from dtx.ir import INDICES, Node, Value, proofs
from dtx.rules import Trait, has
from dtx.rules.factors import DimFactors, Factors


def kernel_may_fail(node: Node, factors: Factors) -> bool:
    """False only if the op's rule accounts for everything that its kernel might reject."""
    return may_reject_values(node, factors) or _may_reject_empty(node, factors)


def may_reject_values(node: Node, factors: Factors) -> bool:
    """Whether the kernel might reject operands that are not empty, such as a bad index."""
    rule = factors.rule
    if rule.may_fail or rule.is_identity or not node.outputs:
        return rule.may_fail
    if has(node, Trait.SHAPE_ONLY):
        return bool(node.inputs)
    return any(
        labelled_dims is not None and _is_unchecked(operand, labelled_dims)
        for operand, labelled_dims in zip(node.inputs, factors.operands, strict=True)
    )


def _may_reject_empty(node: Node, factors: Factors) -> bool:
    if not factors.rule.fails_on_empty or not node.outputs:
        return False
    sizes = (size for operand in node.inputs for size in operand.dims)
    return not all(proofs.is_never_negative(size - 1) for size in sizes)


def _is_unchecked(operand: Value, labelled_dims: Sequence[DimFactors]) -> bool:
    """Whether an operand has a rank, a size or index values of which the rule says nothing."""
    if operand.is_known:
        return False
    if operand.shape is None:
        return True
    labelled = {entry.dim for entry in labelled_dims}
    has_unlabelled_dynamic_size = any(
        not isinstance(size, int) and dim not in labelled for dim, size in enumerate(operand.dims)
    )
    may_hold_sizes = operand.dtype in INDICES and operand.rank > 0 and not labelled_dims
    return has_unlabelled_dynamic_size or may_hold_sizes
