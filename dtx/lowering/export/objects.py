"""Adds an object graph to the SavedModel of a model whose calls change its state.

Through it, `tf.train.Checkpoint` saves and restores the loaded model. Without it,
`tf.saved_model.load` gives Python no access to the variables. That loader would put SavedVariables
all on one device. So a single resource object stands for all state, and its functions read and
write every block where it lies. Sessions and servers ignore the object graph, and run the graph.

The root object has three children:
- the state. Its handle is a flag that is set once the model has been loaded;
- the signatures;
- the origin, which makes it an error to restore the output folder's own checkpoint after loading.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtx.emit import Ref
from dtx.ir import DType, ShapeAttr
from dtx.lowering.device_graphs.saver import Saver
from dtx.lowering.device_graphs.signatures import EntryPoint
from dtx.lowering.device_graphs.tables import stored_tables
from dtx.lowering.export.functions import FunctionWriter, GraphFunctions, Parameter, TensorType
from dtx.lowering.linking import Linked
from dtx.planning.plan import Plan
from dtx.sharding import Layout
from dtx.tf import protos
from dtx.tf.conventions import (
    ANONYMOUS,
    NO_RESAVING,
    OBJECT_GRAPH_KEY,
    SHARDS_SUFFIX,
    STATE_OBJECT,
    state_entry,
)
from dtx.tf.function_defs import Edge
from dtx.tf.ops.catalog import OpCatalog
from dtx.tf.signatures import components_of
from dtx.tf.structures import output_spec, parameter_name, tensor_spec

# TensorFlow's key for the functions that save and restore all tensors of an object.
_ALL_TENSORS = ".TENSORS"
_ORIGIN_OBJECT = "dtx_origin"
# The origin's one checkpoint entry, which is true only in an output folder's own checkpoint.
_BELONGS_TO_FOLDER = "belongs_to_a_folder"
_NOT_RESTORABLE = (
    "this checkpoint belongs to a folder that dtx wrote, and tf.train.Checkpoint cannot restore "
    "its blocks. Load that folder with tf.saved_model.load instead"
)

_HANDLE = TensorType(DType.resource, ())
_FLAG = TensorType(DType.bool, ())
_PATH = TensorType(DType.string, ())
_SCALAR = TensorType(DType.int32, ())


def add_object_graph(meta_graph: Any, linked: Linked, plan: Plan, catalog: OpCatalog) -> None:
    """Adds the objects and their functions to the MetaGraphDef that was written for `linked`."""
    objects = _ObjectGraph(meta_graph.object_graph_def)
    functions = GraphFunctions(meta_graph.graph_def, linked.nodes, catalog)
    root = objects.add_user_object()
    state = objects.add(resource={})
    signatures = objects.add_user_object("signature_map")
    objects.link(root, STATE_OBJECT, state)
    objects.link(root, "signatures", signatures)

    assets = [
        objects.add(asset={"asset_file_def_index": index}) for index in range(len(linked.assets))
    ]
    # Saving the loaded model again copies only the assets that are linked to an object.
    objects.link(state, "_no_resaving", assets[_no_resaving_index(linked)])
    create_flag = _add_flag_creation(objects, functions)
    objects.link(state, "_create_resource", create_flag)
    objects.link(state, "_initialize", _add_initializer(objects, functions, linked, assets, state))

    origin = objects.add(resource={})
    objects.link(root, _ORIGIN_OBJECT, origin)
    objects.link(origin, "_create_resource", create_flag)
    objects.make_saveable(origin, _add_origin_check(objects, functions, state))
    objects.make_saveable(state, _add_checkpointing(objects, functions, linked.saver, plan))

    for number, function in enumerate(plan.model.functions):
        names = (function.name, function.name + SHARDS_SUFFIX)
        twins = {name: linked.signatures[name] for name in names}
        added = _add_signatures(objects, functions, f"dtx_signature_{number}", twins, meta_graph)
        for name, function_object in added.items():
            objects.link(signatures, name, function_object)


def checkpoint_entries() -> dict[str, tuple[DType, NDArray[Any]]]:
    """The entries that describe the objects in the output folder's own checkpoint.

    The state object has none there, since its initializer restores the blocks by their own keys.
    """
    origin_key = f"{_ORIGIN_OBJECT}/.ATTRIBUTES/{_BELONGS_TO_FOLDER}"
    objects = protos.TrackableObjectGraph()
    root, _state, origin = (objects.nodes.add() for _ in range(3))
    root.children.add(node_id=1, local_name=STATE_OBJECT)
    root.children.add(node_id=2, local_name=_ORIGIN_OBJECT)
    origin.attributes.add(name=_BELONGS_TO_FOLDER, checkpoint_key=origin_key)
    return {
        OBJECT_GRAPH_KEY: (DType.string, np.array(objects.SerializeToString(), object)),
        origin_key: (DType.bool, np.array(True)),
    }


class _Saveable(NamedTuple):
    """The ids of the functions through which a checkpoint saves and restores an object."""

    save: int
    restore: int


class _ObjectGraph:
    """Builds a SavedObjectGraph. Objects are referred to by their ids."""

    def __init__(self, proto: Any) -> None:
        self._proto = proto

    def add(self, **kind: Any) -> int:
        self._proto.nodes.add(**kind)
        return len(self._proto.nodes) - 1

    def add_user_object(self, identifier: str = "_generic_user_object") -> int:
        version = {"producer": 1, "min_consumer": 1}
        return self.add(user_object={"identifier": identifier, "version": version})

    def add_function(
        self,
        function: FunctionWriter,
        result: Mapping[str, Any],
        positional: Sequence[Mapping[str, Any]] = (),
        keywords: Mapping[str, Any] | None = None,
        bound: Sequence[int] = (),
    ) -> int:
        """Adds the object for a concrete function.

        Its result and its parameters are described as StructuredValues. `bound` are the objects
        that the loader passes as its last arguments.
        """
        keywords = keywords or {}
        saved = self._proto.concrete_functions[function.name]
        signature = _tuple_value([_tuple_value(positional), _dict_value(keywords)])
        saved.MergeFrom(
            type(saved)(
                canonicalized_input_signature=signature, output_signature=result, bound_inputs=bound
            )
        )
        return self.add(
            bare_concrete_function={
                "concrete_function_name": function.name,
                "argument_keywords": list(keywords),
                "allowed_positional_arguments": len(keywords),
            }
        )

    def link(self, parent: int, name: str, child: int) -> None:
        """Makes one object an attribute of another."""
        self._proto.nodes[parent].children.add(node_id=child, local_name=name)

    def make_saveable(self, owner: int, saveable: _Saveable) -> None:
        entry = self._proto.nodes[owner].saveable_objects[_ALL_TENSORS]
        entry.save_function = saveable.save
        entry.restore_function = saveable.restore


def _tuple_value(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {"tuple_value": {"values": items}}


def _dict_value(fields: Mapping[str, Any]) -> dict[str, Any]:
    # Before protobuf 6, a constructor takes no dict for a message in a map.
    values = {key: protos.StructuredValue(**value) for key, value in fields.items()}
    return {"dict_value": {"fields": values}}


def _no_resaving_index(linked: Linked) -> int:
    return [filename for filename, _ in linked.assets].index(NO_RESAVING)


def _add_one(function: FunctionWriter) -> Edge:
    """Adds the scalar 1, which functions return if they are called only for their effects."""
    return function.add_constant("one", 1, DType.int32)


def _add_flag_creation(objects: _ObjectGraph, functions: GraphFunctions) -> int:
    """Adds the function that creates a resource object's handle: a variable that is not yet set."""
    create = functions.declare("dtx_create")
    attrs = {"dtype": DType.int32, "shape": ShapeAttr(()), "shared_name": ANONYMOUS}
    create.add_node("flag", "VarHandleOp", [], attrs)
    create.finish([Edge(DType.resource, "flag:resource:0")])
    return objects.add_function(create, tensor_spec(*_HANDLE))


