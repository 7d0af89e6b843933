"""Finds the moments of a call at which memory may peak, on the planner's own timeline."""

from collections.abc import Callable

import numpy as np

from dtx.ir import DType, Node, Value
from dtx.planning.cost.liveness import Span, Timeline
from dtx.planning.cost.scratch import with_allocator_slack
from dtx.planning.partition.partitioner import Partitioned
from dtx.search.ilp.problem import Term

MAX_MOMENTS = 48  # For each of the two rankings in `Moments.fullest`.


class Moments:
    """Collects the terms for the memory that is live at each moment of a signature.

    The program in which nothing is split says when each tensor is live. How large it is then
    depends on the search's decisions.
    """

    def __init__(self, unsplit: Partitioned) -> None:
        self._timeline = Timeline(unsplit.program)
        self._now = 0
        self._values = {tensor: value for value, tensor in reversed(unsplit.held.items())}
        self._moment_of = {
            step.node: moment for moment, step in enumerate(self._timeline.moments) if step
        }
        self._temporaries: list[tuple[Span, Term]] = []

    def advance_to(self, node: Node) -> None:
        """Moves on to an op. One without a step of its own shares the moment of the op before."""
        self._now = self._moment_of.get(node, self._now)

    def advance_to_end(self) -> None:
        self._now = len(self._timeline.moments) - 1

    def add_temporary(self, size: Term, loop: Node | None = None) -> None:
        """Adds a buffer that is live during the current op, or else throughout `loop`."""
        if not size.table.any():
            return
        span = Span(self._now, self._now) if loop is None else self._span_of_loop(loop)
        self._temporaries.append((span, size))

    def _span_of_loop(self, loop: Node) -> Span:
        first = self._moment_of.get(loop, self._now)
        step = self._timeline.moments[first]
        if step is None:
            return Span(first, first)
        return Span(first, max(self._moment_of[inner.node] for inner in step.walk()))

    def fullest(self, size_of: Callable[[Value], Term]) -> list[list[Term]]:
        """The sizes of the live buffers, for each moment that may be the peak.

        Those are the fullest moments if every buffer is at its largest, and if every buffer is at
        its smallest. Repeated layers give equally full moments, of which one is kept.
        """
        buffers = []
        for tensor, span in self._timeline.spans.items():
            value = self._values.get(tensor, tensor)
            if value.dtype != DType.resource:
                buffers.append((span, size_of(value)))
        buffers += self._temporaries
        buffers = [
            (span, Term(size.decisions, with_allocator_slack(size.table))) for span, size in buffers
        ]

        totals = np.zeros((len(self._timeline.moments), 2))
        for span, size in buffers:
            totals[span.first : span.last + 1] += size.table.max(), size.table.min()
        distinct_totals, distinct_moments = np.unique(totals, axis=0, return_index=True)
        rankings = np.argsort(-distinct_totals, axis=0, kind="stable")
        kept_moments = np.unique(distinct_moments[rankings[:MAX_MOMENTS]])
        return [
            [size for span, size in buffers if span.first <= moment <= span.last]
            for moment in kept_moments
        ]
