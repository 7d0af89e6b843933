"""The gradients of embedding bags, by the rows of their table."""

from dtx.ir import Node
from dtx.ir.dims import Symbol
from dtx.rules.declaration import UNSPLIT, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion
from dtx.rules.helpers.operands import elements, labels
from dtx.rules.helpers.routing import table_span
from dtx.rules.helpers.rowwise import ROW
from dtx.rules.ops.bags import KINDS, bag_attrs
from dtx.rules.traits import Trait, mark
from dtx.spmd import Sharded

SPARSE_GRADIENTS = [f"SparseSegment{kind}GradV2" for kind in KINDS]
_IDS, _SEGMENTS = 1, 2  # the positions of those operands

# Without indices, these kernels leave their result uninitialised.
mark("SparseSegment*Grad", Trait.MISHANDLES_EMPTY)


@rule(" ".join(f"SparseSegment{kind}Grad" for kind in KINDS))
def bag_gradient(node: Node) -> Rule:
    """Each entry takes its segment's gradient, and the entries with one id are added up."""
    gradient = node.inputs[0]
    table_size = elements(node.inputs[3])[0]
    kind = bag_attrs(node.op)["kind"]
    features = labels(gradient)[1:]
    table_rows, ids_are_local = table_span(node, _IDS, table_size)
    if not ids_are_local or node.compiled:
        return Rule([[UNSPLIT, *features]], [[Unsplit(table_size), *features]], may_fail=True)

    def expand(op: Expansion) -> Sharded:
        by_segment = op.widened(op.operands[0])
        segments = op.operands[_SEGMENTS]
        if kind != "Sum":
            num_segments = by_segment.dims[0]
            ones = op.cast(op.apply("Equal", segments, segments), by_segment.dtype)
            sizes = op.apply("UnsortedSegmentSum", ones, segments, num_segments)
            divisors = op.apply("Maximum", sizes, op.constant(1, by_segment.dtype))
            if kind == "SqrtN":
                divisors = op.apply("Sqrt", divisors)
            divisors = op.apply("Reshape", divisors, [num_segments, *[1] * len(features)])
            by_segment = op.apply("RealDiv", by_segment, divisors)
        by_entry = op.apply("GatherV2", by_segment, segments, 0)
        sums = op.apply("UnsortedSegmentSum", by_entry, op.operands[_IDS], table_size)
        return op.cast(op.reduced(sums), gradient.dtype)

    declared = Rule(
        [],
        [],
        split_together=[ROW, "entry", "index"],
        expand_if_split=[ROW],
        expand=expand,
        may_fail=True,
    )
    gradient_rows, _ = table_span(node, _SEGMENTS)
    declared.operands = [[declared.label_span(ROW, gradient_rows), *features], ["entry"], ["entry"]]
    declared.results = [[declared.label_span("index", table_rows), *features]]
    return declared


@rule(" ".join(SPARSE_GRADIENTS), Trait.SHAPE_ONLY)
def sparse_bag_gradient(node: Node) -> Rule:
    """The gradient of only the table's rows that were used, sorted by id.

    Where nothing depends on that order, `passes/optimize/relax_uniques.py` replaces the op by
    others that can be split.
    """
    used_rows = Unsplit(Symbol(node.outputs[1], 0, "size").dim)
    return Rule([], [[used_rows, *map(Unsplit, node.inputs[0].dims[1:])], [used_rows]])
