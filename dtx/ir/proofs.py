"""What is certain of sizes, whatever the inputs. Each size is taken in turn to be 0, to be 1, and to be more."""

import functools
import itertools
import math
from collections.abc import Iterator

from dtx.ir import dims
from dtx.ir.dims import Call, Dim, Symbol

_MOST_SYMBOLS = 3  # beyond this, cases are not told apart
_DEPTH = 3  # of the calls that one proof opens


def _cases(*values: Dim) -> Iterator[tuple[Dim, ...]]:
    """Together they cover all sizes. The last is the one in which none is 0 or 1."""
    sizes = list(
        dict.fromkeys(symbol for symbol in dims.symbols(values) if symbol.kind != "element")
    )
    sizes = sizes if len(sizes) <= _MOST_SYMBOLS else []
    for case in itertools.product(*((0, 1, size.dim + 2) for size in sizes)):
        meanings: dict[Symbol, Dim] = dict(zip(sizes, case, strict=True))
        yield tuple(
            dims.substitute(value, functools.partial(_meaning, meanings)) for value in values
        )


def _meaning(meanings: dict[Symbol, Dim], symbol: Symbol) -> Dim:
    return meanings.get(symbol, symbol.dim)


@functools.lru_cache(maxsize=4096)
def is_never_negative(dim: Dim) -> bool:
    return _is_bounded(dim, _DEPTH) or all(_is_bounded(each, _DEPTH) for (each,) in _cases(dim))


def _is_bounded(dim: Dim, depth: int) -> bool:
    """Whether it is at least 0, once some of its calls are replaced by what bounds them."""
    if dims.interval(dim)[0] >= 0:
        return True
    calls = [
        (a[0], scale) for a, scale in dims.terms(dim) if len(a) == 1 and isinstance(a[0], Call)
    ]
    for call, scale in calls[:_DEPTH] if depth else ():
        rest = dim - call.dim * scale
        if call.function != "div":
            one_suffices = call.function == ("max" if scale > 0 else "min")
            sides = (
                _is_bounded(rest + side * scale, depth - 1) for side in (call.left, call.right)
            )
            if any(sides) if one_suffices else all(sides):
                return True
        elif isinstance(call.right, int) and call.right > 0:
            dividend = call.left - (call.right - 1) * (scale > 0)
            if _is_bounded(rest * call.right + dividend * scale + call.right - 1, depth - 1):
                return True
    return False


@functools.lru_cache(maxsize=4096)
def is_unit(size: Dim) -> bool:
    """Whether a size is 1, or else 0 for some tiny inputs, as that of `x[:, :1]` is."""
    if isinstance(size, int) or dims.as_symbol(size):
        return size == 1
    *tiny, usual = (each for (each,) in _cases(size))
    return usual == 1 and all(each in (0, 1) for each in tiny)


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


def leads(a: Dim, b: Dim) -> list[tuple[Dim, Dim]]:
    """Each broadcast in one size of which the other mentions only some operands, and the broadcast of those."""
    found: list[tuple[Dim, Dim]] = []
    for size, other in ((a, b), (b, a)):
        mentioned = set(dims.symbols([other]))
        for atom in (atom for atoms, _ in dims.terms(size) for atom in atoms):
            operands = dims.broadcast_sizes(atom.dim)
            shared = sorted(
                (each for each in operands if mentioned.issuperset(dims.symbols([each]))), key=str
            )
            if 0 < len(shared) < len(operands):
                found.append((atom.dim, functools.reduce(dims.broadcast, shared)))
    return found


def simplest(*sizes: Dim) -> Dim:
    return min(sizes, key=lambda size: (not isinstance(size, int), len(str(size))))
