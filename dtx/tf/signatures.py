"""Reads and writes the inputs and outputs of a SignatureDef as plain tensors.

Each is a TensorInfo, called `info` here. A sparse or ragged one has several component tensors,
which get the keys that `tf.saved_model.load` gives them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dtx.errors import ModelError
from dtx.ir import DType, PartialShape
from dtx.tf.attributes import read_shape
from dtx.tf.conventions import with_slot
from dtx.tf.serialize import write_shape


class SignatureTensor(NamedTuple):
    """One plain tensor of a signature."""

    tensor: str  # its name in the graph
    dtype: int  # the DataType number that the signature declares, which may be wrong or missing
    shape: PartialShape


def declared_shape(info: Any) -> PartialShape:
    """The shape that a TensorInfo declares, or None."""
    return read_shape(info.tensor_shape) if info.HasField("tensor_shape") else None


def components_of(key: str, info: Any) -> dict[str, SignatureTensor]:
    """The plain tensors of one input or output, by key. A dense one is its own only component."""
    if info.HasField("coo_sparse"):
        return _sparse_components(key, info)
    return {
        name: SignatureTensor(with_slot(component.name), component.dtype, declared_shape(component))
        for name, component in _component_infos(key, info).items()
    }


def _sparse_components(key: str, info: Any) -> dict[str, SignatureTensor]:
    sparse = info.coo_sparse
    shape = declared_shape(info)
    rank = None if shape is None else len(shape)
    int64 = DType.int64.value
    return {
        f"{key}_indices": SignatureTensor(
            with_slot(sparse.indices_tensor_name), int64, (None, rank)
        ),
        f"{key}_values": SignatureTensor(with_slot(sparse.values_tensor_name), info.dtype, (None,)),
        f"{key}_dense_shape": SignatureTensor(
            with_slot(sparse.dense_shape_tensor_name), int64, (rank,)
        ),
    }


def _component_infos(key: str, info: Any) -> dict[str, Any]:
    """The TensorInfos of the components of a composite tensor, such as a ragged one."""
    components = info.composite_tensor.components
    if not components:
        return {key: info}
    return {f"{key}_component_{index}": component for index, component in enumerate(components)}


def flattened(infos: Mapping[str, Any]) -> dict[str, SignatureTensor]:
    """The plain tensors of a signature's inputs or outputs, in the order of their keys."""
    entries: dict[str, SignatureTensor] = {}
    for key in sorted(infos):
        for name, entry in components_of(key, infos[key]).items():
            first = entries.setdefault(name, entry)
            if first.tensor != entry.tensor:
                raise ModelError(
                    f"{name} is both a key of a signature and a component of another. "
                    "Export it under another key."
                )
    return entries


def write_entry(info: Any, key: str, entries: Mapping[str, SignatureTensor]) -> None:
    """Points a TensorInfo at its tensors among `entries`. A sparse or ragged one stays so."""
    if info.HasField("coo_sparse"):
        info.coo_sparse.indices_tensor_name = entries[f"{key}_indices"].tensor
        info.coo_sparse.values_tensor_name = entries[f"{key}_values"].tensor
        info.coo_sparse.dense_shape_tensor_name = entries[f"{key}_dense_shape"].tensor
        return
    for name, component in _component_infos(key, info).items():
        entry = entries[name]
        component.name = entry.tensor
        component.dtype = entry.dtype
        component.ClearField("tensor_shape")
        write_shape(component.tensor_shape, entry.shape)
