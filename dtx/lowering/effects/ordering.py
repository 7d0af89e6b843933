"""The fences and the lock that order steps, so that the replicas of a variable never diverge.

A failure on one device stops the others wherever they are, possibly between their writes. So no
write may run concurrently with a step that can fail: all devices finish the steps of one kind
before any device begins a step of the other. The lock separates concurrent calls likewise.
"""

import enum
from collections.abc import Collection, Iterable, Sequence

from dtx.emit import DeviceNode, Emitter, Ref, Scope
from dtx.ir import Effect
from dtx.rules import Trait, has
from dtx.spmd import Sharded, Step


class Hazard(enum.Flag):
    """Whether a step may fail, and whether it writes to state. The two must not overlap in time."""

    NONE = 0
    FAILS = enum.auto()
    WRITES = enum.auto()
    BOTH = FAILS | WRITES


class Hazards:
    """Finds the hazard of each step once, so that nested regions are not walked repeatedly."""

    def __init__(self) -> None:
        self._known: dict[Step, Hazard] = {}

    def of(self, step: Step) -> Hazard:
        """A step's own hazard, or for a loop or a branch that of all the steps inside it."""
        if step not in self._known:
            self._known[step] = self._find(step)
        return self._known[step]

    def of_all(self, steps: Iterable[Step]) -> Hazard:
        hazard = Hazard.NONE
        for step in steps:
            hazard |= self.of(step)
        return hazard

    def _find(self, step: Step) -> Hazard:
        if step.regions:
            return self.of_all(inner for region in step.regions for inner in region.steps)
        if has(step.node, Trait.CHECKS):
            # An assertion may have the effect WRITES, but it changes no state.
            return Hazard.FAILS
        hazard = Hazard.FAILS if step.may_fail else Hazard.NONE
        if step.effect == Effect.WRITES:
            hazard |= Hazard.WRITES
        return hazard


class Fences:
    """Puts a barrier for all devices between writes and steps that may fail, within one scope."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        # The latest fence, if there is one.
        self._fence: list[DeviceNode] = []
        # The hazardous nodes since that fence, and their combined hazard. A region starts with its
        # pivots, which stand for whatever ran before it and may have had either hazard.
        self._unfenced = list(emitter.scope.pivots.values())
        self._unfenced_hazard = Hazard.BOTH if self._unfenced else Hazard.NONE

    def before(self, hazard: Hazard) -> list[DeviceNode]:
        """Returns the fence, if any, that a step with this hazard waits for. It may add one."""
        if not hazard:
            return []
        if self._unfenced_hazard and (hazard | self._unfenced_hazard) == Hazard.BOTH:
            fence = self._emitter.typed_node("NoOp")
            fence.controls += [*self._fence, *self._unfenced]
            self._fence = [fence]
            self._unfenced = []
            self._unfenced_hazard = Hazard.NONE
        return self._fence

    def after(self, hazard: Hazard, completion: Iterable[DeviceNode]) -> None:
        """Records the nodes that complete a step with this hazard, for the next fence to await."""
        if hazard:
            self._unfenced_hazard |= hazard
            self._unfenced += completion


class Lock:
    """Lets one call at a time use the state that calls change.

    Guarded steps wait for `ready`, and `released` waits for them. If the call fails, TensorFlow
    frees the lock.
    """

    def __init__(
        self,
        host: Emitter,
        mutex: DeviceNode,
        guarded: Collection[Sharded],
        after: Sequence[DeviceNode],
        covers_failures: bool = False,
    ) -> None:
        """Adds the nodes that take the lock once `after` have run, and that release it.

        `guarded` are the handles of the state. With `covers_failures`, steps that may fail hold the
        lock too. A section needs that, since no fence separates it from another section's writes.
        """
        self._guarded = guarded
        self._covers_failures = covers_failures
        self.acquired = host.typed_node("MutexLock", Ref(mutex))
        self.acquired.controls += after
        # Linking also makes this wait for the checks that no earlier call was interrupted.
        self.ready = host.typed_node("NoOp")
        self.ready.controls.append(self.acquired)
        self.released = host.typed_node("ConsumeMutexLock", Ref(self.acquired))
        self.released.controls.append(self.ready)

    def guards(self, step: Step, hazard: Hazard) -> bool:
        """Whether a step with this hazard must run while the lock is held."""
        if self._covers_failures and hazard:
            return True
        return any(self._uses_state(inner) for inner in step.walk())

    def is_changed_by(self, step: Step) -> bool:
        """Whether a step, or one inside it, writes to the guarded state."""
        return any(
            inner.effect == Effect.WRITES and not inner.regions and self._uses_state(inner)
            for inner in step.walk()
        )

    def _uses_state(self, step: Step) -> bool:
        return any(value in self._guarded for value in step.inputs)


class Gates:
    """The nodes that one step must wait for, besides its operands."""

    def __init__(self, common: Sequence[DeviceNode], size_checks: Iterable[DeviceNode]) -> None:
        """Every device waits for all of `common`, and for the last of its own `size_checks`."""
        self._common = common
        self._size_checks = {check.device: [check] for check in size_checks}

    def on(self, device: int) -> list[DeviceNode]:
        """The nodes that a real device waits for."""
        return [*self._common, *self._size_checks.get(device, ())]

    def hold_back(self, nodes: Iterable[DeviceNode], scope: Scope) -> None:
        """Adds control edges from the gates to a step's nodes, which come in topological order.

        A node needs no edge if it takes an operand from one on its device that is held back.
        """
        if not self._common and not self._size_checks:
            return
        held: set[DeviceNode] = set()
        for node in nodes:
            if node.scope is not scope or node.is_switch_or_merge or not node.inputs:
                continue
            if any(ref.node.scope is not scope for ref in node.inputs):
                continue
            if not any(ref.node in held and ref.device == node.device for ref in node.inputs):
                node.controls += self.on(node.device)
            held.add(node)
