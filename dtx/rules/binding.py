"""Binding a Rule to the shapes of one node: which sizes must agree, and what follows where they may not."""

import functools
from collections.abc import Container, Mapping, Sequence

from dtx.ir import Node, Value, proofs
from dtx.ir.dims import Count, Dim, are_twins, broadcast, count_of, from_inputs, maximum, product
from dtx.rules.declaration import UNUSED, CannotShard, Dims, Resized, Rule, Unsplit
from dtx.rules.expansion import Misaligned
from dtx.rules.factors import DimFactors, Factors
from dtx.spmd import Label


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


def bind(rule: Rule, node: Node, agreement: Agreement | None = None) -> Factors:
    factors = Factors(rule, [], [], [], dict(rule.sizes), set(rule.unsplit), set())
    factors.ranged.update(rule.ranged, rule.routed, {*rule.special}.difference(rule.scattered))
    agreement = agreement or Agreement()
    operands = list(
        zip(
            node.inputs,
            [*rule.operands, *[None] * (len(node.inputs) - len(rule.operands))],
            strict=True,
        )
    )
    for value, dims in operands:
        if dims is not None and dims is not UNUSED and len(dims) != value.rank:
            raise CannotShard(f"{value.name} has rank {value.rank}, not {len(dims)}")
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
        factors.operands.append(
            None if dims is UNUSED else _bind_operand(factors, value, dims, agreement, leads)
        )
    for dims in rule.results:
        factors.results.append(_bind_result(factors, dims, unsure))
    _find_misaligned(factors, leads)
    _join_labels(factors)
    if rule.results:
        kept = {label for uses in factors.results for use in uses for label in use.labels}
        factors.unsplit.update(
            factors.sizes.keys() - kept - {*rule.reduce, *rule.special, *rule.routed}
        )
    for uses in filter(None, [*factors.operands, *factors.results]):
        labels = [label for use in uses for label in use.labels]
        factors.unsplit.update(label for label in labels if labels.count(label) > 1)  # a diagonal
    return factors


def _join_labels(factors: Factors) -> None:
    if not (together := factors.rule.together):
        return
    first = together[0]
    factors.ranged.add(first)
    factors.unsplit.update([] if factors.unsplit.isdisjoint(together) else [first])
    for uses in filter(None, [*factors.operands, *factors.results]):
        uses[:] = [
            use._replace(labels=tuple(first if each in together else each for each in use.labels))
            for use in uses
        ]


def _find_misaligned(factors: Factors, leads: Mapping[Label, tuple[Dim, ...]]) -> None:
    for at, (uses, entries) in enumerate(
        zip(factors.operands, factors.rule.operands, strict=False)
    ):
        for dim, (label, *others), (size, *_), _ in uses or ():
            assert isinstance(entries, Sequence)
            if (
                others
                or isinstance(entries[dim], Resized)
                or label in factors.unsplit
                or size == factors.sizes[label]
            ):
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
    wide = dict.fromkeys(
        size for size in (stated, *sizes) if size is not None and not proofs.is_unit(size)
    )
    leads = tuple(
        sorted(wide, key=lambda size: (not isinstance(size, int), count_of(size) is not None))
    )
    if (
        len(leads) < 2
        or not any(map(count_of, leads))
        or any(size not in wide and size != 1 for size in sizes)
    ):
        return ()
    if (
        stated is not None
        or isinstance(leads[0], int)
        or all(are_twins(leads[0], each) for each in leads)
    ):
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
        size = (
            stated if wider == stated else None if wider is None else agreement.equal(wider, stated)
        )
    if size is None:
        factors.unsplit.add(label)
    factors.sizes.setdefault(label, proofs.simplest(*sizes) if size is None else size)
    return size is not None or stated is not None


def _bind_operand(
    factors: Factors,
    value: Value,
    dims: Dims | None,
    agreement: Agreement,
    settled: Container[Label],
) -> list[DimFactors]:
    uses = []
    for dim, (entry, size) in enumerate(zip(dims or (), value.dims, strict=False)):
        if isinstance(entry, Unsplit):
            continue
        if isinstance(entry, tuple):
            uses.append(DimFactors(dim, entry, tuple(factors.sizes[label] for label in entry)))
            stated = product(uses[-1].sizes)
            if stated != size and (
                agreement.equal(size, stated) is None or not from_inputs((size, stated))
            ):
                factors.unsplit.update(entry)
            continue
        label = entry.label if isinstance(entry, Resized) else entry
        known, broadcasts = factors.sizes.setdefault(label, size), label in factors.rule.broadcasts
        if broadcasts and known != size and proofs.is_unit(size):
            continue
        uses.append(DimFactors(dim, (label,), (size,)))
        if isinstance(entry, Resized) or known != size:
            factors.ranged.add(label)
        if isinstance(entry, Resized) or known == size or label in settled:
            continue
        if broadcasts:
            if proofs.may_broadcast(size, known):
                factors.misaligned.append(
                    Misaligned(len(factors.operands), dim, (known,), stretches=True)
                )
        elif (agreed := agreement.equal(known, size)) is not None:
            factors.sizes[label] = agreed
        else:
            factors.unsplit.add(label)
            factors.sizes[label] = size if isinstance(size, int) else known
    return uses


def _bind_result(factors: Factors, dims: Dims | None, unsure: set[Label]) -> list[DimFactors]:
    uses: list[DimFactors] = []
    shape: list[Dim | None] = []
    for dim, entry in enumerate(dims or ()):
        if isinstance(entry, Unsplit):
            shape.append(entry.size)
            continue
        if isinstance(entry, Resized):
            assert entry.size is not None
            factors.ranged.add(entry.label)
            factors.sizes.setdefault(entry.label, entry.size)
            uses.append(DimFactors(dim, (entry.label,), (entry.size,), in_result=True))
        else:
            labels = entry if isinstance(entry, tuple) else (entry,)
            uses.append(
                DimFactors(
                    dim, labels, tuple(factors.sizes[label] for label in labels), in_result=True
                )
            )
        known = unsure.isdisjoint(uses[-1].labels) or isinstance(product(uses[-1].sizes), int)
        shape.append(product(uses[-1].sizes) if known else None)
    factors.shapes.append(None if dims is None else shape)
    return uses
