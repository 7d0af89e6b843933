"""The arithmetic of sharding: which device holds which indices, and how much a transfer sends.

A `Mesh` is the grid of devices. A `Layout` is what a user writes for a tensor, like a JAX
`PartitionSpec`. A `Sharding` is a layout bound to the tensor's sizes, and is what the planner works
with. A `Place` confines a tensor to some of the devices. The `CostModel` counts elements.
"""

from dtx.sharding.cost_model import CostModel, PerDevice
from dtx.sharding.layout import DimLayout, Layout
from dtx.sharding.mesh import MICRO, TILES, Axes, Mesh
from dtx.sharding.place import EVERYWHERE, Place
from dtx.sharding.ranges import (
    MAX_RUNS,
    BlockIndices,
    IndexRun,
    block_indices,
    block_run,
    held_runs,
    indices_of_broadcast,
    indices_to_broadcast,
    indices_to_realign,
    select_run,
)
from dtx.sharding.tensor_sharding import (
    Reducer,
    Sharding,
    Split,
    Splits,
    axes_of,
    block_range,
    contiguous_splits,
    unflatten_splits,
    with_split,
)
