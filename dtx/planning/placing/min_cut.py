"""Minimum cuts of a graph whose edges are tensors, each of which crosses once however many use it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)

_UNCUT = 2**30  # SciPy counts in 32 bits
_SOURCE, _SINK = 0, 1


@dataclass(frozen=True, eq=False)
class Net(Generic[Item]):
    maker: Item
    users: frozenset[Item]
    cost: float

    @property
    def members(self) -> list[Item]:
        return [self.maker, *self.users]


def line_up(
    nets: Iterable[Net[Item]], items: Iterable[Item], fixed: Mapping[Item, int], count: int
) -> dict[Item, int]:
    """A position below `count` for each item, such that every boundary between two positions is a minimum cut.

    Such cuts never cross, so the middle one is found first, and then those of each half. Ties go to the front.
    """
    touching = defaultdict(list)
    for net in nets:
        for item in net.members:
            touching[item].append(net)
    positions = dict.fromkeys(items, 0) | dict(fixed)

    def divide(first: int, stop: int, undecided: list[Item]) -> None:
        if undecided and (middle := (first + stop) // 2) > first:
            own = dict.fromkeys(net for item in undecided for net in touching[item])
            # What can reach the later ones at no cost lies behind, and nothing else.
            behind = _near_side(
                own, undecided, lambda item: positions[item] >= middle, both_ways=True
            )
            positions.update(dict.fromkeys(behind, middle))
            divide(first, middle, [item for item in undecided if item not in behind])
            divide(middle, stop, [item for item in undecided if item in behind])

    divide(0, count, [item for item in positions if item not in fixed])
    return positions


def followers(
    nets: Collection[Net[Item]], undecided: Sequence[Item], leading: Collection[Item]
) -> set[Item]:
    """The fewest items that should join the `leading` ones, so that least is sent to all the others."""
    return _near_side(nets, undecided, leading.__contains__, both_ways=False)


def _near_side(
    nets: Collection[Net[Item]],
    undecided: Sequence[Item],
    is_near: Callable[[Item], bool],
    both_ways: bool,
) -> set[Item]:
    """The smallest near side of any minimum cut. Unless `both_ways`, what is sent to the near side is free."""
    from scipy.sparse import (  # It is slow to import, and most plans place nothing.
        csgraph,
        csr_array,
    )

    numbers = {item: at for at, item in enumerate(undecided, 2)}

    def vertices(items: Iterable[Item]) -> set[int]:
        return {numbers.get(item) or (_SOURCE if is_near(item) else _SINK) for item in items}

    ends = [
        (vertices(n.members if both_ways else [n.maker]), vertices(n.members), n.cost) for n in nets
    ]
    ends = [
        (tails, heads, cost)
        for tails, heads, cost in ends
        if _SOURCE not in tails or _SINK not in heads
    ]
    scale = _UNCUT / 2 / max(sum(cost for *_, cost in ends), 1)
    edges, count = [], len(numbers) + 2
    for tails, heads, cost in ends:
        edges += [(tail, count, _UNCUT) for tail in tails - {_SINK}]
        edges += [(count, count + 1, max(round(cost * scale), 1))]
        edges += [(count + 1, head, _UNCUT) for head in heads - {_SOURCE}]
        count += 2
    if not edges:
        return set()
    rows, columns, capacities = zip(*edges, strict=True)
    graph = csr_array((capacities, (rows, columns)), (count, count), "int32")
    spare = graph - csgraph.maximum_flow(graph, _SOURCE, _SINK).flow
    reached = set(
        csgraph.breadth_first_order(spare > 0, _SOURCE, return_predecessors=False).tolist()
    )
    return {item for item, at in numbers.items() if at in reached}
