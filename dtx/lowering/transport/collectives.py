"""Lowers each kind of collective to ordinary edges between nodes on different devices.

TensorFlow's own collective ops are not usable on the CPU. They crash on empty blocks, take no
uneven ones, lack several types, and break on a new batch size or on concurrent calls.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from dtx.emit import Emitter, Ref
from dtx.ir import FLOATS, Dim, dims
from dtx.lowering.transport import relays
from dtx.lowering.transport.blocks import Blocks, blocks_at, blocks_by_tensor
from dtx.lowering.transport.fetching import Fetcher
from dtx.lowering.transport.routes import lower_reply, lower_route
from dtx.rules import declare
from dtx.rules.helpers.blocks import slice_block
from dtx.sharding import Reducer, Sharding, axes_of, block_range
from dtx.spmd import (
    AllGather,
    AllReduce,
    Broadcast,
    Carry,
    Collective,
    Combine,
    Fetch,
    ReduceScatter,
    Reply,
    Route,
    Send,
    SharedLookup,
    with_sharding,
)

# Combines several tensors on one device. It is given, for each tensor, the block of each member.
_Merge = Callable[[Emitter, list[list[Ref]]], Sequence[Ref]]

BINARY_OPS = {
    Reducer.ADD: "AddV2",
    Reducer.PICK: "AddV2",
    Reducer.MUL: "Mul",
    Reducer.MIN: "Minimum",
    Reducer.MAX: "Maximum",
    Reducer.ANY: "LogicalOr",
    Reducer.ALL: "LogicalAnd",
}


def lower(step: Collective, inputs: Sequence[Blocks], emitter: Emitter) -> list[Blocks]:
    """Emits a collective's nodes, and returns the blocks of its results.

    A device's block may still lie on another device. TensorFlow sends it to where it is used.
    """
    match step:
        case Fetch():
            blocks = inputs[0]
            for fetch in _one_dimension_at_a_time(step, emitter):
                blocks = _lower_fetch(fetch, blocks, emitter)
            return [blocks]
        case AllReduce() if step.uses_reduce_scatter:
            return [_reduce_scatter_and_gather(step, inputs[0], emitter)]
        case AllReduce():
            return [reduce_unsliced(step, inputs[0], emitter)]
        case Combine():
            return _merge_at_leaders(step, inputs, _merge_of_rule(step), emitter)
        case Carry():
            return [_lower_carry(step, inputs[0], emitter)]
        case Route():
            return lower_route(step, inputs, emitter)
        case Reply():
            return [lower_reply(step, inputs, emitter)]
        case SharedLookup():
            return list(inputs[: len(step.outputs)])
        case Send():
            return [_lower_send(step, inputs[0], emitter)]
    assert isinstance(step, Broadcast)
    return [_lower_broadcast(step, inputs[0], emitter)]


def reduce_unsliced(step: AllReduce, blocks: Blocks, emitter: Emitter) -> Blocks:
    """An all-reduce in which the first device of each group reduces, or both of a pair do."""
    if step.swaps:
        results = list(blocks)
        for pair in step.groups(emitter.mesh):
            partial_results = [blocks[device] for device in pair]
            for device in pair:
                results[device] = _finish_reduction(step, emitter.on(device), partial_results)
        return results

    def merge(leader: Emitter, tensors: list[list[Ref]]) -> list[Ref]:
        return [_finish_reduction(step, leader, tensors[0])]

    return _merge_at_leaders(step, [blocks], merge, emitter)[0]


def reduce_scatter(
    step: Collective,
    emitter: Emitter,
    group: Sequence[int],
    blocks: Blocks,
    sizes: Sequence[Dim],
    dim: int,
) -> dict[int, Ref]:
    """Finishes a step's reduction within one group. Each member gets a slice of its size."""
    tensors = [blocks[device] for device in group]
    reduce = functools.partial(_reduce, step)
    slices = relays.reduce_scatter(emitter, group, tensors, sizes, dim, reduce)
    return {
        device: emitter.on(device).cast(ref, step.outputs[0].block_dtype)
        for device, ref in zip(group, slices, strict=True)
    }


