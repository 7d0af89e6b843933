"""Skipping the updates that a caller does not fetch, where they share a loop or a branch with what it does fetch.

Elsewhere TensorFlow's pruning skips them, since they lie in a section of their own (`lowering/sections.py`). But a loop
or a branch lies in one section. So in such a signature each update asks whether an output that needs it was fetched.
"""

from collections.abc import Container, Iterator
from dataclasses import replace

import numpy as np

from dtx.ir import DType, Function, Graph, Node, Value, constant_node
from dtx.ir.verifier import a_pass
from dtx.load.fetches import NeededBy, has_side_effect, outputs_needing
from dtx.rules import Trait, has
from dtx.rules.ops.state import IS_FETCHED
from dtx.tf.draws import MATCHED

_Needs = dict[Node, frozenset[str]]  # the keys of the outputs for which each runs


def guard_updates(function: Function, shared: Container[Value]) -> None:
    """`shared` are the model's variables and tables. Ask once the seeded draws are matched."""
    known, everything = function.needed_by, frozenset(function.output_keys)
    lasting = (node for node in function.graph.walk() if known and _outlasts_the_call(node, shared))
    updates = {node: needs for node in lasting if (needs := outputs_needing(node, known)) and needs != everything}
    levels = set(updates.values())
    # An update may lie before any part that its own outputs need. It would then run for all the others too.
    if any(part <= needs and not whole <= needs for part, whole in _parts(function.graph, known) for needs in levels):
        _put_in_branches(function.graph, updates)
        function.needed_by = {}


def _outlasts_the_call(node: Node, shared: Container[Value]) -> bool:
    if has(node, Trait.RANDOM):
        return MATCHED in node.attrs
    handles = [value for value in node.inputs if value.dtype == DType.resource]
    is_output = not handles and not node.outputs  # as to the log, or to a file
    return has_side_effect(node) and (is_output or any(value in shared for value in handles))


def _parts(graph: Graph, known: NeededBy) -> Iterator[tuple[frozenset[str], frozenset[str]]]:
    """For each part of a loop or a branch: the outputs that need it, and those that need any of that loop or branch."""
    for node in (node for node in graph.nodes if node.regions):
        parts = {outputs_needing(inner, known) for inner in Graph(nodes=[node]).walk()} - {frozenset()}
        yield from ((part, part.union(*parts)) for part in parts)


@a_pass
def _put_in_branches(graph: Graph, updates: _Needs) -> None:
    questions: dict[frozenset[str], Node] = {}
    for node, needs in updates.items():
        if needs not in questions:
            questions[needs] = Node(f"{node.name}/is_fetched", IS_FETCHED, [], {"outputs": sorted(needs)})
            questions[needs].add_output(DType.bool, ())
    for each in list(graph.graphs()):
        each.nodes = [_only_if(questions[updates[node]], node) if node in updates else node for node in each.nodes]
    graph.nodes[:0] = questions.values()


def _only_if(question: Node, update: Node) -> Node:
    """The branch takes over the update's results. If it is skipped they are made up, and reach no fetched output."""
    branch = Node(f"{update.name}/if_fetched", "If", [*question.outputs], outputs=update.outputs)
    for value in branch.outputs:
        value.producer = branch
    update.outputs = _results_like(branch, update, "fetched")
    if has(update, Trait.RANDOM):  # Without its seeds, it leaves the stream of numbers as it is.
        attrs = {key: 0 if key in ("seed", "seed2") else each for key, each in update.attrs.items() if key != MATCHED}
        stand_ins = [replace(update, name=f"{update.name}/unseeded", inputs=[*update.inputs], attrs=attrs)]
        stand_ins[0].outputs = _results_like(branch, stand_ins[0], "unfetched")
    else:
        stand_ins = [_zeros_like(value) for value in branch.outputs]
    made_up = [value for node in stand_ins for value in node.outputs]
    branch.regions = [Graph(nodes=[update], results=[*update.outputs]), Graph(nodes=stand_ins, results=made_up)]
    return branch


def _results_like(branch: Node, producer: Node, suffix: str) -> list[Value]:
    return [
        replace(value, name=f"{value.name}/{suffix}", producer=producer, anchored=set()) for value in branch.outputs
    ]


def _zeros_like(value: Value) -> Node:
    shape = [size or 0 for size in value.declared or ()]
    zeros = np.full(shape, b"" if value.dtype == DType.string else 0, value.dtype.numpy)
    return constant_node(f"{value.name.replace(':', '_')}/unfetched", zeros, value.dtype)
