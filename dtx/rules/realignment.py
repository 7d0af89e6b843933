"""Lines up the blocks of operands whose sizes share a label but are not known to be equal.

There are two causes. A dynamic size may turn out to be 1, so that every device needs its one index.
Or a size is a count, whose blocks have lengths of their own even if its total is the label's size.
For example, two `boolean_mask` results of 5 rows may be split 3 + 2 and 1 + 4. Before they are
added, one must take the other's block boundaries.

Mostly the blocks turn out to line up already, and at most their lengths are sent.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from dtx.ir import Node
from dtx.ir.dims import Dim, count_of, have_same_cause
from dtx.sharding import axes_of, contiguous_splits, indices_to_broadcast, indices_to_realign
from dtx.spmd import Compute, Primitive, ProgramBuilder, Sharded


class Misaligned(NamedTuple):
    """A dimension of an operand whose blocks may not be those of its label."""

    operand: int
    dim: int
    # Candidates for the label's size. The first that is not 1 at run time sets the boundaries.
    targets: tuple[Dim, ...]
    may_broadcast: bool  # If its size turns out to be 1, each block gets that one index.


def realigned(
    builder: ProgramBuilder, node: Node, operand: Sharded, misaligned: Sequence[Misaligned]
) -> Sharded:
    """Reshard an operand so that each misaligned dimension has its label's block boundaries."""
    fetched = _fetch_blocks(builder, operand, misaligned)
    equal_sizes = {entry.dim: entry.targets[0] for entry in misaligned if not entry.may_broadcast}
    if not equal_sizes:
        return fetched
    result = _with_sizes(builder, node, operand, fetched, equal_sizes)
    relabel = Compute(node, [fetched], [result], Primitive.RESHAPE, is_view=True)
    return builder.add(relabel).outputs[0]


def _fetch_blocks(
    builder: ProgramBuilder, operand: Sharded, misaligned: Sequence[Misaligned]
) -> Sharded:
    """Bring each device the indices that line up with its block of the label."""
    mesh = builder.mesh
    needs = {}
    purpose = "Exchange"
    for _, dim, targets, may_broadcast in misaligned:
        size = operand.dims[dim]
        axes = axes_of(operand.sharding.dims[dim])
        if not any(map(count_of, (size, *targets))):
            needs[dim] = indices_to_broadcast(size, targets[0], axes, mesh)
            continue
        # Counts with the same `Count.cause` have equal blocks, if both were produced split this
        # many ways.
        has_one_cause = len(targets) == 1 and have_same_cause(size, targets[0])
        if not (has_one_cause and builder.were_counted_in([size, *targets], mesh.ways(axes))):
            needs[dim] = indices_to_realign(size, targets, may_broadcast, axes, mesh)
            purpose = "Realign"
    return builder.exchange(operand, needs, purpose) if needs else operand


def _with_sizes(
    builder: ProgramBuilder, node: Node, operand: Sharded, fetched: Sharded, sizes: dict[int, Dim]
) -> Sharded:
    """A tensor of the same blocks as `fetched`, with `sizes` substituted into its shape."""
    shape = tuple(sizes.get(dim, size) for dim, size in enumerate(operand.dims))
    sharding = operand.sharding
    for dim, size in sizes.items():
        sharding = sharding.with_dim(dim, contiguous_splits(sharding.dims[dim], size, builder.mesh))
    result = Sharded(f"{node.name}/part", fetched.dtype, shape, node, sharding=sharding)
    # The blocks of a substituted dimension are those that its new sharding implies.
    result.explicit_indices = {
        dim: need
        for dim, need in fetched.explicit_indices.items()
        if shape[dim] == operand.dims[dim]
    }
    locality = operand.locality
    if locality and shape[0] == operand.dims[0]:
        result.locality = locality
    elif locality and locality.source == operand.dims[0]:
        # With its size substituted, the locality is only likely, so only costs may use it.
        result.locality = replace(locality, source=shape[0], is_sure=False)
    return result
