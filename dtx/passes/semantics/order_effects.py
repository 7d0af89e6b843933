"""Replace the export's control edges by edges between just the ops that have side effects.

An export may route an ordering through pure ops, which folding and partitioning remove or move.
After this pass, ops on one resource wait directly for one another, unless both only read, and pure
ops wait for nothing. The order is that of the graph's nodes, which respects the export's edges.

    r = ReadVariableOp(w)                         r = ReadVariableOp(w)
    n = NoOp() after r                      ->    n = NoOp()
    AssignVariableOp(w, x) after n                AssignVariableOp(w, x) after r
"""

from collections import defaultdict

from dtx.analysis.effects import Accesses, merged_accesses, own_accesses
from dtx.ir import Effect, Function, Graph, Node, Value
from dtx.passes.context import PassContext


def order_effects(function: Function, context: PassContext) -> None:
    _order(function.graph)


def _order(graph: Graph) -> Accesses:
    """Set the control edges of a graph's nodes, and return what those nodes access."""
    last_write: dict[Value | None, Node] = {}
    reads_since_write: dict[Value | None, list[Node]] = defaultdict(list)
    all_accesses: list[Accesses] = []
    for node in graph.nodes:
        if node.regions:
            accesses = merged_accesses([_order(region) for region in node.regions])
            inner_effects = (inner.effect for region in node.regions for inner in region.nodes)
            node.effect = max(inner_effects, default=node.effect)
        else:
            accesses = own_accesses(node)
        all_accesses.append(accesses)

        controls = [last_write[handle] for handle in accesses if handle in last_write]
        for handle, access in accesses.items():
            if access == Effect.WRITES:
                controls += reads_since_write.pop(handle, [])
                last_write[handle] = node
            else:
                reads_since_write[handle].append(node)
        node.controls = list(dict.fromkeys(controls))
    return merged_accesses(all_accesses)
