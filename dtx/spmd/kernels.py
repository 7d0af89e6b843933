"""What each device runs in a local step. A kernel is only data: lowering writes its nodes."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dtx.ir import Dim, Requirement, Shape
from dtx.sharding import Axes, BlockIndices, CostModel, IndexRun, PerDevice, Sharding, Splits

# A rule's name for dimensions that are split alike, as a letter is in an einsum equation.
Label: TypeAlias = str | int
# One way to shard an op: the splits of each label. A label that is left out is unsplit.
Assignment: TypeAlias = dict[Label, Splits]


@dataclass(frozen=True)
class ByRule:
    """Runs the step's op on each device's blocks, as the op's rule emits it."""

    hook: str  # the name of one of the rule's `emit_hooks`; empty for the op itself
    assignment: Assignment
    sizes: Mapping[Label, Dim]  # the global size of each label
    positions: tuple[int, ...]  # for each input of the step, the key under which the hook finds it
    # In a loop over tiles, the indices of each tiled label that the op computes.
    tiles: Mapping[Label, IndexRun] = field(default_factory=dict)
    has_margins: bool = False  # The operands' tiles hold other indices than those, as with a halo.
    # The labels of which each device computes a range of its own, which need not be a block.
    ranges: Mapping[Label, BlockIndices] = field(default_factory=dict)


@dataclass(frozen=True)
class RunReplicated:
    """Runs the step's op unchanged, on replicated operands."""

    # The inputs that are the gathered values of split variables. The op is given a temporary
    # variable for each.
    copied: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Constant:
    """Produces a tensor whose elements are numbers, or symbolic sizes."""

    elements: NDArray[Any]


@dataclass(frozen=True)
class Check:
    """Fails the call, before the step's op runs, unless these requirements hold."""

    requirements: tuple[Requirement, ...]


@dataclass(frozen=True)
class BlockSize:
    """Produces a scalar on each device: the length of its block of `size`, split over `axes`."""

    size: Dim
    axes: Axes


@dataclass(frozen=True)
class Slice:
    """Takes some runs of local indices along some dimensions, and concatenates each one's runs."""

    runs: Mapping[int, tuple[IndexRun, ...]]


class Primitive(enum.Enum):
    """The ops that dtx adds which are fully described by the step's inputs and results."""

    RESHAPE = "Reshape"
    SUM = "AddN"
    STACK = "TensorListStack"
    UNSTACK = "TensorListFromTensor"
    READ = "ReadVariableOp"
    ASSIGN = "AssignVariableOp"
    AS_PARTIAL = "AsPartial"  # the operand on the first device of a pending sum, and else zeros
    AFTER = "After"  # the first operand, once the second has been computed
    TEMPORARY = "VarHandleOp"  # a new variable that holds the operand


Kernel: TypeAlias = ByRule | RunReplicated | Constant | Check | BlockSize | Slice | Primitive


@dataclass(frozen=True)
class Work:
    """An op's FLOPs, and how they are divided among the devices.

    `shape` and `sharding` describe the op's iteration space, with a dimension for each split label.
    A device's share of the FLOPs is its share of that space.
    """

    flops: Dim
    shape: Shape
    sharding: Sharding

    def flops_per_device(self, cost_model: CostModel) -> PerDevice:
        """The FLOPs of each device."""
        replicated = Sharding.replicated(len(self.shape))
        all_elements = max(int(cost_model.local_elements(self.shape, replicated)[0]), 1)
        fractions = cost_model.local_elements(self.shape, self.sharding) / all_elements
        flops = max(cost_model.size(self.flops), 0)
        return np.asarray(np.rint(fractions * flops), np.int64)
