"""Rewrites that need no knowledge of single ops."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar, cast

from dtx.ir.dtypes import DType
from dtx.ir.graph import Effect, Graph, Node, Value
from dtx.ir.verifier import a_pass

Item = TypeVar("Item")


def source(value: Value) -> Value:
    """The tensor that `value` is a plain copy of."""
    while value.producer is not None and value.producer.is_copy:
        value = value.producer.inputs[0]
    return value


def reachable(starts: Iterable[Item], following: Callable[[Item], Iterable[Item]]) -> set[Item]:
    reached, pending = set(), list(starts)
    while pending:
        if (item := pending.pop()) not in reached:
            reached.add(item)
            pending += following(item)
    return reached


def in_order(starts: Iterable[Item], preceding: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """What `reachable` finds, each item after those that precede it."""
    seen, order = set(), []
    path: list[Item] = []
    pending = [iter(starts)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(preceding(item)))
                break
        else:
            pending.pop()
            order += [path.pop()] if path else []
    return order


def used_values(node: Node) -> Iterator[Value]:
    """The operands of a node and of everything in its regions."""
    yield from node.inputs
    for region in node.regions:
        yield from region.results
        for inner in region.nodes:
            yield from used_values(inner)


@a_pass
def capture_invariants(graph: Graph) -> None:
    """Let regions use an outer value directly where they only pass it through. Handles lose their copies."""
    replacements: dict[Value, Value] = {}
    homes = {value: each for each in graph.graphs() for node in each.nodes for value in node.outputs}

    def origin(value: Value) -> Value:
        while (value := source(value)) in replacements:
            value = replacements[value]
        return value

    for node in graph.walk():
        if node.is_loop:
            condition, body = node.regions
            fixed = {at for at, arg in enumerate(body.args) if origin(body.results[at]) is arg}
            for at in fixed:
                replacements |= dict.fromkeys((condition.args[at], body.args[at], node.outputs[at]), node.inputs[at])
            _drop_positions(node, fixed)
        elif node.regions:
            origins = [{origin(region.results[at]) for region in node.regions} for at in range(len(node.outputs))]
            only = {at: found.pop() for at, found in enumerate(origins) if len(found) == 1}
            fixed = {at for at, value in only.items() if homes.get(value) not in node.regions}
            replacements |= {node.outputs[at]: only[at] for at in fixed}
            _drop_positions(node, fixed)
    copies = [node.outputs[0] for node in graph.walk() if node.is_copy]
    graph.replace(replacements | {copy: origin(copy) for copy in copies if origin(copy).dtype == DType.resource})


def _drop_positions(node: Node, dropped: set[int]) -> None:
    def kept(values: list[Value]) -> list[Value]:
        return [value for at, value in enumerate(values) if at not in dropped]

    node.outputs = kept(node.outputs)
    if node.is_loop:
        condition, body = node.regions
        node.inputs, condition.args = kept(node.inputs), kept(condition.args)
        body.args, body.results = kept(body.args), kept(body.results)
    else:
        for region in node.regions:
            region.results = kept(region.results)


@a_pass
def remove_dead_code(graph: Graph) -> None:
    """Drop what neither the results, a side effect nor a possible failure need, unused loop variables included."""
    owners = {inner: node for node in graph.walk() for region in node.regions for inner in region.nodes}
    places = {
        value: (node, at)
        for node in graph.walk()
        if node.regions
        for values in (node.outputs, *(region.args for region in node.regions))
        for at, value in enumerate(values)
    }

    def needed(item: Node | Value) -> Iterator[Node | Value]:
        if isinstance(item, Node):
            yield from item.regions[0].results if item.is_loop else item.inputs
            yield from [owners[item]] if item in owners else []
            yield from [] if item.regions else (anchor for value in item.outputs for anchor in value.anchors())
            yield from (cast(Value, symbol.anchor) for each in item.requirements for symbol in each.symbols())
        elif item in places:
            node, at = places[item]
            yield node
            yield from item.anchors()
            if node.is_loop:
                yield from (node.outputs[at], node.inputs[at], node.regions[1].results[at])
            else:
                yield from (region.results[at] for region in node.regions)
        elif item.producer is not None:
            yield item.producer

    ops = (node for node in graph.walk() if not node.regions)
    roots: list[Node | Value] = [op for op in ops if op.effect == Effect.WRITES or op.may_fail or op.requirements]
    live = reachable([*roots, *graph.results], needed)
    for each in graph.graphs():
        each.nodes = [node for node in each.nodes if node in live]
        for node in each.nodes:
            if node.regions:
                _drop_positions(node, {at for at, value in enumerate(node.outputs) if value not in live})


def written_resources(graph: Graph) -> set[Value]:
    writers = (node for node in graph.walk() if node.effect == Effect.WRITES and not node.regions)
    return {value for node in writers for value in node.inputs if value.dtype == DType.resource}


def is_temporary(handle: Value) -> bool:
    """Whether the call makes this resource for itself, as it does a TensorArray or a stack."""
    return handle.producer is not None and handle.producer.effect != Effect.NONE and not handle.producer.regions
