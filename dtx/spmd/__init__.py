"""The program that all devices run together: local steps and collectives, whatever the number of devices."""

from dtx.spmd.builder import Builder, narrowed
from dtx.spmd.collectives import (
    AllGather,
    AllReduce,
    Broadcast,
    Carry,
    Collective,
    Combine,
    Exchange,
    Fetch,
    ReduceScatter,
    Relayout,
    Reply,
    Route,
    Send,
)
from dtx.spmd.kernels import (
    Assignment,
    BlockSize,
    ByRule,
    Check,
    Constant,
    Label,
    Primitive,
    RunReplicated,
    Work,
)
from dtx.spmd.program import Branch, Compute, Loop, Program, Sharded, Step, held_as
