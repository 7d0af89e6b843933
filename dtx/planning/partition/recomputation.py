"""Moves a tensor where it is smallest: it moves the operands of cheap ops, and runs those again.

When a user needs a tensor in another sharding, or with a halo, that is priced against taking it
from further back. With `codes` split by rows, a product that needs all of `w` gives:

    w = Mul(Cast(codes), scale)             %0: int8 = AllGather(codes)
    %0: float32 = AllGather(w)        ->    w = Mul(Cast(%0), scale)

It also skips the transfers of ops on the way. A Pad shifts blocks and a window then takes a halo,
where one halo of the unpadded tensor serves both. The ops as they were first partitioned become
dead code, unless something else needs them.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from dtx.ir import Node, Value
from dtx.ir.editing import Users
from dtx.planning.partition.cheap_ops import MAX_OPS, CheapOps
from dtx.planning.partition.expander import Expander, Site
from dtx.planning.partition.range_expansion import CannotCompute, division_for, expand_for_ranges
from dtx.sharding import BlockIndices, IndexRun, Sharding, axes_of, held_runs
from dtx.spmd import Collective, Exchange, Program, ProgramBuilder, Sharded, Step, with_sharding

# Adds the steps that move a tensor as it is, and returns the result.
Move = Callable[[], Sharded]


class _FirstRun(NamedTuple):
    """An op as it was partitioned in its turn."""

    site: Site
    results: Sequence[Sharded]
    transfers: Sequence[Collective]  # of its operands, or its own


class Recomputer:
    """Partitions cheap ops, and is then asked by the builder before any of their results moves."""

    def __init__(
        self,
        builder: ProgramBuilder,
        expander: Expander,
        cheap_ops: CheapOps,
        users: Users | None = None,
        computes_ranges: bool = True,
    ) -> None:
        """Without `users`, no op is known to become dead code.

        Without `computes_ranges`, an op runs only on the blocks of a sharding.
        """
        self._builder = builder
        self._expander = expander
        self._cheap_ops = cheap_ops
        self._users = users
        self._computes_ranges = computes_ranges
        self._first_runs: dict[Node, _FirstRun] = {}
        self._origins: dict[Sharded, Value] = {}
        self._shifting: dict[Value, tuple[Node, ...]] = {}
        # While a tensor is being recomputed: the ops that run again, and what it is needed for.
        self._chain: Collection[Node] = ()
        self._purpose = ""
        # For each result of a first run, those of later runs.
        self._later_results: dict[Sharded, list[Sharded]] = {}
        builder.intercept_transfer = self._cheapest

    def expand(self, site: Site) -> Sequence[Sharded]:
        """Like `Expander.expand`, and remembers how to run the op again."""
        start = len(self._builder.steps)
        results = self._expander.expand(site)
        tensors = (*site.operands.values(), *results)
        if site.forbidden_axes or any(value.sharding.pending for value in tensors):
            return results
        steps = self._builder.steps[start:]
        transfers = [step for step in steps if isinstance(step, Collective)]
        self._first_runs[site.node] = _FirstRun(site, results, transfers)
        for value, result in zip(site.node.outputs, results, strict=True):
            if result not in site.operands.values():
                self._origins[result] = value
        return results

    def as_computed(
        self, held: Mapping[Value, Sharded], needed: Container[Sharded]
    ) -> dict[Value, Sharded]:
        """`held`, with a later run's result for each tensor whose first run is dead code."""
        replaced = {
            first: later
            for first, results in self._later_results.items()
            for later in results
            if first not in needed and later in needed
        }
        return {value: replaced.get(tensor, tensor) for value, tensor in held.items()}

    # Choosing.

    def _cheapest(self, held: Sharded, wanted: Sharded, purpose: str, move: Move) -> Sharded:
        """A tensor with the blocks of `wanted`, by whichever way moves the fewest bytes."""
        if self._chain:
            return self._recomputed_or_moved(held, wanted, move)
        value = self._origins.get(held)
        if value is None:
            return move()
        widening = self._cheap_ops.widening(value)
        shifting = self._shifting_ops(value, MAX_OPS)
        chains: list[Collection[Node]] = [widening] if widening else []
        if shifting:
            chains.append(self._cheap_ops.with_bypasses((*shifting, *widening)))
        if not chains:
            return move()

        def recompute(chain: Collection[Node]) -> Sharded:
            with self._recomputing(chain, purpose):
                return self._recomputed_or_moved(held, replace(wanted), move)

        with self._builder.region() as trial:
            move()
        fewest, best = self._builder.traffic(trial), None
        has_sent = any(step.axes for op in shifting for step in self._transfers_of(op))
        if not fewest and not has_sent:
            return move()
        for chain in chains:
            with self._builder.region() as trial:
                trial.results = [recompute(chain)]
            trial.remove_dead_steps(set())
            net = self._builder.traffic(trial) - self._saved(value, chain, trial)
            if net < fewest:
                fewest, best = net, chain
        return move() if best is None else recompute(best)

    def _shifting_ops(self, value: Value, depth: int) -> tuple[Node, ...]:
        """The cheap ops from any that moved or sliced, and shrank nothing, up to this tensor."""
        if value in self._shifting or not depth or self._users is None:
            return self._shifting.get(value, ())
        ops: tuple[Node, ...] = ()
        if node := self._cheap_ops.producer(value):
            operands = self._cheap_ops.operands(node)
            behind = (op for each in operands for op in self._shifting_ops(each, depth - 1))
            ops = tuple(dict.fromkeys(behind))
            size = self._cheap_ops.size
            if ops or (self._transfers_of(node) and size(node.outputs) >= size(operands[:1])):
                ops = (*ops, node)
        self._shifting[value] = ops if len(ops) <= MAX_OPS else ()
        return self._shifting[value]

    def _transfers_of(self, node: Node) -> Sequence[Collective]:
        return self._first_runs[node].transfers if node in self._first_runs else ()

    def _saved(self, value: Value, chain: Collection[Node], trial: Program) -> int:
        """The traffic of those first runs in a chain that a trial leaves without a user."""
        users = self._users
        if users is None or len(self._readers(value)) != 1:
            return 0
        read = {*trial.results, *(each for step in trial.steps for each in step.inputs)}
        read.difference_update(*(step.outputs for step in trial.steps))
        used = set(map(self._builder.original_of, read))
        dead = set(self._readers(value))

        def is_unread(tensor: Value) -> bool:
            return dead.issuperset(self._readers(tensor))

        saved = 0
        waiting = [self._first_runs[node] for node in set(chain) if node in self._first_runs]
        while dying := [
            run
            for run in waiting
            if not run.site.node.may_fail
            and used.isdisjoint(run.results)
            and all(map(is_unread, run.site.node.outputs))
        ]:
            dead.update(run.site.node for run in dying)
            waiting = [run for run in waiting if run.site.node not in dead]
            for run in dying:
                # Other users of an operand may share its relayout, but not the op's own exchange.
                is_sole_user = all(map(is_unread, self._cheap_ops.operands(run.site.node)))
                own = [step for step in run.transfers if is_sole_user or isinstance(step, Exchange)]
                saved += self._sent_by(own)
        return saved

    def _readers(self, value: Value) -> list[Node | None]:
        """The ops that use a tensor or a copy of it. None stands for a graph that returns it."""
        assert self._users is not None
        readers: list[Node | None] = [None] if self._users.is_returned(value) else []
        for user in dict.fromkeys(self._users.of(value)):
            readers += self._readers(user.outputs[0]) if user.is_copy else [user]
        return readers

    def _sent_by(self, steps: Sequence[Step]) -> int:
        return self._builder.traffic(Program(steps=list(steps)))

    # Running ops again.

    @contextlib.contextmanager
    def _recomputing(self, chain: Collection[Node], purpose: str) -> Iterator[None]:
        self._chain, self._purpose = chain, purpose
        try:
            yield
        finally:
            self._chain = ()

    def _recomputed_or_moved(self, held: Sharded, wanted: Sharded, move: Move) -> Sharded:
        value = self._origins.get(held)
        if value is not None and value.producer in self._chain:
            with contextlib.suppress(CannotCompute):
                result = self._run_again(value, wanted)
                self._later_results.setdefault(held, []).append(result)
                return result
        return move()

    def _run_again(self, value: Value, wanted: Sharded) -> Sharded:
        assert value.producer is not None
        site = self._first_runs[value.producer].site
        slot = site.node.outputs.index(value)
        division = division_for(site.factors, slot, wanted, self._builder.mesh)
        if not division.ranges and not wanted.explicit_indices:
            result = self._expander.run(site, division.assignment)[slot]
            if result.sharding != wanted.sharding:
                raise CannotCompute
            return result
        if not self._computes_ranges:
            raise CannotCompute
        results = expand_for_ranges(self._builder, site, division, {slot: wanted}, self._fetch)
        if results[slot] is not wanted:
            raise CannotCompute
        return wanted

    def _fetch(
        self, held: Sharded, sharding: Sharding, needs: Mapping[int, BlockIndices]
    ) -> Sharded:
        """Some indices of an operand along some dimensions, with this sharding along the others."""
        if not needs:
            return self._builder.relayout(held, sharding)
        wanted = replace(with_sharding(held, sharding), constant=None, locality=None)
        wanted.explicit_indices = needs
        move = functools.partial(self._exchange, held, sharding, needs)
        return self._builder.fetched_once(
            ("ranges", held, sharding, *needs.items()),
            lambda: self._recomputed_or_moved(held, wanted, move),
        )

    def _exchange(
        self, held: Sharded, sharding: Sharding, needs: Mapping[int, BlockIndices]
    ) -> Sharded:
        mesh = self._builder.mesh
        needed_axes = [axis for need in needs.values() for axis in need.axes]
        if len(set(needed_axes)) < len(needed_axes):
            raise CannotCompute  # An exchange takes each dimension by itself.
        needs = dict(needs)
        for dim, splits in enumerate(held.sharding.dims):
            size = held.dims[dim]
            is_free = not sharding.dims[dim] and set(axes_of(splits)).isdisjoint(sharding.axes)
            if splits and is_free and held_runs(splits, size, mesh):
                # One exchange does for a gather and a halo: the source stays split along this
                # dimension, and each device asks for all of it.
                sharding = sharding.with_dim(dim, splits)
                needs.setdefault(dim, BlockIndices((), ((IndexRun(0, size),),)))
        with self._builder.moving_as_is():
            source = self._builder.relayout(held, sharding)
            return self._builder.exchange(source, needs, self._purpose)
