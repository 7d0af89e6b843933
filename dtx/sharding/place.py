"""Places: the subset of the devices that holds a tensor or runs a step, such as one stage."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dtx.sharding.mesh import MICRO, Axes, Mesh

PlaceJson = Mapping[str, int | list[int]]  # a place as specs and reports write it: {"stage": 2}


@dataclass(frozen=True)
class Place:
    """A subset of a mesh, such as `stage=2`. The devices in it are its members.

    For some axes it lists the indices that take part. Along any other axis, all do.
    """

    indices: tuple[tuple[str, tuple[int, ...]], ...] = ()  # sorted, so equal places compare equal

    @classmethod
    def parse(cls, at: PlaceJson) -> Place:
        indices = []
        for axis, written in sorted(at.items()):
            listed = [written] if isinstance(written, int) else written
            indices.append((axis, tuple(sorted(listed))))
        return cls(tuple(indices))

    def to_json(self) -> dict[str, int | list[int]]:
        return {
            axis: indices[0] if len(indices) == 1 else list(indices)
            for axis, indices in self.indices
            if axis != MICRO
        }

    def __str__(self) -> str:
        return ", ".join(
            f"{axis}={'+'.join(map(str, indices))}"
            for axis, indices in self.indices
            if axis != MICRO
        )

    def appended_to(self, layout: str) -> str:
        """A layout's text with this place appended, unless every physical device is a member."""
        return f"{layout} at {self}" if self.to_json() else layout

    @property
    def axes(self) -> Axes:
        """The axes along which only some indices take part."""
        return tuple(axis for axis, _ in self.indices)

    def along(self, axis: str, mesh: Mesh) -> Sequence[int]:
        """The indices that take part along an axis. One that the mesh lacks has only index 0."""
        return dict(self.indices).get(axis, range(mesh.get(axis, 1)))

    def differs(self, other: Place, axis: str) -> bool:
        return dict(self.indices).get(axis) != dict(other.indices).get(axis)

    def narrowed(self, axis: str, indices: Iterable[int], mesh: Mesh) -> Place:
        """This place with its indices along one axis replaced."""
        by_axis = dict(self.indices)
        by_axis[axis] = tuple(sorted(indices))
        if len(by_axis[axis]) >= mesh[axis]:
            del by_axis[axis]
        return Place(tuple(sorted(by_axis.items())))

    def covers(self, other: Place, mesh: Mesh) -> bool:
        """Whether every physical device of `other` is a member of this place too."""
        return all(
            set(other.along(axis, mesh)) <= set(indices)
            for axis, indices in self.indices
            if axis != MICRO
        )

    def nearest_members(self, mesh: Mesh) -> Sequence[int]:
        """For each device, the member from which it gets a tensor that lives in this place.

        A member serves itself. Any other device is served by the nearest member before it along
        each axis, or by the first if there is none before it.
        """
        return _nearest_members(self, mesh)

    def members(self, mesh: Mesh) -> Sequence[int]:
        return _members(self, mesh)


EVERYWHERE = Place()


@functools.lru_cache(maxsize=1024)
def _nearest_members(place: Place, mesh: Mesh) -> Sequence[int]:
    devices: Sequence[int] = range(mesh.devices)
    for axis, indices in place.indices:
        if axis not in mesh:
            continue
        nearest = [
            max((index for index in indices if index <= coordinate), default=indices[0])
            for coordinate in range(mesh[axis])
        ]
        devices = [
            mesh.peer(device, (axis,), nearest[mesh.index(device, (axis,))]) for device in devices
        ]
    return devices


@functools.lru_cache(maxsize=1024)
def _members(place: Place, mesh: Mesh) -> Sequence[int]:
    return [device for device, member in enumerate(place.nearest_members(mesh)) if device == member]
