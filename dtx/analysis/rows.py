"""Proves that each row of a signature's outputs depends only on the same row of its inputs.

A server may then join requests into one batch. The proof follows the batch through the labels of
the ops' rules, as a split of dimension 0 would. It asks for more than that such a split moves no
data: `x / batch_size` and `x + range(batch_size)` move none, and still depend on the other rows.

It takes the first dimension of every input to be the batch, if that is dynamic. Requests that share
a call must agree in all other sizes, and in the values of the other inputs.
"""

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, cast

from dtx.analysis.analysis import Analysis
from dtx.ir import Dim, Effect, Function, Graph, Node, Value, dims, traversal
from dtx.ir.dims import Expr, Symbol
from dtx.rules import Trait, has
from dtx.rules.declaration import Resized
from dtx.rules.factors import DimFactors, Factors, labels_of
from dtx.rules.inference.maps import Map
from dtx.sharding import Reducer
from dtx.spmd import Label


class _Rows(NamedTuple):
    """A tensor with a slab for each row. Its dimension `dim` is [outer, batch, inner]."""

    dim: int
    outer: Dim = 1


class _Whole(enum.Enum):
    """A tensor that has no batch dimension."""

    SHARED = enum.auto()  # It is the same for any batch.
    ALL_ROWS = enum.auto()  # It is true if a condition holds in every row.
    SIZE = enum.auto()  # It follows from the size of the batch.


class _Mixed(NamedTuple):
    """Any other tensor. It does no harm unless an output or a check depends on it."""

    reason: str


_State: TypeAlias = _Rows | _Whole | _Mixed


class _Unproven(Exception):
    """The message is the reason."""


def why_rows_may_mix(analysis: Analysis, function: Function) -> str | None:
    """What keeps requests from sharing a call of this signature, or None if nothing does."""
    try:
        _Proof(analysis, function).run()
    except _Unproven as reason:
        return str(reason)
    return None


