"""Adds the ops that restore the devices' weights and tables from a checkpoint, and save them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dtx.emit import HOST, DeviceGraph, DeviceNode, Emitter, Ref
from dtx.ir import DType, ShapeAttr, Value, Weight
from dtx.lowering.device_graphs.tables import stored_tables
from dtx.lowering.device_graphs.variables import (
    block_key,
    first_holders,
    holders,
    stored_weights,
)
from dtx.lowering.effects.ordering import Lock
from dtx.lowering.transport.blocks import Blocks
from dtx.planning.plan import Plan

# The name scope of the saver's nodes.
SAVER = "saver"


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
    restored: dict[Ref, str] = {}
    assignments: set[DeviceNode] = set()
    for device, weights in sorted(_weights_by_device(plan).items()):
        emitter = host.on(device)
        keys = [block_key(plan, weight, device) for weight in weights]
        blocks = _read_checkpoint(emitter, filename, keys, [weight.dtype for weight in weights])
        restored.update(zip(blocks, keys, strict=True))
        done = emitter.typed_node("NoOp")
        for weight, block in zip(weights, blocks, strict=True):
            assignment = emitter.typed_node(
                "AssignVariableOp", handles[weight.handle][device], block
            )
            assignments.add(assignment)
            done.controls.append(assignment)
        restore.controls.append(done)
    for stored in stored_tables(plan):
        for device in plan.tables[stored.table].holders:
            emitter = host.on(device)
            keys = stored.block_keys(plan, device)
            blocks = _read_checkpoint(emitter, filename, keys, stored.dtypes)
            restored.update(zip(blocks, keys, strict=True))
            handle = handles[stored.table.handle][device]
            restore.controls.append(emitter.typed_node("LookupTableImportV2", handle, *blocks))

    lock = None
    if restored and any(signature.locked for signature in plan.signatures):
        lock = Lock(host, mutex, guarded=(), after=())
    state = _read_state(host, plan, handles, lock)
    save = host.op("Identity", filename)
    if state:
        save.node.controls.append(_write_checkpoint(host, filename, state, lock))

    return Saver(filename, restore, save, assignments, lock=lock, state=state, restored=restored)


def _weights_by_device(plan: Plan) -> dict[int, list[Weight]]:
    weights = defaultdict(list)
    for weight in stored_weights(plan):
        for device in holders(plan, weight):
            weights[device].append(weight)
    return weights


def _read_checkpoint(
    emitter: Emitter, filename: Ref, keys: list[str], dtypes: Sequence[DType]
) -> list[Ref]:
    """Reads these tensors with one op."""
    operands = [emitter.received(filename), *_key_operands(emitter, keys)]
    read = emitter.node("RestoreV2", operands, {"dtypes": list(dtypes)}, list(dtypes))
    return [Ref(read, slot) for slot in range(len(keys))]


def _read_state(
    host: Emitter, plan: Plan, handles: Mapping[Value, Blocks], lock: Lock | None
) -> dict[str, Ref]:
    """Reads each block, by its checkpoint key. The lock keeps calls from changing the state."""
    state = {}
    for weight in stored_weights(plan):
        for device in first_holders(plan, weight):
            handle = handles[weight.handle][device]
            block = host.on(device).op("ReadVariableOp", handle, dtype=weight.dtype)
            state[block_key(plan, weight, device)] = block
    for stored in stored_tables(plan):
        key_dtype, value_dtype = stored.dtypes
        for device in stored.first_holders(plan):
            handle = handles[stored.table.handle][device]
            entries = host.on(device).ops(
                "LookupTableExportV2", handle, Tkeys=key_dtype, Tvalues=value_dtype
            )
            state.update(zip(stored.block_keys(plan, device), entries, strict=True))
    if lock:
        for read in dict.fromkeys(block.node for block in state.values()):
            read.controls.append(lock.ready)
            lock.released.controls.append(read)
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
