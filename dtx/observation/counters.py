"""Instruments a model with counters for trip counts, branch frequencies and data-dependent sizes.

A counter is an int64 variable that holds a vector. Its first element counts how often it was
updated, and the others are the running sums of the numbers that it measures. If it measures any, a
second variable holds their maxima.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dtx.analysis.derivation import SizeFormulas
from dtx.emit.opdefs import type_op
from dtx.ir import DType, Effect, Function, Graph, Model, Node, Value, Weight, constant_node, dims

_SCOPE = "dtx_counter"


def maxima_of(counter: str) -> str:
    """The name of the variable with the largest numbers that a counter has measured."""
    return f"{counter}_maxima"


class LoopCounters(NamedTuple):
    entries: str  # counts before the loop
    iterations: str  # counts in its body
    trip_counts: str  # measures the iterations so far of each entry, so its maximum is the longest


class ShapeCounter(NamedTuple):
    name: str
    static_sizes: list[int | None]


@dataclass
class Counters:
    """The names of one signature's counters, by the name of the node or tensor that they watch."""

    loops: dict[str, LoopCounters] = field(default_factory=dict)
    # A branch has a counter in each region, by the region's name.
    branches: dict[str, dict[str, str]] = field(default_factory=dict)
    shapes: dict[str, ShapeCounter] = field(default_factory=dict)
    # For an integer scalar, a list's length, or the number of elements in a tensor of unknown rank.
    scalars: dict[str, str] = field(default_factory=dict)
    # For the elements of an integer tensor.
    vectors: dict[str, str] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # of all the above


def add_counters(model: Model, function: Function, derivation: SizeFormulas) -> Counters:
    """Add a counter for each number that `derivation` leaves unknown.

    `function` must not have been analysed, since analysis changes a graph. So `derivation` comes
    from another copy of it, and nodes and tensors are matched by name.
    """
    instrumenter = _Instrumenter(model, function, derivation)
    weights_before = len(model.weights)
    instrumenter.visit(function.graph, compiled=False)
    instrumenter.counters.names = {weight.name for weight in model.weights[weights_before:]}
    return instrumenter.counters


class _Instrumenter:
    def __init__(self, model: Model, function: Function, derivation: SizeFormulas) -> None:
        self.counters = Counters()
        self._model = model
        self._function = function
        self._derivation = derivation
        self._loops = {loop.name for loop, trips in derivation.loops.items() if not trips.is_exact}
        self._branches = {branch.name for branch in derivation.branches}
        self._unknowns = {
            value.name: (value, symbol.kind) for symbol, value in derivation.unknowns.items()
        }

    def visit(self, graph: Graph, compiled: bool) -> None:
        nodes = self._measure_unknowns(graph.args, compiled)
        for node in graph.nodes:
            for region in node.regions:
                self.visit(region, node.compiled)
            if node.name in self._loops:
                nodes += self._count_iterations(node)
            elif node.name in self._branches:
                self.counters.branches[node.name] = {
                    node.region_name(position): self._count_runs(region, node.compiled)
                    for position, region in enumerate(node.regions)
                }
            nodes.append(node)
            nodes += self._measure_unknowns(node.outputs, node.compiled)
        graph.nodes = nodes

    def _count_iterations(self, loop: Node) -> list[Node]:
        """Count a loop's entries and iterations. Returns the nodes to put before the loop."""
        condition, body = loop.regions
        entries = _CounterBuilder(self._model, loop.compiled)
        start = entries.constant("start", 0)
        entries.finish()
        iterations = self._count_runs(body, loop.compiled)

        # The loop carries one more tensor, which counts the iterations of this entry.
        trip_counts = _CounterBuilder(self._model, loop.compiled)
        for region in (condition, body):
            region.args.append(Value(f"{trip_counts.name}/so_far", DType.int64, (), declared=()))
        so_far = trip_counts.op("AddV2", body.args[-1], trip_counts.constant("step", 1))
        trip_counts.finish(so_far, 1)
        body.nodes += trip_counts.nodes
        body.results.append(so_far)
        loop.inputs.append(start)
        loop.add_output(DType.int64)
        self.counters.loops[loop.name] = LoopCounters(entries.name, iterations, trip_counts.name)
        return entries.nodes

    def _count_runs(self, region: Graph, compiled: bool) -> str:
        """Put a counter at the start of a region, and return its name."""
        counter = _CounterBuilder(self._model, compiled)
        counter.finish()
        region.nodes = [*counter.nodes, *region.nodes]
        return counter.name

    def _measure_unknowns(self, values: list[Value], compiled: bool) -> list[Node]:
        """The nodes that measure those of these tensors that have an unknown."""
        nodes = []
        for value in values:
            if value.name in self._unknowns:
                nodes += self._measure(value, compiled)
        return nodes

    def _measure(self, value: Value, compiled: bool) -> list[Node]:
        analysed, kind = self._unknowns[value.name]
        counter = _CounterBuilder(self._model, compiled)
        if kind == "element":
            counter.finish(value, dims.evaluate(dims.product(analysed.dims), {}))
            names = self.counters.vectors if analysed.rank else self.counters.scalars
            names[value.name] = counter.name
        elif analysed not in self._derivation.flat_sizes:
            counter.finish(counter.op("Shape", value, out_type=DType.int64), analysed.rank)
            static_sizes = dims.static(analysed.dims)
            self.counters.shapes[value.name] = ShapeCounter(counter.name, static_sizes)
        elif value.dtype == DType.variant:
            counter.finish(counter.op("TensorListLength", value), 1)
            self.counters.scalars[value.name] = counter.name
        elif value not in self._function.graph.args:  # An input's shape is recorded as a sample.
            counter.finish(counter.op("Size", value, out_type=DType.int64), 1)
            self.counters.scalars[value.name] = counter.name
        return counter.nodes


