"""A Rule bound to the shapes of one node. It translates between tilings and splits of labels."""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dtx.ir import Node, Value, proofs
from dtx.ir.dims import Count, Dim, are_twins, broadcast, count_of, from_inputs, maximum, product
from dtx.rules.declaration import UNUSED, Dims, Resized, Rule, RunsWhole, Whole
from dtx.sharding import Cuts, Mesh, Tiling, axes_of, contiguous, project, with_cut
from dtx.sharding.tiling import compose
from dtx.spmd import Assignment, Label, Work


class Agreement:
    """Asked where a label has two sizes. It answers with the label's size, or with None if only the op can tell."""

    def equal(self, a: Dim, b: Dim) -> Dim | None:
        return None

    def broadcast(self, a: Dim, b: Dim) -> Dim | None:
        return self.equal(a, b)

    def stretches(self, size: Dim, result: Dim) -> bool:
        """Asked where either is a count: whether the call fails unless `size` is 1 or `result`."""
        return False


class Trust(Agreement):
    """For the ops into which a rule decomposes its own, whose sizes have been checked."""

    def equal(self, a: Dim, b: Dim) -> Dim | None:
        return a

    def stretches(self, size: Dim, result: Dim) -> bool:
        return True


class Misaligned(NamedTuple):
    """A dimension of an operand whose blocks need not be those of its label, since one of the two sizes is a count."""

    operand: int
    dim: int
    leads: tuple[Dim, ...]  # it is to have the blocks of the first of these that is not 1
    stretches: bool = False


class Use(NamedTuple):
    """One dimension of an operand or result: its labels, major first, and their sizes there."""

    dim: int
    labels: tuple[Label, ...]
    sizes: tuple[Dim, ...]
    in_result: bool = False


@dataclass
class Factors:
    rule: Rule
    operands: list[list[Use] | None]  # None: unused
    results: list[list[Use]]
    shapes: list[list[Dim | None] | None]  # of the results
    sizes: dict[Label, Dim]
    whole: set[Label]
    ranged: set[Label]  # these are assigned as cuts of a nominal size, since each tensor has a size of its own
    stretched: list[tuple[int, int, Label]] = field(default_factory=list)  # operand, dimension: it may turn out to be 1
    misaligned: list[Misaligned] = field(default_factory=list)

    def read(self, uses: Iterable[Use], tiling: Tiling, mesh: Mesh) -> Assignment:
        """The splits of labels that a tensor's tiling stands for, or comes nearest to."""
        found: Assignment = {}
        for dim, labels, sizes, in_result in uses:
            if not (cuts := tiling.dims[dim]):
                continue
            parts = [cuts] if len(labels) == 1 else project(cuts, sizes)[0]
            usable = [at for at, label in enumerate(labels) if label not in self.whole]
            if usable and not in_result and not any(parts[at] for at in usable):
                # As with 12 heads on 8 devices: moving to a split of the major label beats gathering.
                major = next((at for at in usable if sizes[at] != 1), usable[0])
                parts[major] = contiguous(cuts, sizes[major], mesh)
            for label, part in zip(labels, parts, strict=True):
                if part and label not in self.whole and label not in found:
                    found[label] = contiguous(part, mesh.devices, mesh) if label in self.ranged else part
        return found

    def write(self, uses: Iterable[Use], rank: int, assignment: Assignment, mesh: Mesh) -> Tiling:
        """The tiling that a tensor has when the labels are split so."""
        dims: list[Cuts] = [()] * rank
        for dim, labels, sizes, _ in uses if assignment else ():
            parts = [
                contiguous(cuts, size, mesh) if (cuts := assignment.get(label, ())) and label in self.ranged else cuts
                for label, size in zip(labels, sizes, strict=True)
            ]
            dims[dim] = parts[0] if len(parts) == 1 else compose(parts, sizes)
        return Tiling(tuple(dims))

    def operand_tilings(self, node: Node, assignment: Assignment, mesh: Mesh) -> list[Tiling | None]:
        """None for an operand that the op does not read."""
        pairs = zip(self.operands, node.inputs, strict=True)
        return [None if uses is None else self.write(uses, value.rank, assignment, mesh) for uses, value in pairs]

    def result_tilings(self, node: Node, assignment: Assignment, mesh: Mesh, passing: Tiling | None) -> list[Tiling]:
        """The natural ones. A reduction is pending if a reduced label is split, or if one passes through."""
        tilings = []
        for uses, value in zip(self.results, node.outputs, strict=True):
            kept = {label for use in uses for label in use.labels}
            reduced = [label for label in assignment if label in self.rule.reduce and label not in kept]
            pending = [axis for label in reduced for axis in axes_of(assignment[label])]
            pending += passing.pending if passing else ()
            reducer = self.rule.reduce[reduced[0]] if reduced else None
            reducer = self.rule.linear.get(passing.reducer, passing.reducer) if passing and passing.reducer else reducer
            tiling = self.write(uses, value.rank, assignment, mesh)
            pending = [axis for axis in pending if axis not in tiling.axes]  # Along those, entries are routed.
            tilings.append(Tiling(tiling.dims, mesh.ordered(pending), reducer) if pending else tiling)
        return tilings

    def work(self, assignment: Assignment, mesh: Mesh) -> Work | None:
        if self.rule.flops is None:
            return None
        axes = {label: {*axes_of(cuts)} for label, cuts in assignment.items()}
        # A routed label divides the work no further along the axes that it shares.
        labels = [a for a in axes if a not in self.rule.routed or all(a == b or not axes[a] & axes[b] for b in axes)]
        uses = [Use(dim, (label,), (self.sizes[label],)) for dim, label in enumerate(labels)]
        return Work(self.rule.flops, tuple(use.sizes[0] for use in uses), self.write(uses, len(uses), assignment, mesh))

    def merge(self, proposals: Iterable[Assignment], mesh: Mesh, routing: bool = False) -> tuple[Assignment, bool]:
        """Every cut that agrees with those before it, and whether any did not."""
        merged: Assignment = {}
        conflict, routing = False, bool(self.rule.routed) and (routing or self.rule.stays_home)
        for proposal in proposals:
            for label, cuts in proposal.items():
                size = mesh.devices if label in self.ranged else self.sizes[label]
                rivals = [other for other in (*merged, label) if not (routing and self.may_share(label, other))]
                for cut in cuts:
                    if cut in (held := merged.get(label, ())):
                        continue
                    used = {axis for other in rivals for axis in axes_of(merged.get(other, ()))}
                    wider = with_cut(held, cut, size) if used.isdisjoint(cut.axes) else None
                    if wider is None or (label in self.ranged and wider != contiguous(wider, size, mesh)):
                        conflict = True
                        break
                    merged[label] = wider
        return merged, conflict

    def may_share(self, *pair: Label) -> bool:
        """Whether two labels can be split over one axis: one is routed, and no tensor has both."""
        tensors = ({label for use in uses or () for label in use.labels} for uses in (*self.operands, *self.results))
        return any(label in self.rule.routed for label in pair) and not any({*pair} <= each for each in tensors)


