"""Ops that work on each element, or each pixel, by itself."""

import math

from dtx.emit import Ref
from dtx.ir import FLOATS, INTEGERS, DType, Node, ShapeAttr, Value, requirements
from dtx.ir.dims import from_inputs, symbols
from dtx.ir.proofs import is_unit
from dtx.rules.declaration import (
    SUMS,
    UNSPLIT,
    CannotShard,
    Entry,
    InvalidOperands,
    Rule,
    Unsplit,
    rule,
)
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import (
    broadcast,
    is_number,
    labels,
    made_by,
    replaced,
    single_labels,
)
from dtx.rules.traits import Trait, mark
from dtx.sharding import Reducer
from dtx.spmd import Label, Sharded

_UNARY = """
    Abs Acos Acosh Angle Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0
    BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Bucketize Cast Ceil
    CheckNumerics CheckNumericsV2 ComplexAbs Conj Cos Cosh Dawsn Digamma Elu Erf Erfc Erfinv Exp
    Expint Expm1 FakeQuantWithMinMaxArgs Floor FresnelCos FresnelSin Imag Inv Invert IsFinite IsInf
    IsNan LeakyRelu Lgamma Log Log1p LogicalNot Ndtri OnesLike PopulationCount Real Reciprocal Relu
    Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Spence Sqrt Square Tan Tanh
    ZerosLike AsString StaticRegexFullMatch StaticRegexReplace StringLength StringLower StringStrip
    StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper XlaReducePrecision
"""
_BROADCASTING = """
    Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Complex Div DivNoNan Equal FloorDiv FloorMod
    Greater GreaterEqual Igamma IgammaGradA Igammac LeftShift Less LessEqual LogicalAnd LogicalOr
    Maximum Minimum Mod Mul MulNoNan NextAfter NotEqual Polygamma Pow RealDiv RightShift SelectV2
    SquaredDifference Sub TruncateDiv TruncateMod Xdivy Xlog1py Xlogy Zeta
"""
_SAME_SHAPE = """
    AddN ApproximateEqual Betainc ClipByValue EluGrad FakeQuantWithMinMaxArgsGradient InvGrad
    LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad
    SoftsignGrad SqrtGrad StringJoin TanhGrad
"""
_BROADCASTING_OPS = frozenset(_BROADCASTING.split())
_DIVISIONS = ("Div", "FloorDiv", "FloorMod", "Mod", "RealDiv", "TruncateDiv", "TruncateMod")
# The pending reductions that may pass through each op. Mul is left out: with an infinite factor, a
# sum of products can be NaN where the product of the sum is not. Sub and Neg let no lookup pass,
# since they would turn the -0.0 of its other partial results into 0.0.
_LINEAR = {
    "Add": SUMS,
    "AddV2": SUMS,
    "AddN": SUMS,
    "Sub": {Reducer.ADD: Reducer.ADD},
    "Neg": {Reducer.ADD: Reducer.ADD},
}

mark("Assert CheckNumerics CheckNumericsV2", Trait.CHECKS)
mark("Identity Cast", Trait.KEEPS_ELEMENTS)
mark("AddN", Trait.SUMS_OPERANDS)
mark("Cast", Trait.CONVERTS)
mark("Relayout", Trait.PINS_LAYOUT)


def pass_through(device: Local) -> Ref:
    """An emit hook whose result is its first operand."""
    return device.inputs[0]


def is_positive_constant(value: Value) -> bool:
    array = value.constant
    return array is not None and array.dtype != object and bool((array > 0).all())


def _may_not_broadcast(node: Node) -> bool:
    """Whether two sizes that meet are different constants, or may differ and depend on data."""
    pairs = zip(*(reversed(value.dims) for value in node.inputs), strict=False)
    unequal = [pair for pair in pairs if pair[0] != pair[1] and not any(map(is_unit, pair))]
    return any(not from_inputs(pair) or not any(symbols(pair)) for pair in unequal)


