"""Partitions a single op that has a rule: chooses an assignment, and adds the steps for it.

An assignment says over which mesh axes each label of the op's rule is split. For a MatMul with the
labels `mk,kn->mn`, splitting `m` is data parallelism, and splitting `k` leaves a pending sum.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from dtx.ir import DType, Node
from dtx.planning.partition.fallback import is_split_across_devices
from dtx.planning.partition.policies import linear_operands, passing_assignment
from dtx.planning.partition.reductions import natural_assignment
from dtx.rules import Trait, declare, has
from dtx.rules.binding import Trust, bind
from dtx.rules.expansion import Expansion
from dtx.rules.factors import DimFactors, Factors
from dtx.rules.inference.locality import note_localities
from dtx.sharding import MICRO, Sharding, axes_of
from dtx.sharding.tensor_sharding import without_micro_batches
from dtx.spmd import (
    Assignment,
    Label,
    Program,
    ProgramBuilder,
    Sharded,
    Step,
    sliced_toward,
    with_sharding,
)


@dataclass
class Site:
    """An op that is to be partitioned, with all that bears on how."""

    node: Node
    factors: Factors
    operands: dict[int, Sharded]  # by position, as the devices hold them
    # The shardings that propagation gave the results. Without them, any will do.
    result_shardings: Sequence[Sharding] = ()
    # What each operand counts as when choosing: by default its own sharding. For one with a
    # pending reduction, a caller can give the sharding that it will have once that is finished.
    operand_shardings: dict[int, Sharding] = field(default_factory=dict)
    results_may_gain_splits: bool = False  # propagation is still running
    shrinkage: float = 1  # see `Usage.shrinkage`
    forbidden_axes: Collection[str] = ()  # the op is placed at one index of each of these
    must_decompose: bool = False  # into simpler ops, however it is split

    def __post_init__(self) -> None:
        own = {position: operand.sharding.reduced for position, operand in self.operands.items()}
        self.operand_shardings = own | self.operand_shardings

    @property
    def resources(self) -> dict[int, Sharded]:
        """The operands that are handles of variables or tables, by position."""
        return {
            position: operand
            for position, operand in self.operands.items()
            if operand.dtype == DType.resource
        }

    def labelled_tensors(self) -> list[tuple[list[DimFactors], Sharding]]:
        """The labelled dimensions of each operand and result, with the sharding that it has."""
        tensors = [
            (dim_factors, self.operand_shardings[position])
            for position, dim_factors in enumerate(self.factors.operands)
            if dim_factors
        ]
        return [*tensors, *zip(self.factors.results, self.result_shardings, strict=False)]


@dataclass(frozen=True)
class Alternative:
    """One way to run an op whose tensors' shardings conflict, as `dtx explain` lists it."""

    operands: tuple[Sharding | None, ...]
    bytes: int  # moved between devices
    chosen: bool


@dataclass(frozen=True)
class ExpandedOp:
    """How an op was partitioned, from which it can be expanded again for one tile."""

    node: Node
    factors: Factors
    assignment: Assignment
    operands: Mapping[int, Sharded]  # by position, before any halo or realignment
    results: Sequence[Sharded]


def without_axes(assignment: Assignment, axes: Collection[str]) -> Assignment:
    """Keeps only those splits of each label that come before the first over one of the axes."""
    if not axes:
        return assignment
    banned = set(axes)
    shortened: Assignment = {}
    for label, splits in assignment.items():
        kept = tuple(itertools.takewhile(lambda split: banned.isdisjoint(split.axes), splits))
        if kept:
            shortened[label] = kept
    return shortened


def _without_labels(assignment: Assignment, labels: Collection[Label]) -> Assignment:
    return {label: splits for label, splits in assignment.items() if label not in labels}


def _labels_of(dim_factors: Sequence[DimFactors] | None) -> list[Label]:
    """The labels of all of a tensor's dimensions."""
    return [label for factors in dim_factors or () for label in factors.labels]


