"""Proofs about symbolic sizes, so that a check which always passes need not run.

Most facts about sizes fail only at 0 or 1. So a proof takes each size to be 0, 1 and at least 2,
and bounds each case with interval arithmetic.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

from dtx.ir import dims
from dtx.ir.dims import Call, Dim, Symbol

_MOST_SYMBOLS = 3  # with more, there would be too many cases, and none are told apart
_DEPTH = 3  # how many nested calls one proof expands, and how many it tries at each level


def _cases(*values: Dim) -> Iterator[tuple[Dim, ...]]:
    """The values under each case of their sizes. In the last case, no size is 0 or 1."""
    symbols = dict.fromkeys(dims.symbols(values))
    sizes = tuple(symbol for symbol in symbols if symbol.kind != "element")
    for in_case in _substitutions(sizes if len(sizes) <= _MOST_SYMBOLS else ()):
        yield tuple(map(in_case, values))


@functools.lru_cache(maxsize=256)
def _substitutions(sizes: tuple[Symbol, ...]) -> list[Callable[[Dim], Dim]]:
    """One for each case. They are kept, since a layer's sizes contain those of the layer before."""
    cases = itertools.product(*((0, 1, size.dim + 2) for size in sizes))
    return [
        dims.substitution(functools.partial(_meaning, dict(zip(sizes, case, strict=True))))
        for case in cases
    ]


def _meaning(meanings: dict[Symbol, Dim], symbol: Symbol) -> Dim:
    return meanings.get(symbol, symbol.dim)


@functools.lru_cache(maxsize=4096)
def is_never_negative(dim: Dim) -> bool:
    """Whether `dim >= 0` can be proved for all inputs."""
    return _is_bounded(dim, _DEPTH) or all(_is_bounded(case, _DEPTH) for (case,) in _cases(dim))


def _is_bounded(dim: Dim, depth: int) -> bool:
    """Whether `dim` is at least 0, once up to `depth` calls are replaced by their bounds."""
    if dims.interval(dim)[0] >= 0:
        return True
    if not depth:
        return False
    calls = [
        (atoms[0], scale)
        for atoms, scale in dims.terms(dim)
        if len(atoms) == 1 and isinstance(atoms[0], Call)
    ]
    return any(_is_bounded_without(dim, call, scale, depth - 1) for call, scale in calls[:_DEPTH])


def _is_bounded_without(dim: Dim, call: Call, scale: int, depth: int) -> bool:
    """Try to prove `dim >= 0` by replacing its term `scale * call` with a lower bound."""
    rest = dim - call.dim * scale
    if call.function != "div":
        # The call equals one of its arguments. An added maximum is at least either of them.
        one_suffices = call.function == ("max" if scale > 0 else "min")
        sides = (_is_bounded(rest + side * scale, depth) for side in (call.left, call.right))
        return any(sides) if one_suffices else all(sides)
    divisor = call.right
    if not isinstance(divisor, int) or divisor <= 0:
        return False
    # Multiply through by the divisor. Rounding down takes up to `divisor - 1` from the dividend.
    dividend = call.left - (divisor - 1) if scale > 0 else call.left
    return _is_bounded(rest * divisor + dividend * scale + divisor - 1, depth)


@functools.lru_cache(maxsize=4096)
def is_unit(size: Dim) -> bool:
    """Whether a size is 1, or else 0 for some tiny inputs, as that of `x[:, :1]` is."""
    if isinstance(size, int) or dims.as_symbol(size):
        return size == 1
    *tiny, usual = (case for (case,) in _cases(size))
    return usual == 1 and all(case in (0, 1) for case in tiny)


@functools.lru_cache(maxsize=4096)
def may_broadcast(size: Dim, other: Dim) -> bool:
    """Whether `size` can be 1 while `other` is not."""
    return any(a != b and _may_be_one(a) for a, b in _cases(size, other))


def _may_be_one(size: Dim) -> bool:
    low, high = dims.interval(size)
    return low <= 1 <= high and math.gcd(*(scale for _, scale in dims.terms(size))) == 1


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size to which two sizes broadcast, in its simplest form."""
    certain = [first for first, second in ((a, b), (b, a)) if not may_broadcast(first, second)]
    return simplest(*certain) if certain else dims.broadcast(a, b)


def dominant_sizes(a: Dim, b: Dim) -> list[tuple[Dim, Dim]]:
    """The assumptions on broadcasts that could make the sizes `a` and `b` equal.

    Each pair is a broadcast in one of the sizes, and the broadcast of just those of its operands
    that the other size mentions. For `broadcast(B, M) * 4` and `B * 4`, that is
    `(broadcast(B, M), B)`.
    """
    pairs: list[tuple[Dim, Dim]] = []
    for size, other in ((a, b), (b, a)):
        mentioned = set(dims.symbols([other]))
        atoms = [atom for monomial, _ in dims.terms(size) for atom in monomial]
        for atom in atoms:
            operands = dims.broadcast_sizes(atom.dim)
            shared = [each for each in operands if mentioned.issuperset(dims.symbols([each]))]
            if 0 < len(shared) < len(operands):
                dominant = functools.reduce(dims.broadcast, sorted(shared, key=str))
                pairs.append((atom.dim, dominant))
    return pairs


def simplest(*sizes: Dim) -> Dim:
    """Of sizes that are equal, an integer if there is one, and else the shortest formula."""
    return min(sizes, key=lambda size: (not isinstance(size, int), len(str(size))))
