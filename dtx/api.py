"""The jobs of dtx as Python functions. They take the options of the command line, and return plain dicts."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from dtx.checking.verdict import check_plan
from dtx.collector import rarely_collecting
from dtx.output.publishing import Publication
from dtx.output.writing import fitting_plan
from dtx.planning.request import MeshLike, Request, SizesLike, SpecLike
from dtx.planning.scheduling import Topology
from dtx.report.building import build_report
from dtx.runtime.cluster import DEFAULT_TIMEOUT, Workers
from dtx.tf.ops import custom_ops


@rarely_collecting()
def analyze(
    model: str | Path,
    *,
    mesh: MeshLike = None,
    spec: SpecLike = None,
    signatures: Sequence[str] = (),
    shapes: SizesLike = (),
    samples: SizesLike = (),
    fetch: Sequence[str] = (),
    tags: Sequence[str] | None = None,
    stages: int | None = None,
    micro_batches: int | None = None,
    op_libraries: Sequence[str | Path] = (),
    imports: Sequence[str] = (),
) -> dict[str, Any]:
    """Plan a model without writing or running anything, and return the report."""
    custom_ops.choose(op_libraries, imports)
    request = Request(
        model, mesh, spec, signatures, shapes, samples, fetch, tags, stages, micro_batches
    )
    return dict(to_builtins(build_report(request.plan())))


@rarely_collecting()
def check(
    model: str | Path,
    *,
    mesh: MeshLike = None,
    spec: SpecLike = None,
    signatures: Sequence[str] = (),
    shapes: SizesLike = (),
    samples: SizesLike = (),
    fetch: Sequence[str] = (),
    tags: Sequence[str] | None = None,
    stages: int | None = None,
    micro_batches: int | None = None,
    op_libraries: Sequence[str | Path] = (),
    imports: Sequence[str] = (),
    baseline: str | Path | None = None,
    update: bool = False,
) -> dict[str, Any]:
    """Hold a plan to the limits in its spec and to a baseline, which `update` records instead.

    Returns what `dtx check --format json` prints, with the verdict under "passed".
    """
    custom_ops.choose(op_libraries, imports)
    request = Request(
        model, mesh, spec, signatures, shapes, samples, fetch, tags, stages, micro_batches
    )
    return dict(to_builtins(check_plan(request, _path(baseline), update)))


@rarely_collecting()
def expand(
    model: str | Path,
    out: str | Path,
    *,
    mesh: MeshLike = None,
    spec: SpecLike = None,
    signatures: Sequence[str] = (),
    shapes: SizesLike = (),
    samples: SizesLike = (),
    fetch: Sequence[str] = (),
    tags: Sequence[str] | None = None,
    stages: int | None = None,
    micro_batches: int | None = None,
    op_libraries: Sequence[str | Path] = (),
    imports: Sequence[str] = (),
    device_type: str = "cpu",
    processes: int = 1,
    compile: str = "auto",
    force: bool = False,
    validate: bool = True,
    progress: Callable[[str], None] = lambda doing: None,
) -> dict[str, Any]:
    """Shard a model into the folder `out`, validate the result, and return the report."""
    custom_ops.choose(op_libraries, imports)
    request = Request(
        model, mesh, spec, signatures, shapes, samples, fetch, tags, stages, micro_batches
    )
    validation = None
    with Publication(Path(out), force, validate, request.files) as publication:
        topology = Topology(processes, device_type, compile)
        report = publication.write(fitting_plan(request, topology, progress), progress)
        if validate:
            with publication.validating():
                validation = _validate(
                    publication.written, op_libraries=op_libraries, imports=imports
                )
    return dict(to_builtins(report), validation=validation)


def validate(
    out: str | Path,
    model: str | Path | None = None,
    inputs: str | Path | None = None,
    *,
    steps: int = 3,
    tolerance: float | None = None,
    allow_unsafe_ops: bool = False,
    op_libraries: Sequence[str | Path] = (),
    imports: Sequence[str] = (),
    workers: int | None = None,
    cluster: str | Path | None = None,
    trust_network: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Callable[[str], None] = lambda doing: None,
    on_result: Callable[[dict[str, Any]], None] = lambda result: None,
) -> dict[str, Any]:
    """Run an expanded model against the original, and return what its report then holds under "validation".

    If they differ, ValidationError is raised once the report is written and `on_result` has seen the result.
    """
    from dtx.validation.validating import Validator

    custom_ops.choose(op_libraries, imports)
    validator = Validator(Path(out), _path(model), steps, tolerance, allow_unsafe_ops, progress)
    result = validator.run(_path(inputs), Workers(workers, cluster, trust_network, timeout))
    on_result(plain := dict(to_builtins(result)))
    validator.raise_if_failed(result)
    return plain


_validate = validate  # `expand` has an option of that name.


def _path(given: str | Path | None) -> Path | None:
    return None if given is None else Path(given)
