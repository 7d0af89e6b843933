"""Following where indices point, through the ops that feature pipelines put between a maker and a user of them."""

from collections.abc import Callable, Container, Iterable
from dataclasses import replace

import numpy as np

from dtx.ir import INDICES, Locality, Node, Span, Value, dims
from dtx.rules.declaration import CannotShard, Rule
from dtx.rules.helpers.operands import integers, is_iota, is_number, made_by
from dtx.rules.helpers.routing import locality_of, points_into
from dtx.rules.ops.slicing import slice_items

_ALL = slice(None, None, 1)


def note_localities(node: Node, rule: Rule) -> None:
    for at, locality in rule.localities.items():
        node.outputs[at].locality = locality
    result = node.outputs[0] if node.outputs else None
    if (
        result is None
        or node.op not in _FOLLOWERS
        or result.dtype not in INDICES
        or not result.rank
        or node.compiled
    ):
        return
    try:
        found = _FOLLOWERS[node.op](node)
    except CannotShard:
        return
    if found and (found.is_splits or dims.quotient(result.dims[0], found.source) is not None):
        result.locality = found


def of_either(value: Value, sides: Iterable[Value], inner: Container[Value]) -> Locality | None:
    """What to expect of a branch's result. Ragged tensors broadcast so, by each row's own number or else by 0."""
    for known in filter(None, map(locality_of, sides)):
        is_outer = not any(each.anchor in inner for each in dims.symbols(known.target))
        if is_outer and value.shape == (known.source,):
            return Locality(known.source, known.target, is_sure=False, is_ordered=False)
    return None


def _counting(node: Node) -> Locality | None:
    result = node.outputs[0]
    if node.is_constant:
        items = node.attrs["value"] if result.is_known and result.rank == 1 else None
        counts = items is not None and np.array_equal(items, np.arange(len(items)))
    else:
        counts = is_iota(node)
    return Locality(result.dims[0], Span(result.dims[0]), covers=True) if counts else None


def _rearranged(node: Node) -> Locality | None:
    value = node.inputs[0]
    return value.locality if value.shape == node.outputs[0].shape else locality_of(value)


def _repeated(node: Node) -> Locality | None:
    value, result = node.inputs[0], node.outputs[0]
    if not (known := locality_of(value)) or (value.rank, value.dims[0]) != (
        result.rank,
        result.dims[0],
    ):
        return None
    is_column = dims.product(value.dims[1:]) == 1
    return replace(
        known,
        covers=known.covers and value.shape == result.shape,
        is_ordered=known.is_ordered and is_column,
    )


def _sliced(node: Node) -> Locality | None:
    known, result = node.inputs[0].locality, node.outputs[0]
    if known is None:
        return None
    if node.op == "Slice":
        items = [
            _ALL if result.dims[0] == node.inputs[0].dims[0] else None,
            *integers(node.inputs[1])[1:],
        ]
    else:
        items = slice_items(node.attrs, *map(integers, node.inputs[1:]))
    if node.op == "StridedSlice" and all(item in (None, _ALL, Ellipsis) for item in items):
        return _rearranged(node)
    if known.is_splits:  # A row's start or end is where its entries lie, give or take.
        return (
            Locality(known.source, known.target, is_sure=False, is_ordered=False)
            if result.rank == 1
            else None
        )
    if known.columns is None or len(items) != 2 or items[0] not in (_ALL, Ellipsis):
        return None
    if not (
        items[1] == 0
        or (isinstance(items[1], slice) and items[1].start in (0, None) and items[1].step == 1)
    ):
        return None
    width = result.dims[1] if result.rank == 2 else 1
    return (
        replace(known, columns=known.columns[: width - 1] or None)
        if isinstance(width, int) and width
        else None
    )


def _near(node: Node) -> Locality | None:
    known = next(filter(None, map(locality_of, node.inputs)), None)
    if not known or not dims.count_of(known.target.size):
        return None
    size = node.outputs[0].dims[0]  # Two counts that broadcast give a third.
    return Locality(
        size if dims.count_of(size) else known.source, known.target, is_sure=False, is_ordered=False
    )


