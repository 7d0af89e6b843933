"""The steps that move data between devices. Each knows the bytes that it sends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dtx.sharding import (
    MICRO,
    Axes,
    CostModel,
    Mesh,
    Need,
    PerDevice,
    Run,
    Sharding,
    axes_of,
    need_of,
)
from dtx.spmd.program import Sharded, Step


@dataclass(eq=False)
class Collective(Step):
    batch: list[Collective] = field(
        default_factory=list, kw_only=True
    )  # those that travel together, this one included

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def axes(self) -> Axes:
        """Data moves among the devices that differ only along these axes."""
        raise NotImplementedError

    def groups(self, mesh: Mesh) -> list[list[int]]:
        return mesh.groups(self.axes, self.at.members(mesh))

    def sent(self, cost_model: CostModel) -> PerDevice:
        """The bytes that each device sends."""
        return self._sent_in_groups(cost_model) * cost_model.within(self.at)

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        """If every group of devices ran it."""
        raise NotImplementedError


class Fetch(Collective):
    """Each device takes indices of one tensor from whichever devices hold them."""

    def needs(self, mesh: Mesh) -> Mapping[int, Need]:
        raise NotImplementedError

    @property
    def summed(self) -> Axes:
        return ()

    @property
    def _dealt(self) -> Axes:
        """The axes along which only some devices hold the tensor, and deal it out."""
        return tuple(
            axis for axis in self.inputs[0].at.axes if axis != MICRO and axis not in self.at.axes
        )

    def is_among_peers(self, mesh: Mesh) -> bool:
        """Whether it runs in whole groups of real devices, which hold the tensor themselves."""
        return {*self.axes}.isdisjoint((MICRO, *self.at.axes)) and self.inputs[0].at.covers(
            self.at, mesh
        )

    def sent(self, cost_model: CostModel) -> PerDevice:
        if self.is_among_peers(cost_model.mesh):
            return super().sent(cost_model)
        source = self.inputs[0]
        elements = cost_model.between(
            source.dims, source.sharding, self._sampled(cost_model), self.summed, source.at, self.at
        )
        return elements * source.carried.size

    def _sampled(self, cost_model: CostModel) -> Mapping[int, Need]:
        return self.needs(cost_model.mesh)


@dataclass(eq=False)
class Relayout(Fetch):
    """From any layout to any other. Each device is sent only what it lacks."""

    def needs(self, mesh: Mesh) -> Mapping[int, Need]:
        source, target = self.inputs[0], self.outputs[0]
        triples = zip(source.dims, source.sharding.dims, target.sharding.dims, strict=True)
        return {
            dim: need_of(new, size, mesh)
            for dim, (size, old, new) in enumerate(triples)
            if old != new
        }

    def even_split(self, mesh: Mesh) -> tuple[int, Axes] | None:
        """The dimension and its axes, if all that changes is that one is cut into equal ranges, or joined from them."""
        source, target = self.inputs[0], self.outputs[0]
        if len(needs := self.needs(mesh)) != 1 or (
            source.sharding.dims[dim := min(needs)] and target.sharding.dims[dim]
        ):
            return None
        need = need_of(
            source.sharding.dims[dim] or target.sharding.dims[dim], source.dims[dim], mesh
        )
        count = source.dims[dim] // len(need.runs)
        is_even = all(runs == (Run(at * count, count),) for at, runs in enumerate(need.runs))
        return (dim, need.axes) if is_even and {*need.axes} == {*self.axes} else None

    @property
    def summed(self) -> Axes:
        return tuple(
            axis
            for axis in self.inputs[0].sharding.pending
            if axis not in self.outputs[0].sharding.pending
        )

    @property
    def axes(self) -> Axes:
        pairs = zip(self.inputs[0].sharding.dims, self.outputs[0].sharding.dims, strict=True)
        lost = (
            axis for old, new in pairs for split in old if split not in new for axis in split.axes
        )
        return (*lost, *self.summed, *self._dealt)

    def _sampled(self, cost_model: CostModel) -> Mapping[int, Need]:
        return cost_model.changes(
            self.inputs[0].dims, self.inputs[0].sharding, self.outputs[0].sharding
        )

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        source = self.inputs[0]
        return (
            cost_model.relayout(source.dims, source.sharding, self.outputs[0].sharding, self.summed)
            * source.carried.size
        )


class AllScatter(Relayout):
    """Only adds sharding: each device keeps a part of what it has."""

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        return cost_model.zeros()


class AllGather(Relayout):
    """Only removes sharding."""


class AllToAll(Relayout):
    """Moves sharding between dimensions."""


class ReduceScatter(Relayout):
    """Finishes a reduction over the axes that the result is split by."""


def relayout_kind(source: Sharding, target: Sharding) -> type[Relayout]:
    if source.pending != target.pending:
        return ReduceScatter
    if source.contains(target):
        return AllScatter
    if target.contains(source):
        return AllGather
    return AllToAll if set(source.axes) == set(target.axes) else Relayout


@dataclass(eq=False)
class Exchange(Fetch):
    """Brings each device the global indices in its result's `ragged`: halos, slices and the like."""

    purpose: str = "Exchange"

    @property
    def kind(self) -> str:
        return self.purpose

    def needs(self, mesh: Mesh) -> Mapping[int, Need]:
        return self.outputs[0].ragged

    @property
    def alike(self) -> set[str]:
        """The axes along which all devices are brought the same."""
        return {
            axis
            for need in self.outputs[0].ragged.values()
            if len({*need.runs}) == 1
            for axis in need.axes
        }

    @property
    def axes(self) -> Axes:
        held = self.inputs[0].sharding.dims
        return (
            *(axis for dim in self.outputs[0].ragged for axis in axes_of(held[dim])),
            *self._dealt,
        )

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        source = self.inputs[0]
        return (
            cost_model.exchange(source.dims, source.sharding, self.outputs[0].ragged)
            * source.dtype.size
        )


