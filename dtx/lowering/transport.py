"""Collectives as ordinary edges between placed nodes. TensorFlow's runtime moves the data.

Its own collective ops do not serve on CPU: they crash on empty blocks, take no uneven ones, lack
several types, and break on a new batch size or on concurrent calls.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dtx.emit import Emitter, Ref
from dtx.ir import FLOATS, Dim, dims, proofs
from dtx.rules import declare
from dtx.sharding import Axes, Need, Reducer, Run, axes_of, block_range, stretches
from dtx.spmd import AllReduce, Broadcast, Carry, Collective, Combine, Exchange, Relayout, Sharded

Blocks = list[Ref]  # one for each device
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
    if isinstance(step, (Relayout, Exchange)):
        return [_fetch(step, inputs[0], emitter)]
    if isinstance(step, AllReduce):
        return all_reduce([step], inputs, emitter)
    if isinstance(step, Combine):
        return _through_leader(step.axes, inputs, _merge_of(step), emitter)
    if isinstance(step, Carry):
        return [_carry(step, inputs[0], emitter)]
    assert isinstance(step, Broadcast)
    return [inputs[0]]


def all_reduce(steps: Sequence[AllReduce], inputs: Sequence[Blocks], emitter: Emitter) -> list[Blocks]:
    """Several all-reduces of one type over the same groups, as one."""
    mesh, axes = emitter.mesh, steps[0].axes

    def at_leader(operands: Sequence[Blocks]) -> list[Blocks]:
        return _through_leader(axes, operands, lambda leader, parts: [_reduce(leader, steps[0], parts[0])], emitter)

    if len(steps) == 1 and not steps[0].is_spread:
        return at_leader(inputs)
    devices = [emitter.on(device) for device in range(mesh.devices)]
    shapes = [[step.inputs[0].local_shape(mesh, each.device) for step in steps] for each in devices]
    counts = [[dims.product(shape) for shape in own] for own in shapes]
    flat = [each.concat([each.op("Reshape", blocks[each.device], [-1]) for blocks in inputs], 0) for each in devices]
    if steps[0].is_spread:
        totals = _spread(steps[0], flat, [own[0] for own in counts], devices)
    else:
        totals = at_leader([flat])[0]
    results = []
    for each, total, sizes, own in zip(devices, totals, counts, shapes, strict=True):
        parts = each.split(total, sizes) if len(steps) > 1 else [total]
        results.append([each.op("Reshape", part, shape) for part, shape in zip(parts, own, strict=True)])
    return [list(blocks) for blocks in zip(*results, strict=True)]


def _spread(step: AllReduce, vectors: Blocks, counts: Sequence[Dim], devices: Sequence[Emitter]) -> Blocks:
    """Each member of a group reduces one part of the vector, and hands that to the others."""
    results = list(vectors)
    for group in devices[0].mesh.groups(step.axes):
        ranges = [block_range(counts[group[0]], len(group), index) for index in range(len(group))]
        parts = [devices[device].split(vectors[device], [stop - start for start, stop in ranges]) for device in group]
        columns = zip(group, zip(*parts, strict=True), strict=True)
        totals = [_reduce(devices[device], step, column) for device, column in columns]
        for device in group:
            results[device] = devices[device].concat(totals, 0)
    return results


def _fetch(step: Relayout | Exchange, blocks: Blocks, emitter: Emitter) -> Blocks:
    mesh, source = emitter.mesh, step.inputs[0]
    summed = step.summed if isinstance(step, Relayout) else ()
    fetcher = Fetcher(emitter, source, blocks, step.needs(mesh), step.axes)
    results = []
    for device in range(mesh.devices):
        partners = [mesh.moved(device, summed, index) for index in range(mesh.ways(summed))]
        parts = [fetcher.fetch(device, device, partner) for partner in partners]
        results.append(_reduce(emitter.on(device), step, parts))
    return results


def _through_leader(axes: Axes, inputs: Sequence[Blocks], merge: Merge, emitter: Emitter) -> list[Blocks]:
    results: dict[int, Sequence[Ref]] = {}
    for group in emitter.mesh.groups(axes):
        merged = merge(emitter.on(group[0]), [[blocks[device] for device in group] for blocks in inputs])
        results |= dict.fromkeys(group, merged)
    return [list(blocks) for blocks in zip(*(results[device] for device in sorted(results)), strict=True)]


def _carry(step: Carry, totals: Blocks, emitter: Emitter) -> Blocks:
    results, merge = list(totals), _merge_of(step)
    for group in emitter.mesh.groups(step.axes):
        order = group[::-1] if step.reverse else group
        running = totals[order[0]]
        for device in order[1:]:
            results[device] = emitter.on(device).received(running)
            running = merge(emitter.on(device), [[results[device], totals[device]]])[0]
    return results


def _merge_of(step: Combine | Carry) -> Merge:
    merge = declare(step.node).merge
    assert merge is not None, f"the rule of {step.node.op} has no merge"
    return lambda device, members: merge(device, step.outputs, members)


def _reduce(emitter: Emitter, step: Collective, parts: Sequence[Ref]) -> Ref:
    reducer = step.inputs[0].tiling.reducer
    if len(parts) == 1 or reducer is None:
        return parts[0]
    if reducer in (Reducer.ADD, Reducer.PICK) and parts[0].dtype in FLOATS:
        result = emitter.op("AddN", *parts)
    else:
        result = functools.reduce(functools.partial(emitter.op, _PAIRWISE[reducer]), parts)
    return emitter.cast(result, step.outputs[0].carried)


class _Piece(NamedTuple):
    block: int | None  # along the axes that split this dimension; None is the receiver's own
    run: Run | None  # in that block's own indices; None is all of it


class Fetcher:
    """The one primitive behind relayouts, halos and slices: bring a device a range of global indices."""

    def __init__(
        self, emitter: Emitter, source: Sharded, blocks: Blocks, needs: Mapping[int, Need], crossing: Axes
    ) -> None:
        self._emitter, self._mesh = emitter, emitter.mesh
        self._source, self._blocks, self._needs, self._crossing = source, blocks, needs, crossing
        self._cut: dict[tuple[int, tuple[Run | None, ...]], Ref] = {}
        self._pieces = functools.cache(self._find_pieces)

    def fetch(self, receiver: int, device: int, partner: int) -> Ref:
        """Put together, on `receiver`, the block that `device` needs, from the devices around `partner`."""
        mesh, changed = self._mesh, list(self._needs)
        places = [
            (dim, mesh.index(device, self._needs[dim].axes), mesh.index(partner, self._staying(dim))) for dim in changed
        ]
        pieces = list(itertools.starmap(self._pieces, places))

        def assemble(chosen: tuple[_Piece, ...]) -> Ref:
            if len(chosen) < len(changed):
                parts = [assemble((*chosen, piece)) for piece in pieces[len(chosen)]]
                return self._emitter.on(receiver).concat(parts, changed[len(chosen)])
            sender = partner
            for dim, piece in zip(changed, chosen, strict=True):
                if piece.block is not None:
                    sender = mesh.moved(sender, axes_of(self._source.tiling.dims[dim]), piece.block)
            return self._select(sender, tuple(piece.run for piece in chosen), receiver)

        return assemble(())

    def _staying(self, dim: int) -> Axes:
        return tuple(axis for axis in axes_of(self._source.tiling.dims[dim]) if axis not in self._crossing)

    def _find_pieces(self, dim: int, needer: int, staying: int) -> list[_Piece]:
        mesh, cuts, size = self._mesh, self._source.tiling.dims[dim], self._source.dims[dim]
        held = stretches(cuts, size, mesh) or ()
        once = len(held) == mesh.ways(axes_of(cuts))
        held = tuple(
            s for s in held if mesh.index(mesh.moved(0, axes_of(cuts), s.block), self._staying(dim)) == staying
        )
        pieces = []
        for run in self._needs[dim].runs[needer]:
            # With dynamic sizes, only this shows that the other blocks have no part in it.
            sole = [s for s in held if run.step == 1 and run.start == s.run.start]
            sole = [s for s in sole if proofs.is_never_negative(s.run.count - run.count)]
            for stretch in sole[:1] or (held if run.step > 0 else reversed(held)):
                common = run if sole or not cuts else stretch.run if run == Run(0, size) else run.within(stretch.run)
                if common.count != 0:
                    local = Run(common.start - stretch.run.start + stretch.offset, common.count, common.step)
                    pieces.append(_Piece(stretch.block, None if once and common == stretch.run else local))
        return pieces or [_Piece(None, Run(0, 0))]

    def _select(self, sender: int, runs: tuple[Run | None, ...], receiver: int) -> Ref:
        block = self._blocks[sender]
        if not any(runs) and block.device == receiver:
            return block
        if (sender, runs) not in self._cut:
            # Each step sends nodes of its own, so that what TensorFlow moves is what the plan counts.
            emitter = self._emitter.on(block.device)
            wanted = {dim: run for dim, run in zip(self._needs, runs, strict=True) if run is not None}
            piece = emitter.select(block, self._source.rank, wanted) if wanted else emitter.op("Identity", block)
            self._cut[sender, runs] = piece
        return self._cut[sender, runs]
