"""The `place` pass: restricts steps and tensors to some indices of a mesh axis, and adds Sends.

After partitioning, every device runs every step. Pipeline stages, experts and the spec's `place`
section instead want a weight, and the work on it, at one index of an axis. This pass decides an
index for all steps, such that the stages are balanced and few bytes move. It handles one axis at a
time, and comes after partitioning so that the ops' rules need to know nothing of it.

Before, with two stages along the axis `stage`:

    %0 = MatMul(x, w0)
    %1 = MatMul(%0, w1)

After:

    %0 = MatMul(x, w0)          # at stage=0
    %1 = Send[stage](%0)        # to stage=1
    %2 = MatMul(%1, w1)         # at stage=1

Micro-batches are indices of the virtual axis `MICRO`. Along that axis, the pass only restricts the
work that is the same for all micro-batches to the first.
"""

from collections.abc import Mapping, Sequence

from dtx.errors import SpecError
from dtx.ir import Effect
from dtx.planning.partition.partitioner import Partitioned
from dtx.planning.placing.chain_sums import chain_sums
from dtx.planning.placing.colocation import ColocationGroups
from dtx.planning.placing.dataflow import Dataflow, Placeable
from dtx.planning.placing.layers import Layers
from dtx.planning.placing.min_cut import assign_positions, items_to_join
from dtx.planning.placing.sending import Sender
from dtx.planning.placing.stages import assign_stages
from dtx.planning.resolve.placements import Placements
from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.rules import Trait, has
from dtx.sharding import MICRO
from dtx.spmd import Check, Compute, Fetch, Sharded, Step
from dtx.spmd.instrumentation import after_program_pass


class Placer:
    """Runs the passes `chain_sums` and `place` on the Programs of all of a model's functions."""

    def __init__(
        self, resolved: ResolvedSpec, placements: Placements, functions: Sequence[Partitioned]
    ) -> None:
        self._resolved = resolved
        self._placements = placements
        self._functions = functions

    def run(self, weight_budgets: Sequence[float]) -> None:
        """Changes the Programs in place. `weight_budgets` has each stage's bytes for weights."""
        mesh = self._resolved.mesh
        stages = self._resolved.spec.stages
        stage_axis = stages.axis if stages else None
        axes = [
            axis
            for axis in mesh
            if mesh[axis] > 1 and (axis == stage_axis or axis in self._placements.axes)
        ]
        if axes:
            for function in self._functions:
                chain_sums(function.program)
            self._after_pass("chain_sums")
        if MICRO in mesh:
            _share_among_micro_batches(self._dataflow(MICRO))
        for axis in axes:
            self._place_along(axis, weight_budgets if axis == stage_axis else None)
        if axes or MICRO in mesh:
            self._after_pass("place")

    def _after_pass(self, name: str) -> None:
        for resolved, function in zip(self._resolved.functions, self._functions, strict=True):
            after_program_pass(name, resolved.function.name, function.program, resolved.cost_model)

    def _dataflow(self, axis: str) -> Dataflow:
        cost_models = [function.decision_model for function in self._resolved.functions]
        functions = list(zip(self._functions, cost_models, strict=True))
        return Dataflow(self._resolved.analysis.model, functions, axis)

    def _place_along(self, axis: str, weight_budgets: Sequence[float] | None) -> None:
        """`weight_budgets` is None unless this is the axis of the pipeline stages."""
        flow = self._dataflow(axis)
        required = self._required_indices(flow)
        layers = Layers(flow)
        # An axis that also splits tensors keeps all its devices busy, and gets no balanced stages.
        axis_splits_tensors = bool(flow.varying)
        outputs = self._outputs(only_pinned=not axis_splits_tensors)

        if weight_budgets is not None and not axis_splits_tensors:
            groups, fixed, _ = assign_stages(layers, required, weight_budgets)
        else:
            if axis_splits_tensors:
                copyable = layers.read_only_weights
            else:
                copyable = layers.order(untied=()).copied_weights
            groups = ColocationGroups(flow, required, copyable - required.keys())
            fixed = groups.by_group(required)
        self._check_placed_weights(groups, required, fixed)
        if axis_splits_tensors:
            fixed = _place_only_what_pays(groups, required, fixed, outputs)

        indices = assign_positions(groups.hyperedges(), groups.placeable, fixed, flow.mesh[axis])
        Sender(groups, indices, default_everywhere=axis_splits_tensors).run(set(outputs))

    def _required_indices(self, flow: Dataflow) -> dict[Placeable, int]:
        """The indices that are decided before balancing, the most binding first."""
        axis = flow.axis
        placed_values = {
            value: placement[axis]
            for value, placement in self._placements.values.items()
            if axis in placement
        }
        steps = [
            step
            for step in flow.steps
            if isinstance(step, Compute) and not isinstance(step.kernel, Check)
        ]
        required: dict[Placeable, int] = {step: 0 for step in steps if _needs_device_0(step)}
        weights = set(flow.weights.values())
        for value, index in placed_values.items():
            if value in weights:
                required.setdefault(value, index)
        for value, index in placed_values.items():
            for function in self._functions:
                held = function.held.get(value)
                if held is not None and held in flow.producers:
                    required.setdefault(flow.producers[held], index)
        for step in steps:
            placement = self._placements.nodes.get(step.node, {})
            if axis in placement:
                required.setdefault(step, placement[axis])
        return required

    def _outputs(self, only_pinned: bool) -> list[Sharded]:
        """The results of all Programs, or only those of pinned outputs."""
        results = []
        for resolved, function in zip(self._resolved.functions, self._functions, strict=True):
            outputs = resolved.outputs.values()
            for output, result in zip(outputs, function.program.results, strict=True):
                if not only_pinned or output in self._resolved.pins:
                    results.append(result)
        return results

    def _check_placed_weights(
        self,
        groups: ColocationGroups,
        required: Mapping[Placeable, int],
        fixed: Mapping[Placeable, int],
    ) -> None:
        """Raises a SpecError if a placed weight's group has to be somewhere else."""
        flow = groups.flow
        for weight in flow.model.weights:
            if weight.handle not in required:
                continue
            group = groups.group_of[weight.handle]
            index = required[weight.handle]
            if fixed.get(group) == index:
                continue
            node = _step_with_most_weights(groups, group).node
            line = self._placements.lines.get(weight.handle)
            cause = (
                f"{weight.name} cannot live at {flow.axis}={index}: "
                f"{node.name} ({node.op}) works on it directly, and has to run elsewhere. "
                "Give the variables that this op takes one place, or none."
            )
            raise SpecError([self._resolved.spec.fault(line, cause)])


