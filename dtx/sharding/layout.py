"""Layouts as users write them: for each dimension, the mesh axes that split it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.errors import InputError, nearest
from dtx.sharding.mesh import Axes, Mesh

_NOT_SHARDED = ("null", "none", "unsharded", "~")
_REST = "..."


@dataclass(frozen=True)
class DimLayout:
    """How one dimension is split. Each of its `groups` equal parts is split alike."""

    axes: Axes = ()
    groups: int = 1

    def to_json(self) -> Any:
        axes = None if not self.axes else self.axes[0] if len(self.axes) == 1 else list(self.axes)
        return {"axes": axes, "groups": self.groups} if self.axes and self.groups > 1 else axes

    def __str__(self) -> str:
        axes = (
            "null"
            if not self.axes
            else self.axes[0]
            if len(self.axes) == 1
            else f"[{', '.join(self.axes)}]"
        )
        return f"{{axes: {axes}, groups: {self.groups}}}" if self.axes and self.groups > 1 else axes

    def ranges(self, size: int, mesh: Mesh, device: int) -> list[range]:
        """The indices that a device holds, one range for each group."""
        part = size // self.groups
        step = -(-part // mesh.ways(self.axes))
        start = min(mesh.index(device, self.axes) * step, part)
        stop = min(start + step, part)
        return [range(group * part + start, group * part + stop) for group in range(self.groups)]


@dataclass(frozen=True)
class Layout:
    """One Split for each dimension. If `rest` is set, any number of whole dimensions stand at that place."""

    dims: tuple[DimLayout, ...] = ()
    rest: int | None = None

    @classmethod
    def parse(cls, written: Any) -> Layout:
        """Read a layout as a spec holds it: a list, `replicated`, or one of DTensor's layout strings."""
        if isinstance(written, str) and written.strip().startswith("sharding_specs:"):
            listed = written.strip().removeprefix("sharding_specs:").partition("mesh:")[0]
            written = [entry.strip() for entry in listed.split(",") if entry.strip()]
        elif written is None or (
            isinstance(written, str) and written.lower() in ("replicated", *_NOT_SHARDED)
        ):
            return cls(rest=0)
        if not isinstance(written, (list, tuple)):
            raise InputError(
                f"{written!r} is not a layout: write one entry per dimension, as in [data, null]"
            )
        entries = [_REST if entry is Ellipsis else entry for entry in written]
        if entries.count(_REST) > 1:
            raise InputError("a layout may hold ... only once")
        layout = cls(
            tuple(_parse_split(entry) for entry in entries if entry != _REST),
            entries.index(_REST) if _REST in entries else None,
        )
        for axis in layout.axes:
            if layout.axes.count(axis) > 1:
                raise InputError(
                    f"axis {axis!r} is used twice in {layout}; an axis can split only one dimension"
                )
        return layout

    @property
    def axes(self) -> Axes:
        return tuple(axis for split in self.dims for axis in split.axes)

    def check_axes(self, mesh: Mesh) -> None:
        for axis in self.axes:
            if axis not in mesh:
                raise InputError(f"unknown axis {axis!r}: the mesh is {mesh}.{nearest(axis, mesh)}")

    def for_shape(self, shape: Sequence[int | None]) -> Layout:
        """This layout with exactly one entry for each dimension of `shape`, where None is a dynamic size."""
        missing = len(shape) - len(self.dims)
        if missing < 0 or (missing and self.rest is None):
            shown = ", ".join("?" if size is None else str(size) for size in shape)
            raise InputError(
                f"{self} has rank {len(self.dims)}, but the shape [{shown}] has rank {len(shape)}"
            )
        at = self.rest or 0
        splits = self.dims[:at] + (DimLayout(),) * missing + self.dims[at:]
        for split, size in zip(splits, shape, strict=True):
            if split.groups > 1 and (size is None or size % split.groups):
                cause = (
                    "a dynamic size; fix it under `shapes`" if size is None else f"the size {size}"
                )
                raise InputError(f"{split.groups} groups do not divide {cause}")
        return Layout(splits)

    def local_shape(self, shape: Sequence[int], mesh: Mesh, device: int) -> tuple[int, ...]:
        pairs = zip(self.for_shape(shape).dims, shape, strict=True)
        return tuple(sum(map(len, split.ranges(size, mesh, device))) for split, size in pairs)

    def block(self, array: NDArray[Any], mesh: Mesh, device: int) -> NDArray[Any]:
        """The part of a global array that one device holds."""
        for dim, split in enumerate(self.for_shape(array.shape).dims):
            before = (slice(None),) * dim
            parts = [
                array[(*before, slice(r.start, r.stop))]
                for r in split.ranges(array.shape[dim], mesh, device)
            ]
            array = parts[0] if len(parts) == 1 else np.concatenate(parts, dim)
        return array

    def block_key(self, name: str, mesh: Mesh, device: int) -> str:
        """What an expanded model's checkpoint calls one device's block of a weight."""
        return f"{name}/block_{mesh.index(device, self.axes)}"

    def to_json(self) -> list[Any]:
        entries = [split.to_json() for split in self.dims]
        return (
            entries if self.rest is None else [*entries[: self.rest], _REST, *entries[self.rest :]]
        )

    def __str__(self) -> str:
        entries = [str(split) for split in self.dims]
        if self.rest is not None:
            entries.insert(self.rest, _REST)
        return f"[{', '.join(entries)}]"


def _parse_split(entry: Any) -> DimLayout:
    if not isinstance(entry, dict):
        return DimLayout(_parse_axes(entry))
    for key in entry:
        if key not in ("axes", "groups"):
            raise InputError(
                f"unknown key {key!r} in a layout.{nearest(str(key), ('axes', 'groups'))}"
            )
    groups = entry.get("groups", 1)
    if "axes" not in entry or isinstance(groups, bool) or not isinstance(groups, int) or groups < 1:
        raise InputError(
            "a grouped dimension needs axes and a whole number of groups, as in {axes: model, groups: 3}"
        )
    axes = _parse_axes(entry["axes"])
    return DimLayout(axes, groups if axes else 1)


def _parse_axes(entry: Any) -> Axes:
    if entry is None or (isinstance(entry, str) and entry.lower() in _NOT_SHARDED):
        return ()
    names = entry if isinstance(entry, (list, tuple)) else [entry]
    if not all(
        isinstance(name, str) and name.lower() not in (*_NOT_SHARDED, _REST) for name in names
    ):
        raise InputError(f"{entry!r} is not an axis: write an axis name, a list of them, or null")
    return tuple(names)
