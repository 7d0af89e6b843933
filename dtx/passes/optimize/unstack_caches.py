"""A loop that carries one stack of all layers' caches is made to carry each, so that each can stay on its stage."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dtx.ir import DType, Function, Graph, Node, Value, constant_node
from dtx.ir.traversal import source
from dtx.passes.context import PassContext
from dtx.rules.helpers.operands import made_by
from dtx.rules.ops.slicing import row_taken


def unstack_caches(function: Function, context: PassContext) -> None:
    graph = function.graph
    if context.has_placement and _run(graph, context.pinned.__contains__):
        context.invalidate_shapes(function)


def _run(graph: Graph, is_pinned: Callable[[Value], bool]) -> bool:
    """Returns whether shapes must be inferred again. Stacks that nothing reads any more are left as dead code."""
    users, changed = defaultdict[Value, list[Node]](list), False
    for node in graph.walk():
        for value in node.inputs:
            users[source(value)] += [] if node.is_copy else [node]
    for each in list(graph.graphs()):
        for loop in [node for node in each.nodes if node.is_loop]:
            for at in reversed(range(len(loop.outputs))):
                stack = made_by(source(loop.regions[1].results[at]), "Pack")
                if (
                    stack
                    and _is_used_by_rows(loop, at, stack, users)
                    and not is_pinned(stack.outputs[0])
                ):
                    _carry_rows(each, loop, at, stack)
                    changed = True
    if changed:
        _take_rows_directly(graph)
    return changed


def _axis(node: Node, stacked: Value) -> int:
    return int(node.attrs["axis"]) % stacked.rank


def _is_used_by_rows(
    loop: Node, at: int, stack: Node, users: Mapping[Value, Sequence[Node]]
) -> bool:
    carried, made = [region.args[at] for region in loop.regions], stack.outputs[0]
    if (
        not made.rank
        or len(stack.inputs) == 1
        or not carried[1].rank == made.rank == loop.inputs[at].rank
    ):
        return False
    axis = _axis(stack, made)
    if not carried[1].dims[axis] == loop.inputs[at].dims[axis] == len(stack.inputs):
        return False
    readers = [node for value in carried for node in users.get(value, ())]
    readers = [
        node
        for node in readers
        if not node.outputs or not all(each.is_known for each in node.outputs)
    ]
    return bool(readers) and all(_rows_read(node, axis) for node in readers)


def _rows_read(node: Node, axis: int) -> Sequence[int]:
    """The row of its first operand that each of its results is."""
    if node.op == "Unpack" and node.inputs[0].rank and _axis(node, node.inputs[0]) == axis:
        return range(len(node.outputs))
    taken = row_taken(node) if node.op == "StridedSlice" else None
    return [taken[1]] if taken and taken[0] == axis else []


def _carry_rows(graph: Graph, loop: Node, at: int, stack: Node) -> None:
    """The stack is put together again wherever it was had, under its old name."""
    axis, count, first = _axis(stack, stack.outputs[0]), len(stack.inputs), loop.inputs[at]

    def restacked(values: list[Value], producer: Node | None) -> Node:
        whole, name = values[at], values[at].name.replace(":", "_")
        rows = [Value(f"{name}/row_{row}", whole.dtype, producer=producer) for row in range(count)]
        values[at : at + 1] = rows
        whole.producer = Node(
            name, "Pack", rows, {**stack.attrs, "axis": axis}, [whole], compiled=loop.compiled
        )
        return whole.producer

    attrs = {"T": first.dtype, "num": count, "axis": axis}
    apart = loop.part(f"rows_of_{at}", "Unpack", [first], attrs)
    loop.inputs[at : at + 1] = [apart.add_output(first.dtype) for _ in range(count)]
    loop.regions[1].results[at : at + 1] = stack.inputs
    for region in loop.regions:
        region.nodes.insert(0, restacked(region.args, None))
    position = graph.nodes.index(loop)
    graph.nodes[position : position + 1] = [apart, loop, restacked(loop.outputs, loop)]


def _take_rows_directly(graph: Graph) -> None:
    """A row of a stack is what was stacked, and a row of an empty cache is filled by itself."""
    for each in graph.graphs():
        nodes = []
        for node in each.nodes:
            maker = source(node.inputs[0]).producer if node.inputs and node.inputs[0].rank else None
            if (
                maker
                and maker.op == "Pack"
                and (rows := _rows_read(node, _axis(maker, node.inputs[0])))
            ):
                nodes += [
                    _copy(value, maker.inputs[row], node)
                    for value, row in zip(node.outputs, rows, strict=True)
                ]
            elif (
                maker
                and maker.op == "Fill"
                and (axes := [a for a in range(node.inputs[0].rank) if _rows_read(node, a)])
            ):
                nodes += _filled(node, maker, axes[0])
            else:
                nodes.append(node)
        each.nodes = nodes


def _remade(
    value: Value, op: str, inputs: list[Value], attrs: Mapping[str, object], former: Node
) -> Node:
    value.producer = Node(
        value.name.replace(":", "_"), op, inputs, dict(attrs), [value], compiled=former.compiled
    )
    return value.producer


def _copy(value: Value, original: Value, former: Node) -> Node:
    return _remade(value, "Identity", [original], {"T": value.dtype}, former)


def _filled(node: Node, fill: Node, axis: int) -> list[Node]:
    shape, others = fill.inputs[0], np.delete(np.arange(node.inputs[0].rank, dtype=np.int32), axis)
    kept = constant_node(f"{node.name}/kept", others, DType.int32)
    first = constant_node(f"{node.name}/axis", np.array(0, np.int32), DType.int32)
    attrs = {"Tparams": shape.dtype, "Tindices": DType.int32, "Taxis": DType.int32, "batch_dims": 0}
    sizes = node.part("sizes", "GatherV2", [shape, kept.outputs[0], first.outputs[0]], attrs)
    operands = [sizes.add_output(shape.dtype), fill.inputs[1]]
    return [
        kept,
        first,
        sizes,
        *(_remade(value, "Fill", [*operands], fill.attrs, node) for value in node.outputs),
    ]
