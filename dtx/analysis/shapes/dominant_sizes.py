"""One-way broadcasts, whose result is assumed to have the size of one operand.

That operand's size is the broadcast's *dominant size*, and only the other operands may be 1. For
example, a batch of B rows is multiplied by a mask of M rows, which gives broadcast(B, M) rows. With
B dominant, the mask may still have 1 row or B rows, but later ops see a batch of plain B.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from dtx.ir import Dim, dims

Dominance = tuple[Dim, Dim]  # a broadcast, and its dominant size


@dataclass
class DominantSizes:
    """The dominant sizes that have been chosen so far."""

    _by_broadcast: dict[Dim, Dim] = field(default_factory=dict)

    def of(self, size: Dim) -> Dim:
        """The dominant size of a broadcast, or `size` itself if none is known.

        If broadcast(A, B, C) equals A, then so does any broadcast in between, such as
        broadcast(A, B).
        """
        operands = dims.broadcast_sizes(size)
        for broadcast, dominant in self._by_broadcast.items():
            if dims.broadcast_sizes(dominant) < operands <= dims.broadcast_sizes(broadcast):
                return self.of(dominant)
        return size

    def add(self, choices: Iterable[Dominance]) -> bool:
        """Record choices, and return whether any is new. A broadcast keeps its first choice."""
        count_before = len(self._by_broadcast)
        for broadcast, dominant in choices:
            if self.of(broadcast) == broadcast:
                self._by_broadcast[broadcast] = dominant
        return len(self._by_broadcast) > count_before

    def substitute(self, rewrite: Callable[[Dim], Dim]) -> None:
        """Rewrite all sizes, and drop the choices that this makes trivial."""
        rewritten = {}
        for old_broadcast, old_dominant in self._by_broadcast.items():
            broadcast = rewrite(old_broadcast)
            dominant = rewrite(old_dominant)
            if broadcast != dominant:
                rewritten[broadcast] = dominant
        self._by_broadcast = rewritten
