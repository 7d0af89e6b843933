"""Building a Program: choosing the collectives for a relayout, and making each only once."""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from dtx.ir import DType, Node
from dtx.ir.dims import Dim, Shape, Symbol, quotient, symbols
from dtx.sharding import (
    MICRO,
    CostModel,
    Mesh,
    Need,
    Sharding,
    Splits,
    axes_of,
    held_runs,
    need_of,
    project,
    with_split,
)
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

    def __init__(self, cost_model: CostModel) -> None:
        self.cost_model, self.mesh = cost_model, cost_model.mesh
        self.program = Program()
        self._frames = [_Frame(self.program)]
        self._originals: dict[Sharded, Sharded] = {}
        self._made_in: dict[
            Dim, int
        ] = {}  # of each count, into how many blocks its op and those before it were split

    def note_count(self, count: Dim, held: Sharded, behind: Iterable[Dim]) -> None:
        ways = self.mesh.ways(axes_of(held.sharding.dims[0]))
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
        return sum(
            int(step.sent(self.cost_model).sum())
            for step in program.steps
            if isinstance(step, Collective)
        )

    def relayout(self, value: Sharded, sharding: Sharding) -> Sharded:
        """The tensor under `sharding`, made from whichever existing copy is nearest."""
        if value.sharding == sharding:
            return value
        original = self._originals.get(value, value)
        copies = self._copies(value) or [original]
        for copy in copies:
            if copy.sharding == sharding:
                return copy
        nearest = (
            copies[0]
            if len(copies) == 1
            else min(copies, key=lambda copy: self._price(copy, sharding))
        )
        depth = len(self._frames)
        while self._frames[depth - 1].repeats and nearest not in self._frames[depth - 1].defined:
            depth -= 1
        self._frames, inner = self._frames[:depth], self._frames[depth:]
        result = self._convert(nearest, sharding)
        self._frames[-1].copies.setdefault(original, []).append(result)
        self._originals[result] = original
        self._frames += inner
        return result

    def pin(self, value: Sharded, sharding: Sharding) -> Sharded:
        """Like `relayout`, but later steps must start from the result, and not from an earlier copy."""
        result = self.relayout(value, sharding)
        self._originals.pop(result, None)
        return result

    def nearest(self, value: Sharded, needs: Mapping[int, Need]) -> Sharded:
        """The copy of a tensor from which least has to be sent to meet these needs."""
        sources = [
            (
                copy,
                Sharding(
                    tuple(
                        (copy if dim in needs else value).sharding.dims[dim]
                        for dim in range(value.rank)
                    )
                ),
            )
            for copy in self._copies(value)
            if all(held_runs(copy.sharding.dims[dim], value.dims[dim], self.mesh) for dim in needs)
        ]
        sources = [
            (c, t) for c, t in sources if c.sharding.contains(t) and len(t.axes) == len({*t.axes})
        ]
        if len(sources) < 2:
            return value
        return self.relayout(
            *min(sources, key=lambda s: self.cost_model.exchange(value.dims, s[1], needs).sum())
        )

    def exchange(self, value: Sharded, needs: Mapping[int, Need], purpose: str) -> Sharded:
        """A tensor whose blocks hold the indices in `needs`, taken from whichever copy of `value` is nearest."""
        sharding, value = value.sharding, self.nearest(value, needs)
        held = value.sharding.dims
        needs = {
            dim: need
            for dim, need in needs.items()
            if need != need_of(held[dim], value.dims[dim], self.mesh)
        }
        if not needs and value.sharding == sharding:
            return value
        key = (value, *needs.items())
        for frame in self._frames:
            if key in frame.exchanges:
                return frame.exchanges[key]
        result = replace(held_as(value, sharding), ragged=needs, constant=None, locality=None)
        self._frames[-1].exchanges[key] = result
        self.add(Exchange(self.node, [value], [result], purpose))
        return result

    def _copies(self, value: Sharded) -> list[Sharded]:
        """The finished copies of a tensor, under whatever layouts."""
        original = self._originals.get(value, value)
        copies = [
            original,
            *(copy for frame in self._frames for copy in frame.copies.get(original, ())),
        ]
        return [copy for copy in copies if not copy.sharding.pending]

    def _price(self, value: Sharded, sharding: Sharding) -> int:
        with self.region() as trial:
            self._convert(value, sharding)
        return self.traffic(trial)

    def _convert(self, value: Sharded, target: Sharding) -> Sharded:
        assert value.dtype != DType.resource, "a variable stays where it is"
        if value.dtype == DType.variant:
            return self._convert_list(value, target)
        if value.sharding.pending:
            value = self._finish_reduction(value, target)
        return self._move(value, target)

    def _finish_reduction(self, value: Sharded, target: Sharding) -> Sharded:
        """Drop what the target does not need, scatter along the axes that it uses, and all-reduce the rest."""
        value = self._move(value, narrowed(value.sharding, target, value.dims))
        if (
            MICRO in value.sharding.pending
        ):  # Each device first sums its own, and then has less to send.
            rest = tuple(axis for axis in value.sharding.pending if axis != MICRO)
            value = self._all_reduce(
                value, replace(value.sharding, pending=rest) if rest else value.sharding.reduced
            )
        sharding = value.sharding
        for dim, wanted in enumerate(target.dims):
            others = set(sharding.with_dim(dim, ()).axes)
            kept = set(axes_of(sharding.dims[dim])) <= set(axes_of(wanted))
            if (
                kept
                and set(axes_of(wanted)) & set(sharding.pending)
                and not set(axes_of(wanted)) & others
            ):
                sharding = sharding.with_dim(dim, wanted)
        rest = tuple(axis for axis in sharding.pending if axis not in sharding.axes)
        value = self._move(
            value, Sharding(sharding.dims, rest, sharding.reducer if rest else None), value.producer
        )
        return self._all_reduce(value, value.sharding.reduced) if rest else value

    def _all_reduce(self, value: Sharded, sharding: Sharding) -> Sharded:
        return self.add(
            AllReduce(value.producer or self.node, [value], [held_as(value, sharding)])
        ).outputs[0]

    def _move(self, value: Sharded, target: Sharding, cause: Node | None = None) -> Sharded:
        if value.sharding == target:
            return value
        for dim, (size, old, new) in enumerate(
            zip(value.dims, value.sharding.dims, target.dims, strict=True)
        ):
            if old == new:
                continue
            if sizes := _common_view(old, new, size, self.mesh):
                shape = (*value.dims[:dim], *sizes, *value.dims[dim + 1 :])
                source, goal = (
                    _viewed(sharding, dim, sizes) for sharding in (value.sharding, target)
                )
                result = self._reshape(
                    self._move(self._reshape(value, shape, source), goal, cause), value.dims, target
                )
                result.locality = value.locality
                return result
            if held_runs(old, size, self.mesh) is None or held_runs(new, size, self.mesh) is None:
                assert old and new, f"no view of {value.name} shows {old or new} as blocks"
                return self._move(
                    self._move(value, value.sharding.with_dim(dim, ())), target, cause
                )
        step = relayout_kind(value.sharding, target)(
            cause or self.node, [value], [held_as(value, target)]
        )
        return self.add(step).outputs[0]

    def _reshape(self, value: Sharded, shape: Shape, sharding: Sharding) -> Sharded:
        result = replace(held_as(value, sharding), shape=shape, constant=None, locality=None)
        return self.add(
            Compute(self.node, [value], [result], Primitive.RESHAPE, view=True)
        ).outputs[0]

    def _convert_list(self, items: Sharded, target: Sharding) -> Sharded:
        """Stack the items, relayout that tensor, and take it apart again."""
        assert items.held is not None
        dtype, result = items.held, held_as(items, target)
        stacked = Sharded(
            items.name,
            dtype,
            producer=items.producer,
            sharding=Sharding(((), *items.sharding.dims)),
        )
        length = Symbol(stacked, 0, "size").dim if items.list_length is None else items.list_length
        stacked.shape = (length, *items.dims)
        self.add(Compute(self.node, [items], [stacked], Primitive.STACK))
        moved = self._move(stacked, Sharding(((), *target.dims)))
        return self.add(Compute(self.node, [moved], [result], Primitive.UNSTACK)).outputs[0]


