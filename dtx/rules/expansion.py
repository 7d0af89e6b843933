"""What the hooks of a rule work with: `Expansion` for all devices together, and `Local` for one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dtx.emit import DeviceNode, Emitter, Operand, Ref
from dtx.emit.opdefs import type_op
from dtx.ir import HALVES, Count, DType, Effect, Node, Span, dims
from dtx.ir.dims import Dim, Expr, Shape
from dtx.sharding import (
    Axes,
    DimLayout,
    Mesh,
    Need,
    Run,
    Sharding,
    Split,
    axes_of,
    block_range,
    need_of_blocks,
    need_of_broadcast,
)
from dtx.sharding.tensor_sharding import splits_of
from dtx.spmd import (
    Assignment,
    Builder,
    ByRule,
    Compute,
    Constant,
    Label,
    Primitive,
    Sharded,
    Work,
    held_as,
)

EmitHook: TypeAlias = Callable[["Local"], Sequence[Ref] | Ref]
Write: TypeAlias = Callable[
    ..., list[Ref]
]  # adds the model's op, given its operands and any changed attributes
Restatement: TypeAlias = Callable[
    ["Local", list[Ref], Write], list[Ref]
]  # stands for the op, given its operands


class Misaligned(NamedTuple):
    """A dimension of an operand whose blocks need not be those of its label: it may be 1, or either size is a count."""

    operand: int
    dim: int
    leads: tuple[Dim, ...]  # it is to have the blocks of the first of these that is not 1
    stretches: bool  # if it turns out to be 1, each block gets that one index


@dataclass
class Expansion:
    """One op under one assignment. Its operands are already laid out as the assignment asks."""

    builder: Builder
    node: Node
    assignment: Assignment
    sizes: Mapping[Label, Dim]
    given: Mapping[int, Sharded]  # by position; unused operands are absent
    natural: Sequence[Sharding]  # of its results
    partition: Callable[[Node], Sequence[Sharded]]  # expands a new op whose operands are Sharded
    fails_on_empty: bool
    view: bool
    work: Work | None

    @property
    def mesh(self) -> Mesh:
        return self.builder.mesh

    def axes(self, label: Label) -> Axes:
        return axes_of(self.assignment.get(label, ()))

    def blocks(self, label: Label, size: Dim | None = None) -> list[Run]:
        """The range of each block of a label, in a tensor where it has this size."""
        ways = self.mesh.ways(self.axes(label))
        whole = self.sizes[label] if size is None else size
        return [Run.between(*block_range(whole, ways, index)) for index in range(ways)]

    def result(self, index: int = 0) -> Sharded:
        """A new tensor of the type of one of the op's results, in its natural layout."""
        return held_as(self.node.outputs[index], self.natural[index])

    def tensor(
        self,
        dtype: DType,
        shape: Shape,
        sharding: Sharding,
        ragged: Mapping[int, Need] | None = None,
    ) -> Sharded:
        return Sharded(
            f"{self.node.name}/part",
            dtype,
            shape,
            self.node,
            sharding=sharding,
            ragged=ragged or {},
        )

    def default(self) -> Sequence[Sharded]:
        """Run the op, or its `emit`, on each device's blocks."""
        return self.local(None, self.given)

    def kernel(self, part: EmitHook | None, positions: Iterable[int] = ()) -> ByRule:
        return ByRule(part.__name__ if part else "", self.assignment, self.sizes, tuple(positions))

    def local(
        self,
        part: EmitHook | None,
        inputs: Mapping[int, Sharded] | Sequence[Sharded],
        results: Sequence[Sharded] | None = None,
        fails_on_empty: bool | None = None,
        is_main: bool = False,
        can_fail: bool = True,
    ) -> Sequence[Sharded]:
        """One of the rule's `parts` on each device. Without `results` it is the main step, and gives the op's."""
        operands = inputs if isinstance(inputs, Mapping) else dict(enumerate(inputs))
        outputs = (
            [self.result(at) for at in range(len(self.node.outputs))]
            if results is None
            else results
        )
        step = Compute(self.node, list(operands.values()), outputs, self.kernel(part, operands))
        step.fails_on_empty, step.fails = (
            self.fails_on_empty if fails_on_empty is None else fails_on_empty,
            can_fail and self.node.may_fail,
        )
        if results is None or is_main:
            step.effect, step.view, step.work = self.node.effect, self.view, self.work
        return self.builder.add(step).outputs

    def apply(self, op: str, *operands: Sharded | Dim | Sequence[Dim], **attrs: Any) -> Sharded:
        """A global op on sharded tensors, expanded by its own rule. Numbers become int32 constants."""
        inputs = [
            each if isinstance(each, Sharded) else self.constant(each, DType.int32)
            for each in operands
        ]
        typed, dtypes = type_op(op, [value.dtype for value in inputs], attrs)
        node = self.node.part(op, op, list(inputs), typed)
        node.add_output(dtypes[0]).producer = self.node
        return self.partition(node)[0]

    def constant(self, value: Any, dtype: DType) -> Sharded:
        array = np.array(value, object)
        symbolic = any(isinstance(item, Expr) for item in array.flat)
        result = self.tensor(dtype, array.shape, Sharding.replicated(array.ndim))
        result.constant = (
            None
            if symbolic and dtype != DType.int32
            else array
            if symbolic
            else array.astype(dtype.numpy)
        )
        return self.builder.add(Compute(self.node, [], [result], Constant(array))).outputs[0]

    def cast(self, value: Sharded, dtype: DType) -> Sharded:
        return value if value.dtype == dtype else self.apply("Cast", value, DstT=dtype)

    def widened(self, value: Sharded) -> Sharded:
        """Halves as float32, for statistics that they could not hold."""
        return self.cast(value, DType.float32) if value.dtype in HALVES else value

    def settled(self, value: Sharded) -> Sharded:
        """The tensor with any pending reduction finished."""
        return self.builder.relayout(value, value.sharding.reduced)

    def fetch(
        self,
        value: Sharded,
        wanted: Mapping[int, tuple[Label, Sequence[Sequence[Run]]]],
        purpose: str = "Exchange",
    ) -> Sharded:
        """Bring each block of a label the runs of global indices that it wants of a dimension of `value`."""
        needs = {
            dim: Need(self.axes(label), tuple(map(tuple, runs)))
            for dim, (label, runs) in wanted.items()
        }
        return self.builder.exchange(value, needs, purpose)

    def realign(self, misaligned: Iterable[Misaligned]) -> None:
        """Give operands the blocks of their labels. Mostly they turn out to have them, and at most counts cross."""
        split = [each for each in misaligned if self.given[each.operand].sharding.dims[each.dim]]
        self.given = {
            at: self._realigned(value, [each for each in split if each.operand == at])
            for at, value in self.given.items()
        }

    def _realigned(self, given: Sharded, misaligned: Sequence[Misaligned]) -> Sharded:
        mesh, needs, shape, sharding, purpose = (
            self.mesh,
            {},
            list(given.dims),
            given.sharding,
            "Exchange",
        )
        for _, dim, leads, stretches in misaligned:
            size, axes = given.dims[dim], axes_of(given.sharding.dims[dim])
            are_twins = len(leads) == 1 and dims.are_twins(size, leads[0])
            if not any(map(dims.count_of, (size, *leads))):
                needs[dim] = need_of_broadcast(size, leads[0], axes, mesh)
            elif not are_twins or not self.builder.are_made_in([size, *leads], mesh.ways(axes)):
                needs[dim], purpose = need_of_blocks(size, leads, stretches, axes, mesh), "Realign"
            if not stretches:
                shape[dim], sharding = (
                    leads[0],
                    sharding.with_dim(dim, splits_of(DimLayout(axes), leads[0], mesh)),
                )
        value = self.builder.exchange(given, needs, purpose) if needs else given
        if all(each.stretches for each in misaligned):
            return value
        ragged = {dim: need for dim, need in value.ragged.items() if shape[dim] == given.dims[dim]}
        renamed, known = self.tensor(value.dtype, tuple(shape), sharding, ragged), given.locality
        if known and shape[0] == given.dims[0]:
            renamed.locality = known
        elif known and known.source == given.dims[0]:
            renamed.locality = replace(known, source=shape[0], is_sure=False)
        return self.builder.add(
            Compute(self.node, [value], [renamed], Primitive.RESHAPE, view=True)
        ).outputs[0]

    def relaid(self, value: Sharded, axes: Axes) -> Sharded:
        """With its first dimension in plain blocks over these axes."""
        return self.builder.relayout(
            value, value.sharding.with_dim(0, splits_of(DimLayout(axes), value.dims[0], self.mesh))
        )

    def varying(self, dtype: DType, axes: Axes, usual: Dim) -> Sharded:
        """A vector of which each device along these axes has as many elements as it makes."""
        value = self.tensor(dtype, (), Sharding(((Split(axes),) if axes else (),)))
        value.shape = (value.counted(Count(usual)),)
        return value


