"""Binds a `Rule` to the shapes of one node, which gives its `Factors`.

Each label takes its size from the operands. With dynamic sizes, two operands may give a label
different expressions. An `Agreement` then decides whether they are equal. If it cannot tell, the
label stays unsplit, and the op itself checks the sizes at run time.
"""

import functools
from collections.abc import Sequence

from dtx.ir import Node, Value, proofs
from dtx.ir.dims import (
    Count,
    Dim,
    broadcast,
    count_of,
    from_inputs,
    have_same_cause,
    maximum,
    product,
)
from dtx.ir.verifier import Malformed, require
from dtx.rules.declaration import UNUSED, CannotShard, Dims, Resized, Rule, Unsplit, Unused
from dtx.rules.factors import DimFactors, Factors, labels_of
from dtx.rules.realignment import Misaligned
from dtx.spmd import Label


class Agreement:
    """Decides what size a label has where its operands differ. This base class assumes nothing."""

    def equal(self, a: Dim, b: Dim) -> Dim | None:
        """The size of two that must be equal, or None if only the op can tell."""
        return None

    def broadcast(self, a: Dim, b: Dim) -> Dim | None:
        """The size to which two sizes broadcast, or None if only the op can tell."""
        return self.equal(a, b)

    def must_broadcast_to(self, size: Dim, result: Dim) -> bool:
        """Whether the call is sure to fail unless `size` is 1 or `result`. One is a count."""
        return False


class Trust(Agreement):
    """Assumes that sizes agree. It is for the ops into which a rule decomposes a checked op."""

    def equal(self, a: Dim, b: Dim) -> Dim | None:
        return a

    def must_broadcast_to(self, size: Dim, result: Dim) -> bool:
        return True


def bind(rule: Rule, node: Node, agreement: Agreement | None = None) -> Factors:
    """Raises CannotShard if an operand does not have the rank that the rule expects."""
    return _Binder(rule, node, agreement or Agreement()).bind()


