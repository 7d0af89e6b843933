"""The dataflow analysis behind `relax_uniques`: what the users of a `Unique` need of its result.

It follows every tensor that has a row for each distinct id, and every size that depends on their
number. If those rows only ever reach a lookup by position or an update of a variable, no output can
see how many there are. Any op that the analysis does not understand ends it.
"""

import enum
import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dtx.ir import INDICES, Dim, DType, Effect, Graph, Node, Value, dims
from dtx.ir.dims import Symbol
from dtx.ir.editing import Users
from dtx.ir.traversal import source
from dtx.rules.factors import Factors
from dtx.rules.helpers.operands import is_iota, is_number, made_by
from dtx.rules.ops.bags import BAG
from dtx.rules.ops.filtering import INDEXES_ROWS, MAY_REPEAT, partitioned_range_size
from dtx.rules.traits import Trait, has
from dtx.spmd import Label

_COPIES = ("Identity", "Reshape", "StopGradient")
_LOOKUPS = ("Gather", "GatherV2", "ResourceGather")


class _Kind(enum.Enum):
    """How a tensor relates to the distinct ids."""

    OF_ID = enum.auto()  # each row is a function of its id, as the ids or their embeddings are
    SUM = enum.auto()  # each row is a sum over the occurrences of its id, as a gradient is
    POSITIONS = enum.auto()  # for each element of the Unique's operand, the row of its id
    IOTA = enum.auto()  # each row holds its own number


class _Rows(NamedTuple):
    kind: _Kind
    # The lengths that its first dimension is concatenated from. Tensors with equal ones line up.
    lengths: tuple[Dim, ...] = ()


class _Observable(Exception):
    """A result may depend on the exact rows, so the Unique must stay exact."""


class UseTracer:
    """Traces the uses of any Unique in one graph."""

    def __init__(self, graph: Graph, factors: Mapping[Node, Factors]) -> None:
        self._factors = factors
        self._nodes = list(graph.walk())
        self._positions = {node: position for position, node in enumerate(self._nodes)}
        self._results = [value for region in graph.graphs() for value in region.results]
        self._users = Users(graph)
        # The nodes with an operand whose shape or known elements have each symbol.
        self._symbol_users: dict[Symbol, list[Node]] = defaultdict(list)
        for node in self._nodes:
            for value in node.inputs:
                for symbol in value.symbols():
                    self._symbol_users[symbol].append(node)

    def trace(self, start: Node) -> "UniqueUses | None":
        """What its users need, or None if they may need the exact result."""
        uses = UniqueUses(start, self._factors)
        pending = [self._positions[start]]  # a heap, so that nodes are visited in program order
        seen = {start}
        while pending:
            node = self._nodes[heapq.heappop(pending)]
            if node is not start:
                try:
                    uses.visit(node)
                except _Observable:
                    return None
            reached = {user for symbol in uses.symbols for user in self._symbol_users[symbol]}
            for value in node.outputs:
                if value in uses.rows:
                    reached.update(self._users.of(value))
            for user in reached - seen:
                seen.add(user)
                heapq.heappush(pending, self._positions[user])
        return None if any(map(uses.is_affected, self._results)) else uses


