"""Builds a Program. It chooses the collectives for each relayout, and reuses earlier relayouts."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from dtx.ir import DType, Node
from dtx.ir.dims import Dim, Shape, Symbol, quotient, symbols
from dtx.sharding import (
    MICRO,
    BlockIndices,
    CostModel,
    Mesh,
    Sharding,
    Splits,
    axes_of,
    block_indices,
    held_runs,
    unflatten_splits,
    with_split,
)
from dtx.spmd.collectives import AllReduce, Collective
from dtx.spmd.fetches import Exchange, relayout_kind
from dtx.spmd.kernels import Primitive
from dtx.spmd.program import Compute, Program, Sharded, Step, with_sharding

AnyStep = TypeVar("AnyStep", bound=Step)
# Is given a tensor that is about to move, one with the blocks that it is to have, the transfer's
# purpose, and a function that adds the transfer. It returns a tensor with those blocks.
Interceptor = Callable[[Sharded, Sharded, str, Callable[[], Sharded]], Sharded]


@dataclass
class _Scope:
    """A program that is being built, and what later steps in it or in its regions can reuse."""

    program: Program
    repeats: bool = False  # It is a region of a loop.
    copies: dict[Sharded, list[Sharded]] = field(default_factory=dict)  # by their original
    fetched: dict[Hashable, Sharded] = field(default_factory=dict)
    defined: set[Sharded] = field(default_factory=set)  # its arguments, and its steps' results


class ProgramBuilder:
    """Appends steps to a Program.

    A relayout gives a copy: the same global tensor under another sharding. The builder remembers
    the copies of each original, so that it computes none twice, and starts from the cheapest.
    """

    node: Node  # the op of the model that the next steps serve

    def __init__(self, cost_model: CostModel) -> None:
        self.cost_model = cost_model
        self.mesh = cost_model.mesh
        self.program = Program()
        self._scopes = [_Scope(self.program)]
        self._originals: dict[Sharded, Sharded] = {}
        # For each count, how many ways the op that produced it was split. It is 1 unless the counts
        # that it derives from were split as many ways.
        self._count_ways: dict[Dim, int] = {}
        # It may compute a tensor again where it is needed, in the place of a transfer.
        self.intercept_transfer: Interceptor | None = None

    def add(self, step: AnyStep, outermost: bool = False) -> AnyStep:
        """Append a step to the current region, or to the program outside all regions."""
        scope = self._scopes[0] if outermost else self._scopes[-1]
        scope.program.steps.append(step)
        scope.defined.update(step.outputs)
        return step

    @property
    def steps(self) -> Sequence[Step]:
        """The steps of the current region so far."""
        return self._scopes[-1].program.steps

    @contextlib.contextmanager
    def region(self, args: Sequence[Sharded] = (), repeats: bool = False) -> Iterator[Program]:
        """Collect the next steps in a program of their own.

        That is a region of a branch, a region of a loop (which `repeats`), or a trial that is only
        built to be priced.
        """
        program = Program(list(args))
        self._scopes.append(_Scope(program, repeats, defined=set(args)))
        try:
            yield program
        finally:
            self._scopes.pop()

    def traffic(self, program: Program) -> int:
        """The bytes that all devices send in a program's steps, not counting their regions."""
        collectives = (step for step in program.steps if isinstance(step, Collective))
        return sum(int(step.sent(self.cost_model).sum()) for step in collectives)

    # Counts.

    def note_count(self, count: Dim, held: Sharded, derived_from: Iterable[Dim]) -> None:
        """Record how the op was split that produced a count, as the first dimension of `held`.

        `derived_from` are the sizes from which the count derives.
        """
        ways = self.mesh.ways(axes_of(held.sharding.dims[0]))
        self._count_ways[count] = ways if self.were_counted_in(derived_from, ways) else 1

    def were_counted_in(self, sizes: Iterable[Dim], ways: int) -> bool:
        """Whether each count in these sizes was produced in `ways` blocks.

        Only then does what is known of its blocks hold, such as a `Locality`. A count that was
        never recorded passes, since a trial sees only one op.
        """
        return all(self._count_ways.get(symbol.dim, ways) == ways for symbol in symbols(sizes))

    # Relayouts and exchanges.

    def relayout(self, value: Sharded, sharding: Sharding) -> Sharded:
        """The tensor under `sharding`: an existing copy, or a new one from the cheapest source."""
        if value.sharding == sharding:
            return value
        original = self.original_of(value)
        copies = self._finished_copies(value) or [original]
        for copy in copies:
            if copy.sharding == sharding:
                return copy
        source = copies[0]
        if len(copies) > 1:
            source = min(copies, key=lambda copy: self._price(copy, sharding))

        # Hoist the relayout out of each enclosing loop that does not define its source.
        left_scopes = []
        while self._scopes[-1].repeats and source not in self._scopes[-1].defined:
            left_scopes.append(self._scopes.pop())
        move = functools.partial(self._convert, source, sharding)
        result = self._transfer(original, with_sharding(source, sharding), "Exchange", move)
        self._scopes[-1].copies.setdefault(original, []).append(result)
        self._originals[result] = original
        self._scopes += reversed(left_scopes)
        return result

    def original_of(self, value: Sharded) -> Sharded:
        """The tensor of which this one is a copy, or else itself."""
        return self._originals.get(value, value)

    def as_partial(self, value: Sharded, sharding: Sharding) -> Sharded:
        """The tensor as a pending sum. One device of each group has it, and the others zeros."""
        if value.sharding == sharding:
            return value
        finished = self.relayout(value, sharding.reduced)
        partial = _rearranged(value, sharding)
        return self._result_of(Compute(self.node, [finished], [partial], Primitive.AS_PARTIAL))

    @contextlib.contextmanager
    def moving_as_is(self) -> Iterator[None]:
        """Keep `intercept_transfer` out of the next transfers."""
        interceptor, self.intercept_transfer = self.intercept_transfer, None
        try:
            yield
        finally:
            self.intercept_transfer = interceptor

    def pin(self, value: Sharded, sharding: Sharding) -> Sharded:
        """Like `relayout`, but later steps must start from the result, not from an earlier copy."""
        result = self.relayout(value, sharding)
        self._originals.pop(result, None)
        return result

    def cheapest_copy(self, value: Sharded, needs: Mapping[int, BlockIndices]) -> Sharded:
        """The copy of a tensor from which the least has to be sent to meet these needs.

        The dimensions that are not in `needs` are split in it as they are in `value`.
        """
        candidates: list[tuple[Sharded, Sharding]] = []
        for copy in self._finished_copies(value):
            copy_dims = copy.sharding.dims
            if not all(held_runs(copy_dims[dim], value.dims[dim], self.mesh) for dim in needs):
                continue
            dims = (
                copy_dims[dim] if dim in needs else value.sharding.dims[dim]
                for dim in range(value.rank)
            )
            sharding = Sharding(tuple(dims))
            has_distinct_axes = len(sharding.axes) == len(set(sharding.axes))
            if has_distinct_axes and copy.sharding.contains(sharding):
                candidates.append((copy, sharding))
        if len(candidates) < 2:
            return value

        def elements_sent(candidate: tuple[Sharded, Sharding]) -> int:
            return int(self.cost_model.sent_by_exchange(value.dims, candidate[1], needs).sum())

        return self.relayout(*min(candidates, key=elements_sent))

    def exchange(self, value: Sharded, needs: Mapping[int, BlockIndices], purpose: str) -> Sharded:
        """A tensor whose blocks hold the indices in `needs`, taken from the cheapest copy."""
        source = self.cheapest_copy(value, needs)
        # The result has the sharding of `value`, so it must list all indices that differ from that.
        unmet = {
            dim: need
            for dim, need in needs.items()
            if source.sharding.dims[dim] != value.sharding.dims[dim]
            or need != block_indices(source.sharding.dims[dim], source.dims[dim], self.mesh)
        }
        if not unmet:
            return source
        wanted = _rearranged(source, value.sharding)
        wanted.explicit_indices = unmet

        def move() -> Sharded:
            return self._result_of(Exchange(self.node, [source], [replace(wanted)], purpose))

        return self.fetched_once(
            (source, value.sharding, *unmet.items()),
            lambda: self._transfer(self.original_of(source), wanted, purpose, move),
        )

    def fetched_once(self, key: Hashable, fetch: Callable[[], Sharded]) -> Sharded:
        """The result of `fetch`, or of an earlier one with this key whose steps are in scope."""
        for scope in self._scopes:
            if key in scope.fetched:
                return scope.fetched[key]
        result = self._scopes[-1].fetched[key] = fetch()
        return result

    def _transfer(
        self, original: Sharded, wanted: Sharded, purpose: str, move: Callable[[], Sharded]
    ) -> Sharded:
        if self.intercept_transfer is None:
            return move()
        return self.intercept_transfer(original, wanted, purpose, move)

    def _result_of(self, step: Step) -> Sharded:
        return self.add(step).outputs[0]

    def _finished_copies(self, value: Sharded) -> list[Sharded]:
        """A tensor's original and its copies in scope, except those with a pending reduction."""
        original = self.original_of(value)
        copies = [original]
        for scope in self._scopes:
            copies += scope.copies.get(original, ())
        return [copy for copy in copies if not copy.sharding.pending]

    def _price(self, value: Sharded, sharding: Sharding) -> int:
        with self.region() as trial:
            self._convert(value, sharding)
        return self.traffic(trial)

    # The steps of one relayout.

    def _convert(self, value: Sharded, target: Sharding) -> Sharded:
        assert value.dtype != DType.resource, "a variable stays where it is"
        if value.dtype == DType.variant:
            return self._convert_list(value, target)
        if value.sharding.pending:
            value = self._finish_reduction(value, target)
        return self._move(value, target)

    def _finish_reduction(self, value: Sharded, target: Sharding) -> Sharded:
        """Slice off what the target does not need, reduce-scatter, and all-reduce the rest."""
        value = self._move(value, sliced_toward(value.sharding, target, value.dims))
        if MICRO in value.sharding.pending:
            # Each device first sums its own micro-batches, and then has less to send.
            value = self._all_reduce(value, _finished_along(value.sharding, [MICRO]))
        value = self._move(value, _reduce_scattered(value.sharding, target), value.producer)
        if value.sharding.pending:
            value = self._all_reduce(value, value.sharding.reduced)
        return value

    def _all_reduce(self, value: Sharded, sharding: Sharding) -> Sharded:
        cause = value.producer or self.node
        return self._result_of(AllReduce(cause, [value], [with_sharding(value, sharding)]))

    def _move(self, value: Sharded, target: Sharding, cause: Node | None = None) -> Sharded:
        """Add a `Relayout`. Reports charge it to the op `cause`, by default the current one."""
        source = value.sharding
        if source == target:
            return value
        for dim, (size, old, new) in enumerate(
            zip(value.dims, source.dims, target.dims, strict=True)
        ):
            if old == new:
                continue
            view = _common_view(old, new, size, self.mesh)
            if view:
                return self._move_in_view(value, target, dim, view, cause)
            if held_runs(old, size, self.mesh) is None or held_runs(new, size, self.mesh) is None:
                # The blocks cannot be listed as runs, so go by way of the unsplit dimension.
                assert old and new, f"no view of {value.name} shows {old or new} as blocks"
                gathered = self._move(value, source.with_dim(dim, ()))
                return self._move(gathered, target, cause)
        kind = relayout_kind(source, target)
        return self._result_of(kind(cause or self.node, [value], [with_sharding(value, target)]))

    def _move_in_view(
        self, value: Sharded, target: Sharding, dim: int, view: Sequence[Dim], cause: Node | None
    ) -> Sharded:
        """Reshape one dimension into the sizes `view`, relayout that, and reshape it back."""
        shape = (*value.dims[:dim], *view, *value.dims[dim + 1 :])
        viewed = self._reshape(value, shape, _in_view(value.sharding, dim, view))
        moved = self._move(viewed, _in_view(target, dim, view), cause)
        result = self._reshape(moved, value.dims, target)
        result.locality = value.locality
        return result

    def _reshape(self, value: Sharded, shape: Shape, sharding: Sharding) -> Sharded:
        result = _rearranged(value, sharding)
        result.shape = shape
        return self._result_of(
            Compute(self.node, [value], [result], Primitive.RESHAPE, is_view=True)
        )

    def _convert_list(self, items: Sharded, target: Sharding) -> Sharded:
        """Stack a list's items, relayout that tensor, and unstack it again."""
        assert items.content_dtype is not None
        sharding = Sharding(((), *items.sharding.dims))
        stacked = Sharded(
            items.name, items.content_dtype, producer=items.producer, sharding=sharding
        )
        length = Symbol(stacked, 0, "size").dim if items.list_length is None else items.list_length
        stacked.shape = (length, *items.dims)
        self.add(Compute(self.node, [items], [stacked], Primitive.STACK))
        moved = self._move(stacked, Sharding(((), *target.dims)))
        result = with_sharding(items, target)
        return self._result_of(Compute(self.node, [moved], [result], Primitive.UNSTACK))


