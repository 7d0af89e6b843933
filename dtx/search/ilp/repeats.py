"""Finding repeated layers by their structure, so that one decision serves all the copies."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from dtx.search.ilp.problem import Decision, Problem

RADIUS = 3  # decisions are copies if all within this many steps of them is alike


def representatives(problem: Problem, merge_layers: bool) -> dict[Decision, Decision]:
    """The decision that stands for each. Those of one name in several signatures always share one, as a pin does."""
    named = _firsts({decision: (decision.name, decision.kind) for decision in problem.decisions})
    if not merge_layers:
        return named
    neighbours = defaultdict(set)
    for term in problem.seconds:
        if len(term.decisions) == 2:
            first, second = (named[decision] for decision in term.decisions)
            edge = (term.table == 0).tobytes()
            neighbours[first].add((edge, True, second))
            neighbours[second].add((edge, False, first))
    colours = _firsts({decision: decision.kind for decision in named.values()})
    for _ in range(RADIUS):
        colours = _firsts(
            {
                decision: (
                    colour,
                    frozenset(
                        (edge, side, colours[other]) for edge, side, other in neighbours[decision]
                    ),
                )
                for decision, colour in colours.items()
            }
        )
    return {decision: colours[first] for decision, first in named.items()}


def _firsts(keys: Mapping[Decision, Hashable]) -> dict[Decision, Decision]:
    first: dict[Hashable, Decision] = {}
    return {decision: first.setdefault(key, decision) for decision, key in keys.items()}
