"""Having a device finish one micro-batch before it starts the next.

Left alone, TensorFlow would advance them all layer by layer. The next stage would then get them all at once.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

from dtx.emit import DeviceGraph, DeviceNode, Emitter
from dtx.ir.traversal import in_order
from dtx.lowering.device_graphs.context import Context
from dtx.lowering.outlining.pieces import preceding
from dtx.planning.plan import Plan


def needs_micro_batch_order(plan: Plan) -> bool:
    """CPU devices of one process share its threads. A stage that waited for its turn would only leave cores idle."""
    stages = plan.spec.stages
    if stages is None or stages.micro_batches == 1:
        return False
    return plan.mesh[stages.axis] == 1 or not plan.topology.shares_memory(plan.mesh, (stages.axis,))


def order_micro_batches(
    graph: DeviceGraph, nodes: Sequence[DeviceNode], contexts: Sequence[Context]
) -> list[DeviceNode]:
    """Returns the nodes that it adds.

    A stretch is what a device can do for one micro-batch without waiting for anything else. Its level rises along every
    path that leaves it, so stretches of one level do not depend on each other, and may be put in any order.
    """
    steps = {node: (context, step) for context in contexts for node, step in context.served.items()}
    tracks = {}
    for node in (node for node in nodes if node in steps and not (node.steers or node.is_constant)):
        if (
            not node.scope.is_function
            and (batch := steps[node][0].micro_batch_of(node)) is not None
        ):
            tracks[node] = (steps[node][0], node.device, node.scope), batch
    levels: dict[DeviceNode, int] = {}
    stretches: dict[Hashable, dict[int, list[DeviceNode]]] = defaultdict(lambda: defaultdict(list))
    for node in in_order(nodes, preceding):
        own = tracks.get(node)
        # What all micro-batches share, such as a weight's read, comes after the stretches that it follows.
        levels[node] = max(
            (levels[s] + (s in tracks and tracks[s] != own) for s in preceding(node)), default=0
        )
        if own:
            stretches[own[0], levels[node]][own[1]].append(node)

    def is_heavy(node: DeviceNode) -> bool:
        return steps[node][1].has_flops

    added = []
    for alike in stretches.values():
        heavy = (alike[batch] for batch in sorted(alike) if any(map(is_heavy, alike[batch])))
        for earlier, later in itertools.pairwise(heavy):
            used, inside = {source for node in earlier for source in node.sources}, set(later)
            done = Emitter(graph, later[0].device, later[0].scope, steps[later[0]][0].prefix).typed(
                "NoOp"
            )
            done.controls += [node for node in earlier if node not in used]
            for node in (node for node in later if inside.isdisjoint(node.sources)):
                node.controls.append(done)
            added.append(done)
    return added
