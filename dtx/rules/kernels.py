"""What TensorFlow's kernels cost beyond their FLOPs: their kind of arithmetic, and their copies."""

import functools
from fnmatch import fnmatchcase

from dtx.ir import Node
from dtx.machine import OpKind
from dtx.rules.ops.contraction import transposed_by_kernel
from dtx.rules.traits import Trait, has

# The first that matches applies. All other ops are elementwise.
_GLOBS = {
    OpKind.DEPTHWISE_CONVOLUTION: "DepthwiseConv*",
    OpKind.CONVOLUTION: "Conv2D* Conv3D* XlaConv* Conv",
    OpKind.PRODUCT: "*MatMul* *Einsum XlaDot*",
    OpKind.TRANSCENDENTAL: (
        "Exp Expm1 Log Log1p Pow Tanh Sigmoid Erf* Sin Sinh Cos Cosh Tan Asin* Acos* Atan* Elu "
        "Softplus Selu *gamma* Ndtri Xlog* *Softmax *SoftmaxCrossEntropy*"
    ),
    OpKind.REDUCTION: "Arg* Cum* *Segment* L2Loss BiasAddGrad",
    OpKind.TRANSPOSE: "*Transpose Reverse* Roll SpaceTo* *ToSpace*",
    OpKind.POOLING: "*Pool* XlaReduceWindow XlaSelectAndScatter LRN* Resize* CropAndResize*",
    OpKind.SORT: "TopK* ApproxTopK *Sort Unique* NonMaxSuppression* NthElement",
}
_SLICES = "Slice StridedSlice"
_UPDATES = "XlaDynamicUpdateSlice XlaScatter TensorScatter* TensorStridedSliceUpdate Inplace*"


def kind_of_op(node: Node) -> OpKind:
    if node.op == "Conv2D" and all(operand.rank == 4 for operand in node.inputs):
        image, filters = node.inputs
        channels = image.dims[1 if node.attrs.get("data_format") == "NCHW" else -1]
        if isinstance(channels, int) and channels != filters.dims[-2]:
            return OpKind.GROUPED_CONVOLUTION
    return _kind_of_op_type(node.op)


@functools.cache
def _kind_of_op_type(op: str) -> OpKind:
    if has(op, Trait.RANDOM) or has(op, Trait.DRAWS_FROM_SEED):
        return OpKind.RANDOM
    if has(op, Trait.REDUCES):
        return OpKind.REDUCTION
    return next((kind for kind, globs in _GLOBS.items() if _matches(op, globs)), OpKind.ELEMENTWISE)


@functools.cache
def _matches(op: str, globs: str) -> bool:
    return any(fnmatchcase(op, glob) for glob in globs.split())


def reads_only_its_result(node: Node) -> bool:
    """Whether an op skips the elements of its operand that it does not return."""
    return has(node, Trait.GATHERS) or _matches(node.op, _SLICES)


def touches_only_its_updates(node: Node) -> bool:
    """Whether an op changes some elements of its first operand in place, and skips the others."""
    return has(node, Trait.INDEXES_VARIABLE) or _matches(node.op, _UPDATES)


def copied_by_kernel(node: Node) -> list[int]:
    """The positions of the operands that an op makes a temporary copy of. -1 is its result."""
    kind = kind_of_op(node)
    if node.op == "Einsum":
        return transposed_by_kernel(node)
    if kind == OpKind.CONVOLUTION:
        # The kernel rearranges the filter, or computes its gradient in another arrangement.
        return [-1] if "BackpropFilter" in node.op else [1]
    return [0] if kind == OpKind.SORT or "CrossEntropy" in node.op else []
