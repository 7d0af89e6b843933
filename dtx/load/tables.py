"""The contents of mutable lookup tables. They are held as two weights, which the initializer imports."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.ir import DType, Effect, Function, Graph, Model, Node, Value, Weight
from dtx.ir.editing import read_node
from dtx.ir.traversal import source
from dtx.load.weights import stored_at
from dtx.rules import Trait, has

_IMPORT = "LookupTableImportV2"
_LOADS_CONTENTS = "_dtx_loads_contents"  # on the imports that are added here


def load_tables(model: Model, restore: Graph, used: set[Value]) -> None:
    """Have the initializer first load each table from the checkpoint. One that calls change but the checkpoint lacks
    is loaded with nothing, so that a saved state has a place for it too.
    """
    assert model.initializer is not None
    contents: dict[Value, Sequence[Weight]] = {}
    for node in restore.walk():
        if node.op == _IMPORT and source(node.inputs[0]) in used:
            stored = [_stored_weight(value) for value in node.inputs[1:]]
            if None not in stored:
                contents[source(node.inputs[0])] = list(filter(None, stored))
    for table in (table for function in model.functions for table in changed_tables(function)):
        if table in model.resources and table.outputs[0] not in contents:
            contents[table.outputs[0]] = _empty_weights(table)
    nodes: list[Node] = []
    for handle, (keys, values) in contents.items():
        model.weights += [keys, values]
        reads = [
            read_node(f"restore/{len(nodes) + at}", each.handle)
            for at, each in enumerate((keys, values))
        ]
        operands = [handle, *(read.outputs[0] for read in reads)]
        attrs = {"Tin": keys.dtype, "Tout": values.dtype, _LOADS_CONTENTS: True}
        nodes += [
            *reads,
            Node(f"restore/{len(nodes) + 2}", _IMPORT, operands, attrs, effect=Effect.WRITES),
        ]
    model.initializer.graph.nodes[:0] = nodes


def changed_tables(function: Function) -> list[Node]:
    """The ops that make the tables that it inserts into, removes from or imports into."""
    writers = (
        node
        for node in function.graph.walk()
        if has(node, Trait.WRITES_TABLE) or node.op == _IMPORT
    )
    makers = dict.fromkeys(node.inputs[0].producer for node in writers)
    # An anonymous table lasts for one call, and an immutable one can only be filled, once.
    return [maker for maker in makers if maker is not None and maker.op.startswith("Mutable")]


def stored_tables(model: Model) -> dict[Node, tuple[Weight, Weight]]:
    """The tables that calls change, each with the weights of its keys and its values."""
    changed = {
        table.outputs[0]: table
        for function in model.functions
        for table in changed_tables(function)
    }
    weights = {weight.handle: weight for weight in model.weights}
    found = {}
    for node in _initial_writes(model):
        if _LOADS_CONTENTS in node.attrs and node.inputs[0] in changed:
            keys, values = (
                weights[value.producer.inputs[0]] for value in node.inputs[1:] if value.producer
            )
            found[changed[node.inputs[0]]] = (keys, values)
    return found


def set_at_load(model: Model) -> set[Value]:
    """The handles of the variables and tables that the model's own init op writes, over what a checkpoint holds."""
    own = (node for node in _initial_writes(model) if _LOADS_CONTENTS not in node.attrs)
    return {value for node in own for value in node.inputs if value.dtype == DType.resource}


def _initial_writes(model: Model) -> list[Node]:
    nodes = model.initializer.graph.walk() if model.initializer else ()
    return [node for node in nodes if node.effect == Effect.WRITES and not node.regions]


def _stored_weight(restored: Value) -> Weight | None:
    if (place := stored_at(restored)) is None:
        return None
    key, _ = place
    return Weight(
        (key.replace("/.ATTRIBUTES", ""),),
        Value(key, DType.resource, held=restored.dtype),
        restored.name,
        key,
    )


def _empty_weights(table: Node) -> list[Weight]:
    key_dtype, value_dtype = table.attrs["key_dtype"], table.attrs["value_dtype"]
    item = table.attrs["value_shape"].dims if "value_shape" in table.attrs else ()
    keys: NDArray[Any] = np.empty([0], key_dtype.numpy)
    values: NDArray[Any] = np.empty([0, *item], value_dtype.numpy)
    if buckets := table.attrs.get("initial_num_buckets"):
        # A dense table imports all its buckets, one to a row. Its first operand is the key of an empty one.
        keys = np.tile(np.ravel(np.asarray(table.inputs[0].constant)), (buckets, 1))
        values = np.full(
            [buckets, *(item or [1])], b"" if value_dtype == DType.string else 0, value_dtype.numpy
        )
    parts = ((f"{table.name}-keys", key_dtype, keys), (f"{table.name}-values", value_dtype, values))
    return [
        Weight((name,), Value(name, DType.resource, held=dtype), name, array=array)
        for name, dtype, array in parts
    ]
