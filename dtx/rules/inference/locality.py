"""Propagates `Locality`, the knowledge that each device's indices point into its own block.

An op such as `Where` produces such indices, and an op such as a gather profits from them, since it
then has to send nothing. In between, feature pipelines cast, slice, reshape and gather the indices.
This module follows the locality through those ops.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.ir import INDICES, Dim, Locality, Node, Span, Value, dims
from dtx.rules.declaration import CannotShard, Rule
from dtx.rules.helpers.operands import integers, is_iota, is_number, made_by
from dtx.rules.helpers.routing import coordinate_count, locality_of, points_into
from dtx.rules.helpers.row_splits import splits_locality, summed_lengths
from dtx.rules.ops.slicing import slice_items

_FULL_SLICE = slice(None, None, 1)


def note_localities(node: Node, rule: Rule) -> None:
    """Set the locality of a node's results, from its rule or from those of its operands."""
    for slot, declared in rule.localities.items():
        node.outputs[slot].locality = declared
    if node.op not in _PROPAGATORS or node.compiled or not node.outputs:
        return
    result = node.outputs[0]
    if result.dtype not in INDICES or result.rank == 0:
        return
    try:
        locality = _PROPAGATORS[node.op](node)
    except CannotShard:  # An operand that it needs, such as an axis, is not a constant.
        return
    if locality is None:
        return
    if locality.is_splits or dims.quotient(result.dims[0], locality.source) is not None:
        result.locality = locality


def branch_locality(
    value: Value, sides: Iterable[Value], inner: Container[Value]
) -> Locality | None:
    """The locality to expect of a branch's result: that of the first of its `sides` that has one.

    Ragged tensors broadcast through such a branch, which gives either each row's own index or 0.
    The locality may not mention a size that is read from a tensor in `inner`, within the branch.
    """
    for side in sides:
        locality = locality_of(side)
        if locality is None or value.shape != (locality.source,):
            continue
        if not any(symbol.anchor in inner for symbol in dims.symbols(locality.target)):
            return _expected(locality.source, locality.target)
    return None


def _expected(source: Dim, target: Span) -> Locality:
    """A locality that is likely but not proved, so that only costs rely on it."""
    return Locality(source, target, is_sure=False, is_ordered=False)


def _is_one_column(value: Value) -> bool:
    return dims.product(value.dims[1:]) == 1


def _of_iota(node: Node) -> Locality | None:
    """The indices 0, 1, 2, ... each point at their own position."""
    result = node.outputs[0]
    if node.is_constant:
        counts_up = result.is_known and result.rank == 1 and _is_arange(node.attrs["value"])
    else:
        counts_up = is_iota(node)
    return Locality(result.dims[0], Span(result.dims[0]), covers=True) if counts_up else None


def _is_arange(vector: NDArray[Any]) -> bool:
    if len(vector) and vector[-1] != len(vector) - 1:  # This rules out most constants cheaply.
        return False
    return np.array_equal(vector, np.arange(len(vector)))


def _of_reshape(node: Node) -> Locality | None:
    """Plain indices survive any reshape. Coordinates and row splits need the shape to stay."""
    operand = node.inputs[0]
    return operand.locality if operand.shape == node.outputs[0].shape else locality_of(operand)


def _of_repetition(node: Node) -> Locality | None:
    """A Tile or a BroadcastTo keeps the locality if it leaves the first dimension alone."""
    operand, result = node.inputs[0], node.outputs[0]
    locality = locality_of(operand)
    if locality is None or operand.rank != result.rank or operand.dims[0] != result.dims[0]:
        return None
    return replace(
        locality,
        covers=locality.covers and operand.shape == result.shape,
        is_ordered=locality.is_ordered and _is_one_column(operand),
    )


def _of_slice(node: Node) -> Locality | None:
    operand, result = node.inputs[0], node.outputs[0]
    locality = operand.locality
    if locality is None:
        return None
    # The slice as a Python subscript. For a Slice, only the starts matter beyond the rows.
    subscript: list[Any]
    if node.op == "Slice":
        keeps_rows = result.dims[0] == operand.dims[0]
        subscript = [_FULL_SLICE if keeps_rows else None, *integers(node.inputs[1])[1:]]
    else:
        subscript = slice_items(node.attrs, *map(integers, node.inputs[1:]))
        if all(item in (None, _FULL_SLICE, Ellipsis) for item in subscript):
            return _of_reshape(node)
    if locality.is_splits:
        # The rows' starts or ends point about to where their entries lie.
        return _expected(locality.source, locality.target) if result.rank == 1 else None
    if locality.columns is None or not _takes_leading_columns(subscript):
        return None
    width = result.dims[1] if result.rank == 2 else 1
    if not isinstance(width, int) or width == 0:
        return None
    return replace(locality, columns=locality.columns[: width - 1] or None)


def _takes_leading_columns(subscript: list[Any]) -> bool:
    """Whether a subscript is `[:, 0]` or `[:, :n]`."""
    if len(subscript) != 2:
        return False
    rows, columns = subscript
    if rows not in (_FULL_SLICE, Ellipsis):
        return False
    if isinstance(columns, slice):
        return columns.start in (0, None) and columns.step == 1
    return bool(columns == 0)


def _of_arithmetic(node: Node) -> Locality | None:
    """Indices into a count are expected to stay near their block if they are offset or clamped."""
    locality = next(filter(None, map(locality_of, node.inputs)), None)
    if locality is None or not dims.count_of(locality.target.size):
        return None
    length = node.outputs[0].dims[0]  # Two counts that broadcast give a third.
    return _expected(length if dims.count_of(length) else locality.source, locality.target)


