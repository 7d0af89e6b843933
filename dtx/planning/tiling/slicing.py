"""Adds the steps that slice a tile out of a larger tile, or out of a device's block."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from dtx.ir import Dim, Node
from dtx.planning.tiling.extents import Extents, TileAxis, View, finer, rescaled
from dtx.planning.tiling.runs import TileRuns
from dtx.planning.tiling.tile_expansion import Tile
from dtx.sharding import BlockIndices, IndexRun, Mesh, Place, Split, contiguous_splits
from dtx.spmd import Compute, Exchange, Primitive, Sharded, Slice, Step


class Held(NamedTuple):
    """A tensor in the shape of a View, and the global index at which each tiled extent starts."""

    view: View
    tensor: Sharded
    starts: Mapping[TileAxis, Dim]


class Slicer:
    """Appends to a list of steps. Each is charged to the op `node`, and runs at `place`."""

    def __init__(
        self, steps: list[Step], axes: Mapping[TileAxis, TileRuns], place: Place, mesh: Mesh
    ) -> None:
        self._steps = steps
        self._axes = axes
        self._place = place
        self._mesh = mesh

    def add(self, step: Step) -> None:
        step.place = self._place
        for value in step.outputs:
            value.place = self._place
        self._steps.append(step)

    def reshaped(self, node: Node, value: Sharded, result: Sharded) -> Sharded:
        """`value` in the shape of `result`, which is left unused if that is its shape already."""
        is_alike = (value.shape, value.sharding.dims) == (result.shape, result.sharding.dims)
        if is_alike:
            return value
        result.sharding = replace(value.sharding, dims=result.sharding.dims)
        self.add(Compute(node, [value], [result], Primitive.RESHAPE, is_view=True))
        return result

    def from_tile(self, node: Node, holder: Tile, wanted: Tile) -> Sharded:
        """The tensor of a tile that lies within another."""
        if (holder.extents, holder.runs) == (wanted.extents, wanted.runs):
            return holder.tensor
        extents = {
            axis: finer(extent, wanted.extents[axis]) for axis, extent in holder.extents.items()
        }
        view = View(holder.source, extents, self._mesh)
        held = {axis: runs[0] for axis, runs in _in_extents(holder, extents).items()}
        viewed = view.tensor({axis: run.count for axis, run in held.items()})
        starts = {axis: run.start for axis, run in held.items()}
        larger = Held(view, self.reshaped(node, holder.tensor, viewed), starts)
        return self.sliced(node, larger, _in_extents(wanted, extents), wanted.tensor)

    def sliced(
        self, node: Node, held: Held, runs: Mapping[TileAxis, Sequence[IndexRun]], result: Sharded
    ) -> Sharded:
        """Adds the steps that give `result` these runs of global indices."""
        local = {
            held.view.dim_of[axis]: tuple(
                IndexRun(run.start - held.starts[axis], run.count, run.step) for run in of_axis
            )
            for axis, of_axis in runs.items()
        }
        if held.view.rank == result.rank:
            self.add(Compute(node, [held.tensor], [result], Slice(local)))
            return result
        lengths = {axis: sum(run.count for run in of_axis) for axis, of_axis in runs.items()}
        viewed = held.view.tensor(lengths)
        self.add(Compute(node, [held.tensor], [viewed], Slice(local)))
        return self.reshaped(node, viewed, result)

    def with_wide_halo(self, node: Node, reads: Sequence[Tile]) -> Held:
        """Brings each device all that its tiles read of a tensor. The reads' extents are equal.

        Where the mesh splits a tiled extent, that is one halo for all the ops of the loop.
        """
        source = reads[0].source
        view = View(source, reads[0].extents, self._mesh)
        tensor = self.reshaped(node, source, view.tensor())
        is_elsewhere = not source.place.covers(self._place, self._mesh)
        starts: dict[TileAxis, Dim] = dict.fromkeys(view.dim_of, 0)
        needs = {}
        for axis, dim in view.dim_of.items():
            axis_runs = self._axes[axis]
            if not view.mesh_axes(axis) and not is_elsewhere:
                continue
            runs = [axis_runs.enclosing(run) for read in reads for run in read.runs[axis]]
            halos = axis_runs.over_blocks(axis_runs.hull(runs, view.size(axis)))
            starts[axis] = axis_runs.by_block([halo.start for halo in halos])
            is_own = view.mesh_axes(axis) == axis_runs.mesh_axes and view.has_usual_blocks(axis)
            if is_elsewhere or not is_own or halos != axis_runs.blocks(view.size(axis)):
                needs[dim] = BlockIndices(axis_runs.mesh_axes, tuple((halo,) for halo in halos))
        if not needs:
            return Held(view, tensor, starts)
        fetched = view.tensor()
        fetched.explicit_indices = needs
        for dim, need in needs.items():
            splits = contiguous_splits((Split(need.axes),), fetched.dims[dim], self._mesh)
            fetched.sharding = fetched.sharding.with_dim(dim, splits)
        self.add(Exchange(node, [tensor], [fetched], "Halo"))
        return Held(view, fetched, starts)


def _in_extents(tile: Tile, extents: Extents) -> dict[TileAxis, list[IndexRun]]:
    """A tile's runs, counted in extents that are at least as fine as its own."""
    return {
        axis: [rescaled(run, tile.extents[axis], extents[axis]) for run in runs]
        for axis, runs in tile.runs.items()
    }
