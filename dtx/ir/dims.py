"""Symbolic sizes, for dimensions that are unknown until the model is called.

A `Dim` is an int, or a polynomial with integer coefficients (`Expr`). Its variables are `Atom`s:
a `Symbol`, which is read from a tensor at run time, or a `Call` of floor division, minimum, maximum
or broadcast that could not be simplified. This is close to JAX's shape polymorphism.

Arithmetic keeps a normal form, so equal forms compare equal. Sizes are mathematical integers:
nothing wraps around, and a division by 0 gives 0.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

UNSAMPLED_SIZE = 8  # what costs guess for a size that depends on data
_LONGEST_TEXT = 160
_SYMBOL_SUFFIXES = {"input": "", "size": ".shape", "element": ".flat", "tile": ""}


@dataclass(frozen=True)
class Count:
    """Marks a first dimension whose size depends on data, such as that of `Where`'s result.

    When it is split, each device's block has as many entries as that device produced.
    """

    usual: Dim  # the size that costs assume, unless the spec gives one
    cause: Hashable = None  # counts with the same cause are equal, block by block
    is_derived: bool = False  # `usual` follows from the graph, and is no guess


class Anchor:
    """The tensor that a symbol is read from at run time. `Value` is the only subclass."""

    name: str
    anchored: set[str]  # the kinds of symbol that are read from this tensor
    count: Count | None


class Atom:
    """A variable of a polynomial. Within one graph, its text identifies it."""

    text: str
    # Two graphs may have atoms with the same text, and they share the caches of this module.
    anchors: tuple[Anchor, ...]
    # The bounds of its value, inclusive.
    low: float
    high: float

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text and self.anchors == other.anchors

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def dim(self) -> Expr:
        """The polynomial that is just this atom."""
        return Expr((((self,), 1),))


class Symbol(Atom):
    """A number that is read from the tensor `anchor` at run time.

    Its kind is "input" for the size of a model input's dimension, "size" for that of another
    tensor's dimension, and "element" for an element of an integer tensor. `tile_sizes.py` has those
    of the kind "tile".
    """

    def __init__(
        self, anchor: Anchor, index: int, kind: Literal["input", "size", "element", "tile"]
    ) -> None:
        self.anchor = anchor
        self.index = index
        self.kind = kind
        self.anchors = (anchor,)
        self.text = f"{anchor.name}{_SYMBOL_SUFFIXES[kind]}[{index}]"
        self.low = -math.inf if kind == "element" else 0
        self.high = math.inf
        anchor.anchored.add(kind)

    @property
    def count(self) -> Count | None:
        """The Count whose total size this symbol is, if it is one."""
        is_first_size = self.kind == "size" and self.index == 0 and type(self) is Symbol
        return self.anchor.count if is_first_size else None

    def never_negative(self) -> Expr:
        """Record that this element is 0 or more, and return it as a Dim."""
        self.low = 0
        return self.dim


class Share(Symbol):
    """The length of one block of a Count that is split `ways` ways.

    With `before`, it is the total length of the earlier blocks, and so the block's offset.
    """

    def __init__(self, total: Symbol, ways: int, block: int, before: bool = False) -> None:
        super().__init__(total.anchor, 0, "size")
        self.total = total
        self.ways = ways
        self.block = block
        self.before = before
        relation = "before" if before else "in"
        self.text = f"{total.text}{{{relation} {block}/{ways}}}"


class Call(Atom):
    """A function of two sizes that could not be simplified."""

    def __init__(
        self, function: Literal["div", "min", "max", "broadcast"], left: Dim, right: Dim
    ) -> None:
        self.function = function
        self.left = left
        self.right = right
        self.text = f"{function}({left}, {right})"
        # Where sizes are built from one another, the text would double in length at each op.
        if len(self.text) > _LONGEST_TEXT:
            digest = hashlib.blake2s(self.text.encode(errors="replace"), digest_size=10)
            self.text = f"size_{digest.hexdigest()}"
        self.symbols = tuple(dict.fromkeys(symbols((left, right))))
        self.anchors = tuple(symbol.anchor for symbol in self.symbols)
        self.low, self.high = self.bounds(interval(left), interval(right))

    def bounds(self, left: tuple[float, float], right: tuple[float, float]) -> tuple[float, float]:
        """The bounds of the result, given the bounds of the two arguments."""
        left_low, left_high = left
        right_low, right_high = right
        if self.function == "div":
            if left_low >= 0 and right_low >= 0:
                return 0, left_high
            magnitude = max(-left_low, left_high)
            return -magnitude, magnitude
        if self.function == "broadcast":
            return min(left_low, right_low), max(left_high, right_high)
        pick = min if self.function == "min" else max
        return pick(left_low, right_low), pick(left_high, right_high)


Monomial: TypeAlias = tuple[Atom, ...]  # a product of atoms, sorted by their text
Term: TypeAlias = tuple[Monomial, int]  # a monomial and its coefficient


class Expr:
    """A polynomial that is not a plain integer. Its terms are sorted, the leading one last."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _collect([*self.terms, *terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        return _collect(
            (_ordered(atoms + other_atoms), scale * other_scale)
            for atoms, scale in self.terms
            for other_atoms, other_scale in terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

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
        def term_text(atoms: Monomial, scale: int) -> str:
            factors = [atom.text for atom in atoms]
            if scale != 1 or not atoms:
                factors.insert(0, str(scale))
            return "*".join(factors)

        return "+".join(term_text(*term) for term in reversed(self.terms)).replace("+-", "-")


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
Sample: TypeAlias = Mapping[Symbol, int]  # a number for each symbol


