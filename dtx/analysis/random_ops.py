"""Which stateful random ops give the original's numbers, and which validation can have draw the same in both models."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable

from dtx.analysis.dataflow import edges_of, reach
from dtx.ir import Model, Node, Value
from dtx.rules import Trait, has
from dtx.rules.inference.loops import is_counted
from dtx.tf.ops.random_ops import DRAW, MATCHED, PER_FETCH, STREAM, UNMATCHED, is_seeded

_COMPILED = "XLA ignores the seeds, in the original too"
_SHARED = (
    "the original can draw from one stream of numbers in several places, and here each has its own"
)
_RACING = (
    "iterations of a loop that overlap draw in no fixed order in the original, and in their own order here. "
    "Export the loop with parallel_iterations=1"
)
_REFETCHED = (
    "inside a function call, the original can start a new stream for each choice of fetched outputs, and here all "
    "share one. Fetch the same outputs in every call"
)


def _draws(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.effect and has(node, Trait.RANDOM)]


def match_seeded_ops(model: Model) -> None:
    """Mark the seeded ops that give the original's numbers, and say of the others why they may not.

    Call this before shapes are folded, since a draw may wait for the last iteration only by way of its shape.
    """
    nodes = model.nodes
    seeded = [node for node in _draws(nodes) if is_seeded(node.attrs)]
    streams = defaultdict(list)
    for node in seeded:
        streams[node.attrs.pop(STREAM, node)].append(node)
    reasons = {node: _RACING for loop in nodes if loop.is_loop for node in _racing(loop, {*seeded})}
    reasons |= {
        node: _SHARED for sharers in streams.values() if len(sharers) > 1 for node in sharers
    }
    reasons |= {node: _COMPILED for node in seeded if node.compiled}
    for node in seeded:
        if node.attrs.pop(
            PER_FETCH, False
        ):  # It earns the warning, yet stays matched for calls that fetch the same.
            node.attrs[UNMATCHED] = _REFETCHED
        node.attrs |= {UNMATCHED: reasons[node]} if node in reasons else {MATCHED: True}


def _racing(loop: Node, seeded: Container[Node]) -> list[Node]:
    """The seeded ops that can start in one iteration before they have run in the last."""
    condition, body = loop.regions
    inner = [node for region in loop.regions for node in region.walk()]
    draws = [node for node in inner if node in seeded]
    if not draws or loop.attrs.get("parallel_iterations") == 1:
        return []
    edges = list(edges_of(inner))

    def waits(draw: Node) -> bool:
        drawn = reach(draw.outputs, edges)
        carried = [at for at, result in enumerate(body.results) if result in drawn]
        later = reach((region.args[at] for region in loop.regions for at in carried), edges)
        return condition.results[0] in drawn | later or not later.isdisjoint(draw.inputs)

    return [draw for draw in draws if not waits(draw)]


def drop_unsafe_keys(model: Model) -> None:
    """A repeated draw gives the same numbers in every turn of a loop, and so must not be what ends one."""
    nodes, unsafe = model.nodes, set()
    for loop in (node for node in nodes if node.is_loop and not is_counted(node)):
        inner = [node for region in loop.regions for node in region.walk()]
        edges = list(edges_of([loop, *inner])) if _draws(inner) else []
        test = loop.regions[0].results[0]
        unsafe |= {
            node.attrs.get(DRAW) for node in _draws(inner) if test in reach(node.outputs, edges)
        }
    for node in _draws(nodes):
        if (
            node.attrs.get(DRAW) in unsafe
        ):  # A function's draws have one key, wherever it is called.
            node.attrs.pop(DRAW, None)


def random_values(model: Model) -> dict[Value, bool]:
    """The tensors and variables that a stateful random op feeds, and whether all those ops can be repeated."""
    return _fed_by_draws(model, lambda node: DRAW in node.attrs)


def seeded_values(model: Model) -> set[Value]:
    """Those of them that have the original's numbers as they are."""
    fed = _fed_by_draws(model, lambda node: MATCHED in node.attrs)
    return {value for value, is_matched in fed.items() if is_matched}


def _fed_by_draws(model: Model, is_known: Callable[[Node], bool]) -> dict[Value, bool]:
    draws = _draws(nodes := model.nodes)
    edges = list(edges_of(nodes)) if draws else []
    lost = reach((value for node in draws if not is_known(node) for value in node.outputs), edges)
    return {
        value: value not in lost
        for value in reach((value for node in draws for value in node.outputs), edges)
    }
