"""The command `dtx expand`, which writes and validates the sharded model."""

import enum
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dtx.cli import console, options
from dtx.cli.commands.plan import Searching, warn_about_search
from dtx.cli.commands.validate import show_validation
from dtx.errors import InputError
from dtx.text import Line

if TYPE_CHECKING:
    from dtx.api.workflows import Written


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
            help="The number of processes that will run it. Decides how large reductions travel.",
        ),
    ] = 1,
    compile: Annotated[
        Compile,
        Option(
            help="What XLA compiles: what the original compiled (auto), all that it can (on), "
            "or only what it must (off)."
        ),
    ] = Compile.auto,
    validate: Annotated[bool, Option(help="Run the result against the original.")] = True,
    inputs: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="An .npz or TFRecord file of inputs to validate on. Costs assume their sizes.",
        ),
    ] = None,
    allow_unsafe_ops: options.AllowUnsafeOps = False,
    *,
    where: options.Running,
    auto: Annotated[
        bool, Option("--auto", help="Find the layouts as dtx plan does. Takes the options below.")
    ] = False,
    searching: Searching,
) -> None:
    """Shard a model, write the result and validate it."""
    from dtx.api.workflows import Listener, expand_model
    from dtx.output.serving import serving_command
    from dtx.planning.scheduling import Topology
    from dtx.validation.job import ValidationOptions

    if searching.is_given and not auto:
        raise InputError(
            "--devices, the limits and the rates steer the search for layouts. Add --auto."
        )
    workers = where.to_workers()
    if not (validate or workers.is_in_process):
        raise InputError("--workers and --cluster say where validation runs. Drop --no-validate.")
    destination = out or _default_out(model)
    first_written_to = destination

    def on_written(written: "Written") -> None:
        nonlocal first_written_to
        first_written_to = written.folder
        _show_written(written, destination)

    validation = ValidationOptions(
        inputs=inputs, allow_unsafe_ops=allow_unsafe_ops, workers=workers
    )
    expand_model(
        planning.request(model),
        destination,
        Topology(processes, device_type.value, compile.value),
        force=force,
        validation=validation if validate else None,
        listener=Listener(console.progress, on_written=on_written, on_validated=show_validation),
        search=searching.search if auto else None,
        inputs=inputs,
    )
    if first_written_to != destination:
        console.show(f"It is now {destination}.")
    console.show([Line(f"To serve it: {serving_command(destination, device_type.value)}", "dim")])


def _default_out(model: Path) -> Path:
    from dtx.files import model_folder

    source = model_folder(Path(os.path.abspath(model)))
    name = source.name if source.is_dir() else source.stem
    return Path(f"{name}-dtx")


def _show_written(written: "Written", destination: Path) -> None:
    from dtx.output.writing import FOUND_SPEC
    from dtx.report.render.tables import summary
    from dtx.sharding.mesh import Mesh

    report = written.report
    console.show([f"Wrote {written.folder} for the mesh {Mesh(report.mesh)}.", *summary(report)])
    console.warn(*(warning.message for warning in report.warnings))
    if found := written.search_result:
        console.show(f"The layouts that were found are in {destination / FOUND_SPEC}.")
        console.show(found.summary)
        warn_about_search(found)
