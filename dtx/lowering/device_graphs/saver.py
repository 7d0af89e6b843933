"""Adds the ops that restore the devices' weights and tables from a checkpoint, and save them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dtx.emit import HOST, DeviceGraph, DeviceNode, Emitter, Ref
from dtx.ir import DType, ShapeAttr, Value, Weight
from dtx.load.tables import stored_tables
from dtx.lowering.device_graphs.variables import (
    block_key,
    first_holders,
    holders,
    stored_weights,
    table_holders,
)
from dtx.lowering.effects.ordering import Lock
from dtx.lowering.transport.blocks import Blocks
from dtx.planning.plan import Plan

# The name scope of the saver's nodes.
SAVER = "saver"

# The tensor that a device reads from the checkpoint for a weight.
_Restored = dict[tuple[Weight, int], Ref]


@dataclass(frozen=True)
class Saver:
    """The nodes that save and restore a model. The first three make up its SaverDef."""

    filename: Ref
    restore: DeviceNode
    save: Ref
    # The ops that assign restored blocks to their variables.
    assignments: set[DeviceNode]
    # Held while the state is read for saving. None if no call changes that state.
    lock: Lock | None
    # The blocks that are saved, by checkpoint key.
    state: dict[str, Ref]
    # The blocks that are read from the checkpoint, each with its key.
    restored: dict[Ref, str]


def add_saver(
    graph: DeviceGraph, plan: Plan, handles: Mapping[Value, Blocks], mutex: DeviceNode
) -> Saver:
    """Adds the restore op and the save op. Each device restores its own blocks, and no others."""
    host = Emitter(graph, HOST, graph.top, SAVER)
    filename = host.op("Placeholder", dtype=DType.string, shape=ShapeAttr(()))

    restore = host.typed_node("NoOp")
    restored: _Restored = {}
    assignments: set[DeviceNode] = set()
    for device, weights in sorted(_weights_by_device(plan).items()):
        emitter = host.on(device)
        blocks = _read_checkpoint(emitter, plan, filename, weights)
        done = emitter.typed_node("NoOp")
        for weight, block in zip(weights, blocks, strict=True):
            restored[weight, device] = block
            assignment = emitter.typed_node(
                "AssignVariableOp", handles[weight.handle][device], block
            )
            assignments.add(assignment)
            done.controls.append(assignment)
        restore.controls.append(done)
    restore.controls += _import_tables(host, plan, handles, restored)

    lock = None
    if restored and any(signature.locked for signature in plan.signatures):
        lock = Lock(host, mutex, guarded=(), after=())
    state = _read_state(host, plan, handles, lock)
    save = host.op("Identity", filename)
    if state:
        save.node.controls.append(_write_checkpoint(host, filename, state, lock))

    keys = {ref: block_key(plan, weight, device) for (weight, device), ref in restored.items()}
    return Saver(filename, restore, save, assignments, lock=lock, state=state, restored=keys)


def _weights_by_device(plan: Plan) -> dict[int, list[Weight]]:
    weights = defaultdict(list)
    for weight in stored_weights(plan):
        for device in holders(plan, weight):
            weights[device].append(weight)
    return weights


def _read_checkpoint(
    emitter: Emitter, plan: Plan, filename: Ref, weights: list[Weight]
) -> list[Ref]:
    """Reads the device's block of each of these weights, with one op."""
    keys = _key_operands(emitter, [block_key(plan, weight, emitter.device) for weight in weights])
    dtypes = [weight.dtype for weight in weights]
    read = emitter.node(
        "RestoreV2", [emitter.received(filename), *keys], {"dtypes": dtypes}, dtypes
    )
    return [Ref(read, slot) for slot in range(len(weights))]


def _import_tables(
    host: Emitter, plan: Plan, handles: Mapping[Value, Blocks], restored: _Restored
) -> list[DeviceNode]:
    """Adds the ops that fill each copy of a table with its restored keys and values."""
    imports = []
    for table, keys_and_values in stored_tables(plan.model).items():
        for device in table_holders(plan, table):
            contents = [
                restored[weight, plan.place(weight).nearest_members(plan.mesh)[device]]
                for weight in keys_and_values
            ]
            handle = handles[table.outputs[0]][device]
            imports.append(host.on(device).typed_node("LookupTableImportV2", handle, *contents))
    return imports


def _read_state(
    host: Emitter, plan: Plan, handles: Mapping[Value, Blocks], lock: Lock | None
) -> dict[str, Ref]:
    """Reads each block, by its checkpoint key. The lock keeps calls from changing the state."""
    exported: dict[Weight, Ref] = {}
    for table, (keys, values) in stored_tables(plan.model).items():
        device = table_holders(plan, table)[0]
        handle = handles[table.outputs[0]][device]
        exported[keys], exported[values] = host.on(device).ops(
            "LookupTableExportV2", handle, Tkeys=keys.dtype, Tvalues=values.dtype
        )

    state = {}
    for weight in stored_weights(plan):
        for device in first_holders(plan, weight):
            if weight in exported:
                block = exported[weight]
            else:
                handle = handles[weight.handle][device]
                block = host.on(device).op("ReadVariableOp", handle, dtype=weight.dtype)
            state[block_key(plan, weight, device)] = block
            if lock:
                block.node.controls.append(lock.ready)
                lock.released.controls.append(block.node)
    return state


def _write_checkpoint(
    host: Emitter, filename: Ref, state: Mapping[str, Ref], lock: Lock | None
) -> DeviceNode:
    operands = [filename, *_key_operands(host, list(state)), *state.values()]
    write = host.node("SaveV2", operands, {"dtypes": [ref.dtype for ref in state.values()]}, [])
    if lock:
        write.controls.append(lock.released)
    return write


def _key_operands(emitter: Emitter, keys: list[str]) -> list[Ref]:
    """The `tensor_names` and `shape_and_slices` operands of SaveV2 and RestoreV2."""
    names = emitter.constant(np.array([key.encode() for key in keys], object), DType.string)
    no_slices = emitter.constant([b""] * len(keys), DType.string)
    return [names, no_slices]
