"""An object graph, through which `tf.train.Checkpoint` saves and restores a loaded model that calls change.

Without one, `tf.saved_model.load` gives Python no hold on the variables. It would put SavedVariables all on one device,
so one resource stands for all state, and its functions read and write every block where it lies. Sessions and
servers ignore all this, and run the graph itself.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.emit import Ref
from dtx.ir import DType, PartialShape, ShapeAttr
from dtx.lowering.export.functions import Copier, Typed, add_call, add_node, finish
from dtx.lowering.linking import EntryPoint, Linked
from dtx.planning.plan import Plan
from dtx.tf import protos
from dtx.tf.conventions import ANONYMOUS, NO_RESAVING, OBJECT_GRAPH_KEY, STATE_OBJECT, state_entry
from dtx.tf.ops.catalog import OpCatalog
from dtx.tf.signatures import components_of
from dtx.tf.structures import output_spec, parameter_name, tensor_spec

_ALL_TENSORS = ".TENSORS"  # the name of the functions that save and restore all of an object
_ORIGIN_OBJECT, _IS_FOLDERS = "dtx_origin", "belongs_to_a_folder"
_NOT_RESTORABLE = (
    "this checkpoint belongs to a folder that dtx wrote, and tf.train.Checkpoint cannot restore its blocks. "
    "Load that folder with tf.saved_model.load instead"
)
_HANDLE: Typed = (DType.resource, ())
_FLAG: Typed = (DType.bool, ())
_PATH: Typed = (DType.string, ())
_SCALAR: Typed = (DType.int32, ())


def add_object_graph(meta_graph: Any, linked: Linked, plan: Plan, catalog: OpCatalog) -> None:
    objects = _Objects(meta_graph.object_graph_def)
    copier = Copier(meta_graph.graph_def, linked.nodes, catalog)
    root, state, signatures = (
        objects.user_object(),
        objects.add(resource={}),
        objects.user_object("signature_map"),
    )
    objects.link(root, STATE_OBJECT, state)
    objects.link(root, "signatures", signatures)
    assets = [objects.add(asset={"asset_file_def_index": at}) for at in range(len(linked.assets))]
    objects.link(
        state, "_no_resaving", assets[_no_resaving_at(linked)]
    )  # Saving copies only the assets that it finds.
    objects.link(state, "_create_resource", create := _started_flag(objects, copier))
    objects.link(state, "_initialize", _initializer(objects, copier, linked, [*assets, state]))
    objects.link(root, _ORIGIN_OBJECT, origin := objects.add(resource={}))
    objects.link(origin, "_create_resource", create)
    functions = objects.proto.nodes[origin].saveable_objects[_ALL_TENSORS]
    functions.save_function, functions.restore_function = _origin_check(objects, copier, state)
    functions = objects.proto.nodes[state].saveable_objects[_ALL_TENSORS]
    functions.save_function, functions.restore_function = _checkpointing(
        objects, copier, linked, _layouts_key(plan)
    )
    for at, each in enumerate(plan.model.functions):
        pair = {name: linked.signatures[name] for name in (each.name, f"{each.name}_shards")}
        for name, function in _signatures(
            objects, copier, f"dtx_signature_{at}", pair, meta_graph
        ).items():
            objects.link(signatures, name, function)


def checkpoint_entries() -> dict[str, tuple[DType, NDArray[Any]]]:
    """What the folder's own checkpoint says of the objects. The resource has no keys there: it restores itself."""
    objects, key = protos.TrackableObjectGraph(), f"{_ORIGIN_OBJECT}/.ATTRIBUTES/{_IS_FOLDERS}"
    root, _, origin = (objects.nodes.add() for _ in range(3))
    root.children.add(node_id=1, local_name=STATE_OBJECT)
    root.children.add(node_id=2, local_name=_ORIGIN_OBJECT)
    origin.attributes.add(name=_IS_FOLDERS, checkpoint_key=key)
    return {
        OBJECT_GRAPH_KEY: (DType.string, np.array(objects.SerializeToString(), object)),
        key: (DType.bool, np.array(True)),
    }


