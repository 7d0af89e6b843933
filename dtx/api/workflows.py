"""The steps of `expand` and `validate`, which the Python API and the command line both run.

Nothing here prints. A caller follows the work through a `Listener`.
"""

import shlex
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dtx import defaults
from dtx.errors import InputError, RunError
from dtx.output.publishing import Publication
from dtx.output.writing import FOUND_SPEC, fitting_plan
from dtx.planning.request import Request
from dtx.planning.scheduling import Topology
from dtx.report.document import Report, Validation
from dtx.runtime.cluster import IN_PROCESS, Workers
from dtx.tf.ops import custom_ops

if TYPE_CHECKING:
    from dtx.search.searching import SearchResult

# Receives a line that says what is being done.
Progress = Callable[[str], None]
# Searches for the layouts of a request, as `dtx plan` does.
Search = Callable[[Request, Progress], "SearchResult"]


class Written(NamedTuple):
    """An expanded model that is on disk, and has not been validated yet."""

    # The output folder, or the one beside it in which the result waits for its validation.
    folder: Path
    report: Report
    search_result: "SearchResult | None"


@dataclass(frozen=True)
class Listener:
    """The callbacks through which a caller follows a workflow."""

    # Entered for each phase of long work, and left before the other callbacks are called. The
    # command line can thus remove its spinner before it prints.
    progress: Callable[[], AbstractContextManager[Progress]]
    on_written: Callable[[Written], None] = lambda written: None
    # Called for a failed validation too, before ValidationError is raised.
    on_validated: Callable[[Validation], None] = lambda result: None


@dataclass(frozen=True)
class ValidationOptions:
    """How to validate. The fields are the options of `dtx validate`."""

    model: Path | None = None
    inputs: Path | None = None
    steps: int = defaults.VALIDATION_STEPS
    tolerance: float | None = None
    allow_unsafe_ops: bool = False
    workers: Workers = IN_PROCESS

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise InputError(f"steps must be 1 or more, not {self.steps}")
        if self.tolerance is not None and self.tolerance < 0:
            raise InputError(f"the tolerance must be 0 or more, not {self.tolerance}")
        if self.workers.timeout <= 0:
            raise InputError(f"the timeout must be above 0 seconds, not {self.workers.timeout}")


def expand_model(
    request: Request,
    out: Path,
    topology: Topology,
    *,
    force: bool,
    validation: ValidationOptions | None,
    listener: Listener,
    search: Search | None = None,
    protected: Sequence[Path] = (),
) -> Report:
    """Plan a model, write it to the folder `out`, validate it, and return the report.

    Validation is skipped if `validation` is None. With `search`, the layouts are searched for
    first, and are saved as a spec in `out`. Writing must change neither the request's files nor
    the `protected` ones.
    """
    sources = [*request.files, *protected]
    with Publication(out, force, validates=validation is not None, sources=sources) as publication:
        if validation and validation.inputs:
            _check_inputs_file(validation.inputs)
        with listener.progress() as progress:
            written = _plan_and_write(request, topology, search, publication, progress)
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
    with listener.progress() as progress:
        # Importing TensorFlow takes seconds, so it happens only here, under the spinner.
        from dtx.validation.validating import Validator

        validator = Validator(
            out,
            model=options.model,
            steps=options.steps,
            tolerance=options.tolerance,
            allow_unsafe_ops=options.allow_unsafe_ops,
            progress=progress,
        )
        result = validator.run(options.inputs, options.workers)
    listener.on_validated(result)
    validator.raise_if_failed(result)
    return result


def _check_inputs_file(path: Path) -> None:
    """Read the file once, so that a bad one is refused before the long work."""
    from dtx.runtime.inputs import InputFile

    InputFile(path)


def _plan_and_write(
    request: Request,
    topology: Topology,
    search: Search | None,
    publication: Publication,
    progress: Progress,
) -> Written:
    if search is None:
        report = publication.write(fitting_plan(request, topology, progress), progress)
        return Written(publication.written, report, search_result=None)
    found = search(request, progress)
    # Planning from the spec's text gives exactly what a user later gets from the saved file.
    with tempfile.TemporaryDirectory() as scratch:
        spec = Path(scratch, FOUND_SPEC)
        spec.write_text(found.text, "utf-8")
        plan = fitting_plan(request.with_complete_spec(spec), topology, progress)
        report = publication.write(plan, progress, found_spec=found.text)
    return Written(publication.written, report, search_result=found)


def _validate_new_folder(
    folder: Path, options: ValidationOptions, listener: Listener
) -> Validation:
    """Validate what was just written. If that cannot run, the error says how to resume."""
    try:
        return validate_folder(folder, options, listener)
    except (InputError, RunError) as error:
        command = shlex.join(["dtx", "validate", str(folder), *custom_ops.chosen().flags])
        error.add_detail(f"{folder} is written but not validated. Go on with: {command}")
        raise
