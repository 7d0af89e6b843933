"""A signature as the places where layouts meet: its ops, and the edges of its loops and branches."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dtx.analysis.analysis import Analysis
from dtx.ir import HANDLES, Function, Node, Value
from dtx.planning.timing import expected_runs
from dtx.rules import Trait, has
from dtx.rules.binding import bind
from dtx.rules.declaration import Resized, Rule, Whole
from dtx.rules.factors import Factors, Use
from dtx.rules.maps import Map
from dtx.rules.operands import labels, replaced
from dtx.sharding import Meter, Tiling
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
class Tie:
    """An op, or a link between a tensor and what it becomes in a loop, a branch or an output."""

    node: Node
    factors: Factors | None  # None: the op runs whole
    meter: Meter
    nest: Nest = ()
    target_nest: Nest | None = None  # only a link has one
    carries: bool = False  # the link hands on what a loop carries, which stays as it is
    resumes: bool = False  # no more than a suggestion that the result take up the operand's split

    @property
    def is_link(self) -> bool:
        return self.target_nest is not None

    def tensors(self) -> list[tuple[Value, list[Use]]]:
        if self.factors is None:
            return []
        uses = (*self.factors.operands, *self.factors.results)
        return [
            (value, each) for value, each in zip((*self.node.inputs, *self.node.outputs), uses, strict=True) if each
        ]

    def operand_tilings(self, assignment: Assignment) -> Sequence[Tiling | None]:
        if self.factors is None:
            return [Tiling.whole(value.rank) for value in self.node.inputs]
        return self.factors.operand_tilings(self.node, assignment, self.meter.mesh)

    @property
    def passes_through(self) -> bool:
        rule = self.factors.rule if self.factors else None
        return rule is not None and not rule.reduce and not rule.special and rule.flops is None


def ties_of(analysis: Analysis, function: Function, outputs: Mapping[str, Value], meter: Meter) -> Iterator[Tie]:
    def links(
        name: str, sources: Sequence[Value], targets: Sequence[Value], nest: Nest, target: Nest, carries: bool = False
    ) -> Iterator[Tie]:
        for pair in zip(sources, targets, strict=True):
            node = Node(name, "Identity", [pair[0]], outputs=[pair[1]])
            yield Tie(node, _link_factors(node), meter, nest, target, carries)

    def walk(nodes: Sequence[Node], nest: Nest) -> Iterator[Tie]:
        for node in nodes:
            if not node.regions:
                yield Tie(node, analysis.factors.get(node), meter, nest)
                factors = analysis.factors.get(node)
                yield from _beside_table(node, factors, meter) if factors else _resumptions(node, meter)
                continue
            nests = [(*nest, Region(node, runs * runs_of(nest))) for runs in expected_runs(node, meter)]
            yield from _mapped(analysis.maps[node], meter) if node in analysis.maps else ()
            if node.is_loop:
                (condition, body), (testing, running) = node.regions, nests
                yield from links(node.name, node.inputs, body.args, nest, running)
                yield from links(node.name, body.args, condition.args, running, testing, carries=True)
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
    changing = [dim for dim, (a, b) in enumerate(zip(source.dims, target.dims, strict=True)) if a != b]
    entries = replaced(labels(source), {0: Resized(0, target.dims[0])} if target.count else {})
    whole = [dim for dim in changing if dim or not target.count]
    return bind(Rule([entries], [entries], whole=whole, copies=True), link)


def _resumptions(node: Node, meter: Meter) -> Iterator[Tie]:
    """Slicing is free, so the ops after a fallback need not run whole too."""
    for operand, result in itertools.product(node.inputs[:2], node.outputs):
        pairs = enumerate(zip(operand.dims, result.dims, strict=False))
        shared = [dim for dim, (before, after) in pairs if before == after]
        if shared and not {operand.dtype, result.dtype} & HANDLES:
            link = Node(node.name, node.op, [operand], outputs=[result])
            entries = (
                [dim if dim in shared else Whole(size) for dim, size in enumerate(v.dims)] for v in (operand, result)
            )
            rule = Rule([next(entries)], [next(entries)])
            yield Tie(link, bind(rule, link), meter, resumes=True)


def _beside_table(node: Node, factors: Factors, meter: Meter) -> Iterator[Tie]:
    """Where indices mostly point into the block of their own position, each device is to look up its own."""
    if factors.rule.stays_home and has(node, Trait.PICKS) and not has(node, Trait.INTERNAL):
        yield _by_rows(node, node.inputs[0], node.outputs[0], meter)


def _mapped(found: Map, meter: Meter) -> Iterator[Tie]:
    """Each device can run the turns of its own rows, so the results are split as the operands are."""
    for rows, stack in itertools.product(found.sources.values(), found.stacks):
        yield _by_rows(found.loop, rows, stack.outputs[0], meter)


def _by_rows(node: Node, operand: Value, result: Value, meter: Meter) -> Tie:
    link = Node(node.name, node.op, [operand], outputs=[result])
    before, after = (replaced([*map(Whole, each.dims)], {0: Resized(0, each.dims[0])}) for each in (operand, result))
    return Tie(link, bind(Rule([before], [after]), link), meter, resumes=True)
