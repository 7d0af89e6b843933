"""The ops that only compiled functions hold, and how XLA's kernels differ from TensorFlow's."""

from collections.abc import Sequence

from dtx.ir import FLOATS, INTEGERS, DType, Node, requirements
from dtx.rules.declaration import WHOLE, Entry, Misfit, Rule, Whole, rule
from dtx.rules.expansion import with_own_shape
from dtx.rules.operands import elements, rebuilt
from dtx.rules.traits import Trait, has, mark

mark("Where Unique*", Trait.SIZED_BY_DATA)
mark("MirrorPad* TensorScatter* ResizeBilinearGrad", Trait.REFUSES_EMPTY)
mark("*BackpropFilter* BiasAddGrad", Trait.SUMS_BATCH)
# On NaN, on infinities, on ties or at the edge of their domain. The last two mishandle strides.
_DIFFERING = {
    *("ArgMax", "ArgMin", "TopKV2", "InTopKV2", "Bucketize", "CumulativeLogsumexp", "LeftShift", "RightShift"),
    *("Betainc", "Igamma", "Igammac", "IgammaGradA", "Polygamma", "Zeta"),
    *("EluGrad", "ReluGrad", "Relu6Grad", "SeluGrad", "SqrtGrad", "MaxPoolGrad", "MaxPool3DGrad"),
    *("MaxPoolGradV2", "MaxPoolGradGrad", "MaxPoolGradGradV2", "MaxPool3DGradGrad"),
    *("StridedSliceGrad", "TensorStridedSliceUpdate"),
}


def differs_in_xla(op: str, operands: Sequence[DType], results: Sequence[DType]) -> bool:
    """Whether XLA's kernel refuses some operands that TensorFlow's takes, or gives other results beyond rounding."""
    if op in ("Max", "Min", "Maximum", "Minimum", "Relu6", "ClipByValue"):  # XLA passes over NaN.
        return operands[0] in FLOATS
    if op == "Cast":  # XLA saturates.
        return operands[0] not in (*INTEGERS, DType.bool) and results[0] in INTEGERS
    return op in _DIFFERING or has(op, Trait.DRAWS_FROM_SEED)


def _check_rank(node: Node, *lengths: int) -> None:
    if {*lengths} != {node.inputs[0].rank}:
        raise Misfit("its start and its slice must have the rank of its operand")


@rule("XlaDynamicSlice")
def dynamic_slice(node: Node) -> Rule:
    """The start is clamped so that the slice fits. So it is 0 along a dimension that is taken whole."""
    whole, taken = node.inputs[0].dims, elements(node.inputs[2])
    _check_rank(node, len(taken), len(elements(node.inputs[1])))
    pairs = list(enumerate(zip(taken, whole, strict=True)))
    source: list[Entry] = [dim if part == size else WHOLE for dim, (part, size) in pairs]
    result: list[Entry] = [dim if part == size else Whole(part) for dim, (part, size) in pairs]
    fits = [requirements.at_most(*pair, "the slice must fit its operand") for _, pair in pairs]
    return Rule([source, [WHOLE], rebuilt(node.inputs[2])], [result], emit=with_own_shape(2), requires=fits)


@rule("XlaDynamicUpdateSlice")
def dynamic_update_slice(node: Node) -> Rule:
    """The same holds of a dimension that is replaced whole."""
    whole, update = (value.dims for value in node.inputs[:2])
    _check_rank(node, len(update), len(elements(node.inputs[2])))
    pairs = list(enumerate(zip(update, whole, strict=True)))
    entries: list[Entry] = [dim if part == size else WHOLE for dim, (part, size) in pairs]
    result: list[Entry] = [dim if part == size else Whole(size) for dim, (part, size) in pairs]
    fits = [requirements.at_most(*pair, "the update must fit its operand") for _, pair in pairs]
    return Rule([entries, entries, [WHOLE]], [result], requires=fits)
