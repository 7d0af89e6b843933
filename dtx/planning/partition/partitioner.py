"""Turning a graph and its layouts into the program that all devices run."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dtx.analysis.analysis import Analysis
from dtx.errors import ModelError
from dtx.ir import DType, Function, Graph, Node, Value, dims, traversal
from dtx.ir.dims import Anchor
from dtx.planning.layouts import Shardings
from dtx.planning.partition.expander import Expander, Option, Site
from dtx.planning.partition.fallback import Fallback, FallbackExpander
from dtx.planning.partition.maps import ShardedMap, map_axes
from dtx.planning.partition.policies import Usage
from dtx.planning.partition.reductions import produces_directly
from dtx.planning.resolve.placements import Placements
from dtx.rules import Trait, has
from dtx.sharding import CostModel, Need, Run, Sharding, axes_of
from dtx.sharding.tensor_sharding import even_range
from dtx.spmd import Branch, Builder, Check, Compute, Loop, Program, Sharded, held_as
from dtx.spmd.instrumentation import after_program_pass


@dataclass
class Partitioned:
    program: Program
    held: dict[Value, Sharded]  # each tensor of the model, as its op leaves it or as it is pinned
    needed: set[Sharded]  # those that something reads
    anchors: dict[tuple[Anchor, str], Sharded]  # where the devices read each kind of symbol
    fallbacks: list[Fallback]
    options: dict[Node, list[Option]]  # the conflicts, and how each was settled


class Partitioner:
    def __init__(
        self,
        analysis: Analysis,
        layouts: Shardings,
        pins: Container[Value],
        placements: Placements,
        cost_model: CostModel,
    ) -> None:
        self._analysis, self._layouts, self._pins, self._placements = (
            analysis,
            layouts,
            pins,
            placements,
        )
        self._builder = Builder(cost_model)
        self._expander = Expander(self._builder)
        self._whole = FallbackExpander(self._builder)
        self._held = {value: held_as(value, layouts.of(value)) for value in analysis.model.shared}
        self._anchors: dict[tuple[Anchor, str], Sharded] = {}
        self._reads: dict[Value, Sharded] = {}

    def run(self, function: Function, outputs: Mapping[str, Value], ends: Shardings) -> Partitioned:
        """`ends` has the layouts in which the caller gives the inputs and gets the outputs."""
        graph, program = function.graph, self._builder.program
        self._usage = Usage(graph, self._pins)
        self._apart = {node: each for each in self._maps_apart(graph) for node in each.nodes}
        self._builder.node = Node("inputs", "Input", [])
        program.args = [held_as(value, ends.of(value)) for value in graph.args]
        pairs = zip(graph.args, program.args, strict=True)
        self._graph(
            graph, [self._builder.relayout(held, self._layouts.of(value)) for value, held in pairs]
        )
        for (key, output), result in zip(outputs.items(), graph.results, strict=True):
            self._builder.node = result.producer or Node(key, "Output", [])
            program.results.append(
                self._evened(self._builder.relayout(self._held[result], ends.of(output)))
            )
        needed = {*self._anchors.values()}
        program.remove_dead_steps(needed)
        after_program_pass("partition", function.name, program, self._builder.cost_model)
        return Partitioned(
            program,
            self._held,
            needed,
            self._anchors,
            self._whole.fallbacks,
            self._expander.options,
        )

    def _maps_apart(self, graph: Graph) -> Iterator[ShardedMap]:
        inside: set[Node] = set()
        for loop in reversed([node for node in graph.walk() if node in self._analysis.maps]):
            found, used = self._analysis.maps[loop], traversal.used_values(loop)
            axes = map_axes(found, self._layouts)
            nodes = {node for region in loop.regions for node in region.walk()}
            apart = ShardedMap(found, axes, self._builder)
            is_placed = not {*nodes, *apart.nodes}.isdisjoint(
                self._placements.nodes
            )  # Each device needs its own lists.
            if axes and loop not in inside and not self._whole.is_solitary(used) and not is_placed:
                inside |= nodes
                yield apart

    def _evened(self, output: Sharded) -> Sharded:
        """An output's blocks follow the block rule, which those of a count do not."""
        needs = {}
        for dim, (size, axes) in enumerate(
            zip(output.dims, map(axes_of, output.sharding.dims), strict=True)
        ):
            if axes and dims.count_of(size):
                ways = self._builder.mesh.ways(axes)
                needs[dim] = Need(
                    axes, tuple((Run.between(*even_range(size, ways, at)),) for at in range(ways))
                )
        return self._builder.exchange(output, needs, "Realign") if needs else output

    def _graph(self, graph: Graph, args: Sequence[Sharded] = ()) -> None:
        for value, held in zip(graph.args, args, strict=True):
            self._define(value, held)
        for node in graph.nodes:
            self._builder.node = node
            if node.requirements:
                self._builder.add(
                    Compute(node, [], [], Check(tuple(node.requirements)), fails=True)
                )
            results = self._control(node) if node.regions else self._op(node)
            for value, held in zip(node.outputs, results, strict=True):
                self._define(value, held)

    def _define(self, value: Value, held: Sharded) -> None:
        builder, asked = self._builder, self._layouts.of(value)
        held.locality = value.locality or held.locality
        if "size" in value.anchored:
            self._anchors[value, "size"] = held
        if value.count and value.producer:
            builder.note_count(
                value.dims[0],
                held,
                (size for each in value.producer.inputs for size in each.dims[:1]),
            )
        if self._usage.is_relaid_at_once(value, bool(held.sharding.pending)):
            if has(value.producer, Trait.REDUCES) and not produces_directly(held.sharding, asked):
                held = builder.relayout(held, held.sharding.reduced)
            held = (builder.pin if value in self._pins else builder.relayout)(held, asked)
        if not {*held.sharding.axes, *held.sharding.pending}.isdisjoint(
            axes := self._placements.values.get(value, ())
        ):
            held = builder.pin(
                held, asked if {*asked.axes}.isdisjoint(axes) else Sharding.replicated(held.rank)
            )
        if "element" in value.anchored:
            self._anchors[value, "element"] = builder.relayout(held, Sharding.replicated(held.rank))
        self._held[value] = held

    def _op(self, node: Node) -> Sequence[Sharded]:
        operands = {at: self._held[value] for at, value in enumerate(node.inputs)}
        factors = self._analysis.factors.get(node)
        if apart := self._apart.get(node):
            if result := apart.at_border(node, self._held):
                return [result]
            operands[1] = apart.iterations(node)
        if factors is None or self._whole.is_solitary(operands.values()):
            return self._whole.run(
                node, list(operands.values()), self._analysis.fallbacks.get(node, "it runs once")
            )
        if factors.rule.copies:
            return [operands[0]]
        views = {
            at: self._layouts.of(node.inputs[at])
            for at, held in operands.items()
            if held.sharding.pending
        }
        site = Site(
            node, factors, operands, [self._layouts.of(value) for value in node.outputs], views
        )
        site.barred = self._barred(node)
        if (
            factors.rule.routed and node.outputs
        ):  # Rows that are pooled next are cheaper to move afterwards.
            site.shrinkage = self._usage.shrinkage(
                node.outputs[0], self._analysis.factors, self._builder.cost_model
            )
        if node.effect and not self._expander.fits_variables(site):
            return self._whole.run(
                node, list(operands.values()), "it cannot work on its variables as they are split"
            )
        if self._usage.is_read_once(node):
            return [self._read_once(site)]
        if self._expander.gathers(site):
            self._whole.fallbacks.append(
                Fallback(node, _why_whole(node), sharded=True, has_rule=True)
            )
        return self._expander.expand(site)

    def _barred(self, node: Node) -> set[str]:
        """An expert is cut from its own device's block, and a split variable is worked on where its blocks are."""
        placements = self._placements
        if node not in placements.nodes or not placements.experts.isdisjoint(node.outputs):
            return set()
        variables = [value for value in node.inputs if value.dtype == DType.resource]
        split = {axis for value in variables for axis in self._held[value].sharding.axes}
        return ({*placements.nodes[node]} - split).union(
            *(placements.values.get(value, ()) for value in variables)
        )

    def _read_once(self, site: Site) -> Sharded:
        handle = site.node.inputs[0]
        if handle not in self._reads:
            with self._builder.region() as read:
                self._reads[handle] = self._expander.expand(site)[0]
            for step in read.steps:
                self._builder.add(step, outermost=True)
        return self._reads[handle]

    def _control(self, node: Node) -> Sequence[Sharded]:
        builder = self._builder
        if any(value.dtype == DType.resource for value in node.outputs):
            raise ModelError(
                f"{node.name} picks among variables or tables at run time, which dtx cannot follow"
            )
        for value in traversal.used_values(node):
            if (
                value in self._held and self._held[value].sharding.pending
            ):  # Else it might be reduced in every turn.
                self._held[value] = builder.relayout(self._held[value], self._layouts.of(value))
        if apart := self._apart.get(node):
            with apart.inside(self._held):
                return builder.add(apart.share_out(self._loop(node))).outputs
        return builder.add(self._loop(node) if node.is_loop else self._branch(node)).outputs

    def _branch(self, node: Node) -> Branch:
        index = self._whole_value(node.inputs[0])
        shardings = [_measurable(value, self._layouts.of(value)) for value in node.outputs]
        programs = [self._region(node, region, (), shardings) for region in node.regions]
        results = [
            held_as(value, sharding)
            for value, sharding in zip(node.outputs, shardings, strict=True)
        ]
        return Branch(node, [index], results, effect=node.effect, regions=programs)

    def _loop(self, node: Node) -> Loop:
        condition, body = node.regions
        shardings = [self._layouts.of(value) for value in body.args]
        operands = [
            self._deliver(value, sharding)
            for value, sharding in zip(node.inputs, shardings, strict=True)
        ]
        programs = [
            self._region(
                node, condition, shardings, [Sharding.replicated(condition.results[0].rank)]
            ),
            self._region(node, body, shardings, shardings),
        ]
        # The export may state the rank of a result that is not known inside the loop.
        pairs = zip(node.outputs, shardings, strict=True)
        results = [
            held_as(value, sharding if sharding.axes else Sharding.replicated(value.rank))
            for value, sharding in pairs
        ]
        return Loop(node, operands, results, effect=node.effect, regions=programs)

    def _region(
        self, node: Node, region: Graph, given: Sequence[Sharding], asked: Sequence[Sharding]
    ) -> Program:
        args = [
            held_as(value, sharding) for value, sharding in zip(region.args, given, strict=True)
        ]
        with self._builder.region(args, repeats=node.is_loop) as program:
            self._graph(region, args)
            self._builder.node = node
            program.results = [
                self._deliver(value, sharding)
                for value, sharding in zip(region.results, asked, strict=True)
            ]
        return program

    def _deliver(self, value: Value, sharding: Sharding) -> Sharded:
        """`sharding` is that of a loop's or a branch's result, whose rank may be unknown."""
        return (
            self._builder.relayout(self._held[value], sharding)
            if sharding.axes
            else self._whole_value(value)
        )

    def _whole_value(self, value: Value) -> Sharded:
        held = self._held[value]
        return self._builder.relayout(held, Sharding.replicated(held.rank))


def _measurable(value: Value, sharding: Sharding) -> Sharding:
    """Devices learn a size that differs between branches from their own copy of the result, so a pin must wait,
    unless that is a count.
    """
    for dim, size in enumerate(value.dims):
        if any(each.anchor is value and not each.count for each in dims.symbols([size])):
            sharding = sharding.with_dim(dim, ())
    return sharding


def _why_whole(node: Node) -> str:
    return (
        "its rule is shape only"
        if has(node, Trait.SHAPE_ONLY)
        else "it cannot be split as its operands are"
    )
