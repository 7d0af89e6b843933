"""Treats the contents of each mutable lookup table as two weights: its keys and its values.

The model's initializer imports those into the table.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtx.ir import DType, Effect, Function, Graph, Model, Node, Value, Weight
from dtx.ir.editing import read_node
from dtx.ir.traversal import source
from dtx.load.weights import checkpoint_location
from dtx.rules import Trait, has

_IMPORT_OP = "LookupTableImportV2"
# Tells the imports that `load_tables` adds from the model's own.
_LOADS_CONTENTS = "_dtx_loads_contents"


class _Contents(NamedTuple):
    keys: Weight
    values: Weight


def load_tables(model: Model, restore_graph: Graph, used: set[Value]) -> None:
    """Makes the initializer start by loading each used table from the checkpoint.

    A table that calls change, but that the checkpoint lacks, is loaded from empty weights, so that
    a saved state has a place for it too.
    """
    assert model.initializer is not None
    contents = _restored_contents(restore_graph, used)
    for function in model.functions:
        for table in changed_tables(function):
            if table in model.resources and table.outputs[0] not in contents:
                contents[table.outputs[0]] = _empty_contents(table)

    nodes: list[Node] = []
    for handle, (keys, values) in contents.items():
        model.weights += [keys, values]
        number = len(nodes)
        read_keys = read_node(f"restore/{number}", keys.handle)
        read_values = read_node(f"restore/{number + 1}", values.handle)
        operands = [handle, *read_keys.outputs, *read_values.outputs]
        attrs = {"Tin": keys.dtype, "Tout": values.dtype, _LOADS_CONTENTS: True}
        load = Node(f"restore/{number + 2}", _IMPORT_OP, operands, attrs, effect=Effect.WRITES)
        nodes += [read_keys, read_values, load]
    model.initializer.graph.nodes[:0] = nodes


def changed_tables(function: Function) -> list[Node]:
    """The nodes that create the tables which a function inserts into, removes from or imports."""
    producers = dict.fromkeys(
        node.inputs[0].producer
        for node in function.graph.walk()
        if has(node, Trait.WRITES_TABLE) or node.op == _IMPORT_OP
    )
    # An anonymous table lasts for one call, and an immutable one can only be filled, once.
    return [table for table in producers if table is not None and table.op.startswith("Mutable")]


def stored_tables(model: Model) -> dict[Node, tuple[Weight, Weight]]:
    """The tables that calls change, each with the weights of its keys and its values."""
    changed: dict[Value, Node] = {}
    for function in model.functions:
        changed |= {table.outputs[0]: table for table in changed_tables(function)}
    weights = {weight.handle: weight for weight in model.weights}

    def weight_behind(read: Value) -> Weight:
        assert read.producer is not None
        return weights[read.producer.inputs[0]]

    tables = {}
    for node in _initializer_writes(model):
        if _LOADS_CONTENTS in node.attrs and node.inputs[0] in changed:
            handle, keys, values = node.inputs
            tables[changed[handle]] = (weight_behind(keys), weight_behind(values))
    return tables


def set_at_load(model: Model) -> set[Value]:
    """The handles of the variables and tables that the model's own init ops overwrite."""
    writes = [node for node in _initializer_writes(model) if _LOADS_CONTENTS not in node.attrs]
    return {value for node in writes for value in node.inputs if value.dtype == DType.resource}


def _initializer_writes(model: Model) -> list[Node]:
    if model.initializer is None:
        return []
    nodes = model.initializer.graph.walk()
    return [node for node in nodes if node.effect == Effect.WRITES and not node.regions]


def _restored_contents(restore_graph: Graph, used: set[Value]) -> dict[Value, _Contents]:
    """The contents of the used tables that the model's restore op imports, by their handles."""
    contents = {}
    for node in restore_graph.walk():
        if node.op == _IMPORT_OP and source(node.inputs[0]) in used:
            keys = _restored_weight(node.inputs[1])
            values = _restored_weight(node.inputs[2])
            if keys is not None and values is not None:
                contents[source(node.inputs[0])] = _Contents(keys, values)
    return contents


def _restored_weight(restored: Value) -> Weight | None:
    location = checkpoint_location(restored)
    if location is None:
        return None
    name = location.key.replace("/.ATTRIBUTES", "")
    handle = Value(location.key, DType.resource, content_dtype=restored.dtype)
    return Weight((name,), handle, source_node=restored.name, checkpoint_key=location.key)


def _empty_contents(table: Node) -> _Contents:
    key_dtype = table.attrs["key_dtype"]
    value_dtype = table.attrs["value_dtype"]
    value_shape = table.attrs["value_shape"].dims if "value_shape" in table.attrs else ()
    keys: NDArray[Any]
    values: NDArray[Any]
    if buckets := table.attrs.get("initial_num_buckets"):
        # A dense table imports all its buckets, one to a row, the empty ones too.
        empty_key = np.ravel(np.asarray(table.inputs[0].constant))
        keys = np.tile(empty_key, (buckets, 1))
        row_shape = value_shape or [1]
        filler = b"" if value_dtype == DType.string else 0
        values = np.full([buckets, *row_shape], filler, value_dtype.numpy)
    else:
        keys = np.empty([0], key_dtype.numpy)
        values = np.empty([0, *value_shape], value_dtype.numpy)
    return _Contents(
        _constant_weight(f"{table.name}-keys", key_dtype, keys),
        _constant_weight(f"{table.name}-values", value_dtype, values),
    )


def _constant_weight(name: str, dtype: DType, array: NDArray[Any]) -> Weight:
    return Weight(
        (name,), Value(name, DType.resource, content_dtype=dtype), source_node=name, array=array
    )
