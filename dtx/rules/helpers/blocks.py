"""Cutting any device's block out of a whole tensor, under any layout and with dynamic sizes."""

from dtx.emit import Emitter, Ref
from dtx.ir import dims
from dtx.sharding import Run, block_range
from dtx.sharding.tensor_sharding import local_size
from dtx.spmd import Sharded


def slice_block(emitter: Emitter, whole: Ref, value: Sharded, device: int) -> Ref:
    """The block of `value` that `device` is to have. The emitter's own device cuts it."""
    mesh, shape = emitter.mesh, value.local_shape(emitter.mesh, device)
    for dim, (size, splits) in enumerate(zip(value.dims, value.sharding.dims, strict=True)):
        for at, split in enumerate(splits):
            extent, inner = split.extent(size), dims.product([split.inner, *value.dims[dim + 1 :]])
            outer = dims.product(
                [
                    *shape[:dim],
                    local_size(splits[:at], size, mesh, device) // (extent * split.inner),
                ]
            )
            block = Run.between(
                *block_range(extent, mesh.ways(split.axes), mesh.index(device, split.axes))
            )
            whole = emitter.select(
                emitter.op("Reshape", whole, [outer, extent, inner]), 3, {1: block}
            )
    return emitter.op("Reshape", whole, shape)
