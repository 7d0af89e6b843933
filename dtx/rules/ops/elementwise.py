"""Ops that work on each element, or each pixel, by itself."""

import math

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
from dtx.rules.expansion import Expansion
from dtx.rules.helpers.operands import broadcast, is_number, labels, made_by, plain, replaced
from dtx.rules.traits import Trait, mark
from dtx.sharding import Reducer
from dtx.spmd import Label, Sharded

_UNARY = """
    Abs Acos Acosh Angle Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1 BesselK0
    BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Bucketize Cast Ceil CheckNumerics CheckNumericsV2 ComplexAbs Conj
    Cos Cosh Dawsn Digamma Elu Erf Erfc Erfinv Exp Expint Expm1 FakeQuantWithMinMaxArgs Floor FresnelCos FresnelSin
    Imag Inv Invert IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalNot Ndtri OnesLike PopulationCount Real
    Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Spence Sqrt Square Tan Tanh
    ZerosLike AsString StaticRegexFullMatch StaticRegexReplace StringLength StringLower StringStrip
    StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper XlaReducePrecision
"""
_BROADCASTING = """
    Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Complex Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual
    Igamma IgammaGradA Igammac LeftShift Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan NextAfter
    NotEqual Polygamma Pow RealDiv RightShift SelectV2 SquaredDifference Sub TruncateDiv TruncateMod Xdivy Xlog1py Xlogy
    Zeta
"""
_OF_ONE_SHAPE = """
    AddN ApproximateEqual Betainc ClipByValue EluGrad InvGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad
    SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad StringJoin TanhGrad
"""
_BROADCASTS = frozenset(_BROADCASTING.split())
_DIVISIONS = ("Div", "FloorDiv", "FloorMod", "Mod", "RealDiv", "TruncateDiv", "TruncateMod")
# Mul is left out: a sum of products with an infinite factor can be NaN where the product of the sum is not.
# A negation would turn the -0.0 of a lookup's other parts into 0.0.
_LINEAR = dict.fromkeys(("Add", "AddV2", "AddN"), SUMS) | {
    op: {Reducer.ADD: Reducer.ADD} for op in ("Sub", "Neg")
}

mark("Assert CheckNumerics CheckNumericsV2", Trait.CHECKS)
mark("Identity Cast", Trait.KEEPS_ELEMENTS)
mark("AddN", Trait.SUMS_OPERANDS)
mark("Cast", Trait.CONVERTS)
mark("Relayout", Trait.STATES_LAYOUT)


def _may_not_broadcast(node: Node) -> bool:
    """Python's == gives a scalar, and no error, on shapes that do not fit."""
    pairs = zip(*(reversed(value.dims) for value in node.inputs), strict=False)
    unequal = [pair for pair in pairs if pair[0] != pair[1] and not any(map(is_unit, pair))]
    return any(not from_inputs(pair) or not any(symbols(pair)) for pair in unequal)


def _masked(node: Node) -> int | None:
    """The operand that the op only keeps or sets to zero or NaN, so that the parts of a lookup still add up exactly."""
    if node.outputs[0].dtype not in FLOATS:
        return None
    if node.op == "SelectV2":
        return next(
            (3 - at for at in (2, 1) if is_number(node.inputs[at], 0) or _is_nan(node.inputs[at])),
            None,
        )
    return next((1 - at for at in (1, 0) if node.op == "Mul" and _is_mask(node.inputs[at])), None)


def _is_nan(value: Value) -> bool:
    """JAX gives that for an index out of range."""
    return (
        value.constant is not None
        and value.constant.size == 1
        and math.isnan(value.constant.item())
    )


def _is_mask(value: Value) -> bool:
    while maker := made_by(value, "Cast", "ExpandDims", "Reshape", "StridedSlice", "Tile"):
        if (value := maker.inputs[0]).dtype == DType.bool:
            return True
    return False


def _may_fail(node: Node) -> bool:
    if node.outputs[0].dtype in INTEGERS and node.op in (*_DIVISIONS, "Pow"):
        known = node.inputs[1].constant
        return known is None or known.dtype == object or not (known > 0).all()
    return node.op in ("StringToNumber", "ClipByValue")


@rule(f"{_UNARY} Neg {_BROADCASTING} {_OF_ONE_SHAPE}")
def elementwise(node: Node) -> Rule:
    if node.attrs.get("incompatible_shape_error") is False and _may_not_broadcast(node):
        raise CannotShard("the shape of its result depends on whether its operands' shapes fit")
    if (
        any(value.dtype == DType.variant for value in node.inputs)
        and len({v.shape for v in node.inputs}) > 1
    ):
        raise CannotShard("its lists hold items of different shapes")
    operands, result = broadcast([value.dims for value in node.inputs])
    declared = Rule(operands, [result], linear=_LINEAR.get(node.op, {}), fails=_may_fail(node))
    if (masked := _masked(node)) is not None:
        declared.linear, declared.linear_in = {Reducer.PICK: Reducer.PICK}, masked
    if node.op in _BROADCASTS:
        declared.broadcasts, declared.guesses = (
            plain(result),
            node.attrs.get("incompatible_shape_error") is False,
        )
    else:  # Some take a scalar for any operand.
        declared.operands = [result if value.rank else [] for value in node.inputs]
        declared.guesses = node.op.endswith("Grad")  # Several ask only for equally many elements.
    return declared


