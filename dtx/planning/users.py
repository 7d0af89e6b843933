"""Finding the users of a Program's tensors, as `ir.editing.Users` does for a graph's."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol, TypeVar

from dtx.analysis.fetches import outputs_needing
from dtx.ir import Function
from dtx.spmd import Program, Sharded, Step


class _UsesTensors(Protocol):
    def used_tensors(self) -> Iterable[Sharded]: ...


User = TypeVar("User", bound=_UsesTensors)


def users_by_tensor(steps: Iterable[User]) -> defaultdict[Sharded, list[User]]:
    """For each tensor, those of the steps that use it, in order and once for each use.

    A loop or a branch counts as a user of everything that its regions use.
    """
    users: defaultdict[Sharded, list[User]] = defaultdict(list)
    for step in steps:
        for value in step.used_tensors():
            users[value].append(step)
    return users


def outputs_needing_steps(function: Function, program: Program) -> dict[Step, frozenset[str]]:
    """The keys of the outputs that need each step. A step that none needs runs for all of them."""
    outputs_of_value: dict[Sharded, set[str]] = defaultdict(set)
    for key, result in zip(function.output_keys, program.results, strict=True):
        outputs_of_value[result].add(key)

    outputs_of_step = {}
    for step in reversed(program.steps):
        outputs: set[str] = set()
        for inner in step.walk():
            outputs.update(outputs_needing(inner.node, function.needed_by))
        for value in step.outputs:
            outputs.update(outputs_of_value[value])
        if not outputs:
            outputs.update(function.output_keys)
        outputs_of_step[step] = frozenset(outputs)
        for value in step.used_tensors():
            outputs_of_value[value].update(outputs)
    return outputs_of_step
