"""Let `Unique` run on each block by itself, where duplicates across blocks are harmless.

An exact `Unique` needs all of its operand on one device. Recommenders use it only to save work:

- Before an embedding lookup, an id may occur once in each block. The op is marked `MAY_REPEAT`.
- Before a sparse update, an id must occur once in all, but in any order. The op is marked
  `INDEXES_ROWS`, and its rule sends each id to the device that owns that row of the variable.

`unique_uses.py` proves that no output can tell the difference.

    ids, at = Unique(x)                   ids, at = Unique(x) {_dtx_may_repeat=True}
    y = Gather(Gather(table, ids), at) -> y = Gather(Gather(table, ids), at)
"""

from collections.abc import Mapping

from dtx.ir import INDICES, DType, Function, Graph, Node
from dtx.ir.editing import Builder, insert_before, mutate, set_results
from dtx.ir.traversal import source
from dtx.passes.context import PassContext
from dtx.passes.infer_shapes import infer_shapes
from dtx.passes.optimize.unique_uses import UniqueUses, UseTracer
from dtx.rules.factors import Factors
from dtx.rules.helpers.operands import is_number
from dtx.rules.ops.bag_gradients import SPARSE_GRADIENTS
from dtx.rules.ops.bags import POOLINGS
from dtx.rules.ops.filtering import INDEXES_ROWS, MAY_REPEAT

# Not floats: two that are equal may differ in the sign of zero.
_ID_TYPES = (*INDICES, DType.string)


def relax_uniques(function: Function, context: PassContext) -> None:
    # Relaxing one Unique can free an earlier one, once shapes are inferred again.
    while _relax_once(function.graph, context.annotations[function].factors):
        context.invalidate_shapes(function)
        infer_shapes(function, context)


def _relax_once(graph: Graph, factors: Mapping[Node, Factors]) -> bool:
    """Returns whether it has changed the graph."""
    candidates = [node for node in graph.walk() if _is_candidate(node) and node in factors]
    if not candidates:
        return False
    tracer = UseTracer(graph, factors)
    regions = {node: region for region in graph.graphs() for node in region.nodes}
    changed = False
    for node in reversed(candidates):
        uses = tracer.trace(node)
        if uses is None:
            continue
        if node.op == "Unique":
            changed |= _mark(node, uses, regions)
        elif not uses.needs_order and _indices_are_checked(node, regions[node]):
            _split_off_unique(node, regions[node])
            changed = True
    return changed


def _is_candidate(node: Node) -> bool:
    """A Unique, or a sparse gradient that finds its distinct ids itself."""
    if node.op != "Unique" and node.op not in SPARSE_GRADIENTS:
        return False
    is_marked = MAY_REPEAT in node.attrs or INDEXES_ROWS in node.attrs
    ids = node.outputs[0] if node.op == "Unique" else node.outputs[1]
    return not is_marked and not node.compiled and ids.dtype in _ID_TYPES


def _mark(unique: Node, uses: UniqueUses, regions: Mapping[Node, Graph]) -> bool:
    """Give a Unique the mark that its uses allow, and return whether there is one."""
    if not uses.needs_distinct:
        unique.attrs = unique.attrs | {MAY_REPEAT: not uses.needs_order}
        return True
    # An id out of range has no owner. That is harmless only if an update is sure to fail on it.
    updates = [update for update in uses.updates if regions[update] is regions[unique]]
    if uses.needs_order or not updates:
        return False
    rows = updates[0].inputs[0].dims[0]
    if not isinstance(rows, int) or rows == 0:
        return False
    unique.attrs = unique.attrs | {INDEXES_ROWS: rows}
    return True


def _indices_are_checked(gradient: Node, graph: Graph) -> bool:
    """Whether the forward pooling checks the same indices against the same number of rows."""
    _, indices, _, rows = gradient.inputs
    for node in graph.nodes:
        if node.op in POOLINGS and source(node.inputs[1]) is source(indices):
            table = node.inputs[0]
            if table.rank and is_number(rows, table.dims[0]):
                return True
    return False


def _split_off_unique(node: Node, graph: Graph) -> None:
    """Rewrite a `SparseSegment*GradV2`, which sorts its ids, as a Unique and the dense gradient."""
    gradient, indices, segments, _ = node.inputs
    sums, ids = node.outputs
    builder = Builder(node)
    unique = builder.node(
        "Unique", "Unique", [indices], {"T": indices.dtype, "out_idx": DType.int32}
    )
    set_results(unique, [ids])
    positions = unique.add_output(DType.int32)
    size_attrs = {"T": ids.dtype, "out_type": DType.int32}
    count = builder.value("Size", "Size", [ids], size_attrs, DType.int32)

    attrs = node.attrs | {"Tidx": DType.int32}
    mutate(node, node.op.removesuffix("V2"), [gradient, positions, segments, count], attrs)
    node.outputs = [sums]
    insert_before(graph, node, builder.nodes)
