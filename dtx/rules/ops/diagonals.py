"""Bands and diagonals of matrices. Each device works out its own block from its rows and columns."""

from collections.abc import Sequence

from dtx.emit import Ref
from dtx.ir import Dim, DType, Node, dims, requirements
from dtx.rules.declaration import UNSPLIT, CannotShard, Entry, Rule, Unsplit, rule
from dtx.rules.expansion import Local
from dtx.rules.helpers.operands import elements, integers, labels

_MATRIX = ("row", "column")


def _in_band(device: Local, below: Dim, above: Dim) -> Ref:
    """Which elements of this device's block lie at most so far below and above the main diagonal."""

    def indices(label: str, shift: Dim = 0) -> Ref:
        run = device.range(label)
        ends = (device.ints(each, DType.int64) for each in (run.start + shift, run.stop + shift, 1))
        return (
            device.op("Range", *ends)
            if label == "column"
            else device.op("ExpandDims", device.op("Range", *ends), 1)
        )

    columns = indices("column")
    is_late_enough = device.op("GreaterEqual", columns, indices("row", -below))
    return device.op(
        "LogicalAnd", is_late_enough, device.op("GreaterEqual", indices("row", above), columns)
    )


@rule("MatrixBandPart")
def band_part(node: Node) -> Rule:
    value = node.inputs[0]
    widths = [
        (elements(given)[0], size)
        for given, size in zip(node.inputs[1:], value.dims[-2:], strict=True)
    ]

    def emit(device: Local) -> Sequence[Ref] | Ref:
        if not any(map(device.axes, _MATRIX)):
            return device.unchanged()
        reach = (
            width + (size - width) * dims.clamp(-width, 0, 1) for width, size in widths
        )  # Negative is no limit.
        return device.op(
            "SelectV2", _in_band(device, *reach), device.inputs[0], device.constant(0, value.dtype)
        )

    entries: list[Entry] = [*labels(value.rank - 2), *_MATRIX]
    fits = [
        requirements.at_most(*pair, "the band must not be wider than the matrix") for pair in widths
    ]
    return Rule(
        [entries], [entries], emit=emit, ranged=_MATRIX, requires=() if node.compiled else fits
    )


def _refuse_other_diagonals(node: Node, at: int) -> None:
    if any(integers(node.inputs[at])):
        raise CannotShard("only the main diagonal is sharded")


@rule("MatrixDiagV3")
def diagonal_matrix(node: Node) -> Rule:
    _refuse_other_diagonals(node, 1)
    if integers(node.inputs[2]) + integers(node.inputs[3]) != [-1, -1]:
        raise CannotShard("only square results are sharded")

    def emit(device: Local) -> Sequence[Ref] | Ref:
        if not any(map(device.axes, _MATRIX)):
            return device.unchanged()
        column = device.op("ExpandDims", device.inputs[0], -1)
        return device.op("SelectV2", _in_band(device, 0, 0), column, device.inputs[4])

    batch, size = labels(node.inputs[0].rank - 1), node.inputs[0].dims[-1]
    return Rule(
        [[*batch, "row"]],
        [[*batch, *_MATRIX]],
        {"column": size},
        emit=emit,
        ranged=_MATRIX,
        fails_on_empty=True,
    )


@rule("MatrixDiagPartV3 MatrixSetDiagV3")
def main_diagonal(node: Node) -> Rule:
    """Each matrix stays whole."""
    is_set, shape = node.op == "MatrixSetDiagV3", node.inputs[0].dims[-2:]
    _refuse_other_diagonals(node, 2 if is_set else 1)
    batch = labels(node.inputs[0].rank - 2)
    operands = [[*batch, UNSPLIT, UNSPLIT], [*batch, UNSPLIT] if is_set else None]
    result = [*batch, *map(Unsplit, shape if is_set else [dims.minimum(*shape)])]
    return Rule(operands, [result], fails_on_empty=True, fails=True)


@rule("DiagPart")
def diag_part(node: Node) -> Rule:
    half = node.inputs[0].rank // 2

    def emit(device: Local) -> list[Ref]:
        columns = {half + dim: device.range(dim) for dim in range(half)}
        return device.same(device.select(device.inputs[0], 2 * half, columns))

    shape = node.inputs[0].dims
    square = [requirements.equal(a, b) for a, b in zip(shape[:half], shape[half:], strict=True)]
    return Rule(
        [[*labels(half), *[UNSPLIT] * half]],
        [labels(half)],
        emit=emit,
        ranged=range(half),
        requires=square,
    )