def terms(dim: Dim) -> tuple[Term, ...]:
    """The terms of a polynomial. An integer has one with no atoms, and 0 has none."""
    if isinstance(dim, Expr):
        return dim.terms
    return (((), dim),) if dim else ()


def _ordered(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.text))


def _collect(summands: Iterable[Term]) -> Dim:
    """The sum of these terms, in normal form."""
    scales: dict[Monomial, int] = {}
    for atoms, scale in summands:
        scales[atoms] = scales.get(atoms, 0) + scale
    kept = [(atoms, scale) for atoms, scale in scales.items() if scale]
    if not any(atoms for atoms, _ in kept):
        return scales.get((), 0)
    kept.sort(key=lambda term: (len(term[0]), [atom.text for atom in term[0]]))
    return Expr(tuple(kept))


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
        result = result + step
        dividend = dividend - step * divisor
    return result


def common_divisor(a: Dim, b: Dim) -> Dim:
    """A large common divisor: either size if it divides the other, else what all terms share."""
    for small, large in ((a, b), (b, a)):
        if quotient(large, small) is not None:
            return small
    all_terms = [*terms(a), *terms(b)]
    shared_atoms = set.intersection(*(set(atoms) for atoms, _ in all_terms))
    shared_scale = math.gcd(*(scale for _, scale in all_terms))
    return _collect([(_ordered(shared_atoms), shared_scale)])