class UniqueUses:
    """The state of one trace, and at its end the result."""

    def __init__(self, start: Node, factors: Mapping[Node, Factors]) -> None:
        self.needs_distinct = False  # no id may occur twice
        self.needs_order = False  # the ids must be in the order of their first occurrence
        self.updates: list[Node] = []  # of variables, at exactly these ids

        self._factors = factors
        is_unique = start.op == "Unique"  # else a sparse gradient, which returns (sums, ids)
        self._ids = start.outputs[0 if is_unique else 1]
        self._size = self._ids.dims[0]
        self._own_lengths = (self._size,)
        self.symbols = set(dims.symbols([self._size]))  # the sizes that depend on the ids' number
        self.rows = {self._ids: _Rows(_Kind.OF_ID, self._own_lengths)}
        if is_unique:
            self.rows[start.outputs[1]] = _Rows(_Kind.POSITIONS)
        else:
            self.rows[start.outputs[0]] = _Rows(_Kind.SUM, self._own_lengths)

    def is_affected(self, value: Value) -> bool:
        """Whether a value, or its shape, would change if the Unique were relaxed."""
        return value in self.rows or not self.symbols.isdisjoint(value.symbols())

    def visit(self, node: Node) -> None:
        """Classify a node's results. Raises _Observable if they may show the exact rows."""
        if not any(map(self.is_affected, node.inputs)) or node.is_folded:
            return
        if node not in self._factors or node.compiled or has(node, Trait.RANDOM):
            raise _Observable
        rows = self._indexing(node) if self._is_indexing(node) else self._rearranging(node)
        for value in node.outputs:
            if rows and (rows.kind == _Kind.POSITIONS or self._mentions(value.dims[:1])):
                is_partition = node.op == "DynamicPartition"
                self.rows[value] = _Rows(rows.kind, value.dims[:1]) if is_partition else rows
            # Only the first dimension of a tracked tensor may depend on the number of ids.
            other_sizes = value.dims[1:] if value in self.rows else value.dims
            if self._mentions(other_sizes):
                raise _Observable

    def _mentions(self, sizes: Iterable[Dim]) -> bool:
        return not self.symbols.isdisjoint(dims.symbols(sizes))

    # Ops that take indices: lookups, poolings, their gradients, and updates of variables.

    def _is_indexing(self, node: Node) -> bool:
        if not self._factors[node].rule.index_operand and not node.op.startswith("SparseSegment"):
            return False
        is_update = not node.outputs
        return is_update or node.op in (*_LOOKUPS, BAG) or "Segment" in node.op

    def _indexing(self, node: Node) -> _Rows | None:
        """The kind of the result, or None if that no longer depends on the Unique."""
        indexes = self._factors[node].rule.index_operand
        position = indexes[0] if indexes else 1
        indices = self.rows.get(node.inputs[position])
        is_other_axis = node.op == "GatherV2" and not is_number(node.inputs[2], 0)
        if indices is None or node.attrs.get("batch_dims") or is_other_axis:
            raise _Observable
        if not node.outputs:
            self._update(node, node.inputs[position])
            return None

        # The affected operands besides the data and the indices.
        others = [
            value
            for at, value in enumerate(node.inputs)
            if at not in (0, position) and self.is_affected(value)
        ]
        if node.op == "UnsortedSegmentSum" or node.op.endswith("Grad"):
            return self._summing(node, indices, others)
        if others or node.op.startswith(("Unsorted", "Segment")):
            raise _Observable
        return self._gathering(node, indices)

    def _summing(self, node: Node, indices: _Rows, others: list[Value]) -> _Rows | None:
        data = node.inputs[0]
        # A sum of the occurrences of each id. Its last operand is the number of ids.
        is_by_position = indices.kind == _Kind.POSITIONS and others == node.inputs[-1:]
        has_row_per_id = node.outputs[0].dims[:1] == self._own_lengths
        if is_by_position and has_row_per_id and not self.is_affected(data):
            return _Rows(_Kind.SUM, self._own_lengths)
        # Such sums, added into a dense tensor at their ids. A repeated id is just added twice.
        is_by_id = node.op == "UnsortedSegmentSum" and indices.kind == _Kind.OF_ID and not others
        if is_by_id and self.rows.get(data) == _Rows(_Kind.SUM, indices.lengths):
            return None
        raise _Observable

    def _gathering(self, node: Node, indices: _Rows) -> _Rows | None:
        is_lookup = node.op in _LOOKUPS
        if is_lookup and indices.kind == _Kind.OF_ID and not self.is_affected(node.inputs[0]):
            return indices  # the ids' rows of a table
        data = self.rows.get(node.inputs[0])
        if data and data.lengths == self._own_lengths and data.kind in (_Kind.OF_ID, _Kind.SUM):
            if indices.kind == _Kind.POSITIONS:  # Back to a row for each occurrence.
                self.needs_distinct |= data.kind == _Kind.SUM
                return None
            if is_lookup and indices.kind == _Kind.IOTA:
                return _Rows(data.kind, indices.lengths)
        raise _Observable

    def _update(self, node: Node, indices: Value) -> None:
        """A sparse update of a variable. Each row that it is given must line up with its id."""
        operands = [
            value
            for value in node.inputs
            if value.dtype != DType.resource and (value.rank or self.is_affected(value))
        ]
        operands.remove(indices)
        ids = self.rows[indices]
        sums = _Rows(_Kind.SUM, ids.lengths)
        rows = [self.rows.get(value) for value in operands]
        if ids.kind != _Kind.OF_ID or any(each not in (sums, ids) for each in rows):
            raise _Observable

        is_linear = node.op in ("ResourceScatterAdd", "ResourceScatterSub") and rows == [sums]
        while reshape := made_by(indices, "Reshape"):
            indices = reshape.inputs[0]
        is_at_ids = source(indices) is self._ids
        self.needs_distinct |= not is_linear
        # Indices that are computed from the ids may repeat, and the last write then wins.
        self.needs_order |= not is_linear and not is_at_ids
        if is_at_ids:
            self.updates.append(node)

    # Ops that keep a row for each id.

    def _rearranging(self, node: Node) -> _Rows:
        given = [self.rows[value] for value in node.inputs if value in self.rows]
        kinds = {rows.kind for rows in given}
        if is_iota(node):
            if node.outputs[0].dims == self._own_lengths:
                return _Rows(_Kind.IOTA, self._own_lengths)
        elif kinds == {_Kind.POSITIONS}:
            if node.op in (*_COPIES, "Cast") and node.outputs[0].dtype in INDICES:
                return given[0]
        elif node.op == "Unique" and kinds == {_Kind.OF_ID}:
            takes_any_order = node.attrs.get(MAY_REPEAT) or INDEXES_ROWS in node.attrs
            self.needs_order |= not takes_any_order
            return given[0]
        elif _concatenates_rows(node) and kinds in ({_Kind.OF_ID}, {_Kind.SUM}):
            return self._concatenated(node, given[0].kind)
        elif node.op == "DynamicPartition" and _is_partition_by_id(given):
            self.symbols.update(dims.symbols(value.dims[0] for value in node.outputs))
            return given[0]
        elif node.op.endswith("DynamicStitch") and len(given) == len(node.inputs):
            return self._stitched(node, given)
        elif kinds <= {_Kind.OF_ID, _Kind.SUM} and len({rows.lengths for rows in given}) <= 1:
            return self._row_by_row(node, given)
        raise _Observable

    def _concatenated(self, node: Node, kind: _Kind) -> _Rows:
        if any(self.is_affected(value) and value not in self.rows for value in node.inputs):
            raise _Observable
        lengths: list[Dim] = []
        for value in node.inputs[:-1]:
            lengths += self.rows[value].lengths if value in self.rows else value.dims[:1]
        return _Rows(kind, tuple(lengths))

    def _stitched(self, node: Node, given: list[_Rows]) -> _Rows:
        """Rows that were partitioned by id, put back in their order."""
        count = len(given) // 2
        is_inverse = (
            partitioned_range_size(node.inputs[:count]) == self._size
            and given[0].kind == _Kind.IOTA
        )
        if not is_inverse or {rows.kind for rows in given[count:]} != {_Kind.OF_ID}:
            raise _Observable
        return _Rows(_Kind.OF_ID, self._own_lengths)

    def _row_by_row(self, node: Node, given: list[_Rows]) -> _Rows:
        """Any op whose rule shows that it treats the rows independently."""
        factors = self._factors[node]
        if node.effect != Effect.NONE or factors.rule.split_together or not node.outputs:
            raise _Observable
        label = self._row_label(node, factors)
        if label in {*factors.unsplit, *factors.contiguous, *factors.rule.expand_if_split}:
            raise _Observable

        # Two partial sums of one id stay right only under a linear op.
        sums = [rows for rows in given if rows.kind == _Kind.SUM]
        is_linear = node.op in (*_COPIES, "Neg") or (node.op == "Mul" and len(sums) == 1)
        if (sums and not is_linear) or label in factors.rule.reduce:
            self.needs_distinct = True
        lengths = given[0].lengths if given else node.outputs[0].dims[:1]
        return _Rows(_Kind.SUM if sums else _Kind.OF_ID, lengths)

    def _row_label(self, node: Node, factors: Factors) -> Label:
        """The one label that the first dimension of all the op's affected tensors has."""
        labels = set()
        values = (*node.inputs, *node.outputs)
        for value, labelled in zip(values, (*factors.operands, *factors.results), strict=True):
            if labelled is None or not self.is_affected(value):
                continue
            is_tracked = value in self.rows or value in node.outputs
            has_row_label = labelled and labelled[0].dim == 0 and len(labelled[0].labels) == 1
            if not is_tracked or not has_row_label:
                raise _Observable
            labels.add(labelled[0].labels[0])
        if len(labels) != 1:
            raise _Observable
        return labels.pop()


def _concatenates_rows(node: Node) -> bool:
    return node.op == "ConcatV2" and is_number(node.inputs[-1], 0)


def _is_partition_by_id(given: list[_Rows]) -> bool:
    """Whether a DynamicPartition's second operand is a function of the ids of its first."""
    return len(given) == 2 and given[1] == _Rows(_Kind.OF_ID, given[0].lengths)
