"""Where tiles divide a tensor, and how that carries through labels and reshapes.

As with a `Split`, a dimension is viewed as [outer, extent, inner], and the extent is divided. Tiles
of a sequence thus survive `[B, S, D] -> [B*S, D]`, where they have the outer size B.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from dtx.ir import Dim, Shape, dims
from dtx.rules.factors import DimFactors
from dtx.sharding import Axes, IndexRun, Mesh, Splits, axes_of, contiguous_splits, unflatten_splits
from dtx.sharding.tensor_sharding import flatten_splits
from dtx.spmd import Label, Sharded


class CannotTile(Exception):
    """Raised where an op or a tensor cannot be divided as asked, and so stays in one piece."""


class TileAxis(NamedTuple):
    """A dimension of the inputs, and its number of tiles on each device."""

    dim: int
    tiles: int


class Extent(NamedTuple):
    """The factor of a tensor's dimension that tiles divide."""

    dim: int
    outer: Dim = 1
    inner: Dim = 1

    def size(self, shape: Shape) -> Dim:
        return _exact_quotient(shape[self.dim], self.outer * self.inner)


class LabelExtent(NamedTuple):
    """The factor of one of an op's labels that tiles divide."""

    label: Label
    outer: Dim = 1
    inner: Dim = 1


Extents: TypeAlias = Mapping[TileAxis, Extent]
LabelExtents: TypeAlias = Mapping[TileAxis, LabelExtent]


def _exact_quotient(size: Dim, divisor: Dim) -> Dim:
    if divisor in (1, size):  # These are nearly all cases, and long division is slow.
        return size if divisor == 1 else 1
    quotient = dims.quotient(size, divisor)
    if quotient is None:
        raise CannotTile("its tiles do not line up with its shape")
    return quotient


def on_label(tensor: Iterable[DimFactors], extent: Extent) -> LabelExtent | None:
    """The extent in terms of an op's labels, or None if the dimension has none.

    An extent that spans several labels becomes one of the first. Its tiles are then coarser, as
    those of a pixel shuffle's input are.
    """
    entry = next((entry for entry in tensor if entry.dim == extent.dim), None)
    if entry is None:
        return None
    for index in reversed(range(len(entry.labels))):
        outer = dims.quotient(extent.outer, dims.product(entry.sizes[:index]))
        if outer is None:
            continue
        remainder = dims.quotient(entry.sizes[index], outer)
        if remainder is None or remainder == 1:
            return None
        inner = dims.quotient(extent.inner, dims.product(entry.sizes[index + 1 :]))
        if inner is None or dims.quotient(remainder, inner) in (None, 1):
            inner = 1
        return LabelExtent(entry.labels[index], outer, inner)
    return None


def on_tensor(tensor: Iterable[DimFactors], extent: LabelExtent) -> Extent | None:
    """The extent in one of an op's tensors, or None if that lacks the label."""
    for dim, labels, sizes, _ in tensor:
        if extent.label in labels:
            index = labels.index(extent.label)
            outer = extent.outer * dims.product(sizes[:index])
            inner = extent.inner * dims.product(sizes[index + 1 :])
            return Extent(dim, outer, inner)
    return None


def extents_on(tensor: Sequence[DimFactors], labels: LabelExtents) -> dict[TileAxis, Extent]:
    found = {axis: on_tensor(tensor, extent) for axis, extent in labels.items()}
    return {axis: extent for axis, extent in found.items() if extent is not None}


def finer(first: Extent, second: Extent) -> Extent:
    """Of two extents that begin alike, the one in whose indices both can be counted."""
    if dims.quotient(first.inner, second.inner) is not None:
        return second
    _exact_quotient(second.inner, first.inner)
    return first


def rescaled(run: IndexRun, source: Extent, target: Extent) -> IndexRun:
    """The indices of `target` that cover a run of `source`. Only their inner sizes may differ."""
    if source == target:
        return run
    if finer(source, target) == target:
        factor = source.inner // target.inner
        return IndexRun(run.start * factor, run.count * factor)
    factor = target.inner // source.inner
    first = run.start // factor
    stop = (run.stop + factor - 1) // factor
    return IndexRun(first, (stop - first) * dims.minimum(run.count, 1))