def _add_initializer(
    objects: _ObjectGraph,
    functions: GraphFunctions,
    linked: Linked,
    assets: Sequence[int],
    state: int,
) -> int:
    """Adds the function that runs the restore op and then the init op, as a server does.

    It also sets the state's flag, which says that the model has been loaded.
    """
    filename = Parameter(_PATH, replaces=[linked.saver.filename])
    functions.copy_subgraph("dtx_restore", [filename], effects=[linked.saver.restore])

    start = functions.declare("dtx_start", [*[_PATH] * len(assets), _HANDLE])
    *asset_paths, flag = start.args
    # The function is not told where the model lies, but an asset's path leads to the checkpoint.
    asset_path = asset_paths[_no_resaving_index(linked)]
    rewrite = {"pattern": r"assets/[^/]*$", "rewrite": "variables/variables"}
    start.add_node("prefix", "StaticRegexReplace", [asset_path.name], rewrite)
    start.add_call("restore", "dtx_restore", [Edge(DType.string, "prefix:output:0")])
    effects = ["restore"]

    if linked.initializer:
        parameters = [Parameter(_PATH, replaces=[ref]) for _, ref in linked.assets]
        functions.copy_subgraph("dtx_initialize", parameters, effects=[linked.initializer])
        start.add_call("initialize", "dtx_initialize", asset_paths, after=["restore"])
        effects.append("initialize")

    one = _add_one(start)
    start.add_node("started", "AssignVariableOp", [flag.name, one.name], {"dtype": one.dtype})
    start.finish([one], [*effects, "started"])
    return objects.add_function(start, tensor_spec(*_SCALAR), bound=[*assets, state])