def bind(rule: Rule, node: Node, agreement: Agreement | None = None) -> Factors:
    factors = Factors(rule, [], [], [], dict(rule.sizes), set(rule.whole), set())
    factors.ranged.update(rule.ranged, rule.routed, {*rule.special}.difference(rule.scattered))
    agreement = agreement or Agreement()
    operands = list(zip(node.inputs, [*rule.operands, *[None] * (len(node.inputs) - len(rule.operands))], strict=True))
    for value, dims in operands:
        if dims is not None and dims is not UNUSED and len(dims) != value.rank:
            raise RunsWhole(f"{value.name} has rank {value.rank}, not {len(dims)}")
    unsure: set[Label] = set()
    leads: dict[Label, tuple[Dim, ...]] = {}
    for label in rule.broadcasts:
        listed = ((value, dims) for value, dims in operands if dims and dims is not UNUSED)
        sizes = [value.dims[dims.index(label)] for value, dims in listed if label in dims]
        if found := _broadcast_counts(factors, node, label, sizes, agreement):
            leads[label] = found
        elif sizes and not _broadcast(factors, label, sizes, agreement):
            unsure.add(label)
    for value, dims in operands:
        factors.operands.append(None if dims is UNUSED else _bind_operand(factors, value, dims, agreement, leads))
    for dims in rule.results:
        factors.results.append(_bind_result(factors, dims, unsure))
    _find_misaligned(factors, leads)
    _join_labels(factors)
    if rule.results:
        kept = {label for uses in factors.results for use in uses for label in use.labels}
        factors.whole.update(factors.sizes.keys() - kept - {*rule.reduce, *rule.special, *rule.routed})
    for uses in filter(None, [*factors.operands, *factors.results]):
        labels = [label for use in uses for label in use.labels]
        factors.whole.update(label for label in labels if labels.count(label) > 1)  # a diagonal
    return factors


def _join_labels(factors: Factors) -> None:
    if not (together := factors.rule.together):
        return
    first = together[0]
    factors.ranged.add(first)
    factors.whole.update([] if factors.whole.isdisjoint(together) else [first])
    for uses in filter(None, [*factors.operands, *factors.results]):
        uses[:] = [
            use._replace(labels=tuple(first if each in together else each for each in use.labels)) for use in uses
        ]


