"""Recognising `tf.map_fn`: a loop whose turns each take one row of some tensors, and give one row of others."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from dtx.ir import Dim, DType, Effect, Graph, Node, Value
from dtx.ir.traversal import source
from dtx.rules.helpers.operands import counts_up, is_number, made_by
from dtx.rules.inference.loops import bounding_tests, step_of
from dtx.rules.traits import Trait, has

Use = tuple[Node | None, int]  # an op and the position of its operand; None for a graph's result


@dataclass(eq=False)
class Map:
    """No turn depends on another, so the loop gives the same on any part of the rows, numbered from 0."""

    loop: Node
    iterations: Dim
    sources: dict[Node, Value] = field(
        default_factory=dict
    )  # the ops that make its lists of rows, and from what
    reserves: list[Node] = field(default_factory=list)  # those that make the lists that it fills
    stacks: list[Node] = field(default_factory=list)  # those that join these
    bounds: list[tuple[Node, int]] = field(
        default_factory=list
    )  # the operands that state the number of turns


def find_maps(graph: Graph) -> Iterator[Map]:
    loops = [
        (node, each)
        for each in graph.graphs()
        for node in each.nodes
        if node.is_loop and not node.compiled
    ]
    uses = _uses(graph) if loops else {}
    for loop, home in loops:
        found = _as_map(loop, uses)
        if found and all(
            node in home.nodes for node in (*found.sources, *found.reserves, *found.stacks)
        ):
            yield found


def _uses(graph: Graph) -> Mapping[Value, list[Use]]:
    uses: dict[Value, list[Use]] = defaultdict(list)
    for each in graph.graphs():
        for at, value in enumerate(each.results):
            uses[source(value)].append((None, at))
        for node in (node for node in each.nodes if not node.is_copy):
            for at, value in enumerate(node.inputs):
                uses[source(value)].append((node, at))
    return uses


def _as_map(loop: Node, uses: Mapping[Value, list[Use]]) -> Map | None:
    condition, body = loop.regions
    inner = [node for region in loop.regions for node in region.walk() if not node.regions]
    if any(node.compiled or has(node, Trait.RANDOM) for node in inner):
        return None
    if any((node.effect == Effect.WRITES and not has(node, Trait.CHECKS)) for node in inner):
        return None
    lists = [at for at, value in enumerate(loop.inputs) if value.dtype == DType.variant]
    if not lists or (turns := loop.inputs[lists[0]].list_length) is None:
        return None
    found, counters = Map(loop, turns), [at for at in range(len(loop.inputs)) if at not in lists]
    stores = [_filled(found, at, uses) for at in lists]
    tests = bounding_tests(condition.results[0], [condition.args[at] for at in counters], turns)
    if None in stores or not tests:
        return None
    found.bounds += [(test, 1) for test in tests]
    numbers = [body.args[at] for at in counters]
    if any(store is None or source(store.inputs[1]) not in numbers for store in stores):
        return None
    for at in counters:
        advance = source(body.results[at]).producer
        if advance is None or step_of(body, at) != 1:
            return None
        if (
            not is_number(loop.inputs[at], 0)
            or uses[loop.outputs[at]]
            or len(uses[advance.outputs[0]]) > 1
        ):
            return None
        if any(node not in tests for node, _ in uses[condition.args[at]]):
            return None
        others = (
            use
            for use in uses[body.args[at]]
            if use[0] is not advance and not (use[0] in stores and use[1] == 1)
        )
        if not all(
            node and position == 1 and _reads_row(found, node, numbers, uses)
            for node, position in others
        ):
            return None
    return found if found.sources else None


def _filled(found: Map, at: int, uses: Mapping[Value, list[Use]]) -> Node | None:
    """The op that sets this turn's item of a list, if that is all that happens to the list before it is stacked."""
    loop, (condition, body) = found.loop, found.loop.regions
    reserve, store = (
        made_by(loop.inputs[at], "TensorListReserve"),
        made_by(body.results[at], "TensorListSetItem"),
    )
    if (
        not reserve
        or not store
        or loop.inputs[at].list_length != found.iterations
        or loop.outputs[at].shape is None
    ):
        return None
    if uses[body.args[at]] != [(store, 0)] or uses[condition.args[at]]:
        return None
    if len(uses[reserve.outputs[0]]) > 1 or len(uses[store.outputs[0]]) > 1:
        return None
    for node, _ in uses[loop.outputs[at]]:
        if node is None or node.outputs[0].dims[:1] != (found.iterations,):
            return None
        if node.op != "TensorListStack" and not (
            node.op == "TensorListGather" and counts_up(node.inputs[1], found.iterations)
        ):
            return None
        found.stacks.append(node)
    found.reserves.append(reserve)
    found.bounds.append((reserve, 1))
    return store


def _reads_row(
    found: Map, node: Node, numbers: list[Value], uses: Mapping[Value, list[Use]]
) -> bool:
    maker = made_by(node.inputs[0], "TensorListFromTensor", "TensorListScatterIntoExistingList")
    if node.op != "TensorListGetItem" or maker is None or maker.outputs[0].shape is None:
        return False
    is_scatter = maker.op != "TensorListFromTensor"  # as a TensorArray is filled
    found.sources[maker] = rows = maker.inputs[is_scatter]
    readers = (
        each and each.op == node.op and source(each.inputs[1]) in numbers
        for each, _ in uses[maker.outputs[0]]
    )
    return (
        rows.dims[:1] == (found.iterations,)
        and all(readers)
        and (not is_scatter or counts_up(maker.inputs[2], found.iterations))
    )
