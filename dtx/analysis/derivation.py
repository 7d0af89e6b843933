"""Derives formulas for the sizes that are read at run time, and for the trip counts of loops.

Costs need a number for every size. So each run-time size is rewritten in terms of the inputs'
sizes, the current iteration of each loop, and the few unknowns that only data decides. Only the
cost model uses these formulas, so unlike the IR's shapes they may be approximate.

Three kinds of number are tracked for a tensor: the sizes of its dimensions, its elements if it is a
small integer tensor, and its *flat size* if no shape describes it. The flat size of a list is its
length, and that of a tensor of unknown rank is its number of elements.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dtx.analysis.trip_counts import LoopCondition, Recurrence, TripCount
from dtx.ir import HANDLES, INDICES, Dim, DType, Graph, Node, Shape, Value, dims, traversal
from dtx.ir.dims import Anchor, Atom, Call, Symbol
from dtx.rules import Trait, has
from dtx.rules.factors import Factors
from dtx.rules.inference.folding import fold
from dtx.rules.inference.loops import margins
from dtx.rules.ops.lists import list_length_after, stacked_length

_MAX_ELEMENTS = 16  # of an integer tensor that may hold sizes or counters
_MAX_ATOMS = 48  # a longer formula is some computation rather than a size

# Names one of a tensor's numbers: ("size", dim), ("element", position) or _FLAT_SIZE.
_Key = tuple[str, int]
_FLAT_SIZE = ("flat size", 0)


@dataclass
class SizeFormulas:
    """The formulas for one function."""

    # The formula for each symbol that has one.
    formulas: dict[Symbol, Dim] = field(default_factory=dict)
    # The flat size of each list and each tensor of unknown rank.
    flat_sizes: dict[Value, Dim] = field(default_factory=dict)
    loops: dict[Node, TripCount] = field(default_factory=dict)
    # The `If` and `Case` nodes whose choice can change a cost.
    branches: set[Node] = field(default_factory=set)
    # For each symbol that is a result of an `If` or `Case`: that node, and each region's formula.
    branch_results: dict[Symbol, tuple[Node, list[Dim]]] = field(default_factory=dict)
    # The symbols that only data decides, each with the tensor whose number it is.
    unknowns: dict[Symbol, Value] = field(default_factory=dict)
    # The tensors whose extent does not follow from the inputs' sizes.
    dynamic_tensors: list[Value] = field(default_factory=list)
    _loop_by_symbol: dict[Symbol, Node] = field(default_factory=dict)

    def add_loop(self, loop: Node, trips: TripCount) -> None:
        self.loops[loop] = trips
        self._loop_by_symbol[trips.index] = loop
        self._loop_by_symbol[trips.count] = loop

    def resolve(self, dim: Dim) -> Dim:
        """Replace symbols by their formulas, until only those without one are left."""

        def formula(symbol: Symbol) -> Dim:
            return self.resolve(self.formulas[symbol]) if symbol in self.formulas else symbol.dim

        return dims.substitute(dim, formula)

    def extent(self, value: Value) -> Shape:
        """The resolved shape of a tensor. If it has a flat size, that is its only dimension."""
        sizes = (self.flat_sizes[value],) if value in self.flat_sizes else value.dims
        return tuple(map(self.resolve, sizes))

    def dependencies(self, sizes: Iterable[Dim]) -> set[Symbol]:
        """All the symbols on which these sizes depend, directly or indirectly."""
        return traversal.reachable(dims.symbols(sizes), self._direct_dependencies)

    def _direct_dependencies(self, symbol: Symbol) -> Iterator[Symbol]:
        formulas = [self.formulas.get(symbol)]
        if symbol in self._loop_by_symbol:
            trips = self.loops[self._loop_by_symbol[symbol]]
            formulas.append(trips.count.dim if symbol == trips.index else trips.bound)
        if symbol in self.branch_results:
            _, alternatives = self.branch_results[symbol]
            formulas += alternatives
        return dims.symbols(formulas)


def derive_size_formulas(graph: Graph, factors: Mapping[Node, Factors]) -> SizeFormulas:
    """Derive the formulas for a function's graph, whose shapes have been inferred."""
    deriver = _Deriver(factors)
    for value in graph.args:
        deriver.add_tensor(value)
    deriver.visit(graph)
    derivation = deriver.derivation
    # Bounds come last, since that of an inner loop may depend on the counter of an outer one.
    for loop, condition in deriver.conditions.items():
        derivation.loops[loop] = condition.with_bound(derivation.loops[loop], derivation)
    _find_unknowns(derivation, deriver.values)
    return derivation


