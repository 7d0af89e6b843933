"""Ragged tensors, split by their rows. Their splits stay global."""

from dtx.ir import Count, Dim, Locality, Node, Span, dims
from dtx.rules.declaration import CannotShard, Rule, Unsplit, rule
from dtx.rules.helpers.operands import elements
from dtx.rules.helpers.rowwise import RowWise, rows_of, rows_of_splits, weights_of


@rule("RaggedTensorToTensor")
def to_tensor(node: Node) -> Rule:
    kinds, values = node.attrs["row_partition_types"], node.inputs[1]
    if kinds == ["ROW_SPLITS"]:
        rows = RowWise(node, rows_of_splits(node, 3))
        rows.takes_splits(3, 1)
    elif kinds == ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]:
        rows = RowWise(node, rows_of(node, 4, elements(node.inputs[3])[0]))
        rows.takes_entries(4, 1)
        rows.takes_shape(3)
    else:
        raise CannotShard("it has several ragged dimensions")
    sizes: list[Dim] = [-1] * (values.rank + 1)
    if node.inputs[0].rank:
        rows.takes_shape(0, may_be_open=True)
        sizes = elements(node.inputs[0])
    if len(sizes) != values.rank + 1 or not all(
        size == -1 or dims.at_most(0, size) for size in sizes
    ):
        raise CannotShard("it is not known which sizes it is given")
    rest = [
        Unsplit(own if size == -1 else size)
        for size, own in zip(sizes[2:], values.dims[1:], strict=True)
    ]
    if sizes[1] == -1:
        rows.gives_padded(0, 2, *rest)
    else:
        rows.gives_rows(0, Unsplit(sizes[1]), *rest)
    return rows.rule()


@rule("RaggedTensorToSparse")
def to_sparse(node: Node) -> Rule:
    values = node.inputs[-1]
    if len(node.inputs) != 2 or values.rank != 1:
        raise CannotShard("its rows are no vectors")
    rows = RowWise(node, rows_of_splits(node, 0))
    rows.takes_splits(0, 1)
    rows.gives_sparse(0, 1, Count(values.dims[0], is_derived=True), rows.gives_shape(2, 2))
    return rows.rule()


@rule("RaggedRange")
def ragged_range(node: Node) -> Rule:
    vectors = [at for at, value in enumerate(node.inputs) if value.rank]
    if len({node.inputs[at].shape for at in vectors}) != 1:
        raise CannotShard("its operands are not known to have equally many rows")
    rows, starts = RowWise(node, Span(node.inputs[vectors[0]].dims[0])), node.inputs[0].locality
    rows.takes_rows(*vectors)
    is_slice = starts is not None and dims.count_of(starts.target.size)
    count = rows.gives_entries(
        1, Count(starts.target.size) if starts and is_slice else rows.usual()
    )
    rows.gives_splits(0, count)
    if starts and is_slice:
        rows.locates(1, Locality(count, starts.target, is_sure=False, is_ordered=False))
    return rows.rule()


@rule("RaggedBincount")
def bincount(node: Node) -> Rule:
    rows = RowWise(node, rows_of_splits(node, 0))
    rows.takes_splits(0, 1, *weights_of(node, 3, 1))
    rows.gives_rows(0, Unsplit(elements(node.inputs[2])[0]))
    return rows.rule()


@rule("RaggedCross")
def cross(node: Node) -> Rule:
    ragged, sparse = len(node.attrs["ragged_values_types"]), node.attrs["Nsparse"]
    first, dense = 2 * ragged, range(2 * ragged + 3 * sparse, len(node.inputs))
    span = (
        rows_of_splits(node, ragged)
        if ragged
        else rows_of(node, 0)
        if sparse
        else Span(node.inputs[0].dims[0])
    )
    rows = RowWise(node, span)
    for at in range(ragged):
        rows.takes_splits(ragged + at, at)
    for at in range(first, first + sparse):
        rows.takes_sparse(at, at + sparse, at + 2 * sparse)
    rows.takes_rows(*dense)
    rows.gives_splits(1, rows.gives_entries(0, rows.usual()))
    return rows.rule()
