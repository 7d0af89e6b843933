"""Editing a graph: finding a value's users, building nodes, and putting them in place."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dtx.ir.dtypes import DType
from dtx.ir.graph import Effect, Graph, Node, Value, constant_node


class Use(NamedTuple):
    """One operand of one node."""

    node: Node
    position: int


class Users:
    """Where each value of a graph is used, in its regions too. Later edits are not tracked."""

    def __init__(self, graph: Graph) -> None:
        self._uses: dict[Value, list[Use]] = defaultdict(list)
        for node in graph.walk():
            for position, value in enumerate(node.inputs):
                self._uses[value].append(Use(node, position))
        self._returns = Counter(value for region in graph.graphs() for value in region.results)

    def uses(self, value: Value) -> Sequence[Use]:
        """The operands that are this value, in the order in which their nodes run."""
        return self._uses.get(value, ())

    def of(self, value: Value) -> list[Node]:
        """The nodes that take this value. One that takes it twice is listed twice."""
        return [use.node for use in self.uses(value)]

    def is_returned(self, value: Value) -> bool:
        """Whether it is a result of the graph, or of a region."""
        return value in self._returns

    def count(self, value: Value) -> int:
        """How often it is an operand or a result."""
        return len(self.uses(value)) + self._returns[value]


class Builder:
    """Builds nodes that do some of the work of an existing node, their `origin`.

    Each is named `origin/name`, so that reports can trace it back to the model's own op. They
    collect in `nodes`, in the order in which they can run, until the caller puts them in a graph.
    """

    def __init__(self, origin: Node) -> None:
        self.origin = origin
        self.nodes: list[Node] = []

    def node(
        self,
        name: str,
        op: str,
        operands: Iterable[Value],
        attrs: Mapping[str, Any],
        *result_types: DType,
    ) -> Node:
        """A node with these results. It is compiled with XLA if the origin is."""
        node = Node(f"{self.origin.name}/{name}", op, list(operands), dict(attrs))
        node.compiled = self.origin.compiled
        for dtype in result_types:
            node.add_output(dtype)
        self.nodes.append(node)
        return node

    def value(
        self, name: str, op: str, operands: Iterable[Value], attrs: Mapping[str, Any], dtype: DType
    ) -> Value:
        """The one result of a new node."""
        return self.node(name, op, operands, attrs, dtype).outputs[0]

    def constant(self, name: str, elements: ArrayLike, dtype: DType = DType.int32) -> Value:
        node = constant_node(f"{self.origin.name}/{name}", np.array(elements, dtype.numpy), dtype)
        node.compiled = self.origin.compiled
        self.nodes.append(node)
        return node.outputs[0]


def mutate(node: Node, op: str, operands: Iterable[Value], attrs: Mapping[str, Any]) -> None:
    """Turn a node into another op. It keeps its name and its results, and so its users."""
    node.op = op
    node.inputs = list(operands)
    node.attrs = dict(attrs)


def set_results(node: Node, results: Iterable[Value]) -> None:
    """Make a node the producer of these values. Their users need no change."""
    node.outputs = list(results)
    for value in node.outputs:
        value.producer = node


def producer_of(
    value: Value, op: str, operands: Iterable[Value], attrs: Mapping[str, Any], like: Node
) -> Node:
    """A new node that takes over an existing value and its name. It is compiled if `like` is."""
    name = value.name.replace(":", "_")
    node = Node(name, op, list(operands), dict(attrs), compiled=like.compiled)
    set_results(node, [value])
    return node


def replace_nodes(graph: Graph, replace: Callable[[Node], Sequence[Node] | None]) -> bool:
    """Put `replace(node)` in the place of each node, in regions too. None keeps the node.

    A graph is rewritten before the regions in it. Returns whether any node was replaced.
    """
    changed = False
    for region in graph.graphs():
        nodes: list[Node] = []
        for node in region.nodes:
            replacement = replace(node)
            changed |= replacement is not None
            nodes += [node] if replacement is None else replacement
        region.nodes = nodes
    return changed


def insert_before(graph: Graph, anchor: Node, nodes: Iterable[Node]) -> None:
    """`anchor` must be one of the graph's own nodes, and not in one of its regions."""
    position = graph.nodes.index(anchor)
    graph.nodes[position:position] = nodes


def remove_nodes(graph: Graph, removed: Container[Node]) -> None:
    for region in graph.graphs():
        region.nodes = [node for node in region.nodes if node not in removed]


def replace_uses(graph: Graph, replacements: Mapping[Value, Value]) -> None:
    """Make every user of a key use its value. A value may itself be a key."""
    if not replacements:
        return

    def final(value: Value) -> Value:
        while value in replacements:
            value = replacements[value]
        return value

    for region in graph.graphs():
        region.results = [final(value) for value in region.results]
        for node in region.nodes:
            node.inputs = [final(value) for value in node.inputs]


def drop_results(node: Node, positions: Container[int]) -> None:
    """Remove these results of a branch, or these variables of a loop."""

    def kept(values: list[Value]) -> list[Value]:
        return [value for position, value in enumerate(values) if position not in positions]

    node.outputs = kept(node.outputs)
    if node.is_loop:
        condition, body = node.regions
        node.inputs = kept(node.inputs)
        condition.args = kept(condition.args)
        body.args = kept(body.args)
        body.results = kept(body.results)
    else:
        for region in node.regions:
            region.results = kept(region.results)


def read_node(name: str, handle: Value) -> Node:
    """A node that reads the variable behind this handle."""
    assert handle.content_dtype is not None
    node = Node(
        name, "ReadVariableOp", [handle], {"dtype": handle.content_dtype}, effect=Effect.READS
    )
    node.add_output(handle.content_dtype).declared = handle.declared
    return node