class _Binder:
    """Fills in the `Factors` of one node."""

    def __init__(self, rule: Rule, node: Node, agreement: Agreement) -> None:
        self._rule = rule
        self._node = node
        self._agreement = agreement
        omitted = [None] * (len(node.inputs) - len(rule.operands))
        self._operands = list(zip(node.inputs, [*rule.operands, *omitted], strict=True))
        self._factors = Factors(rule, sizes=dict(rule.sizes), unsplit=set(rule.unsplit))
        self._factors.contiguous.update(rule.contiguous)
        special = {*rule.expand_if_split, *rule.routed}
        self._factors.contiguous.update(special.difference(rule.may_interleave))
        # The broadcast labels whose size in the results is known only at run time.
        self._unknown_sizes: set[Label] = set()
        # For each broadcast label at which counts meet, the sizes whose blocks it may take.
        self._targets: dict[Label, tuple[Dim, ...]] = {}

    def bind(self) -> Factors:
        factors = self._factors
        for value, entries in self._operands:
            if entries is not None and entries is not UNUSED and len(entries) != value.rank:
                raise CannotShard(
                    f"{value.name} has rank {value.rank}, but its rule is for rank {len(entries)}"
                )
        for label in self._rule.broadcasts:
            self._size_broadcast_label(label)
        for position, (value, entries) in enumerate(self._operands):
            factors.operands.append(self._bind_operand(position, value, entries))
        for entries in self._rule.results:
            is_list = entries is None or isinstance(entries, Sequence)
            require(is_list, self._node, "its rule must give a list of entries for each result")
            self._bind_result(entries)
        self._find_misaligned_counts()
        self._join_labels()
        self._find_unsplit_labels()
        return factors

    # Labels along which operands broadcast.

    def _size_broadcast_label(self, label: Label) -> None:
        sizes = [
            value.dims[entries.index(label)]
            for value, entries in self._operands
            if entries and entries is not UNUSED and label in entries
        ]
        targets = self._count_targets(label, sizes)
        if targets:
            self._targets[label] = targets
            self._factors.sizes[label] = self._size_of_targets(targets)
        elif sizes:
            self._broadcast_sizes(label, sizes)

    def _count_targets(self, label: Label, sizes: list[Dim]) -> tuple[Dim, ...]:
        """The sizes whose blocks a label may take, where a count is broadcast with another size.

        Either may turn out to be 1, and the label takes the blocks of the first that is not. The
        result is empty if no count is involved, or if this way of binding does not apply.
        """
        declared = self._factors.sizes.get(label)
        all_sizes = sizes if declared is None else [declared, *sizes]
        non_units = list(dict.fromkeys(size for size in all_sizes if not proofs.is_unit(size)))
        if len(non_units) < 2 or not any(map(count_of, non_units)):
            return ()
        if any(size not in non_units and size != 1 for size in sizes):  # It may be 1 or 0.
            return ()

        # Static sizes come first, and counts last.
        targets = sorted(
            non_units, key=lambda size: (not isinstance(size, int), count_of(size) is not None)
        )
        if declared is not None:
            targets = [declared]
        elif isinstance(targets[0], int) or all(
            have_same_cause(targets[0], target) for target in targets
        ):
            targets = targets[:1]
        elif label not in (self._rule.results[0] or ())[:1]:
            # Several targets give a new count, which can only be the result's first dimension.
            return ()
        result_size = functools.reduce(broadcast, targets)
        if not all(self._agreement.must_broadcast_to(size, result_size) for size in non_units):
            return ()
        return tuple(targets)

    def _size_of_targets(self, targets: Sequence[Dim]) -> Dim:
        if len(targets) == 1:
            return targets[0]
        count = Count(functools.reduce(maximum, targets), is_derived=True)
        return self._node.outputs[0].counted(count)

    def _broadcast_sizes(self, label: Label, sizes: list[Dim]) -> None:
        """Give a label the size to which its sizes broadcast. If that is unknown, it is unsplit."""
        factors = self._factors
        declared = factors.sizes.get(label)
        size = self._broadcast_of(sizes)
        if size is not None and declared is not None and size != declared:
            size = self._agreement.broadcast(size, declared)
            if size is not None and size != declared:
                size = self._agreement.equal(size, declared)
        if size is None:
            factors.unsplit.add(label)
            size = proofs.simplest(*sizes)
            if declared is None:
                self._unknown_sizes.add(label)
        factors.sizes.setdefault(label, size)

    def _broadcast_of(self, sizes: list[Dim]) -> Dim | None:
        size = sizes[0]
        for other in sizes[1:]:
            if size != other:
                agreed = self._agreement.broadcast(size, other)
                if agreed is None:
                    return None
                size = agreed
        return size

    # Operands and results.

    def _bind_operand(
        self, position: int, value: Value, entries: Dims | Unused | None
    ) -> list[DimFactors] | None:
        if entries is UNUSED:
            return None
        factors = self._factors
        tensor = []
        for dim, (entry, size) in enumerate(zip(entries or (), value.dims, strict=False)):
            if isinstance(entry, Unsplit):
                continue
            if isinstance(entry, tuple):
                tensor.append(self._bind_product(dim, entry, size))
                continue
            label = entry.label if isinstance(entry, Resized) else entry
            label_size = factors.sizes.setdefault(label, size)
            if label_size != size and label in self._rule.broadcasts and proofs.is_unit(size):
                continue  # This dimension is broadcast, so every device needs it.
            tensor.append(DimFactors(dim, (label,), (size,)))
            if isinstance(entry, Resized):
                factors.contiguous.add(label)
            elif label_size != size:
                factors.contiguous.add(label)
                self._reconcile(label, size, position, dim)
        return tensor

    def _bind_product(self, dim: int, labels: tuple[Label, ...], size: Dim) -> DimFactors:
        """Bind an operand's dimension that is a product of labels, whose sizes must be known."""
        sizes = tuple(self._factors.sizes[label] for label in labels)
        expected = product(sizes)
        if expected != size:
            is_agreed = self._agreement.equal(size, expected) is not None
            if not is_agreed or not from_inputs((size, expected)):
                self._factors.unsplit.update(labels)
        return DimFactors(dim, labels, sizes)

    def _reconcile(self, label: Label, size: Dim, position: int, dim: int) -> None:
        """Deal with an operand's dimension whose size is not the one that its label has so far."""
        factors = self._factors
        label_size = factors.sizes[label]
        if label in self._targets:
            return  # `_find_misaligned_counts` covers it.
        if label in self._rule.broadcasts:
            if proofs.may_broadcast(size, label_size):
                factors.misaligned.append(
                    Misaligned(position, dim, (label_size,), may_broadcast=True)
                )
            return
        agreed = self._agreement.equal(label_size, size)
        if agreed is not None:
            factors.sizes[label] = agreed
            return
        factors.unsplit.add(label)
        if isinstance(size, int):
            factors.sizes[label] = size

    def _bind_result(self, entries: Dims | None) -> None:
        factors = self._factors
        tensor = []
        shape: list[Dim | None] = []
        for dim, entry in enumerate(entries or ()):
            if isinstance(entry, Unsplit):
                shape.append(entry.size)
                continue
            if isinstance(entry, Resized):
                assert entry.size is not None
                factors.contiguous.add(entry.label)
                factors.sizes.setdefault(entry.label, entry.size)
                dim_factors = DimFactors(dim, (entry.label,), (entry.size,), in_result=True)
            else:
                labels = entry if isinstance(entry, tuple) else (entry,)
                sizes = tuple(map(self._result_label_size, labels))
                dim_factors = DimFactors(dim, labels, sizes, in_result=True)
            tensor.append(dim_factors)
            size = product(dim_factors.sizes)
            is_known = isinstance(size, int) or self._unknown_sizes.isdisjoint(dim_factors.labels)
            shape.append(size if is_known else None)
        factors.results.append(tensor)
        factors.shapes.append(None if entries is None else shape)

    def _result_label_size(self, label: Label) -> Dim:
        if label not in self._factors.sizes:
            raise Malformed(
                f"the rule of {self._node.op} gives a result the label {label!r}, which is neither "
                "in an operand nor in `sizes`"
            )
        return self._factors.sizes[label]

    # What follows once every tensor is bound.

    def _find_misaligned_counts(self) -> None:
        """Find where a count meets another size. Equal totals may still have unequal blocks."""
        factors = self._factors
        operands = zip(factors.operands, self._rule.operands, strict=False)
        for position, (tensor, entries) in enumerate(operands):
            for dim, labels, sizes, _ in tensor or ():
                assert isinstance(entries, Sequence)
                if len(labels) > 1 or isinstance(entries[dim], Resized):
                    continue
                label, size = labels[0], sizes[0]
                label_size = factors.sizes[label]
                if label in factors.unsplit or size == label_size:
                    continue
                if label in self._targets:
                    targets = self._targets[label]
                    factors.misaligned.append(
                        Misaligned(position, dim, targets, may_broadcast=True)
                    )
                elif count_of(size) or count_of(label_size):
                    targets = (label_size,)
                    factors.misaligned.append(
                        Misaligned(position, dim, targets, may_broadcast=False)
                    )

    def _join_labels(self) -> None:
        """Replace the labels that are split together by the first of them."""
        factors = self._factors
        together = self._rule.split_together
        if not together:
            return
        first = together[0]
        factors.contiguous.add(first)
        if not factors.unsplit.isdisjoint(together):
            factors.unsplit.add(first)
        for tensor in factors.tensors():
            for index, dim_factors in enumerate(tensor):
                labels = (first if label in together else label for label in dim_factors.labels)
                tensor[index] = dim_factors._replace(labels=tuple(labels))

    def _find_unsplit_labels(self) -> None:
        factors, rule = self._factors, self._rule
        if rule.results:
            # A label that vanishes can be split only if the rule says how its blocks combine.
            kept = {label for tensor in factors.results for label in labels_of(tensor)}
            combined = {*rule.reduce, *rule.expand_if_split, *rule.routed}
            factors.unsplit.update(factors.sizes.keys() - kept - combined)
        # A label that a tensor has twice, as for a diagonal, would need an axis twice.
        for tensor in factors.tensors():
            labels = labels_of(tensor)
            factors.unsplit.update(label for label in labels if labels.count(label) > 1)
