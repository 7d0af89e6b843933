"""Emits one device's nodes for each kind of kernel that a Compute step can name."""

from collections.abc import Callable, Sequence
from functools import partial

from dtx.emit import Emitter, Ref, Scope
from dtx.emit.merged_ops import safe_to_await
from dtx.ir import HANDLES, DType, Effect, ShapeAttr, Value, dims, requirements
from dtx.ir.dtypes import negative_zero
from dtx.ir.requirements import WAY_OUT
from dtx.lowering.compilable import CompilePolicy
from dtx.rules import Trait, declare, has
from dtx.rules.expansion import EmitHook, Local
from dtx.rules.helpers.xla_semantics import restatement_of
from dtx.sharding import IndexRun, block_range
from dtx.spmd import (
    BlockSize,
    ByRule,
    Check,
    Compute,
    Constant,
    Primitive,
    RunReplicated,
    Sharded,
    Slice,
    block_dtypes,
)
from dtx.tf.conventions import ANONYMOUS

# Emits a step's nodes on one device, given its operands there, and returns its results.
EmitKernel = Callable[[Emitter, list[Ref]], list[Ref]]


def kernel_emitter(step: Compute, policy: CompilePolicy, scope: Scope) -> EmitKernel:
    """Returns the function that emits a step's kernel, to be called for each device."""
    kernel = step.kernel
    match kernel:
        case ByRule():
            hook = declare(step.node).hook(kernel.hook)
            return partial(_ModelOp(step, policy, scope).emit_by_rule, kernel, hook)
        case RunReplicated():
            return partial(_ModelOp(step, policy, scope).emit_replicated, kernel)
        case Check():
            return partial(_emit_check, kernel)
        case BlockSize():
            return partial(_emit_block_size, kernel, step.outputs[0].dtype)
        case Slice():
            return partial(_emit_slice, kernel, step.inputs[0].rank)
        case Constant():
            is_symbolic = any(dims.symbols(kernel.elements.flat))
            emit = _emit_sizes if is_symbolic else _emit_constant
            return partial(emit, kernel, step.outputs[0].dtype)
        case Primitive():
            return partial(_emit_primitive, kernel, step)


def _emit_check(kernel: Check, emitter: Emitter, _: list[Ref]) -> list[Ref]:
    emitter.effects += emitter.require(kernel.requirements)
    return []


def _emit_block_size(kernel: BlockSize, dtype: DType, emitter: Emitter, _: list[Ref]) -> list[Ref]:
    mesh = emitter.mesh
    block = mesh.index(emitter.device, kernel.axes)
    start, stop = block_range(kernel.size, mesh.ways(kernel.axes), block)
    return [emitter.ints(stop - start, dtype)]


def _emit_slice(kernel: Slice, rank: int, emitter: Emitter, operands: list[Ref]) -> list[Ref]:
    single = {dim: runs[0] for dim, runs in kernel.runs.items() if len(runs) == 1}
    sliced = emitter.select(operands[0], rank, single)
    for dim, runs in kernel.runs.items():
        if dim not in single:
            parts = [emitter.select(sliced, rank, {dim: run}) for run in runs or [IndexRun(0, 0)]]
            sliced = emitter.concat(parts, dim)
    return [sliced]


def _emit_constant(kernel: Constant, dtype: DType, emitter: Emitter, _: list[Ref]) -> list[Ref]:
    return [emitter.constant(kernel.elements, dtype)]


def _emit_sizes(kernel: Constant, dtype: DType, emitter: Emitter, _: list[Ref]) -> list[Ref]:
    """Emits a constant that has symbolic elements, which the device computes at run time."""
    return [emitter.cast(emitter.ints(kernel.elements, DType.int64), dtype)]


