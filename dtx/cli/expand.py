"""dtx expand"""

import enum
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dtx.cli import console, options


class DeviceType(enum.StrEnum):
    cpu = "cpu"
    gpu = "gpu"


def expand(
    model: options.Model,
    mesh: options.Mesh = None,
    spec: options.Spec = None,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="OUT", help="The folder to write. Default: MODEL's name plus -dtx.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace an OUT that dtx wrote earlier.")] = False,
    signatures: options.Signatures = None,
    shapes: options.Shapes = None,
    samples: options.Samples = None,
    fetch: options.Fetch = None,
    tags: options.Tags = None,
    device_type: Annotated[DeviceType, Option(help="The kind of device to place the graphs on.")] = DeviceType.cpu,
    validate: Annotated[bool, Option(help="Run the result against the original.")] = True,
    inputs: options.Inputs = None,
    allow_unsafe_ops: options.AllowUnsafeOps = False,
) -> None:
    """Shard a model, write the result and validate it."""
    from dtx import api

    out = out or _default_out(model)
    with console.progress() as progress:
        report = api.expand(
            model,
            out,
            mesh=mesh,
            spec=spec,
            signatures=signatures or (),
            shapes=shapes or (),
            samples=samples or (),
            fetch=fetch or (),
            tags=options.split_tags(tags),
            device_type=device_type.value,
            force=force,
            validate=False,
            progress=progress,
        )
    _print_summary(report, out)


def _default_out(model: Path) -> Path:
    path = Path(os.path.abspath(model))
    if path.name in ("saved_model.pb", "saved_model.pbtxt"):
        path = path.parent
    return Path(f"{path.name if path.is_dir() else path.stem}-dtx")


def _print_summary(report: dict[str, Any], out: Path) -> None:
    for warning in report.get("warnings", ()):
        console.warn(warning["message"])
    print(f"Wrote {out}")
