"""Outputs that the export itself leaves to chance, as it does a TF1 metric that is fetched beside its update."""

import itertools
from collections import defaultdict

from dtx.analysis.dataflow import edges_of, reach
from dtx.analysis.effects import accesses_of
from dtx.ir import Effect, Function, Node, Value, traversal


def racing_outputs(function: Function) -> set[str]:
    """Those that follow from a read which no edge puts before or after a write. Ask before the effects are ordered."""
    graph = function.graph
    bits: dict[Node, int] = {}
    ancestors: dict[Node | None, int] = defaultdict(
        int
    )  # among the nodes with a bit, itself included
    users: dict[tuple[Value | None, Effect], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for access in accesses_of(node).items():
            users[access].append(node)
            ancestors[node] = bits.setdefault(node, 1 << len(bits))
        for earlier in (*node.controls, *(value.producer for value in traversal.used_values(node))):
            ancestors[node] |= ancestors[earlier]
    racing = (
        value
        for (handle, effect), nodes in users.items()
        for read, write in itertools.product(
            nodes if effect == Effect.READS else (), users.get((handle, Effect.WRITES), ())
        )
        if not (ancestors[read] & bits[write] or ancestors[write] & bits[read])
        for value in read.outputs
    )
    reached = reach(racing, edges_of(graph.walk()))
    return {
        key
        for key, value in zip(function.output_keys, graph.results, strict=True)
        if value in reached
    }
