"""The jobs of dtx as Python functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dtx.analysis.analysis import Analysis, analyze_shapes
from dtx.checking.verdict import check_report
from dtx.collector import rarely_collecting
from dtx.errors import InputError
from dtx.files import check_destination, check_outside, staged_folder
from dtx.load.model import load_model
from dtx.output.writing import write_model
from dtx.planning.plan import Plan, make_plan
from dtx.planning.scheduling import ONE_PROCESS, Topology
from dtx.report.building import build_report, write_report
from dtx.spec import Spec, read_spec

Report = dict[str, Any]
MeshLike = str | Mapping[str, int] | None
SpecLike = str | Path | Mapping[str, Any] | None
SizesLike = Sequence[str] | Mapping[str, Sequence[int | None]]


def load_analysis(
    model: str | Path,
    spec: Spec,
    signatures: Sequence[str] = (),
    fetch: Sequence[str] = (),
    tags: Sequence[str] | None = None,
) -> Analysis:
    return analyze_shapes(load_model(model, signatures, fetch, tags), spec)


def load_plan(
    model: str | Path,
    *,
    mesh: MeshLike = None,
    spec: SpecLike = None,
    signatures: Sequence[str] = (),
    shapes: SizesLike = (),
    samples: SizesLike = (),
    fetch: Sequence[str] = (),
    tags: Sequence[str] | None = None,
    topology: Topology = ONE_PROCESS,
) -> Plan:
    parsed = read_spec(spec, mesh, shapes, samples)
    return make_plan(load_analysis(model, parsed, signatures, fetch, tags), parsed, topology)


@rarely_collecting()
def analyze(model: str | Path, **options: Any) -> Report:
    """Plan a model without writing or running anything, and return the report.

    The options are `mesh`, `spec`, `signatures`, `shapes`, `samples`, `fetch` and `tags`, as on the command line.
    """
    return build_report(load_plan(model, **options), fetch=tuple(options.get("fetch", ())))


@rarely_collecting()
def check(model: str | Path, *, baseline: str | Path | None = None, update: bool = False, **options: Any) -> Report:
    """Hold a plan to the limits in its spec and to a baseline, which `update` records instead.

    Returns what `dtx check --format json` prints, with the verdict under "passed". The other options are
    those of `analyze`.
    """
    if update and baseline is None:
        raise InputError("--update needs the file to write: add --baseline plan.json")
    path = None if baseline is None else Path(baseline)
    if path and update:
        check_outside(path, [Path(model)])
    plan = load_plan(model, **options)
    return check_report(build_report(plan), plan.spec.limits, path, update)


@rarely_collecting()
def expand(
    model: str | Path,
    out: str | Path,
    *,
    device_type: str = "cpu",
    processes: int = 1,
    force: bool = False,
    validate: bool = True,
    progress: Callable[[str], None] = lambda message: None,
    **options: Any,
) -> Report:
    """Shard a model into the folder `out`, validate the result, and return the report.

    The other options are those of `analyze`.
    """
    progress("Planning")
    plan = load_plan(model, topology=Topology(processes, device_type), **options)
    out, sources = Path(out), [plan.model.path, *filter(None, [plan.spec.path])]
    check_destination(out, force, sources)
    report = build_report(plan, device_type, tuple(options.get("fetch", ())))
    with staged_folder(out, force, sources) as folder:
        write_model(plan, folder, progress)
        write_report(folder, report)
    if validate:
        report["validation"] = _validate(out)
    return report


def validate(
    out: str | Path, model: str | Path | None = None, inputs: str | Path | None = None, **options: Any
) -> Report:
    """Run an expanded model against the original. Raises ValidationError if they differ."""
    from dtx.validation import validating as validation

    paths = [None if path is None else Path(path) for path in (model, inputs)]
    return validation.validate(Path(out), *paths, expand=expand, **options)


_validate = validate  # `expand` has an option of that name.
