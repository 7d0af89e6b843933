"""Which devices hold a tensor, or run a step, when not all do."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dtx.sharding.mesh import MICRO, Axes, Mesh

At = Mapping[str, int | list[int]]  # a place as documents write it


@dataclass(frozen=True)
class Place:
    """For some axes, the indices of the devices that take part. Along any other axis, all do."""

    indices: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @classmethod
    def parse(cls, at: At) -> Place:
        listed = {axis: [each] if isinstance(each, int) else each for axis, each in at.items()}
        return cls(tuple((axis, tuple(sorted(listed[axis]))) for axis in sorted(listed)))

    def to_json(self) -> dict[str, int | list[int]]:
        return {
            axis: each[0] if len(each) == 1 else list(each)
            for axis, each in self.indices
            if axis != MICRO
        }

    def __str__(self) -> str:
        return ", ".join(
            f"{axis}={'+'.join(map(str, each))}" for axis, each in self.indices if axis != MICRO
        )

    def beside(self, layout: str) -> str:
        return f"{layout} at {self}" if self.to_json() else layout

    @property
    def axes(self) -> Axes:
        return tuple(axis for axis, _ in self.indices)

    def along(self, axis: str, mesh: Mesh) -> Sequence[int]:
        return dict(self.indices).get(axis, range(mesh.ways([axis] if axis in mesh else [])))

    def differs(self, other: Place, axis: str) -> bool:
        return dict(self.indices).get(axis) != dict(other.indices).get(axis)

    def narrowed(self, axis: str, indices: Iterable[int], mesh: Mesh) -> Place:
        """With just these indices along an axis."""
        own, others = tuple(sorted(indices)), (each for each in self.indices if each[0] != axis)
        return Place(tuple(sorted([*others, (axis, own)] if len(own) < mesh[axis] else others)))

    def covers(self, other: Place, mesh: Mesh) -> bool:
        """Whether it has all the real devices that the other has."""
        return all(
            {*other.along(axis, mesh)} <= {*each} for axis, each in self.indices if axis != MICRO
        )

    def holders(self, mesh: Mesh) -> Sequence[int]:
        """For each device, the member that it turns to: itself, else the nearest before it, else the first."""
        return _holders(self, mesh)

    def members(self, mesh: Mesh) -> Sequence[int]:
        return _members(self, mesh)


EVERYWHERE = Place()


@functools.lru_cache(maxsize=1024)
def _holders(place: Place, mesh: Mesh) -> Sequence[int]:
    found: Sequence[int] = range(mesh.devices)
    for axis, indices in (each for each in place.indices if each[0] in mesh):
        nearest = [
            max((at for at in indices if at <= own), default=indices[0])
            for own in range(mesh[axis])
        ]
        found = [
            mesh.moved(device, (axis,), nearest[mesh.index(device, (axis,))]) for device in found
        ]
    return found


@functools.lru_cache(maxsize=1024)
def _members(place: Place, mesh: Mesh) -> Sequence[int]:
    return [device for device, holder in enumerate(place.holders(mesh)) if device == holder]
