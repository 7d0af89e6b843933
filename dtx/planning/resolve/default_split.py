"""The split of the inputs that applies if nothing is pinned.

It is data parallelism, unless a signature's batch is too small for the mesh axis. Another dimension
can then take the batch's place, such as the rows of a single image. `make_plan` chooses which.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from dtx.ir import Function, Model, PartialShape, Value, dims
from dtx.planning.resolve.samples import LENGTHS
from dtx.sharding import DimLayout, Layout


def split_along(axis: str, dim: int) -> Layout:
    """The layout that splits just one dimension, of a tensor of any sufficient rank."""
    return Layout((*[DimLayout()] * dim, DimLayout((axis,))), ellipsis=dim + 1)


@dataclass(frozen=True)
class DefaultSplit:
    """The ways in which one mesh axis can split a model's inputs."""

    model: Model
    axis: str
    ways: int
    sample_shapes: Mapping[Value, PartialShape]  # as the spec's `samples` state them

    @property
    def has_small_batch(self) -> bool:
        return any(map(self._has_small_batch, self.model.functions))

    def dims_beside_batch(self) -> list[int]:
        """The dimensions to try in place of a batch that is too small. Empty if none is."""
        candidates = set()
        for function in filter(self._has_small_batch, self.model.functions):
            largest = self._largest_input(function)
            candidates |= {dim for dim in range(largest.rank) if self._fills_axis(largest, dim)}
        return sorted(candidates)

    def layouts(self, dim: int = 0) -> dict[Value, Layout]:
        """Splits `dim` in the signatures with a small batch, and the batch in all others."""
        layouts: dict[Value, Layout] = {}
        for function in self.model.functions:
            inputs = _dense_inputs(function)
            if dim and self._has_small_batch(function):
                long_enough = [value for value in inputs if self._fills_axis(value, dim)]
                layouts |= dict.fromkeys(long_enough, split_along(self.axis, dim))
            else:
                layouts |= dict.fromkeys(inputs, split_along(self.axis, 0))
        return layouts

    def _has_small_batch(self, function: Function) -> bool:
        """The largest input decides, since a small one may be a setting that has no batch."""
        if not _dense_inputs(function):
            return False
        return not self._fills_axis(self._largest_input(function), 0)

    def _largest_input(self, function: Function) -> Value:
        def elements(value: Value) -> int:
            return math.prod(LENGTHS[0] if size is None else size for size in self._sizes(value))

        return max(_dense_inputs(function), key=elements)

    def _fills_axis(self, value: Value, dim: int) -> bool:
        """Whether every device would get a part of a dimension."""
        if dim >= value.rank:
            return False
        size = self._sizes(value)[dim]
        return size is None or size >= self.ways

    def _sizes(self, value: Value) -> list[int | None]:
        fixed = dims.static(value.dims)
        sampled = self.sample_shapes.get(value) or fixed
        return [
            sample if size is None else size for size, sample in zip(fixed, sampled, strict=True)
        ]


def _dense_inputs(function: Function) -> list[Value]:
    inputs = function.graph.args
    return [value for value in inputs if value.rank and value not in function.composite_inputs]
