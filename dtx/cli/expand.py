"""dtx expand"""

import contextlib
import enum
import os
import shlex
import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dtx.cli import console, options, plan
from dtx.cli.validate import validate_and_print
from dtx.errors import InputError, RunError

FOUND_SPEC = "layouts.yaml"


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
    auto: Annotated[bool, Option("--auto", help="Find the layouts as dtx plan does. Takes the options below.")] = False,
    devices: plan.Devices = None,
    max_device_memory: plan.MaxMemory = None,
    max_device_weights: plan.MaxWeights = None,
    flops: plan.Flops = None,
    bandwidths: plan.Bandwidths = None,
    latency: plan.Latency = None,
    time_limit: plan.TimeLimit = None,
) -> None:
    """Shard a model, write the result and validate it."""
    from dtx import api
    from dtx.files import check_destination, check_outside, write_atomically
    from dtx.report.building import write_report
    from dtx.runtime.arrays import read_arrays

    out = out or _default_out(model)
    check_outside(out, [file for file in (spec, inputs) if file])  # --force would remove them
    if inputs and validate:
        read_arrays(inputs)  # so that a bad file is refused before the long work
    searching: dict[str, Any] = {
        "devices": devices,
        "max_device_memory": max_device_memory,
        "max_device_weights": max_device_weights,
        "flops": flops,
        "bandwidths": bandwidths or None,
        "latency": latency,
        "time_limit": time_limit,
    }
    if not auto and any(value is not None for value in searching.values()):
        raise InputError("--devices, the limits and the rates steer the search for layouts. Add --auto.")
    given: dict[str, Any] = {"mesh": mesh, "spec": spec, "shapes": shapes or (), "samples": samples or ()}
    common: dict[str, Any] = {"signatures": signatures or (), "fetch": fetch or (), "tags": options.split_tags(tags)}
    with console.progress() as progress, contextlib.ExitStack() as stack:
        if auto:
            check_destination(out, force, [model])  # before the long work
            found = plan.find_layouts(model, progress, **given, **common, **searching)
            given = {"spec": Path(stack.enter_context(tempfile.TemporaryDirectory()), FOUND_SPEC)}
            write_atomically(given["spec"], found.text)
        report = api.expand(
            model,
            out,
            **given,
            **common,
            device_type=device_type.value,
            processes=processes,
            force=force,
            validate=False,
            progress=progress,
        )
    _print_summary(report, out)
    if auto:
        write_atomically(out / FOUND_SPEC, found.text)
        write_report(out, report | {"source": report["source"] | {"spec": str(out / FOUND_SPEC)}})
        print(f"The layouts that were found are in {out / FOUND_SPEC}.", *found.summary, sep="\n")
        plan.warn_about(found)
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

    from dtx.text import size

    sizes = (Column(title, justify="right") for title in ("collectives", "traffic per call", "peak per device"))
    table = Table(Column("signature", overflow="fold"), *sizes, box=None, pad_edge=False)
    for name, each in report["signatures"].items():
        traffic, peak = size(each["communication_bytes"]), size(each["peak_device_bytes"])
        table.add_row(name, str(len(each["collectives"])), traffic, peak)
    mesh, weights = ",".join(f"{axis}={size}" for axis, size in report["mesh"].items()), report["device_weight_bytes"]
    print(f"Wrote {out} for the mesh {mesh}, with up to {size(max(weights))} of weights on a device.")
    console.stdout().print(table)
    assumed = {
        f"{key}={','.join(map(str, given['sample_shape']))}"
        for each in report["signatures"].values()
        for key, given in each["inputs"].items()
        if None in (given["shape"] or ())
    }
    if assumed:
        console.stdout().print(f"Sizes stay dynamic; the figures assume {' '.join(sorted(assumed))}.")
    for warning in report["warnings"]:
        console.warn(warning["message"])