def _masked_operand(node: Node) -> int | None:
    """The position of an operand whose elements the op only keeps, or sets to zero or NaN.

    The partial results of a lookup still add up exactly after such an op.
    """
    if node.outputs[0].dtype not in FLOATS:
        return None
    if node.op == "SelectV2":
        if _is_zero_or_nan(node.inputs[2]):
            return 1
        if _is_zero_or_nan(node.inputs[1]):
            return 2
    if node.op == "Mul":
        if _is_mask(node.inputs[1]):
            return 0
        if _is_mask(node.inputs[0]):
            return 1
    return None


def _is_zero_or_nan(value: Value) -> bool:
    """JAX's lookups select NaN for an index out of range."""
    if is_number(value, 0):
        return True
    array = value.constant
    return array is not None and array.size == 1 and math.isnan(array.item())


def _is_mask(value: Value) -> bool:
    """Whether a tensor was cast from booleans, and so holds only 0 and 1."""
    while producer := made_by(value, "Cast", "ExpandDims", "Reshape", "StridedSlice", "Tile"):
        value = producer.inputs[0]
        if value.dtype == DType.bool:
            return True
    return False


def _may_fail(node: Node) -> bool:
    if node.outputs[0].dtype in INTEGERS and node.op in (*_DIVISIONS, "Pow"):
        return not is_positive_constant(node.inputs[1])
    return node.op in ("StringToNumber", "ClipByValue")


@rule(f"{_UNARY} Neg {_BROADCASTING} {_SAME_SHAPE}")
def elementwise(node: Node) -> Rule:
    # Python's == gives a scalar, and no error, for shapes that do not broadcast.
    takes_any_shapes = node.attrs.get("incompatible_shape_error") is False
    if takes_any_shapes and _may_not_broadcast(node):
        raise CannotShard("the shape of its result depends on whether its operands' shapes fit")
    takes_lists = any(value.dtype == DType.variant for value in node.inputs)
    if takes_lists and len({value.shape for value in node.inputs}) > 1:
        raise CannotShard("its lists hold items of different shapes")

    operands, result = broadcast([value.dims for value in node.inputs])
    declared = Rule(operands, [result], linear=_LINEAR.get(node.op, {}), may_fail=_may_fail(node))
    if (masked := _masked_operand(node)) is not None:
        declared.linear = {Reducer.PICK: Reducer.PICK}
        declared.linear_in = masked
    if node.op in _BROADCASTING_OPS:
        declared.broadcasts = single_labels(result)
        declared.sizes_may_differ = takes_any_shapes
    else:
        # Some of these ops take a scalar for any operand.
        declared.operands = [result if value.rank else [] for value in node.inputs]
        # Several gradient kernels ask only for equally many elements.
        declared.sizes_may_differ = node.op.endswith("Grad")
    return declared


@rule("Identity StopGradient Relayout", Trait.ANY_RANK)
def copy(node: Node) -> Rule:
    dims = None if node.inputs[0].shape is None else labels(node.inputs[0])
    return Rule([dims], [dims], is_identity=True)


@rule("RelayoutLike")
def relayout_like(node: Node) -> Rule:
    dims = labels(node.inputs[0])
    return Rule([dims, dims], [dims], emit=pass_through, is_view=True)


@rule("EnsureShape", Trait.ANY_RANK)
def ensure_shape(node: Node) -> Rule:
    """A dimension that is not known to have the expected size stays unsplit, to be checked."""
    value = node.inputs[0]
    expected = node.attrs["shape"].dims
    if expected is None:
        return copy(node)
    if value.shape is None:
        return Rule([None], [[Unsplit(size) for size in expected]], is_view=True)
    message = f"the shape must be {list(expected)}"
    if len(expected) != value.rank:
        raise InvalidOperands(message)

    checks = []
    unproved: dict[int, Entry] = {}
    for dim, (size, wanted) in enumerate(zip(value.shape, expected, strict=True)):
        if wanted is None:
            continue
        if size != wanted:
            if isinstance(size, int):
                raise InvalidOperands(message)
            unproved[dim] = Unsplit(wanted)
        checks.append(requirements.equal(size, wanted, message))
    block_shape = tuple(size if dim in unproved else None for dim, size in enumerate(expected))

    def emit(device: Local) -> list[Ref]:
        return device.with_operands({}, shape=ShapeAttr(block_shape))

    dims = replaced(labels(value), unproved)
    return Rule([dims], [dims], emit=emit, is_view=True, requires=checks)


