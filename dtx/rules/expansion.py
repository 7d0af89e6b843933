"""What a rule's hooks work with: `Expansion` for all devices together, and `Local` for one device.

An `expand` hook runs while planning. It is given an `Expansion`, by convention called `op`, and
adds steps to the Program. An `emit` hook runs while lowering, once for each device. It is given a
`Local`, called `device`, and adds TensorFlow nodes to that device's graph. For example:

    def expand(op: Expansion) -> Sequence[Sharded]:
        first_row = [[IndexRun(0, 1)] for _ in op.blocks("row")]
        fetched = op.fetch(op.operands[0], {0: ("row", first_row)})
        return op.local(subtract_row, [op.operands[0], fetched])

    def subtract_row(device: Local) -> Ref:
        return device.op("Sub", device.inputs[0], device.inputs[1])
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dtx.emit import DeviceNode, Emitter, Operand, Ref
from dtx.emit.opdefs import type_op
from dtx.ir import HALVES, Count, DType, Effect, Node, Span, editing
from dtx.ir.dims import Dim, Expr, Shape
from dtx.rules.realignment import Misaligned, realigned
from dtx.sharding import (
    TILES,
    Axes,
    BlockIndices,
    DimLayout,
    IndexRun,
    Mesh,
    Sharding,
    Split,
    axes_of,
    block_run,
)
from dtx.sharding.tensor_sharding import splits_of
from dtx.spmd import (
    Assignment,
    ByRule,
    Compute,
    Constant,
    Label,
    ProgramBuilder,
    Sharded,
    Work,
    block_dtypes,
    with_sharding,
)

# Adds the steps of an op to the Program, and returns the op's results.
ExpandHook: TypeAlias = Callable[["Expansion"], Sequence[Sharded] | Sharded]
# Emits one device's nodes for a step, and returns the blocks of the step's results.
EmitHook: TypeAlias = Callable[["Local"], Sequence[Ref] | Ref]
# Emits the model's own op, given a list of operands, and any changed attributes as keywords.
Write: TypeAlias = Callable[..., list[Ref]]
# Emits nodes in place of the model's op, given its operands: see `helpers/xla_semantics.py`.
Restatement: TypeAlias = Callable[["Local", list[Ref], Write], list[Ref]]
# What `Expansion.fetch` is asked for: by dimension, a label, and the runs for each of its blocks.
WantedRuns: TypeAlias = Mapping[int, tuple[Label, Sequence[Sequence[IndexRun]]]]


@dataclass
class Expansion:
    """Adds the steps of one op to the Program, once the splits of its labels are chosen.

    It does the job of an op's handler in XLA's SPMD partitioner. The operands already have the
    shardings that the assignment asks for.
    """

    builder: ProgramBuilder
    node: Node
    assignment: Assignment
    sizes: Mapping[Label, Dim]  # the global size of each label
    operands: Mapping[int, Sharded]  # the operands by position, without the unused ones
    result_shardings: Sequence[
        Sharding
    ]  # the shardings that the assignment implies for the results
    partition: Callable[[Node], Sequence[Sharded]]  # expands a new op whose operands are Sharded
    # These three describe the op's main step, as the fields of `Compute` do.
    fails_on_empty: bool
    is_view: bool
    work: Work | None

    @property
    def mesh(self) -> Mesh:
        return self.builder.mesh

    def axes(self, label: Label) -> Axes:
        """The axes that split a label. There are none if it is unsplit."""
        return axes_of(self.assignment.get(label, ()))

    def blocks(self, label: Label, size: Dim | None = None) -> list[IndexRun]:
        """The indices of each block of a label, in a tensor where it has this size."""
        if size is None:
            size = self.sizes[label]
        ways = self.mesh.ways(self.axes(label))
        return [block_run(size, ways, index) for index in range(ways)]

    # New tensors, which a step must then produce.

    def result(self, index: int = 0) -> Sharded:
        """A tensor for one of the op's results, with the sharding that the assignment implies."""
        return with_sharding(self.node.outputs[index], self.result_shardings[index])

    def tensor(
        self,
        dtype: DType,
        shape: Shape,
        sharding: Sharding,
        explicit_indices: Mapping[int, BlockIndices] | None = None,
    ) -> Sharded:
        """A tensor for an intermediate result."""
        name = f"{self.node.name}/part"
        return Sharded(
            name,
            dtype,
            shape,
            self.node,
            sharding=sharding,
            explicit_indices=explicit_indices or {},
        )

    def counted_vector(self, dtype: DType, axes: Axes, usual: Dim) -> Sharded:
        """A vector whose length is a new count: each device along `axes` has what it produces.

        Costs take the total length to be `usual`.
        """
        splits = (Split(axes),) if axes else ()
        vector = self.tensor(dtype, (), Sharding((splits,)))
        vector.shape = (vector.counted(Count(usual)),)
        return vector

    # Local steps.

    def default(self) -> Sequence[Sharded]:
        """The default expansion: run the op, or its `emit` hook, on each device's blocks."""
        return self.local(None, self.operands)

    def apply_rule(self, hook: ExpandHook | None) -> Sequence[Sharded]:
        """Add the op's steps by a rule's `expand` hook, or with None by the default expansion."""
        results = hook(self) if hook else self.default()
        return [results] if isinstance(results, Sharded) else results

    def kernel(self, hook: EmitHook | None, positions: Iterable[int] = ()) -> ByRule:
        """The kernel that runs one of the rule's `emit_hooks`, or with None the op itself."""
        return ByRule(hook.__name__ if hook else "", self.assignment, self.sizes, tuple(positions))

    def local(
        self,
        hook: EmitHook | None,
        inputs: Mapping[int, Sharded] | Sequence[Sharded],
        results: Sequence[Sharded] | None = None,
        fails_on_empty: bool | None = None,
        is_main: bool = False,
        can_fail: bool = True,
    ) -> Sequence[Sharded]:
        """Add a step that runs one of the rule's `emit_hooks` on each device. Returns its results.

        Without `results`, the step produces the op's own, and is the main step: the one that
        carries the op's side effects and FLOPs.
        """
        if results is None:
            results = [self.result(index) for index in range(len(self.node.outputs))]
            is_main = True
        by_position = inputs if isinstance(inputs, Mapping) else dict(enumerate(inputs))
        step = Compute(
            self.node,
            list(by_position.values()),
            results,
            self.kernel(hook, by_position.keys()),
            may_fail=can_fail and self.node.may_fail,
            fails_on_empty=self.fails_on_empty if fails_on_empty is None else fails_on_empty,
        )
        if is_main:
            step.effect = self.node.effect
            step.is_view = self.is_view
            step.work = self.work
        return self.builder.add(step).outputs

    # Ops on global tensors.

    def apply(self, op: str, *operands: Sharded | Dim | Sequence[Dim], **attrs: Any) -> Sharded:
        """Add an op on global tensors, sharded by its own rule. Numbers become int32 constants."""
        inputs = [
            operand if isinstance(operand, Sharded) else self.constant(operand, DType.int32)
            for operand in operands
        ]
        typed_attrs, result_types = type_op(op, [value.dtype for value in inputs], attrs)
        node = editing.Builder(self.node).node(op, op, inputs, typed_attrs, result_types[0])
        node.outputs[0].producer = self.node  # Reports know only the model's ops.
        return self.partition(node)[0]

    def constant(self, value: Any, dtype: DType) -> Sharded:
        """A replicated constant, whose elements may be symbolic sizes."""
        elements = np.array(value, object)
        result = self.tensor(dtype, elements.shape, Sharding.replicated(elements.ndim))
        if not any(isinstance(element, Expr) for element in elements.flat):
            result.constant = elements.astype(dtype.numpy)
        elif dtype == DType.int32:
            result.constant = elements
        return self.builder.add(Compute(self.node, [], [result], Constant(elements))).outputs[0]

    def cast(self, value: Sharded, dtype: DType) -> Sharded:
        return value if value.dtype == dtype else self.apply("Cast", value, DstT=dtype)

    def widened(self, value: Sharded) -> Sharded:
        """A tensor of 16-bit floats as float32, for statistics that it could not hold."""
        return self.cast(value, DType.float32) if value.dtype in HALVES else value

    # Communication.

    def reduced(self, value: Sharded) -> Sharded:
        """The tensor with any pending reduction finished."""
        return self.builder.relayout(value, value.sharding.reduced)

    def split_rows(self, value: Sharded, axes: Axes) -> Sharded:
        """The tensor with its first dimension split into contiguous blocks over these axes."""
        splits = splits_of(DimLayout(axes), value.dims[0], self.mesh)
        return self.builder.relayout(value, value.sharding.with_dim(0, splits))

    def fetch(self, value: Sharded, wanted: WantedRuns, purpose: str = "Exchange") -> Sharded:
        """Bring each device some global indices of a tensor. Reports call the step `purpose`.

        `wanted[dim]` is a label and, for each block of that label, the runs that it needs of `dim`.
        """
        needs = {
            dim: BlockIndices(self.axes(label), tuple(map(tuple, runs)))
            for dim, (label, runs) in wanted.items()
        }
        return self.builder.exchange(value, needs, purpose)

    def would_send(self, value: Sharded, wanted: WantedRuns) -> bool:
        """Whether this `fetch` would move any data between devices."""
        with self.builder.region() as trial:
            self.fetch(value, wanted)
        return bool(self.builder.traffic(trial))

    def realign(self, misaligned: Iterable[Misaligned]) -> None:
        """Replace each operand that is split along a misaligned dimension by one that lines up."""
        by_operand: dict[int, list[Misaligned]] = {}
        for entry in misaligned:
            if self.operands[entry.operand].sharding.dims[entry.dim]:
                by_operand.setdefault(entry.operand, []).append(entry)
        operands = dict(self.operands)
        for position, operand in self.operands.items():
            if entries := by_operand.get(position):
                operands[position] = realigned(self.builder, self.node, operand, entries)
        self.operands = operands


