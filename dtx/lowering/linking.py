"""All signatures on all devices, linked into one graph."""

import functools
from dataclasses import dataclass, field, replace

from dtx.emit import HOST, DeviceGraph, DeviceNode, Emitter, Ref
from dtx.ir import DType, Names, Node, PartialShape, Value, dims
from dtx.ir.traversal import reachable
from dtx.lowering.compilable import Compilation, Policy
from dtx.lowering.device_graphs import host as hosting
from dtx.lowering.device_graphs.context import Context, node_name
from dtx.lowering.device_graphs.variables import (
    SAVER,
    Saver,
    add_saver,
    declare_mutex,
    declare_resources,
    stored_weights,
)
from dtx.lowering.device_graphs.writer import lower_program
from dtx.lowering.effects.fetch_detection import FetchDetector
from dtx.lowering.effects.interruptions import Markers
from dtx.lowering.effects.ordering import Lock
from dtx.lowering.effects.sections import Section, sections_of
from dtx.lowering.micro_batch_order import needs_micro_batch_order, order_micro_batches
from dtx.lowering.outlining.calls import Calls
from dtx.lowering.outlining.outliner import CALLS
from dtx.lowering.tf_devices import DeviceAssigner
from dtx.lowering.transport.fetching import Blocks
from dtx.planning.plan import FunctionPlan, Plan
from dtx.spmd.verifier import verify_program
from dtx.tf.conventions import INIT_SIGNATURE, NO_RESAVING

Endpoint = tuple[Ref, PartialShape]


@dataclass
class EntryPoint:
    definition: bytes  # the original's SignatureDef
    inputs: dict[str, Endpoint]
    outputs: dict[str, Endpoint] = field(default_factory=dict)
    returns_blocks: bool = False


@dataclass
class Linked:
    nodes: list[DeviceNode]
    signatures: dict[str, EntryPoint]
    saver: Saver
    initializer: DeviceNode | None
    assets: list[tuple[str, Ref]]
    placement: DeviceAssigner
    compilations: dict[str, Compilation]  # by signature


def scopes(plan: Plan) -> dict[str, str]:
    """The part of node names that tells the signatures apart."""
    names = Names(("weights", "resources", SAVER, "init", "send", "receive", CALLS))
    return {
        each.function.name: names.unique(node_name(each.function.name)) for each in plan.signatures
    }


def link(plan: Plan, token: str) -> Linked:
    """A loop that turns out not to compile whole is written again as any other, so that its parts still do."""
    refused: dict[Node, str] = {}
    while True:
        linked = _link(plan, token, Policy(plan.topology, plan.micro_mesh, refused))
        if not (
            news := {
                node: why
                for each in linked.compilations.values()
                for node, why in each.refused.items()
            }
        ):
            return linked
        refused |= news


