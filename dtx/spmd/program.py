"""A Program, its steps, and the sharded tensors that they work on.

A matmul whose contracted dimension is split over the axis `m` becomes two steps:

    %0: float32[2, 4] [null, null] pending Add(m) = MatMul(x, w)
    %1: float32[2, 4] = AllReduce[m](%0)

Shapes stay global, unlike in XLA's partitioned HLO: each tensor has a sharding, from which each
device's shape follows. Steps are plain data and hold no code, so a Program can be printed, verified
and rewritten.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from dtx.ir import HALVES, DType, Effect, Node, Shape, Value
from dtx.ir.dtypes import negative_zero
from dtx.sharding import (
    EVERYWHERE,
    Axes,
    BlockIndices,
    CostModel,
    Mesh,
    PerDevice,
    Place,
    Reducer,
    Sharding,
    axes_of,
)
from dtx.sharding.tensor_sharding import local_size
from dtx.spmd.kernels import Kernel, Work


@dataclass(eq=False, repr=False)
class Sharded(Value):
    """A global tensor, and how the devices hold it.

    Its `producer` is the op of the model that it stems from, and not the step that computes it.
    """

    sharding: Sharding = field(default_factory=lambda: Sharding(()))
    # The dimensions whose blocks hold other indices than the sharding says, such as a block with
    # its halo, or each device's candidates for a top-k.
    explicit_indices: Mapping[int, BlockIndices] = field(default_factory=dict)
    # Along these axes devices hold different data though no dimension is split by them: each has
    # its own items of a list, or its own destinations for a `Route`.
    per_device_axes: Axes = ()
    place: Place = EVERYWHERE  # the devices that hold it

    @property
    def varying_axes(self) -> set[str]:
        """The axes along which devices hold different data."""
        axes = {*self.sharding.pending, *self.per_device_axes}
        for dim, splits in enumerate(self.sharding.dims):
            axes.update(
                self.explicit_indices[dim].axes if dim in self.explicit_indices else axes_of(splits)
            )
        return axes

    def is_same_on(self, device: int, other: int, mesh: Mesh) -> bool:
        """Whether two devices have the same block."""
        axes = tuple(self.varying_axes)
        return mesh.index(device, axes) == mesh.index(other, axes)

    @property
    def block_dtype(self) -> DType:
        """The type of the blocks.

        It is `dtype`, except that partial sums and products of 16-bit floats are kept in float32,
        since they could overflow or cancel.
        """
        accumulates = self.sharding.reducer in (Reducer.ADD, Reducer.MUL)
        return DType.float32 if accumulates and self.dtype in HALVES else self.dtype

    @property
    def neutral_element(self) -> complex:
        """The zero with which a device fills the elements that it contributes nothing to."""
        return negative_zero(self.dtype) if self.sharding.reducer == Reducer.PICK else 0

    def local_shape(self, mesh: Mesh, device: int) -> Shape:
        """The shape of one device's block."""
        shape = []
        for dim, (size, splits) in enumerate(zip(self.dims, self.sharding.dims, strict=True)):
            if dim in self.explicit_indices:
                shape.append(self.explicit_indices[dim].count(mesh, device))
            else:
                shape.append(local_size(splits, size, mesh, device))
        return tuple(shape)

    def local_bytes(self, cost_model: CostModel) -> PerDevice:
        """The bytes of each device's block."""
        items = 1
        if self.dtype == DType.variant or self.shape is None:
            # The shape of a list is that of one item, and a tensor of unknown rank has no shape.
            all_items = cost_model.item_counts.get(self.name, 1)
            items = -(-all_items // cost_model.mesh.ways(self.per_device_axes))  # rounded up
        element_type = self.content_dtype or self.block_dtype
        elements = cost_model.local_elements(self.dims, self.sharding, self.explicit_indices)
        return elements * (element_type.size * items)


def with_sharding(value: Value, sharding: Sharding) -> Sharded:
    """A new `Sharded` for the same global tensor, with this sharding. It adds no step."""
    return Sharded(
        value.name,
        value.dtype,
        value.shape,
        producer=value.producer,
        constant=value.constant,
        content_dtype=value.content_dtype,
        list_origin=value.list_origin,
        list_length=value.list_length,
        list_limit=value.list_limit,
        locality=value.locality,
        sharding=sharding,
    )


def block_dtypes(results: Iterable[Sharded]) -> dict[DType, DType]:
    """Maps the type of each of a step's results to the type in which the step must compute it."""
    return {value.dtype: value.block_dtype for value in results}


@dataclass(eq=False)
class Step:
    """One instruction of a Program: a `Compute`, a `Collective`, a loop or a branch."""

    node: Node  # the op of the model that this step serves
    inputs: Sequence[Sharded]
    outputs: Sequence[Sharded]
    _: KW_ONLY
    effect: Effect = Effect.NONE
    regions: Sequence[Program] = ()
    # Along these axes only the first device, the leader, runs the step and has its results. The
    # others are sent them once they need them.
    leader_axes: Axes = ()
    # Along these axes a loop's iterations are divided among the devices: each runs only its own.
    map_axes: Axes = ()
    may_fail: bool = (
        False  # It may fail on some operands, so it runs even if its results are unused.
    )
    place: Place = EVERYWHERE  # the devices that run it; for a transfer, those that receive

    def region_runs(self, cost_model: CostModel) -> Sequence[float]:
        """How often a device runs each region. It is empty for a branch with no estimate."""
        if not self.regions:
            return ()
        ways = cost_model.mesh.ways(self.map_axes)
        return [count / ways for count in cost_model.region_runs.get(self.node, ())]

    @property
    def runs_regions_alone(self) -> bool:
        """Whether each device runs iterations of its own, and so can wait for no other in them."""
        return bool(self.map_axes)

    @property
    def has_flops(self) -> bool:
        """Whether its op's rule counts FLOPs for it, as for a matmul or a convolution."""
        return isinstance(self, Compute) and self.work is not None

    def used_tensors(self) -> Iterator[Sharded]:
        """Its operands, and every tensor that its regions read or return."""
        yield from self.inputs
        for region in self.regions:
            yield from region.results
            for inner in region.steps:
                yield from inner.used_tensors()

    def walk(self) -> Iterator[Step]:
        """The steps of its regions at any depth, and then itself."""
        for region in self.regions:
            yield from region.walk()
        yield self


@dataclass(eq=False)
class Compute(Step):
    """A local step: each device runs the kernel on its own blocks, and nothing is sent."""

    kernel: Kernel
    runs_once: bool = False  # Only the first device of its place runs it.
    fails_on_empty: bool = False  # The kernel fails on empty blocks.
    is_view: bool = False  # The result shares the operand's memory.
    work: Work | None = None  # None stands for one operation for each element.
    # For an op on a table that devices share: the device that holds each one's. A read runs there,
    # and a write runs on those devices only.
    holder_of: Mapping[int, int] | None = None


class Loop(Step):
    """A while loop. Its regions are its condition and its body."""


class Branch(Step):
    """A conditional. Its one input chooses among its regions."""


@dataclass(eq=False)
class Program:
    """The steps of a signature, or of a region of a loop or a branch, in the order of running.

    A region may use the tensors of the programs around it.
    """

    args: list[Sharded] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    results: list[Sharded] = field(default_factory=list)

    def walk(self) -> Iterator[Step]:
        """Every step, each after the steps of its regions."""
        for step in self.steps:
            yield from step.walk()

    def communicating_regions(self) -> Iterator[Program]:
        """Itself, and each region within it in which devices may exchange data."""
        yield self
        for step in self.steps:
            if not step.runs_regions_alone:
                for region in step.regions:
                    yield from region.communicating_regions()

    def remove_dead_steps(self, live: set[Sharded]) -> None:
        """Drop the steps on which no result and no tensor in `live` depends. This adds to `live`.

        Such steps remain where a rule decomposes an op with unused results, and where no device
        reads an operand.
        """
        live.update(self.results)
        kept = []
        for step in reversed(self.steps):
            must_run = step.effect == Effect.WRITES or step.may_fail or step.regions
            # A tensor is also needed if a symbolic size is read from it at run time.
            if must_run or any(value in live or value.anchored for value in step.outputs):
                kept.append(step)
                live.update(step.inputs)
                for region in step.regions:
                    region.remove_dead_steps(live)
        self.steps = kept[::-1]
