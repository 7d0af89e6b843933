"""The command `dtx validate`, which compares an expanded model's results with the original's."""

from pathlib import Path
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
    expected: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="An .npz file of the outputs that --inputs gave. The original is then not needed.",
        ),
    ] = None,
    signature: Annotated[
        str | None,
        Option(metavar="NAME", help="The signature that gave the outputs, if several could have."),
    ] = None,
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
    custom_ops: options.CustomOps,
) -> None:
    """Run an expanded model against the original, or against its recorded outputs."""
    from dtx.api.workflows import Listener, validate_folder
    from dtx.validation.job import ValidationOptions

    validation = ValidationOptions(
        model=model,
        inputs=inputs,
        expected=expected,
        signature=signature,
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