def _emit_primitive(
    kernel: Primitive, step: Compute, emitter: Emitter, operands: list[Ref]
) -> list[Ref]:
    op = kernel.value
    if kernel is Primitive.ASSIGN:
        emitter.stateful(emitter.typed_node(op, *operands))
        return []
    if kernel is Primitive.AFTER:
        value, awaited = operands
        delayed = emitter.op("Identity", value)
        arrival = emitter.at_producer_of(awaited).op("Identity", safe_to_await(awaited))
        delayed.node.controls.append(arrival.node)
        return [delayed]
    if kernel is Primitive.TEMPORARY:
        return [_temporary_variable(emitter, operands[0])]
    result = step.outputs[0]
    if kernel is Primitive.READ:
        return [Ref(emitter.stateful(emitter.typed_node(op, *operands, dtype=result.dtype)))]
    if kernel is Primitive.AS_PARTIAL:
        if emitter.mesh.index(emitter.device, result.sharding.pending) == 0:
            return [emitter.cast(emitter.op("Identity", *operands), result.block_dtype)]
        shape = result.local_shape(emitter.mesh, emitter.device)
        return [emitter.fill(shape, negative_zero(result.dtype), result.block_dtype)]
    if kernel is Primitive.SUM:
        return [emitter.op(op, *operands)]
    if kernel is Primitive.STACK:
        item_shape = step.inputs[0].local_shape(emitter.mesh, emitter.device)
        return [emitter.op(op, *operands, item_shape, element_dtype=result.dtype)]

    # RESHAPE takes the shape of its result. So does UNSTACK, as a list's shape is that of an item.
    shape = result.local_shape(emitter.mesh, emitter.device)
    if kernel is Primitive.UNSTACK and result.list_limit is not None:
        return [_limited_list(emitter, operands[0], shape, result.list_limit)]
    return [emitter.op(op, *operands, shape)]


def _limited_list(emitter: Emitter, rows: Ref, item_shape: dims.Shape, limit: dims.Dim) -> Ref:
    """A list of these rows that refuses a push beyond its limit. TensorListFromTensor has none."""
    empty = emitter.op("EmptyTensorList", item_shape, limit, element_dtype=rows.dtype)
    length = emitter.cast(emitter.length(rows), DType.int32)
    indices = emitter.op("Range", 0, length, 1)
    return emitter.op("TensorListScatterIntoExistingList", empty, rows, indices)


class _ModelOp:
    """Emits a step that runs an op of the model, either by its sharding rule or replicated."""

    def __init__(self, step: Compute, policy: CompilePolicy, scope: Scope) -> None:
        self._step = step
        self._device_type = policy.topology.device_type
        self._is_under_xla = policy.is_under_xla(step, scope)
        self._restatement = None if self._is_under_xla else restatement_of(step.node)

    def emit_by_rule(
        self, kernel: ByRule, hook: EmitHook, emitter: Emitter, operands: list[Ref]
    ) -> list[Ref]:
        """Calls one of the rule's hooks on a device's blocks."""
        # Partial sums of 16-bit floats are computed in float32, so the operands are widened.
        carried = block_dtypes(self._step.outputs)
        widened = [emitter.cast(ref, carried.get(ref.dtype, ref.dtype)) for ref in operands]
        results = hook(self._local(emitter, kernel, widened))
        return [results] if isinstance(results, Ref) else list(results)

    def emit_replicated(
        self, kernel: RunReplicated, emitter: Emitter, inputs: list[Ref]
    ) -> list[Ref]:
        """Runs the op unchanged, on replicated operands.

        In the place of a split variable, the op gets a temporary one with the full value. If it
        writes, the new values of those variables are returned after its own results.
        """
        node = self._step.node
        operands = list(inputs)
        for position in kernel.copied:
            operands[position] = _temporary_variable(emitter, inputs[position])
        if has(node, Trait.INTERNAL):
            return self._emit_internal_op(emitter, operands)

        operands = [
            _with_declared_shape(emitter, ref, value)
            for ref, value in zip(operands, node.inputs, strict=True)
        ]
        unsplit = ByRule(hook="", assignment={}, sizes={}, positions=tuple(range(len(operands))))
        results = self._local(emitter, unsplit, operands).unchanged()

        new_values = []
        if node.effect == Effect.WRITES:
            for position in kernel.copied:
                dtype = inputs[position].dtype
                read = emitter.typed_node("ReadVariableOp", operands[position], dtype=dtype)
                new_values.append(Ref(emitter.stateful(read)))
        outputs = self._step.outputs[: len(node.outputs)]
        checked_results = [
            _with_checked_shape(emitter, ref, value)
            for ref, value in zip(results, outputs, strict=True)
        ]
        return [*checked_results, *new_values]

    def _emit_internal_op(self, emitter: Emitter, operands: list[Ref]) -> list[Ref]:
        """Runs an op that only dtx has. It has no TensorFlow kernel, so its rule must emit it."""
        rule = declare(self._step.node)
        # In a loop or a branch, its sizes may be known to be wrong, and no kernel would say so.
        demands = [*rule.requires, *(requirements.equal(*sizes) for sizes in rule.requires_equal)]
        violated = [
            demand for demand in demands if isinstance(demand.slack, int) and demand.slack < 0
        ]
        emitter.effects += emitter.require(violated)
        positions = tuple(range(len(operands)))
        unsplit = ByRule(hook="", assignment={}, sizes=rule.sizes, positions=positions)
        return self.emit_by_rule(unsplit, rule.hook(""), emitter, operands)

    def _local(self, emitter: Emitter, kernel: ByRule, operands: Sequence[Ref]) -> Local:
        """The view of the step on one device that a rule's hook is given."""
        step = self._step
        return Local(
            **vars(emitter),
            origin=step.node,
            kernel=kernel,
            inputs=dict(zip(kernel.positions, operands, strict=True)),
            operands=dict(zip(kernel.positions, step.inputs, strict=True)),
            results=step.outputs,
            device_type=self._device_type,
            is_under_xla=self._is_under_xla,
            restatement=self._restatement,
        )


