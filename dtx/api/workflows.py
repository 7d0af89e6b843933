"""The steps of `expand` and `validate`, which the Python API and the command line both run.

Nothing here prints. A caller follows the work through a `Listener`.
"""

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dtx.checking.limits import LimitResult, enforce
from dtx.errors import InputError, RunError, ValidationError
from dtx.output.publishing import Publication
from dtx.output.writing import FOUND_SPEC, fitting_plan
from dtx.planning.request import Request
from dtx.progress import Progress
from dtx.report.document import Report, Validation
from dtx.runtime.inputs import InputFile
from dtx.validation.job import Job, ValidationOptions

if TYPE_CHECKING:
    from dtx.search.searching import SearchResult

# Searches for the layouts of a request, as `dtx plan` does.
Search = Callable[[Request, Progress], "SearchResult"]


class Written(NamedTuple):
    """An expanded model that is on disk, and has not been validated yet."""

    # The output folder, or the one beside it in which the result waits for its validation.
    folder: Path
    report: Report
    limits: list[LimitResult]  # how the plan fares against those of the spec
    search_result: "SearchResult | None"


@dataclass(frozen=True)
class Listener:
    """The callbacks through which a caller follows a workflow."""

    # Entered for each phase of long work, and left before the other callbacks are called. The
    # command line can thus remove its progress bar before it prints.
    progress: Callable[[], AbstractContextManager[Progress]]
    on_written: Callable[[Written], None] = lambda written: None
    # Called for a failed validation too, before ValidationError is raised.
    on_validated: Callable[[Validation], None] = lambda result: None


def expand_model(
    request: Request,
    out: Path,
    *,
    force: bool,
    validation: ValidationOptions | None,
    listener: Listener,
    search: Search | None = None,
    inputs: Path | None = None,
) -> Report:
    """Plan a model, write it to the folder `out`, validate it, and return the report.

    Validation is skipped if `validation` is None. With `search`, the layouts are searched for
    first, and are saved as a spec in `out`. The file `inputs` gives the sizes for costs.
    """
    sources = [*request.files, inputs] if inputs else request.files
    with Publication(out, force, validates=validation is not None, sources=sources) as publication:
        if inputs:
            request = replace(request, real_inputs=InputFile(inputs).sizes)
        if validation:
            validation.workers.check()
        with listener.progress() as progress:
            written = _plan_and_write(request, search, publication, progress)
        listener.on_written(written)
        if validation:
            with publication.validating():
                written.report.validation = _validate_new_folder(
                    written.folder, validation, listener
                )
    return written.report


def validate_folder(out: Path, options: ValidationOptions, listener: Listener) -> Validation:
    """Run an expanded model against its original, and record the result in its report.

    Raises ValidationError if the two differ.
    """
    from dtx.validation.supervising import Supervisor

    job = Job(out, options)
    with listener.progress() as progress:
        result = Supervisor(job, progress).run()
    listener.on_validated(result)
    if divergence := result.first_divergence:
        verdict = "does not match" if divergence.is_mismatch else "is not validated against"
        raise ValidationError(f"{out} {verdict} {job.reference}: {divergence.message}")
    return result


def _plan_and_write(
    request: Request,
    search: Search | None,
    publication: Publication,
    progress: Progress,
) -> Written:
    found = search(request, progress) if search else None
    if found is None:
        plan = fitting_plan(request, progress)
        request.topology.check_axes(plan.mesh)
    else:
        # Planning from the spec's text gives exactly what a user later gets from the saved file.
        with tempfile.TemporaryDirectory() as scratch:
            spec = Path(scratch, FOUND_SPEC)
            spec.write_text(found.summary.spec, "utf-8")
            plan = fitting_plan(request.with_complete_spec(spec), progress)
    report = publication.write(plan, progress, found_spec=found.summary.spec if found else None)
    limits, _ = enforce(plan, report)
    return Written(publication.written, report, limits, found)


def _validate_new_folder(
    folder: Path, options: ValidationOptions, listener: Listener
) -> Validation:
    """Validate what was just written. If that cannot run, the error says how to resume."""
    try:
        return validate_folder(folder, options, listener)
    except (InputError, RunError) as error:
        error.add_detail(f"{folder} is written but not validated.")
        error.resume_with = ["dtx", "validate", str(folder), *options.flags]
        raise
