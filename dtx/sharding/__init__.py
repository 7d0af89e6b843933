"""Meshes, layouts, block arithmetic and the cost of transfers. Pure: no graphs."""

from dtx.sharding.layout import Layout, Split
from dtx.sharding.mesh import MICRO, Axes, Mesh
from dtx.sharding.place import EVERYWHERE, Place
from dtx.sharding.ranges import MAX_RUNS, Need, Run, need_of, need_of_blocks, need_of_stretch, stretches
from dtx.sharding.tiling import Cut, Cuts, Reducer, Tiling, axes_of, block_range, contiguous, project, with_cut
from dtx.sharding.traffic import Meter, PerDevice
