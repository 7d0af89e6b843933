"""Finds and parses the file that holds a model: a SavedModel, or a bare GraphDef."""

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

_TABLES_INITIALIZER = "init_all_tables"  # the name that TF1's tables_initializer() gives its op
# For each op that creates an anonymous table, the op that creates the same table under a name.
_NAMED_TABLE_OPS = {
    "AnonymousHashTable": "HashTableV2",
    "AnonymousMutableHashTable": "MutableHashTableV2",
    "AnonymousMutableHashTableOfTensors": "MutableHashTableOfTensorsV2",
    "AnonymousMutableDenseHashTable": "MutableDenseHashTableV2",
}


@dataclass(frozen=True)
class Export:
    """A model's parsed file. A bare GraphDef is wrapped in an otherwise empty MetaGraphDef."""

    path: Path  # a SavedModel's folder, or a GraphDef's file
    meta_graph: Any
    is_bare_graph: bool


def read_export(path: Path, tags: Sequence[str] | None = None) -> Export:
    """Parses the model at `path`. `tags` chooses among the MetaGraphs of a SavedModel."""
    refuse_url(path)
    if path.is_file():
        path = model_folder(path)
    if path.suffix in (".keras", ".h5", ".hdf5") and path.exists():
        raise ModelError(
            f"{path} is a Keras file, which holds no graph. Export it as a SavedModel first:",
            f"python -c \"import keras; keras.saving.load_model('{path}').export('{path.stem}')\"",
        )
    if path.is_file():
        return Export(path, _read_bare_graph(path), is_bare_graph=True)
    return Export(path, _read_saved_model(path, tags), is_bare_graph=False)


def _read_bare_graph(file: Path) -> Any:
    meta_graph = protos.MetaGraphDef()
    _parse_into(meta_graph.graph_def, file)
    if not meta_graph.graph_def.node:
        raise ModelError(
            f"{file} holds no nodes. Give a SavedModel folder, or a GraphDef as .pb or .pbtxt."
        )
    if any(node.name == _TABLES_INITIALIZER for node in meta_graph.graph_def.node):
        meta_graph.collection_def["table_initializer"].node_list.value.append(_TABLES_INITIALIZER)
    return meta_graph


def _read_saved_model(folder: Path, tags: Sequence[str] | None) -> Any:
    file = next((folder / name for name in MODEL_FILES if (folder / name).is_file()), None)
    if file is None:
        raise InputError(_describe_missing_model(folder))
    saved_model = protos.SavedModel()
    _parse_into(saved_model, file)
    meta_graph = _choose_meta_graph(saved_model, tags, file)
    if not meta_graph.saver_def.restore_op_name and has_checkpoint(folder):
        _add_restore_op(meta_graph, Checkpoint(checkpoint_prefix(folder)))
    _name_filled_tables(meta_graph, folder)
    return meta_graph


def _add_restore_op(meta_graph: Any, checkpoint: Checkpoint) -> None:
    """Adds a saver that restores each variable by its name, as TensorFlow's Python loaders do."""
    nodes = meta_graph.graph_def.node
    variables = [node for node in nodes if node.op in VARIABLE_OPS and node.name in checkpoint]
    names = Names(node.name for node in nodes)

    def add_node(op: str, inputs: Sequence[str], **attrs: Any) -> str:
        name = names.unique(f"restore/{op}")
        write_node(nodes.add(), name, op, inputs, "", attrs)
        return name

    def add_strings(value: object) -> str:
        return add_node("Const", [], dtype=DType.string, value=np.array(value, object))

    prefix = add_strings(b"")
    assignments = []
    for variable in variables:
        dtype = read_dtype(variable.attr["dtype"].type)
        keys = add_strings([variable.name.encode()])
        slices = add_strings([b""])
        value = add_node("RestoreV2", [prefix, keys, slices], dtypes=[dtype])
        if variable.op == HANDLE_OP:
            assignments.append(add_node("AssignVariableOp", [variable.name, value], dtype=dtype))
        else:
            assignments.append(add_node("Assign", [variable.name, value], T=dtype))
    meta_graph.saver_def.filename_tensor_name = f"{prefix}:0"
    meta_graph.saver_def.restore_op_name = add_node("NoOp", [f"^{name}" for name in assignments])


def _name_filled_tables(meta_graph: Any, folder: Path) -> None:
    """Gives a name to each anonymous table that is filled when the model is loaded.

    A session creates an anonymous table anew in each run, but these are meant to last.
    """
    tables = [node for node in meta_graph.graph_def.node if node.op in _NAMED_TABLE_OPS]
    if not tables:
        return
    load_ops = [*init_ops(meta_graph), meta_graph.saver_def.restore_op_name]
    run_at_load = Dependencies(meta_graph.graph_def, folder).needed_nodes(
        op for op in load_ops if op
    )
    for table in tables:
        if table.name in run_at_load:
            table.op = _NAMED_TABLE_OPS[table.op]
            table.attr["shared_name"].s = table.name.encode()


def _describe_missing_model(path: Path) -> str:
    if not path.is_dir():
        neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        return f"no model at {path}: the path does not exist.{nearest(path.name, neighbours)}"
    candidates = sorted(str(model_folder(file)) for file in _model_files_under(path))
    if candidates:
        return f"{path} holds no saved_model.pb. Did you mean {' or '.join(candidates[:3])}?"
    return f"{path} holds no saved_model.pb. Give the folder that the export wrote."


def _model_files_under(folder: Path) -> list[Path]:
    patterns = ("*.pb", "*.pbtxt", "*.keras", "*.h5", "*/saved_model.pb", "*/*/saved_model.pb")
    return [file for pattern in patterns for file in folder.glob(pattern)]


def _parse_into(message: Any, file: Path) -> None:
    try:
        if file.suffix in (".pbtxt", ".txt"):
            text = file.read_text(encoding="utf-8-sig")
            text_format.Parse(text, message, allow_unknown_field=True)
        else:
            message.ParseFromString(file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (DecodeError, text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        line = error.GetLine() if isinstance(error, text_format.ParseError) else None
        raise ModelError(
            f"{file} is truncated, corrupt or not a {message.DESCRIPTOR.name} "
            f"({str(error)[:120]}). Export or copy the model again."
        ).at(file, line) from None


def _choose_meta_graph(saved_model: Any, tags: Sequence[str] | None, file: Path) -> Any:
    """The MetaGraph with exactly these tags. By default, the one for serving, or the only one."""
    graphs = list(saved_model.meta_graphs)
    if not graphs:
        raise ModelError(
            f"{file} holds no graph: it is empty or damaged. Export or copy the model again."
        )
    wanted = set(tags or ["serve"])
    chosen = [graph for graph in graphs if set(graph.meta_info_def.tags) == wanted]
    if not chosen and not tags:
        for_serving = [graph for graph in graphs if "serve" in graph.meta_info_def.tags]
        chosen = for_serving or graphs
    if len(chosen) != 1:
        offered = "; ".join(",".join(graph.meta_info_def.tags) for graph in graphs)
        raise InputError(f"choose one of the model's tag sets with --tags: {offered}")
    return chosen[0]
