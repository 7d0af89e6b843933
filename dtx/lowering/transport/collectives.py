"""Collectives as ordinary edges between placed nodes. TensorFlow's runtime moves the data.

Its own collective ops do not serve on CPU: they crash on empty blocks, take no uneven ones, lack
several types, and break on a new batch size or on concurrent calls.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from dtx.emit import Emitter, Ref
from dtx.ir import FLOATS, Dim, dims
from dtx.lowering.transport import relays
from dtx.lowering.transport.fetching import Blocks, Fetcher, blocks_at, by_tensor
from dtx.lowering.transport.routes import lower_reply, lower_route
from dtx.rules import declare
from dtx.rules.helpers.blocks import slice_block
from dtx.sharding import Reducer, Run, Sharding, axes_of, block_range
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
    held_as,
)

Merge = Callable[[Emitter, list[list[Ref]]], Sequence[Ref]]
_PAIRWISE = {
    Reducer.ADD: "AddV2",
    Reducer.PICK: "AddV2",
    Reducer.MUL: "Mul",
    Reducer.MIN: "Minimum",
    Reducer.MAX: "Maximum",
    Reducer.ANY: "LogicalOr",
    Reducer.ALL: "LogicalAnd",
}


def lower(step: Collective, inputs: Sequence[Blocks], emitter: Emitter) -> list[Blocks]:
    """A block of a result may be left on another device. It is sent where it is used."""
    if isinstance(step, Fetch):
        parts = _by_dimension(step) if step.is_among_peers(emitter.mesh) else [step]
        return [
            functools.reduce(lambda blocks, each: _fetch(each, blocks, emitter), parts, inputs[0])
        ]
    if isinstance(step, AllReduce):
        return (
            [_spread(step, inputs[0], emitter)]
            if step.uses_reduce_scatter
            else sum_at_leaders(step, inputs, emitter)
        )
    if isinstance(step, Combine):
        return _through_leader(step, inputs, _merge_of(step), emitter)
    if isinstance(step, Carry):
        return [_carry(step, inputs[0], emitter)]
    if isinstance(step, Route):
        return lower_route(step, inputs, emitter)
    if isinstance(step, Reply):
        return [lower_reply(step, inputs, emitter)]
    if isinstance(
        step, Send
    ):  # Each step sends nodes of its own, so that what moves is what the plan counts.
        copy = functools.cache(lambda ref: emitter.beside(ref).op("Identity", ref))
        return [blocks_at(step.at, emitter.mesh, lambda device: copy(inputs[0][device]))]
    assert isinstance(step, Broadcast)
    return [_dealt(step, inputs[0][0], emitter) if step.outputs[0].sharding.axes else inputs[0]]


def _dealt(step: Broadcast, whole: Ref, emitter: Emitter) -> Blocks:
    """The device that holds the tensor cuts each block once, however many replicas take it."""
    mesh, result, holder = emitter.mesh, step.outputs[0], emitter.beside(whole)
    blocks: dict[int, Ref] = {}

    def block(device: int) -> Ref:
        index = mesh.index(device, result.sharding.axes)
        if index not in blocks:
            blocks[index] = slice_block(holder, whole, result, device)
        return blocks[index]

    return blocks_at(step.at, mesh, block)


def sum_at_leaders(step: Collective, inputs: Sequence[Blocks], emitter: Emitter) -> list[Blocks]:
    return _through_leader(
        step, inputs, lambda leader, parts: [_finished(step, leader, parts[0])], emitter
    )


def scatter_sums(
    step: Collective,
    emitter: Emitter,
    group: Sequence[int],
    blocks: Blocks,
    counts: Sequence[Dim],
    dim: int,
) -> dict[int, Ref]:
    sums = relays.scatter(
        emitter,
        group,
        [blocks[each] for each in group],
        counts,
        dim,
        functools.partial(_reduce, step),
    )
    return {
        device: _finished(step, emitter.on(device), [ref])
        for device, ref in zip(group, sums, strict=True)
    }


def gather_new(
    emitter: Emitter, group: Sequence[int], blocks: Mapping[int, Ref] | Blocks
) -> dict[int, Ref]:
    """Join, along their first dimension, tensors that no other step sends."""
    parts = [relays.Part(device, blocks[device], blocks[device]) for device in group]
    return dict(zip(group, relays.gather(emitter, group, parts, 0), strict=True))


def _spread(step: AllReduce, blocks: Blocks, emitter: Emitter) -> Blocks:
    """Each member of a group reduces one part of the elements, and hands that to the others."""
    mesh, results = emitter.mesh, list(blocks)
    vectors = blocks_at(
        step.at, mesh, lambda device: emitter.on(device).op("Reshape", blocks[device], [-1])
    )
    for group in step.groups(mesh):
        shape = step.inputs[0].local_shape(mesh, group[0])
        counts = [
            Run.between(*block_range(dims.product(shape), len(group), at)).count
            for at in range(len(group))
        ]
        for device, total in gather_new(
            emitter, group, scatter_sums(step, emitter, group, vectors, counts, 0)
        ).items():
            results[device] = emitter.on(device).op("Reshape", total, shape)
    return results


def _by_dimension(step: Fetch) -> Iterator[Fetch]:
    """A plain all-gather or reduce-scatter moves as much one dimension at a time, and among fewer devices each."""
    source, target = step.inputs[0], step.outputs[0].sharding
    added = {*target.axes} - {*source.sharding.axes}
    is_scatter = (
        isinstance(step, ReduceScatter)
        and source.sharding.contains(target)
        and added == {*step.summed}
    )
    if not isinstance(step, AllGather) and not is_scatter:
        yield step
        return
    for dim, splits in enumerate(target.dims):
        if splits != source.sharding.dims[dim]:
            pending = tuple(axis for axis in source.sharding.pending if axis not in axes_of(splits))
            reducer = source.sharding.reducer if pending else None
            result = held_as(
                source, Sharding(source.sharding.with_dim(dim, splits).dims, pending, reducer)
            )
            result.at = step.at
            yield replace(step, inputs=[source], outputs=[result])
            source = result


def _fetch(step: Fetch, blocks: Blocks, emitter: Emitter) -> Blocks:
    mesh, needs, summed = emitter.mesh, step.needs(emitter.mesh), step.summed
    fetcher, relayed = Fetcher(emitter, step.inputs[0], blocks, needs, step.axes), dict[int, Ref]()
    if isinstance(step, AllGather) and step.is_among_peers(mesh):
        for group in step.groups(mesh):
            relayed |= zip(
                group, relays.gather(emitter, group, fetcher.parts(group[0]), *needs), strict=True
            )
    elif summed and len(needs) == 1 and step.is_among_peers(mesh):
        ((dim, need),) = needs.items()
        for group in mesh.groups(
            tuple(axis for axis in need.axes if axis in summed), step.at.members(mesh)
        ):
            relayed |= (
                scatter_sums(step, emitter, group, blocks, counts, dim)
                if (counts := fetcher.counts(group))
                else {}
            )

    def fetched(device: int) -> Ref:
        partners = [mesh.moved(device, summed, index) for index in range(mesh.ways(summed))]
        parts = [fetcher.fetch(device, device, partner) for partner in partners]
        return _finished(step, emitter.on(device), parts) if summed else parts[0]

    return blocks_at(step.at, mesh, lambda device: relayed.get(device) or fetched(device))


def _through_leader(
    step: Collective, inputs: Sequence[Blocks], merge: Merge, emitter: Emitter
) -> list[Blocks]:
    results: dict[int, Sequence[Ref]] = {}
    for group in step.groups(emitter.mesh):
        merged = merge(
            emitter.on(group[0]), [[blocks[device] for device in group] for blocks in inputs]
        )
        results |= dict.fromkeys(group, merged)
    return by_tensor(step.at, emitter.mesh, results)


def _carry(step: Carry, totals: Blocks, emitter: Emitter) -> Blocks:
    results, merge = list(totals), _merge_of(step)
    for group in step.groups(emitter.mesh):
        order = group[::-1] if step.reverse else group
        running = totals[order[0]]
        for device in order[1:]:
            results[device] = emitter.on(device).op(
                "Identity", running
            )  # a tensor of its own, as the costs count it
            running = merge(emitter.on(device), [[results[device], totals[device]]])[0]
    return results


def _merge_of(step: Combine | Carry) -> Merge:
    merge = declare(step.node).merge
    assert merge is not None, f"the rule of {step.node.op} has no merge"
    return lambda device, members: merge(device, step.outputs, members)


def _reduce(step: Collective, emitter: Emitter, parts: Sequence[Ref]) -> Ref:
    reducer = step.inputs[0].sharding.reducer
    assert reducer is not None
    if len(parts) > 1 and reducer in (Reducer.ADD, Reducer.PICK) and parts[0].dtype in FLOATS:
        return emitter.op("AddN", *parts)
    return functools.reduce(functools.partial(emitter.op, _PAIRWISE[reducer]), parts)


def _finished(step: Collective, emitter: Emitter, parts: Sequence[Ref]) -> Ref:
    return emitter.cast(_reduce(step, emitter, parts), step.outputs[0].carried)