class View:
    """A tensor reshaped so that each tiled extent is a dimension of its own.

    Raises CannotTile if the extents overlap, or cut across a split over the mesh.
    """

    def __init__(self, value: Sharded, extents: Extents, mesh: Mesh) -> None:
        self._value = value
        self._mesh = mesh
        self.dim_of: dict[TileAxis, int] = {}
        self._sizes: list[Dim] = []
        self._splits: list[Splits] = []
        # For each dimension of the tensor, the dimensions of the view that it is made of.
        self._groups: list[range] = []
        for dim in range(value.rank):
            self._add({axis: extent for axis, extent in extents.items() if extent.dim == dim})
        for axis, dim in self.dim_of.items():
            has_ranges = [split.outer for split in self._splits[dim]] == [1]
            if not (has_ranges or self.has_usual_blocks(axis)):
                raise CannotTile("its devices' blocks interleave")

    def _add(self, extents: Extents) -> None:
        """Adds the factors of the tensor's next dimension, which has these extents."""
        value = self._value
        dim = len(self._groups)
        start = len(self._sizes)

        def compare(first: TileAxis, second: TileAxis) -> int:
            is_major = dims.quotient(extents[second].outer, extents[first].outer) is not None
            return -1 if is_major else 1

        covered: Dim = 1
        for axis in sorted(extents, key=functools.cmp_to_key(compare)):
            extent = extents[axis]
            between = _exact_quotient(extent.outer, covered)
            if between != 1:
                self._sizes.append(between)
            self.dim_of[axis] = len(self._sizes)
            self._sizes.append(extent.size(value.dims))
            covered = extent.outer * self._sizes[-1]
        rest = _exact_quotient(value.dims[dim], covered)
        if rest != 1 or not extents:
            self._sizes.append(rest)
        self._groups.append(range(start, len(self._sizes)))

        if len(self._groups[-1]) == 1:
            self._splits.append(value.sharding.dims[dim])
            return
        splits, straddling = unflatten_splits(value.sharding.dims[dim], self._sizes[start:])
        if straddling:
            raise CannotTile("its tiles do not line up with its devices' blocks")
        self._splits += splits

    @property
    def rank(self) -> int:
        return len(self._sizes)

    def size(self, axis: TileAxis) -> Dim:
        return self._sizes[self.dim_of[axis]]

    def mesh_axes(self, axis: TileAxis) -> Axes:
        """The mesh axes that split a tiled extent."""
        return axes_of(self._splits[self.dim_of[axis]])

    def has_usual_blocks(self, axis: TileAxis) -> bool:
        """Whether the devices' ranges of an extent end where a plain split of its size does."""
        splits = self._splits[self.dim_of[axis]]
        return splits == contiguous_splits(splits, self.size(axis), self._mesh)

    def tensor(self, lengths: Mapping[TileAxis, Dim] | None = None) -> Sharded:
        """A new tensor in the view's shape, or in that of a tile with these lengths.

        A tile is a range of global indices, so the mesh no longer splits its extents.
        """
        sizes = list(self._sizes)
        splits = list(self._splits)
        for axis, length in (lengths or {}).items():
            sizes[self.dim_of[axis]] = length
            splits[self.dim_of[axis]] = ()
        return _like(self._value, sizes, splits)

    def tile(self, lengths: Mapping[TileAxis, Dim]) -> Sharded:
        """A new tensor for a tile with these lengths, in the tensor's own rank."""
        viewed = self.tensor(lengths)
        sizes = []
        splits = []
        for group in self._groups:
            factors = [viewed.dims[dim] for dim in group]
            sizes.append(dims.product(factors))
            splits.append(flatten_splits([viewed.sharding.dims[dim] for dim in group], factors))
        return _like(self._value, sizes, splits)


def have_same_tiles(first: Sharded, second: Sharded, extents: Extents, mesh: Mesh) -> bool:
    """Whether two shardings of a tensor differ only in where blocks end along these extents."""

    def layout_of_tiles(value: Sharded) -> object:
        view = View(value, extents, mesh)
        return view.tensor(dict.fromkeys(extents, 1)).sharding, list(map(view.mesh_axes, extents))

    try:
        return layout_of_tiles(first) == layout_of_tiles(second)
    except CannotTile:
        return False


def _like(value: Sharded, sizes: Sequence[Dim], splits: Sequence[Splits]) -> Sharded:
    sharding = replace(value.sharding, dims=tuple(splits))
    return Sharded(
        value.name, value.dtype, tuple(sizes), value.producer, sharding=sharding, place=value.place
    )