class _Proof:
    def __init__(self, analysis: Analysis, function: Function) -> None:
        self._analysis = analysis
        self._function = function
        self._states: dict[Value, _State] = dict.fromkeys(analysis.model.shared, _Whole.SHARED)
        # The sizes of the inputs' first dimensions, which are all the batch.
        self._batch_symbols: list[Symbol] = []
        # The ops that stack the results of a map over the rows.
        self._row_stacks: set[Node] = set()
        # The ops that create the lists of a map, which is judged when its loop is reached.
        self._map_lists = {
            node for each in analysis.maps.values() for node in (*each.sources, *each.reserves)
        }

    def run(self) -> None:
        function = self._function
        self._define_inputs()
        self._visit(function.graph)
        for key, result in zip(function.output_keys, function.graph.results, strict=True):
            state = self._state(result)
            if isinstance(state, _Mixed):
                raise _Unproven(state.reason)
            if not self._starts_with_batch(result):
                raise _Unproven(f"the first dimension of the output {key} is not the batch")

    def _define_inputs(self) -> None:
        function = self._function
        if function.composite_inputs:
            raise _Unproven("it has a sparse or ragged input")
        batched = [value for value in function.dense_inputs if isinstance(value.dims[0], Expr)]
        if not batched:
            raise _Unproven("no input has a dynamic first dimension")
        for key, value in function.inputs.items():
            if value.shape is None:
                raise _Unproven(f"the rank of the input {key} is unknown")
            self._states[value] = _Whole.SHARED
        self._batch_symbols = list(dims.symbols(value.dims[0] for value in batched))
        for key, value in function.inputs.items():
            if value in batched:
                self._states[value] = _Rows(0)
                if not self._starts_with_batch(value):
                    raise _Unproven(f"another size of the input {key} depends on its first")

    # Sizes.

    @property
    def _batch(self) -> Dim:
        """Only requests with rows share a call, and saying so simplifies guards against a 0."""
        return self._batch_symbols[0].dim + 1

    def _canonical(self, size: Dim) -> Dim:
        """The size in terms of a single symbol for the batch."""
        return dims.substitute(
            size, lambda symbol: self._batch if symbol in self._batch_symbols else symbol.dim
        )

    def _symbols_of(self, sizes: Iterable[object]) -> Iterator[Symbol]:
        return dims.symbols(self._canonical(size) for size in sizes if isinstance(size, Expr))

    def _varies(self, symbol: Symbol) -> bool:
        """Whether a number may change if other rows join the batch."""
        if symbol.kind == "input":
            return symbol in self._batch_symbols
        return self._states.get(cast(Value, symbol.anchor)) is not _Whole.SHARED

    def _vary(self, *sizes: object) -> bool:
        return any(map(self._varies, self._symbols_of(sizes)))

    def _varying_dims(self, value: Value) -> list[int]:
        return [dim for dim, size in enumerate(value.dims) if self._vary(size)]

    def _starts_with_batch(self, value: Value) -> bool:
        is_laid_out_so = self._state(value) == _Rows(0) and self._varying_dims(value) == [0]
        return is_laid_out_so and self._canonical(value.dims[0]) == self._batch

    def _state(self, value: Value) -> _State:
        if value.is_known:
            return _Whole.SIZE if self._vary(*_symbolic_elements(value)) else _Whole.SHARED
        return self._states[value]

    # Graphs.

    def _visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.is_loop:
                states = self._loop_results(node)
            elif node.regions:
                states = self._branch_results(node)
            else:
                self._require_harmless(node)
                states = self._op_results(node)
            self._states.update(zip(node.outputs, states, strict=True))

    def _require_harmless(self, node: Node) -> None:
        if node.effect != Effect.WRITES:
            return
        if not has(node, Trait.CHECKS):
            raise _Unproven(f"{_named(node)} has a side effect")
        # A batch must fail whenever one of its requests would, so that each can then run alone.
        checked = self._state(node.inputs[0])
        if checked is _Whole.SIZE or isinstance(checked, _Mixed):
            raise _Unproven(f"{_named(node)} checks the batch as a whole")

    def _loop_results(self, loop: Node) -> Sequence[_State]:
        row_map = self._analysis.maps.get(loop)
        if row_map and self._maps_rows(row_map):
            self._row_stacks.update(row_map.stacks)
            return [_mixing(loop)] * len(loop.outputs)
        condition, body = loop.regions
        carried = [self._state(value) for value in loop.inputs]
        for region in loop.regions:
            self._states.update(zip(region.args, carried, strict=True))
            self._visit(region)
        if self._state(condition.results[0]) is not _Whole.SHARED:
            raise _Unproven(f"the number of iterations of {loop.name} depends on the batch")
        for before, result in zip(carried, body.results, strict=True):
            after = self._state(result)
            if after != before:
                raise _Unproven((after if isinstance(after, _Mixed) else _mixing(loop)).reason)
        return carried

    def _maps_rows(self, row_map: Map) -> bool:
        """Whether each iteration of a map sees one row, and nothing else of the batch."""
        if not all(map(self._starts_with_batch, row_map.sources.values())):
            return False
        body = row_map.loop.regions[1]
        own = {value for graph in body.graphs() for value in graph.args}
        own.update(value for node in body.walk() for value in node.outputs)
        own.update(value for source in row_map.sources for value in source.outputs)
        for value in {value for node in body.nodes for value in traversal.used_values(node)}:
            symbols = self._symbols_of([*value.dims, *_symbolic_elements(value)])
            if any(self._varies(symbol) for symbol in symbols if symbol.anchor not in own):
                return False
            if traversal.source(value) not in own and self._state(value) is not _Whole.SHARED:
                return False
        return True

    def _branch_results(self, branch: Node) -> Sequence[_State]:
        chooser = self._state(branch.inputs[0])
        if chooser is _Whole.ALL_ROWS and _only_asserts_its_predicate(branch):
            return [_mixing(branch)] * len(branch.outputs)
        if chooser is not _Whole.SHARED:
            raise _Unproven(f"the branch that {branch.name} takes depends on the batch")
        for side in branch.regions:
            self._visit(side)
        results = []
        for values in zip(*(side.results for side in branch.regions), strict=True):
            states = {self._state(value) for value in values}
            results.append(states.pop() if len(states) == 1 else _mixing(branch))
        return results

    # Ops.

    def _op_results(self, node: Node) -> Sequence[_State]:
        count = len(node.outputs)
        operands = [self._state(value) for value in node.inputs]
        if node.is_folded or not count:
            return [_Whole.SHARED] * count  # `_state` goes by the elements.
        if node.is_copy:
            return operands
        if has(node, Trait.RANDOM):
            return [_Mixed(f"{_named(node)} draws random numbers")] * count
        if node in self._row_stacks and self._varying_dims(node.outputs[0]) == [0]:
            return [_Rows(0)]
        # A list's items may have rows before any has been stored.
        result_sizes = (size for value in node.outputs for size in value.dims)
        has_batch = any(symbol in self._batch_symbols for symbol in self._symbols_of(result_sizes))
        if not has_batch and all(state is _Whole.SHARED for state in operands):
            return [_Whole.SHARED] * count

        factors = self._analysis.factors.get(node)
        states = self._follow_rule(node, factors, operands) if factors else None
        if states is not None:
            return states
        earlier = (state for state in operands if isinstance(state, _Mixed))
        if _Whole.SIZE in operands and not any(isinstance(state, _Rows) for state in operands):
            mixed = next(earlier, _Mixed(f"{_named(node)} uses the size of the batch"))
        else:
            mixed = next(earlier, _mixing(node))
        if node.may_fail and node not in self._map_lists:
            raise _Unproven(mixed.reason)
        return [mixed] * count

    def _follow_rule(
        self, node: Node, factors: Factors, operands: Sequence[_State]
    ) -> list[_State] | None:
        """The results of an op whose rule treats all rows alike and apart, or else None."""
        labels = [label for label, size in factors.sizes.items() if self._vary(size)]
        if len(labels) != 1 or not _is_plain(node, factors, labels[0]):
            return None
        (label,) = labels
        size = self._canonical(factors.sizes[label])
        per_row = dims.quotient(size, self._batch)
        if per_row is None or self._vary(per_row):
            return None

        # The label may itself be [outer, batch, inner], and all operands must agree on that.
        outers = set()
        for value, state, tensor in zip(node.inputs, operands, factors.operands, strict=True):
            if tensor is None:  # No device reads it, but its elements may still be an offset.
                if state is _Whole.SIZE and not self._gives_result_shape(value, node):
                    return None
                continue
            if label not in labels_of(tensor) and state is _Whole.SHARED:
                continue
            place = self._place_of(label, size, tensor)
            if place is None or not isinstance(state, _Rows) or state.dim != place.dim:
                return None
            outers.add(dims.quotient(state.outer, place.outer))
        outer = outers.pop() if outers else 1
        if outers or outer is None or dims.quotient(per_row, outer) is None:
            return None

        if label in factors.rule.reduce:
            is_conjunction = factors.rule.reduce[label] is Reducer.ALL
            return [_Whole.ALL_ROWS] if is_conjunction and not node.outputs[0].rank else None
        results: list[_State] = []
        for value, tensor in zip(node.outputs, factors.results, strict=True):
            place = self._place_of(label, size, tensor)
            has_steady_length = not self._vary(value.list_length)
            if place and self._varying_dims(value) == [place.dim] and has_steady_length:
                results.append(_Rows(place.dim, place.outer * outer))
            else:
                results.append(_mixing(node))
        return results

    def _gives_result_shape(self, value: Value, node: Node) -> bool:
        """Whether each element that varies is the result's size there, counted from the end."""
        elements = _symbolic_elements(value)[::-1]
        sizes = node.outputs[0].dims[::-1]
        return len(elements) <= len(sizes) and all(
            not self._vary(element) or self._canonical(cast(Dim, element)) == self._canonical(size)
            for element, size in zip(elements, sizes, strict=False)
        )

    def _place_of(self, label: Label, size: Dim, tensor: Iterable[DimFactors]) -> _Rows | None:
        """Where a tensor has a label of this size: the dimension, and the size of those before."""
        for dim, labels, sizes, _ in tensor:
            if label in labels:
                position = labels.index(label)
                if self._canonical(sizes[position]) == size:
                    return _Rows(dim, self._canonical(dims.product(sizes[:position])))
        return None


