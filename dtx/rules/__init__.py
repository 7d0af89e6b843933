"""What dtx knows about each op: its sharding rule, its traits, and the code that applies them.

A rule goes through three stages:

1. `declare(node)` gives the op's `Rule` (declaration.py), which labels its dimensions.
2. `bind` (binding.py) gives the labels the node's sizes. The result is `Factors` (factors.py),
   which shape inference and propagation use.
3. Once the labels' splits are chosen, an `Expansion` (expansion.py) adds the op's steps to the
   Program.

The rules themselves are under `ops/`.
"""

import importlib
import pkgutil

from dtx.ir import DType, Node
from dtx.rules import ops
from dtx.rules.declaration import RULES, CannotShard, Rule
from dtx.rules.traits import Trait, has

__all__ = ["FAMILIES", "STRUCTURAL", "Trait", "declare", "has", "supported_ops"]

# A module for each family of ops. Importing one registers its rules.
FAMILIES = [
    importlib.import_module(module.name)
    for module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}.")
]
# These ops need no rule: the loader turns them into variables, copies, regions and lists.
STRUCTURAL = (
    "VarHandleOp",
    "IdentityN",
    "While",
    "StatelessWhile",
    "If",
    "StatelessIf",
    "Case",
    "StatelessCase",
    "OptionalFromValue",
    "OptionalNone",
    "OptionalGetValue",
    "OptionalHasValue",
    "XlaOptimizationBarrier",
    "PreventGradient",
    "XlaSharding",
)


def supported_ops() -> list[str]:
    """The TensorFlow op types that have a rule or need none."""
    with_rules = [op for op in RULES if not has(op, Trait.INTERNAL)]
    return sorted([*with_rules, *STRUCTURAL])


def declare(node: Node) -> Rule:
    """The node's rule. Raises CannotShard, with the reason, if the node must run replicated."""
    if node.op not in RULES:
        raise CannotShard("it has no sharding rule")
    has_variants = any(value.dtype == DType.variant for value in (*node.inputs, *node.outputs))
    if has_variants and not has(node, Trait.TAKES_LISTS):
        raise CannotShard("it works on a tensor of variants")
    if not has(node, Trait.ANY_RANK):
        for value in node.inputs:
            if value.shape is None:
                raise CannotShard(f"the shape of {value.name} is not known")
    return RULES[node.op](node)
