"""Lowers the steps of a Program, one after another, to nodes on every device that runs them.

Throughout, a step's "completion" is a list of nodes. Once they have run, the step's side effects
have happened, and it can no longer fail.
"""

from collections.abc import Sequence

from dtx.emit import DeviceNode, Emitter, Scope
from dtx.ir import Effect, Node
from dtx.lowering.compilable import is_size_check
from dtx.lowering.device_graphs.compute import lower_compute
from dtx.lowering.device_graphs.context import Context, NodeInRegion
from dtx.lowering.device_graphs.control_flow import ControlFlowStep, lower_branches, lower_loop
from dtx.lowering.device_graphs.local_control_flow import lower_on_each_device
from dtx.lowering.device_graphs.step_order import StepOrder
from dtx.lowering.device_graphs.tile_loops import lower_tile_loop
from dtx.lowering.effects.ordering import Gates
from dtx.lowering.transport import collectives
from dtx.lowering.transport.batches import lower_batch
from dtx.lowering.transport.blocks import Blocks, blocks_at
from dtx.spmd import Branch, Collective, Compute, Loop, Program, Sharded, Step, TileLoop
from dtx.tf.ops.random_ops import MATCHES_ORIGINAL


def lower_program(
    context: Context, program: Program, scope: Scope, owner: Node, devices: Sequence[int]
) -> dict[int, DeviceNode]:
    """Lowers a signature's top level, or one region of the loop or branch `owner`.

    Returns a NoOp for each of the real `devices`, which marks the end of the program there. It runs
    after the device's side effects, and after everything on the device that may fail.
    """
    writer = _ProgramWriter(context, program, context.emitter(devices[0], scope, owner))
    for step in program.steps:
        # The first collective of a batch lowers the others with it.
        is_lowered = bool(step.outputs) and step.outputs[0] in context.blocks
        if not is_lowered:
            writer.lower_step(step)
    return writer.finish(devices)


