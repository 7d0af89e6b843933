"""Where each variable's value is stored, and the names that it answers to."""

import re
from collections import Counter
from typing import Any

from dtx.ir import DType, Graph, Value, Weight
from dtx.ir.traversal import source
from dtx.load.importer import Importer
from dtx.tf.conventions import split_edge, twins

_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_UNNAMED = re.compile(r"(Variable|variable)(_\d+)?")


def read_restore_graph(importer: Importer, meta_graph: Any) -> Graph:
    saver = meta_graph.saver_def
    if not saver.restore_op_name:
        return Graph()
    return importer.read(
        {saver.filename_tensor_name: Value("checkpoint", DType.string)}, [], [saver.restore_op_name]
    )


def stored_at(value: Value) -> tuple[str, tuple[int, ...]] | None:
    """The checkpoint key that a restored tensor comes from, and its offset if it is a slice."""
    value = source(value)
    if (node := value.producer) is None or node.op != "RestoreV2":
        return None
    keys, slices = (source(operand).constant for operand in node.inputs[1:3])
    if keys is None or slices is None:
        return None
    at = node.outputs.index(value)
    extents = (
        slices[at].decode().split()[-1].split(":") if slices[at] else []
    )  # as in "100 8 50,50:-"
    return keys[at].decode(), tuple(
        0 if extent == "-" else int(extent.split(",")[0]) for extent in extents
    )


def locate_values(weights: list[Weight], restore: Graph, meta_graph: Any) -> None:
    """Give each variable the checkpoint key that the export's own restore op would read."""
    stored = {
        node.inputs[0].name: place
        for node in restore.walk()
        if node.op in ("AssignVariableOp", "Assign") and (place := stored_at(node.inputs[1]))
    }
    for live, twin in twins(meta_graph):
        if twin in stored:
            stored.setdefault(live, stored[twin])
    for weight in weights:
        if weight.array is None and weight.handle.name in stored:
            weight.checkpoint_key, weight.checkpoint_offset = stored[weight.handle.name]


def name_weights(weights: list[Weight], meta_graph: Any) -> None:
    """Add each variable's object-graph name and checkpoint path, and put the most telling name first."""
    objects = _object_names(meta_graph)
    handles = {weight.name for weight in weights}
    claims = Counter(objects.get(weight.name) for weight in weights)
    shown: set[str] = set()
    for weight in weights:
        handle, path = weight.name, (weight.checkpoint_key or "").removesuffix(_VALUE_SUFFIX)
        in_object = objects.get(handle, "")
        names = [in_object, handle, path] if claims[in_object] == 1 else [handle, path, in_object]
        names = [
            name
            for name in dict.fromkeys(names)
            if name == handle or (name and name not in handles)
        ]
        names.sort(key=lambda name: (name in shown, bool(_UNNAMED.fullmatch(name))))
        while names[0] in shown:  # Constants of different functions can have one name.
            names[0] += "_"
        weight.names = tuple(names)
        shown.add(weight.name)


def _object_names(meta_graph: Any) -> dict[str, str]:
    """A call's last operands are the objects that its function captured."""
    objects, names = meta_graph.object_graph_def, {}
    for node in meta_graph.graph_def.node:
        if "f" in node.attr and node.attr["f"].func.name in objects.concrete_functions:
            captured = objects.concrete_functions[node.attr["f"].func.name].bound_inputs
            edges = [edge for edge in node.input if not edge.startswith("^")]
            for edge, index in zip(reversed(edges), reversed(captured), strict=False):
                if 0 <= index < len(objects.nodes) and objects.nodes[index].HasField("variable"):
                    names[split_edge(edge)[0]] = objects.nodes[index].variable.name
    return names