class _CounterBuilder:
    """Builds one counter's variable, and the nodes that add to it."""

    def __init__(self, model: Model, compiled: bool) -> None:
        self.name = f"{_SCOPE}_{len(model.weights)}"
        self.nodes: list[Node] = []
        self._model = model
        self._compiled = compiled

    def op(self, op: str, *operands: Value, **attrs: Any) -> Value:
        """Add an op with one result."""
        typed_attrs, dtypes = type_op(op, [value.dtype for value in operands], attrs)
        node = Node(f"{self.name}/{op}", op, list(operands), typed_attrs, compiled=self._compiled)
        self.nodes.append(node)
        return node.add_output(dtypes[0])

    def finish(self, numbers: Value | None = None, length: int = 0) -> None:
        """Add the variable to the model, and the update that adds 1 and `numbers` to it."""
        sums = self._variable(self.name, length + 1, initial=0)
        increment = self.constant("one", [1])
        if numbers is not None:
            as_int64 = self.op("Cast", numbers, DstT=DType.int64)
            flat = self.op("Reshape", as_int64, self.constant("count", [length]))
            increment = self.op("ConcatV2", increment, flat, self.constant("axis", 0))
            maxima = self._variable(maxima_of(self.name), length, initial=np.iinfo(np.int64).min)
            positions = self.constant("positions", range(length))
            self._update("ResourceScatterMax", [maxima, positions, flat], Tindices=DType.int64)
        self._update("AssignAddVariableOp", [sums, increment])

    def _variable(self, name: str, length: int, initial: int) -> Value:
        shape = (length,)
        handle = Value(name, DType.resource, shape, content_dtype=DType.int64, declared=shape)
        array = np.full(shape, initial, np.int64)
        self._model.weights.append(Weight((name,), handle, name, array=array))
        return handle

    def _update(self, op: str, operands: list[Value], **attrs: Any) -> None:
        attrs["dtype"] = DType.int64
        name = f"{self.name}/{op}"
        self.nodes.append(
            Node(name, op, operands, attrs, effect=Effect.WRITES, compiled=self._compiled)
        )

    def constant(self, name: str, elements: Any) -> Value:
        node = constant_node(f"{self.name}/{name}", np.array(elements, np.int64), DType.int64)
        self.nodes.append(node)
        return node.outputs[0]
