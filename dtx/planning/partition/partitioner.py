"""The `partition` pass: turns a function's graph and its shardings into one SPMD Program.

Shardings only say where each tensor should lie. This pass makes that explicit, so that later steps
can count costs and emit code. It visits the ops in order. For each, it chooses how to split the
work, adds the collectives that bring the operands into the shardings that this choice needs, and
adds a step that computes on each device's blocks. A result keeps the sharding in which its op
leaves it, perhaps with a reduction pending, until a user needs another.

Before, with `x` split by columns and `w` by rows over the axis `model`:

    y = MatMul(x, w)
    z = Relu(y)

After:

    %0 = MatMul(x, w)           # partial sums, pending over model
    %1 = AllReduce[model](%0)
    %2 = Relu(%1)
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from dtx.analysis.analysis import Analysis
from dtx.errors import ModelError
from dtx.ir import DType, Function, Graph, Node, Value, dims, traversal
from dtx.ir.dims import Anchor
from dtx.planning.cost.timing import expected_runs
from dtx.planning.partition.accumulators import Accumulators, partial_sharding
from dtx.planning.partition.cheap_ops import CheapOps
from dtx.planning.partition.expander import Alternative, ExpandedOp, Expander, Site
from dtx.planning.partition.fallback import (
    Fallback,
    FallbackExpander,
    has_single_device_resource,
    replicate,
)
from dtx.planning.partition.maps import find_sharded_maps
from dtx.planning.partition.policies import Usage, must_stay_unsplit
from dtx.planning.partition.recomputation import Recomputer
from dtx.planning.partition.reductions import is_reduce_scatter
from dtx.planning.partition.sharded_updates import is_elementwise_update, update_through_copies
from dtx.planning.resolve.placements import Placements
from dtx.planning.shardings import Shardings
from dtx.rules import Trait, has
from dtx.rules.factors import Factors
from dtx.sharding import BlockIndices, CostModel, IndexRun, Sharding, axes_of
from dtx.sharding.tensor_sharding import even_range
from dtx.spmd import (
    Branch,
    Check,
    Compute,
    Loop,
    Program,
    ProgramBuilder,
    Sharded,
    Step,
    with_sharding,
)
from dtx.spmd.instrumentation import after_program_pass


@dataclass
class Partitioned:
    """The Program of one function, and how it relates to the function's graph."""

    program: Program
    held: dict[Value, Sharded]  # each tensor of the graph, as its op leaves it or as it is pinned
    needed: set[Sharded]  # the tensors that something reads
    # The tensor from which devices read a symbol, by the symbol's anchor and kind.
    anchors: dict[tuple[Anchor, str], Sharded]
    fallbacks: list[Fallback]
    # For each op with a conflict, the alternatives considered.
    alternatives: dict[Node, list[Alternative]]
    expanded: dict[Step, ExpandedOp]  # by the steps that give the ops' results


