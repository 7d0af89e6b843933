"""Finds repeated layers by their structure, so that one decision can serve all the copies."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from dtx.search.ilp.problem import Decision, Problem

RADIUS = 3  # Two decisions are copies if their neighbourhoods of this many steps look the same.


class _Edge(NamedTuple):
    """A cost that a decision shares with a neighbour."""

    free_cells: bytes  # Which pairs of options cost nothing.
    is_outgoing: bool
    neighbour: Decision


def representatives(problem: Problem, merge_layers: bool) -> dict[Decision, Decision]:
    """Maps each decision to the one that is solved in its place.

    Decisions of one name and kind in several signatures always share one, since a pin applies to
    all of them. With `merge_layers`, so do those that colour refinement (the Weisfeiler-Leman
    test) cannot tell apart.
    """
    by_name = _first_with_key(
        {decision: (decision.name, decision.kind) for decision in problem.decisions}
    )
    if not merge_layers:
        return by_name

    edges: dict[Decision, set[_Edge]] = defaultdict(set)
    for term in problem.seconds:
        if len(term.decisions) == 2:
            first, second = (by_name[decision] for decision in term.decisions)
            free_cells = (term.table == 0).tobytes()
            edges[first].add(_Edge(free_cells, is_outgoing=True, neighbour=second))
            edges[second].add(_Edge(free_cells, is_outgoing=False, neighbour=first))

    # A colour is represented by the first decision that has it.
    colours = _first_with_key({decision: decision.kind for decision in by_name.values()})
    for _ in range(RADIUS):
        refined: dict[Decision, Hashable] = {}
        for decision, colour in colours.items():
            neighbourhood = frozenset(
                (edge.free_cells, edge.is_outgoing, colours[edge.neighbour])
                for edge in edges[decision]
            )
            refined[decision] = (colour, neighbourhood)
        colours = _first_with_key(refined)
    return {decision: colours[first] for decision, first in by_name.items()}


def _first_with_key(keys: Mapping[Decision, Hashable]) -> dict[Decision, Decision]:
    """Maps each decision to the first one that has the same key."""
    firsts: dict[Hashable, Decision] = {}
    return {decision: firsts.setdefault(key, decision) for decision, key in keys.items()}
