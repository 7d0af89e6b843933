"""What planning and the search both start from: the pins, the sizes to price, and where layouts meet."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dtx.analysis.analysis import Analysis, match_sizes, raise_faults
from dtx.ir import Function, Value
from dtx.ir.dims import Symbol
from dtx.planning.assumptions import resolve_assumptions
from dtx.planning.estimates import Estimate, unranked_inputs
from dtx.planning.homes import Homes, resolve_homes
from dtx.planning.pins import Pinned, output_values, resolve_pins
from dtx.planning.samples import choose_samples
from dtx.planning.ties import Tie, ties_of
from dtx.sharding import Layout, Mesh, Meter, Split
from dtx.spec import Assumption, Spec

NO_MESH = "no mesh: give one with --mesh data=2,model=4, or under `mesh` in the spec"


@dataclass(frozen=True)
class Part:
    """One function."""

    function: Function
    outputs: dict[str, Value]
    meter: Meter  # at the sample sizes
    decider: Meter  # at the sizes by which conflicts are settled
    ties: list[Tie]
    estimate: Estimate  # behind `meter`
    stated: set[Symbol]  # the inputs' sizes that have a sample in the spec


@dataclass(frozen=True)
class Setting:
    analysis: Analysis
    spec: Spec
    mesh: Mesh  # with the micro-batches
    pins: Mapping[Value, Pinned]
    homes: Homes
    parts: list[Part]
    unused: list[Assumption]

    @property
    def ties(self) -> list[Tie]:
        return [tie for part in self.parts for tie in part.ties]


def make_setting(analysis: Analysis, spec: Spec, searching: bool = False) -> Setting:
    """Raises SpecError with every fault of the spec. For a search, no input is split by default, and any may be."""
    model, mesh = analysis.model, spec.mesh
    faults = [*spec.faults, *analysis.faults]
    raise_faults([NO_MESH, *faults] if mesh is None else [])
    assert mesh is not None
    functions = model.functions if searching else model.all_functions
    outputs = [output_values(function) for function in functions]
    pins = resolve_pins(analysis, outputs, spec, mesh, faults)
    homes = resolve_homes(analysis, spec, mesh, pins, faults)
    stated = match_sizes(spec.samples, model, spec, faults)
    assumed = resolve_assumptions(analysis, spec, faults)
    raise_faults(faults)
    layouts = {value: pin.layout for value, pin in pins.items()}
    if searching:  # The default batch is rounded up so that all devices could share it.
        pins = {value: pin for value, pin in pins.items() if pin.origin != "default"}
        free = (value for function in functions for value in function.graph.args if value.rank and value not in pins)
        layouts |= {value: Layout((Split(tuple(mesh)), *[Split()] * (value.rank - 1))) for value in free}
    elif spec.stages:
        mesh = Mesh(mesh, spec.stages.micro_batches)
    parts = []
    for function, ends in zip(functions, outputs, strict=True):
        sample, large, given = choose_samples(function, stated, layouts, mesh)
        own = replace(assumed, extents=assumed.extents | unranked_inputs(function, stated))
        estimate = Estimate(analysis.derivations[function], own, sample, mesh)
        is_same = searching or (large == sample and mesh.micro_batches == 1)
        decider = estimate if is_same else Estimate(estimate.derivation, own, large, mesh, decides=True)
        ties = list(ties_of(analysis, function, ends, decider.meter))
        parts.append(Part(function, ends, estimate.meter, decider.meter, ties, estimate, given))
    return Setting(analysis, spec, mesh, pins, homes, parts, assumed.unused)