def _step_with_most_weights(groups: ColocationGroups, group: Placeable) -> Step:
    """The step of a group that takes the most weights, and so most likely holds it together."""

    def weights_then_name(step: Step) -> tuple[int, str]:
        weights = [value for value in step.inputs if value in groups.flow.weights]
        return len(weights), step.node.name

    members = [member for member, its_group in groups.group_of.items() if its_group is group]
    return max((member for member in members if isinstance(member, Step)), key=weights_then_name)


def _place_only_what_pays(
    groups: ColocationGroups,
    required: Mapping[Placeable, int],
    fixed: Mapping[Placeable, int],
    outputs: Sequence[Sharded],
) -> dict[Placeable, int]:
    """On an axis that also splits tensors, lets all run everywhere unless that would move more.

    This narrows `groups.placeable`, and returns the entries of `fixed` that still hold.
    """
    weights = groups.flow.weights.values()
    with_placed_weight = {groups.group_of[weight] for weight in weights if weight in required}
    # A weight that the spec does not place stays on every device, with its group.
    replicated = {groups.group_of.get(weight) for weight in weights} - with_placed_weight
    kept = {group: index for group, index in fixed.items() if group not in replicated}
    undecided = [
        group for group in groups.placeable if group not in kept and group not in replicated
    ]
    joining = items_to_join(groups.hyperedges(outputs), undecided, kept)
    groups.placeable = [group for group in groups.placeable if group in kept or group in joining]
    return kept


def _needs_device_0(step: Compute) -> bool:
    """Whether a step that runs once has to do so on device 0.

    That device has the queues, and keeps side effects in order. A random draw can run anywhere.
    """
    is_random_draw = step.effect == Effect.READS and has(step.node, Trait.RANDOM)
    return step.runs_once and not is_random_draw


def _share_among_micro_batches(flow: Dataflow) -> None:
    """Restricts the steps and tensors that are the same for all micro-batches to the first."""
    tensors = list(flow.producers)
    for step in flow.steps:
        tensors += [value for value in step.inputs if value not in flow.producers]
    for program in flow.programs:
        tensors += program.args
    shared: list[Sharded | Step] = [value for value in tensors if value not in flow.varying]
    for step in flow.steps:
        # A Fetch runs where its results are, wherever its operands come from.
        operands = () if isinstance(step, Fetch) else step.inputs
        if step.regions or not flow.any_varies((*operands, *step.outputs)):
            shared.append(step)
        # A write must happen once, even if each micro-batch has computed equal operands for it.
        is_write = step.effect == Effect.WRITES and not step.regions
        if is_write and all(MICRO not in value.varying_axes for value in step.inputs):
            shared += [step, *step.outputs]
    for item in shared:
        item.place = item.place.narrowed(MICRO, [0], flow.mesh)
