"""Lists the constraints between the shardings of a function's tensors.

Propagation and the search both work on this flat list, and not on the nested graph. It has three
kinds of entry:

- An op. Its `Factors`, which are its rule's labels with this node's sizes, say which dimensions of
  its operands and results are split alike.
- A link, which acts as an Identity across the edge of a loop, a branch or the function.
- A hint, which suggests that a result be split like an operand, though no rule demands that.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dtx.analysis.analysis import Analysis
from dtx.ir import HANDLES, Function, Node, Span, Value, dims
from dtx.planning.cost.timing import expected_runs
from dtx.rules import Trait, has
from dtx.rules.binding import bind
from dtx.rules.declaration import Dims, Entry, Resized, Rule, Unsplit
from dtx.rules.factors import DimFactors, Factors
from dtx.rules.helpers.operands import labels, replaced
from dtx.sharding import CostModel, Sharding
from dtx.spmd import Assignment


@dataclass(frozen=True, eq=False)
class RegionRuns:
    """The condition or the body of a loop, or one side of a branch."""

    owner: Node  # the loop or the branch
    runs: float  # how often it runs in one call of the function

    @property
    def repeats(self) -> bool:
        return self.owner.is_loop


Nest = tuple[RegionRuns, ...]  # the regions that enclose an op, the outermost first


def runs_of(nest: Nest) -> float:
    """How often an op inside these regions runs in one call of the function."""
    return nest[-1].runs if nest else 1


@dataclass(eq=False)
class Constraint:
    """An op, a link or a hint. The node of a link or a hint is a stand-in, and in no graph."""

    node: Node
    factors: Factors | None  # None if the op runs replicated
    cost_model: CostModel
    nest: Nest = ()
    target_nest: Nest | None = None  # the regions around a link's result; None if it is no link
    # A link whose two ends are the same loop variable, and so must have the same sharding.
    carries: bool = False
    is_hint: bool = False  # a preference, which propagation may ignore

    @property
    def is_link(self) -> bool:
        return self.target_nest is not None

    @property
    def passes_through(self) -> bool:
        """Whether the op merely passes a sharding on, as an elementwise op or a transpose does."""
        if self.factors is None:
            return False
        rule = self.factors.rule
        is_one_flop_per_element = rule.flops is None
        return not rule.reduce and not rule.expand_if_split and is_one_flop_per_element

    def tensors(self) -> list[tuple[Value, list[DimFactors]]]:
        """The operands and results that have labelled dimensions, each with those dimensions."""
        if self.factors is None:
            return []
        values = (*self.node.inputs, *self.node.outputs)
        factors = (*self.factors.operands, *self.factors.results)
        return [
            (value, dim_factors)
            for value, dim_factors in zip(values, factors, strict=True)
            if dim_factors
        ]

    def operand_shardings(self, assignment: Assignment) -> Sequence[Sharding | None]:
        """The sharding that each operand needs under an assignment; None if it is not read."""
        if self.factors is None:
            return [Sharding.replicated(value.rank) for value in self.node.inputs]
        return self.factors.operand_shardings(self.node, assignment, self.cost_model.mesh)


def constraints_of(
    analysis: Analysis, function: Function, outputs: Mapping[str, Value], cost_model: CostModel
) -> list[Constraint]:
    """The constraints of a function, in the order in which its ops run."""
    collector = _Collector(analysis, cost_model)
    collector.add_nodes(function.graph.nodes, ())
    for (key, output), result in zip(outputs.items(), function.graph.results, strict=True):
        collector.add_links(key, [result], [output], nest=(), target_nest=())
    return collector.constraints


class _Collector:
    def __init__(self, analysis: Analysis, cost_model: CostModel) -> None:
        self._analysis = analysis
        self._cost_model = cost_model
        self.constraints: list[Constraint] = []

    def add_nodes(self, nodes: Sequence[Node], nest: Nest) -> None:
        for node in nodes:
            if not node.regions:
                self._add_op(node, nest)
            elif node.is_loop:
                self._add_loop(node, nest)
            else:
                self._add_branch(node, nest)

    def add_links(
        self,
        name: str,
        sources: Sequence[Value],
        targets: Sequence[Value],
        nest: Nest,
        target_nest: Nest,
        carries: bool = False,
    ) -> None:
        for source, target in zip(sources, targets, strict=True):
            link = Node(name, "Identity", [source], outputs=[target])
            self.constraints.append(
                Constraint(link, _link_factors(link), self._cost_model, nest, target_nest, carries)
            )

    def _add_op(self, node: Node, nest: Nest) -> None:
        factors = self._analysis.factors.get(node)
        self.constraints.append(Constraint(node, factors, self._cost_model, nest))
        if factors is None:
            self._add_hints_across_fallback(node)
        elif _is_local_lookup(node, factors):
            # The result follows the table, so that each device looks up its own rows.
            self._add_row_hint(node, node.inputs[0], node.outputs[0])

    def _add_loop(self, loop: Node, nest: Nest) -> None:
        condition, body = loop.regions
        in_condition, in_body = self._inner_nests(loop, nest)
        if map_fn := self._analysis.maps.get(loop):
            # Each device can run the iterations of its own rows, so results follow operands.
            for rows, stack in itertools.product(map_fn.sources.values(), map_fn.stacks):
                self._add_row_hint(loop, rows, stack.outputs[0])
        self.add_links(loop.name, loop.inputs, body.args, nest, in_body)
        self.add_links(loop.name, body.args, condition.args, in_body, in_condition, carries=True)
        self.add_nodes(condition.nodes, in_condition)
        self.add_nodes(body.nodes, in_body)
        self.add_links(loop.name, body.results, body.args, in_body, in_body)
        self.add_links(loop.name, body.args, loop.outputs, in_body, nest, carries=True)

    def _add_branch(self, branch: Node, nest: Nest) -> None:
        for side, in_side in zip(branch.regions, self._inner_nests(branch, nest), strict=True):
            self.add_nodes(side.nodes, in_side)
            self.add_links(branch.name, side.results, branch.outputs, in_side, nest)

    def _inner_nests(self, node: Node, nest: Nest) -> list[Nest]:
        """The nest inside each region of a loop or a branch."""
        return [
            (*nest, RegionRuns(node, runs * runs_of(nest)))
            for runs in expected_runs(node, self._cost_model)
        ]

    def _add_hints_across_fallback(self, node: Node) -> None:
        """Suggests that a fallback's results be split like its operands, where their sizes match.

        Slicing a replicated tensor is free, so the ops after a fallback need not run replicated.
        Only the first two operands are tried, since an op's data usually precedes its parameters.
        """
        for operand, result in itertools.product(node.inputs[:2], node.outputs):
            sizes = enumerate(zip(operand.dims, result.dims, strict=False))
            matching = [dim for dim, (before, after) in sizes if before == after]
            if matching and HANDLES.isdisjoint((operand.dtype, result.dtype)):
                rule = Rule([_label_dims(operand, matching)], [_label_dims(result, matching)])
                self._add_hint(node, operand, result, rule)

    def _add_row_hint(self, node: Node, operand: Value, result: Value) -> None:
        """Suggests that a result's first dimension be split like an operand's, of whatever size."""
        entries = _label_rows(result)
        rule = Rule([_label_rows(operand)], [entries])
        rows = operand.dims[0]
        per_row = dims.quotient(result.dims[0], rows)
        if per_row is not None and per_row not in (0, 1) and not dims.count_of(rows):
            # The results for one row stay together, as the crops of one image do.
            rule.results = [[rule.label_span(0, Span(rows, per_row)), *entries[1:]]]
        self._add_hint(node, operand, result, rule)

    def _add_hint(self, node: Node, operand: Value, result: Value, rule: Rule) -> None:
        hint = Node(node.name, node.op, [operand], outputs=[result])
        self.constraints.append(Constraint(hint, bind(rule, hint), self._cost_model, is_hint=True))


def _is_local_lookup(node: Node, factors: Factors) -> bool:
    """Whether the op is a gather whose indices mostly point into their own device's block."""
    return (
        factors.rule.indexes_locally and has(node, Trait.GATHERS) and not has(node, Trait.INTERNAL)
    )


def _label_dims(value: Value, labelled: Sequence[int]) -> Dims:
    """A rule's entries for a tensor of which only these dimensions may be split."""
    return [dim if dim in labelled else Unsplit(size) for dim, size in enumerate(value.dims)]


def _label_rows(value: Value) -> Dims:
    """A rule's entries for a tensor of which only the first dimension may be split."""
    return replaced([Unsplit(size) for size in value.dims], {0: Resized(0, value.dims[0])})


def _link_factors(link: Node) -> Factors | None:
    """The factors of a copy. A dimension whose size changes stays unsplit, unless it is a count."""
    (source,) = link.inputs
    (target,) = link.outputs
    if source.shape is None or target.shape is None:
        return None
    sizes = enumerate(zip(source.dims, target.dims, strict=True))
    unsplit = [dim for dim, (before, after) in sizes if before != after]
    resized: dict[int, Entry] = {}
    if target.count:
        resized = {0: Resized(0, target.dims[0])}
        unsplit = [dim for dim in unsplit if dim != 0]
    entries = replaced(labels(source), resized)
    return bind(Rule([entries], [entries], unsplit=unsplit, is_identity=True), link)
