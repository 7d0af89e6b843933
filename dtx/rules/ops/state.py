"""Variables, optimizer updates and lookup tables."""

from typing import Any

from dtx.emit import DeviceNode, Emitter, Ref
from dtx.ir import INDICES, DType, Node, Value
from dtx.rules.declaration import CannotShard, Rule, Unsplit, rule
from dtx.rules.expansion import Local
from dtx.rules.helpers.operands import labels
from dtx.rules.ops.scattering import row_update
from dtx.rules.traits import Trait, mark

# An op that says whether the caller has fetched any of the outputs in its attribute `outputs`.
IS_FETCHED = "IsFetched"

_OPTIMIZERS = """
    AdaMax Adadelta Adagrad AdagradDA AdagradV2 Adam AdamWithAmsgrad AddSign CenteredRMSProp Ftrl
    FtrlV2 GradientDescent KerasMomentum Momentum PowerSign ProximalAdagrad ProximalGradientDescent
    RMSProp
"""
_SPARSE_OPTIMIZERS = """
    Adadelta Adagrad AdagradV2 CenteredRMSProp Ftrl FtrlV2 KerasMomentum Momentum RMSProp
"""

mark("VarIsInitializedOp VariableShape IsVariableInitialized", Trait.ONLY_READS)
mark("LookupTableFindV2 LookupTableSizeV2 LookupTableExportV2", Trait.ONLY_READS)
mark("AssignVariableOp", Trait.ASSIGNS_VARIABLE)
mark("DisableCopyOnRead", Trait.ONLY_HINTS)
mark("ResourceScatter* ResourceSparse*", Trait.INDEXES_VARIABLE)
# Only tables are copied to each device. Queues, iterators and the like exist once, on device 0.
mark("*Table*", Trait.PER_DEVICE)
mark("LookupTableInsert* LookupTableRemove*", Trait.WRITES_TABLE)


@rule(
    "ReadVariableOp",
    Trait.ANY_RANK | Trait.READS_VARIABLE | Trait.ONLY_READS | Trait.KEEPS_ELEMENTS,
)
def read(node: Node) -> Rule:
    dims = None if node.inputs[0].shape is None else labels(node.inputs[0])
    return Rule([dims], [dims], is_view=True)


@rule("AssignVariableOp AssignAddVariableOp AssignSubVariableOp", Trait.ANY_RANK)
def assign(node: Node) -> Rule:
    are_ranks_known = all(value.shape is not None for value in node.inputs)
    operands = [labels(value) for value in node.inputs] if are_ranks_known else []
    # A plain assignment may change the variable's shape.
    return Rule(operands, [], sizes_may_differ=node.op == "AssignVariableOp")


@rule("DestroyResourceOp DisableCopyOnRead VarIsInitializedOp", Trait.ANY_RANK)
def handle_op(node: Node) -> Rule:
    """Each device runs the op on its own block, so the variable stays split."""
    handle = node.inputs[0]
    return Rule([labels(handle)], [[]] * len(node.outputs), expand_if_split=range(handle.rank))


@rule(" ".join(f"ResourceApply{name}" for name in _OPTIMIZERS.split()))
def apply_gradient(node: Node) -> Rule:
    """The slots and the gradient are split as the weight is. The other operands are scalars."""
    return Rule([labels(value) for value in node.inputs], [])


@rule(" ".join(f"ResourceSparseApply{name}" for name in _SPARSE_OPTIMIZERS.split()))
def apply_sparse_gradient(node: Node) -> Rule:
    """The indices are the first integer operand that has a dimension, after the gradient."""
    indices_at = next(
        position
        for position, value in enumerate(node.inputs)
        if value.dtype in INDICES and value.rank
    )
    return row_update(node, indices_at=indices_at, updates_at=indices_at - 1)


def _value_shape(table: Value) -> tuple[int | None, ...]:
    attr = table.producer.attrs.get("value_shape") if table.producer else None
    return tuple(attr.dims) if attr and attr.dims else ()


@rule("LookupTableFindV2", Trait.ANY_RANK)
def find(node: Node) -> Rule:
    """Each device has its own copy of a table, and looks up its own keys."""
    table, keys, default = node.inputs
    value_shape = _value_shape(table)
    may_have_vector_keys = table.producer is None or "Dense" in table.producer.op
    has_one_default = default.shape is not None and default.rank <= len(value_shape)
    if may_have_vector_keys or keys.shape is None or not has_one_default:
        raise CannotShard(
            "its keys are vectors or of unknown rank, or each has a default of its own"
        )
    return Rule([None, labels(keys)], [[*labels(keys), *map(Unsplit, value_shape)]])


@rule(
    "LookupTableImportV2 LookupTableInsertV2 LookupTableRemoveV2 LookupTableSizeV2 "
    "InitializeTableV2 InitializeTableFromTextFileV2",
    Trait.ANY_RANK | Trait.SHAPE_ONLY,
)
def table_op(node: Node) -> Rule:
    return Rule([], [[]] * len(node.outputs), may_fail=True)


@rule(IS_FETCHED, Trait.INTERNAL | Trait.ASKS_HOST)
def is_fetched(node: Node) -> Rule:
    def emit(device: Local) -> Ref:
        return device.received(device.graph.is_fetched[node])

    return Rule([], [[]], emit=emit)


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
