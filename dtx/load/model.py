"""Loading a model: its signatures, its initializer and its weights, without their values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dtx.errors import InputError, ModelError, nearest
from dtx.ir import DType, Function, Graph, Model, Value, passes
from dtx.ir.verifier import verify_graph
from dtx.load import weights
from dtx.load.importer import Importer
from dtx.load.optionals import replace_optionals
from dtx.load.references import gather_from_reads, replace_references
from dtx.load.v1_control_flow import structure_control_flow
from dtx.tf import conventions
from dtx.tf.attributes import read_dtype, read_shape
from dtx.tf.conventions import INIT_SIGNATURE, split_edge
from dtx.tf.exports import Export, read_export

_NOT_RESULTS = ("Placeholder", "Const", "NoOp", "Assert", *conventions.VARIABLE_OPS)


def load_model(
    path: str | Path, signatures: Sequence[str] = (), fetch: Sequence[str] = (), tags: Sequence[str] | None = None
) -> Model:
    export = read_export(Path(path), tags)
    meta_graph = export.meta_graph
    if fetch and not export.is_bare_graph:
        raise InputError("--fetch is for a bare GraphDef. Choose among a SavedModel's signatures with --signature.")
    importer = Importer(meta_graph, export.is_bare_graph)
    offered = ["serving_default"] if export.is_bare_graph else sorted(meta_graph.signature_def)
    functions = [
        _graph_function(importer, export, fetch) if export.is_bare_graph else _signature(importer, name, meta_graph)
        for name in _choose([name for name in offered if not name.startswith("__saved_model_")], signatures)
    ]
    model = Model(export.path, functions, [], _initializer(importer, meta_graph), fetch=fetch)
    for function in model.all_functions:
        _canonicalize(function.graph, importer)
    used = {value for function in model.all_functions for node in function.graph.walk() for value in node.inputs}
    model.weights = [weight for weight in importer.weights.values() if weight.handle in used]
    model.resources = [node for node in importer.resources.values() if node.outputs[0] in used]
    _attach_checkpoint(model, importer, meta_graph, used)
    written = model.written
    for function in model.functions:
        gather_from_reads(function.graph, written)
    for function in model.all_functions:
        verify_graph(function.graph)
    model.library = importer.functions_named_by(node for each in model.all_functions for node in each.graph.walk())
    model.producer = meta_graph.graph_def.versions.producer
    model.tags = None if export.is_bare_graph else list(meta_graph.meta_info_def.tags)
    return model


def _choose(offered: list[str], asked: Sequence[str]) -> list[str]:
    if not offered:
        raise ModelError("the model has no signature. Export it with one: tf.saved_model.save(m, path, signatures=f)")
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


def _signature(importer: Importer, name: str, meta_graph: Any) -> Function:
    definition = meta_graph.signature_def[name]
    inputs, outputs = sorted(definition.inputs.items()), sorted(definition.outputs.items())
    for key, info in (*inputs, *outputs):
        if not info.name:
            raise ModelError(f"{key} of signature {name} is sparse or ragged. Export its parts as plain tensors.")
    feeds = {
        info.name: Value(key, read_dtype(info.dtype), declared=read_shape(info.tensor_shape)) for key, info in inputs
    }
    if len(feeds) < len(inputs):
        raise ModelError(f"two inputs of signature {name} name one tensor. Export it with one key for each.")
    graph = importer.read(feeds, [info.name for _, info in outputs])
    shapes = [read_shape(info.tensor_shape) for _, info in outputs]
    return Function(
        name, graph, [key for key, _ in inputs], [key for key, _ in outputs], definition.method_name, shapes
    )


def _graph_function(importer: Importer, export: Export, fetch: Sequence[str]) -> Function:
    nodes = {node.name: node for node in export.meta_graph.graph_def.node}
    consumed = {split_edge(edge)[0] for node in nodes.values() for edge in node.input}
    ends = [name for name, node in nodes.items() if name not in consumed and node.op not in _NOT_RESULTS]
    keys = list(dict.fromkeys(name.removesuffix(":0") for name in fetch or ends))
    if not keys:
        raise ModelError(f"{export.path} has no node that could be its output. Name one with --fetch.")
    for key in keys:
        if split_edge(key)[0] not in nodes:
            raise InputError(f"the graph has no node {key!r} to fetch.{nearest(key, nodes)}")
    feeds = {
        name: Value(name, read_dtype(node.attr["dtype"].type), declared=_placeholder_shape(node))
        for name, node in sorted(nodes.items())
        if node.op == "Placeholder"
    }
    graph = importer.read(feeds, keys)
    used = graph.uses()
    graph.args = [value for value in graph.args if used[value]]
    inputs = [value.name for value in graph.args]
    return Function("serving_default", graph, inputs, keys, "tensorflow/serving/predict", [None] * len(keys))


def _placeholder_shape(node: Any) -> tuple[int | None, ...] | None:
    return read_shape(node.attr["shape"].shape) if "shape" in node.attr else None


def _initializer(importer: Importer, meta_graph: Any) -> Function:
    targets, assets = conventions.init_ops(meta_graph), dict(conventions.assets(meta_graph))
    feeds = {tensor: Value(f"asset_{at}", DType.string, declared=()) for at, tensor in enumerate(assets)}
    graph = importer.read(feeds, [], [split_edge(target)[0] for target in targets])
    files = {name: feeds[tensor] for tensor, name in assets.items()}
    graph.replace({feeds[tensor]: files[name] for tensor, name in assets.items() if feeds[tensor] is not files[name]})
    graph.args = list(files.values())
    return Function(INIT_SIGNATURE, graph, list(files), [])


def _canonicalize(graph: Graph, importer: Importer) -> None:
    structure_control_flow(graph)
    replace_references(graph, importer.references)
    passes.capture_invariants(graph)
    passes.remove_dead_code(graph)
    replace_optionals(graph)


def _attach_checkpoint(model: Model, importer: Importer, meta_graph: Any, used: set[Value]) -> None:
    assert model.initializer is not None
    restore = weights.read_restore_graph(importer, meta_graph)
    weights.locate_values(model.weights, restore, meta_graph)
    weights.name_weights(model.weights, meta_graph)
    contents, loaders = weights.restored_tables(restore, used)
    model.weights += contents
    model.initializer.graph.nodes[:0] = loaders
    initialized = (
        passes.written_resources(model.initializer.graph) if meta_graph.saver_def.restore_op_name else model.written
    )
    for weight in model.weights:
        if weight.array is None and weight.checkpoint_key is None and weight.handle not in initialized:
            way_out = "Freeze the graph, or export a SavedModel." if model.path.is_file() else "Export the model again."
            raise ModelError(f"the variable {weight.name} has no stored value. {way_out}")
    if not model.initializer.graph.nodes:
        model.initializer = None
