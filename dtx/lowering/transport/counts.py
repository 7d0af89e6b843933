"""Reads the sizes of a count: a first dimension whose blocks' sizes depend on data.

Each device reads its own share from its block's shape. Shares travel only if a node needs them.
"""

from dtx.emit import Emitter, Ref
from dtx.ir import DType
from dtx.ir.dims import Share, Symbol
from dtx.lowering.transport.blocks import Blocks
from dtx.sharding import axes_of
from dtx.sharding.tensor_sharding import even_share
from dtx.spmd import Sharded


def read_count(symbol: Symbol, anchor: Sharded, blocks: Blocks, user: Emitter) -> Ref:
    """Emits the value of a count, or of a `Share` of one, on the user's device.

    The nodes go into the scope that produces `anchor`, the tensor that has the count. The user's
    own scope may be a function, which cannot receive from other devices.
    """
    mesh = user.mesh
    axes = axes_of(anchor.sharding.dims[0])
    ways = mesh.ways(axes)
    # The host reads as device 0 does.
    device = max(user.device, 0)
    reader = user.on(user.device, blocks[device].node.scope)

    def share_of(member: int) -> Ref:
        block = blocks[member]
        if block in reader.graph.shifts:
            # The unshifted indices have the same length, and do not wait for other shares.
            block = block.node.inputs[0]
        return reader.at_producer_of(block).cached(
            ("share", block), lambda holder: holder.length(block)
        )

    def gather_shares(leader: Emitter) -> Ref:
        """A vector of 0 and then the share of each block."""
        zero = leader.ints(0, DType.int64)
        shares = [share_of(mesh.peer(device, axes, block)) for block in range(ways)]
        return leader.op("Pack", zero, *shares)

    def start_of(block: int) -> Ref:
        """The sum of the shares before a block."""
        shares = reader.on(mesh.peer(device, axes, 0)).cached(("shares", anchor), gather_shares)
        # XLA could not evaluate a size through a Cumsum while it compiles.
        return reader.op("Sum", reader.op("Slice", shares, [0], [block + 1]), 0)

    if not isinstance(symbol, Share):
        return start_of(ways) if axes else reader.received(share_of(device))
    if symbol.ways != ways:
        return reader.ints(even_share(symbol), DType.int64)
    if symbol.before:
        return start_of(symbol.block)
    if symbol.block == mesh.index(device, axes):
        return reader.received(share_of(device))
    return reader.op("Sub", start_of(symbol.block + 1), start_of(symbol.block))
