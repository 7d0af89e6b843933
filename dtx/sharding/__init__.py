"""Meshes, layouts, block arithmetic and the cost of transfers. Pure: no graphs."""

from dtx.sharding.cost_model import CostModel, PerDevice
from dtx.sharding.layout import DimLayout, Layout
from dtx.sharding.mesh import MICRO, Axes, Mesh
from dtx.sharding.place import EVERYWHERE, Place
from dtx.sharding.ranges import (
    MAX_RUNS,
    Need,
    Run,
    held_runs,
    need_of,
    need_of_blocks,
    need_of_broadcast,
)
from dtx.sharding.tensor_sharding import (
    Reducer,
    Sharding,
    Split,
    Splits,
    axes_of,
    block_range,
    contiguous,
    project,
    with_split,
)