def sliced_toward(sharding: Sharding, target: Sharding, shape: Shape) -> Sharding:
    """`sharding` with those splits of `target` added that each device can apply by slicing."""
    for dim, wanted in enumerate(target.dims):
        for split in wanted:
            if set(split.axes).isdisjoint((*sharding.axes, *sharding.pending)):
                splits = with_split(sharding.dims[dim], split, shape[dim])
                if splits is not None:
                    sharding = sharding.with_dim(dim, splits)
    return sharding


def _rearranged(value: Sharded, sharding: Sharding) -> Sharded:
    """A tensor for the same elements at other positions, so what was known by position is lost."""
    return replace(with_sharding(value, sharding), constant=None, locality=None)


def _finished_along(sharding: Sharding, axes: Sequence[str]) -> Sharding:
    """The sharding once its pending reduction is finished over these axes."""
    pending = tuple(axis for axis in sharding.pending if axis not in axes)
    return Sharding(sharding.dims, pending, sharding.reducer if pending else None)


def _reduce_scattered(sharding: Sharding, target: Sharding) -> Sharding:
    """The sharding after a reduce-scatter over the pending axes by which `target` is split."""
    for dim, wanted in enumerate(target.dims):
        wanted_axes = set(axes_of(wanted))
        uses_pending_axis = not wanted_axes.isdisjoint(sharding.pending)
        keeps_current_axes = wanted_axes.issuperset(axes_of(sharding.dims[dim]))
        is_free_elsewhere = wanted_axes.isdisjoint(sharding.with_dim(dim, ()).axes)
        if uses_pending_axis and keeps_current_axes and is_free_elsewhere:
            sharding = sharding.with_dim(dim, wanted)
    return _finished_along(sharding, sharding.axes)


