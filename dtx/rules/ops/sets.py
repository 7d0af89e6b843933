"""Set operations on the last dimension. Each device works on the sets of its own rows."""

from dtx.ir import Count, Node, Span, dims
from dtx.rules.declaration import CannotShard, Rule, Unsplit, rule
from dtx.rules.helpers.operands import elements
from dtx.rules.helpers.rowwise import RowWise, rows_of


def _rank(node: Node) -> int:
    """The rank of the sets' tensors. The first is dense, or is given as its three parts."""
    is_dense = node.op.startswith("Dense")
    rank = node.inputs[0].rank if is_dense else len(elements(node.inputs[2]))
    if rank < 2:
        raise CannotShard("it has only one set")
    return rank


@rule("DenseToDenseSetOperation DenseToSparseSetOperation SparseToSparseSetOperation")
def combine(node: Node) -> Rule:
    rank = _rank(node)
    first_kind, second_kind = node.op.removesuffix("SetOperation").split("To")
    span = Span(node.inputs[0].dims[0]) if first_kind == "Dense" else rows_of(node, 0)
    rows = RowWise(node, span, rows_must_agree=True)
    position = 0
    sizes = []
    for kind in (first_kind, second_kind):
        if kind == "Dense":
            rows.takes_rows(position)
            sizes.append(dims.product(node.inputs[position].dims))
            position += 1
        else:
            rows.takes_sparse(position, position + 1, position + 2)
            sizes.append(node.inputs[position].dims[0])
            position += 3
    widths = rows.gives_shape(2, rank)
    usual = dims.total(sizes) if node.attrs["set_operation"] == "union" else sizes[0]
    rows.gives_sparse(0, 1, Count(usual), widths)
    return rows.rule()


@rule("SetSize")
def size(node: Node) -> Rule:
    _rank(node)
    rows = RowWise(node, rows_of(node, 0))
    rows.takes_sparse(0, 1, 2)
    rows.gives_rows(0, *map(Unsplit, elements(node.inputs[2])[1:-1]))
    return rows.rule()
