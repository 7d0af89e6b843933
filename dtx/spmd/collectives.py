"""The steps that move data between devices. Each can count the bytes that it sends.

Those that bring each device some indices of a tensor, such as an all-gather, are in `fetches.py`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dtx.sharding import MICRO, Axes, CostModel, Mesh, PerDevice
from dtx.spmd.program import Sharded, Step


@dataclass(eq=False)
class Collective(Step):
    """A step that moves data within groups of devices. A group's first device is its leader."""

    # The collectives that are combined with this one into a single transfer, itself included.
    batch: list[Collective] = field(default_factory=list, kw_only=True)

    @property
    def kind(self) -> str:
        """Its name in reports."""
        return type(self).__name__

    @property
    def axes(self) -> Axes:
        """Data moves among the devices that differ only along these axes."""
        raise NotImplementedError

    def groups(self, mesh: Mesh) -> list[list[int]]:
        return mesh.groups(self.axes, self.place.members(mesh))

    def sent(self, cost_model: CostModel) -> PerDevice:
        """The bytes that each device sends."""
        return self._sent_in_groups(cost_model) * cost_model.member_mask(self.place)

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        """The bytes that each device would send if every group ran the step, whatever its place."""
        raise NotImplementedError


def finished_axes(step: Step) -> Axes:
    """The axes over which a reduction is pending in a step's operand, but not in its result."""
    still_pending = step.outputs[0].sharding.pending
    return tuple(axis for axis in step.inputs[0].sharding.pending if axis not in still_pending)


@dataclass(eq=False)
class AllReduce(Collective):
    """Finishes a pending reduction, and gives the result to every device of each group."""

    # If set, it is a reduce-scatter and an all-gather. Otherwise the leader reduces everything.
    uses_reduce_scatter: bool = False
    # If set, each group has two devices, which swap their partial results and both reduce them.
    swaps: bool = False

    @property
    def axes(self) -> Axes:
        return finished_axes(self)

    def could_swap(self, mesh: Mesh) -> bool:
        """Partial results of a wider type would make a swap move more than a sum and its return."""
        keeps_type = self.inputs[0].block_dtype == self.outputs[0].block_dtype
        return mesh.ways(self.axes) == 2 and keeps_type and not self.uses_reduce_scatter

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        if not self.uses_reduce_scatter:
            return _sent_through_leader(self, self.inputs, cost_model)
        value = self.inputs[0]
        elements = cost_model.local_elements(value.dims, value.sharding)
        reduced_here = cost_model.block_sizes(elements, self.axes)
        peers = cost_model.mesh.ways(self.axes) - 1
        scattered = (elements - reduced_here) * value.block_dtype.size
        gathered = reduced_here * peers * value.dtype.size
        return scattered + gathered


@dataclass(eq=False)
class _OverAxes(Collective):
    """A collective whose axes are given, since they do not follow from its tensors' shardings."""

    over: Axes

    @property
    def axes(self) -> Axes:
        return self.over


@dataclass(eq=False)
class Combine(_OverAxes):
    """An all-reduce of several tensors, whose reduction is the `merge` hook of the op's rule.

    A top-k uses it to choose among the candidates of all devices.
    """

    contributed: int  # Members send this many of the inputs. The leader already has the others.
    # In rare cases the leader needs the members' own copies of the other inputs. So it always sends
    # each member one byte, which says whether to send them.
    may_refetch: bool = False

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        sent = _sent_through_leader(self, self.inputs[: self.contributed], cost_model)
        if self.may_refetch:
            is_leader = cost_model.index(self.over) == 0
            sent = sent + np.where(is_leader, _remote_peers(self.over, cost_model), 0)
        return sent


@dataclass(eq=False)
class Carry(_OverAxes):
    """An exclusive scan of the blocks' totals by the rule's `merge` hook, as for a cumulative sum.

    Each device passes the running total to the next. The first device keeps its own total.
    """

    reverse: bool

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        successor = np.arange(cost_model.mesh.devices)  # The last of a group stays its own.
        for group in cost_model.mesh.groups(self.over):
            order = group[::-1] if self.reverse else group
            successor[order[:-1]] = order[1:]
        is_remote = cost_model.physical_device[successor] != cost_model.physical_device
        return np.where(is_remote, self.inputs[0].local_bytes(cost_model), 0)


