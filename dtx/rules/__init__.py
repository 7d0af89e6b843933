"""One declaration for each op type, in one module for each family."""

from __future__ import annotations

from dtx.ir.graph import Node
from dtx.rules import (
    contraction,
    convolution,
    creation,
    elementwise,
    gathering,
    linalg,
    lists,
    movement,
    normalization,
    pooling,
    random,
    rearranging,
    reduction,
    resizing,
    scan,
    scattering,
    selection,
    slicing,
    state,
)
from dtx.rules.signature import ANY_RANK, RULES, RunsWhole, Signature

FAMILIES = (
    elementwise,
    contraction,
    linalg,
    reduction,
    selection,
    scan,
    normalization,
    convolution,
    pooling,
    resizing,
    creation,
    movement,
    slicing,
    rearranging,
    gathering,
    scattering,
    random,
    state,
    lists,
)
# These need no rule: the loader turns them into variables, copies, regions and lists.
STRUCTURAL = (
    *("VarHandleOp", "IdentityN", "While", "StatelessWhile", "If", "StatelessIf", "Case", "StatelessCase"),
    *("OptionalFromValue", "OptionalNone", "OptionalGetValue", "OptionalHasValue"),
)


def supported_ops() -> list[str]:
    return sorted([*RULES, *STRUCTURAL])


def declare(node: Node) -> Signature:
    """Raises RunsWhole, with the reason, if the op cannot be sharded."""
    if node.op not in RULES:
        raise RunsWhole("it has no sharding rule")
    for value in () if node.op in ANY_RANK else node.inputs:
        if value.shape is None:
            raise RunsWhole(f"the shape of {value.name} is not known")
    return RULES[node.op](node)
