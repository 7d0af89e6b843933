"""TODO"""

from dataclasses import dataclass, field

from dtx.ir import Node, Value
from dtx.sharding import Axes, Sharding


@dataclass(frozen=True)
class Reason:
    """A tensor is split over `axes` because `source` is, and `node` ties the two."""

    axes: Axes
    node: Node
    source: Value
    forward: bool


@dataclass
class Shardings:
    shardings: dict[Value, Sharding] = field(default_factory=dict)
    reasons: dict[Value, list[Reason]] = field(default_factory=dict)
    had_conflicts: bool = False

    def of(self, value: Value) -> Sharding:
        return self.shardings.get(value) or Sharding.replicated(value.rank)
