"""ArgMax, ArgMin and TopK. Along a split axis, only each block's best candidates move."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dtx.emit import Emitter, Ref
from dtx.emit.functional import if_positive
from dtx.emit.routing import branch_scope, merge
from dtx.ir import FLOATS, Dim, DType, Node, dims, requirements
from dtx.rules.declaration import Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers import xla_semantics
from dtx.rules.helpers.operands import axis_of, elements, labels
from dtx.rules.ops.normalization import class_mask
from dtx.sharding import BlockIndices, IndexRun, Sharding, contiguous_splits
from dtx.spmd import Combine, Sharded
from dtx.tf.ops.xla import total_order_key

# For a row of at most this many elements, gathering it costs the same as sending candidates.
_SHORT_ROW = 64
# Given values and a count, emits the positions of that many best values along the last dimension.
# Of equal values, the earliest comes first.
FindBest = Callable[[Emitter, Ref, Dim], Ref]


@dataclass(frozen=True)
class _Selector:
    """Finds the `count` best values along a split last dimension, and their global indices.

    Each device proposes the best of its block, and the leader of its group chooses among those.
    Candidates are compared in the order of their indices, so a tie goes to the lowest, as in
    TensorFlow. That is the order of the blocks unless the blocks interleave, as they do when the
    vocabularies of several beams form one dimension.
    """

    label: int  # of the last dimension
    last_dim: int
    count: Dim
    find_best: FindBest
    # NaN has no place in the op's order, so with a NaN the result depends on the full row.
    is_nan_unordered: bool = False
    # The op, if it is XLA's ArgMax or ArgMin. Those restart their search at each NaN.
    restarting_op: str | None = None

    def configure(self, declared: Rule) -> Rule:
        """Adds to a rule what its `expand` needs in order to call `select`."""
        declared.expand_if_split = [self.label]
        declared.may_interleave = [self.label]
        declared.emit_hooks = [self.propose]
        declared.merge = self.merge
        declared.fails_on_empty = True
        return declared

    def _nan_needs_full_rows(self, interleaves: bool) -> bool:
        """Whether the blocks themselves are sent to the leader if one of them holds NaN.

        Blocks that are in order need only say that they restart the search.
        """
        return self.is_nan_unordered or (self.restarting_op is not None and interleaves)

    def select(self, op: Expansion, value: Sharded) -> Sequence[Sharded]:
        """The best values and their indices."""
        mesh = op.mesh
        mesh_axes = op.axes(self.label)
        row_length = value.dims[-1]
        sharding = value.sharding
        is_long = isinstance(row_length, int) and row_length >= 2**31
        dtypes = (value.dtype, DType.int64 if is_long else DType.int32)

        proposed_runs = []
        for block in range(mesh.ways(mesh_axes)):
            block_length = value.local_shape(mesh, mesh.peer(0, mesh_axes, block))[-1]
            proposed_runs.append((IndexRun(0, dims.minimum(self.count, block_length)),))
        proposed = {self.last_dim: BlockIndices(mesh_axes, tuple(proposed_runs))}
        candidates = [op.tensor(dtype, value.dims, sharding, proposed) for dtype in dtypes]
        result_shape = (*value.dims[:-1], self.count)
        result_sharding = sharding.with_dim(self.last_dim, ())
        results = [op.tensor(dtype, result_shape, result_sharding) for dtype in dtypes]

        # Blocks that interleave take one more operand: the global index of each element.
        row_splits = sharding.dims[-1]
        interleaves = row_splits != contiguous_splits(row_splits, row_length, mesh)
        global_indices = []
        if interleaves:
            every_index = op.apply("Range", 0, row_length, 1)
            global_indices.append(op.builder.relayout(every_index, Sharding((row_splits,))))
        op.local(self.propose, [value, *global_indices], candidates, fails_on_empty=True)

        may_send_blocks = self._nan_needs_full_rows(interleaves)
        blocks = [value] if may_send_blocks else []
        operands = [*candidates, *blocks, *global_indices]
        step = Combine(op.node, operands, results, mesh_axes, len(candidates), may_send_blocks)
        return op.builder.add(step).outputs

    def propose(self, device: Local) -> list[Ref]:
        """The best values of a device's block, and their global indices."""
        block = device.inputs[0]
        interleaves = len(device.inputs) > 1
        positions = self.find_best(device, block, device.shape()[-1])
        positions = device.cast(positions, device.results[1].dtype)
        values = self._take(device, block, positions)
        if self._nan_needs_full_rows(interleaves):
            # Proposing NaN tells the leader to ask for the blocks.
            has_nan = _has_nan(device, block)
            values = device.op("SelectV2", has_nan, device.constant(math.nan, values.dtype), values)
        if interleaves:
            return [values, device.op("GatherV2", device.inputs[1], positions, 0)]
        start = device.ints(device.range(self.label).start, positions.dtype)
        indices = device.op("AddV2", positions, start)
        if self.restarting_op:
            # A negative index says that the block holds NaN, at the cost of no more bytes.
            restarts = device.op("Any", device.op("IsNan", block), self.last_dim, keep_dims=True)
            indices = device.op("SelectV2", restarts, _complement(device, indices), indices)
        return [values, indices]

    def merge(
        self, leader: Emitter, results: Sequence[Sharded], members: list[list[Ref]]
    ) -> list[Ref]:
        """Chooses among all candidates. `members` has the blocks of the operands in `select`."""
        values, indices, *extra = members
        shape = results[0].local_shape(leader.mesh, leader.device)
        # Without interleaving, the only extra operand can be the blocks for an unordered NaN.
        interleaves = len(extra) > (1 if self.is_nan_unordered else 0)

        def choose(device: Emitter) -> list[Ref]:
            return self._choose(device, values, indices, interleaves)

        def empty_results(device: Emitter) -> list[Ref]:
            return [device.fill(shape, 0, result.dtype) for result in results]

        chosen = if_positive(leader, dims.product(shape), choose, empty_results)
        if self._nan_needs_full_rows(interleaves):
            return self._redo_if_nan(leader, chosen, values, *extra)
        return chosen

    def _choose(
        self, device: Emitter, value_blocks: list[Ref], index_blocks: list[Ref], interleaves: bool
    ) -> list[Ref]:
        values = device.concat(value_blocks, self.last_dim)
        indices = device.concat(index_blocks, self.last_dim)
        if interleaves:
            order = _argsort(device, indices, self.last_dim)
            values = self._take(device, values, order)
            indices = self._take(device, indices, order)
        if self.restarting_op:
            restarts = device.op("Less", indices, device.ints(0, indices.dtype))
            indices = device.op("SelectV2", restarts, _complement(device, indices), indices)
            axis = device.ints(self.last_dim)
            best = xla_semantics.arg_extreme(device, self.restarting_op, values, axis, restarts)
        else:
            best = self.find_best(device, values, self.count)
        return [self._take(device, values, best), self._take(device, indices, best)]

    def _redo_if_nan(
        self,
        leader: Emitter,
        chosen: list[Ref],
        candidates: list[Ref],
        blocks: list[Ref],
        global_indices: Sequence[Ref] = (),
    ) -> list[Ref]:
        """Adds a branch, taken if a block proposed NaN, that runs the op on the gathered rows."""
        has_nan = _has_nan(leader, leader.concat(candidates, self.last_dim))
        predicates = {block.device: leader.on(block.device).received(has_nan) for block in blocks}
        with_nan = branch_scope(leader, predicates, 1)
        branch = leader.on(leader.device, with_nan)

        def gathered(refs: Sequence[Ref], dim: int) -> Ref:
            # An Identity on each block's own device keeps it from being sent outside the branch.
            return branch.concat(
                [branch.at_producer_of(ref).op("Identity", ref) for ref in refs], dim
            )

        rows = gathered(blocks, self.last_dim)
        if global_indices:
            order = _argsort(branch, gathered(global_indices, 0), 0)
            rows = branch.op("GatherV2", rows, order, self.last_dim)
        indices = branch.cast(self.find_best(branch, rows, self.count), chosen[1].dtype)
        without_nan = branch_scope(leader, {leader.real_device: has_nan}, 0)
        redone = [self._take(branch, rows, indices), indices]
        return [
            merge(leader, pair, [with_nan, without_nan])
            for pair in zip(redone, chosen, strict=True)
        ]

    def _take(self, device: Emitter, rows: Ref, positions: Ref) -> Ref:
        return device.op("GatherV2", rows, positions, self.last_dim, batch_dims=self.last_dim)


