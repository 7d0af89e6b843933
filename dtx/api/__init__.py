"""The functions of the public Python API.

They take the options of the command line and return plain dicts. Each calls the same code as the
command of its name; for `expand` and `validate`, that code is in `workflows.py`.
"""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from dtx import defaults
from dtx.api.workflows import Listener, expand_model, validate_folder
from dtx.checking.verdict import check_plan
from dtx.collector import rarely_collecting
from dtx.planning.request import MeshLike, Request, SizesLike, SpecLike
from dtx.planning.topology import Topology
from dtx.progress import Progress
from dtx.report.building import build_report
from dtx.runtime.cluster import Workers
from dtx.tf.ops import custom_ops
from dtx.validation.job import ValidationOptions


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
    tiles: SizesLike = (),
    machine: str | Path | None = None,
    op_libraries: Sequence[str | Path] = (),
    imports: Sequence[str] = (),
) -> dict[str, Any]:
    """Plan a model without writing or running anything, and return the report."""
    custom_ops.choose(op_libraries, imports)
    request = Request(
        model,
        mesh=mesh,
        spec=spec,
        signatures=signatures,
        shapes=shapes,
        samples=samples,
        fetch=fetch,
        tags=tags,
        stages=stages,
        micro_batches=micro_batches,
        tiles=tiles,
        topology=Topology.from_options(machine),
    )
    return _as_dict(build_report(request.plan()))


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
    tiles: SizesLike = (),
    machine: str | Path | None = None,
    op_libraries: Sequence[str | Path] = (),
    imports: Sequence[str] = (),
    baseline: str | Path | None = None,
    update: bool = False,
    slack: str | float | None = None,
) -> dict[str, Any]:
    """Check a plan against the limits in its spec, and against a baseline if one is given.

    With `update`, the plan is recorded as the baseline instead. `slack` is the percentage by which
    a cost may exceed the baseline's. Returns what `dtx check --format json` prints, with the
    verdict under "passed".
    """
    custom_ops.choose(op_libraries, imports)
    request = Request(
        model,
        mesh=mesh,
        spec=spec,
        signatures=signatures,
        shapes=shapes,
        samples=samples,
        fetch=fetch,
        tags=tags,
        stages=stages,
        micro_batches=micro_batches,
        tiles=tiles,
        topology=Topology.from_options(machine),
    )
    return _as_dict(check_plan(request, _optional_path(baseline), update, slack))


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
    tiles: SizesLike = (),
    machine: str | Path | None = None,
    op_libraries: Sequence[str | Path] = (),
    imports: Sequence[str] = (),
    device_type: str | None = None,
    processes: int | None = None,
    compile: str = "auto",
    force: bool = False,
    validate: bool = True,
    inputs: str | Path | None = None,
    workers: int | None = None,
    cluster: str | Path | None = None,
    trust_network: bool = False,
    timeout: float = defaults.WORKER_TIMEOUT_SECONDS,
    progress: Callable[[str], None] = lambda doing: None,
) -> dict[str, Any]:
    """Shard a model into the folder `out`, validate the result, and return the report."""
    custom_ops.choose(op_libraries, imports)
    request = Request(
        model,
        mesh=mesh,
        spec=spec,
        signatures=signatures,
        shapes=shapes,
        samples=samples,
        fetch=fetch,
        tags=tags,
        stages=stages,
        micro_batches=micro_batches,
        tiles=tiles,
        topology=Topology.from_options(machine, processes, device_type, compile),
    )
    validation = ValidationOptions(
        inputs=_optional_path(inputs), workers=Workers(workers, cluster, trust_network, timeout)
    )
    report = expand_model(
        request,
        Path(out),
        force=force,
        validation=validation if validate else None,
        inputs=validation.inputs,
        listener=Listener(progress=lambda: _as_text(progress)),
    )
    return _as_dict(report)


@rarely_collecting()
def validate(
    out: str | Path,
    model: str | Path | None = None,
    inputs: str | Path | None = None,
    *,
    expected: str | Path | None = None,
    signature: str | None = None,
    steps: int = defaults.VALIDATION_STEPS,
    tolerance: float | None = None,
    allow_unsafe_ops: bool = False,
    op_libraries: Sequence[str | Path] = (),
    imports: Sequence[str] = (),
    workers: int | None = None,
    cluster: str | Path | None = None,
    trust_network: bool = False,
    timeout: float = defaults.WORKER_TIMEOUT_SECONDS,
    progress: Callable[[str], None] = lambda doing: None,
    on_result: Callable[[dict[str, Any]], None] = lambda result: None,
) -> dict[str, Any]:
    """Run an expanded model against the original, and return the "validation" entry of its report.

    If the two differ, ValidationError is raised, but only after the report has been updated and
    `on_result` has been called with the result.
    """
    custom_ops.choose(op_libraries, imports)
    options = ValidationOptions(
        model=_optional_path(model),
        inputs=_optional_path(inputs),
        expected=_optional_path(expected),
        signature=signature,
        steps=steps,
        tolerance=tolerance,
        allow_unsafe_ops=allow_unsafe_ops,
        workers=Workers(workers, cluster, trust_network, timeout),
    )
    listener = Listener(
        progress=lambda: _as_text(progress),
        on_validated=lambda result: on_result(_as_dict(result)),
    )
    return _as_dict(validate_folder(Path(out), options, listener))


def _as_text(progress: Callable[[str], None]) -> contextlib.nullcontext[Progress]:
    return contextlib.nullcontext(Progress(lambda status: progress(str(status))))


def _as_dict(struct: object) -> dict[str, Any]:
    return dict(to_builtins(struct))


def _optional_path(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path)
