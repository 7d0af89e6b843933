"""ArgMax, ArgMin and TopK. Along a split axis, only each block's candidates move."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dtx.emit import Emitter, Ref
from dtx.emit.functional import if_positive
from dtx.emit.routing import branch_scope, merge
from dtx.ir import FLOATS, Dim, DType, Node, dims, requirements
from dtx.rules.declaration import Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers import xla_semantics
from dtx.rules.helpers.operands import axis_of, elements, labels
from dtx.sharding import Need, Run, Sharding, contiguous
from dtx.spmd import Combine, Sharded
from dtx.tf.ops.xla import ordinal

_SHORT_ROW = 64  # elements; so few cost the same either way
# Given values and a count, the positions of that many best along the last dimension, the earliest of equals first.
Best = Callable[[Emitter, Ref, Dim], Ref]


@dataclass(frozen=True)
class _Choice:
    """The `count` best values along the last dimension, which carries `label`, and their global indices.

    Candidates are compared in the order of their indices, so a tie goes to the lowest, as in TensorFlow. That is the
    order of the blocks, unless those interleave, as when the vocabularies of several beams are one dimension.
    """

    label: int
    last: int
    count: Dim
    best: Best
    minds_nan: bool = (
        False  # NaN has no place in the op's order, so its result then depends on the whole row
    )
    restarting: str = (
        ""  # the op, if it is XLA's ArgMax or ArgMin, which forgets all that comes before a NaN
    )

    def recalls(self, interleaves: bool) -> bool:
        """Whether whole rows are sent if one holds NaN. Blocks in order need only say that they restart the search."""
        return self.minds_nan or (bool(self.restarting) and interleaves)

    def declared(self, base: Rule) -> Rule:
        own = [self.label]
        return replace(
            base,
            special=own,
            scattered=own,
            emit_hooks=[self.propose],
            merge=self.merge,
            fails_on_empty=True,
        )

    def among(self, op: Expansion, value: Sharded) -> Sequence[Sharded]:
        over, size, sharding, mesh = op.axes(self.label), value.dims[-1], value.sharding, op.mesh
        types = (
            value.dtype,
            DType.int64 if isinstance(size, int) and size >= 2**31 else DType.int32,
        )
        held = (
            value.local_shape(mesh, mesh.moved(0, over, block))[-1]
            for block in range(mesh.ways(over))
        )
        offered = Need(over, tuple((Run(0, dims.minimum(self.count, each)),) for each in held))
        candidates = [
            op.tensor(dtype, value.dims, sharding, {self.last: offered}) for dtype in types
        ]
        results = [
            op.tensor(dtype, (*value.dims[:-1], self.count), sharding.with_dim(self.last, ()))
            for dtype in types
        ]
        places, splits = [], sharding.dims[-1]
        if splits != contiguous(splits, size, mesh):
            places.append(op.builder.relayout(op.apply("Range", 0, size, 1), Sharding((splits,))))
        proposed = op.local(self.propose, [value, *places], candidates, fails_on_empty=True)
        recalls = self.recalls(interleaves=bool(places))
        operands = [*proposed, value, *places] if recalls else [*proposed, *places]
        return op.builder.add(
            Combine(op.node, operands, results, over, len(proposed), recalls)
        ).outputs

    def propose(self, device: Local) -> list[Ref]:
        """A second operand holds the global index of each place in the block."""
        positions = device.cast(
            self.best(device, device.inputs[0], device.shape()[-1]), device.results[1].dtype
        )
        values = self._take(device, device.inputs[0], positions)
        interleaves = len(device.inputs) > 1
        if self.recalls(interleaves):
            values = device.op(
                "SelectV2",
                _has_nan(device, device.inputs[0]),
                device.constant(math.nan, values.dtype),
                values,
            )
        if interleaves:
            return [values, device.op("GatherV2", device.inputs[1], positions, 0)]
        indices = device.op(
            "AddV2", positions, device.ints(device.range(self.label).start, positions.dtype)
        )
        if (
            self.restarting
        ):  # A negative index says that the block holds NaN, so that no more bytes move.
            has_nan = device.op(
                "Any", device.op("IsNan", device.inputs[0]), self.last, keep_dims=True
            )
            indices = device.op("SelectV2", has_nan, _complement(device, indices), indices)
        return [values, indices]

    def merge(
        self, leader: Emitter, results: Sequence[Sharded], members: list[list[Ref]]
    ) -> list[Ref]:
        shape = results[0].local_shape(leader.mesh, leader.device)
        interleaves = len(members) > (3 if self.minds_nan else 2)

        def decide(device: Emitter) -> list[Ref]:
            joined = [device.concat(refs, self.last) for refs in members[:2]]
            if interleaves:
                order = _ascending(device, joined[1], self.last)
                joined = [self._take(device, ref, order) for ref in joined]
            if self.restarting:
                restarts = device.op("Less", joined[1], device.ints(0, joined[1].dtype))
                joined[1] = device.op(
                    "SelectV2", restarts, _complement(device, joined[1]), joined[1]
                )
                positions = xla_semantics.arg_extreme(
                    device, self.restarting, joined[0], device.ints(self.last), restarts
                )
            else:
                positions = self.best(device, joined[0], self.count)
            return [self._take(device, ref, positions) for ref in joined]

        chosen = if_positive(
            leader,
            dims.product(shape),
            decide,
            lambda d: [d.fill(shape, 0, v.dtype) for v in results],
        )
        return (
            self._unless_nan(leader, chosen, members[0], *members[2:])
            if self.recalls(interleaves)
            else chosen
        )

    def _unless_nan(
        self,
        leader: Emitter,
        chosen: list[Ref],
        candidates: list[Ref],
        blocks: list[Ref],
        places: Sequence[Ref] = (),
    ) -> list[Ref]:
        """Only if a block has offered NaN are the blocks sent, and the op run on whole rows."""
        found = _has_nan(leader, leader.concat(candidates, self.last))
        rare = branch_scope(
            leader, {block.device: leader.on(block.device).received(found) for block in blocks}, 1
        )
        inner = leader.on(leader.device, rare)

        def joined(parts: Sequence[Ref], dim: int) -> Ref:
            return inner.concat([inner.beside(part).op("Identity", part) for part in parts], dim)

        rows = joined(blocks, self.last)
        if places:
            rows = inner.op("GatherV2", rows, _ascending(inner, joined(places, 0), 0), self.last)
        positions = inner.cast(self.best(inner, rows, self.count), chosen[1].dtype)
        scopes = [rare, branch_scope(leader, {leader.real: found}, 0)]
        pairs = zip((self._take(inner, rows, positions), positions), chosen, strict=True)
        return [merge(leader, pair, scopes) for pair in pairs]

    def _take(self, device: Emitter, ref: Ref, positions: Ref) -> Ref:
        return device.op("GatherV2", ref, positions, self.last, batch_dims=self.last)


def _ascending(device: Emitter, indices: Ref, last: int) -> Ref:
    """The positions that sort the last dimension."""
    count = device.op("GatherV2", device.op("Shape", indices, out_type=DType.int32), last, 0)
    return device.ops("TopKV2", device.op("Neg", indices), count)[1]


def _complement(device: Emitter, indices: Ref) -> Ref:
    return device.op("Sub", device.ints(-1, indices.dtype), indices)


def _has_nan(device: Emitter, ref: Ref) -> Ref:
    return device.op("Any", device.op("Reshape", device.op("IsNan", ref), [-1]), 0)


@rule("ArgMax ArgMin")
def arg_extreme(node: Node) -> Rule:
    rank = node.inputs[0].rank
    axis = axis_of(node.inputs[1], rank)
    others = [dim for dim in range(rank) if dim != axis]

    def best(device: Emitter, values: Ref, _: Dim) -> Ref:
        if restarts:
            return xla_semantics.arg_extreme(device, node.op, values, device.ints(rank - 1))
        return device.op(
            "ExpandDims", device.op(node.op, values, rank - 1, output_type=DType.int64), -1
        )

    def expand(op: Expansion) -> Sharded:
        value = (
            op.given[0] if axis == rank - 1 else op.apply("Transpose", op.given[0], [*others, axis])
        )
        indices = op.apply("Squeeze", choice.among(op, value)[1], squeeze_dims=[rank - 1])
        return op.cast(indices, node.outputs[0].dtype)

    restarts = node.compiled and node.inputs[0].dtype in FLOATS
    choice = _Choice(axis, rank - 1, 1, best, restarting=node.op if restarts else "")
    requires = [requirements.not_empty(node.inputs[0].dims[axis], "its axis")]
    return choice.declared(Rule([labels(rank)], [others], expand=expand, requires=requires))


@rule("TopKV2")
def top_k(node: Node) -> Rule:
    last, count = node.inputs[0].rank - 1, elements(node.inputs[1])[0]

    def best(device: Emitter, values: Ref, wanted: Dim) -> Ref:
        is_under_xla = isinstance(device, Local) and device.is_under_xla
        return device.ops(
            "TopKV2", ordinal(device, values) if is_total and not is_under_xla else values, wanted
        )[1]

    def emit(device: Local) -> list[Ref]:
        return device.changed({}, sorted=is_sorted)

    def expand(op: Expansion) -> Sequence[Sharded]:
        value, size = op.given[0], op.builder.cost_model.size
        k, width = size(count), size(value.dims[last])
        # A candidate goes one way and a winner the other, each with its index. Top-p sampling sorts the whole row.
        if 2 * (min(k, width // op.mesh.ways(op.axes(last))) + k) > width > _SHORT_ROW:
            return op.local(
                None, {**op.given, 0: op.builder.relayout(value, value.sharding.with_dim(last, ()))}
            )
        values, indices = choice.among(op, value)
        return [values, op.cast(indices, node.outputs[1].dtype)]

    # XLA always sorts. The order in which TensorFlow's own kernel leaves its heap depends on the whole row.
    is_sorted = node.attrs["sorted"] or node.compiled or count == 1
    is_total = (
        node.compiled and node.inputs[0].dtype in FLOATS
    )  # XLA's order has a place for NaN and for -0.0.
    whole = () if is_sorted else [last]
    results = [[*labels(last), Unsplit(count)]] * 2
    choice = _Choice(
        last, last, count, best, minds_nan=node.inputs[0].dtype in FLOATS and not is_total
    )
    requires = [
        requirements.at_most(
            count, node.inputs[0].dims[last], "k must not exceed the length of a row"
        )
    ]
    return choice.declared(
        Rule(
            [labels(last + 1)], results, unsplit=whole, emit=emit, expand=expand, requires=requires
        )
    )


@rule("InTopKV2")
def in_top_k(node: Node) -> Rule:
    def expand(op: Expansion) -> Sharded:
        scores, targets, k = op.given[0], op.given[1], op.given[2]
        chosen = op.apply(
            "OneHot",
            targets,
            scores.dims[1],
            *(op.constant(b, DType.bool) for b in (True, False)),
            axis=-1,
        )
        own = op.apply(
            "Sum",
            op.apply("SelectV2", chosen, scores, op.constant(0, scores.dtype)),
            1,
            keep_dims=True,
        )
        better = op.apply("Sum", op.cast(op.apply("Greater", scores, own), k.dtype), 1)
        if (
            node.compiled
        ):  # XLA asks only that of the target's score, which is 0 for a target out of range.
            decidable = op.apply("All", op.apply("IsFinite", own), 1)
        else:
            are_finite = op.apply("All", op.apply("IsFinite", scores), 1)
            decidable = op.apply("LogicalAnd", op.apply("Any", chosen, 1), are_finite)
        return op.apply("LogicalAnd", op.apply("Less", better, k), decidable)

    return Rule.parse("bc,b->b", special="c", expand=expand, indexes=(1, node.inputs[0].dims[1]))
