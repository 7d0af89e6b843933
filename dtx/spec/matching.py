"""Match a spec's keys, exact or glob, against the names in a model."""

import bisect
import fnmatch
import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from dtx.errors import nearest
from dtx.spec.model import Assumption, Pin, PlaceEntry, Sizes, Spec

K = TypeVar("K")
E = TypeVar("E", bound=Pin | Sizes | Assumption | PlaceEntry)

_MAX_SUGGESTIONS = 20  # each one reads every name
_SHORTLIST = 40


def match(
    entries: Sequence[E], names: Mapping[K, Sequence[str]], kind: str, spec: Spec, faults: list[str]
) -> dict[K, E]:
    """The entry that applies to each thing, given all the names that it answers to.

    A flag beats the spec, and an exact name beats a glob. A key that matches nothing, and two keys of equal
    standing that disagree, are added to `faults`. `kind` is what a thing is called there, such as "variable".
    """
    if not entries:
        return {}
    things: dict[str, list[K]] = defaultdict(list)
    for thing, aliases in names.items():
        for alias in aliases:
            things[alias.removesuffix(":0")].append(thing)
    index = _NameIndex(things)
    claims: dict[K, list[tuple[int, E]]] = defaultdict(list)
    misses = 0
    for entry in entries:
        key = entry.key.removesuffix(":0")
        matched = [key] if key in things else index.glob(key)
        standing = 2 * (entry.line is None) + (key in things)
        for thing in dict.fromkeys(thing for name in matched for thing in things[name]):
            claims[thing].append((standing, entry))
        if not matched:
            misses += 1
            advice = index.suggest(key) if misses <= _MAX_SUGGESTIONS else ""
            faults.append(f"{spec.where(entry.line)}: {entry.key!r} matches no {kind}.{advice}")

    chosen: dict[K, E] = {}
    reported = set()
    for thing in filter(claims.__contains__, names):
        highest = max(standing for standing, _ in claims[thing])
        first, *others = (entry for standing, entry in claims[thing] if standing == highest)
        chosen[thing] = first
        for other in others:
            if (first.key, other.key) not in reported and not _agree(first, other):
                reported.add((first.key, other.key))
                way_out = (
                    "Remove one of them."
                    if highest % 2
                    else f"Narrow a glob, or give that {kind} by its name."
                )
                faults.append(
                    f"{spec.where(other.line)}: {other.key!r} disagrees with {first.key!r} "
                    f"({spec.where(first.line)}) on the {kind} {names[thing][0]}. {way_out}"
                )
    return chosen


def _agree(first: E, other: E) -> bool:
    if not isinstance(first, Pin) or not isinstance(other, Pin):
        return replace(first, key="", line=0) == replace(other, key="", line=0)
    layouts = (first.layout, other.layout)
    ranks = {len(layout.dims) for layout in layouts if layout.rest is None}
    rank = max(ranks, default=sum(len(layout.dims) for layout in layouts))
    if len(ranks) > 1 or any(len(layout.dims) > rank for layout in layouts):
        return False
    return first.layout.for_shape([0] * rank) == other.layout.for_shape([0] * rank)


class _NameIndex:
    """All names in one string, so that a glob is tried only on those that hold its longest literal part."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._text = "\n".join(self._names)
        self._starts = [0, *itertools.accumulate(len(name) + 1 for name in self._names)]

    def _holding(self, part: str) -> Iterator[str]:
        at = self._text.find(part) if self._names else -1
        while at >= 0:
            following = bisect.bisect(self._starts, at)
            yield self._names[following - 1]
            at = self._text.find(part, self._starts[following])

    def glob(self, pattern: str) -> list[str]:
        literal = max(re.split(r"[*?]|\[.*\]", pattern), key=len)
        return fnmatch.filter(self._holding(literal), pattern)

    def suggest(self, key: str) -> str:
        """The nearest names. Shared trigrams make a shortlist, since difflib is slow on thousands."""
        key = key[-200:].strip("*")
        trigrams = {key[at : at + 3] for at in range(len(key) - 2)}
        shortlist = heapq.nlargest(
            _SHORTLIST,
            self._names,
            key=lambda name: (sum(map(name.__contains__, trigrams)), -len(name)),
        )
        some = f" The model has: {', '.join(shortlist[:3])}{', ...' if len(shortlist) > 3 else '.'}"
        return nearest(key, shortlist) or (some if shortlist else " The model has none.")