def all_gather(
    emitter: Emitter, group: Sequence[int], blocks: Mapping[int, Ref] | Blocks
) -> dict[int, Ref]:
    """Concatenates a group's blocks along their first dimension, on each member.

    The blocks are sent without a copy, so they must be tensors that no other step sends.
    """
    contributions = [
        relays.Contribution(device, kept=blocks[device], sent=blocks[device]) for device in group
    ]
    return dict(zip(group, relays.all_gather(emitter, group, contributions, dim=0), strict=True))


def _reduce_scatter_and_gather(step: AllReduce, blocks: Blocks, emitter: Emitter) -> Blocks:
    """An all-reduce in which each member reduces a slice of the elements for the whole group."""
    mesh = emitter.mesh
    vectors = blocks_at(
        step.place, mesh, lambda device: emitter.on(device).op("Reshape", blocks[device], [-1])
    )
    results = list(blocks)
    for group in step.groups(mesh):
        shape = step.inputs[0].local_shape(mesh, group[0])
        elements = dims.product(shape)
        ranges = [block_range(elements, len(group), position) for position in range(len(group))]
        sizes = [stop - start for start, stop in ranges]
        slices = reduce_scatter(step, emitter, group, vectors, sizes, dim=0)
        for device, vector in all_gather(emitter, group, slices).items():
            results[device] = emitter.on(device).op("Reshape", vector, shape)
    return results


def _one_dimension_at_a_time(step: Fetch, emitter: Emitter) -> Iterator[Fetch]:
    """Decomposes a plain all-gather or reduce-scatter into one step for each dimension.

    Those steps move the same bytes, in smaller groups. Any other step is yielded unchanged.
    """
    source = step.inputs[0]
    target = step.outputs[0].sharding
    is_plain_reduce_scatter = (
        isinstance(step, ReduceScatter)
        and source.sharding.contains(target)
        and set(target.axes) - set(source.sharding.axes) == set(step.reduced_axes)
    )
    is_plain = isinstance(step, AllGather) or is_plain_reduce_scatter
    if not is_plain or not step.is_among_peers(emitter.mesh):
        yield step
        return

    for dim, splits in enumerate(target.dims):
        before = source.sharding
        if splits == before.dims[dim]:
            continue
        pending = tuple(axis for axis in before.pending if axis not in axes_of(splits))
        reducer = before.reducer if pending else None
        result = with_sharding(
            source, Sharding(before.with_dim(dim, splits).dims, pending, reducer)
        )
        result.place = step.place
        yield replace(step, inputs=[source], outputs=[result])
        source = result


def _lower_fetch(step: Fetch, blocks: Blocks, emitter: Emitter) -> Blocks:
    """Brings each device the indices that it needs, and finishes any reduction on the way."""
    mesh = emitter.mesh
    summed = step.reduced_axes
    fetcher = Fetcher(emitter, step.inputs[0], blocks, step.needs(mesh), step.axes)
    relayed = _relayed_blocks(step, fetcher, blocks, emitter)

    def block_of(device: int) -> Ref:
        if device in relayed:
            return relayed[device]
        partners = [mesh.peer(device, summed, index) for index in range(mesh.ways(summed))]
        partial_results = [fetcher.fetch(device, device, partner) for partner in partners]
        if not summed:
            return partial_results[0]
        return _finish_reduction(step, emitter.on(device), partial_results)

    return blocks_at(step.place, mesh, block_of)


