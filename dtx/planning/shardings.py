"""The result of sharding propagation: each tensor's sharding, and the reasons for it."""

from dataclasses import dataclass, field

from dtx.ir import Node, Value
from dtx.sharding import Axes, Sharding


@dataclass(frozen=True)
class Reason:
    """Why a tensor is split over `axes`: `source` is split over them, and `node` links the two."""

    axes: Axes
    node: Node
    source: Value
    forward: bool  # the tensor is a result of `node`, and not an operand


@dataclass
class Shardings:
    """The sharding of every tensor of a model. A tensor without an entry is replicated."""

    by_value: dict[Value, Sharding] = field(default_factory=dict)
    reasons: dict[Value, list[Reason]] = field(default_factory=dict)
    had_conflicts: bool = False  # the tensors of some op asked for incompatible splits

    def of(self, value: Value) -> Sharding:
        return self.by_value.get(value) or Sharding.replicated(value.rank)
