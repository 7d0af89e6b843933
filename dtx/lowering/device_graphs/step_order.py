"""Applies the fences, the lock and the write markers of `effects/` to a sequence of steps."""

from dtx.emit import DeviceNode, Emitter
from dtx.ir import Effect
from dtx.lowering.device_graphs.context import Context
from dtx.lowering.effects.interruptions import MarkedWrites
from dtx.lowering.effects.ordering import Fences, Hazard
from dtx.spmd import Step


class StepOrder:
    """Orders the steps of the top level, or of one region.

    Call `before` and `after` around the lowering of each step, and `finish` after the last.
    """

    def __init__(self, context: Context, emitter: Emitter) -> None:
        self._context = context
        self._scope = emitter.scope
        self._is_top_level = emitter.scope.parent is None
        # A region does not take the lock, since its loop or branch already holds it.
        self._lock = context.lock if self._is_top_level else None
        self._fences = Fences(emitter)
        self._marked_writes = MarkedWrites(context.markers, emitter)

    def before(self, step: Step) -> list[DeviceNode]:
        """Returns the nodes that a step must wait for on all its devices."""
        hazard = self._context.hazards.of(step)
        # A marker must not stay set during a step that may fail, or that may take long.
        if step.has_flops or step.regions or Hazard.FAILS in hazard:
            self._close_writes()

        awaited: list[DeviceNode] = []
        if self._context.needs_fences:
            awaited += self._fences.before(hazard)
        if self._lock and self._lock.guards(step, hazard):
            awaited.append(self._lock.ready)
        if self._is_top_level and (hazard or step.effect != Effect.NONE):
            awaited += self._context.earlier_ends
        if step.regions and self._writes_locked_state(step):
            awaited += self._marked_writes.last_cleared
        return awaited

    def after(self, step: Step, start: int, completion: list[DeviceNode], is_local: bool) -> None:
        """Records a step that has added the graph's nodes from position `start` on.

        `is_local` says that it is a loop or a branch that each device runs by itself.
        """
        hazard = self._context.hazards.of(step)
        self._fences.after(hazard, completion)
        if self._lock and self._lock.guards(step, hazard):
            self._lock.released.controls += completion
        if not self._writes_locked_state(step):
            return
        if step.regions and not is_local:
            # Its regions have set and cleared the marker themselves.
            self._marked_writes.last_cleared = completion
        elif len(self._context.real_members(step.place)) > 1:
            self._marked_writes.add(start)

    def finish(self) -> list[DeviceNode]:
        """Returns the nodes after which no marker is set."""
        self._close_writes()
        return self._marked_writes.last_cleared

    def _writes_locked_state(self, step: Step) -> bool:
        lock = self._context.lock
        return lock is not None and not self._scope.is_function and lock.is_changed_by(step)

    def _close_writes(self) -> None:
        """Ends the open group of writes. Clearing its marker counts as one more write."""
        cleared = self._marked_writes.close()
        if not cleared:
            return
        self._fences.after(Hazard.WRITES, cleared)
        if self._lock:
            self._lock.released.controls += cleared
