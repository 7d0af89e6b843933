"""Each device's weights and tables, and the ops that restore and save them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dtx.emit import HOST, DeviceGraph, DeviceNode, Emitter, Ref, device_prefix
from dtx.ir import DType, Names, Node, ShapeAttr, Value, Weight, dims
from dtx.load.tables import stored_tables
from dtx.lowering.device_graphs.context import node_name
from dtx.lowering.effects.ordering import Lock
from dtx.lowering.transport.fetching import Blocks
from dtx.planning.plan import Plan
from dtx.rules import Trait, has

SAVER = "saver"  # the scope of its nodes


@dataclass(frozen=True)
class Saver:
    filename: Ref
    restore: DeviceNode
    save: Ref
    assignments: set[DeviceNode]
    lock: Lock | None  # held while the state is read
    state: dict[str, Ref]  # what is saved, by checkpoint key
    restored: dict[Ref, str]  # the results of the ops that read the checkpoint, with their keys


def handle_names(plan: Plan) -> dict[Weight, str]:
    """The name of each weight's VarHandleOp, below the device's own prefix."""
    names = Names()
    return {
        weight: names.unique(node_name(f"weights/{weight.name}")) for weight in plan.model.weights
    }


def resource_name(resource: Node) -> str:
    """Of a table's or a queue's node, below the device's own prefix."""
    return node_name(f"resources/{resource.name}")


def block_key(plan: Plan, weight: Weight, device: int) -> str:
    return plan.layout(weight.handle).block_key(weight.name, plan.mesh, device)


def holders(plan: Plan, weight: Weight) -> Sequence[int]:
    return plan.place(weight).members(plan.mesh)


def first_holders(plan: Plan, weight: Weight) -> list[int]:
    """For each block of a weight, the first device that holds it."""
    return plan.mesh.groups(plan.layout(weight.handle).axes, holders(plan, weight))[0]


def table_holders(plan: Plan, table: Node) -> Sequence[int]:
    """The devices whose copies of a table the calls use."""
    return plan.signatures[0].partitioned.held[table.outputs[0]].at.members(plan.mesh)


def stored_weights(plan: Plan) -> Iterator[Weight]:
    return (
        weight
        for weight in plan.model.weights
        if weight.array is not None or weight.checkpoint_key is not None
    )


