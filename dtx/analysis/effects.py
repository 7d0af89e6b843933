"""The order among the ops that read or change state."""

from dtx.ir import DType, Effect, Graph, Node, Value
from dtx.ir.verifier import a_pass
from dtx.rules import Trait, has

Accesses = dict[Value | None, Effect]  # by resource. Files, the log and the like count as one, None.


@a_pass
def order_effects(graph: Graph) -> None:
    """Restate the control edges as edges among the ops with effects, so that pure ops may be folded or moved.

    The nodes' order respects the export's control edges. Ops on one resource keep that order unless
    both only read, and no write passes a check that comes before it.
    """
    _order(graph)


def _order(graph: Graph) -> tuple[Accesses, bool]:
    """Returns what the graph's nodes access, and whether one of them is a check."""
    last_write: dict[Value | None, Node] = {}
    reads: dict[Value | None, list[Node]] = {}
    checks: list[Node] = []
    accessed: list[Accesses] = []
    for node in graph.nodes:
        parts = [_order(region) for region in node.regions] or [_own(node)]
        node.effect = max((inner.effect for region in node.regions for inner in region.nodes), default=node.effect)
        accessed.append(accesses := _joined([each for each, _ in parts]))
        controls = [last_write[handle] for handle in accesses if handle in last_write]
        for handle, access in accesses.items():
            if access == Effect.WRITES:
                controls += [*reads.pop(handle, []), *checks]
                last_write[handle] = node
            else:
                reads.setdefault(handle, []).append(node)
        node.controls = list(dict.fromkeys(controls))
        if any(is_check for _, is_check in parts):
            checks.append(node)
    return _joined(accessed), bool(checks)


def _own(node: Node) -> tuple[Accesses, bool]:
    handles: list[Value | None] = [value for value in node.inputs if value.dtype == DType.resource]
    if node.effect == Effect.WRITES and not has(node, Trait.CHECKS) and not handles:
        handles = [None]
    return dict.fromkeys(handles, max(node.effect, Effect.READS)), has(node, Trait.CHECKS)


def _joined(parts: list[Accesses]) -> Accesses:
    joined: Accesses = {}
    for handle, access in (item for part in parts for item in part.items()):
        joined[handle] = max(joined.get(handle, access), access)
    return joined
