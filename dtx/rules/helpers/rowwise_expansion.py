"""The expansion of the row-wise ops that `rowwise.py` declares.

It has three phases. Each device is brought the entries of its own rows. It runs the op on those.
Then the results that depend on other devices' rows, such as row splits and widths, are completed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from dtx.emit import Operand, Ref
from dtx.ir import DType, Locality, Node, Span, dims
from dtx.rules.expansion import EmitHook, Expansion, Local
from dtx.rules.helpers.operands import elements
from dtx.rules.helpers.routing import Delivery, Router, shift_indices, splits_over
from dtx.sharding import Axes, IndexRun, Reducer, Sharding, Splits
from dtx.spmd import Sharded

# Emits the op for one device, given the operands to replace, by position.
Call: TypeAlias = Callable[[Local, dict[int, Operand]], Sequence[Ref]]


class Entries(NamedTuple):
    """What goes with an operand of row ids or coordinates."""

    payloads: Sequence[int]  # the positions of the operands that have an element for each entry
    columns: int  # how many coordinates an entry has


class RowSplits(NamedTuple):
    """What goes with an operand of row splits."""

    values: Sequence[int]  # the positions of the operands that they divide
    locality: Locality
    is_uniform: bool  # All rows have one length.


@dataclass(eq=False)
class RowWiseExpander:
    """The hooks of a row-wise rule. `RowWise` fills in the roles of the operands and results."""

    node: Node
    router: Router  # for the rows
    call: Call = Local.with_operands

    # The operands, by position.
    entries: dict[int, Entries] = field(default_factory=dict)
    split_operands: dict[int, RowSplits] = field(default_factory=dict)
    checks_end: bool = False  # The op checks that the splits end where the values do.
    shape_operands: list[int] = field(default_factory=list)
    segment_ids: int | None = None  # The result ends at the last row that this operand names.

    # The results, by slot.
    coordinate_results: list[int] = field(default_factory=list)
    shape_results: list[int] = field(default_factory=list)
    split_results: list[int] = field(default_factory=list)
    # Padded rows, each with the operand that fills them, or None for zeros.
    padded_results: dict[int, int | None] = field(default_factory=dict)
    index_map_result: int | None = None  # It holds indices into the first result.

    def emit_hooks(self) -> list[EmitHook]:
        return [
            self.router.owners,
            self.own_rows,
            self.positions,
            self.widest,
            self.padded,
            self.placed,
            self.trimmed,
        ]

    @property
    def _rows(self) -> Span:
        return self.router.span

    def _row_axes(self, op: Expansion) -> Axes:
        return op.axes(self.router.label)

    def _row_splits(self, op: Expansion) -> Splits:
        return splits_over(self._rows, self._row_axes(op), op.mesh)

    def _pending_max(self, op: Expansion, rank: int) -> Sharding:
        """The sharding of an unsplit tensor that is the maximum over all blocks of rows."""
        return Sharding(((),) * rank, op.mesh.ordered(self._row_axes(op)), Reducer.MAX)

    # The steps.

    def expand(self, op: Expansion) -> Sequence[Sharded]:
        inputs, delivery = self._own_operands(op)
        results = [op.result(slot) for slot in range(len(self.node.outputs))]
        partials = [
            self._partial(op, slot, result, delivery) for slot, result in enumerate(results)
        ]
        op.local(self.own_rows, inputs, partials, is_main=True)
        return [
            self._complete(op, slot, partials[slot], result, delivery)
            for slot, result in enumerate(results)
        ]

    def _own_operands(self, op: Expansion) -> tuple[dict[int, Sharded], Delivery]:
        """The operands with each device holding its own rows' entries, and the last delivery."""
        inputs = dict(op.operands)
        delivery = Delivery([])
        for position, entries in self.entries.items():
            positions = (position, *entries.payloads)
            tensors = [inputs[routed] for routed in positions]
            delivery = self.router.deliver(op, *tensors, is_vector=inputs[position].rank == 2)
            inputs.update(zip(positions, delivery.tensors, strict=True))
        for position, splits in self.split_operands.items():
            if splits.is_uniform:
                continue
            # A block of n rows has n + 1 splits.
            row = self.router.label
            windows = [[IndexRun(block.start, block.count + 1)] for block in op.blocks(row)]
            inputs[position] = op.fetch(inputs[position], {0: (row, windows)})
            inputs.update(self._own_values(op, splits, inputs[position]))
        return inputs, delivery

    def _own_values(
        self, op: Expansion, splits: RowSplits, own_splits: Sharded
    ) -> dict[int, Sharded]:
        """Gather the ragged values of each device's rows, unless it is known to hold them."""
        locality = splits.locality
        axes = self._row_axes(op)
        sizes = [locality.source, locality.target.size]
        if locality.is_sure and op.builder.were_counted_in(sizes, op.mesh.ways(axes)):
            return {}
        indices = op.counted_vector(own_splits.dtype, axes, usual=locality.target.size)
        indices.locality = Locality(indices.dims[0], locality.target, is_sure=False)
        op.local(self.positions, [own_splits], [indices])
        return {
            position: op.split_rows(op.apply("GatherV2", op.operands[position], indices, 0), axes)
            for position in splits.values
        }

    def _partial(self, op: Expansion, slot: int, result: Sharded, delivery: Delivery) -> Sharded:
        """The tensor for what each device can compute of a result by itself."""
        if slot in self.shape_results:
            result.sharding = self._pending_max(op, rank=1)
        if slot in self.split_results:  # the rows' lengths
            return op.tensor(result.dtype, (self._rows.size,), Sharding((self._row_splits(op),)))
        if self.segment_ids is not None:  # all rows, untrimmed
            sharding = result.sharding.with_dim(0, self._row_splits(op))
            return op.tensor(result.dtype, (self._rows.size, *result.dims[1:]), sharding)
        if slot == self.index_map_result:  # indices into the device's own block
            answers = delivery.answers(op, result)
            return op.tensor(answers.dtype, answers.dims, answers.sharding)
        if slot in self.padded_results:  # rows that are padded to the device's own widest
            return op.tensor(result.dtype, result.dims, result.sharding)
        return result

    def _complete(
        self, op: Expansion, slot: int, partial: Sharded, result: Sharded, delivery: Delivery
    ) -> Sharded:
        """Add the steps that lead from a result's `_partial` to the result."""
        if slot in self.split_results:
            zero = op.constant([0], partial.dtype)
            ends = op.apply("Cumsum", partial, 0, exclusive=False, reverse=False)
            return op.apply("ConcatV2", zero, ends, 0)
        if slot in self.padded_results:
            own_width = op.tensor(DType.int64, (), self._pending_max(op, rank=0))
            op.local(self.widest, [partial], [own_width])
            operands = [partial, op.reduced(own_width)]
            filler = self.padded_results[slot]
            if filler is not None:
                operands.append(op.operands[filler])
            return op.local(self.padded, operands, [result])[0]
        if self.segment_ids is not None:
            last_row = op.reduced(op.apply("Max", op.operands[self.segment_ids], 0))
            return op.local(self.trimmed, [partial, last_row], [result])[0]
        if slot == self.index_map_result:
            answers = delivery.answers(op, result)
            op.local(self.placed, [partial], [answers], can_fail=False)
            return delivery.send_back(answers, result)
        return partial

    # The emit hooks. Listings of a Program show their names.

    def own_rows(self, device: Local) -> Sequence[Ref]:
        """The op on this device's rows, which are numbered from 0 while it runs."""
        rows = self.router.owned_indices(device)
        results = list(self.call(device, self._renumbered_operands(device, rows)))
        for slot in self.coordinate_results:
            columns = self.node.outputs[slot].dims[1:]
            local = results[slot] if columns else self._as_row_ids(device, results[slot])
            results[slot] = shift_indices(device, local, rows.start, dims.product(columns))
        for slot in self.shape_results:
            rank = self.node.outputs[slot].dims[0]
            widths = device.select(results[slot], 1, {0: IndexRun(1, rank - 1)})
            results[slot] = device.concat([device.ints([self._rows.size], widths.dtype), widths], 0)
        for slot in self.split_results:
            ends = device.select(results[slot], 1, {0: IndexRun(1, rows.count)})
            starts = device.select(results[slot], 1, {0: IndexRun(0, rows.count)})
            results[slot] = device.op("Sub", ends, starts)
        return results

    def _renumbered_operands(self, device: Local, rows: IndexRun) -> dict[int, Operand]:
        operands: dict[int, Operand] = {}
        for position, entries in self.entries.items():
            operands[position] = shift_indices(
                device, device.inputs[position], -rows.start, entries.columns
            )
        for position, (_, _, is_uniform) in self.split_operands.items():
            splits = device.inputs[position]
            if is_uniform:
                operands[position] = device.select(splits, 1, {0: IndexRun(0, rows.count + 1)})
            else:
                operands[position] = device.op("Sub", splits, device.op("GatherV2", splits, 0, 0))
        for position in self.shape_operands:
            shape = self.node.inputs[position]
            operands[position] = [rows.count, *elements(shape)[1:]] if shape.rank else rows.count
        return operands

    def _as_row_ids(self, device: Local, ids: Ref) -> Ref:
        """Row ids as a vector, or with the shape [0, 1] if no device has a row.

        RaggedFillEmptyRows gives that shape for no rows, which an empty block alone must not keep.
        """
        rank = 2 - dims.minimum(self._rows.size, 1)
        shape = device.select(device.ints([-1, 1], DType.int32), 1, {0: IndexRun(0, rank)})
        # Grappler takes the ids for a vector, and would drop a lone Reshape.
        return device.op("Reshape", device.op("ExpandDims", ids, 0), shape)

    def positions(self, device: Local) -> Ref:
        """The global indices of the values that lie between this device's row splits."""
        start = device.op("Min", device.inputs[0], 0)
        stop = device.op("Max", device.inputs[0], 0)
        label = self.router.label
        is_last = device.block(label) == device.mesh.ways(device.axes(label)) - 1
        if self.checks_end and is_last:
            # Each device's kernel sees splits that end where the values fetched for it do.
            locality = device.results[0].locality
            assert locality is not None
            ends = device.op("Equal", stop, device.ints(locality.target.size, stop.dtype))
            message = f"{self.node.name} ({self.node.op}): its splits must end where its values do"
            stop = device.checked(stop, ends, message)
        return device.op("Range", start, stop, device.ints(1, device.results[0].dtype))

    def widest(self, device: Local) -> Ref:
        """The width of this device's block."""
        shape = device.op("Shape", device.inputs[0], out_type=DType.int64)
        return device.op("GatherV2", shape, 1, 0)

    def padded(self, device: Local) -> Ref:
        """This device's block, padded to the greatest width of all blocks."""
        block, width, *filler = device.inputs.values()
        rows, _, *rest = device.shape()
        row_count, *other_sizes = (device.ints(size, DType.int64) for size in (rows, *rest))
        missing_width = device.op("Sub", width, self.widest(device))
        padding_shape = device.op("Pack", row_count, missing_width, *other_sizes)
        element = filler[0] if filler else device.fill([], 0, block.dtype)
        return device.concat([block, device.op("BroadcastTo", element, padding_shape)], 1)

    def trimmed(self, device: Local) -> Ref:
        """This device's block, without the rows beyond the last that any segment id names."""
        block, last_row = device.inputs.values()
        rows = self.router.owned_indices(device)
        start = device.ints(rows.start, DType.int64)
        count = device.ints(rows.count, DType.int64)
        stop = device.op("AddV2", device.cast(last_row, DType.int64), device.ints(1, DType.int64))
        from_start = device.op("Sub", device.op("Maximum", stop, start), start)
        kept = device.op("Minimum", from_start, count)
        sizes = device.op("Pack", kept, device.op("Sub", count, kept))
        return device.ops("SplitV", block, sizes, 0, num_split=2)[0]

    def placed(self, device: Local) -> Ref:
        """Turns indices into this device's block of the first result into global indices."""
        block = device.range(self.router.label, self.node.outputs[0].dims[0])
        return device.shifted(device.inputs[0], block.start)
