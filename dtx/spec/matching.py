"""Decides which entry of a spec applies to each input, variable or tensor of a model."""

import bisect
import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from dtx.errors import Fault, SpecError, nearest
from dtx.ir import Model, PartialShape, Value
from dtx.ir.dims import are_compatible
from dtx.spec import globs
from dtx.spec.model import Assumption, Pin, PlaceEntry, Sizes, Spec, Tiles
from dtx.text import counted, shape_text

Target = TypeVar("Target")
Entry = TypeVar("Entry", bound=Pin | Sizes | Tiles | Assumption | PlaceEntry)

# Only this many unmatched keys get a suggestion, since each suggestion reads every name.
_MAX_SUGGESTIONS = 20
_SHORTLIST_LENGTH = 40
_WILDCARD = re.compile(r"[*?]|\[.*\]")


class _Priority(NamedTuple):
    """Orders the entries that match one target: a flag beats the spec, and then a name a glob."""

    is_flag: bool
    is_exact: bool


def match(
    entries: Sequence[Entry],
    names: Mapping[Target, Sequence[str]],
    kind: str,
    spec: Spec,
    faults: list[Fault],
) -> dict[Target, Entry]:
    """Return the entry that applies to each target. `names` gives all the names of each target.

    A flag beats the spec, and an exact name beats a glob. A fault is appended to `faults` for a key
    that matches nothing, and for two keys of equal priority that disagree. `kind` is what those
    messages call a target, such as "variable".
    """
    if not entries:
        return {}
    candidates = _find_candidates(entries, names, kind, spec, faults)
    chosen: dict[Target, Entry] = {}
    reported_pairs = set()
    for target in names:
        if target not in candidates:
            continue
        highest = max(priority for priority, _ in candidates[target])
        first, *rivals = (entry for priority, entry in candidates[target] if priority == highest)
        chosen[target] = first
        for rival in rivals:
            if (first.key, rival.key) in reported_pairs or _agree(first, rival):
                continue
            reported_pairs.add((first.key, rival.key))
            if highest.is_exact:
                way_out = "Remove one of them."
            else:
                way_out = f"Narrow a glob, or give that {kind} by its name."
            cause = (
                f"{rival.key!r} disagrees with {first.key!r} ({spec.location(first.line)}) "
                f"on the {kind} {names[target][0]}. {way_out}"
            )
            faults.append(spec.fault(rival.line, cause))
    return chosen


def _find_candidates(
    entries: Sequence[Entry],
    names: Mapping[Target, Sequence[str]],
    kind: str,
    spec: Spec,
    faults: list[Fault],
) -> dict[Target, list[tuple[_Priority, Entry]]]:
    """Return all entries that match each target, and record a fault for each that matches none."""
    targets_by_name: dict[str, list[Target]] = defaultdict(list)
    for target, aliases in names.items():
        for alias in aliases:
            targets_by_name[globs.canonical(alias)].append(target)
    index = _NameIndex(targets_by_name)

    candidates: dict[Target, list[tuple[_Priority, Entry]]] = defaultdict(list)
    unmatched_count = 0
    for entry in entries:
        key = globs.canonical(entry.key)
        priority = _Priority(is_flag=entry.line is None, is_exact=key in targets_by_name)
        # A key that is a name is not also read as a glob, even if it holds wildcard characters.
        matched_names = [key] if priority.is_exact else index.select(entry.key)
        targets = (target for name in matched_names for target in targets_by_name[name])
        for target in dict.fromkeys(targets):
            candidates[target].append((priority, entry))
        if not matched_names:
            unmatched_count += 1
            advice = index.suggest(key) if unmatched_count <= _MAX_SUGGESTIONS else ""
            faults.append(spec.fault(entry.line, f"{entry.key!r} matches no {kind}.{advice}"))
    return candidates


def _agree(first: Entry, second: Entry) -> bool:
    """Return whether two entries ask for the same thing, apart from their keys and lines."""
    if not isinstance(first, Pin) or not isinstance(second, Pin):
        return replace(first, key="", line=0) == replace(second, key="", line=0)
    layouts = (first.layout, second.layout)
    # A layout with `...` fits any rank that is large enough, and any other layout fits just one.
    fixed_ranks = {len(layout.dims) for layout in layouts if layout.ellipsis is None}
    rank = max(fixed_ranks, default=sum(len(layout.dims) for layout in layouts))
    if len(fixed_ranks) > 1 or any(len(layout.dims) > rank for layout in layouts):
        return False
    shape = [0] * rank
    return first.layout.for_shape(shape) == second.layout.for_shape(shape)


