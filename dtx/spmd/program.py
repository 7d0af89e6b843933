"""Sharded tensors, and the steps that compute on them without moving data. A step is plain data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from dtx.ir import HALVES, DType, Effect, Node, Shape, Value
from dtx.ir.dtypes import negative_zero
from dtx.sharding import EVERYWHERE, Axes, Mesh, Meter, Need, PerDevice, Place, Reducer, Tiling, axes_of
from dtx.sharding.tiling import local_size
from dtx.spmd.kernels import Kernel, Work


@dataclass(eq=False, repr=False)
class Sharded(Value):
    """A global tensor as the devices hold it. `producer` is the op of the model that it stems from."""

    tiling: Tiling = field(default_factory=lambda: Tiling(()))
    ragged: Mapping[int, Need] = field(default_factory=dict)  # dimensions that hold halos or candidates
    spread: Axes = ()  # along these, each device has its own part of a list's items, or its own routes
    at: Place = EVERYWHERE

    @property
    def varying(self) -> set[str]:
        """The axes along which devices hold different blocks."""
        cut = (self.ragged[dim].axes if dim in self.ragged else axes_of(c) for dim, c in enumerate(self.tiling.dims))
        return {*self.tiling.pending, *self.spread}.union(*cut)

    @property
    def carried(self) -> DType:
        """The type of its blocks. Partial sums and products of halves could overflow or cancel, so are float32."""
        is_partial = self.tiling.reducer in (Reducer.ADD, Reducer.MUL)
        return DType.float32 if is_partial and self.dtype in HALVES else self.dtype

    @property
    def nothing(self) -> complex:
        """The element of a device that has nothing to add."""
        return negative_zero(self.dtype) if self.tiling.reducer == Reducer.PICK else 0

    def local_shape(self, mesh: Mesh, device: int) -> Shape:
        return tuple(
            self.ragged[dim].count(mesh, device) if dim in self.ragged else local_size(cuts, size, mesh, device)
            for dim, (size, cuts) in enumerate(zip(self.dims, self.tiling.dims, strict=True))
        )

    def local_bytes(self, meter: Meter) -> PerDevice:
        is_counted = self.dtype == DType.variant or self.shape is None
        items = -(-meter.amounts.get(self.name, 1) // meter.mesh.ways(self.spread)) if is_counted else 1
        return meter.elements(self.dims, self.tiling, self.ragged) * ((self.held or self.carried).size * items)


def held_as(value: Value, tiling: Tiling) -> Sharded:
    """The same tensor under a tiling."""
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
        tiling=tiling,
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
    apart: Axes = ()  # along these, devices share out a loop's turns, and each runs its own
    fails: bool = False  # on some operands, so it runs even if its results are not used
    at: Place = EVERYWHERE  # the devices that run it; of a transfer, those that receive

    def runs(self, meter: Meter) -> Sequence[float]:
        """Of each of its regions, on a device. A branch may have none stated."""
        return [count / meter.mesh.ways(self.apart) for count in meter.runs.get(self.node, ())] if self.regions else ()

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
    fragile: bool = False  # the kernel fails on empty blocks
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