class _ProgramWriter:
    """Lowers steps into one scope, and collects what the end of that scope must wait for."""

    def __init__(self, context: Context, program: Program, emitter: Emitter) -> None:
        self._context = context
        self._emitter = emitter
        self._scope = emitter.scope
        self._order = StepOrder(context, emitter)
        # The tensors that only the leader of each group holds, until another device uses them.
        self._held_by_leaders = {
            value for step in program.steps if step.leader_axes for value in step.outputs
        }
        # For an op of the model, the assertions on sizes that its later steps wait for.
        self._size_checks: dict[Node, list[DeviceNode]] = {}
        # The nodes that the end of the program waits for.
        self._awaited: list[DeviceNode] = []
        # What `finish` adds to the context's lists of the same names.
        self._arrivals: list[DeviceNode] = []
        self._fallible: list[DeviceNode] = []

    def lower_step(self, step: Step) -> None:
        """Emits a step's nodes, ordered after those of the earlier steps where that matters."""
        is_local = isinstance(step, (Loop, Branch)) and self._stays_on_each_device(step)
        gates = Gates(self._order.before(step), self._size_checks.get(step.node, ()))

        start = len(self._context.graph.nodes)
        if isinstance(step, TileLoop):
            completion = self._lower_tile_loop(step, gates)
        elif step.regions:
            completion = self._lower_control_flow(step, gates, is_local)
        else:
            completion = self._lower_op(step, gates)
        self._order.after(step, start, completion, is_local)

        if is_size_check(step):
            self._size_checks[step.node] = completion
        if self._is_awaited(step):
            self._awaited += completion
        if step.may_fail and step.effect == Effect.NONE and not self._scope.is_function:
            self._fallible += completion
        self._record_arrivals(step)

    def finish(self, devices: Sequence[int]) -> dict[int, DeviceNode]:
        """Adds the NoOp that ends the program on each device."""
        self._awaited += self._order.finish()
        ends = {device: self._emitter.on(device).typed_node("NoOp") for device in devices}
        for node in self._awaited:
            ends[node.device].controls.append(node)
        for node in self._fallible:
            if node.dtypes:
                self._context.fallible.append(NodeInRegion(node, ends[node.device]))
        for node in dict.fromkeys(self._arrivals):
            if node.scope is self._scope:
                self._context.arrivals.append(NodeInRegion(node, ends[node.device]))
        return ends

    def _lower_op(self, step: Step, gates: Gates) -> list[DeviceNode]:
        """Lowers a local computation or a collective, and returns its completion."""
        context = self._context
        emitter = context.emitter(0, self._scope, step.node)
        inputs = [context.blocks[value] for value in step.inputs]
        outputs = step.outputs
        completion: list[DeviceNode] = []

        start = len(context.graph.nodes)
        if isinstance(step, Compute):
            results, completion = lower_compute(context, step, inputs, self._scope)
        else:
            assert isinstance(step, Collective)
            if len(step.batch) > 1:
                outputs = [member.outputs[0] for member in step.batch]
                inputs = [context.blocks[member.inputs[0]] for member in step.batch]
                results = lower_batch(step.batch, inputs, emitter)
            else:
                results = collectives.lower(step, inputs, emitter)
        gates.hold_back(context.graph.nodes[start:], self._scope)
        context.attribute_nodes(start, step)

        self._define_results(step, outputs, results, emitter)
        return completion

    def _lower_tile_loop(self, loop: TileLoop, gates: Gates) -> list[DeviceNode]:
        emitter = self._context.emitter(0, self._scope, loop.node)
        results, completion = lower_tile_loop(self._context, loop, emitter, gates)
        self._define_results(loop, loop.outputs, results, emitter)
        return completion

    def _lower_control_flow(self, step: Step, gates: Gates, is_local: bool) -> list[DeviceNode]:
        """Lowers a loop or a branch, and returns its completion."""
        context = self._context
        emitter = context.emitter(0, self._scope, step.node)
        control_flow = ControlFlowStep(
            context=context,
            step=step,
            inputs=[context.blocks[value] for value in step.inputs],
            outer=emitter,
            control_inputs={
                device: [*gates.on(device), *context.control_inputs(step, device)]
                for device in context.real_members(step.place)
            },
            lower_program=lower_program,
        )
        if is_local:
            results, tokens = lower_on_each_device(control_flow)
        elif isinstance(step, Loop):
            results, tokens = lower_loop(control_flow)
        else:
            results, tokens = lower_branches(control_flow)

        completion = []
        if step.effect != Effect.NONE or context.hazards.of(step):
            for token in tokens:
                done = emitter.on(token.device).typed_node("Identity", token)
                context.effects[step.node][token.device].append(done)
                completion.append(done)

        self._define_results(step, step.outputs, results, emitter)
        return completion

    def _stays_on_each_device(self, step: Step) -> bool:
        """Whether each device runs a loop or a branch by itself, as a functional While or Case.

        XLA needs that form. So does a loop whose iterations are divided among the devices, and
        anything that is nested in a function.
        """
        if self._scope.is_function:
            return True
        context = self._context
        if context.policy.wants(step):
            obstacle = context.policy.control_flow_obstacle(step, context.hazards.of(step))
            if not obstacle:
                return True
            context.compilation.left_out[step.node] = obstacle
        return bool(step.map_axes)

    def _define_results(
        self, step: Step, outputs: Sequence[Sharded], results: Sequence[Blocks], emitter: Emitter
    ) -> None:
        """Records the blocks of a step's outputs, each on the device that is to hold it."""
        may_be_remote = isinstance(step, Collective) or bool(step.leader_axes)
        for value, blocks in zip(outputs, results, strict=True):
            if may_be_remote:
                blocks = _received(emitter, value, blocks)
            self._context.define(value, blocks)

    def _is_awaited(self, step: Step) -> bool:
        """Whether the end of the program waits for a step's completion."""
        if self._context.hazards.of(step):
            return True
        # A later write waits for the end of a region or a section, which must thus follow the
        # reads in it.
        if self._scope.parent is not None or self._context.is_section:
            return True
        # A seeded random op advances its stream even if no fetched output uses its numbers.
        return MATCHES_ORIGINAL in step.node.attrs

    def _record_arrivals(self, step: Step) -> None:
        """Records the blocks that the plan counts as sent to their devices for this step."""
        if step.leader_axes:
            return
        sent: list[Sharded] = []
        if isinstance(step, Collective) and step.axes:
            batch = step.batch or [step]
            sent += [value for member in batch for value in member.outputs]
        sent += [value for value in step.inputs if value in self._held_by_leaders]
        self._arrivals += [ref.node for value in sent for ref in self._context.blocks[value]]


def _received(emitter: Emitter, value: Sharded, blocks: Blocks) -> Blocks:
    """Copies each remote block to its own device. Linking drops the copies that are not needed."""
    return blocks_at(
        value.place, emitter.mesh, lambda device: emitter.on(device).received(blocks[device])
    )