class _NameIndex:
    """Searches many names quickly.

    The names are joined in one string. A glob is tried only on the names in which `str.find` meets
    its longest literal substring.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._text = "\n".join(self._names)
        self._starts = [0, *itertools.accumulate(len(name) + 1 for name in self._names)]

    def select(self, pattern: str) -> list[str]:
        literal = max(_WILDCARD.split(globs.canonical(pattern)), key=len)
        return globs.select(self._names_containing(literal), pattern)

    def suggest(self, key: str) -> str:
        """Return a sentence with the names nearest to a key that matched none.

        difflib is slow on thousands of names, so it sees only those that share the most trigrams.
        """
        key = key[-200:].strip("*")
        trigrams = {key[start : start + 3] for start in range(len(key) - 2)}

        def similarity(name: str) -> tuple[int, int]:
            shared = [trigram for trigram in trigrams if trigram in name]
            return len(shared), -len(name)

        shortlist = heapq.nlargest(_SHORTLIST_LENGTH, self._names, key=similarity)
        if not shortlist:
            return " The model has none."
        if advice := nearest(key, shortlist):
            return advice
        ending = ", ..." if len(shortlist) > 3 else "."
        return f" The model has: {', '.join(shortlist[:3])}{ending}"

    def _names_containing(self, substring: str) -> Iterator[str]:
        if not self._names:
            return
        position = self._text.find(substring)
        while position >= 0:
            next_name = bisect.bisect(self._starts, position)
            yield self._names[next_name - 1]
            position = self._text.find(substring, self._starts[next_name])


def match_sizes(
    entries: Sequence[Sizes], model: Model, spec: Spec, faults: list[Fault]
) -> dict[Value, PartialShape]:
    """The shapes that entries of the spec's `shapes` or `samples` give to the model's inputs.

    A size that an entry leaves open is taken from the shape that the model declares. An entry that
    contradicts that shape adds a message to `faults`.
    """
    shapes: dict[Value, PartialShape] = {}
    for value, entry in match(entries, model.input_names, "input", spec, faults).items():
        declared = (None,) * len(entry.sizes) if value.declared is None else value.declared
        if are_compatible(entry.sizes, declared):
            pairs = zip(entry.sizes, declared, strict=True)
            shapes[value] = tuple(old if new is None else new for new, old in pairs)
            continue
        declared_text = ", ".join("?" if size is None else str(size) for size in declared)
        cause = f"the sizes given for {value.name} do not fit its shape [{declared_text}]"
        fault = spec.fault(entry.line, cause)
        if fault not in faults:
            faults.append(fault)
    return shapes


def match_tiles(model: Model, spec: Spec, faults: list[Fault]) -> dict[Value, tuple[int, ...]]:
    """The counts that the spec's `tiles` give to an analysed model's inputs, unless all are 1."""
    tiles = {}
    for value, entry in match(spec.tiles, model.input_names, "input", spec, faults).items():
        if value.shape is None:
            cause = f"the rank of {value.name} is not known, so give its sizes with --shape too"
            faults.append(spec.fault(entry.line, f"{entry.key}: {cause}"))
        elif len(entry.counts) != value.rank:
            cause = (
                f"{counted(len(entry.counts), 'count')} of tiles for {value.name}, which has the "
                f"shape {shape_text(value.static_shape)}. Give one for each dimension."
            )
            if len(model.functions) > 1:
                owner = next(each for each in model.functions if value in each.graph.args)
                cause += f" That input is of {owner.name}; --signature chooses among signatures."
            faults.append(spec.fault(entry.line, cause))
        elif max(entry.counts, default=1) > 1:
            tiles[value] = entry.counts
    return tiles


def raise_faults(faults: Sequence[Fault]) -> None:
    """Raise one SpecError that lists each distinct message, if there are any."""
    if faults:
        raise SpecError(list(dict.fromkeys(faults)))
