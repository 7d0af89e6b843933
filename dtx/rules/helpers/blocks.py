"""Slices any device's block out of a full tensor, under any sharding and with dynamic sizes."""

from dtx.emit import Emitter, Ref
from dtx.ir import dims
from dtx.sharding import block_run
from dtx.sharding.tensor_sharding import local_size
from dtx.spmd import Sharded


def slice_block(emitter: Emitter, full: Ref, value: Sharded, device: int) -> Ref:
    """The block of `value` that belongs to `device`, sliced from `full` on the emitter's device.

    For each split, the tensor is viewed as [outer, extent, inner], and the extent is sliced.
    """
    mesh = emitter.mesh
    local_shape = value.local_shape(mesh, device)
    block = full
    for dim, (size, splits) in enumerate(zip(value.dims, value.sharding.dims, strict=True)):
        for position, split in enumerate(splits):
            extent = split.extent(size)
            # What is major to this split has been sliced already, and what is minor has not.
            sliced_size = local_size(splits[:position], size, mesh, device)
            outer = dims.product([*local_shape[:dim], sliced_size // (extent * split.inner)])
            inner = dims.product([split.inner, *value.dims[dim + 1 :]])
            indices = block_run(extent, mesh.ways(split.axes), mesh.index(device, split.axes))
            view = emitter.op("Reshape", block, [outer, extent, inner])
            block = emitter.select(view, rank=3, runs={1: indices})
    return emitter.op("Reshape", block, local_shape)
