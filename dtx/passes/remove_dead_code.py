"""Dead code elimination, including unused loop variables and branch results.

An op is live if an output needs it, if it has a side effect, or if it may fail: the expanded model
must fail where the original does. A tensor is also live if a live size is read from it at run time.

    a = Neg(x)
    b = Exp(x)      ->    b = Exp(x)
    return b              return b
"""

from collections.abc import Iterator
from typing import cast

from dtx.ir import Effect, Function, Graph, Node, Value
from dtx.ir.editing import drop_results, remove_nodes
from dtx.ir.traversal import reachable
from dtx.passes.context import PassContext


def remove_dead_code(function: Function, context: PassContext) -> None:
    graph = function.graph
    roots: list[Node | Value] = [node for node in graph.walk() if _must_run(node)]
    live = reachable([*roots, *graph.results], _Dependencies(graph).of)

    remove_nodes(graph, {node for node in graph.walk() if node not in live})
    for node in graph.walk():
        if node.regions:
            dead = {position for position, value in enumerate(node.outputs) if value not in live}
            drop_results(node, dead)


def _must_run(node: Node) -> bool:
    """A loop or a branch is no root: it is live only if something in it is."""
    if node.regions:
        return False
    return node.effect == Effect.WRITES or node.may_fail or bool(node.requirements)


class _Dependencies:
    """What each live node or value keeps alive."""

    def __init__(self, graph: Graph) -> None:
        self._parents: dict[Node, Node] = {}  # the loop or branch directly around each node
        # The loop or branch, and the position, of each of their results and region arguments.
        self._slots: dict[Value, tuple[Node, int]] = {}
        for node in graph.walk():
            for region in node.regions:
                self._parents |= dict.fromkeys(region.nodes, node)
                for values in (node.outputs, region.args):
                    self._slots |= {value: (node, at) for at, value in enumerate(values)}

    def of(self, item: Node | Value) -> Iterator[Node | Value]:
        return self._of_node(item) if isinstance(item, Node) else self._of_value(item)

    def _of_node(self, node: Node) -> Iterator[Node | Value]:
        # A live loop needs its condition. Each variable that it carries is live by itself.
        yield from node.regions[0].results if node.is_loop else node.inputs
        if node in self._parents:
            yield self._parents[node]
        if not node.regions:
            for value in node.outputs:
                yield from value.anchors()
        for requirement in node.requirements:
            for symbol in requirement.symbols():
                yield cast(Value, symbol.anchor)

    def _of_value(self, value: Value) -> Iterator[Node | Value]:
        if value not in self._slots:
            if value.producer is not None:
                yield value.producer
            return
        node, position = self._slots[value]
        yield node
        yield from value.anchors()
        if node.is_loop:
            body = node.regions[1]
            yield from (node.outputs[position], node.inputs[position], body.results[position])
        else:
            yield from (region.results[position] for region in node.regions)
