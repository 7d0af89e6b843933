"""How a tensor is spread over the mesh: a Layout bound to sizes, closed under reshaping.

A dimension is seen as (outer, extent, inner), and a Cut splits the extent into blocks. So the batch
split of [B, S] is the Cut (outer 1, inner S) of [B*S], and a sequence split is (outer B, inner 1).
A split that divides evenly is stored as one Cut for each axis, whose extent is that axis's size. Then
equal placements compare equal, and [x] is visibly contained in [[x, y]].

The blocks of a count are in order too, but their sizes are symbols: each device has the entries that it made.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dtx.ir.dims import Dim, Shape, Share, as_symbol, ceil_divide, minimum, product, quotient
from dtx.sharding.layout import Layout, Split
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
class Cut:
    axes: Axes
    outer: Dim = 1
    inner: Dim = 1

    def extent(self, size: Dim) -> Dim:
        return size // (self.outer * self.inner)

    def precedes(self, other: Cut, size: Dim) -> bool:
        """Whether this cut's extent lies within the other's outer part."""
        return quotient(other.outer * self.inner, size) is not None


Cuts = tuple[Cut, ...]  # of one dimension, major first


@dataclass(frozen=True)
class Tiling:
    dims: tuple[Cuts, ...]
    pending: Axes = ()  # the tensor is still to be reduced over these axes
    reducer: Reducer | None = None

    @classmethod
    def whole(cls, rank: int) -> Tiling:
        return cls(((),) * rank)

    @classmethod
    def of(cls, layout: Layout, shape: Shape, mesh: Mesh) -> Tiling:
        return cls(tuple(cuts_of(split, size, mesh) for split, size in zip(layout.splits, shape, strict=True)))

    @property
    def axes(self) -> Axes:
        return tuple(axis for cuts in self.dims for cut in cuts for axis in cut.axes)

    @property
    def is_whole(self) -> bool:
        return not self.pending and not any(self.dims)

    @property
    def settled(self) -> Tiling:
        return Tiling(self.dims) if self.pending else self

    def with_dim(self, dim: int, cuts: Cuts) -> Tiling:
        return replace(self, dims=(*self.dims[:dim], cuts, *self.dims[dim + 1 :]))

    def contains(self, other: Tiling) -> bool:
        """Whether each device's block here includes its block under `other`."""
        return all(cut in theirs for mine, theirs in zip(self.dims, other.dims, strict=True) for cut in mine)

    def layout(self, shape: Shape, mesh: Mesh) -> Layout | None:
        """The same placement as a spec writes it, if a spec can."""
        splits = [split_of(cuts, size, mesh) for cuts, size in zip(self.dims, shape, strict=True)]
        return None if None in splits else Layout(tuple(filter(None, splits)))

    def local_shape(self, shape: Shape, mesh: Mesh, device: int) -> Shape:
        return tuple(local_size(cuts, size, mesh, device) for cuts, size in zip(self.dims, shape, strict=True))

    def describe(self, shape: Shape, mesh: Mesh) -> str:
        def entry(cuts: Cuts, size: Dim) -> str:
            if (split := split_of(cuts, size, mesh)) is not None:
                return str(split)
            return " & ".join(f"{Split(cut.axes)} of ({cut.outer}, {cut.extent(size)}, {cut.inner})" for cut in cuts)

        text = f"[{', '.join(entry(cuts, size) for cuts, size in zip(self.dims, shape, strict=True))}]"
        return f"{text} pending {self.reducer.value}({', '.join(self.pending)})" if self.reducer else text


def axes_of(cuts: Cuts) -> Axes:
    return tuple(axis for cut in cuts for axis in cut.axes)


def without_micro_batches(cuts: Cuts) -> Cuts:
    return tuple(replace(cut, axes=axes) for cut in cuts if (axes := tuple(a for a in cut.axes if a != MICRO)))