@dataclass(eq=False)
class AllReduce(Collective):
    """Finishes a pending reduction, and gives every device of each group the result."""

    uses_reduce_scatter: bool = (
        False  # each device reduces one part, rather than the first device all
    )

    @property
    def axes(self) -> Axes:
        return tuple(
            axis
            for axis in self.inputs[0].sharding.pending
            if axis not in self.outputs[0].sharding.pending
        )

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        if not self.uses_reduce_scatter:
            return _through_leader(self, self.inputs, cost_model)
        value, ways = self.inputs[0], cost_model.mesh.ways(self.axes)
        count = cost_model.elements(value.dims, value.sharding)
        step = -(-count // ways)
        own = np.clip(count - cost_model.index(self.axes) * step, 0, step)
        return (count - own) * value.carried.size + own * (ways - 1) * value.dtype.size  # type: ignore[no-any-return]


@dataclass(eq=False)
class _OverAxes(Collective):
    over: Axes

    @property
    def axes(self) -> Axes:
        return self.over


@dataclass(eq=False)
class Combine(_OverAxes):
    """An all-reduce of several tensors by its rule's `merge`, such as the choice among candidates."""

    contributed: int  # how many of the inputs each member sends; the leader has the others already
    recalls: bool = (
        False  # in rare cases it needs the members' own, and so tells each whether to send them
    )

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        verdicts = (
            (cost_model.index(self.over) == 0) * _others(self.over, cost_model) * self.recalls
        )
        return _through_leader(self, self.inputs[: self.contributed], cost_model) + verdicts  # type: ignore[no-any-return]


@dataclass(eq=False)
class Carry(_OverAxes):
    """An exclusive scan of block totals by its rule's `merge`, from block to block. The first keeps its own."""

    reverse: bool

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        following = np.arange(cost_model.mesh.devices)
        for group in cost_model.mesh.groups(self.over):
            order = group[::-1] if self.reverse else group
            following[order[:-1]] = order[1:]
        crosses = cost_model.real[following] != cost_model.real
        return self.inputs[0].local_bytes(cost_model) * crosses  # type: ignore[no-any-return]


class Broadcast(_OverAxes):
    """Gives devices their blocks of the result of an op that ran once, on the first device of its place."""

    def sent(self, cost_model: CostModel) -> PerDevice:
        result, sender, sent = (
            self.outputs[0],
            self.inputs[0].at.members(cost_model.mesh)[0],
            cost_model.zeros(),
        )
        receivers = np.flatnonzero(
            cost_model.within(self.at) & (cost_model.real != cost_model.real[sender])
        )
        if MICRO not in result.sharding.axes:  # A device's micro-batches then share one block.
            receivers = receivers[np.unique(cost_model.real[receivers], return_index=True)[1]]
        sent[sender] = result.local_bytes(cost_model)[receivers].sum()
        return sent


class Send(_OverAxes):
    """Hands each block to the devices that are to use it, at other indices of an axis."""

    def sent(self, cost_model: CostModel) -> PerDevice:
        value, sent = self.inputs[0], cost_model.zeros()
        senders = np.array(value.at.holders(cost_model.mesh))
        np.add.at(
            sent,
            senders,
            value.local_bytes(cost_model)
            * cost_model.within(self.at)
            * (cost_model.real[senders] != cost_model.real),
        )
        return sent


@dataclass(eq=False)
class Route(_OverAxes):
    """Sends each entry of its other operands to the member that the last names, or to none if there is no such member.

    Its results hold the entries in the order of their senders. The last says how many came from each.
    """

    crossing: float  # the share of the entries that is taken to change devices

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        return _share(
            self, sum(value.local_bytes(cost_model) for value in self.inputs[:-1]), cost_model
        )


@dataclass(eq=False)
class Reply(_OverAxes):
    """Returns the answers to a Route's entries to their senders, given those, its last operand and its last result."""

    crossing: float

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        return _share(self, self.outputs[0].local_bytes(cost_model), cost_model)


def _share(step: Route | Reply, amounts: PerDevice | int, cost_model: CostModel) -> PerDevice:
    return np.asarray(
        np.rint(amounts * step.crossing * bool(_others(step.over, cost_model))), np.int64
    )


def _others(axes: Axes, cost_model: CostModel) -> int:
    """How many real devices a group has besides its first."""
    return cost_model.mesh.ways(cost_model.crossing(axes)) - 1


def _through_leader(
    step: Collective, contributions: Sequence[Sharded], cost_model: CostModel
) -> PerDevice:
    def size(values: Sequence[Sharded]) -> PerDevice:
        return sum((value.local_bytes(cost_model) for value in values), cost_model.zeros())

    leads = cost_model.index(step.axes) == 0
    is_beside = cost_model.index(cost_model.crossing(step.axes)) == 0
    returned = size(step.outputs) * leads * _others(step.axes, cost_model)
    return size(contributions) * ~is_beside + returned  # type: ignore[no-any-return]
