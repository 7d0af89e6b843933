"""The command `dtx example`, which builds and shards a small model for a first look at dtx."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from dtx.cli import console
from dtx.cli.commands.expand import expand

_DEFAULT_FOLDER = Path("dtx-example")
_NEXT_STEPS = """
Open {report} in a browser, or try:

  cd {folder}
  dtx inspect collectives out
  dtx explain model block_0/mlp/hidden --spec spec.yaml
  dtx check model --spec spec.yaml
  dtx run out --inputs inputs.npz --outputs logits.npz
  dtx expand model --spec spec.yaml --mesh data=2,model=4 -o out8"""


def example(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="A new or empty folder.")
    ] = _DEFAULT_FOLDER,
) -> None:
    """Build a small language model, shard it and validate it.

    Nothing is downloaded. DIR gets the model, a commented spec, sample inputs and the sharded
    result. A second run keeps the first three as you left them, and shards the model again.
    """
    from dtx.example.folder import ExampleFolder

    files = ExampleFolder(folder)
    files.claim()
    with console.progress() as progress:
        progress.start("Building the model")
        written = files.write_missing()
    descriptions = {
        files.model: "a small transformer with random weights",
        files.spec: "how to shard it",
        files.inputs: "a batch of tokens",
    }
    for path, description in descriptions.items():
        console.show(f"Wrote {path}: {description}" if path in written else f"Kept {path}")
    console.show("")

    expand(model=files.model, spec=files.spec, out=files.out, force=True, inputs=files.inputs)

    # The template is split first, so that a line break in a path is shown escaped.
    paths = {"report": files.out / "report.html", "folder": shlex.quote(str(folder))}
    console.show(line.format(**paths) for line in _NEXT_STEPS.splitlines())
