"""Lookup tables. One that is not split answers each device's keys where they are.

A split table is a table on each device, with the keys that hash into that device's block of
buckets. A lookup sends each key to its owner, and the value comes back. A write shows its keys to
all devices, and each takes its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dtx.emit import DeviceNode, Emitter, Ref
from dtx.ir import Count, DType, Node, Span, Value, dims
from dtx.rules.declaration import CannotShard, Dims, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.key_hashing import KEY_BUCKETS, buckets_in, emit_buckets, filler_entry
from dtx.rules.helpers.operands import labels
from dtx.rules.helpers.routing import Router, in_range
from dtx.rules.traits import Trait, mark
from dtx.sharding import Reducer, Sharding
from dtx.spmd import Label, Sharded

# An attribute of the op that creates a table: how many entries it has when the model is loaded.
ENTRIES = "_dtx_entries"
_BUCKET = "bucket"

mark("LookupTableFindV2 LookupTableSizeV2 LookupTableExportV2", Trait.ONLY_READS)
# Only tables are copied to each device. Queues, iterators and the like exist once, on device 0.
mark("*Table*", Trait.PER_DEVICE)
mark("LookupTableInsert* LookupTableRemove*", Trait.WRITES_TABLE)


def _table_labels(table: Value) -> Dims | None:
    return [_BUCKET] if table.rank else None


def _value_shape(table: Value) -> tuple[int, ...]:
    attr = table.producer.attrs.get("value_shape") if table.producer else None
    return tuple(attr.dims) if attr and attr.dims else ()


def _has_filler(table: Value) -> bool:
    """Whether each block of the table, if it is split, has a `filler_entry`."""
    return table.producer is not None and not table.producer.op.startswith("Mutable")


def _is_split(device: Local) -> bool:
    return device.mesh.ways(device.axes(_BUCKET)) > 1


def _own_buckets(device: Local) -> range:
    return buckets_in(device.block(_BUCKET), device.mesh.ways(device.axes(_BUCKET)))


def _own_entries(device: Local, keys: Ref, *values: Ref) -> list[Ref]:
    """Those of a vector of keys that are in this device's block, and their rows of `values`."""
    block = _own_buckets(device)
    relative = device.op("Sub", emit_buckets(device, keys), device.ints(block.start, DType.int64))
    positions = device.op("Where", in_range(device, relative, len(block)))
    positions = device.op("Reshape", positions, [-1])
    return [device.op("GatherV2", ref, positions, 0) for ref in (keys, *values)]


@dataclass(frozen=True)
class _KeyRouter(Router):
    """Routes keys by their buckets."""

    def is_local(self, op: Expansion, keys: Sharded, is_vector: bool = False) -> bool:
        return not op.axes(self.label)

    def indices(self, device: Local) -> Ref:
        return emit_buckets(device, device.inputs[0])


@rule("LookupTableFindV2", Trait.ANY_RANK)
def find(node: Node) -> Rule:
    table, keys, default = node.inputs
    value_shape = _value_shape(table)
    may_have_vector_keys = table.producer is None or "Dense" in table.producer.op
    if may_have_vector_keys or keys.shape is None or default.shape is None:
        raise CannotShard("its keys are vectors, or an operand's rank is unknown")
    result = [*labels(keys), *map(Unsplit, value_shape)]
    has_default_for_each = default.rank > len(value_shape)
    if has_default_for_each and (default.rank != len(result) or _has_filler(table)):
        raise CannotShard("its default has neither the shape of a value nor that of the result")
    declared = Rule(
        [_table_labels(table), labels(keys), result if has_default_for_each else None], [result]
    )
    if not table.rank:
        return declared
    router = _KeyRouter(_BUCKET, Span(KEY_BUCKETS))
    routed_positions = (1, 2) if has_default_for_each else (1,)

    def own_values(device: Local) -> list[Ref]:
        return device.unchanged()

    def expand(op: Expansion) -> Sharded:
        entries = [op.operands[position] for position in routed_positions]
        result = op.result()
        is_spread = set(op.axes(_BUCKET)) <= set(entries[0].sharding.axes)
        if not is_spread:
            # Devices that have the same keys each ask for a share of them.
            count = dims.product(keys.dims)
            shapes = ([count], [count, *value_shape])
            entries = [op.apply("Reshape", *pair) for pair in zip(entries, shapes, strict=False)]
            axes = tuple(dict.fromkeys((*entries[0].sharding.axes, *op.axes(_BUCKET))))
            entries = [op.split_rows(value, axes) for value in entries]
            sharding = Sharding((*entries[0].sharding.dims, *[()] * len(value_shape)))
            result = op.tensor(result.dtype, (count, *value_shape), sharding)
        delivery = router.deliver(op, *entries)
        found = delivery.answers(op, result)
        arrived = dict(zip(routed_positions, delivery.tensors, strict=True))
        op.local(own_values, {**op.operands, **arrived}, [found], is_main=True)
        result = delivery.send_back(found, result)
        if is_spread:
            return result
        result = op.apply("Reshape", result, node.outputs[0].dims)
        return op.builder.relayout(result, op.result_shardings[0])

    declared.routed = [_BUCKET]
    declared.expand = expand
    declared.emit_hooks = [router.owners, own_values]
    return declared