class Expander:
    """Adds the steps for ops to a Builder, and records the alternatives that it has weighed."""

    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder = builder
        self._mesh = builder.mesh
        self.alternatives: dict[Node, list[Alternative]] = {}
        # By each step that gives results of the op. Some are steps of trials.
        self.expanded: dict[Step, ExpandedOp] = {}

    def expand(self, site: Site) -> Sequence[Sharded]:
        """Adds the steps for an op under its best assignment, and returns its results."""
        if expansion := self._pass_pending_reduction(site):
            results = expansion.default()
            self.expanded[self._builder.steps[-1]] = ExpandedOp(
                site.node, site.factors, expansion.assignment, expansion.operands, results
            )
            return results
        assignment = self.choose(site)
        if self._should_join_micro_batches(site, assignment):
            joined = {label: without_micro_batches(splits) for label, splits in assignment.items()}
            assignment = {label: splits for label, splits in joined.items() if splits}
        return self.run(site, assignment)

    def choose(self, site: Site) -> Assignment:
        """The assignment that moves the fewest bytes. In a tie, the one with the most blocks."""
        if has(site.node, Trait.REDUCES):
            natural = natural_assignment(
                site.factors,
                site.operands,
                site.operand_shardings,
                site.result_shardings,
                self._builder.cost_model,
            )
            return without_axes(natural, site.forbidden_axes)

        distinct = {}
        for candidate in self._candidates(site):
            allowed = without_axes(candidate, site.forbidden_axes)
            distinct[tuple(sorted(allowed.items(), key=str))] = allowed
        candidates = list(distinct.values())
        if len(candidates) == 1:
            return candidates[0]

        prices = [self._bytes_moved(site, candidate) for candidate in candidates]
        blocks = [self._count_blocks(site, candidate) for candidate in candidates]
        best = min(range(len(candidates)), key=lambda index: (prices[index], -blocks[index]))
        self.alternatives[site.node] = [
            Alternative(
                tuple(self._needed_shardings(site, candidate)), prices[index], index == best
            )
            for index, candidate in enumerate(candidates)
        ]
        return candidates[best]

    def run(self, site: Site, assignment: Assignment) -> Sequence[Sharded]:
        """Adds the relayouts of the operands that an assignment needs, and then the op's steps.

        The results stay in the shardings in which the op leaves them.
        """
        operands = self._relayout_operands(site, assignment)
        rule = site.factors.rule
        if rule.is_identity:
            return [operands[0]]
        start = len(self._builder.steps)
        expansion = self._expansion(site, assignment, operands)
        expansion.realign(site.factors.misaligned)
        results = expansion.apply_rule(
            rule.expand if site.must_decompose or rule.needs_expand(assignment) else None
        )
        expanded = ExpandedOp(site.node, site.factors, assignment, operands, results)
        for step in self._builder.steps[start:]:
            if any(value in results for value in step.outputs):
                # If the op was decomposed, the step is already known as that of a simpler op.
                self.expanded.setdefault(step, expanded)
        return results

    def gathers(self, site: Site) -> bool:
        """Whether the op has a split operand, yet can follow no split, and so runs replicated."""
        if site.factors.rule.is_view:
            return False
        reads_split_operand = any(
            is_split_across_devices(site.operands[position])
            for position, dim_factors in enumerate(site.factors.operands)
            if dim_factors is not None
        )
        # To gather an update for a replicated variable is what the variable's layout asks for.
        follows_a_split = any(
            site.factors.to_assignment(dim_factors, sharding, self._mesh)
            for dim_factors, sharding in site.labelled_tensors()
        )
        return reads_split_operand and not follows_a_split

    def fits_variables(self, site: Site) -> bool:
        """Whether the op can work on its variables as they are split."""
        return not self.misfit_variables(site)

    def misfit_variables(self, site: Site) -> dict[int, Sharding | None]:
        """By position, the sharding that the op needs of each variable that has another."""
        assignment = without_axes(self._assignment_of_variables(site), site.forbidden_axes)
        needed = self._needed_shardings(site, assignment)
        return {
            position: needed[position]
            for position, handle in site.resources.items()
            if needed[position] != handle.sharding
        }

    def _assignment_of_variables(self, site: Site) -> Assignment:
        """The splits that the op must use, because a variable cannot change its sharding."""
        factors = site.factors
        proposals = [
            factors.to_assignment(factors.operands[position] or [], handle.sharding, self._mesh)
            for position, handle in site.resources.items()
        ]
        assignment, _ = factors.merge(proposals, self._mesh)
        return assignment

    def _candidates(self, site: Site) -> Iterator[Assignment]:
        """The assignments that are worth pricing. Some may be equal.

        Each tensor proposes the assignment that suits its own sharding. Merging proposals favours
        the earlier ones, so different orders give different candidates.
        """
        factors = site.factors
        required = self._assignment_of_variables(site)
        # The variables also decide that their other labels stay unsplit.
        variable_labels = {
            label for position in site.resources for label in _labels_of(factors.operands[position])
        }
        tensors = site.labelled_tensors()
        proposals = [
            _without_labels(
                factors.to_assignment(dim_factors, sharding, self._mesh), variable_labels
            )
            for dim_factors, sharding in tensors
        ]

        def merge(ordered: Sequence[Assignment], routing: bool = False) -> Assignment:
            return factors.merge([required, *ordered], self._mesh, routing)[0]

        merged, has_conflict = factors.merge([required, *proposals], self._mesh)
        yield merged
        if site.results_may_gain_splits and not has_conflict:
            return
        if has_conflict:
            if factors.rule.routed:
                yield merge(proposals, routing=True)
            for favoured in proposals:
                if favoured:
                    yield merge([favoured, *proposals])
                    yield merge([favoured, *reversed(proposals)])

        # Splitting a reduced or special label takes communication. If not all tensors ask for the
        # same split of one, leaving these labels unsplit may be cheaper.
        costly_labels = {*factors.rule.reduce, *factors.rule.expand_if_split} - variable_labels
        is_disputed = any(
            label in costly_labels and proposal.get(label, ()) != merged.get(label, ())
            for (dim_factors, _), proposal in zip(tensors, proposals, strict=True)
            for label in _labels_of(dim_factors)
        )
        if is_disputed:
            yield merge([_without_labels(proposal, costly_labels) for proposal in proposals])

    def _bytes_moved(self, site: Site, assignment: Assignment) -> int:
        """The traffic of running the op under an assignment and delivering its results.

        It is measured on a trial expansion, which is thrown away.
        """
        builder = self._builder
        with builder.region() as trial:
            results = self.run(site, assignment)
            delivery_start = len(trial.steps)
            for position, result in enumerate(results):
                wanted = _wanted_sharding(site, position, result)
                trial.results.append(builder.relayout(result, wanted))
        # A pending result may shrink before its reduction is finished, and then less of it moves.
        is_pending = any(result.sharding.pending for result in results)
        deferrable = Program(steps=trial.steps[delivery_start:] if is_pending else [])
        trial.remove_dead_steps(set())
        return builder.traffic(trial) - round((1 - site.shrinkage) * builder.traffic(deferrable))

    def _count_blocks(self, site: Site, assignment: Assignment) -> int:
        """Into how many pieces of work an assignment divides the op. Empty ones do not count."""
        count = 1
        for label, splits in assignment.items():
            size = self._builder.cost_model.size(site.factors.sizes[label])
            count *= min(self._mesh.ways(axes_of(splits)), max(size, 1))
        return count

    def _should_join_micro_batches(self, site: Site, assignment: Assignment) -> bool:
        """Whether an op that sums over micro-batches should instead run once, on the full batch.

        That saves memory if the partial results outweigh the operands, as a weight's gradient may.
        """
        if MICRO not in self._mesh:
            return False
        shardings = site.factors.result_shardings(site.node, assignment, self._mesh, None)
        partial_results = [
            with_sharding(value, sharding)
            for value, sharding in zip(site.node.outputs, shardings, strict=True)
            if MICRO in sharding.pending
        ]
        operands = [value for value in site.operands.values() if MICRO in value.sharding.axes]
        return self._total_bytes(partial_results) > self._total_bytes(operands)

    def _total_bytes(self, values: Sequence[Sharded]) -> int:
        return sum(int(value.local_bytes(self._builder.cost_model).sum()) for value in values)

    def _pass_pending_reduction(self, site: Site) -> Expansion | None:
        """The expansion in which the operands' pending reduction stays pending, if there is one."""
        has_pending = any(operand.sharding.pending for operand in site.operands.values())
        if site.forbidden_axes or not has_pending:
            return None
        positions = linear_operands(site.node, site.factors, self._builder.cost_model)
        linear = {position: site.operands[position].sharding for position in positions}
        assignment = passing_assignment(site.node, site.factors, linear, self._mesh)
        if assignment is None:
            return None
        operands = self._relayout_operands(site, assignment, unchanged=positions)
        return self._expansion(site, assignment, operands, passing=linear[positions[0]])

    def _needed_shardings(self, site: Site, assignment: Assignment) -> list[Sharding | None]:
        return site.factors.operand_shardings(site.node, assignment, self._mesh)

    def _relayout_operands(
        self, site: Site, assignment: Assignment, unchanged: Collection[int] = ()
    ) -> dict[int, Sharded]:
        """The operands that the op reads, by position, sharded as an assignment needs."""
        operands = {}
        for position, sharding in enumerate(self._needed_shardings(site, assignment)):
            if sharding is None:
                continue
            operand = site.operands[position]
            if position not in unchanged:
                operand = self._builder.relayout(operand, sharding)
            operands[position] = operand
        return operands

    def _expansion(
        self,
        site: Site,
        assignment: Assignment,
        operands: dict[int, Sharded],
        passing: Sharding | None = None,
    ) -> Expansion:
        """`passing` is the sharding of an operand whose pending reduction passes through the op."""
        factors = site.factors
        return Expansion(
            builder=self._builder,
            node=site.node,
            assignment=assignment,
            sizes=factors.sizes,
            operands=operands,
            result_shardings=factors.result_shardings(site.node, assignment, self._mesh, passing),
            partition=self._expand_decomposed_op,
            fails_on_empty=factors.rule.fails_on_empty,
            is_view=factors.rule.is_view,
            work=factors.work(assignment, self._mesh),
        )

    def _expand_decomposed_op(self, node: Node) -> Sequence[Sharded]:
        """Partitions one of the smaller ops into which a rule's hook decomposes its own."""
        factors = bind(declare(node), node, Trust())
        for value, shape in zip(node.outputs, factors.shapes, strict=True):
            value.shape = tuple(size for size in shape or () if size is not None)
        note_localities(node, factors.rule)
        operands = {
            position: value
            for position, value in enumerate(node.inputs)
            if isinstance(value, Sharded)
        }
        site = Site(node, factors, operands)
        results = self.run(site, self.choose(site))
        self.alternatives.pop(node, None)  # The model has no such op to explain.
        return results


def _wanted_sharding(site: Site, position: int, result: Sharded) -> Sharding:
    """The sharding in which one of an op's results has to be delivered."""
    wanted = site.result_shardings[position] if site.result_shardings else result.sharding.reduced
    if site.results_may_gain_splits:
        return sliced_toward(wanted, result.sharding, result.dims)
    return wanted
