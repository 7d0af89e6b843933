"""Reading attribute, shape and tensor protos into Python values."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.errors import ModelError
from dtx.ir import DType, PartialShape, RawAttr, ShapeAttr

_REFERENCE_OFFSET = 100  # DT_FLOAT_REF is DT_FLOAT plus this
_VALUE_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "bool": "bool_val",
    "string": "string_val",
    "float16": "half_val",
    "bfloat16": "half_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), "int_val"),
}


def read_dtype(number: int) -> DType:
    try:
        return DType(number % _REFERENCE_OFFSET)
    except ValueError:
        raise ModelError(
            f"the model uses element type number {number}, which dtx does not know"
        ) from None


def read_shape(proto: Any) -> PartialShape:
    return (
        None
        if proto.unknown_rank
        else tuple(None if dim.size < 0 else dim.size for dim in proto.dim)
    )


def noted_shapes(node: Any) -> list[PartialShape]:
    """Of a node's results, as the exporter inferred them. Many graphs have none."""
    return (
        list(map(read_shape, node.attr["_output_shapes"].list.shape))
        if "_output_shapes" in node.attr
        else []
    )


def read_tensor(proto: Any) -> NDArray[Any] | None:
    """The tensor's value, or None for a type without one. A repeated value takes no memory."""
    dtype, shape = read_dtype(proto.dtype), tuple(dim.size for dim in proto.tensor_shape.dim)
    if dtype.name not in _VALUE_FIELDS or (dtype == DType.string and proto.tensor_content):
        return None
    if content := proto.tensor_content:
        return np.frombuffer(content, dtype.numpy).reshape(shape)
    listed = list(getattr(proto, _VALUE_FIELDS[dtype.name]))
    if dtype in (DType.float16, DType.bfloat16):
        values = np.array(listed, np.uint16).view(dtype.numpy)
    elif dtype in (DType.complex64, DType.complex128):
        values = np.array(listed, np.float64).view(np.complex128).astype(dtype.numpy)
    else:
        values = np.array(listed, dtype.numpy)
    if values.size == 0:
        values = np.full(1, b"" if dtype == DType.string else 0, dtype.numpy)
    if values.size == 1:
        return np.broadcast_to(values.reshape(()), shape)
    return np.pad(values, (0, math.prod(shape) - values.size), "edge").reshape(
        shape
    )  # The last value repeats.


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")


def read_attr(proto: Any) -> Any:
    match kind := proto.WhichOneof("value"):
        case "i" | "f" | "b":
            return getattr(proto, kind)
        case "s":
            return _text(proto.s)
        case "type" if proto.type:
            return read_dtype(proto.type)
        case "shape":
            return ShapeAttr(read_shape(proto.shape))
        case "list" | None if not proto.list.tensor and not proto.list.func:
            listed = proto.list
            shapes = [ShapeAttr(read_shape(shape)) for shape in listed.shape]
            return [
                *listed.i,
                *listed.f,
                *listed.b,
                *map(_text, listed.s),
                *map(read_dtype, listed.type),
                *shapes,
            ]
    functions = [proto.func] if kind == "func" else proto.list.func
    return RawAttr(proto.SerializeToString(), tuple(function.name for function in functions))