def _find_misaligned(factors: Factors, leads: Mapping[Label, tuple[Dim, ...]]) -> None:
    for at, (uses, entries) in enumerate(zip(factors.operands, factors.rule.operands, strict=False)):
        for dim, (label, *others), (size, *_), _ in uses or ():
            assert isinstance(entries, Sequence)
            if others or isinstance(entries[dim], Resized) or label in factors.whole or size == factors.sizes[label]:
                continue
            if label in leads or count_of(size) or count_of(factors.sizes[label]):
                factors.misaligned.append(
                    Misaligned(at, dim, leads.get(label, (factors.sizes[label],)), label in leads)
                )


def _broadcast_counts(
    factors: Factors, node: Node, label: Label, sizes: list[Dim], agreement: Agreement
) -> tuple[Dim, ...]:
    """Where a count meets another size, either may turn out to be 1. Returns those whose blocks the label may have."""
    stated = factors.sizes.get(label)
    wide = dict.fromkeys(size for size in (stated, *sizes) if size is not None and not proofs.is_unit(size))
    leads = tuple(sorted(wide, key=lambda size: (not isinstance(size, int), count_of(size) is not None)))
    if len(leads) < 2 or not any(map(count_of, leads)) or any(size not in wide and size != 1 for size in sizes):
        return ()
    if stated is not None or isinstance(leads[0], int) or all(are_twins(leads[0], each) for each in leads):
        leads = (leads[0] if stated is None else stated,)
    elif label not in (factors.rule.results[0] or ())[:1]:
        return ()
    whole = functools.reduce(broadcast, leads)
    if not all(agreement.stretches(size, whole) for size in wide):
        return ()
    own = Count(functools.reduce(maximum, leads), is_derived=True)
    factors.sizes[label] = leads[0] if len(leads) == 1 else node.outputs[0].counted(own)
    return leads


def _broadcast(factors: Factors, label: Label, sizes: list[Dim], agreement: Agreement) -> bool:
    """Give the label the size to which its sizes broadcast. Says whether that is known."""
    size: Dim | None = sizes[0]
    for other in sizes[1:]:
        size = size if size is None or size == other else agreement.broadcast(size, other)
    if (stated := factors.sizes.get(label)) is not None and size is not None and size != stated:
        wider = agreement.broadcast(size, stated)
        size = stated if wider == stated else None if wider is None else agreement.equal(wider, stated)
    if size is None:
        factors.whole.add(label)
    factors.sizes.setdefault(label, proofs.simplest(*sizes) if size is None else size)
    return size is not None or stated is not None


def _bind_operand(
    factors: Factors, value: Value, dims: Dims | None, agreement: Agreement, settled: Container[Label]
) -> list[Use]:
    uses = []
    for dim, (entry, size) in enumerate(zip(dims or (), value.dims, strict=False)):
        if isinstance(entry, Whole):
            continue
        if isinstance(entry, tuple):
            uses.append(Use(dim, entry, tuple(factors.sizes[label] for label in entry)))
            stated = product(uses[-1].sizes)
            if stated != size and (not from_inputs((size, stated)) or agreement.equal(size, stated) is None):
                factors.whole.update(entry)
            continue
        label = entry.label if isinstance(entry, Resized) else entry
        known, broadcasts = factors.sizes.setdefault(label, size), label in factors.rule.broadcasts
        if broadcasts and known != size and proofs.is_unit(size):
            continue
        uses.append(Use(dim, (label,), (size,)))
        if isinstance(entry, Resized) or known != size:
            factors.ranged.add(label)
        if isinstance(entry, Resized) or known == size or label in settled:
            continue
        if broadcasts:
            factors.stretched += [(len(factors.operands), dim, label)] if proofs.may_stretch(size, known) else []
        elif (agreed := agreement.equal(known, size)) is not None:
            factors.sizes[label] = agreed
        else:
            factors.whole.add(label)
            factors.sizes[label] = size if isinstance(size, int) else known
    return uses


def _bind_result(factors: Factors, dims: Dims | None, unsure: set[Label]) -> list[Use]:
    uses: list[Use] = []
    shape: list[Dim | None] = []
    for dim, entry in enumerate(dims or ()):
        if isinstance(entry, Whole):
            shape.append(entry.size)
            continue
        if isinstance(entry, Resized):
            assert entry.size is not None
            factors.ranged.add(entry.label)
            factors.sizes.setdefault(entry.label, entry.size)
            uses.append(Use(dim, (entry.label,), (entry.size,), in_result=True))
        else:
            labels = entry if isinstance(entry, tuple) else (entry,)
            uses.append(Use(dim, labels, tuple(factors.sizes[label] for label in labels), in_result=True))
        known = unsure.isdisjoint(uses[-1].labels) or isinstance(product(uses[-1].sizes), int)
        shape.append(product(uses[-1].sizes) if known else None)
    factors.shapes.append(None if dims is None else shape)
    return uses
