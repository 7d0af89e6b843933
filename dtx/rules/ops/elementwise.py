"""Ops that work on each element, or each pixel, by itself."""

from dtx.ir import DType, Node, ShapeAttr
from dtx.ir.dims import from_inputs, is_unit, symbols
from dtx.rules.declaration import SUMS, WHOLE, Entry, Misfit, Rule, RunsWhole, Whole, rule
from dtx.rules.expansion import Expansion
from dtx.rules.operands import broadcast, labels, replaced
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
    StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper
"""
_BROADCASTING = """
    ApproximateEqual Atan2 Betainc BitwiseAnd BitwiseOr BitwiseXor ClipByValue Complex Div DivNoNan EluGrad Equal
    FloorDiv FloorMod Greater GreaterEqual Igamma IgammaGradA Igammac InvGrad LeakyReluGrad LeftShift Less LessEqual
    LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan NextAfter NotEqual Polygamma Pow RealDiv ReciprocalGrad
    Relu6Grad ReluGrad RightShift RsqrtGrad SelectV2 SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad
    SquaredDifference StringJoin TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy Zeta
"""

mark("Assert CheckNumerics CheckNumericsV2", Trait.CHECKS)
mark("Identity Cast", Trait.KEEPS_ELEMENTS)
mark("Cast", Trait.CONVERTS)
mark("Relayout", Trait.STATES_LAYOUT)


def _may_not_broadcast(node: Node) -> bool:
    """Python's == gives a scalar, and no error, on shapes that do not fit."""
    pairs = zip(*(reversed(value.dims) for value in node.inputs), strict=False)
    unequal = [pair for pair in pairs if pair[0] != pair[1] and not any(map(is_unit, pair))]
    return any(not from_inputs(pair) or not any(symbols(pair)) for pair in unequal)


@rule(_UNARY + _BROADCASTING + "Add AddV2 AddN Sub Neg")
def elementwise(node: Node) -> Rule:
    if node.attrs.get("incompatible_shape_error") is False and _may_not_broadcast(node):
        raise RunsWhole("the shape of its result depends on whether its operands' shapes fit")
    if any(value.dtype == DType.variant for value in node.inputs) and len({v.shape for v in node.inputs}) > 1:
        raise RunsWhole("its lists hold items of different shapes")
    operands, result = broadcast([value.dims for value in node.inputs])
    # Mul is left out: a sum of products with an infinite factor can be NaN where the product of the sum is not.
    is_linear = node.op in ("Add", "AddV2", "AddN", "Sub", "Neg")
    return Rule(operands, [result], broadcasts=True, linear=SUMS if is_linear else ())


@rule("Identity StopGradient PreventGradient Relayout", Trait.ANY_RANK)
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
        return copy(node) if stated is None else Rule([None], [[Whole(size) for size in stated]], view=True)
    pairs = list(zip(value.shape, stated, strict=False))
    if len(stated) != value.rank or any(isinstance(a, int) and b is not None and a != b for a, b in pairs):
        raise Misfit(f"the shape must be {list(stated)}")
    unchecked: dict[int, Entry] = {dim: Whole(b) for dim, (a, b) in enumerate(pairs) if b is not None and a != b}
    shape = ShapeAttr(tuple(size if dim in unchecked else None for dim, size in enumerate(stated)))
    dims = replaced(labels(value), unchecked)
    return Rule([dims], [dims], emit=lambda device: device.changed({}, shape=shape), view=True)


@rule("Select")
def select(node: Node) -> Rule:
    """The condition has the operands' shape, or chooses whole rows, or is a scalar."""
    dims = labels(node.inputs[1])
    return Rule([dims[: node.inputs[0].rank], dims, dims], [dims])


@rule("Bitcast")
def bitcast(node: Node) -> Rule:
    value, wide, narrow = node.inputs[0], node.inputs[0].dtype.size, node.outputs[0].dtype.size
    if wide < narrow:
        return Rule([[*labels(value.rank - 1), WHOLE]], [labels(value.rank - 1)])
    return Rule([labels(value)], [labels(value) + [Whole(wide // narrow)] * (wide > narrow)])


def _channel(node: Node) -> int:
    return 1 if node.attrs.get("data_format") == "NCHW" else node.inputs[0].rank - 1


@rule("BiasAdd BiasAddV1")
def bias_add(node: Node) -> Rule:
    dims = labels(node.inputs[0])
    return Rule([dims, [_channel(node)]], [dims])


@rule("BiasAddGrad")
def bias_add_grad(node: Node) -> Rule:
    summed: dict[Label, Reducer] = {dim: Reducer.ADD for dim in range(node.inputs[0].rank) if dim != _channel(node)}
    return Rule([labels(node.inputs[0])], [[_channel(node)]], reduce=summed, linear=SUMS, fragile=True)


@rule("AdjustHue AdjustSaturation LRN LRNGrad")
def across_channels(node: Node) -> Rule:
    dims = labels(node.inputs[0])
    operands = [dims if value.rank else None for value in node.inputs]
    return Rule(operands, [dims], whole=[len(dims) - 1], fragile=True)


@rule("AdjustContrastv2")
def adjust_contrast(node: Node) -> Rule:
    dims, area = labels(node.inputs[0]), [node.inputs[0].rank - 3, node.inputs[0].rank - 2]

    def expand(op: Expansion) -> Sharded:
        mean = op.settled(op.apply("Mean", op.given[0], area, keep_dims=True))
        factor = op.cast(op.given[1], mean.dtype)
        return op.apply("AddV2", op.apply("Mul", op.apply("Sub", op.given[0], mean), factor), mean)

    return Rule([dims], [dims], special=area, expand=expand, fragile=True)


@rule("EncodePng")
def encode_png(node: Node) -> Rule:
    batch = labels(node.inputs[0].rank - 3)
    return Rule([[*batch, WHOLE, WHOLE, WHOLE]], [batch], fragile=True)


@rule("StringFormat", Trait.ANY_RANK | Trait.SHAPE_ONLY)
def string_format(node: Node) -> Rule:
    return Rule([], [[]])


@rule("Assert", Trait.ANY_RANK)
def assertion(node: Node) -> Rule:
    """Every device learns the verdict. Each shows its own block of the data, so that none need move."""
    data = [[f"{at}.{dim}" for dim in range(value.rank)] for at, value in enumerate(node.inputs[1:])]
    return Rule([None, *data], [])
