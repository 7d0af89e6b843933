"""The Plan: layouts, transfers and costs, and the reason for each. It reads no weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from dtx.ir.graph import Value
from dtx.ir.model import Function, Model, Weight
from dtx.planning import costs
from dtx.planning.analysis import Analysis, match_sizes, raise_faults
from dtx.planning.costs import Costs
from dtx.planning.partition import Partitioned, Partitioner
from dtx.planning.pins import Pinned, output_values, resolve_pins
from dtx.planning.propagation import Layouts, Propagation, ties_of
from dtx.planning.samples import choose_samples
from dtx.planning.scheduling import ONE_PROCESS, Topology, schedule
from dtx.sharding.layout import Layout
from dtx.sharding.mesh import Mesh
from dtx.sharding.traffic import Meter, PerDevice
from dtx.spec import Spec

NO_MESH = "no mesh: give one with --mesh data=2,model=4, or under `mesh` in the spec"


@dataclass(frozen=True)
class FunctionPlan:
    function: Function
    outputs: dict[str, Value]
    partitioned: Partitioned
    meter: Meter  # at the sample sizes
    costs: Costs


@dataclass(frozen=True)
class Plan:
    analysis: Analysis
    spec: Spec
    mesh: Mesh
    pins: Mapping[Value, Pinned]
    layouts: Layouts
    signatures: list[FunctionPlan]
    initializer: FunctionPlan | None
    topology: Topology

    @property
    def model(self) -> Model:
        return self.analysis.model

    def layout(self, value: Value) -> Layout:
        """The layout of an input, an output or a weight's handle."""
        layout = self.pins[value].layout if value in self.pins else self.layouts.of(value).layout(value.dims, self.mesh)
        assert layout is not None, f"propagation gave {value.name} a layout that cannot be written"
        return layout

    def weight_bytes(self, weight: Weight) -> PerDevice:
        handle = weight.handle
        return self.signatures[0].meter.elements(handle.dims, self.layouts.of(handle)) * weight.dtype.size

    def device_weight_bytes(self) -> PerDevice:
        return sum(map(self.weight_bytes, self.model.weights), self.signatures[0].meter.zeros())


def make_plan(analysis: Analysis, spec: Spec, topology: Topology = ONE_PROCESS) -> Plan:
    """Raises SpecError with every fault of the spec."""
    model, mesh = analysis.model, spec.mesh
    faults = [*spec.faults, *analysis.faults]
    raise_faults([NO_MESH, *faults] if mesh is None else [])
    assert mesh is not None
    functions = model.all_functions
    outputs = [output_values(function) for function in functions]
    pins = resolve_pins(analysis, outputs, spec, mesh, faults)
    stated = match_sizes(spec.samples, model, spec, faults)
    raise_faults(faults)

    samples = [choose_samples(function, stated, pins, mesh) for function in functions]
    meters = [Meter(mesh, sample) for sample, _ in samples]
    deciders = [
        own if large == own.sample else Meter(mesh, large) for own, (_, large) in zip(meters, samples, strict=True)
    ]
    parts = list(zip(functions, outputs, deciders, strict=True))
    ties = [tie for part in parts for tie in ties_of(analysis, *part)]
    propagation = Propagation(analysis, ties, pins, {value for each in outputs for value in each.values()}, mesh)

    def attempt(forward_first: bool) -> tuple[int, Layouts, list[Partitioned]]:
        layouts = propagation.run(forward_first)
        results = [Partitioner(analysis, layouts, pins, meter).run(function, ends) for function, ends, meter in parts]
        return sum(costs.traffic(each.program, m) for each, m in zip(results, deciders, strict=True)), layouts, results

    # Where layouts conflict, the order of propagation decides where data moves. Both orders are priced.
    best = attempt(forward_first=False)
    if best[1].had_conflicts and best[0]:
        best = min(best, attempt(forward_first=True), key=lambda each: each[0])
    for partitioned, meter in zip(best[2], meters, strict=True):
        schedule(partitioned.program, meter, topology)
    planned = [
        FunctionPlan(function, ends, partitioned, meter, costs.measure(partitioned.program, meter))
        for function, ends, partitioned, meter in zip(functions, outputs, best[2], meters, strict=True)
    ]
    count = len(model.functions)
    return Plan(
        analysis, spec, mesh, pins, best[1], planned[:count], planned[count] if model.initializer else None, topology
    )
