"""What holds of every graph between two passes. A graph that breaks it shows a bug in dtx."""

from collections.abc import Iterable

from dtx.ir.dtypes import DType
from dtx.ir.graph import Graph, Node, Value


class Malformed(Exception):
    """A pass has left a graph or a program in a form that the next cannot rely on."""


def require(holds: object, node: Node | None, expectation: str) -> None:
    if not holds:
        raise Malformed(
            f"at {f'{node.name} ({node.op})' if node else 'the boundary'}: {expectation}"
        )


class Definitions:
    """Holds each value to being defined once, before its uses, and in their region or one around it."""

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
            if (
                value.dtype == DType.resource and value not in self._seen
            ):  # one of the model's variables or tables
                self._seen.add(value)
                self.visible.add(value)
            require(value in self.visible, node, f"{value.name} is used where it is not defined")


def verify_graph(
    graph: Graph, owner: Node | None = None, around: Definitions | None = None
) -> None:
    known = around or Definitions()
    known.define(graph.args, owner)
    for node in graph.nodes:
        known.use(node.inputs, node)
        for region in node.regions:
            verify_graph(region, node, known)
        known.define(node.outputs, node)
        require(
            all(value.producer is node for value in node.outputs),
            node,
            "its results name another producer",
        )
        alike = [region.results for region in node.regions]
        if node.is_loop:
            condition, body = node.regions
            require(len(condition.results) == 1, node, "its condition must have one result")
            alike = [node.inputs, condition.args, body.args, body.results]
        for values in alike:
            require(
                len(values) == len(node.outputs),
                node,
                "its regions must match its results in number",
            )
    known.use(graph.results, owner)
    known.visible.difference_update(graph.args, *(node.outputs for node in graph.nodes))
