"""Expanding one op: choosing how to split its labels, and adding the steps for that choice."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from dtx.ir import DType, Node
from dtx.planning.partition.policies import linear_operands, passing_assignment
from dtx.planning.partition.reductions import natural_assignment
from dtx.rules import Trait, declare, has
from dtx.rules.binding import Trust, bind
from dtx.rules.expansion import Expansion
from dtx.rules.factors import Factors
from dtx.rules.inference.locality import note_localities
from dtx.sharding import MICRO, Sharding, axes_of
from dtx.sharding.tensor_sharding import without_micro_batches
from dtx.spmd import Assignment, Builder, Program, Sharded, held_as, narrowed


@dataclass
class Site:
    """An op with its operands as they are held, and the layouts asked of its results."""

    node: Node
    factors: Factors
    operands: dict[int, Sharded]
    asked: Sequence[Sharding] = ()
    views: dict[int, Sharding] = field(
        default_factory=dict
    )  # a pending operand counts as what it will become
    open_results: bool = False  # the results may yet gain cuts
    shrinkage: float = 1  # of a pending result, before it has to be finished
    barred: Collection[
        str
    ] = ()  # it runs at one index of these axes, and so cannot be split over them

    def __post_init__(self) -> None:
        self.views = {
            at: value.sharding.reduced for at, value in self.operands.items()
        } | self.views


@dataclass(frozen=True)
class Option:
    """One way to run an op whose tensors disagree."""

    operands: tuple[Sharding | None, ...]
    bytes: int
    chosen: bool


def without(assignment: Assignment, axes: Collection[str]) -> Assignment:
    """Each label's cuts before the first that uses one of these axes."""
    if not axes:
        return assignment
    pairs = (
        (label, itertools.takewhile(lambda c: {*c.axes}.isdisjoint(axes), splits))
        for label, splits in assignment.items()
    )
    return {label: kept for label, splits in pairs if (kept := tuple(splits))}


