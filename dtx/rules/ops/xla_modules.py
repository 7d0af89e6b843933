"""StableHLO modules that were not opened: a whole one, one op that has no rule, or one that works on each element."""

from dtx.ir import Dim, Node, requirements
from dtx.rules.declaration import CannotShard, Rule, Unsplit, rule
from dtx.rules.helpers.operands import elements, labels, rebuilt
from dtx.rules.traits import Trait
from dtx.tf.ops.xla import ELEMENTWISE, SHAPED_LIKE, SIZE_CHECK, WHY_WHOLE


@rule("XlaCallModule", Trait.ANY_RANK)
def call_module(node: Node) -> Rule:
    if ELEMENTWISE in node.attrs:
        dims = labels(len(node.attrs["Sout"][0].dims))
        return Rule([dims if value.rank else [] for value in node.inputs], [dims])
    models = node.attrs.get(SHAPED_LIKE, [-1] * len(node.outputs))
    shapes = [_result_shape(node, *pair) for pair in enumerate(models)]
    if WHY_WHOLE in node.attrs:
        raise CannotShard(node.attrs[WHY_WHOLE], shapes)
    return Rule([], [[Unsplit(size) for size in shape or ()] for shape in shapes])  # a constant


def _result_shape(node: Node, at: int, model: int) -> list[Dim | None] | None:
    """The sizes that the op states, and in the place of the others those of an operand."""
    stated, like = (
        node.attrs["Sout"][at].dims,
        dict(enumerate(node.inputs[model].dims if model >= 0 else ())),
    )
    return (
        None
        if stated is None
        else [like.get(dim) if size is None else size for dim, size in enumerate(stated)]
    )


@rule(SIZE_CHECK, Trait.INTERNAL)
def size_check(node: Node) -> Rule:
    """What a module asserts of its sizes: that the first number is the second, or else at least that."""
    (size,), (other,) = map(elements, node.inputs)
    declared = Rule([rebuilt(value) for value in node.inputs], [], emit=lambda _: [])
    if node.attrs["is_equality"]:
        declared.equates = [(size, other, node.attrs["text"])]
    else:
        declared.requires = [requirements.Requirement(size - other, node.attrs["text"], (size,))]
    return declared
