"""Expands an op so that each device computes given ranges of its result, and not a block.

The ranges may overlap, as blocks with their halos do. As for a tile, the rule's own hooks do the
work: they are given the ranges as the blocks of their labels.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dtx.ir import Dim, dims
from dtx.planning.partition.expander import Site
from dtx.rules.expansion import EmitHook, Expansion, WantedRuns
from dtx.rules.factors import DimFactors, Factors
from dtx.sharding import (
    Axes,
    BlockIndices,
    IndexRun,
    Mesh,
    Sharding,
    axes_of,
    block_indices,
    held_runs,
)
from dtx.spmd import Assignment, ByRule, Label, ProgramBuilder, Sharded, with_sharding

# Brings each device these indices of a tensor, whose other dimensions get this sharding.
FetchRanges = Callable[[Sharded, Sharding, Mapping[int, BlockIndices]], Sharded]


class CannotCompute(Exception):
    """The op's rule has no way to give just the indices that are asked for."""


class Division(NamedTuple):
    """How the devices divide an op: some labels by splits, and others into ranges."""

    assignment: Assignment
    ranges: dict[Label, BlockIndices]


def division_for(factors: Factors, slot: int, wanted: Sharded, mesh: Mesh) -> Division:
    """The division under which an op's result has the blocks of `wanted`."""
    division = Division({}, {})
    labelled = {dim_factors.dim: dim_factors for dim_factors in factors.results[slot]}
    for dim, splits in enumerate(wanted.sharding.dims):
        need = wanted.explicit_indices.get(dim)
        if need is None and not splits:
            continue
        if dim not in labelled:
            raise CannotCompute
        if need is None:
            own = factors.to_assignment([labelled[dim]], wanted.sharding, mesh)
            if factors.to_sharding([labelled[dim]], wanted.rank, own, mesh).dims[dim] == splits:
                division.assignment.update(own)
                continue
            # The split straddles labels, as one of 8 heads does that repeat 2.
            if held_runs(splits, wanted.dims[dim], mesh) is None:
                raise CannotCompute
            need = block_indices(splits, wanted.dims[dim], mesh)
        division.ranges.update(_ranges_of_labels(labelled[dim], need))
    return division


def _ranges_of_labels(dim_factors: DimFactors, need: BlockIndices) -> dict[Label, BlockIndices]:
    """A range of each label of a dimension, for each block. Labels needed in full are left out."""
    if not need.axes or any(len(runs) != 1 or runs[0].step != 1 for runs in need.runs):
        raise CannotCompute
    boxes = [_as_box(run, dim_factors.sizes) for (run,) in need.runs]
    ranges = {}
    for position, label in enumerate(dim_factors.labels):
        runs = tuple((box[position],) for box in boxes)
        if set(runs) != {(IndexRun(0, dim_factors.sizes[position]),)}:
            ranges[label] = BlockIndices(need.axes, runs)
    return ranges


