"""The order among the ops that read or change state."""

from dtx.ir import DType, Effect, Graph, Node, Value
from dtx.ir.verifier import a_pass
from dtx.rules import Trait, has

Accesses = dict[Value | None, Effect]  # by resource. Files, the log and the like count as one, None.


@a_pass
def order_effects(graph: Graph) -> None:
    """Restate the control edges as edges among the ops with effects, so that pure ops may be folded or moved.

    The nodes' order respects the export's control edges. Ops on one resource keep that order unless
    both only read.
    """
    _order(graph)


def _order(graph: Graph) -> Accesses:
    """Returns what the graph's nodes access."""
    last_write: dict[Value | None, Node] = {}
    reads: dict[Value | None, list[Node]] = {}
    accessed: list[Accesses] = []
    for node in graph.nodes:
        accessed.append(accesses := _joined([_order(region) for region in node.regions] or [_own(node)]))
        node.effect = max((inner.effect for region in node.regions for inner in region.nodes), default=node.effect)
        controls = [last_write[handle] for handle in accesses if handle in last_write]
        for handle, access in accesses.items():
            if access == Effect.WRITES:
                controls += reads.pop(handle, [])
                last_write[handle] = node
            else:
                reads.setdefault(handle, []).append(node)
        node.controls = list(dict.fromkeys(controls))
    return _joined(accessed)


def accesses_of(node: Node) -> Accesses:
    """With those of its regions."""
    return _joined([_own(each) for region in node.regions for each in region.walk()] or [_own(node)])


def _own(node: Node) -> Accesses:
    handles: list[Value | None] = [value for value in node.inputs if value.dtype == DType.resource]
    if node.effect == Effect.WRITES and not has(node, Trait.CHECKS) and not handles:
        handles = [None]
    return dict.fromkeys(handles, max(node.effect, Effect.READS))


def _joined(parts: list[Accesses]) -> Accesses:
    joined: Accesses = {}
    for handle, access in (item for part in parts for item in part.items()):
        joined[handle] = max(joined.get(handle, access), access)
    return joined
