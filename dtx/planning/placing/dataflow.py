"""The Programs of all functions as one dataflow graph, for placing along one mesh axis.

The functions share their weights, so they have to be placed together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from dtx.ir import Model, Value
from dtx.planning.cost import costs
from dtx.planning.cost.timing import region_runs
from dtx.planning.partition.partitioner import Partitioned
from dtx.sharding import CostModel
from dtx.spmd import Compute, Exchange, Loop, Program, Sharded, Step

_LIGHT_FLOPS = 2  # for each element of its results, the most that a step which is not heavy does


@dataclass(eq=False)
class RegionResult:
    """One variable of a loop, or one result of a branch.

    Each is placed by itself, so that a loop or a branch can span several stages.
    """

    owner: Step  # the loop or the branch
    position: int

    @property
    def defined(self) -> list[Sharded]:
        """The tensors that stand for it: the regions' arguments, and the owner's result."""
        args = [region.args[self.position] for region in self.owner.regions if region.args]
        return [*args, self.owner.outputs[self.position]]

    @property
    def source_lists(self) -> list[Sequence[Sharded]]:
        """The operand and result lists that hold, at `position`, the tensors that flow into it."""
        if isinstance(self.owner, Loop):
            _, body = self.owner.regions
            return [self.owner.inputs, body.results]
        return [side.results for side in self.owner.regions]

    def used_tensors(self) -> list[Sharded]:
        """The tensors that flow into it."""
        return [values[self.position] for values in self.source_lists]


# Whatever can be given an index along the axis. A Value is the handle of a weight.
Placeable: TypeAlias = Step | RegionResult | Value


class _Pricing(NamedTuple):
    """What is needed to price a step or a tensor."""

    cost_model: CostModel  # of its function
    runs: float  # how often it runs, or is computed, in one call


class Dataflow:
    """The steps of all functions, with the producer and the cost of each tensor."""

    def __init__(
        self, model: Model, functions: Sequence[tuple[Partitioned, CostModel]], axis: str
    ) -> None:
        self.model = model
        self.axis = axis
        self.mesh = functions[0][1].mesh
        self.programs = [function.program for function, _ in functions]
        # Each function has its own Sharded for a weight's handle. This maps them to the model's.
        self.weights: dict[Sharded, Value] = {}
        self._pricing: dict[Step | Sharded, _Pricing] = {}
        for function, cost_model in functions:
            for weight in model.weights:
                held = function.held[weight.handle]
                self.weights[held] = weight.handle
                self._pricing[held] = _Pricing(cost_model, 1)
        self.producers: dict[Sharded, Placeable] = dict(self.weights)
        self.region_results: dict[Step, list[RegionResult]] = {}  # by loop or branch
        # The tensors whose contents differ between the indices of the axis, as a split one's do.
        self.varying = {held for held in self.weights if axis in held.varying_axes}
        # A loop or a branch comes before the steps inside it.
        self.steps_by_function: list[list[Step]] = []
        for position, (function, cost_model) in enumerate(functions):
            is_initializer = position >= len(model.functions)
            runs = 0.0 if is_initializer else 1.0
            self.steps_by_function.append(self._add(function.program, _Pricing(cost_model, runs)))
        self.steps = [step for steps in self.steps_by_function for step in steps]

    def _add(self, program: Program, pricing: _Pricing) -> list[Step]:
        """Records a Program or a region, and returns its steps, with those of its own regions."""
        self._add_tensors(program.args, pricing)
        steps = []
        for step in program.steps:
            steps.append(step)
            self._pricing[step] = pricing
            if step.regions:
                steps += self._add_regions(step, pricing)
            else:
                self.producers |= dict.fromkeys(step.outputs, step)
            self._add_tensors(step.outputs, pricing)
            if isinstance(step, Exchange) and self.axis in step.uniform_axes:
                self.varying.remove(step.outputs[0])
            elif isinstance(step, Compute) and self.any_varies(step.inputs):
                self.varying.update(step.outputs)
        return steps

    def _add_regions(self, step: Step, pricing: _Pricing) -> list[Step]:
        results = [RegionResult(step, position) for position in range(len(step.outputs))]
        self.region_results[step] = results
        for result in results:
            self.producers |= dict.fromkeys(result.defined, result)
        steps = []
        for region, runs in zip(step.regions, region_runs(step, pricing.cost_model), strict=True):
            steps += self._add(region, _Pricing(pricing.cost_model, pricing.runs * runs))
        return steps

    def _add_tensors(self, values: Sequence[Sharded], pricing: _Pricing) -> None:
        self._pricing |= dict.fromkeys(values, pricing)
        self.varying.update(value for value in values if self.axis in value.varying_axes)

    def any_varies(self, values: Sequence[Sharded]) -> bool:
        """Whether any of these tensors differs between the indices of the axis."""
        return not self.varying.isdisjoint(values)

    def sources(self, value: Sharded) -> Sequence[Sharded]:
        """The tensors from which this one is directly computed."""
        producer = self.producers.get(value)
        if isinstance(producer, Step):
            return producer.inputs
        if isinstance(producer, RegionResult):
            return producer.used_tensors()
        return ()

    def bytes_to_send(self, value: Sharded) -> float:
        """The traffic, in one call, of sending a tensor from one index of the axis to another."""
        cost_model, runs = self._pricing[value]
        on_all_devices = (value.local_bytes(cost_model) * cost_model.member_mask(value.place)).sum()
        return float(on_all_devices) * runs / self.mesh[self.axis]

    def weight_bytes(self) -> dict[Value, int]:
        """The size of each weight's largest block."""
        return {
            weight: int(held.local_bytes(self._pricing[held].cost_model).max())
            for held, weight in self.weights.items()
        }

    def is_heavy(self, step: Step) -> bool:
        """Whether a step does much arithmetic for the size of its results, as a MatMul does.

        A product that sums over next to nothing, like that of positions and frequencies in a rotary
        embedding, is not heavy.
        """
        if not isinstance(step, Compute) or step.work is None:
            return False
        cost_model = self._pricing[step].cost_model
        result_elements = sum(
            int(cost_model.local_elements(value.dims, value.sharding).max())
            for value in step.outputs
        )
        return int(costs.flops(step, cost_model).max()) > _LIGHT_FLOPS * result_elements

    def flops(self, step: Step) -> float:
        """A step's arithmetic in one call, on the device that does the most of it."""
        if not isinstance(step, Compute):
            return 0
        cost_model, runs = self._pricing[step]
        return float(cost_model.sum_micro_batches(costs.flops(step, cost_model)).max()) * runs
