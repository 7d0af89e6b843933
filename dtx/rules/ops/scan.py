"""Cumulative ops. Along a split axis, each block scans itself, and only the totals move."""

import math
from collections.abc import Sequence

from dtx.emit import Emitter, Ref
from dtx.ir import HALVES, DType, Node
from dtx.rules.declaration import Rule, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import axis_of, labels
from dtx.sharding import Need, Run
from dtx.spmd import Carry, Sharded

_FOLDS = {"Cumsum": "Sum", "Cumprod": "Prod"}


@rule("Cumsum Cumprod CumulativeLogsumexp")
def scan(node: Node) -> Rule:
    rank, reverse = node.inputs[0].rank, node.attrs["reverse"]
    axis = axis_of(node.inputs[1], rank)

    def fold(device: Emitter, ref: Ref) -> Ref:
        if node.op in _FOLDS:
            return device.op(_FOLDS[node.op], ref, axis, keep_dims=True)
        paddings = [[int(dim == axis), 0] for dim in range(rank)]
        padded = device.op("PadV2", ref, paddings, device.constant(-math.inf, ref.dtype))
        return device.select(
            device.op(node.op, padded, axis, reverse=True), rank, {axis: Run(0, 1)}
        )

    def total(device: Local) -> Ref:
        return fold(device, device.cast(device.inputs[0], device.results[0].dtype))

    def merge(device: Emitter, _: Sequence[Sharded], members: list[list[Ref]]) -> list[Ref]:
        return [fold(device, device.concat(members[0], axis))]

    def finish(device: Local) -> Sequence[Ref] | Ref:
        block, carry = device.inputs[0], device.cast(device.inputs[1], device.inputs[0].dtype)
        if device.block(axis) == (device.mesh.ways(device.axes(axis)) - 1 if reverse else 0):
            return device.same(block, axis)
        # Scanning on from the carry keeps the original's order of operations within the block.
        scanned = device.same(
            device.concat([block, carry] if reverse else [carry, block], axis), axis
        )[0]
        return device.select(scanned, rank, {axis: Run(int(not reverse), device.shape()[axis])})

    def expand(op: Expansion) -> Sequence[Sharded]:
        value, over = op.given[0], op.axes(axis)
        one_each = {axis: Need(over, ((Run(0, 1),),) * op.mesh.ways(over))}
        dtype = (
            DType.float32 if value.dtype in HALVES else value.dtype
        )  # A total may overflow where no result does.
        totals, carries = (op.tensor(dtype, value.dims, value.sharding, one_each) for _ in range(2))
        op.local(total, [value], [totals])
        op.builder.add(Carry(node, [totals], [carries], over, reverse))
        return op.local(finish, [value, carries])

    return Rule(
        [labels(rank)],
        [labels(rank)],
        special=[axis],
        expand=expand,
        emit_hooks=[total, finish],
        merge=merge,
    )
