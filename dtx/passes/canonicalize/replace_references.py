"""Rewrite TF1 reference variables as resource variables, so that later passes know only one kind.

An op that uses a reference as a value gets an explicit read, and an op that changes it becomes its
`Resource*` form. A copy such as `w/read` shares the variable's memory in TF1. So an op that waits
for a change, and then uses a copy that was made before it, reads the variable again.

    w2 = AssignAdd(w, one)          AssignAddVariableOp(w, one)
    y = Mul(x, w2)            ->    y = Mul(x, ReadVariableOp(w))
"""

from collections import defaultdict
from typing import TypeAlias

from dtx.errors import ModelError
from dtx.ir import Function, Graph, Node, Value
from dtx.ir.editing import read_node
from dtx.ir.traversal import source, used_values
from dtx.passes.context import PassContext

# An attribute that the importer sets: how many of a node's first operands are references.
REFERENCES = "_references"

_Variables: TypeAlias = frozenset[Value]  # their handles


def replace_references(function: Function, context: PassContext) -> None:
    graph = function.graph
    handles = context.reference_variables
    if handles or any(REFERENCES in node.attrs for node in graph.walk()):
        _Rewriter(handles).rewrite(graph, frozenset())


class _Rewriter:
    def __init__(self, handles: set[Value]) -> None:
        # The variable behind each reference. An assignment's result is a reference too.
        self._references = {handle: handle for handle in handles}
        # The variable behind each copy of a reference.
        self._copies: dict[Value, Value] = {}
        # The variables that each node changes, or whose changes it waits for.
        self._changed_by: dict[Node | None, _Variables] = defaultdict(frozenset)

    def rewrite(self, graph: Graph, changed_outside: _Variables) -> None:
        """`changed_outside` are the variables whose changes the whole region waits for."""
        nodes: list[Node] = []
        for node in graph.nodes:
            awaited = [*(value.producer for value in used_values(node)), *node.controls]
            changed_before = changed_outside.union(*(self._changed_by[each] for each in awaited))
            self._changed_by[node] = changed_before | self._written_in(node)
            self._rewrite_node(node, changed_before, nodes)
            for region in node.regions:
                # In a loop, each iteration comes after the changes of the one before.
                self.rewrite(region, self._changed_by[node] if node.is_loop else changed_before)
            nodes.append(node)

        changed = changed_outside.union(*(self._changed_by[node] for node in graph.nodes))
        graph.results = [
            self._as_value(value, value.name.replace(":", "_"), changed, nodes)
            for value in graph.results
        ]
        graph.nodes = nodes

    def _written_in(self, node: Node) -> set[Value]:
        """The variables that a node changes, in its regions too."""
        written = (
            source(value)
            for inner in node.walk()
            for value in inner.inputs[: inner.attrs.get(REFERENCES, 0)]
        )
        return {self._references[value] for value in written if value in self._references}

    def _rewrite_node(self, node: Node, changed: _Variables, nodes: list[Node]) -> None:
        count = node.attrs.pop(REFERENCES, 0)
        references = node.inputs[:count]
        if any(value not in self._references for value in references):
            raise ModelError(
                f"{node.name} ({node.op}) changes TF1 state that is not a variable. Export the "
                "model again after tf.compat.v1.enable_resource_variables(), with the V2 form of "
                "this op."
            )
        if node.is_copy:
            operand = node.inputs[0]
            variable = self._references.get(operand) or self._copies.get(operand)
            if variable:
                self._copies[node.outputs[0]] = variable

        handles = [self._references[value] for value in references]
        values = [self._as_value(value, node.name, changed, nodes) for value in node.inputs[count:]]
        node.inputs = handles + values
        if handles:
            returns_reference = node.op not in ("IsVariableInitialized", "CountUpTo")
            _make_resource_op(node)
            if returns_reference:
                self._references[node.outputs.pop()] = handles[0]

    def _as_value(self, value: Value, user: str, changed: _Variables, nodes: list[Node]) -> Value:
        """For a reference or an outdated copy, append a read to `nodes` and return its result."""
        is_outdated = self._copies.get(value) in changed
        handle = self._copies[value] if is_outdated else self._references.get(value)
        if handle is None:
            return value
        read = read_node(f"{user}/read_{len(nodes)}", handle)
        nodes.append(read)
        return read.outputs[0]


def _make_resource_op(node: Node) -> None:
    """Give an op on a reference the name and the attributes of its form for resource variables."""
    if node.op == "IsVariableInitialized":
        node.op = "VarIsInitializedOp"
        node.attrs = {}
    elif node.op.startswith("Assign"):
        node.op = f"{node.op}VariableOp"
        node.attrs = {"dtype": node.attrs["T"]}
    elif node.op.startswith("Scatter") and not node.op.startswith("ScatterNd"):
        node.op = f"Resource{node.op}"
        node.attrs = {"dtype": node.attrs["T"], "Tindices": node.attrs["Tindices"]}
    else:
        node.op = f"Resource{node.op}"
