"""Adds micro-batches to a model's shardings.

Micro-batches are one more split of the batch, over the virtual mesh axis `MICRO`. They propagate
like any other split, which keeps every result exact, even that of an op across the batch.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from dtx.ir import Model, Value, dims
from dtx.planning.resolve.pins import Pinned
from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.planning.shardings import Shardings
from dtx.sharding import MICRO, DimLayout, Layout


def with_micro_batches(
    resolved: ResolvedSpec,
    shardings: Shardings,
    propagate: Callable[[Mapping[Value, Pinned]], Shardings],
) -> Shardings:
    """Propagates again, with each device's block of the batch split further into micro-batches.

    `shardings` is the result without micro-batches. Weights and inputs keep the splits they have
    there.
    """
    mesh = resolved.mesh
    batch_dims = _batch_dims(resolved.analysis.model)
    pins = {}
    for value, batch_dim in batch_dims.items():
        layout = shardings.of(value).layout(value.dims, mesh)
        assert layout is not None
        pins[value] = _pin_with_micro_batches(layout, batch_dim)

    # A pinned intermediate or output needs the new axis too, on whichever dimension is its batch.
    other_pins = {value: pin for value, pin in resolved.pins.items() if value not in pins}
    if other_pins:
        batch_only = propagate(_pins_of_batch_only(batch_dims))
        for value, pin in other_pins.items():
            batch_layout = batch_only.of(value).layout(value.dims, mesh) or Layout()
            pins[value] = _pin_following(pin.layout, batch_layout)
    return propagate(pins)


def _batch_dims(model: Model) -> dict[Value, int | None]:
    """For each weight and input, the dimension to split into micro-batches, if it has one."""
    batch_dims: dict[Value, int | None] = {weight.handle: None for weight in model.variables}
    for function in model.functions:
        dense_inputs = set(function.dense_inputs)
        for value in function.graph.args:
            has_batch = value in dense_inputs and dims.static(value.dims)[0] not in (0, 1)
            batch_dims[value] = 0 if has_batch else None
    return batch_dims


def _pins_of_batch_only(batch_dims: Mapping[Value, int | None]) -> dict[Value, Pinned]:
    """Pins that split the inputs into micro-batches, and split nothing else."""
    return {
        value: _pin_with_micro_batches(Layout((DimLayout(),) * value.rank), batch_dim)
        for value, batch_dim in batch_dims.items()
    }


def _pin_following(layout: Layout, batch_layout: Layout) -> Pinned:
    """Pins `layout`, with micro-batches on the first dimension that `batch_layout` splits."""
    for dim, dim_layout in enumerate(batch_layout.dims):
        if dim_layout.axes:
            return _pin_with_micro_batches(layout, dim, dim_layout.groups)
    return _pin_with_micro_batches(layout, None)


def _pin_with_micro_batches(layout: Layout, dim: int | None, groups: int = 1) -> Pinned:
    """Pins `layout`, adding `MICRO` to `dim` unless that is split with different `groups`."""
    dim_layouts = list(layout.dims)
    if dim is not None:
        current = dim_layouts[dim]
        if current.groups == groups or not current.axes:
            dim_layouts[dim] = DimLayout((*current.axes, MICRO), groups)
    return Pinned(replace(layout, dims=tuple(dim_layouts)), "default")
