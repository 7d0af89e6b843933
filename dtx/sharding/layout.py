"""Layouts as users write them: for each dimension of a tensor, the mesh axes that split it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.errors import InputError, nearest
from dtx.sharding.mesh import Axes, Mesh

_UNSPLIT_WORDS = ("null", "none", "unsharded", "~")
_ELLIPSIS = "..."
_DTENSOR_PREFIX = "sharding_specs:"
_GROUPED_KEYS = ("axes", "groups")


@dataclass(frozen=True)
class DimLayout:
    """How one dimension is split: over which axes, and in how many groups.

    With several `groups`, the dimension is first divided into that many equal ranges, and each is
    split over the axes. So with `{axes: model, groups: 3}`, a device holds matching slices of Q, K
    and V in a fused projection.
    """

    axes: Axes = ()
    groups: int = 1

    def to_json(self) -> Any:
        if not self.axes:
            return None
        axes = self.axes[0] if len(self.axes) == 1 else list(self.axes)
        return {"axes": axes, "groups": self.groups} if self.groups > 1 else axes

    def __str__(self) -> str:
        if not self.axes:
            return "null"
        axes = self.axes[0] if len(self.axes) == 1 else f"[{', '.join(self.axes)}]"
        return f"{{axes: {axes}, groups: {self.groups}}}" if self.groups > 1 else axes

    def ranges(self, size: int, mesh: Mesh, device: int) -> list[range]:
        """The indices that a device holds, as one range for each group."""
        group_size = size // self.groups
        block_size = -(-group_size // mesh.ways(self.axes))  # rounded up
        start = min(mesh.index(device, self.axes) * block_size, group_size)
        stop = min(start + block_size, group_size)
        offsets = (group * group_size for group in range(self.groups))
        return [range(offset + start, offset + stop) for offset in offsets]


@dataclass(frozen=True)
class Layout:
    """How each dimension of a tensor is split, as in `[data, null]`; like a JAX `PartitionSpec`.

    The tensor is replicated along the axes that the layout does not name.
    """

    dims: tuple[DimLayout, ...] = ()
    # The position of `...`, which stands for any number of unsplit dimensions.
    ellipsis: int | None = None

    @classmethod
    def parse(cls, written: Any) -> Layout:
        """Read a layout as a spec holds it: a list, `replicated`, or a DTensor layout string."""
        if _means_unsplit(written) or _is_word(written, "replicated"):
            return cls(ellipsis=0)
        if isinstance(written, str) and written.strip().startswith(_DTENSOR_PREFIX):
            written = _dtensor_entries(written)
        if not isinstance(written, (list, tuple)):
            raise InputError(
                f"{written!r} is not a layout: write one entry per dimension, as in [data, null]"
            )
        entries = [_ELLIPSIS if entry is Ellipsis else entry for entry in written]
        if entries.count(_ELLIPSIS) > 1:
            raise InputError("a layout may hold ... only once")
        dims = tuple(_parse_dim(entry) for entry in entries if entry != _ELLIPSIS)
        layout = cls(dims, entries.index(_ELLIPSIS) if _ELLIPSIS in entries else None)
        for axis in layout.axes:
            if layout.axes.count(axis) > 1:
                raise InputError(
                    f"axis {axis!r} is used twice in {layout}; an axis can split only one dimension"
                )
        return layout

    @property
    def axes(self) -> Axes:
        return tuple(axis for dim_layout in self.dims for axis in dim_layout.axes)

    def dim_of(self, axis: str) -> int:
        """The position of the entry that has an axis."""
        return next(dim for dim, dim_layout in enumerate(self.dims) if axis in dim_layout.axes)

    def check_axes(self, mesh: Mesh) -> None:
        for axis in self.axes:
            if axis not in mesh:
                raise InputError(f"unknown axis {axis!r}: the mesh is {mesh}.{nearest(axis, mesh)}")

    def for_shape(self, shape: Sequence[int | None]) -> Layout:
        """This layout with its `...` expanded to fit a shape, in which None is a dynamic size.

        Raises InputError if the layout does not suit the shape.
        """
        missing = len(shape) - len(self.dims)
        if missing < 0 or (missing > 0 and self.ellipsis is None):
            shown = ", ".join("?" if size is None else str(size) for size in shape)
            raise InputError(
                f"{self} has rank {len(self.dims)}, but the shape [{shown}] has rank {len(shape)}"
            )
        gap = self.ellipsis or 0
        dims = self.dims[:gap] + (DimLayout(),) * missing + self.dims[gap:]
        for dim_layout, size in zip(dims, shape, strict=True):
            _check_groups(dim_layout.groups, size)
        return Layout(dims)

    def local_shape(self, shape: Sequence[int], mesh: Mesh, device: int) -> tuple[int, ...]:
        """The shape of one device's block of a tensor with this global shape."""
        return tuple(
            sum(map(len, dim_layout.ranges(size, mesh, device)))
            for dim_layout, size in zip(self.for_shape(shape).dims, shape, strict=True)
        )

    def block(self, array: NDArray[Any], mesh: Mesh, device: int) -> NDArray[Any]:
        """One device's block of a global array."""
        for dim, dim_layout in enumerate(self.for_shape(array.shape).dims):
            leading = (slice(None),) * dim
            ranges = dim_layout.ranges(array.shape[dim], mesh, device)
            slices = [array[(*leading, slice(held.start, held.stop))] for held in ranges]
            array = slices[0] if len(slices) == 1 else np.concatenate(slices, dim)
        return array

    def block_key(self, name: str, mesh: Mesh, device: int) -> str:
        """The key of one device's block of a weight in an expanded model's checkpoint."""
        return f"{name}/block_{mesh.index(device, self.axes)}"

    def to_json(self) -> list[Any]:
        return self._with_ellipsis([dim_layout.to_json() for dim_layout in self.dims])

    def __str__(self) -> str:
        entries = self._with_ellipsis([str(dim_layout) for dim_layout in self.dims])
        return f"[{', '.join(entries)}]"

    def _with_ellipsis(self, entries: list[Any]) -> list[Any]:
        if self.ellipsis is None:
            return entries
        return [*entries[: self.ellipsis], _ELLIPSIS, *entries[self.ellipsis :]]


