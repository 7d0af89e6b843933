"""Sparse tensors, split by their rows. Their coordinates stay global."""

import contextlib
from collections.abc import Sequence

from dtx.ir import Count, Dim, Locality, Node, Span, dims
from dtx.rules.declaration import UNSPLIT, CannotShard, Dims, Rule, Unsplit, rule
from dtx.rules.helpers.operands import axis_in, elements, integers
from dtx.rules.helpers.routing import table_span
from dtx.rules.helpers.rowwise import RowWise, rows_of, weights_of
from dtx.rules.traits import Trait

# Most of these ops take a sparse tensor as their first three operands, and give one as their first
# results.
_INDICES, _VALUES, _SHAPE = range(3)


def _sparse_rows(node: Node, values: int = _VALUES, shape: int = _SHAPE) -> RowWise:
    """Starts the rule of an op that takes a sparse tensor whose entries are ordered by row."""
    rows = RowWise(node, rows_of(node, _INDICES))
    rows.takes_sparse(_INDICES, values, shape)
    return rows


def _unordered_rows(node: Node) -> RowWise:
    """The rows of a sparse tensor whose entries may come in any order."""
    span, _ = table_span(node, _INDICES, _dense_shape(node)[0])
    return RowWise(node, span)


def _takes_sparse_tensors(rows: RowWise, count: int) -> None:
    """The operands are the indices of `count` sparse tensors, their values and their shapes."""
    for indices in range(count):
        rows.takes_sparse(indices, count + indices, 2 * count + indices)


def _dense_shape(node: Node, position: int = _SHAPE) -> list[Dim]:
    sizes = elements(node.inputs[position])
    if not sizes:
        raise CannotShard("its sparse tensor is a scalar")
    return sizes


def _unknown_bounds(rank: int) -> list[Dim]:
    """The bounds of all coordinates but the first, where none is known."""
    return [-1] * (rank - 1)


def _same_count(node: Node) -> Count:
    """The count of a result that has one element for each entry of the op's sparse operand."""
    return Count(node.inputs[_INDICES].dims[0], is_derived=True)


@rule("SparseFillEmptyRows")
# For no rows, RaggedFillEmptyRows gives its row ids as a matrix.
@rule("RaggedFillEmptyRows", Trait.MISHANDLES_EMPTY)
def fill_empty_rows(node: Node) -> Rule:
    """The op sorts the entries by row, so they may come in any order.

    It also gives a mask of the empty rows, and the new position of each entry.
    """
    indices = node.inputs[_INDICES]
    shape = _dense_shape(node)
    rows = _unordered_rows(node)
    entry_label = rows.takes_entries(_INDICES, _VALUES)
    rows.takes_shape(_SHAPE)
    locality = indices.locality
    bounds: Sequence[Dim] | None
    if indices.rank != 2:
        bounds = None
    elif locality and locality.columns and locality.is_ordered:
        bounds = locality.columns
    else:
        bounds = _unknown_bounds(len(shape))
    count = Count(dims.maximum(indices.dims[0], shape[0]))
    rows.gives_sparse(_INDICES, _VALUES, count, bounds, covers=True)
    rows.gives_rows(2)
    rows.gives_index_map(3, entry_label)
    return rows.rule()


@rule("SparseReshape")
def sparse_reshape(node: Node) -> Rule:
    """Each entry's new coordinates follow from its old ones alone."""
    old_shape = elements(node.inputs[1])
    new_shape = elements(node.inputs[2])
    if new_shape.count(-1) == 1:
        inferred = dims.quotient(dims.product(old_shape), -dims.product(new_shape))
        if inferred is not None:
            new_shape[new_shape.index(-1)] = inferred
    new_rank = Unsplit(len(new_shape))
    declared = Rule([[0, UNSPLIT]], [[0, new_rank], [new_rank]], may_fail=True)
    if old_shape and new_shape and all(dims.at_most(0, size) for size in new_shape):
        declared.known_elements = {1: new_shape}
        if locality := _reshaped_locality(node.inputs[0].locality, old_shape, new_shape):
            declared.localities = {0: locality}
    return declared


def _reshaped_locality(
    old: Locality | None, old_shape: Sequence[Dim], new_shape: Sequence[Dim]
) -> Locality | None:
    """Where coordinates point after a reshape that divides each old row into new ones."""
    if old is None or old.target.size != old_shape[0]:
        return None
    rows_per_block = dims.quotient(new_shape[0], old.target.blocks)
    if rows_per_block is None:
        return None
    # Coordinates beyond their bounds would spill into other rows.
    are_in_bounds = old.columns == (tuple(old_shape[1:]) or None)
    return Locality(
        old.source,
        Span(old.target.blocks, rows_per_block),
        is_sure=are_in_bounds and old.is_sure,
        is_ordered=are_in_bounds and old.is_ordered,
        covers=are_in_bounds and old.covers and new_shape[0] == old_shape[0],
        columns=tuple(new_shape[1:]) or None,
    )


@rule("SparseToDense")
def sparse_to_dense(node: Node) -> Rule:
    shape = elements(node.inputs[1])
    try:
        rows = _sparse_rows(node, values=2, shape=1)
    except CannotShard:
        return Rule([], [[Unsplit(size) for size in shape]], may_fail=True)
    rows.gives_rows(0, *map(Unsplit, shape[1:]))
    return rows.rule()


@rule("SparseReorder")
def sparse_reorder(node: Node) -> Rule:
    rows = _sparse_rows(node)
    locality = node.inputs[_INDICES].locality
    assert locality is not None
    rows.gives_sparse(_INDICES, _VALUES, _same_count(node), locality.columns or ())
    return rows.rule()