@dataclass(kw_only=True)
class Local(Emitter):
    """Emits one device's nodes for a step, and tells an `emit` hook about that device's blocks.

    In a loop over tiles, the blocks are the current tile's.
    """

    origin: Node  # the op of the model that the step serves
    kernel: ByRule
    inputs: Mapping[int, Ref]  # this device's blocks of the step's operands, by position
    operands: Mapping[int, Sharded]  # the global tensors that those are blocks of
    results: Sequence[Sharded]
    device_type: str
    is_under_xla: bool  # If the original model compiled the op: whether XLA runs it here too.
    restatement: Restatement | None  # what gives the op XLA's semantics outside XLA

    # This device's blocks.

    def axes(self, label: Label) -> Axes:
        """The axes that split a label. There are none if it is unsplit."""
        if label in self.kernel.ranges:
            return self.kernel.ranges[label].axes
        axes = axes_of(self.kernel.assignment.get(label, ()))
        return (*axes, TILES) if label in self.kernel.tiles else axes

    def shape(self, result: int = 0) -> Shape:
        """The shape of this device's block of a result."""
        return self.results[result].local_shape(self.mesh, self.device)

    def operand_shape(self, position: int = 0) -> Shape:
        """The shape of this device's block of an operand."""
        return self.operands[position].local_shape(self.mesh, self.device)

    def block(self, label: Label) -> int:
        """Which of a label's blocks this device has."""
        is_block = label not in self.kernel.tiles and label not in self.kernel.ranges
        assert is_block, "the rule must list the label in `untiled`"
        return self.mesh.index(self.device, self.axes(label))

    def range(self, label: Label, size: Dim | None = None) -> IndexRun:
        """This device's indices of a contiguous label, in a tensor where it has this size."""
        if label in self.kernel.tiles:
            return self.kernel.tiles[label]
        if label in self.kernel.ranges:
            return self.kernel.ranges[label].runs_of(self.mesh, self.device)[0]
        if size is None:
            size = self.kernel.sizes[label]
        return block_run(size, self.mesh.ways(self.axes(label)), self.block(label))

    def span(self, label: Label, span: Span) -> IndexRun:
        """Like `range`, for a dimension that has `span.inner` indices for each of the label's."""
        block = self.range(label, span.blocks)
        return IndexRun(block.start * span.inner, block.count * span.inner)

    # Emitting the model's own op.

    def unchanged(self) -> list[Ref]:
        """The model's op on this device's blocks."""
        return self.with_operands({})

    def with_operands(self, replacements: Mapping[int, Operand], **attrs: Any) -> list[Ref]:
        """The model's op on this device's blocks, with some operands and attributes replaced."""
        operands = {**self.inputs, **replacements}
        positions = range(len(self.origin.inputs))
        return self.original_op(*(operands[position] for position in positions), **attrs)

    def original_op(self, *operands: Operand, **attrs: Any) -> list[Ref]:
        """The model's op on these operands, with some attributes replaced."""
        origin = self.origin
        refs = [
            operand if isinstance(operand, Ref) else self.ints(operand, original.dtype)
            for operand, original in zip(operands, origin.inputs, strict=True)
        ]

        def write(inputs: Sequence[Ref], **more_attrs: Any) -> list[Ref]:
            node = self.like_origin(origin.op, inputs, attrs | more_attrs)
            if origin.effect != Effect.NONE:
                self.stateful(node)
            return [Ref(node, slot) for slot in range(len(node.dtypes))]

        return self.restatement(self, refs, write) if self.restatement else write(refs)

    def like_origin(self, op: str, refs: Sequence[Ref], attrs: Mapping[str, Any]) -> DeviceNode:
        """A node of any op type, with the attributes and the result types of the model's op.

        Where the results are partial sums or products, 16-bit floats become float32.
        """
        widened = block_dtypes(self.results)
        all_attrs = {
            name: widened.get(attr, attr) if isinstance(attr, DType) else attr
            for name, attr in {**self.origin.attrs, **attrs}.items()
        }
        result_types = [widened.get(value.dtype, value.dtype) for value in self.origin.outputs]
        return self.node(op, refs, all_attrs, result_types, self.name)


def with_own_shape(position: int) -> EmitHook:
    """The `emit` hook of an op whose operand at this position is the shape of its result."""
    return lambda device: device.with_operands({position: device.shape()})


def reshaped(device: Local) -> Ref:
    """An emit hook that gives fetched elements the shape of the result's block."""
    return device.op("Reshape", device.inputs[0], device.shape())
