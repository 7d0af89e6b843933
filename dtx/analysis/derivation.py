"""What the graph says of the sizes that are read at run time, and of its loops' turns. Only costs rely on this.

Each such size is restated in the inputs' sizes, the turn that each loop is at, and the few that only data decide.
"""

import functools
import itertools
import math
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dtx.ir import HANDLES, INDICES, Dim, DType, Graph, Node, Shape, Value, dims, traversal
from dtx.ir.dims import Anchor, Atom, Call, Symbol
from dtx.rules import Trait, has
from dtx.rules.factors import Factors
from dtx.rules.inference.folding import fold
from dtx.rules.inference.loops import margins
from dtx.rules.ops.lists import length_after, stacked_length

_MOST_ELEMENTS = 16  # of an integer tensor that may hold sizes or counters
_MOST_ATOMS = 48  # a longer formula is some computation rather than a size
_NO_BOUND = (
    10**6
)  # turns; a loop that has another test and allows more than this is not meant to get there
_AMOUNT = "amount"

Numbers = dict[Hashable, Dim]  # of one tensor: its sizes, its elements, and its amount


@dataclass(frozen=True)
class TripCount:
    index: Symbol  # the turn that the loop is at, from 0
    count: Symbol
    most: Dim | None = None  # where a counter ends it
    is_exact: bool = False  # nothing else can


@dataclass
class Derivation:
    meanings: dict[Symbol, Dim] = field(default_factory=dict)
    amounts: dict[Value, Dim] = field(
        default_factory=dict
    )  # a list's items, or the elements if the rank is unknown
    loops: dict[Node, TripCount] = field(default_factory=dict)
    branches: set[Node] = field(default_factory=set)  # those on whose choice a cost can depend
    choices: dict[Symbol, tuple[Node, list[Dim]]] = field(
        default_factory=dict
    )  # a branch's result, on each side
    unknowns: dict[Symbol, Value] = field(
        default_factory=dict
    )  # a size, an element or the amount of this tensor
    tensors: list[Value] = field(
        default_factory=list
    )  # all whose extent does not follow from the inputs

    def resolve(self, dim: Dim) -> Dim:
        return dims.substitute(
            dim,
            lambda each: self.resolve(self.meanings[each]) if each in self.meanings else each.dim,
        )

    def extent(self, value: Value) -> Shape:
        """The shape of a tensor, or else its amount."""
        return tuple(
            map(self.resolve, (self.amounts[value],) if value in self.amounts else value.dims)
        )

    def behind(self, sizes: Iterable[Dim]) -> set[Symbol]:
        """Every symbol that their numbers depend on, however indirectly."""
        through: dict[Symbol, Dim] = {each.index: each.count.dim for each in self.loops.values()}
        through |= {each.count: each.most or 0 for each in self.loops.values()}

        def following(symbol: Symbol) -> Iterator[Symbol]:
            sides = self.choices[symbol][1] if symbol in self.choices else ()
            return dims.symbols([self.meanings.get(symbol), through.get(symbol), *sides])

        return traversal.reachable(dims.symbols(sizes), following)


def derive(graph: Graph, factors: Mapping[Node, Factors]) -> Derivation:
    deriver = _Deriver(factors)
    for value in graph.args:
        deriver.admit(value)
    deriver.graph(graph)
    found = deriver.found
    for loop, (
        tests,
        inner,
    ) in deriver.conditions.items():  # Only now are the counters of outer loops known.
        found.loops[loop] = _bounded(found, found.loops[loop], tests, inner)
    extents = {value: found.extent(value) for value in deriver.values}
    found.tensors = [value for value, extent in extents.items() if not dims.from_inputs(extent)]
    named, bounds = (
        {value.name: value for value in deriver.values},
        (each.most or 0 for each in found.loops.values()),
    )
    symbols = found.behind([*bounds, *(size for value in found.tensors for size in extents[value])])
    found.branches |= {branch for symbol, (branch, _) in found.choices.items() if symbol in symbols}
    free = symbols - found.meanings.keys() - found.choices.keys()
    for symbol in sorted(free, key=lambda each: each.text):
        if symbol.kind != "input" and symbol.anchor.name in named:
            found.unknowns[symbol] = named[symbol.anchor.name]
    return found


def _stand_in(name: str) -> Anchor:
    """A symbol marks its anchor as one that devices must keep, so those made here have one of their own."""
    return Value(name, DType.int64)


