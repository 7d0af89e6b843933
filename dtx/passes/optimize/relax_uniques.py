"""Finding each Unique whose result no number depends on in full, so that no device need see all of its operand.

Under a lookup, an id may occur once in each block. Before an update it must occur once in all, but in any place.
"""

import enum
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dtx.ir import INDICES, Dim, DType, Effect, Function, Graph, Node, Value, dims
from dtx.ir.dims import Symbol
from dtx.ir.traversal import source
from dtx.passes.context import PassContext
from dtx.passes.infer_shapes import infer_shapes
from dtx.rules.factors import Factors
from dtx.rules.helpers.operands import is_iota, is_number
from dtx.rules.ops.bags import BAG, POOLINGS, SPARSE_GRADIENTS
from dtx.rules.ops.filtering import INDEXES_ROWS, MAY_REPEAT, permuted
from dtx.rules.traits import Trait, has

_IDS = (*INDICES, DType.string)
_COPIES = ("Identity", "Reshape", "StopGradient")
_LOOKUPS = ("Gather", "GatherV2", "ResourceGather")


class _Kind(enum.Enum):
    OF_ID = enum.auto()  # each row follows from its id
    SUM = enum.auto()  # each row adds up what the places of its id hold
    PLACES = enum.auto()  # for each element of the operand, the row of its id
    NUMBERS = enum.auto()  # each row holds its own number


class _Rows(NamedTuple):
    kind: _Kind
    parts: tuple[Dim, ...] = ()  # the lengths of what its first dimension is joined from


class _Observed(Exception):
    """Something depends on the rows as they are."""


def relax_uniques(function: Function, context: PassContext) -> None:
    graph = function.graph
    while _run(graph, context.annotations[function].factors):
        context.invalidate_shapes(function)
        infer_shapes(function, context)


def _run(graph: Graph, factors: Mapping[Node, Factors]) -> bool:
    """Says whether it has changed the graph. It may then find more, once shapes are inferred again."""
    nodes, freed = list(graph.walk()), False
    if not (
        found := [
            (at, node) for at, node in enumerate(nodes) if _may_be_freed(node) and node in factors
        ]
    ):
        return False
    results = [value for each in graph.graphs() for value in each.results]
    homes = {node: each for each in graph.graphs() for node in each.nodes}
    users: dict[Value | Symbol, list[int]] = defaultdict(list)
    for at, node in enumerate(nodes):
        for value in node.inputs:
            users[value].append(at)
            for symbol in _symbols(value):
                users[symbol].append(at)
    for at, node in reversed(found):
        flow = _Flow(node, factors)
        try:
            flow.run(nodes, at, users)
        except _Observed:
            continue
        if any(map(flow.touches, results)):
            continue
        # An id out of range must fail the call anyway.
        sizes = [each.inputs[0].dims[0] for each in flow.updates if homes[each] is homes[node]]
        if node.op != "Unique":
            freed |= (
                not flow.needs_order
                and _is_checked(node, homes[node])
                and _unsort(node, homes[node])
            )
        elif not flow.needs_distinct:
            node.attrs, freed = node.attrs | {MAY_REPEAT: not flow.needs_order}, True
        elif not flow.needs_order and sizes and isinstance(sizes[0], int) and sizes[0]:
            node.attrs, freed = node.attrs | {INDEXES_ROWS: sizes[0]}, True
    return freed


def _may_be_freed(node: Node) -> bool:
    is_new = node.op in ("Unique", *SPARSE_GRADIENTS) and node.attrs.keys().isdisjoint(
        (MAY_REPEAT, INDEXES_ROWS)
    )
    # Floats that are equal may differ in the sign of zero.
    return is_new and not node.compiled and node.outputs[node.op != "Unique"].dtype in _IDS


def _symbols(value: Value) -> Iterator[Symbol]:
    known = value.constant if value.constant is not None and value.dtype != DType.string else None
    return dims.symbols(
        [*value.dims, *(known.flat if known is not None and known.dtype == object else ())]
    )


def _is_checked(gradient: Node, home: Graph) -> bool:
    """Whether the op that it is the gradient of holds the indices to the same range."""
    indices, rows = source(gradient.inputs[1]), gradient.inputs[3]
    forward = (
        node for node in home.nodes if node.op in POOLINGS and source(node.inputs[1]) is indices
    )
    return any(node.inputs[0].rank and is_number(rows, node.inputs[0].dims[0]) for node in forward)