def _temporary_variable(emitter: Emitter, value: Ref) -> Ref:
    """Creates an anonymous variable that holds a value, and returns its handle."""
    handle = emitter.op(
        "VarHandleOp", dtype=value.dtype, shape=ShapeAttr(None), shared_name=ANONYMOUS
    )
    # `tf.saved_model.load` adds a suffix to the shared name, which then stops being anonymous.
    # After that, only their containers tell such variables from one another.
    handle.node.attrs["container"] = handle.node.name
    emitter.stateful(emitter.typed_node("AssignVariableOp", handle, value))
    return handle


def _with_declared_shape(emitter: Emitter, ref: Ref, value: Value) -> Ref:
    """Hides from TensorFlow whatever dtx knows of an operand beyond what the model declares.

    If that knowledge showed the operand to be invalid, even in a branch that is never taken,
    TensorFlow would refuse to load the graph.
    """
    if ref.dtype in HANDLES or value.shape is None:
        return ref
    if value.is_known and value.declared is None:
        return ref
    has_nothing_to_hide = (
        emitter.scope.parent is None
        and dims.from_inputs(value.dims)
        and value.static_shape == value.declared
    )
    if has_nothing_to_hide:
        return ref
    shape = value.declared or (None,) * value.rank
    return emitter.op("PlaceholderWithDefault", ref, shape=ShapeAttr(shape))


def _with_checked_shape(emitter: Emitter, ref: Ref, value: Sharded) -> Ref:
    """Fails the call unless the result of a replicated op has the dynamic sizes that dtx expects.

    Those sizes were inferred from a few trials, and so may be wrong for other inputs.
    """
    expected = {
        dim: size
        for dim, size in enumerate(value.dims)
        if any(symbol.kind == "input" for symbol in dims.symbols([size]))
    }
    if not expected or value.dtype in HANDLES:
        return ref
    shape = emitter.op("Shape", ref, out_type=DType.int32)
    actual = emitter.op("GatherV2", shape, list(expected), 0)
    matches = emitter.op("Equal", actual, list(expected.values()))
    message = f"{value.name} must have the shape {list(value.dims)}. {WAY_OUT}"
    return emitter.checked(ref, matches, message)
