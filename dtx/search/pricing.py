"""Pricing ops and relayouts by dry runs of the planner. Equal cases are run once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from dtx.ir.dtypes import HANDLES
from dtx.ir.graph import Node, Value
from dtx.planning import costs
from dtx.planning.expander import Expander, Site
from dtx.planning.propagation import Tie
from dtx.rules.factors import Assignment
from dtx.search.problem import Table
from dtx.search.rates import Rates
from dtx.sharding.tiling import Cuts, Tiling
from dtx.sharding.traffic import Meter
from dtx.spmd.builder import Builder
from dtx.spmd.program import held_as

_SMALL_CONSTANT = 64  # elements; larger ones are data, and do not steer their op


class Pricer:
    def __init__(self, rates: Rates) -> None:
        self._rates = rates
        self._ops: dict[Hashable, dict[Hashable, float]] = {}
        self._moves: dict[Hashable, dict[tuple[int, int], float]] = {}
        self._numbers: dict[Hashable, int] = {}

    def ops(self, tie: Tie, assignments: Sequence[Assignment]) -> Table:
        """Seconds for the op itself under each assignment: its arithmetic, its halos and the like."""
        known = self._ops.setdefault(op_kind(tie), {})
        keys = [frozenset((label, _sampled(c, tie.meter)) for label, c in each.items()) for each in assignments]
        for key, assignment in zip(keys, assignments, strict=True):
            if key not in known:
                known[key] = self._op(tie, assignment)
        return np.array([known[key] for key in keys])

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

    def _op(self, tie: Tie, assignment: Assignment) -> float:
        if tie.factors is None or tie.factors.signature.copies or tie.node.op == "Const":
            return 0.0
        builder = Builder(tie.meter)
        builder.node = tie.node
        tilings = operand_tilings(tie, assignment)
        operands = {
            at: held_as(value, tiling or Tiling.whole(value.rank))
            for at, (value, tiling) in enumerate(zip(tie.node.inputs, tilings, strict=True))
        }
        builder.program.results = list(Expander(builder).run(Site(tie.node, tie.factors, operands), assignment))
        builder.program.remove_dead_steps(set())
        return self._rates.seconds(costs.measure(builder.program, tie.meter))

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
        return self._rates.seconds(costs.measure(builder.program, meter))

    def gathers(self, handle: Value, source: Tiling, meter: Meter) -> float:
        """Seconds to make a whole copy of a split variable."""
        assert handle.held is not None
        return self._move(replace(handle, dtype=handle.held), source, Tiling.whole(handle.rank), meter)


def operand_tilings(tie: Tie, assignment: Assignment) -> list[Tiling | None]:
    """None for an operand that the op does not read."""
    if (factors := tie.factors) is None:
        return [Tiling.whole(value.rank) for value in tie.node.inputs]
    return [
        None if uses is None else factors.write(uses, value.rank, assignment, tie.meter.mesh)
        for uses, value in zip(factors.operands, tie.node.inputs, strict=True)
    ]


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
        repr([item for item in node.attrs.items() if item[0] != "value" and not item[0].startswith("_")]),
        repr([array.tolist() for array in steering if array.dtype.kind in "iubO"]),
        *(tensor_kind(value, tie.meter) for value in (*node.inputs, *node.outputs)),
    )


def _sampled(cuts: Cuts, meter: Meter) -> Hashable:
    return tuple((cut.axes, meter.size(cut.outer), meter.size(cut.inner)) for cut in cuts)
