"""Variables, optimizer updates and lookup tables."""

from typing import Any

from dtx.emit import DeviceNode, Emitter, Ref
from dtx.ir import INDICES, DType, Node
from dtx.rules.declaration import CannotShard, Rule, Unsplit, rule
from dtx.rules.helpers.operands import labels
from dtx.rules.ops.scattering import row_update
from dtx.rules.traits import Trait, mark

IS_FETCHED = (
    "IsFetched"  # whether the caller has fetched one of those that its attribute `outputs` names
)
_OPTIMIZERS = """
    AdaMax Adadelta Adagrad AdagradDA AdagradV2 Adam AdamWithAmsgrad AddSign CenteredRMSProp Ftrl FtrlV2
    GradientDescent KerasMomentum Momentum PowerSign ProximalAdagrad ProximalGradientDescent RMSProp
"""
_SPARSE_OPTIMIZERS = (
    "Adadelta Adagrad AdagradV2 CenteredRMSProp Ftrl FtrlV2 KerasMomentum Momentum RMSProp"
)

mark("VarIsInitializedOp VariableShape IsVariableInitialized", Trait.ONLY_READS)
mark("LookupTableFindV2 LookupTableSizeV2 LookupTableExportV2", Trait.ONLY_READS)
mark("AssignVariableOp", Trait.ASSIGNS)
mark("DisableCopyOnRead", Trait.ONLY_HINTS)
mark("ResourceScatter* ResourceSparse*", Trait.INDEXES_VARIABLE)
mark("*Table*", Trait.PER_DEVICE)  # Queues, iterators and the like exist once, on device 0.
mark("LookupTableInsert* LookupTableRemove*", Trait.WRITES_TABLE)


@rule(
    "ReadVariableOp",
    Trait.ANY_RANK | Trait.READS_VARIABLE | Trait.ONLY_READS | Trait.KEEPS_ELEMENTS,
)
def read(node: Node) -> Rule:
    dims = None if node.inputs[0].shape is None else labels(node.inputs[0])
    return Rule([dims], [dims], view=True)


@rule("AssignVariableOp AssignAddVariableOp AssignSubVariableOp", Trait.ANY_RANK)
def assign(node: Node) -> Rule:
    is_known = all(value.shape is not None for value in node.inputs)
    return Rule(
        [labels(value) for value in node.inputs] if is_known else [],
        [],
        guesses=node.op == "AssignVariableOp",
    )


@rule("DestroyResourceOp DisableCopyOnRead VarIsInitializedOp", Trait.ANY_RANK)
def of_handle(node: Node) -> Rule:
    """Each device answers for its own block."""
    return Rule(
        [labels(node.inputs[0])], [[]] * len(node.outputs), special=range(node.inputs[0].rank)
    )


@rule(" ".join(f"ResourceApply{name}" for name in _OPTIMIZERS.split()))
def apply_gradient(node: Node) -> Rule:
    """The slots and the gradient are split as the weight is. The other operands are scalars."""
    return Rule([labels(value) for value in node.inputs], [])


@rule(" ".join(f"ResourceSparseApply{name}" for name in _SPARSE_OPTIMIZERS.split()))
def apply_sparse_gradient(node: Node) -> Rule:
    at = next(at for at, value in enumerate(node.inputs) if value.dtype in INDICES and value.rank)
    return row_update(node, indices_at=at, updates_at=at - 1)


@rule("LookupTableFindV2", Trait.ANY_RANK)
def find(node: Node) -> Rule:
    """Each device has its own copy of a table, and looks up its own keys."""
    table, keys, default = node.inputs
    item = table.producer.attrs.get("value_shape") if table.producer else None
    item_shape = (item.dims or ()) if item else ()
    is_dense = table.producer is None or "Dense" in table.producer.op
    if is_dense or keys.shape is None or default.shape is None or default.rank > len(item_shape):
        raise CannotShard(
            "its keys are vectors or of unknown rank, or each has a default of its own"
        )
    return Rule([None, labels(keys)], [[*labels(keys), *map(Unsplit, item_shape)]])


@rule(
    "LookupTableImportV2 LookupTableInsertV2 LookupTableRemoveV2 LookupTableSizeV2",
    Trait.ANY_RANK | Trait.SHAPE_ONLY,
)
@rule("InitializeTableV2 InitializeTableFromTextFileV2", Trait.ANY_RANK | Trait.SHAPE_ONLY)
def of_table(node: Node) -> Rule:
    return Rule([], [[]] * len(node.outputs), fails=True)


@rule(IS_FETCHED, Trait.INTERNAL | Trait.ASKS_HOST)
def is_fetched(node: Node) -> Rule:
    return Rule([], [[]], emit=lambda device: device.received(device.graph.is_fetched[node]))


def rehearsal(emitter: Emitter, write: DeviceNode) -> DeviceNode | None:
    """A write to a mutable table, made to a scratch table of its kind. It fails on the same keys and values."""
    handle, *operands = write.inputs
    table = handle.node
    while table.passes_on:
        table = table.inputs[0].node
    if not table.op.startswith("Mutable"):
        return None
    kind: dict[str, Any] = {
        key: table.attrs[key]
        for key in ("key_dtype", "value_dtype", "value_shape")
        if key in table.attrs
    }
    if "Dense" in table.op:
        kind["initial_num_buckets"] = 4  # the fewest that it takes
    scratch = emitter.node(
        f"Anonymous{table.op.removesuffix('V2')}", table.inputs, kind, [DType.resource]
    )
    return emitter.node(write.op, [Ref(scratch), *operands], write.attrs, [])
