"""Helpers for writing rules: labelling dimensions, and reading operands that are shapes or axes."""

import math
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import DecodeError

from dtx.ir import Node, Value
from dtx.ir.dims import Dim, Shape, Symbol, at_most
from dtx.ir.traversal import source
from dtx.rules.declaration import UNSPLIT, UNUSED, CannotShard, Entry, InvalidOperands, Unused
from dtx.spmd import Label

# Labelling dimensions.


def labels(value: Value | int) -> list[Entry]:
    """The labels 0, 1, ... for the dimensions of a tensor, or for a rank."""
    rank = value if isinstance(value, int) else value.rank
    return list(range(rank))


def named(prefix: str, count: int) -> list[Entry]:
    """Labels such as "b0", "b1", ..."""
    return [f"{prefix}{index}" for index in range(count)]


def single_labels(entries: Sequence[Entry]) -> list[Label]:
    """Those entries that are single labels."""
    return [entry for entry in entries if isinstance(entry, (str, int))]


def replaced(entries: Sequence[Entry], changes: dict[int, Entry]) -> list[Entry]:
    """The entries, with those of some dimensions replaced."""
    return [changes.get(dim, entry) for dim, entry in enumerate(entries)]


def broadcast(shapes: Sequence[Shape]) -> tuple[list[list[Entry]], list[Entry]]:
    """The entries for operands that broadcast as in NumPy, and the entries for their result.

    A dimension of size 1 that meets a larger one is unsplit, since every device needs it.
    """
    rank = max(map(len, shapes))
    # Shapes are aligned at their ends. A dimension's label is its position in the result.
    labelled = [list(enumerate(shape, start=rank - len(shape))) for shape in shapes]
    not_one = {label for operand in labelled for label, size in operand if size != 1}

    def entry(label: int, size: Dim) -> Entry:
        return UNSPLIT if size == 1 and label in not_one else label

    operands = [[entry(label, size) for label, size in operand] for operand in labelled]
    return operands, labels(rank)


def rebuilt(value: Value) -> Unused | None:
    """How to declare an operand, such as a shape, that `emit` rebuilds from its `elements`.

    It is unused if all elements are known. Otherwise they are read from it, so it is replicated.
    """
    return UNUSED if value.is_known else None


# Reading the elements of operands.


def elements(value: Value) -> list[Dim]:
    """An integer operand's elements. One that is known only at run time becomes a symbol."""
    if value.shape is None or not all(isinstance(size, int) for size in value.shape):
        raise CannotShard(f"the length of {value.name} is not known")
    count = math.prod(size for size in value.shape if isinstance(size, int))
    known = [None] * count if value.constant is None else value.constant.ravel().tolist()
    return [
        _element_symbol(value, index) if element is None else element
        for index, element in enumerate(known)
    ]


def _element_symbol(value: Value, index: int) -> Dim:
    pack = made_by(value, "Pack")
    if pack and value.rank == 1 and pack.inputs[index].shape == ():
        # A scalar keeps one symbol, whatever shapes it is packed into.
        return elements(pack.inputs[index])[0]
    symbol = Symbol(value, index, "element")
    return symbol.never_negative() if _is_clamped_at_zero(value) else symbol.dim


def _is_clamped_at_zero(value: Value) -> bool:
    """Whether it is the maximum of something and a known scalar that is not negative."""
    maximum = made_by(value, "Maximum")
    return maximum is not None and any(
        operand.is_known and operand.shape == () and at_most(0, elements(operand)[0])
        for operand in maximum.inputs
    )


def integers(value: Value) -> list[int]:
    """The elements of an operand that must be a constant. Raises CannotShard if it is not."""
    items = None if value.constant is None else value.constant.ravel().tolist()
    if items is None or not all(isinstance(item, int) for item in items):
        raise CannotShard(f"{value.name} is known only at run time")
    return items  # type: ignore[no-any-return]


def is_number(value: Value, number: Dim) -> bool:
    """Whether it is known to have just one element, which is `number`."""
    constant = value.constant
    return constant is not None and constant.size == 1 and constant.item() == number


def is_iota(node: Node) -> bool:
    """Whether it is a Range from 0 in steps of 1."""
    return node.op == "Range" and is_number(node.inputs[0], 0) and is_number(node.inputs[2], 1)


def counts_up(indices: Value, size: Dim | None) -> bool:
    """Whether a tensor is known to be the vector 0, 1, ..., size - 1."""
    locality = indices.locality
    if locality is None or indices.shape != (size,):
        return False
    return locality.covers and locality.is_ordered and locality.target.size == size


def made_by(value: Value, *ops: str) -> Node | None:
    """The producer of a tensor, looking through copies, if it has one of these op types."""
    producer = source(value).producer
    return producer if producer is not None and producer.op in ops else None


# Reading axes. Here an axis is a dimension of a tensor, as in TensorFlow, and not a mesh axis.


def axis_in(axis: int, rank: int) -> int:
    """The dimension that an axis names, which may count from the end."""
    if not -rank <= axis < rank:
        raise InvalidOperands(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def axis_of(value: Value, rank: int) -> int:
    """The dimension that a constant operand names."""
    return axis_in(integers(value)[0], rank)


def axes_in(value: Value, rank: int) -> list[int]:
    """The dimensions that a constant operand lists, in ascending order."""
    axes = sorted(axis_in(axis, rank) for axis in integers(value))
    if len(set(axes)) < len(axes):
        raise InvalidOperands(f"the axes {integers(value)} name a dimension twice")
    return axes


def dimension_numbers(node: Node, message: Any) -> Any:
    """An XLA op's dimension numbers, which it stores as a serialized protobuf of type `message`."""
    serialized = node.attrs["dimension_numbers"].encode("utf-8", "surrogateescape")
    try:
        return message.FromString(serialized)
    except DecodeError:
        raise InvalidOperands("its dimension numbers are damaged") from None
