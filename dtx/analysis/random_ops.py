"""Decides which stateful random ops can give the same numbers in the original and expanded models.

There are two ways. A seeded op is *matched* if it gives the original's numbers as it is. An op is
*repeatable* if it has a key, in the attribute `RANDOM_KEY`, with which validation can replace it by
the same stateless op in both models.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable

from dtx.analysis.dataflow import edges_of, reachable_values
from dtx.ir import Model, Node, Value
from dtx.rules import Trait, has
from dtx.rules.inference.loops import is_counted
from dtx.tf.ops.random_ops import (
    KERNEL_ID,
    KERNEL_PER_FETCH,
    MATCHES_ORIGINAL,
    MISMATCH_WARNING,
    RANDOM_KEY,
    is_seeded,
)

# The reasons why a seeded op may not give the original's numbers.
_COMPILED = "XLA ignores the seeds, in the original too"
_SHARED_STREAM = (
    "the original can draw from one stream of numbers in several places, and here each has its own"
)
_OVERLAPPING_ITERATIONS = (
    "iterations of a loop that overlap draw in no fixed order in the original, "
    "and in their own order here. Export the loop with parallel_iterations=1"
)
_STREAM_PER_FETCH = (
    "inside a function call, the original can start a new stream for each choice of fetched "
    "outputs, and here all share one. Fetch the same outputs in every call"
)


def match_seeded_ops(model: Model) -> None:
    """Mark each seeded op as `MATCHES_ORIGINAL`, or as `MISMATCH_WARNING` with the reason.

    Call this before shapes are folded. A random op in a loop may depend on the previous iteration
    only through its shape operand, and folding would hide that.
    """
    nodes = model.nodes
    seeded = [node for node in _stateful_random_ops(nodes) if is_seeded(node.attrs)]
    ops_by_stream = defaultdict(list)
    for node in seeded:
        stream = node.attrs.pop(KERNEL_ID, node)
        ops_by_stream[stream].append(node)

    # Where several reasons apply, the last one is reported.
    reasons: dict[Node, str] = {}
    for node in nodes:
        if node.is_loop:
            reasons |= dict.fromkeys(_racing_ops(node, set(seeded)), _OVERLAPPING_ITERATIONS)
    for ops in ops_by_stream.values():
        if len(ops) > 1:
            reasons |= dict.fromkeys(ops, _SHARED_STREAM)
    reasons |= {node: _COMPILED for node in seeded if node.compiled}

    for node in seeded:
        # Such an op gets a warning, but stays matched for calls that all fetch the same outputs.
        if node.attrs.pop(KERNEL_PER_FETCH, False):
            node.attrs[MISMATCH_WARNING] = _STREAM_PER_FETCH
        if node in reasons:
            node.attrs[MISMATCH_WARNING] = reasons[node]
        else:
            node.attrs[MATCHES_ORIGINAL] = True


def _racing_ops(loop: Node, seeded: Container[Node]) -> list[Node]:
    """The seeded ops that can start in one iteration before they have run in the previous one."""
    condition, body = loop.regions
    inner = _inner_nodes(loop)
    candidates = [node for node in inner if node in seeded]
    if not candidates or loop.attrs.get("parallel_iterations") == 1:
        return []
    edges = list(edges_of(inner))

    def waits_for_previous_iteration(op: Node) -> bool:
        in_this_iteration = reachable_values(op.outputs, edges)
        carried = [
            position for position, result in enumerate(body.results) if result in in_this_iteration
        ]
        next_args = (region.args[position] for region in loop.regions for position in carried)
        in_next_iteration = reachable_values(next_args, edges)
        feeds_predicate = condition.results[0] in in_this_iteration | in_next_iteration
        feeds_itself = not in_next_iteration.isdisjoint(op.inputs)
        return feeds_predicate or feeds_itself

    return [op for op in candidates if not waits_for_previous_iteration(op)]


def drop_loop_ending_random_keys(model: Model) -> None:
    """Take the key from each random op that decides when a loop ends.

    Its stateless replacement would give the same numbers in every iteration, so the loop might
    never end.
    """
    nodes = model.nodes
    unsafe_keys = set()
    for loop in nodes:
        if not loop.is_loop or is_counted(loop):
            continue
        inner = _inner_nodes(loop)
        random_ops = _stateful_random_ops(inner)
        if not random_ops:
            continue
        edges = list(edges_of([loop, *inner]))
        predicate = loop.regions[0].results[0]
        for op in random_ops:
            if predicate in reachable_values(op.outputs, edges):
                unsafe_keys.add(op.attrs.get(RANDOM_KEY))
    # An op in a function has one key for all the function's calls, so every copy must lose it.
    for op in _stateful_random_ops(nodes):
        if op.attrs.get(RANDOM_KEY) in unsafe_keys:
            op.attrs.pop(RANDOM_KEY, None)


def random_values(model: Model) -> dict[Value, bool]:
    """The tensors and variables that depend on stateful random ops.

    Each maps to whether all the random ops that it depends on are repeatable.
    """
    return _random_dependents(model, lambda op: RANDOM_KEY in op.attrs)


def seeded_values(model: Model) -> set[Value]:
    """The tensors and variables that depend on stateful random ops, and only on matched ones."""
    dependents = _random_dependents(model, lambda op: MATCHES_ORIGINAL in op.attrs)
    return {value for value, is_matched in dependents.items() if is_matched}


def _random_dependents(model: Model, is_reproducible: Callable[[Node], bool]) -> dict[Value, bool]:
    """For each value that depends on random ops, whether all of those ops are reproducible."""
    nodes = model.nodes
    random_ops = _stateful_random_ops(nodes)
    if not random_ops:
        return {}
    edges = list(edges_of(nodes))

    def dependents(ops: Iterable[Node]) -> set[Value]:
        return reachable_values((value for op in ops for value in op.outputs), edges)

    irreproducible = dependents(op for op in random_ops if not is_reproducible(op))
    return {value: value not in irreproducible for value in dependents(random_ops)}


def _stateful_random_ops(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.effect and has(node, Trait.RANDOM)]


def _inner_nodes(loop: Node) -> list[Node]:
    return [node for region in loop.regions for node in region.walk()]
