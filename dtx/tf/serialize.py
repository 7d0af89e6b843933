"""Writes nodes, attributes and function signatures into protobuf messages."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtx.ir import DType, PartialShape, RawAttr, ShapeAttr
from dtx.tf import protos

_NUMBER_FIELDS = {bool: "b", int: "i", float: "f"}


@dataclass(frozen=True)
class FunctionName:
    """The value of an attribute that names a function, as opposed to a plain string."""

    name: str


def config_without_grappler() -> RawAttr:
    """A value for a call's attribute `config_proto` that keeps Grappler off its function."""
    config = protos.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})
    return RawAttr(protos.AttrValue(s=config.SerializeToString()).SerializeToString())


def write_shape(proto: Any, shape: PartialShape) -> None:
    """Fills an empty TensorShapeProto."""
    proto.SetInParent()  # A scalar's shape sets no field, and must still be present.
    proto.unknown_rank = shape is None
    for size in shape or ():
        proto.dim.add(size=-1 if size is None else size)


def write_node(
    proto: Any, name: str, op: str, inputs: Iterable[str], device: str, attrs: Mapping[str, Any]
) -> None:
    """Fills an empty NodeDef. An array among `attrs` takes its type from the attribute `dtype`."""
    proto.name = name
    proto.op = op
    proto.device = device
    proto.input.extend(inputs)
    for key, value in attrs.items():
        if isinstance(value, np.ndarray):
            _write_tensor(proto.attr[key].tensor, value, attrs["dtype"])
        else:
            _write_attr(proto.attr[key], value)


def _write_tensor(proto: Any, array: Any, dtype: DType) -> None:
    proto.dtype = dtype.value
    write_shape(proto.tensor_shape, array.shape)
    if dtype == DType.string:
        proto.string_val.extend(array.flat)
    else:
        proto.tensor_content = array.tobytes()


def _write_attr(proto: Any, value: Any) -> None:
    if isinstance(value, RawAttr):
        proto.ParseFromString(value.serialized)
    elif isinstance(value, ShapeAttr):
        write_shape(proto.shape, value.dims)
    elif isinstance(value, FunctionName):
        proto.func.name = value.name
    elif isinstance(value, list):
        _write_list(proto.list, value)
    else:
        field, encoded = _encode_scalar(value)
        setattr(proto, field, encoded)


def _write_list(proto: Any, items: list[Any]) -> None:
    proto.SetInParent()  # An empty list sets no field, and must still be present.
    for item in items:
        if isinstance(item, ShapeAttr):
            write_shape(proto.shape.add(), item.dims)
        elif isinstance(item, FunctionName):
            proto.func.add(name=item.name)
        else:
            field, encoded = _encode_scalar(item)
            getattr(proto, field).append(encoded)


def _encode_scalar(value: Any) -> tuple[str, Any]:
    """The field of an AttrValue that holds a type, a string or a number, and what it holds."""
    if isinstance(value, DType):
        return "type", value.value
    if isinstance(value, str):
        return "s", value.encode("utf-8", "surrogateescape")
    return _NUMBER_FIELDS[type(value)], value
