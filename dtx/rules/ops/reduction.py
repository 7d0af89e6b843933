"""Reductions. Each device reduces its block, and the rest is a pending reduction."""

from collections.abc import Sequence

from dtx.emit import Emitter, Ref
from dtx.ir import INTEGERS, DType, Node, dims
from dtx.rules.declaration import SUMS, Entry, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import axes_in, axis_in, labels
from dtx.rules.helpers.xla_semantics import without_nan
from dtx.rules.traits import Trait
from dtx.sharding import Reducer
from dtx.spmd import Combine, Label, Sharded

_REDUCERS = {
    "Sum": "Add",
    "Prod": "Mul",
    "Min": "Min",
    "Max": "Max",
    "Any": "Any",
    "All": "All",
    "Mean": "Add",
}


def _remaining(node: Node, axes: Sequence[int]) -> list[Entry]:
    keep = node.attrs.get("keep_dims", False)
    return [
        Unsplit(1) if dim in axes else dim
        for dim in range(node.inputs[0].rank)
        if keep or dim not in axes
    ]


@rule("Sum Prod Min Max Any All", Trait.REDUCES)
def reduction(node: Node) -> Rule:
    axes, reducer = axes_in(node.inputs[1], node.inputs[0].rank), Reducer(_REDUCERS[node.op])
    linear: dict[Reducer, Reducer] = SUMS if reducer == Reducer.ADD else {reducer: reducer}
    reduced: dict[Label, Reducer] = dict.fromkeys(axes, reducer)
    declared = Rule(
        [labels(node.inputs[0])], [_remaining(node, axes)], reduce=reduced, linear=linear
    )

    def skipping_nan(device: Local) -> list[Ref]:
        """XLA passes over NaN unless it is the only element. A block of one must too, since there are others."""
        if not any(map(device.axes, axes)):
            return device.unchanged()
        count = dims.product(node.inputs[0].dims[axis] for axis in axes)
        is_single = None if dims.at_most(2, count) else device.op("Equal", count, 1)
        return device.changed({0: without_nan(device, device.inputs[0], unless=is_single)})

    if node.compiled and reducer in (Reducer.MIN, Reducer.MAX):
        declared.emit = skipping_nan
    return declared


@rule("ReduceJoin")
def reduce_join(node: Node) -> Rule:
    value = node.inputs[0]
    return Rule(
        [labels(value)],
        [_remaining(node, axes_in(node.inputs[1], value.rank))],
        fails_on_empty=True,
    )


@rule("Mean", Trait.REDUCES)
def mean(node: Node) -> Rule:
    """A sum over the global count, so that uneven and empty blocks weigh what they should."""
    value, keep = node.inputs[0], node.attrs.get("keep_dims", False)
    axes = axes_in(node.inputs[1], value.rank)
    count = dims.product(value.dims[axis] for axis in axes)

    def emit(device: Local) -> Sequence[Ref] | Ref:
        if not any(device.axes(axis) for axis in axes):
            return device.unchanged()
        total = device.op("Sum", device.inputs[0], axes, keep_dims=keep)
        divisor = (
            dims.maximum(count, 1) if value.dtype.numpy.kind == "c" else count
        )  # Of no complex numbers it is 0.
        return device.op("RealDiv", total, device.number(divisor, total.dtype))

    def truncated(op: Expansion) -> Sharded:
        wide = op.cast(op.given[0], DType.uint64 if value.dtype == DType.uint64 else DType.int64)
        total = op.settled(op.apply("Sum", wide, axes, keep_dims=keep))
        divisor = (
            count if node.compiled else dims.maximum(count, 1)
        )  # XLA does divide by zero, and gets -1.
        return op.cast(op.apply("Div", total, op.constant(divisor, wide.dtype)), value.dtype)

    declared = reduction(node)
    if value.dtype in INTEGERS:
        return Rule(declared.operands, declared.results, special=axes, expand=truncated)
    declared.emit = emit
    return declared


@rule("EuclideanNorm", Trait.REDUCES)
def euclidean_norm(node: Node) -> Rule:
    axes = axes_in(node.inputs[1], node.inputs[0].rank)

    def expand(op: Expansion) -> Sharded:
        value = op.widened(op.given[0])
        squares = op.apply(
            "Mul", value, op.apply("Conj", value) if "complex" in value.dtype.name else value
        )
        root = op.apply("Sqrt", op.apply("Sum", squares, axes, keep_dims=node.attrs["keep_dims"]))
        return op.cast(root, node.outputs[0].dtype)

    whole = axes if node.inputs[0].dtype in INTEGERS else ()
    return Rule(
        [labels(node.inputs[0])],
        [_remaining(node, axes)],
        unsplit=whole,
        special=axes,
        expand=expand,
    )


@rule("L2Loss")
def l2_loss(node: Node) -> Rule:
    return Rule(
        [labels(node.inputs[0])],
        [[]],
        reduce=dict.fromkeys(range(node.inputs[0].rank), Reducer.ADD),
    )


@rule("XlaReduce XlaVariadicReduce XlaVariadicReduceV2", Trait.REDUCES)
def variadic_reduce(node: Node) -> Rule:
    """Reduce each block, then reduce the blocks' results with the same function."""
    count, rank = len(node.outputs), node.inputs[0].rank
    axes = [axis_in(axis, rank) for axis in node.attrs["dimensions_to_reduce"]]

    def merge(device: Emitter, _: Sequence[Sharded], members: list[list[Ref]]) -> list[Ref]:
        stacks = [device.op("Pack", *refs) for refs in members[:count]]
        operands = [*stacks, *(refs[0] for refs in members[count:])]
        added = device.node(
            node.op,
            operands,
            node.attrs | {"dimensions_to_reduce": [0]},
            [ref.dtype for ref in stacks],
        )
        return [Ref(added, slot) for slot in range(count)]

    def expand(op: Expansion) -> Sequence[Sharded]:
        over = tuple(axis for dim in axes for axis in op.axes(dim))
        starts = [op.given[count + at] for at in range(count)]
        results = [op.result(at) for at in range(count)]
        return op.builder.add(Combine(node, [*op.default(), *starts], results, over, count)).outputs

    return Rule(
        [labels(rank)] * count,
        [_remaining(node, axes)] * count,
        special=axes,
        expand=expand,
        merge=merge,
    )
