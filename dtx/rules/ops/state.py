"""Variables and optimizer updates."""

from dtx.emit import Ref
from dtx.ir import INDICES, Node
from dtx.rules.declaration import Rule, rule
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
mark("AssignVariableOp", Trait.ASSIGNS_VARIABLE)
mark("DisableCopyOnRead", Trait.ONLY_HINTS)
mark("ResourceScatter* ResourceSparse*", Trait.INDEXES_VARIABLE)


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


@rule(IS_FETCHED, Trait.INTERNAL | Trait.ASKS_HOST)
def is_fetched(node: Node) -> Rule:
    def emit(device: Local) -> Ref:
        return device.received(device.graph.is_fetched[node])

    return Rule([], [[]], emit=emit)