class Partitioner:
    """Partitions one function. `run` may be called only once."""

    def __init__(
        self,
        analysis: Analysis,
        shardings: Shardings,
        pins: Container[Value],
        placements: Placements,
        cost_model: CostModel,
        decomposed: Container[Node] = (),
        has_tiles: bool = False,
    ) -> None:
        """The ops in `decomposed` become simpler ones even if they are not split."""
        self._analysis = analysis
        self._decomposed = decomposed
        self._has_tiles = has_tiles
        self._shardings = shardings
        self._pins = pins
        self._placements = placements
        self._builder = ProgramBuilder(cost_model)
        self._expander = Expander(self._builder)
        self._fallback = FallbackExpander(self._builder)
        self._held = {
            value: with_sharding(value, shardings.of(value)) for value in analysis.model.shared
        }
        self._anchors: dict[tuple[Anchor, str], Sharded] = {}
        self._shared_reads: dict[Value, Sharded] = {}  # by the variable's handle
        # For each loop, by position, the sharding of each variable that carries a pending sum.
        self._partial_sums: dict[Node, dict[int, Sharding]] = {}

    def run(
        self, function: Function, outputs: Mapping[str, Value], external: Shardings
    ) -> Partitioned:
        """`external` has the shardings in which the caller passes inputs and receives outputs."""
        builder = self._builder
        program = builder.program
        graph = function.graph
        self._usage = Usage(graph, self._pins)
        fixed = (self._pins, self._placements.values)
        factors, users = self._analysis.factors, self._usage.users
        self._accumulators = Accumulators(users, factors, *fixed)
        cheap_ops = CheapOps(factors, builder.cost_model, *fixed)
        # A loop over tiles takes its own wide halo, and must find the ops on their blocks.
        self._recomputer = Recomputer(
            builder, self._expander, cheap_ops, users, computes_ranges=not self._has_tiles
        )
        self._sharded_maps = find_sharded_maps(
            graph, self._analysis.maps, self._shardings, self._placements.nodes, builder
        )

        builder.node = Node("inputs", "Input", [])
        program.args = [with_sharding(value, external.of(value)) for value in graph.args]
        args = [
            builder.relayout(arg, self._shardings.of(value))
            for value, arg in zip(graph.args, program.args, strict=True)
        ]
        self._partition_graph(graph, args)
        for (key, output), result in zip(outputs.items(), graph.results, strict=True):
            builder.node = result.producer or Node(key, "Output", [])
            delivered = builder.relayout(self._held[result], external.of(output))
            program.results.append(self._with_even_blocks(delivered))

        needed = set(self._anchors.values())
        program.remove_dead_steps(needed)
        after_program_pass("partition", function.name, program, builder.cost_model)
        expanded = self._expander.expanded
        return Partitioned(
            program=program,
            held=self._recomputer.as_computed(self._held, needed),
            needed=needed,
            anchors=self._anchors,
            fallbacks=self._fallback.fallbacks,
            alternatives=self._expander.alternatives,
            expanded={step: expanded[step] for step in program.steps if step in expanded},
        )

    def _with_even_blocks(self, output: Sharded) -> Sharded:
        """Realigns a split count, whose blocks depend on data, to the even blocks of an output."""
        needs = {}
        for dim, (size, splits) in enumerate(zip(output.dims, output.sharding.dims, strict=True)):
            axes = axes_of(splits)
            if axes and dims.count_of(size):
                ways = self._builder.mesh.ways(axes)
                runs = [IndexRun.between(*even_range(size, ways, block)) for block in range(ways)]
                needs[dim] = BlockIndices(axes, tuple((run,) for run in runs))
        return self._builder.exchange(output, needs, "Realign") if needs else output

    def _partition_graph(self, graph: Graph, args: Sequence[Sharded]) -> None:
        for value, arg in zip(graph.args, args, strict=True):
            self._define(value, arg)
        for node in graph.nodes:
            self._builder.node = node
            if node.requirements:
                check = Check(tuple(node.requirements))
                self._builder.add(Compute(node, [], [], check, may_fail=True))
            for value, result in zip(node.outputs, self._partition_node(node), strict=True):
                self._define(value, result)

    def _partition_node(self, node: Node) -> Sequence[Sharded]:
        if node.regions:
            self._prepare_control_flow(node)
        if sharded_map := self._sharded_maps.get(node):
            return sharded_map.partition(node, self._held, self._partition_op, self._build_loop)
        if not node.regions:
            return self._partition_op(node, [self._held[value] for value in node.inputs])
        step = self._build_loop(node) if node.is_loop else self._build_branch(node)
        return self._builder.add(step).outputs

    def _define(self, value: Value, held: Sharded) -> None:
        """Records how the devices hold a tensor of the graph, after any relayout that is due."""
        held.locality = value.locality or held.locality
        if "size" in value.anchored:
            self._anchors[value, "size"] = held
        if value.count and value.producer:
            operand_rows = [operand.dims[0] for operand in value.producer.inputs if operand.rank]
            self._builder.note_count(value.dims[0], held, operand_rows)
        if self._usage.is_resharded_at_once(value, is_pending=bool(held.sharding.pending)):
            held = self._relayout_now(value, held)
        if value in self._placements.values:
            held = self._unsplit_along_placed_axes(value, held)
        if "element" in value.anchored:
            self._anchors[value, "element"] = replicate(self._builder, held)
        self._held[value] = held

    def _relayout_now(self, value: Value, held: Sharded) -> Sharded:
        wanted = self._shardings.of(value)
        if has(value.producer, Trait.REDUCES) and not is_reduce_scatter(held.sharding, wanted):
            held = self._builder.relayout(held, held.sharding.reduced)
        if value in self._pins:
            return self._builder.pin(held, wanted)
        return self._builder.relayout(held, wanted)

    def _unsplit_along_placed_axes(self, value: Value, held: Sharded) -> Sharded:
        """A tensor that is placed at one index of an axis cannot be split or pending over it."""
        placed_axes = self._placements.values[value].keys()
        if placed_axes.isdisjoint((*held.sharding.axes, *held.sharding.pending)):
            return held
        wanted = self._shardings.of(value)
        if not placed_axes.isdisjoint(wanted.axes):
            wanted = Sharding.replicated(held.rank)
        return self._builder.pin(held, wanted)

    def _partition_op(self, node: Node, operands: list[Sharded]) -> Sequence[Sharded]:
        factors = self._analysis.factors.get(node)
        if factors is None or has_single_device_resource(operands):
            reason = self._analysis.fallbacks.get(node, "it runs once")
            return self._fallback.run(node, operands, reason)
        if factors.rule.is_identity:
            return [operands[0]]
        site = self._site(node, factors, operands)
        if node.effect and not self._expander.fits_variables(site):
            if is_elementwise_update(site):
                return update_through_copies(self._builder, self._expander, site)
            reason = "it cannot work on its variables as they are split"
            return self._fallback.run(node, operands, reason)
        if self._usage.is_read_once(node):
            return [self._shared_read(site)]
        if self._expander.gathers(site):
            fallback = Fallback(node, _why_replicated(node), sharded=True, has_rule=True)
            self._fallback.fallbacks.append(fallback)
        return self._recomputer.expand(site)

    def _site(self, node: Node, factors: Factors, operands: Sequence[Sharded]) -> Site:
        after_reduction = {
            position: self._shardings.of(node.inputs[position])
            for position, operand in enumerate(operands)
            if operand.sharding.pending
        }
        site = Site(
            node,
            factors,
            dict(enumerate(operands)),
            result_shardings=[self._shardings.of(value) for value in node.outputs],
            operand_shardings=after_reduction,
            forbidden_axes=self._forbidden_axes(node),
            must_decompose=node in self._decomposed,
        )
        if factors.rule.routed and node.outputs:
            # Looked-up rows that are pooled next are cheaper to move after the pooling.
            site.shrinkage = self._usage.shrinkage(
                node.outputs[0], self._analysis.factors, self._builder.cost_model
            )
        return site

    def _forbidden_axes(self, node: Node) -> set[str]:
        """The axes over which an op cannot be split, because it is placed at one index of them."""
        placements = self._placements
        if node not in placements.nodes:
            return set()
        # The op that slices an expert out of a split weight works on its own device's block.
        if not placements.experts.isdisjoint(node.outputs):
            return set()
        forbidden = set(placements.nodes[node])
        variables = [value for value in node.inputs if value.dtype == DType.resource]
        # An op on a split variable has to run wherever the variable's blocks are.
        for variable in variables:
            forbidden.difference_update(self._held[variable].sharding.axes)
        for variable in variables:
            forbidden.update(placements.values.get(variable, ()))
        return forbidden

    def _shared_read(self, site: Site) -> Sharded:
        """The one read of a variable that never changes. It goes outside all loops and branches."""
        handle = site.node.inputs[0]
        if handle not in self._shared_reads:
            with self._builder.region() as read:
                self._shared_reads[handle] = self._expander.expand(site)[0]
            for step in read.steps:
                self._builder.add(step, outermost=True)
        return self._shared_reads[handle]

    def _prepare_control_flow(self, node: Node) -> None:
        """Finishes the pending reductions that a loop or a branch uses, lest they repeat inside."""
        if any(value.dtype == DType.resource for value in node.outputs):
            raise ModelError(
                f"{node.name} picks among variables or tables at run time, which dtx cannot follow"
            )
        for value in traversal.used_values(node):
            held = self._held.get(value)
            only_enters = value in node.inputs and self._usage.users.count(value) == 1
            if held is not None and held.sharding.pending and not only_enters:
                self._held[value] = self._builder.relayout(held, self._shardings.of(value))

    def _build_branch(self, node: Node) -> Branch:
        index = replicate(self._builder, self._held[node.inputs[0]])
        shardings = [self._branch_result_sharding(value) for value in node.outputs]
        sides = [self._partition_region(node, side, (), shardings) for side in node.regions]
        results = [
            with_sharding(value, sharding)
            for value, sharding in zip(node.outputs, shardings, strict=True)
        ]
        return Branch(node, [index], results, effect=node.effect, regions=sides)

    def _branch_result_sharding(self, value: Value) -> Sharding:
        """A size that differs between the sides is measured on the result, before any split."""
        sharding = self._shardings.of(value)
        for dim, size in enumerate(value.dims):
            if must_stay_unsplit(value, size):
                sharding = sharding.with_dim(dim, ())
        return sharding

    def _build_loop(self, node: Node) -> Loop:
        if node not in self._partial_sums:
            # Whether an accumulator's terms are pending shows only once the body is partitioned. If
            # they are, it is partitioned again, which replaces what is recorded for each node.
            self._partial_sums[node] = {}
            held, fallbacks = dict(self._held), len(self._fallback.fallbacks)
            loop = self._build_loop(node)
            self._partial_sums[node] = self._find_partial_sums(node)
            if not self._partial_sums[node]:
                return loop
            self._held.clear()
            self._held.update(held)
            del self._fallback.fallbacks[fallbacks:]

        condition, body = node.regions
        carried = [
            self._partial_sums[node].get(position) or self._shardings.of(value)
            for position, value in enumerate(body.args)
        ]
        operands = self._cross_region_edge(node.inputs, carried)
        predicate = Sharding.replicated(condition.results[0].rank)
        regions = [
            self._partition_region(node, condition, carried, [predicate]),
            self._partition_region(node, body, carried, carried),
        ]
        # The model may declare the rank of a result whose rank is unknown inside the loop.
        results = [
            with_sharding(
                value, Sharding.replicated(value.rank) if sharding.is_replicated else sharding
            )
            for value, sharding in zip(node.outputs, carried, strict=True)
        ]
        return Loop(node, operands, results, effect=node.effect, regions=regions)

    def _find_partial_sums(self, loop: Node) -> dict[int, Sharding]:
        """The accumulators of a partitioned loop whose terms are reduced in every iteration."""
        _, iterations = expected_runs(loop, self._builder.cost_model)
        if loop in self._builder.cost_model.region_runs and iterations <= 1:
            return {}
        found = {}
        for position, chain in self._accumulators.of(loop).items():
            carried = self._shardings.of(loop.regions[1].args[position])
            terms = []
            for node, at in chain:
                if node.is_loop:
                    terms.append(self._partial_sums[node].get(at, carried))
                else:
                    others = (*node.inputs[:at], *node.inputs[at + 1 :])
                    terms += [self._held[term].sharding for term in others]
            if sharding := partial_sharding(carried, terms):
                found[position] = sharding
        return found

    def _partition_region(
        self,
        node: Node,
        region: Graph,
        arg_shardings: Sequence[Sharding],
        result_shardings: Sequence[Sharding],
    ) -> Program:
        args = [
            with_sharding(value, sharding)
            for value, sharding in zip(region.args, arg_shardings, strict=True)
        ]
        with self._builder.region(args, repeats=node.is_loop) as program:
            self._partition_graph(region, args)
            self._builder.node = node
            program.results = self._cross_region_edge(region.results, result_shardings)
        return program

    def _cross_region_edge(
        self, values: Sequence[Value], shardings: Sequence[Sharding]
    ) -> list[Sharded]:
        """Brings tensors into the shardings of the loop variables or results that they become."""
        converted = []
        for value, sharding in zip(values, shardings, strict=True):
            if sharding.pending:
                converted.append(self._builder.as_partial(self._held[value], sharding))
            elif sharding.axes:
                converted.append(self._builder.relayout(self._held[value], sharding))
            else:
                # The rank may be unknown across the edge, so the tensor's own is used.
                converted.append(replicate(self._builder, self._held[value]))
        return converted


def _why_replicated(node: Node) -> str:
    if has(node, Trait.SHAPE_ONLY):
        return "its rule is shape only"
    return "it cannot be split as its operands are"
