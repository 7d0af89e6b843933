"""Describes a function's arguments and results for a SavedModel's object graph.

Each description is a dict with the fields of a StructuredValue proto.
"""

from typing import Any

from dtx.ir import DType, PartialShape
from dtx.tf.signatures import declared_shape


def tensor_spec(dtype: DType, shape: PartialShape, name: str = "") -> dict[str, Any]:
    """Describes a dense tensor."""
    spec = {"name": name, "dtype": dtype.value, "shape": _shape_fields(shape)}
    return {"tensor_spec_value": spec}


def output_spec(key: str, info: Any) -> dict[str, Any]:
    """Describes the TensorInfo of a signature's output, which may be sparse or ragged."""
    if info.HasField("composite_tensor"):
        return {"type_spec_value": info.composite_tensor.type_spec}
    if info.HasField("coo_sparse"):
        shape = {"tensor_shape_value": _shape_fields(declared_shape(info))}
        dtype = {"tensor_dtype_value": info.dtype}
        spec = {
            "type_spec_class": "SPARSE_TENSOR_SPEC",
            "type_state": {"tuple_value": {"values": [shape, dtype]}},
            "num_flat_components": 3,
        }
        return {"type_spec_value": spec}
    return tensor_spec(DType(info.dtype), declared_shape(info), key)


def parameter_name(key: str) -> str:
    """The Python name of an input. A loaded function orders its arguments by these names."""
    name = "".join(character if character.isalnum() else "_" for character in key)
    return name if name[:1].isalpha() else f"arg_{name}"


def _shape_fields(shape: PartialShape) -> dict[str, Any]:
    return {
        "unknown_rank": shape is None,
        "dim": [{"size": -1 if size is None else size} for size in shape or ()],
    }
