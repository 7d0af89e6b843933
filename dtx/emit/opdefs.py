"""Derives the type attributes and the result types of the TensorFlow ops that dtx adds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dtx.ir import DType

# The ops that have each type signature. A signature reads "operands -> results".
# - An operand is the name of the attribute that holds its type, or `-` if it has none to set.
#   Operands beyond those listed set no attribute either.
# - `T*N` is a list of operands of type T, whose length is the attribute N.
# - A result is the name of an attribute, or of a fixed type.
_OPS_BY_SIGNATURE = {
    "T -> T": """Identity Neg Exp Log Rsqrt Sqrt Square Floor Ceil Conj AddV2 Sub Mul RealDiv Div
        FloorDiv FloorMod Maximum Minimum BitwiseXor InvertPermutation Squeeze EnsureShape
        RightShift Enter Exit NextIteration MaxPool MaxPool3D AvgPool AvgPool3D""",
    "T -> bool": "ToBool Equal Less Greater GreaterEqual IsFinite IsNan",
    "- -> bool": "LogicalAnd LogicalOr LogicalNot LoopCond VarIsInitializedOp",
    "- T -> T": "SelectV2",
    "T Tidx -> T": "BroadcastTo Sum Prod Max Min Mean Cumsum Cumprod CumulativeLogsumexp",
    "- Tidx -> bool": "Any All",
    "T Tidx -> output_type": "ArgMax ArgMin",
    "T -> out_type": "Shape Size",
    "T -> int64": "Where",
    "- -> int64": "StringToHashBucketFast",
    "T -> T out_idx": "Unique",
    "T - -> T": "DynamicPartition",
    "T T -> out_type": "UpperBound",
    "- -> int32": "TensorListLength TensorArraySizeV3",
    "- -> resource float32": "TensorArrayV3",
    "- - T - -> float32": "TensorArrayWriteV3",
    "T -> type": "Bitcast",
    "SrcT -> DstT": "Cast",
    "T Tshape -> T": "Reshape",
    "T Tlen - -> T": "SplitV",
    "T Tperm -> T": "Transpose",
    "T Tdim -> T": "ExpandDims",
    "T Index -> T": "Slice StridedSlice TensorStridedSliceUpdate",
    "T Tblock_shape Tpaddings -> T": "SpaceToBatchND",
    "T Tblock_shape Tcrops -> T": "BatchToSpaceND",
    "Tsplits T -> int64 T int64": "RaggedTensorToSparse",
    "T -> Tsplits T": "RaggedRange",
    "Tidx - T -> T": "DenseBincount",
    "Tseed -> uint64 uint64": "StatelessRandomGetKeyCounter",
    "T Tpaddings - -> T": "Pad PadV2",
    "index_type T -> T": "Fill",
    "Tidx -> Tidx": "Range",
    "T*N -> T": "AddN Pack",
    "T*N Tidx -> T": "ConcatV2",
    "T*N -> T int32": "Merge",
    "T - -> T T": "Switch",
    "T - -> T int32": "TopKV2",
    "TI - T -> T": "OneHot",
    "Tparams Tindices Taxis -> Tparams": "GatherV2",
    "T Tindices -> T": "XlaDynamicSlice SegmentSum SegmentProd SegmentMin SegmentMax",
    "T Tindices Tnumsegments -> T": "UnsortedSegmentSum",
    "T Tidx Tsegmentids Tnumsegments -> T": """SparseSegmentSumWithNumSegments
        SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments""",
    "- Tindices -> dtype": "ResourceGather",
    "T Tout -> Tout": "RandomUniformInt",
    "dtype -> dtype": "PlaceholderWithDefault",
    "- -> dtype": "ReadVariableOp VarHandleOp Placeholder",
    "- dtype ->": "AssignVariableOp",
    "- -> Tkeys Tvalues": "LookupTableExportV2",
    "- Tin Tout ->": "LookupTableImportV2",
    "- -> element_dtype": "TensorListStack",
    "element_dtype shape_type -> variant": "TensorListFromTensor",
    "shape_type - -> variant": "EmptyTensorList",
    "- element_dtype - -> variant": "TensorListScatterIntoExistingList",
    "- -> resource": "MutexV2",
    "- -> variant": "MutexLock",
    "- ->": "NoOp ConsumeMutexLock DestroyResourceOp",
}

# These only move elements, and have no CPU kernel for some or all of the quantised types.
_MOVERS = """BroadcastTo DynamicPartition Pad PadV2 SelectV2 Slice SplitV StridedSlice
    TensorStridedSliceUpdate Transpose"""
LACKS_QUANTIZED_KERNELS = frozenset(_MOVERS.split())


class _Signature(NamedTuple):
    operands: list[str]
    results: list[str]

    @classmethod
    def parse(cls, text: str) -> "_Signature":
        operands, _, results = text.partition("->")
        return cls(operands.split(), results.split())


_SIGNATURES = {
    op: _Signature.parse(text) for text, ops in _OPS_BY_SIGNATURE.items() for op in ops.split()
}


def type_op(
    op: str, inputs: Sequence[DType], attrs: Mapping[str, Any]
) -> tuple[dict[str, Any], list[DType]]:
    """Returns all of an op's attributes and its result types, given its operand types.

    `attrs` must have the attributes that the operands do not decide, such as a Cast's `DstT`.
    """
    operands, results = _SIGNATURES[op]
    all_attrs: dict[str, Any] = {}
    if operands[0] == "T*N":
        list_length = len(inputs) - len(operands) + 1
        all_attrs["N"] = list_length
        # The last tensor of the list stands for all of them.
        operands = ["T", *operands[1:]]
        inputs = inputs[list_length - 1 :]
    for name, dtype in zip(operands, inputs, strict=False):
        if name != "-":
            all_attrs[name] = dtype
    all_attrs.update(attrs)

    if op == "VarHandleOp":
        # Its `dtype` is that of the variable, and not that of the handle.
        return all_attrs, [DType.resource]
    dtypes = [all_attrs[name] if name in all_attrs else DType[name] for name in results]
    repeats = all_attrs.get("num_split", all_attrs.get("num_partitions", 1))
    return all_attrs, dtypes * repeats
