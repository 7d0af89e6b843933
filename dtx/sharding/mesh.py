"""The mesh: a grid of devices with named axes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping

from dtx import bounds
from dtx.errors import InputError

Axes = tuple[str, ...]  # names of mesh axes, major first
MICRO = "(micro)"  # The axis of micro-batches. No spec can name it.
# Stands beside a label's mesh axes where tiles divide it too. It is no axis of any mesh.
TILES = "<tiles>"
_AXIS_NAME = re.compile(r"[^\W\d][\w-]*")
_RESERVED_NAMES = ("null", "none", "unsharded", "replicated")


class Mesh(Mapping[str, int]):
    """Maps each axis's name to its size. Devices are numbered row-major over the axes.

    In `data=2,model=4`, device 6 has the index 1 along `data` and 2 along `model`.

    Micro-batches are modelled as one more axis, `MICRO`. It comes first, and all its indices lie on
    one physical device. A device number then stands for a pair of a micro-batch and a physical
    device. The numbers of the first micro-batch are also those of the mesh `physical`.
    """

    def __init__(self, sizes: Mapping[str, int], micro_batches: int = 1) -> None:
        _check_sizes(dict(sizes), micro_batches)
        self.micro_batches = micro_batches
        self._sizes = {MICRO: micro_batches, **sizes} if micro_batches > 1 else dict(sizes)
        self.physical: Mesh = Mesh(sizes) if micro_batches > 1 else self
        lengths = list(self._sizes.values())
        self.devices = math.prod(lengths)
        self._strides = {
            axis: math.prod(lengths[position + 1 :]) for position, axis in enumerate(self._sizes)
        }

    @classmethod
    def parse(cls, text: str) -> Mesh:
        """Read `data=2,model=4`, or a DTensor mesh string, whose second field lists the axes."""
        axes = text.split("|")[1] if "|" in text else text
        sizes: dict[str, int] = {}
        for item in axes.split(","):
            axis, _, size = (word.strip() for word in item.partition("="))
            if not re.fullmatch(r"[0-9]{1,18}", size):
                raise InputError(
                    f"bad mesh {text!r}: write each axis as NAME=SIZE, as in data=2,model=4"
                )
            if axis in sizes:
                raise InputError(f"bad mesh {text!r}: axis {axis!r} is given twice")
            sizes[axis] = int(size)
        return cls(sizes)

    def physical_device(self, device: int) -> int:
        """The number of a device in `physical`, whatever its micro-batch."""
        return device % self.physical.devices

    def __getitem__(self, axis: str) -> int:
        return self._sizes[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __eq__(self, other: object) -> bool:
        # Unlike with a dict, the order matters, since it decides the devices' numbers.
        return isinstance(other, Mapping) and list(self.items()) == list(other.items())

    def __hash__(self) -> int:
        return hash(tuple(self._sizes.items()))

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self.items())

    def __repr__(self) -> str:
        return f"Mesh({self._sizes!r})"

    def ways(self, axes: Iterable[str]) -> int:
        """How many ways these axes split a dimension: the product of their sizes."""
        return math.prod(self._sizes[axis] for axis in axes)

    def ordered(self, axes: Iterable[str]) -> Axes:
        """These axes in the mesh's order, each once."""
        chosen = set(axes)
        return tuple(axis for axis in self._sizes if axis in chosen)

    def index(self, device: int, axes: Axes) -> int:
        """The device's row-major index along these axes: which block it has of a split by them."""
        index = 0
        for axis in axes:
            coordinate = device // self._strides[axis] % self._sizes[axis]
            index = index * self._sizes[axis] + coordinate
        return index

    def peer(self, device: int, axes: Axes, index: int) -> int:
        """The device that has `index` along these axes, and agrees with `device` on the others."""
        for axis in reversed(axes):
            index, coordinate = divmod(index, self._sizes[axis])
            device += (coordinate - self.index(device, (axis,))) * self._strides[axis]
        return device

    def groups(self, axes: Axes, among: Iterable[int] | None = None) -> list[list[int]]:
        """The groups of devices that differ only along these axes, like XLA's replica groups.

        Each group is in block order. `among` keeps only the groups whose first device it lists.
        """
        candidates = range(self.devices) if among is None else among
        leaders = (device for device in candidates if self.index(device, axes) == 0)
        indices = range(self.ways(axes))
        return [[self.peer(leader, axes, index) for index in indices] for leader in leaders]


def _check_sizes(sizes: Mapping[str, int], micro_batches: int) -> None:
    if not 0 < len(sizes) <= bounds.MAX_MESH_AXES:
        raise InputError(
            f"a mesh needs 1 to {bounds.MAX_MESH_AXES} axes, as in data=2,model=4; got {len(sizes)}"
        )
    for axis, size in sizes.items():
        is_word = isinstance(axis, str) and _AXIS_NAME.fullmatch(axis)
        if not is_word or axis.lower() in _RESERVED_NAMES:
            raise InputError(
                f"bad mesh: {axis!r} cannot name an axis; use a word such as data or model"
            )
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise InputError(
                f"bad mesh: axis {axis!r} has size {size!r}; give a whole number, 1 or more"
            )
    devices = math.prod(sizes.values())
    if devices > bounds.MAX_DEVICES:
        raise InputError(f"the mesh has {devices:,} devices; the limit is {bounds.MAX_DEVICES:,}")
    if devices * micro_batches > bounds.MAX_DEVICES:
        raise InputError(
            f"{micro_batches:,} micro-batches on each of {devices:,} devices make "
            f"{devices * micro_batches:,}; the limit is {bounds.MAX_DEVICES:,}. "
            "Use fewer micro-batches."
        )
