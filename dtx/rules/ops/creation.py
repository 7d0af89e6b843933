"""Ops that make a tensor from sizes or from little else. Each device makes only its own block."""

import math

from dtx.emit import Ref
from dtx.ir import INDICES, DType, Node, RawAttr, dims, requirements
from dtx.rules.declaration import WHOLE, Entry, Misfit, Resized, Rule, Whole, rule
from dtx.rules.expansion import Local, with_own_shape
from dtx.rules.operands import axis_in, elements, integers, labels, plain, rebuilt
from dtx.rules.traits import Trait


@rule("Const", Trait.SHAPE_ONLY)
def constant(node: Node) -> Rule:
    array, dtype = node.attrs["value"], node.outputs[0].dtype
    if isinstance(array, RawAttr):
        return Rule([], [None])

    def emit(device: Local) -> Ref:
        return (
            device.ints(array, dtype) if dtype in INDICES and array.dtype == object else device.constant(array, dtype)
        )

    return Rule([], [[Whole(size) for size in array.shape]], emit=emit)


@rule("Shape ShapeN VariableShape Size Rank", Trait.ANY_RANK | Trait.SHAPE_ONLY)
def shape(node: Node) -> Rule:
    """These are folded from the global shape. They run, on a whole operand, only where its rank is unknown."""
    return Rule([], [[] if node.op in ("Size", "Rank") else [WHOLE]] * len(node.outputs))


@rule("BroadcastArgs BroadcastGradientArgs ConcatOffset InvertPermutation ListDiff", Trait.SHAPE_ONLY)
def of_index_vectors(node: Node) -> Rule:
    same_length = node.op in ("ConcatOffset", "InvertPermutation")
    return Rule([], [[Whole(node.inputs[-1].dims[0] if same_length else None)]] * len(node.outputs))


@rule("Fill")
def fill(node: Node) -> Rule:
    sizes = elements(node.inputs[0])
    return Rule([rebuilt(node.inputs[0])], [labels(len(sizes))], dict(enumerate(sizes)), emit=with_own_shape(0))


@rule("BroadcastTo")
def broadcast_to(node: Node) -> Rule:
    value, sizes = node.inputs[0], elements(node.inputs[1])
    offset = len(sizes) - value.rank
    if offset < 0:
        raise Misfit("the target has fewer dimensions than the operand")
    operand: list[Entry] = [WHOLE if size == 1 else offset + dim for dim, size in enumerate(value.dims)]
    operands = [operand, rebuilt(node.inputs[1])]
    return Rule(
        operands, [labels(len(sizes))], dict(enumerate(sizes)), emit=with_own_shape(1), broadcasts=plain(operand)
    )


@rule("Range")
def arange(node: Node) -> Rule:
    if node.outputs[0].dtype not in INDICES or not node.inputs[2].is_known:
        known = [
            value.constant for value in node.inputs if value.constant is not None and value.constant.dtype != object
        ]
        count = math.ceil(abs((known[1] - known[0]) / known[2])) if len(known) == 3 and known[2] else None
        return Rule([], [[Whole(count)]], fails=True)  # Floats would round otherwise if they started elsewhere.
    (start,), (limit,), (step,) = elements(node.inputs[0]), elements(node.inputs[1]), integers(node.inputs[2])
    if step == 0:
        raise Misfit("the step must not be 0")
    ends = (start, limit) if step > 0 else (limit, start)
    size = dims.maximum(dims.ceil_divide(ends[1] - ends[0], abs(step)), 0)

    def emit(device: Local) -> list[Ref]:
        block, inward = device.range(0), dims.minimum if step > 0 else dims.maximum
        return device.same(*(inward(start + at * step, limit) for at in (block.start, block.stop)), step)

    ordered = requirements.at_most(*ends, "its step must lead from its start to its limit")
    return Rule([rebuilt(value) for value in node.inputs], [[Resized(0, size)]], emit=emit, requires=[ordered])


@rule("OneHot")
def one_hot(node: Node) -> Rule:
    indices, depth = node.inputs[0], elements(node.inputs[1])[0]
    result = labels(indices)
    result.insert(axis_in(node.attrs["axis"], indices.rank + 1), Resized("depth", depth))

    def emit(device: Local) -> list[Ref]:
        block = device.range("depth")
        if block.start == 0:
            return device.changed({1: block.count})
        own = device.op("Sub", device.cast(device.inputs[0], DType.int64), device.ints(block.start, DType.int64))
        return device.changed({0: own, 1: block.count}, TI=DType.int64)

    return Rule([labels(indices), rebuilt(node.inputs[1])], [result], emit=emit, indexes=(0, depth))


@rule("SparseToDense", Trait.SHAPE_ONLY)
def sparse_to_dense(node: Node) -> Rule:
    return Rule([], [[Whole(size) for size in elements(node.inputs[1])]])


@rule("Where", Trait.SHAPE_ONLY)
def where(node: Node) -> Rule:
    return Rule([], [[WHOLE, Whole(node.inputs[0].rank)]])


@rule("Unique UniqueWithCounts", Trait.SHAPE_ONLY)
def unique(node: Node) -> Rule:
    return Rule([], [[WHOLE], [Whole(node.inputs[0].dims[0])], [WHOLE]][: len(node.outputs)])


@rule("DynamicStitch")
def dynamic_stitch(node: Node) -> Rule:
    count = len(node.inputs) // 2
    inner = labels(node.inputs[count].rank - node.inputs[0].rank)
    data = [[*[WHOLE] * indices.rank, *inner] for indices in node.inputs[:count]]
    return Rule([*[None] * count, *data], [[WHOLE, *inner]], fails=True)
