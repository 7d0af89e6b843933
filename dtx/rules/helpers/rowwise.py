"""Builds the rules of ops that treat each row of a sparse or ragged batch by itself.

A row may have any number of entries. Each device runs the op on its own rows, renumbered from 0, so
only widths and lengths have to cross between devices. The rule of SparseToDense is in essence:

    rows = RowWise(node, rows_of(node, 0))
    rows.takes_sparse(indices=0, values=2, shape=1)
    rows.gives_rows(0, Unsplit(width))
    return rows.rule()

Here a `position` is that of an operand, and a `slot` is that of a result.
"""

from collections.abc import Sequence
from dataclasses import replace

from dtx.ir import Count, Dim, Locality, Node, Span, dims
from dtx.ir.dims import Symbol
from dtx.rules.declaration import UNSPLIT, CannotShard, Dims, Entry, Resized, Rule, Unsplit
from dtx.rules.expansion import EmitHook, Expansion, Local
from dtx.rules.helpers.operands import elements
from dtx.rules.helpers.routing import Router, coordinate_count, locality_of
from dtx.rules.helpers.row_splits import splits_locality, uniform_length
from dtx.rules.helpers.rowwise_expansion import Call, Entries, RowSplits, RowWiseExpander
from dtx.spmd import Sharded

ROW = "row"  # the label of the batch's rows
_USUAL_ROW_LENGTH = 8  # the entries in a row, where costs must guess
_UNEQUAL_ROWS = "its operands are not known to have equally many rows"


def rows_of(node: Node, position: int, size: Dim | None = None) -> Span:
    """The rows that an operand's row ids, or first coordinates, refer to.

    Raises CannotShard unless they are known to ascend, and to be of `size` rows if that is given.
    """
    operand = node.inputs[position]
    locality = locality_of(operand, is_vector=True)
    if locality is None or not locality.is_ordered:
        raise CannotShard(f"{operand.name} is not known to follow the order of a batch")
    if size is not None and size != locality.target.size:
        raise CannotShard(f"{operand.name} is not known to be of {size} rows")
    return locality.target


def rows_of_splits(node: Node, position: int, values: int) -> Span:
    """The rows of the ragged tensor whose row splits and values these operands hold."""
    return Span(_locality_of_splits(node, position, values).source)


def _locality_of_splits(node: Node, position: int, values: int) -> Locality:
    splits = node.inputs[position]
    locality = splits_locality(splits, node.inputs[values])
    if locality is None:
        raise CannotShard(f"{splits.name} is not known to divide values into the rows of a batch")
    return locality


def weights_of(node: Node, position: int, values_at: int) -> list[int]:
    """The position of a bincount's weights as a list, which is empty if it has no weights."""
    weights = node.inputs[position]
    if 0 in weights.dims:  # An empty tensor stands for no weights.
        return []
    if weights.shape != node.inputs[values_at].shape:
        raise CannotShard("it is not known whether it has weights")
    return [position]