def _relayed_blocks(
    step: Fetch, fetcher: Fetcher, blocks: Blocks, emitter: Emitter
) -> dict[int, Ref]:
    """The results for the groups in which a step is a plain all-gather or reduce-scatter."""
    mesh = emitter.mesh
    relayed: dict[int, Ref] = {}
    if isinstance(step, AllGather) and step.is_among_peers(mesh):
        (dim,) = fetcher.needs
        for group in step.groups(mesh):
            gathered = relays.all_gather(emitter, group, fetcher.contributions(group[0]), dim)
            relayed.update(zip(group, gathered, strict=True))
    elif step.reduced_axes and len(fetcher.needs) == 1 and step.is_among_peers(mesh):
        (dim,) = fetcher.needs
        scattered_axes = tuple(
            axis for axis in fetcher.needs[dim].axes if axis in step.reduced_axes
        )
        for group in mesh.groups(scattered_axes, step.place.members(mesh)):
            if sizes := fetcher.scatter_sizes(group):
                relayed |= reduce_scatter(step, emitter, group, blocks, sizes, dim)
    return relayed


def _merge_at_leaders(
    step: Collective, inputs: Sequence[Blocks], merge: _Merge, emitter: Emitter
) -> list[Blocks]:
    """Merges each group's blocks on its first device, which holds the results for all members."""
    results: dict[int, Sequence[Ref]] = {}
    for group in step.groups(emitter.mesh):
        tensors = [[blocks[device] for device in group] for blocks in inputs]
        merged = merge(emitter.on(group[0]), tensors)
        results |= dict.fromkeys(group, merged)
    return blocks_by_tensor(step.place, emitter.mesh, results)


def _lower_carry(step: Carry, totals: Blocks, emitter: Emitter) -> Blocks:
    """An exclusive scan of the blocks' totals, passed from each device to the next."""
    merge = _merge_of_rule(step)
    results = list(totals)
    for group in step.groups(emitter.mesh):
        first, *rest = group[::-1] if step.reverse else group
        running_total = totals[first]
        for device in rest:
            local = emitter.on(device)
            # Each device gets a tensor of its own, as the cost model assumes.
            results[device] = local.op("Identity", running_total)
            running_total = merge(local, [[results[device], totals[device]]])[0]
    return results


def _lower_send(step: Send, blocks: Blocks, emitter: Emitter) -> Blocks:
    """Copies each block on its holder, for the receivers to use.

    TensorFlow sends a tensor to a device only once. The copy makes this step's transfer a separate
    one, so that a run moves the bytes that the plan counts.
    """

    @functools.cache
    def copy_of(block: Ref) -> Ref:
        return emitter.at_producer_of(block).op("Identity", block)

    return blocks_at(step.place, emitter.mesh, lambda device: copy_of(blocks[device]))


def _lower_broadcast(step: Broadcast, blocks: Blocks, emitter: Emitter) -> Blocks:
    """Slices a tensor that one device holds. Each block is sliced once, for all its replicas."""
    mesh, result = emitter.mesh, step.outputs[0]
    if not result.sharding.axes:
        return blocks
    tensor = blocks[0]
    holder = emitter.at_producer_of(tensor)
    slices: dict[int, Ref] = {}

    def block_of(device: int) -> Ref:
        index = mesh.index(device, result.sharding.axes)
        if index not in slices:
            slices[index] = slice_block(holder, tensor, result, device)
        return slices[index]

    return blocks_at(step.place, mesh, block_of)


def _merge_of_rule(step: Combine | Carry) -> _Merge:
    merge = declare(step.node).merge
    assert merge is not None, f"the rule of {step.node.op} has no merge"
    return lambda emitter, tensors: merge(emitter, step.outputs, tensors)


def _reduce(step: Collective, emitter: Emitter, partial_results: Sequence[Ref]) -> Ref:
    """Combines partial results with the reducer that is pending on the step's input."""
    reducer = step.inputs[0].sharding.reducer
    assert reducer is not None
    is_float_sum = reducer in (Reducer.ADD, Reducer.PICK) and partial_results[0].dtype in FLOATS
    if is_float_sum and len(partial_results) > 1:
        return emitter.op("AddN", *partial_results)
    return emitter.fold(BINARY_OPS[reducer], partial_results)


def _finish_reduction(step: Collective, emitter: Emitter, partial_results: Sequence[Ref]) -> Ref:
    """Combines partial results, and casts them back if they were held in a wider type."""
    return emitter.cast(_reduce(step, emitter, partial_results), step.outputs[0].block_dtype)
