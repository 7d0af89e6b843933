"""Finds the device nodes that XLA cannot compile, or would have to compile again and again.

XLA needs some operands, such as shapes and axes, as compile-time constants. It compiles a call anew
whenever one of them changes. A node is "static" here if its results follow from constants and
shapes alone, and so stay the same until a shape changes.
"""

from collections.abc import Collection, Iterator, Mapping

from dtx.emit import Body, DeviceNode, Ref
from dtx.ir import DType, dims
from dtx.ir.traversal import in_order
from dtx.lowering.compilable import (
    CAN_FAIL,
    DATA_DEPENDENT_SIZES,
    DIFFERS,
    NO_KERNEL,
    RECOMPILES,
    STATEFUL_RANDOM,
    CompilePolicy,
    dtypes_of,
    needs_xla,
)
from dtx.rules import Trait, has
from dtx.rules.ops.xla import differs_in_xla
from dtx.spmd import Step
from dtx.tf.ops import xla
from dtx.tf.ops.random_ops import RANDOM_KEY, STAND_IN


def holds_op(node: DeviceNode, step: Step) -> bool:
    """Whether a node runs the step's own op, or is a guard around that op."""
    return any(inner.is_op_of(step.node) for inner in node.walk())


def is_tracked_draw(node: DeviceNode) -> bool:
    """Whether it is a random op that validation must be able to find in the graph itself."""
    return RANDOM_KEY in node.attrs or STAND_IN in node.attrs


class Obstacles:
    """Says for each node of a linked graph why it cannot be compiled, if there is a reason."""

    def __init__(
        self,
        policy: CompilePolicy,
        step_of: Mapping[DeviceNode, Step],
        input_size_nodes: Collection[DeviceNode],
    ) -> None:
        self._policy = policy
        self._step_of = step_of
        self._static: dict[DeviceNode, bool] = dict.fromkeys(input_size_nodes, True)
        self._harmed_by_padding = _steps_harmed_by_padding(step_of)

    def of(self, node: DeviceNode) -> str | None:
        step = self._step_of[node]
        if is_tracked_draw(node) or (node.is_stateful and has(node.op, Trait.RANDOM)):
            return STATEFUL_RANDOM
        if reason := self._policy.obstacle(step) or self._policy.refused.get(step.node):
            return reason
        for inner in node.walk():
            if reason := self._of_single_op(inner, self._step_of.get(inner, step)):
                return reason

        if step.regions and step.node.compiled:
            # XLA accepted the original's own ops here, but may refuse those that dtx adds.
            return RECOMPILES if self._has_size_varying_by_iteration(node, set()) else None
        if has(node.op, Trait.DRAWS_FROM_SEED) or self._has_static_operands(node):
            return None
        return RECOMPILES

    def must_compile_alone(self, node: DeviceNode, reason: str) -> bool:
        """Whether a node must be compiled in spite of its obstacle, in a call of its own.

        XLA then recompiles nothing but this node, and its results leave the call without padding.
        """
        if reason not in (RECOMPILES, DATA_DEPENDENT_SIZES):
            return False
        step = self._step_of[node]
        return needs_xla(step) and holds_op(node, step)

    def _of_single_op(self, node: DeviceNode, step: Step) -> str | None:
        """The obstacle in a node's own op and types, whatever its operands are."""
        # The compiled original skipped a check such as CheckNumerics too. An Assert has no results.
        is_skipped_in_original = step.node.compiled and bool(node.dtypes)
        if has(node.op, Trait.CHECKS) and not is_skipped_in_original:
            return CAN_FAIL
        operand_types = dtypes_of(node.inputs)
        if DType.string in (*node.dtypes, *operand_types):
            return NO_KERNEL
        if not xla.has_kernel(node.op, node.attrs, self._policy.topology.device_type):
            return NO_KERNEL
        if not step.node.compiled and differs_in_xla(node.op, operand_types, node.dtypes):
            return DIFFERS
        if step in self._harmed_by_padding:
            return DATA_DEPENDENT_SIZES
        return None

    def _has_size_varying_by_iteration(self, node: DeviceNode, varying: set[DeviceNode]) -> bool:
        """Whether a node that dtx adds, this or one inside it, takes a size that a loop changes.

        `varying` collects the nodes whose results depend on what a loop changes.
        """
        if not node.bodies:
            step = self._step_of.get(node)
            if step is None or node.is_op_of(step.node) or node.reads_only_shape:
                return False
            positions = xla.required_constant_operands(node.op, node.attrs)
            return any(node.inputs[position].node in varying for position in positions)

        changed_positions = _positions_changed_by_loop(node)
        for body in node.bodies:
            for position, (arg, operand) in enumerate(_bound_arguments(node, body)):
                if position in changed_positions or operand.node in varying:
                    varying.add(arg)
            for inner in body.nodes:
                if self._has_size_varying_by_iteration(inner, varying):
                    return True
                takes_varying = any(ref.node in varying for ref in inner.inputs)
                if inner.is_while or (takes_varying and not inner.reads_only_shape):
                    varying.add(inner)
        return False

    def _has_static_operands(self, node: DeviceNode) -> bool:
        """Whether all operands that XLA needs as constants are static, inside functions too."""
        if node.bodies:
            return all(self._has_static_operands_in(node, body) for body in node.bodies)
        if node.reads_only_shape:
            return True
        operands = (
            node.inputs[position] for position in xla.constant_operands(node.op, node.attrs)
        )
        return all(ref.dtype == DType.resource or self._is_static(ref.node) for ref in operands)

    def _has_static_operands_in(self, caller: DeviceNode, body: Body) -> bool:
        step = self._step_of[caller]
        carried = len(step.inputs) if step.node.is_loop and step.regions else 0
        for position, (arg, operand) in enumerate(_bound_arguments(caller, body)):
            self._static[arg] = position >= carried and self._is_static(operand.node)
        return all(self._has_static_operands(inner) for inner in body.nodes)

    def _is_static(self, root: DeviceNode) -> bool:
        def operands_to_visit(node: DeviceNode) -> list[DeviceNode]:
            if node in self._static or node.reads_only_shape or node.is_loop_merge:
                return []
            return [ref.node for ref in node.data_inputs]

        for node in in_order([root], operands_to_visit):
            if node in self._static:
                continue
            operands = operands_to_visit(node)
            if not operands:
                self._static[node] = node.is_constant or node.reads_only_shape
            else:
                has_static_operands = all(self._static.get(operand) for operand in operands)
                self._static[node] = has_static_operands and not node.is_stateful
        return self._static[root]


