"""Finding sizes that a model accepts."""

import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator

from dtx.ir import Dim, Graph, dims
from dtx.ir.dims import Call, Symbol

Sample = dict[Symbol, int]

_SCANNED = 600  # every size up to this is tried, which covers the usual sides of an image
_LARGEST = 1 << 22
_MOST_NUMBERS = 8
_MOST_FAILURES = 3


def positive_sizes(graph: Graph, is_wanted: Callable[[Symbol], bool]) -> list[Dim]:
    """What must be 0 or more for no tensor to be empty, as far as that follows from the symbols that are wanted."""
    sizes = dict.fromkeys(
        size for node in graph.walk() for value in node.outputs for size in value.dims
    )
    return [
        size - 1
        for size in sizes
        if not isinstance(size, int) and all(map(is_wanted, dims.symbols([size])))
    ]


def mended(sample: Sample, slacks: Iterable[Dim], fixed: Container[Symbol] = ()) -> Sample:
    """The sample, changed where it can be so that each slack in turn is 0 or more, and the earlier ones stay so."""
    kept: list[Dim] = []
    failures = 0
    for slack in slacks:
        if dims.evaluate(slack, sample) < 0:
            free = [
                each
                for each in dict.fromkeys(dims.symbols([slack]))
                if each in sample and each not in fixed
            ]
            trials = (sample | change for change in _changes(sample, free, slack))
            found = next(
                (
                    each
                    for each in trials
                    if all(dims.evaluate(s, each) >= 0 for s in (slack, *kept))
                ),
                None,
            )
            if found is None and (failures := failures + 1) == _MOST_FAILURES:
                break
            if found is None:
                continue
            sample = found
        kept.insert(0, slack)  # The latest are the likeliest to break.
    return sample


def _changes(sample: Sample, free: list[Symbol], slack: Dim) -> Iterator[Sample]:
    """Lengths change before the batch, and together before singly. The numbers in the slack itself are tried first."""
    lengths = [each for each in free if each.index]
    groups = [
        group
        for group in dict.fromkeys([tuple(lengths), *((each,) for each in reversed(free))])
        if group
    ]
    numbers = sorted(set(_numbers(slack)))[-_MOST_NUMBERS:]
    pairs = list(itertools.product(numbers, [*numbers, *(sample[each] for each in free)]))
    derived = {
        size for a, b in pairs for size in (math.lcm(a, b), a * b, a // b if b else 0, a + 1)
    }
    telling = [*numbers, *sorted(derived | set(map(math.isqrt, derived)))]
    for sizes in (numbers, range(1, _SCANNED), telling, [1 << bits for bits in range(10, 20)]):
        for rest in ({}, dict.fromkeys(free, 1))[: len(free)]:
            yield from (
                rest | dict.fromkeys(g, size)
                for g in groups
                for size in sizes
                if 0 < size ** len(g) <= _LARGEST
            )


def _numbers(dim: Dim) -> Iterator[int]:
    for atoms, scale in dims.terms(dim):
        yield from [abs(scale)] if abs(scale) > 1 else []
        for call in (atom for atom in atoms if isinstance(atom, Call)):
            yield from (*_numbers(call.left), *_numbers(call.right))
