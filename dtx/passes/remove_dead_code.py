"""TODO"""

from collections.abc import Iterator
from typing import cast

from dtx.ir import Function
from dtx.ir.editing import drop_results
from dtx.ir.graph import Effect, Node, Value
from dtx.ir.traversal import reachable
from dtx.passes.context import PassContext


def remove_dead_code(function: Function, context: PassContext) -> None:
    """Drop what neither the results, a side effect nor a possible failure need, unused loop variables included."""
    graph = function.graph
    owners = {
        inner: node for node in graph.walk() for region in node.regions for inner in region.nodes
    }
    places = {
        value: (node, at)
        for node in graph.walk()
        if node.regions
        for values in (node.outputs, *(region.args for region in node.regions))
        for at, value in enumerate(values)
    }

    def needed(item: Node | Value) -> Iterator[Node | Value]:
        if isinstance(item, Node):
            yield from item.regions[0].results if item.is_loop else item.inputs
            yield from [owners[item]] if item in owners else []
            yield from (
                []
                if item.regions
                else (anchor for value in item.outputs for anchor in value.anchors())
            )
            yield from (
                cast(Value, symbol.anchor)
                for each in item.requirements
                for symbol in each.symbols()
            )
        elif item in places:
            node, at = places[item]
            yield node
            yield from item.anchors()
            if node.is_loop:
                yield from (node.outputs[at], node.inputs[at], node.regions[1].results[at])
            else:
                yield from (region.results[at] for region in node.regions)
        elif item.producer is not None:
            yield item.producer

    ops = (node for node in graph.walk() if not node.regions)
    roots: list[Node | Value] = [
        op for op in ops if op.effect == Effect.WRITES or op.may_fail or op.requirements
    ]
    live = reachable([*roots, *graph.results], needed)
    for each in graph.graphs():
        each.nodes = [node for node in each.nodes if node in live]
        for node in each.nodes:
            if node.regions:
                drop_results(
                    node, {at for at, value in enumerate(node.outputs) if value not in live}
                )
