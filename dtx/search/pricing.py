"""Pricing ops and relayouts by dry runs of the planner. Equal cases are run once."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dtx.ir import HANDLES, Node, Value
from dtx.planning.expander import Expander, Site
from dtx.planning.fallback import WholeRunner
from dtx.planning.ties import Tie
from dtx.planning.timing import Rates
from dtx.search.problem import Table
from dtx.sharding import Cuts, Meter, Tiling
from dtx.spmd import Assignment, Builder, Exchange, held_as

_SMALL_CONSTANT = 64  # elements; larger ones are data, and do not steer their op


class Fetch(NamedTuple):
    """An exchange of an operand's blocks."""

    operand: int
    tiling: int  # by its number
    axes: set[str]
    is_halo: bool
    seconds: float


class Price(NamedTuple):
    seconds: float
    fetches: list[Fetch]  # on top of that


class Pricer:
    def __init__(self, rates: Rates) -> None:
        self._rates = rates
        self._ops: dict[Hashable, dict[Hashable, Price]] = {}
        self._moves: dict[Hashable, dict[tuple[int, int], float]] = {}
        self._numbers: dict[Hashable, int] = {}

    def ops(self, tie: Tie, assignments: Sequence[Assignment], needed: tuple[bool, ...]) -> list[Price]:
        """Of the op itself under each assignment. `needed` says which of its results are used."""
        known = self._ops.setdefault((op_kind(tie), needed), {})
        keys = [frozenset((label, _sampled(c, tie.meter)) for label, c in each.items()) for each in assignments]
        for key, assignment in zip(keys, assignments, strict=True):
            if key not in known:
                known[key] = self._op(tie, assignment, needed)
        return [known[key] for key in keys]

    def moves(self, value: Value, sources: Sequence[Tiling], targets: Sequence[Tiling], meter: Meter) -> Table:
        """Seconds for the relayout from each source to each target."""
        known = self._moves.setdefault(tensor_kind(value, meter), {})
        rows, columns = ([self.number(tiling, meter) for tiling in each] for each in (sources, targets))
        distinct = dict(zip(columns, targets, strict=True))
        for row, source in dict(zip(rows, sources, strict=True)).items():
            for column, target in distinct.items():
                if (row, column) not in known:
                    known[row, column] = self._move(value, source, target, meter)
        return np.array([[known[row, column] for column in columns] for row in rows])

    def number(self, tiling: Tiling, meter: Meter) -> int:
        """Equal for tilings that are equal at the sample, in whichever signature."""
        key = (tuple(_sampled(cuts, meter) for cuts in tiling.dims), tiling.pending, tiling.reducer)
        return self._numbers.setdefault(key, len(self._numbers))

    def _op(self, tie: Tie, assignment: Assignment, needed: tuple[bool, ...]) -> Price:
        node, meter, builder = tie.node, tie.meter, Builder(tie.meter)
        builder.node = node
        pairs = zip(node.inputs, tie.operand_tilings(assignment), strict=True)
        operands = [held_as(value, tiling or Tiling.whole(value.rank)) for value, tiling in pairs]
        if tie.factors is None:
            results = WholeRunner(builder).run(node, operands, "")
        else:
            results = Expander(builder).run(Site(node, tie.factors, dict(enumerate(operands))), assignment)
        builder.program.remove_dead_steps(set(itertools.compress(results, needed)))
        seconds, fetches = 0.0, []
        for step in builder.program.steps:
            taken = self._rates.step_seconds(step, meter)
            if isinstance(step, Exchange) and (source := step.inputs[0]) in operands:
                number = self.number(source.tiling, meter)
                fetches.append(Fetch(operands.index(source), number, {*step.axes}, step.purpose == "Halo", taken))
            else:
                seconds += taken
        return Price(seconds, fetches)

    def _move(self, value: Value, source: Tiling, target: Tiling, meter: Meter) -> float:
        if source == target:
            return 0.0
        if target.pending or value.dtype in HANDLES:
            return np.inf
        if not source.pending and source.contains(target):
            return 0.0
        builder = Builder(meter)
        builder.node = Node(value.name, "Identity", [])
        builder.relayout(held_as(value, source), target)
        return self._rates.seconds(builder.program, meter)

    def gathers(self, handle: Value, source: Tiling, meter: Meter) -> float:
        """Seconds to make a whole copy of a split variable."""
        assert handle.held is not None
        return self._move(replace(handle, dtype=handle.held), source, Tiling.whole(handle.rank), meter)


def local_bytes(value: Value, tilings: Sequence[Tiling], meter: Meter) -> Table:
    """On the fullest device, under each tiling."""
    sizes = {tiling: held_as(value, tiling).local_bytes(meter).max() for tiling in set(tilings)}
    return np.array([sizes[tiling] for tiling in tilings], np.float64)


def tensor_kind(value: Value, meter: Meter) -> Hashable:
    return (value.dtype, value.held, *((meter.size(size), isinstance(size, int)) for size in value.dims))


def op_kind(tie: Tie) -> Hashable:
    """Equal for ops that cost the same however they are split."""
    node = tie.node
    steering = (v.constant for v in node.inputs if v.constant is not None and 0 < v.constant.size <= _SMALL_CONSTANT)
    return (
        node.op,
        *(each.locality and each.locality.is_sure for each in node.inputs),
        repr([item for item in node.attrs.items() if item[0] != "value" and not item[0].startswith("_")]),
        repr([array.tolist() for array in steering if array.dtype.kind in "iubO"]),
        *(tensor_kind(value, tie.meter) for value in (*node.inputs, *node.outputs)),
    )


def _sampled(cuts: Cuts, meter: Meter) -> Hashable:
    return tuple((cut.axes, meter.size(cut.outer), meter.size(cut.inner)) for cut in cuts)
