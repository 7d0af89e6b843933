"""The moments of a call at which memory may peak, and the tensors that are live at each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dtx.ir.graph import Value
from dtx.search.problem import Term

MAX_MOMENTS = 48  # by each of two measures


@dataclass
class _Span:
    size: Term
    first: int
    last: int


class Liveness:
    """Follows the ops in order. A view keeps the tensor behind it alive."""

    def __init__(self) -> None:
        self._now = 0
        self._spans: list[_Span] = []
        self._owners: dict[Value, _Span] = {}
        self._overwrites: dict[int, list[_Span]] = {}

    def may_overwrite(self, operands: Iterable[Value]) -> None:
        """This op's result takes the place of the first of these that is not used again."""
        self._overwrites[self._now] = [self._owners[value] for value in operands if value in self._owners]

    def advance(self) -> None:
        self._now += 1

    def define(self, value: Value, size: Term) -> None:
        """A tensor that is defined again is relaid, and its new size takes the place of the old."""
        if (span := self._owners.get(value)) and span.first == self._now:
            span.size = size
        else:
            self._owners[value] = _Span(size, self._now, self._now)
            self._spans.append(self._owners[value])

    def alias(self, value: Value, viewed: Value) -> None:
        if viewed in self._owners:
            self._owners[value] = self._owners[viewed]

    def use(self, value: Value) -> None:
        if value in self._owners:
            self._owners[value].last = self._now

    def add_scratch(self, size: Term) -> None:
        if size.table.any():
            self._spans.append(_Span(size, self._now, self._now))

    def peaks(self) -> list[list[Term]]:
        """The fullest moments if nothing is split, and if all is. Repeated layers give equal ones, kept once."""
        for at, spans in self._overwrites.items():
            if ending := next((span for span in spans if span.last == at), None):
                ending.last -= 1
        totals = np.zeros((self._now + 1, 2))
        for span in self._spans:
            totals[span.first : span.last + 1] += span.size.table.max(), span.size.table.min()
        sizes, moments = np.unique(totals, axis=0, return_index=True)
        chosen = np.unique(moments[np.argsort(-sizes, axis=0, kind="stable")[:MAX_MOMENTS]])
        return [[span.size for span in self._spans if span.first <= at <= span.last] for at in chosen]
