"""XLA's sorts, and how XLA's kernels differ from TensorFlow's."""

from collections.abc import Sequence

from dtx.ir import FLOATS, INTEGERS, DType, Node
from dtx.rules.declaration import Rule, rule
from dtx.rules.operands import axis_of, labels
from dtx.rules.traits import Trait, has, mark

mark("Where Unique*", Trait.SIZED_BY_DATA)
mark("MirrorPad* TensorScatter* ResizeBilinearGrad", Trait.REFUSES_EMPTY)
mark("*BackpropFilter* BiasAddGrad", Trait.SUMS_BATCH)
# On NaN, on infinities, on ties or at the edge of their domain. The last two mishandle strides.
_DIFFERING = {
    *("ArgMax", "ArgMin", "TopKV2", "InTopKV2", "Bucketize", "CumulativeLogsumexp", "LeftShift", "RightShift"),
    *("LowerBound", "UpperBound"),  # XLA counts where TensorFlow bisects.
    *("Betainc", "Igamma", "Igammac", "IgammaGradA", "Polygamma", "Zeta"),
    *("EluGrad", "ReluGrad", "Relu6Grad", "SeluGrad", "SqrtGrad", "MaxPoolGrad", "MaxPool3DGrad"),
    *("MaxPoolGradV2", "MaxPoolGradGrad", "MaxPoolGradGradV2", "MaxPool3DGradGrad"),
    *("StridedSliceGrad", "TensorStridedSliceUpdate"),
}


def differs_in_xla(op: str, operands: Sequence[DType], results: Sequence[DType]) -> bool:
    """Whether XLA's kernel refuses some operands that TensorFlow's takes, or gives other results beyond rounding."""
    if op in ("Max", "Min", "Maximum", "Minimum", "Relu6", "ClipByValue"):  # XLA passes over NaN.
        return operands[0] in FLOATS
    if op == "Mean":  # Of no integers, XLA gives -1.
        return operands[0] in INTEGERS
    if op == "Cast":  # XLA saturates.
        return operands[0] not in (*INTEGERS, DType.bool) and results[0] in INTEGERS
    return op in _DIFFERING or has(op, Trait.DRAWS_FROM_SEED)


@rule("XlaSort XlaKeyValueSort XlaVariadicSort")
def sort(node: Node) -> Rule:
    rank, count = node.inputs[0].rank, len(node.outputs)
    axis = axis_of(node.inputs[-1], rank) if node.op == "XlaVariadicSort" else rank - 1
    return Rule([labels(rank)] * count, [labels(rank)] * count, whole=[axis])
