"""Brings a device given ranges of global indices, from whichever devices hold them.

This one primitive implements relayouts, halo exchanges and slices of split dimensions.
"""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dtx.emit import HOST, Emitter, Ref
from dtx.ir import Dim, dims, proofs
from dtx.lowering.transport.blocks import Blocks
from dtx.lowering.transport.relays import Contribution
from dtx.sharding import Axes, BlockIndices, IndexRun, axes_of, held_runs
from dtx.sharding.ranges import HeldRun
from dtx.spmd import Sharded

# For each dimension that changes, a run of a block's local indices, or None for all of them.
_Selection = tuple[IndexRun | None, ...]


class _Chunk(NamedTuple):
    """Along one dimension, the indices that a device takes from one block."""

    # The block's index along the axes that split the dimension. None is the receiver's own block.
    block: int | None
    # The indices, local to that block. None is all of them.
    run: IndexRun | None


class Fetcher:
    """Slices the blocks of one tensor on their holders, and concatenates them on the receivers.

    `needs` has the global indices that each device is to get, for each dimension that changes.
    Data moves only between devices that differ along `crossed_axes`.
    """

    def __init__(
        self,
        emitter: Emitter,
        source: Sharded,
        blocks: Blocks,
        needs: Mapping[int, BlockIndices],
        crossed_axes: Axes,
    ) -> None:
        self.needs = needs
        self._emitter = emitter
        self._mesh = emitter.mesh
        self._source = source
        self._blocks = blocks
        self._crossed_axes = crossed_axes
        # The slices that each sender has taken of its block.
        self._slices: dict[tuple[int, _Selection], Ref] = {}
        # For a slice and a real device, the first of that device's micro-batches to receive it.
        self._first_receivers: dict[tuple[Ref, int], int] = {}
        self._chunks = functools.cache(self._find_chunks)
        self._partition = functools.cache(self._find_partition)

    def fetch(self, receiver: int, needed_by: int, partner: int) -> Ref:
        """Assembles, on `receiver`, the block that the device `needed_by` is to have.

        The senders are `partner`, and the devices that differ from it only along axes that split
        the changing dimensions. With a pending reduction, each partner gives one partial result.
        """
        changed_dims = list(self.needs)
        chunks_by_dim = [self._chunks_for(dim, needed_by, partner) for dim in changed_dims]

        def assemble(chosen: tuple[_Chunk, ...]) -> Ref:
            """The slab that has the chosen chunk in each of the first changed dimensions."""
            depth = len(chosen)
            if depth < len(changed_dims):
                slabs = [assemble((*chosen, chunk)) for chunk in chunks_by_dim[depth]]
                return self._emitter.on(receiver).concat(slabs, changed_dims[depth])
            selection = tuple(chunk.run for chunk in chosen)
            sliced = self._select(self._sender(partner, chosen), selection, receiver)
            return self._copy_for_micro_batch(sliced, receiver)

        return assemble(())

    def contributions(self, device: int) -> list[Contribution]:
        """The slices that a device needs, still on their holders. Only one dimension may change."""
        (dim,) = self.needs
        contributions = []
        for chunk in self._chunks_for(dim, device, device):
            holder = self._sender(device, [chunk])
            kept = self._select(holder, (chunk.run,), receiver=holder)
            # The host stands for any other device.
            sent = self._select(holder, (chunk.run,), receiver=HOST)
            contributions.append(Contribution(holder, kept, sent))
        return contributions

    def scatter_sizes(self, group: Sequence[int]) -> list[Dim] | None:
        """The size of each member's slice, if a group does a plain reduce-scatter, or else None.

        It does if the members need consecutive slices of their own blocks. Only one dimension may
        change.
        """
        (dim,) = self.needs
        size = self._source.local_shape(self._mesh, group[0])[dim]
        runs_by_member = []
        for device in group:
            chunks = self._chunks_for(dim, device, device)
            if self._sender(device, chunks[:1]) != device:
                return None
            runs_by_member.append([chunk.run or IndexRun(0, size) for chunk in chunks])
        if not _is_partition(runs_by_member, size):
            return None
        return [runs[0].count for runs in runs_by_member]

    # Finding which indices come from where

    def _chunks_for(self, dim: int, needed_by: int, partner: int) -> list[_Chunk]:
        needed_block = self._mesh.index(needed_by, self.needs[dim].axes)
        uncrossed_index = self._mesh.index(partner, self._uncrossed_axes(dim))
        return self._chunks(dim, needed_block, uncrossed_index)

    def _uncrossed_axes(self, dim: int) -> Axes:
        """The axes that split a dimension of the source, and along which no data moves."""
        axes = axes_of(self._source.sharding.dims[dim])
        return tuple(axis for axis in axes if axis not in self._crossed_axes)

    def _find_chunks(self, dim: int, needed_block: int, uncrossed_index: int) -> list[_Chunk]:
        """The chunks of a needed block, among the blocks at one index of the uncrossed axes."""
        mesh = self._mesh
        splits = self._source.sharding.dims[dim]
        axes = axes_of(splits)
        uncrossed_axes = self._uncrossed_axes(dim)
        all_held = held_runs(splits, self._source.dims[dim], mesh) or ()
        blocks_are_contiguous = len(all_held) == mesh.ways(axes)
        within_reach = [
            held
            for held in all_held
            if mesh.index(mesh.peer(0, axes, held.block), uncrossed_axes) == uncrossed_index
        ]

        chunks = []
        for run in self.needs[dim].runs[needed_block]:
            for held, overlap in self._overlaps(dim, run, within_reach):
                if overlap.count == 0:
                    continue
                if blocks_are_contiguous and overlap == held.run:
                    chunks.append(_Chunk(held.block, None))
                else:
                    local_start = overlap.start - held.run.start + held.offset
                    chunks.append(
                        _Chunk(held.block, IndexRun(local_start, overlap.count, overlap.step))
                    )
        return chunks or [_Chunk(block=None, run=IndexRun(0, 0))]

    def _overlaps(
        self, dim: int, run: IndexRun, candidates: Sequence[HeldRun]
    ) -> Iterable[tuple[HeldRun, IndexRun]]:
        """The global indices that a needed run has in common with each held one, in its order."""
        for held in candidates:
            # With dynamic sizes, only this test shows that the other blocks contribute nothing.
            starts_alike = run.step == 1 and run.start == held.run.start
            if starts_alike and proofs.is_never_negative(held.run.count - run.count):
                return [(held, run)]

        in_order = candidates if run.step > 0 else candidates[::-1]
        if not self._source.sharding.dims[dim]:
            return [(held, run) for held in in_order]
        if run == IndexRun(0, self._source.dims[dim]):
            return [(held, held.run) for held in in_order]
        return [(held, run.intersect(held.run)) for held in in_order]

    def _sender(self, partner: int, chunks: Sequence[_Chunk]) -> int:
        """The device that holds these chunks, one for each dimension that changes."""
        sender = partner
        for dim, chunk in zip(self.needs, chunks, strict=True):
            if chunk.block is not None:
                axes = axes_of(self._source.sharding.dims[dim])
                sender = self._mesh.peer(sender, axes, chunk.block)
        return sender

    def _find_partition(self, dim: int) -> list[IndexRun]:
        """The runs into which each sender divides an unsplit dimension, if it sends all of it.

        One SplitV then produces them all. Otherwise the list is empty.
        """
        need = self.needs[dim]
        is_dealt_out = (
            not self._source.sharding.dims[dim]
            and set(need.axes) <= set(self._crossed_axes)
            and len(need.runs) > 1
            and _is_partition(need.runs, self._source.dims[dim])
        )
        return [runs[0] for runs in need.runs] if is_dealt_out else []

    # Emitting the slices

    def _select(self, sender: int, selection: _Selection, receiver: int) -> Ref:
        """A slice of the sender's block, still on the sender."""
        block = self._blocks[sender]
        is_entire_block = all(run is None for run in selection)
        if is_entire_block and block.device == self._emitter.on(receiver).real_device:
            return block
        if (sender, selection) not in self._slices:
            self._add_slices(sender, selection)
        return self._slices[sender, selection]

    def _add_slices(self, sender: int, selection: _Selection) -> None:
        """Emits one slice of a block, or all slices of a partition if it is one of those."""
        block = self._blocks[sender]
        emitter = self._emitter.at_producer_of(block)
        runs = {dim: run for dim, run in zip(self.needs, selection, strict=True) if run is not None}
        if len(runs) == 1:
            (dim,) = runs
            partition = self._partition(dim)
            if runs[dim] in partition:
                refs = emitter.split(block, [run.count for run in partition], dim)
                for run, ref in zip(partition, refs, strict=True):
                    sibling = tuple(run if other == dim else None for other in self.needs)
                    self._slices[sender, sibling] = ref
                return
        self._slices[sender, selection] = self._slice(emitter, block, runs)

    def _slice(self, emitter: Emitter, block: Ref, runs: Mapping[int, IndexRun]) -> Ref:
        if not runs:
            # TensorFlow sends a tensor to a device only once. Each step sends a copy of its own, so
            # that a run moves the bytes that the plan counts.
            return emitter.op("Identity", block)
        is_counted_vector = self._source.rank == 1 and dims.count_of(self._source.dims[0])
        if is_counted_vector and runs[0].step == 1:
            # Slice needs the exact rank, but RaggedFillEmptyRows returns an empty matrix in the
            # place of an empty vector.
            return emitter.op("StridedSlice", block, [runs[0].start], [runs[0].stop], [1])
        return emitter.select(block, self._source.rank, runs)

    def _copy_for_micro_batch(self, sliced: Ref, receiver: int) -> Ref:
        """Copies a slice that another micro-batch on the receiver's real device already takes.

        The plan counts a transfer for each micro-batch, and TensorFlow sends only a copy again.
        """
        real = self._emitter.on(receiver).real_device
        if sliced.device in (real, HOST):
            return sliced
        first_receiver = self._first_receivers.setdefault((sliced, real), receiver)
        if first_receiver == receiver:
            return sliced
        return self._emitter.at_producer_of(sliced).op("Identity", sliced)


def _is_partition(runs_by_block: Sequence[Sequence[IndexRun]], size: Dim) -> bool:
    """Whether each block is one contiguous run, and together they cover a dimension in order."""
    if any(len(runs) != 1 or runs[0].step != 1 for runs in runs_by_block):
        return False
    non_empty = [run for (run,) in runs_by_block if run.count != 0]
    bounded = [IndexRun(0, 0), *non_empty, IndexRun(size, 0)]
    return all(before.stop == after.start for before, after in itertools.pairwise(bounded))
