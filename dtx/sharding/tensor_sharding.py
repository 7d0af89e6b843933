"""How a tensor is distributed over the mesh: a `Layout` bound to sizes, which survives reshapes.

A layout can only split a dimension from its major end. That is too little once [B, S] is reshaped
to [B*S], so a `Split` views its dimension as [outer, extent, inner], and divides the extent:

    in [B, S]                  in [B*S]
    the batch is split         Split(axes, outer=1, inner=S)
    the sequence is split      Split(axes, outer=B, inner=1)

A dimension may have several splits, so both can hold at once, and a reshape moves no data.

A split that divides evenly is stored as one `Split` for each axis, whose extent is that axis's
size. Equal shardings then compare equal, and a block of `[[x, y]]` visibly lies in one of `[x]`.

Nothing is padded, unlike in GSPMD. Where a size does not divide, the last blocks are short or
empty. The blocks of a count (a size that depends on data) are in order too, but each has a symbolic
length of its own, since each device keeps the entries that it produced.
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
    """How the devices' partial results combine into the tensor."""

    ADD = "Add"
    # A sum in which one device has each element and the others have -0.0, as after a lookup in a
    # split table. It is exact.
    PICK = "Pick"
    MUL = "Mul"
    MIN = "Min"
    MAX = "Max"
    ANY = "Any"
    ALL = "All"


@dataclass(frozen=True)
class Split:
    """Views a dimension as [outer, extent, inner], and divides the extent into blocks over `axes`.

    With 8 indices on 2 devices, `outer=2` gives device 0 the indices 0, 1, 4 and 5.
    """

    axes: Axes
    outer: Dim = 1
    inner: Dim = 1

    def extent(self, size: Dim) -> Dim:
        return size // (self.outer * self.inner)

    def precedes(self, other: Split, size: Dim) -> bool:
        """Whether this split is major to `other`: its extent lies within the other's `outer`."""
        return quotient(other.outer * self.inner, size) is not None


Splits = tuple[Split, ...]  # the splits of one dimension, major first; empty if it is unsplit


@dataclass(frozen=True)
class Sharding:
    """The splits of each dimension of a tensor, and any reduction that is still to be done.

    It plays the role of Shardy's tensor sharding. The tensor is replicated along every axis that
    appears in neither `dims` nor `pending`.
    """

    dims: tuple[Splits, ...]
    # Along these axes each device holds a partial result, as after a matmul whose contracted
    # dimension is split. Shardy calls them unreduced axes, and PyTorch's DTensor says `Partial`.
    pending: Axes = ()
    reducer: Reducer | None = None  # set exactly if a reduction is pending

    @classmethod
    def replicated(cls, rank: int) -> Sharding:
        return cls(((),) * rank)

    @classmethod
    def of(cls, layout: Layout, shape: Shape, mesh: Mesh) -> Sharding:
        """Bind a layout, which must have an entry for each dimension, to a tensor's shape."""
        pairs = zip(layout.dims, shape, strict=True)
        return cls(tuple(splits_of(dim_layout, size, mesh) for dim_layout, size in pairs))

    @property
    def axes(self) -> Axes:
        """The axes that split a dimension. The pending axes are not among them."""
        return tuple(axis for splits in self.dims for split in splits for axis in split.axes)

    @property
    def is_replicated(self) -> bool:
        return not self.pending and not any(self.dims)

    @property
    def reduced(self) -> Sharding:
        """The sharding after an all-reduce has finished the pending reduction."""
        return Sharding(self.dims) if self.pending else self

    def with_dim(self, dim: int, splits: Splits) -> Sharding:
        return replace(self, dims=(*self.dims[:dim], splits, *self.dims[dim + 1 :]))

    def contains(self, other: Sharding) -> bool:
        """Whether each device can slice its block under `other` out of its block under this one."""
        return all(
            split in other_splits
            for splits, other_splits in zip(self.dims, other.dims, strict=True)
            for split in splits
        )

    def layout(self, shape: Shape, mesh: Mesh) -> Layout | None:
        """The layout that gives these splits, or None if a spec cannot express them."""
        dims = []
        for splits, size in zip(self.dims, shape, strict=True):
            dim_layout = dim_layout_of(splits, size, mesh)
            if dim_layout is None:
                return None
            dims.append(dim_layout)
        return Layout(tuple(dims))

    def local_shape(self, shape: Shape, mesh: Mesh, device: int) -> Shape:
        """The shape of one device's block of a tensor with this global shape."""
        pairs = zip(self.dims, shape, strict=True)
        return tuple(local_size(splits, size, mesh, device) for splits, size in pairs)

    def describe(self, shape: Shape, mesh: Mesh) -> str:
        """The text that users see, such as `[data, null] pending Add(model)`."""
        pairs = zip(self.dims, shape, strict=True)
        entries = ", ".join(_describe_dim(splits, size, mesh) for splits, size in pairs)
        if self.reducer is None:
            return f"[{entries}]"
        return f"[{entries}] pending {self.reducer.value}({', '.join(self.pending)})"


def _describe_dim(splits: Splits, size: Dim, mesh: Mesh) -> str:
    dim_layout = dim_layout_of(splits, size, mesh)
    if dim_layout is not None:
        return str(dim_layout)
    return " & ".join(
        f"{DimLayout(split.axes)} of ({split.outer}, {split.extent(size)}, {split.inner})"
        for split in splits
    )


# The splits of one dimension.


