"""The layout search as plain numbers: decisions with options, and tables of what those cost."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Table: TypeAlias = NDArray[np.float64]


@dataclass(eq=False)
class Decision:
    """A choice among `count` options: how to split an op and its followers, or shard a tensor."""

    name: str
    kind: Hashable  # Decisions of one kind have the same options.
    count: int


Choices: TypeAlias = Mapping[Decision, int]  # The index of the option taken for each decision.


@dataclass(eq=False)
class Term:
    """A cost that depends on one or two decisions.

    The table has a dimension for each decision. An infinite entry rules its options out.
    """

    decisions: tuple[Decision, ...]
    table: Table

    def simplified(self) -> "Term":
        """Keeps only the table's diagonal if the two decisions are one and the same."""
        if len(self.decisions) == 2 and self.decisions[0] is self.decisions[1]:
            return Term(self.decisions[:1], np.diagonal(self.table))
        return self

    def at(self, choices: Choices) -> float:
        return float(self.table[tuple(choices[decision] for decision in self.decisions)])


@dataclass
class Problem:
    """Decisions, and the terms that add up to each cost. Bytes are those on the fullest device."""

    decisions: list[Decision] = field(default_factory=list)
    seconds: list[Term] = field(default_factory=list)
    # The bytes of each weight.
    weights: list[Term] = field(default_factory=list)
    # The bytes of each input. They only break ties.
    inputs: list[Term] = field(default_factory=list)
    # For each moment at which memory may peak, the bytes of the tensors that are live then.
    moments: list[list[Term]] = field(default_factory=list)


@dataclass(frozen=True)
class Budget:
    """The most bytes that a device may have of weights, and of all memory. None is no limit."""

    weights: int | None = None
    memory: int | None = None

    def times(self, factor: int) -> "Budget":
        return Budget(
            weights=None if self.weights is None else self.weights * factor,
            memory=None if self.memory is None else self.memory * factor,
        )
