"""Finding the users of a Program's tensors, as `ir.editing.Users` does for a graph's."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol, TypeVar

from dtx.spmd import Sharded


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
