"""How a tensor is spread over the mesh: a Layout bound to sizes, closed under reshaping.

A dimension is seen as (outer, extent, inner), and a Split splits the extent into blocks. So the batch
split of [B, S] is the Split (outer 1, inner S) of [B*S], and a sequence split is (outer B, inner 1).
A split that divides evenly is stored as one Split for each axis, whose extent is that axis's size. Then
equal placements compare equal, and [x] is visibly contained in [[x, y]].

The blocks of a count are in order too, but their sizes are symbols: each device has the entries that it made.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dtx.ir.dims import Dim, Shape, Share, as_symbol, ceil_divide, minimum, product, quotient
from dtx.sharding.layout import DimLayout, Layout
from dtx.sharding.mesh import MICRO, Axes, Mesh


class Reducer(enum.Enum):
    ADD = "Add"
    PICK = "Pick"  # a sum in which all parts of an element but one are -0.0, so that it is exact
    MUL = "Mul"
    MIN = "Min"
    MAX = "Max"
    ANY = "Any"
    ALL = "All"


@dataclass(frozen=True)
class Split:
    axes: Axes
    outer: Dim = 1
    inner: Dim = 1

    def extent(self, size: Dim) -> Dim:
        return size // (self.outer * self.inner)

    def precedes(self, other: Split, size: Dim) -> bool:
        """Whether this cut's extent lies within the other's outer part."""
        return quotient(other.outer * self.inner, size) is not None


Splits = tuple[Split, ...]  # of one dimension, major first


@dataclass(frozen=True)
class Sharding:
    dims: tuple[Splits, ...]
    pending: Axes = ()  # the tensor is still to be reduced over these axes
    reducer: Reducer | None = None

    @classmethod
    def replicated(cls, rank: int) -> Sharding:
        return cls(((),) * rank)

    @classmethod
    def of(cls, layout: Layout, shape: Shape, mesh: Mesh) -> Sharding:
        return cls(
            tuple(
                splits_of(split, size, mesh) for split, size in zip(layout.dims, shape, strict=True)
            )
        )

    @property
    def axes(self) -> Axes:
        return tuple(axis for splits in self.dims for split in splits for axis in split.axes)

    @property
    def is_replicated(self) -> bool:
        return not self.pending and not any(self.dims)

    @property
    def reduced(self) -> Sharding:
        return Sharding(self.dims) if self.pending else self

    def with_dim(self, dim: int, splits: Splits) -> Sharding:
        return replace(self, dims=(*self.dims[:dim], splits, *self.dims[dim + 1 :]))

    def contains(self, other: Sharding) -> bool:
        """Whether each device's block here includes its block under `other`."""
        return all(
            split in theirs
            for mine, theirs in zip(self.dims, other.dims, strict=True)
            for split in mine
        )

    def layout(self, shape: Shape, mesh: Mesh) -> Layout | None:
        """The same placement as a spec writes it, if a spec can."""
        splits = [
            dim_layout_of(splits, size, mesh) for splits, size in zip(self.dims, shape, strict=True)
        ]
        return None if None in splits else Layout(tuple(filter(None, splits)))

    def local_shape(self, shape: Shape, mesh: Mesh, device: int) -> Shape:
        return tuple(
            local_size(splits, size, mesh, device)
            for splits, size in zip(self.dims, shape, strict=True)
        )

    def describe(self, shape: Shape, mesh: Mesh) -> str:
        def entry(splits: Splits, size: Dim) -> str:
            if (split := dim_layout_of(splits, size, mesh)) is not None:
                return str(split)
            return " & ".join(
                f"{DimLayout(split.axes)} of ({split.outer}, {split.extent(size)}, {split.inner})"
                for split in splits
            )

        text = f"[{', '.join(entry(splits, size) for splits, size in zip(self.dims, shape, strict=True))}]"
        return (
            f"{text} pending {self.reducer.value}({', '.join(self.pending)})"
            if self.reducer
            else text
        )


def axes_of(splits: Splits) -> Axes:
    return tuple(axis for split in splits for axis in split.axes)


def without_micro_batches(splits: Splits) -> Splits:
    return tuple(
        replace(split, axes=axes)
        for split in splits
        if (axes := tuple(a for a in split.axes if a != MICRO))
    )