def _steps_harmed_by_padding(step_of: Mapping[DeviceNode, Step]) -> set[Step]:
    """The steps with a result whose size depends on data, and that cannot bear XLA's padding.

    XLA pads such a result. It cannot slice the padded tensor, and cannot always give another tensor
    its size. That harms the ops that dtx adds. It harms the model's own ops too if any split tensor
    has a size that depends on data, since that size may stem from their results.
    """
    outputs = (value for step in set(step_of.values()) for value in step.outputs)
    splits_data_dependent_size = any(
        not value.sharding.is_replicated and not dims.from_inputs(value.dims) for value in outputs
    )
    return {
        step
        for node, step in step_of.items()
        if has(node.op, Trait.SIZED_BY_DATA)
        and (splits_data_dependent_size or not node.is_op_of(step.node))
    }


def _bound_arguments(caller: DeviceNode, body: Body) -> Iterator[tuple[DeviceNode, Ref]]:
    """Each argument of a function with the operand that it gets. A Case's index goes to none."""
    operands = caller.inputs[len(caller.inputs) - len(body.args) :]
    return zip(body.args, operands, strict=True)


def _positions_changed_by_loop(node: DeviceNode) -> set[int]:
    """The positions of the arguments that a While's body does not return unchanged."""
    if not node.is_while:
        return set()
    body = node.bodies[-1]
    pairs = zip(body.args, body.results, strict=True)
    return {position for position, (arg, result) in enumerate(pairs) if result.node is not arg}
