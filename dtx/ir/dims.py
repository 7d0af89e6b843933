"""Sizes that may be unknown until a model is called.

A Dim is an int, or a polynomial with integer coefficients over symbols and over floor divisions, minima, maxima
and broadcasts of other Dims. Arithmetic keeps a normal form, so equal forms compare equal. Nothing wraps around,
and a division by 0 gives 0.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

UNSAMPLED_SIZE = 8  # costs guess this for a size that depends on data
_LONGEST_TEXT = 160


@dataclass(frozen=True)
class Count:
    """Marks a first dimension that depends on data, and whose blocks are as long as each device's entries make them."""

    usual: Dim  # what costs take it to be, unless it is stated
    cause: Hashable = None  # counts with one cause are equal, and so are their blocks
    is_derived: bool = False  # `usual` is no guess


class Anchor:
    """A tensor, as far as sizes know it: what a symbol is read from at run time."""

    name: str
    anchored: set[str]  # the kinds of symbol that are read from it
    count: Count | None


class Atom:
    """A factor of a polynomial's term. Its text identifies it, within one graph."""

    text: str
    anchors: tuple[Anchor, ...]  # tells apart the namesakes of two graphs, which share caches
    low: float
    high: float

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text and self.anchors == other.anchors

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def dim(self) -> Expr:
        return Expr((((self,), 1),))


class Symbol(Atom):
    """A number read from `anchor` at run time: the size of one dimension, or one of its elements."""

    def __init__(
        self, anchor: Anchor, index: int, kind: Literal["input", "size", "element"]
    ) -> None:
        self.anchor, self.index, self.kind = anchor, index, kind
        self.anchors = (anchor,)
        anchor.anchored.add(kind)
        self.text = f"{anchor.name}{'.shape' if kind == 'size' else '.flat' if kind == 'element' else ''}[{index}]"
        self.low, self.high = -math.inf if kind == "element" else 0, math.inf

    @property
    def count(self) -> Count | None:
        return (
            self.anchor.count
            if self.kind == "size" and self.index == 0 and type(self) is Symbol
            else None
        )

    def never_negative(self) -> Expr:
        self.low = 0
        return self.dim


class Share(Symbol):
    """The entries of a count in one of its blocks, or in all the blocks before that one."""

    def __init__(self, whole: Symbol, ways: int, block: int, before: bool = False) -> None:
        super().__init__(whole.anchor, 0, "size")
        self.total, self.ways, self.block, self.before = whole, ways, block, before
        self.text = f"{whole.text}{{{'before' if before else 'in'} {block}/{ways}}}"


