"""Ops that create a tensor from sizes or from little else. Each device creates only its block."""

import math
from typing import NamedTuple

from dtx.emit import Ref
from dtx.ir import (
    INDICES,
    Dim,
    DType,
    Node,
    RawAttr,
    Requirement,
    Value,
    dims,
    proofs,
    requirements,
)
from dtx.ir.traversal import source
from dtx.rules.declaration import (
    UNSPLIT,
    UNUSED,
    Entry,
    InvalidOperands,
    Resized,
    Rule,
    Unsplit,
    rule,
)
from dtx.rules.expansion import Local, with_own_shape
from dtx.rules.helpers.operands import axis_in, elements, integers, labels, rebuilt, single_labels
from dtx.rules.traits import Trait, has

# Up to these magnitudes, each type holds every integer exactly.
_EXACT_INTEGER_LIMITS = {DType.float32: 2**24, DType.float64: 2**53}


@rule("Const", Trait.SHAPE_ONLY)
def constant(node: Node) -> Rule:
    array = node.attrs["value"]
    dtype = node.outputs[0].dtype
    if isinstance(array, RawAttr):
        return Rule([], [None])

    def emit(device: Local) -> Ref:
        holds_dynamic_sizes = dtype in INDICES and array.dtype == object
        return device.ints(array, dtype) if holds_dynamic_sizes else device.constant(array, dtype)

    return Rule([], [[Unsplit(size) for size in array.shape]], emit=emit)


@rule("Shape ShapeN VariableShape Size Rank", Trait.ANY_RANK | Trait.SHAPE_ONLY | Trait.TAKES_LISTS)
def shape(node: Node) -> Rule:
    """These ops are folded from the global shape, unless the operand's rank is unknown.

    Then they run on the replicated operand.
    """
    result = [] if node.op in ("Size", "Rank") else [UNSPLIT]
    return Rule([], [result] * len(node.outputs))


@rule("BroadcastGradientArgs", Trait.SHAPE_ONLY)
def broadcast_gradient_args(node: Node) -> Rule:
    """The op is folded if every size is known to be broadcast, or known not to be."""
    shapes = [elements(value)[::-1] if value.is_known else [] for value in node.inputs]
    undecided = [pair for pair in zip(*shapes, strict=False) if not any(map(proofs.is_unit, pair))]
    return Rule([], [[UNSPLIT]] * 2, prefers_equal=undecided)


@rule("BroadcastArgs ConcatOffset InvertPermutation ListDiff", Trait.SHAPE_ONLY)
def index_vector_op(node: Node) -> Rule:
    keeps_length = node.op in ("ConcatOffset", "InvertPermutation")
    length = node.inputs[-1].dims[0] if keeps_length else None
    return Rule([], [[Unsplit(length)]] * len(node.outputs))


@rule("Fill")
def fill(node: Node) -> Rule:
    sizes = elements(node.inputs[0])
    return Rule(
        [rebuilt(node.inputs[0])],
        [labels(len(sizes))],
        sizes=dict(enumerate(sizes)),
        emit=with_own_shape(0),
    )


@rule("BroadcastTo")
def broadcast_to(node: Node) -> Rule:
    value, target = node.inputs
    sizes = elements(target)
    new_dims = len(sizes) - value.rank
    if new_dims < 0:
        raise InvalidOperands("the target has fewer dimensions than the operand")
    if target.is_known and tuple(sizes) == value.dims:
        return Rule([labels(value), UNUSED], [labels(value)], is_identity=True)
    operand: list[Entry] = [
        UNSPLIT if size == 1 else new_dims + dim for dim, size in enumerate(value.dims)
    ]
    return Rule(
        [operand, rebuilt(target)],
        [labels(len(sizes))],
        sizes=dict(enumerate(sizes)),
        emit=with_own_shape(1),
        broadcasts=single_labels(operand),
    )


