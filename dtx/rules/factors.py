"""A Rule bound to the shapes of one node. It translates between shardings and splits of labels."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from dtx.ir import Node
from dtx.ir.dims import Dim
from dtx.rules.declaration import Rule
from dtx.rules.expansion import Misaligned
from dtx.sharding import Mesh, Sharding, Splits, axes_of, contiguous, project, with_split
from dtx.sharding.tensor_sharding import compose
from dtx.spmd import Assignment, Label, Work


class DimFactors(NamedTuple):
    """One dimension of an operand or result: its labels, major first, and their sizes there."""

    dim: int
    labels: tuple[Label, ...]
    sizes: tuple[Dim, ...]
    in_result: bool = False


@dataclass
class Factors:
    rule: Rule
    operands: list[list[DimFactors] | None]  # None: unused
    results: list[list[DimFactors]]
    shapes: list[list[Dim | None] | None]  # of the results
    sizes: dict[Label, Dim]
    unsplit: set[Label]
    ranged: set[
        Label
    ]  # these are assigned as cuts of a nominal size, since each tensor has a size of its own
    misaligned: list[Misaligned] = field(default_factory=list)

    def read(self, uses: Iterable[DimFactors], sharding: Sharding, mesh: Mesh) -> Assignment:
        """The splits of labels that a tensor's sharding stands for, or comes nearest to."""
        found: Assignment = {}
        for dim, labels, sizes, in_result in uses:
            if not (splits := sharding.dims[dim]):
                continue
            parts = [splits] if len(labels) == 1 else project(splits, sizes)[0]
            usable = [at for at, label in enumerate(labels) if label not in self.unsplit]
            if usable and not in_result and not any(parts[at] for at in usable):
                # As with 12 heads on 8 devices: moving to a split of the major label beats gathering.
                major = next((at for at in usable if sizes[at] != 1), usable[0])
                parts[major] = contiguous(splits, sizes[major], mesh)
            for label, part in zip(labels, parts, strict=True):
                if part and label not in self.unsplit and label not in found:
                    found[label] = (
                        contiguous(part, mesh.devices, mesh) if label in self.ranged else part
                    )
        return found

    def write(
        self, uses: Iterable[DimFactors], rank: int, assignment: Assignment, mesh: Mesh
    ) -> Sharding:
        """The sharding that a tensor has when the labels are split so."""
        dims: list[Splits] = [()] * rank
        for dim, labels, sizes, _ in uses if assignment else ():
            parts = [
                contiguous(splits, size, mesh)
                if (splits := assignment.get(label, ())) and label in self.ranged
                else splits
                for label, size in zip(labels, sizes, strict=True)
            ]
            dims[dim] = parts[0] if len(parts) == 1 else compose(parts, sizes)
        return Sharding(tuple(dims))

    def operand_shardings(
        self, node: Node, assignment: Assignment, mesh: Mesh
    ) -> list[Sharding | None]:
        """None for an operand that the op does not read."""
        pairs = zip(self.operands, node.inputs, strict=True)
        return [
            None if uses is None else self.write(uses, value.rank, assignment, mesh)
            for uses, value in pairs
        ]

    def result_shardings(
        self, node: Node, assignment: Assignment, mesh: Mesh, passing: Sharding | None
    ) -> list[Sharding]:
        """The natural ones. A reduction is pending if a reduced label is split, or if one passes through."""
        shardings = []
        for uses, value in zip(self.results, node.outputs, strict=True):
            kept = {label for use in uses for label in use.labels}
            reduced = [
                label for label in assignment if label in self.rule.reduce and label not in kept
            ]
            pending = [axis for label in reduced for axis in axes_of(assignment[label])]
            pending += passing.pending if passing else ()
            reducer = self.rule.reduce[reduced[0]] if reduced else None
            reducer = (
                self.rule.linear.get(passing.reducer, passing.reducer)
                if passing and passing.reducer
                else reducer
            )
            sharding = self.write(uses, value.rank, assignment, mesh)
            pending = [
                axis for axis in pending if axis not in sharding.axes
            ]  # Along those, entries are routed.
            shardings.append(
                Sharding(sharding.dims, mesh.ordered(pending), reducer) if pending else sharding
            )
        return shardings

    def work(self, assignment: Assignment, mesh: Mesh) -> Work | None:
        if self.rule.flops is None:
            return None
        axes = {label: {*axes_of(splits)} for label, splits in assignment.items()}
        # A routed label divides the work no further along the axes that it shares.
        labels = [
            a
            for a in axes
            if a not in self.rule.routed or all(a == b or not axes[a] & axes[b] for b in axes)
        ]
        uses = [DimFactors(dim, (label,), (self.sizes[label],)) for dim, label in enumerate(labels)]
        return Work(
            self.rule.flops,
            tuple(use.sizes[0] for use in uses),
            self.write(uses, len(uses), assignment, mesh),
        )

    def merge(
        self, proposals: Iterable[Assignment], mesh: Mesh, routing: bool = False
    ) -> tuple[Assignment, bool]:
        """Every cut that agrees with those before it, and whether any did not."""
        merged: Assignment = {}
        conflict, routing = False, bool(self.rule.routed) and (routing or self.rule.indexes_locally)
        for proposal in proposals:
            for label, splits in proposal.items():
                size = mesh.devices if label in self.ranged else self.sizes[label]
                rivals = [
                    other
                    for other in (*merged, label)
                    if not (routing and self.may_share(label, other))
                ]
                for split in splits:
                    if split in (held := merged.get(label, ())):
                        continue
                    used = {axis for other in rivals for axis in axes_of(merged.get(other, ()))}
                    wider = with_split(held, split, size) if used.isdisjoint(split.axes) else None
                    if wider is None or (
                        label in self.ranged and wider != contiguous(wider, size, mesh)
                    ):
                        conflict = True
                        break
                    merged[label] = wider
        return merged, conflict

    def may_share(self, *pair: Label) -> bool:
        """Whether two labels can be split over one axis: one is routed, and no tensor has both."""
        tensors = (
            {label for use in uses or () for label in use.labels}
            for uses in (*self.operands, *self.results)
        )
        return any(label in self.rule.routed for label in pair) and not any(
            {*pair} <= each for each in tensors
        )
