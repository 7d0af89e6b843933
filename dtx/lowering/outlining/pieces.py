"""Cutting each device's nodes into few, large pieces, each of which could run as one op."""

from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Mapping, Sequence

from dtx.emit import HOST, DeviceNode
from dtx.ir import DType
from dtx.ir.traversal import in_order, reachable

Piece = list[DeviceNode]


def preceding(node: DeviceNode) -> list[DeviceNode]:
    """What it waits for within one turn of any loop. In a device's own file, a Recv waits for its scope's pivot too."""
    sources = [node.inputs[0].node] if node.starts_micro_batch else node.sources
    scopes = (
        {}
        if node.steers
        else dict.fromkeys([node.scope, *(e.scope for e in sources if e.device != node.device)])
    )
    pivots = (scope.pivots.get(node.device) for scope in scopes)
    return [*sources, *node.follows, *(pivot for pivot in pivots if pivot and pivot is not node)]


def find_pieces(
    nodes: Sequence[DeviceNode], kinds: Mapping[DeviceNode, Hashable], heavy: Container[DeviceNode]
) -> list[Piece]:
    """A piece holds nodes of one kind, one device and one scope. Those without a kind stay outside.

    Every node gets a level, which rises wherever a path leaves a piece or a result is sent. So no path leads out of a
    piece and back into it, and no device waits for a tensor while its sender is busy with what follows from it.
    """
    groups = {node: (kind, node.device, node.scope) for node, kind in kinds.items()}
    sent = {
        ref.node
        for node in nodes
        if node.device != HOST
        for ref in node.inputs
        if ref.device != node.device
    }

    def rise(source: DeviceNode, user: DeviceNode) -> bool:
        return source in groups and (source in sent or groups[source] != groups.get(user))

    levels: dict[DeviceNode, int] = {}
    users = defaultdict(list)
    firsts: dict[Hashable, int] = {}
    for node in (order := in_order(nodes, preceding)):
        sources = preceding(node)
        levels[node] = max((levels[source] + rise(source, node) for source in sources), default=0)
        for source in sources:
            users[source].append(node)
        if node in groups:
            firsts[groups[node]] = min(firsts.get(groups[node], levels[node]), levels[node])

    # What could run at the very start, such as a weight's cast, would be held until it is needed. It runs then instead.
    # Heavy work does not, since a device would then idle while it waits for the others.
    for node in filter(groups.__contains__, reversed(order)):
        is_early = levels[node] == firsts[groups[node]] and node not in heavy
        if is_early or node.measures or DType.variant in node.dtypes:
            latest = min(
                (levels[user] - rise(node, user) for user in users[node]), default=levels[node]
            )
            if any(
                groups.get(user) == groups[node] and levels[user] == latest for user in users[node]
            ):
                levels[node] = latest

    places: dict[DeviceNode, Hashable] = {}
    for node in (node for node in order if node in groups):
        place = (groups[node], levels[node])
        if not node.is_copy or any(places.get(source) == place for source in node.sources):
            places[node] = (
                place  # A copy of what comes from outside is free there, and is how a tensor is received.
            )
    pieces = defaultdict(list)
    for node in filter(places.__contains__, nodes):
        pieces[places[node]].append(node)
    return list(pieces.values())


def divided_lists(nodes: Sequence[DeviceNode], pieces: Collection[Piece]) -> set[DeviceNode]:
    """The nodes that work on a list which would enter or leave a piece."""
    places = {node: at for at, piece in enumerate(pieces) for node in piece}
    partners, crossing = defaultdict(list), []
    for node in nodes:
        for maker in (ref.node for ref in node.inputs if ref.dtype == DType.variant):
            partners[node].append(maker)
            partners[maker].append(node)
            crossing += [node] if places.get(node) != places.get(maker) else []
    return reachable(crossing, partners.__getitem__)