def _add_origin_check(objects: _ObjectGraph, functions: GraphFunctions, state: int) -> _Saveable:
    """Adds the origin's functions, which refuse a folder's own checkpoint once loading is over.

    Only loading restores the blocks from that checkpoint. Reading it later would change nothing.
    """
    save = functions.declare("dtx_save_origin")
    save.finish([save.add_constant("no", False, DType.bool)])

    check = functions.declare("dtx_check_origin", [_FLAG, _HANDLE])
    belongs_to_folder, flag = check.args
    check.add_node("started", "VarIsInitializedOp", [flag.name], {})
    check.add_node("late", "LogicalAnd", [belongs_to_folder.name, "started:is_initialized:0"], {})
    check.add_node("fine", "LogicalNot", ["late:z:0"], {})
    message = check.add_constant("text", _NOT_RESTORABLE.encode(), DType.string)
    check.add_node("check", "Assert", ["fine:y:0", message.name], {"T": [DType.string]})
    check.finish([_add_one(check)], ["check"])

    entries = _dict_value({_BELONGS_TO_FOLDER: tensor_spec(*_FLAG)})
    return _Saveable(
        restore=objects.add_function(check, tensor_spec(*_SCALAR), [entries], bound=[state]),
        save=objects.add_function(save, entries),
    )


def _layouts_key(plan: Plan) -> str:
    """A checkpoint key that depends on the mesh and the layouts.

    A checkpoint of another plan lacks it, and is refused even if its blocks have the same shapes.
    """
    layouts = [f"{weight.name} {plan.layout(weight.handle)}" for weight in plan.model.weights]
    for stored in stored_tables(plan):
        axes = plan.tables[stored.table].axes
        layout = plan.layout(stored.table.handle) if axes else Layout()
        layouts += [f"{name} {layout}" for name in stored.names]
    digest = hashlib.sha256(repr((str(plan.mesh), sorted(layouts))).encode()).hexdigest()[:12]
    return f"written_for_this_mesh_and_these_layouts_{digest}"


