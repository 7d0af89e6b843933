"""Pricing ops and relayouts by dry runs of the planner. Equal cases are run once."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dtx.ir import HANDLES, Node, Value
from dtx.planning.cost.timing import Rates
from dtx.planning.partition.expander import Expander, Site
from dtx.planning.partition.fallback import FallbackExpander
from dtx.planning.resolve.constraints import Constraint
from dtx.search.ilp.problem import Table
from dtx.sharding import CostModel, Sharding, Splits
from dtx.spmd import Assignment, Builder, Exchange, held_as

_SMALL_CONSTANT = 64  # elements; larger ones are data, and do not steer their op


class Fetch(NamedTuple):
    """An exchange of an operand's blocks."""

    operand: int
    sharding: int  # by its number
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

    def ops(
        self, constraint: Constraint, assignments: Sequence[Assignment], needed: tuple[bool, ...]
    ) -> list[Price]:
        """Of the op itself under each assignment. `needed` says which of its results are used."""
        known = self._ops.setdefault((op_kind(constraint), needed), {})
        keys = [
            frozenset((label, _sampled(c, constraint.cost_model)) for label, c in each.items())
            for each in assignments
        ]
        for key, assignment in zip(keys, assignments, strict=True):
            if key not in known:
                known[key] = self._op(constraint, assignment, needed)
        return [known[key] for key in keys]

    def moves(
        self,
        value: Value,
        sources: Sequence[Sharding],
        targets: Sequence[Sharding],
        cost_model: CostModel,
    ) -> Table:
        """Seconds for the relayout from each source to each target."""
        known = self._moves.setdefault(tensor_kind(value, cost_model), {})
        rows, columns = (
            [self.number(sharding, cost_model) for sharding in each] for each in (sources, targets)
        )
        distinct = dict(zip(columns, targets, strict=True))
        for row, source in dict(zip(rows, sources, strict=True)).items():
            for column, target in distinct.items():
                if (row, column) not in known:
                    known[row, column] = self._move(value, source, target, cost_model)
        return np.array([[known[row, column] for column in columns] for row in rows])

    def number(self, sharding: Sharding, cost_model: CostModel) -> int:
        """Equal for shardings that are equal at the sample, in whichever signature."""
        key = (
            tuple(_sampled(splits, cost_model) for splits in sharding.dims),
            sharding.pending,
            sharding.reducer,
        )
        return self._numbers.setdefault(key, len(self._numbers))

    def _op(
        self, constraint: Constraint, assignment: Assignment, needed: tuple[bool, ...]
    ) -> Price:
        node, cost_model, builder = (
            constraint.node,
            constraint.cost_model,
            Builder(constraint.cost_model),
        )
        builder.node = node
        pairs = zip(node.inputs, constraint.operand_shardings(assignment), strict=True)
        operands = [
            held_as(value, sharding or Sharding.replicated(value.rank)) for value, sharding in pairs
        ]
        if constraint.factors is None:
            results = FallbackExpander(builder).run(node, operands, "")
        else:
            results = Expander(builder).run(
                Site(node, constraint.factors, dict(enumerate(operands))), assignment
            )
        builder.program.remove_dead_steps(set(itertools.compress(results, needed)))
        seconds, fetches = 0.0, []
        for step in builder.program.steps:
            taken = self._rates.step_seconds(step, cost_model)
            if isinstance(step, Exchange) and (source := step.inputs[0]) in operands:
                number = self.number(source.sharding, cost_model)
                fetches.append(
                    Fetch(
                        operands.index(source), number, {*step.axes}, step.purpose == "Halo", taken
                    )
                )
            else:
                seconds += taken
        return Price(seconds, fetches)

    def _move(
        self, value: Value, source: Sharding, target: Sharding, cost_model: CostModel
    ) -> float:
        if source == target:
            return 0.0
        if target.pending or value.dtype in HANDLES:
            return np.inf
        if not source.pending and source.contains(target):
            return 0.0
        builder = Builder(cost_model)
        builder.node = Node(value.name, "Identity", [])
        builder.relayout(held_as(value, source), target)
        return self._rates.seconds(builder.program, cost_model)

    def gathers(self, handle: Value, source: Sharding, cost_model: CostModel) -> float:
        """Seconds to make a whole copy of a split variable."""
        assert handle.held is not None
        return self._move(
            replace(handle, dtype=handle.held), source, Sharding.replicated(handle.rank), cost_model
        )


def local_bytes(value: Value, shardings: Sequence[Sharding], cost_model: CostModel) -> Table:
    """On the fullest device, under each sharding."""
    sizes = {
        sharding: held_as(value, sharding).local_bytes(cost_model).max()
        for sharding in set(shardings)
    }
    return np.array([sizes[sharding] for sharding in shardings], np.float64)


def tensor_kind(value: Value, cost_model: CostModel) -> Hashable:
    return (
        value.dtype,
        value.held,
        *((cost_model.size(size), isinstance(size, int)) for size in value.dims),
    )


def op_kind(constraint: Constraint) -> Hashable:
    """Equal for ops that cost the same however they are split."""
    node = constraint.node
    steering = (
        v.constant
        for v in node.inputs
        if v.constant is not None and 0 < v.constant.size <= _SMALL_CONSTANT
    )
    return (
        node.op,
        *(each.locality and each.locality.is_sure for each in node.inputs),
        repr(
            [
                item
                for item in node.attrs.items()
                if item[0] != "value" and not item[0].startswith("_")
            ]
        ),
        repr([array.tolist() for array in steering if array.dtype.kind in "iubO"]),
        *(tensor_kind(value, constraint.cost_model) for value in (*node.inputs, *node.outputs)),
    )


def _sampled(splits: Splits, cost_model: CostModel) -> Hashable:
    return tuple(
        (split.axes, cost_model.size(split.outer), cost_model.size(split.inner)) for split in splits
    )