def narrowed(sharding: Sharding, target: Sharding, shape: Shape) -> Sharding:
    """`sharding` with those of the target's cuts that each device can apply by itself."""
    for dim, wanted in enumerate(target.dims):
        for split in wanted:
            if not set(split.axes) & {*sharding.axes, *sharding.pending}:
                sharding = sharding.with_dim(
                    dim, with_split(sharding.dims[dim], split, shape[dim]) or sharding.dims[dim]
                )
    return sharding


def _viewed(sharding: Sharding, dim: int, sizes: Sequence[Dim]) -> Sharding:
    return replace(
        sharding,
        dims=(
            *sharding.dims[:dim],
            *project(sharding.dims[dim], sizes)[0],
            *sharding.dims[dim + 1 :],
        ),
    )


def _common_view(old: Splits, new: Splits, size: Dim, mesh: Mesh) -> list[Dim] | None:
    """Sizes into which to reshape a dimension so that, before and after, each block is one range in each."""
    breaks: list[Dim] = []
    for splits in (old, new):
        reached: Dim | None = 1
        for split in splits:
            if split.outer != reached and split.outer not in breaks:
                breaks.append(split.outer)
            reached = size // split.inner if split.extent(size) == mesh.ways(split.axes) else None
    breaks = [each for each in breaks if each != 1]
    breaks = sorted(
        breaks, key=lambda each: sum(quotient(each, other) is not None for other in breaks)
    )
    if not breaks or any(
        quotient(after, before) is None for before, after in itertools.pairwise(breaks)
    ):
        return None
    sizes = [after // before for before, after in itertools.pairwise([1, *breaks, size])]
    return None if any(project(splits, sizes)[1] for splits in (old, new)) else sizes
