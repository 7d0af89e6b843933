"""Relates a full tensor to the devices' blocks of it, under any sharding and with dynamic sizes."""

from dtx.emit import Emitter, Ref
from dtx.ir import Dim, DType, dims
from dtx.sharding import Splits, block_run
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


def locate(emitter: Emitter, indices: Ref, splits: Splits, size: Dim) -> tuple[Ref, Ref]:
    """For indices into a dimension with any splits, each one's block and its index within that.

    Both are int64. They mean nothing for an index that is out of range.
    """

    def int64(value: Dim) -> Ref:
        return emitter.ints(value, DType.int64)

    def divided(value: Ref, divisor: Dim) -> tuple[Ref, Ref]:
        positive = int64(dims.maximum(divisor, 1))
        return emitter.op("FloorDiv", value, positive), emitter.op("FloorMod", value, positive)

    def joined(major: Ref, radix: Ref, minor: Ref) -> Ref:
        return emitter.op("AddV2", emitter.op("Mul", major, radix), minor)

    local = emitter.cast(indices, DType.int64)
    block = int64(0)
    for split in splits:
        ways = emitter.mesh.ways(split.axes)
        extent = split.extent(size)
        leading, within = divided(local, split.inner)
        repetition, position = divided(leading, extent)
        own_block, own_position = divided(position, dims.ceil_divide(extent, ways))
        counts = [block_run(extent, ways, index).count for index in range(ways)]
        count = emitter.op("GatherV2", emitter.ints(counts, DType.int64), own_block, 0)
        local = joined(joined(repetition, count, own_position), int64(split.inner), within)
        block = joined(block, int64(ways), own_block)
    return block, local
