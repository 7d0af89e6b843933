"""Have a decoding loop carry each layer's KV cache by itself, and not one stack of all of them.

KerasHub's `generate` stacks the caches of all layers in every iteration. With pipeline stages, that
stack would pull every cache to one device and back. Carried apart, each stays on its layer's stage.
The pass runs only if the spec has stages or places. The stack is rebuilt wherever it was used, and
is dead code unless something still needs all of it.

    c = While(c0)                                a, b = While(Unpack(c0))
      body(c)                              ->      body(a, b)
        return Pack(f(c[0]), g(c[1]))                return f(a), g(b)
"""

from collections.abc import Sequence

from dtx.ir import DType, Function, Graph, Node, Value
from dtx.ir.editing import Builder, Users, producer_of, replace_nodes
from dtx.ir.traversal import reachable, source
from dtx.passes.context import PassContext
from dtx.rules.helpers.operands import made_by
from dtx.rules.ops.slicing import constant_index_taken


def unstack_caches(function: Function, context: PassContext) -> None:
    if not context.has_placement:
        return
    graph = function.graph
    users = Users(graph)
    changed = False
    for region in list(graph.graphs()):
        for loop in [node for node in region.nodes if node.is_loop]:
            # Backwards, since unstacking a variable shifts the positions of the later ones.
            for position in reversed(range(len(loop.outputs))):
                stack = made_by(loop.regions[1].results[position], "Pack")
                if not stack or stack.outputs[0] in context.pinned:
                    continue
                if _is_only_read_by_rows(loop, position, stack, users):
                    _carry_rows(region, loop, position, stack)
                    changed = True
    if changed:
        replace_nodes(graph, _take_rows_directly)
        context.invalidate_shapes(function)


def _axis(node: Node, stacked: Value) -> int:
    return int(node.attrs["axis"]) % stacked.rank


def _is_only_read_by_rows(loop: Node, position: int, stack: Node, users: Users) -> bool:
    """Whether the loop only takes single rows from this variable, along the stacked axis."""
    initial = loop.inputs[position]
    in_condition, in_body = (region.args[position] for region in loop.regions)
    stacked = stack.outputs[0]
    rows = len(stack.inputs)
    if not stacked.rank or rows == 1 or not in_body.rank == stacked.rank == initial.rank:
        return False
    axis = _axis(stack, stacked)
    if not in_body.dims[axis] == initial.dims[axis] == rows:
        return False
    readers = [*_readers(in_condition, users), *_readers(in_body, users)]
    return bool(readers) and all(_rows_read(node, axis) for node in readers)


def _readers(value: Value, users: Users) -> list[Node]:
    """The ops that read the elements of a value, or of a copy of it."""
    copies = reachable(
        [value], lambda copied: [node.outputs[0] for node in users.of(copied) if node.is_copy]
    )
    nodes = (node for copy in copies for node in users.of(copy))
    return [node for node in nodes if not node.is_copy and not node.is_folded]


def _rows_read(node: Node, axis: int) -> Sequence[int]:
    """For each result, the row of the first operand that it is. Empty for any other kind of op."""
    if node.op == "Unpack":
        operand = node.inputs[0]
        if operand.rank and _axis(node, operand) == axis:
            return range(len(node.outputs))
    elif node.op == "StridedSlice" and (taken := constant_index_taken(node)):
        dim, row = taken
        if dim == axis:
            return [row]
    return []


def _carry_rows(graph: Graph, loop: Node, position: int, stack: Node) -> None:
    """Replace one loop variable by its rows."""
    axis = _axis(stack, stack.outputs[0])
    count = len(stack.inputs)
    variable = slice(position, position + 1)

    def unstack(values: list[Value], producer: Node | None) -> Node:
        """Put rows in the variable's place, and return a Pack that produces the old value."""
        stacked = values[position]
        name = stacked.name.replace(":", "_")
        rows = [
            Value(f"{name}/row_{row}", stacked.dtype, producer=producer) for row in range(count)
        ]
        values[variable] = rows
        return producer_of(stacked, "Pack", rows, stack.attrs | {"axis": axis}, like=loop)

    initial = loop.inputs[position]
    attrs = {"T": initial.dtype, "num": count, "axis": axis}
    row_types = [initial.dtype] * count
    unpack = Builder(loop).node(f"rows_of_{position}", "Unpack", [initial], attrs, *row_types)
    loop.inputs[variable] = unpack.outputs
    loop.regions[1].results[variable] = stack.inputs
    for region in loop.regions:
        region.nodes.insert(0, unstack(region.args, None))
    index = graph.nodes.index(loop)
    graph.nodes[index : index + 1] = [unpack, loop, unstack(loop.outputs, loop)]


def _take_rows_directly(node: Node) -> list[Node] | None:
    """A row of a Pack is its operand. A row of a Fill, as of an empty cache, is a smaller Fill."""
    if not node.inputs or not node.inputs[0].rank:
        return None
    operand = node.inputs[0]
    producer = source(operand).producer
    if producer and producer.op == "Pack":
        if rows := _rows_read(node, _axis(producer, operand)):
            return [
                producer_of(
                    value, "Identity", [producer.inputs[row]], {"T": value.dtype}, like=node
                )
                for value, row in zip(node.outputs, rows, strict=True)
            ]
    elif producer and producer.op == "Fill":
        for axis in range(operand.rank):
            if _rows_read(node, axis):
                return _fill_rows(node, producer, axis)
    return None


def _fill_rows(node: Node, fill: Node, axis: int) -> list[Node]:
    """A Fill for each result of `node`, whose shape is that of `fill` without this axis."""
    shape, element = fill.inputs
    builder = Builder(node)
    kept_dims = builder.constant("kept", [dim for dim in range(node.inputs[0].rank) if dim != axis])
    operands = [shape, kept_dims, builder.constant("axis", 0)]
    attrs = {"Tparams": shape.dtype, "Tindices": DType.int32, "Taxis": DType.int32, "batch_dims": 0}
    row_shape = builder.value("sizes", "GatherV2", operands, attrs, shape.dtype)
    fills = [
        producer_of(value, "Fill", [row_shape, element], fill.attrs, like=node)
        for value in node.outputs
    ]
    return [*builder.nodes, *fills]