def _add_checkpointing(
    objects: _ObjectGraph, functions: GraphFunctions, saver: Saver, plan: Plan
) -> _Saveable:
    """Adds the state's functions, which return and take a dict of all blocks by their keys."""
    block_types = {state_entry(key): ref.dtype for key, ref in saver.state.items()}
    _copy_state_access(functions, saver)
    layouts_key = _layouts_key(plan)
    # TensorFlow flattens a dict in the order of its keys.
    entry_types = dict(sorted({**block_types, layouts_key: DType.int32}.items()))

    save = functions.declare("dtx_save")
    blocks = save.add_call("read", "dtx_read_state", [], list(block_types.values()))
    saved = dict(zip(block_types, blocks, strict=True))
    saved[layouts_key] = _add_one(save)
    save.finish([saved[key] for key in entry_types], ["read"])

    load = functions.declare(
        "dtx_load", [TensorType(dtype, None) for dtype in entry_types.values()]
    )
    loaded = dict(zip(entry_types, load.args, strict=True))
    load.add_call("write", "dtx_write_state", [loaded[key] for key in block_types])
    load.finish([_add_one(load)], ["write"])

    entries = _dict_value({key: tensor_spec(dtype, None) for key, dtype in entry_types.items()})
    return _Saveable(
        save=objects.add_function(save, entries),
        restore=objects.add_function(load, tensor_spec(*_SCALAR), [entries]),
    )


def _copy_state_access(functions: GraphFunctions, saver: Saver) -> None:
    """Adds the functions that read and write all blocks, in the order of `saver.state`."""
    unlock = [saver.lock.released] if saver.lock else []
    functions.copy_subgraph("dtx_read_state", results=list(saver.state.values()), effects=unlock)

    # Writing is the restore op, with an argument in the place of each read of the checkpoint.
    reads: dict[str, list[Ref]] = {key: [] for key in saver.state}
    for ref, key in saver.restored.items():
        reads[key].append(ref)
    parameters = [
        Parameter(TensorType(block.dtype, None), replaces=reads[key])
        for key, block in saver.state.items()
    ]
    functions.copy_subgraph("dtx_write_state", parameters, effects=[saver.restore])


def _add_signatures(
    objects: _ObjectGraph,
    functions: GraphFunctions,
    shared_name: str,
    twins: Mapping[str, EntryPoint],
    meta_graph: Any,
) -> dict[str, int]:
    """Adds a function for a signature, and one for its twin that returns the blocks.

    Both call one shared function, and pick their own outputs from its results.
    """
    parameters = _signature_parameters(next(iter(twins.values())))
    all_outputs = [output.ref for twin in twins.values() for output in twin.outputs.values()]
    functions.copy_subgraph(shared_name, list(parameters.values()), all_outputs)
    arg_types = [parameter.type for parameter in parameters.values()]
    keywords = {key: tensor_spec(*parameters[key].type, name=key) for key in parameters}

    added = {}
    for name, twin in twins.items():
        suffix = "blocks" if twin.returns_blocks else "joined"
        function = functions.declare(f"{shared_name}_{suffix}", arg_types)
        results = function.add_call(
            "call", shared_name, function.args, [ref.dtype for ref in all_outputs]
        )
        result_of = dict(zip(all_outputs, results, strict=True))

        # A sparse or ragged output is flattened to its component tensors.
        infos = sorted(meta_graph.signature_def[name].outputs.items())
        flat_keys = [component for key, info in infos for component in components_of(key, info)]
        function.finish([result_of[twin.outputs[key].ref] for key in flat_keys])
        structure = _dict_value({key: output_spec(key, info) for key, info in infos})
        added[name] = objects.add_function(function, structure, keywords=keywords)
    return added


def _signature_parameters(signature: EntryPoint) -> dict[str, Parameter]:
    """A parameter for each input's key, in the order of their names in Python."""
    parameters = {}
    fed: set[Ref] = set()
    for key in sorted(signature.inputs, key=parameter_name):
        ref, shape = signature.inputs[key]
        # Several keys may name one tensor. The first of them feeds it.
        replaces = [] if ref in fed else [ref]
        fed.add(ref)
        parameters[key] = Parameter(TensorType(ref.dtype, shape), replaces)
    return parameters
