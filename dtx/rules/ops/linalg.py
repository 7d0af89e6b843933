"""Batched linear algebra and Fourier transforms. No single matrix or signal is split."""

from collections.abc import Sequence

from dtx.ir import Dim, Node, dims, requirements
from dtx.rules.declaration import UNSPLIT, Entry, Rule, Unsplit, rule
from dtx.rules.helpers.operands import broadcast, elements, labels, single_labels
from dtx.rules.traits import Trait


def _batched(node: Node, item_rank: int, result_shapes: Sequence[Sequence[Dim]]) -> Rule:
    """The rule of an op that maps over all but the last `item_rank` dimensions of its operand.

    `result_shapes` are those of the results for one item.
    """
    batch = labels(node.inputs[0].rank - item_rank)
    results = [[*batch, *map(Unsplit, shape)] for shape in result_shapes]
    return Rule([[*batch, *[UNSPLIT] * item_rank]], results, fails_on_empty=True, may_fail=True)


def _result_shapes(node: Node, rows: Dim, columns: Dim) -> list[list[Dim]]:
    """The shapes of an op's results for one matrix."""
    match node.op:
        case "MatrixDeterminant":
            return [[]]
        case "LogMatrixDeterminant":
            return [[], []]
        case "Lu":
            return [[rows, columns], [rows]]
        case "SelfAdjointEigV2":
            return [[rows], [rows, columns]]
        case "Qr":
            inner = rows if node.attrs["full_matrices"] else dims.minimum(rows, columns)
            return [[rows, inner], [inner, columns]]
        case "Svd":
            singular = dims.minimum(rows, columns)
            if node.attrs["full_matrices"]:
                return [[singular], [rows, rows], [columns, columns]]
            return [[singular], [rows, singular], [columns, singular]]
    return [[rows, columns]]


@rule("Cholesky MatrixInverse MatrixSquareRoot MatrixLogarithm")
@rule("MatrixDeterminant LogMatrixDeterminant Lu Qr Svd SelfAdjointEigV2")
def matrix_function(node: Node) -> Rule:
    declared = _batched(node, 2, _result_shapes(node, *node.inputs[0].dims[-2:]))
    if node.attrs.get("compute_uv") is False or node.attrs.get("compute_v") is False:
        # The other results are placeholders that are never read.
        declared.results = [declared.results[0], *[None] * (len(node.outputs) - 1)]
        declared.fails_on_empty = False
    return declared


@rule("MatrixSolve MatrixTriangularSolve MatrixSolveLs")
def solve(node: Node) -> Rule:
    """Each column of the right-hand side is a system of its own, so those can be split too."""
    (left, right), batch = broadcast([value.dims[:-2] for value in node.inputs[:2]])
    operands: list[list[Entry]] = [[*left, UNSPLIT, UNSPLIT], [*right, UNSPLIT, "column"]]
    rows, columns = node.inputs[0].dims[-2:]
    result: list[Entry] = [*batch, Unsplit(columns), "column"]
    declared = Rule(operands, [result], fails_on_empty=True, may_fail=True)
    if node.op != "MatrixSolveLs":
        declared.requires = [requirements.equal(rows, columns, "the matrix must be square")]
    if node.op == "MatrixTriangularSolve":
        declared.broadcasts = single_labels(batch)
    return declared


@rule("FFT FFT2D FFT3D IFFT IFFT2D IFFT3D")
@rule("RFFT RFFT2D RFFT3D IRFFT IRFFT2D IRFFT3D", Trait.MISHANDLES_EMPTY)
def fourier(node: Node) -> Rule:
    rank = int(node.op[-2]) if node.op.endswith("D") else 1
    sizes = elements(node.inputs[1]) if "RFFT" in node.op else list(node.inputs[0].dims[-rank:])
    if node.op.startswith("RFFT"):
        # A real signal has n // 2 + 1 distinct frequencies, or none if it is empty.
        sizes[-1] = (sizes[-1] // 2 + 1) * dims.minimum(sizes[-1], 1)
    return _batched(node, rank, [sizes])
