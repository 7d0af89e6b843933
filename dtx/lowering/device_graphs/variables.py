"""Declares each device's variables and tables, and says where their blocks are held and stored."""

from collections.abc import Iterator, Sequence

from dtx.emit import HOST, DeviceGraph, DeviceNode, Emitter, Ref, device_prefix
from dtx.ir import DType, Names, Node, ShapeAttr, Value, Weight, dims
from dtx.lowering.device_graphs.context import node_name
from dtx.lowering.transport.blocks import Blocks
from dtx.planning.plan import Plan
from dtx.rules import Trait, has


def handle_names(plan: Plan) -> dict[Weight, str]:
    """The name of each weight's VarHandleOp, without the device's prefix."""
    names = Names()
    return {
        weight: names.unique(node_name(f"weights/{weight.name}")) for weight in plan.model.weights
    }


def resource_name(resource: Node) -> str:
    """The name of the node that creates a table or a queue, without the device's prefix."""
    return node_name(f"resources/{resource.name}")


def block_key(plan: Plan, weight: Weight, device: int) -> str:
    """The checkpoint key of a device's block of a weight."""
    return plan.layout(weight.handle).block_key(weight.name, plan.mesh, device)


def holders(plan: Plan, weight: Weight) -> Sequence[int]:
    """The devices that hold a block of a weight."""
    return plan.place(weight).members(plan.mesh)


def first_holders(plan: Plan, weight: Weight) -> list[int]:
    """For each block of a weight, the first device that holds it."""
    return plan.mesh.groups(plan.layout(weight.handle).axes, holders(plan, weight))[0]


def stored_weights(plan: Plan) -> Iterator[Weight]:
    """The weights that have a stored value, and so go into the checkpoint."""
    for weight in plan.model.weights:
        if weight.array is not None or weight.checkpoint_key is not None:
            yield weight


def declare_resources(graph: DeviceGraph, plan: Plan, token: str) -> dict[Value, Blocks]:
    """Adds the handles of all variables, tables and queues, and returns them by device.

    `token` goes into their shared names, so that two expanded models in one process share no state.
    """
    handles: dict[Value, Blocks] = {}
    written = plan.model.written
    for weight, name in handle_names(plan).items():
        is_written = weight.handle in written
        handles[weight.handle] = _declare_weight(graph, plan, weight, name, token, is_written)
    for resource in plan.model.resources:
        copies = plan.mesh.devices if has(resource, Trait.PER_DEVICE) else 1
        refs = [_declare_resource(graph, resource, device, token) for device in range(copies)]
        handles[resource.outputs[0]] = refs * (graph.mesh.devices // copies)
    return handles


def declare_mutex(graph: DeviceGraph, token: str) -> DeviceNode:
    """Adds the host's mutex, which protects the state that calls change."""
    host = Emitter(graph, HOST, graph.top, "resources")
    return host.typed_node("MutexV2", shared_name=f"dtx_{token}/mutex")


def _declare_weight(
    graph: DeviceGraph, plan: Plan, weight: Weight, name: str, token: str, is_written: bool
) -> Blocks:
    """Adds a VarHandleOp on each device that holds a block of a weight.

    TensorFlow resolves shared names on each device separately. So all replicas of a block can have
    the same shared name, and can get their handles from the same function. A weight that calls
    write to is the exception: soft placement may put two replicas on one device, and each update
    would then be applied twice.
    """
    mesh, value = plan.mesh, weight.handle
    first_holder_of_block = first_holders(plan, weight)
    handles = {}
    for device in holders(plan, weight):
        shape = value.declared
        if value.shape is not None:
            shape = tuple(
                dims.static(plan.shardings.of(value).local_shape(value.dims, mesh, device))
            )
        block = mesh.index(device, plan.layout(value).axes)
        named_after = device if is_written else first_holder_of_block[block]
        attrs = {
            "dtype": weight.dtype,
            "shape": ShapeAttr(shape),
            "shared_name": f"dtx_{token}/{device_prefix(named_after)}/{name}",
        }
        emitter = Emitter(graph, device, graph.top, name)
        handles[device] = Ref(emitter.node("VarHandleOp", [], attrs, [DType.resource], name))
    by_real_device = [handles[holder] for holder in plan.place(weight).nearest_members(mesh)]
    return by_real_device * graph.mesh.micro_batches


def _declare_resource(graph: DeviceGraph, resource: Node, device: int, token: str) -> Ref:
    """Adds one device's copy of the op that creates a table or a queue."""
    emitter = Emitter(graph, device, graph.top, resource_name(resource))
    operands = [emitter.constant(value.constant, value.dtype) for value in resource.inputs]
    node = emitter.node(resource.op, operands, resource.attrs, [DType.resource], emitter.name)
    if "shared_name" in node.attrs:
        node.attrs["shared_name"] = f"dtx_{token}/{node.name}"
    return Ref(node)
