"""The ways to split each op and each tensor, read off the rules' declarations."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from scipy.cluster.hierarchy import DisjointSet

from dtx.errors import InputError
from dtx.ir import Dim, DType, Node, Value, dims
from dtx.planning.resolve.constraints import Constraint
from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.rules import Trait, has
from dtx.rules.factors import Factors
from dtx.rules.traits import original
from dtx.sharding import MAX_RUNS, Axes, CostModel, DimLayout, Layout, Sharding, Split, Splits
from dtx.sharding.tensor_sharding import axes_of, compose, project, splits_of, with_split
from dtx.spmd import Assignment, Label

MAX_VIEWS = 6  # of one dimension
CACHE_LINE = 128  # bytes

K = TypeVar("K")
View: TypeAlias = Split  # without axes: the extent of a dimension that may be split
Places: TypeAlias = Mapping[str, Hashable]  # the label or the dimension that each axis splits
_PLAIN = Split(())


class Candidates:
    """With `settled` axes, only the options that keep those axes where `earlier` has them."""

    def __init__(self, resolved: ResolvedSpec) -> None:
        self._resolved, self._mesh = resolved, resolved.mesh
        self.axes = tuple(axis for axis, size in resolved.mesh.items() if size > 1)
        self.settled: Axes = ()
        self.earlier: dict[Node | Value, Places] = {}
        self._orders = {
            frozenset(s.axes): s.axes for pin in resolved.pins.values() for s in pin.layout.dims
        }
        self._alike = DisjointSet()  # of dimensions and labels that are one and the same index
        self._views: dict[Hashable, list[View]] = defaultdict(lambda: [_PLAIN])
        self._changing: set[tuple[Value, int]] = (
            set()
        )  # between the turns of a loop, or between branches
        self._cache: dict[Hashable, list[dict[Any, Splits]]] = {}
        self._find_views()

    def labels(self, constraint: Constraint) -> list[Label]:
        """Those that can be split."""
        factors = constraint.factors
        if factors is None:
            return []
        used = dict.fromkeys(
            label for _, uses in constraint.tensors() for use in uses for label in use.labels
        )
        return [
            label
            for label in used
            if label not in factors.unsplit and _extent(factors, label, constraint.cost_model) > 1
        ]

    def assignments(self, constraint: Constraint) -> list[Assignment]:
        factors = constraint.factors
        if factors is None:
            return [{}]
        ranged = [label for label in self.labels(constraint) if label in factors.ranged]
        places = {
            label: (_extent(factors, label, constraint.cost_model), (_PLAIN,))
            if label in ranged
            else (
                factors.sizes[label],
                self._views_of((constraint.node, label), factors.sizes[label]),
            )
            for label in self.labels(constraint)
        }
        found = [
            each
            | {
                label: splits_of(DimLayout(axes_of(each[label])), self._mesh.devices, self._mesh)
                for label in nominal
            }
            for each in self._splits(constraint.node, places, constraint.cost_model)
            for nominal in [[label for label in ranged if label in each]]
        ]
        found += [routed for each in found for routed in self._routings(factors, each)]
        found = [each for each in found if not self._shreds_rows(constraint, factors, each)] or [{}]
        for (
            value,
            uses,
        ) in (
            constraint.tensors()
        ):  # A pin may ask for what no candidate offers, such as empty blocks.
            source = (
                value.producer.inputs[0]
                if value.producer and has(value.producer, Trait.READS_VARIABLE)
                else value
            )
            if source in self._resolved.pins:
                sharding = Sharding.of(self._resolved.pins[source].layout, value.dims, self._mesh)
                asked = factors.merge([factors.read(uses, sharding, self._mesh)], self._mesh)[0]
                found += [] if asked in found else [asked]
        return found

    def _routings(self, factors: Factors, assignment: Assignment) -> Iterator[Assignment]:
        """A table may also be split over axes that split the indices into it."""
        for label in (each for each in factors.rule.routed if each not in factors.unsplit):
            shared = (
                axis
                for other, splits in assignment.items()
                if factors.may_share(label, other)
                for axis in axes_of(splits)
            )
            offered, own = [*shared], axes_of(assignment.get(label, ()))
            for axes in (
                each
                for count in range(len(offered))
                for each in itertools.combinations(offered, count + 1)
            ):
                split = DimLayout(
                    self._orders.get(frozenset((*axes, *own)), self._mesh.ordered((*axes, *own)))
                )
                yield assignment | {label: splits_of(split, self._mesh.devices, self._mesh)}

    def shardings(self, value: Value, cost_model: CostModel) -> list[Sharding]:
        places = {
            dim: (size, self._views_of((value, dim), size))
            for dim, size in enumerate(value.dims)
            if _can_split([size]) and (value, dim) not in self._changing
        }
        found = self._splits(value, places, cost_model)
        return [Sharding(tuple(each.get(dim, ()) for dim in range(value.rank))) for each in found]

    def layouts(self, values: Sequence[Value], cost_model: CostModel) -> list[Layout]:
        """Those that a spec can write, and that fit all of these tensors."""
        found = []
        for sharding in self.shardings(values[0], cost_model):
            layout = sharding.layout(values[0].dims, self._mesh)
            if layout is not None and all(split.groups <= MAX_RUNS for split in layout.dims):
                kept = max(
                    (dim + 1 for dim, split in enumerate(layout.dims) if split.axes), default=0
                )
                is_open = not kept or len({value.rank for value in values}) > 1
                layout = Layout(layout.dims[:kept], kept) if is_open else layout
                found += [layout] if all(_fits(layout, value) for value in values) else []
        return found or [Layout(rest=0)]

    def _shreds_rows(
        self, constraint: Constraint, factors: Factors, assignment: Assignment
    ) -> bool:
        """Whether a lookup in a weight would fetch pieces of rows that are shorter than a cache line.

        Memory serves whole lines, so such pieces waste most of its bandwidth, which the estimate does not see.
        """
        table = constraint.node.inputs[0] if constraint.node.inputs else None
        is_weight = table is not None and original(table).dtype == DType.resource
        if (
            not table
            or not is_weight
            or not factors.rule.indexes
            or not factors.rule.reduce
            or not factors.operands[0]
        ):
            return False
        uses = factors.operands[0]
        indexed = [use.dim for use in uses if not factors.rule.reduce.keys().isdisjoint(use.labels)]
        start = max(indexed, default=table.rank) + 1
        row = Sharding(factors.write(uses, table.rank, assignment, self._mesh).dims[start:])
        size = (
            int(constraint.cost_model.elements(table.dims[start:], row).max())
            * (table.held or table.dtype).size
        )
        return bool(row.axes) and size < CACHE_LINE

    def _splits(
        self,
        owner: Node | Value,
        places: Mapping[K, tuple[Dim, Sequence[View]]],
        cost_model: CostModel,
    ) -> list[dict[K, Splits]]:
        """Every way to give each axis to one view of one place, or to none. The first splits nothing."""
        earlier = self.earlier.get(owner, {})
        slots = [(place, view) for place, (_, views) in places.items() for view in views]
        offers = tuple(
            tuple(slot for slot in slots if axis in earlier and slot[0] == earlier[axis]) or (None,)
            if axis in self.settled
            else (None, *slots)
            for axis in self.axes
        )
        key = (offers, *places.items())
        if key not in self._cache:
            found = (
                self._split(choice, places, cost_model) for choice in itertools.product(*offers)
            )
            unique = {frozenset(each.items()): each for options in found for each in options}
            self._cache[key] = list(unique.values()) or [{}]
        return self._cache[key]

    def _split(
        self,
        choice: Sequence[tuple[K, View] | None],
        places: Mapping[K, tuple[Dim, Sequence[View]]],
        cost_model: CostModel,
    ) -> Iterator[dict[K, Splits]]:
        """The cuts for one choice, unless they overlap or there are more blocks than indices."""
        chosen_splits: dict[K, Splits] = {}
        for slot in dict.fromkeys(filter(None, choice)):
            (place, view), size = slot, places[slot[0]][0]
            axes = tuple(
                axis for axis, chosen in zip(self.axes, choice, strict=True) if chosen == slot
            )
            extent = view.extent(size)
            if cost_model.size(extent) < self._mesh.ways(axes):
                return
            splits = splits_of(
                DimLayout(self._orders.get(frozenset(axes), axes)), extent, self._mesh
            )
            for split in compose([(), splits, ()], [view.outer, extent, view.inner]):
                if (wider := with_split(chosen_splits.get(place, ()), split, size)) is None:
                    return
                chosen_splits[place] = wider
        yield chosen_splits

    def _views_of(self, index: Hashable, size: Dim) -> tuple[View, ...]:
        views = self._views[self._root(index)]
        # Blocks of a dynamic product that ignore its factors would be lost at the next reshape.
        is_product = not isinstance(size, int) and any(view.outer == 1 for view in views[1:])
        return tuple(views[is_product:])

    def _root(self, index: Hashable) -> Hashable:
        self._alike.add(index)
        return self._alike[index]  # type: ignore[no-any-return]

    def _find_views(self) -> None:
        """Where an op sees a dimension as a product, each factor is a view of it, wherever else it occurs."""
        products = []
        for constraint in (
            constraint for constraint in self._resolved.constraints if not constraint.resumes
        ):
            for value, uses in constraint.tensors():
                assert constraint.factors is not None
                for use in uses:
                    if len(use.labels) > 1:
                        products.append((constraint.node, constraint.factors, value, use))
                    elif use.labels[0] in constraint.factors.unsplit:
                        self._changing |= (
                            {(value, use.dim)} if constraint.is_link and use.in_result else set()
                        )
                    elif use.labels[0] not in constraint.factors.ranged:
                        self._alike.merge(
                            self._root((value, use.dim)),
                            self._root((constraint.node, use.labels[0])),
                        )
        for value, pin in self._resolved.pins.items():
            for dim, split in enumerate(pin.layout.dims):
                self._offer((value, dim), Split((), split.groups))
        growing = True
        while growing:
            growing = False
            for node, factors, value, use in products:
                for at, label in enumerate(use.labels):
                    if label in factors.unsplit or use.sizes[at] == 1:
                        continue
                    for view in list(self._views[self._root((node, label))]):
                        parts = [(view,) if each == at else () for each in range(len(use.labels))]
                        growing |= self._offer((value, use.dim), compose(parts, use.sizes)[0])
                    for view in list(self._views[self._root((value, use.dim))]):
                        for part in (
                            project((view,), use.sizes)[0][at]
                            if label not in factors.ranged
                            else ()
                        ):
                            growing |= self._offer((node, label), part)

    def _offer(self, index: Hashable, view: View) -> bool:
        views = self._views[self._root(index)]
        if (
            view in views
            or len(views) >= MAX_VIEWS
            or (isinstance(view.outer, int) and view.outer > MAX_RUNS)
        ):
            return False
        views.append(view)
        return True


def _extent(factors: Factors, label: Label, cost_model: CostModel) -> int:
    """The label's size at the sample; 0 if only the run can tell, and it is no count."""
    size = factors.sizes[label]
    if label in factors.ranged:  # It has a size of its own in each tensor.
        uses = (use for each in (*factors.operands, *factors.results) for use in each or ())
        sizes = [use.sizes[use.labels.index(label)] for use in uses if label in use.labels]
        return max(map(cost_model.size, sizes)) if _can_split(sizes) else 0
    return cost_model.size(size) if _can_split([size]) else 0


def _can_split(sizes: Sequence[Dim]) -> bool:
    return all(symbol.kind == "input" or symbol.count for symbol in dims.symbols(sizes))


def _fits(layout: Layout, value: Value) -> bool:
    try:
        layout.for_shape(dims.static(value.dims))
    except InputError:
        return False
    return True
