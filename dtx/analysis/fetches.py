"""Which ops run when a caller fetches only some of a signature's outputs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from dtx.ir import Effect, Function, Node
from dtx.rules import Trait, has
from dtx.tf.ops.random_ops import is_seeded

NeededBy = Mapping[
    str, frozenset[str]
]  # for each node's name, the keys of the outputs for which it runs


def needed_by(function: Function, nodes_behind: Callable[[str], Collection[Node]]) -> NeededBy:
    """`nodes_behind` gives the nodes that TensorFlow would run for an output.

    Outputs with the same side effects are taken as one. If all have the same, as in any TF2 export, this is empty.
    """
    writers = [node for node in function.graph.walk() if has_side_effect(node)]
    if not writers or len(function.output_keys) < 2:
        return {}
    behind = {key: nodes_behind(key) for key in function.output_keys}
    classes: dict[frozenset[Node], set[str]] = defaultdict(set)
    for key, nodes in behind.items():
        classes[frozenset(node for node in writers if node in nodes)].add(key)
    if len(classes) < 2:
        return {}
    found: dict[str, frozenset[str]] = defaultdict(frozenset)
    for keys in classes.values():
        for name in {node.name for key in keys for node in behind[key]}:
            found[name] |= keys
    return dict(found)


def outputs_needing(node: Node, known: NeededBy) -> frozenset[str]:
    """A node that a rewrite has added is named below the one whose work it does."""
    name = node.name
    while name and name not in known:
        name = name.rpartition("/")[0]
    return known.get(name, frozenset())


def has_side_effect(node: Node) -> bool:
    """A seeded op moves on in its stream of numbers."""
    if has(node, Trait.RANDOM):
        return bool(node.effect) and is_seeded(node.attrs)
    return node.effect == Effect.WRITES and not node.regions and not has(node, Trait.CHECKS)
