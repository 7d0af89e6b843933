"""Dataflow graphs with structured control flow."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from dtx.ir.dims import Anchor, Count, Dim, Shape, Symbol, static, symbols
from dtx.ir.dtypes import HANDLES, DType
from dtx.ir.locality import Locality
from dtx.ir.requirements import Requirement

PartialShape = tuple[int | None, ...] | None
CONSTANT = "Const"


@dataclass(eq=False, repr=False)
class Value(Anchor):
    """A tensor. A variable's handle carries the variable's shape, and a list the shape of its items.

    Any other variant has no `shape`, and is never split.
    """

    name: str
    dtype: DType
    shape: Shape | None = None  # None: not even the rank is known
    producer: Node | None = None
    constant: NDArray[Any] | None = None  # may hold Dims, and None for elements not known
    held: DType | None = None  # what a variable or a list holds
    declared: PartialShape = None  # the shape that the export states
    list_origin: Node | None = None  # the op that made this list
    list_length: Dim | None = None
    list_limit: Dim | None = None  # the length at which a push fails, if there may be one
    anchored: set[str] = field(default_factory=set)
    count: Count | None = None
    locality: Locality | None = None

    def counted(self, count: Count) -> Dim:
        """The size of its first dimension, which it is the anchor of."""
        self.count = count
        return Symbol(self, 0, "size").dim

    @property
    def dims(self) -> Shape:
        return self.shape or ()

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def static_shape(self) -> PartialShape:
        return None if self.shape is None else tuple(static(self.shape))

    @property
    def own_shape(self) -> Shape | None:
        """What TensorFlow's `Shape` gives. A handle or a list is a scalar, but other variants may have any shape."""
        if self.dtype not in HANDLES:
            return self.shape
        if self.dtype == DType.resource or self.held is not None:
            return ()
        return (
            None if self.declared is None or None in self.declared else cast(Shape, self.declared)
        )

    @property
    def is_known(self) -> bool:
        """Whether every element is a constant, or follows from sizes."""
        return self.constant is not None and not (
            self.constant.dtype == object and any(item is None for item in self.constant.flat)
        )

    def anchors(self) -> Iterator[Value]:
        """The tensors from which this one's sizes and symbolic elements are read at run time."""
        symbolic = (
            self.constant is not None
            and self.constant.dtype == object
            and self.dtype != DType.string
        )
        elements = np.ravel(self.constant) if symbolic and self.constant is not None else ()
        return (
            cast(Value, each.anchor)
            for each in symbols([*self.dims, *elements])
            if each.kind != "input"
        )

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{'[*]' if self.shape is None else list(self.shape)}"


class Effect(enum.IntEnum):
    NONE = 0
    READS = 1  # depends on state, but may be dropped if its results are unused
    WRITES = 2


@dataclass(eq=False, repr=False)
class Node:
    """One op. The IR knows only `Const`, `Identity` and the ops with regions; rules know the others.

    `While` has the regions (condition, body), `If` (then, else), and `Case` one for each index.
    """

    name: str
    op: str
    inputs: list[Value]
    attrs: dict[str, Any] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    controls: list[Node] = field(default_factory=list)  # must run first
    regions: list[Graph] = field(default_factory=list)
    effect: Effect = Effect.NONE
    requirements: list[Requirement] = field(
        default_factory=list
    )  # checked where it stands, since the host cannot
    may_fail: bool = False  # by itself, on some operands. It then runs even if only its results' shapes are used.
    compiled: bool = (
        False  # the original runs it under XLA, which clamps or drops an index that is out of range
    )

    @property
    def is_constant(self) -> bool:
        return self.op == CONSTANT

    @property
    def is_copy(self) -> bool:
        return self.op == "Identity"

    @property
    def is_loop(self) -> bool:
        return self.op == "While"

    @property
    def is_indexed(self) -> bool:
        """Whether it chooses its region by an index, and not by a predicate."""
        return self.op == "Case"

    def region_name(self, at: int) -> str:
        return (
            f"case {at}"
            if self.is_indexed
            else (("condition", "body") if self.is_loop else ("then", "else"))[at]
        )

    def part(self, name: str, op: str, inputs: list[Value], attrs: dict[str, Any]) -> Node:
        """A new op that does some of this one's work."""
        return Node(f"{self.name}/{name}", op, inputs, attrs, compiled=self.compiled)

    def add_output(self, dtype: DType, shape: Shape | None = None) -> Value:
        name = f"{self.name}:{len(self.outputs)}" if self.outputs else self.name
        self.outputs.append(Value(name, dtype, shape, self))
        return self.outputs[-1]

    def __repr__(self) -> str:
        return f"{self.name} = {self.op}({', '.join(value.name for value in self.inputs)})"


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run. A region may use the values of the graphs around it."""

    args: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def graphs(self) -> Iterator[Graph]:
        yield self
        for node in self.nodes:
            for region in node.regions:
                yield from region.graphs()

    def walk(self) -> Iterator[Node]:
        """Every node, each after the nodes of its regions."""
        for node in self.nodes:
            for region in node.regions:
                yield from region.walk()
            yield node


def constant_node(name: str, array: NDArray[Any], dtype: DType) -> Node:
    node = Node(name, CONSTANT, [], {"value": array, "dtype": dtype})
    node.add_output(dtype, array.shape).constant = array
    return node