class _Deriver:
    def __init__(self, factors: Mapping[Node, Factors]) -> None:
        self.found, self._factors = Derivation(), factors
        self.values: list[Value] = []
        self.conditions: dict[
            Node, tuple[list[Dim | None], set[str]]
        ] = {}  # with the names made in the loop
        self._elements: dict[Value, list[Dim]] = {}
        self._counts: dict[Dim, int] = {}  # in the order of the run
        self._causes: dict[Hashable, Dim] = {}

    def graph(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.is_loop:
                self._loop(node)
            elif node.regions:
                self._branches(node)
            else:
                self._op(node)

    def admit(
        self, value: Value, elements: Sequence[Dim | None] = (), amount: Dim | None = None
    ) -> None:
        """Whatever is not known of a tensor gets a symbol."""
        self.values.append(value)
        if value.count:
            self._counts[value.dims[0]] = len(self._counts)
            self._unify(
                self._causes.setdefault(value.count.cause or value, value.dims[0]), value.dims[0]
            )
        found, anchor = self.found, _stand_in(value.name)
        is_list = value.list_length is not None or (
            value.dtype == DType.variant and value.held not in (None, *HANDLES)
        )
        if is_list or (value.shape is None and value.dtype not in HANDLES):
            known = amount if value.list_length is None else value.list_length
            found.amounts[value] = Symbol(anchor, 0, "size").dim if known is None else known
        if (count := _counted_elements(value)) is None:
            return
        given = [None] * count if value.constant is None else value.constant.ravel().tolist()
        given = [
            None if any(each.anchor is value for each in dims.symbols([item])) else item
            for item in given
        ]
        derived = (each if each is not None and _is_short(each) else None for each in elements)
        items = (b if a is None else a for a, b in zip(given, list(derived) or given, strict=True))
        self._elements[value] = [
            Symbol(anchor, at, "element").dim if item is None else found.resolve(item)
            for at, item in enumerate(items)
        ]
        if "element" in value.anchored:
            found.meanings |= {
                Symbol(value, at, "element"): item for at, item in enumerate(self._elements[value])
            }

    def _op(self, node: Node) -> None:
        folded = []
        if any(_counted_elements(value) and not value.is_known for value in node.outputs):
            folded = fold(replace(node, inputs=list(map(self._with_elements, node.inputs))))
        amounts = [self.found.amounts.get(value) for value in node.inputs]
        for at, value in enumerate(node.outputs):
            array = folded[at] if at < len(folded) else None
            amount = amounts[0] if has(node, Trait.KEEPS_ELEMENTS) else None
            if value.dtype == DType.variant:
                amount = length_after(
                    node, amounts, [self._elements.get(each, []) for each in node.inputs]
                )
            self.admit(value, () if array is None else array.ravel().tolist(), amount)
            for dim, size in enumerate(value.dims):
                own = dims.as_symbol(size)
                if (
                    own
                    and own.anchor is value
                    and (meaning := self._size(node, at, dim, amounts)) is not None
                ):
                    self.found.meanings |= {own: meaning} if _is_short(meaning) else {}
        for at, dim, leads, stretches in (
            self._factors[node].misaligned if node in self._factors else ()
        ):
            if not stretches:
                self._unify(node.inputs[at].dims[dim], leads[0])

    def _unify(self, *equal: Dim) -> None:
        """Of two sizes that must be equal, the later count is the other."""
        sizes = sorted(
            {*map(self.found.resolve, equal)}, key=lambda size: self._counts.get(size, -1)
        )
        if (
            len(sizes) < 2
            or sizes[1] not in self._counts
            or not (later := dims.as_symbol(sizes[1]))
        ):
            return
        if all(
            self._counts.get(each.dim, -1) < self._counts[sizes[1]]
            for each in self.found.behind(sizes[:1])
        ):
            self.found.meanings[later] = sizes[0]

    def _with_elements(self, value: Value) -> Value:
        if value not in self._elements:
            return value
        elements = np.array(self._elements[value], object).reshape(value.static_shape)  # type: ignore[arg-type]
        return replace(value, constant=elements)

    def _size(self, node: Node, result: int, dim: int, amounts: Sequence[Dim | None]) -> Dim | None:
        """Sizes that depend on data and meet in an op are equal, or one is stretched to the other."""
        if (factors := self._factors.get(node)) is None:
            return None
        if dim == 0 and (count := node.outputs[result].count):
            return self.found.resolve(count.usual) if count.is_derived else None
        labels = next((use.labels for use in factors.results[result] if use.dim == dim), None)
        sizes = [
            dims.product(use.sizes)
            for uses in factors.operands
            for use in uses or ()
            if use.labels == labels
        ]
        if not sizes:
            return stacked_length(node, amounts)
        return functools.reduce(dims.maximum, map(self.found.resolve, sizes))

    def _numbers(self, value: Value) -> Numbers:
        numbers: Numbers = {("size", dim): size for dim, size in enumerate(value.dims)}
        numbers |= {("element", at): item for at, item in enumerate(self._elements.get(value, ()))}
        return numbers | (
            {_AMOUNT: self.found.amounts[value]} if value in self.found.amounts else {}
        )

    def _open(self, value: Value) -> dict[Hashable, Symbol]:
        """The numbers of a tensor that are symbols of its own."""
        symbols = {key: dims.as_symbol(number) for key, number in self._numbers(value).items()}
        return {
            key: each for key, each in symbols.items() if each and each.anchor.name == value.name
        }

    def _number(self, value: Value, key: Hashable) -> Dim | None:
        """A tensor of known rank may become one whose rank is not known."""
        number = self._numbers(value).get(key, dims.product(value.dims) if key == _AMOUNT else None)
        return None if number is None else self.found.resolve(number)

    def _branches(self, node: Node) -> None:
        for region in node.regions:
            self.graph(region)
        ops = [
            each for region in node.regions for each in region.walk() if not has(each, Trait.CHECKS)
        ]
        touched = (
            *node.outputs,
            *(value for each in ops if not each.is_copy for value in each.inputs),
        )
        is_guard = has(
            node.inputs[0].producer, Trait.ASKS_HOST
        )  # Costs are those of a call that fetches all outputs.
        if not is_guard and any(
            (value.rank or value.shape is None) and not value.is_known for value in touched
        ):
            self.found.branches.add(node)
        for at, value in enumerate(node.outputs):
            self.admit(value)
            for key, symbol in self._open(value).items():
                sides = [self._number(region.results[at], key) for region in node.regions]
                self.found.choices[symbol] = node, [side or 0 for side in sides]

    def _loop(self, node: Node) -> None:
        (condition, body), meanings, start = node.regions, self.found.meanings, len(self.values)
        index, count = (
            Symbol(_stand_in(f"{node.name} {role}"), 0, "size") for role in ("turn", "turns")
        )
        turns = TripCount(index, count)
        self.found.loops[node] = turns
        for value in body.args:
            self.admit(value)
        self.graph(body)
        carried = {symbol for value in body.args for symbol in self._open(value).values()}
        courses, inner = {}, {each.name for each in self.values[start:]}
        for entry, value, result in zip(node.inputs, body.args, body.results, strict=True):
            for key, symbol in self._open(value).items():
                first, following = self._number(entry, key), self._number(result, key)
                if first is not None and following is not None:
                    courses[symbol] = self._course(symbol, first, following, index, carried, inner)
        meanings |= {symbol: course for symbol, course in courses.items() if course is not None}
        for value, twin in zip(condition.args, body.args, strict=True):
            self.admit(value)
            meanings |= {
                symbol: self._numbers(twin)[key] for key, symbol in self._open(value).items()
            }
        self.graph(condition)
        tests = margins(
            condition.results[0], lambda value: next(iter(self._elements.get(value, ())), None)
        )
        self.conditions[node] = list(tests), {each.name for each in self.values[start:]}
        for value, twin in zip(node.outputs, body.args, strict=True):
            self.admit(value)
            for key, symbol in self._open(value).items():
                inside = self._number(twin, key)
                # What goes its own way inside is unknown afterwards too. The first result has no name to state it by.
                if inside is not None and (
                    dims.as_symbol(inside) not in carried or value.name == node.name
                ):
                    meanings[symbol] = _at(inside, index, count.dim)

    def _course(
        self,
        own: Symbol,
        first: Dim,
        following: Dim,
        index: Symbol,
        carried: set[Symbol],
        inner: Container[str],
    ) -> Dim | None:
        """A carried number in each turn, if every turn adds to it, or replaces it, whatever the turns before did.

        Data in the loop may decide what is added, since means add up. The last of several values is not their mean.
        """
        if carried.isdisjoint(self.found.behind([following - own.dim])):
            return first + (following - own.dim) * index.dim
        if all(each.anchor.name not in inner for each in self.found.behind([following])):
            return first + (following - first) * dims.minimum(index.dim, 1)
        return None


def _bounded(
    found: Derivation, turns: TripCount, tests: Sequence[Dim | None], inner: Container[str]
) -> TripCount:
    """Each test holds while it is above 0. One that falls by the same amount in every turn is a counter."""
    bounds = []
    for test in (found.resolve(test) for test in tests if test is not None):
        first = _at(test, turns.index, 0)
        step = dims.quotient(first - test, turns.index.dim)
        given = (
            each.kind != "element" and each.anchor.name not in inner
            for each in dims.symbols([test])
        )
        if (
            step
            and dims.at_most(0, step)
            and all(given)
            and turns.count not in found.behind([first, step])
        ):
            bounds.append(dims.maximum((first + step - 1) // step, 0))
    most, is_exact = (
        functools.reduce(dims.minimum, bounds) if bounds else None,
        len(bounds) == len(tests),
    )
    if most is None or (not is_exact and dims.at_most(_NO_BOUND, most)):
        return turns
    return replace(turns, most=most, is_exact=is_exact)


def _is_short(dim: Dim) -> bool:
    def atoms(each: Dim) -> Iterator[Atom]:
        for atom in (atom for factors, _ in dims.terms(each) for atom in factors):
            yield atom
            yield from (
                itertools.chain(atoms(atom.left), atoms(atom.right))
                if isinstance(atom, Call)
                else ()
            )

    return next(itertools.islice(atoms(dim), _MOST_ATOMS, None), None) is None


def _counted_elements(value: Value) -> int | None:
    sizes = [size for size in value.dims if isinstance(size, int)]
    is_static = value.dtype in INDICES and tuple(sizes) == value.shape
    return math.prod(sizes) if is_static and math.prod(sizes) <= _MOST_ELEMENTS else None


def _at(dim: Dim, index: Symbol, turn: Dim) -> Dim:
    return dims.substitute(dim, lambda each: turn if each == index else each.dim)
