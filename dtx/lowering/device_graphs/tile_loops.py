"""Lowers a TileLoop, to a loop of its own on each device.

Each result starts as a filled block, which the loop carries. Nothing else refers to that block, so
TensorFlow writes each tile into it in place.
"""

from collections.abc import Sequence

from dtx.emit import DeviceNode, Emitter, Ref
from dtx.emit.frames import counted_loop
from dtx.ir import DType, dims
from dtx.lowering.device_graphs.context import Context
from dtx.lowering.device_graphs.empty_blocks import emit_unless_empty
from dtx.lowering.device_graphs.kernels import kernel_emitter
from dtx.lowering.effects.ordering import Gates
from dtx.lowering.transport.blocks import Blocks, blocks_by_tensor
from dtx.lowering.transport.collectives import BINARY_OPS
from dtx.rules.ops.reduction import identity_of
from dtx.spmd import Compute, Sharded, TileLoop, TileWrite


def lower_tile_loop(
    context: Context, loop: TileLoop, outer: Emitter, gates: Gates
) -> tuple[list[Blocks], list[DeviceNode]]:
    """Returns the loop's results, and the nodes after which it can no longer fail."""
    results = {}
    for member in loop.place.members(context.mesh):
        emitter = outer.on(member)
        # Two loops at once would take the memory of both.
        after = [*gates.on(emitter.real_device), *context.last_tile_loop[emitter.real_device]]
        results[member] = _DeviceLoop(context, loop, emitter).lower(after)
        context.last_tile_loop[emitter.real_device] = [ref.node for ref in results[member]]
    completion = [ref.node for refs in results.values() for ref in refs]
    return blocks_by_tensor(loop.place, context.mesh, results), completion


class _DeviceLoop:
    """The loop of one device, or of one of its micro-batches."""

    def __init__(self, context: Context, loop: TileLoop, outer: Emitter) -> None:
        self._context = context
        self._loop = loop
        self._outer = outer
        self._counts = [
            counter.counts[outer.mesh.index(outer.device, counter.axes)]
            for counter in loop.counters
        ]

    def lower(self, after: Sequence[DeviceNode]) -> list[Ref]:
        loop, outer = self._loop, self._outer
        operands = {
            value: outer.received(self._context.blocks[value][outer.device])
            for value in loop.inputs
        }
        # The results take their memory only once the loop can start.
        ready = outer.typed_node("NoOp")
        ready.controls += [*after, *(ref.node for ref in operands.values())]
        count = outer.op("Identity", outer.ints(dims.product(self._counts), DType.int32))
        count.node.controls.append(ready)
        initial = [
            self._initial_block(result, tile, write, ready)
            for result, tile, write in zip(
                loop.outputs, loop.body.results, loop.writes, strict=True
            )
        ]

        def emit_iteration(body: Emitter, number: Ref, blocks: Sequence[Ref]) -> list[Ref]:
            body.graph.tile_scope = body.scope
            self._context.tile_indices = self._indices(body, number)
            tiles = self._emit_body(body, dict(operands))
            written = [
                _write(body, block, tiles[tile], tile.rank, write)
                for block, tile, write in zip(blocks, loop.body.results, loop.writes, strict=True)
            ]
            body.graph.tile_scope = None
            return written

        blocks = counted_loop(outer, count, initial, emit_iteration)
        return [
            outer.op("Identity", outer.cast(block, result.block_dtype))
            for block, result in zip(blocks, loop.outputs, strict=True)
        ]

    def _initial_block(
        self, result: Sharded, tile: Sharded, write: TileWrite, ready: DeviceNode
    ) -> Ref:
        outer = self._outer
        value = identity_of(write.reducer, tile.block_dtype) if write.reducer else 0
        block = outer.fill(result.local_shape(outer.mesh, outer.device), value, tile.block_dtype)
        if not block.node.is_constant:  # An empty block is a constant, which others share.
            block.node.controls.append(ready)
        return block

    def _indices(self, body: Emitter, number: Ref) -> dict[dims.Symbol, Ref]:
        """The tile's index along each dimension. The last changes fastest."""
        indices: dict[dims.Symbol, Ref] = {}
        for counter, count in zip(self._loop.counters[::-1], self._counts[::-1], strict=True):
            divisor = body.ints(count, DType.int32)
            indices[counter.index] = body.op("FloorMod", number, divisor)
            number = body.op("FloorDiv", number, divisor)
        return indices

    def _emit_body(self, body: Emitter, tensors: dict[Sharded, Ref]) -> dict[Sharded, Ref]:
        """Adds the tiles of the body's tensors to `tensors`, and returns that."""
        context = self._context
        for step in self._loop.body.steps:
            assert isinstance(step, Compute)
            start = len(context.graph.nodes)
            emitter = context.emitter(body.device, body.scope, step.node)
            emit_kernel = kernel_emitter(step, context.policy, body.scope)
            operands = [tensors[value] for value in step.inputs]
            results = emit_unless_empty(step, emit_kernel, emitter, operands, has_known_sizes=True)
            tensors.update(zip(step.outputs, results, strict=True))
            context.attribute_nodes(start, step)
        return tensors


def _write(body: Emitter, block: Ref, tile: Ref, rank: int, write: TileWrite) -> Ref:
    """The block with a tile in its place, or combined with what earlier tiles left there."""
    if write.reducer:
        tile = body.op(BINARY_OPS[write.reducer], body.select(block, rank, write.runs), tile)
    if not write.runs:
        return tile
    leading = range(max(write.runs) + 1)
    begin = [write.runs[dim].start if dim in write.runs else 0 for dim in leading]
    end = [write.runs[dim].stop if dim in write.runs else 0 for dim in leading]
    untiled = sum(1 << dim for dim in leading if dim not in write.runs)
    bounds = (body.ints(each, DType.int64) for each in (begin, end, [1] * len(leading)))
    return body.op(
        "TensorStridedSliceUpdate", block, *bounds, tile, begin_mask=untiled, end_mask=untiled
    )
