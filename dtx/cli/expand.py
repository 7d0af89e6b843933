"""dtx expand"""

import enum
import os
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dtx.cli import console, options
from dtx.cli.validate import validate_and_print
from dtx.errors import InputError, RunError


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
    processes: Annotated[
        int, Option(min=1, metavar="N", help="The number of processes that will run it. Decides how large sums travel.")
    ] = 1,
    validate: Annotated[bool, Option(help="Run the result against the original.")] = True,
    inputs: options.Inputs = None,
    allow_unsafe_ops: options.AllowUnsafeOps = False,
) -> None:
    """Shard a model, write the result and validate it."""
    from dtx import api
    from dtx.files import check_outside
    from dtx.runtime.arrays import read_arrays

    out = out or _default_out(model)
    check_outside(out, [file for file in (spec, inputs) if file])  # --force would remove them
    if inputs and validate:
        read_arrays(inputs)  # so that a bad file is refused before the long work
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
            processes=processes,
            force=force,
            validate=False,
            progress=progress,
        )
    _print_summary(report, out)
    if validate:
        try:
            validate_and_print(out, inputs=inputs, allow_unsafe_ops=allow_unsafe_ops)
        except (InputError, RunError):
            console.warn(f"{out} is written but not validated. Go on with: dtx validate {shlex.quote(str(out))}")
            raise


def _default_out(model: Path) -> Path:
    path = Path(os.path.abspath(model))
    if path.name in ("saved_model.pb", "saved_model.pbtxt"):
        path = path.parent
    return Path(f"{path.name if path.is_dir() else path.stem}-dtx")


def _print_summary(report: dict[str, Any], out: Path) -> None:
    from rich.table import Column, Table

    from dtx.report.wording import size

    sizes = (Column(title, justify="right") for title in ("collectives", "traffic per call", "peak per device"))
    table = Table(Column("signature", overflow="fold"), *sizes, box=None, pad_edge=False)
    for name, plan in report["signatures"].items():
        traffic, peak = size(plan["communication_bytes"]), size(plan["peak_device_bytes"])
        table.add_row(name, str(len(plan["collectives"])), traffic, peak)
    mesh, weights = ",".join(f"{axis}={size}" for axis, size in report["mesh"].items()), report["device_weight_bytes"]
    print(f"Wrote {out} for the mesh {mesh}, with up to {size(max(weights))} of weights on a device.")
    console.stdout().print(table)
    assumed = {
        f"{key}={','.join(map(str, given['sample_shape']))}"
        for plan in report["signatures"].values()
        for key, given in plan["inputs"].items()
        if None in (given["shape"] or ())
    }
    if assumed:
        console.stdout().print(f"Sizes stay dynamic; the figures assume {' '.join(sorted(assumed))}.")
    for warning in report["warnings"]:
        console.warn(warning["message"])
