"""The grid of devices."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping

from dtx import bounds
from dtx.errors import InputError

Axes = tuple[str, ...]
_AXIS_NAME = re.compile(r"[^\W\d][\w-]*")
_RESERVED = ("null", "none", "unsharded", "replicated")
MICRO = "(micro)"  # the axis of micro-batches. No spec can name it.


class Mesh(Mapping[str, int]):
    """Named axes and their sizes. Devices are numbered row-major over the axes.

    Micro-batches are one more axis, the first, all of whose indices lie on one device. Each pair of a micro-batch and
    a device then has a number, and those of the first micro-batch are the numbers of the `real` devices.
    """

    def __init__(self, sizes: Mapping[str, int], micro_batches: int = 1) -> None:
        _check(dict(sizes), micro_batches)
        self._sizes = {MICRO: micro_batches, **sizes} if micro_batches > 1 else dict(sizes)
        self.micro_batches = micro_batches
        self.real: Mesh = Mesh(sizes) if micro_batches > 1 else self
        self.devices = math.prod(self._sizes.values())
        lengths = list(self._sizes.values())
        self._strides = {axis: math.prod(lengths[at + 1 :]) for at, axis in enumerate(self._sizes)}

    @classmethod
    def parse(cls, text: str) -> Mesh:
        """Read `data=2,model=4`, or one of DTensor's mesh strings."""
        axes = text.split("|")[1] if "|" in text else text
        sizes: dict[str, int] = {}
        for item in axes.split(","):
            axis, _, size = (part.strip() for part in item.partition("="))
            if not re.fullmatch(r"[0-9]{1,18}", size):
                raise InputError(
                    f"bad mesh {text!r}: write each axis as NAME=SIZE, as in data=2,model=4"
                )
            if axis in sizes:
                raise InputError(f"bad mesh {text!r}: axis {axis!r} is given twice")
            sizes[axis] = int(size)
        return cls(sizes)

    def __getitem__(self, axis: str) -> int:
        return self._sizes[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and list(self.items()) == list(other.items())

    def __hash__(self) -> int:
        return hash(tuple(self._sizes.items()))

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self.items())

    def __repr__(self) -> str:
        return f"Mesh({self._sizes!r})"

    def ways(self, axes: Iterable[str]) -> int:
        """Into how many blocks these axes split a dimension."""
        return math.prod(self._sizes[axis] for axis in axes)

    def ordered(self, axes: Iterable[str]) -> Axes:
        chosen = set(axes)
        return tuple(axis for axis in self._sizes if axis in chosen)

    def index(self, device: int, axes: Axes) -> int:
        """The device's place along these axes, the first being major."""
        index = 0
        for axis in axes:
            index = index * self._sizes[axis] + device // self._strides[axis] % self._sizes[axis]
        return index

    def moved(self, device: int, axes: Axes, index: int) -> int:
        """The device that has `index` along these axes, and agrees with `device` on the others."""
        for axis in reversed(axes):
            index, place = divmod(index, self._sizes[axis])
            device += (place - self.index(device, (axis,))) * self._strides[axis]
        return device

    def groups(self, axes: Axes, among: Iterable[int] | None = None) -> list[list[int]]:
        """The sets of devices that differ only along these axes, each in block order."""
        leaders = (
            each
            for each in (range(self.devices) if among is None else among)
            if self.index(each, axes) == 0
        )
        return [
            [self.moved(leader, axes, index) for index in range(self.ways(axes))]
            for leader in leaders
        ]


def _check(sizes: dict[str, int], micro_batches: int) -> None:
    if not 0 < len(sizes) <= bounds.MAX_MESH_AXES:
        raise InputError(
            f"a mesh needs 1 to {bounds.MAX_MESH_AXES} axes, as in data=2,model=4; got {len(sizes)}"
        )
    for axis, size in sizes.items():
        if not isinstance(axis, str) or not _AXIS_NAME.fullmatch(axis) or axis.lower() in _RESERVED:
            raise InputError(
                f"bad mesh: {axis!r} cannot name an axis; use a word such as data or model"
            )
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise InputError(
                f"bad mesh: axis {axis!r} has size {size!r}; give a whole number, 1 or more"
            )
    if (devices := math.prod(sizes.values())) > bounds.MAX_DEVICES:
        raise InputError(f"the mesh has {devices:,} devices; the limit is {bounds.MAX_DEVICES:,}")
    if devices * micro_batches > bounds.MAX_DEVICES:
        raise InputError(
            f"{micro_batches:,} micro-batches on each of {devices:,} devices make {devices * micro_batches:,}; "
            f"the limit is {bounds.MAX_DEVICES:,}. Use fewer micro-batches."
        )
