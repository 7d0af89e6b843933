"""What a SavedModel means by convention: where its files are, what starts it, and what holds its variables."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

from dtx.errors import ModelError
from dtx.tf import protos

INIT_SIGNATURE = "__saved_model_init_op"
NO_INLINE = "_noinline"  # an attribute of a function
DRAWS_INSIDE = "_dtx_draws_inside"  # on an op whose function draws random numbers
ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # TensorFlow makes a new resource for each use of this name
HANDLE_OP = "VarHandleOp"
VARIABLE_OPS = (HANDLE_OP, "VariableV2", "Variable")
# `tf.saved_model.save` of a loaded OUT would lose the weights, which no tf.Variable holds. It does copy every
# asset, and cannot copy a folder. So OUT lists one: no loader opens it, and saving again fails with this name.
NO_RESAVING = "a-dtx-model-cannot-be-saved-again.copy-its-folder-instead"
OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"  # of a checkpoint
STATE_OBJECT = (
    "dtx_state"  # the attribute of a loaded OUT under which `tf.train.Checkpoint` finds its blocks
)
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")
_TWIN_READ = "/Initializer/ReadVariableOp"


def checkpoint_prefix(folder: Path) -> Path:
    return folder / "variables" / "variables"


def has_checkpoint(folder: Path) -> bool:
    return checkpoint_prefix(folder).with_suffix(".index").exists()


def state_entry(block_key: str) -> str:
    """A block's name within STATE_OBJECT. TensorFlow cannot restore one that holds a dot or a slash."""
    return quote(block_key, safe="").replace(".", "%2E")


def block_key_in(key: str) -> str:
    """The block under a key of any checkpoint of OUT. `tf.train.Checkpoint` puts an object's path before it."""
    _, found, entry = key.rpartition(f"{STATE_OBJECT}/.ATTRIBUTES/")
    return unquote(entry) if found else key


def split_edge(edge: str) -> tuple[str, str]:
    """The node that an input names, and which of its results."""
    name, _, slot = edge.removeprefix("^").partition(":")
    return name, slot


def init_ops(meta_graph: Any) -> list[str]:
    """What runs once the variables are restored, to fill the tables."""
    if INIT_SIGNATURE in meta_graph.signature_def:
        return [info.name for info in meta_graph.signature_def[INIT_SIGNATURE].outputs.values()]
    present = [
        meta_graph.collection_def[key]
        for key in _INIT_COLLECTIONS
        if key in meta_graph.collection_def
    ]
    return list(present[0].node_list.value) if present else []


def assets(meta_graph: Any) -> Iterator[tuple[str, str]]:
    """Each tensor that the loader feeds a path, and that file's name under assets/."""
    listed = list(meta_graph.asset_file_def)
    if not listed and "saved_model_assets" in meta_graph.collection_def:
        packed = meta_graph.collection_def["saved_model_assets"].any_list.value
        listed = [protos.AssetFileDef.FromString(item.value) for item in packed]
    for asset in listed:
        name = PurePosixPath(asset.filename.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts or not name.parts:
            raise ModelError(
                f"the asset {asset.filename!r} lies outside the model's assets folder; dtx refuses it"
            )
        yield asset.tensor_info.name, asset.filename


def twins(meta_graph: Any) -> Iterator[tuple[str, str]]:
    """Keras 3 restores some variables into a second handle, tied to the live one only by its initializer."""
    for node in meta_graph.graph_def.node:
        if node.op == "ReadVariableOp" and node.name.endswith(_TWIN_READ) and node.input:
            yield split_edge(node.input[0])[0], node.name.removesuffix(_TWIN_READ)