def _as_box(run: IndexRun, sizes: Sequence[Dim]) -> list[IndexRun]:
    """A run of a dimension as a run of each of its factors, which have these sizes."""
    major, *minor = sizes
    if not minor:
        return [run]
    if major == 1:
        return [IndexRun(0, 1), *_as_box(run, minor)]
    inner = dims.product(minor)
    start, count = dims.quotient(run.start, inner), dims.quotient(run.count, inner)
    if start is not None and count is not None:
        return [IndexRun(start, count), *(IndexRun(0, size) for size in minor)]
    within = IndexRun(run.start % inner, run.count)
    if not isinstance(within.stop, int) or not dims.at_most(within.stop, inner):
        raise CannotCompute
    return [IndexRun(run.start // inner, 1), *_as_box(within, minor)]


def _as_run(box: Sequence[IndexRun], sizes: Sequence[Dim]) -> IndexRun:
    """The inverse of `_as_box`."""
    run = box[0]
    for factor, size in zip(box[1:], sizes[1:], strict=True):
        if factor == IndexRun(0, size):
            run = IndexRun(run.start * size, run.count * size)
        elif run.count == 1:
            run = IndexRun(run.start * size + factor.start, factor.count)
        else:
            raise CannotCompute
    return run


def expand_for_ranges(
    builder: ProgramBuilder,
    site: Site,
    division: Division,
    wanted: Mapping[int, Sharded],
    fetch: FetchRanges,
) -> Sequence[Sharded]:
    """Adds the op's step, which produces the tensors `wanted` in the place of some results."""
    factors = site.factors
    rule = factors.rule
    # A range that is all of a dimension is not in the division, but is no block either.
    needs_blocks = rule.untiled or rule.ties_indices_to_blocks or factors.misaligned
    refused = {*factors.unsplit, *rule.routed}
    if site.node.may_fail or needs_blocks or not refused.isdisjoint(division.ranges):
        raise CannotCompute
    expansion = _RangeExpansion(builder, site, division, wanted, fetch)
    divided = {*division.assignment, *division.ranges}
    return expansion.apply_rule(rule.expand if rule.needs_expand(divided) else None)


class _RangeExpansion(Expansion):
    def __init__(
        self,
        builder: ProgramBuilder,
        site: Site,
        division: Division,
        wanted: Mapping[int, Sharded],
        fetch: FetchRanges,
    ) -> None:
        self._site = site
        self._ranges = division.ranges
        self._wanted = wanted
        self._fetch_ranges = fetch
        factors = site.factors
        node = site.node
        # An operand is brought only once it is known whether the hook fetches it.
        shardings = factors.operand_shardings(node, division.assignment, builder.mesh)
        stand_ins = {
            position: with_sharding(site.operands[position], sharding)
            for position, sharding in enumerate(shardings)
            if sharding is not None
        }
        self._positions = {stand_in: position for position, stand_in in stand_ins.items()}
        super().__init__(
            builder=builder,
            node=node,
            assignment=division.assignment,
            sizes=factors.sizes,
            operands=stand_ins,
            result_shardings=factors.result_shardings(
                node, division.assignment, builder.mesh, None
            ),
            partition=self._refuse,
            fails_on_empty=factors.rule.fails_on_empty,
            is_view=factors.rule.is_view,
            work=None,
        )

    def axes(self, label: Label) -> Axes:
        return self._ranges[label].axes if label in self._ranges else super().axes(label)

    def blocks(self, label: Label, size: Dim | None = None) -> list[IndexRun]:
        if label not in self._ranges:
            return super().blocks(label, size)
        in_results = {
            sizes[labels.index(label)]
            for tensor in self._site.factors.results
            for _, labels, sizes, _ in tensor
            if label in labels
        }
        if in_results != {self.sizes[label] if size is None else size}:
            raise CannotCompute
        return [run for (run,) in self._ranges[label].runs]

    def result(self, index: int = 0) -> Sharded:
        if index in self._wanted:
            return self._wanted[index]
        result = super().result(index)
        result.explicit_indices = self._needs(self._site.factors.results[index], fetched={})
        return result

    def kernel(self, hook: EmitHook | None, positions: Any = ()) -> ByRule:
        return replace(super().kernel(hook, positions), ranges=self._ranges)

    def fetch(self, value: Sharded, wanted: WantedRuns, purpose: str = "Exchange") -> Sharded:
        if value not in self._positions:
            raise CannotCompute
        fetched = {
            dim: BlockIndices(self.axes(label), tuple(map(tuple, runs)))
            for dim, (label, runs) in wanted.items()
        }
        position = self._positions[value]
        needs = self._needs(self._site.factors.operands[position] or (), fetched)
        return self._fetch_ranges(self._site.operands[position], value.sharding, needs)

    def local(
        self,
        hook: EmitHook | None,
        inputs: Mapping[int, Sharded] | Sequence[Sharded],
        *args: Any,
        **kwargs: Any,
    ) -> Sequence[Sharded]:
        by_position = inputs if isinstance(inputs, Mapping) else dict(enumerate(inputs))
        brought = {
            position: self.fetch(value, {}) if value in self._positions else value
            for position, value in by_position.items()
        }
        return super().local(hook, brought, *args, **kwargs)

    def _needs(
        self, tensor: Sequence[DimFactors], fetched: Mapping[int, BlockIndices]
    ) -> dict[int, BlockIndices]:
        """The indices of a tensor that go with the ranges, beside those that a hook has fetched."""
        needs = dict(fetched)
        for dim, labels, sizes, _ in tensor:
            ranged = [self._ranges[label] for label in labels if label in self._ranges]
            if dim in fetched or not ranged:
                continue
            axes = ranged[0].axes
            is_also_split = any(axes_of(self.assignment.get(label, ())) for label in labels)
            if is_also_split or any(each.axes != axes for each in ranged):
                raise CannotCompute
            by_label = [
                self.blocks(label, size)
                if label in self._ranges
                else [IndexRun(0, size)] * len(ranged[0].runs)
                for label, size in zip(labels, sizes, strict=True)
            ]
            runs = tuple((_as_run(box, sizes),) for box in zip(*by_label, strict=True))
            needs[dim] = BlockIndices(axes, runs)
        return needs

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        """For what a hook may ask beyond fetching and computing, all of which assumes blocks."""
        raise CannotCompute

    tensor = apply = reduced = split_rows = would_send = _refuse