def _of_gather(node: Node) -> Locality | None:
    """The locality of what is gathered from a table that itself holds indices."""
    table, indices = node.inputs[:2]
    of_table = locality_of(table, is_vector=True)
    of_indices = locality_of(indices, is_vector=True)
    if node.op == "GatherV2" and not is_number(node.inputs[2], 0):
        takes_first_column = is_number(node.inputs[2], 1) and is_number(indices, 0)
        if of_table and of_table.columns and takes_first_column:
            return replace(of_table, columns=None)
        return None
    if merged := _of_merged_splits(table, indices):
        return merged
    if of_indices is None:
        return None
    if table.locality and table.locality.is_splits:
        # The starts or ends of some rows point about to where those rows' entries lie.
        picks_rows = points_into(of_indices.target, Span(table.locality.source))
        if picks_rows and node.outputs[0].rank == 1:
            return _expected(of_indices.source, table.locality.target)
        return None
    if of_table is None or not _gathers_rows(node, of_table, of_indices):
        return None
    return _composed(table, of_table, of_indices)


def _of_merged_splits(inner_splits: Value, outer_splits: Value) -> Locality | None:
    """The splits of an inner ragged dimension, at those of the outer one, merge the two."""
    inner = inner_splits.locality
    if inner is None or not inner.is_splits:
        return None
    outer = splits_locality(outer_splits, inner_splits)
    if outer is None or not outer.is_sure or outer.target.size != inner.source:
        return None
    return Locality(outer.source, inner.target, is_sure=False, is_splits=True)


def _gathers_rows(node: Node, of_table: Locality, of_indices: Locality) -> bool:
    """Whether a gather uses its indices, and keeps its table's rows, as their localities assume."""
    table, indices = node.inputs[:2]
    if node.attrs.get("batch_dims") or node.attrs.get("bad_indices_policy"):
        return False
    if of_table.columns and node.outputs[0].dims[1:] != table.dims[1:]:
        return False
    if node.op == "GatherNd":
        return indices.dims[-1] == coordinate_count(of_indices)
    return not of_indices.columns


def _composed(table: Value, of_table: Locality, of_indices: Locality) -> Locality | None:
    """Indices that are local to a table pick entries that are local to what the table indexes."""
    table_span = Span(of_table.source, table.dims[0] // of_table.source)
    if not points_into(of_indices.target, table_span):
        return None
    # A row that is picked twice breaks the order, unless it holds only one index.
    has_one_index = bool(of_table.columns) or _is_one_column(table)
    picks_every_row = (
        of_indices.covers and of_indices.target.size == table.dims[0] and not of_indices.columns
    )
    return replace(
        of_table,
        source=of_indices.source,
        is_sure=of_table.is_sure and of_indices.is_sure and of_indices.target == table_span,
        is_ordered=of_table.is_ordered and of_indices.is_ordered and has_one_index,
        covers=of_table.covers and picks_every_row,
    )


def _of_join(node: Node) -> Locality | None:
    """Columns that are joined become coordinates, which have the locality of the first column."""
    result = node.outputs[0]
    if node.op == "ConcatV2" and result.rank == 1:
        return _of_row_splits(node)
    first = _first_joined_column(node)
    if first is None:
        return None
    locality = locality_of(first, is_vector=True)
    width = result.dims[-1]
    if locality is None or result.rank != 2 or not isinstance(width, int):
        return None
    if locality.columns is None and not _is_one_column(first):
        return None
    unknown_bounds = (-1,) * (width - 1)
    return replace(locality, columns=unknown_bounds or None)


def _first_joined_column(node: Node) -> Value | None:
    """The first of the tensors that a node joins as columns, if that is what it does."""
    if node.op == "Transpose":  # tf.transpose(tf.stack(columns))
        pack = made_by(node.inputs[0], "Pack")
        if pack and pack.attrs["axis"] == 0 and integers(node.inputs[1]) == [1, 0]:
            return pack.inputs[0]
        return None
    axis = node.attrs["axis"] if node.op == "Pack" else integers(node.inputs[-1])[0]
    return node.inputs[0] if axis in (1, -1) else None


def _of_row_splits(concat: Node) -> Locality | None:
    """Recognises `concat([0], cumsum(bincount(row_ids)))`, which turns row ids into row splits."""
    lengths = summed_lengths(concat)
    bincount = made_by(lengths, "DenseBincount") if lengths else None
    if bincount is None or bincount.attrs["binary_output"]:
        return None
    row_ids, _, weights = bincount.inputs
    if 0 not in weights.dims:  # An empty tensor stands for no weights.
        return None
    locality = locality_of(row_ids)
    if locality is None or not locality.is_ordered or row_ids.shape != (locality.source,):
        return None
    if locality.target != Span(*bincount.outputs[0].dims):
        return None
    rows, entries = locality.target.size, locality.source
    return Locality(rows, Span(entries), is_sure=locality.is_sure, is_splits=True)


# By op type: what gives the locality of the op's first result.
_PROPAGATORS: dict[str, Callable[[Node], Locality | None]] = {
    **dict.fromkeys(("Const", "Range"), _of_iota),
    **dict.fromkeys(("Identity", "StopGradient", "EnsureShape", "Cast"), _of_reshape),
    **dict.fromkeys(("Reshape", "Squeeze", "ExpandDims"), _of_reshape),
    **dict.fromkeys(("Tile", "BroadcastTo"), _of_repetition),
    **dict.fromkeys(("Slice", "StridedSlice"), _of_slice),
    **dict.fromkeys(("Add", "AddV2", "Minimum", "Maximum"), _of_arithmetic),
    **dict.fromkeys(("Gather", "GatherV2", "GatherNd"), _of_gather),
    **dict.fromkeys(("Pack", "ConcatV2", "Transpose"), _of_join),
}
