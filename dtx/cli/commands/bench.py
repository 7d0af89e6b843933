"""dtx bench"""

from typing import Annotated

from typer import Option

from dtx.cli import console, options


@options.grouped()
def bench(
    out: options.Out,
    model: options.Original = None,
    inputs: options.Inputs = None,
    signature: Annotated[
        str | None, Option(metavar="NAME", help="Default: serving_default.")
    ] = None,
    seconds: Annotated[
        float, Option(metavar="N", min=0, max=3600, help="The time to spend on later calls.")
    ] = 5,
    as_json: options.Json = False,
    allow_unsafe_ops: options.AllowUnsafeOps = False,
    *,
    custom: options.CustomOps,
) -> None:
    """Time an expanded model beside the original."""
    with console.progress() as progress:
        from dtx.bench import figures, measuring

        result = measuring.bench(
            out,
            model,
            inputs,
            signature=signature,
            seconds=seconds,
            allow_unsafe_ops=allow_unsafe_ops,
            progress=progress,
        )
    if as_json:
        console.show_json(result)
    else:
        console.show(figures.bench_lines(result))
