"""Ops that reorder, add or drop dimensions, and change no element."""

from collections.abc import Sequence

from dtx.emit import Ref
from dtx.ir import Dim, Node, requirements
from dtx.rules.declaration import (
    ANY_REDUCER,
    UNSPLIT,
    CannotShard,
    Entry,
    InvalidOperands,
    Rule,
    Unsplit,
    rule,
)
from dtx.rules.expansion import Local
from dtx.rules.helpers.operands import axis_in, axis_of, integers, labels, replaced
from dtx.rules.helpers.stacks import unstacking
from dtx.rules.traits import Trait, is_weight, mark
from dtx.sharding import Reducer
from dtx.spmd import Label

mark("Transpose", Trait.KEEPS_ELEMENTS)


@rule("Transpose ConjugateTranspose")
def transpose(node: Node) -> Rule:
    rank = node.inputs[0].rank
    order = [axis_in(axis, rank) for axis in integers(node.inputs[1])]
    if sorted(order) != list(range(rank)):
        raise InvalidOperands(f"{order} is not an order of its {rank} dimensions")
    # A conjugate would turn the -0.0 of a lookup's other parts into 0.0.
    return Rule(
        [labels(rank)],
        [order],
        linear=ANY_REDUCER if node.op == "Transpose" else {Reducer.ADD: Reducer.ADD},
    )


@rule("ExpandDims")
def expand_dims(node: Node) -> Rule:
    result = labels(node.inputs[0])
    result.insert(axis_of(node.inputs[1], len(result) + 1), Unsplit(1))
    return Rule([labels(node.inputs[0])], [result], linear=ANY_REDUCER, view=True)


@rule("Squeeze")
def squeeze(node: Node) -> Rule:
    value = node.inputs[0]
    axes = [axis_in(axis, value.rank) for axis in node.attrs["squeeze_dims"]]
    if not axes and not all(isinstance(size, int) for size in value.dims):
        raise CannotShard("it names no axis, so its result's rank depends on dynamic sizes")
    axes = axes or [dim for dim, size in enumerate(value.dims) if size == 1]

    def emit(device: Local) -> Sequence[Ref] | Ref:
        return (
            device.changed({}, squeeze_dims=axes) if axes else device.inputs[0]
        )  # A block may have more 1s.

    result = [dim for dim in range(value.rank) if dim not in axes]
    ones = [
        requirements.equal(value.dims[axis], 1, "a size that it drops must be 1") for axis in axes
    ]
    return Rule([labels(value)], [result], emit=emit, linear=ANY_REDUCER, view=True, requires=ones)


@rule("Pack")
def pack(node: Node) -> Rule:
    result = labels(node.inputs[0])
    result.insert(axis_in(node.attrs["axis"], len(result) + 1), Unsplit(len(node.inputs)))
    return Rule(
        [labels(node.inputs[0])] * len(node.inputs),
        [result],
        linear=ANY_REDUCER,
        view=len(node.inputs) == 1,
    )


@rule("Unpack")
def unpack(node: Node) -> Rule:
    rank = node.inputs[0].rank
    axis = axis_in(node.attrs["axis"], rank)
    count = requirements.equal(
        node.inputs[0].dims[axis], len(node.outputs), "it must have a result for each row"
    )
    row = [dim for dim in range(rank) if dim != axis]
    if is_weight(node.inputs[0]):
        return unstacking(node, 0, axis, row, [count])
    return Rule([labels(rank)], [row] * len(node.outputs), requires=[count])


@rule("DepthToSpace SpaceToDepth")
def pixel_shuffle(node: Node) -> Rule:
    form, block = node.attrs["data_format"], node.attrs["block_size"]
    if len(form) != 4:
        raise CannotShard(f"it uses the format {form}")
    size = dict(zip(form, node.inputs[0].dims, strict=True))
    deep: dict[str, Entry] = {"N": "n", "H": "h", "W": "w", "C": ("i", "j", "c")}
    wide: dict[str, Entry] = {"N": "n", "H": ("h", "i"), "W": ("w", "j"), "C": "c"}
    sizes: dict[Label, Dim] = {"i": block, "j": block}
    sizes |= (
        {"c": size["C"] // block**2}
        if node.op == "DepthToSpace"
        else {"h": size["H"] // block, "w": size["W"] // block}
    )
    source, result = (deep, wide) if node.op == "DepthToSpace" else (wide, deep)
    return Rule(
        [[source[dim] for dim in form]],
        [[result[dim] for dim in form]],
        sizes,
        unsplit="ij",
        fails_on_empty=True,
    )


@rule("ReverseSequence")
def reverse_sequence(node: Node) -> Rule:
    value, along = node.inputs[0], node.attrs["seq_dim"]
    result = replaced(labels(value), {along: Unsplit(value.dims[along])})
    return Rule(
        [replaced(result, {along: UNSPLIT}), [node.attrs["batch_dim"]]],
        [result],
        fails_on_empty=True,
        fails=True,
    )
