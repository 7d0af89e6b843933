"""Parsing records. Each device parses its own."""

from collections.abc import Iterator, Sequence

from dtx.ir import Node, ShapeAttr, Span
from dtx.rules.declaration import CannotShard, Rule, Unsplit, rule
from dtx.rules.helpers.rowwise import RowWise


def _records(node: Node) -> RowWise:
    records, names = node.inputs[:2]
    if records.rank != 1:
        raise CannotShard("it parses a single record")
    if names.rank != 1 or not (names.dims[0] == 0 or names.shape == records.shape):
        raise CannotShard("its names are not known to be none, or one for each record")
    rows = RowWise(node, Span(records.dims[0]))
    rows.takes_rows(0, *([] if names.dims[0] == 0 else [1]))
    return rows


def _take(slots: Iterator[int], count: int) -> list[int]:
    return [next(slots) for _ in range(count)]


def _sparse(rows: RowWise, slots: Iterator[int], count: int, rank: int) -> None:
    for indices, values, shape in zip(*(_take(slots, count) for _ in range(3)), strict=True):
        rows.gives_sparse(indices, values, rows.usual(rank - 1), rows.gives_shape(shape, rank))


def _features(
    rows: RowWise, slots: Iterator[int], sparse: int, shapes: Sequence[ShapeAttr], ragged: int
) -> None:
    """The defaults of the dense features are the last operands."""
    _sparse(rows, slots, sparse, 2)
    for default, shape in enumerate(shapes, len(rows.node.inputs) - len(shapes)):
        if shape.dims is None or None in shape.dims[1:]:
            raise CannotShard("the shape of a dense feature is not known")
        if None in shape.dims:
            rows.gives_padded(next(slots), default, *map(Unsplit, shape.dims[1:]))
        else:
            rows.gives_rows(next(slots), *map(Unsplit, shape.dims))
    for values, splits in zip(_take(slots, ragged), _take(slots, ragged), strict=True):
        rows.gives_splits(splits, rows.gives_entries(values, rows.usual()))


@rule("ParseExample ParseExampleV2")
def parse_example(node: Node) -> Rule:
    rows, attrs = _records(node), node.attrs
    sparse, ragged = len(attrs["sparse_types"]), len(attrs.get("ragged_value_types", ()))
    _features(rows, iter(range(len(node.outputs))), sparse, attrs["dense_shapes"], ragged)
    return rows.rule()


@rule("ParseSequenceExample ParseSequenceExampleV2")
def parse_sequence_example(node: Node) -> Rule:
    rows, attrs, slots = _records(node), node.attrs, iter(range(len(node.outputs)))
    ragged = len(attrs.get("context_ragged_value_types", ()))
    _features(rows, slots, attrs["Ncontext_sparse"], attrs["context_dense_shapes"], ragged)
    _sparse(rows, slots, attrs["Nfeature_list_sparse"], 3)
    for shape in attrs["feature_list_dense_shapes"]:
        if shape.dims is None or None in shape.dims:
            raise CannotShard("the shape of a dense feature is not known")
        rows.gives_padded(next(slots), None, *map(Unsplit, shape.dims))
    for slot in _take(slots, attrs["Nfeature_list_dense"]):
        rows.gives_rows(slot)
    if attrs.get("feature_list_ragged_value_types"):
        raise CannotShard("it has a ragged feature list")
    return rows.rule()


@rule("DecodeCSV")
def decode_csv(node: Node) -> Rule:
    entries = list(range(node.inputs[0].rank))
    return Rule([entries], [entries] * len(node.outputs), fails=True)
