"""Short keys for a spec: one glob for the tensors of a repeated layer."""

import fnmatch
import functools
import glob
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)
NUMBER = re.compile(r"_?[0-9]+")
_PARITIES = ("[02468]", "[13579]")
_PARITY_COST = 2  # in lines: such a glob is harder to read
_KEPT_PARTS = 2  # of a path, so that a key still says what it is for


def stem(name: str) -> str:
    """The same for a name in each copy of a layer, as for dense/kernel and dense_3/kernel."""
    return NUMBER.sub("", name)


def shorten(wanted: Mapping[str, T], aliases: Mapping[str, Sequence[str]]) -> dict[str, T]:
    """Keys that give each name its value, and match nothing else. `aliases` has all the names of everything."""
    owners = defaultdict(set)
    for name, names in aliases.items():
        for alias in names:
            owners[alias].add(name)

    @functools.cache
    def matched(pattern: str) -> frozenset[str]:
        return frozenset(
            name for alias in fnmatch.filter(owners, pattern) for name in owners[alias]
        )

    keys: dict[str, T] = {}
    left = set(wanted)

    def saving(pattern: str, value: T) -> int:
        """In lines. A name with another value then needs a line of its own, which beats the glob."""
        others = {name for name in matched(pattern) if wanted[name] != value}
        obscurity = _PARITY_COST * any(digits in pattern for digits in _PARITIES)
        return len(matched(pattern) & left - others) - 1 - 2 * len(others) - obscurity

    for name, value in wanted.items():
        if name in left:
            safe = (pattern for pattern in _patterns(name) if matched(pattern) <= wanted.keys())
            savings = {pattern: saving(pattern, value) for pattern in safe}
            key = max(savings, key=lambda pattern: (savings[pattern], -len(pattern)), default=name)
            key, covered = (key, matched(key)) if savings.get(key, 0) > 0 else (name, {name})
            keys |= {key: value} | {
                other: wanted[other] for other in sorted(covered) if wanted[other] != value
            }
            left -= covered
    return keys


def _patterns(name: str) -> Iterator[str]:
    """The name and its tails, with all numbers left open, or one, or none. Keras numbers a pair of layers in turn."""
    parts = glob.escape(name).split("/")
    tails = ("/".join(["*", *parts[start:]]) for start in range(1, len(parts) - _KEPT_PARTS + 1))
    for tail in ("/".join(parts), *tails):
        yield tail
        yield from (
            f"{tail[: number.start()]}*{tail[number.end() :]}" for number in NUMBER.finditer(tail)
        )
        yield NUMBER.sub("*", tail)
        for number in NUMBER.finditer(tail):
            yield f"{tail[: number.start()]}*{_PARITIES[int(number[0][-1]) % 2]}{tail[number.end() :]}"
