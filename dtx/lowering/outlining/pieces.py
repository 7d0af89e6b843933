"""Groups each device's nodes into a few large pieces, each of which could run as one call.

Every node gets a level, which rises wherever a path leaves a group of like nodes, or a result is
sent to another device. A piece is one level of one group. So no path leads out of a piece and back
into it, and no device waits for a tensor while its sender is busy with the work that follows it.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence

from dtx.emit import HOST, DeviceNode
from dtx.ir import DType
from dtx.ir.traversal import in_order
from dtx.lowering.dependencies import connected_through, predecessors

Piece = list[DeviceNode]


def find_pieces(
    nodes: Sequence[DeviceNode], kinds: Mapping[DeviceNode, Hashable], heavy: Container[DeviceNode]
) -> list[Piece]:
    """Groups the nodes that have a kind. Those of a piece have the same kind, device and scope.

    `nodes` is the entire graph, and `heavy` are the nodes that do much arithmetic.
    """
    groups = {node: (kind, node.device, node.scope) for node, kind in kinds.items()}
    order = in_order(nodes, predecessors)
    levels = _Levels(order, groups, _sent_to_other_devices(nodes))
    levels.delay_light_work(heavy)

    piece_keys: dict[DeviceNode, Hashable] = {}
    for node in order:
        if node not in groups:
            continue
        key = (groups[node], levels.of[node])
        # A copy of a tensor from outside stays outside. It costs nothing there, and it may be the
        # node that receives the tensor.
        if not node.is_copy or any(piece_keys.get(source) == key for source in node.sources):
            piece_keys[node] = key

    pieces = defaultdict(list)
    for node in nodes:
        if node in piece_keys:
            pieces[piece_keys[node]].append(node)
    return list(pieces.values())


def piece_numbers(pieces: Iterable[Piece]) -> dict[DeviceNode, int]:
    """Maps each node to the position of its piece."""
    return {node: number for number, piece in enumerate(pieces) for node in piece}


def nodes_of_escaping_lists(
    nodes: Sequence[DeviceNode], pieces: Iterable[Piece]
) -> set[DeviceNode]:
    """The nodes that work on any TensorList that would enter or leave a piece."""
    numbers = piece_numbers(pieces)

    def takes_list_across_boundary(node: DeviceNode) -> bool:
        producers = (ref.node for ref in node.inputs if ref.dtype == DType.variant)
        return any(numbers.get(producer) != numbers.get(node) for producer in producers)

    return connected_through({DType.variant}, nodes, filter(takes_list_across_boundary, nodes))


def _sent_to_other_devices(nodes: Iterable[DeviceNode]) -> set[DeviceNode]:
    """The nodes with a result that another device uses. The host's uses do not count."""
    sent: set[DeviceNode] = set()
    for user in nodes:
        if user.device != HOST:
            sent.update(ref.node for ref in user.inputs if ref.device != user.device)
    return sent


class _Levels:
    """The level of each node, which at first is the lowest that its predecessors allow."""

    def __init__(
        self,
        order: Sequence[DeviceNode],
        groups: Mapping[DeviceNode, Hashable],
        sent: Container[DeviceNode],
    ) -> None:
        self._order = order
        self._groups = groups
        self._sent = sent
        self.of: dict[DeviceNode, int] = {}
        self._successors: dict[DeviceNode, list[DeviceNode]] = defaultdict(list)
        for node in order:
            level = 0
            for source in predecessors(node):
                level = max(level, self.of[source] + self._rise(source, node))
                self._successors[source].append(node)
            self.of[node] = level

    def delay_light_work(self, heavy: Container[DeviceNode]) -> None:
        """Moves some nodes up into the piece that first needs their results.

        A node that could run at the very start, such as a weight's cast, would otherwise hold its
        result in memory until then. Heavy work stays early, since a device would else idle while
        it waits for the others. Nodes that read a shape or produce a list move up from any level.
        """
        lowest_levels: dict[Hashable, int] = {}
        for node, group in self._groups.items():
            lowest_levels[group] = min(self.of[node], lowest_levels.get(group, self.of[node]))

        for node in reversed(self._order):
            if node not in self._groups:
                continue
            is_early = self.of[node] == lowest_levels[self._groups[node]] and node not in heavy
            if is_early or node.reads_only_shape or DType.variant in node.dtypes:
                self._delay(node)

    def _delay(self, node: DeviceNode) -> None:
        """Gives a node the highest level that it can have, if it then shares a user's piece."""
        successors = self._successors[node]
        if not successors:
            return
        highest = min(self.of[user] - self._rise(node, user) for user in successors)
        group = self._groups[node]
        if any(self._groups.get(user) == group and self.of[user] == highest for user in successors):
            self.of[node] = highest

    def _rise(self, source: DeviceNode, user: DeviceNode) -> int:
        """By how much the level must rise along an edge."""
        if source not in self._groups:
            return 0
        ends_piece = source in self._sent or self._groups[source] != self._groups.get(user)
        return 1 if ends_piece else 0
