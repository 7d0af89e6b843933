"""TODO"""

from dtx.ir import Effect, Function, Node
from dtx.ir.traversal import source
from dtx.passes.context import PassContext
from dtx.rules import Trait, has


def drop_idle_assignments(function: Function, context: PassContext) -> None:
    """Keras on JAX ends each call by assigning all its state what it read. Calls would take turns for nothing."""
    graph = function.graph

    def is_idle(node: Node) -> bool:
        read = source(node.inputs[1]).producer if has(node, Trait.ASSIGNS) else None
        return (
            read is not None
            and has(read, Trait.READS_VARIABLE)
            and read.inputs[0] is node.inputs[0]
        )

    writers = [node for node in graph.walk() if node.effect == Effect.WRITES and not node.regions]
    changed = {value for node in writers if not is_idle(node) for value in node.inputs}
    idle = {node for node in writers if is_idle(node) and node.inputs[0] not in changed}
    graph.nodes = [node for node in graph.nodes if node not in idle]
