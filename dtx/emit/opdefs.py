"""The type attributes of the TensorFlow ops that dtx adds to a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from dtx.ir import DType

# "attribute of each input -> type of each result". `-` is an input of fixed type, and `T*N` a list
# of inputs whose length is N. A result is an attribute's name or a type's.
_FORMS = {
    "T -> T": """Identity Neg Exp Log Rsqrt Sqrt Square Floor Ceil Conj AddV2 Sub Mul RealDiv Div FloorDiv FloorMod
        Maximum Minimum BitwiseXor InvertPermutation Squeeze EnsureShape Enter Exit NextIteration
        MaxPool MaxPool3D AvgPool AvgPool3D""",
    "T -> bool": "ToBool Equal Less Greater GreaterEqual IsFinite IsNan",
    "- -> bool": "LogicalAnd LogicalOr LogicalNot LoopCond VarIsInitializedOp",
    "- T -> T": "SelectV2",
    "T Tidx -> T": "BroadcastTo Sum Prod Max Min Mean Cumsum Cumprod CumulativeLogsumexp",
    "- Tidx -> bool": "Any All",
    "T Tidx -> output_type": "ArgMax ArgMin",
    "T -> out_type": "Shape Size",
    "T -> int64": "Where",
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
    "T Index -> T": "Slice StridedSlice",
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
    "T Tidx Tsegmentids Tnumsegments -> T": """SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments
        SparseSegmentSqrtNWithNumSegments""",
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
_OPS = {
    op: (form.partition("->")[0].split(), form.partition("->")[2].split())
    for form, ops in _FORMS.items()
    for op in ops.split()
}


def type_op(
    op: str, inputs: Sequence[DType], attrs: Mapping[str, Any]
) -> tuple[dict[str, Any], list[DType]]:
    """All the attributes of such an op, and the types of its results."""
    operands, results = _OPS[op]
    typed: dict[str, Any] = {}
    if "*" in operands[0]:
        count = len(inputs) - len(operands) + 1
        typed["N"], operands, inputs = count, ["T", *operands[1:]], inputs[count - 1 :]
    typed |= {
        name: dtype for name, dtype in zip(operands, inputs, strict=False) if name != "-"
    } | dict(attrs)
    results = results * typed.get("num_split", typed.get("num_partitions", 1))
    return typed, [
        DType.resource if op == "VarHandleOp" else typed.get(name) or DType[name]
        for name in results
    ]
