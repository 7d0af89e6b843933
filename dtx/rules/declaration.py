"""Sharding rules: how the dimensions of an op's operands and results correspond.

A rule gives each dimension a label, as an einsum equation does, and dimensions with the same label
are split alike. A label is what Shardy calls a factor. The rule of a matmul is:

    Rule([["m", "k"], ["k", "n"]], [["m", "n"]], reduce={"k": Reducer.ADD})

From that follow the result's shape, propagation in both directions, and the default expansion:
relayout the operands, and run the op on each device's blocks.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

from dtx.emit import Emitter, Ref
from dtx.ir import Dim, Locality, Node, Requirement, Span
from dtx.rules.expansion import EmitHook, ExpandHook, Local
from dtx.rules.traits import Trait, mark
from dtx.sharding import Reducer
from dtx.spmd import Label, Sharded


@dataclass(frozen=True)
class Unsplit:
    """A dimension that is never split."""

    size: Dim | None = None  # A result gives it, unless it is known only at run time.


@dataclass(frozen=True)
class Resized:
    """A labelled dimension whose size differs between tensors, as an image's does in a pooling."""

    label: Label
    size: Dim | None = None  # A result must give it.


class Unused(enum.Enum):
    """An operand that `emit` does not read, such as a shape that it rebuilds for each device."""

    UNUSED = enum.auto()


UNUSED = Unused.UNUSED
UNSPLIT = Unsplit()

# What a rule says of one dimension. A tuple is a product of labels, major first: a reshape from
# [B, S] to [B*S] has the operand ["b", "s"] and the result [("b", "s")].
Entry: TypeAlias = Label | tuple[Label, ...] | Unsplit | Resized
Dims: TypeAlias = Sequence[Entry]  # an entry for each dimension of one tensor

# Emits the reduction of a `Combine` or a `Carry`. It is given the collective's results, and for
# each of its operands the members' blocks in order. It returns the blocks of those results.
MergeHook: TypeAlias = Callable[[Emitter, Sequence[Sharded], list[list[Ref]]], Sequence[Ref]]

# Common values of `Rule.linear`: for ops that only move elements, and for linear arithmetic.
ANY_REDUCER = {reducer: reducer for reducer in Reducer}
SUMS = {Reducer.ADD: Reducer.ADD, Reducer.PICK: Reducer.ADD}