def _argsort(device: Emitter, indices: Ref, last_dim: int) -> Ref:
    """The positions that put the last dimension in ascending order."""
    length = device.op("GatherV2", device.op("Shape", indices, out_type=DType.int32), last_dim, 0)
    return device.ops("TopKV2", device.op("Neg", indices), length)[1]


def _complement(device: Emitter, indices: Ref) -> Ref:
    """-1 - index, which is negative for every index and is its own inverse."""
    return device.op("Sub", device.ints(-1, indices.dtype), indices)


def _has_nan(device: Emitter, values: Ref) -> Ref:
    return device.op("Any", device.op("Reshape", device.op("IsNan", values), [-1]), 0)


@rule("ArgMax ArgMin")
def arg_extreme(node: Node) -> Rule:
    value = node.inputs[0]
    last_dim = value.rank - 1
    axis = axis_of(node.inputs[1], value.rank)
    other_dims = [dim for dim in range(value.rank) if dim != axis]
    restarts_at_nan = node.compiled and value.dtype in FLOATS

    def find_best(device: Emitter, values: Ref, _: Dim) -> Ref:
        if restarts_at_nan:
            return xla_semantics.arg_extreme(device, node.op, values, device.ints(last_dim))
        best = device.op(node.op, values, last_dim, output_type=DType.int64)
        return device.op("ExpandDims", best, -1)

    selector = _Selector(
        label=axis,
        last_dim=last_dim,
        count=1,
        find_best=find_best,
        restarting_op=node.op if restarts_at_nan else None,
    )

    def expand(op: Expansion) -> Sharded:
        rows = op.operands[0]
        if axis != last_dim:
            rows = op.apply("Transpose", rows, [*other_dims, axis])
        _, indices = selector.select(op, rows)
        return op.cast(op.apply("Squeeze", indices, squeeze_dims=[last_dim]), node.outputs[0].dtype)

    requires = [requirements.not_empty(value.dims[axis], "its axis")]
    return selector.configure(Rule([labels(value)], [other_dims], expand=expand, requires=requires))


