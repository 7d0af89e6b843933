"""dtx run"""

from pathlib import Path
from typing import Annotated

from typer import Option

from dtx.cli import console, options
from dtx.text import table


@options.grouped()
def run(
    out: options.Out,
    inputs: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="An .npz file of inputs by key, or a TFRecord file. Repeat it for more calls.",
        ),
    ] = None,
    outputs: Annotated[
        Path | None, Option(metavar="FILE", help="The .npz file for the last call's outputs.")
    ] = None,
    signature: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Default: serving_default. NAME_shards gives each device's blocks."
        ),
    ] = None,
    steps: Annotated[
        int, Option(metavar="N", min=1, max=10_000_000, help="Go through the inputs N times.")
    ] = 1,
    save_state: Annotated[
        Path | None,
        Option(
            metavar="FOLDER", help="Write a copy of OUT with the variables as the calls left them."
        ),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Let --save-state replace a folder that dtx wrote.")
    ] = False,
    allow_unsafe_ops: options.AllowUnsafeOps = False,
    *,
    where: options.Running,
) -> None:
    """Run an expanded model on inputs from a file."""
    with console.progress() as progress:
        from dtx.runtime import running

        ran = running.run(
            out,
            inputs or (),
            outputs,
            signature=signature,
            steps=steps,
            save_state=save_state,
            force=force,
            allow_unsafe_ops=allow_unsafe_ops,
            workers=where.chosen(),
            progress=progress,
        )
    types = {
        key: "string" if array.dtype.hasobject else str(array.dtype)
        for key, array in ran.outputs.items()
    }
    rows = (
        [key, types[key], str([*a.shape]), "" if a.ndim else str(a[()])]
        for key, a in sorted(ran.outputs.items())
    )
    console.show(table(["output", "dtype", "shape", "value"], rows))
    console.warn(*ran.warnings)
    console.show(
        f"Called {ran.signature} {'once' if ran.calls == 1 else f'{ran.calls} times'} on {ran.where}."
    )
    console.show(f"Wrote {written}" for written in (outputs, save_state) if written)
