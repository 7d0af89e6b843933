"""From nodes and Python values to protobuf messages."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtx.ir import DType, PartialShape, RawAttr, ShapeAttr
from dtx.tf import protos


@dataclass(frozen=True)
class FunctionName:
    name: str


def unoptimised() -> RawAttr:
    """The attribute `config_proto` of a call on which Grappler is not to run."""
    config = protos.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})
    return RawAttr(protos.AttrValue(s=config.SerializeToString()).SerializeToString())


def write_shape(proto: Any, shape: PartialShape) -> None:
    proto.SetInParent()
    proto.unknown_rank = shape is None
    for size in shape or ():
        proto.dim.add(size=-1 if size is None else size)


def write_node(
    proto: Any, name: str, op: str, inputs: Iterable[str], device: str, attrs: Mapping[str, Any]
) -> None:
    proto.name, proto.op, proto.device = name, op, device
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


def _field(value: Any) -> tuple[str, Any]:
    if isinstance(value, DType):
        return "type", value.value
    if isinstance(value, str):
        return "s", value.encode("utf-8", "surrogateescape")
    return {bool: "b", int: "i", float: "f"}[type(value)], value


def _write_attr(proto: Any, value: Any) -> None:
    if isinstance(value, RawAttr):
        proto.ParseFromString(value.serialized)
    elif isinstance(value, ShapeAttr):
        write_shape(proto.shape, value.dims)
    elif isinstance(value, FunctionName):
        proto.func.name = value.name
    elif not isinstance(value, list):
        setattr(proto, *_field(value))
    else:
        proto.list.SetInParent()
        for item in value:
            if isinstance(item, ShapeAttr):
                write_shape(proto.list.shape.add(), item.dims)
            elif isinstance(item, FunctionName):
                proto.list.func.add(name=item.name)
            else:
                name, stored = _field(item)
                getattr(proto.list, name).append(stored)
