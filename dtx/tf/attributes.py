"""Reads attribute, shape and tensor protos into Python values."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.errors import ModelError
from dtx.ir import DType, PartialShape, RawAttr, ShapeAttr

_REFERENCE_OFFSET = 100  # DT_FLOAT_REF is DT_FLOAT plus this, and likewise for other types.
# The field of a TensorProto that lists the elements of each type.
VALUE_FIELDS = {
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
    # Constants of 16-bit codes stay unread, and so are no weights: no variable can hold them.
    **dict.fromkeys(("qint8", "quint8", "qint32"), "int_val"),
}


def read_dtype(number: int) -> DType:
    """The type with this DataType number. A TF1 reference type reads as its plain type."""
    try:
        return DType(number % _REFERENCE_OFFSET)
    except ValueError:
        raise ModelError(
            f"the model uses element type number {number}, which dtx does not know"
        ) from None


def read_shape(proto: Any) -> PartialShape:
    if proto.unknown_rank:
        return None
    return tuple(None if dim.size < 0 else dim.size for dim in proto.dim)


def recorded_output_shapes(node: Any) -> list[PartialShape]:
    """The shapes that the exporter inferred for a NodeDef's results. Many graphs have none."""
    if "_output_shapes" not in node.attr:
        return []
    return [read_shape(shape) for shape in node.attr["_output_shapes"].list.shape]


def read_tensor(proto: Any) -> NDArray[Any] | None:
    """The value of a TensorProto, or None for a type or an encoding that dtx does not read.

    A tensor of one repeated element comes as a broadcast view, which takes no memory.
    """
    dtype = read_dtype(proto.dtype)
    shape = tuple(dim.size for dim in proto.tensor_shape.dim)
    content = proto.tensor_content
    if dtype.name not in VALUE_FIELDS or (dtype == DType.string and content):
        return None
    if content:
        return np.frombuffer(content, dtype.numpy).reshape(shape)

    elements = _listed_elements(proto, dtype)
    if elements.size == 0:
        elements = np.full(1, b"" if dtype == DType.string else 0, dtype.numpy)
    if elements.size == 1:
        return np.broadcast_to(elements.reshape(()), shape)
    # If too few elements are listed, the last one repeats.
    missing = math.prod(shape) - elements.size
    return np.pad(elements, (0, missing), "edge").reshape(shape)


def _listed_elements(proto: Any, dtype: DType) -> NDArray[Any]:
    listed = list(getattr(proto, VALUE_FIELDS[dtype.name]))
    if dtype in (DType.float16, DType.bfloat16):  # These are listed as their bits.
        return np.array(listed, np.uint16).view(dtype.numpy)
    if dtype in (DType.complex64, DType.complex128):  # These are listed as pairs of floats.
        return np.array(listed, np.float64).view(np.complex128).astype(dtype.numpy)
    return np.array(listed, dtype.numpy)


def read_attr(proto: Any) -> Any:
    """The Python value of an AttrValue. Tensors and functions stay serialized, in a `RawAttr`."""
    kind = proto.WhichOneof("value")
    match kind:
        case "i" | "f" | "b":
            return getattr(proto, kind)
        case "s":
            return _decode(proto.s)
        case "type" if proto.type:
            return read_dtype(proto.type)
        case "shape":
            return ShapeAttr(read_shape(proto.shape))
        case "list" | None if not proto.list.tensor and not proto.list.func:
            return _read_list(proto.list)
    functions = [proto.func] if kind == "func" else proto.list.func
    return RawAttr(proto.SerializeToString(), tuple(function.name for function in functions))


def _read_list(proto: Any) -> list[Any]:
    """The items of a list attribute, which fills at most one of these fields."""
    return [
        *proto.i,
        *proto.f,
        *proto.b,
        *map(_decode, proto.s),
        *map(read_dtype, proto.type),
        *[ShapeAttr(read_shape(shape)) for shape in proto.shape],
    ]


def _decode(raw: bytes) -> str:
    """A string attribute may hold any bytes. This decoding can be undone exactly."""
    return raw.decode("utf-8", "surrogateescape")