def _in_view(sharding: Sharding, dim: int, view: Sequence[Dim]) -> Sharding:
    """The sharding once one dimension is reshaped into the sizes `view`."""
    view_dims, _ = unflatten_splits(sharding.dims[dim], view)
    return replace(sharding, dims=(*sharding.dims[:dim], *view_dims, *sharding.dims[dim + 1 :]))


def _common_view(old: Splits, new: Splits, size: Dim, mesh: Mesh) -> list[Dim] | None:
    """Sizes to reshape a dimension into, such that each old and new block is one range in each.

    For [B*S] with a split of S, they are [B, S]. It is None if no reshape is needed, or none helps.
    """
    # A new dimension must begin at each split that does not directly continue the one before it.
    # Such a boundary is given as the product of the sizes before it.
    found: list[Dim] = []
    for splits in (old, new):
        continues_at: Dim | None = 1
        for split in splits:
            if split.outer not in (1, continues_at, *found):
                found.append(split.outer)
            is_even = split.extent(size) == mesh.ways(split.axes)
            continues_at = size // split.inner if is_even else None
    if not found:
        return None

    def divisors(boundary: Dim) -> int:
        return sum(quotient(boundary, other) is not None for other in found)

    # Symbolic sizes cannot be compared, so order them by divisibility. Each must divide the next.
    boundaries = sorted(found, key=divisors)
    if any(quotient(after, before) is None for before, after in itertools.pairwise(boundaries)):
        return None
    view = [after // before for before, after in itertools.pairwise([1, *boundaries, size])]
    for splits in (old, new):
        _, straddling = unflatten_splits(splits, view)
        if straddling:
            return None
    return view
