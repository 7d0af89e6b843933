"""A signature as the places where layouts meet: its ops, and the edges of its loops and branches."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dtx.analysis.analysis import Analysis
from dtx.ir import HANDLES, Function, Node, Value
from dtx.planning.cost.timing import expected_runs
from dtx.rules import Trait, has
from dtx.rules.binding import bind
from dtx.rules.declaration import Resized, Rule, Unsplit
from dtx.rules.factors import DimFactors, Factors
from dtx.rules.helpers.operands import labels, replaced
from dtx.rules.inference.maps import Map
from dtx.sharding import CostModel, Sharding
from dtx.spmd import Assignment


@dataclass(frozen=True, eq=False)
class Region:
    owner: Node  # its loop or branch
    runs: float  # in a call

    @property
    def repeats(self) -> bool:
        return self.owner.is_loop


Nest = tuple[Region, ...]  # the regions around a place, the outermost first


@dataclass(eq=False)
class Constraint:
    """An op, or a link between a tensor and what it becomes in a loop, a branch or an output."""

    node: Node
    factors: Factors | None  # None: the op runs whole
    cost_model: CostModel
    nest: Nest = ()
    target_nest: Nest | None = None  # only a link has one
    carries: bool = False  # the link hands on what a loop carries, which stays as it is
    resumes: bool = False  # no more than a suggestion that the result take up the operand's split

    @property
    def is_link(self) -> bool:
        return self.target_nest is not None

    def tensors(self) -> list[tuple[Value, list[DimFactors]]]:
        if self.factors is None:
            return []
        uses = (*self.factors.operands, *self.factors.results)
        return [
            (value, each)
            for value, each in zip((*self.node.inputs, *self.node.outputs), uses, strict=True)
            if each
        ]

    def operand_shardings(self, assignment: Assignment) -> Sequence[Sharding | None]:
        if self.factors is None:
            return [Sharding.replicated(value.rank) for value in self.node.inputs]
        return self.factors.operand_shardings(self.node, assignment, self.cost_model.mesh)

    @property
    def passes_through(self) -> bool:
        rule = self.factors.rule if self.factors else None
        return rule is not None and not rule.reduce and not rule.special and rule.flops is None


def constraints_of(
    analysis: Analysis, function: Function, outputs: Mapping[str, Value], cost_model: CostModel
) -> Iterator[Constraint]:
    def links(
        name: str,
        sources: Sequence[Value],
        targets: Sequence[Value],
        nest: Nest,
        target: Nest,
        carries: bool = False,
    ) -> Iterator[Constraint]:
        for pair in zip(sources, targets, strict=True):
            node = Node(name, "Identity", [pair[0]], outputs=[pair[1]])
            yield Constraint(node, _link_factors(node), cost_model, nest, target, carries)

    def walk(nodes: Sequence[Node], nest: Nest) -> Iterator[Constraint]:
        for node in nodes:
            if not node.regions:
                yield Constraint(node, analysis.factors.get(node), cost_model, nest)
                factors = analysis.factors.get(node)
                yield from (
                    _beside_table(node, factors, cost_model)
                    if factors
                    else _resumptions(node, cost_model)
                )
                continue
            nests = [
                (*nest, Region(node, runs * runs_of(nest)))
                for runs in expected_runs(node, cost_model)
            ]
            yield from _mapped(analysis.maps[node], cost_model) if node in analysis.maps else ()
            if node.is_loop:
                (condition, body), (testing, running) = node.regions, nests
                yield from links(node.name, node.inputs, body.args, nest, running)
                yield from links(
                    node.name, body.args, condition.args, running, testing, carries=True
                )
                yield from (*walk(condition.nodes, testing), *walk(body.nodes, running))
                yield from links(node.name, body.results, body.args, running, running)
                yield from links(node.name, body.args, node.outputs, running, nest, carries=True)
            for region, inner in () if node.is_loop else zip(node.regions, nests, strict=True):
                yield from walk(region.nodes, inner)
                yield from links(node.name, region.results, node.outputs, inner, nest)

    yield from walk(function.graph.nodes, ())
    for (key, output), result in zip(outputs.items(), function.graph.results, strict=True):
        yield from links(key, [result], [output], (), ())


def runs_of(nest: Nest) -> float:
    return nest[-1].runs if nest else 1


def _link_factors(link: Node) -> Factors | None:
    (source,), (target,) = link.inputs, link.outputs
    if source.shape is None or target.shape is None:
        return None
    changing = [
        dim for dim, (a, b) in enumerate(zip(source.dims, target.dims, strict=True)) if a != b
    ]
    entries = replaced(labels(source), {0: Resized(0, target.dims[0])} if target.count else {})
    whole = [dim for dim in changing if dim or not target.count]
    return bind(Rule([entries], [entries], unsplit=whole, copies=True), link)


def _resumptions(node: Node, cost_model: CostModel) -> Iterator[Constraint]:
    """Slicing is free, so the ops after a fallback need not run whole too."""
    for operand, result in itertools.product(node.inputs[:2], node.outputs):
        pairs = enumerate(zip(operand.dims, result.dims, strict=False))
        shared = [dim for dim, (before, after) in pairs if before == after]
        if shared and not {operand.dtype, result.dtype} & HANDLES:
            link = Node(node.name, node.op, [operand], outputs=[result])
            entries = (
                [dim if dim in shared else Unsplit(size) for dim, size in enumerate(v.dims)]
                for v in (operand, result)
            )
            rule = Rule([next(entries)], [next(entries)])
            yield Constraint(link, bind(rule, link), cost_model, resumes=True)


def _beside_table(node: Node, factors: Factors, cost_model: CostModel) -> Iterator[Constraint]:
    """Where indices mostly point into the block of their own position, each device is to look up its own."""
    if factors.rule.indexes_locally and has(node, Trait.PICKS) and not has(node, Trait.INTERNAL):
        yield _by_rows(node, node.inputs[0], node.outputs[0], cost_model)


def _mapped(found: Map, cost_model: CostModel) -> Iterator[Constraint]:
    """Each device can run the turns of its own rows, so the results are split as the operands are."""
    for rows, stack in itertools.product(found.sources.values(), found.stacks):
        yield _by_rows(found.loop, rows, stack.outputs[0], cost_model)


def _by_rows(node: Node, operand: Value, result: Value, cost_model: CostModel) -> Constraint:
    link = Node(node.name, node.op, [operand], outputs=[result])
    before, after = (
        replaced([*map(Unsplit, each.dims)], {0: Resized(0, each.dims[0])})
        for each in (operand, result)
    )
    return Constraint(link, bind(Rule([before], [after]), link), cost_model, resumes=True)
