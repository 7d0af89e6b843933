"""What a step waits for besides its operands, so that the devices' copies of a variable never part.

A failure on one device stops the others wherever they are. So no write may be under way beside a step that can fail:
all devices finish the one kind before any begins the other.
"""

import enum
from collections.abc import Callable, Collection, Iterable, Sequence

from dtx.emit import DeviceNode, Emitter, Ref, Scope
from dtx.ir import Effect
from dtx.rules import Trait, has
from dtx.spmd import Sharded, Step

Gates = Callable[[int], Sequence[DeviceNode]]  # what a real device waits for


class Hazard(enum.Flag):
    NONE = 0
    FAILS = enum.auto()
    WRITES = enum.auto()
    BOTH = FAILS | WRITES


def hazards(steps: Iterable[Step]) -> Hazard:
    found = Hazard.NONE
    for step in (inner for outer in steps for inner in outer.walk() if not inner.regions):
        found |= Hazard.FAILS if step.fails or has(step.node, Trait.CHECKS) else Hazard.NONE
        found |= (
            Hazard.WRITES
            if step.effect == Effect.WRITES and not has(step.node, Trait.CHECKS)
            else Hazard.NONE
        )
    return found


class Fences:
    """Of the top level, or of one region. In a region, what came before is of either kind."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self._fence: list[DeviceNode] = []
        self._since = list(emitter.scope.pivots.values())
        self._kinds = Hazard.BOTH if self._since else Hazard.NONE

    def before(self, hazard: Hazard) -> list[DeviceNode]:
        if hazard and self._kinds and hazard | self._kinds == Hazard.BOTH:
            fence = self._emitter.typed("NoOp")
            fence.controls += [*self._fence, *self._since]
            self._fence, self._since, self._kinds = [fence], [], Hazard.NONE
        return self._fence if hazard else []

    def passed(self, hazard: Hazard, nodes: Iterable[DeviceNode]) -> None:
        self._kinds |= hazard
        self._since += nodes if hazard else ()


class Lock:
    """Lets one call at a time at the state that calls change. TensorFlow frees it if the call fails."""

    def __init__(
        self,
        host: Emitter,
        mutex: DeviceNode,
        guarded: Collection[Sharded],
        after: Sequence[DeviceNode],
        covers_failures: bool = False,
    ) -> None:
        """With `covers_failures`, steps that may fail hold it too, since no fence keeps them from another's writes."""
        self._guarded, self._covers_failures = guarded, covers_failures
        self.acquired = host.typed("MutexLock", Ref(mutex))
        self.acquired.controls += after
        self.ready = host.typed(
            "NoOp"
        )  # It also waits for the checks that no earlier call was cut off.
        self.ready.controls.append(self.acquired)
        self.released = host.typed("ConsumeMutexLock", Ref(self.acquired))
        self.released.controls.append(self.ready)

    def guards(self, step: Step) -> bool:
        if self._covers_failures and hazards([step]):
            return True
        return any(value in self._guarded for inner in step.walk() for value in inner.inputs)

    def is_changed_by(self, step: Step) -> bool:
        writers = (
            inner for inner in step.walk() if inner.effect == Effect.WRITES and not inner.regions
        )
        return any(value in self._guarded for inner in writers for value in inner.inputs)


def hold_back(nodes: Iterable[DeviceNode], scope: Scope, gates: Gates) -> None:
    """Make the nodes of a step wait for their devices' gates. Those that follow from another need no edge."""
    held: set[DeviceNode] = set()
    for node in nodes:
        is_inside = (
            node.scope is scope
            and not node.routes
            and all(ref.node.scope is scope for ref in node.inputs)
        )
        if is_inside and node.inputs:
            if not any(ref.node in held and ref.device == node.device for ref in node.inputs):
                node.controls += gates(node.device)
            held.add(node)
