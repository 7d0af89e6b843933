"""Loading a model: its signatures, its initializer and its weights, without their values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dtx.analysis.fetches import needed_by
from dtx.errors import InputError, ModelError, nearest
from dtx.ir import DType, Function, Model, Value, traversal
from dtx.ir.editing import Users, replace_uses
from dtx.load import weights
from dtx.load.feeds import Feeds
from dtx.load.importer import Importer
from dtx.load.ordering import CannotRun
from dtx.load.tables import load_tables
from dtx.passes.context import PassContext
from dtx.passes.pipeline import Phase, run_phase
from dtx.tf import conventions, protos
from dtx.tf.conventions import INIT_SIGNATURE, split_edge
from dtx.tf.exports import Export, read_export
from dtx.tf.signatures import Entry, flattened

_NOT_RESULTS = ("Placeholder", "Const", "NoOp", "Assert", *conventions.VARIABLE_OPS)


def load_model(
    path: str | Path,
    signatures: Sequence[str] = (),
    fetch: Sequence[str] = (),
    tags: Sequence[str] | None = None,
    device_type: str = "cpu",
) -> Model:
    """The device type chooses among the code of a module that was made for several platforms."""
    export = read_export(Path(path), tags)
    meta_graph = export.meta_graph
    if fetch and not export.is_bare_graph:
        raise InputError(
            "--fetch is for a bare GraphDef. Choose among a SavedModel's signatures with --signature."
        )
    importer, types = Importer(meta_graph, export.is_bare_graph, device_type), Feeds(meta_graph)
    offered = ["serving_default"] if export.is_bare_graph else sorted(meta_graph.signature_def)
    functions, left_out = [], {}
    for name in _choose(
        [name for name in offered if not name.startswith("__saved_model_")], signatures
    ):
        try:
            is_bare = export.is_bare_graph
            functions.append(
                _graph_function(importer, types, export, fetch)
                if is_bare
                else _signature(importer, types, name, meta_graph)
            )
        except (
            CannotRun
        ) as error:  # TensorFlow loads such a model, and fails only the calls of this signature.
            left_out[name] = str(error)
    if left_out and (signatures or not functions):
        raise ModelError(*(f"{name} cannot run: {reason}" for name, reason in left_out.items()))
    model = Model(
        export.path,
        functions,
        [],
        _initializer(importer, meta_graph),
        fetch=fetch,
        left_out=left_out,
    )
    run_phase(Phase.LOAD, PassContext(model, importer.references))
    used = {
        value
        for function in model.all_functions
        for node in function.graph.walk()
        for value in node.inputs
    }
    model.weights = [weight for weight in importer.weights.values() if weight.handle in used]
    model.resources = [node for node in importer.resources.values() if node.outputs[0] in used]
    _attach_checkpoint(model, importer, meta_graph, used)
    model.library = importer.functions_named_by(
        node for each in model.all_functions for node in each.graph.walk()
    )
    model.producer = meta_graph.graph_def.versions.producer
    model.tags = None if export.is_bare_graph else list(meta_graph.meta_info_def.tags)
    return model


def _choose(offered: list[str], asked: Sequence[str]) -> list[str]:
    if not offered:
        raise ModelError(
            "the model has no signature. Export it with one: tf.saved_model.save(m, path, signatures=f)"
        )
    for name in asked:
        if name not in offered:
            raise InputError(f"the model has no signature {name!r}. It has: {', '.join(offered)}.")
    chosen = [name for name in offered if not asked or name in asked]
    for name in chosen:
        if f"{name}_shards" in chosen:
            raise ModelError(
                f"dtx adds a signature {name}_shards, and the model has one: it may be expanded already. "
                "Give the original model, or choose among the signatures with --signature."
            )
    return chosen


def _signature(importer: Importer, types: Feeds, name: str, meta_graph: Any) -> Function:
    definition = meta_graph.signature_def[name]
    inputs, outputs = flattened(definition.inputs), flattened(definition.outputs)
    feeds: dict[str, Value] = {}
    for key, entry in inputs.items():
        feeds.setdefault(entry.tensor, types.value(key, entry))
    graph = importer.read(feeds, [entry.tensor for entry in outputs.values()])
    keys, shapes = [value.name for value in graph.args], [entry.shape for entry in outputs.values()]
    function = Function(name, graph, keys, list(outputs), definition.SerializeToString(), shapes)
    function.aliases = {
        key: feeds[entry.tensor].name for key, entry in inputs.items() if key not in keys
    }
    function.composite_inputs = {
        feeds[entry.tensor] for key, entry in inputs.items() if key not in definition.inputs
    }
    function.needed_by = needed_by(
        function, lambda key: importer.nodes_behind([outputs[key].tensor], feeds)
    )
    return function


def _graph_function(
    importer: Importer, types: Feeds, export: Export, fetch: Sequence[str]
) -> Function:
    nodes = {node.name: node for node in export.meta_graph.graph_def.node}
    consumed = {split_edge(edge)[0] for node in nodes.values() for edge in node.input}
    ends = [
        name for name, node in nodes.items() if name not in consumed and node.op not in _NOT_RESULTS
    ]
    keys = list(dict.fromkeys(name.removesuffix(":0") for name in fetch or ends))
    if not keys:
        raise ModelError(
            f"{export.path} has no node that could be its output. Name one with --fetch."
        )
    for key in keys:
        if split_edge(key)[0] not in nodes:
            raise InputError(f"the graph has no node {key!r} to fetch.{nearest(key, nodes)}")
    feeds = {
        name: types.value(name, Entry(name, 0, None))
        for name in sorted(nodes)
        if nodes[name].op == "Placeholder"
    }
    graph = importer.read(feeds, keys)
    users = Users(graph)
    graph.args = [value for value in graph.args if users.count(value)]
    inputs = [value.name for value in graph.args]
    definition = protos.SignatureDef(
        inputs={key: {} for key in inputs},
        outputs={key: {} for key in keys},
        method_name="tensorflow/serving/predict",
    )
    function = Function(
        "serving_default", graph, inputs, keys, definition.SerializeToString(), [None] * len(keys)
    )
    function.needed_by = needed_by(function, lambda key: importer.nodes_behind([key], feeds))
    return function


def _initializer(importer: Importer, meta_graph: Any) -> Function:
    targets, assets = conventions.init_ops(meta_graph), dict(conventions.assets(meta_graph))
    feeds = {
        tensor: Value(f"asset_{at}", DType.string, declared=()) for at, tensor in enumerate(assets)
    }
    graph = importer.read(feeds, [], [split_edge(target)[0] for target in targets])
    files = {name: feeds[tensor] for tensor, name in assets.items()}
    replace_uses(
        graph,
        {
            feeds[tensor]: files[name]
            for tensor, name in assets.items()
            if feeds[tensor] is not files[name]
        },
    )
    graph.args = list(files.values())
    return Function(INIT_SIGNATURE, graph, list(files), [])


def _attach_checkpoint(model: Model, importer: Importer, meta_graph: Any, used: set[Value]) -> None:
    assert model.initializer is not None
    restore = weights.read_restore_graph(importer, meta_graph)
    weights.locate_values(model.weights, restore, meta_graph)
    weights.name_weights(model.weights, meta_graph)
    load_tables(model, restore, used)
    at_start = traversal.written_resources(model.initializer.graph)
    initialized = at_start if meta_graph.saver_def.restore_op_name else model.written
    for weight in model.weights:
        if weight.handle in at_start and not conventions.has_checkpoint(
            model.path
        ):  # The loader restores nothing.
            weight.checkpoint_key = None
        if (
            weight.array is None
            and weight.checkpoint_key is None
            and weight.handle not in initialized
        ):
            way_out = (
                "Freeze the graph, or export a SavedModel."
                if model.path.is_file()
                else "Export the model again."
            )
            raise ModelError(f"the variable {weight.name} has no stored value. {way_out}")
    if not model.initializer.graph.nodes:
        model.initializer = None
