"""XLA's sorts, and how XLA's kernels differ from TensorFlow's."""

import functools
from collections.abc import Sequence
from fnmatch import fnmatchcase

from dtx.ir import FLOATS, INTEGERS, DType, Node
from dtx.rules.declaration import Rule, rule
from dtx.rules.helpers.operands import axis_of, labels
from dtx.rules.helpers.xla_semantics import broadcasts_update
from dtx.rules.ops.elementwise import is_positive_constant
from dtx.rules.traits import Trait, has, mark

mark("Where Unique* DynamicPartition", Trait.SIZED_BY_DATA)
mark("MirrorPad* ScatterNd TensorScatter* ResizeBilinearGrad", Trait.REFUSES_EMPTY)
mark("*BackpropFilter* BiasAddGrad", Trait.SUMS_BATCH)

# These differ on NaN, on infinities, on signed zeros, on ties or at the edge of their domain.
_DIFFER_IN_CORNER_CASES = """
    ArgMax ArgMin TopKV2 ApproxTopK InTopKV2 Bucketize CumulativeLogsumexp LeftShift RightShift
    BesselI1 BesselI1e Betainc Igamma Igammac IgammaGradA Polygamma Zeta Xdivy Xlogy Xlog1py
    EluGrad ReluGrad Relu6Grad SeluGrad SqrtGrad RsqrtGrad ReciprocalGrad LRNGrad ResizeBilinear*
    DiagPart MirrorPadGrad FakeQuantWithMinMaxVars* QuantizeAndDequantize*
    MaxPool* AdjustHue AdjustSaturation AdjustContrastv2 RGBToHSV HSVToRGB ExtractImagePatches
    NonMaxSuppression*
"""
_USE_OTHER_ALGORITHMS = """
    LowerBound UpperBound Cholesky *MatrixDeterminant MatrixInverse MatrixSolve
    MatrixTriangularSolve TridiagonalSolve Qr Svd SelfAdjointEigV2
"""
_MISHANDLE_STRIDES = "StridedSliceGrad TensorStridedSliceUpdate"
# XLA has the algorithm ThreeFry too, and draws other numbers with Philox.
_GENERATORS = """
    RngReadAndSkip RngSkip StatefulStandardNormalV2 StatefulTruncatedNormal StatefulUniform*
"""
_DIFFER = f"{_DIFFER_IN_CORNER_CASES} {_USE_OTHER_ALGORITHMS} {_MISHANDLE_STRIDES} {_GENERATORS}"
# XLA skips NaN, or keeps the sign of a zero.
_DIFFER_ON_FLOATS = "Max Min Maximum Minimum Relu6 ClipByValue Sign Unique UniqueV2"
# On some elements, mostly indices out of range, TensorFlow's kernels fail and XLA's give an answer.
_UNCHECKED = """
    *Bincount *DynamicStitch DynamicPartition InvertPermutation MatrixBandPart ReverseSequence
    Segment*V2 SparseSoftmaxCrossEntropyWithLogits SparseToDense UnravelIndex ClipByValue
"""
_INTEGER_DIVISIONS = "Div FloorDiv FloorMod Mod TruncateDiv TruncateMod Pow"


@functools.cache
def _matches(op: str, globs: str) -> bool:
    return any(fnmatchcase(op, pattern) for pattern in globs.split())


def differs_in_xla(op: str, operands: Sequence[DType], results: Sequence[DType]) -> bool:
    """Whether XLA's kernel differs from TensorFlow's by more than rounding.

    It does if it gives other results, or if it refuses some operands that TensorFlow's takes.
    """
    if _matches(op, _DIFFER_ON_FLOATS):
        return operands[0] in FLOATS
    if op == "Mean":
        # XLA gives -1 as the mean of no integers.
        return operands[0] in INTEGERS
    if op == "Cast":
        # XLA saturates.
        return operands[0] not in (*INTEGERS, DType.bool) and results[0] in INTEGERS
    return _matches(op, _DIFFER) or has(op, Trait.DRAWS_FROM_SEED)


def is_unchecked_in_xla(node: Node) -> bool:
    """Whether XLA's kernel may give an answer where TensorFlow's fails."""
    if _matches(node.op, _INTEGER_DIVISIONS) and node.outputs[0].dtype in INTEGERS:
        return not is_positive_constant(node.inputs[1])
    return _matches(node.op, _UNCHECKED) or broadcasts_update(node)


@rule("XlaSort XlaKeyValueSort XlaVariadicSort")
def sort(node: Node) -> Rule:
    """The sorted dimension is not split."""
    rank = node.inputs[0].rank
    axis = axis_of(node.inputs[-1], rank) if node.op == "XlaVariadicSort" else rank - 1
    tensors = [labels(rank)] * len(node.outputs)
    return Rule(tensors, tensors, unsplit=[axis])
