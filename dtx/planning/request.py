"""What a user asks to have planned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dtx.analysis.analysis import Analysis
from dtx.ir import Model
from dtx.load.model import load_model
from dtx.passes.pipeline import analyze_model
from dtx.planning.plan import Plan, make_plan
from dtx.planning.scheduling import ONE_PROCESS, Topology
from dtx.spec import Spec, StageFlags, read_spec

MeshLike = str | Mapping[str, int] | None
SpecLike = str | Path | Mapping[str, Any] | None
SizesLike = Sequence[str] | Mapping[str, Sequence[int | None]]


@dataclass(frozen=True)
class Request:
    model: str | Path
    mesh: MeshLike = None
    spec: SpecLike = None
    signatures: Sequence[str] = ()
    shapes: SizesLike = ()
    samples: SizesLike = ()
    fetch: Sequence[str] = ()
    tags: Sequence[str] | None = None
    stages: int | None = None
    micro_batches: int | None = None

    @property
    def files(self) -> list[Path]:
        """What it reads, and so no command may write."""
        return [Path(each) for each in (self.model, self.spec) if isinstance(each, str | Path)]

    def read_spec(self) -> Spec:
        return read_spec(
            self.spec,
            self.mesh,
            self.shapes,
            self.samples,
            StageFlags(self.stages, self.micro_batches),
        )

    def read_open_spec(self) -> Spec:
        """For a search that adds axes. If only --stages gives a mesh, the layouts are not held to its one axis."""
        if (spec := read_spec(self.spec, self.mesh, self.shapes, self.samples)).mesh is not None:
            return self.read_spec()
        mesh, stages = StageFlags(self.stages, self.micro_batches).over(None, spec.stages)
        return replace(spec, mesh=mesh, stages=stages)

    def load(self, topology: Topology = ONE_PROCESS) -> Model:
        return load_model(self.model, self.signatures, self.fetch, self.tags, topology.device_type)

    def analyze(self, spec: Spec, topology: Topology = ONE_PROCESS) -> Analysis:
        return analyze_model(self.load(topology), spec)

    def plan(self, topology: Topology = ONE_PROCESS) -> Plan:
        spec = self.read_spec()
        return make_plan(self.analyze(spec, topology), spec, topology)
