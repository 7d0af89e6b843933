"""Rewrites that need no knowledge of single ops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from dtx.ir.dtypes import DType
from dtx.ir.graph import Effect, Graph, Node, Value

Item = TypeVar("Item")
_GUARDS = ("Assert", "CheckNumerics", "CheckNumericsV2")


def source(value: Value) -> Value:
    """The tensor that `value` is a plain copy of."""
    while value.producer is not None and value.producer.op == "Identity":
        value = value.producer.inputs[0]
    return value


def reachable(starts: Iterable[Item], following: Mapping[Item, Iterable[Item]]) -> set[Item]:
    reached, pending = set(), list(starts)
    while pending:
        if (item := pending.pop()) not in reached:
            reached.add(item)
            pending += following.get(item, ())
    return reached


def used_values(node: Node) -> Iterator[Value]:
    """The operands of a node and of everything in its regions."""
    yield from node.inputs
    for region in node.regions:
        yield from region.results
        for inner in region.nodes:
            yield from used_values(inner)


def capture_invariants(graph: Graph) -> None:
    """Let regions use an outer value directly where they only pass it through. Handles lose their copies."""
    for node in list(graph.walk()):
        replacements: dict[Value, Value] = {}
        if node.op == "While":
            body = node.regions[1]
            fixed = [at for at, arg in enumerate(body.args) if source(body.results[at]) is arg]
            for at in fixed:
                for copy in (node.regions[0].args[at], body.args[at], node.outputs[at]):
                    replacements[copy] = node.inputs[at]
            _drop_positions(node, set(fixed))
        elif node.regions:
            inner = {value for region in node.regions for each in region.walk() for value in each.outputs}
            origins = [{source(region.results[at]) for region in node.regions} for at in range(len(node.outputs))]
            fixed = [at for at, found in enumerate(origins) if len(found) == 1 and not found & inner]
            replacements = {node.outputs[at]: origins[at].pop() for at in fixed}
            _drop_positions(node, set(fixed))
        graph.replace(replacements)
    copies = [node.outputs[0] for node in graph.walk() if node.op == "Identity"]
    graph.replace({copy: source(copy) for copy in copies if source(copy).dtype == DType.resource})


def _drop_positions(node: Node, dropped: set[int]) -> None:
    def kept(values: list[Value]) -> list[Value]:
        return [value for at, value in enumerate(values) if at not in dropped]

    node.outputs = kept(node.outputs)
    if node.op == "While":
        condition, body = node.regions
        node.inputs, condition.args = kept(node.inputs), kept(condition.args)
        body.args, body.results = kept(body.args), kept(body.results)
    else:
        for region in node.regions:
            region.results = kept(region.results)


def remove_dead_code(graph: Graph) -> None:
    """Drop what neither the results nor a side effect need, unused loop variables included."""
    owners = {inner: node for node in graph.walk() for region in node.regions for inner in region.nodes}
    places = {
        value: (node, at)
        for node in graph.walk()
        if node.regions
        for values in (node.outputs, *(region.args for region in node.regions))
        for at, value in enumerate(values)
    }
    live: set[Node | Value] = set()
    pending: list[Node | Value] = [*graph.results]
    pending += [node for node in graph.walk() if node.effect == Effect.WRITES and not node.regions]
    while pending:
        if (item := pending.pop()) in live:
            continue
        live.add(item)
        if isinstance(item, Node):
            pending += item.regions[0].results if item.op == "While" else item.inputs
            pending += [owners[item]] if item in owners else []
            pending += [] if item.regions else [anchor for value in item.outputs for anchor in value.anchors()]
        elif item in places:
            node, at = places[item]
            pending += [node, *item.anchors()]
            if node.op == "While":
                pending += [node.outputs[at], node.inputs[at], node.regions[1].results[at]]
            else:
                pending += [region.results[at] for region in node.regions]
        elif item.producer is not None:
            pending.append(item.producer)
    for each in graph.graphs():
        each.nodes = [node for node in each.nodes if node in live]
        for node in each.nodes:
            if node.regions:
                _drop_positions(node, {at for at, value in enumerate(node.outputs) if value not in live})


def order_effects(graph: Graph) -> None:
    """Restate the control edges as edges among the ops with effects, so that pure ops may be folded or moved.

    The nodes' order respects the export's control edges. Ops on one resource keep that order unless
    both only read, and no write passes a check that comes before it.
    """
    last_write: dict[Value | None, Node] = {}
    reads: dict[Value | None, list[Node]] = {}
    guards: list[Node] = []
    for node in graph.nodes:
        for region in node.regions:
            order_effects(region)
        members = [inner for region in node.regions for inner in region.walk() if not inner.regions] or [node]
        node.effect = max(member.effect for member in members)
        accesses: dict[Value | None, Effect] = {}
        for member in members:
            handles: list[Value | None] = [value for value in member.inputs if value.dtype == DType.resource]
            if member.effect == Effect.WRITES and member.op not in _GUARDS and not handles:
                handles = [None]  # files, the log and the like count as one resource
            for handle in handles:
                accesses[handle] = max(accesses.get(handle, Effect.READS), member.effect)
        controls = [last_write[handle] for handle in accesses if handle in last_write]
        for handle, access in accesses.items():
            if access == Effect.WRITES:
                controls += [*reads.pop(handle, []), *guards]
                last_write[handle] = node
            else:
                reads.setdefault(handle, []).append(node)
        node.controls = list(dict.fromkeys(controls))
        if any(member.op in _GUARDS for member in members):
            guards.append(node)


def written_resources(graph: Graph) -> set[Value]:
    writers = (node for node in graph.walk() if node.effect == Effect.WRITES and not node.regions)
    return {value for node in writers for value in node.inputs if value.dtype == DType.resource}
