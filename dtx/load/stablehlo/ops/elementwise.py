"""A module's elementwise ops. Each becomes TensorFlow's where the two mean the same, and a small module elsewhere.

Small modules thus keep StableHLO's integer division, shifts, rounding and saturating conversions.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from jaxlib.mlir.dialects import stablehlo

from dtx.ir import HALVES, INDICES, DType, Value
from dtx.load.stablehlo import isolating
from dtx.load.stablehlo.building import Builder, Held, LazyBroadcast
from dtx.load.stablehlo.ops import patterns
from dtx.load.stablehlo.reading import Op, Tensor
from dtx.tf.ops.xla import ELEMENTWISE, ordinal

REALS = frozenset({DType.float16, DType.bfloat16, DType.float32, DType.float64})
WHOLES = INDICES | {DType.int8, DType.int16, DType.uint8, DType.uint16, DType.uint32, DType.uint64}
PLAIN = REALS | WHOLES | {DType.bool}

_ORDER = "LT:Less LE:LessEqual GT:Greater GE:GreaterEqual maximum:Maximum minimum:Minimum"
_ARITHMETIC = f"add:AddV2 subtract:Sub multiply:Mul EQ:Equal NE:NotEqual {_ORDER}"
_SIGNED = "negate:Neg abs:Abs"
_OF_REALS = """
    divide:RealDiv power:Pow atan2:Atan2 exponential:Exp exponential_minus_one:Expm1 log:Log log_plus_one:Log1p
    logistic:Sigmoid sqrt:Sqrt rsqrt:Rsqrt tanh:Tanh sine:Sin cosine:Cos tan:Tan floor:Floor ceil:Ceil
    is_finite:IsFinite chlo.erf:Erf @mhlo.erf:Erf
"""
_OF_TRUTHS = """
    and:LogicalAnd or:LogicalOr not:LogicalNot xor:NotEqual EQ:Equal NE:NotEqual
    add:LogicalOr maximum:LogicalOr multiply:LogicalAnd minimum:LogicalAnd
"""
EQUALS = {
    (kind, dtype): op
    for dtypes, listed in (
        (REALS, f"{_ARITHMETIC} {_SIGNED} {_OF_REALS}"),
        (WHOLES, f"{_ARITHMETIC} and:BitwiseAnd or:BitwiseOr xor:BitwiseXor not:Invert"),
        (REALS - HALVES, "round_nearest_even:Rint"),
        (INDICES, f"{_SIGNED} sign:Sign"),
        ({DType.bool}, _OF_TRUTHS),
    )
    for dtype in dtypes
    for kind, op in (pair.split(":") for pair in listed.split())
}
_BY_POSITIVE = {"divide": "TruncateDiv", "remainder": "TruncateMod"}
# JAX divides sizes so, and only as one op can that be folded.
_FLOORED = {"FloorDiv": patterns.FLOOR_DIVIDE, "FloorMod": patterns.FLOOR_REMAINDER}
_OTHERS = """
    compare select clamp convert remainder cbrt round_nearest_afz reduce_precision shift_left shift_right_arithmetic
    shift_right_logical popcnt count_leading_zeros complex real imag
    @mhlo.tan @mhlo.sinh @mhlo.cosh @mhlo.asin @mhlo.acos @mhlo.asinh @mhlo.acosh @mhlo.atanh
"""
KINDS = frozenset({*(kind for kind, _ in EQUALS), *_OTHERS.split()})


def elementwise(builder: Builder, op: Op) -> Held:
    if found := _equal_of(builder, op):
        write, operands = found
        return _on_bases(builder, write, operands, op.results[0].rank)
    # `select` and `clamp` may take scalars, which the rule gives to every device.
    serialized = isolating.of_elementwise(builder.module, op)
    return builder.call(op, serialized, builder.operands(op), {ELEMENTWISE: True})[0]


def _on_bases(
    builder: Builder, write: Callable[..., Value], operands: Sequence[Tensor], rank: int
) -> Held:
    """If all operands are broadcasts, then so is the result."""
    result = write(*map(builder.aligned, operands))
    held = [builder.held[each] for each in operands if each.rank == rank]
    spreads = [each for each in held if isinstance(each, LazyBroadcast)]
    if len(spreads) < len(held):
        return result
    first = min((dim for each in spreads for dim in each.dims), default=rank)
    return replace(spreads[0], base=result, dims=tuple(range(first, rank)))


def _equal_of(builder: Builder, op: Op) -> tuple[Callable[..., Value], Sequence[Tensor]] | None:
    """How TensorFlow's ops give the result, and from which tensors."""
    kind, dtype, result = op.kind, op.operands[-1].dtype, op.results[0]

    def single(
        name: str, operands: Sequence[Tensor] = op.operands
    ) -> tuple[Callable[..., Value], Sequence[Tensor]]:
        return lambda *values: builder.op(name, *values), operands

    if result.is_narrow and kind != "select":  # It must be rounded, or wrap around.
        return None
    if kind == "convert":
        saturates = dtype in REALS and result.dtype in WHOLES
        is_equal = dtype == result.dtype or ({dtype, result.dtype} <= PLAIN and not saturates)
        return (lambda value: builder.cast(value, result.dtype), op.operands) if is_equal else None
    if kind == "select":
        for name, pattern in _FLOORED.items() if dtype in INDICES else ():
            found = patterns.match(pattern, result)
            if found and patterns.is_positive(found["b"]) and found["a"].rank == result.rank:
                return single(name, [found["a"], found["b"]])
        return single("SelectV2") if dtype in PLAIN else None
    if kind == "clamp" and dtype in REALS | WHOLES:
        return lambda low, value, high: builder.op(
            "Minimum", builder.op("Maximum", value, low), high
        ), op.operands
    if kind in _BY_POSITIVE and dtype in INDICES and patterns.is_positive(op.operands[1]):
        return single(_BY_POSITIVE[kind])
    if kind == "compare":
        kind, order = patterns.direction(op), op.attr("compare_type")
        if (
            order is not None
            and stablehlo.ComparisonTypeAttr(order).value == "TOTALORDER"
            and dtype in REALS
        ):
            return lambda *pair: builder.op(
                EQUALS[kind, dtype], *(ordinal(builder, v) for v in pair)
            ), op.operands
        if dtype == DType.bool and (kind, dtype) not in EQUALS:
            name = EQUALS[kind, DType.int32]
            return lambda *pair: builder.op(
                name, *(builder.cast(v, DType.int32) for v in pair)
            ), op.operands
    is_equal = (kind, dtype) in EQUALS and op.attr("result_accuracy") is None
    return single(EQUALS[kind, dtype]) if is_equal else None
