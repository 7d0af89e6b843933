"""Says what a step asks of a device: its kind of arithmetic, and the bytes that it touches."""

import numpy as np

from dtx.ir import HANDLES, DType, Effect
from dtx.machine import OpKind
from dtx.rules import Trait, has, kernels
from dtx.sharding import CostModel, PerDevice, Sharding
from dtx.spmd import ByRule, Check, Compute, RunReplicated, Sharded, Slice, Step

# Memory serves full lines. This is a GPU's, and the pair of lines that most CPUs fetch together.
CACHE_LINE_BYTES = 128

# XLA computes these as their user needs their elements, and keeps no result in memory.
_FUSED_KINDS = (OpKind.ELEMENTWISE, OpKind.TRANSCENDENTAL)
_CONTRACTIONS = (
    OpKind.PRODUCT,
    OpKind.CONVOLUTION,
    OpKind.GROUPED_CONVOLUTION,
    OpKind.DEPTHWISE_CONVOLUTION,
)
_KINDS_THAT_MOVE_ELEMENTS = (OpKind.TRANSPOSE, OpKind.POOLING, OpKind.SORT)


def kind_of(step: Compute) -> OpKind:
    if any(value.dtype == DType.string for value in step.inputs):
        return OpKind.STRINGS
    if not isinstance(step.kernel, (ByRule, RunReplicated)):
        return OpKind.ELEMENTWISE
    kind = kernels.kind_of_op(step.node)
    # A step that only helps a product, such as one that masks its operand, has no FLOPs.
    return OpKind.ELEMENTWISE if kind in _CONTRACTIONS and step.work is None else kind


def touched_tensors(step: Compute) -> list[Sharded]:
    """The tensors that a step reads or writes in full. One that it does both to is listed twice."""
    if step.is_view or isinstance(step.kernel, Check) or not step.inputs:
        return []
    node = step.node
    if isinstance(step.kernel, Slice) or kernels.reads_only_its_result(node):
        tensors = [*step.outputs, *step.outputs]
    elif kernels.touches_only_its_updates(node):
        tensors = [*step.inputs[1:], *step.inputs[1:]]
    elif step.effect == Effect.WRITES:
        variables = [value for value in step.inputs if _is_variable(value)]
        others = [value for value in step.inputs if value.dtype not in HANDLES]
        return [*variables, *variables, *others]
    else:
        tensors = [*step.inputs, *step.outputs]
    return [value for value in tensors if value.dtype not in HANDLES]


def _is_variable(value: Sharded) -> bool:
    return value.dtype == DType.resource and value.content_dtype is not None


def overwritable_operands(step: Step) -> list[Sharded]:
    """The operands that TensorFlow may reuse for an elementwise op's result: those of its size."""
    if not isinstance(step, Compute) or step.is_view or step.work is not None:
        return []
    if len(step.outputs) != 1 or step.outputs[0].dtype == DType.resource:
        return []
    moves_elements = kind_of(step) in _KINDS_THAT_MOVE_ELEMENTS or has(step.node, Trait.GATHERS)
    if moves_elements:
        return []
    result = step.outputs[0]
    form = (result.shape, result.dtype, result.sharding.dims)
    return [
        value for value in step.inputs if (value.shape, value.dtype, value.sharding.dims) == form
    ]


def memory_traffic(step: Compute, cost_model: CostModel, is_compiled: bool) -> PerDevice:
    """The bytes that each device reads and writes for one run of a step."""
    tensors = touched_tensors(step)
    if tensors and has(step.node, Trait.GATHERS):
        return _gather_traffic(step, cost_model)
    if is_compiled and kind_of(step) in _FUSED_KINDS:
        tensors = [value for value in tensors if not _is_fused(value)]
    elif overwritable_operands(step):
        # Its result goes into the cache lines that it has just read.
        tensors = [value for value in tensors if value not in step.outputs]
    return sum((value.local_bytes(cost_model) for value in tensors), cost_model.zeros())


def _is_fused(value: Sharded) -> bool:
    producer = value.producer
    if producer is None or has(producer, Trait.READS_VARIABLE):
        return False
    return kernels.kind_of_op(producer) in _FUSED_KINDS


def _gather_traffic(step: Compute, cost_model: CostModel) -> PerDevice:
    """A lookup writes its result, and reads at least a cache line for each row of it."""
    table, result = step.inputs[0], step.outputs[0]
    written = result.local_bytes(cost_model)
    has_rows = table.rank > 1 and result.rank > 0 and table.dims[-1] == result.dims[-1]
    row_bytes = cost_model.zeros() + result.dtype.size
    if has_rows:
        row_sharding = Sharding(result.sharding.dims[-1:])
        row_bytes = row_bytes * cost_model.local_elements(result.dims[-1:], row_sharding)
    rows = written // np.maximum(row_bytes, 1)
    lines_per_row = -(-row_bytes // CACHE_LINE_BYTES)  # rounded up
    traffic: PerDevice = written + rows * lines_per_row * CACHE_LINE_BYTES
    return traffic
