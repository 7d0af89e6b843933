"""Decides which tensors exist in full, and which loop computes the tiles of each of the others.

It walks the Program backward. A tensor that some step needs in full becomes a result of a loop.
That loop asks the tensor's op for a tile, which asks its operands' ops for theirs, and so on. The
chain ends at a tensor that is *kept* in full: an input, the result of an op that cannot be tiled,
or a tensor that the Policy finds cheaper to keep than to compute again.

Loops run in *phases*, which are numbered backward from the outputs. The untiled steps of phase 2
come first, then its loops, then the untiled steps of phase 1, its loops, and those of phase 0.
"""

import contextlib
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dtx.planning.tiling.extents import CannotTile, have_same_tiles
from dtx.planning.tiling.loops import OpenLoop, Result
from dtx.planning.tiling.ops import TileableOp, TileableOps
from dtx.planning.tiling.order import Order
from dtx.planning.tiling.requests import Request, request_of_new_loop, requests_of_readers
from dtx.planning.tiling.runs import SymbolSource
from dtx.planning.tiling.tile_expansion import Tile, TiledOp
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
    has_cut_margins: bool  # whether `max_overhead` made a difference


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
                    built = loop.build(self._cost_model)
                    loops |= {step: loop for step in built if isinstance(step, TileLoop)}
                    steps += built
        return Grouped(steps, loops, self._reads, self._has_cut_margins)

    def _visit(self, step: Step) -> None:
        if step in self._ops.shifts:
            self._read_before_shift(step)
        reads = [read for value in step.outputs for read in self._reads.get(value, ())]
        needed = [value for value in step.outputs if value in self._needed_in]
        if not (reads or needed or self._order.must_run(step)):
            return  # A loop's wide halo has replaced it.
        # The latest phase that leaves the results in time for all who need them in full.
        latest = max([self._order.latest_phase(step), *map(self._needed_in.__getitem__, needed)])
        if op := self._ops.by_step.get(step):
            if reads and not needed and self._compute_in_readers(op, reads):
                return
            kept = [value for value in step.outputs if value in needed or value in self._reads]
            if kept and self._gains_from_tiles(op):
                with contextlib.suppress(CannotTile):
                    self._keep_from_loop(op, kept, reads, latest)
                    return
        phase = max([latest, *(loop.phase for loop, _ in reads)])
        self._untiled[phase].append(step)
        self._order.note(step, phase)
        self._need(step.used_tensors(), phase)

    def _need(self, values: Iterable[Sharded], phase: int) -> None:
        for value in values:
            self._needed_in[value] = max(self._needed_in.get(value, 0), phase)

    def _read_before_shift(self, shift: Step) -> None:
        """Has loops read a shift's operand instead of its result, where the tiles are the same."""
        (source,), (shifted,) = shift.inputs, shift.outputs
        for loop, read in self._reads.pop(shifted, ()):
            if have_same_tiles(source, shifted, read.extents, self._cost_model.mesh):
                read.source = source
            self._reads[read.source].append((loop, read))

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
            requests = requests_of_readers(self._ops, op, reads)
            if is_keepable and any(map(self._is_outgrown, requests)):
                return False
            tiled = [request.expand(self._cost_model) for request in requests]
        except CannotTile:
            return False
        for request, tiled_op in zip(requests, tiled, strict=True):
            self._add(request, tiled_op)
        return True

    def _is_outgrown(self, request: Request) -> bool:
        is_outgrown = request.overhead() > self._policy.max_overhead
        self._has_cut_margins |= is_outgrown
        return is_outgrown

    def _add(self, request: Request, tiled: TiledOp) -> None:
        self._allowed_ops -= 1
        if self._allowed_ops < 0:
            raise TooMuchRepeated
        loop = request.loop
        loop.ops.append(tiled)
        loop.results += [Result(tiled, value) for value in request.kept]
        self._order.note(tiled.op.step, loop.phase)
        for read in request.reads:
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
        if step in self._ops.shifts:
            return self._producer_of(step.inputs[0])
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
        phase = max(first_phase, latest) + 1
        request = request_of_new_loop(self._ops, op, kept, phase, self._symbols)
        mesh_axes = frozenset((axis, runs.mesh_axes) for axis, runs in request.loop.axes.items())
        key = (phase, op.step.place, mesh_axes, None if self._shares_loops else op)
        request = request._replace(loop=self._loops.get(key, request.loop))
        self._add(request, request.expand(self._cost_model))
        self._loops[key] = request.loop

    def _keep_from_reader(
        self, op: TileableOp, kept: Sequence[Sharded], reads: Sequence[tuple[OpenLoop, Tile]]
    ) -> bool:
        """Lets a loop that computes an op's tiles for its own use also put them together."""
        try:
            request, *others = requests_of_readers(self._ops, op, reads)
            loop = request.loop
            has_all_axes = request.labels.keys() == loop.axes.keys()
            if others or not (self._shares_loops and has_all_axes and op.step.place == loop.place):
                return False
            request = request._replace(kept=kept)
            if self._is_outgrown(request):
                return False
            self._add(request, request.expand(self._cost_model))
        except CannotTile:
            return False
        return True
