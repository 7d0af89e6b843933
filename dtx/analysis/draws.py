"""Which stateful random ops validation can have draw the same numbers in both models."""

from collections.abc import Iterable

from dtx.analysis.flow import edges_of, reach
from dtx.ir import Model, Node, Value
from dtx.rules import Trait, has
from dtx.rules.loops import is_counted
from dtx.tf.draws import DRAW


def _draws(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.effect and has(node, Trait.RANDOM)]


def drop_unsafe_keys(model: Model) -> None:
    """A repeated draw gives the same numbers in every turn of a loop, and so must not be what ends one."""
    nodes, unsafe = model.nodes, set()
    for loop in (node for node in nodes if node.is_loop and not is_counted(node)):
        inner = [node for region in loop.regions for node in region.walk()]
        edges = list(edges_of([loop, *inner])) if _draws(inner) else []
        test = loop.regions[0].results[0]
        unsafe |= {node.attrs.get(DRAW) for node in _draws(inner) if test in reach(node.outputs, edges)}
    for node in _draws(nodes):
        if node.attrs.get(DRAW) in unsafe:  # A function's draws have one key, wherever it is called.
            node.attrs.pop(DRAW, None)


def random_values(model: Model) -> dict[Value, bool]:
    """The tensors and variables that a stateful random op feeds, and whether all those ops can be repeated."""
    draws = _draws(nodes := model.nodes)
    edges = list(edges_of(nodes)) if draws else []
    lost = reach((value for node in draws if DRAW not in node.attrs for value in node.outputs), edges)
    return {value: value not in lost for value in reach((value for node in draws for value in node.outputs), edges)}