def _find_unknowns(derivation: SizeFormulas, values: list[Value]) -> None:
    """List the tensors, branches and unknowns through which data can change a cost."""
    extents = {value: derivation.extent(value) for value in values}
    derivation.dynamic_tensors = [
        value for value in extents if not dims.from_inputs(extents[value])
    ]
    bounds = [trips.bound for trips in derivation.loops.values() if trips.bound is not None]
    sizes = [size for value in derivation.dynamic_tensors for size in extents[value]]
    relevant = derivation.dependencies([*bounds, *sizes])
    for symbol, (branch, _) in derivation.branch_results.items():
        if symbol in relevant:
            derivation.branches.add(branch)
    values_by_name = {value.name: value for value in values}
    without_formula = relevant - derivation.formulas.keys() - derivation.branch_results.keys()
    for symbol in sorted(without_formula, key=lambda symbol: symbol.text):
        if symbol.kind != "input" and symbol.anchor.name in values_by_name:
            derivation.unknowns[symbol] = values_by_name[symbol.anchor.name]


class _Deriver:
    """Walks a graph once, and fills in a Derivation."""

    def __init__(self, factors: Mapping[Node, Factors]) -> None:
        self.derivation = SizeFormulas()
        self.values: list[Value] = []  # all tensors so far
        self.conditions: dict[Node, LoopCondition] = {}
        self._factors = factors
        self._elements: dict[Value, list[Dim]] = {}
        # A count is a first dimension that data decides. They are numbered in the order of the run.
        self._count_order: dict[Dim, int] = {}
        self._count_by_cause: dict[Hashable, Dim] = {}

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.is_loop:
                self._visit_loop(node)
            elif node.regions:
                self._visit_branches(node)
            else:
                self._visit_op(node)

    def add_tensor(
        self, value: Value, elements: Sequence[Dim | None] = (), flat_size: Dim | None = None
    ) -> None:
        """Record a tensor's numbers. Each that has no formula gets a symbol of its own."""
        self.values.append(value)
        if value.count:
            size = value.dims[0]
            self._count_order[size] = len(self._count_order)
            first_with_cause = self._count_by_cause.setdefault(value.count.cause or value, size)
            self._unify_counts(first_with_cause, size)
        if _has_flat_size(value):
            if value.list_length is not None:
                flat_size = value.list_length
            if flat_size is None:
                flat_size = Symbol(_detached_anchor(value.name), 0, "size").dim
            self.derivation.flat_sizes[value] = flat_size
        length = _tracked_elements(value)
        if length is not None:
            self._add_elements(value, list(elements) or [None] * length)

    def _add_elements(self, value: Value, derived: Sequence[Dim | None]) -> None:
        """Take each element from shape inference, or else from `derived`, or else as unknown."""
        folded = [None] * len(derived)
        if value.constant is not None:
            folded = value.constant.ravel().tolist()
        # One anchor for all elements, since a guess names a tensor's elements together.
        anchor = _detached_anchor(value.name)
        elements = []
        for position, (element, formula) in enumerate(zip(folded, derived, strict=True)):
            is_read_from_itself = any(symbol.anchor is value for symbol in dims.symbols([element]))
            if element is not None and not is_read_from_itself:
                elements.append(self.derivation.resolve(element))
            elif formula is not None and _is_short(formula):
                elements.append(self.derivation.resolve(formula))
            else:
                elements.append(Symbol(anchor, position, "element").dim)
        self._elements[value] = elements
        if "element" in value.anchored:
            for position, formula in enumerate(elements):
                self.derivation.formulas[Symbol(value, position, "element")] = formula

    def _unify_counts(self, a: Dim, b: Dim) -> None:
        """Of two sizes that must be equal, define the later count as the other size."""

        def order(size: Dim) -> int:
            return self._count_order.get(size, -1)

        distinct = {self.derivation.resolve(a), self.derivation.resolve(b)}
        if len(distinct) < 2:
            return
        earlier, later = sorted(distinct, key=order)
        symbol = dims.as_symbol(later)
        if later not in self._count_order or symbol is None:
            return
        # A formula may use only earlier counts, or else it could be circular.
        if all(order(used.dim) < order(later) for used in self.derivation.dependencies([earlier])):
            self.derivation.formulas[symbol] = earlier

    def _visit_op(self, node: Node) -> None:
        folded = []
        if any(_tracked_elements(value) and not value.is_known for value in node.outputs):
            operands = [self._as_constant(operand) for operand in node.inputs]
            folded = fold(replace(node, inputs=operands))
        flat_sizes = [self.derivation.flat_sizes.get(operand) for operand in node.inputs]
        for position, value in enumerate(node.outputs):
            array = folded[position] if position < len(folded) else None
            elements = () if array is None else array.ravel().tolist()
            self.add_tensor(value, elements, self._flat_size_of_result(node, value, flat_sizes))
            for dim, size in enumerate(value.dims):
                symbol = dims.as_symbol(size)
                if symbol and symbol.anchor is value:
                    formula = self._size_of_result(node, position, dim, flat_sizes)
                    if formula is not None and _is_short(formula):
                        self.derivation.formulas[symbol] = formula
        if node in self._factors:
            for position, dim, label_sizes, may_broadcast in self._factors[node].misaligned:
                if not may_broadcast:
                    self._unify_counts(node.inputs[position].dims[dim], label_sizes[0])

    def _as_constant(self, value: Value) -> Value:
        """A copy of a tensor with its formulas as its elements, so that its users can be folded."""
        if value not in self._elements:
            return value
        elements = np.array(self._elements[value], object)
        return replace(value, constant=elements.reshape(value.static_shape))  # type: ignore[arg-type]

    def _flat_size_of_result(
        self, node: Node, result: Value, flat_sizes: list[Dim | None]
    ) -> Dim | None:
        if result.dtype == DType.variant:
            elements = [self._elements.get(operand, []) for operand in node.inputs]
            return list_length_after(node, flat_sizes, elements)
        return flat_sizes[0] if has(node, Trait.KEEPS_ELEMENTS) else None

    def _size_of_result(
        self, node: Node, position: int, dim: int, flat_sizes: Sequence[Dim | None]
    ) -> Dim | None:
        """A formula for a result's dimension that shape inference left to be read at run time."""
        factors = self._factors.get(node)
        if factors is None:
            return None
        count = node.outputs[position].count
        if dim == 0 and count:
            return self.derivation.resolve(count.usual) if count.is_derived else None
        labels = next((use.labels for use in factors.results[position] if use.dim == dim), None)
        operand_dims = [use for uses in factors.operands if uses for use in uses]
        sizes = [dims.product(use.sizes) for use in operand_dims if use.labels == labels]
        if not sizes:
            return stacked_length(node, flat_sizes)
        # Sizes with the same labels are equal, or else one is broadcast to the other.
        return functools.reduce(dims.maximum, map(self.derivation.resolve, sizes))

    def _visit_branches(self, node: Node) -> None:
        for region in node.regions:
            self.visit(region)
        if _choice_changes_costs(node):
            self.derivation.branches.add(node)
        for position, value in enumerate(node.outputs):
            self.add_tensor(value)
            for key, symbol in self._own_symbols(value).items():
                formulas = [self._number(region.results[position], key) for region in node.regions]
                alternatives = [0 if formula is None else formula for formula in formulas]
                self.derivation.branch_results[symbol] = (node, alternatives)

    def _visit_loop(self, loop: Node) -> None:
        condition, body = loop.regions
        start = len(self.values)

        def inner_names() -> set[str]:
            return {value.name for value in self.values[start:]}

        trips = TripCount(
            index=Symbol(_detached_anchor(f"{loop.name} iteration"), 0, "size"),
            count=Symbol(_detached_anchor(f"{loop.name} iterations"), 0, "size"),
        )
        self.derivation.add_loop(loop, trips)
        for value in body.args:
            self.add_tensor(value)
        self.visit(body)
        carried = {symbol for value in body.args for symbol in self._own_symbols(value).values()}
        self._solve_recurrences(loop, trips, carried, inner_names())

        for value, body_arg in zip(condition.args, body.args, strict=True):
            self.add_tensor(value)
            for key, symbol in self._own_symbols(value).items():
                self.derivation.formulas[symbol] = self._numbers(body_arg)[key]
        self.visit(condition)
        tests = margins(condition.results[0], self._first_element)
        self.conditions[loop] = LoopCondition(list(tests), inner_names())
        self._add_loop_results(loop, trips, carried)

    def _solve_recurrences(
        self, loop: Node, trips: TripCount, carried: set[Symbol], inner_names: set[str]
    ) -> None:
        """Give the numbers that a loop carries their formulas in the loop's index."""
        _, body = loop.regions
        formulas = {}  # They are added together, so that none is solved in terms of another.
        for operand, arg, result in zip(loop.inputs, body.args, body.results, strict=True):
            for key, symbol in self._own_symbols(arg).items():
                initial = self._number(operand, key)
                following = self._number(result, key)
                if initial is None or following is None:
                    continue
                recurrence = Recurrence(symbol, initial, following)
                formula = recurrence.closed_form(trips.index, carried, inner_names, self.derivation)
                if formula is not None:
                    formulas[symbol] = formula
        self.derivation.formulas |= formulas

    def _add_loop_results(self, loop: Node, trips: TripCount, carried: set[Symbol]) -> None:
        _, body = loop.regions
        for value, body_arg in zip(loop.outputs, body.args, strict=True):
            self.add_tensor(value)
            for key, symbol in self._own_symbols(value).items():
                inside = self._number(body_arg, key)
                if inside is None:
                    continue
                # A number without a formula in the loop is a separate unknown after it. The first
                # result cannot be one: it has the loop's name, so a spec could not refer to it.
                has_formula = dims.as_symbol(inside) not in carried
                if has_formula or value.name == loop.name:
                    self.derivation.formulas[symbol] = trips.at_iteration(inside, trips.count.dim)

    def _numbers(self, value: Value) -> dict[_Key, Dim]:
        """All the numbers that are tracked for a tensor, unresolved."""
        numbers = {("size", dim): size for dim, size in enumerate(value.dims)}
        for position, element in enumerate(self._elements.get(value, ())):
            numbers["element", position] = element
        if value in self.derivation.flat_sizes:
            numbers[_FLAT_SIZE] = self.derivation.flat_sizes[value]
        return numbers

    def _own_symbols(self, value: Value) -> dict[_Key, Symbol]:
        """The numbers of a tensor that are symbols named after the tensor itself."""
        symbols = {}
        for key, number in self._numbers(value).items():
            symbol = dims.as_symbol(number)
            if symbol and symbol.anchor.name == value.name:
                symbols[key] = symbol
        return symbols

    def _number(self, value: Value, key: _Key) -> Dim | None:
        """One number of a tensor, resolved."""
        number = self._numbers(value).get(key)
        if number is None and key == _FLAT_SIZE:
            # A loop or a branch may turn a tensor of known rank into one of unknown rank.
            number = dims.product(value.dims)
        return None if number is None else self.derivation.resolve(number)

    def _first_element(self, value: Value) -> Dim | None:
        elements = self._elements.get(value)
        return elements[0] if elements else None


