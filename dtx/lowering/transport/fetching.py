"""Bringing a device a range of global indices: the one primitive behind relayouts, halos and slices."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dtx.emit import HOST, Emitter, Ref
from dtx.ir import Dim, dims, proofs
from dtx.lowering.transport.relays import Part
from dtx.sharding import Axes, Mesh, Need, Place, Run, axes_of, held_runs
from dtx.spmd import Sharded

Blocks = list[
    Ref
]  # one for each device. One that does not hold the tensor has the block of one that does.


def blocks_at(place: Place, mesh: Mesh, make: Callable[[int], Ref]) -> Blocks:
    made = {device: make(device) for device in place.members(mesh)}
    return [made[holder] for holder in place.holders(mesh)]


def by_tensor(place: Place, mesh: Mesh, results: Mapping[int, Sequence[Ref]]) -> list[Blocks]:
    """The blocks of several tensors, given those that each member has."""
    return [
        list(blocks)
        for blocks in zip(*(results[holder] for holder in place.holders(mesh)), strict=True)
    ]


class _Piece(NamedTuple):
    block: int | None  # along the axes that split this dimension; None is the receiver's own
    run: Run | None  # in that block's own indices; None is all of it


class Fetcher:
    def __init__(
        self,
        emitter: Emitter,
        source: Sharded,
        blocks: Blocks,
        needs: Mapping[int, Need],
        crossing: Axes,
    ) -> None:
        self._emitter, self._mesh = emitter, emitter.mesh
        self._source, self._blocks, self._needs, self._crossing = source, blocks, needs, crossing
        self._split: dict[tuple[int, tuple[Run | None, ...]], Ref] = {}
        self._takers: dict[
            tuple[Ref, int], int
        ] = {}  # the first micro-batch to take a part on a real device
        self._pieces = functools.cache(self._find_pieces)
        self._shares = functools.cache(self._find_shares)

    def fetch(self, receiver: int, device: int, partner: int) -> Ref:
        """Put together, on `receiver`, the block that `device` needs, from the devices around `partner`."""
        changed = list(self._needs)
        pieces = [self._pieces_for(dim, device, partner) for dim in changed]

        def assemble(chosen: tuple[_Piece, ...]) -> Ref:
            if len(chosen) < len(changed):
                parts = [assemble((*chosen, piece)) for piece in pieces[len(chosen)]]
                return self._emitter.on(receiver).concat(parts, changed[len(chosen)])
            part = self._select(
                self._sender(partner, chosen), tuple(piece.run for piece in chosen), receiver
            )
            return self._own_copy(part, receiver)

        return assemble(())

    def _own_copy(self, part: Ref, receiver: int) -> Ref:
        """The plan counts a part for each micro-batch that takes it. TensorFlow sends it again only if it is a copy."""
        real = self._emitter.on(receiver).real
        if (
            part.device in (real, HOST)
            or self._takers.setdefault((part, real), receiver) == receiver
        ):
            return part
        return self._emitter.beside(part).op("Identity", part)

    def parts(self, device: int) -> tuple[Part, ...]:
        """What a device needs along the only dimension that changes, still with those that hold it."""
        (dim,) = self._needs
        held = (
            (self._sender(device, [piece]), (piece.run,))
            for piece in self._pieces_for(dim, device, device)
        )
        return tuple(
            Part(at, self._select(at, runs, at), self._select(at, runs, HOST)) for at, runs in held
        )

    def counts(self, group: Sequence[int]) -> list[Dim] | None:
        """Along the only dimension that changes, if the members need the consecutive parts of their own blocks."""
        (dim,) = self._needs
        size = self._source.local_shape(self._mesh, group[0])[dim]
        pieces = [self._pieces_for(dim, device, device) for device in group]
        is_own = all(
            self._sender(device, each[:1]) == device
            for device, each in zip(group, pieces, strict=True)
        )
        runs = [[piece.run or Run(0, size) for piece in each] for each in pieces]
        return [each[0].count for each in runs] if is_own and _are_consecutive(runs, size) else None

    def _pieces_for(self, dim: int, device: int, partner: int) -> list[_Piece]:
        mesh = self._mesh
        return self._pieces(
            dim, mesh.index(device, self._needs[dim].axes), mesh.index(partner, self._staying(dim))
        )

    def _sender(self, partner: int, pieces: Sequence[_Piece]) -> int:
        for dim, piece in zip(self._needs, pieces, strict=True):
            if piece.block is not None:
                partner = self._mesh.moved(
                    partner, axes_of(self._source.sharding.dims[dim]), piece.block
                )
        return partner

    def _find_shares(self, dim: int) -> list[Run]:
        """The runs of a whole dimension, if each sender deals all of it out. One op then cuts them all."""
        need, is_whole = self._needs[dim], not self._source.sharding.dims[dim]
        deals = (
            is_whole
            and {*need.axes} <= {*self._crossing}
            and _are_consecutive(need.runs, self._source.dims[dim])
        )
        return [runs[0] for runs in need.runs] if deals and len(need.runs) > 1 else []

    def _staying(self, dim: int) -> Axes:
        return tuple(
            axis for axis in axes_of(self._source.sharding.dims[dim]) if axis not in self._crossing
        )

    def _find_pieces(self, dim: int, needer: int, staying: int) -> list[_Piece]:
        mesh, splits, size = self._mesh, self._source.sharding.dims[dim], self._source.dims[dim]
        held = held_runs(splits, size, mesh) or ()
        once = len(held) == mesh.ways(axes_of(splits))
        held = tuple(
            s
            for s in held
            if mesh.index(mesh.moved(0, axes_of(splits), s.block), self._staying(dim)) == staying
        )
        pieces = []
        for run in self._needs[dim].runs[needer]:
            # With dynamic sizes, only this shows that the other blocks have no part in it.
            sole = [s for s in held if run.step == 1 and run.start == s.run.start]
            sole = [s for s in sole if proofs.is_never_negative(s.run.count - run.count)]
            for stretch in sole[:1] or (held if run.step > 0 else reversed(held)):
                common = (
                    run
                    if sole or not splits
                    else stretch.run
                    if run == Run(0, size)
                    else run.within(stretch.run)
                )
                if common.count != 0:
                    local = Run(
                        common.start - stretch.run.start + stretch.offset, common.count, common.step
                    )
                    pieces.append(
                        _Piece(stretch.block, None if once and common == stretch.run else local)
                    )
        return pieces or [_Piece(None, Run(0, 0))]

    def _select(self, sender: int, runs: tuple[Run | None, ...], receiver: int) -> Ref:
        block = self._blocks[sender]
        if not any(runs) and block.device == self._emitter.on(receiver).real:
            return block
        if (sender, runs) not in self._split:
            # Each step sends nodes of its own, so that what TensorFlow moves is what the plan counts.
            emitter = self._emitter.beside(block)
            wanted = {
                dim: run for dim, run in zip(self._needs, runs, strict=True) if run is not None
            }
            if (
                len(wanted) == 1
                and (shares := self._shares(dim := next(iter(wanted))))
                and wanted[dim] in shares
            ):
                for share, ref in zip(
                    shares, emitter.split(block, [each.count for each in shares], dim), strict=True
                ):
                    self._split[sender, tuple(run and share for run in runs)] = ref
            else:
                self._split[sender, runs] = self._slice(emitter, block, wanted)
        return self._split[sender, runs]

    def _slice(self, emitter: Emitter, block: Ref, wanted: Mapping[int, Run]) -> Ref:
        if not wanted:
            return emitter.op("Identity", block)
        if self._source.rank == 1 and dims.count_of(self._source.dims[0]) and wanted[0].step == 1:
            # Slice needs the rank, and RaggedFillEmptyRows gives an empty matrix in the place of an empty vector.
            return emitter.op("StridedSlice", block, [wanted[0].start], [wanted[0].stop], [1])
        return emitter.select(block, self._source.rank, wanted)


def _are_consecutive(runs: Sequence[Sequence[Run]], size: Dim) -> bool:
    """Whether each is a single run, and together they are all of a dimension, in order."""
    if any(len(each) != 1 or each[0].step != 1 for each in runs):
        return False
    filled = [Run(0, 0), *(run for (run,) in runs if run.count != 0), Run(size, 0)]
    return all(before.stop == after.start for before, after in itertools.pairwise(filled))
