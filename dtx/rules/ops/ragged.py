"""Ragged tensors, split by their rows. Their row splits stay global offsets."""

from dtx.ir import Count, Dim, Locality, Node, Span, dims
from dtx.rules.declaration import CannotShard, Rule, Unsplit, rule
from dtx.rules.helpers.operands import elements
from dtx.rules.helpers.rowwise import RowWise, rows_of, rows_of_splits, weights_of


def ragged_rows(node: Node, row_splits: int, values: int, checks_end: bool = True) -> RowWise:
    """Starts the rule of an op whose operands at these positions form a ragged tensor."""
    rows = RowWise(node, rows_of_splits(node, row_splits, values))
    rows.takes_splits(row_splits, values, checks_end=checks_end)
    return rows


@rule("RaggedTensorToTensor")
def to_tensor(node: Node) -> Rule:
    """The operands are the shape, the values, the default and the row partitions.

    A size of -1 in the shape, or a shape that is a scalar, leaves sizes to the data.
    """
    shape, values = node.inputs[:2]
    partition_types = node.attrs["row_partition_types"]
    if partition_types == ["ROW_SPLITS"]:
        rows = ragged_rows(node, row_splits=3, values=1, checks_end=False)
    elif partition_types == ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]:
        rows = RowWise(node, rows_of(node, 4, elements(node.inputs[3])[0]))
        rows.takes_entries(4, 1)
        rows.takes_shape(3)
    else:
        raise CannotShard("it has several ragged dimensions")
    sizes: list[Dim] = [-1] * (values.rank + 1)
    if shape.rank:
        rows.takes_shape(0, may_be_open=True)
        sizes = elements(shape)
    are_signs_known = all(size == -1 or dims.at_most(0, size) for size in sizes)
    if len(sizes) != values.rank + 1 or not are_signs_known:
        raise CannotShard("it is not known which sizes it is given")
    width = sizes[1]
    features = [
        Unsplit(actual if asked == -1 else asked)
        for asked, actual in zip(sizes[2:], values.dims[1:], strict=True)
    ]
    if width == -1:
        rows.gives_padded(0, 2, *features)
    else:
        rows.gives_rows(0, Unsplit(width), *features)
    return rows.rule()


@rule("RaggedTensorToSparse")
def to_sparse(node: Node) -> Rule:
    values = node.inputs[-1]
    if len(node.inputs) != 2 or values.rank != 1:
        raise CannotShard("its rows are not vectors")
    rows = ragged_rows(node, row_splits=0, values=1)
    widths = rows.gives_shape(2, rank=2)
    rows.gives_sparse(0, 1, Count(values.dims[0], is_derived=True), widths)
    return rows.rule()


@rule("RaggedRange")
def ragged_range(node: Node) -> Rule:
    vectors = [position for position, value in enumerate(node.inputs) if value.rank]
    if len({node.inputs[position].shape for position in vectors}) != 1:
        raise CannotShard("its operands are not known to have equally many rows")
    rows = RowWise(node, Span(node.inputs[vectors[0]].dims[0]))
    rows.takes_rows(*vectors)
    starts = node.inputs[0].locality
    if starts is not None and dims.count_of(starts.target.size):
        # The ranges slice the rows of another ragged tensor, and so point into its values.
        count = rows.gives_entries(1, Count(starts.target.size))
        rows.gives_splits(0, count)
        rows.set_locality(1, Locality(count, starts.target, is_sure=False, is_ordered=False))
    else:
        count = rows.gives_entries(1, rows.guessed_count())
        rows.gives_splits(0, count)
    return rows.rule()


@rule("RaggedBincount")
def bincount(node: Node) -> Rule:
    rows = RowWise(node, rows_of_splits(node, 0, 1))
    rows.takes_splits(0, 1, *weights_of(node, 3, 1))
    rows.gives_rows(0, Unsplit(elements(node.inputs[2])[0]))
    return rows.rule()


@rule("RaggedCross")
def cross(node: Node) -> Rule:
    """The operands are, in groups: the ragged features' values and row splits, the sparse
    features' indices, values and shapes, and the dense features.
    """
    ragged = len(node.attrs["ragged_values_types"])
    sparse = node.attrs["Nsparse"]
    first_sparse = 2 * ragged
    first_dense = first_sparse + 3 * sparse
    if ragged:
        span = rows_of_splits(node, ragged, 0)
    elif sparse:
        span = rows_of(node, 0)
    else:
        span = Span(node.inputs[0].dims[0])
    rows = RowWise(node, span, rows_must_agree=True)
    for values in range(ragged):
        rows.takes_splits(ragged + values, values, checks_end=False)
    for indices in range(first_sparse, first_sparse + sparse):
        rows.takes_sparse(indices, indices + sparse, indices + 2 * sparse)
    rows.takes_rows(*range(first_dense, len(node.inputs)))
    count = rows.gives_entries(0, rows.guessed_count())
    rows.gives_splits(1, count)
    return rows.rule()