@rule("TopKV2")
def top_k(node: Node) -> Rule:
    value = node.inputs[0]
    last_dim = value.rank - 1
    k = elements(node.inputs[1])[0]
    # XLA always sorts. The order in which TensorFlow's kernel leaves its heap if it does not sort
    # depends on the full row.
    is_sorted = node.attrs["sorted"] or node.compiled or k == 1
    # XLA's order of floats has a place for NaN and for -0.0.
    has_total_order = node.compiled and value.dtype in FLOATS

    def find_best(device: Emitter, values: Ref, count: Dim) -> Ref:
        is_under_xla = isinstance(device, Local) and device.is_under_xla
        if has_total_order and not is_under_xla:
            values = total_order_key(device, values)
        return device.ops("TopKV2", values, count)[1]

    selector = _Selector(
        label=last_dim,
        last_dim=last_dim,
        count=k,
        find_best=find_best,
        is_nan_unordered=value.dtype in FLOATS and not has_total_order,
    )

    def is_gathering_cheaper(op: Expansion) -> bool:
        """It is for a large k, as when top-p sampling sorts the full row."""
        winners = op.builder.cost_model.size(k)
        row_length = op.builder.cost_model.size(op.operands[0].dims[last_dim])
        candidates = min(winners, row_length // op.mesh.ways(op.axes(last_dim)))
        # Candidates go one way and winners the other, each with its index.
        elements_moved = 2 * (candidates + winners)
        return row_length > _SHORT_ROW and elements_moved > row_length

    def emit(device: Local) -> list[Ref]:
        return device.with_operands({}, sorted=is_sorted)

    def expand(op: Expansion) -> Sequence[Sharded]:
        rows = op.operands[0]
        if is_gathering_cheaper(op):
            gathered = op.builder.relayout(rows, rows.sharding.with_dim(last_dim, ()))
            return op.local(None, {**op.operands, 0: gathered})
        values, indices = selector.select(op, rows)
        return [values, op.cast(indices, node.outputs[1].dtype)]

    fits = requirements.at_most(k, value.dims[last_dim], "k must not exceed the length of a row")
    declared = Rule(
        [labels(value)],
        [[*labels(last_dim), Unsplit(k)]] * 2,
        unsplit=() if is_sorted else [last_dim],
        emit=emit,
        expand=expand,
        requires=[fits],
    )
    return selector.configure(declared)


@rule("InTopKV2")
def in_top_k(node: Node) -> Rule:
    """A target is among the top k if fewer than k classes score higher, so only counts move."""

    def expand(op: Expansion) -> Sharded:
        scores, targets, k = (op.operands[position] for position in range(3))
        is_target = class_mask(op, targets, scores.dims[1])
        masked = op.apply("SelectV2", is_target, scores, op.constant(0, scores.dtype))
        target_score = op.apply("Sum", masked, 1, keep_dims=True)
        is_higher = op.apply("Greater", scores, target_score)
        higher_count = op.apply("Sum", op.cast(is_higher, k.dtype), 1)
        if node.compiled:
            # XLA asks only that the target's score is finite. It is 0 for a target out of range.
            is_valid = op.apply("All", op.apply("IsFinite", target_score), 1)
        else:
            are_finite = op.apply("All", op.apply("IsFinite", scores), 1)
            is_valid = op.apply("LogicalAnd", op.apply("Any", is_target, 1), are_finite)
        return op.apply("LogicalAnd", op.apply("Less", higher_count, k), is_valid)

    declared = Rule.parse("bc,b->b")
    declared.expand_if_split = ["c"]
    declared.expand = expand
    declared.index_operand = (1, node.inputs[0].dims[1])
    return declared
