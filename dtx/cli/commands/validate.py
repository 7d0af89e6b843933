"""dtx validate"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dtx.cli import console, options
from dtx.runtime.cluster import HERE
from dtx.text import Line


@options.grouped()
def validate(
    out: options.Out,
    model: options.Original = None,
    inputs: options.Inputs = None,
    steps: Annotated[
        int, Option(metavar="N", min=1, help="Calls of a signature that updates variables.")
    ] = 3,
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
    validate_and_print(
        out, inputs, allow_unsafe_ops, where, as_json, model=model, steps=steps, tolerance=tolerance
    )


def validate_and_print(
    out: Path,
    inputs: Path | None,
    allow_unsafe_ops: bool = False,
    where: options.Running | None = None,
    as_json: bool = False,
    **settings: Any,
) -> None:
    """Print the result even if it is a failure, and then raise ValidationError."""
    from dtx.report.render.validation import caveats, result_lines, verdict

    with console.progress() as progress:
        from dtx.validation.validating import Validator

        validator = Validator(out, allow_unsafe_ops=allow_unsafe_ops, progress=progress, **settings)
        result = validator.run(inputs, where.chosen() if where else HERE)
    if as_json:
        console.show_json(result)
    else:
        console.show(result_lines(result))
        console.warn(*caveats(result))
        if result.passed:
            console.show(
                [
                    Line(
                        verdict(result).sentence,
                        "bold yellow" if result.not_compared else "bold green",
                    )
                ]
            )
    validator.raise_if_failed(result)
