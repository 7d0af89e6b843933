"""Counts the memory that a step takes while it runs, beyond its operands and its results."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.ir import HANDLES
from dtx.rules.kernels import copied_by_kernel
from dtx.sharding import CostModel, PerDevice
from dtx.spmd import Broadcast, ByRule, Collective, Compute, Fetch, Send, Step

# Smaller buffers are taken to fit into the gaps that others leave.
_LEAST_FRAGMENTING_BYTES = 1 << 20
_SLACK_DIVISOR = 4


def allocator_slack(sizes: NDArray[Any]) -> NDArray[Any]:
    """What a best-fit allocator loses on each buffer, since it cannot close the gaps."""
    return np.asarray(np.maximum(sizes - _LEAST_FRAGMENTING_BYTES, 0) // _SLACK_DIVISOR)


def with_allocator_slack(sizes: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(sizes + allocator_slack(sizes))


def scratch_buffers(step: Step, cost_model: CostModel, frees_operand: bool) -> list[PerDevice]:
    """The bytes of each temporary buffer of a step, which may be its first operand's last user."""
    if isinstance(step, Collective):
        return _buffers_in_transit(step, cost_model)
    if not isinstance(step, Compute) or not isinstance(step.kernel, ByRule):
        return []
    if step.is_view or not step.inputs or not step.outputs:
        return []
    tensors = dict(zip(step.kernel.positions, step.inputs, strict=True)) | {-1: step.outputs[0]}
    copied = (tensors[position] for position in copied_by_kernel(step.node) if position in tensors)
    sizes = [value.local_bytes(cost_model) for value in copied]
    if step.kernel.hook and step.inputs[0].dtype not in HANDLES:
        sizes += _copies_in_hook(step, cost_model, frees_operand)
    return [size * cost_model.member_mask(step.place) for size in sizes]


def _copies_in_hook(step: Compute, cost_model: CostModel, frees_operand: bool) -> list[PerDevice]:
    """A rule's hook emits several ops, such as a Pad of the first operand before the op itself."""
    operand = step.inputs[0]
    copy = operand.local_bytes(cost_model)
    if operand.explicit_indices:
        # The block that the halo was added to is freed, but leaves too small a gap for the copy.
        return [copy, copy]
    if frees_operand:  # The operand is gone before the result is allocated.
        return [np.maximum(copy - step.outputs[0].local_bytes(cost_model), 0)]
    return [copy]


def _buffers_in_transit(step: Collective, cost_model: CostModel) -> list[PerDevice]:
    """A device has what it receives once in the network's buffers, and once as tensors.

    Those tensors are the result itself if it comes in one piece.
    """
    has_other_senders = isinstance(step, Fetch) and not step.is_among_peers(cost_model.mesh)
    if isinstance(step, (Send, Broadcast)) or has_other_senders:
        if not cost_model.communicating_axes(step.axes):
            return []
        received = step.outputs[0].local_bytes(cost_model) * cost_model.member_mask(step.place)
        return [received, received] if has_other_senders else [received]
    # Among peers, a device receives about as much as it sends.
    received = step.sent(cost_model)
    return [received, received]
