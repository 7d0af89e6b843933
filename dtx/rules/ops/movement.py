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
    # A conjugate would turn the -0.0 of a lookup's other partial results into 0.0.
    linear = ANY_REDUCER if node.op == "Transpose" else {Reducer.ADD: Reducer.ADD}
    return Rule([labels(rank)], [order], linear=linear)


@rule("ExpandDims")
def expand_dims(node: Node) -> Rule:
    value = node.inputs[0]
    result = labels(value)
    result.insert(axis_of(node.inputs[1], value.rank + 1), Unsplit(1))
    return Rule([labels(value)], [result], linear=ANY_REDUCER, is_view=True)


@rule("Squeeze")
def squeeze(node: Node) -> Rule:
    value = node.inputs[0]
    axes = [axis_in(axis, value.rank) for axis in node.attrs["squeeze_dims"]]
    if not axes:
        if not all(isinstance(size, int) for size in value.dims):
            raise CannotShard("it names no axis, so its result's rank depends on dynamic sizes")
        axes = [dim for dim, size in enumerate(value.dims) if size == 1]

    def emit(device: Local) -> Sequence[Ref] | Ref:
        # The axes are always named, since a block may have more sizes of 1 than the tensor.
        return device.with_operands({}, squeeze_dims=axes) if axes else device.inputs[0]

    result = [dim for dim in range(value.rank) if dim not in axes]
    requires = [
        requirements.equal(value.dims[axis], 1, "a size that it drops must be 1") for axis in axes
    ]
    return Rule(
        [labels(value)], [result], emit=emit, linear=ANY_REDUCER, is_view=True, requires=requires
    )


@rule("Pack")
def pack(node: Node) -> Rule:
    count = len(node.inputs)
    item = labels(node.inputs[0])
    result = list(item)
    result.insert(axis_in(node.attrs["axis"], len(item) + 1), Unsplit(count))
    return Rule([item] * count, [result], linear=ANY_REDUCER, is_view=count == 1)


@rule("Unpack")
def unpack(node: Node) -> Rule:
    value = node.inputs[0]
    count = len(node.outputs)
    axis = axis_in(node.attrs["axis"], value.rank)
    requires = [requirements.equal(value.dims[axis], count, "it must have a result for each row")]
    row = [dim for dim in range(value.rank) if dim != axis]
    if is_weight(value):
        return unstacking(node, 0, axis, row, requires)
    return Rule([labels(value)], [row] * count, requires=requires)


@rule("DepthToSpace SpaceToDepth")
def pixel_shuffle(node: Node) -> Rule:
    """The labels "i" and "j" are the row and the column within a square of `block_size` pixels."""
    data_format = node.attrs["data_format"]
    side = node.attrs["block_size"]
    if len(data_format) != 4:
        raise CannotShard(f"it uses the format {data_format}")
    size_of = dict(zip(data_format, node.inputs[0].dims, strict=True))
    in_depth: dict[str, Entry] = {"N": "n", "H": "h", "W": "w", "C": ("i", "j", "c")}
    in_space: dict[str, Entry] = {"N": "n", "H": ("h", "i"), "W": ("w", "j"), "C": "c"}
    sizes: dict[Label, Dim] = {"i": side, "j": side}
    if node.op == "DepthToSpace":
        operand, result = in_depth, in_space
        sizes["c"] = size_of["C"] // side**2
    else:
        operand, result = in_space, in_depth
        sizes["h"] = size_of["H"] // side
        sizes["w"] = size_of["W"] // side
    return Rule(
        [[operand[letter] for letter in data_format]],
        [[result[letter] for letter in data_format]],
        sizes=sizes,
        unsplit=["i", "j"],
        fails_on_empty=True,
    )


@rule("ReverseSequence")
def reverse_sequence(node: Node) -> Rule:
    value = node.inputs[0]
    seq_dim = node.attrs["seq_dim"]
    result = replaced(labels(value), {seq_dim: Unsplit(value.dims[seq_dim])})
    operands = [replaced(result, {seq_dim: UNSPLIT}), [node.attrs["batch_dim"]]]
    return Rule(operands, [result], fails_on_empty=True, may_fail=True)
