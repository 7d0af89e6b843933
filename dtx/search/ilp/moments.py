"""The moments of a call at which memory may peak, on the planner's own timeline."""

from collections.abc import Callable

import numpy as np

from dtx.ir import DType, Node, Value
from dtx.planning.cost.liveness import Span, Timeline
from dtx.planning.partition.partitioner import Partitioned
from dtx.search.ilp.problem import Term

MAX_MOMENTS = 48  # by each of two measures


class Moments:
    """The unsplit program says when each tensor is live. The search's choices say how large it is."""

    def __init__(self, unsplit: Partitioned) -> None:
        self._timeline, self._now = Timeline(unsplit.program), 0
        self._tensors = {held: value for value, held in reversed(unsplit.held.items())}
        self._places = {step.node: at for at, step in enumerate(self._timeline.moments) if step}
        self._scratch: list[tuple[Span, Term]] = []

    def reach(self, node: Node | None) -> None:
        """Go on to an op, or to the end. One without a step of its own shares the moment of the op before."""
        self._now = self._places.get(node, self._now) if node else len(self._timeline.moments) - 1

    def add_scratch(self, size: Term, loop: Node | None = None) -> None:
        """For this op alone, or for all of a loop."""
        if size.table.any():
            first = self._places.get(loop, self._now) if loop else self._now
            step = self._timeline.moments[first]
            inner = (self._places[each.node] for each in step.walk()) if loop and step else ()
            self._scratch.append((Span(first, max(inner, default=first)), size))

    def fullest(self, size_of: Callable[[Value], Term]) -> list[list[Term]]:
        """The fullest if nothing is split, and if all is. Repeated layers give equal ones, kept once."""
        tensors = (
            (span, self._tensors.get(held, held)) for held, span in self._timeline.spans.items()
        )
        sized = [
            (span, size_of(value)) for span, value in tensors if value.dtype != DType.resource
        ] + self._scratch
        totals = np.zeros((len(self._timeline.moments), 2))
        for span, size in sized:
            totals[span.first : span.last + 1] += size.table.max(), size.table.min()
        sizes, moments = np.unique(totals, axis=0, return_index=True)
        chosen = np.unique(moments[np.argsort(-sizes, axis=0, kind="stable")[:MAX_MOMENTS]])
        return [[size for span, size in sized if span.first <= at <= span.last] for at in chosen]