@rule("Identity StopGradient Relayout", Trait.ANY_RANK)
def copy(node: Node) -> Rule:
    dims = None if node.inputs[0].shape is None else labels(node.inputs[0])
    return Rule([dims], [dims], copies=True)


@rule("RelayoutLike")
def relayout_like(node: Node) -> Rule:
    dims = labels(node.inputs[0])
    return Rule([dims, dims], [dims], emit=lambda device: device.inputs[0], view=True)


@rule("EnsureShape", Trait.ANY_RANK)
def ensure_shape(node: Node) -> Rule:
    value, stated = node.inputs[0], node.attrs["shape"].dims
    if value.shape is None or stated is None:
        return (
            copy(node)
            if stated is None
            else Rule([None], [[Unsplit(size) for size in stated]], view=True)
        )
    pairs = list(zip(value.shape, stated, strict=False))
    if len(stated) != value.rank or any(
        isinstance(a, int) and b is not None and a != b for a, b in pairs
    ):
        raise InvalidOperands(f"the shape must be {list(stated)}")
    unchecked: dict[int, Entry] = {
        dim: Unsplit(b) for dim, (a, b) in enumerate(pairs) if b is not None and a != b
    }
    shape = ShapeAttr(tuple(size if dim in unchecked else None for dim, size in enumerate(stated)))
    dims = replaced(labels(value), unchecked)
    checks = [
        requirements.equal(a, b, f"the shape must be {list(stated)}")
        for a, b in pairs
        if b is not None
    ]
    return Rule(
        [dims],
        [dims],
        emit=lambda device: device.changed({}, shape=shape),
        view=True,
        requires=checks,
    )


@rule("Select")
def select(node: Node) -> Rule:
    """The condition has the operands' shape, or chooses whole rows, or is a scalar."""
    dims = labels(node.inputs[1])
    return Rule([dims[: node.inputs[0].rank], dims, dims], [dims])


@rule("Bitcast")
def bitcast(node: Node) -> Rule:
    value, wide, narrow = node.inputs[0], node.inputs[0].dtype.size, node.outputs[0].dtype.size
    if wide < narrow:
        return Rule([[*labels(value.rank - 1), UNSPLIT]], [labels(value.rank - 1)])
    return Rule([labels(value)], [labels(value) + [Unsplit(wide // narrow)] * (wide > narrow)])


def _channel(node: Node) -> int:
    return 1 if node.attrs.get("data_format") == "NCHW" else node.inputs[0].rank - 1


@rule("BiasAdd BiasAddV1")
def bias_add(node: Node) -> Rule:
    dims = labels(node.inputs[0])
    return Rule([dims, [_channel(node)]], [dims])


@rule("BiasAddGrad")
def bias_add_grad(node: Node) -> Rule:
    summed: dict[Label, Reducer] = {
        dim: Reducer.ADD for dim in range(node.inputs[0].rank) if dim != _channel(node)
    }
    return Rule(
        [labels(node.inputs[0])],
        [[_channel(node)]],
        reduce=summed,
        linear=SUMS,
        fails_on_empty=True,
    )


@rule("AdjustHue AdjustSaturation LRN LRNGrad")
def across_channels(node: Node) -> Rule:
    dims = labels(node.inputs[0])
    operands = [dims if value.rank else None for value in node.inputs]
    return Rule(operands, [dims], unsplit=[len(dims) - 1], fails_on_empty=True)


@rule("AdjustContrastv2")
def adjust_contrast(node: Node) -> Rule:
    dims, area = labels(node.inputs[0]), [node.inputs[0].rank - 3, node.inputs[0].rank - 2]

    def expand(op: Expansion) -> Sharded:
        mean = op.settled(op.apply("Mean", op.given[0], area, keep_dims=True))
        factor = op.cast(op.given[1], mean.dtype)
        return op.apply("AddV2", op.apply("Mul", op.apply("Sub", op.given[0], mean), factor), mean)

    return Rule([dims], [dims], special=area, expand=expand, fails_on_empty=True)


@rule("EncodePng")
def encode_png(node: Node) -> Rule:
    batch = labels(node.inputs[0].rank - 3)
    return Rule([[*batch, UNSPLIT, UNSPLIT, UNSPLIT]], [batch], fails_on_empty=True)


@rule("StringFormat", Trait.ANY_RANK | Trait.SHAPE_ONLY)
def string_format(node: Node) -> Rule:
    return Rule([], [[]])


@rule("Assert", Trait.ANY_RANK)
def assertion(node: Node) -> Rule:
    """Every device learns the verdict. Each shows its own block of the data, so that none need move."""
    data = [
        [f"{at}.{dim}" for dim in range(value.rank)] for at, value in enumerate(node.inputs[1:])
    ]
    return Rule([None, *data], [], fails=True)
