"""Joining a lookup in a weight with the pooling that follows it, so that the rows need never leave the table."""

from collections import Counter
from collections.abc import Callable, Container

from dtx.ir import FLOATS, HALVES, DType, Function, Graph, Node, Value, dims, traversal
from dtx.ir.traversal import source
from dtx.passes.adding import Adder
from dtx.passes.context import PassContext
from dtx.rules.helpers.operands import is_number, made_by
from dtx.rules.ops.bags import BAG, CHECKED_IDS, PARTS, POOLINGS, form_of
from dtx.rules.ops.filtering import IS_EVEN, permuted
from dtx.rules.traits import original

_BY_SEGMENT = (*POOLINGS, "SegmentSum", "SegmentMean", "UnsortedSegmentSum")


def fuse_bags(function: Function, context: PassContext) -> None:
    graph = function.graph
    if absorbed := _run(graph, context.annotations[function].factors, context.pinned.__contains__):
        context.fused_away += absorbed
        context.invalidate_shapes(function)


def _run(graph: Graph, ruled: Container[Node], is_pinned: Callable[[Value], bool]) -> list[Node]:
    """Returns the ops whose work and checks the bags have taken over. They stay, since their shapes may be read."""
    computing = (
        node
        for node in graph.walk()
        if not node.outputs or not all(each.is_known for each in node.outputs)
    )
    uses = Counter(value for node in computing for value in node.inputs)
    uses.update(value for each in graph.graphs() for value in each.results)
    absorbed: list[Node] = []
    for each in graph.graphs():
        usable = dict.fromkeys(node for node in each.nodes if node in ruled and not node.compiled)
        for node in usable:
            if node.op in (*_BY_SEGMENT, "Sum") and node.outputs[0].dtype in FLOATS:
                chain = _Chain(
                    each, lambda value: uses[value] == 1 and not is_pinned(value), usable
                )
                absorbed += chain.fuse_dense(node) if node.op == "Sum" else chain.fuse(node)
    return absorbed


