"""Estimates the time of ops and relayouts by dry runs of the planner. Equal cases run once."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dtx.ir import HANDLES, Node, Value
from dtx.planning.cost.timing import Timer
from dtx.planning.partition.expander import Expander, Site
from dtx.planning.partition.fallback import FallbackExpander
from dtx.planning.resolve.constraints import Constraint
from dtx.planning.topology import Topology
from dtx.search.ilp.problem import Table
from dtx.sharding import CostModel, Sharding, Splits
from dtx.spmd import Assignment, Exchange, ProgramBuilder, with_sharding

# A constant operand of up to this many elements may be a parameter of its op, such as an axis or a
# permutation. Larger ones are data.
_SMALL_CONSTANT = 64


class Fetch(NamedTuple):
    """An exchange in which devices get parts of an operand from other blocks, such as a halo."""

    operand: int  # Its position among the op's inputs.
    sharding_id: int
    axes: set[str]
    is_halo: bool
    seconds: float


class Price(NamedTuple):
    """The time of an op. Its fetches are listed apart, since several ops may share one."""

    seconds: float
    fetches: list[Fetch]


class Pricer:
    """Prices ops and relayouts on a machine, and caches the prices by kind of op or tensor.

    `check_time` is called often, and may end the work by raising.
    """

    def __init__(self, topology: Topology, check_time: Callable[[], None] = lambda: None) -> None:
        self._timer = functools.cache(functools.partial(Timer, topology))
        self._check_time = check_time
        self._op_prices: dict[Hashable, dict[Hashable, Price]] = {}
        self._relayout_prices: dict[Hashable, dict[tuple[int, int], float]] = {}
        self._sharding_ids: dict[Hashable, int] = {}

    def op_prices(
        self, constraint: Constraint, assignments: Sequence[Assignment], needed: tuple[bool, ...]
    ) -> list[Price]:
        """An op's price under each assignment. `needed` says which of its results are used."""
        cache = self._op_prices.setdefault((op_kind(constraint), needed), {})
        prices = []
        for assignment in assignments:
            self._check_time()
            key = frozenset(
                (label, _at_sample(splits, constraint.cost_model))
                for label, splits in assignment.items()
            )
            if key not in cache:
                cache[key] = self._price_op(constraint, assignment, needed)
            prices.append(cache[key])
        return prices

    def relayout_seconds(
        self,
        value: Value,
        sources: Sequence[Sharding],
        targets: Sequence[Sharding],
        cost_model: CostModel,
    ) -> Table:
        """The time of a relayout, with a row for each source and a column for each target."""
        cache = self._relayout_prices.setdefault(tensor_kind(value, cost_model), {})
        source_ids = self.sharding_ids(sources, cost_model)
        target_ids = self.sharding_ids(targets, cost_model)
        distinct_sources = dict(zip(source_ids, sources, strict=True))
        distinct_targets = dict(zip(target_ids, targets, strict=True))
        for row, source in distinct_sources.items():
            self._check_time()
            for column, target in distinct_targets.items():
                if (row, column) not in cache:
                    cache[row, column] = self._price_relayout(value, source, target, cost_model)
        return np.array([[cache[row, column] for column in target_ids] for row in source_ids])

    def host_seconds(
        self, value: Value, shardings: Sequence[Sharding], cost_model: CostModel, is_input: bool
    ) -> Table:
        """The time to feed an input or to fetch an output, under each sharding."""
        timer = self._timer(cost_model)
        held = (with_sharding(value, sharding) for sharding in shardings)
        return np.array([timer.host_seconds(tensor, is_input) for tensor in held], np.float64)

    def gather_seconds(self, handle: Value, source: Sharding, cost_model: CostModel) -> float:
        """The time to make a replicated copy of a split variable."""
        assert handle.content_dtype is not None
        contents = replace(handle, dtype=handle.content_dtype)
        return self._price_relayout(contents, source, Sharding.replicated(handle.rank), cost_model)

    def sharding_id(self, sharding: Sharding, cost_model: CostModel) -> int:
        """A number that shardings share if they are equal at the sample sizes, in any signature."""
        splits = tuple(_at_sample(splits, cost_model) for splits in sharding.dims)
        key = (splits, sharding.pending, sharding.reducer)
        return self._sharding_ids.setdefault(key, len(self._sharding_ids))

    def sharding_ids(self, shardings: Sequence[Sharding], cost_model: CostModel) -> list[int]:
        return [self.sharding_id(sharding, cost_model) for sharding in shardings]

    def _price_op(
        self, constraint: Constraint, assignment: Assignment, needed: tuple[bool, ...]
    ) -> Price:
        node = constraint.node
        cost_model = constraint.cost_model
        builder = ProgramBuilder(cost_model)
        builder.node = node
        shardings = constraint.operand_shardings(assignment)
        operands = [
            with_sharding(value, sharding or Sharding.replicated(value.rank))
            for value, sharding in zip(node.inputs, shardings, strict=True)
        ]
        if constraint.factors is None:
            results = FallbackExpander(builder).run(node, operands, "")
        else:
            site = Site(node, constraint.factors, dict(enumerate(operands)))
            results = Expander(builder).run(site, assignment)
        builder.program.remove_dead_steps(set(itertools.compress(results, needed)))

        seconds = 0.0
        fetches = []
        for step in builder.program.steps:
            step_seconds = self._timer(cost_model).step_seconds(step)
            if isinstance(step, Exchange) and step.inputs[0] in operands:
                fetch = Fetch(
                    operand=operands.index(step.inputs[0]),
                    sharding_id=self.sharding_id(step.inputs[0].sharding, cost_model),
                    axes=set(step.axes),
                    is_halo=step.purpose == "Halo",
                    seconds=step_seconds,
                )
                fetches.append(fetch)
            else:
                seconds += step_seconds
        return Price(seconds, fetches)

    def _price_relayout(
        self, value: Value, source: Sharding, target: Sharding, cost_model: CostModel
    ) -> float:
        if source == target:
            return 0.0
        if target.pending or value.dtype in HANDLES:
            return np.inf
        if not source.pending and source.contains(target):
            return 0.0  # Each device slices its own block.
        builder = ProgramBuilder(cost_model)
        builder.node = Node(value.name, "Identity", [])
        builder.relayout(with_sharding(value, source), target)
        return self._timer(cost_model).program_seconds(builder.program)


