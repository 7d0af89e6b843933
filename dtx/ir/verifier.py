"""The invariants that hold for every graph between two passes. A violation is a bug in dtx."""

from collections.abc import Iterable

from dtx.ir.dtypes import DType
from dtx.ir.graph import Graph, Node, Value


class Malformed(Exception):
    """A pass or a rule has produced something that later code cannot rely on."""


def require(holds: object, node: Node | None, expectation: str) -> None:
    if not holds:
        where = f"{node.name} ({node.op})" if node else "the boundary"
        raise Malformed(f"at {where}: {expectation}")


class Definitions:
    """Checks SSA form: a value is defined once, before its uses, and in a scope that they see."""

    def __init__(self) -> None:
        self.visible: set[Value] = set()
        self._seen: set[Value] = set()

    def define(self, values: Iterable[Value], node: Node | None) -> None:
        for value in values:
            require(value not in self._seen, node, f"{value.name} is defined twice, or after a use")
            self._seen.add(value)
            self.visible.add(value)

    def use(self, values: Iterable[Value], node: Node | None) -> None:
        for value in values:
            # The handles of the model's variables and tables are defined outside the graph.
            if value.dtype == DType.resource and value not in self._seen:
                self.define([value], node)
            require(value in self.visible, node, f"{value.name} is used where it is not defined")


def verify_graph(
    graph: Graph, owner: Node | None = None, around: Definitions | None = None
) -> None:
    """Raise Malformed if the graph breaks an invariant. `owner` and `around` are for regions."""
    definitions = around or Definitions()
    definitions.define(graph.args, owner)
    for node in graph.nodes:
        definitions.use(node.inputs, node)
        for region in node.regions:
            verify_graph(region, node, definitions)
        definitions.define(node.outputs, node)
        is_producer = all(value.producer is node for value in node.outputs)
        require(is_producer, node, "its results name another producer")
        _verify_arity(node)
    definitions.use(graph.results, owner)
    definitions.visible.difference_update(graph.args, *(node.outputs for node in graph.nodes))


def _verify_arity(node: Node) -> None:
    """A loop carries as many values as it has results, and each branch returns as many."""
    if node.is_loop:
        condition, body = node.regions
        require(len(condition.results) == 1, node, "its condition must have one result")
        lists = [node.inputs, condition.args, body.args, body.results]
    else:
        lists = [region.results for region in node.regions]
    matches = all(len(values) == len(node.outputs) for values in lists)
    require(matches, node, "its regions must match its results in number")
