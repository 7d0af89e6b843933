"""The split of the inputs that applies if nothing is pinned.

It is data parallelism, unless a signature's batch is fixed at fewer rows than the mesh axis has
devices. Another dimension can then take the batch's place, such as the rows of a single image.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dtx.ir import Function, Model, Value, dims
from dtx.planning.cost.costs import Costs
from dtx.planning.resolve.samples import LENGTHS
from dtx.sharding import DimLayout, Layout

# By how many times a split may exceed the least work, and then the least traffic, and still count
# as just as good.
_SIMILAR_WORK = 1.5
_SIMILAR_TRAFFIC = 2


def split_along(axis: str, dim: int) -> Layout:
    """The layout that splits just one dimension, of a tensor of any sufficient rank."""
    return Layout((*[DimLayout()] * dim, DimLayout((axis,))), ellipsis=dim + 1)


@dataclass(frozen=True)
class DefaultSplit:
    """The ways in which one mesh axis can split a model's inputs."""

    model: Model
    axis: str
    ways: int

    def has_small_batch(self, function: Function) -> bool:
        """The largest input decides, since a small one may be a setting that has no batch."""
        inputs = function.dense_inputs
        return bool(inputs) and not self._fills_axis(max(inputs, key=_elements), 0)

    def best_dims(self, costs_with: Callable[[tuple[int, ...]], list[Costs]]) -> tuple[int, ...]:
        """The dimension to split in each signature.

        `costs_with` plans with a dimension for each signature, and returns the costs of each. One
        plan thus tries a candidate of every signature.
        """
        functions = self.model.functions
        costs: list[dict[int, Costs]] = [{} for _ in functions]
        for trial in itertools.zip_longest(*map(self._candidates, functions), fillvalue=0):
            for by_dim, dim, trial_costs in zip(costs, trial, costs_with(trial), strict=True):
                by_dim.setdefault(dim, trial_costs)
        return tuple(map(_best_dim, costs))

    def _candidates(self, function: Function) -> list[int]:
        """The dimensions of a signature's inputs that are worth trying, the batch first."""
        if not self.has_small_batch(function):
            return [0]
        largest = max(function.dense_inputs, key=_elements)
        return [0, *(dim for dim in range(largest.rank) if self._fills_axis(largest, dim))]

    def layouts(self, chosen_dims: Mapping[Function, int]) -> dict[Value, Layout]:
        """Splits the dimension that is chosen for each signature, and by default the batch."""
        layouts: dict[Value, Layout] = {}
        for function in self.model.functions:
            dim = chosen_dims.get(function, 0)
            for value in function.dense_inputs:
                if dim == 0 or self._fills_axis(value, dim):
                    layouts[value] = split_along(self.axis, dim)
        return layouts

    def _fills_axis(self, value: Value, dim: int) -> bool:
        """Whether every device would get a part of a dimension. A dynamic one is taken to do."""
        if dim >= value.rank:
            return False
        size = dims.static(value.dims)[dim]
        return size is None or size >= self.ways


def _best_dim(costs: Mapping[int, Costs]) -> int:
    """The first dimension that is about the best by work, and among those by traffic."""
    if len(costs) == 1:
        return 0
    work = {dim: int(each.flops.max()) for dim, each in costs.items()}
    traffic = {dim: costs[dim].communication for dim in _near_least(work, _SIMILAR_WORK)}
    return _near_least(traffic, _SIMILAR_TRAFFIC)[0]


def _near_least(amounts: Mapping[int, int], factor: float) -> list[int]:
    bound = factor * min(amounts.values())
    return [dim for dim, amount in amounts.items() if amount <= bound]


def _elements(value: Value) -> int:
    return math.prod(LENGTHS[0] if size is None else size for size in dims.static(value.dims))
