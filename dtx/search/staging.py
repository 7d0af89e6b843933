"""Searches on a mesh with pipeline stages or places, where devices run different ops.

The integer program cannot price stages, since they overlap in time. So the layouts are searched as
if one stage's devices ran the entire model, and the result is then planned with the real stages.
"""

from collections import defaultdict
from dataclasses import replace

from dtx import bounds
from dtx.analysis.analysis import Analysis
from dtx.planning.cost.timing import Rates
from dtx.planning.plan import Plan
from dtx.planning.resolve.pins import tensor_names
from dtx.planning.resolve.resolved_spec import ResolvedSpec, resolve_spec
from dtx.search.attempts import Attempt, Excess, PinKey, Pins, try_pins
from dtx.search.ilp.problem import Budget
from dtx.search.on_mesh import MeshSearch, Outcome
from dtx.sharding import Layout, Mesh
from dtx.spec import Spec

# More would shrink the bubble little, and the estimate does not know that small ones are slow.
_MAX_MICRO_BATCHES_PER_STAGE = 4
_MAX_TRIES = 3


def resolve_unstaged(analysis: Analysis, spec: Spec) -> ResolvedSpec:
    """Resolves a spec without its stages and places, on a mesh where their axes have size 1."""
    assert spec.mesh is not None
    sizes = {axis: 1 if axis in spec.placing_axes else size for axis, size in spec.mesh.items()}
    unstaged = replace(spec, mesh=Mesh(sizes), stages=None, place=())
    return resolve_spec(analysis, unstaged, searching=True)


def pins_for_stages(pins: Pins, analysis: Analysis) -> Pins:
    """Replaces the pins on outputs, since a pinned output would be sent to every stage.

    The tensor behind a split output is pinned instead, unless another signature has a tensor of
    that name that should differ.
    """
    output_layouts = {}
    for function in analysis.model.functions:
        for key, result in zip(function.output_keys, function.graph.results, strict=True):
            output_layouts[result] = pins.get(PinKey("outputs", key))
    layouts_by_name: dict[str, set[Layout | None]] = defaultdict(set)
    for value in tensor_names(analysis):
        layouts_by_name[value.name].add(output_layouts.get(value))

    tensor_pins = {}
    for name, (layout, *conflicting) in layouts_by_name.items():
        if layout and layout.axes and not conflicting:
            tensor_pins[PinKey("tensors", name)] = layout
    return tensor_pins | {key: layout for key, layout in pins.items() if key.section != "outputs"}


def least_slowdown(stages: int) -> float:
    """The least factor by which a pipeline is slower than an even split of all work.

    Even equal stages with free transfers wait while the pipeline fills and drains.
    """
    return 1 + (stages - 1) / (_MAX_MICRO_BATCHES_PER_STAGE * stages)


class StagedSearch:
    """Searches the layouts, and the number of micro-batches unless the spec gives that."""

    def __init__(
        self, unstaged: ResolvedSpec, spec: Spec, rates: Rates, budget: Budget, deadline: float
    ) -> None:
        self._unstaged = unstaged
        self._spec = spec
        self._rates = rates
        self._budget = budget
        self._deadline = deadline
        self.timed_out = False

    def run(self) -> Outcome | None:
        """Assumes equal stages first, and tightens the limits if the real stages do not fit."""
        assert self._spec.mesh is not None
        ways = self._spec.mesh.ways(self._spec.placing_axes)
        unstaged_budget = self._budget.times(ways)
        outcomes = []
        for _ in range(_MAX_TRIES):
            mesh_search = MeshSearch(self._unstaged, self._rates, unstaged_budget, self._deadline)
            outcome = mesh_search.run()
            self.timed_out |= mesh_search.timed_out
            if outcome is None:
                break
            unstaged = outcome.attempt
            staged = self._plan_with_stages(unstaged)
            # The solver does not choose the stage boundaries, so only its relative gap on the
            # layouts carries over.
            bound = staged.seconds * min(outcome.bound / (unstaged.seconds or 1), 1)
            ideal_seconds = outcome.ideal_seconds / ways
            outcomes.append(
                replace(outcome, attempt=staged, bound=bound, ideal_seconds=ideal_seconds)
            )
            can_split_further = unstaged.fits and self._unstaged.mesh.devices > 1
            if staged.fits or not can_split_further:
                break
            unstaged_budget = self._tightened(unstaged_budget, unstaged.plan, staged.excess)
        return min(outcomes, key=lambda outcome: outcome.attempt.rank, default=None)

    def _plan_with_stages(self, unstaged: Attempt) -> Attempt:
        """Plans the layouts with stages, and the fewest micro-batches that are as good as more."""
        analysis = self._unstaged.analysis
        pins = pins_for_stages(unstaged.pins, analysis)
        most, *fewer = self._micro_batch_variants(unstaged.plan)
        best = try_pins(analysis, most, pins, self._rates, self._budget)
        for spec in fewer:
            attempt = try_pins(analysis, spec, pins, self._rates, self._budget)
            if not attempt.is_about_as_good_as(best):
                break
            best = attempt
        return best

    def _micro_batch_variants(self, unstaged: Plan) -> list[Spec]:
        """The spec with each number of micro-batches to try, from the most to the fewest."""
        spec = self._spec
        if spec.stages is None or spec.stages.given_micro_batches or spec.mesh is None:
            return [spec]
        limit = min(
            _largest_local_batch(unstaged),
            bounds.MAX_MICRO_BATCHES,
            bounds.MAX_DEVICES // spec.mesh.devices,
        )
        stages = spec.mesh[spec.stages.axis]
        wanted = (1, stages, stages * _MAX_MICRO_BATCHES_PER_STAGE)
        counts = {min(count, max(limit, 1)) for count in wanted}
        return [
            replace(spec, stages=replace(spec.stages, given_micro_batches=count))
            for count in sorted(counts, reverse=True)
        ]

    def _tightened(self, unstaged_budget: Budget, unstaged: Plan, excess: Excess) -> Budget:
        """Asks for less than the layouts take, in the proportion that the staged plan was over."""
        weights = unstaged_budget.weights
        if excess.weights and self._budget.weights:
            limit = self._budget.weights
            weights = unstaged.most_weights() * limit // (limit + excess.weights)
        memory = unstaged_budget.memory
        if excess.memory and self._budget.memory:
            limit = self._budget.memory
            memory = unstaged.most_memory() * limit // (limit + excess.memory)
        return Budget(weights, memory)


def _largest_local_batch(plan: Plan) -> int:
    """The most rows that the first device has of any input, at the sample sizes."""
    rows = []
    for signature in plan.signatures:
        cost_model = signature.cost_model
        for tensor in signature.partitioned.program.args:
            if tensor.rank:
                rows.append(cost_model.size(tensor.local_shape(cost_model.mesh, 0)[0]))
    return max(rows, default=1)
