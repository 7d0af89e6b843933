"""Reading a count that is spread over devices. Each knows its own share; others cross only if a node reads them."""

from dtx.emit import Emitter, Ref
from dtx.ir import DType
from dtx.ir.dims import Share, Symbol
from dtx.lowering.transport.fetching import Blocks
from dtx.sharding import axes_of
from dtx.sharding.tensor_sharding import evenly
from dtx.spmd import Sharded


def read_count(symbol: Symbol, held: Sharded, blocks: Blocks, user: Emitter) -> Ref:
    """It is read where its anchor is made, since a function that uses it can receive nothing."""
    mesh, axes, device = user.mesh, axes_of(held.sharding.dims[0]), max(user.device, 0)
    reader, ways = user.on(user.device, blocks[device].node.scope), mesh.ways(axes)

    def share(member: int) -> Ref:
        block = blocks[member]
        block = block.node.inputs[0] if block in reader.graph.shifts else block
        return reader.beside(block).shared(("share", block), lambda holder: holder.length(block))

    def all_shares(leader: Emitter) -> Ref:
        shares = (share(mesh.moved(device, axes, at)) for at in range(ways))
        return leader.op("Pack", leader.ints(0, DType.int64), *shares)

    def bound(block: int) -> Ref:
        """Not by Cumsum, through which XLA cannot work out a size while it compiles."""
        known = reader.on(mesh.moved(device, axes, 0)).shared(("shares", held), all_shares)
        return reader.op("Sum", reader.op("Slice", known, [0], [block + 1]), 0)

    if not isinstance(symbol, Share):
        return bound(ways) if axes else reader.received(share(device))
    if symbol.ways != ways:
        return reader.ints(evenly(symbol), DType.int64)
    if symbol.before:
        return bound(symbol.block)
    if symbol.block == mesh.index(device, axes):
        return reader.received(share(device))
    return reader.op("Sub", bound(symbol.block + 1), bound(symbol.block))