@rule(
    "LookupTableImportV2 LookupTableInsertV2 LookupTableRemoveV2 InitializeTableV2", Trait.ANY_RANK
)
def write(node: Node) -> Rule:
    table, keys, *values = node.inputs
    value_shape = _value_shape(table)

    def emit(device: Local) -> list[Ref]:
        if not _is_split(device):
            return device.unchanged()
        flat = [device.op("Reshape", device.inputs[1], [-1])]
        if values:
            flat.append(_rows_of_values(device, value_shape))
        own = _own_entries(device, *flat)
        if _has_filler(table):
            filler = filler_entry(_own_buckets(device), keys.dtype, values[0].dtype)
            own = [
                device.concat([ref, device.constant(extra, ref.dtype)], 0)
                for ref, extra in zip(own, filler, strict=True)
            ]
        return device.with_operands(dict(enumerate(own, 1)))

    return Rule([_table_labels(table)], [], emit=emit, expand_if_split=[_BUCKET], may_fail=True)


def _rows_of_values(device: Local, value_shape: Sequence[int]) -> Ref:
    """A write's values with one row for each key. It fails, as the op would, if they do not fit."""
    keys_shape, values_shape = (
        device.op("Shape", device.inputs[position], out_type=DType.int32) for position in (1, 2)
    )
    wanted = device.concat([keys_shape, device.ints(list(value_shape), DType.int32)], 0)
    # Each shape follows its rank, so that shapes of different ranks are never broadcast.
    actual, wanted = (
        device.concat([device.op("Shape", shape, out_type=DType.int32), shape], 0)
        for shape in (values_shape, wanted)
    )
    fits = device.op("Equal", actual, wanted)
    message = f"{device.origin.name} ({device.origin.op}): the values do not fit the keys"
    values = device.checked(device.inputs[2], fits, message)
    return device.op("Reshape", values, [-1, *value_shape])


@rule("InitializeTableFromTextFileV2", Trait.ANY_RANK | Trait.FILLS_TABLE_FROM_FILE)
def fill_from_file(node: Node) -> Rule:
    """A split table is restored from the checkpoint, so that no device reads the whole file."""

    def emit(device: Local) -> list[Ref]:
        return [] if _is_split(device) else device.unchanged()

    operands = [_table_labels(node.inputs[0])]
    return Rule(operands, [], emit=emit, expand_if_split=[_BUCKET], may_fail=True)


@rule("LookupTableSizeV2", Trait.ANY_RANK)
def size(node: Node) -> Rule:
    (table,) = node.inputs

    def emit(device: Local) -> Ref:
        (entries,) = device.unchanged()
        if not _is_split(device) or not _has_filler(table):
            return entries
        # A table that was never filled has no filler either.
        without_filler = device.op("Sub", entries, device.ints(1, DType.int64))
        return device.op("Maximum", without_filler, device.ints(0, DType.int64))

    reduce: dict[Label, Reducer] = {_BUCKET: Reducer.ADD} if table.rank else {}
    return Rule([_table_labels(table)], [[]], reduce=reduce, emit=emit, may_fail=True)


@rule("LookupTableExportV2", Trait.ANY_RANK | Trait.LISTS_TABLE)
def export(node: Node) -> Rule:
    """The entries come block by block. TensorFlow promises no order."""
    (table,) = node.inputs
    if not table.rank or table.producer is None:
        raise CannotShard("its table cannot be split")
    count = node.outputs[0].counted(Count(table.producer.attrs[ENTRIES]))

    def emit(device: Local) -> list[Ref]:
        entries = device.unchanged()
        is_padded = _is_split(device) and _has_filler(table)
        return _own_entries(device, *entries) if is_padded else entries

    return Rule(
        [[_BUCKET]],
        [["entry"], ["entry", *map(Unsplit, _value_shape(table))]],
        sizes={"entry": count},
        split_together=[_BUCKET, "entry"],
        emit=emit,
    )


def emit_trial_write(emitter: Emitter, write: DeviceNode) -> DeviceNode | None:
    """Emits a trial of a write to a mutable table: the same write to a scratch table of its kind.

    The trial fails on the same keys and values as the write, but changes nothing. Returns None for
    a table that is not mutable.
    """
    handle, *operands = write.inputs
    table = handle.node
    while table.forwards_operand:
        table = table.inputs[0].node
    if not table.op.startswith("Mutable"):
        return None
    attrs: dict[str, Any] = {
        key: table.attrs[key]
        for key in ("key_dtype", "value_dtype", "value_shape")
        if key in table.attrs
    }
    if "Dense" in table.op:
        # The op takes no fewer.
        attrs["initial_num_buckets"] = 4
    scratch_op = f"Anonymous{table.op.removesuffix('V2')}"
    scratch = emitter.node(scratch_op, table.inputs, attrs, [DType.resource])
    return emitter.node(write.op, [Ref(scratch), *operands], write.attrs, [])
