"""Searches on a mesh with pipeline stages or places, where devices run different ops.

The integer program cannot price stages, since they overlap in time. So the layouts are searched as
if one stage's devices ran the entire model, and the result is then planned with the real stages.
"""

import math
from collections import defaultdict
from dataclasses import replace

from dtx import bounds
from dtx.analysis.analysis import Analysis
from dtx.ir import dims
from dtx.planning.plan import Plan
from dtx.planning.resolve.pins import tensor_names
from dtx.planning.resolve.resolved_spec import ResolvedSpec, resolve_spec
from dtx.search.attempts import Attempt, PinKey, Pins, Setting
from dtx.search.capacities import fullness, total_budget, with_budget
from dtx.search.ilp.problem import Budget
from dtx.search.on_mesh import MeshSearch, Outcome
from dtx.sharding import Layout, Mesh
from dtx.spec import Spec

# More would shrink the bubble little, and each adds a copy of the graph.
_MAX_MICRO_BATCHES_PER_STAGE = 4
_MAX_TRIES = 3


def resolve_unstaged(analysis: Analysis, spec: Spec) -> ResolvedSpec:
    """Resolves a spec without its stages and places, on a mesh where their axes have size 1."""
    assert spec.mesh is not None
    sizes = {axis: 1 if axis in spec.placing_axes else size for axis, size in spec.mesh.items()}
    unstaged = replace(spec, mesh=Mesh(sizes), stages=None, place=())
    return resolve_spec(analysis, with_budget(unstaged, total_budget(spec)), searching=True)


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


class StagedSearch:
    """Searches the layouts, and the number of micro-batches unless the spec gives that.

    `budget` is for all stages together.
    """

    def __init__(
        self, unstaged: ResolvedSpec, spec: Spec, setting: Setting, budget: Budget
    ) -> None:
        self._unstaged = unstaged
        self._spec = spec
        self._setting = setting
        self._budget = budget

    def run(self) -> Outcome | None:
        """Assumes equal stages first, and tightens the limits if the real stages do not fit."""
        if self._unstaged.mesh.devices == 1:
            return Outcome(self._plan_with_stages({}))
        budget = self._budget
        outcomes = []
        for _ in range(_MAX_TRIES):
            outcome = MeshSearch(self._unstaged, self._setting, budget).run()
            if outcome is None:
                break
            unstaged = outcome.attempt
            staged = self._plan_with_stages(unstaged.pins)
            outcomes.append(replace(outcome, attempt=staged))
            if staged.fits or not unstaged.fits:
                break
            budget = _tightened(budget, unstaged.plan, staged)
        return min(outcomes, key=lambda outcome: outcome.attempt.rank, default=None)

    def _plan_with_stages(self, unstaged_pins: Pins) -> Attempt:
        """Plans the layouts with stages, and the fewest micro-batches that are as good as more."""
        analysis = self._unstaged.analysis
        pins = pins_for_stages(unstaged_pins, analysis)
        most, *fewer = self._micro_batch_variants(pins)
        best = self._setting.attempt(analysis, most, pins)
        for spec in fewer:
            if self._setting.deadline.has_passed():
                break
            attempt = self._setting.attempt(analysis, spec, pins)
            if not attempt.is_about_as_good_as(best):
                break
            best = attempt
        return best

    def _micro_batch_variants(self, pins: Pins) -> list[Spec]:
        """The spec with each number of micro-batches to try, from the most to the fewest."""
        spec = self._spec
        if spec.stages is None or spec.stages.given_micro_batches or spec.mesh is None:
            return [spec]
        count = min(
            spec.mesh[spec.stages.axis] * _MAX_MICRO_BATCHES_PER_STAGE,
            self._largest_local_batch(pins),
            bounds.MAX_MICRO_BATCHES,
            bounds.MAX_DEVICES // spec.mesh.devices,
        )
        halved = [max(count, 1) >> times for times in range(max(count, 1).bit_length())]
        return [
            replace(spec, stages=replace(spec.stages, given_micro_batches=each)) for each in halved
        ]

    def _largest_local_batch(self, pins: Pins) -> int:
        """The most rows that the first device has of any input, at the sample sizes."""
        resolved = self._unstaged
        rows = [1]
        for function in resolved.functions:
            for key, value in function.function.inputs.items():
                if not value.rank:
                    continue
                pinned = resolved.pins.get(value)
                layout = pinned.layout if pinned else pins.get(PinKey("inputs", key))
                axes = layout.for_shape(dims.static(value.dims)).dims[0].axes if layout else ()
                size = function.cost_model.size(value.dims[0])
                rows.append(math.ceil(size / resolved.mesh.ways(axes)))
        return max(rows)


def _tightened(budget: Budget, unstaged: Plan, staged: Attempt) -> Budget:
    """Asks for less than the layouts take, in the proportion that the staged plan was over."""
    weights, memory = budget.weights, budget.memory
    if staged.excess.weights and weights:
        weights = int(unstaged.most_weights() / fullness(staged.plan, "max_device_weights"))
    if staged.excess.memory and memory:
        memory = int(unstaged.most_memory() / fullness(staged.plan, "max_device_memory"))
    return Budget(weights, memory)
