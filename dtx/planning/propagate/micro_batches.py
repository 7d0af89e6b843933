"""Layouts with micro-batches. They are one more split of the batch, so propagation keeps every result exact."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

from dtx.ir import Value, dims
from dtx.planning.layouts import Shardings
from dtx.planning.resolve.pins import Pinned
from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.sharding import MICRO, DimLayout, Layout


def with_micro_batches(
    resolved: ResolvedSpec,
    layouts: Shardings,
    propagate: Callable[[Mapping[Value, Pinned]], Shardings],
) -> Shardings:
    """Each device cuts its own block of the batch further. The weights keep their `layouts`."""
    mesh, model = resolved.mesh, resolved.analysis.model

    def settled(value: Value) -> Layout:
        layout = layouts.of(value).layout(value.dims, mesh)
        assert layout is not None
        return layout

    def pinned(layout: Layout, dim: int | None, groups: int = 1) -> Pinned:
        splits = list(layout.dims)
        if dim is not None and (splits[dim].groups == groups or not splits[dim].axes):
            splits[dim] = DimLayout((*splits[dim].axes, MICRO), groups)
        return Pinned(replace(layout, dims=tuple(splits)), "default")

    weights = [weight.handle for weight in model.weights]
    inputs = {
        value: 0 if _is_batch(value, each.composite_inputs) else None
        for each in model.functions
        for value in each.graph.args
    }

    @functools.cache
    def alone() -> Shardings:
        """Where the batch goes if nothing else is split."""
        fed = {**dict.fromkeys(weights), **inputs}
        return propagate(
            {value: pinned(Layout((DimLayout(),) * value.rank), dim) for value, dim in fed.items()}
        )

    def followed(value: Value, layout: Layout) -> Pinned:
        splits = (alone().of(value).layout(value.dims, mesh) or Layout()).dims
        return pinned(
            layout,
            *next(
                ((dim, split.groups) for dim, split in enumerate(splits) if split.axes), (None, 1)
            ),
        )

    pins = {
        value: pinned(settled(value), dim)
        for value, dim in {**dict.fromkeys(weights), **inputs}.items()
    }
    pins |= {
        value: followed(value, pin.layout)
        for value, pin in resolved.pins.items()
        if value not in pins
    }
    return propagate(pins)


def _is_batch(value: Value, parts: set[Value]) -> bool:
    return bool(value.rank) and value not in parts and dims.static(value.dims)[0] not in (0, 1)
