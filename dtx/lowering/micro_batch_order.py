"""Adds control edges that make a device finish one micro-batch before it starts the next.

Without them, TensorFlow would advance all micro-batches layer by layer. The next pipeline stage
would then receive them all at once, and stages would not overlap.

A segment is the work that one device can do for one micro-batch without waiting for any other.
Each node has a level, which rises along every path that leaves a segment. So segments of the same
level do not depend on one another, and can be chained in any order without a deadlock.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dtx.emit import DeviceGraph, DeviceNode, Emitter, Scope
from dtx.ir.traversal import in_order
from dtx.lowering.dependencies import predecessors
from dtx.lowering.device_graphs.context import Context
from dtx.planning.plan import Plan
from dtx.spmd import Collective

_Segment = list[DeviceNode]


class _Lane(NamedTuple):
    """One device's nodes for one micro-batch, in one scope of one signature."""

    context: Context
    device: int
    scope: Scope
    micro_batch: int


def needs_micro_batch_order(plan: Plan) -> bool:
    """Whether the plan has micro-batches that gain from running one at a time.

    CPU devices in one process share its threads. If the stages are on such devices, making one of
    them wait would only leave cores idle.
    """
    stages = plan.spec.stages
    if stages is None or stages.micro_batches == 1:
        return False
    has_one_stage = plan.mesh[stages.axis] == 1
    return has_one_stage or not plan.topology.shares_memory(plan.mesh, (stages.axis,))


def order_micro_batches(
    graph: DeviceGraph, nodes: Sequence[DeviceNode], contexts: Sequence[Context]
) -> list[DeviceNode]:
    """Chains the segments that do heavy arithmetic. Returns the NoOps that it adds between them."""
    lanes = _lanes(nodes, contexts)

    def is_heavy(segment: _Segment) -> bool:
        return any(lanes[node].context.step_of[node].has_flops for node in segment)

    barriers = []
    for segments in _parallel_segments(nodes, lanes):
        for earlier, later in itertools.pairwise(filter(is_heavy, segments)):
            lane = lanes[later[0]]
            emitter = Emitter(graph, lane.device, lane.scope, lane.context.prefix)
            barriers.append(_add_barrier(emitter, earlier, later))
    return barriers


def _lanes(nodes: Sequence[DeviceNode], contexts: Sequence[Context]) -> dict[DeviceNode, _Lane]:
    """The lane of each node that belongs to a single micro-batch."""
    context_of = {node: context for context in contexts for node in context.step_of}
    lanes = {}
    for node in nodes:
        context = context_of.get(node)
        if context is None or node.scope.is_function:
            continue
        if node.is_control_primitive or node.is_constant:
            continue
        # The first micro-batch slices a tensor for all the others, and must not get ahead by that.
        if isinstance(context.step_of[node], Collective):
            continue
        micro_batch = context.micro_batch_of(node)
        if micro_batch is not None:
            lanes[node] = _Lane(context, node.device, node.scope, micro_batch)
    return lanes


def _parallel_segments(
    nodes: Sequence[DeviceNode], lanes: Mapping[DeviceNode, _Lane]
) -> list[list[_Segment]]:
    """Groups the segments that differ only in their micro-batch, in the order of micro-batches."""
    levels: dict[DeviceNode, int] = {}
    groups: dict[tuple[Context, int, Scope, int], dict[int, _Segment]] = defaultdict(dict)
    for node in in_order(nodes, predecessors):
        lane = lanes.get(node)
        level = 0
        for source in predecessors(node):
            # This also puts what all micro-batches share, such as the read of a weight, above the
            # segments that it follows.
            leaves_segment = source in lanes and lanes[source] != lane
            level = max(level, levels[source] + 1 if leaves_segment else levels[source])
        levels[node] = level
        if lane is not None:
            group = groups[lane.context, lane.device, lane.scope, level]
            group.setdefault(lane.micro_batch, []).append(node)
    return [[group[micro_batch] for micro_batch in sorted(group)] for group in groups.values()]


def _add_barrier(emitter: Emitter, earlier: _Segment, later: _Segment) -> DeviceNode:
    """Adds a NoOp that follows the last nodes of `earlier`, and precedes the first of `later`."""
    barrier = emitter.typed_node("NoOp")
    used = {source for node in earlier for source in node.sources}
    barrier.controls += [node for node in earlier if node not in used]
    later_nodes = set(later)
    for node in later:
        if later_nodes.isdisjoint(node.sources):
            node.controls.append(barrier)
    return barrier
