"""The cost model's arithmetic: how many elements each device holds, and how many it sends."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.ir.dims import Dim, Sample, Shape, Share, Symbol, evaluate, substitute
from dtx.ir.graph import Node
from dtx.ir.tile_sizes import TileSize
from dtx.sharding.mesh import MICRO, Axes, Mesh
from dtx.sharding.place import Place
from dtx.sharding.ranges import BlockIndices, block_indices
from dtx.sharding.tensor_sharding import Sharding, Split, Splits, axes_of, even_share

PerDevice = NDArray[np.int64]  # one number for each device of the mesh


class CostModel:
    """Counts the elements of blocks and transfers, with a number in place of each dynamic size.

    Every count is computed for all devices at once, so that large meshes stay cheap. For example,
    gathering a vector of 5 from 2 devices sends `[3, 2]`. Callers must not change the arrays that
    they get, since those are cached.
    """

    def __init__(
        self,
        mesh: Mesh,
        sample: Sample,
        item_counts: Mapping[str, int] | None = None,
        region_runs: Mapping[Node, Sequence[float]] | None = None,
        chooses_layouts: bool = False,
    ) -> None:
        """A cost model that chooses between layouts treats micro-batches as separate devices.

        What one device's micro-batches exchange sends nothing, but it keeps them from overlapping,
        and so should count against a layout.
        """
        self.mesh = mesh
        self.sample = sample  # the number that stands for each dynamic size
        self._chooses_layouts = chooses_layouts
        # For each device number, the physical device behind it.
        physical_devices = mesh.devices if chooses_layouts else mesh.physical.devices
        self.physical_device = np.arange(mesh.devices) % physical_devices
        # By a tensor's name: the items of a list, or the elements of a tensor of unknown rank.
        self.item_counts = item_counts or {}
        # How often each region runs when its loop or branch runs once. A branch may be missing.
        self.region_runs = region_runs or {}

        grid = np.indices(tuple(mesh.values())).reshape(len(mesh), -1)
        self._coordinates = dict(zip(mesh, grid, strict=True))
        self._sizes: dict[Dim, int] = {}
        self._counts: dict[tuple[Any, ...], PerDevice] = {}
        self._masks: dict[Place, NDArray[np.bool_]] = {}
        # Few are kept, since each table grows with the square of the number of devices.
        self._overlap = functools.lru_cache(maxsize=16)(self._count_overlap)

    # Numbers for symbolic sizes.

    def size(self, dim: Dim) -> int:
        """The number that a size has in the sample."""
        if isinstance(dim, int):
            return dim
        if dim not in self._sizes:
            self._sizes[dim] = evaluate(substitute(dim, self._symbol_value), {})
        return self._sizes[dim]

    def shape(self, shape: Shape) -> list[int]:
        """A shape in the sample. A negative size, from a sample that the model rejects, is 0."""
        return [max(self.size(size), 0) for size in shape]

    def _symbol_value(self, symbol: Symbol) -> Dim:
        if isinstance(symbol, Share):
            return self.size(even_share(symbol))
        if isinstance(symbol, TileSize):
            return symbol.usual
        if symbol in self.sample:
            return self.sample[symbol]
        if symbol.count:
            return self.size(symbol.count.usual)
        # The length of a list gets its symbol only when the list is stacked to be moved, which is
        # too late for the sample.
        return self.item_counts.get(symbol.anchor.name, symbol.dim)

    def _is_empty(self, shape: Shape) -> bool:
        return min(map(self.size, shape), default=1) <= 0

    # Arrays with an element for each device.

    def zeros(self) -> PerDevice:
        return np.zeros(self.mesh.devices, np.int64)

    def communicating_axes(self, axes: Axes) -> Axes:
        """Those of these axes along which a transfer counts as communication."""
        if self._chooses_layouts:
            return axes
        return tuple(axis for axis in axes if axis != MICRO)

    def sum_micro_batches(self, amounts: NDArray[Any]) -> NDArray[Any]:
        """For each physical device, the sum over its micro-batches."""
        by_micro_batch = amounts.reshape(self.mesh.micro_batches, -1)
        return by_micro_batch.sum(0)  # type: ignore[no-any-return]

    def member_mask(self, place: Place) -> NDArray[np.bool_]:
        """For each device, whether it is a member of the place."""
        if place not in self._masks:
            self._masks[place] = np.equal(
                place.nearest_members(self.mesh), np.arange(self.mesh.devices)
            )
        return self._masks[place]

    def index(self, axes: Axes) -> PerDevice:
        """Each device's index along these axes, as `Mesh.index` gives it for one."""
        index = self.zeros()
        for axis in axes:
            index = index * self.mesh[axis] + self._coordinates[axis]
        return index

    # What devices hold.

    def local_elements(
        self, shape: Shape, sharding: Sharding, needs: Mapping[int, BlockIndices] | None = None
    ) -> PerDevice:
        """How many elements each device holds. `needs` overrides the splits of some dimensions."""
        needs = needs or {}
        key = (shape, sharding.dims, *needs.items())
        if key not in self._counts:
            counts = self.zeros() + 1
            for dim, (size, splits) in enumerate(zip(shape, sharding.dims, strict=True)):
                if dim in needs:
                    counts = counts * self._needed_sizes(needs[dim])
                else:
                    counts = counts * self._local_sizes(splits, size)
            self._counts[key] = counts
        return self._counts[key]

    def _local_sizes(self, splits: Splits, size: Dim) -> PerDevice | int:
        """Each device's length of one dimension, as `local_size` gives it for one."""
        global_size = self.size(size)
        if global_size <= 0:
            return 0
        sizes: Any = global_size
        for split in splits:
            outer_times_inner = max(self.size(split.outer) * self.size(split.inner), 1)
            extent = max(global_size // outer_times_inner, 1)
            sizes = sizes // extent * self.block_sizes(extent, split.axes)
        return sizes  # type: ignore[no-any-return]

    def block_sizes(self, size: PerDevice | int, axes: Axes) -> PerDevice:
        """The length of each device's block, where the block rule splits `size` over these axes."""
        block_size = -(-size // self.mesh.ways(axes))  # rounded up
        sizes: PerDevice = np.clip(size - self.index(axes) * block_size, 0, block_size)
        return sizes

    def _needed_sizes(self, need: BlockIndices) -> PerDevice:
        by_block = [sum(max(self.size(run.count), 0) for run in runs) for runs in need.runs]
        return np.array(by_block, np.int64)[self.index(need.axes)]

    # What devices send. A device is sent only the elements that it lacks. Along the axes `summed`,
    # devices hold partial results, so a receiver needs each element from every one of them.

    def sent_by_relayout(
        self, shape: Shape, source: Sharding, target: Sharding, summed: Axes = ()
    ) -> PerDevice:
        """How many elements each device sends to change a tensor's sharding."""
        if self._is_empty(shape):
            return self.zeros()
        key = (shape, source.dims, target.dims, summed)
        if key not in self._counts:
            needs = self.relayout_needs(shape, source, target)
            self._counts[key] = self.sent_by_exchange(shape, source, needs, summed)
        return self._counts[key]

    def relayout_needs(
        self, shape: Shape, source: Sharding, target: Sharding
    ) -> dict[int, BlockIndices]:
        """For each dimension whose splits change, the indices of the new blocks in the sample."""
        return {
            dim: self._sampled_indices(new, size)
            for dim, (size, old, new) in enumerate(
                zip(shape, source.dims, target.dims, strict=True)
            )
            if old != new
        }

    def sent_by_exchange(
        self, shape: Shape, source: Sharding, needs: Mapping[int, BlockIndices], summed: Axes = ()
    ) -> PerDevice:
        """How many elements each device sends so that every device gets the indices that it needs.

        A device is served by its group: the devices that differ from it only along the summed axes
        and those that split a changed dimension. A sender's total over its group factors into one
        sum for each dimension, so no table of all pairs of devices is needed.
        """
        if self._is_empty(shape):
            return self.zeros()
        group_axes = _group_axes(source, needs, summed)
        unchanged = self._elements_of_unchanged_dims(shape, source, needs)
        # Receivers that differ only along these axes all need the same indices.
        replica_axes = group_axes.difference(*(need.axes for need in needs.values()))
        supplied = unchanged * self.mesh.ways(replica_axes)  # to the whole group, itself included
        kept = unchanged  # supplied to itself
        for dim, need in needs.items():
            held = self._sampled_indices(source.dims[dim], shape[dim])
            overlap = self._overlap(held, need)
            held_block = self.index(held.axes)
            kept = kept * overlap[held_block, self.index(need.axes)]
            supplied = supplied * self._sum_over_group(overlap, held_block, need.axes, group_axes)
        return supplied - kept

    def _sum_over_group(
        self, overlap: NDArray[np.int64], held_block: PerDevice, axes: Axes, group_axes: set[str]
    ) -> PerDevice:
        """For each sender, its overlap with all the needed blocks, along `axes`, in its group."""
        by_coordinate = overlap.reshape(-1, *(self.mesh[axis] for axis in axes))
        within_group = tuple(dim for dim, axis in enumerate(axes, start=1) if axis in group_axes)
        own_group = (self._coordinates[axis] for axis in axes if axis not in group_axes)
        sums: PerDevice = by_coordinate.sum(within_group)[(held_block, *own_group)]
        return sums

    def sent_between_places(
        self,
        shape: Shape,
        source: Sharding,
        needs: Mapping[int, BlockIndices],
        summed: Axes,
        held: Place,
        wanted: Place,
    ) -> PerDevice:
        """What each device sends in an exchange from the place `held` to the place `wanted`.

        This is slower than an exchange among all devices, since it looks at every pair of them.
        """
        sent = self.zeros()
        if self._is_empty(shape):
            return sent
        # The tables have a row for each device, and a column for each receiver. The block of a
        # row's device is sent by its nearest member of `held`.
        senders = np.array(held.nearest_members(self.mesh))
        receivers = np.flatnonzero(self.member_mask(wanted))
        group_axes = _group_axes(source, needs, summed)
        group = self.index(tuple(axis for axis in self.mesh if axis not in group_axes))
        in_same_group = group[:, None] == group[receivers]
        is_remote = self.physical_device[senders, None] != self.physical_device[receivers]
        unchanged = self._elements_of_unchanged_dims(shape, source, needs)
        amounts = (in_same_group & is_remote) * unchanged[receivers]
        for dim, need in needs.items():
            holding = self._sampled_indices(source.dims[dim], shape[dim])
            block_pairs = np.ix_(self.index(holding.axes), self.index(need.axes)[receivers])
            amounts *= self._overlap(holding, need)[block_pairs]
        np.add.at(sent, senders, amounts.sum(1))
        return sent

    def _elements_of_unchanged_dims(
        self, shape: Shape, source: Sharding, needs: Mapping[int, BlockIndices]
    ) -> PerDevice:
        """The product of each device's local sizes of the dimensions that are not in `needs`."""
        sizes = tuple(1 if dim in needs else size for dim, size in enumerate(shape))
        dims = tuple(() if dim in needs else splits for dim, splits in enumerate(source.dims))
        return self.local_elements(sizes, Sharding(dims))

    def _sampled_indices(self, splits: Splits, size: Dim) -> BlockIndices:
        """The indices that each block holds of a dimension, in the sample."""
        # An outer or inner size of 0 leaves the dimension empty, so 1 serves as well in its place.
        sampled = tuple(
            Split(split.axes, self.size(split.outer) or 1, self.size(split.inner) or 1)
            for split in splits
        )
        return block_indices(sampled, self.size(size), self.mesh)

    def _run_table(self, need: BlockIndices) -> NDArray[np.int64]:
        """A column for each run, and the four rows start, count, step and block."""
        runs = [
            (self.size(run.start), self.size(run.count), run.step, block)
            for block, block_runs in enumerate(need.runs)
            for run in block_runs
        ]
        return np.array(runs, np.int64).reshape(-1, 4).T

    def _count_overlap(self, held: BlockIndices, need: BlockIndices) -> NDArray[np.int64]:
        """How many indices each block of `held` (a row) shares with each of `need` (a column)."""
        held_start, held_count, _, held_block = self._run_table(held)[:, :, None]
        start, count, step, needed_block = self._run_table(need)
        # Order does not matter here, so reverse the runs that descend.
        start = np.minimum(start, start + (count - 1) * step)
        step = np.abs(step)
        is_strided = step.max(initial=1) != 1

        def needed_below(bound: NDArray[np.int64]) -> Any:
            steps = -((start - bound) // step) if is_strided else bound - start
            return np.clip(steps, 0, np.maximum(count, 0))

        shared = needed_below(held_start + held_count) - needed_below(held_start)
        # That is for each pair of runs. Add it up for each pair of blocks.
        rows, columns = len(held.runs), len(need.runs)
        cells = held_block * columns + needed_block
        table = np.bincount(cells.ravel(), weights=shared.ravel(), minlength=rows * columns)
        return table.astype(np.int64).reshape(rows, columns)


def _group_axes(source: Sharding, needs: Mapping[int, BlockIndices], summed: Axes) -> set[str]:
    """The axes along which the devices that serve a receiver may differ from it."""
    return {*summed, *(axis for dim in needs for axis in axes_of(source.dims[dim]))}