def _choice_changes_costs(branch: Node) -> bool:
    """Whether an `If` or `Case` computes on more than scalars and constants, checks aside."""
    # A guard on which outputs are fetched always passes: costs are those of fetching them all.
    if has(branch.inputs[0].producer, Trait.ASKS_HOST):
        return False
    values = list(branch.outputs)
    for region in branch.regions:
        for node in region.walk():
            if not has(node, Trait.CHECKS) and not node.is_copy:
                values += node.inputs
    return any(value.shape != () and not value.is_known for value in values)


def _detached_anchor(name: str) -> Anchor:
    """An anchor outside the graph. A symbol on a real tensor would make devices keep the tensor."""
    return Value(name, DType.int64)


def _has_flat_size(value: Value) -> bool:
    is_list = value.list_length is not None or (
        value.dtype == DType.variant and value.content_dtype not in (None, *HANDLES)
    )
    has_unknown_rank = value.shape is None and value.dtype not in HANDLES
    return is_list or has_unknown_rank


def _tracked_elements(value: Value) -> int | None:
    """The number of elements in a small integer tensor of static shape; None for other tensors."""
    static_sizes = tuple(size for size in value.dims if isinstance(size, int))
    if value.dtype not in INDICES or static_sizes != value.shape:
        return None
    length = math.prod(static_sizes)
    return length if length <= _MAX_ELEMENTS else None


def _is_short(formula: Dim) -> bool:
    atoms_beyond_limit = itertools.islice(_atoms(formula), _MAX_ATOMS, None)
    return next(atoms_beyond_limit, None) is None


def _atoms(formula: Dim) -> Iterator[Atom]:
    for monomial, _ in dims.terms(formula):
        for atom in monomial:
            yield atom
            if isinstance(atom, Call):
                yield from _atoms(atom.left)
                yield from _atoms(atom.right)
