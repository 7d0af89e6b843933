"""Helpers for rules: reading constant operands, and labelling dimensions."""

import math
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import DecodeError

from dtx.ir import Node, Value
from dtx.ir.dims import Dim, Shape, Symbol, at_most
from dtx.ir.traversal import source
from dtx.rules.declaration import UNSPLIT, UNUSED, CannotShard, Entry, InvalidOperands, Unused
from dtx.spmd import Label


def labels(value: Value | int) -> list[Entry]:
    """A label for each dimension: its position."""
    return list(range(value if isinstance(value, int) else value.rank))


def named(prefix: str, count: int) -> list[Entry]:
    return [f"{prefix}{at}" for at in range(count)]


def plain(entries: Sequence[Entry]) -> list[Label]:
    return [entry for entry in entries if isinstance(entry, (str, int))]


def replaced(entries: Sequence[Entry], changes: dict[int, Entry]) -> list[Entry]:
    return [changes.get(dim, entry) for dim, entry in enumerate(entries)]


def elements(value: Value) -> list[Dim]:
    """An integer operand's elements. One that is known only at run time becomes a symbol."""
    if value.shape is None or not all(isinstance(size, int) for size in value.shape):
        raise CannotShard(f"the length of {value.name} is not known")
    count = math.prod(size for size in value.shape if isinstance(size, int))
    known = [None] * count if value.constant is None else value.constant.ravel().tolist()
    return [_element(value, at) if item is None else item for at, item in enumerate(known)]


def _element(value: Value, at: int) -> Dim:
    """A scalar has the same symbol in each shape that it is packed into."""
    if (stack := made_by(value, "Pack")) and value.rank == 1 and stack.inputs[at].shape == ():
        return elements(stack.inputs[at])[0]
    symbol, larger = Symbol(value, at, "element"), made_by(value, "Maximum")
    floors = (
        each for each in (larger.inputs if larger else ()) if each.is_known and each.shape == ()
    )
    return (
        symbol.never_negative()
        if any(at_most(0, elements(each)[0]) for each in floors)
        else symbol.dim
    )


def integers(value: Value) -> list[int]:
    """The elements of an operand that must be constant."""
    items = [None] if value.constant is None else value.constant.ravel().tolist()
    if not all(isinstance(item, int) for item in items):
        raise CannotShard(f"{value.name} is known only at run time")
    return items  # type: ignore[return-value]


def is_number(value: Value, number: Dim) -> bool:
    return (
        value.constant is not None and value.constant.size == 1 and value.constant.item() == number
    )


def is_iota(node: Node) -> bool:
    """Whether it is a Range from 0 in steps of 1."""
    return node.op == "Range" and is_number(node.inputs[0], 0) and is_number(node.inputs[2], 1)


def counts_up(indices: Value, size: Dim | None) -> bool:
    """Whether it is known to hold the numbers below `size`, in order."""
    known = indices.locality
    return bool(
        known
        and known.covers
        and known.is_ordered
        and known.target.size == size
        and indices.shape == (size,)
    )


def made_by(value: Value, *ops: str) -> Node | None:
    """The op behind a tensor or its copies, if it is one of these."""
    maker = source(value).producer
    return maker if maker is not None and maker.op in ops else None


def rebuilt(value: Value) -> Unused | None:
    """How to declare an operand whose `elements` the rule writes anew for each device."""
    return UNUSED if value.is_known else None


def dimension_numbers(node: Node, message: Any) -> Any:
    """An XLA op keeps them as a serialized message of this type."""
    try:
        return message.FromString(
            node.attrs["dimension_numbers"].encode("utf-8", "surrogateescape")
        )
    except DecodeError:
        raise InvalidOperands("its dimension numbers are damaged") from None


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidOperands(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def axis_of(value: Value, rank: int) -> int:
    return axis_in(integers(value)[0], rank)


def axes_in(value: Value, rank: int) -> list[int]:
    axes = sorted(axis_in(axis, rank) for axis in integers(value))
    if len(set(axes)) < len(axes):
        raise InvalidOperands(f"the axes {integers(value)} name a dimension twice")
    return axes


def broadcast(shapes: Sequence[Shape]) -> tuple[list[list[Entry]], list[Entry]]:
    """Labels for operands that broadcast, and for their result. A dimension that is stretched shares none."""
    rank = max(map(len, shapes))
    wide = {
        rank - len(shape) + dim for shape in shapes for dim, size in enumerate(shape) if size != 1
    }

    def entry(label: int, size: Dim) -> Entry:
        return UNSPLIT if label in wide and size == 1 else label

    return [
        [entry(rank - len(shape) + dim, size) for dim, size in enumerate(shape)] for shape in shapes
    ], labels(rank)