@dataclass
class Rule:
    """How an op can be sharded, like Shardy's op sharding rule. Most set only the first fields."""

    # -- The labels.

    # The entries of each operand. None, or leaving an operand out at the end, means that it is
    # needed replicated.
    operands: Sequence[Dims | Unused | None]
    # The entries of each result. None means that its rank is not known.
    results: Sequence[Dims | None]
    # The sizes of the labels that no operand's dimension gives.
    sizes: Mapping[Label, Dim] = field(default_factory=dict)
    # The labels that the op reduces over (Shardy's reduction factors). Splitting one leaves a
    # pending reduction in each result that lacks it.
    reduce: Mapping[Label, Reducer] = field(default_factory=dict)
    _: KW_ONLY

    # -- Limits on how labels are split.

    # These labels are never split. Nor is one that no result has, unless it is reduced, routed or
    # handled by `expand`.
    unsplit: Collection[Label] = ()
    # Each block of these labels must be one range of indices, since `emit` asks for that range.
    contiguous: Collection[Label] = ()
    # `emit` asks which block of these labels it has, or reads their sharding. So devices may split
    # them, but the op computes no other range of them: no tile, and no block with its halo.
    untiled: Collection[Label] = ()
    # These labels are split over the same axes, each by its own size, as the rows and the entries
    # of a sparse tensor are. Hooks refer to all of them by the first.
    split_together: Sequence[Label] = ()
    # Along these labels, an operand's dynamic size may turn out to be 1 and be broadcast.
    broadcasts: Collection[Label] = ()

    # -- What each device runs.

    # Emits the op for one device. By default that is the model's op, unchanged.
    emit: EmitHook | None = None
    # Adds the op's steps where a device needs other devices' data, as for a halo. It replaces the
    # default expansion if one of the following labels is split.
    expand: ExpandHook | None = None
    expand_if_split: Collection[Label] = ()
    # `expand` is given one range of each of those labels and of each routed one, except of these:
    # their blocks may interleave.
    may_interleave: Collection[Label] = ()
    # `expand` restates the op as simpler ones, which tiles can then go through one by one.
    decomposes: bool = False
    # The functions that `expand` has devices run. They are listed since a step holds only a name.
    emit_hooks: Sequence[EmitHook] = ()
    # The reduction of the `Combine` or the `Carry` that `expand` adds.
    merge: MergeHook | None = None

    # -- Pending reductions.

    # The reductions that may stay pending through the op, and what each becomes. For example, a
    # transpose of partial sums is a partial sum.
    linear: Mapping[Reducer, Reducer] = field(default_factory=dict)
    # The only operand in which the op is linear. If None, the same reduction must be pending in all
    # operands that have labels, as for an addition.
    linear_in: int | None = None

    # -- Sizes. It goes without saying that a label has one size, and that no size is negative.

    # What else the op demands of sizes.
    requires: Sequence[Requirement] = ()
    # Pairs of sizes that must be equal though they share no label, each with the reason.
    requires_equal: Sequence[tuple[Dim, Dim, str]] = ()
    # Pairs of sizes that may differ, though the op can then not be split or folded.
    prefers_equal: Sequence[tuple[Dim, Dim]] = ()
    # Pairs of sizes that may differ, but that costs take to be equal.
    usually_equal: Sequence[tuple[Dim, Dim]] = ()
    # TensorFlow may accept different sizes for one label, so their equality is only an assumption.
    sizes_may_differ: bool = False
    # By position, the elements of the results that are shapes.
    known_elements: Mapping[int, Sequence[Dim]] = field(default_factory=dict)

    # -- Indices.

    # The position of an operand that holds indices, and the size that they are below.
    index_operand: tuple[int, Dim] | None = None
    # These labels may be split over the same axes as the indices into them. `expand` then sends
    # each index to the device that owns it: see `helpers/routing.py`.
    routed: Collection[Label] = ()
    # The indices are known or expected to point into their own device's block.
    indexes_locally: bool = False
    # By position, where the indices in the results point.
    localities: Mapping[int, Locality] = field(default_factory=dict)

    # -- The kernel's behaviour and cost.

    # It fails on some values of its operands, such as an index that is out of range.
    may_fail: bool = False
    # It fails or misbehaves on an empty block, so a device that has one must skip it.
    fails_on_empty: bool = False
    # The result is the first operand itself.
    is_identity: bool = False
    # The result shares the first operand's memory.
    is_view: bool = False
    # The FLOPs of the unsharded op. None stands for one for each element.
    flops: Dim | None = None

    @classmethod
    def parse(cls, equation: str, **options: Any) -> Rule:
        """A rule from an equation with a letter for each dimension, such as `mk,kn->mn`."""
        operands, _, results = equation.partition("->")
        return cls(
            [list(letters) for letters in operands.split(",")],
            [list(letters) for letters in results.split(",")],
            **options,
        )

    @property
    def ties_indices_to_blocks(self) -> bool:
        """Whether it relies on where indices point, which is known only for devices' blocks."""
        return bool(self.split_together or self.indexes_locally or self.localities)

    def needs_expand(self, split_labels: Collection[Label]) -> bool:
        """Whether `expand` applies. A rule that names labels for it needs one of them split."""
        if self.expand is None:
            return False
        named = (*self.expand_if_split, *self.routed)
        return not named or any(label in split_labels for label in named)

    def hook(self, name: str) -> EmitHook:
        """The function that a step names. The empty name stands for the op itself."""
        if not name:
            return self.emit or Local.unchanged
        return {hook.__name__: hook for hook in self.emit_hooks}[name]

    def label_span(self, label: Label, span: Span) -> Entry:
        """Add a label of the size `span.blocks`, and return the entry for a dimension of that span.

        The dimension has `span.inner` indices for each of the label's, which are never separated.
        """
        self.sizes = {**self.sizes, label: span.blocks}
        if span.inner == 1:
            return label
        inner = f"within {label}"
        self.sizes = {**self.sizes, inner: span.inner}
        self.unsplit = [*self.unsplit, inner]
        return (label, inner)


class CannotShard(Exception):
    """Raised by a rule that cannot shard this use of its op, which then runs replicated.

    The rule may give the results' `shapes`. Otherwise TensorFlow is asked for them. It may also
    give two sizes that the op `requires_equal`. Once inference knows that, it asks the rule again.
    """

    def __init__(
        self,
        reason: str,
        shapes: Sequence[Sequence[Dim | None] | None] | None = None,
        requires_equal: tuple[Dim, Dim, str] | None = None,
    ) -> None:
        super().__init__(reason)
        self.shapes = shapes
        self.requires_equal = requires_equal


class InvalidOperands(Exception):
    """Raised where TensorFlow would refuse the op too, as for an axis that is out of range."""


Declare: TypeAlias = Callable[[Node], Rule]
RULES: dict[str, Declare] = {}  # by op type


def rule(ops: str, traits: Trait = Trait.NONE) -> Callable[[Declare], Declare]:
    """A decorator that registers a rule and traits for op types, separated by white space."""

    def register(function: Declare) -> Declare:
        for op in ops.split():
            assert op not in RULES, f"{op} has two rules"
            RULES[op] = function
        mark(ops, traits)
        return function

    return register
