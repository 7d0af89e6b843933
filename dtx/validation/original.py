"""Load the unsharded model, as TensorFlow itself runs it, to be the truth in validation."""

import contextlib
import re
import tempfile
from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dtx.errors import InputError, ModelError
from dtx.output.folder import Folder
from dtx.runtime.quiet import tf
from dtx.runtime.recipe import Action, Endpoints, Recipe
from dtx.runtime.session import Session, session_config
from dtx.tf import protos
from dtx.tf.channels_first import transpose_channels_first
from dtx.tf.conventions import init_ops, twins
from dtx.tf.exports import read_export
from dtx.tf.graphs import Dependencies, all_nodes, refuse_unsafe_ops
from dtx.validation.random_ops import repeat_original


@contextlib.contextmanager
def open_original(
    model: Path, folder: Folder, allow_unsafe_ops: bool, draws: Container[int], config: Any = None
) -> Iterator[Session]:
    """The model on one device, by default a CPU, with the signatures that `folder` has, and these draws repeated."""
    export = read_export(model, folder.source.tags)
    meta_graph = export.meta_graph
    if export.is_bare_graph:
        recipe = _of_graph_def(meta_graph, model, folder)
    else:
        recipe = Recipe.of_saved_model(meta_graph, model, folder.signatures)
    for name, signature in folder.signatures.items():
        found = recipe.signatures[name]
        if set(found.inputs) != set(signature.inputs_by_any_key) or set(found.outputs) != set(
            signature.outputs
        ):
            raise InputError(
                f"{name} has other inputs or outputs in {model} than in {folder.path}. Check --model."
            )
    for node in all_nodes(recipe.graph):
        node.device = ""
    config = config or session_config()
    if not config.device_count["GPU"]:
        transpose_channels_first(recipe.graph)
    repeat_original(recipe.graph, draws)
    pruned = recipe.pruned(allow_unsafe_ops)
    with Session(config) as session:
        if meta_graph.HasField("object_graph_def") and any(
            twins(meta_graph)
        ):  # Only tf.saved_model.load joins them.
            session.require_ops(pruned)
            with _loaded_as_objects(session, meta_graph, pruned, folder, allow_unsafe_ops):
                yield session
        else:
            session.load(pruned)
            yield session


def _of_graph_def(meta_graph: Any, model: Path, folder: Folder) -> Recipe:
    def tensors(keys: Any) -> dict[str, str]:
        return {key: key if ":" in key else f"{key}:0" for key in keys}

    signatures = {
        name: Endpoints(tensors(s.inputs), tensors(s.outputs))
        for name, s in folder.signatures.items()
    }
    return Recipe(
        model, meta_graph.graph_def, signatures, initialise=Action(tuple(init_ops(meta_graph)))
    )


@contextlib.contextmanager
def _loaded_as_objects(
    session: Session, meta_graph: Any, recipe: Recipe, folder: Folder, allow_unsafe_ops: bool
) -> Iterator[None]:
    """Start `session` through tf.saved_model.load, from a copy of the edited graph beside links to the rest."""
    if not allow_unsafe_ops:
        functions = meta_graph.object_graph_def.concrete_functions
        refuse_unsafe_ops(
            Dependencies(meta_graph.graph_def, recipe.origin).pruned((), functions), recipe.origin
        )
    with tempfile.TemporaryDirectory(prefix="dtx-") as copy:
        saved = protos.SavedModel(saved_model_schema_version=1, meta_graphs=[meta_graph])
        Path(copy, "saved_model.pb").write_bytes(saved.SerializeToString())
        for name in ("variables", "assets"):
            Path(copy, name).symlink_to(recipe.origin.absolute() / name)
        with session.graph.as_default(), session.loading.running():
            try:
                root = tf.saved_model.load(copy)
            except (OSError, ValueError, KeyError, RuntimeError, tf.errors.OpError) as error:
                raise ModelError(f"TensorFlow cannot load {recipe.origin}: {error}") from error
            signatures = {name: _call(root.signatures[name]) for name in recipe.signatures}
            restore = Action((tf.compat.v1.global_variables_initializer().name,))
            initialise = Action((tf.compat.v1.tables_initializer().name,))
            for variable in folder.variables.values():
                if (
                    variable.checkpoint_key
                    and (found := _follow(root, variable.checkpoint_key)) is not None
                ):
                    session.handles[variable.source_node] = found.handle.op.name
        session.start(
            replace(
                recipe,
                graph=protos.GraphDef(),
                signatures=signatures,
                restore=restore,
                initialise=initialise,
            )
        )
        yield


def _call(function: Any) -> Endpoints:
    specs = function.structured_input_signature[1]
    inputs = {key: tf.compat.v1.placeholder(spec.dtype, spec.shape) for key, spec in specs.items()}
    return Endpoints(
        *(
            {key: tensor.name for key, tensor in side.items()}
            for side in (inputs, function(**inputs))
        )
    )


def _follow(root: Any, checkpoint_key: str) -> Any:
    """The variable that a key leads to, such as head/w/.ATTRIBUTES/VARIABLE_VALUE."""
    for escaped in checkpoint_key.partition("/.ATTRIBUTES/")[0].split("/"):
        name = re.sub(r"\.(.)", lambda found: "/" if found[1] == "S" else found[1], escaped)
        if (root := tf.train.TrackableView.children(root).get(name)) is None:
            return None
    return root
