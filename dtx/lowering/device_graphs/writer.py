"""Writing a Program out for every device."""

from collections.abc import Sequence

from dtx.emit import DeviceNode, Emitter, Scope
from dtx.ir import Effect, Node
from dtx.lowering.device_graphs.context import Context
from dtx.lowering.device_graphs.control_flow import lower_branches, lower_locally, lower_loop
from dtx.lowering.device_graphs.kernels import write_block, writer_of
from dtx.lowering.effects.interruptions import MarkedWrites
from dtx.lowering.effects.ordering import Fences, Gates, Hazard, hazards, hold_back
from dtx.lowering.transport import collectives
from dtx.lowering.transport.batches import lower_batch
from dtx.lowering.transport.fetching import Blocks, blocks_at, by_tensor
from dtx.spmd import Check, Collective, Compute, Loop, Program, Sharded, Step
from dtx.tf.ops.random_ops import MATCHED


def lower_program(
    context: Context, program: Program, scope: Scope, owner: Node, devices: Sequence[int]
) -> dict[int, DeviceNode]:
    """Lower the steps. Returns, for each of the real devices that take part, a node that runs after all its effects
    and all that may fail there.
    """
    led = {value for step in program.steps if step.leaders for value in step.outputs}
    order = _Order(context, context.emitter(devices[0], scope, owner))
    checks: dict[Node, list[DeviceNode]] = {}
    arrivals: list[DeviceNode] = []
    awaited: list[DeviceNode] = []
    fallible: list[DeviceNode] = []
    for step in program.steps:
        if step.outputs and step.outputs[0] in context.blocks:
            continue  # It travelled with an earlier collective.
        is_local = bool(step.regions) and _stays_local(context, step, scope)
        hazard = hazards([step])
        gates = _gates(order.before(step, hazard), checks.get(step.node, []))
        start = len(context.graph.nodes)
        last = _lower_step(context, step, scope, gates, is_local)
        order.passed(step, hazard, start, last, is_local)
        if isinstance(step, Compute) and isinstance(step.kernel, Check):
            checks[step.node] = last
        # A later write waits for the end of a region or a section, and so that must wait for the reads in it.
        is_in_part = scope.parent is not None or context.is_section
        # A seeded op moves on in its stream even if the outputs that are fetched do not use its numbers.
        awaited += last if hazard or is_in_part or MATCHED in step.node.attrs else []
        fallible += (
            last if step.fails and step.effect == Effect.NONE and not scope.is_function else []
        )
        if isinstance(step, Collective) and step.axes and not step.leaders:
            together = step.batch or [step]
            arrivals += [
                ref.node
                for each in together
                for value in each.outputs
                for ref in context.blocks[value]
            ]
        arrivals += [
            ref.node
            for v in step.inputs
            if v in led and not step.leaders
            for ref in context.blocks[v]
        ]
    awaited += order.finish()
    ends = {device: context.emitter(device, scope, owner).typed("NoOp") for device in devices}
    for node in awaited:
        ends[node.device].controls.append(node)
    context.fallible += [(node, ends[node.device]) for node in fallible if node.dtypes]
    context.unfinished += [
        (node, ends[node.device]) for node in dict.fromkeys(arrivals) if node.scope is scope
    ]
    return ends


class _Order:
    """The fences, the lock and the markers among the steps of the top level, or of one region."""

    def __init__(self, context: Context, emitter: Emitter) -> None:
        self._context, self._scope = context, emitter.scope
        self._is_top = emitter.scope.parent is None
        self._lock = (
            context.lock if self._is_top else None
        )  # A region runs under the lock of its step.
        self._fences = Fences(emitter)
        self._marked = MarkedWrites(context.markers, emitter)

    def before(self, step: Step, hazard: Hazard) -> list[DeviceNode]:
        """What the step waits for on all its devices."""
        if step.has_flops or step.regions or Hazard.FAILS in hazard:
            self._end_writes()
        gates = [*self._fences.before(hazard if self._context.needs_fences else Hazard.NONE)]
        if self._lock and self._lock.guards(step):
            gates.append(self._lock.ready)
        if self._is_top and (hazard or step.effect != Effect.NONE):
            gates += self._context.after
        if step.regions and self._changes_state(step):
            gates += self._marked.before
        return gates

    def passed(
        self, step: Step, hazard: Hazard, start: int, last: list[DeviceNode], is_local: bool
    ) -> None:
        """The step made the graph's nodes from `start` on, and ends with `last`."""
        self._fences.passed(hazard, last)
        if self._lock and self._lock.guards(step):
            self._lock.released.controls += last
        if not self._changes_state(step):
            return
        if step.regions and not is_local:  # It has marked its own writes.
            self._marked.before = last
        elif len(self._context.real_members(step.at)) > 1:
            self._marked.add(start)

    def finish(self) -> list[DeviceNode]:
        """The nodes after which no marker is set."""
        self._end_writes()
        return self._marked.before

    def _changes_state(self, step: Step) -> bool:
        lock = self._context.lock
        return lock is not None and not self._scope.is_function and lock.is_changed_by(step)

    def _end_writes(self) -> None:
        cleared = self._marked.end()
        if cleared:
            self._fences.passed(Hazard.WRITES, cleared)
        if self._lock:
            self._lock.released.controls += cleared