def axes_of(splits: Splits) -> Axes:
    return tuple(axis for split in splits for axis in split.axes)


def without_micro_batches(splits: Splits) -> Splits:
    kept = []
    for split in splits:
        axes = tuple(axis for axis in split.axes if axis != MICRO)
        if axes:
            kept.append(replace(split, axes=axes))
    return tuple(kept)


def splits_of(dim_layout: DimLayout, size: Dim, mesh: Mesh) -> Splits:
    """Bind one entry of a layout to a size. Axes of size 1 split nothing, and are dropped."""
    axes = tuple(axis for axis in dim_layout.axes if mesh[axis] > 1)
    if not axes or size == 0:
        return ()
    block_size = quotient(size, dim_layout.groups * mesh.ways(axes))
    if block_size is None:  # The size may not divide evenly.
        return (Split(axes, outer=dim_layout.groups),)
    return tuple(
        Split(
            (axis,),
            outer=dim_layout.groups * mesh.ways(axes[:position]),
            inner=block_size * mesh.ways(axes[position + 1 :]),
        )
        for position, axis in enumerate(axes)
    )


def dim_layout_of(splits: Splits, size: Dim, mesh: Mesh) -> DimLayout | None:
    """The inverse of `splits_of`, or None if no entry of a layout gives these splits."""
    if not splits:
        return DimLayout()
    groups = splits[0].outer
    if not isinstance(groups, int):
        return None
    if groups > 1 and not isinstance(size, int):  # A spec can group only a static size.
        return None
    dim_layout = DimLayout(axes_of(splits), groups)
    return dim_layout if splits_of(dim_layout, size, mesh) == splits else None


def contiguous_splits(splits: Splits, size: Dim, mesh: Mesh) -> Splits:
    """The splits over the same axes that give each device one range of a dimension of this size."""
    return splits_of(DimLayout(axes_of(splits)), size, mesh)


def with_split(splits: Splits, split: Split, size: Dim) -> Splits | None:
    """`splits` with one more inserted in order, or None if its extent overlaps one of theirs."""
    major = tuple(other for other in splits if other.precedes(split, size))
    minor = splits[len(major) :]
    if all(split.precedes(other, size) for other in minor):
        return (*major, split, *minor)
    return None


# Splits through a reshape.


def unflatten_splits(splits: Splits, sizes: Sequence[Dim]) -> tuple[list[Splits], Splits]:
    """Follow splits through a reshape of one dimension into several, which have these sizes.

    Returns the splits of each new dimension, and the splits that fit in no single one.
    """
    new_dims: list[Splits] = [() for _ in sizes]
    straddling: Splits = ()
    for split in splits:
        fits = []
        for dim, size in enumerate(sizes):
            outer = quotient(split.outer, product(sizes[:dim]))
            inner = quotient(split.inner, product(sizes[dim + 1 :]))
            if outer is None or inner is None or quotient(size, outer * inner) is None:
                continue
            fits.append((dim, Split(split.axes, outer, inner)))
        if fits:
            # Only an extent of 1 fits in several dimensions. Take the one where it is plainest.
            dim, new_split = min(fits, key=lambda fit: (fit[1].outer != 1, fit[1].inner != 1))
            new_dims[dim] += (new_split,)
        else:
            straddling += (split,)
    return new_dims, straddling


def flatten_splits(dims: Sequence[Splits], sizes: Sequence[Dim]) -> Splits:
    """Follow splits through a reshape of several dimensions, which have these sizes, into one."""
    merged = []
    for dim, splits in enumerate(dims):
        for split in splits:
            outer = split.outer * product(sizes[:dim])
            inner = split.inner * product(sizes[dim + 1 :])
            merged.append(Split(split.axes, outer, inner))
    return tuple(merged)


# The bounds of blocks.


def block_range(size: Dim, ways: int, index: int) -> tuple[Dim, Dim]:
    """The start and the stop of block `index` of `size` indices that are split `ways` ways."""
    symbol = as_symbol(size) if ways != 1 else None
    if symbol is None or symbol.count is None:
        return even_range(size, ways, index)
    start = Share(symbol, ways, index, before=True).dim if index else 0
    return start, start + Share(symbol, ways, index).dim


def even_share(share: Share) -> Dim:
    """The value that a share of a count has if the count is split by the block rule.

    That holds where the op that produced the count was not split that many ways. Costs assume it
    of every share.
    """
    start, stop = even_range(share.total.dim, share.ways, share.block)
    return start if share.before else stop - start


def even_range(size: Dim, ways: int, index: int) -> tuple[Dim, Dim]:
    """The block rule: blocks have ceil(size / ways) indices, until the indices run out.

    So 5 indices on 4 devices give blocks of 2, 2, 1 and 0.
    """
    block_size = ceil_divide(size, ways)

    def boundary(block: int) -> Dim:
        # Leaving out a `minimum` that changes nothing keeps symbolic bounds simple.
        if block <= 1:
            return block_size * block
        return minimum(block_size * block, size)

    return boundary(index), size if index == ways - 1 else boundary(index + 1)


@functools.lru_cache(maxsize=1 << 16)
def local_size(splits: Splits, size: Dim, mesh: Mesh, device: int) -> Dim:
    """How many indices one device holds of a dimension with these splits."""
    if size == 0:
        return size
    local = size
    for split in splits:
        extent = split.extent(size)
        start, stop = block_range(extent, mesh.ways(split.axes), mesh.index(device, split.axes))
        local = local // extent * (stop - start)
    return local
