"""Lookups. In a split table, each device looks up the rows that it has, and a pending sum combines
them. Where one axis splits both the table and the indices, each index is sent to the device that
owns its row, and the row comes back.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from dtx.emit import Ref
from dtx.ir import FLOATS, INDICES, INTEGERS, Dim, DType, Effect, Node, Span, dims
from dtx.rules.declaration import UNSPLIT, CannotShard, Dims, Rule, rule
from dtx.rules.expansion import Expansion, Local, reshaped
from dtx.rules.helpers import grouped_routing
from dtx.rules.helpers.operands import axis_of, elements, labels, named
from dtx.rules.helpers.routing import Router, checked_indices, in_range, shift_indices, table_span
from dtx.rules.helpers.sliding import sliding_windows
from dtx.rules.helpers.stacks import fetch_row
from dtx.rules.helpers.xla_semantics import clamped
from dtx.rules.traits import Trait, is_weight, mark
from dtx.sharding import DimLayout, Reducer, Sharding
from dtx.sharding.tensor_sharding import splits_of
from dtx.spmd import Label, Sharded

mark("*Gather*", Trait.GATHERS)
mark("ResourceGather*", Trait.ONLY_READS | Trait.INDEXES_VARIABLE)


def indices_in_block(
    device: Local,
    indices: Ref,
    indexed: Sequence[Label],
    *,
    is_vector: bool = False,
    by_row: bool = False,
    allow_negative: bool = False,
    picked: Dim = 1,
) -> tuple[Ref, Ref]:
    """The indices relative to this device's block, and a mask of those that lie in the block.

    With `is_vector`, the last dimension of `indices` has one coordinate for each indexed label.
    With `by_row`, each block of the first label has indices of its own. `allow_negative` and
    `picked` are passed to `checked_indices`.
    """

    def per_label(values: Sequence[Dim]) -> Dim | Sequence[Dim]:
        return values if is_vector else values[0]

    if indices.dtype != DType.int64:
        indices = device.cast(indices, DType.int32)
    sizes = [device.kernel.sizes[label] for label in indexed]
    # Of the blocks that see the same indices, the first checks them. All blocks do before a write,
    # so that none is changed, and along a count, whose first block may be empty.
    is_first_block = not any(map(device.block, indexed[1:] if by_row else indexed))
    if is_first_block or device.origin.effect == Effect.WRITES or any(map(dims.count_of, sizes)):
        indices = checked_indices(device, indices, per_label(sizes), allow_negative, picked)
    blocks = [device.range(label) for label in indexed]
    starts = device.ints(per_label([block.start for block in blocks]), indices.dtype)
    relative = device.op("Sub", indices, starts)
    inside = in_range(device, relative, per_label([block.count for block in blocks]))
    if is_vector:
        inside = device.op("All", inside, -1)
    return relative, inside


def lookup_reducers(indexed: Iterable[Label], dtype: DType) -> dict[Label, Reducer]:
    """The reductions that combine what each block of a table has found. Strings have none."""
    if dtype in FLOATS | INTEGERS or "complex" in dtype.name:
        return dict.fromkeys(indexed, Reducer.PICK)
    if dtype == DType.bool:
        return dict.fromkeys(indexed, Reducer.ANY)
    return {}


@dataclass
class _Lookup:
    """The rule and the hooks of a gather. Each of the table's labels is its dimension."""

    node: Node
    index_labels: Dims  # without the last dimension of a GatherNd's indices
    result_labels: Dims
    indexed: Sequence[int]  # the table's dimensions that the indices point into
    is_vector: bool = False  # each index is a vector of coordinates, as in GatherNd

    @property
    def _ignores_bad_indices(self) -> bool:
        return self.node.attrs.get("bad_indices_policy") == "IGNORE"

    @property
    def _indexed_sizes(self) -> list[Dim]:
        return [self.node.inputs[0].dims[dim] for dim in self.indexed]

    def rule(self) -> Rule:
        node = self.node
        index_operand = [*self.index_labels, UNSPLIT] if self.is_vector else self.index_labels
        declared = Rule(
            [labels(node.inputs[0]), index_operand],
            [self.result_labels],
            reduce=lookup_reducers(self.indexed, node.outputs[0].dtype),
            emit=self._emit,
            contiguous=self.indexed,
            may_fail=True,
        )
        declared.fails_on_empty = self.is_vector or not all(
            isinstance(size, int) for size in self._indexed_sizes
        )
        if len(self.indexed) == 1:
            declared.index_operand = (1, self._indexed_sizes[0])
        if 0 not in self.indexed:
            return declared
        row = None if self.is_vector else _constant_row(node)
        if row is None:
            self._add_routing(declared)
        else:
            _fetch_row_from_owner(declared, row)
        return declared

    def _emit(self, device: Local) -> Sequence[Ref] | Ref:
        """Looks up the indices in a device's block, and gives the sum's identity for the others."""
        node = self.node
        dtype = node.outputs[0].dtype
        if not any(map(device.axes, self.indexed)):
            return device.unchanged()
        is_first_block = not any(map(device.block, self.indexed))
        if not is_first_block and any(device.range(dim).count == 0 for dim in self.indexed):
            # A variable's block may be empty, and then no index is valid.
            return device.fill(device.shape(), device.results[0].neutral_element, dtype)

        # GatherNd checks its indices even if its result is empty.
        picked = 1 if self.is_vector else dims.product(node.outputs[0].dims)
        indices = self._effective_indices(device)
        relative, inside = indices_in_block(
            device, indices, self.indexed, is_vector=self.is_vector, picked=picked
        )
        keep = device.op("ExpandDims", inside, -1) if self.is_vector else inside
        safe = device.op("SelectV2", keep, relative, device.ints(0, relative.dtype))
        rows = device.with_operands({1: safe}, Tindices=safe.dtype)[0]
        identity = device.constant(device.results[0].neutral_element, dtype)
        if self._ignores_bad_indices and is_first_block:
            # The first block answers an index out of range with zeros.
            given = device.cast(device.inputs[1], relative.dtype)
            within = in_range(device, given, self._indexed_sizes)
            is_valid = device.op("All", within, -1)
            rows = self._select_by_index(device, is_valid, rows, device.constant(0, dtype))
            is_bad = device.op("LogicalNot", device.op("All", within, -1))
            inside = device.op("LogicalOr", inside, is_bad)
        return self._select_by_index(device, inside, rows, identity)

    def _effective_indices(self, device: Local) -> Ref:
        """The indices as the original takes them. If it is compiled, XLA clamps them."""
        if not self.node.compiled or self._ignores_bad_indices:
            return device.inputs[1]
        sizes = self._indexed_sizes if self.is_vector else self._indexed_sizes[0]
        return clamped(device, device.inputs[1], device.ints(sizes, DType.int64))

    def _select_by_index(self, device: Local, condition: Ref, rows: Ref, otherwise: Ref) -> Ref:
        """Selects from a result's block by a condition that has one element for each index."""
        # Neighbouring dimensions are merged first, since SelectV2 broadcasts only a few.
        merged_shape = []
        condition_shape = []
        sized = zip(self.result_labels, device.shape(), strict=True)
        for is_index, group in itertools.groupby(sized, lambda pair: pair[0] in self.index_labels):
            merged_size = dims.product(size for _, size in group)
            merged_shape.append(merged_size)
            condition_shape.append(merged_size if is_index else 1)
        condition = device.op("Reshape", condition, condition_shape)
        rows = device.op("Reshape", rows, merged_shape)
        selected = device.op("SelectV2", condition, rows, otherwise)
        return device.op("Reshape", selected, device.shape())

    def _add_routing(self, declared: Rule) -> None:
        """Where possible, lets one axis split both the indices and the table's first dimension."""
        node = self.node
        table, indices = node.inputs[:2]
        is_vector = self.is_vector
        depth = len(self.indexed)
        can_combine = bool(declared.reduce)
        span, are_local = table_span(node)
        # What is known of coordinates holds only for an op that takes them as coordinates.
        locality = indices.locality
        if locality is None or (locality.columns is not None) != (depth > 1):
            are_local = False

        has_several = indices.rank > (1 if is_vector else 0)
        if indices.dtype not in INDICES or not has_several:
            return
        if node.compiled or self._ignores_bad_indices:
            return
        if not are_local and not (can_combine and depth == 1):
            return
        if table.dtype == DType.resource and not can_combine:
            return
        router = Router(
            0,
            span if are_local else Span(table.dims[0]),
            elements_per_index=1 if is_vector else dims.product(table.dims[1:]),
        )

        def own_rows(device: Local) -> list[Ref]:
            relative = shift_indices(
                device, device.inputs[1], -router.owned_indices(device).start, depth
            )
            return device.with_operands({1: relative})

        def expand(op: Expansion) -> Sequence[Sharded] | Sharded:
            shared_axes = router.shared_axes(op, op.operands[1])
            if not can_combine and set(shared_axes) != set(op.axes(0)):
                # No sum can combine strings, so the table's rows are gathered.
                assignment = {
                    label: splits for label, splits in op.assignment.items() if label != 0
                }
                operands = {**op.operands, 0: op.split_rows(op.operands[0], ())}
                return replace(op, assignment=assignment, operands=operands).default()
            if not shared_axes and router.span.inner == 1 and not dims.count_of(span.size):
                return op.default()
            delivery = router.deliver(op, op.operands[1], is_vector=is_vector)
            result = op.result()
            rows = delivery.answers(op, result)
            operands = {**op.operands, 1: delivery.tensors[0]}
            op.local(own_rows, operands, [rows], fails_on_empty=is_vector, is_main=True)
            return delivery.send_back(rows, result)

        declared.unsplit = list(range(1, depth))
        table_labels = [declared.label_span(0, router.span), *labels(table)[1:]]
        declared.operands = [table_labels, *declared.operands[1:]]
        declared.routed = [0]
        declared.indexes_locally = are_local
        declared.expand = expand
        declared.emit_hooks = [router.owners, own_rows]
        takes_plain_rows = (
            not is_vector and not are_local and dims.at_most(1, router.elements_per_index)
        )
        if takes_plain_rows and is_weight(table):
            declared.emit_hooks = [*declared.emit_hooks, *grouped_routing.HOOKS]


