"""Sharded tensors, and the steps that compute on them without moving data. A step is plain data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from dtx.ir import HALVES, DType, Effect, Node, Shape, Value
from dtx.ir.dtypes import negative_zero
from dtx.sharding import (
    EVERYWHERE,
    Axes,
    CostModel,
    Mesh,
    Need,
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
    """A global tensor as the devices hold it. `producer` is the op of the model that it stems from."""

    sharding: Sharding = field(default_factory=lambda: Sharding(()))
    ragged: Mapping[int, Need] = field(
        default_factory=dict
    )  # dimensions that hold halos or candidates
    per_device_axes: Axes = ()  # along these, each device has its own part of a list's items, or its own routes
    at: Place = EVERYWHERE

    @property
    def varying(self) -> set[str]:
        """The axes along which devices hold different blocks."""
        split = (
            self.ragged[dim].axes if dim in self.ragged else axes_of(c)
            for dim, c in enumerate(self.sharding.dims)
        )
        return {*self.sharding.pending, *self.per_device_axes}.union(*split)

    @property
    def carried(self) -> DType:
        """The type of its blocks. Partial sums and products of halves could overflow or cancel, so are float32."""
        is_partial = self.sharding.reducer in (Reducer.ADD, Reducer.MUL)
        return DType.float32 if is_partial and self.dtype in HALVES else self.dtype

    @property
    def nothing(self) -> complex:
        """The element of a device that has nothing to add."""
        return negative_zero(self.dtype) if self.sharding.reducer == Reducer.PICK else 0

    def local_shape(self, mesh: Mesh, device: int) -> Shape:
        return tuple(
            self.ragged[dim].count(mesh, device)
            if dim in self.ragged
            else local_size(splits, size, mesh, device)
            for dim, (size, splits) in enumerate(zip(self.dims, self.sharding.dims, strict=True))
        )

    def local_bytes(self, cost_model: CostModel) -> PerDevice:
        is_counted = self.dtype == DType.variant or self.shape is None
        items = (
            -(-cost_model.amounts.get(self.name, 1) // cost_model.mesh.ways(self.per_device_axes))
            if is_counted
            else 1
        )
        return cost_model.elements(self.dims, self.sharding, self.ragged) * (
            (self.held or self.carried).size * items
        )


def held_as(value: Value, sharding: Sharding) -> Sharded:
    """The same tensor under a sharding."""
    return Sharded(
        value.name,
        value.dtype,
        value.shape,
        value.producer,
        value.constant,
        value.held,
        list_origin=value.list_origin,
        list_length=value.list_length,
        list_limit=value.list_limit,
        locality=value.locality,
        sharding=sharding,
    )


@dataclass(eq=False)
class Step:
    node: Node  # the op of the model that this step serves
    inputs: Sequence[Sharded]
    outputs: Sequence[Sharded]
    _: KW_ONLY
    effect: Effect = Effect.NONE
    regions: Sequence[Program] = ()
    leaders: Axes = ()  # along these axes only the first device has the results, until another needs them
    map_axes: Axes = ()  # along these, devices share out a loop's turns, and each runs its own
    fails: bool = False  # on some operands, so it runs even if its results are not used
    at: Place = EVERYWHERE  # the devices that run it; of a transfer, those that receive

    def runs(self, cost_model: CostModel) -> Sequence[float]:
        """Of each of its regions, on a device. A branch may have none stated."""
        return (
            [
                count / cost_model.mesh.ways(self.map_axes)
                for count in cost_model.runs.get(self.node, ())
            ]
            if self.regions
            else ()
        )

    @property
    def has_flops(self) -> bool:
        """Whether its rule counts arithmetic for it, as for a product or a convolution."""
        return isinstance(self, Compute) and self.work is not None

    def used(self) -> Iterator[Sharded]:
        """Its operands, and those of all in its regions."""
        yield from self.inputs
        for region in self.regions:
            yield from region.results
            for inner in region.steps:
                yield from inner.used()

    def walk(self) -> Iterator[Step]:
        for region in self.regions:
            yield from region.walk()
        yield self


@dataclass(eq=False)
class Compute(Step):
    """Each device works on its own blocks."""

    kernel: Kernel
    once: bool = False  # device 0 alone runs it
    fails_on_empty: bool = False  # the kernel fails on empty blocks
    view: bool = False  # the result shares the operand's memory
    work: Work | None = None  # by default, one operation for each element


class Loop(Step):
    """Its regions are its condition and its body."""


class Branch(Step):
    """Its one input chooses among its regions."""


@dataclass(eq=False)
class Program:
    args: list[Sharded] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    results: list[Sharded] = field(default_factory=list)

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            yield from step.walk()

    def remove_dead_steps(self, live: set[Sharded]) -> None:
        """Drop the steps behind unused results of decompositions, and behind operands that no device reads."""
        live.update(self.results)
        kept = []
        for step in reversed(self.steps):
            is_root = step.effect == Effect.WRITES or step.fails or step.regions
            if is_root or any(value in live or value.anchored for value in step.outputs):
                kept.append(step)
                live.update(step.inputs)
                for region in step.regions:
                    region.remove_dead_steps(live)
        self.steps = kept[::-1]
