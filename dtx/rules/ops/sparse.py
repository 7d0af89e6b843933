"""Sparse tensors, split by their rows. Their coordinates stay global."""

import contextlib

from dtx.ir import Count, Dim, Locality, Node, Span, dims
from dtx.rules.declaration import UNSPLIT, CannotShard, Rule, Unsplit, rule
from dtx.rules.helpers.operands import axis_in, elements, integers
from dtx.rules.helpers.routing import table_span
from dtx.rules.helpers.rowwise import RowWise, rows_of, weights_of
from dtx.rules.traits import Trait


def _of_sparse(node: Node, indices: int, values: int, shape: int) -> RowWise:
    rows = RowWise(node, rows_of(node, indices))
    rows.takes_sparse(indices, values, shape)
    return rows


def _shape(node: Node, at: int) -> list[Dim]:
    if not (sizes := elements(node.inputs[at])):
        raise CannotShard("its sparse tensor is a scalar")
    return sizes


@rule("SparseFillEmptyRows")
@rule("RaggedFillEmptyRows", Trait.MISHANDLES_EMPTY)  # Of no rows, its row ids are a matrix.
def fill_empty_rows(node: Node) -> Rule:
    """It sorts the entries by row, so they may come in any order."""
    keys, size = node.inputs[0], _shape(node, 2)[0]
    rows, known = RowWise(node, table_span(node, 0, size)[0]), keys.locality
    entry = rows.takes_entries(0, 1)
    rows.takes_shape(2)
    bounds = (
        known.columns
        if known and known.columns and known.is_ordered
        else [-1] * (len(_shape(node, 2)) - 1)
    )
    rows.gives_sparse(
        0,
        1,
        Count(dims.maximum(keys.dims[0], size)),
        bounds if keys.rank == 2 else None,
        covers=True,
    )
    rows.gives_rows(2)
    rows.gives_places(3, entry)
    return rows.rule()


@rule("SparseReshape")
def sparse_reshape(node: Node) -> Rule:
    """Each entry's new coordinates follow from its own."""
    keys, before, after = node.inputs[0], elements(node.inputs[1]), elements(node.inputs[2])
    if (
        after.count(-1) == 1
        and (rest := dims.quotient(dims.product(before), -dims.product(after))) is not None
    ):
        after[after.index(-1)] = rest
    declared = Rule([[0, UNSPLIT]], [[0, Unsplit(len(after))], [Unsplit(len(after))]], fails=True)
    if not before or not after or not all(dims.at_most(0, size) for size in after):
        return declared
    declared.known, known = {1: after}, keys.locality
    if (
        known
        and known.target.size == before[0]
        and (inner := dims.quotient(after[0], known.target.blocks)) is not None
    ):
        # Coordinates beyond their bounds would spill into other rows.
        is_within = known.columns == (tuple(before[1:]) or None)
        covers, is_sure, is_ordered = (
            is_within and each
            for each in (known.covers and after[0] == before[0], known.is_sure, known.is_ordered)
        )
        target, columns = Span(known.target.blocks, inner), tuple(after[1:]) or None
        declared.localities = {
            0: Locality(known.source, target, is_sure, is_ordered, covers, columns)
        }
    return declared


@rule("SparseToDense")
def sparse_to_dense(node: Node) -> Rule:
    sizes = elements(node.inputs[1])
    try:
        rows = _of_sparse(node, 0, 2, 1)
    except CannotShard:
        return Rule([], [list(map(Unsplit, sizes))], fails=True)
    rows.gives_rows(0, *map(Unsplit, sizes[1:]))
    return rows.rule()


@rule("SparseReorder")
def sparse_reorder(node: Node) -> Rule:
    rows, known = _of_sparse(node, 0, 1, 2), node.inputs[0].locality
    assert known is not None
    rows.gives_sparse(0, 1, Count(node.inputs[0].dims[0], is_derived=True), known.columns or ())
    return rows.rule()


@rule("SparseSlice")
def sparse_slice(node: Node) -> Rule:
    rows, rank = _of_sparse(node, 0, 1, 2), len(_shape(node, 2))
    if _shape(node, 3)[0] != 0 or _shape(node, 4)[0] != rows.rows.size:
        raise CannotShard("it is not known to keep every row")
    rows.gives_shape(2, rank)
    rows.gives_sparse(0, 1, Count(node.inputs[0].dims[0]), [-1] * (rank - 1))
    return rows.rule()


