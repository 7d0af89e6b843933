"""Variables that are added to a model, and that sum up what a call does: how often a place runs, and at what sizes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dtx.analysis.derivation import Derivation
from dtx.emit.opdefs import type_op
from dtx.ir import DType, Effect, Function, Graph, Model, Node, Value, Weight, constant_node, dims

_SCOPE = "dtx_tally"


@dataclass
class Tallies:
    """The names of one signature's variables. Each holds a count of runs, and then the sums of some numbers."""

    loops: dict[str, list[str]]  # one before the loop, and one in its body
    branches: dict[str, dict[str, str]]  # each side's
    shapes: dict[str, tuple[str, list[int | None]]]  # with the sizes that are static
    numbers: dict[str, str]  # an amount, or an integer
    vectors: dict[str, str]  # of integers
    names: set[str]


def add_tallies(model: Model, function: Function, derivation: Derivation) -> Tallies:
    """`derivation` is of another copy of the function, since analysis changes a graph. Names tie the two."""
    tallies, earlier = Tallies({}, {}, {}, {}, {}, set()), len(model.weights)
    loops = {node.name for node, turns in derivation.loops.items() if not turns.is_exact}
    branches = {node.name for node in derivation.branches}
    unknowns = {value.name: (value, symbol.kind) for symbol, value in derivation.unknowns.items()}

    def measured(values: list[Value], compiled: bool) -> list[Node]:
        nodes = []
        for value in (value for value in values if value.name in unknowns):
            (known, kind), tally = unknowns[value.name], _Tally(model, compiled)
            if kind == "element":
                count = dims.evaluate(dims.product(known.dims), {})
                (tallies.vectors if known.rank else tallies.numbers)[value.name] = tally.add(
                    value, count
                )
            elif known not in derivation.amounts:
                shape = tally.op("Shape", value, out_type=DType.int64)
                tallies.shapes[value.name] = tally.add(shape, known.rank), dims.static(known.dims)
            elif value.dtype == DType.variant:
                tallies.numbers[value.name] = tally.add(tally.op("TensorListLength", value), 1)
            elif value not in function.graph.args:  # Those have samples.
                tallies.numbers[value.name] = tally.add(
                    tally.op("Size", value, out_type=DType.int64), 1
                )
            nodes += tally.nodes
        return nodes

    def counted(region: Graph, compiled: bool) -> str:
        name = (tally := _Tally(model, compiled)).add()
        region.nodes[:0] = tally.nodes
        return name

    def visit(graph: Graph, compiled: bool) -> None:
        nodes = measured(graph.args, compiled)
        for node in graph.nodes:
            for region in node.regions:
                visit(region, node.compiled)
            if node.name in loops:
                entries = (tally := _Tally(model, node.compiled)).add()
                tallies.loops[node.name] = [entries, counted(node.regions[1], node.compiled)]
                nodes += tally.nodes
            elif node.name in branches:
                sides = enumerate(node.regions)
                tallies.branches[node.name] = {
                    node.region_name(at): counted(side, node.compiled) for at, side in sides
                }
            nodes += [node, *measured(node.outputs, node.compiled)]
        graph.nodes = nodes

    visit(function.graph, False)
    tallies.names = {weight.name for weight in model.weights[earlier:]}
    return tallies


class _Tally:
    """One variable, and the nodes that add to it."""

    def __init__(self, model: Model, compiled: bool) -> None:
        self._model, self._compiled, self._name = model, compiled, f"{_SCOPE}_{len(model.weights)}"
        self.nodes: list[Node] = []

    def op(self, op: str, *operands: Value, **attrs: Any) -> Value:
        typed, dtypes = type_op(op, [value.dtype for value in operands], attrs)
        self.nodes.append(
            Node(f"{self._name}/{op}", op, list(operands), typed, compiled=self._compiled)
        )
        return self.nodes[-1].add_output(dtypes[0])

    def _constant(self, name: str, value: Any) -> Value:
        self.nodes.append(
            constant_node(f"{self._name}/{name}", np.array(value, np.int64), DType.int64)
        )
        return self.nodes[-1].outputs[0]

    def add(self, sizes: Value | None = None, count: int = 0) -> str:
        """Returns the variable's name."""
        handle = Value(
            self._name, DType.resource, (count + 1,), held=DType.int64, declared=(count + 1,)
        )
        self._model.weights.append(
            Weight((self._name,), handle, self._name, array=np.zeros(count + 1, np.int64))
        )
        step = self._constant("one", [1])
        if sizes is not None:
            sizes = self.op(
                "Reshape",
                self.op("Cast", sizes, DstT=DType.int64),
                self._constant("count", [count]),
            )
            step = self.op("ConcatV2", step, sizes, self._constant("axis", 0))
        update = Node(
            f"{self._name}/add", "AssignAddVariableOp", [handle, step], {"dtype": DType.int64}
        )
        update.effect, update.compiled = Effect.WRITES, self._compiled
        self.nodes.append(update)
        return self._name
