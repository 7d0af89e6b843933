"""Runs the replicated work after an AllReduce on one device only. It is a step of `schedule`.

In shared memory, an AllReduce sums on the first device of each group, the leader, which passes the
sum to the others. If all of them then do the same work on it, the leader may as well do that alone,
and pass on the result. In a tensor-parallel transformer, that covers every bias, residual and
normalisation.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from dtx.ir import HANDLES, Dim, Effect, dims
from dtx.ir.traversal import reachable
from dtx.planning.users import users_by_tensor
from dtx.sharding import CostModel
from dtx.spmd import AllReduce, Compute, Program, Sharded, Step


def move_work_to_leaders(
    program: Program, reductions: Sequence[AllReduce], cost_model: CostModel
) -> None:
    """Sets `leader_axes` on reductions and the steps after them, where that moves the same bytes.

    The reductions must all have the same axes and the same place.
    """
    work = _WorkAfterSums(program, reductions)
    for component in work.components():
        if work.can_stay_on_leaders(component, cost_model):
            for value in component:
                work.producers[value].leader_axes = reductions[0].axes


class _WorkAfterSums:
    """The replicated steps that depend on some reductions' results, directly or through others."""

    def __init__(self, program: Program, reductions: Sequence[AllReduce]) -> None:
        self._axes = reductions[0].axes
        self._place = reductions[0].place
        self._sums = {step.outputs[0] for step in reductions}
        self._users = users_by_tensor(program.steps)
        self._returned = set(program.results)
        self._steps = self._without_trailing_views(self._find_steps(program))
        # Of each tensor that might exist on the leaders only.
        self.producers = {
            value: step for step in (*self._steps, *reductions) for value in step.outputs
        }

    def _find_steps(self, program: Program) -> list[Step]:
        on_other_leaders = {
            value for step in program.steps if step.leader_axes for value in step.outputs
        }
        reached = set(self._sums)
        steps = []
        for step in program.steps:
            if reached.isdisjoint(step.inputs) or step.place != self._place:
                continue
            tensors = (*step.inputs, *step.outputs)
            if (
                _is_light_and_pure(step)
                and on_other_leaders.isdisjoint(tensors)
                and all(map(self._is_replicated, tensors))
            ):
                steps.append(step)
                reached.update(step.outputs)
        return steps

    def _is_replicated(self, value: Sharded) -> bool:
        """Whether it is a plain tensor that is the same on all devices of a group."""
        is_plain = (
            value.dtype not in HANDLES and not value.explicit_indices and not value.sharding.pending
        )
        return is_plain and set(self._axes).isdisjoint(value.sharding.axes)

    def _without_trailing_views(self, steps: Sequence[Step]) -> set[Step]:
        """Leaves the last reshapes to all devices. Several views of a tensor would each be sent."""
        kept = set(steps)
        for step in reversed(steps):
            if isinstance(step, Compute) and step.is_view:
                users = (user for value in step.outputs for user in self._users[value])
                if kept.isdisjoint(users):
                    kept.remove(step)
        return kept

    def components(self) -> Iterator[set[Sharded]]:
        """The tensors in connected sets. Each set moves to the leaders entirely, or not at all."""
        remaining = set(self.producers)
        while remaining:
            component = reachable([next(iter(remaining))], self._neighbours)
            remaining -= component
            yield component

    def _neighbours(self, value: Sharded) -> Iterator[Sharded]:
        for step in (*self._users[value], self.producers[value]):
            if step in self._steps:
                tensors = (*step.inputs, *step.outputs)
                yield from (other for other in tensors if other in self.producers)

    def can_stay_on_leaders(self, component: Collection[Sharded], cost_model: CostModel) -> bool:
        """Whether the leaders would send tensors of just the sizes of the sums that they keep."""
        # Every device has to read a size or an element from an anchored tensor.
        if any(value.anchored for value in component):
            return False
        sent = [value for value in component if self._is_needed_by_all(value)]
        # A user on fewer devices, or on others, would not receive what is counted as sent.
        for value in sent:
            if any(user.leader_axes or user.place != self._place for user in self._users[value]):
                return False
        sums = self._sums.intersection(component)
        return _count_sizes(sent, cost_model) == _count_sizes(sums, cost_model)

    def _is_needed_by_all(self, value: Sharded) -> bool:
        return value in self._returned or not self._steps.issuperset(self._users[value])


def _is_light_and_pure(step: Step) -> bool:
    """Whether it computes without side effects, and is no product or convolution."""
    return isinstance(step, Compute) and step.effect == Effect.NONE and step.work is None


def _count_sizes(values: Iterable[Sharded], cost_model: CostModel) -> Counter[tuple[Dim, bytes]]:
    """How many of the tensors have each size: in all, symbolically, and on each device."""
    return Counter(
        (dims.product(value.dims) * value.dtype.size, value.local_bytes(cost_model).tobytes())
        for value in values
    )