def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    exact = quotient(dividend, divisor)
    if exact is not None:
        return exact
    if not isinstance(divisor, int) or divisor < 1:
        return Call("div", dividend, divisor).dim

    # Take out what divides evenly: (5x + 7) // 4 is x + 1 + (x + 3) // 4.
    even = _collect((atoms, scale // divisor) for atoms, scale in terms(dividend))
    rest = dividend - even * divisor
    if isinstance(rest, int):
        return even

    # Cancel a common factor: (2x + 1) // 4 is x // 2.
    common = math.gcd(divisor, *(scale for atoms, scale in rest.terms if atoms))
    rest = _collect((atoms, scale // common) for atoms, scale in rest.terms)
    divisor //= common

    # Merge nested divisions: (x // 2 + 1) // 3 is (x + 2) // 6.
    leading = _collect(terms(rest)[-1:])
    inner = _as_atom(leading)
    if isinstance(inner, Call) and inner.function == "div":
        inner_divisor = inner.right
        if isinstance(inner_divisor, int) and inner_divisor > 0:
            offset = rest - leading
            return even + (inner.left + offset * inner_divisor) // (inner_divisor * divisor)
    return even + Call("div", rest, divisor).dim


def ceil_divide(dividend: Dim, divisor: int) -> Dim:
    return (dividend + (divisor - 1)) // divisor


def interval(dim: Dim, largest: float = math.inf) -> tuple[float, float]:
    """Bounds on `dim` for all values of its symbols up to `largest` in magnitude."""
    low: float = 0
    high: float = 0
    for atoms, scale in terms(dim):
        ends: list[float] = [scale]
        for atom in atoms:
            bounds = (atom.low, atom.high) if largest == math.inf else _bounds(atom, largest)
            # 0 times infinity would be NaN.
            ends = [end * bound if end and bound else 0 for end in ends for bound in bounds]
        low += min(ends)
        high += max(ends)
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
    # A subtracted minimum, or an added maximum, is bounded by either of its arguments.
    for atoms, scale in terms(gap):
        call = atoms[0] if len(atoms) == 1 else None
        if isinstance(call, Call) and call.function == ("max" if scale > 0 else "min"):
            gaps = (gap + (side - call.dim) * scale for side in (call.left, call.right))
            return any(interval(bounded)[0] >= 0 for bounded in gaps)
    return False


def minimum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    if at_most(a, b):
        return a
    if at_most(b, a):
        return b
    return Call("min", *sorted((a, b), key=str)).dim


def maximum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    if at_most(a, b):
        return b
    if at_most(b, a):
        return a
    return Call("max", *sorted((a, b), key=str)).dim


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def distance(a: Dim, b: Dim) -> Dim:
    return maximum(a - b, b - a)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size to which two compatible sizes broadcast: the one that is not 1."""
    for first, second in ((a, b), (b, a)):
        is_fixed = isinstance(first, int) and first != 1
        if second == 1 or is_fixed or broadcast_sizes(second) <= broadcast_sizes(first):
            return first
    return Call("broadcast", *sorted((a, b), key=str)).dim


@functools.lru_cache(maxsize=1 << 14)
def broadcast_sizes(dim: Dim) -> frozenset[Dim]:
    """The sizes that were broadcast to give `dim`, or just `dim` if it is no broadcast."""
    call = _as_atom(dim)
    if isinstance(call, Call) and call.function == "broadcast":
        return broadcast_sizes(call.left) | broadcast_sizes(call.right)
    return frozenset([dim])


_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "div": lambda a, b: a // b if b != 0 else 0,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def substitute(dim: Dim, meaning: Callable[[Symbol], Dim]) -> Dim:
    """`dim` with each symbol replaced by `meaning(symbol)`, and simplified."""
    return dim if isinstance(dim, int) else substitution(meaning)(dim)


def substitution(meaning: Callable[[Symbol], Dim]) -> Callable[[Dim], Dim]:
    """`substitute` for many sizes. A `Call` that several of them share is simplified once."""
    known: dict[Atom, Dim] = {}

    def of_atom(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return meaning(atom)
        assert isinstance(atom, Call)
        if atom not in known:
            known[atom] = _FUNCTIONS[atom.function](of_dim(atom.left), of_dim(atom.right))
        return known[atom]

    def of_dim(inner: Dim) -> Dim:
        return total(product(map(of_atom, atoms)) * scale for atoms, scale in terms(inner))

    return of_dim


def evaluate(dim: Dim, sample: Sample) -> int:
    """The number that `dim` is for a sample of the input sizes."""
    result = substitute(dim, lambda symbol: sample.get(symbol, UNSAMPLED_SIZE))
    assert isinstance(result, int)
    return result


def symbols(dims: Iterable[object]) -> Iterator[Symbol]:
    """The symbols in these sizes, with repeats. Items that are no Dims are skipped."""
    for dim in dims:
        if isinstance(dim, Expr):
            for atom in (atom for atoms, _ in dim.terms for atom in atoms):
                if isinstance(atom, Call):
                    yield from atom.symbols
                elif isinstance(atom, Symbol):
                    yield atom


def _as_atom(dim: Dim) -> Atom | None:
    if not isinstance(dim, Expr) or len(dim.terms) != 1:
        return None
    atoms, scale = dim.terms[0]
    return atoms[0] if scale == 1 and len(atoms) == 1 else None


def as_symbol(dim: Dim) -> Symbol | None:
    """The symbol that `dim` consists of, if it is nothing else."""
    atom = _as_atom(dim)
    return atom if isinstance(atom, Symbol) else None


def count_of(dim: Dim) -> Count | None:
    """The Count that `dim` is the total size of, if it is one."""
    symbol = as_symbol(dim)
    return symbol.count if symbol else None


def have_same_cause(a: Dim, b: Dim) -> bool:
    """Whether both sizes are counts with the same cause, and so are equal block by block."""
    first = count_of(a)
    second = count_of(b)
    if first is None or second is None:
        return False
    return first.cause is not None and first.cause == second.cause


def from_inputs(dims: Iterable[Dim]) -> bool:
    """Whether these sizes follow from the sizes of the inputs alone."""
    return all(symbol.kind == "input" for symbol in symbols(dims))


def static(shape: Iterable[Dim]) -> list[int | None]:
    """The shape as TensorFlow would state it, with None for each dynamic size."""
    return [size if isinstance(size, int) else None for size in shape]


def are_compatible(given: Sequence[int | None], shape: Sequence[int | None]) -> bool:
    """Whether two static shapes have the same rank, and agree wherever both have a size."""
    return len(given) == len(shape) and all(
        one is None or other is None or one == other
        for one, other in zip(given, shape, strict=True)
    )
