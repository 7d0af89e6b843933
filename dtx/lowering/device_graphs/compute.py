"""Lowers a Compute step, in which each device works on its own blocks."""

from collections.abc import Sequence

from dtx.emit import DeviceNode, Emitter, Ref, Scope
from dtx.ir import Effect
from dtx.lowering.device_graphs.context import Context
from dtx.lowering.device_graphs.empty_blocks import emit_unless_empty
from dtx.lowering.device_graphs.kernels import kernel_emitter
from dtx.lowering.transport.blocks import Blocks, blocks_by_tensor
from dtx.sharding import Mesh
from dtx.spmd import Compute, holder_for


def lower_compute(
    context: Context, step: Compute, inputs: Sequence[Blocks], scope: Scope
) -> tuple[list[Blocks], list[DeviceNode]]:
    """Returns a step's results, and the nodes after which its effects and failures are over."""
    workers = _workers(step, context.mesh)
    emit_kernel = kernel_emitter(step, context.policy, scope)
    has_known_sizes = all(context.knows_sizes(value) for value in step.outputs)
    has_effect = step.effect != Effect.NONE
    effects = context.effects[step.node]

    results: dict[int, list[Ref]] = {}
    completion: list[DeviceNode] = []
    for device in dict.fromkeys(workers.values()):
        emitter = context.emitter(device, scope, step.node)
        operands = [blocks[device] for blocks in inputs]
        if step.holder_of is not None and step.outputs:
            emitter, operands = _on_holder(step, emitter, inputs)
        if has_effect:
            emitter.after = [
                *context.control_inputs(step, emitter.real_device),
                *effects[device][-1:],
            ]
        if step.holder_of is None or step.holder_of.get(emitter.real_device) == emitter.real_device:
            results[device] = emit_unless_empty(
                step, emit_kernel, emitter, operands, has_known_sizes
            )
        else:
            results[device] = []  # It is a write to a table that this device does not hold.

        if has_effect and not emitter.effects:
            # A device that has nothing to do for its empty block must still keep the order.
            emitter.stateful(emitter.typed_node("NoOp"))
        effects[device] += emitter.effects
        completion += emitter.effects[-1:]
        if step.may_fail:
            new_results = (ref for ref in results[device] if ref not in operands)
            completion += dict.fromkeys(ref.node for ref in new_results if ref.node.scope is scope)

    results_by_member = {member: results[worker] for member, worker in workers.items()}
    return blocks_by_tensor(step.place, context.mesh, results_by_member), completion


def _on_holder(
    step: Compute, guest: Emitter, inputs: Sequence[Blocks]
) -> tuple[Emitter, list[Ref]]:
    """The emitter and the operands with which a table's holder reads it for a device."""
    assert step.holder_of is not None
    holder = holder_for(guest.device, step.holder_of, guest.mesh)
    # TensorFlow sends a tensor to a device only once. A copy is sent as often as the plan counts.
    operands = [
        blocks[holder]
        if value.is_same_on(guest.device, holder, guest.mesh)
        else guest.op("Identity", blocks[guest.device])
        for value, blocks in zip(step.inputs, inputs, strict=True)
    ]
    return guest.on(holder), operands


def _workers(step: Compute, mesh: Mesh) -> dict[int, int]:
    """Maps each device that takes part in a step to the device that computes its results."""
    members = step.place.members(mesh)
    if step.runs_once:
        return dict.fromkeys(members, members[0])
    return {device: mesh.peer(device, step.leader_axes, 0) for device in members}
