"""A SignatureDef's entries as plain tensors. A sparse or ragged one has parts, named as by tf.saved_model.load."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dtx.errors import ModelError
from dtx.ir import DType, PartialShape
from dtx.tf.attributes import read_shape
from dtx.tf.serialize import write_shape

_SPARSE_PARTS = ("indices", "values", "dense_shape")


class Entry(NamedTuple):
    tensor: str
    dtype: int  # as the signature states it, which may be wrong or missing
    shape: PartialShape


def stated_shape(info: Any) -> PartialShape:
    return read_shape(info.tensor_shape) if info.HasField("tensor_shape") else None


def components_of(key: str, info: Any) -> dict[str, Entry]:
    if info.HasField("coo_sparse"):
        rank = None if (shape := stated_shape(info)) is None else len(shape)
        types = (
            (DType.int64.value, (None, rank)),
            (info.dtype, (None,)),
            (DType.int64.value, (rank,)),
        )
        return {
            f"{key}_{part}": Entry(
                _with_slot(getattr(info.coo_sparse, f"{part}_tensor_name")), *typed
            )
            for part, typed in zip(_SPARSE_PARTS, types, strict=True)
        }
    return {
        name: Entry(_with_slot(part.name), part.dtype, stated_shape(part))
        for name, part in _dense(key, info).items()
    }


def _dense(key: str, info: Any) -> dict[str, Any]:
    components = enumerate(info.composite_tensor.components)
    return {f"{key}_component_{at}": each for at, each in components} or {key: info}


def _with_slot(tensor: str) -> str:
    return tensor if ":" in tensor else f"{tensor}:0"


def flattened(infos: Mapping[str, Any]) -> dict[str, Entry]:
    """The inputs or the outputs of a signature, in the order of their keys."""
    entries: dict[str, Entry] = {}
    for name, entry in (
        item for key in sorted(infos) for item in components_of(key, infos[key]).items()
    ):
        if entries.setdefault(name, entry).tensor != entry.tensor:
            raise ModelError(
                f"{name} is both a key of a signature and a part of another. Export it under another key."
            )
    return entries


def write_entry(info: Any, key: str, entries: Mapping[str, Entry]) -> None:
    """Make `info` name these tensors. If it is sparse or ragged it stays so."""
    if info.HasField("coo_sparse"):
        for part in _SPARSE_PARTS:
            setattr(info.coo_sparse, f"{part}_tensor_name", entries[f"{key}_{part}"].tensor)
        return
    for name, part in _dense(key, info).items():
        part.name, part.dtype, shape = entries[name]
        part.ClearField("tensor_shape")
        write_shape(part.tensor_shape, shape)
