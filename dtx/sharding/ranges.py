"""Runs of global indices along one dimension: those that a block holds, and those that it needs.

Relayouts, halos and slices are all described as "each block needs these indices". Intersecting
those with the indices that each block holds gives what is sent. All bounds may be symbolic.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from dtx.ir.dims import Dim, ceil_divide, clamp, distance, minimum, quotient, total
from dtx.sharding.mesh import Axes, Mesh
from dtx.sharding.tensor_sharding import Split, Splits, axes_of, block_range

MAX_RUNS = 256  # The limit for one block. Each run costs a few nodes in the device's graph.


@dataclass(frozen=True)
class IndexRun:
    """The `count` indices start, start + step, ...: a Python `range` with symbolic bounds."""

    start: Dim
    count: Dim
    step: int = 1

    @classmethod
    def between(cls, start: Dim, stop: Dim) -> IndexRun:
        return cls(start, stop - start)

    @property
    def stop(self) -> Dim:
        return self.start + self.count * self.step

    def up_to(self, count: Dim) -> IndexRun:
        """The first `count` indices of this run, or all if it has fewer."""
        return IndexRun(self.start, minimum(self.count, count), self.step)

    def intersect(self, held: IndexRun) -> IndexRun:
        """The indices of this run that also lie in `held`, whose step must be 1."""
        # How far this run has to go, in its own direction, to enter `held` and to leave it.
        if self.step > 0:
            to_enter = held.start - self.start
            to_leave = held.stop - self.start
        else:
            to_enter = self.start - held.stop + 1
            to_leave = self.start - held.start + 1
        first = clamp(ceil_divide(to_enter, abs(self.step)), 0, self.count)
        end = clamp(ceil_divide(to_leave, abs(self.step)), 0, self.count)
        return IndexRun(self.start + first * self.step, end - first, self.step)


@dataclass(frozen=True)
class BlockIndices:
    """For each block along `axes`, the global indices of one dimension that it holds or needs.

    Unlike with a `Split`, blocks may overlap or leave gaps. With 8 indices on 2 devices and a halo
    of 1, block 0 has the indices 0 to 4, and block 1 has 3 to 7.
    """

    axes: Axes
    runs: tuple[tuple[IndexRun, ...], ...]  # for each block, in the order in which it stores them

    def runs_of(self, mesh: Mesh, device: int) -> tuple[IndexRun, ...]:
        """The runs of one device's block."""
        return self.runs[mesh.index(device, self.axes)]

    def count(self, mesh: Mesh, device: int) -> Dim:
        """The length of one device's block."""
        return total(run.count for run in self.runs_of(mesh, device))


@dataclass(frozen=True)
class HeldRun:
    """Consecutive global indices that one block holds."""

    run: IndexRun
    block: int
    offset: Dim  # the local index at which the block stores the first of them


def block_run(size: Dim, ways: int, index: int) -> IndexRun:
    """The indices of block `index` of a dimension that is split into `ways` contiguous blocks."""
    return IndexRun.between(*block_range(size, ways, index))


@functools.lru_cache(maxsize=1024)
def held_runs(splits: Splits, size: Dim, mesh: Mesh) -> tuple[HeldRun, ...] | None:
    """All indices of a dimension in ascending order, as runs that each lie in one block.

    Returns None if there are too many runs, or if their number depends on a dynamic size.
    """
    runs_and_blocks = [(IndexRun(0, size), 0)]
    blocks = 1
    for split in splits:
        ways = mesh.ways(split.axes)
        refined = _refine(runs_and_blocks, split, size, ways, limit=MAX_RUNS * blocks)
        if refined is None:
            return None
        runs_and_blocks = refined
        blocks *= ways

    offsets: list[Dim] = [0] * blocks
    held = []
    for run, block in runs_and_blocks:
        held.append(HeldRun(run, block, offsets[block]))
        offsets[block] += run.count
    return tuple(held)


