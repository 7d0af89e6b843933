"""From the pins to the programs: layouts first, then micro-batches, then the places where steps run."""

from collections.abc import Mapping, Sequence

from dtx.ir import Value
from dtx.planning import costs
from dtx.planning.experts import find_experts
from dtx.planning.homes import Homes
from dtx.planning.micro_batches import with_micro_batches
from dtx.planning.partition import Partitioned, Partitioner
from dtx.planning.pins import Pinned
from dtx.planning.placing.placer import Placer
from dtx.planning.propagation import Layouts, Propagation
from dtx.planning.setting import Setting


class Arranger:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        # Where layouts conflict, the order of propagation decides where data moves. Both orders are priced.
        best = self._attempt(forward_first=False)
        if best[1].had_conflicts and best[0]:
            best = min(best, self._attempt(forward_first=True), key=lambda each: each[0])
        _, self.layouts, self._unplaced, forward_first = best
        self._inner = self.layouts

        def propagate(pins: Mapping[Value, Pinned]) -> Layouts:
            return Propagation(setting, pins).run(forward_first)

        if setting.mesh.micro_batches > 1:
            self._inner, self._unplaced = with_micro_batches(setting, self.layouts, propagate), []

    def _attempt(self, forward_first: bool) -> tuple[int, Layouts, list[Partitioned], bool]:
        layouts = Propagation(self._setting, self._setting.pins).run(forward_first)
        functions = self._partition(layouts, layouts, self._setting.homes)
        return self._traffic(functions), layouts, functions, forward_first

    def _partition(self, inner: Layouts, ends: Layouts, homes: Homes) -> list[Partitioned]:
        analysis, pins, parts = self._setting.analysis, self._setting.pins, self._setting.parts
        return [Partitioner(analysis, inner, pins, homes, p.decider).run(p.function, p.outputs, ends) for p in parts]

    def _traffic(self, functions: Sequence[Partitioned]) -> int:
        pairs = zip(functions, self._setting.parts, strict=True)
        return sum(costs.traffic(each.program, part.decider) for each, part in pairs)

    def programs(self, room: Sequence[float]) -> tuple[list[Partitioned], Homes]:
        """New ones each time. `room` is each stage's bytes for weights."""
        setting, homes = self._setting, self._setting.homes
        choices = [(self._unplaced or self._partition(self._inner, self.layouts, homes), homes)]
        self._unplaced = []
        if experts := find_experts(setting, choices[0][0]):
            homes = homes.with_experts(setting.analysis.model, experts)
            choices.append((self._partition(self._inner, self.layouts, homes), homes))
        for functions, homes in choices:
            Placer(setting, homes, functions).run(room)
        return min(choices, key=lambda each: self._traffic(each[0])) if experts else choices[0]
