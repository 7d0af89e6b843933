"""What planning and the search both start from: the pins, the sizes to price, and where layouts meet."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dtx.analysis.analysis import Analysis, match_sizes, raise_faults
from dtx.ir import Function, Value
from dtx.ir.dims import Symbol
from dtx.planning.cost.assumptions import resolve_assumptions
from dtx.planning.cost.estimates import Estimate, unranked_inputs
from dtx.planning.resolve.constraints import Constraint, constraints_of
from dtx.planning.resolve.pins import Pinned, output_values, resolve_pins
from dtx.planning.resolve.placements import Placements, resolve_placements
from dtx.planning.resolve.samples import choose_samples
from dtx.sharding import CostModel, DimLayout, Layout, Mesh
from dtx.spec import Assumption, Spec

NO_MESH = "no mesh: give one with --mesh data=2,model=4, or under `mesh` in the spec"


@dataclass(frozen=True)
class ResolvedFunction:
    """One function."""

    function: Function
    outputs: dict[str, Value]
    cost_model: CostModel  # at the sample sizes
    decision_model: CostModel  # at the sizes by which conflicts are settled
    constraints: list[Constraint]
    estimate: Estimate  # behind `cost_model`
    stated: set[Symbol]  # the inputs' sizes that have a sample in the spec


@dataclass(frozen=True)
class ResolvedSpec:
    analysis: Analysis
    spec: Spec
    mesh: Mesh  # with the micro-batches
    pins: Mapping[Value, Pinned]
    placements: Placements
    functions: list[ResolvedFunction]
    unused: list[Assumption]

    @property
    def constraints(self) -> list[Constraint]:
        return [constraint for part in self.functions for constraint in part.constraints]


def resolve_spec(analysis: Analysis, spec: Spec, searching: bool = False) -> ResolvedSpec:
    """Raises SpecError with every fault of the spec. For a search, no input is split by default, and any may be."""
    model, mesh = analysis.model, spec.mesh
    faults = [*spec.faults, *analysis.faults]
    raise_faults([NO_MESH, *faults] if mesh is None else [])
    assert mesh is not None
    functions = model.functions if searching else model.all_functions
    outputs = [output_values(function) for function in functions]
    pins = resolve_pins(analysis, outputs, spec, mesh, faults)
    placements = resolve_placements(analysis, spec, mesh, pins, faults)
    stated = match_sizes(spec.samples, model, spec, faults)
    assumed = resolve_assumptions(analysis, spec, faults)
    raise_faults(faults)
    layouts = {value: pin.layout for value, pin in pins.items()}
    if searching:  # The default batch is rounded up so that all devices could share it.
        pins = {value: pin for value, pin in pins.items() if pin.origin != "default"}
        free = (
            value
            for function in functions
            for value in function.graph.args
            if value.rank and value not in pins
        )
        layouts |= {
            value: Layout((DimLayout(tuple(mesh)), *[DimLayout()] * (value.rank - 1)))
            for value in free
        }
    elif spec.stages:
        mesh = Mesh(mesh, spec.stages.micro_batches)
    parts = []
    for function, ends in zip(functions, outputs, strict=True):
        sample, large, given = choose_samples(function, stated, layouts, mesh)
        own = replace(assumed, extents=assumed.extents | unranked_inputs(function, stated))
        estimate = Estimate(analysis.derivations[function], own, sample, mesh)
        is_same = searching or (large == sample and mesh.micro_batches == 1)
        decision_model = (
            estimate if is_same else Estimate(estimate.derivation, own, large, mesh, decides=True)
        )
        constraints = list(constraints_of(analysis, function, ends, decision_model.cost_model))
        parts.append(
            ResolvedFunction(
                function,
                ends,
                estimate.cost_model,
                decision_model.cost_model,
                constraints,
                estimate,
                given,
            )
        )
    return ResolvedSpec(analysis, spec, mesh, pins, placements, parts, assumed.unused)
