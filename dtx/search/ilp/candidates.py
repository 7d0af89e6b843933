"""Lists the ways to split each op and each tensor, from what the sharding rules declare."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from dtx.errors import InputError
from dtx.ir import Dim, Node, Value, dims
from dtx.planning.resolve.constraints import Constraint
from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.rules import Trait, has
from dtx.rules.factors import Factors
from dtx.search.ilp.views import PLAIN_VIEW, View, Views
from dtx.sharding import MAX_RUNS, Axes, CostModel, DimLayout, Layout, Mesh, Sharding, Splits
from dtx.sharding.tensor_sharding import axes_of, flatten_splits, splits_of, with_split
from dtx.spmd import Assignment, Label

# What an axis can split: a label of an op, or a dimension of a tensor.
Target = TypeVar("Target")
AxisTargets: TypeAlias = Mapping[str, Hashable]  # The target that each axis splits.


class _Splittable(NamedTuple):
    """The size of a target, and the views along which it may be split."""

    size: Dim
    views: tuple[View, ...]


class Candidates:
    """Enumerates the options for ops and tensors on one mesh.

    To search one axis at a time, a caller sets `frozen_axes`. Each of those then splits only what
    `earlier_targets` says, or nothing if it has no entry there.
    """

    def __init__(self, resolved: ResolvedSpec) -> None:
        self._pins = resolved.pins
        self._mesh = resolved.mesh
        self.axes = tuple(axis for axis, size in resolved.mesh.items() if size > 1)
        self.frozen_axes: Axes = ()
        self.earlier_targets: dict[Node | Value, AxisTargets] = {}
        # Where a pin splits a dimension over several axes, candidates use the same order.
        self._pinned_orders = {
            frozenset(split.axes): split.axes
            for pin in resolved.pins.values()
            for split in pin.layout.dims
        }
        self._views = Views(resolved)
        self._cache: dict[Hashable, list[dict[Any, Splits]]] = {}

    def labels(self, constraint: Constraint) -> list[Label]:
        """The labels of an op that can be split."""
        factors = constraint.factors
        if factors is None:
            return []
        uses = (use for _, tensor_uses in constraint.tensors() for use in tensor_uses)
        labels = dict.fromkeys(label for use in uses for label in use.labels)
        return [
            label
            for label in labels
            if label not in factors.unsplit and _extent(factors, label, constraint.cost_model) > 1
        ]

    def assignments(self, constraint: Constraint) -> list[Assignment]:
        """The ways to split an op's labels."""
        factors = constraint.factors
        if factors is None:
            return [{}]
        plain = self._plain_assignments(constraint, factors)
        routed = [variant for base in plain for variant in self._routed_variants(factors, base)]
        assignments = [*plain, *routed]
        # A pin may ask for something that no candidate offers, such as empty blocks.
        for pinned in self._pinned_assignments(constraint, factors):
            if pinned not in assignments:
                assignments.append(pinned)
        return assignments

    def shardings(self, value: Value, cost_model: CostModel) -> list[Sharding]:
        """The ways to split a tensor."""
        targets = {
            dim: _Splittable(size, self._views.of((value, dim), size))
            for dim, size in enumerate(value.dims)
            if _can_split([size]) and (value, dim) not in self._views.varying
        }
        return [
            Sharding(tuple(splits_by_dim.get(dim, ()) for dim in range(value.rank)))
            for splits_by_dim in self._all_splits(value, targets, cost_model)
        ]

    def layouts(self, values: Sequence[Value], cost_model: CostModel) -> list[Layout]:
        """The layouts that a spec can write, and that fit all of these tensors."""
        ranks_differ = len({value.rank for value in values}) > 1
        layouts = []
        for sharding in self.shardings(values[0], cost_model):
            layout = writable_layout(sharding, values[0], self._mesh)
            if layout is None:
                continue
            split_dims = [dim for dim, split in enumerate(layout.dims) if split.axes]
            if ranks_differ or not split_dims:
                # Leave the dimensions after the last split one open, so that any rank fits.
                length = max(split_dims, default=-1) + 1
                layout = Layout(layout.dims[:length], ellipsis=length)
            if all(_fits(layout, value) for value in values):
                layouts.append(layout)
        return layouts or [Layout(ellipsis=0)]

    def _plain_assignments(self, constraint: Constraint, factors: Factors) -> list[Assignment]:
        """The assignments in which each axis splits at most one label."""
        targets = {}
        for label in self.labels(constraint):
            if label in factors.contiguous:
                extent = _extent(factors, label, constraint.cost_model)
                targets[label] = _Splittable(extent, (PLAIN_VIEW,))
            else:
                size = factors.sizes[label]
                targets[label] = _Splittable(size, self._views.of((constraint.node, label), size))
        assignments: list[Assignment] = []
        for splits_by_label in self._all_splits(constraint.node, targets, constraint.cost_model):
            assignment = dict(splits_by_label)
            for label, splits in splits_by_label.items():
                if label in factors.contiguous:
                    assignment[label] = self._nominal_splits(axes_of(splits))
            assignments.append(assignment)
        return assignments

    def _nominal_splits(self, axes: Axes) -> Splits:
        """A plain split over these axes, for a label whose own size must not affect it."""
        return splits_of(DimLayout(axes), self._mesh.devices, self._mesh)

    def _routed_variants(self, factors: Factors, assignment: Assignment) -> Iterator[Assignment]:
        """Variants in which a table is also split over axes that split the indices into it."""
        for label in factors.rule.routed:
            if label in factors.unsplit:
                continue
            shareable: list[str] = []
            for other, splits in assignment.items():
                if factors.may_share(label, other):
                    shareable.extend(axes_of(splits))
            own_axes = axes_of(assignment.get(label, ()))
            for count in range(1, len(shareable) + 1):
                for shared in itertools.combinations(shareable, count):
                    axes = self._mesh.ordered((*shared, *own_axes))
                    layout = DimLayout(self._in_pinned_order(axes))
                    is_nominal = label in factors.contiguous
                    size = self._mesh.devices if is_nominal else factors.sizes[label]
                    yield assignment | {label: splits_of(layout, size, self._mesh)}

    def _pinned_assignments(self, constraint: Constraint, factors: Factors) -> Iterator[Assignment]:
        """The assignment that each pinned operand or result of an op asks for."""
        for value, uses in constraint.tensors():
            pinned = value
            if value.producer and has(value.producer, Trait.READS_VARIABLE):
                pinned = value.producer.inputs[0]
            if pinned in self._pins:
                sharding = Sharding.of(self._pins[pinned].layout, value.dims, self._mesh)
                yield factors.merge(
                    [factors.to_assignment(uses, sharding, self._mesh)], self._mesh
                )[0]

    def _all_splits(
        self, owner: Node | Value, targets: Mapping[Target, _Splittable], cost_model: CostModel
    ) -> list[dict[Target, Splits]]:
        """Every way to give each axis to one slot or to none. A slot is one view of one target.

        Unless axes are frozen, the first way splits nothing.
        """
        earlier = self.earlier_targets.get(owner, {})
        slots = [(target, view) for target, (_, views) in targets.items() for view in views]
        slots_by_axis: list[tuple[tuple[Target, View] | None, ...]] = []
        for axis in self.axes:
            if axis in self.frozen_axes:
                kept = tuple(slot for slot in slots if axis in earlier and slot[0] == earlier[axis])
                slots_by_axis.append(kept or (None,))
            else:
                slots_by_axis.append((None, *slots))

        key = (tuple(slots_by_axis), *targets.items())
        if key not in self._cache:
            distinct = {}
            for slot_of_axis in itertools.product(*slots_by_axis):
                splits = self._splits_for(slot_of_axis, targets, cost_model)
                if splits is not None:
                    distinct[frozenset(splits.items())] = splits
            self._cache[key] = list(distinct.values()) or [{}]
        return self._cache[key]

    def _splits_for(
        self,
        slot_of_axis: Sequence[tuple[Target, View] | None],
        targets: Mapping[Target, _Splittable],
        cost_model: CostModel,
    ) -> dict[Target, Splits] | None:
        """The splits if each axis takes its slot. None if they overlap, or a block is empty."""
        axes_by_slot: dict[tuple[Target, View], Axes] = {}
        for axis, slot in zip(self.axes, slot_of_axis, strict=True):
            if slot is not None:
                axes_by_slot[slot] = (*axes_by_slot.get(slot, ()), axis)

        splits_by_target: dict[Target, Splits] = {}
        for (target, view), axes in axes_by_slot.items():
            size = targets[target].size
            extent = view.extent(size)
            if cost_model.size(extent) < self._mesh.ways(axes):
                return None
            within_view = splits_of(DimLayout(self._in_pinned_order(axes)), extent, self._mesh)
            for split in flatten_splits([(), within_view, ()], [view.outer, extent, view.inner]):
                combined = with_split(splits_by_target.get(target, ()), split, size)
                if combined is None:
                    return None
                splits_by_target[target] = combined
        return splits_by_target

    def _in_pinned_order(self, axes: Axes) -> Axes:
        return self._pinned_orders.get(frozenset(axes), axes)