def _constant_row(node: Node) -> int | None:
    """The row, if a gather takes one constant, valid row of a weight."""
    table, index = node.inputs[:2]
    if not is_weight(table) or index.rank or not index.is_known:
        return None
    row = elements(index)[0]
    size = table.dims[0]
    return row if isinstance(row, int) and isinstance(size, int) and 0 <= row < size else None


def _fetch_row_from_owner(declared: Rule, row: int) -> None:
    """Has one row of a weight fetched and not summed, since it may be an expert that should stay.

    Each block of the table contributes one row to a stack, from which the owner's is fetched.
    """

    def row_or_zeros(device: Local) -> Ref:
        block = device.range(0)
        assert isinstance(block.start, int) and isinstance(block.count, int)
        if not 0 <= row - block.start < block.count:
            zero = device.fill([], 0, device.results[0].dtype)
            return device.op("BroadcastTo", zero, device.shape())
        return device.op("Reshape", device.with_operands({1: row - block.start})[0], device.shape())

    def expand(op: Expansion) -> Sequence[Sharded]:
        blocks = op.blocks(0)
        result = op.result()
        one_row_each = splits_of(DimLayout(op.axes(0)), len(blocks), op.mesh)
        sharding = Sharding((one_row_each, *result.sharding.dims))
        stack = op.tensor(result.dtype, (len(blocks), *result.dims), sharding)
        op.local(row_or_zeros, op.operands, [stack], is_main=True)
        owner = next(i for i, block in enumerate(blocks) if dims.at_most(row + 1, block.stop))
        return op.local(reshaped, [fetch_row(op, stack, 0, owner)], [result], can_fail=False)

    declared.reduce = {}
    declared.expand_if_split = [0]
    declared.expand = expand
    declared.emit_hooks = [row_or_zeros, reshaped]


