"""Collects the ops of one loop over tiles, from its results backward, and then builds its steps."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from dtx.ir import Node
from dtx.planning.tiling.concatenations import distribute_over_concatenations
from dtx.planning.tiling.extents import TileAxis, View
from dtx.planning.tiling.runs import TileRuns
from dtx.planning.tiling.slicing import Held, Slicer
from dtx.planning.tiling.tile_expansion import Tile, TiledOp
from dtx.sharding import CostModel, IndexRun, Place
from dtx.spmd import Compute, Primitive, Program, Sharded, Step, TileLoop, TileWrite

# The op that writes a tile into its result takes no more dimensions.
MAX_RESULT_RANK = 8


class Result(NamedTuple):
    """A tensor that a loop puts together from the tiles of one of its ops."""

    op: TiledOp
    value: Sharded


class OpenLoop:
    """A loop to which ops are still being added, each before those that it has already."""

    def __init__(self, phase: int, axes: Mapping[TileAxis, TileRuns], place: Place) -> None:
        self.phase = phase
        self.axes = axes
        self.place = place
        self.ops: list[TiledOp] = []  # the last to run comes first
        self.results: list[Result] = []

    def build(self, cost_model: CostModel) -> list[Step]:
        """The TileLoop, between the steps that prepare its operands and reshape its results."""
        mesh = cost_model.mesh
        steps: list[Step] = []
        outside = Slicer(steps, self.axes, self.place, mesh)
        body = Program()
        inside = Slicer(body.steps, self.axes, self.place, mesh)
        blocks = self._blocks_to_read(outside)

        outputs = []
        writes = []
        reshapes = []
        results_of: dict[TiledOp, list[Sharded]] = defaultdict(list)
        for op, value in self.results:
            results_of[op].append(value)
        for op in reversed(self.ops):
            node = op.step.node
            tensors = {
                read.tensor: inside.from_tile(node, read.holder, read)
                if read.holder
                else inside.sliced(node, blocks[read], read.runs, read.tensor)
                for read in op.reads
            }
            op.step.inputs = [tensors.get(value, value) for value in op.step.inputs]
            inside.add(op.step)
            for value in results_of[op]:
                view = View(value, op.results[value].extents, mesh)
                tile, write = self._core_of(op, value, view, inside)
                body.results.append(tile)
                writes.append(write)
                outputs.append(value if view.rank == value.rank else view.tensor())
                if outputs[-1] is not value:
                    reshapes.append(
                        Compute(node, outputs[-1:], [value], Primitive.RESHAPE, is_view=True)
                    )
        distribute_over_concatenations(body, self.ops, cost_model)

        defined = {value for step in body.steps for value in step.outputs}
        used = (value for step in body.steps for value in step.inputs)
        loop = TileLoop(
            Node(f"{self.results[0].op.step.node.name}/tiles", "Tiles", []),
            [value for value in dict.fromkeys(used) if value not in defined],
            outputs,
            counters=[runs.counter() for runs in self.axes.values()],
            writes=writes,
            regions=[body],
            may_fail=any(step.may_fail for step in body.steps),
        )
        for step in (loop, *reshapes):
            outside.add(step)
        return steps

    def _blocks_to_read(self, outside: Slicer) -> dict[Tile, Held]:
        """For each read of a tensor from outside the loop, what the device slices it from."""
        alike: dict[object, list[Tile]] = defaultdict(list)
        readers: dict[Tile, Node] = {}
        for op in reversed(self.ops):
            for read in op.reads:
                if read.holder is None:
                    alike[read.source, frozenset(read.extents.items())].append(read)
                    readers[read] = op.step.node
        blocks: dict[Tile, Held] = {}
        for reads in alike.values():
            blocks |= dict.fromkeys(reads, outside.with_wide_halo(readers[reads[0]], reads))
        return blocks

    def _core_of(
        self, op: TiledOp, value: Sharded, view: View, inside: Slicer
    ) -> tuple[Sharded, TileWrite]:
        """A result's tile without its margins, in the view's shape, and where it belongs."""
        computed = op.results[value]
        node = op.step.node
        cores = {axis: self.axes[axis].core(view.size(axis)) for axis in view.dim_of}
        lengths = {axis: core.count for axis, core in cores.items()}
        runs = {axis: (core,) for axis, core in cores.items()}
        wanted = Tile(value, computed.extents, runs, view.tile(lengths))
        tile = inside.reshaped(node, inside.from_tile(node, computed, wanted), view.tensor(lengths))

        in_block = {}
        for axis, core in cores.items():
            blocks = self.axes[axis].blocks(view.size(axis))
            block_start = self.axes[axis].by_block([block.start for block in blocks])
            in_block[view.dim_of[axis]] = IndexRun(core.start - block_start, core.count)
        return tile, TileWrite(in_block, op.reducer)