@rule("SparseSlice")
def sparse_slice(node: Node) -> Rule:
    """The last two operands are the start and the size of the slice."""
    rows = _sparse_rows(node)
    rank = len(_dense_shape(node))
    if _dense_shape(node, 3)[0] != 0 or _dense_shape(node, 4)[0] != rows.rows.size:
        raise CannotShard("it is not known to keep every row")
    rows.gives_shape(_SHAPE, rank)
    count = Count(node.inputs[_INDICES].dims[0])
    rows.gives_sparse(_INDICES, _VALUES, count, _unknown_bounds(rank))
    return rows.rule()


@rule("SparseAdd")
def sparse_add(node: Node) -> Rule:
    rows = RowWise(node, rows_of(node, _INDICES), rows_must_agree=True)
    rank = len(_dense_shape(node))
    rows.takes_sparse(_INDICES, _VALUES, _SHAPE)
    rows.takes_sparse(indices=3, values=4, shape=5)
    rows.gives_shape(_SHAPE, rank)
    count = Count(node.inputs[_INDICES].dims[0] + node.inputs[3].dims[0])
    rows.gives_sparse(_INDICES, _VALUES, count, _unknown_bounds(rank))
    return rows.rule()


@rule("SparseSoftmax")
def sparse_softmax(node: Node) -> Rule:
    rows = _sparse_rows(node)
    rows.gives_entries(0, _same_count(node))
    return rows.rule()


@rule("SparseDenseCwiseAdd SparseDenseCwiseDiv SparseDenseCwiseMul")
def sparse_dense_elementwise(node: Node) -> Rule:
    """Each entry is combined with the dense operand's element at its coordinates."""
    if node.inputs[3].rank == len(_dense_shape(node)):
        # Unless the two are known to have the same rows, each device needs all of the dense one.
        with contextlib.suppress(CannotShard):
            rows = _sparse_rows(node)
            rows.takes_rows(3)
            rows.gives_entries(0, _same_count(node))
            return rows.rule()
    return Rule([[0, UNSPLIT], [0]], [[0]], may_fail=True)


@rule("SparseCross SparseCrossV2 SparseCrossHashed")
def sparse_cross(node: Node) -> Rule:
    sparse_count = node.attrs["N"]
    first_dense = 3 * sparse_count
    span = rows_of(node, 0) if sparse_count else Span(node.inputs[0].dims[0])
    rows = RowWise(node, span, rows_must_agree=True)
    _takes_sparse_tensors(rows, sparse_count)
    rows.takes_rows(*range(first_dense, first_dense + len(node.attrs["dense_types"])))
    widths = rows.gives_shape(_SHAPE, rank=2)
    rows.gives_sparse(_INDICES, _VALUES, rows.guessed_count(), widths)
    return rows.rule()


@rule("SparseConcat")
def sparse_concat(node: Node) -> Rule:
    count = node.attrs["N"]
    shapes = [_dense_shape(node, position) for position in range(2 * count, 3 * count)]
    rank = len(shapes[0])
    if axis_in(node.attrs["concat_dim"], rank) == 0:
        raise CannotShard("it joins batches")
    rows = RowWise(node, rows_of(node, 0), rows_must_agree=True)
    _takes_sparse_tensors(rows, count)
    total = Count(dims.total(indices.dims[0] for indices in node.inputs[:count]), is_derived=True)
    rows.gives_shape(_SHAPE, rank)
    rows.gives_sparse(_INDICES, _VALUES, total, _unknown_bounds(rank))
    return rows.rule()


@rule("SparseBincount")
def sparse_bincount(node: Node) -> Rule:
    shape = _dense_shape(node)
    if len(shape) != 2:
        raise CannotShard("its sparse tensor is not a matrix")
    rows = RowWise(node, rows_of(node, _INDICES, shape[0]))
    rows.takes_entries(_INDICES, _VALUES, *weights_of(node, 4, _VALUES))
    rows.takes_shape(_SHAPE)
    bins = elements(node.inputs[3])[0]
    rows.gives_rows(0, Unsplit(bins))
    return rows.rule()


@rule("SparseReduceSum SparseReduceMax")
def sparse_reduce(node: Node) -> Rule:
    shape = _dense_shape(node)
    axes = [axis_in(axis, len(shape)) for axis in integers(node.inputs[3])]
    if 0 in axes:
        raise CannotShard("it reduces over the batch")
    rows = _sparse_rows(node)
    if node.attrs["keep_dims"]:
        result_shape = [1 if dim in axes else size for dim, size in enumerate(shape)]
    else:
        result_shape = [size for dim, size in enumerate(shape) if dim not in axes]
    rows.gives_rows(0, *map(Unsplit, result_shape[1:]))
    return rows.rule()


@rule("SparseTensorDenseMatMul")
def sparse_matmul(node: Node) -> Rule:
    """The sparse operand is split by its rows, and the dense one by its columns."""
    if node.attrs["adjoint_a"] or node.inputs[3].rank != 2:
        raise CannotShard("it sums over the batch")
    rows = _unordered_rows(node)
    rows.takes_entries(_INDICES, _VALUES)
    rows.takes_shape(_SHAPE)
    rows.gives_rows(0, "column")
    declared = rows.rule()
    dense: Dims = ["column", UNSPLIT] if node.attrs["adjoint_b"] else [UNSPLIT, "column"]
    declared.operands = [*declared.operands[:3], dense]
    return declared
