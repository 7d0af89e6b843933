"""Places the items of a dataflow graph by minimum cuts, which SciPy's maximum flow finds.

The graph is a hypergraph: a tensor crosses a boundary once, however many users it has beyond.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item", bound=Hashable)

_INFINITE_CAPACITY = 2**30  # SciPy counts in 32 bits.
# The vertices for all items that are fixed on one side of the cut, or on the other.
_SOURCE = 0
_SINK = 1


@dataclass(frozen=True, eq=False)
class Hyperedge(Generic[Item]):
    """A tensor that connects its producer to its users."""

    producer: Item
    users: frozenset[Item]
    cost: float  # of crossing one boundary

    @property
    def members(self) -> list[Item]:
        return [self.producer, *self.users]


def assign_positions(
    hyperedges: Iterable[Hyperedge[Item]],
    items: Iterable[Item],
    fixed: Mapping[Item, int],
    count: int,
) -> dict[Item, int]:
    """Gives each item a position below `count`, so that each boundary is a minimum cut.

    The `fixed` items keep their positions. Such cuts never cross, so the middle one is found first,
    and then those of each half. In a tie, an item takes the earlier position.
    """
    hyperedges_of = defaultdict(list)
    for hyperedge in hyperedges:
        for item in hyperedge.members:
            hyperedges_of[item].append(hyperedge)
    positions = dict.fromkeys(items, 0) | dict(fixed)

    def bisect(start: int, stop: int, undecided: list[Item]) -> None:
        """Distributes items that are all at `start` over the positions from there to `stop`."""
        middle = (start + stop) // 2
        if not undecided or middle == start:
            return
        touched = dict.fromkeys(edge for item in undecided for edge in hyperedges_of[item])
        # The later half is the source side, so it gets only the items that lower the cost.
        later = _smallest_source_side(
            touched, undecided, lambda item: positions[item] >= middle, is_directed=False
        )
        positions.update(dict.fromkeys(later, middle))
        bisect(start, middle, [item for item in undecided if item not in later])
        bisect(middle, stop, [item for item in undecided if item in later])

    bisect(0, count, [item for item in positions if item not in fixed])
    return positions


def items_to_join(
    hyperedges: Collection[Hyperedge[Item]], undecided: Sequence[Item], core: Collection[Item]
) -> set[Item]:
    """The fewest undecided items that should join `core`, so that it sends out the least."""
    return _smallest_source_side(hyperedges, undecided, lambda item: item in core, is_directed=True)


class _Connection(NamedTuple):
    """A hyperedge between vertices. It is cut if a tail is on the source side and a head is not."""

    tails: set[int]
    heads: set[int]
    cost: float


def _smallest_source_side(
    hyperedges: Collection[Hyperedge[Item]],
    undecided: Sequence[Item],
    is_source: Callable[[Item], bool],
    is_directed: bool,
) -> set[Item]:
    """The undecided items on the source side of the minimum cut that has the fewest there.

    `is_source` gives the side of all other items. If `is_directed`, a tensor that is sent to the
    source side is free.
    """
    vertices = {item: vertex for vertex, item in enumerate(undecided, start=_SINK + 1)}

    def vertex_of(item: Item) -> int:
        if item in vertices:
            return vertices[item]
        return _SOURCE if is_source(item) else _SINK

    connections = []
    for hyperedge in hyperedges:
        heads = {vertex_of(item) for item in hyperedge.members}
        tails = {vertex_of(hyperedge.producer)} if is_directed else heads
        is_always_cut = _SOURCE in tails and _SINK in heads
        if not is_always_cut:
            connections.append(_Connection(tails, heads, hyperedge.cost))
    if not connections:
        return set()
    reached = _reachable_after_maximum_flow(connections, vertex_count=len(vertices) + 2)
    return {item for item, vertex in vertices.items() if vertex in reached}


def _reachable_after_maximum_flow(
    connections: Sequence[_Connection], vertex_count: int
) -> set[int]:
    """The vertices that the source reaches in the residual graph of a maximum flow."""
    # SciPy is slow to import, and most plans place nothing.
    from scipy.sparse import csgraph, csr_array

    # Costs become integers whose sum stays well below the infinite capacity.
    total_cost = sum(connection.cost for connection in connections)
    scale = _INFINITE_CAPACITY / 2 / max(total_cost, 1)
    edges = []
    for tails, heads, cost in connections:
        # A hyperedge becomes one edge between two new vertices, so that it is paid for only once.
        inlet = vertex_count
        outlet = vertex_count + 1
        vertex_count += 2
        edges += [(tail, inlet, _INFINITE_CAPACITY) for tail in tails - {_SINK}]
        edges.append((inlet, outlet, max(round(cost * scale), 1)))
        edges += [(outlet, head, _INFINITE_CAPACITY) for head in heads - {_SOURCE}]
    rows, columns, capacities = zip(*edges, strict=True)
    graph = csr_array((capacities, (rows, columns)), (vertex_count, vertex_count), "int32")
    residual = graph - csgraph.maximum_flow(graph, _SOURCE, _SINK).flow
    reached = csgraph.breadth_first_order(residual > 0, _SOURCE, return_predecessors=False)
    return set(reached.tolist())
