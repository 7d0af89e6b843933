"""The split of the inputs that applies if nothing is pinned.

It is data parallelism, unless a signature's batch is fixed at fewer rows than the mesh axis has
devices. Another dimension can then take the batch's place, such as the rows of a single image.
`make_plan` chooses which.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from dtx.ir import Function, Model, Value, dims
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

    def has_small_batch(self, function: Function) -> bool:
        """The largest input decides, since a small one may be a setting that has no batch."""
        inputs = _dense_inputs(function)
        return bool(inputs) and not self._fills_axis(max(inputs, key=_elements), 0)

    def candidates(self, function: Function) -> list[int]:
        """The dimensions of a signature's inputs that are worth trying, the batch first."""
        if not self.has_small_batch(function):
            return [0]
        largest = max(_dense_inputs(function), key=_elements)
        return [0, *(dim for dim in range(largest.rank) if self._fills_axis(largest, dim))]

    def layouts(self, chosen_dims: Mapping[Function, int]) -> dict[Value, Layout]:
        """Splits the dimension that is chosen for each signature, and by default the batch."""
        layouts: dict[Value, Layout] = {}
        for function in self.model.functions:
            dim = chosen_dims.get(function, 0)
            for value in _dense_inputs(function):
                if dim == 0 or self._fills_axis(value, dim):
                    layouts[value] = split_along(self.axis, dim)
        return layouts

    def _fills_axis(self, value: Value, dim: int) -> bool:
        """Whether every device would get a part of a dimension. A dynamic one is taken to do."""
        if dim >= value.rank:
            return False
        size = dims.static(value.dims)[dim]
        return size is None or size >= self.ways


def _dense_inputs(function: Function) -> list[Value]:
    inputs = function.graph.args
    return [value for value in inputs if value.rank and value not in function.composite_inputs]


def _elements(value: Value) -> int:
    return math.prod(LENGTHS[0] if size is None else size for size in dims.static(value.dims))
