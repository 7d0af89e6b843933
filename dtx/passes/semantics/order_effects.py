"""TODO"""

from dtx.analysis.effects import Accesses, merged_accesses, own_accesses
from dtx.ir import Effect, Function, Graph, Node, Value
from dtx.passes.context import PassContext


def order_effects(function: Function, context: PassContext) -> None:
    """Restate the control edges as edges among the ops with effects, so that pure ops may be folded or moved.

    The nodes' order respects the export's control edges. Ops on one resource keep that order unless
    both only read.
    """
    graph = function.graph
    _order(graph)


def _order(graph: Graph) -> Accesses:
    """Returns what the graph's nodes access."""
    last_write: dict[Value | None, Node] = {}
    reads: dict[Value | None, list[Node]] = {}
    accessed: list[Accesses] = []
    for node in graph.nodes:
        accessed.append(
            accesses := merged_accesses(
                [_order(region) for region in node.regions] or [own_accesses(node)]
            )
        )
        node.effect = max(
            (inner.effect for region in node.regions for inner in region.nodes), default=node.effect
        )
        controls = [last_write[handle] for handle in accesses if handle in last_write]
        for handle, access in accesses.items():
            if access == Effect.WRITES:
                controls += reads.pop(handle, [])
                last_write[handle] = node
            else:
                reads.setdefault(handle, []).append(node)
        node.controls = list(dict.fromkeys(controls))
    return merged_accesses(accessed)
