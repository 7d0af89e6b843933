"""Detects a call that was interrupted among its writes, for example by a server's deadline.

TensorFlow then cancels the transfers between devices, so some replicas may have been written and
others not. No protocol can prevent that. So a marker variable is created just before a group of
writes, and destroyed once all devices have finished them. A later call that finds a marker fails.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from dtx.emit import DeviceGraph, DeviceNode, Emitter, Ref
from dtx.ir import DType, ShapeAttr
from dtx.ir.traversal import reachable
from dtx.rules.ops.tables import emit_trial_write

MESSAGE = (
    "an earlier call was cut off while it changed variables or tables, as by a deadline, so the "
    "devices may no longer agree on them. Load the model again, or restore it from a checkpoint"
)


class WriteMarkers:
    """The marker variables of one model. A marker is set while its variable exists.

    Each lies on the first device of the signature, the loop or the branch that sets it.
    """

    def __init__(self, graph: DeviceGraph, token: str) -> None:
        self._graph = graph
        self._token = token
        # The real devices that have a marker.
        self._devices: set[int] = set()

    def mark(self, emitter: Emitter, after: Sequence[DeviceNode]) -> DeviceNode:
        """Adds a node that sets the marker on the emitter's device."""
        handle = self._handle(emitter)
        node = emitter.typed_node("AssignVariableOp", handle, emitter.constant(1, DType.float32))
        node.controls += after
        return node

    def clear(self, emitter: Emitter, after: Sequence[DeviceNode]) -> DeviceNode:
        """Adds a node that clears the marker on the emitter's device."""
        node = emitter.typed_node(
            "DestroyResourceOp", self._handle(emitter), ignore_lookup_error=True
        )
        node.controls += after
        return node

    def clear_all(self, prefix: str, after: Sequence[DeviceNode]) -> list[DeviceNode]:
        """Adds nodes that clear every marker, for the restore op."""
        return [self.clear(emitter, after) for emitter in self._emitters(prefix)]

    def assert_none_set(self, prefix: str, after: DeviceNode) -> list[DeviceNode]:
        """Adds nodes that fail if any marker is set. Call it once all signatures are lowered."""
        checks = []
        for emitter in self._emitters(prefix):
            is_set = emitter.op("VarIsInitializedOp", self._handle(emitter))
            is_set.node.controls.append(after)
            checks.append(emitter.assertion(emitter.op("LogicalNot", is_set), MESSAGE))
        return checks

    def _handle(self, emitter: Emitter) -> Ref:
        self._devices.add(emitter.real_device)
        name = f"dtx_{self._token}/writing_on_{emitter.real_device}"
        return emitter.op("VarHandleOp", dtype=DType.float32, shape=ShapeAttr(()), shared_name=name)

    def _emitters(self, prefix: str) -> list[Emitter]:
        return [
            Emitter(self._graph, device, self._graph.top, f"{prefix}/marker")
            for device in sorted(self._devices)
        ]


class MarkedWrites:
    """Collects consecutive writes of one scope into groups, and sets the marker around each group.

    The groups run one after another, since they share the marker.
    """

    def __init__(self, markers: WriteMarkers, emitter: Emitter) -> None:
        self._markers = markers
        self._emitter = emitter
        # The open group: the position of its first node in the graph, and its writes.
        self._start = 0
        self._writes: list[DeviceNode] = []
        # Trial writes to scratch tables, which fail on the same operands as the real ones.
        self._rehearsals: list[DeviceNode] = []
        # The nodes after which the previous group's marker is clear. The next group waits for them.
        self.last_cleared: list[DeviceNode] = []

    def add(self, start: int) -> None:
        """Adds the writes among the graph's nodes from position `start` on to the open group."""
        emitter = self._emitter
        writes = [
            node
            for node in emitter.graph.nodes[start:]
            if node.scope is emitter.scope and _accesses_resource(node)
        ]
        if not self._writes:
            self._start = start
        if not writes:
            return
        self._writes += writes

        # Bad operands must fail before the marker is set. The rules of a variable's ops check them
        # first. For a table, one device tries the write out.
        first = writes[0]
        if trial := emit_trial_write(emitter.on(first.device), first):
            trial.controls += first.controls
            self._rehearsals.append(trial)

    def close(self) -> list[DeviceNode]:
        """Sets the marker before the open group's writes, and clears it after them.

        Returns the node that clears it, or nothing if there were no writes.
        """
        if not self._writes:
            return []
        # The marker is set as late as possible, after all checks of the writes' operands. Then only
        # a deadline can leave it set, and seldom does.
        ready = self._join_by_device([*self.last_cleared, *self._prerequisites()])
        marked = self._markers.mark(self._emitter, after=ready)
        for write in self._writes:
            write.controls.append(marked)
        written = self._join_by_device(self._writes)
        self.last_cleared = [self._markers.clear(self._emitter, after=written)]
        self._writes = []
        self._rehearsals = []
        return self.last_cleared

    def _prerequisites(self) -> list[DeviceNode]:
        """The nodes that the writes wait for, and that do not themselves depend on any write."""
        nodes = self._emitter.graph.nodes[self._start :]
        # The writes, and all that depends on one of them.
        downstream = set(self._writes)
        for node in nodes:
            if not downstream.isdisjoint(node.sources):
                downstream.add(node)
        # The writes, and all that lies between two of them.
        among_writes = reachable(self._writes, lambda node: downstream.intersection(node.sources))

        candidates = [source for node in nodes if node in among_writes for source in node.sources]
        candidates += self._rehearsals
        return [
            node
            for node in candidates
            if node not in downstream
            and node.scope is self._emitter.scope
            and not (node.is_control_primitive or node.is_constant)
        ]

    def _join_by_device(self, nodes: Iterable[DeviceNode]) -> list[DeviceNode]:
        """Joins each device's nodes in a NoOp, since every edge across devices is a message."""
        by_device = defaultdict(list)
        for node in dict.fromkeys(nodes):
            by_device[node.device].append(node)
        joins = []
        for device, nodes_on_device in by_device.items():
            join = self._emitter.on(device).typed_node("NoOp")
            join.controls += nodes_on_device
            joins.append(join)
        return joins


def _accesses_resource(node: DeviceNode) -> bool:
    return node.is_stateful and any(ref.dtype == DType.resource for ref in node.inputs)
