"""The SPMD program: one list of local steps and collectives, for any number of devices.

Partitioning builds a `Program` from the model's graph, and lowering turns it into one graph for
each device. It corresponds to the module that XLA's SPMD partitioner produces.
"""

from dtx.spmd.builder import ProgramBuilder, sliced_toward
from dtx.spmd.collectives import (
    AllReduce,
    Broadcast,
    Carry,
    Collective,
    Combine,
    Reply,
    Route,
    Send,
    SharedLookup,
    holder_for,
)
from dtx.spmd.fetches import AllGather, Exchange, Fetch, ReduceScatter, Relayout
from dtx.spmd.kernels import (
    Assignment,
    BlockSize,
    ByRule,
    Check,
    Constant,
    Label,
    Primitive,
    RunReplicated,
    Slice,
    Work,
)
from dtx.spmd.program import (
    Branch,
    Compute,
    Loop,
    Program,
    Sharded,
    Step,
    block_dtypes,
    with_sharding,
)
from dtx.spmd.tile_loop import TileCounter, TileLoop, TileWrite