@dataclass(kw_only=True)
class Local(Emitter):
    """One device's part of a step."""

    origin: Node  # the op that the step serves
    kernel: ByRule
    inputs: Mapping[int, Ref]
    operands: Mapping[int, Sharded]
    results: Sequence[Sharded]
    device_type: str
    is_under_xla: bool  # if the original compiled the op, whether XLA runs it here too
    restatement: Restatement | None  # what gives the op XLA's meaning outside XLA

    def axes(self, label: Label) -> Axes:
        return axes_of(self.kernel.assignment.get(label, ()))

    def shape(self, result: int = 0) -> Shape:
        """This device's shape of a result."""
        return self.results[result].local_shape(self.mesh, self.device)

    def operand_shape(self, position: int = 0) -> Shape:
        return self.operands[position].local_shape(self.mesh, self.device)

    def block(self, label: Label) -> int:
        return self.mesh.index(self.device, self.axes(label))

    def range(self, label: Label, size: Dim | None = None) -> Run:
        """This device's global indices of a ranged label, in a tensor where it has this size."""
        whole = self.kernel.sizes[label] if size is None else size
        return Run.between(*block_range(whole, self.mesh.ways(self.axes(label)), self.block(label)))

    def span(self, label: Label, span: Span) -> Run:
        """The same for a dimension with several indices for each of the label's."""
        block = self.range(label, span.blocks)
        return Run(block.start * span.inner, block.count * span.inner)

    def same(self, *operands: Operand, **attrs: Any) -> list[Ref]:
        """The model's own op on these operands, with some attributes changed."""
        node = self.origin
        refs = [
            operand if isinstance(operand, Ref) else self.ints(operand, original.dtype)
            for operand, original in zip(operands, node.inputs, strict=True)
        ]

        def write(inputs: Sequence[Ref], **more: Any) -> list[Ref]:
            added = self.like_origin(node.op, inputs, attrs | more)
            if node.effect != Effect.NONE:
                self.stateful(added)
            return [Ref(added, slot) for slot in range(len(added.dtypes))]

        return self.restatement(self, refs, write) if self.restatement else write(refs)

    def like_origin(self, op: str, refs: Sequence[Ref], attrs: Mapping[str, Any]) -> DeviceNode:
        """A node with the attributes and results of the model's op. Where those are partial, halves become float32."""
        wider = {value.dtype: value.carried for value in self.results}
        typed = {
            k: wider.get(v, v) if isinstance(v, DType) else v
            for k, v in {**self.origin.attrs, **attrs}.items()
        }
        return self.node(
            op, refs, typed, [wider.get(v.dtype, v.dtype) for v in self.origin.outputs], self.name
        )

    def changed(self, replacements: Mapping[int, Operand], **attrs: Any) -> list[Ref]:
        """The model's own op, with the operands at some positions replaced."""
        operands = {**self.inputs, **replacements}
        return self.same(*(operands[at] for at in range(len(self.origin.inputs))), **attrs)

    def unchanged(self) -> list[Ref]:
        return self.changed({})


def with_own_shape(at: int) -> EmitHook:
    """For an op whose operand at this position is the shape of its result."""
    return lambda device: device.changed({at: device.shape()})


def reshaped(device: Local) -> Ref:
    """A part that gives fetched elements the shape of the result's block."""
    return device.op("Reshape", device.inputs[0], device.shape())