def local_bytes(value: Value, shardings: Sequence[Sharding], cost_model: CostModel) -> Table:
    """The size of a tensor's largest block, under each sharding."""
    sizes = {
        sharding: with_sharding(value, sharding).local_bytes(cost_model).max()
        for sharding in set(shardings)
    }
    return np.array([sizes[sharding] for sharding in shardings], np.float64)


def tensor_kind(value: Value, cost_model: CostModel) -> Hashable:
    """A key that is equal for tensors with the same type, sample shape and static dimensions."""
    shape = ((cost_model.size(size), isinstance(size, int)) for size in value.dims)
    return (value.dtype, value.content_dtype, *shape)


def op_kind(constraint: Constraint) -> Hashable:
    """A key that is equal for ops that cost the same however they are split."""
    node = constraint.node
    localities = (operand.locality.is_sure if operand.locality else None for operand in node.inputs)
    attributes = [
        (name, value)
        for name, value in node.attrs.items()
        if name != "value" and not name.startswith("_")
    ]
    tensors = (tensor_kind(value, constraint.cost_model) for value in (*node.inputs, *node.outputs))
    return (
        node.op,
        node.compiled,
        *localities,
        repr(attributes),
        repr(_constant_parameters(node)),
        *tensors,
    )


def _constant_parameters(node: Node) -> list[object]:
    """The values of an op's small constant operands of integers, booleans or strings."""
    constants = (operand.constant for operand in node.inputs if operand.constant is not None)
    return [
        array.tolist()
        for array in constants
        if 0 < array.size <= _SMALL_CONSTANT and array.dtype.kind in "iubO"
    ]


def _at_sample(splits: Splits, cost_model: CostModel) -> Hashable:
    """A dimension's splits, with the sample sizes in place of symbols."""
    return tuple(
        (split.axes, cost_model.size(split.outer), cost_model.size(split.inner)) for split in splits
    )
