"""Finds the resources, such as variables and tables, that a node reads or writes."""

from dtx.ir import DType, Effect, Node, Value
from dtx.rules import Trait, has

# The strongest effect on each resource, by its handle. All state that has no handle, such as files
# and the log, counts as one resource with the key None.
Accesses = dict[Value | None, Effect]


def accesses_of(node: Node) -> Accesses:
    """The accesses of an op, or for a loop or a branch those of all the ops inside it."""
    inner = [own_accesses(inner) for region in node.regions for inner in region.walk()]
    if inner:
        return merged_accesses(inner)
    return own_accesses(node)


def own_accesses(node: Node) -> Accesses:
    """The accesses of a node, ignoring its regions. Taking a handle counts at least as a read."""
    handles: list[Value | None] = [value for value in node.inputs if value.dtype == DType.resource]
    if node.effect == Effect.WRITES and not has(node, Trait.CHECKS) and not handles:
        handles = [None]
    return dict.fromkeys(handles, max(node.effect, Effect.READS))


def merged_accesses(all_accesses: list[Accesses]) -> Accesses:
    """The union of several nodes' accesses, in which a write outranks a read."""
    merged: Accesses = {}
    for accesses in all_accesses:
        for handle, effect in accesses.items():
            merged[handle] = max(merged.get(handle, effect), effect)
    return merged