class _Chain:
    """Walks back from one pooling op, through results that nothing else needs."""

    def __init__(
        self, graph: Graph, is_private: Callable[[Value], bool], usable: Container[Node]
    ) -> None:
        self._graph, self._is_private, self._usable = graph, is_private, usable
        self._passed: list[Node] = []

    def _maker(self, value: Value, *ops: str) -> Node | None:
        node = value.producer
        if node is None or node not in self._usable or not self._is_private(value):
            return None
        is_wider = (
            node.op == "Cast"
            and node.inputs[0].dtype in FLOATS
            and node.inputs[0].dtype.size < value.dtype.size
        )
        found = (
            self._maker(node.inputs[0], *ops)
            if node.is_copy or (is_wider and "Mul" not in ops)
            else node
        )
        if found is None or found.op not in ops:
            return None
        self._passed.append(node)
        return found

    def _lookup(self, value: Value, rank: int = 1) -> Node | None:
        node = self._maker(value, "Gather", "GatherV2", "ResourceGather")
        is_plain = (
            node
            and not node.attrs.get("batch_dims")
            and all(is_number(axis, 0) for axis in node.inputs[2:])
        )
        return node if node and is_plain and node.inputs[1].rank == rank else None

    def fuse_dense(self, node: Node) -> list[Node]:
        """The sum of each row of a weighted matrix of lookups.

        Without weights, the devices' parts of the rows can just be added up. An infinite weight makes NaN of a zero.
        """
        terms, product = node.inputs[0], self._maker(node.inputs[0], "Mul")
        is_by_row = not node.attrs["keep_dims"] and any(
            is_number(node.inputs[1], at) for at in (1, 1 - terms.rank)
        )
        if (
            not product
            or not is_by_row
            or any(each.anchor is source(terms) for each in dims.symbols(terms.dims))
        ):
            return []
        rows, weights = sorted(product.inputs, key=lambda each: set(each.dims[2:]) <= {1})
        if not rows.rank == weights.rank == terms.rank or not set(weights.dims[2:]) <= {1}:
            return []
        if any(own == 1 != size for own, size in zip(rows.dims, terms.dims, strict=True)):
            return []  # Each copy of a row would be looked up anew.
        if (lookup := self._lookup(rows, rank=2)) is None or not self._is_steady_weight(
            lookup, node
        ):
            return []
        add, (table, ids) = _BagAdder(self._graph, node), lookup.inputs[:2]
        if (
            ids.dims != terms.dims[:2]
        ):  # A size of 1 may be stretched to 0, and the bag would never see those ids.
            add.node(CHECKED_IDS, [ids], {"rows": table.dims[0]}, [ids.dtype])
        node.inputs = [table, *add.entries(terms, ids, weights)]
        node.op, node.attrs, node.effect = BAG, form_of("UnsortedSegmentSum"), lookup.effect
        return self._passed

    def fuse(self, node: Node) -> list[Node]:
        rows, segments, weights, places = node.inputs[0], node.inputs[1:], [], None
        if node.op in POOLINGS:
            places, *segments = segments
        elif product := self._maker(rows, "Mul"):
            rows, *weights = sorted(product.inputs, key=lambda each: set(each.dims[1:]) <= {1})
            is_stretched = rows.dims[:1] not in (weights[0].dims[:1], segments[0].shape)
            if is_stretched or weights[0].rank != rows.rank or not set(weights[0].dims[1:]) <= {1}:
                return []
        lookup = None if places else self._lookup(rows)
        rows, places = lookup.inputs[:2] if lookup else (rows, places)
        ids, unique = places, places and made_by(places, "Unique")
        if segments[0].rank != 1:
            return []
        if (not places or (unique and source(places) is unique.outputs[1])) and (
            stitch := self._stitch(rows)
        ):
            return self._fuse_parts(node, stitch, places, segments, weights)
        if places and unique and source(places) is unique.outputs[1]:
            lookup = self._lookup(rows)
            if lookup is None or source(lookup.inputs[1]) is not unique.outputs[0]:
                return []
            ids = unique.inputs[0]
        if lookup is None or ids is None or not self._is_steady_weight(lookup, node):
            return []
        add = _BagAdder(self._graph, node)
        node.inputs = [
            lookup.inputs[0],
            ids,
            *segments,
            *(add.one_for_each(each, ids) for each in weights),
        ]
        node.op, node.attrs, node.effect = BAG, form_of(node.op), lookup.effect
        return self._passed

    def _stitch(self, rows: Value) -> Node | None:
        known = len(self._passed)
        reshape = self._maker(rows, "Reshape")
        rows = reshape.inputs[0] if reshape and reshape.inputs[0].shape == rows.shape else rows
        if (stitch := self._maker(rows, "DynamicStitch", "ParallelDynamicStitch")) is None:
            del self._passed[known:]
        return stitch

    def _dealt_out(self, stitch: Node) -> tuple[list[Node], Node, Node] | None:
        """If it joins lookups in the parts of a table: those, and the ops that deal out their ids and their places."""
        count = len(stitch.inputs) // 2
        lookups = [each for rows in stitch.inputs[count:] if (each := self._lookup(rows))]
        if len(lookups) < count or count == 1 or permuted(stitch.inputs[:count]) is None:
            return None
        ids, numbers = (
            made_by(each, "DynamicPartition") for each in (lookups[0].inputs[1], stitch.inputs[0])
        )
        if not numbers or not ids or ids.outputs != [source(each.inputs[1]) for each in lookups]:
            return None
        is_alike = source(ids.inputs[1]) is source(numbers.inputs[1]) and ids.inputs[0].rank == 1
        return (lookups, ids, numbers) if is_alike else None

    def _fuse_parts(
        self,
        node: Node,
        stitch: Node,
        places: Value | None,
        segments: list[Value],
        weights: list[Value],
    ) -> list[Node]:
        """Each variable of a partitioned table gets a bag of its own, and their sums are added."""
        if (found := self._dealt_out(stitch)) is None or node.outputs[0].dtype in HALVES:
            return []
        (lookups, ids, numbers), form, known = found, form_of(node.op), segments[0].locality
        is_aligned = (
            known and known.is_ordered and (places or ids.inputs[0]).shape == (known.source,)
        )
        has_all_rows = known and is_aligned and known.covers and not form["has_count"]
        if (form["is_sorted"] and not has_all_rows) or not all(
            self._is_steady_weight(each, node) for each in lookups
        ):
            return []
        add, dtype = _BagAdder(self._graph, node), node.outputs[0].dtype
        own, part = (
            add("GatherV2", each, places, add.constant(0), batch_dims=0)[0] if places else each
            for each in ids.inputs
        )
        sent = (own, segments[0], *(add.one_for_each(each, own) for each in weights))
        dealing = {"num_partitions": len(lookups), IS_EVEN: True}
        parts = zip(
            lookups, *(add("DynamicPartition", each, part, **dealing) for each in sent), strict=True
        )
        sums = []
        for lookup, part_ids, part_segments, *part_weights in parts:
            operands = [lookup.inputs[0], part_ids, part_segments, *segments[1:], *part_weights]
            bag = add.node(BAG, operands, form | {"kind": "Sum", PARTS: len(lookups)}, [dtype])
            bag.effect = lookup.effect
            sums += bag.outputs
        (result,) = add("AddN", *sums)
        if form["kind"] != "Sum":  # No bag is empty.
            ones = add("Cast", add("Equal", segments[0], segments[0])[0], DstT=dtype)
            (sizes,) = add("SegmentSum", *ones, segments[0])
            (sizes,) = add("Reshape", sizes, add.constant([-1, *[1] * (node.outputs[0].rank - 1)]))
            (result,) = add(
                "RealDiv", result, sizes if form["kind"] == "Mean" else add("Sqrt", sizes)[0]
            )
        node.op, node.attrs, node.inputs = "Identity", {"T": dtype}, [result]
        return [*self._passed, numbers, ids]

    def _is_steady_weight(self, lookup: Node, pooling: Node) -> bool:
        """Whether it looks into a weight, and no state changes before the pooling, where a bad id will now fail."""
        table, nodes = lookup.inputs[0], self._graph.nodes
        between = Graph(nodes=nodes[nodes.index(lookup) : nodes.index(pooling)])
        is_weight = original(table).dtype == DType.resource and original(table).producer is None
        return is_weight and not traversal.written_resources(between)