@rule("Gather GatherV2 ResourceGather")
def gather(node: Node) -> Rule:
    table, indices = node.inputs[:2]
    batch_dims = node.attrs.get("batch_dims", 0)
    if batch_dims < 0:
        batch_dims += indices.rank
    axis = axis_of(node.inputs[2], table.rank) if node.op == "GatherV2" else 0
    if axis == 0:
        # TensorFlow reads an axis of 0 as the first one after the batch.
        axis = batch_dims
    table_labels = labels(table)
    picks = named("index", indices.rank - batch_dims)
    result_labels = [*table_labels[:axis], *picks, *table_labels[axis + 1 :]]
    if not batch_dims and (windows := sliding_windows(node, axis, result_labels)):
        return windows
    index_labels = table_labels[:batch_dims] + picks
    return _Lookup(node, index_labels, result_labels, indexed=[axis]).rule()


@rule("GatherNd ResourceGatherNd")
def gather_nd(node: Node) -> Rule:
    table, indices = node.inputs
    depth = indices.dims[-1]
    if not isinstance(depth, int):
        raise CannotShard("the length of its index vectors is dynamic")
    picks = named("index", indices.rank - 1)
    return _Lookup(
        node,
        index_labels=picks,
        result_labels=picks + labels(table)[depth:],
        indexed=range(depth),
        is_vector=True,
    ).rule()
