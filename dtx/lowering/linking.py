"""Lowers all signatures of a plan, for all devices, and links them into one graph."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from dtx.emit import HOST, DeviceGraph, DeviceNode, Emitter, Ref
from dtx.ir import DType, Names, Node
from dtx.ir.traversal import reachable
from dtx.lowering.compilable import Compilation, CompilePolicy
from dtx.lowering.dependencies import implied_pivots
from dtx.lowering.device_graphs.context import Context, NodeInRegion, node_name
from dtx.lowering.device_graphs.host import asset_path
from dtx.lowering.device_graphs.saver import SAVER, Saver, add_saver
from dtx.lowering.device_graphs.signatures import EntryPoint, ModelState, SignatureWriter
from dtx.lowering.device_graphs.variables import declare_mutex, declare_resources
from dtx.lowering.effects.interruptions import WriteMarkers
from dtx.lowering.loop_invariants import with_relayed_invariants
from dtx.lowering.micro_batch_order import needs_micro_batch_order, order_micro_batches
from dtx.lowering.outlining.calls import OutliningRounds
from dtx.lowering.outlining.outliner import CALLS
from dtx.lowering.tf_devices import DeviceAssigner
from dtx.planning.plan import Plan
from dtx.tf.conventions import NO_RESAVING, SHARDS_SUFFIX

_INIT = "init"


@dataclass
class Linked:
    """The finished nodes of all devices and of the host, with the ways into that graph."""

    nodes: list[DeviceNode]
    # Each of the model's signatures, and a twin named `<name>_shards` that returns the blocks.
    signatures: dict[str, EntryPoint]
    saver: Saver
    # The op that a loader runs after restoring, if the model has one.
    initializer: DeviceNode | None
    # The name of each asset file, and the tensor into which a loader feeds its path.
    assets: list[tuple[str, Ref]]
    assigner: DeviceAssigner
    # What XLA compiles, by signature.
    compilations: dict[str, Compilation]


def signature_prefixes(plan: Plan) -> dict[str, str]:
    """Maps each signature's name to the name scope of its nodes."""
    names = Names(taken=("weights", "resources", SAVER, _INIT, "send", "receive", CALLS))
    return {
        signature.function.name: names.unique(node_name(signature.function.name))
        for signature in plan.signatures
    }


def link(plan: Plan, token: str) -> Linked:
    """Lowers a plan. `token` goes into the shared names of the model's variables and tables.

    Some ops are written differently for XLA, and only their nodes show whether XLA can take them.
    If it cannot, the plan is lowered again with those ops in their ordinary form. A loop that does
    not compile as one op thus still has pieces of its body compiled.
    """
    refused: dict[Node, str] = {}
    while True:
        linked = _link_once(plan, token, CompilePolicy(plan.topology, plan.micro_mesh, refused))
        newly_refused: dict[Node, str] = {}
        for compilation in linked.compilations.values():
            newly_refused |= compilation.refused
        if not newly_refused:
            return linked
        refused |= newly_refused


def _link_once(plan: Plan, token: str, policy: CompilePolicy) -> Linked:
    graph = DeviceGraph(
        plan.micro_mesh,
        has_writes=bool(plan.model.changed_by_calls),
        on_gpus=plan.topology.device_type == "gpu",
    )
    handles = declare_resources(graph, plan, token)
    mutex = declare_mutex(graph, token)
    saver = add_saver(graph, plan, handles, mutex)
    state = ModelState(handles, mutex, WriteMarkers(graph, token), token)

    writers: dict[str, SignatureWriter] = {}
    signatures: dict[str, EntryPoint] = {}
    for signature, (name, prefix) in zip(
        plan.signatures, signature_prefixes(plan).items(), strict=True
    ):
        writers[name] = SignatureWriter(graph, signature, prefix, state, policy)
        signatures[name], signatures[name + SHARDS_SUFFIX] = writers[name].add_outputs()
    contexts = [context for writer in writers.values() for context in writer.section_contexts]
    arrivals = [item for writer in writers.values() for item in writer.context.arrivals]
    fallible = [item for writer in writers.values() for item in writer.context.fallible]
    _add_marker_checks(graph, state.markers, saver, contexts)

    initializer = None
    assets = []
    if plan.initializer:
        # The initializer runs once, so compiling it would not pay.
        uncompiled = replace(policy, topology=replace(plan.topology, compile="off"))
        writer = SignatureWriter(graph, plan.initializer, _INIT, state, uncompiled)
        initializer = writer.add_completion()
        fallible += writer.context.fallible
        assets = list(zip(plan.initializer.function.input_keys, writer.fed.values(), strict=True))
    if saver.restored or plan.model.changed_by_calls:
        host = Emitter(graph, HOST, graph.top, SAVER)
        assets.append((NO_RESAVING, asset_path(host, NO_RESAVING)))

    roots = _roots(signatures.values(), saver, initializer, assets)
    _keep_failures(graph, fallible, roots)
    live, for_validation = _needed_nodes(graph, roots, arrivals)
    nodes = [node for node in graph.nodes if node in live or node in for_validation]
    if needs_micro_batch_order(plan):
        nodes += order_micro_batches(graph, [node for node in nodes if node in live], contexts)

    rounds = OutliningRounds(nodes, contexts, for_validation)
    rounds.compile(policy)
    assigner = DeviceAssigner(plan.topology.device_type, rounds.nodes, graph.size_nodes)
    weight_handles = {ref.node for weight in plan.model.weights for ref in handles[weight.handle]}
    rounds.bundle_handles(
        {node for node in weight_handles if not assigner.is_kept_on_cpu(node)}, saver.assignments
    )
    rounds.share(assigner)
    return Linked(
        nodes=with_relayed_invariants(rounds.nodes, assigner, graph.names),
        signatures=signatures,
        saver=saver,
        initializer=initializer,
        assets=assets,
        assigner=assigner,
        compilations={name: writer.context.compilation for name, writer in writers.items()},
    )