def _is_plain(node: Node, factors: Factors, label: Label) -> bool:
    """Whether an op does the same for each index of a label, wherever that index lies."""
    rule = factors.rule
    entries = [entry for tensor in rule.results for entry in tensor or ()]
    is_resized = any(isinstance(entry, Resized) and entry.label == label for entry in entries)
    special = {*factors.unsplit, *rule.contiguous, *rule.routed}
    # The hook of a row-wise op, such as a parser, is only for the entries of sparse tensors.
    if list(rule.split_together) != [label]:
        special.update(rule.expand_if_split, rule.split_together)
    return not is_resized and label not in special and not has(node, Trait.DRAWS_FROM_SEED)


def _only_asserts_its_predicate(branch: Node) -> bool:
    """Whether it is the `If` around an assertion, whose only effect is to fail if that is false."""
    predicate = traversal.source(branch.inputs[0])
    for node in (node for side in branch.regions for node in side.walk()):
        if has(node, Trait.CHECKS):
            if traversal.source(node.inputs[0]) is not predicate:
                return False
        elif node.may_fail or node.effect == Effect.WRITES:
            return False
    return True


def _symbolic_elements(value: Value) -> list[object]:
    elements = value.constant
    return list(elements.flat) if elements is not None and elements.dtype == object else []


def _named(node: Node) -> str:
    return f"{node.name} ({node.op})"


def _mixing(node: Node) -> _Mixed:
    return _Mixed(f"{_named(node)} may combine rows, or depend on their number")
