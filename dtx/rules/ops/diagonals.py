"""Bands and diagonals of matrices. Each device computes its block from its rows and columns."""

from collections.abc import Sequence

from dtx.emit import Ref
from dtx.ir import Dim, DType, Node, Value, dims, requirements
from dtx.rules.declaration import UNSPLIT, CannotShard, Entry, Rule, Unsplit, rule
from dtx.rules.expansion import Local
from dtx.rules.helpers.operands import elements, integers, labels

_MATRIX = ("row", "column")


def _band_mask(device: Local, below: Dim | None, above: Dim | None) -> Ref:
    """Which elements of a device's block lie at most so far below and above the main diagonal.

    None is no limit.
    """

    def indices(label: str, shift: Dim = 0) -> Ref:
        block = device.range(label)
        bounds = (block.start + shift, block.stop + shift, 1)
        return device.op("Range", *(device.ints(bound, DType.int64) for bound in bounds))

    columns = indices("column")
    masks = []
    if below is not None:
        first_columns = device.op("ExpandDims", indices("row", -below), 1)
        masks.append(device.op("GreaterEqual", columns, first_columns))
    if above is not None:
        last_columns = device.op("ExpandDims", indices("row", above), 1)
        masks.append(device.op("GreaterEqual", last_columns, columns))
    return masks[0] if len(masks) == 1 else device.op("LogicalAnd", *masks)


def _band_width(width: Dim, size: Dim) -> Dim | None:
    """A negative width means no limit. If only a call tells that, it becomes the matrix's size."""
    is_negative = dims.clamp(-width, 0, 1)
    return None if is_negative == 1 else width + (size - width) * is_negative


@rule("MatrixBandPart")
def band_part(node: Node) -> Rule:
    value = node.inputs[0]
    below = elements(node.inputs[1])[0]
    above = elements(node.inputs[2])[0]
    rows, columns = value.dims[-2:]

    def emit(device: Local) -> Sequence[Ref] | Ref:
        lower, upper = _band_width(below, rows), _band_width(above, columns)
        if not any(map(device.axes, _MATRIX)) or (lower is None and upper is None):
            return device.unchanged()
        # In the rows from r on, a lower triangle such as a causal mask has r more superdiagonals.
        # Likewise for the columns of an upper one. So the op itself can run, which is faster than
        # selecting by a mask.
        if lower is None and upper is not None and not device.axes("column"):
            return device.with_operands(
                {2: dims.minimum(upper + device.range("row").start, columns)}
            )
        if upper is None and lower is not None and not device.axes("row"):
            return device.with_operands(
                {1: dims.minimum(lower + device.range("column").start, rows)}
            )
        mask = _band_mask(device, lower, upper)
        return device.op("SelectV2", mask, device.inputs[0], device.constant(0, value.dtype))

    entries: list[Entry] = [*labels(value.rank - 2), *_MATRIX]
    declared = Rule([entries], [entries], emit=emit, contiguous=_MATRIX)
    if not node.compiled:
        text = "the band must not be wider than the matrix"
        declared.requires = [
            requirements.at_most(below, rows, text),
            requirements.at_most(above, columns, text),
        ]
    return declared


def _require_main_diagonal(offsets: Value) -> None:
    if any(integers(offsets)):
        raise CannotShard("only the main diagonal is sharded")


@rule("MatrixDiagV3")
def diagonal_matrix(node: Node) -> Rule:
    diagonal, offsets, num_rows, num_columns = node.inputs[:4]
    _require_main_diagonal(offsets)
    if integers(num_rows) + integers(num_columns) != [-1, -1]:
        raise CannotShard("only square results are sharded")

    def emit(device: Local) -> Sequence[Ref] | Ref:
        if not any(map(device.axes, _MATRIX)):
            return device.unchanged()
        column = device.op("ExpandDims", device.inputs[0], -1)
        padding_value = device.inputs[4]
        return device.op("SelectV2", _band_mask(device, 0, 0), column, padding_value)

    batch = labels(diagonal.rank - 1)
    return Rule(
        [[*batch, "row"]],
        [[*batch, *_MATRIX]],
        sizes={"column": diagonal.dims[-1]},
        emit=emit,
        contiguous=_MATRIX,
        fails_on_empty=True,
    )


@rule("MatrixDiagPartV3")
def get_diagonal(node: Node) -> Rule:
    """Only the batch is split."""
    matrices = node.inputs[0]
    _require_main_diagonal(node.inputs[1])
    batch = labels(matrices.rank - 2)
    result = [*batch, Unsplit(dims.minimum(*matrices.dims[-2:]))]
    return Rule([[*batch, UNSPLIT, UNSPLIT], None], [result], fails_on_empty=True, may_fail=True)


@rule("MatrixSetDiagV3")
def set_diagonal(node: Node) -> Rule:
    """Only the batch is split."""
    matrices = node.inputs[0]
    _require_main_diagonal(node.inputs[2])
    batch = labels(matrices.rank - 2)
    operands = [[*batch, UNSPLIT, UNSPLIT], [*batch, UNSPLIT]]
    result = [*batch, *map(Unsplit, matrices.dims[-2:])]
    return Rule(operands, [result], fails_on_empty=True, may_fail=True)


@rule("DiagPart")
def diag_part(node: Node) -> Rule:
    """The first half of the dimensions is split. Each device slices the second half to match."""
    shape = node.inputs[0].dims
    half = node.inputs[0].rank // 2

    def emit(device: Local) -> list[Ref]:
        columns = {half + dim: device.range(dim) for dim in range(half)}
        return device.original_op(device.select(device.inputs[0], 2 * half, columns))

    square = [requirements.equal(a, b) for a, b in zip(shape[:half], shape[half:], strict=True)]
    return Rule(
        [[*labels(half), *[UNSPLIT] * half]],
        [labels(half)],
        emit=emit,
        contiguous=range(half),
        requires=square,
    )
