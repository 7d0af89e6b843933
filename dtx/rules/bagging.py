"""Joining a lookup in a weight with the pooling that follows it, so that the rows need never leave the table."""

from collections import Counter
from collections.abc import Callable, Container

import numpy as np

from dtx.ir import FLOATS, DType, Effect, Graph, Node, Value, constant_node, passes
from dtx.ir.passes import source
from dtx.ir.verifier import a_pass
from dtx.rules.operands import is_number, made_by
from dtx.rules.ops.bags import BAG, POOLINGS, form_of
from dtx.rules.traits import original


@a_pass
def fuse_bags(graph: Graph, ruled: Container[Node], is_pinned: Callable[[Value], bool]) -> list[Node]:
    """Returns the ops whose work and checks the bags have taken over. They stay, since their shapes may be read."""
    computing = (node for node in graph.walk() if not node.outputs or not all(each.is_known for each in node.outputs))
    uses = Counter(value for node in computing for value in node.inputs)
    uses.update(value for each in graph.graphs() for value in each.results)
    absorbed: list[Node] = []
    for each in graph.graphs():
        for node in [node for node in each.nodes if node.op in (*POOLINGS, "SegmentSum", "UnsortedSegmentSum")]:
            if node in ruled and not node.compiled and node.outputs[0].dtype in FLOATS:
                absorbed += _Chain(each, lambda value: uses[value] == 1 and not is_pinned(value), ruled).fuse(node)
    return absorbed


class _Chain:
    """Walks back from one pooling op, through results that nothing else needs."""

    def __init__(self, graph: Graph, is_private: Callable[[Value], bool], ruled: Container[Node]) -> None:
        self._graph, self._is_private, self._ruled = graph, is_private, ruled
        self._passed: list[Node] = []

    def _maker(self, value: Value, *ops: str) -> Node | None:
        node = value.producer
        if node is None or node not in self._ruled or node.compiled or not self._is_private(value):
            return None
        is_wider = node.op == "Cast" and node.inputs[0].dtype in FLOATS and node.inputs[0].dtype.size < value.dtype.size
        found = self._maker(node.inputs[0], *ops) if node.is_copy or (is_wider and "Mul" not in ops) else node
        if found is None or found.op not in ops or node not in self._graph.nodes:
            return None
        self._passed.append(node)
        return found

    def _lookup(self, value: Value) -> Node | None:
        node = self._maker(value, "Gather", "GatherV2", "ResourceGather")
        is_plain = node and not node.attrs.get("batch_dims") and all(is_number(axis, 0) for axis in node.inputs[2:])
        return node if node and is_plain and node.inputs[1].rank == 1 else None

    def fuse(self, node: Node) -> list[Node]:
        rows, weights, lookup = node.inputs[0], [], None
        if node.op in POOLINGS:
            table, ids, *rest = node.inputs
        else:
            if product := self._maker(rows, "Mul"):
                rows, *weights = sorted(product.inputs, key=lambda each: set(each.dims[1:]) <= {1})
                if weights[0].rank != rows.rank or not set(weights[0].dims[1:]) <= {1}:
                    return []
            if (lookup := self._lookup(rows)) is None or node.inputs[1].rank != 1:
                return []
            (table, ids), rest = lookup.inputs[:2], node.inputs[1:]
        unique = made_by(ids, "Unique")
        if unique and source(ids) is unique.outputs[1]:
            lookup = self._lookup(table)
            if lookup is None or source(lookup.inputs[1]) is not unique.outputs[0]:
                return []
            table, ids = lookup.inputs[0], unique.inputs[0]
        if lookup is None or original(table).dtype != DType.resource or self._may_differ(table, lookup, node):
            return []
        weights = [self._one_for_each(node, each, ids) for each in weights]
        node.op, node.attrs, node.effect = BAG, form_of(node.op), lookup.effect
        node.inputs = [table, ids, *rest, *weights]
        return self._passed

    def _may_differ(self, table: Value, lookup: Node, pooling: Node) -> bool:
        """Whether a variable may change between the two."""
        nodes = self._graph.nodes
        between = Graph(nodes=nodes[nodes.index(lookup) : nodes.index(pooling)])
        return lookup.effect != Effect.NONE and (
            table.producer is not None or table in passes.written_resources(between)
        )

    def _one_for_each(self, node: Node, weights: Value, ids: Value) -> Value:
        if weights.dims[0] == ids.dims[0]:
            return weights

        def add(op: str, inputs: list[Value], dtype: DType, **attrs: object) -> Value:
            added.append(node.part(op, op, inputs, attrs))
            return added[-1].add_output(dtype)

        added = [
            constant_node(f"{node.name}/{name}", np.array(each, np.int32), DType.int32)
            for name, each in (("ones", [1] * (weights.rank - 1)), ("axis", 0))
        ]
        length = add("Shape", [ids], DType.int32, T=ids.dtype, out_type=DType.int32)
        shape = add(
            "ConcatV2",
            [length, *(each.outputs[0] for each in added[:2])],
            DType.int32,
            N=2,
            T=DType.int32,
            Tidx=DType.int32,
        )
        stretched = add("BroadcastTo", [weights, shape], weights.dtype, T=weights.dtype, Tidx=DType.int32)
        at = self._graph.nodes.index(node)
        self._graph.nodes[at:at] = added
        return stretched