@rule("Select")
def select(node: Node) -> Rule:
    """The condition has the operands' shape, or has one element for each row, or is a scalar."""
    dims = labels(node.inputs[1])
    return Rule([dims[: node.inputs[0].rank], dims, dims], [dims])


@rule("Bitcast")
def bitcast(node: Node) -> Rule:
    """A wider type consumes the last dimension, and a narrower type adds one."""
    value = node.inputs[0]
    old_bytes = value.dtype.size
    new_bytes = node.outputs[0].dtype.size
    if old_bytes < new_bytes:
        return Rule([[*labels(value.rank - 1), UNSPLIT]], [labels(value.rank - 1)])
    if old_bytes > new_bytes:
        return Rule([labels(value)], [[*labels(value), Unsplit(old_bytes // new_bytes)]])
    return Rule([labels(value)], [labels(value)])


def _channel(node: Node) -> int:
    return 1 if node.attrs.get("data_format") == "NCHW" else node.inputs[0].rank - 1


@rule("BiasAdd BiasAddV1")
def bias_add(node: Node) -> Rule:
    dims = labels(node.inputs[0])
    return Rule([dims, [_channel(node)]], [dims])


@rule("BiasAddGrad")
def bias_add_gradient(node: Node) -> Rule:
    value = node.inputs[0]
    channel = _channel(node)
    summed: dict[Label, Reducer] = {dim: Reducer.ADD for dim in range(value.rank) if dim != channel}
    return Rule([labels(value)], [[channel]], reduce=summed, linear=SUMS, fails_on_empty=True)


@rule("AdjustHue AdjustSaturation LRN LRNGrad")
def across_channels(node: Node) -> Rule:
    """These ops mix the channels of each pixel, so the last dimension stays unsplit."""
    dims = labels(node.inputs[0])
    operands = [dims if value.rank else None for value in node.inputs]
    return Rule(operands, [dims], unsplit=[len(dims) - 1], fails_on_empty=True)


@rule("AdjustContrastv2")
def adjust_contrast(node: Node) -> Rule:
    """Under a spatial split, only the mean of each channel moves."""
    images = node.inputs[0]
    spatial = [images.rank - 3, images.rank - 2]

    def expand(op: Expansion) -> Sharded:
        mean = op.reduced(op.apply("Mean", op.operands[0], spatial, keep_dims=True))
        factor = op.cast(op.operands[1], mean.dtype)
        centred = op.apply("Sub", op.operands[0], mean)
        return op.apply("AddV2", op.apply("Mul", centred, factor), mean)

    dims = labels(images)
    return Rule(
        [dims], [dims], expand_if_split=spatial, expand=expand, decomposes=True, fails_on_empty=True
    )


@rule("EncodePng")
def encode_png(node: Node) -> Rule:
    batch = labels(node.inputs[0].rank - 3)
    return Rule([[*batch, UNSPLIT, UNSPLIT, UNSPLIT]], [batch], fails_on_empty=True)


@rule("StringFormat", Trait.ANY_RANK | Trait.SHAPE_ONLY)
def string_format(node: Node) -> Rule:
    return Rule([], [[]])


@rule("Assert", Trait.ANY_RANK)
def assertion(node: Node) -> Rule:
    """Every device checks the condition, and prints its own block of the data, so none moves."""
    data = [
        [f"{position}.{dim}" for dim in range(value.rank)]
        for position, value in enumerate(node.inputs[1:])
    ]
    # `Trait.CHECKS` says that the op's side effect changes no state, and `may_fail` that its step
    # is ordered and placed as one that may fail.
    return Rule([None, *data], [], may_fail=True)