class RowWise:
    """Builds one rule: `takes_*` describe the operands, `gives_*` the results, and `rule` ends it.

    An operand that is not described is needed replicated. Where a method takes `rest`, those are
    the entries for the dimensions after the first.
    """

    def __init__(
        self, node: Node, rows: Span, drops_negative: bool = False, rows_must_agree: bool = False
    ) -> None:
        """With `rows_must_agree`, the op fails unless all operands have equally many rows."""
        if node.compiled:
            raise CannotShard("XLA compiles it")
        self.node = node
        self.rows = rows
        self._rows_must_agree = rows_must_agree
        self.router = Router(ROW, rows, drops_negative)
        self._expander = RowWiseExpander(node, self.router)
        self._operands: list[Dims | None] = [None] * len(node.inputs)
        self._results: list[Dims | None] = [None] * len(node.outputs)
        self._rule = Rule(
            self._operands,
            self._results,
            split_together=[ROW],
            expand_if_split=[ROW],
            may_fail=True,
        )
        self._row_entry = self._rule.label_span(ROW, rows)

    def rule(self, call: Call = Local.with_operands, *emit_hooks: EmitHook) -> Rule:
        """The finished rule. `call` emits the op for one device, given the operands to replace."""
        self._expander.call = call
        all_hooks = [*self._expander.emit_hooks(), *emit_hooks]
        return replace(self._rule, expand=self.expand, emit_hooks=all_hooks)

    def expand(self, op: Expansion) -> Sequence[Sharded]:
        """The rule's `expand` hook, for a rule that wraps it in one of its own."""
        return self._expander.expand(op)

    def guessed_count(self, depth: int = 1) -> Count:
        """A guess at the number of entries, for rows that are nested `depth` levels deep."""
        return Count(self.rows.size * _USUAL_ROW_LENGTH**depth)

    # Operands.

    def takes_rows(self, *positions: int) -> None:
        """Dense operands, whose first dimension is the rows."""
        for position in positions:
            if not self.node.inputs[position].rank:
                raise CannotShard(_UNEQUAL_ROWS)
            self._check_rows(self.node.inputs[position].dims[0])
        self._label_operands(positions, self._row_entry)

    def takes_sparse(self, indices: int, values: int, shape: int) -> None:
        """The three operands of a sparse tensor. Its values may be one scalar."""
        self._check_rows(rows_of(self.node, indices).size)
        payloads = [values] if self.node.inputs[values].rank else []
        self.takes_entries(indices, *payloads)
        self.takes_shape(shape)

    def takes_entries(self, position: int, *payloads: int, rest: Dims | None = None) -> Entry:
        """An operand of row ids or coordinates, and payloads that have an element for each of them.

        Returns the entry for their first dimension.
        """
        keys = self.node.inputs[position]
        columns = keys.dims[1] if keys.rank == 2 else 1
        if keys.rank not in (1, 2) or not isinstance(columns, int) or columns == 0:
            raise CannotShard(f"the rank that {keys.name} indexes is not known")
        locality = locality_of(keys, is_vector=True)
        if locality and columns != coordinate_count(locality):
            raise CannotShard(f"{keys.name} holds no coordinates")

        # Split the entries in the units for which their locality holds, so that they stay local.
        count = keys.dims[0]
        units = locality.source if locality else count
        if units != 0 and self._have_length(payloads, count):
            span = Span(units, count // units)
        else:
            span = Span(count)
        entry = self._add_label(f"entry {position}", span)
        self._label_operands([position], entry)
        self._label_operands(payloads, entry, rest)
        self._expander.entries[position] = Entries(payloads, columns)
        return entry

    def takes_splits(self, position: int, *values: int, checks_end: bool = True) -> None:
        """The row splits of a ragged tensor, and the operands that they divide into rows.

        With `checks_end`, the op fails unless the last split is the number of values.
        """
        locality = _locality_of_splits(self.node, position, values[0])
        self._check_rows(locality.source)
        if self.rows.inner != 1:
            raise CannotShard(_UNEQUAL_ROWS)
        if not self._have_length(values, locality.target.size):
            raise CannotShard("its splits are not known to be those of its values")
        # Each device has all the splits of a dense dimension, since those follow from sizes.
        is_uniform = uniform_length(self.node.inputs[position]) is not None
        self._operands[position] = None if is_uniform else [Resized(ROW)]
        self._label_operands(values, self._add_label(f"entry {position}", locality.target))
        self._expander.split_operands[position] = RowSplits(values, locality, is_uniform)
        self._expander.checks_end = checks_end

    def takes_shape(self, position: int, may_be_open: bool = False) -> None:
        """A shape whose first element is the number of rows, or may be -1 if it `may_be_open`."""
        first = elements(self.node.inputs[position])[:1]
        is_open = may_be_open and first == [-1]
        if first != [self.rows.size] and not is_open:
            raise CannotShard(_UNEQUAL_ROWS)
        self._expander.shape_operands.append(position)

    # Results.

    def gives_rows(self, slot: int, *rest: Entry) -> None:
        """A dense result, whose first dimension is the rows."""
        self._results[slot] = [self._row_entry, *rest]

    def gives_segments(self, position: int, *rest: Entry) -> None:
        """The one result of a segment op, which ends at the last row that this operand names.

        The rule's `call` must give all the rows of a block. Any beyond the last are then trimmed.
        """
        locality = self.node.inputs[position].locality
        if locality and locality.covers:
            self.gives_rows(0, *rest)
        else:
            self.gives_entries(0, Count(self.rows.size), *rest)
            self._expander.segment_ids = position

    def gives_padded(self, slot: int, filler: int | None, *rest: Entry) -> None:
        """A result whose rows are padded to the widest, with the operand `filler` or with zeros."""
        width = Symbol(self.node.outputs[slot], 1, "size").dim
        self.gives_rows(slot, Unsplit(width), *rest)
        self._expander.padded_results[slot] = filler

    def gives_entries(
        self, slot: int, count: Count, *rest: Entry, alike: Sequence[int] = ()
    ) -> Dim:
        """A result whose length depends on data. Returns that length, which `alike` share."""
        length = self.node.outputs[slot].counted(count)
        entry = self._add_label(f"result {slot}", Span(length))
        self._results[slot] = [entry, *rest]
        for other in alike:
            self._results[other] = [entry]
        return length

    def gives_sparse(
        self,
        slot: int,
        values: int,
        count: Count,
        columns: Sequence[Dim] | None,
        covers: bool = False,
    ) -> None:
        """The coordinates of a sparse result, in the order of their rows, and its values.

        `columns` bound the coordinates after the first. With None, the result is a vector of row
        ids. It `covers` if every row has an entry.
        """
        rest = [] if columns is None else [Unsplit(1 + len(columns))]
        length = self.gives_entries(slot, count, *rest, alike=[values])
        self._expander.coordinate_results.append(slot)
        bounds = tuple(columns) if columns else None
        self.set_locality(slot, Locality(length, self.rows, covers=covers, columns=bounds))

    def gives_shape(self, slot: int, rank: int) -> list[Dim]:
        """The dense shape of a sparse result: the number of rows, and then the widths.

        A width is the most that any row has of that dimension. Returns the widths.
        """
        shape = self.node.outputs[slot]
        widths: list[Dim] = [
            Symbol(shape, dim, "element").never_negative() for dim in range(1, rank)
        ]
        self._results[slot] = [Unsplit(rank)]
        self._rule.known_elements = {**self._rule.known_elements, slot: [self.rows.size, *widths]}
        self._expander.shape_results.append(slot)
        return widths

    def gives_splits(self, slot: int, count: Dim) -> None:
        """The row splits of a ragged result that has `count` values."""
        if self.rows.inner != 1:
            raise CannotShard("its rows are subdivisions of a batch's rows")
        self._results[slot] = [Resized(ROW, self.rows.size + 1)]
        self._expander.split_results.append(slot)
        self.set_locality(slot, Locality(self.rows.size, Span(count), is_splits=True))

    def gives_index_map(self, slot: int, entry: Entry) -> None:
        """For each entry that the op takes, that entry's index in the op's first result."""
        self._results[slot] = [entry]
        self._expander.index_map_result = slot

    def set_locality(self, slot: int, locality: Locality) -> None:
        """Declare where the indices in a result point."""
        self._rule.localities = {**self._rule.localities, slot: locality}

    def _add_label(self, label: str, span: Span) -> Entry:
        """Add a label that is split together with the rows, and return its entry."""
        self._rule.split_together = [*self._rule.split_together, label]
        return self._rule.label_span(label, span)

    def _check_rows(self, size: Dim) -> None:
        """Raises CannotShard unless an operand with this many rows is known to have the op's."""
        if size == self.rows.size:
            return
        if not self._rows_must_agree or not dims.from_inputs([size, self.rows.size]):
            raise CannotShard(_UNEQUAL_ROWS)
        equal = (self.rows.size, size, "its operands must have equally many rows")
        raise CannotShard(_UNEQUAL_ROWS, requires_equal=equal)

    def _have_length(self, positions: Sequence[int], length: Dim) -> bool:
        return all(self.node.inputs[position].dims[:1] == (length,) for position in positions)

    def _label_operands(
        self, positions: Sequence[int], first: Entry, rest: Dims | None = None
    ) -> None:
        for position in positions:
            unsplit = [UNSPLIT] * (self.node.inputs[position].rank - 1)
            self._operands[position] = [first, *(unsplit if rest is None else rest)]
