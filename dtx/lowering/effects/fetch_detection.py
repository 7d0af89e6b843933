"""Lets a running call find out which of a signature's outputs the caller has fetched.

TensorFlow prunes the nodes that no fetched output needs, so the question is whether a node that
only certain outputs need has run. An edge from that node would make it run in every call. A mutex
takes the place of the edge: TensorFlow frees a lock once the last node that takes it has run, and
does not count pruned nodes. The node writes to an array before it frees the lock. So once the lock
can be taken again, the size of the array is the answer.
"""

from collections import defaultdict

from dtx.emit import DeviceNode, Emitter, Ref
from dtx.ir import DType, Function, Node, ShapeAttr
from dtx.rules import Trait, has


class FetchDetector:
    """Adds the nodes, on the host, that answer each IsFetched op of one signature."""

    def __init__(self, host: Emitter, function: Function, token: str) -> None:
        # For each IsFetched op, a boolean that says whether any of its outputs is fetched.
        self.answers: dict[Node, Ref] = {}
        # For each output's key, the nodes that it must wait for, so that they run if it is fetched.
        self.signals: dict[str, list[DeviceNode]] = defaultdict(list)

        questions = [node for node in function.graph.nodes if has(node, Trait.ASKS_HOST)]
        for number, question in enumerate(questions):
            mutex = host.op("MutexV2", shared_name=f"dtx_{token}/{host.name}/roll_call_{number}")
            signal, has_run = _add_detector(host, mutex)
            self.answers[question] = has_run
            for key in question.attrs["outputs"]:
                self.signals[key].append(signal)


def _add_detector(host: Emitter, mutex: Ref) -> tuple[DeviceNode, Ref]:
    """Returns a node that may be pruned, and a tensor that says whether that node has run."""
    # Unlike a variable, a TensorArray belongs to a single call.
    array, flow = host.ops(
        "TensorArrayV3", 0, dtype=DType.int32, dynamic_size=True, element_shape=ShapeAttr(())
    )

    first_lock = host.op("MutexLock", mutex)
    signal = host.typed_node("ConsumeMutexLock", first_lock)
    signal.controls.append(host.typed_node("TensorArrayWriteV3", array, 0, 1, flow))

    second_lock = host.op("MutexLock", mutex)
    second_lock.node.controls.append(first_lock.node)
    size = host.op("TensorArraySizeV3", array, flow)
    size.node.controls.append(host.typed_node("ConsumeMutexLock", second_lock))
    return signal, host.op("Greater", size, 0)
