"""The collectives that bring each device some indices of a tensor: relayouts, halos and slices.

All of them are one operation, a `Fetch`. The familiar names, such as `AllGather`, only classify it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from dtx.sharding import (
    MICRO,
    Axes,
    BlockIndices,
    CostModel,
    IndexRun,
    Mesh,
    PerDevice,
    Sharding,
    axes_of,
    block_indices,
)
from dtx.spmd.collectives import Collective, finished_axes


class Fetch(Collective):
    """Each device takes the indices that it needs of a tensor from the devices that hold them."""

    def needs(self, mesh: Mesh) -> Mapping[int, BlockIndices]:
        """For each dimension that changes, the indices that each block is to have."""
        raise NotImplementedError

    @property
    def reduced_axes(self) -> Axes:
        """The axes over which it also finishes a pending reduction."""
        return ()

    @property
    def _placed_axes(self) -> Axes:
        """The axes along which only some devices hold the operand, though all need the result."""
        source_axes = self.inputs[0].place.axes
        return tuple(axis for axis in source_axes if axis != MICRO and axis not in self.place.axes)

    def is_among_peers(self, mesh: Mesh) -> bool:
        """Whether it runs in complete groups of physical devices, which all hold the operand."""
        has_complete_groups = set(self.axes).isdisjoint((MICRO, *self.place.axes))
        return has_complete_groups and self.inputs[0].place.covers(self.place, mesh)

    def sent(self, cost_model: CostModel) -> PerDevice:
        if self.is_among_peers(cost_model.mesh):
            return super().sent(cost_model)
        source = self.inputs[0]
        needs = self._needs_for_costs(cost_model)
        elements = cost_model.sent_between_places(
            source.dims,
            source.sharding,
            needs,
            self.reduced_axes,
            held=source.place,
            wanted=self.place,
        )
        return elements * source.block_dtype.size

    def _needs_for_costs(self, cost_model: CostModel) -> Mapping[int, BlockIndices]:
        return self.needs(cost_model.mesh)


@dataclass(eq=False)
class Relayout(Fetch):
    """Reshards a tensor from any sharding to any other. Each device is sent only what it lacks."""

    def needs(self, mesh: Mesh) -> Mapping[int, BlockIndices]:
        source, target = self.inputs[0], self.outputs[0]
        by_dim = zip(source.dims, source.sharding.dims, target.sharding.dims, strict=True)
        return {
            dim: block_indices(new, size, mesh)
            for dim, (size, old, new) in enumerate(by_dim)
            if old != new
        }

    def even_split(self, mesh: Mesh) -> tuple[int, Axes] | None:
        """The dimension and its axes, if the only change is between unsplit and equal ranges."""
        source, target = self.inputs[0], self.outputs[0]
        changed_dims = list(self.needs(mesh))
        if len(changed_dims) != 1:
            return None
        (dim,) = changed_dims
        old, new = source.sharding.dims[dim], target.sharding.dims[dim]
        if old and new:
            return None
        blocks = block_indices(old or new, source.dims[dim], mesh)
        length = source.dims[dim] // len(blocks.runs)
        is_even = all(
            runs == (IndexRun(block * length, length),) for block, runs in enumerate(blocks.runs)
        )
        if is_even and set(blocks.axes) == set(self.axes):
            return dim, blocks.axes
        return None

    @property
    def reduced_axes(self) -> Axes:
        return finished_axes(self)

    @property
    def axes(self) -> Axes:
        source, target = self.inputs[0].sharding, self.outputs[0].sharding
        gathered: list[str] = []
        for old, new in zip(source.dims, target.dims, strict=True):
            for split in old:
                if split not in new:
                    gathered += split.axes
        return (*gathered, *self.reduced_axes, *self._placed_axes)

    def _needs_for_costs(self, cost_model: CostModel) -> Mapping[int, BlockIndices]:
        source, target = self.inputs[0], self.outputs[0]
        return cost_model.relayout_needs(source.dims, source.sharding, target.sharding)

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        source, target = self.inputs[0], self.outputs[0]
        elements = cost_model.sent_by_relayout(
            source.dims, source.sharding, target.sharding, self.reduced_axes
        )
        return elements * source.block_dtype.size


class AllScatter(Relayout):
    """Only adds splits, so each device slices its own block. Shardy calls it `all_slice`."""

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        return cost_model.zeros()


class AllGather(Relayout):
    """Only removes splits."""


class AllToAll(Relayout):
    """Uses the same axes for other splits, as when a split moves to another dimension."""


class ReduceScatter(Relayout):
    """Finishes a pending reduction over axes that then split the result."""


def relayout_kind(source: Sharding, target: Sharding) -> type[Relayout]:
    """The most specific collective that takes a tensor from one sharding to the other."""
    if source.pending != target.pending:
        return ReduceScatter
    if source.contains(target):
        return AllScatter
    if target.contains(source):
        return AllGather
    if set(source.axes) == set(target.axes):
        return AllToAll
    return Relayout


@dataclass(eq=False)
class Exchange(Fetch):
    """Brings each device the global indices that its result lists, as for a halo or a slice."""

    purpose: str = "Exchange"  # its name in reports, such as "Halo"

    @property
    def kind(self) -> str:
        return self.purpose

    def needs(self, mesh: Mesh) -> Mapping[int, BlockIndices]:
        return self.outputs[0].explicit_indices

    @property
    def uniform_axes(self) -> set[str]:
        """The axes along which all devices fetch the same indices."""
        axes: set[str] = set()
        for need in self.outputs[0].explicit_indices.values():
            if len(set(need.runs)) == 1:
                axes.update(need.axes)
        return axes

    @property
    def axes(self) -> Axes:
        splits = self.inputs[0].sharding.dims
        split_axes = (
            axis for dim in self.outputs[0].explicit_indices for axis in axes_of(splits[dim])
        )
        return (*split_axes, *self._placed_axes)

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        source = self.inputs[0]
        elements = cost_model.sent_by_exchange(
            source.dims, source.sharding, self.outputs[0].explicit_indices
        )
        return elements * source.dtype.size
