"""Lowers a batch of small collectives of one kind as a single collective on a packed matrix.

The matrix has a range of columns for each tensor. Where it holds the blocks of a whole group, that
is before a reduce-scatter and after an all-gather, it has a row for each block. Otherwise it has
one row.
"""

from collections.abc import Sequence
from typing import NamedTuple

from dtx.emit import Emitter, Ref
from dtx.ir import Dim, dims
from dtx.lowering.transport import collectives
from dtx.lowering.transport.blocks import Blocks, blocks_at, blocks_by_tensor
from dtx.sharding import Axes, Mesh
from dtx.spmd import AllGather, AllReduce, Collective, ReduceScatter, Relayout


class _Split(NamedTuple):
    """The dimension that a collective gathers or scatters, and the mesh axes of its groups."""

    dim: int
    axes: Axes


class _Extent(NamedTuple):
    """A block seen as a matrix, whose columns start at the split dimension."""

    outer: Dim
    inner: Dim

    @property
    def elements(self) -> Dim:
        return self.outer * self.inner


def lower_batch(
    steps: Sequence[Collective], inputs: Sequence[Blocks], emitter: Emitter
) -> list[Blocks]:
    """Lowers all-reduces, all-gathers or reduce-scatters, each with one input and one result."""
    mesh, first = emitter.mesh, steps[0]
    members = first.place.members(mesh)
    splits = [_split_of(step, mesh) for step in steps]
    axes = splits[0].axes
    rows_before = mesh.ways(axes) if isinstance(first, ReduceScatter) else 1
    rows_after = mesh.ways(axes) if isinstance(first, AllGather) else 1
    extents: dict[int, list[_Extent]] = {device: [] for device in members}
    for step, split in zip(steps, splits, strict=True):
        for device in members:
            extents[device].append(_extent(step, split.dim, mesh, device))

    def pack(device: int) -> Ref:
        local = emitter.on(device)
        columns = []
        for blocks, extent in zip(inputs, extents[device], strict=True):
            by_block = _swap_leading(local, blocks[device], extent.outer, rows_before, extent.inner)
            columns.append(local.op("Reshape", by_block, [rows_before, extent.elements]))
        return local.concat(columns, 1)

    def unpack(device: int, matrix: Ref) -> list[Ref]:
        local = emitter.on(device)
        columns = local.split(matrix, [extent.elements for extent in extents[device]], 1)
        results = []
        for step, by_block, extent in zip(steps, columns, extents[device], strict=True):
            in_order = _swap_leading(local, by_block, rows_after, extent.outer, extent.inner)
            shape = step.outputs[0].local_shape(mesh, device)
            results.append(local.op("Reshape", in_order, shape))
        return results

    moved = _move(first, axes, blocks_at(first.place, mesh, pack), emitter)
    unpacked = {device: unpack(device, moved[device]) for device in members}
    return blocks_by_tensor(first.place, mesh, unpacked)


def _split_of(step: Collective, mesh: Mesh) -> _Split:
    even_split = step.even_split(mesh) if isinstance(step, Relayout) else None
    return _Split(*even_split) if even_split else _Split(dim=0, axes=step.axes)


def _extent(step: Collective, dim: int, mesh: Mesh, device: int) -> _Extent:
    """The extent of a device's own block: a reduce-scatter's result, or any other's input."""
    value = step.outputs[0] if isinstance(step, ReduceScatter) else step.inputs[0]
    shape = value.local_shape(mesh, device)
    return _Extent(outer=dims.product(shape[:dim]), inner=dims.product(shape[dim:]))


def _move(step: Collective, axes: Axes, packed: Blocks, emitter: Emitter) -> dict[int, Ref]:
    """Runs a collective of this step's kind on the packed matrices, by their rows."""
    if isinstance(step, AllReduce):
        return dict(enumerate(collectives.reduce_unsliced(step, packed, emitter)))
    moved = dict(enumerate(packed))
    for group in emitter.mesh.groups(axes, step.place.members(emitter.mesh)):
        if isinstance(step, AllGather):
            moved |= collectives.all_gather(emitter, group, packed)
        else:
            one_row_each = [1] * len(group)
            moved |= collectives.reduce_scatter(step, emitter, group, packed, one_row_each, dim=0)
    return moved


def _swap_leading(emitter: Emitter, ref: Ref, first: Dim, second: Dim, rest: Dim) -> Ref:
    """Reorders a tensor's elements from [first, second, rest] to [second, first, rest].

    Only the order of the result's elements is defined, so the caller must reshape it.
    """
    if 1 in (first, second):
        return ref
    return emitter.op("Transpose", emitter.op("Reshape", ref, [first, second, rest]), [1, 0, 2])
