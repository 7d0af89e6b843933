"""What a search on one mesh starts from: the ops, the user's pins and the sizes to price."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dtx.ir.graph import Value
from dtx.ir.model import Function
from dtx.planning.analysis import Analysis, match_sizes, raise_faults
from dtx.planning.pins import Pinned, output_values, resolve_pins
from dtx.planning.propagation import Tie, ties_of
from dtx.planning.samples import choose_samples
from dtx.planning.scheduling import ONE_PROCESS, Topology
from dtx.sharding.layout import Layout, Split
from dtx.sharding.mesh import Mesh
from dtx.sharding.traffic import Meter
from dtx.spec import Sizes, Spec


@dataclass(frozen=True)
class Part:
    """One signature."""

    function: Function
    outputs: dict[str, Value]
    meter: Meter
    ties: list[Tie]


@dataclass(frozen=True)
class Scope:
    analysis: Analysis
    spec: Spec  # the user's, with this mesh and with every sample stated
    mesh: Mesh
    pins: Mapping[Value, Pinned]
    parts: list[Part]
    topology: Topology

    @property
    def ties(self) -> list[Tie]:
        return [tie for part in self.parts for tie in part.ties]


def make_scope(analysis: Analysis, spec: Spec, mesh: Mesh, topology: Topology = ONE_PROCESS) -> Scope:
    """Raises SpecError with every fault of the spec."""
    model, faults = analysis.model, [*spec.faults, *analysis.faults]
    outputs = [output_values(function) for function in model.functions]
    pins = resolve_pins(analysis, outputs, spec, mesh, faults)
    pins = {value: pin for value, pin in pins.items() if pin.origin != "default"}
    stated = match_sizes(spec.samples, model, spec, faults)
    raise_faults(faults)
    parts = []
    for function, ends in zip(model.functions, outputs, strict=True):
        # The default batch is rounded up so that an input which is free could be split over all devices.
        widest = {value: _split_over(mesh, value) for value in function.graph.args if value.rank}
        meter = Meter(mesh, choose_samples(function, stated, widest | pins, mesh)[0])
        parts.append(Part(function, ends, meter, list(ties_of(analysis, function, ends, meter))))
    return Scope(
        analysis, replace(spec, mesh=mesh, samples=_samples(parts) or spec.samples), mesh, pins, parts, topology
    )


def _split_over(mesh: Mesh, value: Value) -> Pinned:
    return Pinned(Layout((Split(tuple(mesh)), *[Split()] * (value.rank - 1))), "default")


def _samples(parts: list[Part]) -> tuple[Sizes, ...]:
    """The sizes that are priced, as far as the signatures that share an input key agree on them."""
    shapes = defaultdict(set)
    for part in parts:
        for key, value in part.function.inputs.items():
            shapes[key].add(tuple(map(part.meter.size, value.dims)))
    inputs = (item for part in parts for item in part.function.inputs.items())
    dynamic = dict.fromkeys(key for key, value in inputs if not all(isinstance(size, int) for size in value.dims))
    return tuple(
        Sizes(key, tuple(sizes[0] if len({*sizes}) == 1 else None for sizes in zip(*shapes[key], strict=True)), 0)
        for key in dynamic
        if len({*map(len, shapes[key])}) == 1
    )
