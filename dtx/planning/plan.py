"""The Plan: layouts, transfers and costs, and the reason for each. It reads no weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dtx.analysis.analysis import Analysis
from dtx.ir import Model, Value, Weight
from dtx.ir.editing import Users
from dtx.planning.arranging import Arranger
from dtx.planning.cost.costs import Costs
from dtx.planning.cost.pipeline import Pipeline
from dtx.planning.cost.timing import Rates
from dtx.planning.layouts import Shardings
from dtx.planning.partition.partitioner import Partitioned
from dtx.planning.resolve.pins import Pinned
from dtx.planning.resolve.placements import Placements
from dtx.planning.resolve.resolved_spec import ResolvedFunction, ResolvedSpec, resolve_spec
from dtx.planning.scheduling import ONE_PROCESS, Topology, schedule
from dtx.sharding import Layout, Mesh, PerDevice, Place
from dtx.spec import Assumption, Spec
from dtx.spmd.instrumentation import after_program_pass

_RECUTS = 6


@dataclass(frozen=True)
class FunctionPlan(ResolvedFunction):
    partitioned: Partitioned
    costs: Costs
    locked: set[
        Value
    ]  # what it uses of the state that calls change. Calls take turns at that, or blocks would differ.


@dataclass(frozen=True)
class Plan:
    analysis: Analysis
    spec: Spec
    mesh: Mesh
    pins: Mapping[Value, Pinned]
    placements: Placements
    layouts: Shardings  # without the micro-batches
    signatures: list[FunctionPlan]
    initializer: FunctionPlan | None
    topology: Topology
    unused: list[Assumption]  # they state what follows from the graph

    @property
    def model(self) -> Model:
        return self.analysis.model

    def layout(self, value: Value) -> Layout:
        """The layout of an input, an output or a weight's handle."""
        layout = (
            self.pins[value].layout
            if value in self.pins
            else self.layouts.of(value).layout(value.dims, self.mesh)
        )
        assert layout is not None, f"propagation gave {value.name} a layout that cannot be written"
        return layout

    @property
    def micro_mesh(self) -> Mesh:
        """The mesh of its programs, which has the micro-batches as an axis."""
        return self.signatures[0].cost_model.mesh

    def place(self, weight: Weight) -> Place:
        return self.signatures[0].partitioned.held[weight.handle].at

    def weight_bytes(self, weight: Weight) -> PerDevice:
        handle, cost_model = weight.handle, self.signatures[0].cost_model
        held = cost_model.within(self.place(weight)) * weight.dtype.size
        return cost_model.folded(cost_model.elements(handle.dims, self.layouts.of(handle)) * held)

    def device_weight_bytes(self) -> PerDevice:
        return sum(
            map(self.weight_bytes, self.model.weights), np.zeros(self.mesh.devices, np.int64)
        )

    def by_stage(self, amounts: PerDevice) -> PerDevice:
        """The most that a device of each stage has."""
        assert self.spec.stages is not None
        return amounts[self.mesh.groups((self.spec.stages.axis,))].max(0)  # type: ignore[no-any-return]

    def excess(self) -> PerDevice:
        """Bytes by which each device is over the spec's limits on weights and on memory."""
        limits, weights = self.spec.limits, self.device_weight_bytes()
        over = [weights - limits.max_device_weights.value] if limits.max_device_weights else []
        for each in self.signatures if (memory := limits.max_device_memory) else ():
            over.append(weights + each.costs.peak - (memory.value if memory else 0))
        return np.max([weights * 0, *over], 0)  # type: ignore[no-any-return]

    def most_weights(self) -> int:
        """Bytes on the fullest device."""
        return int(self.device_weight_bytes().max())

    def most_memory(self, *signatures: FunctionPlan) -> int:
        """Weights and peak activations on the fullest device, in these signatures or in any."""
        weights = self.device_weight_bytes()
        return max(int((each.costs.peak + weights).max()) for each in signatures or self.signatures)

    def seconds(self, rates: Rates, *signatures: FunctionPlan) -> float:
        """For one call of each of these signatures, or of each that there is."""
        return sum(self.pipeline(rates, each).seconds for each in signatures or self.signatures)

    def pipeline(self, rates: Rates, signature: FunctionPlan) -> Pipeline:
        axis = self.spec.stages.axis if self.spec.stages else None
        return Pipeline(signature.partitioned.program, signature.cost_model, rates, axis)


def make_plan(analysis: Analysis, spec: Spec, topology: Topology = ONE_PROCESS) -> Plan:
    """Raises SpecError with every fault of the spec. Stages are cut within its limits on memory, if they can be."""
    resolved = resolve_spec(analysis, spec)
    arranger = Arranger(resolved)
    if spec.stages is None:
        return _planned(resolved, arranger, (), topology)
    limits = (
        limit.value
        for limit in (spec.limits.max_device_weights, spec.limits.max_device_memory)
        if limit
    )
    room, tried = np.full(resolved.mesh[spec.stages.axis], min(limits, default=np.inf), float), []
    for _ in range(_RECUTS):
        tried.append(plan := _planned(resolved, arranger, room.tolist(), topology))
        excess, weights = plan.by_stage(plan.excess()), plan.by_stage(plan.device_weight_bytes())
        # Activations are known only once the model is cut. A stage that is over gets as much less room.
        if not (tighter := np.where(excess > 0, weights - excess, np.inf) < room).any():
            break
        room[tighter] = (weights - excess)[tighter]
    return min(tried, key=lambda each: each.excess().max())


def _planned(
    resolved: ResolvedSpec, arranger: Arranger, room: Sequence[float], topology: Topology
) -> Plan:
    analysis, mesh, (functions, placements) = (
        resolved.analysis,
        resolved.mesh.real,
        arranger.programs(room),
    )
    planned, changed = [], analysis.model.changed_by_calls if mesh.devices > 1 else set()
    for part, partitioned in zip(resolved.functions, functions, strict=True):
        schedule(partitioned.program, part.cost_model, topology)
        after_program_pass("schedule", part.function.name, partitioned.program, part.cost_model)
        measured = Costs(partitioned.program, part.estimate)
        locked: set[Value] = set()
        if changed and part.function in analysis.model.functions:
            users = Users(part.function.graph)
            locked = {handle for handle in changed if users.count(handle)}
        planned.append(
            FunctionPlan(**vars(part), partitioned=partitioned, costs=measured, locked=locked)
        )
    initializer = planned.pop() if analysis.model.initializer else None
    return Plan(
        analysis,
        resolved.spec,
        mesh,
        resolved.pins,
        placements,
        arranger.layouts,
        planned,
        initializer,
        topology,
        resolved.unused,
    )
