"""Noticing a call that was cut off among its writes, as a server's deadline may cut it.

TensorFlow then cancels what the devices send one another, so some may have written and others not. No protocol can
prevent that. So a marker variable exists from just before a run of writes until all devices have finished it, and a
later call that finds one fails.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from dtx.emit import DeviceGraph, DeviceNode, Emitter, Ref
from dtx.ir import DType, ShapeAttr
from dtx.ir.traversal import reachable
from dtx.rules.ops.state import rehearsal

MESSAGE = (
    "an earlier call was cut off while it changed variables or tables, as by a deadline, so the devices may no longer "
    "agree on them. Load the model again, or restore it from a checkpoint"
)


class Markers:
    """Those of one model. Each lies on the first device of the loop, the branch or the signature that sets it."""

    def __init__(self, graph: DeviceGraph, token: str) -> None:
        self._graph, self._token = graph, token
        self._devices: set[int] = set()

    def handle(self, emitter: Emitter) -> Ref:
        self._devices.add(emitter.real)
        name = f"dtx_{self._token}/writing_on_{emitter.real}"
        return emitter.op("VarHandleOp", dtype=DType.float32, shape=ShapeAttr(()), shared_name=name)

    def checks(self, scope: str, after: DeviceNode) -> list[DeviceNode]:
        """Nodes that fail if a marker is set. Ask once all signatures are lowered."""
        checks = []
        for emitter in self._emitters(scope):
            is_set = emitter.op("VarIsInitializedOp", self.handle(emitter))
            is_set.node.controls.append(after)
            checks.append(emitter.assertion(emitter.op("LogicalNot", is_set), MESSAGE, ()))
        return checks

    def resets(self, scope: str, after: Sequence[DeviceNode]) -> list[DeviceNode]:
        """Nodes that clear all markers, for a restore op."""
        return [self.clear(emitter, after) for emitter in self._emitters(scope)]

    def clear(self, emitter: Emitter, after: Sequence[DeviceNode]) -> DeviceNode:
        cleared = emitter.typed("DestroyResourceOp", self.handle(emitter), ignore_lookup_error=True)
        cleared.controls += after
        return cleared

    def _emitters(self, scope: str) -> list[Emitter]:
        return [
            Emitter(self._graph, device, self._graph.top, f"{scope}/marker")
            for device in sorted(self._devices)
        ]


class MarkedWrites:
    """The runs of writes in the top level, or in one region. They follow one another, since they share a marker."""

    def __init__(self, markers: Markers, emitter: Emitter) -> None:
        self._markers, self._emitter = markers, emitter
        self._start = 0  # where the present run's nodes begin in the graph
        self._writes: list[DeviceNode] = []
        self._rehearsals: list[DeviceNode] = []
        self.before: list[DeviceNode] = []  # what the next run waits for

    def add(self, start: int) -> None:
        """Put a step's writes into the run. The step made the graph's nodes from `start` on."""
        made = self._emitter.graph.nodes[start:]
        writes = [
            node for node in made if node.scope is self._emitter.scope and _takes_a_handle(node)
        ]
        self._start = self._start if self._writes else start
        self._writes += writes
        # The rules of a variable's ops check their operands first. For a table's, one device tries them out.
        if writes and (tried := rehearsal(self._emitter.on(writes[0].device), writes[0])):
            tried.controls += writes[0].controls
            self._rehearsals.append(tried)

    def end(self) -> list[DeviceNode]:
        """Set the marker before the run's writes and clear it after them. Returns the node that clears it, if any."""
        if not self._writes:
            return []
        emitter = self._emitter
        # As late as can be, after all checks of the writes' operands, so that only a deadline finds it set, and seldom.
        ready = self._joined([*self.before, *self._ready()])
        marked = emitter.typed(
            "AssignVariableOp", self._markers.handle(emitter), emitter.constant(1, DType.float32)
        )
        marked.controls += ready
        for node in self._writes:
            node.controls.append(marked)
        self.before = [self._markers.clear(emitter, self._joined(self._writes))]
        self._writes, self._rehearsals = [], []
        return self.before

    def _ready(self) -> list[DeviceNode]:
        """All that the writes wait for and that can be done before the first of them."""
        later = set(self._writes)
        for node in self._emitter.graph.nodes[self._start :]:
            if not later.isdisjoint(node.sources):
                later.add(node)
        awaited = reachable(self._writes, lambda node: later.intersection(node.sources))
        in_order = (node for node in self._emitter.graph.nodes[self._start :] if node in awaited)
        ready = [source for node in in_order for source in node.sources if source not in later]
        ready += (node for node in self._rehearsals if node not in later)
        return [
            node
            for node in ready
            if node.scope is self._emitter.scope and not (node.steers or node.is_constant)
        ]

    def _joined(self, nodes: Iterable[DeviceNode]) -> list[DeviceNode]:
        """One node on each device for all of its own, since each edge between devices is a message."""
        by_device = defaultdict(list)
        for node in dict.fromkeys(nodes):
            by_device[node.device].append(node)
        joins = [self._emitter.on(device).typed("NoOp") for device in by_device]
        for join in joins:
            join.controls += by_device[join.device]
        return joins


def _takes_a_handle(node: DeviceNode) -> bool:
    return node.is_stateful and any(ref.dtype == DType.resource for ref in node.inputs)