class Broadcast(_OverAxes):
    """Gives each device its block of a result that only the first device of a place computed."""

    def sent(self, cost_model: CostModel) -> PerDevice:
        result = self.outputs[0]
        physical = cost_model.physical_device
        sender = self.inputs[0].place.members(cost_model.mesh)[0]
        receivers = np.flatnonzero(
            cost_model.member_mask(self.place) & (physical != physical[sender])
        )
        if MICRO not in result.sharding.axes:
            # All micro-batches of a device share one block, so it is sent only to the first.
            _, first_of_each = np.unique(physical[receivers], return_index=True)
            receivers = receivers[first_of_each]
        sent = cost_model.zeros()
        sent[sender] = result.local_bytes(cost_model)[receivers].sum()
        return sent


class Send(_OverAxes):
    """Copies each block from one place to another, such as to the next pipeline stage."""

    def sent(self, cost_model: CostModel) -> PerDevice:
        value = self.inputs[0]
        senders = np.array(value.place.nearest_members(cost_model.mesh))
        is_remote = cost_model.physical_device[senders] != cost_model.physical_device
        received = np.where(
            cost_model.member_mask(self.place) & is_remote, value.local_bytes(cost_model), 0
        )
        sent = cost_model.zeros()
        np.add.at(sent, senders, received)
        return sent


@dataclass(eq=False)
class Route(_OverAxes):
    """An all-to-all in which the data decides where each entry goes, as for an embedding lookup.

    The last operand names a member of the group for each entry of the other operands. An entry
    that names no member is dropped. The results hold the entries that arrive, in the order of
    their senders, and the last result says how many came from each.
    """

    remote_fraction: float  # the fraction of the entries that is assumed to change devices

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        return _sent_by_routing(self, self.inputs[:-1], cost_model)


@dataclass(eq=False)
class Reply(_OverAxes):
    """The reverse of a `Route`: it returns an answer for each entry to the entry's sender.

    Its operands are the answers, the Route's last operand, and the Route's last result.
    """

    remote_fraction: float  # the same as the Route's

    def _sent_in_groups(self, cost_model: CostModel) -> PerDevice:
        return _sent_by_routing(self, self.outputs[:1], cost_model)


@dataclass(eq=False)
class SharedLookup(_OverAxes):
    """Brings each device the results of an op that ran for it on the holder of a table.

    Its operands are those results, and then the op's operands. Those that the holder lacked went
    there first.
    """

    holder_of: Mapping[int, int]

    def sent(self, cost_model: CostModel) -> PerDevice:
        mesh = cost_model.mesh
        results, operands = self.inputs[: len(self.outputs)], self.inputs[len(self.outputs) :]
        returned = _local_bytes(results, cost_model)
        operand_bytes = [value.local_bytes(cost_model) for value in operands]
        sent = cost_model.zeros()
        for device in self.place.members(mesh):
            holder = holder_for(device, self.holder_of, mesh)
            if holder != device:
                sent[holder] += returned[device]
                for value, sizes in zip(operands, operand_bytes, strict=True):
                    sent[device] += 0 if value.is_same_on(device, holder, mesh) else sizes[device]
        return sent


def holder_for(device: int, holder_of: Mapping[int, int], mesh: Mesh) -> int:
    """The device that holds a table for another, in the same micro-batch."""
    real_device = mesh.physical_device(device)
    return device - real_device + holder_of[real_device]


def _local_bytes(values: Sequence[Sharded], cost_model: CostModel) -> PerDevice:
    return sum((value.local_bytes(cost_model) for value in values), cost_model.zeros())


def _remote_peers(axes: Axes, cost_model: CostModel) -> int:
    """How many physical devices a group has besides its leader."""
    return cost_model.mesh.ways(cost_model.communicating_axes(axes)) - 1


def _sent_by_routing(
    step: Route | Reply, entries: Sequence[Sharded], cost_model: CostModel
) -> PerDevice:
    if not _remote_peers(step.over, cost_model):
        return cost_model.zeros()
    return np.asarray(np.rint(_local_bytes(entries, cost_model) * step.remote_fraction), np.int64)


def _sent_through_leader(
    step: Collective, contributions: Sequence[Sharded], cost_model: CostModel
) -> PerDevice:
    """The bytes that move if members send to the leader, and the leader returns the results."""
    is_leader = cost_model.index(step.axes) == 0
    is_remote_from_leader = cost_model.index(cost_model.communicating_axes(step.axes)) != 0
    contributed = np.where(is_remote_from_leader, _local_bytes(contributions, cost_model), 0)
    returned = _local_bytes(step.outputs, cost_model) * _remote_peers(step.axes, cost_model)
    sent: PerDevice = contributed + np.where(is_leader, returned, 0)
    return sent