def _add_marker_checks(
    graph: DeviceGraph, markers: WriteMarkers, saver: Saver, contexts: Sequence[Context]
) -> None:
    """Makes whatever takes the lock fail after an interrupted call, until the model is restored."""
    locks = [(SAVER, saver.lock), *((context.prefix, context.lock) for context in contexts)]
    for prefix, lock in locks:
        if lock:
            # The checks share no cached nodes with those of another signature or section.
            graph.top.cache.clear()
            lock.ready.controls += markers.assert_none_set(prefix, after=lock.acquired)
    saver.restore.controls += markers.clear_all(SAVER, after=list(saver.restore.controls))


def _roots(
    signatures: Iterable[EntryPoint],
    saver: Saver,
    initializer: DeviceNode | None,
    assets: Iterable[tuple[str, Ref]],
) -> list[DeviceNode]:
    """The nodes that a caller or a loader may feed, fetch or run."""
    roots = [saver.restore, saver.save.node]
    for signature in signatures:
        endpoints = (*signature.inputs.values(), *signature.outputs.values())
        roots += [endpoint.ref.node for endpoint in endpoints]
    if initializer:
        roots.append(initializer)
    roots += [ref.node for _, ref in assets]
    return roots


def _keep_failures(
    graph: DeviceGraph, fallible: Iterable[NodeInRegion], roots: Sequence[DeviceNode]
) -> None:
    """Makes sure that each op that may fail runs, even if its results are not used.

    Grappler drops an op whose results nothing reads, and its failure with it. So such a result is
    passed to an assertion that always holds.
    """
    sinks = [*roots, *(node for node in graph.nodes if not node.dtypes)]
    read = reachable(sinks, lambda node: (ref.node for ref in node.inputs))
    for node, region_end in fallible:
        if node not in read:
            _, _, name_on_device = node.name.partition("/")
            emitter = Emitter(graph, node.device, region_end.scope, name_on_device)
            always = emitter.constant(True, DType.bool)
            region_end.controls.append(emitter.assertion(always, "", shown=[Ref(node)]))


def _needed_nodes(
    graph: DeviceGraph, roots: Sequence[DeviceNode], arrivals: Iterable[NodeInRegion]
) -> tuple[set[DeviceNode], set[DeviceNode]]:
    """Returns the nodes that can run in a call, and the others that validation needs.

    A device may not use all that a collective brings it. A control edge is added so that it still
    receives the tensor, and a run moves exactly the bytes that the plan counts.
    """
    live = reachable(roots, _dependencies)

    def dead_dependencies(node: DeviceNode) -> list[DeviceNode]:
        return [] if node in live else _dependencies(node)

    # These never run in a call, so a tensor that only they use still counts as unused.
    for_validation = reachable(graph.kept_for_validation, dead_dependencies)

    unused = [item for item in arrivals if item.node not in live and item.region_end in live]
    for node, region_end in unused:
        region_end.controls.append(node)
    live |= reachable((item.node for item in unused), dead_dependencies)
    return live, for_validation - live


def _dependencies(node: DeviceNode) -> list[DeviceNode]:
    """The nodes that must be kept if this one is."""
    sources = node.sources
    return [*sources, *implied_pivots(node, sources)]