@rule("SparseAdd")
def sparse_add(node: Node) -> Rule:
    rows, sizes = _of_sparse(node, 0, 1, 2), _shape(node, 2)
    rows.takes_sparse(3, 4, 5)
    rows.gives_shape(2, len(sizes))
    rows.gives_sparse(
        0, 1, Count(node.inputs[0].dims[0] + node.inputs[3].dims[0]), [-1] * (len(sizes) - 1)
    )
    return rows.rule()


@rule("SparseSoftmax")
def sparse_softmax(node: Node) -> Rule:
    rows = _of_sparse(node, 0, 1, 2)
    rows.gives_entries(0, Count(node.inputs[0].dims[0], is_derived=True))
    return rows.rule()


@rule("SparseDenseCwiseAdd SparseDenseCwiseDiv SparseDenseCwiseMul")
def with_dense(node: Node) -> Rule:
    """Each entry is combined with the element at its coordinates."""
    if node.inputs[3].rank == len(_shape(node, 2)):
        with contextlib.suppress(CannotShard):  # Else each device needs all of the dense operand.
            rows = _of_sparse(node, 0, 1, 2)
            rows.takes_rows(3)
            rows.gives_entries(0, Count(node.inputs[0].dims[0], is_derived=True))
            return rows.rule()
    return Rule([[0, UNSPLIT], [0]], [[0]], fails=True)


@rule("SparseCross SparseCrossV2 SparseCrossHashed")
def sparse_cross(node: Node) -> Rule:
    count = node.attrs["N"]
    dense = range(3 * count, 3 * count + len(node.attrs["dense_types"]))
    rows = RowWise(node, rows_of(node, 0) if count else Span(node.inputs[0].dims[0]))
    for at in range(count):
        rows.takes_sparse(at, count + at, 2 * count + at)
    rows.takes_rows(*dense)
    rows.gives_sparse(0, 1, rows.usual(), rows.gives_shape(2, 2))
    return rows.rule()


@rule("SparseConcat")
def sparse_concat(node: Node) -> Rule:
    count = node.attrs["N"]
    shapes = [_shape(node, 2 * count + at) for at in range(count)]
    if not axis_in(node.attrs["concat_dim"], len(shapes[0])):
        raise CannotShard("it joins batches")
    rows = RowWise(node, rows_of(node, 0))
    for at in range(count):
        rows.takes_sparse(at, count + at, 2 * count + at)
    total = Count(dims.total(value.dims[0] for value in node.inputs[:count]), is_derived=True)
    rows.gives_shape(2, len(shapes[0]))
    rows.gives_sparse(0, 1, total, [-1] * (len(shapes[0]) - 1))
    return rows.rule()


@rule("SparseBincount")
def sparse_bincount(node: Node) -> Rule:
    if len(_shape(node, 2)) != 2:
        raise CannotShard("its sparse tensor is no matrix")
    rows = RowWise(node, rows_of(node, 0, _shape(node, 2)[0]))
    rows.takes_entries(0, 1, *weights_of(node, 4, 1))
    rows.takes_shape(2)
    rows.gives_rows(0, Unsplit(elements(node.inputs[3])[0]))
    return rows.rule()


@rule("SparseReduceSum SparseReduceMax")
def sparse_reduce(node: Node) -> Rule:
    sizes, keeps = _shape(node, 2), node.attrs["keep_dims"]
    if 0 in (axes := [axis_in(axis, len(sizes)) for axis in integers(node.inputs[3])]):
        raise CannotShard("it reduces over the batch")
    rows = _of_sparse(node, 0, 1, 2)
    kept = (
        1 if dim in axes else size
        for dim, size in enumerate(sizes)
        if dim and (keeps or dim not in axes)
    )
    rows.gives_rows(0, *map(Unsplit, kept))
    return rows.rule()


@rule("SparseTensorDenseMatMul")
def sparse_matmul(node: Node) -> Rule:
    if node.attrs["adjoint_a"] or node.inputs[3].rank != 2:
        raise CannotShard("it sums over the batch")
    rows = RowWise(node, table_span(node, 0, _shape(node, 2)[0])[0])
    rows.takes_entries(0, 1)
    rows.takes_shape(2)
    rows.gives_rows(0, "column")
    declared = rows.rule()
    declared.operands = [
        *declared.operands[:3],
        ["column", UNSPLIT] if node.attrs["adjoint_b"] else [UNSPLIT, "column"],
    ]
    return declared
