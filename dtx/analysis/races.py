"""Finds the outputs that depend on a data race in the original model.

The usual case is a TF1 metric whose value is fetched in the same call as its update.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from dtx.analysis.dataflow import edges_of, reachable_values
from dtx.analysis.effects import accesses_of
from dtx.ir import Effect, Function, Graph, Node, Value, traversal


def racing_outputs(function: Function) -> set[str]:
    """The keys of the outputs that are computed from a read which races with a write.

    Call this before the pass that orders side effects, since that pass removes the races.
    """
    graph = function.graph
    read_values = (value for read in _racing_reads(graph) for value in read.outputs)
    affected = reachable_values(read_values, edges_of(graph.walk()))
    outputs = zip(function.output_keys, graph.results, strict=True)
    return {key for key, value in outputs if value in affected}


def _racing_reads(graph: Graph) -> Iterator[Node]:
    """The reads that no data or control edge orders before or after a write of their resource."""
    # Each node that accesses a resource gets one bit, so that a set of such nodes is an integer.
    bits: dict[Node, int] = {}
    ancestors: dict[Node | None, int] = defaultdict(int)  # a node is its own ancestor
    readers: dict[Value | None, list[Node]] = defaultdict(list)
    writers: dict[Value | None, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for handle, effect in accesses_of(node).items():
            accessors = readers if effect == Effect.READS else writers
            accessors[handle].append(node)
            ancestors[node] = bits.setdefault(node, 1 << len(bits))
        producers = (value.producer for value in traversal.used_values(node))
        for predecessor in (*node.controls, *producers):
            ancestors[node] |= ancestors[predecessor]

    for handle, reads in readers.items():
        for read, write in itertools.product(reads, writers[handle]):
            is_ordered = ancestors[read] & bits[write] or ancestors[write] & bits[read]
            if not is_ordered:
                yield read
