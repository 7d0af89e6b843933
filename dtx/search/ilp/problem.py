"""The search as plain numbers: decisions with options, and tables of what the options cost."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Table: TypeAlias = NDArray[np.float64]


@dataclass(eq=False)
class Decision:
    """How to split one op, and the ops that follow it, or how to hold one tensor."""

    name: str
    kind: Hashable  # decisions of one kind have the same options
    count: int


Choices: TypeAlias = Mapping[Decision, int]


@dataclass(eq=False)
class Term:
    """A cost that depends on one decision or two. The table has a dimension for each; infinity rules a case out."""

    decisions: tuple[Decision, ...]
    table: Table

    def at(self, choices: Choices) -> float:
        return float(self.table[tuple(choices[decision] for decision in self.decisions)])


@dataclass
class Problem:
    decisions: list[Decision] = field(default_factory=list)
    seconds: list[Term] = field(default_factory=list)
    weights: list[Term] = field(default_factory=list)  # bytes on the fullest device
    inputs: list[Term] = field(default_factory=list)  # likewise; these only break ties
    moments: list[list[Term]] = field(
        default_factory=list
    )  # the bytes that are live where memory may peak


@dataclass(frozen=True)
class Budget:
    """Bytes for each device. None is no limit."""

    weights: int | None = None
    memory: int | None = None
