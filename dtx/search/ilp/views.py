"""Finds the factors of each dimension along which a split may be worthwhile.

A dimension of size B*S that a reshape separates into [B, S] can be split along B or along S. Each
of those is a view of it. A view that one op reveals holds wherever else the same index occurs.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from scipy.cluster.hierarchy import DisjointSet

from dtx.ir import Dim, Node, Value
from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.rules.factors import DimFactors, Factors
from dtx.sharding import MAX_RUNS, Split
from dtx.sharding.tensor_sharding import flatten_splits, unflatten_splits

MAX_VIEWS = 6  # For one dimension.

# A Split without axes: it only says which factor of a dimension would be split.
View: TypeAlias = Split
# A dimension of a tensor, as (value, dim), or a label of an op, as (node, label).
Index: TypeAlias = tuple[Node | Value, Hashable]

PLAIN_VIEW = Split(())  # The dimension in its entirety.


class _Product(NamedTuple):
    """A dimension of `value` that `node` sees as the product of several labels."""

    node: Node
    factors: Factors
    value: Value
    use: DimFactors


class Views:
    """The views of every dimension and every label in a model."""

    def __init__(self, resolved: ResolvedSpec) -> None:
        self._same_index = DisjointSet()
        self._views: dict[Hashable, list[View]] = defaultdict(lambda: [PLAIN_VIEW])
        # The dimensions whose size changes between a loop's iterations, or between branches.
        self.varying: set[tuple[Value, int]] = set()

        products = self._connect_indices(resolved)
        for value, pin in resolved.pins.items():
            for dim, split in enumerate(pin.layout.dims):
                self._add((value, dim), Split((), outer=split.groups))
        changed = True
        while changed:
            changed = False
            for product in products:
                changed |= self._propagate(product)

    def of(self, index: Index, size: Dim) -> tuple[View, ...]:
        """The views along which to try splitting an index of this size."""
        views = self._views_of(index)
        factor_views = views[1:]
        if not isinstance(size, int) and any(view.outer == 1 for view in factor_views):
            # Blocks of a dynamic product that ignore its factors would be lost at the next reshape.
            return tuple(factor_views)
        return tuple(views)

    def _connect_indices(self, resolved: ResolvedSpec) -> list[_Product]:
        """Merges each dimension with its label. Returns the dimensions that have several labels."""
        products = []
        for constraint in resolved.constraints:
            factors = constraint.factors
            if constraint.is_hint or factors is None:
                continue
            for value, uses in constraint.tensors():
                for use in uses:
                    if len(use.labels) > 1:
                        products.append(_Product(constraint.node, factors, value, use))
                    elif use.labels[0] in factors.unsplit:
                        if constraint.is_link and use.in_result:
                            self.varying.add((value, use.dim))
                    elif use.labels[0] not in factors.contiguous:
                        dim_root = self._root((value, use.dim))
                        label_root = self._root((constraint.node, use.labels[0]))
                        self._same_index.merge(dim_root, label_root)
        return products

    def _propagate(self, product: _Product) -> bool:
        """Passes views between a dimension and its labels. Returns whether any was new."""
        node, factors, value, use = product
        changed = False
        for position, label in enumerate(use.labels):
            if label in factors.unsplit or use.sizes[position] == 1:
                continue
            for view in list(self._views_of((node, label))):
                by_label = [
                    (view,) if other == position else () for other in range(len(use.labels))
                ]
                changed |= self._add((value, use.dim), flatten_splits(by_label, use.sizes)[0])
            if label in factors.contiguous:
                continue
            for view in list(self._views_of((value, use.dim))):
                for projected in unflatten_splits((view,), use.sizes)[0][position]:
                    changed |= self._add((node, label), projected)
        return changed

    def _add(self, index: Index, view: View) -> bool:
        """Adds a view, unless it is known or beyond the bounds. Returns whether it was added."""
        views = self._views_of(index)
        has_too_many_runs = isinstance(view.outer, int) and view.outer > MAX_RUNS
        if view in views or len(views) >= MAX_VIEWS or has_too_many_runs:
            return False
        views.append(view)
        return True

    def _views_of(self, index: Index) -> list[View]:
        return self._views[self._root(index)]

    def _root(self, index: Index) -> Hashable:
        self._same_index.add(index)
        root: Hashable = self._same_index[index]
        return root
