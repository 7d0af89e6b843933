"""Keeps TensorFlow from merging two ops where that would make a step wait for itself.

On a CPU, oneDNN's rewrite merges a Conv2D with the BiasAdd after it, and a Pad with the Conv2D
after it. It does so even if a control edge leads from the first op to the bias or the filter. The
graph then has a cycle, and the step hangs. So such an edge must start before the first op, or at a
barrier between the two.
"""

from dtx.emit.nodes import DeviceNode, Ref
from dtx.ir import DType, ShapeAttr
from dtx.tf.conventions import NO_INLINE

# Grappler would remove an Identity. This op stays while its result is used, and copies nothing.
BARRIER = "EnsureShape"
BARRIER_ATTRS = {"shape": ShapeAttr((None,) * 4)}  # Between two such ops, the rank is always 4.

_MERGING_USERS = {"Conv2D": "BiasAdd", "Pad": "Conv2D"}


def would_merge(operand: Ref, user: DeviceNode) -> bool:
    """Whether TensorFlow may merge a node with the producer of one of its operands."""
    return _MERGING_USERS.get(_producer(operand).op) == user.op


def awaits_all_operands(call: DeviceNode) -> bool:
    """Whether Grappler may inline a call with a control edge from each operand to the start of it.

    It does that only if the call takes a resource or a loop's invariant.
    """
    return NO_INLINE not in call.attrs and any(
        ref.dtype == DType.resource or ref.node.is_loop_invariant for ref in call.inputs
    )


def safe_to_await(ref: Ref) -> Ref:
    """A tensor, or the nearest before it if its producer might be merged with a user."""
    while (producer := _producer(ref)).op in _MERGING_USERS:
        ref = producer.inputs[0]
    return ref


def _producer(ref: Ref) -> DeviceNode:
    while ref.node.is_copy:
        ref = ref.node.inputs[0]
    return ref.node
