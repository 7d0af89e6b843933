"""The programs of all functions as one flow of data, seen along one mesh axis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dtx.ir import Model, Value
from dtx.planning.cost import costs
from dtx.planning.cost.timing import expected_runs
from dtx.planning.partition.partitioner import Partitioned
from dtx.sharding import CostModel
from dtx.spmd import Compute, Exchange, Loop, Program, Sharded, Step

_LIGHT_WORK = 2  # operations for each element of a result


@dataclass(eq=False)
class Slot:
    """A tensor that a loop carries, or that a branch yields."""

    owner: Step
    position: int

    @property
    def defined(self) -> list[Sharded]:
        args = (region.args for region in self.owner.regions if region.args)
        return [values[self.position] for values in (*args, self.owner.outputs)]

    @property
    def sources(self) -> list[Sequence[Sharded]]:
        """The lists in which its values stand, at its position."""
        if isinstance(self.owner, Loop):
            return [self.owner.inputs, self.owner.regions[1].results]
        return [region.results for region in self.owner.regions]

    @property
    def taken(self) -> list[Sharded]:
        return [values[self.position] for values in self.sources]


Part: TypeAlias = Step | Slot | Value  # a Value is a weight's handle


class Dataflow:
    def __init__(
        self, model: Model, functions: Sequence[tuple[Partitioned, CostModel]], axis: str
    ) -> None:
        self.model, self.axis, self.mesh = model, axis, functions[0][1].mesh
        self.programs = [each.program for each, _ in functions]
        self.weights = {
            each.held[w.handle]: w.handle for each, _ in functions for w in model.weights
        }
        self.makers: dict[Sharded, Part] = dict(self.weights)
        self.slots: dict[Step, list[Slot]] = {}
        self.differing = {
            value for value in self.weights if axis in value.varying
        }  # between the indices
        self.orders: list[
            list[Step]
        ] = []  # of each function. A loop or a branch comes before its inner steps.
        self._counted: dict[Step | Sharded, tuple[CostModel, float]] = {}
        for at, (each, cost_model) in enumerate(functions):
            self._counted |= {each.held[weight.handle]: (cost_model, 1) for weight in model.weights}
            self.orders.append(
                list(self._follow(each.program, cost_model, float(at < len(model.functions))))
            )
        self.steps = [step for order in self.orders for step in order]

    def _follow(self, program: Program, cost_model: CostModel, runs: float) -> Iterator[Step]:
        self._define(program.args, cost_model, runs)
        for step in program.steps:
            yield step
            self._counted[step] = cost_model, runs
            if step.regions:
                self.slots[step] = [Slot(step, at) for at in range(len(step.outputs))]
                self.makers |= {value: slot for slot in self.slots[step] for value in slot.defined}
                for region, count in zip(
                    step.regions,
                    step.runs(cost_model) or expected_runs(step.node, cost_model),
                    strict=True,
                ):
                    yield from self._follow(region, cost_model, runs * count)
            else:
                self.makers |= dict.fromkeys(step.outputs, step)
            self._define(step.outputs, cost_model, runs)
            if isinstance(step, Exchange) and self.axis in step.alike:
                self.differing.remove(step.outputs[0])
            elif isinstance(step, Compute) and not self.differing.isdisjoint(step.inputs):
                self.differing.update(step.outputs)

    def _define(self, values: Sequence[Sharded], cost_model: CostModel, runs: float) -> None:
        self._counted |= dict.fromkeys(values, (cost_model, runs))
        self.differing.update(value for value in values if self.axis in value.varying)

    def sources(self, value: Sharded) -> Sequence[Sharded]:
        maker = self.makers.get(value)
        return (
            maker.inputs
            if isinstance(maker, Step)
            else maker.taken
            if isinstance(maker, Slot)
            else ()
        )

    def bytes(self, value: Sharded) -> float:
        """What it takes in one call to send it to one other index."""
        cost_model, runs = self._counted[value]
        return (
            float((value.local_bytes(cost_model) * cost_model.within(value.at)).sum())
            * runs
            / self.mesh[self.axis]
        )

    def block_bytes(self) -> dict[Value, int]:
        """Of each weight, on the device that has most of it."""
        sizes = (
            (weight, held.local_bytes(self._counted[held][0]))
            for held, weight in self.weights.items()
        )
        return {weight: int(each.max()) for weight, each in sizes}

    def is_heavy(self, step: Step) -> bool:
        """A product is, unless it sums over next to nothing, as that of positions and frequencies does."""
        if not isinstance(step, Compute) or step.work is None:
            return False
        cost_model = self._counted[step][0]
        made = sum(
            int(cost_model.elements(value.dims, value.sharding).max()) for value in step.outputs
        )
        return int(costs.flops(step, cost_model).max()) > _LIGHT_WORK * made

    def work(self, step: Step) -> float:
        """In one call, on the device that does most of it."""
        cost_model, runs = self._counted[step]
        return (
            float(cost_model.folded(costs.flops(step, cost_model)).max()) * runs
            if isinstance(step, Compute)
            else 0
        )
