"""Fuse an embedding lookup with the pooling that follows it into one `Bag` op.

This is PyTorch's `EmbeddingBag`. With the table split by rows, the lookup alone would send a row
for each id. A Bag pools the rows on the device that owns them, and sends one sum for each example.
It matches what `embedding_lookup_sparse`, feature columns and ragged lookups export, with or
without weights, a `Unique` of the ids, or a table that is partitioned into several variables.

    rows = GatherV2(table, ids, 0)
    y = SegmentSum(rows, segments)    ->    y = Bag(table, ids, segments)

The fused ops stay as dead code, since their shapes may still be read.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from dtx.ir import FLOATS, HALVES, DType, Function, Graph, Node, Value, dims
from dtx.ir.editing import Users, insert_before, mutate
from dtx.ir.traversal import source, written_resources
from dtx.passes.context import PassContext
from dtx.passes.typed_builder import TypedBuilder
from dtx.rules.helpers.operands import is_number, made_by
from dtx.rules.ops.bags import BAG, CHECKED_IDS, POOLINGS, TABLE_PARTITIONS, bag_attrs
from dtx.rules.ops.filtering import HAS_DERIVED_COUNTS, partitioned_range_size
from dtx.rules.traits import original

# POOLINGS, such as SparseSegmentSum, gather their rows themselves. These others take them as given.
_SEGMENT_OPS = (*POOLINGS, "SegmentSum", "SegmentMean", "UnsortedSegmentSum")
_LOOKUPS = ("Gather", "GatherV2", "ResourceGather")


class _PartitionedLookup(NamedTuple):
    """A lookup in a table that is stored as several variables."""

    lookups: list[Node]  # one for each variable
    ids: Node  # the DynamicPartition that sends each id to its variable
    positions: Node  # the DynamicPartition of the ids' positions, by which the rows are stitched


def fuse_bags(function: Function, context: PassContext) -> None:
    graph = function.graph
    if not any(node.op in _LOOKUPS or node.op in POOLINGS for node in graph.walk()):
        return
    has_rule = context.annotations[function].factors
    users = Users(graph)
    for region in graph.graphs():
        fusible = dict.fromkeys(n for n in region.nodes if n in has_rule and not n.compiled)
        for node in fusible:
            if node.op not in (*_SEGMENT_OPS, "Sum") or node.outputs[0].dtype not in FLOATS:
                continue
            fusion = _Fusion(node, region, fusible, users, context.pinned)
            if fusion.run():
                context.fused_away += fusion.chain
                context.invalidate_shapes(function)


class _Fusion:
    """Matches backwards from one pooling op, and turns that op into a Bag."""

    def __init__(
        self,
        pooling: Node,
        graph: Graph,
        fusible: Container[Node],
        users: Users,
        pinned: Container[Value],
    ) -> None:
        self._pooling = pooling
        self._graph = graph
        self._fusible = fusible
        self._users = users
        self._pinned = pinned
        self._builder = TypedBuilder(pooling, "pooling")
        self.chain: list[Node] = []  # the ops matched so far

    def run(self) -> bool:
        """Whether the pooling was fused. If not, the graph is unchanged."""
        is_fused = self._fuse_dense() if self._pooling.op == "Sum" else self._fuse_segments()
        if is_fused:
            insert_before(self._graph, self._pooling, self._builder.nodes)
        return is_fused

    def _fuse_dense(self) -> bool:
        """Fuse `Sum(gather(table, ids) * weights, axis=1)`, for a matrix of ids.

        Without weights no Bag is needed: each device looks up zeros for the rows that it lacks, and
        the sums are added. With weights that is wrong, since an infinite weight times 0 is NaN.
        """
        terms, axes = self._pooling.inputs
        product = self._match(terms, "Mul")
        sums_axis_1 = is_number(axes, 1) or is_number(axes, 1 - terms.rank)
        if not product or not sums_axis_1 or self._pooling.attrs["keep_dims"]:
            return False
        if any(symbol.anchor is source(terms) for symbol in dims.symbols(terms.dims)):
            return False  # A size is read from the product, so that would still be computed.
        rows, weights = _rows_and_weights(product, id_rank=2)
        if not rows.rank == weights.rank == terms.rank or not _is_one_per_id(weights, id_rank=2):
            return False
        if any(own == 1 and size != 1 for own, size in zip(rows.dims, terms.dims, strict=True)):
            return False  # The rows are broadcast, and each copy would be looked up anew.
        lookup = self._match_lookup(rows, id_rank=2)
        if lookup is None or not self._reads_steady_weight(lookup):
            return False

        table, ids = lookup.inputs[:2]
        if ids.dims != terms.dims[:2]:
            # A size of 1 may be broadcast to 0. The Bag would never see those ids, nor check them.
            name = self._builder.name_for(CHECKED_IDS)
            self._builder.node(name, CHECKED_IDS, [ids], {"rows": table.dims[0]}, ids.dtype)
        operands = [table, *_flatten_dense(self._builder, terms, ids, weights)]
        self._become_bag(lookup, operands, "UnsortedSegmentSum")
        return True

    def _fuse_segments(self) -> bool:
        """Fuse a pooling by segment ids. `segments` are those ids and any count of segments."""
        rows, *segments = self._pooling.inputs
        indices: Value | None = None  # which of `rows` are pooled, if not all of them in order
        weights: list[Value] = []  # none or one
        if self._pooling.op in POOLINGS:
            indices, *segments = segments
        elif product := self._match(rows, "Mul"):
            rows, weight = _rows_and_weights(product, id_rank=1)
            is_broadcast = rows.dims[:1] not in (weight.dims[:1], segments[0].shape)
            if is_broadcast or weight.rank != rows.rank or not _is_one_per_id(weight, id_rank=1):
                return False
            weights = [weight]

        lookup = None
        if indices is None:
            lookup = self._match_lookup(rows)
            if lookup:
                rows, indices = lookup.inputs[:2]
        if segments[0].rank != 1:
            return False

        # The distinct ids may have been looked up first, and `indices` then point into those rows.
        unique = _unique_behind(indices) if indices else None
        if indices is None or unique:
            stitch = self._match_stitch(rows)
            if stitch:
                return self._fuse_partitioned(stitch, indices, segments, weights)
        ids = indices
        if unique:
            lookup = self._match_lookup(rows)
            if lookup is None or source(lookup.inputs[1]) is not unique.outputs[0]:
                return False
            ids = unique.inputs[0]
        if lookup is None or ids is None or not self._reads_steady_weight(lookup):
            return False

        weights = [_weight_for_each(self._builder, weight, ids) for weight in weights]
        self._become_bag(lookup, [lookup.inputs[0], ids, *segments, *weights], self._pooling.op)
        return True

    def _fuse_partitioned(
        self, stitch: Node, indices: Value | None, segments: list[Value], weights: list[Value]
    ) -> bool:
        """Give each variable of a partitioned table a Bag of its own, and add up their sums."""
        partitioned = self._match_partitioned(stitch)
        dtype = self._pooling.outputs[0].dtype
        if partitioned is None or dtype in HALVES:
            return False
        form = bag_attrs(self._pooling.op)
        segment_ids, *segment_count = segments
        ids, owners = partitioned.ids.inputs
        # Each Bag sees only some entries, so the number of segments must not depend on them.
        has_every_segment = not form["has_count"] and _covers_all(segment_ids, indices or ids)
        if form["is_sorted"] and not has_every_segment:
            return False
        if not all(map(self._reads_steady_weight, partitioned.lookups)):
            return False

        builder = self._builder
        if indices:  # Undo the Unique.
            ids = builder.op("GatherV2", ids, indices, builder.literal(0), batch_dims=0)
            owners = builder.op("GatherV2", owners, indices, builder.literal(0), batch_dims=0)
        entries = [ids, segment_ids, *(_weight_for_each(builder, each, ids) for each in weights)]
        count = len(partitioned.lookups)
        partition_attrs = {"num_partitions": count, HAS_DERIVED_COUNTS: True}
        by_variable = [
            builder.results("DynamicPartition", value, owners, **partition_attrs)
            for value in entries
        ]

        sums = []
        partial_attrs = form | {"kind": "Sum", TABLE_PARTITIONS: count}
        for lookup, *own_entries in zip(partitioned.lookups, *by_variable, strict=True):
            own_ids, own_segments, *own_weights = own_entries
            operands = [lookup.inputs[0], own_ids, own_segments, *segment_count, *own_weights]
            bag = builder.node(builder.name_for(BAG), BAG, operands, partial_attrs, dtype)
            bag.effect = lookup.effect
            sums += bag.outputs
        result = builder.op("AddN", *sums)
        if form["kind"] != "Sum":
            result = builder.op("RealDiv", result, self._divisors(form["kind"], segment_ids))
        mutate(self._pooling, "Identity", [result], {"T": dtype})
        self.chain += [partitioned.positions, partitioned.ids]
        return True

    def _divisors(self, kind: str, segment_ids: Value) -> Value:
        """The length of each segment for a mean, or else its square root. No segment is empty."""
        builder = self._builder
        result = self._pooling.outputs[0]
        trues = builder.op("Equal", segment_ids, segment_ids)
        ones = builder.op("Cast", trues, DstT=result.dtype)
        lengths = builder.op("SegmentSum", ones, segment_ids)
        column_shape = builder.literal([-1, *[1] * (result.rank - 1)])
        lengths = builder.op("Reshape", lengths, column_shape)
        return lengths if kind == "Mean" else builder.op("Sqrt", lengths)

    def _become_bag(self, lookup: Node, operands: Sequence[Value], pooling_op: str) -> None:
        mutate(self._pooling, BAG, operands, bag_attrs(pooling_op))
        self._pooling.effect = lookup.effect

    def _reads_steady_weight(self, lookup: Node) -> bool:
        """Whether the table is a weight, and no state changes between the lookup and the pooling.

        A bad id will now fail at the pooling, and must not let an update run that it prevented.
        """
        table = original(lookup.inputs[0])
        is_weight = table.dtype == DType.resource and table.producer is None
        nodes = self._graph.nodes
        between = Graph(nodes=nodes[nodes.index(lookup) : nodes.index(self._pooling)])
        return is_weight and not written_resources(between)

    def _match(self, value: Value, *ops: str) -> Node | None:
        """The producer of `value`, if it is one of `ops` and nothing else needs its result.

        It looks through copies, and before a lookup through casts to a wider float. The ops that
        it passes join the chain.
        """
        node = value.producer
        if node is None or node not in self._fusible or not self._is_private(value):
            return None
        is_transparent = node.is_copy or (_is_widening(node) and "Mul" not in ops)
        matched = self._match(node.inputs[0], *ops) if is_transparent else node
        if matched is None or matched.op not in ops:
            return None
        self.chain.append(node)
        return matched

    def _is_private(self, value: Value) -> bool:
        """Whether it has one user, not counting those that only read its shape."""
        readers = [node for node in self._users.of(value) if not node.is_folded]
        has_one_user = len(readers) == 1 and not self._users.is_returned(value)
        return has_one_user and value not in self._pinned

    def _match_lookup(self, value: Value, id_rank: int = 1) -> Node | None:
        """A gather of whole rows."""
        node = self._match(value, *_LOOKUPS)
        if node is None or node.attrs.get("batch_dims"):
            return None
        _, ids, *axis = node.inputs
        takes_rows = all(is_number(each, 0) for each in axis)
        return node if takes_rows and ids.rank == id_rank else None

    def _match_stitch(self, rows: Value) -> Node | None:
        """A DynamicStitch, perhaps behind a Reshape that changes nothing."""
        length = len(self.chain)
        reshape = self._match(rows, "Reshape")
        if reshape and reshape.inputs[0].shape == rows.shape:
            rows = reshape.inputs[0]
        stitch = self._match(rows, "DynamicStitch", "ParallelDynamicStitch")
        if stitch is None:
            del self.chain[length:]
        return stitch

    def _match_partitioned(self, stitch: Node) -> _PartitionedLookup | None:
        count = len(stitch.inputs) // 2
        positions = stitch.inputs[:count]
        lookups = list(filter(None, map(self._match_lookup, stitch.inputs[count:])))
        if len(lookups) < count or count == 1 or partitioned_range_size(positions) is None:
            return None
        of_ids = made_by(lookups[0].inputs[1], "DynamicPartition")
        of_positions = made_by(positions[0], "DynamicPartition")
        if not of_ids or not of_positions:
            return None
        feeds_lookups = of_ids.outputs == [source(lookup.inputs[1]) for lookup in lookups]
        have_same_owners = source(of_ids.inputs[1]) is source(of_positions.inputs[1])
        if feeds_lookups and have_same_owners and of_ids.inputs[0].rank == 1:
            return _PartitionedLookup(lookups, of_ids, of_positions)
        return None


def _is_widening(node: Node) -> bool:
    if node.op != "Cast":
        return False
    narrow = node.inputs[0].dtype
    return narrow in FLOATS and narrow.size < node.outputs[0].dtype.size


def _is_one_per_id(value: Value, id_rank: int) -> bool:
    return set(value.dims[id_rank:]) <= {1}


def _rows_and_weights(product: Node, id_rank: int) -> tuple[Value, Value]:
    """The two operands of a Mul. The weights are the one with a single number for each id."""
    rows, weights = sorted(product.inputs, key=lambda value: _is_one_per_id(value, id_rank))
    return rows, weights


def _unique_behind(indices: Value) -> Node | None:
    """The Unique whose second result these indices are."""
    unique = made_by(indices, "Unique")
    return unique if unique and source(indices) is unique.outputs[1] else None


def _covers_all(segment_ids: Value, entries: Value) -> bool:
    """Whether the segment ids, one for each entry, surely ascend and name every segment."""
    locality = segment_ids.locality
    if locality is None:
        return False
    return locality.is_ordered and locality.covers and entries.shape == (locality.source,)


def _weight_for_each(builder: TypedBuilder, weights: Value, ids: Value) -> Value:
    """One weight for each id. A separate feature has its own length, which may be 1."""
    if weights.dims[:1] == ids.shape:
        return weights
    length = builder.op("Shape", ids, out_type=DType.int32)
    ones = builder.literal([1] * (weights.rank - 1))
    shape = builder.op("ConcatV2", length, ones, builder.literal(0))
    return builder.op("BroadcastTo", weights, shape)


def _flatten_dense(builder: TypedBuilder, terms: Value, ids: Value, weights: Value) -> list[Value]:
    """A Bag's ids, segment ids, segment count and weights, from matrices of ids and weights.

    Both broadcast to the first two sizes of `terms`.
    """
    zero = builder.literal(0)
    one = builder.literal(1)
    sizes = builder.op("Shape", terms, out_type=DType.int32)
    count = builder.op("GatherV2", sizes, builder.literal(0), zero, batch_dims=0)
    matrix_shape = builder.op("GatherV2", sizes, builder.literal([0, 1]), zero, batch_dims=0)

    def flattened(matrix: Value, inner_sizes: list[int]) -> Value:
        shape = builder.op("ConcatV2", matrix_shape, builder.literal(inner_sizes), zero)
        full = builder.op("BroadcastTo", matrix, shape)
        return builder.op("Reshape", full, builder.literal([-1, *inner_sizes]))

    row_numbers = builder.op("ExpandDims", builder.op("Range", zero, count, one), one)
    flat_ids = flattened(ids, [])
    segment_ids = flattened(row_numbers, [])
    return [flat_ids, segment_ids, count, flattened(weights, [1] * (terms.rank - 2))]
