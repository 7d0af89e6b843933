"""From the pins to the programs: layouts first, then micro-batches, then the places where steps run."""

from collections.abc import Mapping, Sequence

from dtx.ir import Value
from dtx.planning.cost import costs
from dtx.planning.layouts import Shardings
from dtx.planning.partition.partitioner import Partitioned, Partitioner
from dtx.planning.placing.experts import find_experts
from dtx.planning.placing.placer import Placer
from dtx.planning.propagate.micro_batches import with_micro_batches
from dtx.planning.propagate.propagation import Propagation
from dtx.planning.resolve.pins import Pinned
from dtx.planning.resolve.placements import Placements
from dtx.planning.resolve.resolved_spec import ResolvedSpec


class Arranger:
    def __init__(self, resolved: ResolvedSpec) -> None:
        self._resolved = resolved
        # Where layouts conflict, the order of propagation decides where data moves. Both orders are priced.
        best = self._attempt(forward_first=False)
        if best[1].had_conflicts and best[0]:
            best = min(best, self._attempt(forward_first=True), key=lambda each: each[0])
        _, self.layouts, self._unplaced, forward_first = best
        self._inner = self.layouts

        def propagate(pins: Mapping[Value, Pinned]) -> Shardings:
            return Propagation(resolved, pins).run(forward_first)

        if resolved.mesh.micro_batches > 1:
            self._inner, self._unplaced = with_micro_batches(resolved, self.layouts, propagate), []

    def _attempt(self, forward_first: bool) -> tuple[int, Shardings, list[Partitioned], bool]:
        layouts = Propagation(self._resolved, self._resolved.pins).run(forward_first)
        functions = self._partition(layouts, layouts, self._resolved.placements)
        return self._traffic(functions), layouts, functions, forward_first

    def _partition(
        self, inner: Shardings, ends: Shardings, placements: Placements
    ) -> list[Partitioned]:
        analysis, pins, parts = (
            self._resolved.analysis,
            self._resolved.pins,
            self._resolved.functions,
        )
        return [
            Partitioner(analysis, inner, pins, placements, p.decision_model).run(
                p.function, p.outputs, ends
            )
            for p in parts
        ]

    def _traffic(self, functions: Sequence[Partitioned]) -> int:
        pairs = zip(functions, self._resolved.functions, strict=True)
        return sum(costs.traffic(each.program, part.decision_model) for each, part in pairs)

    def programs(self, room: Sequence[float]) -> tuple[list[Partitioned], Placements]:
        """New ones each time. `room` is each stage's bytes for weights."""
        resolved, placements = self._resolved, self._resolved.placements
        choices = [
            (self._unplaced or self._partition(self._inner, self.layouts, placements), placements)
        ]
        self._unplaced = []
        if experts := find_experts(resolved, choices[0][0]):
            placements = placements.with_experts(resolved.analysis.model, experts)
            choices.append((self._partition(self._inner, self.layouts, placements), placements))
        for functions, placements in choices:
            Placer(resolved, placements, functions).run(room)
        return min(choices, key=lambda each: self._traffic(each[0])) if experts else choices[0]