def declare_resources(graph: DeviceGraph, plan: Plan, token: str) -> dict[Value, Blocks]:
    """`token` keeps the state of two expanded models apart when one process loads both.

    Each device has its own table of shared names. So replicas can bear one name, and find their weights through one
    function. Those that change cannot: soft placement may put two on one device, and both would apply each update.
    """
    emitters = [Emitter(graph, device, graph.top, "") for device in range(plan.mesh.devices)]
    handles: dict[Value, Blocks] = {}
    written = plan.model.written
    for weight, name in handle_names(plan).items():
        value, own, namesakes = weight.handle, {}, first_holders(plan, weight)
        for emitter in (emitters[device] for device in holders(plan, weight)):
            local = plan.layouts.of(value).local_shape(value.dims, plan.mesh, emitter.device)
            shape = ShapeAttr(value.declared if value.shape is None else tuple(dims.static(local)))
            block = plan.mesh.index(emitter.device, plan.layout(value).axes)
            owner = device_prefix(emitter.device if value in written else namesakes[block])
            attrs = {
                "dtype": weight.dtype,
                "shape": shape,
                "shared_name": f"dtx_{token}/{owner}/{name}",
            }
            own[emitter.device] = Ref(
                emitter.node("VarHandleOp", [], attrs, [DType.resource], name)
            )
        handles[value] = [
            own[holder] for holder in plan.place(weight).holders(plan.mesh)
        ] * graph.mesh.micro_batches
    for resource in plan.model.resources:
        makers = emitters if has(resource, Trait.PER_DEVICE) else emitters[:1]
        refs = [
            _resource(replace(each, name=resource_name(resource)), resource, token)
            for each in makers
        ]
        handles[resource.outputs[0]] = refs * (graph.mesh.devices // len(makers))
    return handles


def _resource(emitter: Emitter, node: Node, token: str) -> Ref:
    operands = [emitter.constant(value.constant, value.dtype) for value in node.inputs]
    made = emitter.node(node.op, operands, node.attrs, [DType.resource], emitter.name)
    if "shared_name" in made.attrs:
        made.attrs["shared_name"] = f"dtx_{token}/{made.name}"
    return Ref(made)


def declare_mutex(graph: DeviceGraph, token: str) -> DeviceNode:
    return Emitter(graph, HOST, graph.top, "resources").typed(
        "MutexV2", shared_name=f"dtx_{token}/mutex"
    )


def add_saver(
    graph: DeviceGraph, plan: Plan, handles: dict[Value, Blocks], mutex: DeviceNode
) -> Saver:
    """Each device reads its own blocks from the checkpoint, and no others."""
    host = Emitter(graph, HOST, graph.top, SAVER)
    filename = host.op("Placeholder", dtype=DType.string, shape=ShapeAttr(()))
    restore, held = host.typed("NoOp"), defaultdict(list)
    for weight in stored_weights(plan):
        for device in holders(plan, weight):
            held[device].append(weight)
    assignments: set[DeviceNode] = set()
    restored: dict[tuple[Weight, int], Ref] = {}
    for device, own in sorted(held.items()):
        emitter, dtypes = host.on(device), [weight.dtype for weight in own]
        keys = _key_operands(emitter, [block_key(plan, weight, device) for weight in own])
        read = emitter.node(
            "RestoreV2", [emitter.received(filename), *keys], {"dtypes": dtypes}, dtypes
        )
        done = emitter.typed("NoOp")
        for slot, weight in enumerate(own):
            restored[weight, device] = Ref(read, slot)
            done.controls.append(
                emitter.typed("AssignVariableOp", handles[weight.handle][device], Ref(read, slot))
            )
        assignments.update(done.controls)
        restore.controls.append(done)
    for table, contents in stored_tables(plan.model).items():
        for device in table_holders(plan, table):
            blocks = [
                restored[each, plan.place(each).holders(plan.mesh)[device]] for each in contents
            ]
            restore.controls.append(
                host.on(device).typed(
                    "LookupTableImportV2", handles[table.outputs[0]][device], *blocks
                )
            )
    lock = (
        Lock(host, mutex, (), ()) if held and any(each.locked for each in plan.signatures) else None
    )
    state = _read_state(host, plan, handles, lock)
    save = host.op("Identity", filename)
    if state:
        attrs = {"dtypes": [ref.dtype for ref in state.values()]}
        written = host.node(
            "SaveV2", [filename, *_key_operands(host, list(state)), *state.values()], attrs, []
        )
        written.controls += [lock.released] if lock else []
        save.node.controls.append(written)
    sources = {ref: block_key(plan, *block) for block, ref in restored.items()}
    return Saver(filename, restore, save, assignments, lock, state, sources)


def _read_state(
    host: Emitter, plan: Plan, handles: dict[Value, Blocks], lock: Lock | None
) -> dict[str, Ref]:
    """Each block as it is between two calls, by its checkpoint key."""
    exported: dict[Weight, Ref] = {}
    for table, (keys, values) in stored_tables(plan.model).items():
        device = table_holders(plan, table)[0]
        types = {"Tkeys": keys.dtype, "Tvalues": values.dtype}
        exported[keys], exported[values] = host.on(device).ops(
            "LookupTableExportV2", handles[table.outputs[0]][device], **types
        )
    state = {}
    for weight in stored_weights(plan):
        for device in first_holders(plan, weight):
            handle = handles[weight.handle][device]
            read = exported.get(weight) or host.on(device).op(
                "ReadVariableOp", handle, dtype=weight.dtype
            )
            state[block_key(plan, weight, device)] = read
            if lock:
                read.node.controls.append(lock.ready)
                lock.released.controls.append(read.node)
    return state


def _key_operands(emitter: Emitter, keys: list[str]) -> list[Ref]:
    names = np.array([key.encode() for key in keys], object)
    return [
        emitter.constant(names, DType.string),
        emitter.constant([b""] * len(keys), DType.string),
    ]
