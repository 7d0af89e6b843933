"""The command `dtx gather`, which turns sharded weights back into an ordinary checkpoint."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dtx.cli import console, options


def gather(
    out: options.Out,
    prefix: Annotated[
        Path,
        Option(
            "--out",
            "-o",
            metavar="PREFIX",
            help="Write PREFIX.index and PREFIX.data-00000-of-00001.",
        ),
    ],
    model: options.Original = None,
    state: Annotated[
        Path | None,
        Option(metavar="PREFIX", help="Read a checkpoint that was saved from the loaded OUT."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Replace an earlier gather; rename any other checkpoint.")
    ] = False,
) -> None:
    """Join the weights into a checkpoint of the original."""
    from dtx.output import gathering

    with console.progress() as progress:
        gathered = gathering.gather(out, prefix, model, state, force, progress)
    console.warn(*gathered.warnings)
    console.show(
        f"Wrote {prefix}: {gathered.joined} joined from blocks, "
        f"{gathered.copied} copied from the original."
    )