class _BagAdder(Adder):
    def __init__(self, graph: Graph, pooling: Node) -> None:
        super().__init__(graph, pooling, "pooling")

    def one_for_each(self, weights: Value, ids: Value) -> Value:
        """Weights that are a feature of their own have a count of their own, and one would be stretched."""
        if weights.dims[:1] == ids.shape:
            return weights
        (length,), ones = (
            self("Shape", ids, out_type=DType.int32),
            self.constant([1] * (weights.rank - 1)),
        )
        return self("BroadcastTo", weights, *self("ConcatV2", length, ones, self.constant(0)))[0]

    def entries(self, terms: Value, ids: Value, weights: Value) -> list[Value]:
        """A Bag's ids, segments, count and weights, from matrices that broadcast to the first two sizes of `terms`."""
        zero, one, ones = self.constant(0), self.constant(1), [1] * (terms.rank - 2)
        (sizes,) = self("Shape", terms, out_type=DType.int32)
        count, shape = (
            self("GatherV2", sizes, self.constant(at), zero, batch_dims=0)[0] for at in (0, [0, 1])
        )

        def flat(matrix: Value, inner: list[int]) -> Value:
            (full,) = self(
                "BroadcastTo", matrix, *self("ConcatV2", shape, self.constant(inner), zero)
            )
            return self("Reshape", full, self.constant([-1, *inner]))[0]

        (segments,) = self("ExpandDims", *self("Range", zero, count, one), one)
        return [flat(ids, []), flat(segments, []), count, flat(weights, ones)]
