"""The order among the ops that read or change state."""

from dtx.ir import DType, Effect, Node, Value
from dtx.rules import Trait, has

Accesses = dict[
    Value | None, Effect
]  # by resource. Files, the log and the like count as one, None.


def accesses_of(node: Node) -> Accesses:
    """With those of its regions."""
    return merged_accesses(
        [own_accesses(each) for region in node.regions for each in region.walk()]
        or [own_accesses(node)]
    )


def own_accesses(node: Node) -> Accesses:
    handles: list[Value | None] = [value for value in node.inputs if value.dtype == DType.resource]
    if node.effect == Effect.WRITES and not has(node, Trait.CHECKS) and not handles:
        handles = [None]
    return dict.fromkeys(handles, max(node.effect, Effect.READS))


def merged_accesses(parts: list[Accesses]) -> Accesses:
    joined: Accesses = {}
    for handle, access in (item for part in parts for item in part.items()):
        joined[handle] = max(joined.get(handle, access), access)
    return joined
