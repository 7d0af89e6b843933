"""StableHLO modules that were not translated into ops: an entire module, a single op that has no
rule, or a single elementwise op.
"""

from dtx.ir import Dim, Node, Requirement
from dtx.rules.declaration import CannotShard, Rule, Unsplit, rule
from dtx.rules.helpers.operands import elements, labels, rebuilt
from dtx.rules.traits import Trait
from dtx.tf.ops.xla import ELEMENTWISE, SHAPED_LIKE, SIZE_CHECK, WHY_REPLICATED


@rule("XlaCallModule", Trait.ANY_RANK)
def call_module(node: Node) -> Rule:
    if ELEMENTWISE in node.attrs:
        dims = labels(len(node.attrs["Sout"][0].dims))
        return Rule([dims if value.rank else [] for value in node.inputs], [dims])
    like_operands = node.attrs.get(SHAPED_LIKE, [-1] * len(node.outputs))
    shapes = [_result_shape(node, slot, like) for slot, like in enumerate(like_operands)]
    if WHY_REPLICATED in node.attrs:
        raise CannotShard(node.attrs[WHY_REPLICATED], shapes)
    # Any other module gives a constant.
    return Rule([], [[Unsplit(size) for size in shape or ()] for shape in shapes])


def _result_shape(node: Node, slot: int, like_operand: int) -> list[Dim | None] | None:
    """A result's declared shape, with the sizes that it leaves open taken from an operand.

    `like_operand` is that operand's position, or -1 for none.
    """
    declared = node.attrs["Sout"][slot].dims
    if declared is None:
        return None
    operand_sizes = dict(enumerate(node.inputs[like_operand].dims)) if like_operand >= 0 else {}
    return [operand_sizes.get(dim) if size is None else size for dim, size in enumerate(declared)]


@rule(SIZE_CHECK, Trait.INTERNAL)
def size_check(node: Node) -> Rule:
    """A module's assertion that one size equals another, or is at least as large.

    It becomes a requirement, so the op itself emits nothing.
    """
    (size,), (other,) = map(elements, node.inputs)
    text = node.attrs["text"]
    declared = Rule([rebuilt(value) for value in node.inputs], [], emit=lambda _: [])
    if node.attrs["is_equality"]:
        declared.requires_equal = [(size, other, text)]
    else:
        declared.requires = [Requirement(size - other, text, (size,))]
    return declared
