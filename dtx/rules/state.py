"""Variables, optimizer updates and lookup tables."""

from __future__ import annotations

from dtx.ir.dtypes import INDICES
from dtx.ir.graph import Node
from dtx.rules.operands import labels
from dtx.rules.scattering import row_update
from dtx.rules.signature import RunsWhole, Signature, Whole, rule

_OPTIMIZERS = """
    AdaMax Adadelta Adagrad AdagradDA AdagradV2 Adam AdamWithAmsgrad AddSign CenteredRMSProp Ftrl FtrlV2
    GradientDescent KerasMomentum Momentum PowerSign ProximalAdagrad ProximalGradientDescent RMSProp
"""
_SPARSE_OPTIMIZERS = "Adadelta Adagrad AdagradV2 CenteredRMSProp Ftrl FtrlV2 KerasMomentum Momentum RMSProp"


@rule("ReadVariableOp", any_rank=True)
def read(node: Node) -> Signature:
    dims = None if node.inputs[0].shape is None else labels(node.inputs[0])
    return Signature([dims], [dims], view=True)


@rule("AssignVariableOp AssignAddVariableOp AssignSubVariableOp", any_rank=True)
def assign(node: Node) -> Signature:
    is_known = all(value.shape is not None for value in node.inputs)
    return Signature([labels(value) for value in node.inputs] if is_known else [], [])


@rule("DestroyResourceOp DisableCopyOnRead VarIsInitializedOp", any_rank=True)
def of_handle(node: Node) -> Signature:
    """Each device answers for its own block."""
    return Signature([labels(node.inputs[0])], [[]] * len(node.outputs), special=range(node.inputs[0].rank))


@rule(" ".join(f"ResourceApply{name}" for name in _OPTIMIZERS.split()))
def apply_gradient(node: Node) -> Signature:
    """The slots and the gradient are split as the weight is. The other operands are scalars."""
    return Signature([labels(value) for value in node.inputs], [])


@rule(" ".join(f"ResourceSparseApply{name}" for name in _SPARSE_OPTIMIZERS.split()))
def apply_sparse_gradient(node: Node) -> Signature:
    at = next(at for at, value in enumerate(node.inputs) if value.dtype in INDICES and value.rank)
    return row_update(node, indices_at=at, updates_at=at - 1)


@rule("LookupTableFindV2", any_rank=True)
def find(node: Node) -> Signature:
    """Each device has its own copy of a table, and looks up its own keys."""
    table, keys, default = node.inputs
    item = table.producer.attrs.get("value_shape") if table.producer else None
    item_shape = (item.dims or ()) if item else ()
    is_dense = table.producer is None or "Dense" in table.producer.op
    if is_dense or keys.shape is None or default.shape is None or default.rank > len(item_shape):
        raise RunsWhole("its keys are vectors or of unknown rank, or each has a default of its own")
    return Signature([None, labels(keys)], [[*labels(keys), *map(Whole, item_shape)]])


@rule("LookupTableImportV2 LookupTableInsertV2 LookupTableRemoveV2 LookupTableSizeV2", any_rank=True)
@rule("InitializeTableV2 InitializeTableFromTextFileV2", any_rank=True)
def of_table(node: Node) -> Signature:
    return Signature([], [[]] * len(node.outputs))
