"""All that dtx knows of single ops: one rule for each, their traits, and the engine that applies them."""

import importlib
import pkgutil

from dtx.ir import DType, Node
from dtx.rules import ops
from dtx.rules.declaration import RULES, CannotShard, Rule
from dtx.rules.traits import Trait, has

__all__ = ["FAMILIES", "STRUCTURAL", "Trait", "declare", "has", "supported_ops"]

FAMILIES = [
    importlib.import_module(each.name)
    for each in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}.")
]
# These need no rule: the loader turns them into variables, copies, regions and lists.
STRUCTURAL = (
    *(
        "VarHandleOp",
        "IdentityN",
        "While",
        "StatelessWhile",
        "If",
        "StatelessIf",
        "Case",
        "StatelessCase",
    ),
    *(
        "OptionalFromValue",
        "OptionalNone",
        "OptionalGetValue",
        "OptionalHasValue",
        "XlaOptimizationBarrier",
    ),
    *("PreventGradient", "XlaSharding"),
)


def supported_ops() -> list[str]:
    return sorted([*(op for op in RULES if not has(op, Trait.INTERNAL)), *STRUCTURAL])


def declare(node: Node) -> Rule:
    """Raises RunsWhole, with the reason, if the op cannot be sharded."""
    if node.op not in RULES:
        raise CannotShard("it has no sharding rule")
    has_variants = any(value.dtype == DType.variant for value in (*node.inputs, *node.outputs))
    if has_variants and not has(node, Trait.TAKES_LISTS):
        raise CannotShard("it works on a tensor of variants")
    for value in () if has(node, Trait.ANY_RANK) else node.inputs:
        if value.shape is None:
            raise CannotShard(f"the shape of {value.name} is not known")
    return RULES[node.op](node)
