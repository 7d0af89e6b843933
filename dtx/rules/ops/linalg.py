"""Batched linear algebra and Fourier transforms. Each matrix or signal stays whole."""

from collections.abc import Callable, Sequence

from dtx.ir import Dim, Node, dims, requirements
from dtx.rules.declaration import UNSPLIT, Entry, Rule, Unsplit, rule
from dtx.rules.helpers.operands import broadcast, elements, labels, plain
from dtx.rules.traits import Trait


def _batched(node: Node, cores: Sequence[int], results: Sequence[Sequence[Dim]]) -> Rule:
    """`cores` says how many trailing dimensions of each operand make up one item."""
    batch = labels(node.inputs[0].rank - cores[0])
    operands = [[*batch, *[UNSPLIT] * core] for core in cores]
    return Rule(
        operands,
        [[*batch, *map(Unsplit, sizes)] for sizes in results],
        fails_on_empty=True,
        fails=True,
    )


def _inner(node: Node, m: Dim, n: Dim) -> tuple[Dim, Dim]:
    """The numbers of left and of right singular vectors."""
    return (m, n) if node.attrs["full_matrices"] else (dims.minimum(m, n),) * 2


_RESULTS: dict[str, Callable[[Node, Dim, Dim], list[list[Dim]]]] = {
    **dict.fromkeys(
        ("Cholesky", "MatrixInverse", "MatrixSquareRoot", "MatrixLogarithm"),
        lambda _, m, n: [[m, n]],
    ),
    "MatrixDeterminant": lambda _, m, n: [[]],
    "LogMatrixDeterminant": lambda _, m, n: [[], []],
    "Lu": lambda _, m, n: [[m, n], [m]],
    "Qr": lambda node, m, n: [[m, _inner(node, m, n)[0]], [_inner(node, m, n)[0], n]],
    "Svd": lambda node, m, n: [
        [dims.minimum(m, n)],
        [m, _inner(node, m, n)[0]],
        [n, _inner(node, m, n)[1]],
    ],
    "SelfAdjointEigV2": lambda _, m, n: [[m], [m, n]],
}


@rule(" ".join(_RESULTS))
def of_matrices(node: Node) -> Rule:
    declared = _batched(node, [2], _RESULTS[node.op](node, *node.inputs[0].dims[-2:]))
    if node.attrs.get("compute_uv") is False or node.attrs.get("compute_v") is False:
        declared.results = [
            declared.results[0],
            *[None] * (len(node.outputs) - 1),
        ]  # placeholders, never read
        declared.fails_on_empty = False
    return declared


@rule("MatrixSolve MatrixTriangularSolve MatrixSolveLs")
def solve(node: Node) -> Rule:
    """Each column of the right-hand side is a system of its own."""
    (left, right), batch = broadcast([value.dims[:-2] for value in node.inputs[:2]])
    operands: list[list[Entry]] = [[*left, UNSPLIT, UNSPLIT], [*right, UNSPLIT, "column"]]
    rows, columns = node.inputs[0].dims[-2:]
    return Rule(
        operands,
        [[*batch, Unsplit(columns), "column"]],
        requires=[]
        if node.op == "MatrixSolveLs"
        else [requirements.equal(rows, columns, "the matrix must be square")],
        broadcasts=plain(batch) if node.op == "MatrixTriangularSolve" else (),
        fails_on_empty=True,
        fails=True,
    )


@rule("FFT FFT2D FFT3D IFFT IFFT2D IFFT3D")
@rule("RFFT RFFT2D RFFT3D IRFFT IRFFT2D IRFFT3D", Trait.MISHANDLES_EMPTY)
def fourier(node: Node) -> Rule:
    rank = int(node.op[-2]) if node.op.endswith("D") else 1
    sizes = elements(node.inputs[1]) if "RFFT" in node.op else list(node.inputs[0].dims[-rank:])
    if node.op.startswith("RFFT"):
        sizes[-1] = (sizes[-1] // 2 + 1) * dims.minimum(sizes[-1], 1)
    return _batched(node, [rank], [sizes])
