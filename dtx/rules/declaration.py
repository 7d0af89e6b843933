"""The one declaration that each op has: how the dimensions of its operands and results correspond.

Dimensions that carry the same label are split alike. From that follow the result's shape, both
directions of propagation, and the expansion: relayout the operands, and run the op on each block.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from dtx.emit import Emitter, Ref
from dtx.ir import Dim, Locality, Node, Requirement, Span
from dtx.rules.expansion import EmitHook, Expansion, Local
from dtx.rules.traits import Trait, mark
from dtx.sharding import Reducer
from dtx.spmd import Label, Sharded


@dataclass(frozen=True)
class Unsplit:
    """A dimension that is never split. A result states its size, or None if only the run can tell."""

    size: Dim | None = None


@dataclass(frozen=True)
class Resized:
    """A labelled dimension whose size differs between tensors, as along a window. A result states its size."""

    label: Label
    size: Dim | None = None


class Unused(enum.Enum):
    """An operand that `emit` does not read, such as a shape that it rebuilds for each device."""

    UNUSED = enum.auto()


UNUSED = Unused.UNUSED
UNSPLIT = Unsplit()
Entry: TypeAlias = (
    Label | tuple[Label, ...] | Unsplit | Resized
)  # a tuple is a product of labels, major first
Dims: TypeAlias = Sequence[Entry]
ExpandHook: TypeAlias = Callable[[Expansion], Sequence[Sharded] | Sharded]
# Given a collective's results, and for each of its operands the members' blocks in order, makes those results.
MergeHook: TypeAlias = Callable[[Emitter, Sequence[Sharded], list[list[Ref]]], Sequence[Ref]]

ANY_REDUCER = {reducer: reducer for reducer in Reducer}
SUMS = {Reducer.ADD: Reducer.ADD, Reducer.PICK: Reducer.ADD}


@dataclass
class Rule:
    operands: Sequence[
        Dims | Unused | None
    ]  # None: needed whole. Operands left out at the end are None.
    results: Sequence[Dims | None]  # None: of unknown rank
    sizes: Mapping[Label, Dim] = field(
        default_factory=dict
    )  # of labels that no operand's dimension gives
    reduce: Mapping[Label, Reducer] = field(
        default_factory=dict
    )  # splitting these leaves a pending reduction
    unsplit: Collection[Label] = ()
    emit: EmitHook | None = None  # the op on one device, if that is not the op unchanged
    ranged: Collection[
        Label
    ] = ()  # `emit` asks for the range of these, so their blocks must be contiguous
    expand: ExpandHook | None = (
        None  # replaces the default expansion where a `special` label is split
    )
    special: Collection[Label] = ()
    scattered: Collection[
        Label
    ] = ()  # `expand` takes any blocks of these special labels, contiguous or not
    emit_hooks: Sequence[
        EmitHook
    ] = ()  # what `expand` has devices run. A step holds only the name of one.
    merge: MergeHook | None = None  # for the Combine or the Carry that `expand` adds
    linear: Mapping[Reducer, Reducer] = field(
        default_factory=dict
    )  # pending reductions that may pass, and as what
    linear_in: int | None = (
        None  # the only operand whose reduction may; else all that have labels must have one
    )
    broadcasts: Collection[
        Label
    ] = ()  # along these, a dynamic size may turn out to be 1 and be stretched
    requires: Sequence[
        Requirement
    ] = ()  # besides that a label has one size, and that no result's is negative
    equates: Sequence[
        tuple[Dim, Dim, str]
    ] = ()  # sizes that must be equal though no label says so, and why
    prefers_equal: Sequence[
        tuple[Dim, Dim]
    ] = ()  # sizes that may differ, but then keep it from being split or folded
    usually_equal: Sequence[
        tuple[Dim, Dim]
    ] = ()  # sizes that may differ, and that the sample for costs makes equal
    guesses: bool = False  # TensorFlow may accept sizes of one label that differ
    fails: bool = False  # on some elements of its operands
    fails_on_empty: bool = False  # the kernel fails on empty blocks
    copies: bool = False  # the result is the first operand itself
    view: bool = False  # the result shares the first operand's memory
    flops: Dim | None = None  # of the whole op; one for each element by default
    indexes: tuple[int, Dim] | None = None  # this operand holds indices below this size
    together: Sequence[
        Label
    ] = ()  # split over the same axes, each by its own size. Hooks know them all as the first.
    routed: Collection[
        Label
    ] = ()  # may share axes with the indices into them; `expand` then takes those to the owners
    indexes_locally: bool = (
        False  # the indices are known or expected to point into their own device's block
    )
    localities: Mapping[int, Locality] = field(default_factory=dict)  # of results
    known: Mapping[int, Sequence[Dim]] = field(
        default_factory=dict
    )  # the elements of results that are shapes

    def hook(self, name: str) -> EmitHook:
        """What a step calls by this name; without one, the op itself."""
        return (
            {part.__name__: part for part in self.emit_hooks}[name]
            if name
            else self.emit or Local.unchanged
        )

    def spanning(self, label: Label, span: Span) -> Entry:
        """The entry for a dimension that is split as the span says."""
        self.sizes = {**self.sizes, label: span.blocks}
        if span.inner == 1:
            return label
        self.sizes[inner := f"within {label}"] = span.inner
        self.unsplit = [*self.unsplit, inner]
        return (label, inner)

    @classmethod
    def parse(cls, equation: str, **options: Any) -> Rule:
        """From one letter for each dimension, as in `mk,kn->mn`."""
        operands, _, results = equation.partition("->")
        return cls(
            [list(each) for each in operands.split(",")],
            [list(each) for each in results.split(",")],
            **options,
        )


class CannotShard(Exception):
    """Raised by a rule that cannot shard this use of its op. Unless it gives the shapes, TensorFlow is asked."""

    def __init__(
        self, reason: str, shapes: Sequence[Sequence[Dim | None] | None] | None = None
    ) -> None:
        super().__init__(reason)
        self.shapes = shapes


class InvalidOperands(Exception):
    """Raised where TensorFlow would refuse the op too: an axis out of range, or sizes that differ."""


Declare: TypeAlias = Callable[[Node], Rule]
RULES: dict[str, Declare] = {}


def rule(ops: str, traits: Trait = Trait.NONE) -> Callable[[Declare], Declare]:
    """Declare the rule and the traits of these op types, separated by white space."""

    def register(function: Declare) -> Declare:
        for op in ops.split():
            assert op not in RULES, f"{op} has two rules"
            RULES[op] = function
        mark(ops, traits)
        return function

    return register