class _Objects:
    def __init__(self, proto: Any) -> None:
        self.proto = proto

    def add(self, **kind: Any) -> int:
        self.proto.nodes.add(**kind)
        return len(self.proto.nodes) - 1

    def user_object(self, identifier: str = "_generic_user_object") -> int:
        return self.add(
            user_object={"identifier": identifier, "version": {"producer": 1, "min_consumer": 1}}
        )

    def link(self, parent: int, name: str, child: int) -> None:
        self.proto.nodes[parent].children.add(node_id=child, local_name=name)

    def function(
        self,
        name: str,
        result: Mapping[str, Any],
        positional: Sequence[Mapping[str, Any]] = (),
        keywords: Mapping[str, Any] | None = None,
        bound: Sequence[int] = (),
    ) -> int:
        """The types are StructuredValues. `bound` are the objects that are its last arguments."""
        arguments = [{"tuple_value": {"values": positional}}, _dict(keywords or {})]
        saved = self.proto.concrete_functions[name]
        saved.MergeFrom(
            type(saved)(canonicalized_input_signature={"tuple_value": {"values": arguments}})
        )
        saved.MergeFrom(type(saved)(output_signature=result, bound_inputs=bound))
        called = {
            "argument_keywords": list(keywords or ()),
            "allowed_positional_arguments": len(keywords or ()),
        }
        return self.add(bare_concrete_function={"concrete_function_name": name, **called})


