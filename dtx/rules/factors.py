"""A rule bound to the shapes of one node. It translates between shardings and splits of labels."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dtx.ir import Node
from dtx.ir.dims import Dim
from dtx.rules.declaration import Rule
from dtx.rules.realignment import Misaligned
from dtx.sharding import (
    Mesh,
    Reducer,
    Sharding,
    Split,
    Splits,
    axes_of,
    contiguous_splits,
    unflatten_splits,
    with_split,
)
from dtx.sharding.tensor_sharding import flatten_splits
from dtx.spmd import Assignment, Label, Work


class DimFactors(NamedTuple):
    """One labelled dimension of an operand or a result."""

    dim: int
    labels: tuple[Label, ...]  # major first
    sizes: tuple[Dim, ...]  # of each label, in this tensor
    in_result: bool = False


def labels_of(tensor: Iterable[DimFactors]) -> list[Label]:
    """The labels of all the dimensions of one tensor."""
    return [label for dim_factors in tensor for label in dim_factors.labels]


@dataclass
class Factors:
    """The labels of one node's tensors, with their sizes.

    Propagation works as in Shardy: it projects one tensor's sharding onto the labels, which gives
    an `Assignment`, and from there onto the other tensors. For `mk,kn->mn`, the sharding [x, y] of
    the first operand gives {m: x, k: y}. That gives [y, null] for the second operand, and
    `[x, null] pending Add(y)` for the result.
    """

    rule: Rule
    # The labelled dimensions of each tensor. None stands for an operand that the op does not read.
    operands: list[list[DimFactors] | None] = field(default_factory=list)
    results: list[list[DimFactors]] = field(default_factory=list)
    # The results' shapes. None stands for a rank or a size that is not known.
    shapes: list[list[Dim | None] | None] = field(default_factory=list)
    sizes: dict[Label, Dim] = field(default_factory=dict)
    unsplit: set[Label] = field(default_factory=set)
    # The labels whose blocks must each be one range. Their size may differ between tensors, so an
    # assignment holds their splits for a nominal size: the number of devices, which always divides.
    contiguous: set[Label] = field(default_factory=set)
    misaligned: list[Misaligned] = field(default_factory=list)

    def tensors(self) -> Iterator[list[DimFactors]]:
        """The labelled dimensions of each operand and result that has any."""
        return (tensor for tensor in itertools.chain(self.operands, self.results) if tensor)

    def to_assignment(
        self, tensor: Iterable[DimFactors], sharding: Sharding, mesh: Mesh
    ) -> Assignment:
        """The splits of labels that a tensor's sharding stands for, or comes nearest to."""
        assignment: Assignment = {}
        for dim_factors in tensor:
            dim_splits = sharding.dims[dim_factors.dim]
            if not dim_splits:
                continue
            by_label = self._splits_by_label(dim_factors, dim_splits, mesh)
            for label, splits in zip(dim_factors.labels, by_label, strict=True):
                if not splits or label in self.unsplit or label in assignment:
                    continue
                if label in self.contiguous:
                    splits = contiguous_splits(splits, mesh.devices, mesh)
                assignment[label] = splits
        return assignment

    def _splits_by_label(self, dim_factors: DimFactors, splits: Splits, mesh: Mesh) -> list[Splits]:
        """Divide the splits of one dimension among its labels."""
        _, labels, sizes, in_result = dim_factors
        if len(labels) == 1:
            return [splits]
        by_label, _ = unflatten_splits(splits, sizes)
        splittable = [index for index, label in enumerate(labels) if label not in self.unsplit]
        if splittable and not in_result and not any(by_label[index] for index in splittable):
            # The splits straddle the labels, as with 12 heads on 8 devices. Moving the operand to a
            # split of the major label is still cheaper than gathering it.
            major = next((index for index in splittable if sizes[index] != 1), splittable[0])
            by_label[major] = contiguous_splits(splits, sizes[major], mesh)
        return by_label

    def to_sharding(
        self, tensor: Iterable[DimFactors], rank: int, assignment: Assignment, mesh: Mesh
    ) -> Sharding:
        """The sharding that a tensor has under an assignment."""
        if not assignment:
            return Sharding.replicated(rank)
        dims: list[Splits] = [()] * rank
        for dim, labels, sizes, _ in tensor:
            by_label = []
            for label, size in zip(labels, sizes, strict=True):
                splits = assignment.get(label, ())
                if splits and label in self.contiguous:
                    splits = contiguous_splits(splits, size, mesh)
                by_label.append(splits)
            dims[dim] = by_label[0] if len(by_label) == 1 else flatten_splits(by_label, sizes)
        return Sharding(tuple(dims))

    def operand_shardings(
        self, node: Node, assignment: Assignment, mesh: Mesh
    ) -> list[Sharding | None]:
        """The sharding that each operand must have, or None for one that the op does not read."""
        return [
            None if tensor is None else self.to_sharding(tensor, value.rank, assignment, mesh)
            for tensor, value in zip(self.operands, node.inputs, strict=True)
        ]

    def result_shardings(
        self, node: Node, assignment: Assignment, mesh: Mesh, passing: Sharding | None
    ) -> list[Sharding]:
        """The sharding in which the op produces each result.

        A reduction is pending if a reduced label is split. It also is if one passes through the op,
        in which case `passing` is the sharding of an operand in which it is pending.
        """
        shardings = []
        for tensor, value in zip(self.results, node.outputs, strict=True):
            sharding = self.to_sharding(tensor, value.rank, assignment, mesh)
            axes, reducer = self._pending_reduction(tensor, assignment, passing)
            # Along an axis that also splits the result, entries are routed and not reduced.
            pending = [axis for axis in axes if axis not in sharding.axes]
            if pending:
                sharding = Sharding(sharding.dims, mesh.ordered(pending), reducer)
            shardings.append(sharding)
        return shardings

    def _pending_reduction(
        self, result: list[DimFactors], assignment: Assignment, passing: Sharding | None
    ) -> tuple[list[str], Reducer | None]:
        kept = labels_of(result)
        reduced = [label for label in assignment if label in self.rule.reduce and label not in kept]
        axes = [axis for label in reduced for axis in axes_of(assignment[label])]
        reducer = self.rule.reduce[reduced[0]] if reduced else None
        if passing is not None:
            axes += passing.pending
            if passing.reducer is not None:
                reducer = self.rule.linear.get(passing.reducer, passing.reducer)
        return axes, reducer

    def work(self, assignment: Assignment, mesh: Mesh) -> Work | None:
        """How an assignment divides the op's FLOPs, or None if its rule does not count them."""
        if self.rule.flops is None:
            return None
        axes = {label: set(axes_of(splits)) for label, splits in assignment.items()}

        def shares_an_axis(label: Label) -> bool:
            return any(axes[label] & axes[other] for other in axes if other != label)

        # A routed label does not divide the work again along an axis that it shares.
        labels = [
            label for label in axes if not (label in self.rule.routed and shares_an_axis(label))
        ]
        shape = tuple(self.sizes[label] for label in labels)
        space = [DimFactors(dim, (label,), (shape[dim],)) for dim, label in enumerate(labels)]
        return Work(self.rule.flops, shape, self.to_sharding(space, len(space), assignment, mesh))

    def merge(
        self, proposals: Iterable[Assignment], mesh: Mesh, routing: bool = False
    ) -> tuple[Assignment, bool]:
        """Combine assignments, keeping each split that is compatible with those before it.

        Also returns whether there was a conflict. With `routing`, a routed label may use the same
        axes as the indices into it. That is always allowed where the indices are local.
        """
        may_route = bool(self.rule.routed) and (routing or self.rule.indexes_locally)
        merged: Assignment = {}
        has_conflict = False
        for proposal in proposals:
            for label, splits in proposal.items():
                for split in splits:
                    if split in merged.get(label, ()):
                        continue
                    extended = self._extended(merged, label, split, mesh, may_route)
                    if extended is None:
                        has_conflict = True
                        break
                    merged[label] = extended
        return merged, has_conflict

    def _extended(
        self, assignment: Assignment, label: Label, split: Split, mesh: Mesh, may_route: bool
    ) -> Splits | None:
        """A label's splits with one more added, or None if that conflicts with the assignment."""
        for other, other_splits in assignment.items():
            is_axis_taken = not set(split.axes).isdisjoint(axes_of(other_splits))
            if is_axis_taken and not (may_route and self.may_share(label, other)):
                return None
        splits = assignment.get(label, ())
        if label not in self.contiguous:
            return with_split(splits, split, self.sizes[label])
        extended = with_split(splits, split, mesh.devices)
        if extended is None or extended != contiguous_splits(extended, mesh.devices, mesh):
            return None
        return extended

    def may_share(self, *pair: Label) -> bool:
        """Whether two labels can be split over one axis: one is routed, and no tensor has both."""
        if not any(label in self.rule.routed for label in pair):
            return False
        return not any(set(pair).issubset(labels_of(tensor)) for tensor in self.tensors())
