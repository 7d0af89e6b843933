"""Ops that pick, sort out or merge entries by their data. Each device keeps those of its own rows."""

from collections.abc import Sequence
from dataclasses import replace

from dtx.emit import Ref
from dtx.ir import Count, Dim, Locality, Node, Span, Value, dims
from dtx.ir.traversal import source
from dtx.rules.declaration import UNSPLIT, Entry, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import counts_up, labels, made_by
from dtx.rules.helpers.routing import Delivery, Router, locality_of, moved
from dtx.rules.helpers.rowwise import ROW, RowWise
from dtx.rules.traits import Trait
from dtx.spmd import Sharded

# The attributes that `passes/optimize/relax_uniques.py` gives a Unique whose result nothing depends on in every detail.
MAY_REPEAT = "_dtx_may_repeat"  # true if its values may come in any order too
INDEXES_ROWS = "_dtx_indexes_rows"  # of a variable with so many, in any order
IS_EVEN = "_dtx_is_even"  # on a DynamicPartition: only the sum of its parts' sizes counts for costs


def _leading(value: Value) -> Span:
    """A flattened tensor is split as it was before."""
    flattening = None if value.is_known else made_by(value, "Reshape")
    rows = flattening.inputs[0].dims[:1] if flattening else ()
    inner = dims.quotient(value.dims[0], rows[0]) if rows and rows[0] != 1 else None
    return Span(value.dims[0]) if inner is None else Span(rows[0], inner)


@rule("Where")
def where(node: Node) -> Rule:
    mask = node.inputs[0]
    if node.compiled or not mask.rank:
        return Rule([], [[UNSPLIT, Unsplit(mask.rank)]], fails=True)
    rows, count = (
        _leading(mask),
        node.outputs[0].counted(Count(dims.product(mask.dims), ("where", source(mask)))),
    )

    def own(device: Local) -> Ref:
        return moved(device, device.unchanged()[0], device.span(ROW, rows).start, mask.rank)

    declared = Rule(
        [], [["found", Unsplit(mask.rank)]], {"found": count}, together=[ROW, "found"], emit=own
    )
    declared.operands = [[declared.spanning(ROW, rows), *[UNSPLIT] * (mask.rank - 1)]]
    declared.localities = {0: Locality(count, rows, columns=mask.dims[1:] or None)}
    return declared


@rule("DynamicPartition")
def dynamic_partition(node: Node) -> Rule:
    (data, partitions), ways = node.inputs, len(node.outputs)
    inner = labels(data.rank - partitions.rank)
    if node.compiled or not partitions.rank:
        return Rule(
            [[*[UNSPLIT] * partitions.rank, *inner]], [[UNSPLIT, *inner]] * ways, fails=True
        )
    usual, parts = (
        dims.ceil_divide(dims.product(partitions.dims), ways),
        [f"part {at}" for at in range(ways)],
    )
    is_even, cause = (
        IS_EVEN in node.attrs,
        (source(partitions), data.dims[0]),
    )  # Its blocks may be those of either.
    counts = [
        value.counted(Count(usual, (cause, at), is_even)) for at, value in enumerate(node.outputs)
    ]
    entries: list[Entry] = [ROW, *[UNSPLIT] * (partitions.rank - 1)]
    declared = Rule(
        [[*entries, *inner], entries], [[part, *inner] for part in parts], together=[ROW, *parts]
    )
    declared.sizes, declared.fails = dict(zip(parts, counts, strict=True)), True
    known = locality_of(data, is_vector=True)
    if known and partitions.shape == (known.source,):
        declared.localities = {
            at: replace(known, source=count, covers=False) for at, count in enumerate(counts)
        }
    return declared


def permuted(indices: Sequence[Value]) -> Dim | None:
    """How many there are, if they are all the parts of the numbers up to that."""
    partition = made_by(indices[0], "DynamicPartition")
    if (
        partition is None
        or partition.outputs != list(map(source, indices))
        or not indices[0].locality
    ):
        return None
    numbers = partition.inputs[0]
    return numbers.dims[0] if counts_up(numbers, numbers.dims[0]) else None


@rule("DynamicStitch ParallelDynamicStitch")
def dynamic_stitch(node: Node) -> Rule:
    count = len(node.inputs) // 2
    inner = labels(node.inputs[count].rank - node.inputs[0].rank)
    if (size := permuted(node.inputs[:count])) is None:
        data = [[*[UNSPLIT] * indices.rank, *inner] for indices in node.inputs[:count]]
        return Rule([*[None] * count, *data], [[UNSPLIT, *inner]], fails=True)
    rows = RowWise(node, Span(size))
    for at in range(count):
        rows.takes_entries(at, count + at, rest=inner)
    rows.gives_rows(0, *inner)
    return rows.rule()


@rule("UniqueWithCounts", Trait.SHAPE_ONLY)
def exact_unique(node: Node) -> Rule:
    return Rule(
        [],
        [[UNSPLIT], [Unsplit(node.inputs[0].dims[0])], [UNSPLIT]][: len(node.outputs)],
        fails=True,
    )


@rule("Unique")
def unique(node: Node) -> Rule:
    size, table = node.inputs[0].dims[0], node.attrs.get(INDEXES_ROWS)
    if table is None and MAY_REPEAT not in node.attrs:
        return exact_unique(node)
    count, router = node.outputs[0].counted(Count(size)), Router(ROW, Span(table or 0))

    def positions(device: Local) -> Ref:
        return device.shifted(device.inputs[0], device.range(ROW, count).start)

    def expand(op: Expansion) -> Sequence[Sharded]:
        """Each device finds the distinct values of its block, or else of the ids in its block of the variable."""
        delivery = router.deliver(op, op.given[0]) if table else Delivery([op.given[0]])
        places = delivery.answers(op, result := op.result(1))
        values, own = op.local(
            None,
            delivery.tensors,
            [op.result(0), op.tensor(places.dtype, places.dims, places.sharding)],
        )
        return [values, delivery.back(op.local(positions, [own], [places])[0], result)]

    declared = Rule(
        [[ROW]],
        [["distinct"], [ROW]],
        {"distinct": count},
        together=[ROW, "distinct"],
        special=[ROW],
    )
    declared.expand, declared.emit_hooks = expand, [router.owners, positions]
    declared.localities = (
        {0: Locality(count, Span(table), is_ordered=False)}
        if table
        else {1: Locality(size, Span(count), is_ordered=False)}
    )
    return declared


@rule("LowerBound UpperBound")
def search_sorted(_: Node) -> Rule:
    return Rule([["batch", UNSPLIT], ["batch", "value"]], [["batch", "value"]], fails_on_empty=True)
