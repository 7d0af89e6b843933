"""Decides which tensors exist in full, and which loop computes the tiles of each of the others.

It walks the Program backward. A tensor that some step needs in full becomes a result of a loop.
That loop asks the tensor's op for a tile, which asks its operands' ops for theirs, and so on. The
chain ends at a tensor that is *kept* in full: an input, the result of an op that cannot be tiled,
or a tensor that the Policy finds cheaper to keep than to compute again.

Loops run in *phases*, which are numbered backward from the outputs. The untiled steps of phase 2
come first, then its loops, then the untiled steps of phase 1, its loops, and those of phase 0.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dtx.planning.tiling.extents import (
    CannotTile,
    LabelExtent,
    LabelExtents,
    TileAxis,
    View,
    extents_on,
    finer,
    rescaled,
)
from dtx.planning.tiling.loops import MAX_RESULT_RANK, OpenLoop, Result
from dtx.planning.tiling.ops import TileableOp, TileableOps
from dtx.planning.tiling.order import Order
from dtx.planning.tiling.runs import SymbolSource, TileRuns
from dtx.planning.tiling.tile_expansion import Tile, TiledOp, expand_for_tile
from dtx.sharding import Axes, IndexRun
from dtx.spmd import Program, Sharded, Step, TileLoop

# How often the average op may be computed. With many phases, keeping nothing would take a
# quadratic amount of work.
_MAX_REPEATS = 6


class Policy(NamedTuple):
    """When to keep a tensor in full. The sizes are bytes on one device."""

    small: float  # An op whose operands are no larger runs in one piece.
    keepable: float  # A tensor that is no larger is kept if several loops need it,
    max_overhead: float  # or if its margins would add more than this share to a tile.


class TooMuchRepeated(Exception):
    """Raised if a Policy keeps too little."""


@dataclass
class Grouped:
    """The outcome of grouping under one Policy."""

    steps: list[Step]
    loops: dict[TileLoop, OpenLoop]
    sliced: Container[Sharded]  # the tensors of which some loop reads tiles
    obstacles: dict[Step, str]  # why each of these steps runs in one piece, though tiles reach it
    has_cut_margins: bool  # whether `max_overhead` made a difference


class _Request(NamedTuple):
    """Tiles of an op's results that one loop reads, and that one step can give."""

    loop: OpenLoop
    labels: LabelExtents
    reads: list[Tile]