class Expander:
    def __init__(self, builder: Builder) -> None:
        self.builder, self.mesh = builder, builder.mesh
        self.options: dict[Node, list[Option]] = {}

    def expand(self, site: Site) -> Sequence[Sharded]:
        passing = self._passing(site)
        return (
            passing.default()
            if passing
            else self.run(site, self._joined_if_leaner(site, self.choose(site)))
        )

    def choose(self, site: Site) -> Assignment:
        """The split of the labels that moves the fewest bytes. Among equals, the one that divides the work most."""
        if has(site.node, Trait.REDUCES):
            natural = natural_assignment(
                site.factors, site.operands, site.views, site.asked, self.builder.cost_model
            )
            return without(natural, site.barred)
        allowed = (without(each, site.barred) for each in self._candidates(site))
        candidates = list({tuple(sorted(each.items(), key=str)): each for each in allowed}.values())
        if len(candidates) == 1:
            return candidates[0]
        prices = [self.price(site, candidate) for candidate in candidates]
        shares = [
            self.mesh.ways(a for splits in candidate.values() for a in axes_of(splits))
            for candidate in candidates
        ]
        best = min(range(len(candidates)), key=lambda at: (prices[at], -shares[at]))
        self.options[site.node] = [
            Option(tuple(self._operand_shardings(site, candidate)), price, at == best)
            for at, (candidate, price) in enumerate(zip(candidates, prices, strict=True))
        ]
        return candidates[best]

    def price(self, site: Site, assignment: Assignment) -> int:
        """Bytes moved to run the op so, and to deliver its results."""
        with self.builder.region() as trial:
            results, start = self.run(site, assignment), len(trial.steps)
            for at, result in enumerate(results):
                asked = site.asked[at] if site.asked else result.sharding.reduced
                asked = (
                    narrowed(asked, result.sharding, result.dims) if site.open_results else asked
                )
                trial.results.append(self.builder.relayout(result, asked))
        later = Program(
            steps=trial.steps[start:] if any(result.sharding.pending for result in results) else []
        )
        trial.remove_dead_steps(set())
        return self.builder.traffic(trial) - round(
            (1 - site.shrinkage) * self.builder.traffic(later)
        )

    def run(self, site: Site, assignment: Assignment) -> Sequence[Sharded]:
        """Relayout the operands as the assignment asks, and run the op. The results keep their natural layouts."""
        shardings = self._operand_shardings(site, assignment)
        given = {
            at: self.builder.relayout(site.operands[at], t)
            for at, t in enumerate(shardings)
            if t is not None
        }
        rule = site.factors.rule
        if rule.copies:
            return [given[0]]
        expansion = self._expansion(site, assignment, given)
        expansion.realign(site.factors.misaligned)
        hooked = (*rule.special, *rule.routed)
        if rule.expand is None or (hooked and assignment.keys().isdisjoint(hooked)):
            return expansion.default()
        results = rule.expand(expansion)
        return [results] if isinstance(results, Sharded) else results

    def gathers(self, site: Site) -> bool:
        """Whether the op can follow none of the splits of its operands or results, so that it runs whole on them."""
        factors = site.factors
        read = [at for at, uses in enumerate(factors.operands) if uses is not None]
        if factors.rule.view or not any(
            {*site.operands[at].sharding.axes} - {MICRO} for at in read
        ):
            return False
        return not any(self._candidates(site))

    def fits_variables(self, site: Site) -> bool:
        """Whether the op can work on its variables as they are split."""
        shardings = self._operand_shardings(site, without(self._locked(site)[0], site.barred))
        return all(
            shardings[at] == value.sharding
            for at, value in site.operands.items()
            if value.dtype == DType.resource
        )

    def _joined_if_leaner(self, site: Site, assignment: Assignment) -> Assignment:
        """A sum over micro-batches, as a weight's gradient is, runs once on all if its parts outweigh its operands."""
        if MICRO not in self.mesh:
            return assignment
        cost_model, shardings = (
            self.builder.cost_model,
            site.factors.result_shardings(site.node, assignment, self.mesh, None),
        )
        parts = [
            held_as(v, t)
            for v, t in zip(site.node.outputs, shardings, strict=True)
            if MICRO in t.pending
        ]
        split = [value for value in site.operands.values() if MICRO in value.sharding.axes]
        if sum(each.local_bytes(cost_model).sum() for each in parts) <= sum(
            each.local_bytes(cost_model).sum() for each in split
        ):
            return assignment
        return {
            label: kept
            for label, splits in assignment.items()
            if (kept := without_micro_batches(splits))
        }

    def _operand_shardings(self, site: Site, assignment: Assignment) -> list[Sharding | None]:
        return site.factors.operand_shardings(site.node, assignment, self.mesh)

    def _expansion(
        self,
        site: Site,
        assignment: Assignment,
        given: dict[int, Sharded],
        passing: Sharding | None = None,
    ) -> Expansion:
        node, factors, rule = site.node, site.factors, site.factors.rule
        natural = factors.result_shardings(node, assignment, self.mesh, passing)
        manner = (rule.fails_on_empty, rule.view, factors.work(assignment, self.mesh))
        return Expansion(
            self.builder,
            node,
            assignment,
            factors.sizes,
            given,
            natural,
            self._expand_part,
            *manner,
        )

    def _locked(self, site: Site) -> tuple[Assignment, set[object]]:
        """A variable cannot be relaid, so its splits are given, and so is that its other labels stay whole."""
        factors = site.factors
        held = [
            (factors.operands[at] or [], v)
            for at, v in site.operands.items()
            if v.dtype == DType.resource
        ]
        given = factors.merge(
            (factors.read(uses, value.sharding, self.mesh) for uses, value in held), self.mesh
        )[0]
        return given, {label for uses, _ in held for use in uses for label in use.labels}

    def _candidates(self, site: Site) -> Iterator[Assignment]:
        factors, mesh = site.factors, self.mesh
        given, locked = self._locked(site)
        tensors = [(uses, site.views[at]) for at, uses in enumerate(factors.operands) if uses]
        tensors += zip(factors.results, site.asked, strict=False)
        wishes = [factors.read(uses, sharding, mesh) for uses, sharding in tensors]
        wishes = [
            {label: splits for label, splits in wish.items() if label not in locked}
            for wish in wishes
        ]
        merged, conflict = factors.merge([given, *wishes], mesh)
        yield merged
        costly = {*factors.rule.reduce, *factors.rule.special} - locked
        unshared = any(
            label in costly and wish.get(label, ()) != merged.get(label, ())
            for (uses, _), wish in zip(tensors, wishes, strict=True)
            for use in uses
            for label in use.labels
        )
        if site.open_results and not conflict:
            return
        if conflict and factors.rule.routed:
            yield factors.merge([given, *wishes], mesh, routing=True)[0]
        if conflict:
            for lead in filter(None, wishes):
                yield factors.merge([given, lead, *wishes], mesh)[0]
                yield factors.merge([given, lead, *reversed(wishes)], mesh)[0]
        if unshared:
            free = [
                {label: splits for label, splits in wish.items() if label not in costly}
                for wish in wishes
            ]
            yield factors.merge([given, *free], mesh)[0]

    def _passing(self, site: Site) -> Expansion | None:
        if site.barred or not any(value.sharding.pending for value in site.operands.values()):
            return None
        linear = {
            at: site.operands[at].sharding
            for at in linear_operands(site.node, site.factors, self.builder.cost_model)
        }
        if (assignment := passing_assignment(site.node, site.factors, linear, self.mesh)) is None:
            return None
        given = {
            at: site.operands[at]
            if at in linear
            else self.builder.relayout(site.operands[at], sharding)
            for at, sharding in enumerate(self._operand_shardings(site, assignment))
            if sharding is not None
        }
        return self._expansion(site, assignment, given, next(iter(linear.values())))

    def _expand_part(self, node: Node) -> Sequence[Sharded]:
        """Expand one of the ops into which a rule decomposes its own."""
        factors = bind(declare(node), node, Trust())
        for value, shape in zip(node.outputs, factors.shapes, strict=True):
            value.shape = tuple(size for size in shape or () if size is not None)
        note_localities(node, factors.rule)
        operands = {at: value for at, value in enumerate(node.inputs) if isinstance(value, Sharded)}
        site = Site(node, factors, operands)
        results = self.run(site, self.choose(site))
        self.options.pop(node, None)
        return results
