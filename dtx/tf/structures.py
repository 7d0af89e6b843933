"""The types of a function's arguments and results, as the fields of TensorFlow's StructuredValue."""

from typing import Any

from dtx.ir import DType, PartialShape
from dtx.tf.signatures import stated_shape


def tensor_spec(dtype: DType, shape: PartialShape, name: str = "") -> dict[str, Any]:
    return {"tensor_spec_value": {"name": name, "dtype": dtype.value, "shape": _shape(shape)}}


def output_spec(key: str, info: Any) -> dict[str, Any]:
    """Of an entry of a SignatureDef, which may be sparse or ragged."""
    if info.HasField("composite_tensor"):
        return {"type_spec_value": info.composite_tensor.type_spec}
    if info.HasField("coo_sparse"):
        state = [
            {"tensor_shape_value": _shape(stated_shape(info))},
            {"tensor_dtype_value": info.dtype},
        ]
        spec = {
            "type_spec_class": "SPARSE_TENSOR_SPEC",
            "type_state": {"tuple_value": {"values": state}},
        }
        return {"type_spec_value": {**spec, "num_flat_components": 3}}
    return tensor_spec(DType(info.dtype), stated_shape(info), key)


def parameter_name(key: str) -> str:
    """What Python calls an input. A loaded function takes its arguments in the order of these names."""
    name = "".join(character if character.isalnum() else "_" for character in key)
    return name if name[:1].isalpha() else f"arg_{name}"


def _shape(shape: PartialShape) -> dict[str, Any]:
    return {
        "unknown_rank": shape is None,
        "dim": [{"size": -1 if size is None else size} for size in shape or ()],
    }