def cuts_of(split: Split, size: Dim, mesh: Mesh) -> Cuts:
    axes = tuple(axis for axis in split.axes if mesh[axis] > 1)
    if not axes or size == 0:
        return ()
    block = quotient(size, split.groups * mesh.ways(axes))
    if block is None:
        return (Cut(axes, split.groups),)
    return tuple(
        Cut((axis,), split.groups * mesh.ways(axes[:at]), block * mesh.ways(axes[at + 1 :]))
        for at, axis in enumerate(axes)
    )


def split_of(cuts: Cuts, size: Dim, mesh: Mesh) -> Split | None:
    if not cuts:
        return Split()
    if not isinstance(groups := cuts[0].outer, int) or (groups > 1 and not isinstance(size, int)):
        return None
    split = Split(axes_of(cuts), groups)
    return split if cuts_of(split, size, mesh) == cuts else None


def contiguous(cuts: Cuts, size: Dim, mesh: Mesh) -> Cuts:
    """The ordinary block split of a dimension of this size over the same axes."""
    return cuts_of(Split(axes_of(cuts)), size, mesh)


def with_cut(cuts: Cuts, cut: Cut, size: Dim) -> Cuts | None:
    """`cuts` and one more, or None if they overlap."""
    before = tuple(other for other in cuts if other.precedes(cut, size))
    after = cuts[len(before) :]
    return (*before, cut, *after) if all(cut.precedes(other, size) for other in after) else None


def project(cuts: Cuts, sizes: Sequence[Dim]) -> tuple[list[Cuts], Cuts]:
    """The cuts of each part when a dimension is reshaped into `sizes`, and the cuts that straddle parts."""
    parts: list[Cuts] = [() for _ in sizes]
    lost: Cuts = ()
    for cut in cuts:
        fits = []
        for at in range(len(sizes)):
            outer, inner = quotient(cut.outer, product(sizes[:at])), quotient(cut.inner, product(sizes[at + 1 :]))
            if outer is not None and inner is not None and quotient(sizes[at], outer * inner) is not None:
                fits.append((at, Cut(cut.axes, outer, inner)))
        if fits:  # Only an extent of 1 fits in several places.
            at, own = min(fits, key=lambda fit: (fit[1].outer != 1, fit[1].inner != 1))
            parts[at] += (own,)
        else:
            lost += (cut,)
    return parts, lost


def compose(parts: Sequence[Cuts], sizes: Sequence[Dim]) -> Cuts:
    """The cuts of the dimension into which parts of these sizes are merged."""
    return tuple(
        Cut(cut.axes, cut.outer * product(sizes[:at]), cut.inner * product(sizes[at + 1 :]))
        for at, cuts in enumerate(parts)
        for cut in cuts
    )


def block_range(size: Dim, ways: int, index: int) -> tuple[Dim, Dim]:
    """Block `index` of `size` indices split `ways` ways."""
    if ways == 1 or not (symbol := as_symbol(size)) or not symbol.count:
        return even_range(size, ways, index)
    start = Share(symbol, ways, index, before=True).dim if index else 0
    return start, start + Share(symbol, ways, index).dim


def evenly(share: Share) -> Dim:
    """What a share is where its count was not made in that many blocks. Costs take every share to be so."""
    start, stop = even_range(share.whole.dim, share.ways, share.block)
    return start if share.before else stop - start


def even_range(size: Dim, ways: int, index: int) -> tuple[Dim, Dim]:
    """By the block rule: the last blocks may be short or empty."""
    step = ceil_divide(size, ways)
    start = step * index if index <= 1 else minimum(step * index, size)
    stop = size if index == ways - 1 else step if index == 0 else minimum(step * (index + 1), size)
    return start, stop


@functools.lru_cache(maxsize=1 << 16)
def local_size(cuts: Cuts, size: Dim, mesh: Mesh, device: int) -> Dim:
    result = size
    for cut in cuts if size != 0 else ():
        extent = cut.extent(size)
        start, stop = block_range(extent, mesh.ways(cut.axes), mesh.index(device, cut.axes))
        result = result // extent * (stop - start)
    return result
