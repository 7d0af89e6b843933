"""Skipping the updates that a caller does not fetch, where they share a loop or a branch with what it does fetch.

Elsewhere TensorFlow's pruning skips them, since they lie in a section of their own (`lowering/effects/sections.py`). But a loop
or a branch lies in one section, and so runs for all its results, as does all that it waits for. An update that runs
early for that reason asks first whether an output that needs it was fetched.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

import numpy as np

from dtx.analysis.effects import accesses_of
from dtx.analysis.fetches import NeededBy, has_side_effect, outputs_needing
from dtx.ir import HANDLES, DType, Effect, Function, Graph, Node, Value, constant_node, traversal
from dtx.ir.editing import Users
from dtx.passes.context import PassContext
from dtx.rules import Trait, has
from dtx.rules.inference.loops import is_counted
from dtx.rules.ops.state import IS_FETCHED
from dtx.tf.ops.random_ops import MATCHED, UNMATCHED

_Keys = frozenset[str]  # of outputs


def guard_updates(function: Function, context: PassContext) -> None:
    if _run(function):
        context.invalidate_shapes(function)


def _run(function: Function) -> bool:
    """Returns whether it has guarded any. Ask once the seeded draws are matched."""
    graph, known = function.graph, function.needed_by
    if not known:
        return False
    runs_for = _outputs_running(graph, known)
    inner = ((node, keys) for top, keys in runs_for.items() for node in Graph(nodes=[top]).walk())
    spare = {
        node: needs
        for node, keys in inner
        if (needs := outputs_needing(node, known)) and needs != keys
    }
    if not any(map(_outlasts_the_call, spare)):
        return False
    # Each moves to the section of the loop or the branch that waits for it.
    function.needed_by = {**known, **{node.name: keys for node, keys in runs_for.items()}}
    _guard(graph, spare)
    return True


def _outputs_running(graph: Graph, known: NeededBy) -> dict[Node, _Keys]:
    """For each node of the top level, the outputs for which the expanded model runs it."""
    found: dict[Node, _Keys] = {}
    wanted: dict[Value, _Keys] = defaultdict(frozenset)
    later: dict[tuple[Value | None, Effect], _Keys] = defaultdict(
        frozenset
    )  # accesses by nodes with spare parts
    for node in reversed(graph.nodes):
        parts = {outputs_needing(inner, known) for inner in Graph(nodes=[node]).walk()} - {
            frozenset()
        }
        accesses = accesses_of(node).items()
        conflicts = (
            (handle, other)
            for handle, own in accesses
            for other in Effect
            if Effect.WRITES in (own, other)
        )
        found[node] = keys = frozenset().union(
            *parts, *map(wanted.__getitem__, node.outputs), *map(later.__getitem__, conflicts)
        )
        for value in traversal.used_values(node):
            wanted[value] |= keys
        for access in accesses if parts - {keys} else ():
            later[access] |= keys
    return found


def _outlasts_the_call(node: Node) -> bool:
    if has(node, Trait.RANDOM):
        return MATCHED in node.attrs
    handles = [value for value in node.inputs if value.dtype == DType.resource]
    is_output = not handles and not node.outputs  # as to the log, or to a file
    return has_side_effect(node) and (is_output or not all(map(traversal.is_temporary, handles)))


def _guard(graph: Graph, spare: dict[Node, _Keys]) -> None:
    """`spare` are the nodes that would run for more outputs than these, which need them.

    What follows a skipped update sees stale or made-up values. So checks are skipped too, and uncounted loops.
    """
    questions: dict[_Keys, Node] = {}
    users = Users(graph)
    used = {value for node in graph.walk() for value in node.outputs if users.count(value)}

    def is_fetched(node: Node) -> Value:
        if spare[node] not in questions:
            questions[spare[node]] = Node(
                f"{node.name}/is_fetched", IS_FETCHED, [], {"outputs": sorted(spare[node])}
            )
            questions[spare[node]].add_output(DType.bool, ())
        return questions[spare[node]].outputs[0]

    def is_skipped(node: Node) -> bool:
        results = [value for value in node.outputs if value in used]
        only_checks = node.effect == Effect.WRITES and not node.regions and not results
        return only_checks or (
            _outlasts_the_call(node) and not any(value.dtype in HANDLES for value in results)
        )

    for loop in (node for node in spare if node.is_loop and not is_counted(node)):
        _end_unless(is_fetched(loop), loop)
    for each in list(graph.graphs()):
        for at, node in enumerate(each.nodes):
            if node in spare and is_skipped(node):
                each.nodes[at] = _only_if(is_fetched(node), node, used)
    graph.nodes[:0] = questions.values()


def _end_unless(is_fetched: Value, loop: Node) -> None:
    condition = loop.regions[0]
    (test,) = condition.results
    truth = loop.part("goes_on", "ToBool", [test], {"T": test.dtype})
    both = loop.part("if_fetched", "LogicalAnd", [is_fetched, truth.add_output(DType.bool)], {})
    condition.nodes += [truth, both]
    condition.results = [both.add_output(DType.bool)]


def _only_if(is_fetched: Value, update: Node, used: Container[Value]) -> Node:
    """The branch takes over the update's results. If it is skipped they are made up, and reach no fetched output."""
    branch = Node(
        f"{update.name}/if_fetched",
        "If",
        [is_fetched],
        outputs=[v for v in update.outputs if v in used],
    )
    originals = update.outputs

    def new_results(node: Node, suffix: str) -> list[Value]:
        node.outputs = [
            Value(f"{v.name}/{suffix}", v.dtype, producer=node, declared=v.declared)
            for v in originals
        ]
        return [new for new, old in zip(node.outputs, originals, strict=True) if old in used]

    if has(update, Trait.RANDOM):  # Without its seeds, it leaves the stream of numbers as it is.
        attrs = {key: each for key, each in update.attrs.items() if key not in (MATCHED, UNMATCHED)}
        attrs |= {key: 0 for key in ("seed", "seed2") if key in attrs}
        unseeded = replace(
            update, name=f"{update.name}/unseeded", inputs=[*update.inputs], attrs=attrs
        )
        skipped = Graph(nodes=[unseeded], results=new_results(unseeded, "unfetched"))
    else:
        zeros = [_zeros_like(value) for value in branch.outputs]
        skipped = Graph(nodes=zeros, results=[node.outputs[0] for node in zeros])
    branch.regions = [Graph(nodes=[update], results=new_results(update, "fetched")), skipped]
    for value in branch.outputs:
        value.producer = branch
    return branch


def _zeros_like(value: Value) -> Node:
    """A dynamic size is 1, which broadcasts."""
    shape = [1 if size is None else size for size in value.static_shape or ()]
    zeros = np.full(shape, b"" if value.dtype == DType.string else 0, value.dtype.numpy)
    return constant_node(f"{value.name.replace(':', '_')}/unfetched", zeros, value.dtype)
