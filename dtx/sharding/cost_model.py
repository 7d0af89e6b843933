"""Counting elements, for all devices at once, at a sample of the dynamic sizes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.ir.dims import Dim, Sample, Shape, Share, Symbol, evaluate, substitute
from dtx.ir.graph import Node
from dtx.sharding.mesh import MICRO, Axes, Mesh
from dtx.sharding.place import Place
from dtx.sharding.ranges import Need, need_of
from dtx.sharding.tensor_sharding import Sharding, Split, Splits, axes_of, evenly

PerDevice = NDArray[np.int64]


class CostModel:
    """Measures blocks and transfers. Results are cached and must not be changed."""

    def __init__(
        self,
        mesh: Mesh,
        sample: Sample,
        amounts: Mapping[str, int] | None = None,
        runs: Mapping[Node, Sequence[float]] | None = None,
        decides: bool = False,
    ) -> None:
        """One that `decides` between layouts counts what micro-batches exchange too, since they then cannot overlap."""
        self.mesh, self.sample, self._decides = mesh, sample, decides
        self.real = (
            np.arange(mesh.devices) % (mesh if decides else mesh.real).devices
        )  # the device behind each number
        self.amounts = (
            amounts or {}
        )  # by name: the items of a list, or the elements of a tensor of unknown rank
        self.runs = (
            runs or {}
        )  # of each region, when its loop or branch runs once. A branch may have none.
        self._places = dict(
            zip(mesh, np.indices(tuple(mesh.values())).reshape(len(mesh), -1), strict=True)
        )
        self._sizes: dict[Dim, int] = {}
        self._counts: dict[tuple[Any, ...], PerDevice] = {}
        self._masks: dict[Place, NDArray[np.bool_]] = {}
        self._overlap = functools.lru_cache(maxsize=16)(
            self._count_overlap
        )  # These grow with the devices squared.

    def size(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if dim not in self._sizes:
            self._sizes[dim] = evaluate(substitute(dim, self._number), {})
        return self._sizes[dim]

    def shape(self, shape: Shape) -> list[int]:
        """A size that comes out negative, as for a sample that the model would reject, counts as 0."""
        return [max(self.size(size), 0) for size in shape]

    def _number(self, symbol: Symbol) -> Dim:
        """The length of a list that is stacked to be moved has no symbol until then."""
        if isinstance(symbol, Share):
            return self.size(evenly(symbol))
        if symbol.count and symbol not in self.sample:
            return self.size(symbol.count.usual)
        return self.sample.get(symbol, self.amounts.get(symbol.anchor.name, symbol.dim))

    def zeros(self) -> PerDevice:
        return np.zeros(self.mesh.devices, np.int64)

    def crossing(self, axes: Axes) -> Axes:
        """Those along which data has to move."""
        return axes if self._decides else tuple(axis for axis in axes if axis != MICRO)

    def folded(self, amounts: NDArray[Any]) -> NDArray[Any]:
        """For each real device, the sum over its micro-batches."""
        return amounts.reshape(self.mesh.micro_batches, -1).sum(0)  # type: ignore[no-any-return]

    def within(self, place: Place) -> NDArray[np.bool_]:
        if place not in self._masks:
            self._masks[place] = np.equal(place.holders(self.mesh), np.arange(self.mesh.devices))
        return self._masks[place]

    def index(self, axes: Axes) -> PerDevice:
        """Each device's place along these axes."""
        index = self.zeros()
        for axis in axes:
            index = index * self.mesh[axis] + self._places[axis]
        return index

    def elements(
        self, shape: Shape, sharding: Sharding, needs: Mapping[int, Need] | None = None
    ) -> PerDevice:
        """How many elements each device holds. `needs` overrides the sharding of some dimensions."""
        key = (shape, sharding.dims, *(needs or {}).items())
        if key not in self._counts:
            counts = self.zeros() + 1
            for dim, (size, splits) in enumerate(zip(shape, sharding.dims, strict=True)):
                need = needs.get(dim) if needs else None
                counts = counts * (
                    self._local_sizes(splits, size) if need is None else self._needed_sizes(need)
                )
            self._counts[key] = counts
        return self._counts[key]

    def relayout(
        self, shape: Shape, source: Sharding, target: Sharding, summed: Axes = ()
    ) -> PerDevice:
        """Elements that each device sends so that all hold `target`, from every partner along `summed`."""
        key = (shape, source.dims, target.dims, summed)
        if min(map(self.size, shape), default=1) <= 0:
            return self.zeros()
        if key not in self._counts:
            self._counts[key] = self.exchange(
                shape, source, self.changes(shape, source, target), summed
            )
        return self._counts[key]

    def changes(self, shape: Shape, source: Sharding, target: Sharding) -> dict[int, Need]:
        triples = enumerate(zip(shape, source.dims, target.dims, strict=True))
        return {
            dim: self._need(wanted, size) for dim, (size, held, wanted) in triples if held != wanted
        }

    def exchange(
        self, shape: Shape, source: Sharding, needs: Mapping[int, Need], summed: Axes = ()
    ) -> PerDevice:
        """Elements that each device sends so that every device gets the indices that it needs.

        A device is served by those that agree with it on every axis that does not split a changed
        dimension. The sum over a sender's receivers then factors into one sum for each dimension.
        """
        if min(map(self.size, shape), default=1) <= 0:
            return self.zeros()
        varying, base = self._untouched(shape, source, needs, summed)
        supplied = base * self.mesh.ways(
            varying.difference(*(need.axes for need in needs.values()))
        )
        kept = base
        for dim, need in needs.items():
            held = self._need(source.dims[dim], shape[dim])
            overlap = self._overlap(held, need)
            sender = self.index(held.axes)
            kept = kept * overlap[sender, self.index(need.axes)]
            table = overlap.reshape(-1, *(self.mesh[axis] for axis in need.axes))
            table = table.sum(tuple(at + 1 for at, axis in enumerate(need.axes) if axis in varying))
            supplied = (
                supplied
                * table[
                    (sender, *(self._places[axis] for axis in need.axes if axis not in varying))
                ]
            )
        return supplied - kept

    def between(
        self,
        shape: Shape,
        source: Sharding,
        needs: Mapping[int, Need],
        summed: Axes,
        held: Place,
        wanted: Place,
    ) -> PerDevice:
        """As `exchange`, where only some devices hold the tensor or want it. It looks at every pair of devices."""
        sent, receivers = self.zeros(), np.flatnonzero(self.within(wanted))
        if min(map(self.size, shape), default=1) <= 0:
            return sent
        varying, base = self._untouched(shape, source, needs, summed)
        group, senders = (
            self.index(tuple(a for a in self.mesh if a not in varying)),
            np.array(held.holders(self.mesh)),
        )
        pairs = (group[:, None] == group[receivers]) & (
            self.real[senders, None] != self.real[receivers]
        )
        amounts = pairs * base[receivers]
        for dim, need in needs.items():
            own = self._need(source.dims[dim], shape[dim])
            amounts *= self._overlap(own, need)[
                np.ix_(self.index(own.axes), self.index(need.axes)[receivers])
            ]
        np.add.at(sent, senders, amounts.sum(1))
        return sent

    def _untouched(
        self, shape: Shape, source: Sharding, needs: Mapping[int, Need], summed: Axes
    ) -> tuple[set[str], PerDevice]:
        """The axes along which a device's senders differ from it, and its elements in the dimensions that stay."""
        varying = {*summed, *(axis for dim in needs for axis in axes_of(source.dims[dim]))}
        sizes = tuple(1 if dim in needs else size for dim, size in enumerate(shape))
        return varying, self.elements(
            sizes, Sharding(tuple(() if d in needs else c for d, c in enumerate(source.dims)))
        )

    def _need(self, splits: Splits, size: Dim) -> Need:
        # A part of size 0 leaves the whole dimension empty, whatever stands for it.
        sampled = tuple(
            Split(split.axes, self.size(split.outer) or 1, self.size(split.inner) or 1)
            for split in splits
        )
        return need_of(sampled, self.size(size), self.mesh)

    def _local_sizes(self, splits: Splits, size: Dim) -> PerDevice | int:
        whole = max(self.size(size), 0)
        sizes: Any = whole
        for split in splits if whole else ():
            extent = max(whole // max(self.size(split.outer) * self.size(split.inner), 1), 1)
            step = -(-extent // self.mesh.ways(split.axes))
            sizes = sizes // extent * np.clip(extent - self.index(split.axes) * step, 0, step)
        return sizes  # type: ignore[no-any-return]

    def _needed_sizes(self, need: Need) -> PerDevice:
        sizes = np.array(
            [sum(max(self.size(run.count), 0) for run in runs) for runs in need.runs], np.int64
        )
        return sizes[self.index(need.axes)]

    def _columns(self, need: Need) -> Sequence[NDArray[np.int64]]:
        rows = [
            (self.size(run.start), self.size(run.count), run.step, block)
            for block, runs in enumerate(need.runs)
            for run in runs
        ]
        return list(np.array(rows, np.int64).reshape(-1, 4).T)

    def _count_overlap(self, held: Need, need: Need) -> NDArray[np.int64]:
        """For each holding block and each needing block, the indices that they have in common."""
        low, length, _, holder = (column[:, None] for column in self._columns(held))
        start, count, step, needer = self._columns(need)
        start, step = np.minimum(start, start + (count - 1) * step), np.abs(step)
        offsets = (
            end - start if step.max(initial=1) == 1 else -((start - end) // step)
            for end in (low, low + length)
        )
        first, last = (np.clip(offset, 0, np.maximum(count, 0)) for offset in offsets)
        cells = (holder * len(need.runs) + needer).ravel()
        table = np.bincount(cells, (last - first).ravel(), len(held.runs) * len(need.runs))
        return table.astype(np.int64).reshape(len(held.runs), len(need.runs))
