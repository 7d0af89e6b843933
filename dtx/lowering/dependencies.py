"""Queries on the edges between device nodes, for the steps that reorder, group or place them."""

from collections import defaultdict
from collections.abc import Container, Iterable

from dtx.emit import DeviceNode
from dtx.ir import DType
from dtx.ir.traversal import reachable


def predecessors(node: DeviceNode) -> list[DeviceNode]:
    """The nodes that a node waits for within one iteration of any loop. These form no cycle."""
    sources = [node.inputs[0].node] if node.is_loop_merge else node.sources
    if node.is_control_primitive:
        return [*sources, *node.follows]
    pivots = [pivot for pivot in implied_pivots(node, sources) if pivot is not node]
    return [*sources, *node.follows, *pivots]


def implied_pivots(node: DeviceNode, sources: Iterable[DeviceNode]) -> list[DeviceNode]:
    """The pivots that a node may come to wait for, although it has no edge from them yet.

    A call that replaces the node waits for the pivot of the node's scope. In a device's own file,
    the Recv for a source on another device waits for the pivot of that source's scope.
    """
    remote_scopes = (source.scope for source in sources if source.device != node.device)
    scopes = dict.fromkeys([node.scope, *remote_scopes])
    return [scope.pivots[node.device] for scope in scopes if node.device in scope.pivots]


def connected_through(
    dtypes: Container[DType], nodes: Iterable[DeviceNode], starts: Iterable[DeviceNode]
) -> set[DeviceNode]:
    """`starts`, and all nodes that edges of these types connect to them, in either direction.

    For handle types, those are the nodes that work on the same variable, table or list.
    """
    neighbours = defaultdict(list)
    for node in nodes:
        for ref in node.inputs:
            if ref.dtype in dtypes:
                neighbours[node].append(ref.node)
                neighbours[ref.node].append(node)
    return reachable(starts, lambda node: neighbours[node])