def _gathered(node: Node) -> Locality | None:
    (table, indices), result = node.inputs[:2], node.outputs[0]
    held, picked = (locality_of(each, is_vector=True) for each in (table, indices))
    if node.op == "GatherV2" and not is_number(node.inputs[2], 0):
        is_first = held and held.columns and is_number(node.inputs[2], 1) and is_number(indices, 0)
        return replace(held, columns=None) if held and is_first else None
    if (
        picked
        and (splits := table.locality)
        and splits.is_splits
        and points_into(picked.target, Span(splits.source))
    ):
        return (
            Locality(picked.source, splits.target, is_sure=False, is_ordered=False)
            if result.rank == 1
            else None
        )
    if not held or not picked or node.attrs.get("batch_dims"):
        return None
    is_vector = node.op == "GatherNd"
    if (picked.columns and not is_vector) or (held.columns and result.dims[1:] != table.dims[1:]):
        return None
    if (is_vector and indices.dims[-1] != 1 + len(picked.columns or ())) or node.attrs.get(
        "bad_indices_policy"
    ):
        return None
    span = Span(held.source, table.dims[0] // held.source)
    if not points_into(picked.target, span):
        return None
    # A row that is picked twice breaks the order, unless it holds one index only.
    is_uniform = held.columns or dims.product(table.dims[1:]) == 1
    is_ordered = held.is_ordered and picked.is_ordered and bool(is_uniform)
    is_sure = held.is_sure and picked.is_sure and picked.target == span
    covers = (
        held.covers and picked.covers and picked.target.size == table.dims[0] and not picked.columns
    )
    return replace(
        held, source=picked.source, is_sure=is_sure, is_ordered=is_ordered, covers=covers
    )


def _joined(node: Node) -> Locality | None:
    """Columns that become coordinates, or the lengths of rows that become their splits."""
    result = node.outputs[0]
    if node.op == "ConcatV2" and result.rank == 1:
        return _splits(node)
    first = node.inputs[0]
    if node.op == "Transpose":
        stack = made_by(first, "Pack")
        if not stack or stack.attrs["axis"] or integers(node.inputs[1]) != [1, 0]:
            return None
        first = stack.inputs[0]
    elif (node.attrs["axis"] if node.op == "Pack" else integers(node.inputs[-1])[0]) not in (1, -1):
        return None
    known, width = locality_of(first, is_vector=True), result.dims[-1]
    if not known or result.rank != 2 or not isinstance(width, int):
        return None
    if known.columns is None and dims.product(first.dims[1:]) != 1:
        return None
    return replace(known, columns=(-1,) * (width - 1) or None)


def _splits(node: Node) -> Locality | None:
    ends = (
        made_by(node.inputs[1], "Cumsum")
        if len(node.inputs) == 3 and is_number(node.inputs[0], 0)
        else None
    )
    if ends is None or ends.attrs["exclusive"] or ends.attrs["reverse"]:
        return None
    lengths = made_by(ends.inputs[0], "DenseBincount")
    if lengths is None or lengths.attrs["binary_output"] or 0 not in lengths.inputs[2].dims:
        return None
    rows, known = lengths.inputs[0], locality_of(lengths.inputs[0])
    if (
        not known
        or not known.is_ordered
        or rows.shape != (known.source,)
        or known.target != Span(*ends.outputs[0].dims)
    ):
        return None
    return Locality(known.target.size, Span(known.source), known.is_sure, is_splits=True)


_FOLLOWERS: dict[str, Callable[[Node], Locality | None]] = {
    **dict.fromkeys(("Const", "Range"), _counting),
    **dict.fromkeys(
        ("Identity", "StopGradient", "EnsureShape", "Cast", "Reshape", "Squeeze", "ExpandDims"),
        _rearranged,
    ),
    **dict.fromkeys(("Tile", "BroadcastTo"), _repeated),
    **dict.fromkeys(("Slice", "StridedSlice"), _sliced),
    **dict.fromkeys(("Add", "AddV2", "Minimum", "Maximum"), _near),
    **dict.fromkeys(("Gather", "GatherV2", "GatherNd"), _gathered),
    **dict.fromkeys(("Pack", "ConcatV2", "Transpose"), _joined),
}
