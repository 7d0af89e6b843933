"""An op that has no equal among TensorFlow's runs whole, as a small module of its own."""

from collections.abc import Sequence

from dtx.ir import DType, Effect, Value
from dtx.load.stablehlo import isolating
from dtx.load.stablehlo.building import Builder
from dtx.load.stablehlo.reading import Op, Tensor
from dtx.tf.ops.xla import SHAPED_LIKE, WHY_WHOLE

# The operand whose dynamic sizes an op's first result has. Each further result has those of the next operand.
_SHAPED_LIKE = {
    "triangular_solve": 1,
    **dict.fromkeys(("cholesky", "fft", "scatter", "select_and_scatter", "sort"), 0),
}
_TAKE_NO_SHAPES = ("dynamic_slice", "dynamic_update_slice")  # unlike all other ops with such names


def by_itself(builder: Builder, op: Op, reason: str) -> list[Value]:
    shapes = _shape_operands(op)
    needed_early = [*shapes, *op.captured.values()]
    inside = {each for each in needed_early if isolating.is_constant(each)}
    passed = [
        each for each in dict.fromkeys([*op.operands, *op.captured.values()]) if each not in inside
    ]
    inputs = [_carrier(builder, each) if each in shapes else builder.full(each) for each in passed]
    models = [passed.index(each) if each and each in passed else -1 for each in _models(op)]
    effect = (
        Effect.WRITES
        if op.attr("has_side_effect")
        else Effect.READS
        if op.kind == "rng"
        else Effect.NONE
    )
    serialized = isolating.of_op(builder.module, op, passed, shapes)
    return builder.call(op, serialized, inputs, {WHY_WHOLE: reason, SHAPED_LIKE: models}, effect)


def _shape_operands(op: Op) -> list[Tensor]:
    takes_sizes = "dynamic_" in op.kind and op.kind not in _TAKE_NO_SHAPES
    return [*_result_shapes(op), *(each for each in op.operands if takes_sizes and each.is_size)]


def _result_shapes(op: Op) -> list[Tensor]:
    """A custom call may have an operand with the shape of each result."""
    return [op.operands[at] for at in op.numbers("indices_of_shape_operands")]


def _models(op: Op) -> Sequence[Tensor | None]:
    """For each result, the operand that has its dynamic sizes. Without those, no later op could be split by them."""
    count = len(op.results)
    if op.kind in _SHAPED_LIKE:
        return op.operands[_SHAPED_LIKE[op.kind] :][:count]
    if op.kind in ("@stablehlo.dynamic_rng_bit_generator", "dynamic_iota"):
        return [*[None] * (count - 1), op.operands[-1]]
    return _result_shapes(op) or [None] * count


def _carrier(builder: Builder, sizes: Tensor) -> Value:
    """An empty tensor whose shape has the numbers that are above zero, and then those below, as a padding may be."""
    vector = builder.op("Reshape", builder.cast(builder.full(sizes), DType.int32), [-1])
    above, below = (builder.op("Maximum", each, 0) for each in (vector, builder.op("Neg", vector)))
    shape = builder.op("ConcatV2", (above, below, builder.constant([0], DType.int32)), 0)
    return builder.op("Fill", shape, builder.constant(0, DType.float32))
