"""Let a loop or a branch use an outer value directly, where it only passes that value through.

TensorFlow's functional `While` takes every weight as a loop variable. As a captured value, a weight
keeps one layout and one identity, so later passes can see that the loop does not change it. Copies
of resource handles are removed for the same reason.

    y, w2 = While(x, w)                      y = While(x)
      body(a, b)                      ->       body(a)
        return MatMul(a, b), b                   return MatMul(a, w)
"""

from dtx.ir import DType, Function, Graph, Node, Value
from dtx.ir.editing import drop_results, replace_uses
from dtx.ir.traversal import source
from dtx.passes.context import PassContext


def capture_invariants(function: Function, context: PassContext) -> None:
    graph = function.graph
    invariants = _Invariants(graph)
    for node in graph.walk():
        if node.is_loop:
            invariants.capture_in_loop(node)
        elif node.regions:
            invariants.capture_in_branch(node)

    handle_copies = {}
    for node in graph.walk():
        if node.is_copy:
            original = invariants.origin(node.outputs[0])
            if original.dtype == DType.resource:
                handle_copies[node.outputs[0]] = original
    replace_uses(graph, invariants.replacements | handle_copies)


class _Invariants:
    """Collects the values that stand for an outer one."""

    def __init__(self, graph: Graph) -> None:
        self.replacements: dict[Value, Value] = {}
        self._defined_in = {
            value: region
            for region in graph.graphs()
            for node in region.nodes
            for value in node.outputs
        }

    def origin(self, value: Value) -> Value:
        """What a value is a copy of, through the invariants found so far."""
        value = source(value)
        while value in self.replacements:
            value = source(self.replacements[value])
        return value

    def capture_in_loop(self, loop: Node) -> None:
        condition, body = loop.regions
        unchanged = {
            position
            for position, arg in enumerate(body.args)
            if self.origin(body.results[position]) is arg
        }
        for position in unchanged:
            for values in (condition.args, body.args, loop.outputs):
                self.replacements[values[position]] = loop.inputs[position]
        drop_results(loop, unchanged)

    def capture_in_branch(self, branch: Node) -> None:
        """Drop each result for which all sides return the same outer value."""
        passed_through = set()
        for position, result in enumerate(branch.outputs):
            origin, *others = {self.origin(region.results[position]) for region in branch.regions}
            if not others and self._defined_in.get(origin) not in branch.regions:
                self.replacements[result] = origin
                passed_through.add(position)
        drop_results(branch, passed_through)
