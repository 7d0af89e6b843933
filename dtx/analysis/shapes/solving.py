"""Searches for concrete sizes that satisfy a model's requirements.

A requirement is given as its *slack*: a symbolic size that must be 0 or more.
"""

import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator

from dtx.ir import Dim, Graph, dims
from dtx.ir.dims import Call, Symbol

Sample = dict[Symbol, int]

_SCANNED_SIZES = range(1, 600)  # these cover the usual sides of an image
_POWERS_OF_TWO = [1 << bits for bits in range(10, 20)]
_MAX_ELEMENTS = 1 << 22  # the product of the sizes that change together
_MAX_CONSTANTS = 8  # how many of a slack's constants suggest sizes
_MAX_FAILURES = 3


def non_empty_slacks(graph: Graph, is_wanted: Callable[[Symbol], bool]) -> list[Dim]:
    """The slacks that keep tensors from being empty, for sizes whose symbols are all wanted."""
    sizes = dict.fromkeys(
        size for node in graph.walk() for value in node.outputs for size in value.dims
    )
    return [
        size - 1
        for size in sizes
        if not isinstance(size, int) and all(map(is_wanted, dims.symbols([size])))
    ]


def satisfy_slacks(sample: Sample, slacks: Iterable[Dim], fixed: Container[Symbol] = ()) -> Sample:
    """The sample, changed to satisfy as many of the slacks as a greedy search can.

    Slacks are taken in order, and a change never breaks an earlier one. Symbols in `fixed` keep
    their sizes.
    """
    satisfied: list[Dim] = []
    failures = 0
    for slack in slacks:
        if dims.evaluate(slack, sample) < 0:
            repaired = _repair(sample, slack, satisfied, fixed)
            if repaired is None:
                failures += 1
                if failures == _MAX_FAILURES:
                    break
                continue
            sample = repaired
        satisfied.insert(0, slack)  # The latest are the likeliest to break, so test them first.
    return sample


def _repair(
    sample: Sample, broken: Dim, satisfied: list[Dim], fixed: Container[Symbol]
) -> Sample | None:
    """The first change to the sample that satisfies `broken` and all of `satisfied`."""
    symbols = dict.fromkeys(dims.symbols([broken]))
    free = [symbol for symbol in symbols if symbol in sample and symbol not in fixed]
    for change in _changes(sample, free, broken):
        changed = sample | change
        if all(dims.evaluate(slack, changed) >= 0 for slack in (broken, *satisfied)):
            return changed
    return None


def _changes(sample: Sample, free: list[Symbol], slack: Dim) -> Iterator[Sample]:
    """New sizes to try for the free symbols, the most promising first.

    The sizes other than the batch change first, all together, and then each symbol by itself.
    """
    lengths = tuple(symbol for symbol in free if symbol.index)
    singles = [(symbol,) for symbol in reversed(free)]
    groups = [group for group in dict.fromkeys([lengths, *singles]) if group]
    # The symbols outside a group first keep their sizes, and then are set to 1.
    baselines: list[Sample] = [{}]
    if len(free) > 1:
        baselines.append(dict.fromkeys(free, 1))

    constants = sorted(set(_constants(slack)))[-_MAX_CONSTANTS:]
    related = _related_sizes(constants, [sample[symbol] for symbol in free])
    for sizes in (constants, _SCANNED_SIZES, related, _POWERS_OF_TWO):
        for baseline, group, size in itertools.product(baselines, groups, sizes):
            if 0 < size ** len(group) <= _MAX_ELEMENTS:
                yield baseline | dict.fromkeys(group, size)


def _related_sizes(constants: list[int], current_sizes: list[int]) -> list[int]:
    """The constants, followed by simple combinations of them with each other and with the sizes."""
    combined = set()
    for a, b in itertools.product(constants, [*constants, *current_sizes]):
        combined |= {math.lcm(a, b), a * b, a // b if b else 0, a + 1}
    square_roots = {math.isqrt(size) for size in combined}
    return [*constants, *sorted(combined | square_roots)]


def _constants(dim: Dim) -> Iterator[int]:
    """The magnitudes above 1 of the coefficients in a symbolic size, at any depth."""
    for atoms, coefficient in dims.terms(dim):
        if abs(coefficient) > 1:
            yield abs(coefficient)
        for atom in atoms:
            if isinstance(atom, Call):
                yield from _constants(atom.left)
                yield from _constants(atom.right)