def _refine(
    runs_and_blocks: Sequence[tuple[IndexRun, int]], split: Split, size: Dim, ways: int, limit: int
) -> list[tuple[IndexRun, int]] | None:
    """Divide each run by one more split, whose pattern of blocks repeats `split.outer` times.

    Returns None if the repetitions are dynamic in number, or more than `limit`.
    """
    period = size // split.outer
    ranges = [block_range(split.extent(size), ways, index) for index in range(ways)]
    repetitions = []
    for run, _ in runs_and_blocks:
        count = split.outer if run.count == size else quotient(run.count, period)
        if not isinstance(count, int):
            return None
        repetitions.append(count)
    if sum(repetitions) > limit:
        return None

    refined = []
    for (run, block), count in zip(runs_and_blocks, repetitions, strict=True):
        for repetition in range(count):
            base = run.start + period * repetition
            for index, (start, stop) in enumerate(ranges):
                smaller = IndexRun(base + start * split.inner, (stop - start) * split.inner)
                refined.append((smaller, block * ways + index))
    return refined


@functools.lru_cache(maxsize=1024)
def block_indices(splits: Splits, size: Dim, mesh: Mesh) -> BlockIndices:
    """The indices that each block holds of a dimension with these splits."""
    all_runs = held_runs(splits, size, mesh)
    assert all_runs is not None, "relayouts go through a view in which the runs can be listed"
    axes = axes_of(splits)
    by_block: list[list[IndexRun]] = [[] for _ in range(mesh.ways(axes))]
    for held in all_runs:
        by_block[held.block].append(held.run)
    return BlockIndices(axes, tuple(map(tuple, by_block)))


# Whether a dynamic size is 1 is known only at run time, and a symbolic size has no `if`. So the two
# functions below choose between cases by multiplying with `_is_one(size)`.


@functools.lru_cache(maxsize=1024)
def indices_to_broadcast(size: Dim, result: Dim, axes: Axes, mesh: Mesh) -> BlockIndices:
    """What each block needs of an operand whose `size` is either `result` or 1. Neither is a count.

    A block keeps its own indices. But if `size` is 1, it needs index 0, unless its block of the
    result is empty. The two cases are separate runs, of which one is empty. That lets lowering see
    that only the first block can ever have to send.
    """
    ways = mesh.ways(axes)
    is_one = _is_one(size)
    first_block = block_run(size, ways, 0)
    size_unless_one = (1 - is_one) * size
    runs = []
    for index in range(ways):
        is_filled = minimum(block_run(result, ways, index).count, 1)
        if_one = first_block.up_to(is_one * is_filled)
        otherwise = block_run(size, ways, index).up_to(size_unless_one)
        runs.append((if_one, otherwise))
    return BlockIndices(axes, tuple(runs))


def indices_to_realign(
    size: Dim, targets: Sequence[Dim], may_broadcast: bool, axes: Axes, mesh: Mesh
) -> BlockIndices:
    """What each block needs of an operand to line up with the first of `targets` that is not 1.

    This is for counts, whose blocks have any lengths, so any block may need indices of any other.
    If the operand may broadcast and its `size` is 1, each block that is not empty needs index 0.
    """
    ways = mesh.ways(axes)
    runs = []
    for index in range(ways):
        block = block_run(targets[-1], ways, index)
        for target in reversed(targets[:-1]):
            block = select_run(_is_one(target), block, block_run(target, ways, index))
        runs.append((indices_of_broadcast(size, block) if may_broadcast else block,))
    return BlockIndices(axes, tuple(runs))


def indices_of_broadcast(size: Dim, wanted: IndexRun) -> IndexRun:
    """What a range of a result needs of an operand whose `size` is either the result's or 1."""
    return select_run(_is_one(size), IndexRun(0, minimum(wanted.count, 1)), wanted)


def select_run(condition: Dim, if_one: IndexRun, if_zero: IndexRun) -> IndexRun:
    """One of two runs of step 1, chosen by a symbolic condition that is 1 or 0 at run time."""
    return IndexRun(
        if_zero.start + condition * (if_one.start - if_zero.start),
        if_zero.count + condition * (if_one.count - if_zero.count),
    )


def _is_one(size: Dim) -> Dim:
    """1 if the size is 1, and otherwise 0."""
    return 1 - minimum(distance(size, 1), 1)