def writable_layout(sharding: Sharding, value: Value, mesh: Mesh) -> Layout | None:
    """A sharding as a layout, or None if a spec cannot write it."""
    layout = sharding.layout(value.dims, mesh)
    if layout is None or any(split.groups > MAX_RUNS for split in layout.dims):
        return None
    return layout


def _extent(factors: Factors, label: Label, cost_model: CostModel) -> int:
    """A label's size at the sample, or 0 if its size does not allow a split."""
    sizes = [factors.sizes[label]]
    if label in factors.contiguous:
        # Such a label has a size of its own in each tensor.
        tensors = (*factors.operands, *factors.results)
        uses = (use for tensor_uses in tensors if tensor_uses for use in tensor_uses)
        sizes = [use.sizes[use.labels.index(label)] for use in uses if label in use.labels]
    return max(map(cost_model.size, sizes)) if _can_split(sizes) else 0


def _can_split(sizes: Sequence[Dim]) -> bool:
    """Whether sizes depend only on the inputs' sizes and on counts, and not on other data."""
    return all(symbol.kind == "input" or symbol.count for symbol in dims.symbols(sizes))


def _fits(layout: Layout, value: Value) -> bool:
    try:
        layout.for_shape(dims.static(value.dims))
    except InputError:
        return False
    return True