def _link(plan: Plan, token: str, policy: Policy) -> Linked:
    graph = DeviceGraph(plan.micro_mesh, bool(plan.model.changed_by_calls))
    handles, mutex = declare_resources(graph, plan, token), declare_mutex(graph, token)
    saver, markers = add_saver(graph, plan, handles, mutex), Markers(graph, token)
    signatures: dict[str, EntryPoint] = {}
    lowered: dict[str, _Call] = {}
    for each, (name, scope) in zip(plan.signatures, scopes(plan).items(), strict=True):
        lowered[name] = call = _Call(graph, each, handles, mutex, scope, policy, markers, token)
        signatures[name], signatures[f"{name}_shards"] = call.signatures()
    contexts = [context for call in lowered.values() for context in call.sections.values()]
    unfinished = [pair for call in lowered.values() for pair in call.context.unfinished]
    fallible = [pair for call in lowered.values() for pair in call.context.fallible]
    for scope, lock in [
        (SAVER, saver.lock),
        *((context.prefix, context.lock) for context in contexts),
    ]:
        if lock:
            graph.top.shared.clear()
            lock.ready.controls += markers.checks(scope, lock.acquired)
    saver.restore.controls += markers.resets(SAVER, [*saver.restore.controls])
    roots = [saver.restore, saver.save.node]
    roots += [
        ref.node
        for each in signatures.values()
        for ref, _ in (*each.inputs.values(), *each.outputs.values())
    ]
    initializer, assets = None, []
    if plan.initializer:
        once = replace(policy, topology=replace(plan.topology, compile="off"))
        call = _Call(graph, plan.initializer, handles, mutex, "init", once, markers, token)
        initializer = call.host.typed("NoOp")
        initializer.controls += [end for ends in call.ends.values() for end in ends]
        fallible += call.context.fallible
        assets = list(zip(plan.initializer.function.input_keys, call.fed.values(), strict=True))
        roots.append(initializer)
    if any(stored_weights(plan)) or plan.model.changed_by_calls:
        assets.append(
            (NO_RESAVING, hosting.asset(Emitter(graph, HOST, graph.top, SAVER), NO_RESAVING))
        )
    roots += [ref.node for _, ref in assets]
    _keep_running(graph, fallible, roots)

    # A device may not use all that a collective brings it. It still receives it, so that the plan's
    # traffic is the traffic of the run.
    live = reachable(roots, _awaited)
    # These never run in a call, so what only they use is still to be received.
    spare = reachable(graph.spare, lambda node: () if node in live else _awaited(node))
    unused = [(node, end) for node, end in unfinished if node not in live and end in live]
    for node, end in unused:
        end.controls.append(node)
    live |= reachable(
        (node for node, _ in unused), lambda node: () if node in live else _awaited(node)
    )

    nodes = [node for node in graph.nodes if node in live or node in spare]
    if needs_micro_batch_order(plan):
        nodes += order_micro_batches(graph, [node for node in nodes if node in live], contexts)
    calls = Calls(nodes, contexts, spare - live)
    calls.compile(policy)
    placement = DeviceAssigner(plan.topology.device_type, calls.nodes, graph.size_arithmetic)
    weights = {ref.node for weight in plan.model.weights for ref in handles[weight.handle]}
    calls.bundle_handles(
        {node for node in weights if not placement.is_displaced(node)}, saver.assignments
    )
    calls.share(placement)
    compilations = {name: call.context.compilation for name, call in lowered.items()}
    return Linked(calls.nodes, signatures, saver, initializer, assets, placement, compilations)


def _keep_running(
    graph: DeviceGraph, fallible: list[tuple[DeviceNode, DeviceNode]], roots: list[DeviceNode]
) -> None:
    """Grappler drops an op whose results nothing reads, and so its failure. An assertion that holds reads them."""
    sinks = [*roots, *(node for node in graph.nodes if not node.dtypes)]
    read = reachable(sinks, lambda node: (ref.node for ref in node.inputs))
    for node, end in fallible:
        if node not in read:
            emitter = Emitter(graph, node.device, end.scope, node.name.partition("/")[2])
            end.controls.append(
                emitter.assertion(emitter.constant(True, DType.bool), "", [Ref(node)])
            )


def _awaited(node: DeviceNode) -> list[DeviceNode]:
    before = node.sources
    # A call that takes the node's place waits for its scope's pivot. So does a Recv, in the device's own file.
    around = [node.scope, *(other.scope for other in before if other.device != node.device)]
    return [*before, *filter(None, (scope.pivots.get(node.device) for scope in around))]