class Grouping:
    """Groups one Program's steps under one Policy. It leaves the Program as it is."""

    def __init__(self, ops: TileableOps, policy: Policy, shares_loops: bool) -> None:
        """Without `shares_loops`, each loop gives the results of one op.

        That is for a signature in which the outputs that are fetched decide what runs.
        """
        self._ops = ops
        self._policy = policy
        self._cost_model = ops.cost_model
        self._shares_loops = shares_loops
        self._symbols = SymbolSource()
        self._order = Order(ops.anchors)
        # For each tensor that is needed in full, the earliest phase that needs it.
        self._needed_in: dict[Sharded, int] = {}
        self._reads: dict[Sharded, list[tuple[OpenLoop, Tile]]] = defaultdict(list)
        self._untiled: dict[int, list[Step]] = defaultdict(list)  # by phase, the last step first
        self._loops: dict[Hashable, OpenLoop] = {}
        self._obstacles: dict[Step, str] = {}
        self._has_cut_margins = False
        self._allowed_ops = _MAX_REPEATS * len(ops.by_step)

    def run(self, program: Program) -> Grouped:
        self._needed_in = dict.fromkeys(program.results, 0)
        for step in reversed(program.steps):
            self._visit(step)

        steps: list[Step] = []
        loops: dict[TileLoop, OpenLoop] = {}
        open_loops = list(reversed(self._loops.values()))
        for phase in sorted({*self._untiled, *(loop.phase for loop in open_loops)}, reverse=True):
            steps += reversed(self._untiled[phase])
            for loop in open_loops:
                if loop.phase == phase:
                    built = loop.build(self._cost_model.mesh)
                    loops |= {step: loop for step in built if isinstance(step, TileLoop)}
                    steps += built
        return Grouped(steps, loops, self._reads, self._obstacles, self._has_cut_margins)

    def _visit(self, step: Step) -> None:
        reads = [read for value in step.outputs for read in self._reads.get(value, ())]
        needed = [value for value in step.outputs if value in self._needed_in]
        if not (reads or needed or self._order.must_run(step)):
            return  # It is a halo that a loop's wide one has replaced.
        # The latest phase that leaves the results in time for all who need them in full.
        latest = max([self._order.latest_phase(step), *map(self._needed_in.__getitem__, needed)])
        op = self._ops.by_step.get(step)
        try:
            if op is None:
                raise CannotTile(self._ops.obstacles[step])
            if reads and not needed and self._compute_in_readers(op, reads):
                return
            kept = [value for value in step.outputs if value in needed or value in self._reads]
            if kept and self._gains_from_tiles(op):
                self._keep_from_loop(op, kept, reads, latest)
                return
        except CannotTile as obstacle:
            self._obstacles[step] = str(obstacle)
        phase = max([latest, *(loop.phase for loop, _ in reads)])
        self._untiled[phase].append(step)
        self._order.note(step, phase)
        self._need(step.used_tensors(), phase)

    def _need(self, values: Iterable[Sharded], phase: int) -> None:
        for value in values:
            self._needed_in[value] = max(self._needed_in.get(value, 0), phase)

    # Computing a tensor's tiles where they are read.

    def _compute_in_readers(self, op: TileableOp, reads: Sequence[tuple[OpenLoop, Tile]]) -> bool:
        """Adds an op to each loop that reads its results, unless those are better kept."""
        loops = {loop for loop, _ in reads}
        may_fail_late = op.step.may_fail and all(
            loop.phase <= self._order.latest_phase(op.step) for loop in loops
        )
        size = sum(self._ops.bytes[value] for value in op.step.outputs)
        is_keepable = size <= self._policy.keepable
        if may_fail_late or (is_keepable and len(loops) > 1):
            return False
        try:
            requests = self._requests(op, reads)
            runs = [self._runs_to_compute(op, request) for request in requests]
            if is_keepable and any(map(self._is_outgrown, [op] * len(runs), requests, runs)):
                return False
            tiled = [self._expand(op, *pair) for pair in zip(requests, runs, strict=True)]
        except CannotTile:
            return False
        for request, tiled_op in zip(requests, tiled, strict=True):
            self._add(tiled_op, request.loop, request.reads)
        return True

    def _requests(self, op: TileableOp, reads: Sequence[tuple[OpenLoop, Tile]]) -> list[_Request]:
        """Groups the reads by loop and by labels. Raises CannotTile if one cannot be met there."""
        mesh = self._cost_model.mesh
        requests: dict[Hashable, _Request] = {}
        for loop, read in reads:
            labels = op.labels_for(read.source, read.extents)
            computed = op.result_extents(read.source, labels)
            common = {axis: finer(computed[axis], read.extents[axis]) for axis in labels}
            is_strided = any(run.step != 1 for runs in read.runs.values() for run in runs)
            if is_strided and common != read.extents:
                raise CannotTile("its tiles do not line up with its shape")
            for extents in (computed, common):
                view = View(read.source, extents, mesh)
                if any(view.mesh_axes(axis) != loop.axes[axis].mesh_axes for axis in labels):
                    raise CannotTile("it is split in another way than the loop")
            if not op.step.place.covers(loop.place, mesh) or self._is_repeated(op, loop, labels):
                raise CannotTile("it is better computed before the loop")
            key = (loop, frozenset(labels.items()))
            requests.setdefault(key, _Request(loop, labels, [])).reads.append(read)
        return list(requests.values())

    def _is_repeated(self, op: TileableOp, loop: OpenLoop, labels: LabelExtents) -> bool:
        """Whether each tile along some axis would repeat the same work, as for attention's keys.

        That is accepted for what is as cheap as a mask.
        """
        lacking = {axis for axis in loop.axes if axis.tiles > 1 and axis not in labels}
        if lacking and op.step.work:
            return True
        return any(lacking & self._ops.reach.tiled_axes(value) for value in op.step.outputs)

    def _runs_to_compute(
        self, op: TileableOp, request: _Request, with_core: bool = False
    ) -> dict[TileAxis, IndexRun]:
        """For each axis, the range of the op's label that holds all that is read of its results."""
        runs = {}
        for axis, label in request.labels.items():
            axis_runs = request.loop.axes[axis]
            size = op.extent_size(label)
            wanted = [axis_runs.core(size)] if with_core or op.checks_values else []
            for read in request.reads:
                computed = op.result_extents(read.source, request.labels)[axis]
                for run in map(axis_runs.enclosing, read.runs[axis]):
                    wanted.append(axis_runs.named_run(rescaled(run, read.extents[axis], computed)))
            runs[axis] = axis_runs.hull(wanted, size)
        return runs

    def _is_outgrown(
        self, op: TileableOp, request: _Request, runs: Mapping[TileAxis, IndexRun]
    ) -> bool:
        growth = 1.0
        for axis, run in runs.items():
            size = op.extent_size(request.labels[axis])
            growth *= 1 + request.loop.axes[axis].margin(run, size).overhead
        is_outgrown = growth - 1 > self._policy.max_overhead
        self._has_cut_margins |= is_outgrown
        return is_outgrown

    def _expand(
        self, op: TileableOp, request: _Request, runs: Mapping[TileAxis, IndexRun]
    ) -> TiledOp:
        tiled = expand_for_tile(op, request.labels, runs, request.loop.axes, self._cost_model)
        if any(read.source not in tiled.results for read in request.reads):
            raise CannotTile("it does not give all its results by tiles")
        return tiled

    def _add(self, tiled: TiledOp, loop: OpenLoop, served: Sequence[Tile]) -> None:
        self._allowed_ops -= 1
        if self._allowed_ops < 0:
            raise TooMuchRepeated
        loop.ops.append(tiled)
        self._order.note(tiled.op.step, loop.phase)
        for read in served:
            read.holder = tiled.results[read.source]
        for read in tiled.reads:
            self._reads[read.source].append((loop, read))
        self._need(tiled.whole, loop.phase)

    # Keeping a tensor in full.

    def _gains_from_tiles(self, op: TileableOp) -> bool:
        """Whether computing the op by tiles could spare one of its large operands."""
        if op.step.is_view:
            return False
        for operand in op.operands.values():
            producer = self._producer_of(operand)
            while producer and producer.step.is_view and operand not in self._needed_in:
                operand = next(iter(producer.operands.values()))
                producer = self._producer_of(operand)
            is_large = producer is not None and self._ops.bytes[operand] > self._policy.small
            if is_large and operand not in self._needed_in:
                return True
        return False

    def _producer_of(self, value: Sharded) -> TileableOp | None:
        step = self._ops.producers.get(value)
        return None if step is None else self._ops.by_step.get(step)

    def _keep_from_loop(
        self,
        op: TileableOp,
        kept: Sequence[Sharded],
        reads: Sequence[tuple[OpenLoop, Tile]],
        latest: int,
    ) -> None:
        """Makes tensors results of a loop: of the first that reads them, or of one before it."""
        first_phase = max((loop.phase for loop, _ in reads), default=0)
        first_reads = [(loop, read) for loop, read in reads if loop.phase == first_phase]
        if first_phase > latest and self._keep_from_reader(op, kept, first_reads):
            return
        labels, mesh_axes = self._labels_of_results(op, kept)
        phase = max(first_phase, latest) + 1
        owner = None if self._shares_loops else op
        key = (phase, op.step.place, frozenset(mesh_axes.items()), owner)
        loop = self._loops.get(key) or self._new_loop(op, labels, mesh_axes, phase)
        request = _Request(loop, labels, [])
        self._add_results(op, kept, request, self._runs_to_compute(op, request, with_core=True))
        self._loops[key] = loop

    def _keep_from_reader(
        self, op: TileableOp, kept: Sequence[Sharded], reads: Sequence[tuple[OpenLoop, Tile]]
    ) -> bool:
        """Lets a loop that computes an op's tiles for its own use also put them together."""
        try:
            request, *others = self._requests(op, reads)
            loop = request.loop
            has_all_axes = request.labels.keys() == loop.axes.keys()
            if others or not (self._shares_loops and has_all_axes and op.step.place == loop.place):
                return False
            runs = self._runs_to_compute(op, request, with_core=True)
            if self._is_outgrown(op, request, runs):
                return False
            self._add_results(op, kept, request, runs)
        except CannotTile:
            return False
        return True

    def _add_results(
        self,
        op: TileableOp,
        kept: Sequence[Sharded],
        request: _Request,
        runs: Mapping[TileAxis, IndexRun],
    ) -> None:
        tiled = self._expand(op, request, runs)
        self._check_results(op, kept, request.labels, tiled)
        self._add(tiled, request.loop, request.reads)
        request.loop.results += [Result(tiled, value) for value in kept]

    def _check_results(
        self, op: TileableOp, kept: Sequence[Sharded], labels: LabelExtents, tiled: TiledOp
    ) -> None:
        """Raises CannotTile unless the tiles of each result can be put together."""
        for value in kept:
            if value not in tiled.results:
                raise CannotTile("it does not give all its results by tiles")
            extents = tiled.results[value].extents
            if any(op.is_kept(labels[axis].label) for axis in labels if axis not in extents):
                raise CannotTile("it does not give all its results by tiles")
            if View(value, extents, self._cost_model.mesh).rank > MAX_RESULT_RANK:
                raise CannotTile("its result has too many dimensions")

    def _new_loop(
        self, op: TileableOp, labels: LabelExtents, mesh_axes: Mapping[TileAxis, Axes], phase: int
    ) -> OpenLoop:
        axes = {
            axis: TileRuns(
                axis.tiles,
                op.extent_size(labels[axis]),
                mesh_axes[axis],
                self._symbols,
                self._cost_model,
            )
            for axis in sorted(labels)
        }
        return OpenLoop(phase, axes, op.step.place)

    def _labels_of_results(
        self, op: TileableOp, kept: Sequence[Sharded]
    ) -> tuple[dict[TileAxis, LabelExtent], dict[TileAxis, Axes]]:
        """A label for each axis that can run through an op, and the mesh axes that split it.

        A label that the results have comes first: attention goes by queries, and not by keys.
        """
        labels: dict[TileAxis, LabelExtent] = {}
        mesh_axes: dict[TileAxis, Axes] = {}
        obstacle = CannotTile("no tiled dimension reaches it")
        reached = self._ops.reach.labels(op.factors, op.operands)
        for axis in sorted(reached, key=lambda axis: (axis.tiles > 1, -axis.tiles)):
            if axis.tiles == 1 and axis not in self._ops.halo_axes:
                continue
            for extent in sorted(reached[axis], key=lambda each: not op.is_kept(each.label)):
                try:
                    tried = {**labels, axis: op.checked(extent)}
                    tried_axes = {**mesh_axes, axis: self._mesh_axes(op, tried, axis)}
                    if axis.tiles > 1:
                        self._try(op, kept, tried, tried_axes)
                except CannotTile as error:
                    obstacle = error
                else:
                    labels, mesh_axes = tried, tried_axes
                    break
        if not any(axis.tiles > 1 for axis in labels):
            raise obstacle
        return labels, mesh_axes

    def _mesh_axes(self, op: TileableOp, labels: LabelExtents, axis: TileAxis) -> Axes:
        """The mesh axes that split a tile axis's extent, in the op's own tensors."""
        expanded = op.expanded
        tensors = [*zip(expanded.results, op.factors.results, strict=True)]
        for position, operand in reversed(list(expanded.operands.items())):
            tensors.append((operand, op.factors.operands[position] or []))
        for value, tensor in tensors:
            extents = extents_on(tensor, labels)
            if axis in extents:
                return View(value, extents, self._cost_model.mesh).mesh_axes(axis)
        raise CannotTile("no tiled dimension reaches it")

    def _try(
        self,
        op: TileableOp,
        kept: Sequence[Sharded],
        labels: LabelExtents,
        mesh_axes: Mapping[TileAxis, Axes],
    ) -> None:
        """Raises CannotTile unless a loop along these labels could give the tensors."""
        request = _Request(self._new_loop(op, labels, mesh_axes, phase=0), labels, [])
        tiled = self._expand(op, request, self._runs_to_compute(op, request, with_core=True))
        self._check_results(op, kept, labels, tiled)
