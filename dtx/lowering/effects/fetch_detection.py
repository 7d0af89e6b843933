"""Telling, within a call, which of a signature's outputs the caller has fetched.

An edge from a node that only one output needs would make that node run in every call. So a lock stands for the edge.
TensorFlow frees a lock once the last node that takes it has run, and does not count the nodes that it has pruned. Such
a node leaves a note first, and the notes are read when the lock can be had again.
"""

from collections import defaultdict

from dtx.emit import DeviceNode, Emitter, Ref
from dtx.ir import DType, Function, Node, ShapeAttr
from dtx.rules import Trait, has


class FetchDetector:
    """Of one signature, on the host."""

    def __init__(self, host: Emitter, function: Function, token: str) -> None:
        self.answers: dict[Node, Ref] = {}  # to each of its IsFetched ops
        self.replies: dict[str, list[DeviceNode]] = defaultdict(
            list
        )  # what each output must wait for
        for at, question in enumerate(
            node for node in function.graph.nodes if has(node, Trait.ASKS_HOST)
        ):
            mutex = host.op("MutexV2", shared_name=f"dtx_{token}/{host.name}/roll_call_{at}")
            reply, self.answers[question] = _ask(host, mutex)
            for key in question.attrs["outputs"]:
                self.replies[key].append(reply)


def _ask(host: Emitter, mutex: Ref) -> tuple[DeviceNode, Ref]:
    """A node that may be pruned, and a tensor that says whether it has run."""
    # Unlike a variable, a TensorArray belongs to one call.
    notes, flow = host.ops(
        "TensorArrayV3", 0, dtype=DType.int32, dynamic_size=True, element_shape=ShapeAttr(())
    )

    first = host.op("MutexLock", mutex)
    reply = host.typed("ConsumeMutexLock", first)
    reply.controls.append(host.typed("TensorArrayWriteV3", notes, 0, 1, flow))

    second = host.op("MutexLock", mutex)
    second.node.controls.append(first.node)
    count = host.op("TensorArraySizeV3", notes, flow)
    count.node.controls.append(host.typed("ConsumeMutexLock", second))
    return reply, host.op("Greater", count, 0)
