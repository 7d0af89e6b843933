"""Finds which ops run when a caller fetches only some of a signature's outputs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from dtx.ir import Effect, Function, Node
from dtx.rules import Trait, has
from dtx.tf.ops.random_ops import is_seeded

# For each node's name, the keys of the outputs whose fetch runs the node.
NeededBy = Mapping[str, frozenset[str]]


def needed_by(function: Function, nodes_for_output: Callable[[str], Collection[Node]]) -> NeededBy:
    """Map each node to the outputs that need it, if the choice of outputs decides side effects.

    `nodes_behind(key)` gives the nodes that TensorFlow would run for an output. Outputs that cause
    the same side effects are treated as one. If all outputs cause the same, as in any TF2 export,
    the result is empty.
    """
    effectful = [node for node in function.graph.walk() if has_side_effect(node)]
    if not effectful or len(function.output_keys) < 2:
        return {}
    nodes_by_key = {key: nodes_for_output(key) for key in function.output_keys}
    keys_by_effects: dict[frozenset[Node], set[str]] = defaultdict(set)
    for key, nodes in nodes_by_key.items():
        effects = frozenset(node for node in effectful if node in nodes)
        keys_by_effects[effects].add(key)
    if len(keys_by_effects) < 2:
        return {}
    keys_by_name: dict[str, frozenset[str]] = defaultdict(frozenset)
    for keys in keys_by_effects.values():
        for name in {node.name for key in keys for node in nodes_by_key[key]}:
            keys_by_name[name] |= keys
    return dict(keys_by_name)


def outputs_needing(node: Node, known: NeededBy) -> frozenset[str]:
    """The keys of the outputs that need this node.

    A node that a pass has added is named `origin/name`, and is needed wherever its origin is.
    """
    name = node.name
    while name and name not in known:
        name = name.rpartition("/")[0]
    return known.get(name, frozenset())


def has_side_effect(node: Node) -> bool:
    """Whether an op changes state. A seeded random op does: it advances its stream of numbers."""
    if has(node, Trait.RANDOM):
        return bool(node.effect) and is_seeded(node.attrs)
    return node.effect == Effect.WRITES and not node.regions and not has(node, Trait.CHECKS)
