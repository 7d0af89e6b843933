"""Glob patterns over the names in a model: matching them, and finding short ones for a spec."""

import fnmatch
import functools
import glob
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)

_NUMBER = re.compile(r"_?[0-9]+")
_EVEN_DIGIT = "[02468]"
_ODD_DIGIT = "[13579]"
# A glob for even or odd layers is harder to read, so it must save this many more lines.
_PARITY_COST = 2
# A glob keeps this many components at the end of a path, so that it still says what it is for.
_KEPT_COMPONENTS = 2


def canonical(name: str) -> str:
    """Drop a trailing ":0". In TensorFlow, `dense/kernel:0` and `dense/kernel` are one tensor."""
    return name.removesuffix(":0")


def select(names: Iterable[str], pattern: str) -> list[str]:
    """Return the names that `pattern` matches, in their order.

    A pattern matches a name if it equals the name, or fits it as a case-sensitive glob in which `*`
    also crosses slashes. A trailing ":0" is ignored on both sides.
    """
    pattern = canonical(pattern)
    fits_glob = _compile_glob(pattern).match
    selected = []
    for name in names:
        short_name = canonical(name)
        if short_name == pattern or fits_glob(short_name):
            selected.append(name)
    return selected


def matches(names: Iterable[str], pattern: str) -> bool:
    """Return whether `pattern` matches any of the names of one thing. See `select` for the rule."""
    return bool(select(names, pattern))


@functools.lru_cache(maxsize=4096)
def _compile_glob(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(pattern))


def stem(name: str) -> str:
    """Remove the numbers from a name, so that dense/kernel and dense_3/kernel have one stem."""
    return _NUMBER.sub("", name)


def shorten(wanted: Mapping[str, T], aliases: Mapping[str, Sequence[str]]) -> dict[str, T]:
    """Compress a mapping from names to values into few spec keys, with globs for repeated layers.

    The keys give each name in `wanted` its value, and match nothing else. `aliases` maps everything
    that a key could match, wanted or not, to all of its names.
    """
    owners = defaultdict(set)
    for name, all_names in aliases.items():
        for alias in all_names:
            owners[alias].add(name)

    @functools.cache
    def matched(pattern: str) -> frozenset[str]:
        return frozenset(name for alias in select(owners, pattern) for name in owners[alias])

    uncovered = set(wanted)

    def lines_saved(pattern: str, value: T) -> int:
        # A matched name with another value needs a line of its own, which overrides the glob.
        exceptions = {name for name in matched(pattern) if wanted[name] != value}
        newly_covered = matched(pattern) & (uncovered - exceptions)
        saved = len(newly_covered) - 1 - 2 * len(exceptions)
        if _EVEN_DIGIT in pattern or _ODD_DIGIT in pattern:
            saved -= _PARITY_COST
        return saved

    def best_glob(name: str) -> str | None:
        """Return the shortest of the globs that save the most lines, if any saves a line."""
        savings = {
            pattern: lines_saved(pattern, wanted[name])
            for pattern in _candidate_globs(name)
            # A name that ends in ":0" is matched without that, so `a:*` would miss `a:0`.
            if name in matched(pattern) and matched(pattern) <= wanted.keys()
        }
        useful = [pattern for pattern, saved in savings.items() if saved > 0]
        return max(useful, key=lambda pattern: (savings[pattern], -len(pattern)), default=None)

    keys: dict[str, T] = {}
    for name, value in wanted.items():
        if name not in uncovered:
            continue
        pattern = best_glob(name)
        if pattern is None:
            keys[name] = value
            uncovered.remove(name)
            continue
        keys[pattern] = value
        for other in sorted(matched(pattern)):
            if wanted[other] != value:
                keys[other] = wanted[other]
        uncovered -= matched(pattern)
    return keys


def _candidate_globs(name: str) -> Iterator[str]:
    """Yield globs that match `name`, and perhaps its counterparts in other layers.

    Each is the name or a tail of its path, with a wildcard for no number, one number or all of
    them. One number may also keep just its parity, since Keras numbers a repeated pair of layers
    alternately.
    """
    escaped = glob.escape(name)
    components = escaped.split("/")
    starts = range(1, len(components) - _KEPT_COMPONENTS + 1)
    tails = ["/".join(["*", *components[start:]]) for start in starts]
    for path in (escaped, *tails):
        numbers = list(_NUMBER.finditer(path))
        yield path
        for number in numbers:
            yield _replace_match(number, "*")
        yield _NUMBER.sub("*", path)
        for number in numbers:
            is_even = int(number[0][-1]) % 2 == 0
            yield _replace_match(number, "*" + (_EVEN_DIGIT if is_even else _ODD_DIGIT))


def _replace_match(match: re.Match[str], replacement: str) -> str:
    return match.string[: match.start()] + replacement + match.string[match.end() :]
