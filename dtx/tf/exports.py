"""Finding and parsing the file that holds a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from dtx.errors import InputError, ModelError, nearest
from dtx.files import MODEL_FILES, model_folder, refuse_url
from dtx.ir import DType, Names
from dtx.tf import protos
from dtx.tf.attributes import read_dtype
from dtx.tf.checkpoint import Checkpoint
from dtx.tf.conventions import HANDLE_OP, VARIABLE_OPS, checkpoint_prefix, has_checkpoint, init_ops
from dtx.tf.graphs import Dependencies
from dtx.tf.serialize import write_node

_FILLS_TABLES = "init_all_tables"  # the name that tables_initializer() gives its op
_NAMED_TABLES = {
    f"Anonymous{kind}": f"{kind}V2"
    for kind in (
        "HashTable",
        "MutableHashTable",
        "MutableHashTableOfTensors",
        "MutableDenseHashTable",
    )
}


@dataclass(frozen=True)
class Export:
    path: Path  # a SavedModel's folder, or a GraphDef's file
    meta_graph: Any
    is_bare_graph: bool


def read_export(path: Path, tags: Sequence[str] | None = None) -> Export:
    refuse_url(path)
    path = model_folder(path) if path.is_file() else path
    if path.suffix in (".keras", ".h5", ".hdf5") and path.exists():
        raise ModelError(
            f"{path} is a Keras file, which holds no graph. Export it as a SavedModel first:",
            f"python -c \"import keras; keras.saving.load_model('{path}').export('{path.stem}')\"",
        )
    if path.is_file():
        meta_graph = protos.MetaGraphDef()
        _parse(path, meta_graph.graph_def)
        if not meta_graph.graph_def.node:
            raise ModelError(
                f"{path} holds no nodes. Give a SavedModel folder, or a GraphDef as .pb or .pbtxt."
            )
        if any(node.name == _FILLS_TABLES for node in meta_graph.graph_def.node):
            meta_graph.collection_def["table_initializer"].node_list.value.append(_FILLS_TABLES)
        return Export(path, meta_graph, is_bare_graph=True)
    file = next((path / name for name in MODEL_FILES if (path / name).is_file()), None)
    if file is None:
        raise InputError(_describe_absence(path))
    meta_graph = _choose_meta_graph(_parse(file, protos.SavedModel()), tags, file)
    if not meta_graph.saver_def.restore_op_name and has_checkpoint(path):
        _add_restore_op(meta_graph, Checkpoint(checkpoint_prefix(path)))
    return Export(path, _with_named_tables(meta_graph, path), is_bare_graph=False)


def _add_restore_op(meta_graph: Any, checkpoint: Checkpoint) -> None:
    """For a model without a saver, TensorFlow's Python loaders make one that goes by the variables' names."""
    nodes, saver = meta_graph.graph_def.node, meta_graph.saver_def
    variables = [node for node in nodes if node.op in VARIABLE_OPS and node.name in checkpoint]
    names = Names(node.name for node in nodes)

    def add(op: str, inputs: Sequence[str], **attrs: Any) -> str:
        write_node(node := nodes.add(), names.unique(f"restore/{op}"), op, inputs, "", attrs)
        return str(node.name)

    def strings(value: object) -> str:
        return add("Const", [], dtype=DType.string, value=np.array(value, object))

    prefix, assignments = strings(b""), []
    for variable in variables:
        dtype = read_dtype(variable.attr["dtype"].type)
        value = add(
            "RestoreV2", [prefix, strings([variable.name.encode()]), strings([b""])], dtypes=[dtype]
        )
        op, key = ("AssignVariableOp", "dtype") if variable.op == HANDLE_OP else ("Assign", "T")
        assignments.append("^" + add(op, [variable.name, value], **{key: dtype}))
    saver.filename_tensor_name, saver.restore_op_name = f"{prefix}:0", add("NoOp", assignments)


def _with_named_tables(meta_graph: Any, path: Path) -> Any:
    """An anonymous table is made anew in each step. One that is filled on loading is meant to be made once."""
    if tables := [node for node in meta_graph.graph_def.node if node.op in _NAMED_TABLES]:
        loading = filter(None, [*init_ops(meta_graph), meta_graph.saver_def.restore_op_name])
        filled = Dependencies(meta_graph.graph_def, path).reach(loading)
        for node in (node for node in tables if node.name in filled):
            node.op, node.attr["shared_name"].s = _NAMED_TABLES[node.op], node.name.encode()
    return meta_graph


def _describe_absence(path: Path) -> str:
    if not path.is_dir():
        neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        return f"no model at {path}: the path does not exist.{nearest(path.name, neighbours)}"
    inside = sorted(str(model_folder(file)) for file in _model_files(path))
    hint = (
        f" Did you mean {' or '.join(inside[:3])}?"
        if inside
        else " Give the folder that the export wrote."
    )
    return f"{path} holds no saved_model.pb.{hint}"


def _model_files(folder: Path) -> list[Path]:
    patterns = ("*.pb", "*.pbtxt", "*.keras", "*.h5", "*/saved_model.pb", "*/*/saved_model.pb")
    return [file for pattern in patterns for file in folder.glob(pattern)]


def _parse(file: Path, message: Any) -> Any:
    try:
        if file.suffix in (".pbtxt", ".txt"):
            text_format.Parse(
                file.read_text(encoding="utf-8-sig"), message, allow_unknown_field=True
            )
        else:
            message.ParseFromString(file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (DecodeError, text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        kind = message.DESCRIPTOR.name
        raise ModelError(
            f"{file} is truncated, corrupt or not a {kind} ({str(error)[:120]}). Export or copy the model again."
        ) from None
    return message


def _choose_meta_graph(saved_model: Any, tags: Sequence[str] | None, file: Path) -> Any:
    graphs = list(saved_model.meta_graphs)
    if not graphs:
        raise ModelError(
            f"{file} holds no graph: it is empty or damaged. Export or copy the model again."
        )
    chosen = [graph for graph in graphs if set(graph.meta_info_def.tags) == set(tags or ["serve"])]
    if not chosen and not tags:
        chosen = [graph for graph in graphs if "serve" in graph.meta_info_def.tags] or graphs
    if len(chosen) != 1:
        offered = "; ".join(",".join(graph.meta_info_def.tags) for graph in graphs)
        raise InputError(f"choose one of the model's tag sets with --tags: {offered}")
    return chosen[0]
