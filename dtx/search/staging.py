"""The search where devices have different parts of the model: layouts within one part, and then the real plan."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from dtx import bounds
from dtx.analysis.analysis import Analysis
from dtx.planning.cost.timing import Rates
from dtx.planning.plan import Plan, make_plan
from dtx.planning.resolve.pins import tensor_names
from dtx.planning.resolve.resolved_spec import ResolvedSpec, resolve_spec
from dtx.search.ilp.highs import GAP
from dtx.search.ilp.problem import Budget
from dtx.search.on_mesh import MeshSearch, Outcome
from dtx.search.pinning import Attempt, Pins, with_pins
from dtx.sharding import Mesh
from dtx.spec import Spec

_MOST_FOR_A_STAGE = 4  # micro-batches. More would hide little, and the estimate does not know that small ones are slow.
_RETRIES = 3


def one_part(analysis: Analysis, spec: Spec) -> ResolvedSpec:
    """The setting of the devices at one index of the axes that place."""
    assert spec.mesh is not None
    mesh = Mesh(
        {axis: 1 if axis in spec.placing_axes else size for axis, size in spec.mesh.items()}
    )
    return resolve_spec(analysis, replace(spec, mesh=mesh, stages=None, place=()), searching=True)


def for_stages(pins: Pins, analysis: Analysis) -> Pins:
    """A pinned output goes to every stage. So the tensor behind it is pinned instead, unless a namesake differs."""
    wanted = {
        value: pins.get(("outputs", key))
        for function in analysis.model.functions
        for key, value in zip(function.output_keys, function.graph.results, strict=True)
    }
    layouts = defaultdict(set)
    for value in tensor_names(analysis):
        layouts[value.name].add(wanted.get(value))
    behind = {
        ("tensors", name): each
        for name, (each, *others) in layouts.items()
        if each and each.axes and not others
    }
    return behind | {key: layout for key, layout in pins.items() if key[0] != "outputs"}


def least_slowdown(stages: int) -> float:
    """Against an even split of all work. Equal stages on free links still wait for the first and the last batch."""
    return 1 + (stages - 1) / (_MOST_FOR_A_STAGE * stages)


class StagedSearch:
    """It also chooses the number of micro-batches, unless the spec states it."""

    def __init__(
        self, inner: ResolvedSpec, spec: Spec, rates: Rates, budget: Budget, deadline: float
    ) -> None:
        self._inner, self._spec = inner, spec
        self._rates, self._budget, self._deadline = rates, budget, deadline
        self.timed_out = False

    def run(self) -> Outcome | None:
        """The layouts are first sought for parts of equal size, and with less room if the cuts do not allow those."""
        assert self._spec.mesh is not None
        parts = self._spec.mesh.ways(self._spec.placing_axes)
        room = Budget(
            *(limit and limit * parts for limit in (self._budget.weights, self._budget.memory))
        )
        tried: list[Outcome] = []
        for _ in range(_RETRIES):
            searcher = MeshSearch(self._inner, self._rates, room, self._deadline)
            found = searcher.run()
            self.timed_out |= searcher.timed_out
            if found is None:
                break
            real = self._planned(found.attempt)
            # The cuts are no choice of the solver's, so only its gap on the layouts carries over.
            bound = real.seconds * min(found.bound / (found.attempt.seconds or 1), 1)
            tried.append(replace(found, attempt=real, bound=bound, floor=found.floor / parts))
            if tried[-1].attempt.fits or not found.attempt.fits or self._inner.mesh.devices == 1:
                break
            room = self._tightened(room, found.attempt.plan, tried[-1].attempt)
        return min(tried, key=lambda each: each.attempt.rank, default=None)

    def _planned(self, layouts: Attempt) -> Attempt:
        """With the fewest micro-batches that are as good as more."""
        first, *fewer = self._specs(layouts.plan)
        best = self._attempt(first, layouts.pins)
        for spec in fewer:
            if (other := self._attempt(spec, layouts.pins)).rank > (
                best.excess,
                best.seconds * (1 + GAP),
            ):
                break
            best = other
        return best

    def _attempt(self, spec: Spec, found: Pins) -> Attempt:
        pins = for_stages(found, self._inner.analysis)
        return Attempt.of(
            pins, make_plan(self._inner.analysis, with_pins(spec, pins)), self._rates, self._budget
        )

    def _specs(self, inner: Plan) -> Sequence[Spec]:
        spec = self._spec
        if spec.stages is None or spec.stages.stated_batches or spec.mesh is None:
            return [spec]
        fed = (
            (value, each.cost_model)
            for each in inner.signatures
            for value in each.partitioned.program.args
        )
        rows = max(
            (
                cost_model.size(v.local_shape(cost_model.mesh, 0)[0])
                for v, cost_model in fed
                if v.rank
            ),
            default=1,
        )
        most = max(min(rows, bounds.MAX_MICRO_BATCHES, bounds.MAX_DEVICES // spec.mesh.devices), 1)
        counts = {min(each * spec.mesh[spec.stages.axis], most) for each in (1, _MOST_FOR_A_STAGE)}
        return [
            replace(spec, stages=replace(spec.stages, stated_batches=each))
            for each in sorted({1, *counts})[::-1]
        ]

    def _tightened(self, room: Budget, inner: Plan, real: Attempt) -> Budget:
        """Ask for less than the layouts take, by the share that the real plan was over."""
        limits, taken = (
            (self._budget.weights, self._budget.memory),
            (inner.most_weights(), inner.most_memory()),
        )
        figures = zip((room.weights, room.memory), limits, taken, real.excess, strict=True)
        return Budget(
            *(
                now * most // (most + over) if over and most else old
                for old, most, now, over in figures
            )
        )