def _unsort(node: Node, home: Graph) -> bool:
    """Writes a gradient that sorts its indices as a Unique and the gradient in that one's places."""
    (gradient, indices, segments, _), (sums, ids) = node.inputs, node.outputs
    unique = node.part("Unique", "Unique", [indices], {"T": indices.dtype, "out_idx": DType.int32})
    unique.outputs, ids.producer = [ids], unique
    count = node.part("Size", "Size", [ids], {"T": ids.dtype, "out_type": DType.int32})
    node.op, node.attrs, node.outputs = (
        node.op.removesuffix("V2"),
        node.attrs | {"Tidx": DType.int32},
        [sums],
    )
    node.inputs = [
        gradient,
        unique.add_output(DType.int32),
        segments,
        count.add_output(DType.int32),
    ]
    at = home.nodes.index(node)
    home.nodes[at:at] = [unique, count]
    return True


class _Flow:
    """Follows the tensors that have a row for each distinct id that an op finds."""

    def __init__(self, node: Node, factors: Mapping[Node, Factors]) -> None:
        self._values, other = node.outputs if node.op == "Unique" else reversed(node.outputs)
        self._factors, self._size = factors, self._values.dims[0]
        self._symbols, parts = {*dims.symbols([self._size])}, (self._size,)
        self.rows = {self._values: _Rows(_Kind.OF_ID, parts)}
        self.rows[other] = _Rows(_Kind.PLACES) if node.op == "Unique" else _Rows(_Kind.SUM, parts)
        self.needs_distinct = self.needs_order = False
        self.updates: list[Node] = []  # of variables, at just these ids

    def run(
        self, nodes: Sequence[Node], start: int, users: Mapping[Value | Symbol, list[int]]
    ) -> None:
        """Follows, in their order, the nodes that use a tensor or a size which it has come to."""
        pending, seen = [start], {start}
        while pending:
            node = nodes[at := heapq.heappop(pending)]
            if at != start:
                self._follow(node)
            reached: list[Value | Symbol] = [
                *(each for each in node.outputs if each in self.rows),
                *self._symbols,
            ]
            for later in {later for each in reached for later in users.get(each, [])} - seen:
                seen.add(later)
                heapq.heappush(pending, later)

    def _mentions(self, sizes: Iterable[object]) -> bool:
        return not self._symbols.isdisjoint(dims.symbols(sizes))

    def touches(self, value: Value) -> bool:
        return value in self.rows or not self._symbols.isdisjoint(_symbols(value))

    def _follow(self, node: Node) -> None:
        if not any(map(self.touches, node.inputs)) or (
            node.outputs and all(each.is_known for each in node.outputs)
        ):
            return
        if node not in self._factors or node.compiled or has(node, Trait.RANDOM):
            raise _Observed
        rows = self._indexing(node) if self._is_indexing(node) else self._rearranging(node)
        for value in node.outputs:
            if rows and (rows.kind == _Kind.PLACES or self._mentions(value.dims[:1])):
                self.rows[value] = (
                    rows._replace(parts=value.dims[:1]) if node.op == "DynamicPartition" else rows
                )
            if self._mentions(value.dims[value in self.rows :]):
                raise _Observed

    def _is_indexing(self, node: Node) -> bool:
        is_pooling = self._factors[node].rule.indexes or node.op.startswith("SparseSegment")
        return bool(is_pooling) and (
            node.op in _LOOKUPS or "Segment" in node.op or node.op == BAG or not node.outputs
        )

    def _indexing(self, node: Node) -> _Rows | None:
        at = (self._factors[node].rule.indexes or (1,))[0]
        indices, first = self.rows.get(node.inputs[at]), self.rows.get(node.inputs[0])
        others = [
            value
            for each, value in enumerate(node.inputs)
            if each not in (0, at) and self.touches(value)
        ]
        if (
            indices is None
            or node.attrs.get("batch_dims")
            or (node.op == "GatherV2" and not is_number(node.inputs[2], 0))
        ):
            raise _Observed
        if not node.outputs:
            self._update(node, node.inputs[at])
            return None
        is_ours = (self._size,)
        if node.op == "UnsortedSegmentSum" or node.op.endswith("Grad"):
            collects = (
                indices.kind == _Kind.PLACES
                and not self.touches(node.inputs[0])
                and others == node.inputs[-1:]
            )
            if collects and node.outputs[0].dims[:1] == is_ours:
                return _Rows(_Kind.SUM, is_ours)
            merges = (
                indices.kind == _Kind.OF_ID and first == (_Kind.SUM, indices.parts) and not others
            )
            if merges and node.op == "UnsortedSegmentSum":
                return None
        elif others or node.op.startswith(("Unsorted", "Segment")):
            pass
        elif (
            indices.kind == _Kind.OF_ID and node.op in _LOOKUPS and not self.touches(node.inputs[0])
        ):
            return indices
        elif first and first.parts == is_ours and first.kind in (_Kind.OF_ID, _Kind.SUM):
            if indices.kind == _Kind.PLACES:
                self.needs_distinct |= first.kind == _Kind.SUM
                return None
            if indices.kind == _Kind.NUMBERS and node.op in _LOOKUPS:
                return _Rows(first.kind, indices.parts)
        raise _Observed

    def _update(self, node: Node, indices: Value) -> None:
        given = [
            value
            for value in node.inputs
            if value.dtype != DType.resource and (value.rank or self.touches(value))
        ]
        given.remove(indices)
        ids, rows = self.rows[indices], [self.rows.get(each) for each in given]
        if ids.kind != _Kind.OF_ID or any(
            not each or each not in ((_Kind.SUM, ids.parts), ids) for each in rows
        ):
            raise _Observed
        is_linear = node.op in ("ResourceScatterAdd", "ResourceScatterSub") and rows == [
            (_Kind.SUM, ids.parts)
        ]
        while (maker := source(indices).producer) and maker.op == "Reshape":
            indices = maker.inputs[0]
        is_exact = source(indices) is self._values
        self.needs_distinct |= not is_linear
        self.needs_order |= not is_linear and not is_exact  # Other indices may repeat.
        self.updates += [node] if is_exact else []

    def _rearranging(self, node: Node) -> _Rows:
        given = [self.rows[value] for value in node.inputs if value in self.rows]
        kinds = {each.kind for each in given}
        if is_iota(node):
            if node.outputs[0].dims == (self._size,):
                return _Rows(_Kind.NUMBERS, (self._size,))
        elif kinds == {_Kind.PLACES}:
            if node.op in (*_COPIES, "Cast") and node.outputs[0].dtype in INDICES:
                return given[0]
        elif node.op == "Unique" and kinds == {_Kind.OF_ID}:
            self.needs_order |= not (node.attrs.get(MAY_REPEAT) or INDEXES_ROWS in node.attrs)
            return given[0]
        elif (
            node.op == "ConcatV2"
            and is_number(node.inputs[-1], 0)
            and kinds in ({_Kind.OF_ID}, {_Kind.SUM})
        ):
            if all(value in self.rows or not self.touches(value) for value in node.inputs):
                parts = (
                    self.rows[each].parts if each in self.rows else each.dims[:1]
                    for each in node.inputs[:-1]
                )
                return _Rows(given[0].kind, tuple(size for each in parts for size in each))
        elif (
            node.op == "DynamicPartition"
            and len(given) == 2
            and given[1] == (_Kind.OF_ID, given[0].parts)
        ):
            self._symbols.update(dims.symbols(value.dims[0] for value in node.outputs))
            return given[0]
        elif node.op.endswith("DynamicStitch") and len(given) == len(node.inputs):
            count = len(given) // 2
            is_ours = permuted(node.inputs[:count]) == self._size and given[0].kind == _Kind.NUMBERS
            if is_ours and {each.kind for each in given[count:]} == {_Kind.OF_ID}:
                return _Rows(_Kind.OF_ID, (self._size,))
        elif kinds <= {_Kind.OF_ID, _Kind.SUM} and len({each.parts for each in given}) <= 1:
            return self._row_by_row(node, given)
        raise _Observed

    def _row_by_row(self, node: Node, given: list[_Rows]) -> _Rows:
        factors = self._factors[node]
        if node.effect != Effect.NONE or factors.rule.together or not node.outputs:
            raise _Observed
        pairs = zip(
            (*node.inputs, *node.outputs), (*factors.operands, *factors.results), strict=True
        )
        found = set()
        for value, uses in pairs:
            if uses is not None and self.touches(value):
                is_new = value in node.outputs
                if (
                    not uses
                    or uses[0].dim
                    or len(uses[0].labels) > 1
                    or not (is_new or value in self.rows)
                ):
                    raise _Observed
                found.add(uses[0].labels[0])
        if len(found) != 1 or not found.isdisjoint(
            {*factors.unsplit, *factors.ranged, *factors.rule.special}
        ):
            raise _Observed
        sums = sum(each.kind == _Kind.SUM for each in given)
        is_linear = node.op in (*_COPIES, "Neg") or (node.op == "Mul" and sums == 1)
        self.needs_distinct |= (sums and not is_linear) or not found.isdisjoint(factors.rule.reduce)
        return _Rows(
            _Kind.SUM if sums else _Kind.OF_ID,
            given[0].parts if given else node.outputs[0].dims[:1],
        )
