"""Remove assignments that store a variable's own value back into it.

Keras on JAX ends each call by assigning all its state what it has read. Such a model would count as
stateful, and its calls would run one at a time under a lock. An assignment stays if another op of
the same function really changes that variable.

    r = ReadVariableOp(w)
    AssignVariableOp(w, r)      ->    r = ReadVariableOp(w)
"""

from dtx.ir import Effect, Function, Node
from dtx.ir.traversal import source
from dtx.passes.context import PassContext
from dtx.rules import Trait, has


def drop_idle_assignments(function: Function, context: PassContext) -> None:
    graph = function.graph
    writers = [node for node in graph.walk() if node.effect == Effect.WRITES and not node.regions]
    changed = {value for node in writers if not _is_idle(node) for value in node.inputs}
    idle = {node for node in writers if _is_idle(node) and node.inputs[0] not in changed}
    # Only at the top level, which is where Keras puts them.
    graph.nodes = [node for node in graph.nodes if node not in idle]


def _is_idle(node: Node) -> bool:
    if not has(node, Trait.ASSIGNS_VARIABLE):
        return False
    read = source(node.inputs[1]).producer
    if read is None or not has(read, Trait.READS_VARIABLE):
        return False
    return read.inputs[0] is node.inputs[0]
