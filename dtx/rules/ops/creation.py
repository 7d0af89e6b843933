"""Ops that make a tensor from sizes or from little else. Each device makes only its own block."""

import math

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
from dtx.rules.helpers.operands import axis_in, elements, integers, labels, plain, rebuilt
from dtx.rules.traits import Trait, has

_EXACT_BELOW = {DType.float32: 2**24, DType.float64: 2**53}


@rule("Const", Trait.SHAPE_ONLY)
def constant(node: Node) -> Rule:
    array, dtype = node.attrs["value"], node.outputs[0].dtype
    if isinstance(array, RawAttr):
        return Rule([], [None])

    def emit(device: Local) -> Ref:
        return (
            device.ints(array, dtype)
            if dtype in INDICES and array.dtype == object
            else device.constant(array, dtype)
        )

    return Rule([], [[Unsplit(size) for size in array.shape]], emit=emit)


@rule("Shape ShapeN VariableShape Size Rank", Trait.ANY_RANK | Trait.SHAPE_ONLY | Trait.TAKES_LISTS)
def shape(node: Node) -> Rule:
    """These are folded from the global shape. They run, on a whole operand, only where its rank is unknown."""
    return Rule([], [[] if node.op in ("Size", "Rank") else [UNSPLIT]] * len(node.outputs))


@rule("BroadcastGradientArgs", Trait.SHAPE_ONLY)
def gradient_axes(node: Node) -> Rule:
    """It is folded where each size is known to be stretched, or known not to be."""
    shapes = [elements(value)[::-1] if value.is_known else [] for value in node.inputs]
    open_pairs = [pair for pair in zip(*shapes, strict=False) if not any(map(proofs.is_unit, pair))]
    return Rule([], [[UNSPLIT]] * 2, prefers_equal=open_pairs)


@rule("BroadcastArgs ConcatOffset InvertPermutation ListDiff", Trait.SHAPE_ONLY)
def of_index_vectors(node: Node) -> Rule:
    same_length = node.op in ("ConcatOffset", "InvertPermutation")
    return Rule(
        [], [[Unsplit(node.inputs[-1].dims[0] if same_length else None)]] * len(node.outputs)
    )


@rule("Fill")
def fill(node: Node) -> Rule:
    sizes = elements(node.inputs[0])
    return Rule(
        [rebuilt(node.inputs[0])],
        [labels(len(sizes))],
        dict(enumerate(sizes)),
        emit=with_own_shape(0),
    )


@rule("BroadcastTo")
def broadcast_to(node: Node) -> Rule:
    value, sizes = node.inputs[0], elements(node.inputs[1])
    offset = len(sizes) - value.rank
    if offset < 0:
        raise InvalidOperands("the target has fewer dimensions than the operand")
    operand: list[Entry] = [
        UNSPLIT if size == 1 else offset + dim for dim, size in enumerate(value.dims)
    ]
    operands = [operand, rebuilt(node.inputs[1])]
    if node.inputs[1].is_known and tuple(sizes) == value.dims:
        return Rule([labels(value), UNUSED], [labels(value)], copies=True)
    return Rule(
        operands,
        [labels(len(sizes))],
        dict(enumerate(sizes)),
        emit=with_own_shape(1),
        broadcasts=plain(operand),
    )


def _whole_number(value: Value) -> Dim | None:
    """The float as an integer, if it is a constant one or was cast from a size."""
    cast = source(value).producer
    if cast is not None and has(cast, Trait.CONVERTS) and cast.inputs[0].dtype in INDICES:
        return elements(cast.inputs[0])[0] if cast.inputs[0].is_known else None
    number = math.nan if value.constant is None else float(value.constant.item())
    return int(number) if number.is_integer() and str(number) != "-0.0" else None


def _range_bounds(node: Node) -> tuple[Dim, Dim, int, list[Requirement]] | None:
    """Start, limit and step, if a block can start anywhere. Floats can where they are integers that never round."""
    dtype = node.outputs[0].dtype
    if dtype in INDICES:
        if not node.inputs[2].is_known:
            return None
        return (
            elements(node.inputs[0])[0],
            elements(node.inputs[1])[0],
            integers(node.inputs[2])[0],
            [],
        )
    first, last, step = map(_whole_number, node.inputs) if dtype in _EXACT_BELOW else [None] * 3
    if first is None or last is None or not isinstance(step, int):
        return None
    reach = dims.distance(first, 0) + dims.distance(last, 0) + abs(step)
    exact = requirements.at_most(
        reach, _EXACT_BELOW[dtype], f"its numbers must be exact in {dtype}"
    ).assumed()
    return None if dims.at_most(exact.slack, -1) else (first, last, step, [exact])


@rule("Range")
def arange(node: Node) -> Rule:
    if (bounds := _range_bounds(node)) is None:
        known = [
            value.constant
            for value in node.inputs
            if value.constant is not None and value.constant.dtype != object
        ]
        count = (
            math.ceil(abs((known[1] - known[0]) / known[2]))
            if len(known) == 3 and known[2]
            else None
        )
        return Rule([], [[Unsplit(count)]], fails=True)
    start, limit, step, requires = bounds
    if step == 0:
        raise InvalidOperands("the step must not be 0")
    ends = (start, limit) if step > 0 else (limit, start)
    size = dims.maximum(dims.ceil_divide(ends[1] - ends[0], abs(step)), 0)

    def emit(device: Local) -> list[Ref]:
        block, inward = device.range(0), dims.minimum if step > 0 else dims.maximum
        own = [*(inward(start + at * step, limit) for at in (block.start, block.stop)), step]
        return device.same(*(device.ints(each, node.outputs[0].dtype) for each in own))

    requires.append(requirements.at_most(*ends, "its step must lead from its start to its limit"))
    operands = [rebuilt(value) if value.dtype in INDICES else UNUSED for value in node.inputs]
    return Rule(operands, [[Resized(0, size)]], emit=emit, requires=requires)


@rule("OneHot")
def one_hot(node: Node) -> Rule:
    indices, depth = node.inputs[0], elements(node.inputs[1])[0]
    result = labels(indices)
    result.insert(axis_in(node.attrs["axis"], indices.rank + 1), Resized("depth", depth))

    def emit(device: Local) -> list[Ref]:
        block = device.range("depth")
        if block.start == 0:
            return device.changed({1: block.count})
        own = device.op(
            "Sub", device.cast(device.inputs[0], DType.int64), device.ints(block.start, DType.int64)
        )
        return device.changed({0: own, 1: block.count}, TI=DType.int64)

    return Rule([labels(indices), rebuilt(node.inputs[1])], [result], emit=emit, indexes=(0, depth))
