"""dtx run"""

from pathlib import Path
from typing import Annotated

from typer import Option

from dtx.cli import console, options


def run(
    out: options.Out,
    inputs: Annotated[
        list[Path] | None, Option(metavar="FILE", help="An .npz file of inputs, by key. Repeat it for more calls.")
    ] = None,
    outputs: Annotated[Path | None, Option(metavar="FILE", help="The .npz file for the last call's outputs.")] = None,
    signature: Annotated[
        str | None, Option(metavar="NAME", help="Default: serving_default. NAME_shards gives each device's blocks.")
    ] = None,
    steps: Annotated[int, Option(metavar="N", min=1, max=10_000_000, help="Go through the inputs N times.")] = 1,
    save_state: Annotated[
        Path | None, Option(metavar="FOLDER", help="Write a copy of OUT with the variables as the calls left them.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Let --save-state replace a folder that dtx wrote.")] = False,
    allow_unsafe_ops: options.AllowUnsafeOps = False,
    workers: options.Workers = None,
    cluster: options.Cluster = None,
    trust_network: options.TrustNetwork = False,
    timeout: options.Timeout = 60,
) -> None:
    """Run an expanded model on inputs from a file."""
    from rich.table import Column, Table

    with console.progress() as progress:
        progress("Starting TensorFlow")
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
            workers=workers,
            cluster=cluster,
            trust_network=trust_network,
            timeout=timeout,
            progress=progress,
        )
    table = Table(Column("output", overflow="fold"), "dtype", "shape", "value", box=None, pad_edge=False)
    for key, array in sorted(ran.outputs.items()):
        dtype = "string" if array.dtype.hasobject else str(array.dtype)
        table.add_row(key, dtype, str(list(array.shape)), "" if array.ndim else str(array[()]))
    console.stdout().print(table)
    for warning in ran.warnings:
        console.warn(warning)
    print(f"Called {ran.signature} {'once' if ran.calls == 1 else f'{ran.calls} times'} on {ran.where}.")
    for written in filter(None, (outputs, save_state)):
        print(f"Wrote {written}")