class _Call:
    """One signature, from its placeholders to each device's results."""

    def __init__(
        self,
        graph: DeviceGraph,
        plan: FunctionPlan,
        handles: dict[Value, Blocks],
        mutex: DeviceNode,
        scope: str,
        policy: Policy,
        markers: Markers,
        token: str,
    ) -> None:
        function, program = plan.function, plan.partitioned.program
        verify_program(program)
        graph.top.shared.clear()  # Symbols mean something else in each signature.
        self.plan, self.host = plan, Emitter(graph, HOST, graph.top, scope)
        self.context = context = Context(graph, plan.partitioned, scope, policy, markers)
        self.roll_call = FetchDetector(self.host, function, token)
        graph.is_fetched = self.roll_call.answers
        # A loader feeds the assets' paths, but `tf.saved_model.load` refuses a placeholder for one.
        self.fed = {
            value: hosting.asset(self.host, key)
            if function.name == INIT_SIGNATURE
            else hosting.placeholder(self.host, value)
            for key, value in function.inputs.items()
        }
        context.input_sizes = sizes = hosting.read_sizes(self.host, function, self.fed)
        self.checks = hosting.check_inputs(self.host, function, self.fed)
        context.input_sizes = {
            each: hosting.once_checked(self.host, ref, 0, self.checks)
            for each, ref in sizes.items()
        }
        graph.sizes.update(ref.node for ref in context.input_sizes.values())
        for value, blocks in handles.items():
            context.blocks[plan.partitioned.held[value]] = blocks
            context.annotate(plan.partitioned.held[value], blocks)
        for held, ref in zip(program.args, self.fed.values(), strict=True):
            context.blocks[held] = hosting.cut(self.host, held, ref, self.checks)
            context.annotate(held, context.blocks[held])
        self.sections: dict[frozenset[str], Context] = {}  # by the outputs for which each runs
        self.ends: dict[frozenset[str], list[DeviceNode]] = {}
        sections = sections_of(function, program)
        for section in sections:
            self._lower(section, mutex, is_alone=len(sections) == 1)

    def _lower(self, section: Section, mutex: DeviceNode, is_alone: bool) -> None:
        """A section starts on the state once all that run whenever it does have ended."""
        context = self.sections[section.outputs] = (
            self.context if is_alone else self.context.for_section()
        )
        context.after = [
            end for outputs, ends in self.ends.items() if outputs > section.outputs for end in ends
        ]
        if self.plan.locked:
            guarded = {self.plan.partitioned.held[each] for each in self.plan.locked}
            lock = Lock(
                self.host,
                mutex,
                guarded,
                [*self.checks, *context.after],
                covers_failures=not is_alone,
            )
            context.lock = lock if any(map(lock.guards, section.program.steps)) else None
        devices = range(context.mesh.real.devices)
        ends = lower_program(
            context, section.program, context.graph.top, Node("done", "NoOp", []), devices
        )
        self.ends[section.outputs] = [
            *ends.values(),
            *([context.lock.released] if context.lock else []),
        ]

    def signatures(self) -> tuple[EntryPoint, EntryPoint]:
        """The signature as the model had it, and the one that returns each device's blocks."""
        function, host = self.plan.function, self.host
        inputs = {key: (self.fed[value], value.declared) for key, value in function.inputs.items()}
        inputs |= {alias: inputs[key] for alias, key in function.aliases.items()}
        whole = EntryPoint(function.definition, inputs)
        shards = EntryPoint(function.definition, inputs, returns_blocks=True)

        @functools.cache
        def done(sections: tuple[frozenset[str], ...]) -> DeviceNode:
            node = host.typed("NoOp")
            node.controls += [
                *(end for outputs in sections for end in self.ends[outputs]),
                *self.checks,
            ]
            return node

        def endpoint(key: str, name: str, ref: Ref) -> Ref:
            node = host.node(
                "Identity",
                [ref],
                {"T": ref.dtype},
                [ref.dtype],
                node_name(f"{host.name}/outputs/{name}"),
            )
            node.controls.append(done(tuple(outputs for outputs in self.ends if key in outputs)))
            node.controls += self.roll_call.replies[key]
            return Ref(node)

        results = zip(
            function.output_keys,
            self.plan.partitioned.program.results,
            function.output_shapes,
            strict=True,
        )
        for key, value, declared in results:
            blocks = self.context.blocks[value]
            whole.outputs[key] = (endpoint(key, key, hosting.join(host, value, blocks)), declared)
            for device in self.context.real_members(value.at):
                shape = (
                    None
                    if value.shape is None
                    else tuple(dims.static(value.local_shape(host.mesh, device)))
                )
                shards.outputs[f"{key}_{device}"] = (
                    endpoint(key, f"{key}_{device}", blocks[device]),
                    shape,
                )
        return whole, shards
