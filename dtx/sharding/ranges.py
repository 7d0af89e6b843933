"""Ranges of global indices: which a device holds, which it needs, and where the two meet."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from dtx.ir.dims import Dim, ceil_divide, clamp, distance, minimum, quotient, total
from dtx.sharding.mesh import Axes, Mesh
from dtx.sharding.tensor_sharding import Splits, axes_of, block_range

MAX_RUNS = 256  # for one block; each run costs a few nodes


@dataclass(frozen=True)
class Run:
    """The indices start, start + step, ...; `count` of them."""

    start: Dim
    count: Dim
    step: int = 1

    @classmethod
    def between(cls, start: Dim, stop: Dim) -> Run:
        return cls(start, stop - start)

    @property
    def stop(self) -> Dim:
        return self.start + self.count * self.step

    def up_to(self, count: Dim) -> Run:
        """Its first indices, this many at most."""
        return Run(self.start, minimum(self.count, count), self.step)

    def within(self, held: Run) -> Run:
        """The part of this run that lies in an ascending run of step 1."""
        if self.step > 0:
            first, last = held.start - self.start, held.stop - self.start
        else:
            first, last = self.start - held.stop + 1, self.start - held.start + 1
        first, last = (
            clamp(ceil_divide(end, abs(self.step)), 0, self.count) for end in (first, last)
        )
        return Run(self.start + first * self.step, last - first, self.step)


@dataclass(frozen=True)
class Need:
    """For each block along `axes`, the indices of one dimension that it is to hold, in order."""

    axes: Axes
    runs: tuple[tuple[Run, ...], ...]

    def of(self, mesh: Mesh, device: int) -> tuple[Run, ...]:
        return self.runs[mesh.index(device, self.axes)]

    def count(self, mesh: Mesh, device: int) -> Dim:
        return total(run.count for run in self.of(mesh, device))


@dataclass(frozen=True)
class HeldRun:
    """Consecutive indices that one block holds, from its own position `offset` on."""

    run: Run
    block: int
    offset: Dim


@functools.lru_cache(maxsize=1024)
def held_runs(splits: Splits, size: Dim, mesh: Mesh) -> tuple[HeldRun, ...] | None:
    """The whole dimension in ascending order; None if the stretches are too many, or dynamic in number."""
    found, ways = [(Run(0, size), 0)], 1
    for split in splits:
        period, parts = size // split.outer, mesh.ways(split.axes)
        ranges = [block_range(split.extent(size), parts, index) for index in range(parts)]
        repeats = [
            split.outer if run.count == size else quotient(run.count, period) for run, _ in found
        ]
        counts = [count for count in repeats if isinstance(count, int)]
        if len(counts) < len(repeats) or sum(counts) > MAX_RUNS * ways:
            return None
        found = [
            (
                Run(
                    run.start + period * repeat + start * split.inner, (stop - start) * split.inner
                ),
                block * parts + index,
            )
            for (run, block), count in zip(found, counts, strict=True)
            for repeat in range(count)
            for index, (start, stop) in enumerate(ranges)
        ]
        ways *= parts
    offsets: list[Dim] = [0] * ways
    result = []
    for run, block in found:
        result.append(HeldRun(run, block, offsets[block]))
        offsets[block] += run.count
    return tuple(result)


@functools.lru_cache(maxsize=1024)
def need_of(splits: Splits, size: Dim, mesh: Mesh) -> Need:
    """The indices that each block holds under these cuts."""
    runs: list[list[Run]] = [[] for _ in range(mesh.ways(axes_of(splits)))]
    found = held_runs(splits, size, mesh)
    assert found is not None, "relayouts go through a view in which the stretches can be listed"
    for stretch in found:
        runs[stretch.block].append(stretch.run)
    return Need(axes_of(splits), tuple(map(tuple, runs)))


@functools.lru_cache(maxsize=1024)
def need_of_broadcast(size: Dim, result: Dim, axes: Axes, mesh: Mesh) -> Need:
    """Each block's own indices; but if `size` is 1, that one index for every block of `result` that is not empty."""
    ways, is_one = mesh.ways(axes), _is_one(size)
    own, wanted = (
        [Run.between(*block_range(each, ways, at)) for at in range(ways)] for each in (size, result)
    )
    rest = (1 - is_one) * size
    pairs = zip(own, wanted, strict=True)
    return Need(
        axes,
        tuple(
            (own[0].up_to(is_one * minimum(block.count, 1)), held.up_to(rest))
            for held, block in pairs
        ),
    )


def need_of_blocks(
    size: Dim, leads: Sequence[Dim], stretches: bool, axes: Axes, mesh: Mesh
) -> Need:
    """The blocks of the first of `leads` that is not 1. If `size` `stretches` and is 1, that index for each.

    Any block may then need any other's. Without counts, `need_of_stretch` shows that only the first can send.
    """
    ways, is_one, runs = mesh.ways(axes), _is_one(size) if stretches else 0, []
    for at in range(ways):
        block = Run.between(*block_range(leads[-1], ways, at))
        for lead in reversed(leads[:-1]):
            own, yields = Run.between(*block_range(lead, ways, at)), _is_one(lead)
            block = Run(
                own.start + yields * (block.start - own.start),
                own.count + yields * (block.count - own.count),
            )
        runs.append(
            (
                Run(
                    block.start * (1 - is_one),
                    block.count + is_one * (minimum(block.count, 1) - block.count),
                ),
            )
        )
    return Need(axes, tuple(runs))


def _is_one(size: Dim) -> Dim:
    return 1 - minimum(distance(size, 1), 1)