class _IntegerRange(NamedTuple):
    """The operands of a Range as integers, and what must hold for them to be exact."""

    start: Dim
    limit: Dim
    step: int
    requires: list[Requirement]


def _as_integer(value: Value) -> Dim | None:
    """A float scalar as an integer, if it is an integral constant or was cast from a size."""
    producer = source(value).producer
    if producer is not None and has(producer, Trait.CONVERTS):
        original = producer.inputs[0]
        if original.dtype in INDICES:
            return elements(original)[0] if original.is_known else None
    if value.constant is None:
        return None
    number = float(value.constant.item())
    return int(number) if number.is_integer() and str(number) != "-0.0" else None


def _integer_range(node: Node) -> _IntegerRange | None:
    """The bounds of a Range, if a block of it can start anywhere and give the same numbers.

    A range of floats can if its numbers are integers that never round.
    """
    dtype = node.outputs[0].dtype
    if dtype in INDICES:
        start, limit, step = node.inputs
        if not step.is_known:
            return None
        return _IntegerRange(elements(start)[0], elements(limit)[0], integers(step)[0], [])
    if dtype not in _EXACT_INTEGER_LIMITS:
        return None
    first, last, stride = map(_as_integer, node.inputs)
    if first is None or last is None or not isinstance(stride, int):
        return None
    magnitude = dims.distance(first, 0) + dims.distance(last, 0) + abs(stride)
    text = f"its numbers must be exact in {dtype}"
    is_exact = requirements.at_most(magnitude, _EXACT_INTEGER_LIMITS[dtype], text).assumed()
    never_holds = dims.at_most(is_exact.slack, -1)
    return None if never_holds else _IntegerRange(first, last, stride, [is_exact])


def _constant_range_length(node: Node) -> int | None:
    start, limit, step = (value.constant for value in node.inputs)
    if start is None or limit is None or step is None:
        return None
    if any(array.dtype == object for array in (start, limit, step)) or not step:
        return None
    length: int = math.ceil(abs((limit - start) / step))
    return length


@rule("Range")
def arange(node: Node) -> Rule:
    bounds = _integer_range(node)
    if bounds is None:
        return Rule([], [[Unsplit(_constant_range_length(node))]], may_fail=True)
    start, limit, step, requires = bounds
    if step == 0:
        raise InvalidOperands("the step must not be 0")
    low, high = (start, limit) if step > 0 else (limit, start)
    length = dims.maximum(dims.ceil_divide(high - low, abs(step)), 0)
    requires.append(
        requirements.at_most(low, high, "its step must lead from its start to its limit")
    )

    def number_at(index: Dim) -> Dim:
        number = start + index * step
        return dims.minimum(number, limit) if step > 0 else dims.maximum(number, limit)

    def emit(device: Local) -> list[Ref]:
        block = device.range(0)
        numbers = [number_at(block.start), number_at(block.stop), step]
        return device.original_op(
            *(device.ints(number, node.outputs[0].dtype) for number in numbers)
        )

    operands = [rebuilt(value) if value.dtype in INDICES else UNUSED for value in node.inputs]
    return Rule(operands, [[Resized(0, length)]], emit=emit, requires=requires)


@rule("OneHot")
def one_hot(node: Node) -> Rule:
    indices = node.inputs[0]
    depth = elements(node.inputs[1])[0]
    result = labels(indices)
    result.insert(axis_in(node.attrs["axis"], indices.rank + 1), Resized("depth", depth))

    def emit(device: Local) -> list[Ref]:
        block = device.range("depth")
        if block.start == 0:
            return device.with_operands({1: block.count})
        wide = device.cast(device.inputs[0], DType.int64)
        relative = device.op("Sub", wide, device.ints(block.start, DType.int64))
        return device.with_operands({0: relative, 1: block.count}, TI=DType.int64)

    return Rule(
        [labels(indices), rebuilt(node.inputs[1])], [result], emit=emit, index_operand=(0, depth)
    )
