"""Building a Program: choosing the collectives for a relayout, and making each only once."""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from dtx.ir import DType, Node
from dtx.ir.dims import Dim, Shape, Symbol, quotient, symbols
from dtx.sharding import MICRO, Cuts, Mesh, Meter, Need, Tiling, axes_of, need_of, project, stretches, with_cut
from dtx.spmd.collectives import AllReduce, Collective, Exchange, relayout_kind
from dtx.spmd.kernels import Primitive
from dtx.spmd.program import Compute, Program, Sharded, Step, held_as

AnyStep = TypeVar("AnyStep", bound=Step)


@dataclass
class _Frame:
    program: Program
    repeats: bool = False  # a loop's region: relayouts of outer tensors are made before the loop
    copies: dict[Sharded, list[Sharded]] = field(default_factory=dict)
    exchanges: dict[Hashable, Sharded] = field(default_factory=dict)
    defined: set[Sharded] = field(default_factory=set)


class Builder:
    node: Node  # the op that the next steps serve

    def __init__(self, meter: Meter) -> None:
        self.meter, self.mesh = meter, meter.mesh
        self.program = Program()
        self._frames = [_Frame(self.program)]
        self._originals: dict[Sharded, Sharded] = {}
        self._made_in: dict[Dim, int] = {}  # of each count, into how many blocks its op and those before it were split

    def note_count(self, count: Dim, held: Sharded, behind: Iterable[Dim]) -> None:
        ways = self.mesh.ways(axes_of(held.tiling.dims[0]))
        self._made_in[count] = ways if self.are_made_in(behind, ways) else 1

    def are_made_in(self, sizes: Iterable[Dim], ways: int) -> bool:
        """Whether what is known of the blocks of these sizes holds. A trial, which sees one op only, takes it to."""
        return all(self._made_in.get(symbol.dim, ways) == ways for symbol in symbols(sizes))

    def add(self, step: AnyStep, outermost: bool = False) -> AnyStep:
        frame = self._frames[0 if outermost else -1]
        frame.program.steps.append(step)
        frame.defined.update(step.outputs)
        return step

    @contextlib.contextmanager
    def region(self, args: Sequence[Sharded] = (), repeats: bool = False) -> Iterator[Program]:
        """Collect the next steps in a program of their own: a branch, a part of a loop, or a trial."""
        self._frames.append(_Frame(Program(list(args)), repeats, defined=set(args)))
        try:
            yield self._frames[-1].program
        finally:
            self._frames.pop()

    def traffic(self, program: Program) -> int:
        return sum(int(step.sent(self.meter).sum()) for step in program.steps if isinstance(step, Collective))

    def relayout(self, value: Sharded, tiling: Tiling) -> Sharded:
        """The tensor under `tiling`, made from whichever existing copy is nearest."""
        if value.tiling == tiling:
            return value
        original = self._originals.get(value, value)
        copies = self._copies(value) or [original]
        for copy in copies:
            if copy.tiling == tiling:
                return copy
        nearest = copies[0] if len(copies) == 1 else min(copies, key=lambda copy: self._price(copy, tiling))
        depth = len(self._frames)
        while self._frames[depth - 1].repeats and nearest not in self._frames[depth - 1].defined:
            depth -= 1
        self._frames, inner = self._frames[:depth], self._frames[depth:]
        result = self._convert(nearest, tiling)
        self._frames[-1].copies.setdefault(original, []).append(result)
        self._originals[result] = original
        self._frames += inner
        return result

    def pin(self, value: Sharded, tiling: Tiling) -> Sharded:
        """Like `relayout`, but later steps must start from the result, and not from an earlier copy."""
        result = self.relayout(value, tiling)
        self._originals.pop(result, None)
        return result

    def nearest(self, value: Sharded, needs: Mapping[int, Need]) -> Sharded:
        """The copy of a tensor from which least has to be sent to meet these needs."""
        sources = [
            (copy, Tiling(tuple((copy if dim in needs else value).tiling.dims[dim] for dim in range(value.rank))))
            for copy in self._copies(value)
            if all(stretches(copy.tiling.dims[dim], value.dims[dim], self.mesh) for dim in needs)
        ]
        sources = [(c, t) for c, t in sources if c.tiling.contains(t) and len(t.axes) == len({*t.axes})]
        if len(sources) < 2:
            return value
        return self.relayout(*min(sources, key=lambda s: self.meter.exchange(value.dims, s[1], needs).sum()))

    def exchange(self, value: Sharded, needs: Mapping[int, Need], purpose: str) -> Sharded:
        """A tensor whose blocks hold the indices in `needs`, taken from whichever copy of `value` is nearest."""
        tiling, value = value.tiling, self.nearest(value, needs)
        held = value.tiling.dims
        needs = {dim: need for dim, need in needs.items() if need != need_of(held[dim], value.dims[dim], self.mesh)}
        if not needs and value.tiling == tiling:
            return value
        key = (value, *needs.items())
        for frame in self._frames:
            if key in frame.exchanges:
                return frame.exchanges[key]
        result = replace(held_as(value, tiling), ragged=needs, constant=None, locality=None)
        self._frames[-1].exchanges[key] = result
        self.add(Exchange(self.node, [value], [result], purpose))
        return result

    def _copies(self, value: Sharded) -> list[Sharded]:
        """The finished copies of a tensor, under whatever layouts."""
        original = self._originals.get(value, value)
        copies = [original, *(copy for frame in self._frames for copy in frame.copies.get(original, ()))]
        return [copy for copy in copies if not copy.tiling.pending]

    def _price(self, value: Sharded, tiling: Tiling) -> int:
        with self.region() as trial:
            self._convert(value, tiling)
        return self.traffic(trial)

    def _convert(self, value: Sharded, target: Tiling) -> Sharded:
        assert value.dtype != DType.resource, "a variable stays where it is"
        if value.dtype == DType.variant:
            return self._convert_list(value, target)
        if value.tiling.pending:
            value = self._finish_reduction(value, target)
        return self._move(value, target)

    def _finish_reduction(self, value: Sharded, target: Tiling) -> Sharded:
        """Drop what the target does not need, scatter along the axes that it uses, and all-reduce the rest."""
        value = self._move(value, narrowed(value.tiling, target, value.dims))
        if MICRO in value.tiling.pending:  # Each device first sums its own, and then has less to send.
            rest = tuple(axis for axis in value.tiling.pending if axis != MICRO)
            value = self._all_reduce(value, replace(value.tiling, pending=rest) if rest else value.tiling.settled)
        tiling = value.tiling
        for dim, wanted in enumerate(target.dims):
            others = set(tiling.with_dim(dim, ()).axes)
            kept = set(axes_of(tiling.dims[dim])) <= set(axes_of(wanted))
            if kept and set(axes_of(wanted)) & set(tiling.pending) and not set(axes_of(wanted)) & others:
                tiling = tiling.with_dim(dim, wanted)
        rest = tuple(axis for axis in tiling.pending if axis not in tiling.axes)
        value = self._move(value, Tiling(tiling.dims, rest, tiling.reducer if rest else None), value.producer)
        return self._all_reduce(value, value.tiling.settled) if rest else value

    def _all_reduce(self, value: Sharded, tiling: Tiling) -> Sharded:
        return self.add(AllReduce(value.producer or self.node, [value], [held_as(value, tiling)])).outputs[0]

    def _move(self, value: Sharded, target: Tiling, cause: Node | None = None) -> Sharded:
        if value.tiling == target:
            return value
        for dim, (size, old, new) in enumerate(zip(value.dims, value.tiling.dims, target.dims, strict=True)):
            if old == new:
                continue
            if sizes := _common_view(old, new, size, self.mesh):
                shape = (*value.dims[:dim], *sizes, *value.dims[dim + 1 :])
                source, goal = (_viewed(tiling, dim, sizes) for tiling in (value.tiling, target))
                result = self._reshape(self._move(self._reshape(value, shape, source), goal, cause), value.dims, target)
                result.locality = value.locality
                return result
            if stretches(old, size, self.mesh) is None or stretches(new, size, self.mesh) is None:
                assert old and new, f"no view of {value.name} shows {old or new} as blocks"
                return self._move(self._move(value, value.tiling.with_dim(dim, ())), target, cause)
        step = relayout_kind(value.tiling, target)(cause or self.node, [value], [held_as(value, target)])
        return self.add(step).outputs[0]

    def _reshape(self, value: Sharded, shape: Shape, tiling: Tiling) -> Sharded:
        result = replace(held_as(value, tiling), shape=shape, constant=None, locality=None)
        return self.add(Compute(self.node, [value], [result], Primitive.RESHAPE, view=True)).outputs[0]

    def _convert_list(self, items: Sharded, target: Tiling) -> Sharded:
        """Stack the items, relayout that tensor, and take it apart again."""
        assert items.held is not None
        dtype, result = items.held, held_as(items, target)
        stacked = Sharded(items.name, dtype, producer=items.producer, tiling=Tiling(((), *items.tiling.dims)))
        length = Symbol(stacked, 0, "size").dim if items.list_length is None else items.list_length
        stacked.shape = (length, *items.dims)
        self.add(Compute(self.node, [items], [stacked], Primitive.STACK))
        moved = self._move(stacked, Tiling(((), *target.dims)))
        return self.add(Compute(self.node, [moved], [result], Primitive.UNSTACK)).outputs[0]


