"""dtx expand"""

import enum
import os
import shlex
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dtx.cli import console, options
from dtx.cli.commands import plan
from dtx.cli.commands.validate import validate_and_print
from dtx.errors import InputError, RunError
from dtx.text import Line

if TYPE_CHECKING:
    from dtx.report.document import Report


class DeviceType(enum.StrEnum):
    cpu = "cpu"
    gpu = "gpu"


class Compile(enum.StrEnum):
    auto = "auto"
    on = "on"
    off = "off"


@options.grouped()
def expand(
    model: options.Model,
    planning: options.Planning,
    out: Annotated[
        Path | None,
        Option(
            "--out",
            "-o",
            metavar="OUT",
            help="The folder to write. Default: MODEL's name plus -dtx.",
        ),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Replace an OUT that dtx expand wrote earlier.")
    ] = False,
    device_type: Annotated[
        DeviceType, Option(help="The kind of device to place the graphs on.")
    ] = DeviceType.cpu,
    processes: Annotated[
        int,
        Option(
            min=1,
            metavar="N",
            help="The number of processes that will run it. Decides how large sums travel.",
        ),
    ] = 1,
    compile: Annotated[
        Compile,
        Option(
            help="What XLA compiles: what the original compiled, all that it can, or only what it must."
        ),
    ] = Compile.auto,
    validate: Annotated[bool, Option(help="Run the result against the original.")] = True,
    inputs: options.Inputs = None,
    allow_unsafe_ops: options.AllowUnsafeOps = False,
    auto: Annotated[
        bool, Option("--auto", help="Find the layouts as dtx plan does. Takes the options below.")
    ] = False,
    *,
    searching: plan.Searching,
) -> None:
    """Shard a model, write the result and validate it."""
    from dtx.files import model_folder
    from dtx.output.publishing import Publication
    from dtx.output.serving import serving_command
    from dtx.output.writing import FOUND_SPEC, fitting_plan
    from dtx.planning.scheduling import Topology
    from dtx.runtime.inputs import InputFile
    from dtx.tf.ops import custom_ops

    source = model_folder(Path(os.path.abspath(model)))
    out, request = (
        out or Path(f"{source.name if source.is_dir() else source.stem}-dtx"),
        planning.request(model),
    )
    publication = Publication(out, force, validate, [*request.files, *([inputs] if inputs else [])])
    if inputs and validate:
        InputFile(inputs)  # so that a bad file is refused before the long work
    if not auto and any(value not in (None, []) for value in vars(searching).values()):
        raise InputError(
            "--devices, the limits and the rates steer the search for layouts. Add --auto."
        )
    topology = Topology(processes, device_type.value, compile.value)
    with publication:
        with console.progress() as progress, tempfile.TemporaryDirectory() as scratch:
            found = searching.find(request, progress) if auto else None
            if found:
                (spec := Path(scratch, FOUND_SPEC)).write_text(found.text, "utf-8")
                request = replace(
                    request,
                    mesh=None,
                    spec=spec,
                    shapes=(),
                    samples=(),
                    stages=None,
                    micro_batches=None,
                )
            report = publication.write(
                fitting_plan(request, topology, progress), progress, found.text if found else None
            )
        written = publication.written
        _print_summary(report, written)
        if found:
            console.show(
                [f"The layouts that were found are in {out / FOUND_SPEC}.", *found.summary]
            )
            plan.warn_about(found)
        if validate:
            with publication.validating():
                try:
                    validate_and_print(written, inputs=inputs, allow_unsafe_ops=allow_unsafe_ops)
                except (InputError, RunError):
                    again = shlex.join(
                        ["dtx", "validate", str(written), *custom_ops.chosen().flags]
                    )
                    console.warn(f"{written} is written but not validated. Go on with: {again}")
                    raise
    moved = [f"It is now {out}."] if written != out else []
    console.show([*moved, Line(f"To serve it: {serving_command(out, device_type.value)}", "dim")])


def _print_summary(report: "Report", out: Path) -> None:
    from dtx.report.render.tables import summary
    from dtx.sharding.mesh import Mesh

    console.show([f"Wrote {out} for the mesh {Mesh(report.mesh)}.", *summary(report)])
    console.warn(*(warning.message for warning in report.warnings))
