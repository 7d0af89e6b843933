"""Cumulative ops. Along a split axis, each device scans its own block, and only totals move."""

import math
from collections.abc import Sequence

from dtx.emit import Emitter, Ref
from dtx.ir import HALVES, DType, Node
from dtx.rules.declaration import Rule, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import axis_of, labels
from dtx.sharding import BlockIndices, IndexRun
from dtx.spmd import Carry, Sharded

_REDUCTIONS = {"Cumsum": "Sum", "Cumprod": "Prod"}


@rule("Cumsum Cumprod CumulativeLogsumexp")
def scan(node: Node) -> Rule:
    """Each block starts its scan from a carry: the total of all the blocks before it."""
    rank = node.inputs[0].rank
    reverse = node.attrs["reverse"]
    axis = axis_of(node.inputs[1], rank)

    def total_of(device: Emitter, values: Ref) -> Ref:
        if node.op in _REDUCTIONS:
            return device.op(_REDUCTIONS[node.op], values, axis, keep_dims=True)
        # No op reduces by log-sum-exp, so take the end of a scan. One -inf keeps it from being
        # empty.
        paddings = [[1, 0] if dim == axis else [0, 0] for dim in range(rank)]
        padded = device.op("PadV2", values, paddings, device.constant(-math.inf, values.dtype))
        scanned = device.op(node.op, padded, axis, reverse=True)
        return device.select(scanned, rank, {axis: IndexRun(0, 1)})

    def block_total(device: Local) -> Ref:
        return total_of(device, device.cast(device.inputs[0], device.results[0].dtype))

    def merge(device: Emitter, _: Sequence[Sharded], members: list[list[Ref]]) -> list[Ref]:
        return [total_of(device, device.concat(members[0], axis))]

    def scan_from_carry(device: Local) -> Sequence[Ref] | Ref:
        block = device.inputs[0]
        carry = device.cast(device.inputs[1], block.dtype)
        first_block = device.mesh.ways(device.axes(axis)) - 1 if reverse else 0
        if device.block(axis) == first_block:
            return device.original_op(block, axis)
        # Scanning on from the carry keeps the original's order of operations within the block.
        with_carry = device.concat([block, carry] if reverse else [carry, block], axis)
        scanned = device.original_op(with_carry, axis)[0]
        without_carry = IndexRun(0 if reverse else 1, device.shape()[axis])
        return device.select(scanned, rank, {axis: without_carry})

    def expand(op: Expansion) -> Sequence[Sharded]:
        value = op.operands[0]
        mesh_axes = op.axes(axis)
        one_per_block = {
            axis: BlockIndices(mesh_axes, ((IndexRun(0, 1),),) * op.mesh.ways(mesh_axes))
        }
        # A block's total may overflow 16 bits even where no element of the result does.
        dtype = DType.float32 if value.dtype in HALVES else value.dtype
        totals = op.tensor(dtype, value.dims, value.sharding, one_per_block)
        carries = op.tensor(dtype, value.dims, value.sharding, one_per_block)
        op.local(block_total, [value], [totals])
        op.builder.add(Carry(node, [totals], [carries], mesh_axes, reverse))
        return op.local(scan_from_carry, [value, carries])

    return Rule(
        [labels(rank)],
        [labels(rank)],
        expand_if_split=[axis],
        expand=expand,
        emit_hooks=[block_total, scan_from_carry],
        merge=merge,
    )