def _dict(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {"dict_value": {"fields": fields}}


def _no_resaving_at(linked: Linked) -> int:
    return [name for name, _ in linked.assets].index(NO_RESAVING)


def _constant(function: Any) -> tuple[DType, str]:
    add_node(function, "one", "Const", [], {"dtype": DType.int32, "value": np.array(1, np.int32)})
    return DType.int32, "one:output:0"


def _started_flag(objects: _Objects, copier: Copier) -> int:
    """The resource itself: a variable that is set once the model has been loaded."""
    function = copier.declare("dtx_create", [])
    attrs = {"dtype": DType.int32, "shape": ShapeAttr(()), "shared_name": ANONYMOUS}
    add_node(function, "flag", "VarHandleOp", [], attrs)
    finish(function, [(DType.resource, "flag:resource:0")])
    return objects.function("dtx_create", tensor_spec(*_HANDLE))


def _origin_check(objects: _Objects, copier: Copier, started: int) -> tuple[int, int]:
    """Only loading can restore a folder's own checkpoint. A later read would change nothing, and so it fails."""
    specs = _dict({_IS_FOLDERS: tensor_spec(*_FLAG)})
    save = copier.declare("dtx_save_origin", [])
    add_node(save, "no", "Const", [], {"dtype": DType.bool, "value": np.array(False)})
    finish(save, [(DType.bool, "no:output:0")])

    check = copier.declare("dtx_check_origin", [_FLAG, _HANDLE])
    add_node(check, "started", "VarIsInitializedOp", ["arg_1"], {})
    add_node(check, "late", "LogicalAnd", ["arg_0", "started:is_initialized:0"], {})
    add_node(check, "fine", "LogicalNot", ["late:z:0"], {})
    add_node(
        check,
        "text",
        "Const",
        [],
        {"dtype": DType.string, "value": np.array(_NOT_RESTORABLE.encode(), object)},
    )
    add_node(check, "check", "Assert", ["fine:y:0", "text:output:0"], {"T": [DType.string]})
    finish(check, [_constant(check)], ["check"])
    checking = objects.function("dtx_check_origin", tensor_spec(*_SCALAR), [specs], bound=[started])
    return objects.function("dtx_save_origin", specs), checking


def _initializer(objects: _Objects, copier: Copier, linked: Linked, bound: Sequence[int]) -> int:
    """It runs the restore op and then the init op, as a server does. An asset's path leads to the checkpoint.

    `bound` are the assets, and then the resource.
    """
    count = len(linked.assets)
    copier.copy("dtx_restore", [(_PATH, [linked.saver.filename])], [], [linked.saver.restore])
    function = copier.declare("dtx_start", [*[_PATH] * count, _HANDLE])
    rewriting = {"pattern": r"assets/[^/]*$", "rewrite": "variables/variables"}
    add_node(
        function, "prefix", "StaticRegexReplace", [f"arg_{_no_resaving_at(linked)}"], rewriting
    )
    add_call(function, "restore", "dtx_restore", [(DType.string, "prefix:output:0")], [])
    steps = ["restore"]
    if linked.initializer:
        copier.copy(
            "dtx_initialize", [(_PATH, [ref]) for _, ref in linked.assets], [], [linked.initializer]
        )
        paths = [(DType.string, f"arg_{at}") for at in range(count)]
        add_call(function, "initialize", "dtx_initialize", paths, [], after="restore")
        steps.append("initialize")
    dtype, one = _constant(function)
    add_node(function, "started", "AssignVariableOp", [f"arg_{count}", one], {"dtype": dtype})
    finish(function, [(dtype, one)], [*steps, "started"])
    return objects.function("dtx_start", tensor_spec(*_SCALAR), bound=bound)


def _layouts_key(plan: Plan) -> str:
    """An entry of each checkpoint, so that one of another plan is refused even if its blocks have the same shapes."""
    layouts = [f"{weight.name} {plan.layout(weight.handle)}" for weight in plan.model.weights]
    digest = hashlib.sha256(repr((str(plan.mesh), sorted(layouts))).encode()).hexdigest()[:12]
    return f"written_for_this_mesh_and_these_layouts_{digest}"


def _checkpointing(
    objects: _Objects, copier: Copier, linked: Linked, layouts_key: str
) -> tuple[int, int]:
    """The functions that give all blocks by their keys, and that take them so."""
    saver = linked.saver
    state = {state_entry(key): ref for key, ref in saver.state.items()}
    dtypes = {key: ref.dtype for key, ref in state.items()}
    copier.copy(
        "dtx_read_state", [], list(state.values()), [saver.lock.released] if saver.lock else []
    )
    targets: dict[str, list[Ref]] = {key: [] for key in dtypes}
    for ref, key in saver.restored.items():
        targets[state_entry(key)].append(ref)
    copier.copy(
        "dtx_write_state",
        [((dtypes[key], None), targets[key]) for key in dtypes],
        [],
        [saver.restore],
    )

    entries = dict(
        sorted({**dtypes, layouts_key: DType.int32}.items())
    )  # A dict is flattened in this order.
    specs = _dict({key: tensor_spec(dtype, None) for key, dtype in entries.items()})
    save = copier.declare("dtx_save", [])
    add_call(save, "read", "dtx_read_state", [], list(dtypes.values()))
    edges = {key: (dtype, f"read:output:{at}") for at, (key, dtype) in enumerate(dtypes.items())}
    edges[layouts_key] = _constant(save)
    finish(save, [edges[key] for key in entries], ["read"])

    load = copier.declare("dtx_load", [(dtype, None) for dtype in entries.values()])
    args = {key: f"arg_{at}" for at, key in enumerate(entries)}
    blocks = [(dtype, args[key]) for key, dtype in dtypes.items()]
    add_call(load, "write", "dtx_write_state", blocks, [])
    finish(load, [_constant(load)], ["write"])
    return objects.function("dtx_save", specs), objects.function(
        "dtx_load", tensor_spec(*_SCALAR), [specs]
    )


def _signatures(
    objects: _Objects, copier: Copier, shared: str, pair: Mapping[str, EntryPoint], meta_graph: Any
) -> dict[str, int]:
    """A signature and its twin that returns the blocks call one function, and each takes its own results."""
    given = next(iter(pair.values())).inputs
    inputs = {key: given[key] for key in sorted(given, key=parameter_name)}
    types: list[tuple[DType, PartialShape]] = [(ref.dtype, shape) for ref, shape in inputs.values()]
    first_keys = {
        ref: key for key, (ref, _) in reversed(inputs.items())
    }  # Several keys may name one tensor.
    fed = [[ref] if first_keys[ref] == key else [] for key, (ref, _) in inputs.items()]
    slots = {
        ref: at
        for at, ref in enumerate(ref for each in pair.values() for ref, _ in each.outputs.values())
    }
    copier.copy(shared, list(zip(types, fed, strict=True)), list(slots))
    keywords = {
        key: tensor_spec(*typed, name=key) for key, typed in zip(inputs, types, strict=True)
    }
    made = {}
    for name, entry in pair.items():
        own = f"{shared}_{'blocks' if entry.returns_blocks else 'joined'}"
        function = copier.declare(own, types)
        operands = [(dtype, f"arg_{at}") for at, (dtype, _) in enumerate(types)]
        add_call(function, "call", shared, operands, [ref.dtype for ref in slots])
        infos = dict(sorted(meta_graph.signature_def[name].outputs.items()))
        results = [
            entry.outputs[part][0]
            for key, info in infos.items()
            for part in components_of(key, info)
        ]
        finish(function, [(ref.dtype, f"call:output:{slots[ref]}") for ref in results])
        result = _dict({key: output_spec(key, info) for key, info in infos.items()})
        made[name] = objects.function(own, result, keywords=keywords)
    return made
