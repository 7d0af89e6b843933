"""XLA's sorts, and how XLA's kernels differ from TensorFlow's."""

import functools
from collections.abc import Sequence
from fnmatch import fnmatchcase

from dtx.ir import FLOATS, INTEGERS, DType, Node
from dtx.rules.declaration import Rule, rule
from dtx.rules.helpers.operands import axis_of, labels
from dtx.rules.helpers.xla_semantics import stretches_update
from dtx.rules.traits import Trait, has, mark

mark("Where Unique* DynamicPartition", Trait.SIZED_BY_DATA)
mark("MirrorPad* ScatterNd TensorScatter* ResizeBilinearGrad", Trait.REFUSES_EMPTY)
mark("*BackpropFilter* BiasAddGrad", Trait.SUMS_BATCH)

# On NaN, on infinities, on signed zeros, on ties or at the edge of their domain.
_AT_CORNERS = """
    ArgMax ArgMin TopKV2 ApproxTopK InTopKV2 Bucketize CumulativeLogsumexp LeftShift RightShift
    BesselI1 BesselI1e Betainc Igamma Igammac IgammaGradA Polygamma Zeta Xdivy Xlogy Xlog1py
    EluGrad ReluGrad Relu6Grad SeluGrad SqrtGrad RsqrtGrad ReciprocalGrad LRNGrad ResizeBilinear*
    DiagPart MirrorPadGrad FakeQuantWithMinMaxVars* QuantizeAndDequantize*
    MaxPool* AdjustHue AdjustSaturation AdjustContrastv2 RGBToHSV HSVToRGB ExtractImagePatches NonMaxSuppression*
"""
_BY_OTHER_METHODS = """
    LowerBound UpperBound Cholesky *MatrixDeterminant MatrixInverse MatrixSolve MatrixTriangularSolve TridiagonalSolve
    Qr Svd SelfAdjointEigV2
"""
_MISHANDLING_STRIDES = "StridedSliceGrad TensorStridedSliceUpdate"
# XLA has the algorithm ThreeFry too, and makes other numbers with Philox.
_GENERATORS = (
    "RngReadAndSkip RngSkip StatefulStandardNormalV2 StatefulTruncatedNormal StatefulUniform*"
)
_DIFFERING = f"{_AT_CORNERS} {_BY_OTHER_METHODS} {_MISHANDLING_STRIDES} {_GENERATORS}"
# XLA passes over NaN, or keeps the sign of a zero.
_DIFFERING_ON_FLOATS = "Max Min Maximum Minimum Relu6 ClipByValue Sign Unique UniqueV2"
# TensorFlow's kernels fail on some elements, mostly on indices out of range, and XLA's give an answer.
_UNCHECKED = """
    *Bincount *DynamicStitch DynamicPartition InvertPermutation MatrixBandPart ReverseSequence Segment*V2
    SparseSoftmaxCrossEntropyWithLogits SparseToDense UnravelIndex ClipByValue
"""
_INTEGER_DIVISIONS = "Div FloorDiv FloorMod Mod TruncateDiv TruncateMod Pow"


@functools.cache
def _is_among(op: str, globs: str) -> bool:
    return any(fnmatchcase(op, pattern) for pattern in globs.split())


def differs_in_xla(op: str, operands: Sequence[DType], results: Sequence[DType]) -> bool:
    """Whether XLA's kernel refuses some operands that TensorFlow's takes, or gives other results beyond rounding."""
    if _is_among(op, _DIFFERING_ON_FLOATS):
        return operands[0] in FLOATS
    if op == "Mean":  # Of no integers, XLA gives -1.
        return operands[0] in INTEGERS
    if op == "Cast":  # XLA saturates.
        return operands[0] not in (*INTEGERS, DType.bool) and results[0] in INTEGERS
    return _is_among(op, _DIFFERING) or has(op, Trait.DRAWS_FROM_SEED)


def is_unchecked_in_xla(node: Node) -> bool:
    """Whether XLA's kernel may answer where TensorFlow's fails."""
    if _is_among(node.op, _INTEGER_DIVISIONS) and node.outputs[0].dtype in INTEGERS:
        divisors = node.inputs[1].constant
        return divisors is None or divisors.dtype == object or not (divisors > 0).all()
    return _is_among(node.op, _UNCHECKED) or stretches_update(node)


@rule("XlaSort XlaKeyValueSort XlaVariadicSort")
def sort(node: Node) -> Rule:
    rank, count = node.inputs[0].rank, len(node.outputs)
    axis = axis_of(node.inputs[-1], rank) if node.op == "XlaVariadicSort" else rank - 1
    return Rule([labels(rank)] * count, [labels(rank)] * count, unsplit=[axis])