class Call(Atom):
    """A function of two sizes that could not be simplified."""

    def __init__(
        self, function: Literal["div", "min", "max", "broadcast"], left: Dim, right: Dim
    ) -> None:
        self.function, self.left, self.right = function, left, right
        self.text = f"{function}({left}, {right})"
        if (
            len(self.text) > _LONGEST_TEXT
        ):  # Sizes that are built from one another would double it at each op.
            self.text = f"size_{hashlib.blake2s(self.text.encode(errors='replace'), digest_size=10).hexdigest()}"
        self.symbols = tuple(dict.fromkeys(symbols((left, right))))
        self.anchors = tuple(symbol.anchor for symbol in self.symbols)
        self.low, self.high = self.bounds(interval(left), interval(right))

    def bounds(self, left: tuple[float, float], right: tuple[float, float]) -> tuple[float, float]:
        """Given those of its arguments."""
        (a_low, a_high), (b_low, b_high) = left, right
        if self.function == "div":
            most = max(-a_low, a_high)
            return (0, a_high) if a_low >= 0 and b_low >= 0 else (-most, most)
        if self.function == "broadcast":
            return min(a_low, b_low), max(a_high, b_high)
        pick = min if self.function == "min" else max
        return pick(a_low, b_low), pick(a_high, b_high)


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A polynomial that is not a plain integer."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms
        )

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _collect([*self.terms, *terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        return _collect((_ordered(a + b), c * d) for a, c in self.terms for b, d in terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        def term(atoms: Monomial, scale: int) -> str:
            return "*".join(
                [str(scale)] * (scale != 1 or not atoms) + [atom.text for atom in atoms]
            )

        return "+".join(term(*each) for each in reversed(self.terms)).replace("+-", "-")


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
Sample: TypeAlias = Mapping[Symbol, int]


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Expr) else (((), dim),) if dim else ()


def _ordered(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.text))


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for atoms, scale in parts:
        total[atoms] = total.get(atoms, 0) + scale
    kept = [(atoms, scale) for atoms, scale in total.items() if scale]
    if not any(atoms for atoms, _ in kept):
        return kept[0][1] if kept else 0
    return Expr(
        tuple(sorted(kept, key=lambda term: (len(term[0]), [atom.text for atom in term[0]])))
    )


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    return _collect(term for dim in dims for term in terms(dim))


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The exact quotient, if the division leaves no remainder whatever the symbols are."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    if divisor == 0:
        return None
    lead_atoms, lead_scale = terms(divisor)[-1]
    result: Dim = 0
    while dividend != 0:  # Long division; the last term is the leading one.
        atoms, scale = terms(dividend)[-1]
        rest = list(atoms)
        for atom in lead_atoms:
            if atom not in rest:
                return None
            rest.remove(atom)
        if scale % lead_scale:
            return None
        step = _collect([(tuple(rest), scale // lead_scale)])
        result, dividend = result + step, dividend - step * divisor
    return result


def common_divisor(a: Dim, b: Dim) -> Dim:
    """A large common divisor: one of the two if it divides the other, else what all their terms share."""
    for small, large in ((a, b), (b, a)):
        if quotient(large, small) is not None:
            return small
    everything = [*terms(a), *terms(b)]
    shared = [
        atom for atom in set(everything[0][0]) if all(atom in atoms for atoms, _ in everything)
    ]
    return _collect([(_ordered(shared), math.gcd(*(scale for _, scale in everything)))])


def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if (exact := quotient(dividend, divisor)) is not None:
        return exact
    if not isinstance(divisor, int) or divisor < 1:
        return Call("div", dividend, divisor).dim
    whole = _collect((atoms, scale // divisor) for atoms, scale in terms(dividend))
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    shared = math.gcd(divisor, *(scale for atoms, scale in rest.terms if atoms))
    rest, divisor = (
        _collect((atoms, scale // shared) for atoms, scale in rest.terms),
        divisor // shared,
    )
    (atoms, scale), offset = terms(rest)[-1], rest - _collect(terms(rest)[-1:])
    inner = atoms[0] if len(atoms) == 1 and scale == 1 else None
    if (
        isinstance(inner, Call)
        and inner.function == "div"
        and isinstance(inner.right, int)
        and inner.right > 0
    ):
        return whole + (inner.left + offset * inner.right) // (inner.right * divisor)
    return whole + Call("div", rest, divisor).dim


def ceil_divide(dividend: Dim, divisor: int) -> Dim:
    return (dividend + (divisor - 1)) // divisor


def interval(dim: Dim, largest: float = math.inf) -> tuple[float, float]:
    """Bounds that hold for every value of the symbols, or for those up to `largest` in magnitude."""
    low: float = 0
    high: float = 0
    for atoms, scale in terms(dim):
        ends: list[float] = [scale]
        for atom in atoms:
            bounds = (atom.low, atom.high) if largest == math.inf else _bounds(atom, largest)
            ends = [end * bound if end and bound else 0 for end in ends for bound in bounds]
        low, high = low + min(ends), high + max(ends)
    return low, high


@functools.lru_cache(maxsize=1 << 14)
def _bounds(atom: Atom, largest: float) -> tuple[float, float]:
    if isinstance(atom, Call):
        return atom.bounds(interval(atom.left, largest), interval(atom.right, largest))
    return max(atom.low, -largest), largest


@functools.lru_cache(maxsize=1 << 14)
def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b is certain."""
    gap = b - a
    if interval(gap)[0] >= 0:
        return True
    for atoms, scale in terms(
        gap
    ):  # A subtracted minimum, or an added maximum, is bounded by either argument.
        if (
            len(atoms) == 1
            and isinstance(call := atoms[0], Call)
            and call.function == ("max" if scale > 0 else "min")
        ):
            return any(
                interval(gap + (side - call.dim) * scale)[0] >= 0
                for side in (call.left, call.right)
            )
    return False


def minimum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    return a if at_most(a, b) else b if at_most(b, a) else Call("min", *sorted((a, b), key=str)).dim


def maximum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return b if at_most(a, b) else a if at_most(b, a) else Call("max", *sorted((a, b), key=str)).dim


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def distance(a: Dim, b: Dim) -> Dim:
    return maximum(a - b, b - a)


def broadcast(a: Dim, b: Dim) -> Dim:
    """Of two sizes that fit each other, the one that is not 1."""
    for first, second in ((a, b), (b, a)):
        if (
            second == 1
            or (isinstance(first, int) and first != 1)
            or broadcast_sizes(second) <= broadcast_sizes(first)
        ):
            return first
    return Call("broadcast", *sorted((a, b), key=str)).dim


def broadcast_sizes(dim: Dim) -> set[Dim]:
    """The sizes that it is the broadcast of."""
    call = _as_atom(dim)
    if isinstance(call, Call) and call.function == "broadcast":
        return broadcast_sizes(call.left) | broadcast_sizes(call.right)
    return {dim}


_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "div": lambda a, b: a // b if b != 0 else 0,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def substitute(dim: Dim, meaning: Callable[[Symbol], Dim]) -> Dim:
    if isinstance(dim, int):
        return dim

    known: dict[Atom, Dim] = {}

    def of_atom(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return meaning(atom)
        assert isinstance(atom, Call)
        if atom not in known:
            known[atom] = _FUNCTIONS[atom.function](of_dim(atom.left), of_dim(atom.right))
        return known[atom]

    def of_dim(each: Dim) -> Dim:
        return total(product(map(of_atom, atoms)) * scale for atoms, scale in terms(each))

    return of_dim(dim)


def evaluate(dim: Dim, sample: Sample) -> int:
    """The number that `dim` is for a sample of the input sizes."""
    result = substitute(dim, lambda symbol: sample.get(symbol, UNSAMPLED_SIZE))
    assert isinstance(result, int)
    return result


def symbols(dims: Iterable[object]) -> Iterator[Symbol]:
    for dim in dims:
        if isinstance(dim, Expr):
            for atom in (atom for atoms, _ in dim.terms for atom in atoms):
                if isinstance(atom, Call):
                    yield from atom.symbols
                elif isinstance(atom, Symbol):
                    yield atom


def _as_atom(dim: Dim) -> Atom | None:
    (atoms, scale), *others = terms(dim) or [((), 0)]
    return atoms[0] if not others and scale == 1 and len(atoms) == 1 else None


def as_symbol(dim: Dim) -> Symbol | None:
    return atom if isinstance(atom := _as_atom(dim), Symbol) else None


def count_of(dim: Dim) -> Count | None:
    return symbol.count if (symbol := as_symbol(dim)) else None


def are_twins(a: Dim, b: Dim) -> bool:
    first, second = count_of(a), count_of(b)
    return (
        first is not None
        and second is not None
        and first.cause is not None
        and first.cause == second.cause
    )


def from_inputs(dims: Iterable[Dim]) -> bool:
    """Whether these sizes follow from the sizes of the inputs alone."""
    return all(symbol.kind == "input" for symbol in symbols(dims))


def static(shape: Iterable[Dim]) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape]
