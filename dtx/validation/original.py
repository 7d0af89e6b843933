"""Loads the original model, as TensorFlow itself runs it, to be the ground truth in validation."""

import contextlib
import re
import tempfile
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dtx.errors import InputError, ModelError
from dtx.output.folder import OutputFolder
from dtx.runtime.quiet import tf
from dtx.runtime.recipe import Action, Endpoints, Recipe
from dtx.runtime.session import Session, session_config
from dtx.tf import protos
from dtx.tf.channels_first import transpose_channels_first
from dtx.tf.conventions import duplicated_variables, init_ops
from dtx.tf.exports import read_export
from dtx.tf.graphs import Dependencies, all_nodes, refuse_unsafe_ops
from dtx.validation.random_ops import make_original_stateless


@contextlib.contextmanager
def open_original(
    model: Path,
    folder: OutputFolder,
    allow_unsafe_ops: bool,
    random_keys: Container[int] = (),
    config: Any = None,
) -> Iterator[Session]:
    """Load the signatures that `folder` has from the original model, onto one device.

    The random ops with `random_keys` are made stateless. Without a `config`, the device is a CPU.
    """
    export = read_export(model, folder.source.tags)
    meta_graph = export.meta_graph
    if export.is_bare_graph:
        recipe = _bare_graph_recipe(meta_graph, model, folder)
    else:
        recipe = Recipe.of_saved_model(meta_graph, model, folder.signatures)
    _require_same_signatures(recipe, folder)

    if config is None:
        config = session_config()
    for node in all_nodes(recipe.graph):
        node.device = ""
    if not config.device_count["GPU"]:
        transpose_channels_first(recipe.graph)
    make_original_stateless(recipe.graph, random_keys)
    pruned = recipe.pruned(allow_unsafe_ops)

    # Some exports hold one variable as several nodes, which only tf.saved_model.load joins.
    needs_object_loader = meta_graph.HasField("object_graph_def") and any(
        duplicated_variables(meta_graph)
    )
    with Session(config) as session:
        if needs_object_loader:
            session.require_ops(pruned)
            with _loaded_as_objects(session, meta_graph, pruned, folder, allow_unsafe_ops):
                yield session
        else:
            session.load(pruned)
            yield session


def _require_same_signatures(recipe: Recipe, folder: OutputFolder) -> None:
    for name, signature in folder.signatures.items():
        endpoints = recipe.signatures[name]
        same_inputs = set(endpoints.inputs) == set(signature.inputs_by_any_key)
        same_outputs = set(endpoints.outputs) == set(signature.outputs)
        if not (same_inputs and same_outputs):
            raise InputError(
                f"{name} has other inputs or outputs in {recipe.origin} than in {folder.path}. "
                "Check --model."
            )


def _bare_graph_recipe(meta_graph: Any, model: Path, folder: OutputFolder) -> Recipe:
    """The recipe for a GraphDef file. It has no signatures, so the keys are tensors' names."""

    def tensor_names(keys: Iterable[str]) -> dict[str, str]:
        return {key: key if ":" in key else f"{key}:0" for key in keys}

    signatures = {
        name: Endpoints(tensor_names(signature.inputs), tensor_names(signature.outputs))
        for name, signature in folder.signatures.items()
    }
    initialise = Action(tuple(init_ops(meta_graph)))
    return Recipe(model, meta_graph.graph_def, signatures, initialise=initialise)


@contextlib.contextmanager
def _loaded_as_objects(
    session: Session, meta_graph: Any, recipe: Recipe, folder: OutputFolder, allow_unsafe_ops: bool
) -> Iterator[None]:
    """Load the model into `session` with `tf.saved_model.load`, and start it."""
    if not allow_unsafe_ops:  # The loader may run any of the object graph's functions.
        functions = meta_graph.object_graph_def.concrete_functions
        reachable = Dependencies(meta_graph.graph_def, recipe.origin).pruned((), functions)
        refuse_unsafe_ops(reachable, recipe.origin)
    with tempfile.TemporaryDirectory(prefix="dtx-") as copy:
        _write_edited_copy(meta_graph, recipe.origin, Path(copy))
        with session.graph.as_default(), session.loading.running():
            try:
                root = tf.saved_model.load(copy)
            except (OSError, ValueError, KeyError, RuntimeError, tf.errors.OpError) as error:
                raise ModelError(f"TensorFlow cannot load {recipe.origin}: {error}") from error
            loaded = replace(
                recipe,
                graph=protos.GraphDef(),
                signatures={name: _add_call(root.signatures[name]) for name in recipe.signatures},
                restore=Action((tf.compat.v1.global_variables_initializer().name,)),
                initialise=Action((tf.compat.v1.tables_initializer().name,)),
            )
            for variable in folder.variables.values():
                if variable.checkpoint_key:
                    tracked = _find_object(root, variable.checkpoint_key)
                    if tracked is not None:
                        session.variable_nodes[variable.source_node] = tracked.handle.op.name
        session.start(loaded)
        yield


def _write_edited_copy(meta_graph: Any, original: Path, copy: Path) -> None:
    """Write a SavedModel with the edited graph, and links to the original's other files."""
    saved = protos.SavedModel(saved_model_schema_version=1, meta_graphs=[meta_graph])
    (copy / "saved_model.pb").write_bytes(saved.SerializeToString())
    for name in ("variables", "assets"):
        (copy / name).symlink_to(original.absolute() / name)


def _add_call(function: Any) -> Endpoints:
    """Add a call of a signature's function on placeholders to the default graph."""
    _, specs = function.structured_input_signature
    inputs = {key: tf.compat.v1.placeholder(spec.dtype, spec.shape) for key, spec in specs.items()}
    outputs = function(**inputs)
    return Endpoints(
        inputs={key: tensor.name for key, tensor in inputs.items()},
        outputs={key: tensor.name for key, tensor in outputs.items()},
    )


def _find_object(root: Any, checkpoint_key: str) -> Any:
    """The variable that a key such as head/w/.ATTRIBUTES/VARIABLE_VALUE leads to, or None."""
    path, _, _ = checkpoint_key.partition("/.ATTRIBUTES/")
    current = root
    for escaped in path.split("/"):
        # A checkpoint key writes "/" in a name as ".S", and "." as "..".
        name = re.sub(r"\.(.)", lambda match: "/" if match[1] == "S" else match[1], escaped)
        current = tf.train.TrackableView.children(current).get(name)
        if current is None:
            return None
    return current
