"""What a local step has each device run. These only name it; lowering writes the nodes."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dtx.ir import Dim, Requirement, Shape
from dtx.sharding import Axes, CostModel, PerDevice, Sharding, Splits

Label: TypeAlias = str | int
Assignment: TypeAlias = dict[Label, Splits]


@dataclass(frozen=True)
class ByRule:
    """The step's op on each device's blocks, as its rule writes it."""

    hook: str  # one of the rule's `parts`; empty for the op itself
    assignment: Assignment
    sizes: Mapping[Label, Dim]
    positions: tuple[int, ...]  # under which the rule finds the step's inputs


@dataclass(frozen=True)
class RunReplicated:
    """The step's op, unchanged, on whole operands."""

    copied: tuple[
        int, ...
    ] = ()  # these inputs are the values of split variables; the op gets a temporary variable


@dataclass(frozen=True, eq=False)
class Constant:
    elements: NDArray[Any]  # numbers, or Dims


@dataclass(frozen=True)
class Check:
    """Fails the call, before the step's op runs, unless these hold."""

    requirements: tuple[Requirement, ...]


@dataclass(frozen=True)
class BlockSize:
    """A scalar that differs between devices: how much of a size each has."""

    size: Dim
    axes: Axes


class Primitive(enum.Enum):
    """Ops that dtx adds. Their inputs and results say all about them."""

    RESHAPE = "Reshape"
    SUM = "AddN"
    STACK = "TensorListStack"
    UNSTACK = "TensorListFromTensor"
    READ = "ReadVariableOp"
    ASSIGN = "AssignVariableOp"


Kernel: TypeAlias = ByRule | RunReplicated | Constant | Check | BlockSize | Primitive


@dataclass(frozen=True)
class Work:
    """An op's arithmetic, shared out as a tensor with a dimension for each split label would be."""

    flops: Dim
    shape: Shape
    sharding: Sharding

    def shares(self, cost_model: CostModel) -> PerDevice:
        whole = max(
            int(cost_model.elements(self.shape, Sharding.replicated(len(self.shape)))[0]), 1
        )
        flops = max(cost_model.size(self.flops), 0)
        return np.asarray(
            np.rint(cost_model.elements(self.shape, self.sharding) / whole * flops), np.int64
        )
