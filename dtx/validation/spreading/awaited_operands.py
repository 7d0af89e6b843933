"""Makes inlined code wait for the same operands as in a session, so that the same updates run.

A session prunes what the fetched outputs do not need, updates included. Grappler differs twice:

- In a session a call needs all its operands. An inlined call needs only those that it uses.
- A session lowers While, If and Case ops, which then need only the operands that they use. Grappler
  first gives each a control edge from every operand (`AddStrictInputSemantics`).
"""

import re
from typing import Any

from dtx.ir import DType
from dtx.tf.conventions import control_edges, data_edges

CONTROL_FLOW_OPS = ("While", "StatelessWhile", "If", "StatelessIf", "Case", "StatelessCase")

_GATE = "/dtx_control_inputs"
# The NoOp that all ops of a lowered loop's body or condition wait for.
_START_OF_ITERATION = re.compile(r"Func/.*/(body|cond)/_\d+/input_control_node/_\d+")
# What puts those ops in the loop's frame: the body's pivot, or the Merge of a loop variable.
_PIVOT = re.compile(r"\^.*/(?:loop_body_control|merge)/_(\d+)")


def add_control_inputs(graph: Any) -> None:
    """Before Grappler: say with control edges what each call, loop and branch waits for."""
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        for node in list(nodes):
            if node.op.endswith("PartitionedCall"):
                _await_operands(nodes, node)
            elif node.op in CONTROL_FLOW_OPS and data_edges(node):
                _gate_control_inputs(nodes, node)


def drop_grapplers_control_inputs(graph: Any) -> None:
    """After Grappler: take out the edges that it gave to loops and branches."""
    for node in graph.node:
        kept = [edge for edge in control_edges(node) if edge.endswith(_GATE)]
        if _START_OF_ITERATION.fullmatch(node.name):
            pivots = [match for edge in node.input if (match := _PIVOT.fullmatch(edge))]
            kept = [match[0] for match in sorted(pivots, key=lambda match: int(match[1]))[:1]]
        if kept:
            node.input[:] = [*data_edges(node), *kept]


def _await_operands(nodes: Any, call: Any) -> None:
    """The edges start at copies, since one from a loop would wait for all of the loop's results."""
    types = call.attr["Tin"].list.type
    for position, (operand, dtype) in enumerate(zip(data_edges(call), types, strict=True)):
        if dtype != DType.resource.value:
            name = f"{call.name}/dtx_operand_{position}"
            call.input.append(_add_identity(nodes, name, [operand], dtype))


def _gate_control_inputs(nodes: Any, node: Any) -> None:
    """Pass an op's own control inputs through one node, to tell them from Grappler's.

    That node takes the first operand, which is always needed: the predicate, or the loop's counter.
    """
    operands = data_edges(node)
    if node.op.endswith("While"):
        dtype = node.attr["T"].list.type[0]
    else:
        dtype = node.attr["Tcond"].type if node.op.endswith("If") else DType.int32.value
    inputs = [operands[0], *control_edges(node)]
    node.input[:] = [*operands, _add_identity(nodes, node.name + _GATE, inputs, dtype)]


def _add_identity(nodes: Any, name: str, inputs: list[str], dtype: int) -> str:
    """Returns a control edge from the new node."""
    nodes.add(name=name, op="Identity", input=inputs).attr["T"].type = dtype
    return f"^{name}"
