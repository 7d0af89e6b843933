"""Reductions. Each device reduces its own block, which leaves a pending reduction."""

import math
from collections.abc import Sequence

import numpy as np

from dtx.emit import Emitter, Ref
from dtx.ir import FLOATS, INTEGERS, DType, Node, dims
from dtx.ir.dtypes import negative_zero
from dtx.rules.declaration import SUMS, Entry, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import axes_in, axis_in, labels
from dtx.rules.helpers.xla_semantics import without_nan
from dtx.rules.traits import Trait
from dtx.sharding import Reducer
from dtx.spmd import Combine, Label, Sharded

# For each op, the value of the `Reducer` that combines the blocks' results.
_REDUCERS = {
    "Sum": "Add",
    "Prod": "Mul",
    "Min": "Min",
    "Max": "Max",
    "Any": "Any",
    "All": "All",
    "Mean": "Add",
}


def identity_of(reducer: Reducer, dtype: DType) -> complex:
    """The number that does not change a minimum, a maximum, a product, a sum, an Any or an All."""
    if reducer == Reducer.MIN:
        return math.inf if dtype in FLOATS else np.iinfo(dtype.numpy).max
    if reducer == Reducer.MAX:
        return -math.inf if dtype in FLOATS else np.iinfo(dtype.numpy).min
    return 1 if reducer in (Reducer.MUL, Reducer.ALL) else negative_zero(dtype)


def _result_labels(node: Node, axes: Sequence[int]) -> list[Entry]:
    operand_dims = range(node.inputs[0].rank)
    if node.attrs.get("keep_dims"):
        return [Unsplit(1) if dim in axes else dim for dim in operand_dims]
    return [dim for dim in operand_dims if dim not in axes]


@rule("Sum Prod Min Max Any All", Trait.REDUCES)
def reduction(node: Node) -> Rule:
    value = node.inputs[0]
    axes = axes_in(node.inputs[1], value.rank)
    reducer = Reducer(_REDUCERS[node.op])
    linear: dict[Reducer, Reducer] = SUMS if reducer == Reducer.ADD else {reducer: reducer}
    reduced: dict[Label, Reducer] = dict.fromkeys(axes, reducer)
    declared = Rule([labels(value)], [_result_labels(node, axes)], reduce=reduced, linear=linear)

    def skipping_nan(device: Local) -> list[Ref]:
        """XLA skips NaN unless it is the only element.

        A block of one element must skip it too if the tensor has more.
        """
        if not any(map(device.axes, axes)):
            return device.unchanged()
        count = dims.product(value.dims[axis] for axis in axes)
        is_single = None if dims.at_most(2, count) else device.op("Equal", count, 1)
        return device.with_operands({0: without_nan(device, device.inputs[0], unless=is_single)})

    if node.compiled and reducer in (Reducer.MIN, Reducer.MAX):
        declared.emit = skipping_nan
    return declared


@rule("ReduceJoin")
def reduce_join(node: Node) -> Rule:
    """The joined dimensions are not split."""
    value = node.inputs[0]
    axes = axes_in(node.inputs[1], value.rank)
    return Rule([labels(value)], [_result_labels(node, axes)], fails_on_empty=True)


@rule("Mean", Trait.REDUCES)
def mean(node: Node) -> Rule:
    """Divides sums by the global count, so that uneven and empty blocks get the right weight."""
    value = node.inputs[0]
    keep_dims = node.attrs.get("keep_dims", False)
    axes = axes_in(node.inputs[1], value.rank)
    count = dims.product(value.dims[axis] for axis in axes)

    def emit(device: Local) -> Sequence[Ref] | Ref:
        if not any(map(device.axes, axes)):
            return device.unchanged()
        total = device.op("Sum", device.inputs[0], axes, keep_dims=keep_dims)
        # The mean of no complex numbers is 0, and not NaN.
        divisor = dims.maximum(count, 1) if value.dtype.numpy.kind == "c" else count
        return device.op("RealDiv", total, device.number(divisor, total.dtype))

    def expand_integers(op: Expansion) -> Sharded:
        """Integer division rounds, so the sum is finished first."""
        wide = op.cast(op.operands[0], DType.uint64 if value.dtype == DType.uint64 else DType.int64)
        total = op.reduced(op.apply("Sum", wide, axes, keep_dims=keep_dims))
        # XLA does divide by zero, and gets -1.
        divisor = count if node.compiled else dims.maximum(count, 1)
        return op.cast(op.apply("Div", total, op.constant(divisor, wide.dtype)), value.dtype)

    declared = reduction(node)
    if value.dtype in INTEGERS:
        return Rule(
            declared.operands,
            declared.results,
            expand_if_split=axes,
            expand=expand_integers,
            decomposes=True,
        )
    declared.emit = emit
    return declared


@rule("EuclideanNorm", Trait.REDUCES)
def euclidean_norm(node: Node) -> Rule:
    value = node.inputs[0]
    axes = axes_in(node.inputs[1], value.rank)

    def expand(op: Expansion) -> Sharded:
        wide = op.widened(op.operands[0])
        conjugate = op.apply("Conj", wide) if "complex" in wide.dtype.name else wide
        squares = op.apply("Mul", wide, conjugate)
        total = op.apply("Sum", squares, axes, keep_dims=node.attrs["keep_dims"])
        return op.cast(op.apply("Sqrt", total), node.outputs[0].dtype)

    return Rule(
        [labels(value)],
        [_result_labels(node, axes)],
        unsplit=axes if value.dtype in INTEGERS else (),
        expand_if_split=axes,
        expand=expand,
        decomposes=True,
    )


@rule("L2Loss")
def l2_loss(node: Node) -> Rule:
    value = node.inputs[0]
    return Rule([labels(value)], [[]], reduce=dict.fromkeys(range(value.rank), Reducer.ADD))


@rule("XlaReduce XlaVariadicReduce XlaVariadicReduceV2", Trait.REDUCES)
def variadic_reduce(node: Node) -> Rule:
    """Reduces each block, and then the blocks' results with the same function.

    The operands are one tensor for each result, and then an initial value for each.
    """
    count = len(node.outputs)
    rank = node.inputs[0].rank
    axes = [axis_in(axis, rank) for axis in node.attrs["dimensions_to_reduce"]]

    def merge(device: Emitter, _: Sequence[Sharded], members: list[list[Ref]]) -> list[Ref]:
        stacks = [device.op("Pack", *partials) for partials in members[:count]]
        initial_values = [copies[0] for copies in members[count:]]
        attrs = node.attrs | {"dimensions_to_reduce": [0]}
        dtypes = [stack.dtype for stack in stacks]
        merged = device.node(node.op, [*stacks, *initial_values], attrs, dtypes)
        return [Ref(merged, slot) for slot in range(count)]

    def expand(op: Expansion) -> Sequence[Sharded]:
        mesh_axes = tuple(axis for dim in axes for axis in op.axes(dim))
        initial_values = [op.operands[count + slot] for slot in range(count)]
        results = [op.result(slot) for slot in range(count)]
        partials = op.default()
        step = Combine(node, [*partials, *initial_values], results, mesh_axes, count)
        return op.builder.add(step).outputs

    return Rule(
        [labels(rank)] * count,
        [_result_labels(node, axes)] * count,
        expand_if_split=axes,
        expand=expand,
        merge=merge,
    )
