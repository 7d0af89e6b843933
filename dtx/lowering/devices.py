"""Writing a Program out for every device."""

from collections.abc import Sequence

from dtx.emit import DeviceNode, Scope
from dtx.ir import Effect, Node
from dtx.lowering import transport
from dtx.lowering.context import Context
from dtx.lowering.control_flow import lower_branches, lower_loop
from dtx.lowering.kernels import write_block, writer_of
from dtx.lowering.transport import Blocks
from dtx.sharding import Axes
from dtx.spmd import AllReduce, Branch, Collective, Compute, Loop, Program


def lower_program(context: Context, program: Program, scope: Scope, owner: Node) -> list[DeviceNode]:
    """Lower the steps. Returns, for each device, a node that runs after all its effects."""
    arrivals: list[DeviceNode] = []
    led = {value for step in program.steps if step.leaders for value in step.outputs}
    for step in program.steps:
        if step.outputs and step.outputs[0] in context.blocks:
            continue  # It travelled with an earlier all-reduce.
        outputs, emitter = step.outputs, context.emitter(0, scope, step.node)
        inputs = [context.blocks[value] for value in step.inputs]
        if isinstance(step, AllReduce) and len(step.batch) > 1:
            outputs = [each.outputs[0] for each in step.batch]
            results = transport.all_reduce(step.batch, [context.blocks[s.inputs[0]] for s in step.batch], emitter)
        elif isinstance(step, Collective):
            results = transport.lower(step, inputs, emitter)
        elif isinstance(step, Loop):
            results = lower_loop(context, step, inputs, scope, lower_program)
        elif isinstance(step, Branch):
            results = lower_branches(context, step, inputs, scope, lower_program)
        else:
            assert isinstance(step, Compute)
            results = _compute(context, step, inputs, scope, tuple(context.mesh) if step.once else step.leaders)
        for value, blocks in zip(outputs, results, strict=True):
            if isinstance(step, Collective) or step.leaders:  # Those of these nodes that nothing uses are dropped.
                blocks = [emitter.on(device).received(ref) for device, ref in enumerate(blocks)]
            context.blocks[value] = blocks
            context.annotate(value, blocks)
            if isinstance(step, Collective) and step.axes and not step.leaders:
                arrivals += [ref.node for ref in blocks]
        arrivals += [ref.node for v in step.inputs if v in led and not step.leaders for ref in context.blocks[v]]
    writers = dict.fromkeys(step.node for step in program.steps if step.effect == Effect.WRITES)
    ends = [context.emitter(device, scope, owner).typed("NoOp") for device in range(context.mesh.devices)]
    for end in ends:
        end.controls += [last for node in writers for last in context.effects[node][end.device][-1:]]
    context.unfinished += [(node, ends[node.device]) for node in arrivals if node.scope is scope]
    return ends


def _compute(context: Context, step: Compute, inputs: Sequence[Blocks], scope: Scope, skipped: Axes) -> list[Blocks]:
    """Along the axes `skipped`, only the first device works."""
    workers = [context.mesh.moved(device, skipped, 0) for device in range(context.mesh.devices)]
    results, emit = {}, writer_of(step)
    for device in dict.fromkeys(workers):
        emitter = context.emitter(device, scope, step.node)
        if step.effect != Effect.NONE:
            emitter.after = [*context.before(step.node, device), *context.effects[step.node][device][-1:]]
        results[device] = write_block(step, emit, emitter, [blocks[device] for blocks in inputs])
        if step.effect != Effect.NONE and not emitter.effects:  # An empty block's part still keeps the order.
            emitter.stateful(emitter.typed("NoOp"))
        context.effects[step.node][device] += emitter.effects
    return [list(blocks) for blocks in zip(*(results[worker] for worker in workers), strict=True)]
