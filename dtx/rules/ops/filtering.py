"""Ops that filter, partition or merge entries by their values. Each device keeps the entries of its
own rows.
"""

from collections.abc import Sequence
from dataclasses import replace

from dtx.emit import Ref
from dtx.ir import Count, Dim, Locality, Node, Span, Value, dims
from dtx.ir.traversal import source
from dtx.rules.declaration import UNSPLIT, Entry, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import counts_up, labels, made_by
from dtx.rules.helpers.routing import Delivery, Router, locality_of, shift_indices
from dtx.rules.helpers.rowwise import ROW, RowWise
from dtx.rules.traits import Trait
from dtx.spmd import Sharded

# `passes/optimize/relax_uniques.py` gives a Unique one of these two attributes if its result need
# not be exact. With this one, a value may repeat across blocks. The attribute is true if the values
# may come in any order too.
MAY_REPEAT = "_dtx_may_repeat"
# The values, in any order, index the rows of a variable. The attribute is the number of those rows.
INDEXES_ROWS = "_dtx_indexes_rows"
# An attribute of a DynamicPartition whose costs depend only on the total size of its results.
# Taking the results to be equally large is then no guess, so their counts are `is_derived`.
HAS_DERIVED_COUNTS = "_dtx_is_even"


def _first_dim_span(value: Value) -> Span:
    """How a tensor's first dimension is split. A flattened tensor is split as it was before."""
    size = value.dims[0]
    reshape = None if value.is_known else made_by(value, "Reshape")
    if reshape is None or not reshape.inputs[0].dims:
        return Span(size)
    rows = reshape.inputs[0].dims[0]
    per_row = None if rows == 1 else dims.quotient(size, rows)
    return Span(size) if per_row is None else Span(rows, per_row)


@rule("Where")
def where(node: Node) -> Rule:
    """Each device finds the true elements of its own rows, and gives their global coordinates."""
    mask = node.inputs[0]
    if node.compiled or not mask.rank:
        return Rule([], [[UNSPLIT, Unsplit(mask.rank)]], may_fail=True)
    rows = _first_dim_span(mask)
    count = node.outputs[0].counted(Count(dims.product(mask.dims), cause=("where", source(mask))))

    def emit(device: Local) -> Ref:
        coordinates = device.unchanged()[0]
        return shift_indices(device, coordinates, device.span(ROW, rows).start, mask.rank)

    declared = Rule(
        [],
        [["found", Unsplit(mask.rank)]],
        sizes={"found": count},
        split_together=[ROW, "found"],
        emit=emit,
        localities={0: Locality(count, rows, columns=mask.dims[1:] or None)},
    )
    declared.operands = [[declared.label_span(ROW, rows), *[UNSPLIT] * (mask.rank - 1)]]
    return declared


@rule("DynamicPartition")
def dynamic_partition(node: Node) -> Rule:
    """Each device partitions its own rows."""
    data, partitions = node.inputs
    result_count = len(node.outputs)
    features = labels(data.rank - partitions.rank)
    if node.compiled or not partitions.rank:
        operand = [*[UNSPLIT] * partitions.rank, *features]
        return Rule([operand], [[UNSPLIT, *features]] * result_count, may_fail=True)

    usual_size = dims.ceil_divide(dims.product(partitions.dims), result_count)
    # The op's blocks may be those of either operand, so both decide the blocks of the results.
    cause = (source(partitions), data.dims[0])
    counts = [
        value.counted(
            Count(usual_size, cause=(cause, slot), is_derived=HAS_DERIVED_COUNTS in node.attrs)
        )
        for slot, value in enumerate(node.outputs)
    ]
    result_labels = [f"part {slot}" for slot in range(result_count)]
    entries: list[Entry] = [ROW, *[UNSPLIT] * (partitions.rank - 1)]
    declared = Rule(
        [[*entries, *features], entries],
        [[label, *features] for label in result_labels],
        sizes=dict(zip(result_labels, counts, strict=True)),
        split_together=[ROW, *result_labels],
        may_fail=True,
    )
    locality = locality_of(data, is_vector=True)
    if locality and partitions.shape == (locality.source,):
        declared.localities = {
            slot: replace(locality, source=count, covers=False) for slot, count in enumerate(counts)
        }
    return declared


def partitioned_range_size(indices: Sequence[Value]) -> Dim | None:
    """Returns n if these tensors are all the results of a DynamicPartition of `range(n)`."""
    partition = made_by(indices[0], "DynamicPartition")
    if partition is None or not indices[0].locality:
        return None
    if partition.outputs != [source(value) for value in indices]:
        return None
    numbers = partition.inputs[0]
    return numbers.dims[0] if counts_up(numbers, numbers.dims[0]) else None


@rule("DynamicStitch ParallelDynamicStitch")
def dynamic_stitch(node: Node) -> Rule:
    """The rows can be split only where the op undoes a DynamicPartition."""
    count = len(node.inputs) // 2
    index_operands = node.inputs[:count]
    features = labels(node.inputs[count].rank - node.inputs[0].rank)
    size = partitioned_range_size(index_operands)
    if size is None:
        data = [[*[UNSPLIT] * indices.rank, *features] for indices in index_operands]
        return Rule([*[None] * count, *data], [[UNSPLIT, *features]], may_fail=True)
    rows = RowWise(node, Span(size))
    for position in range(count):
        rows.takes_entries(position, count + position, rest=features)
    rows.gives_rows(0, *features)
    return rows.rule()


@rule("UniqueWithCounts", Trait.SHAPE_ONLY)
def exact_unique(node: Node) -> Rule:
    results = [[UNSPLIT], [Unsplit(node.inputs[0].dims[0])], [UNSPLIT]]
    return Rule([], results[: len(node.outputs)], may_fail=True)


@rule("Unique")
def unique(node: Node) -> Rule:
    """A Unique is split only if it has the attribute `MAY_REPEAT` or `INDEXES_ROWS`.

    With the first, each device finds the distinct values of its block. With the second, it finds
    those of all the ids that point into its block of the variable.
    """
    size = node.inputs[0].dims[0]
    table_rows = node.attrs.get(INDEXES_ROWS)
    if table_rows is None and MAY_REPEAT not in node.attrs:
        return exact_unique(node)
    count = node.outputs[0].counted(Count(size))
    router = Router(ROW, Span(table_rows or 0))

    def global_positions(device: Local) -> Ref:
        return device.shifted(device.inputs[0], device.range(ROW, count).start)

    def expand(op: Expansion) -> Sequence[Sharded]:
        delivery = router.deliver(op, op.operands[0]) if table_rows else Delivery([op.operands[0]])
        positions = op.result(1)
        answers = delivery.answers(op, positions)
        values = op.result(0)
        local_positions = op.tensor(answers.dtype, answers.dims, answers.sharding)
        op.local(None, delivery.tensors, [values, local_positions])
        op.local(global_positions, [local_positions], [answers])
        return [values, delivery.send_back(answers, positions)]

    if table_rows:
        localities = {0: Locality(count, Span(table_rows), is_ordered=False)}
    else:
        localities = {1: Locality(size, Span(count), is_ordered=False)}
    return Rule(
        [[ROW]],
        [["distinct"], [ROW]],
        sizes={"distinct": count},
        split_together=[ROW, "distinct"],
        expand_if_split=[ROW],
        expand=expand,
        emit_hooks=[router.owners, global_positions],
        localities=localities,
    )


@rule("LowerBound UpperBound")
def search_sorted(_: Node) -> Rule:
    return Rule([["batch", UNSPLIT], ["batch", "value"]], [["batch", "value"]], fails_on_empty=True)