def narrowed(tiling: Tiling, target: Tiling, shape: Shape) -> Tiling:
    """`tiling` with those of the target's cuts that each device can apply by itself."""
    for dim, wanted in enumerate(target.dims):
        for cut in wanted:
            if not set(cut.axes) & {*tiling.axes, *tiling.pending}:
                tiling = tiling.with_dim(dim, with_cut(tiling.dims[dim], cut, shape[dim]) or tiling.dims[dim])
    return tiling


def _viewed(tiling: Tiling, dim: int, sizes: Sequence[Dim]) -> Tiling:
    return replace(tiling, dims=(*tiling.dims[:dim], *project(tiling.dims[dim], sizes)[0], *tiling.dims[dim + 1 :]))


def _common_view(old: Cuts, new: Cuts, size: Dim, mesh: Mesh) -> list[Dim] | None:
    """Sizes into which to reshape a dimension so that, before and after, each block is one range in each."""
    breaks: list[Dim] = []
    for cuts in (old, new):
        reached: Dim | None = 1
        for cut in cuts:
            if cut.outer != reached and cut.outer not in breaks:
                breaks.append(cut.outer)
            reached = size // cut.inner if cut.extent(size) == mesh.ways(cut.axes) else None
    breaks = [each for each in breaks if each != 1]
    breaks = sorted(breaks, key=lambda each: sum(quotient(each, other) is not None for other in breaks))
    if not breaks or any(quotient(after, before) is None for before, after in itertools.pairwise(breaks)):
        return None
    sizes = [after // before for before, after in itertools.pairwise([1, *breaks, size])]
    return None if any(project(cuts, sizes)[1] for cuts in (old, new)) else sizes