def _stays_local(context: Context, step: Step, scope: Scope) -> bool:
    """Whether each device has a loop or a branch of its own for the step, as XLA needs."""
    if scope.is_function:
        return True
    is_compiled = context.policy.wants(step)
    if is_compiled and (reason := context.policy.why_not_whole(step)):
        context.compilation.left_out[step.node], is_compiled = reason, False
    return is_compiled or bool(step.map_axes)


def _gates(common: Sequence[DeviceNode], checks: Sequence[DeviceNode]) -> Gates | None:
    own = {check.device: [check] for check in checks}
    return (lambda device: [*common, *own.get(device, ())]) if common or checks else None


def _lower_step(
    context: Context, step: Step, scope: Scope, gates: Gates | None, is_local: bool
) -> list[DeviceNode]:
    """Returns the nodes after which its effects have happened and it can no longer fail."""
    outputs, emitter, start = (
        step.outputs,
        context.emitter(0, scope, step.node),
        len(context.graph.nodes),
    )
    inputs = [context.blocks[value] for value in step.inputs]
    last: list[DeviceNode] = []
    if isinstance(step, Collective) and len(step.batch) > 1:
        outputs = [each.outputs[0] for each in step.batch]
        results = lower_batch(
            step.batch, [context.blocks[s.inputs[0]] for s in step.batch], emitter
        )
    elif isinstance(step, Collective):
        results = collectives.lower(step, inputs, emitter)
    elif isinstance(step, Compute):
        results, last = _compute(context, step, inputs, scope)
    else:
        after = {
            d: [*(gates(d) if gates else ()), *context.before(step, d)]
            for d in context.real_members(step.at)
        }
        lower = (
            lower_locally if is_local else lower_loop if isinstance(step, Loop) else lower_branches
        )
        results, tokens = lower(context, step, inputs, scope, after, lower_program)
        for token in tokens if step.effect != Effect.NONE or hazards([step]) else ():
            last.append(emitter.on(token.device).typed("Identity", token))
            context.effects[step.node][token.device].append(last[-1])
    if gates and not step.regions:
        hold_back(context.graph.nodes[start:], scope, gates)
    if not step.regions:
        context.served |= dict.fromkeys(context.graph.nodes[start:], step)
    for value, blocks in zip(outputs, results, strict=True):
        if (
            isinstance(step, Collective) or step.leaders
        ):  # Those of these nodes that nothing uses are dropped.
            blocks = _received(emitter, value, blocks)
        context.blocks[value] = blocks
        context.annotate(value, blocks)
    return last


def _received(emitter: Emitter, value: Sharded, blocks: Blocks) -> Blocks:
    return blocks_at(
        value.at, emitter.mesh, lambda device: emitter.on(device).received(blocks[device])
    )


def _compute(
    context: Context, step: Compute, inputs: Sequence[Blocks], scope: Scope
) -> tuple[list[Blocks], list[DeviceNode]]:
    mesh = context.mesh
    members = step.at.members(mesh)
    workers = {
        device: members[0] if step.once else mesh.moved(device, step.leaders, 0)
        for device in members
    }
    results, emit, last = {}, writer_of(step, context.policy, scope), []
    has_known_sizes = all(map(context.knows_sizes, step.outputs))
    for device in dict.fromkeys(workers.values()):
        emitter = context.emitter(device, scope, step.node)
        if step.effect != Effect.NONE:
            emitter.after = [
                *context.before(step, emitter.real),
                *context.effects[step.node][device][-1:],
            ]
        operands = [blocks[device] for blocks in inputs]
        results[device] = write_block(step, emit, emitter, operands, has_known_sizes)
        if (
            step.effect != Effect.NONE and not emitter.effects
        ):  # An empty block's part still keeps the order.
            emitter.stateful(emitter.typed("NoOp"))
        context.effects[step.node][device] += emitter.effects
        made = [
            ref.node for ref in results[device] if ref not in operands and ref.node.scope is scope
        ]
        last += [*emitter.effects[-1:], *(dict.fromkeys(made) if step.fails else ())]
    return by_tensor(
        step.at, mesh, {device: results[worker] for device, worker in workers.items()}
    ), last