def splits_of(split: DimLayout, size: Dim, mesh: Mesh) -> Splits:
    axes = tuple(axis for axis in split.axes if mesh[axis] > 1)
    if not axes or size == 0:
        return ()
    block = quotient(size, split.groups * mesh.ways(axes))
    if block is None:
        return (Split(axes, split.groups),)
    return tuple(
        Split((axis,), split.groups * mesh.ways(axes[:at]), block * mesh.ways(axes[at + 1 :]))
        for at, axis in enumerate(axes)
    )


def dim_layout_of(splits: Splits, size: Dim, mesh: Mesh) -> DimLayout | None:
    if not splits:
        return DimLayout()
    if not isinstance(groups := splits[0].outer, int) or (groups > 1 and not isinstance(size, int)):
        return None
    split = DimLayout(axes_of(splits), groups)
    return split if splits_of(split, size, mesh) == splits else None


def contiguous(splits: Splits, size: Dim, mesh: Mesh) -> Splits:
    """The ordinary block split of a dimension of this size over the same axes."""
    return splits_of(DimLayout(axes_of(splits)), size, mesh)


def with_split(splits: Splits, split: Split, size: Dim) -> Splits | None:
    """`splits` and one more, or None if they overlap."""
    before = tuple(other for other in splits if other.precedes(split, size))
    after = splits[len(before) :]
    return (*before, split, *after) if all(split.precedes(other, size) for other in after) else None


def project(splits: Splits, sizes: Sequence[Dim]) -> tuple[list[Splits], Splits]:
    """The cuts of each part when a dimension is reshaped into `sizes`, and the cuts that straddle parts."""
    parts: list[Splits] = [() for _ in sizes]
    lost: Splits = ()
    for split in splits:
        fits = []
        for at in range(len(sizes)):
            outer, inner = (
                quotient(split.outer, product(sizes[:at])),
                quotient(split.inner, product(sizes[at + 1 :])),
            )
            if (
                outer is not None
                and inner is not None
                and quotient(sizes[at], outer * inner) is not None
            ):
                fits.append((at, Split(split.axes, outer, inner)))
        if fits:  # Only an extent of 1 fits in several places.
            at, own = min(fits, key=lambda fit: (fit[1].outer != 1, fit[1].inner != 1))
            parts[at] += (own,)
        else:
            lost += (split,)
    return parts, lost


def compose(parts: Sequence[Splits], sizes: Sequence[Dim]) -> Splits:
    """The cuts of the dimension into which parts of these sizes are merged."""
    return tuple(
        Split(split.axes, split.outer * product(sizes[:at]), split.inner * product(sizes[at + 1 :]))
        for at, splits in enumerate(parts)
        for split in splits
    )


def block_range(size: Dim, ways: int, index: int) -> tuple[Dim, Dim]:
    """Block `index` of `size` indices split `ways` ways."""
    if ways == 1 or not (symbol := as_symbol(size)) or not symbol.count:
        return even_range(size, ways, index)
    start = Share(symbol, ways, index, before=True).dim if index else 0
    return start, start + Share(symbol, ways, index).dim


def evenly(share: Share) -> Dim:
    """What a share is where its count was not made in that many blocks. Costs take every share to be so."""
    start, stop = even_range(share.total.dim, share.ways, share.block)
    return start if share.before else stop - start


def even_range(size: Dim, ways: int, index: int) -> tuple[Dim, Dim]:
    """By the block rule: the last blocks may be short or empty."""
    step = ceil_divide(size, ways)
    start = step * index if index <= 1 else minimum(step * index, size)
    stop = size if index == ways - 1 else step if index == 0 else minimum(step * (index + 1), size)
    return start, stop


@functools.lru_cache(maxsize=1 << 16)
def local_size(splits: Splits, size: Dim, mesh: Mesh, device: int) -> Dim:
    result = size
    for split in splits if size != 0 else ():
        extent = split.extent(size)
        start, stop = block_range(extent, mesh.ways(split.axes), mesh.index(device, split.axes))
        result = result // extent * (stop - start)
    return result
