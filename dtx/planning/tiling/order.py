"""Keeps the order that no data edge gives, while steps are sorted into phases.

Side effects keep their order, a step that may fail stays on its side of each write, and a tensor
that sizes are read from stays ahead of every later step.
"""

from collections.abc import Set

from dtx.ir import Effect
from dtx.rules import Trait, has
from dtx.spmd import Check, Compute, Sharded, Step


class Order:
    """Sees a Program's steps from the last to the first. A higher phase runs earlier."""

    def __init__(self, anchors: Set[Sharded]) -> None:
        self._anchors = anchors
        # The highest phase of any step so far, and of each kind of step.
        self._any = self._effects = self._writes = self._failures = 0

    def must_run(self, step: Step) -> bool:
        """Whether a step is needed even if no other takes its results as operands."""
        return bool(step.effect) or _may_fail(step) or self._gives_sizes(step)

    def latest_phase(self, step: Step) -> int:
        """The phase among whose untiled steps a step must run, at the latest."""
        if self._gives_sizes(step):
            return self._any
        phase = self._effects if step.effect else 0
        if _writes(step):
            phase = max(phase, self._failures)
        if _may_fail(step):
            phase = max(phase, self._writes)
        return phase

    def note(self, step: Step, phase: int) -> None:
        """Records that a step runs in a phase, untiled or in a loop."""
        self._any = max(self._any, phase)
        if step.effect:
            self._effects = max(self._effects, phase)
        if _writes(step):
            self._writes = max(self._writes, phase)
        if _may_fail(step):
            self._failures = max(self._failures, phase)

    def _gives_sizes(self, step: Step) -> bool:
        """Whether later steps read sizes from its results, or rely on its check of sizes."""
        is_check = isinstance(step, Compute) and isinstance(step.kernel, Check)
        return is_check or not self._anchors.isdisjoint(step.outputs)


def _writes(step: Step) -> bool:
    return step.effect == Effect.WRITES and not has(step.node, Trait.CHECKS)


def _may_fail(step: Step) -> bool:
    return step.may_fail or bool(step.regions) or has(step.node, Trait.CHECKS)