def _check_groups(groups: int, size: int | None) -> None:
    if groups <= 1:
        return
    if size is None:
        raise InputError(f"{groups} groups do not divide a dynamic size; fix it under `shapes`")
    if size % groups:
        raise InputError(f"{groups} groups do not divide the size {size}")


def _is_word(entry: Any, *words: str) -> bool:
    return isinstance(entry, str) and entry.lower() in words


def _means_unsplit(entry: Any) -> bool:
    return entry is None or _is_word(entry, *_UNSPLIT_WORDS)


def _dtensor_entries(text: str) -> list[str]:
    """The entries of a string such as `sharding_specs:x,unsharded, mesh:...`."""
    listed = text.strip().removeprefix(_DTENSOR_PREFIX).partition("mesh:")[0]
    return [entry.strip() for entry in listed.split(",") if entry.strip()]


def _parse_dim(entry: Any) -> DimLayout:
    if not isinstance(entry, dict):
        return DimLayout(_parse_axes(entry))
    for key in entry:
        if key not in _GROUPED_KEYS:
            raise InputError(f"unknown key {key!r} in a layout.{nearest(str(key), _GROUPED_KEYS)}")
    groups = entry.get("groups", 1)
    is_count = isinstance(groups, int) and not isinstance(groups, bool) and groups >= 1
    if "axes" not in entry or not is_count:
        raise InputError(
            "a grouped dimension needs axes and a whole number of groups, "
            "as in {axes: model, groups: 3}"
        )
    axes = _parse_axes(entry["axes"])
    return DimLayout(axes, groups) if axes else DimLayout()


def _parse_axes(entry: Any) -> Axes:
    if _means_unsplit(entry):
        return ()
    names = entry if isinstance(entry, (list, tuple)) else [entry]
    for name in names:
        if not isinstance(name, str) or _is_word(name, *_UNSPLIT_WORDS, _ELLIPSIS):
            raise InputError(
                f"{entry!r} is not an axis: write an axis name, a list of them, or null"
            )
    return tuple(names)
