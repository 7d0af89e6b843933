"""The command `dtx validate`, which compares an expanded model's results with the original's."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from dtx import defaults
from dtx.cli import console, options
from dtx.text import Line

if TYPE_CHECKING:
    from dtx.report.document import Validation


@options.grouped()
def validate(
    out: options.Out,
    model: options.Original = None,
    inputs: options.Inputs = None,
    steps: Annotated[
        int,
        Option(metavar="N", min=1, help="How often to call a signature that updates variables."),
    ] = defaults.VALIDATION_STEPS,
    tolerance: Annotated[
        float | None,
        Option(metavar="X", min=0, help="The relative error to allow. Default: by dtype."),
    ] = None,
    as_json: options.Json = False,
    allow_unsafe_ops: options.AllowUnsafeOps = False,
    *,
    where: options.Running,
) -> None:
    """Run an expanded model against the original."""
    from dtx.api.workflows import Listener, ValidationOptions, validate_folder

    validation = ValidationOptions(
        model=model,
        inputs=inputs,
        steps=steps,
        tolerance=tolerance,
        allow_unsafe_ops=allow_unsafe_ops,
        workers=where.to_workers(),
    )
    show_result = console.show_json if as_json else show_validation
    validate_folder(out, validation, Listener(console.progress, on_validated=show_result))


def show_validation(result: "Validation") -> None:
    """Print a validation's result. The verdict of a failed one comes later, as an error."""
    from dtx.report.render.validation import caveats, result_lines, verdict

    console.show(result_lines(result))
    console.warn(*caveats(result))
    if result.passed:
        style = "bold yellow" if result.not_compared else "bold green"
        console.show([Line(verdict(result).sentence, style)])
